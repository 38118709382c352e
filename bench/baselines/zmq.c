/* Two processes with a ZeroMQ socket each, over TCP on loopback. A small value shares a frame with
 * its header; a large one has its own, and is sent without a copy. */
#include "bare.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#define LARGEST_COPIED 4096
#define PATIENCE_MILLISECONDS 120000

const char bare_name[] = "zmq";
const bool bare_sums = true;

struct link {
  size_t size;
  void *context;
  void *socket;
  zmq_msg_t received;
};

static void set_option(struct link *link, int option, int value) {
  bare_require(zmq_setsockopt(link->socket, option, &value, sizeof value) == 0, "zmq_setsockopt");
}

static struct link *link_make(const struct work *work) {
  struct link *link = bare_allocate(sizeof *link);
  link->size = work->size;
  link->context = zmq_ctx_new();
  link->socket = zmq_socket(link->context, ZMQ_DEALER);
  set_option(link, ZMQ_SNDHWM, 0);
  set_option(link, ZMQ_RCVHWM, 0);
  set_option(link, ZMQ_LINGER, 0);
  set_option(link, ZMQ_RCVTIMEO, PATIENCE_MILLISECONDS);
  zmq_msg_init(&link->received);
  return link;
}

/* `value` may be NULL. */
static void send_message(struct link *link, struct header header, void *value) {
  bool apart = value && link->size > LARGEST_COPIED;
  size_t copied = value && !apart ? link->size : 0;
  zmq_msg_t frame;
  bare_require(zmq_msg_init_size(&frame, sizeof header + copied) == 0, "making a message");
  memcpy(zmq_msg_data(&frame), &header, sizeof header);
  if (copied)
    memcpy((char *)zmq_msg_data(&frame) + sizeof header, value, copied);
  bare_require(zmq_msg_send(&frame, link->socket, apart ? ZMQ_SNDMORE : 0) >= 0, "sending");
  if (apart)
    bare_require(zmq_send_const(link->socket, value, link->size, 0) >= 0, "sending");
}

/* Returns the value, if the message has one. It is valid until the next call. */
static const void *receive_message(struct link *link, struct header *header) {
  zmq_msg_t *frame = &link->received;
  bare_require(zmq_msg_recv(frame, link->socket, 0) >= (int)sizeof *header, "receiving");
  memcpy(header, zmq_msg_data(frame), sizeof *header);
  if (!zmq_msg_more(frame))
    return (char *)zmq_msg_data(frame) + sizeof *header;
  bare_require(zmq_msg_recv(frame, link->socket, 0) >= 0, "receiving");
  return zmq_msg_data(frame);
}

/* ZeroMQ leaves a small message wherever it fell in its read buffer. */
static const float *aligned(const void *values, size_t size, float *spare) {
  return (uintptr_t)values % sizeof(float) ? memcpy(spare, values, size) : values;
}

static void serve(const struct work *work, int listener, char *store) {
  struct link *link = link_make(work);
  float *spare = bare_allocate(work->size);
  fcntl(listener, F_SETFL, O_NONBLOCK);
  set_option(link, ZMQ_USE_FD, listener);
  bare_require(zmq_bind(link->socket, "tcp://127.0.0.1:*") == 0, "zmq_bind");
  for (;;) {
    struct header header;
    const void *values = receive_message(link, &header);
    bare_require(header.key < work->inflight, "reading a key");
    float *value = (float *)(store + header.key * work->stride);
    if (header.mode != MODE_PULL)
      floats_add(value, aligned(values, work->size, spare), work->size);
    send_message(link, header, header.mode == MODE_PUSH ? NULL : value);
  }
}

struct link *link_open(const struct work *work) {
  int port;
  bare_start_server(serve, work, bare_listen(&port));
  char address[32];
  snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
  struct link *link = link_make(work);
  bare_require(zmq_connect(link->socket, address) == 0, "zmq_connect");
  return link;
}

void link_issue(struct link *link, struct request *request) {
  send_message(link, request->header, request->header.mode == MODE_PULL ? NULL : request->values);
}

void link_await(struct link *link, struct request *request) {
  struct header header;
  const void *values = receive_message(link, &header);
  if (request->header.mode != MODE_PUSH)
    memcpy(request->out, values, link->size);
}

void link_close(struct link *link) {
  zmq_msg_close(&link->received);
  zmq_close(link->socket);
  zmq_ctx_term(link->context);
  bare_stop_server();
  free(link);
}
