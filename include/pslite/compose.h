/* For a library on top of pslite: gives an operation that is made of many requests an ordinary
 * ticket, which its users wait for, cancel and release as any other. */
#ifndef PSLITE_COMPOSE_H
#define PSLITE_COMPOSE_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  /* A flag of pslite_worker_options, for requests whose parts wait for each other on the servers.
   * When a part ends without its handler's answer, the other parts are cancelled. */
  PSLITE_FAIL_TOGETHER = 32
};

typedef struct pslite_ticket_options {
  size_t struct_size;
  uint32_t flags; /* PSLITE_CALLBACK_THREAD */
  /* All are optional, and get `context`. */
  pslite_callback callback;
  void (*cancel)(void *context);  /* inside pslite_cancel; it may race with the completion */
  void (*destroy)(void *context); /* last of all; it must not call the library */
  void *context;
} pslite_ticket_options;

/* On a worker. Release the ticket, and complete it exactly once, in either order; pslite_finish
 * waits for that. */
PSLITE_API pslite_status pslite_ticket_open(pslite_node *node, const pslite_ticket_options *options,
                                            pslite_ticket **ticket);

/* Runs the callback, here unless the flags say otherwise, and ends the waits. `message` is copied,
 * and ignored with PSLITE_OK. */
PSLITE_API pslite_status pslite_ticket_complete(pslite_ticket *ticket, pslite_status status,
                                                const char *message);

/* The last resort of a library that can't send what other nodes wait for, as for want of memory.
 * The node leaves the job soon after, as in pslite_leave, and its own requests fail; its program
 * still has to free it. The call neither blocks nor allocates. `reason` must outlive the node. */
PSLITE_API void pslite_resign(pslite_node *node, const char *reason);

#ifdef __cplusplus
}
#endif
#endif
