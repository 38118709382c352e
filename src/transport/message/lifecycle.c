#include "transport/message/lifecycle.h"

#include "transport/gpu/ipc.h"
#include "transport/gpu/receive.h"
#include "transport/gpu/send.h"
#include "transport/message/body.h"
#include "transport/message/landing.h"
#include "transport/message/receive.h"
#include "transport/message/send.h"

#include <stdlib.h>

/* The peer reads nothing of ours any more, and the van's link is gone. */
static void close_link(void *owner) {
  struct link *link = owner;
  bodies_release_all(link);
  list_remove(&link->entry);
  link->endpoint->polled.link_count--;
  link_drop(link);
}

static void end_gpu_copies(struct link *link) {
  gpu_send_discard(link, NULL);
  gpu_receive_drain(link);
  gpu_ipc_end(link);
  free(link->gpu);
  link->gpu = NULL;
}

/* Runs on the driver when the link has broken, and once more if the van needs time to stop it. The
 * messages get their buffers back only when the van has stopped. */
static void end_link(struct task *task) {
  struct link *link = CONTAINER_OF(task, struct link, ending);
  if (link_advance(link, LINK_STOPPING)) {
    frames_flush(link);
    if (!link->ops->stop(link->van))
      return;
  }
  link_advance(link, LINK_STOPPED);
  if (link->gpu)
    end_gpu_copies(link);
  landings_abandon(link);
  send_abandon(link);
  receive_abandon(link);
  link->side->ended(link);
  lane_advance_closing(link->lane, false);
  if (link->ops->close(link->van))
    close_link(link);
}

static struct link *create_link(struct lane_endpoint *endpoint) {
  struct link *link = link_create(endpoint, end_link);
  if (!link)
    return NULL;
  list_init(&message_link_of(link)->sender.waiting);
  list_init(&message_link_of(link)->sender.sending);
  list_init(&message_link_of(link)->held.messages);
  endpoint->polled.link_count++;
  return link;
}

pslite_status lifecycle_connect(struct lane_endpoint *endpoint, const struct van_address *address,
                                struct link **link, struct error *error) {
  *link = create_link(endpoint);
  if (!*link)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  const struct transport *transport = endpoint->lane->transport;
  struct van_address target = *address;
  vans_narrow_address(transport->config.vans, (unsigned)(endpoint - endpoint->lane->endpoints),
                      (unsigned)transport->rank + endpoint->connect_count++, &target);
  pslite_status status =
      (*link)->ops->connect(endpoint->polled.van, &target, *link, &(*link)->van, error);
  if (status != PSLITE_OK)
    close_link(*link);
  return status;
}

void lifecycle_free_stopped_links(struct lane *lane) {
  LIST_EACH (entry, &lane->stopped_links) {
    close_link(CONTAINER_OF(entry, struct link, entry));
  }
}

static void *on_accepted(void *context, struct van_link *van, const char *from) {
  struct lane_endpoint *endpoint = context;
  struct link *link =
      atomic_load(&endpoint->lane->transport->is_closing) ? NULL : create_link(endpoint);
  if (!link)
    return NULL;
  link->van = van;
  link_advance(link, LINK_GREETING);
  link->side->connected(link, from);
  return link;
}

static void on_connected(void *owner) {
  struct link *link = owner;
  if (link_advance(link, LINK_GREETING))
    link->side->connected(link, NULL);
}

static void on_failed(void *owner, const char *reason, bool absent) {
  link_break(owner, absent ? CAUSE_ABSENT : CAUSE_FAILED, PSLITE_LINK_BROKEN, "%s", reason);
}

static void on_stopped(void *owner) {
  struct link *link = owner;
  loop_defer(link_loop(link), &link->ending);
}

const struct van_sink lifecycle_sink = {.accepted = on_accepted,
                                        .connected = on_connected,
                                        .failed = on_failed,
                                        .frame = receive_frame,
                                        .place = landing_place,
                                        .landed = landing_landed,
                                        .stopped = on_stopped,
                                        .closed = close_link};
