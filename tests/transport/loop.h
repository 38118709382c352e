/* Vans that keep their frames in a queue, where a test can change them. They replace the table of
 * vans: "stream" delivers as tcp does, and "lending" as shm does. One thread drives both ends. */
#ifndef PSLITE_TESTS_LOOP_H
#define PSLITE_TESTS_LOOP_H

#include "van/van.h"

/* Its head and body are allocations of their exact sizes. */
struct loop_frame {
  struct loop_frame *next;
  char *head, *body;
  size_t head_size, body_size;
};

/* The oldest frame on its way to the server, or to the worker; or NULL. */
struct loop_frame *loop_peek(bool to_server);

/* Puts a frame before that one. The body is zeros. */
void loop_inject(bool to_server, const void *head, size_t head_size, size_t body_size);

void loop_drop(bool to_server);

#endif
