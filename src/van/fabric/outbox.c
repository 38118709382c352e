#include "van/fabric/outbox.h"

#include "van/fabric/link.h"
#include "van/fabric/notices.h"
#include "van/fabric/operations.h"

#include <rdma/fi_errno.h>
#include <string.h>

#define ALIVE_INTERVAL (50 * MILLISECOND)

/* A provider moves nothing while the lane's driver is in a slow callback, and the peer must not
 * take that for a death. */
static void show_life_if_unpolled(struct fabric_link *link) {
  int64_t now = clock_tick();
  if (LIKELY(now - link->endpoint->polled_at < ALIVE_INTERVAL) || link->endpoint->is_asleep ||
      now - link->alive_sent_at < ALIVE_INTERVAL)
    return;
  link->alive_sent_at = now;
  fabric_notice_send(link, NOTICE_ALIVE);
}

/* Whether a body follows is not known yet, so there is always room for its source. */
void *fabric_outbox_reserve(struct van_link *base, size_t head_size) {
  struct fabric_link *link = fabric_link_of(base);
  struct fabric_outbox *outbox = &link->outbox;
  uint64_t end =
      outbox->end + sizeof(struct fabric_record) + head_size + sizeof(struct fabric_source);
  if (UNLIKELY(end - outbox->consumed > FABRIC_WINDOW)) {
    show_life_if_unpolled(link);
    return NULL;
  }
  if (outbox->consumed == outbox->end)
    outbox->buffer.start = outbox->end;
  if (end - outbox->buffer.start > outbox->buffer.capacity &&
      !fabric_link_make_room(link, &outbox->buffer, outbox->consumed, outbox->end, end))
    return NULL;
  return fabric_buffer_at(&outbox->buffer, outbox->end) + sizeof(struct fabric_record);
}

void fabric_outbox_send(struct van_link *base, size_t head_size, const struct span *body) {
  struct fabric_link *link = fabric_link_of(base);
  struct fabric_outbox *outbox = &link->outbox;
  struct fabric_record *record = (void *)fabric_buffer_at(&outbox->buffer, outbox->end);
  record->head_size = htole32((uint32_t)head_size);
  record->body_size = htole32(body ? (uint32_t)body->size : 0);
  outbox->end += sizeof *record + head_size;
  if (!body)
    return;
  const struct fabric_domain *domain = link->endpoint->domain;
  bool is_virtual = domain->provider.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
  struct fabric_source *source = (void *)fabric_buffer_at(&outbox->buffer, outbox->end);
  source->address =
      htole64((uintptr_t)body->address - (is_virtual ? 0 : (uintptr_t)body->region->address));
  source->key = htole64(fi_mr_key(fabric_registration(domain, body->region)));
  outbox->end += sizeof *source;
  outbox->last_body = outbox->end;
}

/* Every message reports what this end has consumed. If none goes, the peer's window would fill. */
bool fabric_outbox_is_due(const struct fabric_link *link) {
  return link->outbox.posted < link->outbox.end || link->outbox.is_header_due ||
         link->inbox.consumed - link->inbox.reported >= FABRIC_WINDOW / 4;
}

/* Sends to a frozen peer may never complete. So the last half of the slots go only to links that
 * have none in flight. */
static struct fabric_operation *find_send(const struct fabric_link *link) {
  const struct fabric_endpoint *endpoint = link->endpoint;
  unsigned kept = link->outbox.sends ? endpoint->kinds[OPERATION_SEND].total / 2 : 0;
  return endpoint->kinds[OPERATION_SEND].free > kept ? endpoint->kinds[OPERATION_SEND].first_free
                                                     : NULL;
}

static bool post_message(struct fabric_link *link, struct fabric_operation *send) {
  struct fabric_endpoint *endpoint = link->endpoint;
  struct fabric_outbox *outbox = &link->outbox;
  struct fabric_header *header = (void *)send->slot;
  *header = (struct fabric_header){.token = htole64(link->peer.token),
                                   .offset = htole64(outbox->posted),
                                   .consumed = htole64(link->inbox.consumed)};
  size_t size = min_size(outbox->end - outbox->posted, link->peer.slot_size - sizeof *header);
  if (size)
    memcpy(header + 1, fabric_buffer_at(&outbox->buffer, outbox->posted), size);
  ssize_t result = fi_send(endpoint->queues.handle, header, sizeof *header + size,
                           fi_mr_desc(fabric_registration(endpoint->domain, endpoint->messages)),
                           link->peer.address, &send->context);
  if (UNLIKELY(result)) {
    if (result != -FI_EAGAIN)
      fabric_link_note_failure(link, "fi_send", (int)result);
    return false;
  }
  fabric_operation_take(endpoint, send);
  send->link = link;
  outbox->sends++;
  outbox->posted += size;
  outbox->is_header_due = false;
  link->inbox.reported = link->inbox.consumed;
  return true;
}

bool fabric_outbox_post(struct fabric_link *link) {
  bool worked = false;
  for (struct fabric_operation *send; fabric_outbox_is_due(link) && fabric_link_may_post(link) &&
                                      (send = find_send(link)) && post_message(link, send);)
    worked = true;
  return worked;
}

void fabric_outbox_flush(struct van_link *base) {
  struct fabric_link *link = fabric_link_of(base);
  if (link->outbox.posted == link->outbox.end)
    return;
  struct fabric_endpoint *endpoint = link->endpoint;
  bool has_posted = fabric_outbox_post(link);
  bool is_stuck = link->outbox.posted < link->outbox.end;
  /* `poll` does not run during a slow callback, but answers must still get their slots back. */
  if (UNLIKELY(is_stuck) && fabric_link_may_post(link)) {
    (void)fabric_operations_collect(endpoint);
    (void)fabric_outbox_post(link);
  }
  show_life_if_unpolled(link);
  if (UNLIKELY(is_stuck))
    fabric_link_activate(link);
  else if (has_posted && endpoint->is_asleep)
    fabric_wake_within(endpoint, MILLISECOND); /* the provider may have only queued it */
}

void fabric_outbox_acknowledge(struct fabric_link *link, uint64_t consumed) {
  struct fabric_outbox *outbox = &link->outbox;
  if (UNLIKELY(consumed > outbox->end || consumed % 8)) {
    fabric_link_fail(link, "the peer reports frames that were never sent");
  } else if (consumed > outbox->consumed) {
    outbox->consumed = consumed;
    outbox->posted = max_size(outbox->posted, consumed);
  }
}

void fabric_outbox_rewind(struct fabric_link *link) {
  link->outbox.posted = link->outbox.consumed;
  link->outbox.is_header_due = true;
  fabric_link_activate(link);
}
