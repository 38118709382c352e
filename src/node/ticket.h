/* The part of a ticket that requests and commands share: completing, waiting and releasing. It is
 * embedded in the struct of its kind. */
#ifndef PSLITE_NODE_TICKET_H
#define PSLITE_NODE_TICKET_H

#include "base/error.h"
#include "base/thread.h"
#include "pslite/node.h"
#include "pslite/ticket.h"

struct ticket_kind {
  bool on_data_path; /* a waiter can help by driving the transport */
  /* From any thread, perhaps after completion; the caller holds a reference. */
  void (*cancel)(pslite_ticket *ticket);
  /* After the last reference, from any thread. */
  void (*destroy)(pslite_ticket *ticket);
};

struct pslite_ticket {
  const struct ticket_kind *kind;
  pslite_node *node;
  atomic_uint state;          /* the count of references, and flags */
  bool on_callback_thread;    /* it completes there, so a wait for it from there is a deadlock */
  bool needs_callback_thread; /* as it is if only its handler has yet to run there */
  struct failure failure;     /* written by its kind, before ticket_complete */
  pslite_callback callback;
  void *context;
};

/* It starts with one reference for being in flight, and another if the caller gets a handle. */
void ticket_init(pslite_ticket *ticket, const struct ticket_kind *kind, pslite_node *node,
                 bool has_handle);

/* Runs the callback on this thread, wakes the waiters, and drops the reference for being in flight.
 * No lock may be held. */
void ticket_complete(pslite_ticket *ticket);

/* True from the moment that its callback is called. */
bool ticket_has_ended(pslite_ticket *ticket);

void ticket_hold(pslite_ticket *ticket);
void ticket_drop(pslite_ticket *ticket);

#endif
