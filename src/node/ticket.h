/* What all kinds of tickets share: completing, waiting and releasing. Each kind, such as a request
 * or a command, embeds a pslite_ticket in its own struct. Any thread may call. */
#ifndef PSLITE_NODE_TICKET_H
#define PSLITE_NODE_TICKET_H

#include "base/error.h"
#include "base/thread.h"
#include "pslite/node.h"
#include "pslite/ticket.h"

struct ticket_kind {
  bool on_data_path; /* a waiting thread can help by driving the transport */
  /* May run on any thread, even after the ticket has completed. The caller holds a reference. */
  void (*cancel)(pslite_ticket *ticket);
  /* Frees the ticket when its last reference is dropped. May run on any thread. */
  void (*destroy)(pslite_ticket *ticket);
};

struct pslite_ticket {
  const struct ticket_kind *kind;
  pslite_node *node;
  atomic_uint state; /* the count of references, and flags */
  /* It completes on the callback thread, so waiting for it on that thread is a deadlock. */
  bool on_callback_thread;
  /* Its handler must still run on the callback thread, which makes such a wait a deadlock too. */
  bool needs_callback_thread;
  struct failure failure; /* its kind writes this before ticket_complete */
  pslite_callback callback;
  void *context;
};

/* A ticket starts with one reference for being in flight, and with a second one if the caller gets
 * a handle to it. */
void ticket_init(pslite_ticket *ticket, const struct ticket_kind *kind, pslite_node *node,
                 bool has_handle);

/* Runs the callback on this thread, wakes the waiters, and drops the reference for being in flight.
 * No lock may be held. */
void ticket_complete(pslite_ticket *ticket);

/* Whether the ticket has its outcome. That is so from just before its callback runs. */
bool ticket_has_ended(pslite_ticket *ticket);

void ticket_hold(pslite_ticket *ticket);
void ticket_drop(pslite_ticket *ticket);

#endif
