#include "transport/gpu/receive.h"

#include "transport/link/frame_writer.h"

#include <stdlib.h>
#include <string.h>

/* Chunks are so small that all those in use fit in a core's own cache. */
#define GPU_CHUNK_SIZE (128 * KIB)

/* A chunk is reused only after this many others, by which time its copy has usually ended. */
#define CHUNK_REUSE_DELAY 3

/* How long a lent body stays unsettled in the hope that the next body's copy can overlap its own.
 */
#define LENT_BODY_WAIT (100 * MICROSECOND)

/* The copy of the lent body has ended. */
static void settle_lent_body(struct link *link) {
  struct gpu_receiver *receiver = &link->gpu->receiver;
  if (!receiver->lender)
    return;
  receiver->lender = NULL;
  loop_clear_timer(link_loop(link), &receiver->timer);
  credit_settle(link, receiver->debt);
  frames_schedule_flush(link);
  if (link->state == LINK_UP)
    link_check_intact(link);
}

void gpu_receive_drain(struct link *link) {
  if (!link->gpu || !link->gpu->receiver.queue)
    return;
  gpu_link_await(link, link->gpu->receiver.queue, link->gpu->receiver.copy);
  settle_lent_body(link);
}

void gpu_receive_finish(struct link *link, const struct incoming *message) {
  gpu_receive_drain(link);
  struct error error;
  if (message->region && (link->ops->reach & REGION_PINNED))
    gpu_link_check(link, device_flush_direct(message->gpu->buffer.device, &error), &error);
}

void gpu_receive_before_body(struct link *link, const struct incoming *message) {
  const struct incoming *lender = link->gpu->receiver.lender;
  if (lender && (lender != message || message->destination != TO_PIECES))
    gpu_receive_drain(link);
}

/* Makes the link's next copies go to that GPU. */
static bool select_device(struct link *link, int device) {
  struct device_queue *queue = gpu_link_queue(link, device, FLOW_IN);
  if (queue && link->gpu->receiver.queue != queue) {
    gpu_receive_drain(link);
    link->gpu->receiver.queue = queue;
    link->gpu->receiver.copy = 0;
  }
  return queue != NULL;
}

static bool start_copy(struct link *link, char *to, const char *from, size_t size) {
  struct gpu_receiver *receiver = &link->gpu->receiver;
  atomic_fetch_add(&link->lane->counters.copied_bytes, size);
  struct error error;
  pslite_status status =
      device_queue_copy(receiver->queue, DEVICE_FROM_HOST, to, from, size, &receiver->copy, &error);
  return gpu_link_check(link, status, &error);
}

static bool start_copies(struct link *link, struct incoming *message, uint64_t offset,
                         const char *bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    struct piece piece = cursor_at(&message->values, offset + done);
    size_t part = min_size(piece.size, size - done);
    if (!start_copy(link, piece.address, bytes + done, part))
      return false;
    done += part;
  }
  return true;
}

/* ---- Chunks ---- */

static struct gpu_chunk *make_chunk(struct link *link, int device) {
  struct error error;
  struct gpu_chunk *chunk = calloc(1, sizeof *chunk);
  pslite_status status =
      chunk ? memory_make_slab(lane_memory(link->lane), GPU_CHUNK_SIZE, 0, &chunk->region, &error)
            : FAIL(&error, PSLITE_NO_MEMORY, "out of memory");
  if (!gpu_link_check(link, status, &error) || !chunk) {
    free(chunk);
    return NULL;
  }
  gpu_link_pin(link, chunk->region, device);
  return chunk;
}

struct gpu_chunk *gpu_receive_take_chunk(struct link *link, int device) {
  if (!gpu_link_of(link))
    return NULL;
  struct free_list *chunks = &link->lane->gpu->chunks;
  if (chunks->count <= CHUNK_REUSE_DELAY)
    return make_chunk(link, device);
  struct gpu_chunk *chunk = CONTAINER_OF(chunks->first, struct gpu_chunk, entry);
  bool is_free = !chunk->queue || gpu_link_await(link, chunk->queue, chunk->copy);
  chunk->queue = NULL;
  if (!is_free)
    return NULL;
  free_list_take(chunks);
  return chunk;
}

void gpu_receive_put_chunk(struct link *link, struct gpu_chunk *chunk) {
  free_list_put_last(&link->lane->gpu->chunks, &chunk->entry);
}

static void note_copy_from(struct gpu_chunk *chunk, const struct link *link) {
  chunk->queue = link->gpu->receiver.queue;
  chunk->copy = link->gpu->receiver.copy;
}

/* Staging room is reused at once, so a copy from there is awaited. The van fills other parts of the
 * room meanwhile. */
void gpu_receive_landed(struct link *link, int device, char *to, struct span from,
                        struct gpu_chunk *chunk) {
  if (!select_device(link, device))
    return;
  if (!chunk)
    gpu_link_pin(link, from.region, device);
  start_copy(link, to, from.address, from.size);
  if (chunk)
    note_copy_from(chunk, link);
  else
    gpu_receive_drain(link);
}

/* ---- Bytes that the van has in memory ---- */

static void copy_through_chunks(struct link *link, struct incoming *message, uint64_t offset,
                                const char *bytes, size_t size) {
  for (size_t done = 0; done < size && link->state == LINK_UP; done += GPU_CHUNK_SIZE) {
    struct gpu_chunk *chunk = gpu_receive_take_chunk(link, message->gpu->buffer.device);
    if (!chunk)
      return;
    size_t part = min_size(size - done, GPU_CHUNK_SIZE);
    memcpy(chunk->region->address, bytes + done, part);
    start_copies(link, message, offset + done, chunk->region->address, part);
    note_copy_from(chunk, link);
    gpu_receive_put_chunk(link, chunk);
  }
}

static bool can_copy_in_place(struct link *link, const char *body, int device) {
  if (!link->credit.delivery.is_in_place || !link->ops->pin_body)
    return false;
  struct error error;
  pslite_status status = link->ops->pin_body(link->van, body, device, &error);
  if (status == PSLITE_SYSTEM) {
    error_set(&error,
              "a peer's shared memory can't be pinned for GPU %d: %s. That needs a GPU and a "
              "driver that can pin read-only memory",
              device, error.text);
    gpu_report_staging(link_transport(link), STAGING_NO_PIN, error.text);
  }
  return status == PSLITE_OK;
}

static void stop_waiting_for_next_body(struct timer *timer) {
  gpu_receive_drain(CONTAINER_OF(timer, struct gpu_link, receiver.timer)->link);
}

/* Starts this body's copy, and then settles the previous body instead of this one. */
static void copy_in_place(struct link *link, struct incoming *message, uint64_t offset,
                          const char *body, size_t size) {
  struct gpu_receiver *receiver = &link->gpu->receiver;
  uint64_t previous = receiver->copy;
  if (!start_copies(link, message, offset, body, size) ||
      !gpu_link_await(link, receiver->queue, previous))
    return;
  settle_lent_body(link);
  receiver->lender = message;
  receiver->debt = credit_take_over_delivery(link);
  receiver->timer.fire = stop_waiting_for_next_body;
  loop_set_timer(link_loop(link), &receiver->timer, clock_now() + LENT_BODY_WAIT);
}

void gpu_receive_bytes(struct link *link, struct incoming *message, uint64_t offset,
                       const char *bytes, size_t size, bool is_body) {
  int device = message->gpu->buffer.device;
  if (!select_device(link, device))
    return;
  if (is_body && can_copy_in_place(link, bytes, device)) {
    copy_in_place(link, message, offset, bytes, size);
    return;
  }
  if (link->gpu->receiver.lender)
    gpu_receive_drain(link);
  copy_through_chunks(link, message, offset, bytes, size);
}
