#include "van/fabric/operations.h"

#include <errno.h>
#include <rdma/fi_errno.h>
#include <sys/epoll.h>

#define BATCH 32

int fabric_operations_post_receives(struct fabric_endpoint *endpoint) {
  for (struct fabric_operation *receive;
       (receive = endpoint->kinds[OPERATION_RECEIVE].first_free);) {
    ssize_t result = fi_recv(endpoint->queues.handle, receive->slot, endpoint->slot_size,
                             fi_mr_desc(fabric_registration(endpoint->domain, endpoint->messages)),
                             FI_ADDR_UNSPEC, &receive->context);
    if (result)
      return result == -FI_EAGAIN ? 0 : (int)result;
    fabric_operation_take(endpoint, receive);
  }
  return 0;
}

void fabric_operations_end_send(struct fabric_endpoint *endpoint, struct fabric_operation *send) {
  if (send->link)
    send->link->outbox.sends--;
  else
    endpoint->abandoned_sends--;
  fabric_operation_give(endpoint, send);
}

void fabric_operations_log_error(struct fabric_endpoint *endpoint, int number) {
  log_write(
      endpoint->van->config.log, endpoint->has_logged_event ? PSLITE_LOG_DEBUG : PSLITE_LOG_INFO,
      "libfabric reports an error on %s that belongs to no transfer: %s", endpoint->domain->name,
      fabric_error_text(&endpoint->domain->provider.library, number).text);
  endpoint->has_logged_event = true;
}

/* The context of an error in the provider's own work is none of the operations. */
static void complete(struct fabric_endpoint *endpoint, const void *context, size_t size,
                     int error) {
  size_t index =
      ((uintptr_t)context - (uintptr_t)endpoint->operations) / sizeof *endpoint->operations;
  if (UNLIKELY(index >= endpoint->operation_count)) {
    fabric_operations_log_error(endpoint, error);
    return;
  }
  struct fabric_operation *operation = &endpoint->operations[index];
  endpoint->base.completions++;
  if (operation->kind == OPERATION_SEND && !error) {
    fabric_operations_end_send(endpoint, operation);
    return;
  }
  operation->size = size;
  operation->error = error;
  operation->next = NULL;
  *(endpoint->first_completed ? &endpoint->last_completed->next : &endpoint->first_completed) =
      operation;
  endpoint->last_completed = operation;
}

static ssize_t collect_failure(struct fabric_endpoint *endpoint) {
  /* A later library writes fields that the headers may not have. */
  union {
    char zeros[256];
    struct fi_cq_err_entry entry;
  } failed = {{0}};
  ssize_t count = fi_cq_readerr(endpoint->queues.completions, &failed.entry, 0);
  if (count > 0)
    complete(endpoint, failed.entry.op_context, 0, failed.entry.err ? failed.entry.err : FI_EIO);
  return count;
}

ssize_t fabric_operations_collect(struct fabric_endpoint *endpoint) {
  struct fi_cq_msg_entry entries[BATCH];
  ssize_t count = fi_cq_read(endpoint->queues.completions, entries, BATCH);
  for (ssize_t i = 0; i < count; i++)
    complete(endpoint, entries[i].op_context, entries[i].len, 0);
  if (UNLIKELY(count == -FI_EAVAIL))
    count = collect_failure(endpoint);
  return count == -FI_EAGAIN || count == -FI_EINTR ? 0 : count;
}

void fabric_operations_abandon_sends(struct fabric_link *link) {
  struct fabric_endpoint *endpoint = link->endpoint;
  for (struct fabric_operation *operation = endpoint->operations; link->outbox.sends; operation++) {
    if (operation->kind == OPERATION_SEND && operation->link == link) {
      operation->link = NULL;
      link->outbox.sends--;
      endpoint->abandoned_sends++;
      endpoint->abandoned_at = clock_now();
    }
  }
}

static void close_queues(struct fabric_endpoint *endpoint) {
  if (endpoint->queues.handle && endpoint->queues.wait_fd >= 0)
    (void)epoll_ctl(endpoint->events, EPOLL_CTL_DEL, endpoint->queues.wait_fd, NULL);
  fabric_queues_close(&endpoint->queues);
  endpoint->abandoned_sends = 0;
  endpoint->first_completed = NULL;
  for (int kind = 0; kind < OPERATION_KINDS; kind++) {
    endpoint->kinds[kind].first_free = NULL;
    endpoint->kinds[kind].free = 0;
  }
  for (size_t i = endpoint->operation_count; i-- > 0;) {
    struct fabric_operation *operation = &endpoint->operations[i];
    if (operation->link && operation->kind == OPERATION_READ)
      fabric_operation_end_read(operation, false);
    else if (operation->link)
      operation->link->outbox.sends--;
    fabric_operation_give(endpoint, operation);
  }
}

static pslite_status open_queues(struct fabric_endpoint *endpoint, struct fabric_queues *queues,
                                 struct error *error) {
  return fabric_queues_open(queues, endpoint->domain, endpoint->operation_count, endpoint->packets,
                            error);
}

static pslite_status start_queues(struct fabric_endpoint *endpoint, struct error *error) {
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = &endpoint->queues};
  if (endpoint->queues.wait_fd >= 0 &&
      epoll_ctl(endpoint->events, EPOLL_CTL_ADD, endpoint->queues.wait_fd, &event) != 0)
    return FAIL_ERRNO(error, errno, "the fabric van cannot watch its completions");
  int result = fabric_operations_post_receives(endpoint);
  return result ? fabric_domain_failed(endpoint->domain, "fi_recv", result, error) : PSLITE_OK;
}

/* The new queues are opened first if there is room for both, so that they cannot get the address of
 * the old ones. A peer that has not heard of a stop yet still reads from that address. */
pslite_status fabric_operations_restart(struct fabric_endpoint *endpoint, struct error *error) {
  struct fabric_queues fresh;
  struct error ignored;
  bool is_open = endpoint->queues.handle && open_queues(endpoint, &fresh, &ignored) == PSLITE_OK;
  close_queues(endpoint);
  pslite_status status = is_open ? PSLITE_OK : open_queues(endpoint, &fresh, error);
  endpoint->queues = fresh;
  if (status == PSLITE_OK)
    status = start_queues(endpoint, error);
  if (status != PSLITE_OK)
    close_queues(endpoint);
  return status;
}
