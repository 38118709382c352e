/* ZeroMQ sockets as members of the endpoint's epoll set, and whole messages in and out of them.
 * A function that fails returns false and sets errno. */
#ifndef PSLITE_VAN_ZMQ_SOURCE_H
#define PSLITE_VAN_ZMQ_SOURCE_H

#include "van/zmq/zeromq.h"

/* Opens a socket with no linger time and no high-water marks, and adds it to the epoll set. */
bool zeromq_open_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source, int type);

/* Does nothing if the source is closed. */
void zeromq_close_source(struct zeromq_endpoint *endpoint, struct zeromq_source *source);

/* Sets an integer option of a socket. */
bool zeromq_set(void *socket, int option, int value);

/* Whether a read may find a message. It is always true for a plain descriptor. */
bool zeromq_has_input(const struct zeromq_source *source);

/* Returns the socket's ZMQ_FD. */
int zeromq_descriptor(const struct zeromq_source *source);

/* Makes the next `poll` read the source. Call it after any other use of the socket. */
void zeromq_mark_pending(struct zeromq_endpoint *endpoint, struct zeromq_source *source);

/* Wakes the lane if it sleeps. */
void zeromq_wake(struct zeromq_endpoint *endpoint);

/* Receives one message into at most `capacity` parts, which the caller closes, and drops any
 * further parts. Returns how many parts the message had. If there was no message, it returns 0
 * and the source is no longer pending. */
size_t zeromq_read(struct zeromq_source *source, zmq_msg_t *parts, size_t capacity);

/* Sends the parts as one message, and closes them. */
bool zeromq_write(struct zeromq_source *source, zmq_msg_t *parts, size_t count);

void zeromq_close_parts(zmq_msg_t *parts, size_t count);

/* Makes `part` a copy of the bytes. If there is no memory, `part` is empty. */
bool zeromq_copy_part(zmq_msg_t *part, const void *bytes, size_t size);

#endif
