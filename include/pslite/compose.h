/* These functions are for a library that is built on pslite. They give an ordinary ticket to an
 * operation that consists of many requests. The library's users can wait for, cancel and release
 * that ticket like any other. They also let the library receive on a thread of its own. */
#ifndef PSLITE_COMPOSE_H
#define PSLITE_COMPOSE_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  /* A flag for pslite_worker_options. A request has one part for each server that it reaches. With
   * this flag, the library cancels the other parts when one part ends without an answer from its
   * handler. Use it for requests whose parts wait for each other on the servers. */
  PSLITE_FAIL_TOGETHER = 32,
  /* A flag for pslite_worker_options. A pull that has `out` and `found_lengths` tells each server
   * its keys' share of `out_size`, as pslite_request.pull_size. The answer may still have any
   * lengths that fit. Without this flag, `pull_size` is 0 for such a pull. */
  PSLITE_TELL_OUT_SIZE = 1024
};

typedef struct pslite_ticket_options {
  size_t struct_size;
  uint32_t flags; /* 0 or PSLITE_CALLBACK_THREAD */
  /* The three functions are optional, and each receives `context`. */
  pslite_callback callback;
  /* Called inside pslite_cancel. Another thread may be completing the ticket at the same time. */
  void (*cancel)(void *context);
  /* Called last, when the ticket is freed. It must not call the library. */
  void (*destroy)(void *context);
  void *context;
} pslite_ticket_options;

/* Creates a ticket on a worker node. The caller must release the ticket, and must complete it
 * exactly once, in either order. pslite_finish waits until the ticket is complete. */
PSLITE_API pslite_status pslite_ticket_open(pslite_node *node, const pslite_ticket_options *options,
                                            pslite_ticket **ticket);

/* Completes a ticket from pslite_ticket_open: runs its callback, and then ends the waits for it.
 * The callback runs inside this function, unless the ticket has PSLITE_CALLBACK_THREAD. The library
 * copies `message`, and ignores it if `status` is PSLITE_OK. */
PSLITE_API pslite_status pslite_ticket_complete(pslite_ticket *ticket, pslite_status status,
                                                const char *message);

/* Makes the node leave the job soon, as pslite_leave would, and fails the node's own requests. This
 * is the last resort for a library that can't send what other nodes are waiting for, for example
 * because memory has run out. The program must still free the node. The function neither blocks nor
 * allocates. `reason` must stay valid until the node is freed. */
PSLITE_API void pslite_resign(pslite_node *node, const char *reason);

/* Lends the calling thread to the node, which receives on that thread instead of on its own. `role`
 * is PSLITE_SERVER to receive requests, or PSLITE_WORKER to receive answers. Use this if your
 * handlers or callbacks only queue work for the calling thread. It saves a switch between threads.
 *
 * The function returns when `is_needed` returns non-zero. `is_needed` is called often, and must not
 * block or call the library. The node's own thread takes over if the caller doesn't lend its thread
 * again within about a millisecond, so the caller may then block.
 *
 * The function returns earlier if the node can't use the thread: when another caller receives, when
 * the node has several threads or a pinned one, and when the node ends. If another thread may end
 * the node, a function given to pslite_at_end must wait until this call has returned. */
PSLITE_API pslite_status pslite_lend_thread(pslite_node *node, unsigned role,
                                            int (*is_needed)(void *context), void *context);

/* Makes the threads that are lent for `role` call `is_needed` again. Call this after you have
 * changed that function's result from another thread. If no thread is lent, the node's own thread
 * takes over at once. The function doesn't block. */
PSLITE_API pslite_status pslite_recall_threads(pslite_node *node, unsigned role);

#ifdef __cplusplus
}
#endif
#endif
