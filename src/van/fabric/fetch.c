#include "van/fabric/fetch.h"

#include "van/fabric/inbox.h"
#include "van/fabric/link.h"
#include "van/fabric/operations.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

static bool post_read(struct fabric_link *link, struct fabric_fetch *fetch) {
  struct fabric_endpoint *endpoint = link->endpoint;
  struct fabric_operation *read = endpoint->kinds[OPERATION_READ].first_free;
  if (!read || !fabric_link_may_post(link))
    return false;
  const struct span *span = &fetch->landing.span;
  ssize_t result = fi_read(endpoint->queues.handle, span->address, span->size,
                           fi_mr_desc(fabric_registration(endpoint->domain, span->region)),
                           link->peer.address, fetch->address, fetch->key, &read->context);
  if (UNLIKELY(result)) {
    if (result != -FI_EAGAIN)
      fabric_link_note_failure(link, "fi_read", (int)result);
    return false;
  }
  fabric_operation_take(endpoint, read);
  read->link = link;
  read->fetch = fetch;
  fetch->state = FETCH_POSTED;
  link->inbox.reads++;
  return true;
}

/* Asks for the next landing of `frame`, which is at `placing`. Returns NULL if there is none now.
 */
static struct fabric_fetch *open_fetch(struct fabric_link *link, const struct van_frame *frame) {
  struct fabric_inbox *inbox = &link->inbox;
  struct fabric_fetch *fetch = &inbox->fetches[inbox->opened % VAN_MAX_LANDINGS];
  bool is_ahead = inbox->placing != inbox->consumed || inbox->opened != inbox->closed;
  if (!link->endpoint->sink->place(link->owner, frame, inbox->placed, is_ahead, &fetch->landing))
    return NULL;
  const struct fabric_source *source = (const void *)((const char *)frame->head + frame->head_size);
  fetch->address = le64toh(source->address) + inbox->placed;
  fetch->key = le64toh(source->key);
  fetch->state = FETCH_DUE;
  inbox->opened++;
  inbox->placed += fetch->landing.span.size;
  fetch->ends_frame = inbox->placed == frame->body_size;
  if (fetch->ends_frame) {
    inbox->placed = 0;
    inbox->placing += fabric_frame_size(frame);
  }
  return fetch;
}

static struct fabric_fetch *find_due(struct fabric_inbox *inbox) {
  for (unsigned i = inbox->closed; i != inbox->opened; i++)
    if (inbox->fetches[i % VAN_MAX_LANDINGS].state == FETCH_DUE)
      return &inbox->fetches[i % VAN_MAX_LANDINGS];
  return NULL;
}

bool fabric_fetch_retry(struct fabric_link *link) {
  struct fabric_fetch *fetch = find_due(&link->inbox);
  return fetch && post_read(link, fetch);
}

bool fabric_fetch_bodies(struct fabric_link *link, bool *is_waiting) {
  struct fabric_inbox *inbox = &link->inbox;
  bool worked = false;
  while (fabric_fetch_retry(link))
    worked = true;
  bool is_stuck = find_due(inbox) != NULL;
  while (!is_stuck && inbox->placing < inbox->checked &&
         inbox->opened - inbox->closed < VAN_MAX_LANDINGS) {
    struct van_frame frame = fabric_inbox_frame(inbox, inbox->placing);
    if (!frame.body_size) {
      inbox->placing += fabric_frame_size(&frame);
      continue;
    }
    struct fabric_fetch *fetch = open_fetch(link, &frame);
    worked |= fetch != NULL;
    is_stuck = !fetch || !post_read(link, fetch);
    /* Other links hold the landings. The peer's keepalives may not fit into the window meanwhile,
     * and that silence is not the peer's fault. */
    if (!fetch && inbox->opened == inbox->closed)
      link->base.heard |= inbox->received - inbox->reported > FABRIC_WINDOW / 2;
  }
  *is_waiting |= is_stuck;
  return worked;
}
