#include "van/zmq/link.h"

#include "van/zmq/accepted.h"
#include "van/zmq/channel.h"
#include "van/zmq/source.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

struct zeromq_link *zeromq_link_create(struct zeromq_endpoint *endpoint,
                                       struct zeromq_channel *channel) {
  struct zeromq_link *link = malloc(sizeof *link);
  if (!link)
    return NULL;
  *link =
      (struct zeromq_link){.base.max_head = VAN_MAX_HEAD,
                           .channel = channel ? channel : &link->dealer,
                           .state = channel ? ZEROMQ_LINK_ARRIVED : ZEROMQ_LINK_CONNECTING,
                           .connection = {.number = -1, .handle = -1, .last_arrival = UINT64_MAX}};
  zeromq_init_channel(endpoint, &link->dealer);
  link->dealer.link = link;
  list_init(&link->changed_entry);
  list_init(&link->unclaimed_entry);
  list_init(&link->diagnosis.entry);
  endpoint->link_count++;
  return link;
}

void zeromq_set_state(struct zeromq_link *link, enum zeromq_state state) {
  link->state = state;
  if (state == ZEROMQ_LINK_ENDED)
    list_remove(&link->changed_entry);
  else if (state == ZEROMQ_LINK_OPEN && link->connection.gone)
    zeromq_mark_changed(link); /* its failure is still to be reported */
}

void zeromq_release_handle(struct zeromq_link *link) {
  int handle = link->connection.handle;
  if (handle < 0)
    return;
  if (link->state == ZEROMQ_LINK_DIAGNOSING)
    (void)epoll_ctl(link->channel->endpoint->base.fd, EPOLL_CTL_DEL, handle, NULL);
  list_remove(&link->diagnosis.entry);
  (void)shutdown(handle, SHUT_RDWR);
  close(handle);
  link->connection.handle = -1;
}

bool zeromq_close(struct van_link *base) {
  struct zeromq_link *link = zeromq_link_of(base);
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  zeromq_release_handle(link);
  zeromq_close_channel(&link->dealer);
  list_remove(&link->changed_entry);
  if (!link->channel->link)
    zeromq_remove_accepted(&endpoint->listener, link);
  if (--endpoint->link_count == 0) {
    zmq_msg_close(&endpoint->held_body);
    zmq_msg_init(&endpoint->held_body);
  }
  free(link->batch);
  free(link);
  return true;
}

void zeromq_mark_changed(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  if (list_empty(&link->changed_entry))
    list_append(&endpoint->changed, &link->changed_entry);
  zeromq_wake(endpoint);
}

void zeromq_break(struct zeromq_link *link, int cause) {
  if (!link->error)
    link->error = cause;
  if (link->connection.handle >= 0)
    (void)shutdown(link->connection.handle, SHUT_RDWR);
}
