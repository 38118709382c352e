/* A server answers pushes and pulls. The program gives it a handler, which is a function that
 * receives each request. */
#ifndef PSLITE_SERVER_H
#define PSLITE_SERVER_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* These are the bits of pslite_request.operation. A push-pull has both. */
enum { PSLITE_PUSH = 1, PSLITE_PULL = 2 };

enum {
  /* For pslite_server_options. The handler also gets the requests of guests (see pslite_connect),
   * which otherwise fail with PSLITE_REJECTED. A guest's rank is at least the number of workers,
   * and has no upper bound, so it must not index an array. */
  PSLITE_SERVE_GUESTS = 1 << 20
};

/* The part of a worker's request that belongs to this server. It has this server's keys, in the
 * order in which the worker gave them. The library creates the struct, and the program may write
 * only to `user`.
 *
 * The struct is valid until the request is answered. `values` is valid only until the handler
 * returns or answers, unless the handler calls pslite_keep_values or pslite_take_values. */
typedef struct pslite_request {
  unsigned operation;
  int worker; /* the rank of the worker, or of the guest, that sent the request */
  uint32_t app;
  int32_t command;
  int32_t priority;
  uint64_t tag;
  /* Which of the PSLITE_THREADS threads received the request. A key always gets the same one. */
  unsigned thread;
  const uint64_t *keys;
  size_t key_count;
  /* The length of each pushed value. NULL means that each is values_size / key_count. */
  const uint64_t *lengths;
  /* The pushed values, which are read-only. They are aligned either to 8 bytes or as the worker's
   * buffer was. The pointer is NULL if the values were delivered through `chunk`. */
  const void *values;
  size_t values_size;
  /* The size of the answer that the worker expects, or 0 if the worker doesn't say. */
  size_t pull_size;
  /* For the program's own use, from `place` or `chunk` until the answer. It starts as NULL. */
  void *user;
} pslite_request;

/* The functions with which a server handles one application. They run on the thread that received
 * the request, with no library lock held. With one thread, which is the default, they run one at a
 * time. While one of them runs, its thread serves no other request. */
typedef struct pslite_server_options {
  size_t struct_size;
  uint32_t app;
  /* PSLITE_CALLBACK_THREAD runs `handle` on the node's callback thread. That flag can't be combined
   * with `place` or `chunk`. The other flag is PSLITE_SERVE_GUESTS. */
  uint32_t flags;

  /* The handler. It is called when a request has fully arrived. Answer the request exactly once,
   * either inside the handler or later from any thread. */
  void (*handle)(void *context, pslite_request *request);

  /* Optional. Called before the values of a push arrive. It returns a buffer of values_size bytes
   * that receives them, or NULL to leave the choice to the library. The buffer belongs to the
   * library until `handle` or `abandon` is called. The buffer may be in GPU memory, if no kernel is
   * still using it. */
  void *(*place)(void *context, pslite_request *request);

  /* Optional. Receives the values of each push for which `place` gave no buffer. The values come in
   * order, one piece at a time, while each piece is still in the CPU's cache. `handle` is called
   * after the last piece. `bytes` is valid during the call. The library cuts a value only at
   * multiples of 64 bytes from the value's start. Other requests may arrive between two pieces. */
  void (*chunk)(void *context, pslite_request *request, size_t offset, const void *bytes,
                size_t size);

  /* Optional. Called instead of `handle` if `place` or `chunk` has seen a request whose remainder
   * will never arrive. Don't answer such a request. */
  void (*abandon)(void *context, pslite_request *request);

  /* Optional. Called when a worker has finished or is lost, and when a replacement takes a worker's
   * rank. It runs on a separate thread of the library. For changes that happened before
   * pslite_serve was called, use pslite_get_peer.
   *
   * With PSLITE_SERVE_GUESTS it is also called once for each guest that has finished or is lost,
   * after `handle` has returned from that guest's last request. Answer the guest's unanswered
   * requests then, and free what you keep for it. */
  void (*worker_changed)(void *context, int rank, pslite_peer_state state);

  void *context;

  /* Optional. The name of the values' type, like `type` in pslite_worker_options. The library
   * copies the name. */
  const char *type;
} pslite_server_options;

/* Sets the handler of one application. Call this once for each application; the handler stays for
 * the life of the node. Requests that arrive earlier wait for the handler. They fail if the server
 * calls pslite_finish without having set it. */
PSLITE_API pslite_status pslite_serve(pslite_node *node, const pslite_server_options *options);

/* The answer to a pull. Its values lie one after another without gaps, in the order of the
 * request's keys. */
typedef struct pslite_answer {
  size_t struct_size;
  const void *values;
  size_t values_size;
  /* The length of each key's value. The library copies the array. NULL means that each length is
   * values_size / key_count. */
  const uint64_t *lengths;
  /* If this is NULL, pslite_reply copies the values before it returns. Otherwise the library sends
   * the values from where they are, and they must not change until it calls this function. The
   * library calls it exactly once, on the thread that received the request, whether or not the
   * values reached the worker. */
  void (*released)(void *context);
  void *context;
  /* A CUDA or HIP stream, as in pslite_transfer. Without `released`, pslite_reply blocks until the
   * stream's work is done, because it must copy the values. */
  void *stream;
} pslite_answer;

/* Answers a request, which ends the request. For a push, `answer` is NULL.
 *
 * If the function fails with PSLITE_INVALID, the request is still unanswered. After any other
 * failure, the library has sent that error to the worker. `released` is called only if the function
 * succeeds. The function doesn't fail merely because the worker is gone.
 *
 * The library frees a request once it is answered and its handler has returned. Answering it again
 * is then a use after free. AddressSanitizer reports that if the program is built with it. */
PSLITE_API pslite_status pslite_reply(pslite_request *request, const pslite_answer *answer);

/* Answers a request with an error. On the worker, the request fails with PSLITE_REJECTED and
 * `message`. */
PSLITE_API pslite_status pslite_reject(pslite_request *request, const char *message);

/* Does the same as pslite_reject, but lets the caller choose the status that the worker gets.
 * `status` must be PSLITE_REJECTED, PSLITE_PEER_LOST or PSLITE_VALUES_LOST. */
PSLITE_API pslite_status pslite_reject_as(pslite_request *request, pslite_status status,
                                          const char *message);

/* Gives a buffer in which to build this request's answer. pslite_reply sends that buffer without
 * copying it. The library frees the buffer when the request ends. */
PSLITE_API pslite_status pslite_reply_buffer(pslite_request *request, size_t size, void **buffer);

/* Gives a buffer for the program's own use, for example to gather chunks in. The buffer counts
 * against PSLITE_HOLD_LIMIT, and the library frees it when the request ends. Call this at most once
 * for a request. You may call it as early as in `place` or `chunk`. */
PSLITE_API pslite_status pslite_scratch_buffer(pslite_request *request, size_t size, void **buffer);

/* Keeps `request->values` valid until the request is answered. Call this only inside the handler.
 * The function may move the values, so read `request->values` again afterwards. */
PSLITE_API pslite_status pslite_keep_values(pslite_request *request);

/* Hands the request's values over to the caller. Call this only inside the handler. The values
 * become writable, and stay valid after the answer until the caller passes them to pslite_free. The
 * function copies the values only if they are in memory that the library can't give away. */
PSLITE_API pslite_status pslite_take_values(pslite_request *request, void **values);

#ifdef __cplusplus
}
#endif
#endif
