/* Incoming values for a GPU are copied there while the next ones arrive: straight from the peer's
 * memory where the van lends that, and otherwise from pinned chunks. */
#include "transport/device_link.h"

#include <stdlib.h>
#include <string.h>

/* So small that all the chunks in use fit in a core's own cache. */
#define DEVICE_CHUNK_SIZE (128 * KIB)

/* A chunk rests behind this many others, by when its copy has usually ended. */
#define RESTING_CHUNKS 3

/* A lent body waits this long for the next, whose copy would overlap with its own. */
#define LENDING_TIME (100 * MICROSECOND)

static void settle_lent(struct device_link *state) {
  struct link *link = state->link;
  const struct van_ops *ops = link->port->ops;
  if (!state->in.lender)
    return;
  state->in.lender = NULL;
  lane_clear_timer(link->lane, &state->in.timer);
  link->consumed += state->in.cost;
  link->taken++;
  link->owes_ack |= state->in.answer;
  link_touch(link);
  if (link->state == LINK_UP && ops->intact && !ops->intact(link->van)) {
    error_set(&thread_error, "the peer closed it while a value was being read");
    link_break(link, CAUSE_FAILED, PSLITE_LINK_BROKEN);
  }
}

void device_receive_drain(struct link *link) {
  struct device_link *state = link->device;
  if (!state || !state->in.queue)
    return;
  device_link_survives(link, device_queue_wait(state->in.queue, state->in.copy, &thread_error));
  settle_lent(state);
}

void device_receive_finish(struct link *link, const struct incoming *message) {
  device_receive_drain(link);
  if (message->region && (link->port->ops->reach & REGION_PINNED))
    device_link_survives(link, device_flush_direct(message->device->buffer.device, &thread_error));
}

void device_receive_next(struct link *link, const struct incoming *message) {
  const struct incoming *lender = link->device->in.lender;
  if (lender && (lender != message || message->destination != TO_PIECES))
    device_receive_drain(link);
}

/* Makes the link's copies go to that GPU. */
static bool turn_to(struct link *link, int device) {
  struct device_queue *queue = device_link_queue(link, device, FLOW_IN);
  if (queue && link->device->in.queue != queue) {
    device_receive_drain(link);
    link->device->in.queue = queue;
    link->device->in.copy = 0;
  }
  return queue != NULL;
}

static bool start_copy(struct link *link, char *to, const char *from, size_t size) {
  struct device_link *state = link->device;
  atomic_fetch_add(&link->lane->counters.copied_bytes, size);
  return device_link_survives(link, device_queue_copy(state->in.queue, DEVICE_FROM_HOST, to, from,
                                                      size, &state->in.copy, &thread_error));
}

static bool start_copies(struct link *link, struct incoming *message, uint64_t offset,
                         const char *bytes, size_t size) {
  while (size) {
    struct piece piece = cursor_at(&message->values, offset);
    size_t part = min_size(piece.size, size);
    if (!start_copy(link, piece.address, bytes, part))
      return false;
    bytes += part;
    offset += part;
    size -= part;
  }
  return true;
}

/* ---- Chunks ---- */

static struct device_chunk *make_chunk(struct link *link, int device) {
  struct device_chunk *chunk = calloc(1, sizeof *chunk);
  pslite_status status = chunk
                             ? memory_make_slab(link->lane->transport->config.memory,
                                                DEVICE_CHUNK_SIZE, 0, &chunk->region, &thread_error)
                             : FAIL(&thread_error, PSLITE_NO_MEMORY, "out of memory");
  if (!device_link_survives(link, status) || !chunk) {
    free(chunk);
    return NULL;
  }
  device_link_pin(link, chunk->region, device);
  return chunk;
}

static struct device_chunk *take_chunk(struct link *link, int device) {
  struct device_lane *state = link->lane->device;
  if (state->chunk_count <= RESTING_CHUNKS)
    return make_chunk(link, device);
  struct device_chunk *chunk = CONTAINER_OF(state->chunks.next, struct device_chunk, entry);
  pslite_status status =
      chunk->queue ? device_queue_wait(chunk->queue, chunk->copy, &thread_error) : PSLITE_OK;
  chunk->queue = NULL;
  if (!device_link_survives(link, status))
    return NULL;
  list_remove(&chunk->entry);
  state->chunk_count--;
  return chunk;
}

void device_receive_release(struct lane *lane, struct device_chunk *chunk) {
  list_append(&lane->device->chunks, &chunk->entry);
  lane->device->chunk_count++;
}

static void note_copy(struct device_chunk *chunk, const struct device_link *state) {
  chunk->queue = state->in.queue;
  chunk->copy = state->in.copy;
}

static void copy_through_chunks(struct link *link, struct incoming *message, uint64_t offset,
                                const char *bytes, size_t size) {
  for (size_t done = 0; done < size && link->state == LINK_UP; done += DEVICE_CHUNK_SIZE) {
    struct device_chunk *chunk = take_chunk(link, message->device->buffer.device);
    if (!chunk)
      return;
    size_t part = min_size(size - done, DEVICE_CHUNK_SIZE);
    memcpy(chunk->region->address, bytes + done, part);
    start_copies(link, message, offset + done, chunk->region->address, part);
    note_copy(chunk, link->device);
    device_receive_release(link->lane, chunk);
  }
}

/* ---- Bodies that the van has in memory ---- */

static void stop_waiting(struct timer *timer) {
  device_receive_drain(CONTAINER_OF(timer, struct device_link, in.timer)->link);
}

static bool can_copy_in_place(struct link *link, const char *body, int device) {
  const struct van_ops *ops = link->port->ops;
  if (!link->unsettled.in_place || !ops->pin_body)
    return false;
  pslite_status status = ops->pin_body(link->van, body, device, &thread_error);
  if (status == PSLITE_SYSTEM) {
    error_set(&thread_error,
              "a peer's shared memory can't be pinned for GPU %d: %s. That needs a GPU and a "
              "driver that can pin read-only memory",
              device, pslite_last_error());
    device_report_staging(link->lane->transport, STAGING_NO_PIN);
  }
  return status == PSLITE_OK;
}

/* Settles the previous body in place of this one. */
static void copy_in_place(struct link *link, struct incoming *message, uint64_t offset,
                          const char *body, size_t size) {
  struct device_link *state = link->device;
  uint64_t previous = state->in.copy;
  if (!start_copies(link, message, offset, body, size) ||
      !device_link_survives(link, device_queue_wait(state->in.queue, previous, &thread_error)))
    return;
  settle_lent(state);
  state->in.lender = message;
  state->in.cost = link->unsettled.cost;
  state->in.answer = link->unsettled.answer;
  link->unsettled.cost = 0;
  link->unsettled.body = false;
  link->unsettled.answer = false;
  state->in.timer.fire = stop_waiting;
  lane_set_timer(link->lane, &state->in.timer, clock_now() + LENDING_TIME);
}

void device_receive_bytes(struct link *link, struct incoming *message, uint64_t offset,
                          const char *bytes, size_t size, bool is_body) {
  int device = message->device->buffer.device;
  if (!turn_to(link, device))
    return;
  if (is_body && can_copy_in_place(link, bytes, device)) {
    copy_in_place(link, message, offset, bytes, size);
    return;
  }
  if (link->device->in.lender)
    device_receive_drain(link);
  copy_through_chunks(link, message, offset, bytes, size);
}

/* ---- Bodies that the van puts in place ---- */

bool device_receive_place(struct link *link, struct landing *landing, struct piece target) {
  struct device_chunk *chunk =
      device_link_of(link) ? take_chunk(link, landing->message->device->buffer.device) : NULL;
  if (!chunk)
    return false;
  landing->kind = LANDING_FOR_DEVICE;
  landing->chunk = chunk;
  landing->target = target.address;
  landing->span =
      (struct span){chunk->region->address, min_size(target.size, DEVICE_CHUNK_SIZE), NULL};
  return true;
}

/* A part of the transit slab is given back at once, but the van is filling others meanwhile. */
void device_receive_landed(struct link *link, const struct landing *landing) {
  int device = landing->message->device->buffer.device;
  if (!turn_to(link, device))
    return;
  if (landing->kind == LANDING_STAGED)
    device_link_pin(link, landing->span.region, device);
  start_copy(link, landing->target, landing->span.address, landing->span.size);
  if (landing->kind == LANDING_STAGED)
    device_receive_drain(link);
  else
    note_copy(landing->chunk, link->device);
}
