#include "transport/gpu/send.h"

#include <string.h>

#define STAGING_SIZE (16 * MIB)
#define PREFETCH_SIZE (4 * MIB)

/* A value below SMALL_VALUE is cut into smaller bodies, so that copies and transfers overlap. */
#define SMALL_VALUE (4 * MIB)
#define SMALL_BODY (256 * KIB)

static struct prefetch *prefetch_at(struct gpu_sender *sender, unsigned number) {
  return &sender->ring[number % GPU_MAX_PREFETCHES];
}

void gpu_send_discard(struct link *link, const struct outgoing *message) {
  if (!link->gpu || (message && message != link->gpu->sender.message))
    return;
  struct gpu_sender *sender = &link->gpu->sender;
  while (sender->used != sender->made) {
    struct prefetch *prefetch = prefetch_at(sender, sender->used++);
    gpu_link_await(link, sender->queue, prefetch->copy);
    arena_give(&link->endpoint->staging_out, prefetch->staged.address, prefetch->staged.size);
  }
  sender->size = 0;
  sender->message = NULL;
}

/* Gives staging room to the endpoint of a van that has no transit slab. */
static bool make_staging_room(struct link *link) {
  struct lane *lane = link->lane;
  size_t pool_size = lane->transport->config.settings->pool_size;
  size_t size = pool_size ? min_size(STAGING_SIZE, pool_size / 2 / lane->transport->lane_count)
                          : STAGING_SIZE;
  size = max_size(round_down(size, 64 * KIB), 64 * KIB);
  struct error error;
  struct region **slab = &lane->gpu->staging[link->endpoint - lane->endpoints];
  pslite_status status =
      *slab ? PSLITE_OK : memory_make_slab(lane_memory(lane), size, 0, slab, &error);
  if (status == PSLITE_OK)
    status = lane_set_staging(link->endpoint, *slab, size, &error);
  return gpu_link_check(link, status, &error);
}

static bool begin_message(struct link *link, struct outgoing *message, uint64_t offset) {
  int device = message->gpu->buffer.device;
  struct device_queue *queue = gpu_link_queue(link, device, FLOW_OUT);
  if (!queue || (!link->endpoint->staging_out.region && !make_staging_room(link)))
    return false;
  gpu_link_pin(link, link->endpoint->staging_out.region, device);
  gpu_send_discard(link, NULL);
  struct gpu_sender *sender = &link->gpu->sender;
  sender->message = message;
  sender->queue = queue;
  sender->values = message->values;
  sender->next = offset;
  return link->state == LINK_UP;
}

/* A peer on this host can read a value in place only if it is one body. */
static size_t body_limit(const struct link *link, const struct outgoing *message) {
  bool stays_whole = link->ops->lends_bodies && !message->is_chunked;
  size_t limit = message->wire.value_size < SMALL_VALUE && !stays_whole ? SMALL_BODY : VAN_MAX_BODY;
  limit = min_size(min_size(limit, link->terms.max_body), link->endpoint->staging_per_link / 2);
  return max_size(round_down(limit, CHUNK_SIZE), CHUNK_SIZE);
}

/* Starts the copy of one more body. Returns false if there is no room, or after a failure. */
static bool prefetch_body(struct link *link, struct outgoing *message) {
  struct gpu_sender *sender = &link->gpu->sender;
  struct arena *room = &link->endpoint->staging_out;
  struct piece source =
      outgoing_cut(message, &sender->values, sender->next, body_limit(link, message));
  struct prefetch *prefetch = prefetch_at(sender, sender->made);
  prefetch->staged = (struct piece){arena_take(room, source.size), source.size};
  if (!prefetch->staged.address)
    return false;
  struct error error;
  pslite_status status = device_queue_copy(sender->queue, DEVICE_TO_HOST, prefetch->staged.address,
                                           source.address, source.size, &prefetch->copy, &error);
  if (!gpu_link_check(link, status, &error)) {
    arena_give(room, prefetch->staged.address, source.size);
    return false;
  }
  sender->made++;
  sender->size += source.size;
  sender->next += source.size;
  return true;
}

static bool should_prefetch(const struct link *link, const struct outgoing *message) {
  const struct gpu_sender *sender = &link->gpu->sender;
  return sender->next < message->wire.value_size &&
         sender->made - sender->used < GPU_MAX_PREFETCHES && sender->size < PREFETCH_SIZE &&
         link->writer.staged_size + sender->size < link->endpoint->staging_per_link;
}

struct piece gpu_send_stage(struct link *link, struct outgoing *message, uint64_t offset) {
  bool continues = link->gpu && link->gpu->sender.message == message &&
                   link->gpu->sender.next - link->gpu->sender.size == offset;
  if (!continues && !begin_message(link, message, offset))
    return (struct piece){0};
  while (should_prefetch(link, message) && prefetch_body(link, message)) {
  }
  struct gpu_sender *sender = &link->gpu->sender;
  if (!sender->size)
    sender->message = NULL;
  const struct prefetch *first = prefetch_at(sender, sender->used);
  bool is_staged =
      sender->size && link->state == LINK_UP && gpu_link_await(link, sender->queue, first->copy);
  return is_staged ? first->staged : (struct piece){0};
}

void gpu_send_commit(struct link *link) {
  struct gpu_sender *sender = &link->gpu->sender;
  sender->size -= prefetch_at(sender, sender->used++)->staged.size;
  if (sender->next == sender->message->wire.value_size && !sender->size)
    sender->message = NULL;
}

bool gpu_send_inline(struct link *link, struct outgoing *message, char *to, size_t size) {
  gpu_send_discard(link, NULL);
  memset(to + size, 0, round_up(size, 8) - size);
  const char *from = outgoing_payload(message, message->sent, size).address;
  struct error error;
  return gpu_link_check(
      link, device_copy(message->gpu->buffer.device, DEVICE_TO_HOST, to, from, size, &error),
      &error);
}
