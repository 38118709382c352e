#include "van/zmq/send.h"

#include "van/zmq/link.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <stdlib.h>

#define FIRST_CAPACITY (1 * KIB)
#define MAX_BATCH (32 * KIB)

static bool can_send(const struct zeromq_link *link) {
  return link->state == ZEROMQ_LINK_OPEN && !link->error && !link->connection.gone &&
         (link->has_route || link->channel->link);
}

void zeromq_send_batch(struct zeromq_link *link, zmq_msg_t *body) {
  struct zeromq_channel *channel = link->channel;
  zmq_msg_t parts[3];
  size_t count = 0;
  if (link->has_route)
    (void)zeromq_copy_part(&parts[count++], link->route, sizeof link->route);
  if (!zeromq_copy_part(&parts[count++], link->batch, link->batch_size))
    zeromq_break(link, ENOMEM);
  link->batch_size = 0;
  if (body) {
    zmq_msg_init(&parts[count]);
    zmq_msg_move(&parts[count++], body);
  }
  if (UNLIKELY(!can_send(link))) {
    zeromq_close_parts(parts, count);
    return;
  }
  link->has_sent = true;
  if (!zeromq_write(&channel->data, parts, count))
    zeromq_break(link, SOCKETS_CLOSED);
  zeromq_mark_pending(channel->endpoint, &channel->data);
}

void zeromq_flush(struct van_link *base) {
  struct zeromq_link *link = zeromq_link_of(base);
  if (link->batch_size > 0)
    zeromq_send_batch(link, NULL);
}

static bool grow_batch(struct zeromq_link *link, size_t needed) {
  size_t capacity = max_size(link->batch_capacity, FIRST_CAPACITY);
  while (capacity < needed)
    capacity *= 2;
  char *batch = realloc(link->batch, capacity);
  if (!batch) {
    zeromq_break(link, ENOMEM);
    return false;
  }
  link->batch = batch;
  link->batch_capacity = capacity;
  return true;
}

void *zeromq_reserve(struct van_link *base, size_t head_size) {
  struct zeromq_link *link = zeromq_link_of(base);
  if (link->batch_size + FRAMING_PREFIX + head_size > MAX_BATCH)
    zeromq_flush(base);
  size_t needed = link->batch_size + FRAMING_PREFIX + head_size;
  if (UNLIKELY(!can_send(link) || (needed > link->batch_capacity && !grow_batch(link, needed))))
    return NULL;
  return link->batch + link->batch_size + FRAMING_PREFIX;
}

/* Without a function to free the body, ZeroMQ takes it without allocating memory. */
void zeromq_send(struct van_link *base, size_t head_size, const struct span *body) {
  struct zeromq_link *link = zeromq_link_of(base);
  framing_write(link->batch + link->batch_size, head_size, body ? body->size : 0);
  link->batch_size += FRAMING_PREFIX + head_size;
  if (!body)
    return;
  zmq_msg_t part;
  (void)zmq_msg_init_data(&part, body->address, body->size, NULL, NULL);
  zeromq_send_batch(link, &part);
}
