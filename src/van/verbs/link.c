#include "van/verbs/link.h"

#include "van/verbs/events.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct rdma_link *rdma_link_create(struct rdma_endpoint *endpoint, const struct sockaddr *peer,
                                   struct error *error) {
  struct rdma_link *link = calloc(1, sizeof *link);
  if (!link) {
    error_set(error, "no memory for an RDMA link to %s", net_format(peer).text);
    return NULL;
  }
  link->endpoint = endpoint;
  link->peer = net_format(peer);
  link->outbox.slot = NO_SLOT;
  atomic_init(&link->fatal_event, NO_EVENT);
  list_init(&link->in_ready);
  list_init(&link->in_waiting);
  list_append(&endpoint->links, &link->in_links);
  return link;
}

void rdma_link_set_state(struct rdma_link *link, enum link_state state) {
  struct rdma_endpoint *endpoint = link->endpoint;
  endpoint->accepting_count -= link->state == LINK_ACCEPTING;
  link->state = state;
  if (state == LINK_ACCEPTING) {
    endpoint->accepting_count++;
  } else if (state == LINK_ESTABLISHED) {
    rdma_link_make_ready(link);
  } else if (state == LINK_ENDED) {
    list_remove(&link->in_ready);
    list_remove(&link->in_waiting);
  }
}

PRINTF_LIKE(2, 0)
static void record_fault(struct rdma_link *link, const char *format, va_list arguments) {
  if (link->fault.status != PSLITE_OK)
    return;
  char cause[ERROR_CAPACITY];
  vsnprintf(cause, sizeof cause, format, arguments);
  failure_format(&link->fault, PSLITE_LINK_BROKEN, "RDMA %s %s on %s %s: %s",
                 link->incoming ? "from" : "to", link->peer.text, link->endpoint->van->device.name,
                 link->state < LINK_ESTABLISHED ? "could not connect" : "ended", cause);
  rdma_link_make_ready(link);
  rdma_events_wake_if_asleep(link->endpoint);
}

void rdma_link_fail(struct rdma_link *link, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(link, format, arguments);
  va_end(arguments);
}

void rdma_link_fail_here(struct rdma_link *link, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  record_fault(link, format, arguments);
  va_end(arguments);
  if (!link->incoming || link->endpoint->warned_of_fault || !link->fault.message)
    return;
  link->endpoint->warned_of_fault = true;
  log_write(link->endpoint->van->log, PSLITE_LOG_WARNING, "%s", link->fault.message);
}

void rdma_link_fail_all(struct rdma_endpoint *endpoint, const char *format, ...) {
  if (endpoint->failure.status != PSLITE_OK)
    return;
  char cause[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  failure_record(&endpoint->failure, PSLITE_SYSTEM, cause);
  log_write(endpoint->van->log, PSLITE_LOG_WARNING, "RDMA has stopped working: %s", cause);
  LIST_EACH (entry, &endpoint->links)
    rdma_link_fail(CONTAINER_OF(entry, struct rdma_link, in_links), "%s", cause);
}

void rdma_link_fail_all_after(struct rdma_endpoint *endpoint, const char *call, int number) {
  struct error error = {0};
  error_set_errno(&error, number, "%s failed on %s", call, endpoint->van->device.name);
  rdma_link_fail_all(endpoint, "%s", error.text);
}
