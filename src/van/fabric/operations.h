/* The records of an endpoint's receives, sends and READs, and the queues that they are posted to.
 */
#ifndef PSLITE_VAN_FABRIC_OPERATIONS_H
#define PSLITE_VAN_FABRIC_OPERATIONS_H

#include "van/fabric/fabric.h"

/* Takes the first free operation of a kind, after it has been posted. */
static inline void fabric_operation_take(struct fabric_endpoint *endpoint,
                                         struct fabric_operation *operation) {
  endpoint->kinds[operation->kind].first_free = operation->next;
  endpoint->kinds[operation->kind].free--;
  endpoint->base.work_requests += operation->kind != OPERATION_RECEIVE;
  endpoint->base.doorbells += operation->kind != OPERATION_RECEIVE;
}

static inline void fabric_operation_give(struct fabric_endpoint *endpoint,
                                         struct fabric_operation *operation) {
  operation->link = NULL;
  operation->next = endpoint->kinds[operation->kind].first_free;
  endpoint->kinds[operation->kind].first_free = operation;
  endpoint->kinds[operation->kind].free++;
}

/* Records the end of a READ, which must be posted again unless it has succeeded. */
static inline void fabric_operation_end_read(const struct fabric_operation *read, bool succeeded) {
  struct fabric_link *link = read->link;
  read->fetch->state = succeeded ? FETCH_FILLED : FETCH_DUE;
  link->inbox.reads--;
  link->base.heard |= succeeded;
  link->has_lost_read |= !succeeded && link->peer.state != PEER_RENEWED;
}

/* Posts the free receives, as far as the provider takes them. Returns 0, or the result of a post
 * that failed other than with FI_EAGAIN. */
int fabric_operations_post_receives(struct fabric_endpoint *endpoint);

/* Lets the provider work, and reads a bounded number of completions. It frees the sends that have
 * succeeded, and lists the other operations as completed, so it may be called during a callback of
 * the sink. Returns how many it read, or a negative result. */
ssize_t fabric_operations_collect(struct fabric_endpoint *endpoint);

/* Logs an error that belongs to no operation. */
void fabric_operations_log_error(struct fabric_endpoint *endpoint, int number);

/* Frees a send that has completed. */
void fabric_operations_end_send(struct fabric_endpoint *endpoint, struct fabric_operation *send);

/* Lets the link's sends in flight complete without the link. */
void fabric_operations_abandon_sends(struct fabric_link *link);

/* Opens new queues, and closes the old ones if there are any. No operation is in flight afterwards,
 * apart from new receives. After a failure the endpoint has no queues. */
pslite_status fabric_operations_restart(struct fabric_endpoint *endpoint, struct error *error);

#endif
