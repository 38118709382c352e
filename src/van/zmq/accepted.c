#include "van/zmq/accepted.h"

#include <stdlib.h>

static struct zeromq_link **newest_link(const struct zeromq_listener *listener, int number) {
  return hash_table_find(&listener->links, (unsigned)number);
}

bool zeromq_add_accepted(struct zeromq_listener *listener, struct zeromq_link *link) {
  struct zeromq_link **newest = newest_link(listener, link->connection.number);
  if (!newest)
    return hash_table_put(&listener->links, (unsigned)link->connection.number, &link);
  link->older = *newest;
  *newest = link;
  return true;
}

void zeromq_remove_accepted(struct zeromq_listener *listener, const struct zeromq_link *link) {
  struct zeromq_link **newest = newest_link(listener, link->connection.number);
  struct zeromq_link **place = newest;
  while (place && *place && *place != link)
    place = &(*place)->older;
  if (!place || !*place)
    return;
  *place = link->older;
  if (!*newest)
    hash_table_remove(&listener->links, (unsigned)link->connection.number);
}

static struct zeromq_link *find_link(struct zeromq_listener *listener, int number,
                                     uint64_t arrivals) {
  struct zeromq_link **newest = newest_link(listener, number);
  for (struct zeromq_link *link = newest ? *newest : NULL; link; link = link->older) {
    const struct zeromq_connection *connection = &link->connection;
    if (connection->first_arrival <= arrivals && arrivals <= connection->last_arrival)
      return link;
  }
  return NULL;
}

struct zeromq_link *zeromq_connected_link(struct zeromq_listener *listener, int number) {
  return find_link(listener, number, UINT64_MAX);
}

struct zeromq_link *zeromq_sender(struct zeromq_listener *listener, zmq_msg_t *part) {
  const char *stamp = zmq_msg_gets(part, "User-Id");
  if (!stamp)
    return NULL;
  return find_link(listener, zmq_msg_get(part, ZMQ_SRCFD), strtoull(stamp, NULL, 10));
}
