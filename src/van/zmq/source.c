#include "van/zmq/source.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

bool zeromq_set(void *socket, int option, int value) {
  return zmq_setsockopt(socket, option, &value, sizeof value) == 0;
}

static int get_option(const struct zeromq_source *source, int option) {
  int value = -1;
  size_t size = sizeof value;
  while (zmq_getsockopt(source->socket, option, &value, &size) != 0 && errno == EINTR)
    continue;
  return value;
}

int zeromq_descriptor(const struct zeromq_source *source) {
  return get_option(source, ZMQ_FD);
}

bool zeromq_has_input(const struct zeromq_source *source) {
  return !source->socket || (get_option(source, ZMQ_EVENTS) & ZMQ_POLLIN);
}

bool zeromq_open_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source, int type) {
  source->socket = zmq_socket(endpoint->context, type);
  if (!source->socket)
    return false;
  zeromq_mark_pending(endpoint, source);
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = source};
  return zeromq_set(source->socket, ZMQ_LINGER, 0) && zeromq_set(source->socket, ZMQ_SNDHWM, 0) &&
         zeromq_set(source->socket, ZMQ_RCVHWM, 0) &&
         epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, zeromq_descriptor(source), &event) == 0;
}

void zeromq_close_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source) {
  list_remove(&source->entry);
  if (!source->socket)
    return;
  (void)epoll_ctl(endpoint->base.fd, EPOLL_CTL_DEL, zeromq_descriptor(source), NULL);
  zmq_close(source->socket);
  source->socket = NULL;
}

void zeromq_wake(struct zeromq_endpoint *endpoint) {
  if (endpoint->armed)
    (void)eventfd_write(endpoint->wakeup_fd, 1);
  endpoint->armed = false;
}

void zeromq_mark_pending(struct zeromq_endpoint *endpoint, struct zeromq_source *source) {
  if (list_empty(&source->entry))
    list_append(&endpoint->pending, &source->entry);
  if (endpoint->armed && zeromq_has_input(source))
    zeromq_wake(endpoint);
}

static bool read_part(struct zeromq_source *source, zmq_msg_t *part) {
  zmq_msg_init(part);
  while (zmq_msg_recv(part, source->socket, ZMQ_DONTWAIT) < 0)
    if (errno != EINTR)
      return false;
  return true;
}

size_t zeromq_read(struct zeromq_source *source, zmq_msg_t *parts, size_t capacity) {
  size_t count = 0;
  for (bool more = true; more; count++) {
    zmq_msg_t surplus;
    zmq_msg_t *part = count < capacity ? &parts[count] : &surplus;
    if (!read_part(source, part))
      break;
    more = zmq_msg_more(part);
    if (part == &surplus)
      zmq_msg_close(part);
  }
  if (count == 0)
    list_remove(&source->entry);
  return count;
}

void zeromq_close_parts(zmq_msg_t *parts, size_t count) {
  for (size_t i = 0; i < count; i++)
    zmq_msg_close(&parts[i]);
}

bool zeromq_write(struct zeromq_source *source, zmq_msg_t *parts, size_t count) {
  size_t sent = 0;
  while (sent < count) {
    int flags = sent + 1 < count ? ZMQ_DONTWAIT | ZMQ_SNDMORE : ZMQ_DONTWAIT;
    if (zmq_msg_send(&parts[sent], source->socket, flags) >= 0)
      sent++;
    else if (errno != EINTR)
      break;
  }
  zeromq_close_parts(parts + sent, count - sent);
  return sent == count;
}

bool zeromq_copy_part(zmq_msg_t *part, const void *bytes, size_t size) {
  if (zmq_msg_init_size(part, size) != 0) {
    zmq_msg_init(part);
    return false;
  }
  if (size > 0)
    memcpy(zmq_msg_data(part), bytes, size);
  return true;
}
