/* Answering pushes and pulls. */
#ifndef PSLITE_SERVER_H
#define PSLITE_SERVER_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Bits of pslite_request.operation. A push-pull has both. */
enum { PSLITE_PUSH = 1, PSLITE_PULL = 2 };

/* The part of a worker's request that belongs to this server: its keys, in the worker's order. The
 * library makes it, and only `user` may be written. It is valid until it is answered, except for
 * `values`, which is valid until the handler returns or answers, unless it is kept or taken. */
typedef struct pslite_request {
  unsigned operation;
  int worker; /* the sender's rank */
  uint32_t app;
  int32_t command;
  int32_t priority;
  uint64_t tag;
  unsigned thread; /* which of the PSLITE_THREADS received it; a key always gets the same one */
  const uint64_t *keys;
  size_t key_count;
  const uint64_t *lengths; /* of the pushed values; NULL: all are values_size / key_count */
  /* Read-only, and aligned to 8 bytes or as the worker's buffer was. NULL when it came in chunks.
   */
  const void *values;
  size_t values_size;
  size_t pull_size; /* the size of answer that the worker expects; 0 where it doesn't say */
  void *user;       /* NULL at first; the application's, from `place` or `chunk` to the answer */
} pslite_request;

/* The callbacks run with no library lock held, on the thread that received the request: with one
 * thread, the default, one at a time. While one runs, its thread serves nobody else. */
typedef struct pslite_server_options {
  size_t struct_size;
  uint32_t app;
  uint32_t flags; /* PSLITE_CALLBACK_THREAD moves `handle` there; not with `place` or `chunk` */

  /* Called when a request is whole. Answer it exactly once, here or later from any thread. */
  void (*handle)(void *context, pslite_request *request);

  /* Optional. Called before a push's values come: returns a buffer of values_size bytes for them to
   * land in, or NULL. The buffer is the library's until `handle` or `abandon`. It may lie on a
   * GPU, if no kernel is still using it. */
  void *(*place)(void *context, pslite_request *request);

  /* Optional. Takes the values of each push that was not placed, piece by piece and in order, while
   * they are in cache; `handle` follows the last. `bytes` is valid during the call. Cuts fall at
   * multiples of 64 bytes from the start of a value. Other requests may come between two pieces. */
  void (*chunk)(void *context, pslite_request *request, size_t offset, const void *bytes,
                size_t size);

  /* Optional. In place of `handle`, for a request that `place` or `chunk` has seen and whose rest
   * will never come. It takes no answer. */
  void (*abandon)(void *context, pslite_request *request);

  /* Optional. Told on a thread of its own when a worker has finished or is lost, and when a
   * replacement takes its rank. pslite_get_peer knows what happened earlier. */
  void (*worker_changed)(void *context, int rank, pslite_peer_state state);

  void *context;

  /* Optional. Names the type of the values, as `type` in pslite_worker_options does. Copied. */
  const char *type;
} pslite_server_options;

/* Sets the handler of one application, once, for the life of the node. Until then that
 * application's requests wait; they fail if the server calls pslite_finish first. */
PSLITE_API pslite_status pslite_serve(pslite_node *node, const pslite_server_options *options);

/* A pull's values, back to back in the order of the request's keys. */
typedef struct pslite_answer {
  size_t struct_size;
  const void *values;
  size_t values_size;
  const uint64_t *lengths; /* one for each key, copied; NULL: all are values_size / key_count */
  /* NULL: the values are copied before pslite_reply returns. Otherwise they are sent from where
   * they are, and must not change until this is called: exactly once, on the request's thread,
   * whether or not they arrived. */
  void (*released)(void *context);
  void *context;
  /* As in pslite_transfer. Without `released`, pslite_reply waits for it in order to copy. */
  void *stream;
} pslite_answer;

/* Answers a request, and ends it. `answer` is NULL for a push. If the call fails with
 * PSLITE_INVALID, the request is still unanswered; after any other failure the worker has been sent
 * that error. `released` runs only after success. A worker that has gone is no failure.
 *
 * Once a request is answered and its handler has returned, it is freed. A second answer is then a
 * use after free in the caller, which AddressSanitizer reports if the program is built with it. */
PSLITE_API pslite_status pslite_reply(pslite_request *request, const pslite_answer *answer);

/* Answers with an error: the worker's request fails with PSLITE_REJECTED and `message`. */
PSLITE_API pslite_status pslite_reject(pslite_request *request, const char *message);

/* As pslite_reject, with the status that the worker gets: PSLITE_REJECTED, PSLITE_PEER_LOST or
 * PSLITE_VALUES_LOST. */
PSLITE_API pslite_status pslite_reject_as(pslite_request *request, pslite_status status,
                                          const char *message);

/* Gives a buffer in which to build this request's answer, which pslite_reply then sends without
 * copying it. It ends with the request. */
PSLITE_API pslite_status pslite_reply_buffer(pslite_request *request, size_t size, void **buffer);

/* Gives a buffer for the application's own use, such as to gather chunks in. It counts against
 * PSLITE_HOLD_LIMIT, and ends with the request. Once for a request, from `place` or `chunk` on. */
PSLITE_API pslite_status pslite_scratch_buffer(pslite_request *request, size_t size, void **buffer);

/* Inside the handler: keeps `request->values` valid until the answer. It may move them. */
PSLITE_API pslite_status pslite_keep_values(pslite_request *request);

/* Inside the handler: makes the values the caller's, writable and valid past the answer, until
 * pslite_free. It copies them only if they lie in memory that is not the library's to give. */
PSLITE_API pslite_status pslite_take_values(pslite_request *request, void **values);

#ifdef __cplusplus
}
#endif
#endif
