#include "van/zmq/monitor.h"

#include "base/clock.h"
#include "base/forking.h"
#include "van/socket_path.h"
#include "van/zmq/accepted.h"
#include "van/zmq/link.h"
#include "van/zmq/source.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define SPARE_PAUSE (100 * MILLISECOND)

/* If there is no memory for a link, the connection's messages are dropped until the peer gives
 * up. */
static void note_arrival(struct zeromq_endpoint *endpoint, int number) {
  struct zeromq_listener *listener = &endpoint->listener;
  listener->arrivals++;
  struct zeromq_link *link = zeromq_link_create(endpoint, &listener->router);
  if (!link)
    return;
  link->connection.number = number;
  link->connection.first_arrival = listener->arrivals;
  if (!zeromq_add_accepted(listener, link)) {
    (void)zeromq_close(&link->base);
    return;
  }
  list_append(&listener->router.unclaimed, &link->unclaimed_entry);
  zeromq_mark_changed(link);
}

static void note_gone(struct zeromq_link *link) {
  if (!link || link->connection.gone)
    return;
  struct zeromq_channel *channel = link->channel;
  link->connection.gone = true;
  link->connection.last_arrival = channel->endpoint->listener.arrivals;
  link->last_received = channel->received;
  link->last_emptied = channel->emptied;
  list_remove(&link->unclaimed_entry);
  zeromq_release_handle(link);
  zeromq_mark_pending(channel->endpoint, &channel->data);
  zeromq_mark_changed(link);
}

static void apply_to_dealer(struct zeromq_link *link, int event, int value) {
  if (event == ZMQ_EVENT_CONNECTED) {
    link->connection.number = value;
    list_append(&link->channel->unclaimed, &link->unclaimed_entry);
  } else if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
    link->connection.handshake_done = true;
    zeromq_mark_changed(link);
  } else {
    note_gone(link);
  }
}

static void apply_to_router(struct zeromq_endpoint *endpoint, int event, int value) {
  if (event == ZMQ_EVENT_ACCEPTED)
    note_arrival(endpoint, value);
  else if (event == ZMQ_EVENT_DISCONNECTED)
    note_gone(zeromq_connected_link(&endpoint->listener, value));
  else if (event == ZMQ_EVENT_ACCEPT_FAILED && (value == EMFILE || value == ENFILE))
    endpoint->listener.lacks_descriptors = true;
}

static bool apply_events(struct zeromq_channel *channel) {
  bool any = false;
  for (zmq_msg_t part; zeromq_read(&channel->monitor, &part, 1) > 0; any = true) {
    uint16_t event;
    int32_t value;
    memcpy(&event, zmq_msg_data(&part), sizeof event);
    memcpy(&value, (char *)zmq_msg_data(&part) + sizeof event, sizeof value);
    zmq_msg_close(&part);
    if (!channel->link)
      apply_to_router(channel->endpoint, event, value);
    else if (!channel->link->connection.gone)
      apply_to_dealer(channel->link, event, value);
  }
  return any;
}

/* A link without a handle could not be stopped later, so its connection is shut down now. */
static void refuse_connection(struct zeromq_link *link, int cause) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  link->error = cause;
  bool copied = dup3(link->connection.number, endpoint->scratch_fd, O_CLOEXEC) >= 0;
  (void)apply_events(link->channel);
  if (copied && !link->connection.gone)
    (void)shutdown(endpoint->scratch_fd, SHUT_RDWR);
  (void)dup3(endpoint->wakeup_fd, endpoint->scratch_fd, O_CLOEXEC);
}

/* Takes a handle for the connection. ZeroMQ may close its descriptor at any time, and the number
 * may then belong to another file. But ZeroMQ reports the disconnection first, so the duplicate
 * is correct if no such event has arrived after it was made. */
static void claim_connection(struct zeromq_link *link) {
  struct zeromq_endpoint *endpoint = link->channel->endpoint;
  int handle = fcntl(link->connection.number, F_DUPFD_CLOEXEC, 0);
  int cause = errno;
  if (handle < 0 && cause == EMFILE &&
      sockets_make_room(&endpoint->base, endpoint->van->config.log, cause, &endpoint->warned))
    handle = fcntl(link->connection.number, F_DUPFD_CLOEXEC, 0);
  if (handle < 0) {
    refuse_connection(link, cause);
    return;
  }
  (void)apply_events(link->channel);
  if (link->connection.gone) {
    close(handle);
    return;
  }
  link->connection.handle = handle;
  /* ZeroMQ makes an outgoing connection's socket itself, so this is the first chance. */
  if (link->channel->link && !endpoint->van->config.settings->keep_bbr)
    socket_avoid_bbr(handle);
  forking_note(handle);
  forking_note_copy(link->connection.number, handle);
}

/* ZeroMQ's I/O thread retries a failed accept without a pause. The listener therefore keeps a spare
 * descriptor, and closes it when the process has run out and its limit cannot be raised. The I/O
 * thread then accepts the waiting connections one at a time, and the van refuses each because it
 * cannot get a handle for it. */
static void release_spare(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  listener->lacks_descriptors = false;
  if (sockets_make_room(&endpoint->base, endpoint->van->config.log, EMFILE, &endpoint->warned))
    return;
  if (listener->spare >= 0)
    close(listener->spare);
  listener->spare = -1;
  listener->spare_closed_at = clock_now();
}

void zeromq_restore_spare(struct zeromq_endpoint *endpoint) {
  struct zeromq_listener *listener = &endpoint->listener;
  if (listener->spare < 0 && clock_now() - listener->spare_closed_at > SPARE_PAUSE)
    listener->spare = fcntl(endpoint->wakeup_fd, F_DUPFD_CLOEXEC, 0);
}

bool zeromq_read_monitor(struct zeromq_channel *channel) {
  bool any = apply_events(channel);
  for (struct list *entry; (entry = list_pop(&channel->unclaimed));)
    claim_connection(CONTAINER_OF(entry, struct zeromq_link, unclaimed_entry));
  if (channel->endpoint->listener.lacks_descriptors)
    release_spare(channel->endpoint);
  return any;
}

bool zeromq_serve_monitor(struct zeromq_source *source) {
  return zeromq_read_monitor(CONTAINER_OF(source, struct zeromq_channel, monitor));
}
