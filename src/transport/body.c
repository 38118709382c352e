/* The bodies of outgoing frames: sent from where they lie if the van can reach them, and otherwise
 * staged in its transit slab; and kept until the peer has taken them. */
#include "base/text.h"
#include "transport/device_link.h"
#include "transport/link.h"

#include <stdlib.h>
#include <string.h>

/* Where the peer takes values piece by piece, a copied body of this size is still in cache when it
 * is read, and the next is being copied meanwhile. */
#define STREAMED_BODY (256 * KIB)

/* The same where a van sends from anywhere and each body costs more: for values that are streamed
 * through its own buffers, or, if it has none, on a link with priorities. */
#define SHORT_BODY (512 * KIB)

static struct sent_body *body_at(struct link *link, uint32_t number) {
  return &link->bodies[number & (link->body_capacity - 1)];
}

static bool make_room(struct link *link) {
  uint32_t count = link->bodies_sent - link->bodies_taken;
  if (LIKELY(count < link->body_capacity))
    return true;
  uint32_t capacity = count ? 2 * count : 16;
  struct sent_body *bodies = calloc(capacity, sizeof *bodies);
  if (!bodies)
    return false;
  for (uint32_t number = link->bodies_taken; number != link->bodies_sent; number++)
    bodies[number & (capacity - 1)] = *body_at(link, number);
  free(link->bodies);
  link->bodies = bodies;
  link->body_capacity = capacity;
  return true;
}

struct piece body_cut(struct outgoing *message, struct cursor *values, uint64_t offset,
                      size_t limit) {
  struct piece piece = cursor_at(values, offset);
  if (piece.size > limit)
    piece.size = message->chunked ? cutter_cut(&message->cutter, offset + limit) - offset
                                  : round_down(limit, CUT_UNIT);
  return piece;
}

struct piece body_source(struct outgoing *message, uint64_t offset, size_t limit) {
  uint64_t array_size = message->wire.key_count * sizeof(uint64_t);
  const uint64_t *arrays[] = {message->keys, message->lengths};
  for (size_t i = 0; i < COUNT_OF(arrays); i++) {
    if (!arrays[i])
      continue;
    if (offset < array_size)
      return (struct piece){(char *)arrays[i] + offset, min_size(array_size - offset, limit)};
    offset -= array_size;
  }
  return body_cut(message, &message->values, offset, limit);
}

static bool is_streamed(const struct outgoing *message) {
  return message->chunked || message->wire.head.type == WIRE_REPLY;
}

static struct region *find_region(struct link *link, const struct outgoing *message,
                                  const char *address) {
  const struct van_ops *ops = link->port->ops;
  struct region *region = message->region;
  if (region && (region->traits & ops->reach) == ops->reach &&
      (uintptr_t)address - (uintptr_t)region->address < region->size)
    region_hold(region);
  else
    region = memory_find(link->lane->transport->config.memory, address, ops->reach);
  if (region && ops->can_send_from && !ops->can_send_from(link->van, region)) {
    region_drop(region);
    return NULL;
  }
  return region;
}

/* A peer on this host can read a value of several bodies as one, if they stay until it replies. */
static bool should_stay(const struct link *link, const struct outgoing *message,
                        const struct piece *rest, size_t reachable) {
  return link->port->ops->lends && !is_streamed(message) && !message->staying &&
         message->wire.value_size > link->max_body && rest->size == message->wire.value_size &&
         rest->size <= reachable;
}

static bool choose_direct(struct link *link, struct outgoing *message, uint64_t offset,
                          struct sent_body *body, struct span *span) {
  struct piece rest = body_source(message, offset, SIZE_MAX);
  struct region *region = find_region(link, message, rest.address);
  if (!region)
    return false;
  size_t reachable = region_reach(region, rest.address, rest.size);
  size_t size =
      reachable ? body_source(message, offset, min_size(reachable, link->max_body)).size : 0;
  if (!size) {
    region_drop(region);
    return false;
  }
  if (offset == wire_index_size(&message->wire) && should_stay(link, message, &rest, reachable)) {
    region_hold(region);
    message->staying = region;
  }
  *body = (struct sent_body){
      .message = message, .region = region, .address = rest.address, .size = size};
  *span = (struct span){rest.address, size, region};
  return true;
}

static bool choose_staged(struct link *link, struct outgoing *message, uint64_t offset,
                          struct sent_body *body, struct span *span) {
  struct port *port = link->port;
  if (link->staged_size >= port->share)
    return false;
  bool whole = port->ops->lends && !is_streamed(message);
  size_t limit = min_size(whole ? VAN_MAX_BODY : STREAMED_BODY, link->max_body);
  limit = min_size(limit, max_size(round_down(port->out.size / 4, CHUNK_SIZE), CHUNK_SIZE));
  for (; limit >= CHUNK_SIZE; limit /= 2) {
    size_t size = body_source(message, offset, limit).size;
    char *staged = arena_take(&port->out, size);
    if (staged) {
      link->staged_size += size;
      *body = (struct sent_body){.staged = staged, .size = size};
      *span = (struct span){staged, size, port->out.region};
      return true;
    }
    if (link->staged_size)
      break;
  }
  return false;
}

/* Values that are to be offered have no body. */
static void choose_from_device(struct link *link, struct outgoing *message, uint64_t offset,
                               struct sent_body *body, struct span *span, bool *go_inline) {
  uint64_t in_values = offset - wire_index_size(&message->wire);
  if (device_ipc_is_due(link, message, in_values))
    *go_inline = true;
  else if (!(link->port->ops->reach & REGION_PINNED) ||
           !choose_direct(link, message, offset, body, span))
    device_send_choose(link, message, in_values, body, span, go_inline);
}

void body_choose(struct link *link, struct outgoing *message, uint64_t offset,
                 struct sent_body *body, struct span *span, bool *go_inline) {
  const struct van_ops *ops = link->port->ops;
  if (!make_room(link)) {
    *go_inline = true;
  } else if (UNLIKELY(message->device) && offset >= wire_index_size(&message->wire)) {
    choose_from_device(link, message, offset, body, span, go_inline);
  } else if (!ops->reach) {
    bool is_short = ops->lends ? is_streamed(message) : link->has_priorities;
    size_t limit = is_short ? SHORT_BODY : VAN_MAX_BODY;
    struct piece source = body_source(message, offset, min_size(limit, link->max_body));
    *body = (struct sent_body){.message = message, .size = source.size};
    *span = (struct span){source.address, source.size, NULL};
  } else if (!choose_direct(link, message, offset, body, span) &&
             !choose_staged(link, message, offset, body, span)) {
    /* Other links hold the whole slab, and their peers may be stuck: depend on none of them. */
    *go_inline = link->staged_size == 0;
  }
}

void body_commit(struct link *link, struct outgoing *message, uint64_t offset,
                 const struct sent_body *body) {
  if (body->staged) {
    if (UNLIKELY(body->is_prefetched))
      device_send_commit(link);
    else
      memcpy(body->staged, body_source(message, offset, SIZE_MAX).address, body->size);
    atomic_fetch_add(&link->lane->counters.copied_bytes, body->size);
  } else {
    message->exposed++;
  }
  *body_at(link, link->bodies_sent++) = *body;
}

void body_release(struct link *link, struct sent_body *body) {
  if (body->staged) {
    arena_give(&link->port->out, body->staged, body->size);
    link->staged_size -= body->size;
  }
  if (body->region)
    region_drop(body->region);
}

static void unexpose(struct link *link, struct outgoing *message) {
  if (message && --message->exposed == 0 && message->state == OUTGOING_SENT)
    link_side(link)->sent(link, message);
}

void bodies_taken(struct link *link, uint32_t count) {
  while (link->bodies_taken != count) {
    struct sent_body *body = body_at(link, link->bodies_taken++);
    body_release(link, body);
    unexpose(link, body->message);
  }
}

/* The peer checks what it has copied, but a handler acts on what it reads in place. */
static void take_back(struct link *link, const struct outgoing *message, struct span lent) {
  const struct van_ops *ops = link->port->ops;
  if (message->wire.head.type != WIRE_REQUEST || !ops->peer_is_reading ||
      !ops->peer_is_reading(link->van))
    return;
  struct transport *transport = link->lane->transport;
  struct peer_name server = peer_name(transport, link->route->peer);
  int number = region_detach(lent.region, lent.address, lent.size);
  if (number)
    log_write(transport->config.log, PSLITE_LOG_ERROR,
              "cannot take back %s at %p, which %s is still reading: %s.\n  Do not write there "
              "before pslite_free. Check the sysctl vm.max_map_count, and ulimit -d.",
              size_text(lent.size).text, (void *)lent.address, server.text,
              errno_text(number).text);
  else
    log_step(
        transport->config.log, PSLITE_STEP_STAGING,
        "a request was given up while %s was reading its values in place, so their pages are "
        "no longer shared.\n  The job continues; that buffer is copied when it is sent. To end "
        "that, free it and allocate another.",
        server.text);
}

void bodies_detach(struct link *link) {
  for (uint32_t number = link->bodies_taken; number != link->bodies_sent; number++) {
    struct sent_body *body = body_at(link, number);
    if (body->region)
      region_quarantine(body->region);
    if (body->region && body->message)
      take_back(link, body->message, (struct span){body->address, body->size, body->region});
    unexpose(link, body->message);
    body->message = NULL;
  }
}

/* With no memory to note it in, the region stays quarantined for good. */
void bodies_detach_staying(struct link *link, struct outgoing *request) {
  struct region *region = request->staying;
  struct piece values = *request->values.piece;
  request->staying = NULL;
  region_quarantine(region);
  take_back(link, request, (struct span){values.address, values.size, region});
  if (make_room(link))
    *body_at(link, link->bodies_sent++) = (struct sent_body){.region = region};
  else
    region_drop(region);
}

void bodies_release(struct link *link) {
  while (link->bodies_taken != link->bodies_sent) {
    struct sent_body *body = body_at(link, link->bodies_taken++);
    if (body->region)
      region_end_quarantine(body->region);
    body_release(link, body);
  }
}
