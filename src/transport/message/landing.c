#include "transport/message/landing.h"

#include "base/text.h"
#include "transport/gpu/receive.h"
#include "transport/message/receive.h"

#include <stdlib.h>
#include <string.h>

/* A chunk is small enough to be in a core's own cache when the handler reads it. */
#define LANDING_CHUNK_SIZE (128 * KIB)
#define MAX_STAGED_LANDING (256 * KIB)

static struct landings *landings_of(const struct link *link) {
  return &message_link_of(link)->landings;
}

static char *take_chunk(struct lane *lane) {
  void *chunk = free_list_take(&lane->landing_chunks);
  return chunk ? chunk : aligned_alloc(CHUNK_SIZE, LANDING_CHUNK_SIZE);
}

void landing_trim(struct lane *lane, size_t keep) {
  while (lane->landing_chunks.count > keep)
    free(free_list_take(&lane->landing_chunks));
}

static void release(struct link *link, struct landing *landing) {
  if (landing->kind == LANDING_STAGED)
    arena_give(&link->endpoint->staging_in, landing->span.address, landing->span.size);
  else if (landing->kind == LANDING_CHUNK)
    free_list_put(&link->lane->landing_chunks, (void *)landing->span.address);
  else if (landing->kind == LANDING_GPU_CHUNK)
    gpu_receive_put_chunk(link, landing->gpu_chunk);
  else if (landing->span.region)
    region_drop(landing->span.region);
  landing->message->landings--;
  landings_of(link)->done++;
}

void landings_abandon(struct link *link) {
  struct landings *landings = landings_of(link);
  while (landings->done != landings->made)
    release(link, &landings->ring[landings->done % VAN_MAX_LANDINGS]);
  landings->message = NULL;
}

/* Returns where at most `size` of the message's next bytes belong. The address is NULL if they are
 * dropped, or go to the handler in chunks. */
static struct piece find_target(struct incoming *message, size_t size) {
  if (message->placed < message->index_size)
    return (struct piece){message->index ? message->index + message->placed : NULL,
                          min_size(size, message->index_size - message->placed)};
  if (message->destination != TO_PIECES)
    return (struct piece){NULL, size};
  struct piece piece = cursor_at(&message->values, message->placed - message->index_size);
  return (struct piece){piece.address, min_size(piece.size, size)};
}

static bool is_for_chunks(const struct landing *landing) {
  return landing->message->destination == TO_CHUNKS &&
         landing->offset >= landing->message->index_size;
}

static bool is_for_gpu(const struct landing *landing) {
  return UNLIKELY(landing->message->gpu) && landing->offset >= landing->message->index_size;
}

/* Shortens a landing of `size` bytes to `limit`. A handler's chunk ends where values may be cut. */
static size_t shorten(const struct landing *landing, size_t size, size_t limit) {
  if (size <= limit || !is_for_chunks(landing))
    return min_size(size, limit);
  uint64_t offset = landing->offset - landing->message->index_size;
  return cutter_cut(&landing->message->cutter, offset + limit) - offset;
}

/* Returns a reference to a region that holds the message's next bytes, at `address`, or NULL. */
static struct region *find_region(struct link *link, struct incoming *message, char *address) {
  struct memory *memory = lane_memory(link->lane);
  struct region *region = memory_find(memory, address, link->ops->reach | REGION_WRITABLE);
  if (region || link->ops->reach != REGION_PINNED || message->gpu)
    return region;
  size_t rest = find_target(message, message->total - message->placed).size;
  return memory_pin_transient(memory, address, rest, REGION_WRITABLE, &message->transient);
}

/* For a van that can write only to regions. Returns false if its staging room is full. */
static bool land_in_region(struct link *link, struct landing *landing, struct piece target) {
  struct incoming *message = landing->message;
  struct region *region = message->placed >= message->index_size ? message->region : NULL;
  if (region)
    region_hold(region);
  else if (target.address)
    region = find_region(link, message, target.address);
  size_t reachable =
      region && target.address ? region_reach(region, target.address, target.size) : 0;
  if (reachable) {
    landing->span = (struct span){target.address, reachable, region};
    return true;
  }
  if (region)
    region_drop(region);
  struct arena *room = &link->endpoint->staging_in;
  size_t limit = max_size(round_down(room->size / 4, CHUNK_SIZE), CHUNK_SIZE);
  size_t size = shorten(landing, target.size, min_size(limit, MAX_STAGED_LANDING));
  landing->kind = LANDING_STAGED;
  landing->target = target.address;
  landing->span = (struct span){arena_take(room, size), size, room->region};
  return landing->span.address != NULL;
}

static bool land_in_gpu_chunk(struct link *link, struct landing *landing, struct piece target) {
  landing->gpu_chunk = gpu_receive_take_chunk(link, landing->message->gpu->buffer.device);
  if (!landing->gpu_chunk)
    return false;
  const struct region *region = landing->gpu_chunk->region;
  landing->kind = LANDING_GPU_CHUNK;
  landing->target = target.address;
  landing->span = (struct span){region->address, min_size(target.size, region->size), NULL};
  return true;
}

/* For a van that can write to any host memory. Returns false if the link has broken. */
static bool land_anywhere(struct link *link, struct landing *landing, struct piece target) {
  if (target.address && is_for_gpu(landing))
    return land_in_gpu_chunk(link, landing, target);
  if (target.address) {
    landing->span = (struct span){target.address, target.size, NULL};
  } else if (!is_for_chunks(landing)) {
    landing->span =
        (struct span){link->lane->discarded, min_size(target.size, LANE_DISCARD_SIZE), NULL};
  } else {
    landing->kind = LANDING_CHUNK;
    landing->span = (struct span){take_chunk(link->lane),
                                  shorten(landing, target.size, LANDING_CHUNK_SIZE), NULL};
    if (!landing->span.address)
      link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY, "there is no memory to receive a value into");
  }
  return landing->span.address != NULL;
}

/* A van that runs ahead must not pass a frame that this end has not seen yet. */
static bool begin_frame(struct link *link, const struct van_frame *from, bool ahead) {
  struct frame frame;
  if (!receive_head(link, from, &frame) ||
      (ahead && frame.head.ordinal != link->reader.next_ordinal))
    return false;
  struct incoming *message = frame_accept(link, &frame, from->body_size);
  if (!message)
    return false;
  receive_inline(link, message, &frame);
  struct landings *landings = landings_of(link);
  landings->message = message;
  landings->end = message->placed + from->body_size;
  landings->debt = frame_debt_of(&frame, from->body_size);
  return true;
}

/* Returns false if the destination cannot be chosen yet, or the link has broken. */
static bool choose_destination(struct link *link, struct incoming *message, bool ahead) {
  const struct side *side = link->side;
  if (message->destination == TO_VIEW)
    return link_reject(link, "a value that is only partly in place");
  if (message->placed < message->index_size || message->destination != TO_UNDECIDED)
    return true;
  if (message->landings ||
      (ahead && side->may_choose_early && !side->may_choose_early(link, message)))
    return false;
  side->choose(link, message, VIEW_NONE);
  return link->state == LINK_UP;
}

static bool make_landing(struct link *link, const struct van_frame *from, bool ahead,
                         struct van_landing *result) {
  struct landings *landings = landings_of(link);
  if (!landings->message && !begin_frame(link, from, ahead))
    return false;
  struct incoming *message = landings->message;
  if (!choose_destination(link, message, ahead))
    return false;
  struct landing *landing = &landings->ring[landings->made % VAN_MAX_LANDINGS];
  *landing = (struct landing){.message = message, .offset = message->placed};
  struct piece target = find_target(message, landings->end - message->placed);
  if (!(link->ops->reach ? land_in_region(link, landing, target)
                         : land_anywhere(link, landing, target)))
    return false;
  landings->made++;
  message->landings++;
  message->placed += landing->span.size;
  if (message->placed == landings->end) {
    landing->debt = landings->debt;
    landings->message = NULL;
  }
  *result = (struct van_landing){landing->span, landing};
  return true;
}

bool landing_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                   struct van_landing *landing) {
  struct link *link = owner;
  if (link->state == LINK_GREETING && !ahead)
    link_reject(link, "data before its greeting");
  if (link->state == LINK_UP && make_landing(link, frame, ahead, landing))
    return true;
  if (ahead || link->ops->reach)
    return false;
  /* The link is broken, but this van cannot be told to wait, so the bytes are discarded. */
  size_t size = min_size(frame->body_size - offset, LANE_DISCARD_SIZE);
  *landing = (struct van_landing){{link->lane->discarded, size, NULL}, NULL};
  return true;
}

/* Brings the bytes of a landing to their destination. */
static void pass_on(struct link *link, const struct landing *landing) {
  struct incoming *message = landing->message;
  const struct span *span = &landing->span;
  if (landing->target && is_for_gpu(landing)) {
    gpu_receive_landed(link, message->gpu->buffer.device, landing->target, *span,
                       landing->gpu_chunk);
  } else if (landing->target) {
    memcpy(landing->target, span->address, span->size);
    atomic_fetch_add(&link->lane->counters.copied_bytes, span->size);
  } else if (is_for_chunks(landing)) {
    link->side->chunk(link, message, landing->offset - message->index_size, span->address,
                      span->size);
  } else if (landing->kind == LANDING_DIRECT && span->region) {
    int number = region_collect(span->region, span->address, span->size);
    if (number)
      link_break(link, CAUSE_OURS, PSLITE_SYSTEM, "cannot read a value from shared memory: %s",
                 errno_text(number).text);
  }
}

void landing_landed(void *owner, const struct van_landing *landed) {
  struct link *link = owner;
  struct landing *landing = landed->cookie;
  if (link->state != LINK_UP)
    return;
  link->keepalive.has_received = true;
  struct incoming *message = landing->message;
  pass_on(link, landing);
  message->arrived += landing->span.size;
  credit_begin_delivery(link, landing->debt, false);
  release(link, landing);
  receive_advance(link, message);
}

pslite_status landing_get_buffer(struct link *link, struct incoming *message, struct buffer *buffer,
                                 struct error *error) {
  const struct van_ops *ops = link->ops;
  struct memory *memory = lane_memory(link->lane);
  size_t size = message->wire.value_size;
  if (!ops->reach || ops->lends_bodies || size <= link->terms.max_head ||
      !memory_try_pool_buffer(memory, size, ops->reach, buffer))
    return memory_get_buffer(memory, size, buffer, error);
  message->region = buffer->region;
  return PSLITE_OK;
}
