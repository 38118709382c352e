#include "van/fabric/completions.h"

#include "van/fabric/inbox.h"
#include "van/fabric/link.h"
#include "van/fabric/operations.h"
#include "van/fabric/outbox.h"

#include <rdma/fi_errno.h>

#define EVENTS_AT_ONCE 32

/* A message without the token of a link is a stranger's, or is for a link that has been closed. */
static void take_message(struct fabric_endpoint *endpoint, const char *slot, size_t size) {
  const struct fabric_header *header = (const void *)slot;
  if (size < sizeof *header || size > endpoint->slot_size)
    return;
  struct fabric_link **found =
      (struct fabric_link **)hash_table_find(&endpoint->links_by_token, le64toh(header->token));
  struct fabric_link *link = found ? *found : NULL;
  if (!link || link->state < FABRIC_PROBING)
    return;
  if (UNLIKELY(link->state == FABRIC_PROBING) && fabric_link_is_sound(link)) {
    link->state = FABRIC_REACHED;
    link->outbox.is_header_due |= link->is_incoming;
  }
  fabric_outbox_acknowledge(link, le64toh(header->consumed));
  if (size > sizeof *header && link->state <= FABRIC_OPEN)
    fabric_inbox_add(link, le64toh(header->offset), slot + sizeof *header, size - sizeof *header);
  fabric_link_activate(link);
}

static void end_read(const struct fabric_operation *read) {
  fabric_operation_end_read(read, !read->error);
  if (UNLIKELY(read->error))
    fabric_link_note_failure(read->link, "a READ", read->error);
  fabric_link_activate(read->link);
}

static void act_on(struct fabric_endpoint *endpoint, struct fabric_operation *operation) {
  if (operation->kind == OPERATION_SEND) {
    if (operation->link)
      fabric_link_note_failure(operation->link, "a send", operation->error);
    fabric_operations_end_send(endpoint, operation);
    return;
  }
  if (operation->kind == OPERATION_READ)
    end_read(operation);
  else if (!operation->error)
    take_message(endpoint, operation->slot, operation->size);
  fabric_operation_give(endpoint, operation);
}

static void fail_all(struct fabric_endpoint *endpoint, const char *call, int result) {
  struct error error;
  (void)fabric_domain_failed(endpoint->domain, call, result, &error);
  LIST_EACH (entry, &endpoint->links)
    fabric_link_fail(CONTAINER_OF(entry, struct fabric_link, in_links), "%s", error.text);
}

bool fabric_completions_take(struct fabric_endpoint *endpoint) {
  if (UNLIKELY(!endpoint->queues.handle))
    return false;
  ssize_t count = fabric_operations_collect(endpoint);
  bool worked = count > 0 || endpoint->first_completed;
  for (struct fabric_operation *operation; (operation = endpoint->first_completed);) {
    endpoint->first_completed = operation->next;
    act_on(endpoint, operation);
  }
  if (UNLIKELY(count < 0))
    fail_all(endpoint, "fi_cq_read", (int)count);
  int result = fabric_operations_post_receives(endpoint);
  if (UNLIKELY(result))
    fail_all(endpoint, "fi_recv", result);
  return worked;
}

void fabric_completions_read_events(struct fabric_endpoint *endpoint) {
  struct fid_eq *events = endpoint->queues.events;
  for (int i = 0; events && i < EVENTS_AT_ONCE; i++) {
    uint32_t kind = 0;
    struct fi_eq_err_entry entry = {0};
    ssize_t size = fi_eq_read(events, &kind, &entry, sizeof entry, 0);
    if (size == -FI_EAVAIL && fi_eq_readerr(events, &entry, 0) > 0)
      fabric_operations_log_error(endpoint, entry.err);
    else if (size <= 0)
      return;
  }
}
