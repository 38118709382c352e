/* Tells a van where to put a body: where it is wanted if the van can reach that, and otherwise in a
 * chunk from which it is copied or handed to the application. */
#include "transport/device_link.h"
#include "transport/link.h"

#include <stdlib.h>
#include <string.h>

/* Small enough to be in a core's own cache when the application reads it. */
#define LANDING_CHUNK_SIZE (128 * KIB)
#define MAX_STAGED_LANDING (256 * KIB)

static char *take_chunk(struct lane *lane) {
  void **chunk = lane->spare_chunks;
  if (!chunk)
    return aligned_alloc(CHUNK_SIZE, LANDING_CHUNK_SIZE);
  lane->spare_chunks = *chunk;
  return (char *)chunk;
}

static void give_chunk(struct lane *lane, void *chunk) {
  *(void **)chunk = lane->spare_chunks;
  lane->spare_chunks = chunk;
}

void landing_trim(struct lane *lane, unsigned keep) {
  void **rest = &lane->spare_chunks;
  for (; keep && *rest; keep--)
    rest = *rest;
  while (*rest) {
    void **chunk = *rest;
    *rest = *chunk;
    free(chunk);
  }
}

static void release(struct link *link, struct landing *landing) {
  if (landing->kind == LANDING_STAGED)
    arena_give(&link->port->in, landing->span.address, landing->span.size);
  else if (landing->kind == LANDING_CHUNK)
    give_chunk(link->lane, landing->span.address);
  else if (landing->kind == LANDING_FOR_DEVICE)
    device_receive_release(link->lane, landing->chunk);
  else if (landing->span.region)
    region_drop(landing->span.region);
  landing->message->landings--;
  link->landings_done++;
}

void landing_forget_all(struct link *link) {
  while (link->landings_done != link->landings_made)
    release(link, &link->landings[link->landings_done % VAN_MAX_LANDINGS]);
  link->placing.message = NULL;
}

/* Where the message's next bytes are wanted, at most `size` of them; no address if nowhere. */
static struct piece find_target(struct incoming *message, size_t size) {
  if (message->placed < message->index_size)
    return (struct piece){message->index ? message->index + message->placed : NULL,
                          min_size(size, message->index_size - message->placed)};
  if (message->destination != TO_PIECES)
    return (struct piece){NULL, size};
  struct piece piece = cursor_at(&message->values, message->placed - message->index_size);
  return (struct piece){piece.address, min_size(piece.size, size)};
}

static bool wants_chunks(const struct incoming *message, uint64_t offset) {
  return message->destination == TO_CHUNKS && offset >= message->index_size;
}

static bool is_for_device(const struct landing *landing) {
  return UNLIKELY(landing->message->device) && landing->offset >= landing->message->index_size;
}

static size_t cut(struct incoming *message, size_t size, size_t limit) {
  if (size <= limit || !wants_chunks(message, message->placed))
    return min_size(size, limit);
  uint64_t offset = message->placed - message->index_size;
  return cutter_cut(&message->cutter, offset + limit) - offset;
}

static bool land_within_reach(struct link *link, struct landing *landing, struct piece target) {
  struct port *port = link->port;
  struct incoming *message = landing->message;
  struct region *region = message->placed >= message->index_size ? message->region : NULL;
  if (region)
    region_hold(region);
  else if (target.address)
    region = memory_find(link->lane->transport->config.memory, target.address,
                         port->ops->reach | REGION_WRITABLE);
  size_t reachable =
      region && target.address ? region_reach(region, target.address, target.size) : 0;
  if (reachable) {
    landing->span = (struct span){target.address, reachable, region};
    return true;
  }
  if (region)
    region_drop(region);
  size_t limit = max_size(round_down(port->in.size / 4, CHUNK_SIZE), CHUNK_SIZE);
  size_t size = cut(message, target.size, min_size(limit, MAX_STAGED_LANDING));
  landing->kind = LANDING_STAGED;
  landing->target = target.address;
  landing->span = (struct span){arena_take(&port->in, size), size, port->in.region};
  return landing->span.address != NULL;
}

static bool land_anywhere(struct link *link, struct landing *landing, struct piece target) {
  struct incoming *message = landing->message;
  if (target.address && is_for_device(landing))
    return device_receive_place(link, landing, target);
  if (target.address) {
    landing->span = (struct span){target.address, target.size, NULL};
  } else if (!wants_chunks(message, message->placed)) {
    landing->span = (struct span){link->lane->drain, min_size(target.size, LANE_DRAIN_SIZE), NULL};
  } else {
    landing->kind = LANDING_CHUNK;
    landing->span =
        (struct span){take_chunk(link->lane), cut(message, target.size, LANDING_CHUNK_SIZE), NULL};
    if (!landing->span.address) {
      error_set(&thread_error, "there is no memory to receive a value into");
      link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY);
    }
  }
  return landing->span.address != NULL;
}

/* Running ahead must not pass a frame that has not been seen. */
static bool begin_frame(struct link *link, const struct van_frame *from, bool ahead) {
  struct frame frame;
  if (!receive_head(link, from, &frame) || (ahead && frame.head.ordinal != link->expected_ordinal))
    return false;
  struct incoming *message = receive_open(link, &frame, from->body_size);
  if (!message)
    return false;
  receive_inline(link, message, &frame);
  link->placing.message = message;
  link->placing.end = message->placed + from->body_size;
  link->placing.cost = frame.cost;
  link->placing.answer = frame.head.flags & WIRE_ANSWER;
  return true;
}

static bool choose_destination(struct link *link, struct incoming *message, bool ahead) {
  if (message->destination == TO_VIEW) {
    link_violation(link, "a value that is only partly in place");
    return false;
  }
  if (message->placed < message->index_size || message->destination != TO_UNDECIDED)
    return true;
  if (message->landings || (ahead && !link_side(link)->may_run_ahead(link, message)))
    return false;
  link_side(link)->choose(link, message, OFFER_NONE);
  return link->state == LINK_UP;
}

static bool place(struct link *link, const struct van_frame *from, bool ahead,
                  struct van_landing *result) {
  if (!link->placing.message && !begin_frame(link, from, ahead))
    return false;
  struct incoming *message = link->placing.message;
  if (!choose_destination(link, message, ahead))
    return false;
  struct landing *landing = &link->landings[link->landings_made % VAN_MAX_LANDINGS];
  *landing = (struct landing){.message = message, .offset = message->placed};
  struct piece target = find_target(message, link->placing.end - message->placed);
  if (!(link->port->ops->reach ? land_within_reach : land_anywhere)(link, landing, target))
    return false;
  link->landings_made++;
  message->landings++;
  message->placed += landing->span.size;
  if (message->placed == link->placing.end) {
    landing->cost = link->placing.cost;
    landing->answer = link->placing.answer;
    link->placing.message = NULL;
  }
  *result = (struct van_landing){landing->span, landing};
  return true;
}

bool landing_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                   struct van_landing *landing) {
  struct link *link = owner;
  if (link->state == LINK_GREETING && !ahead)
    link_violation(link, "data before its greeting");
  if (link->state == LINK_UP && place(link, frame, ahead, landing))
    return true;
  if (ahead || link->port->ops->reach)
    return false;
  /* The link is broken, but this van can't be told to wait. */
  size_t size = min_size(frame->body_size - offset, LANE_DRAIN_SIZE);
  *landing = (struct van_landing){{link->lane->drain, size, NULL}, NULL};
  return true;
}

static void collect(struct link *link, const struct span *span) {
  int number = region_collect(span->region, span->address, span->size);
  if (number)
    link_break(link, CAUSE_OURS,
               FAIL_ERRNO(&thread_error, number, "cannot read a value from shared memory"));
}

void landing_landed(void *owner, const struct van_landing *landed) {
  struct link *link = owner;
  struct landing *landing = landed->cookie;
  if (link->state != LINK_UP)
    return;
  link->heard = true;
  struct incoming *message = landing->message;
  const struct span *span = &landing->span;
  if (landing->target && is_for_device(landing)) {
    device_receive_landed(link, landing);
  } else if (landing->target) {
    memcpy(landing->target, span->address, span->size);
    atomic_fetch_add(&link->lane->counters.copied_bytes, span->size);
  } else if (wants_chunks(message, landing->offset)) {
    link_side(link)->chunk(link, message, landing->offset - message->index_size, span->address,
                           span->size);
  } else if (landing->kind == LANDING_DIRECT && span->region) {
    collect(link, span);
  }
  message->arrived += span->size;
  link->unsettled.cost = landing->cost;
  link->unsettled.body = landing->cost != 0;
  link->unsettled.answer = landing->answer;
  release(link, landing);
  receive_advance(link, message);
}

pslite_status landing_get_buffer(struct link *link, struct incoming *message, struct buffer *buffer,
                                 struct error *error) {
  const struct van_ops *ops = link->port->ops;
  struct memory *memory = link->lane->transport->config.memory;
  size_t size = message->wire.value_size;
  if (!ops->reach || ops->lends || size <= link->max_head ||
      !memory_try_pool_buffer(memory, size, ops->reach, buffer))
    return memory_get_buffer(memory, size, buffer, error);
  message->region = buffer->region;
  return PSLITE_OK;
}
