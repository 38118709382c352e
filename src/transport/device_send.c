/* Outgoing values on a GPU are copied into the port's pinned slab, several bodies ahead of the one
 * being sent. On shm the peer reads that slab in place. */
#include "transport/device_link.h"

#include <string.h>

#define STAGE_SIZE (16 * MIB)
#define PREFETCH_SIZE (4 * MIB)

/* A value of a few bodies gets smaller ones, so that their copies and transfers still overlap. */
#define FEW_BODIES (4 * MIB)
#define SMALL_BODY (256 * KIB)

static struct prefetch *prefetch_at(struct device_link *state, unsigned number) {
  return &state->out.ring[number % MAX_PREFETCHES];
}

void device_send_discard(struct link *link) {
  struct device_link *state = link->device;
  while (state->out.used != state->out.made) {
    struct prefetch *prefetch = prefetch_at(state, state->out.used++);
    device_link_survives(link, device_queue_wait(state->out.queue, prefetch->copy, &thread_error));
    arena_give(&link->port->out, prefetch->staged, prefetch->size);
  }
  state->out.size = 0;
  state->out.message = NULL;
}

static pslite_status make_stage(struct port *port, struct error *error) {
  struct lane *lane = port->lane;
  const struct transport *transport = lane->transport;
  size_t pool_size = transport->config.settings->pool_size;
  size_t size =
      pool_size ? min_size(STAGE_SIZE, pool_size / 2 / transport->lane_count) : STAGE_SIZE;
  size = max_size(round_down(size, 64 * KIB), 64 * KIB);
  struct region **stage = &lane->device->stages[port - lane->ports];
  pslite_status status =
      *stage ? PSLITE_OK : memory_make_slab(transport->config.memory, size, 0, stage, error);
  port->share = port_share(size, (size_t)transport->peer_count);
  return status == PSLITE_OK ? arena_init(&port->out, *stage, 0, size, error) : status;
}

static bool begin(struct link *link, struct outgoing *message, uint64_t offset) {
  int device = message->device->buffer.device;
  struct device_queue *queue = device_link_queue(link, device, FLOW_OUT);
  if (!queue || (!link->port->out.region &&
                 !device_link_survives(link, make_stage(link->port, &thread_error))))
    return false;
  device_link_pin(link, link->port->out.region, device);
  device_send_discard(link);
  struct device_link *state = link->device;
  state->out.message = message;
  state->out.queue = queue;
  state->out.values = message->values;
  state->out.next = offset;
  return link->state == LINK_UP;
}

/* A peer on this host reads a value of one body where it is staged. */
static size_t body_limit(const struct link *link, const struct outgoing *message) {
  const struct port *port = link->port;
  bool stays_whole = port->ops->lends && !message->chunked;
  size_t limit = message->wire.value_size < FEW_BODIES && !stays_whole ? SMALL_BODY : VAN_MAX_BODY;
  limit = min_size(min_size(limit, link->max_body), port->share / 2);
  return max_size(round_down(limit, CHUNK_SIZE), CHUNK_SIZE);
}

/* False if there is no room for another, or after a failure. */
static bool prefetch_one(struct link *link, struct outgoing *message) {
  struct device_link *state = link->device;
  struct piece source =
      body_cut(message, &state->out.values, state->out.next, body_limit(link, message));
  struct prefetch *prefetch = prefetch_at(state, state->out.made);
  prefetch->size = source.size;
  prefetch->staged = arena_take(&link->port->out, source.size);
  if (!prefetch->staged)
    return false;
  if (!device_link_survives(link, device_queue_copy(state->out.queue, DEVICE_TO_HOST,
                                                    prefetch->staged, source.address, source.size,
                                                    &prefetch->copy, &thread_error))) {
    arena_give(&link->port->out, prefetch->staged, source.size);
    return false;
  }
  state->out.made++;
  state->out.size += source.size;
  state->out.next += source.size;
  return true;
}

static bool wants_more(const struct link *link, const struct outgoing *message) {
  const struct device_link *state = link->device;
  return state->out.next < message->wire.value_size &&
         state->out.made - state->out.used < MAX_PREFETCHES && state->out.size < PREFETCH_SIZE &&
         link->staged_size + state->out.size < link->port->share;
}

void device_send_choose(struct link *link, struct outgoing *message, uint64_t offset,
                        struct sent_body *body, struct span *span, bool *go_inline) {
  struct device_link *state = link->device;
  bool goes_on =
      state && state->out.message == message && state->out.next - state->out.size == offset;
  if (!goes_on && !begin(link, message, offset))
    return;
  state = link->device;
  while (wants_more(link, message) && prefetch_one(link, message)) {
  }
  if (link->state != LINK_UP)
    return;
  if (!state->out.size) {
    /* Other links hold the whole slab, and their peers may be stuck: depend on none of them. */
    *go_inline = link->staged_size == 0;
    state->out.message = NULL;
    return;
  }
  const struct prefetch *first = prefetch_at(state, state->out.used);
  if (!device_link_survives(link, device_queue_wait(state->out.queue, first->copy, &thread_error)))
    return;
  *body = (struct sent_body){.staged = first->staged, .size = first->size, .is_prefetched = true};
  *span = (struct span){first->staged, first->size, link->port->out.region};
}

void device_send_commit(struct link *link) {
  struct device_link *state = link->device;
  size_t size = prefetch_at(state, state->out.used++)->size;
  state->out.size -= size;
  link->staged_size += size;
  if (state->out.next == state->out.message->wire.value_size && !state->out.size)
    state->out.message = NULL;
}

bool device_send_inline(struct link *link, struct outgoing *message, char *to, size_t size) {
  if (link->device)
    device_send_discard(link);
  memset(to + size, 0, round_up(size, 8) - size);
  const char *from = body_source(message, message->sent, size).address;
  return device_link_survives(link, device_copy(message->device->buffer.device, DEVICE_TO_HOST, to,
                                                from, size, &thread_error));
}
