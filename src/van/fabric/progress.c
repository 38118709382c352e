#include "van/fabric/progress.h"

#include "van/fabric/completions.h"
#include "van/fabric/connection.h"
#include "van/fabric/fence.h"
#include "van/fabric/fetch.h"
#include "van/fabric/inbox.h"
#include "van/fabric/link.h"
#include "van/fabric/outbox.h"

#include <rdma/fi_errno.h>
#include <sys/epoll.h>
#include <unistd.h>

#define EVENTS_AT_ONCE 64

/* A provider's descriptor does not tell when a post that it refused would succeed, or when its own
 * timers expire. So every sleep is limited, and the limit doubles while nothing happens. */
#define SHORTEST_NAP MILLISECOND
#define LONGEST_WAITING_NAP (32 * MILLISECOND)
#define LONGEST_IDLE_NAP SECOND

static bool read_sockets(struct fabric_endpoint *endpoint) {
  struct epoll_event events[EVENTS_AT_ONCE];
  int count = epoll_wait(endpoint->events, events, EVENTS_AT_ONCE, 0);
  bool worked = false;
  for (int i = 0; i < count; i++) {
    void *source = events[i].data.ptr;
    uint64_t expirations;
    if (source == &endpoint->timer) {
      if (read(endpoint->timer, &expirations, sizeof expirations) > 0)
        endpoint->timer_at = 0;
    } else if (source == &endpoint->listener) {
      fabric_connection_accept(endpoint);
      worked = true;
    } else if (source != &endpoint->queues) {
      fabric_connection_serve(source);
      worked = true;
    }
  }
  return worked;
}

/* The peer's socket may hold a better explanation, or the news that the peer is renewing. */
static void judge_failed_call(struct fabric_link *link) {
  fabric_connection_serve(link);
  if (!link->failed_call)
    return;
  struct error error;
  (void)fabric_domain_failed(link->endpoint->domain, link->failed_call, link->failed_result,
                             &error);
  bool is_unreached = link->state == FABRIC_PROBING &&
                      fabric_provider_is(link->endpoint->domain->provider.info, "efa");
  fabric_link_fail(link, "%s%s", error.text,
                   is_unreached ? "\n  EFA needs a security group that allows all traffic to and "
                                  "from that group itself."
                                : "");
  link->failed_call = NULL;
}

/* A notice can overtake the last messages of a peer that has stopped the link. */
static bool awaits_last_frames(const struct fabric_link *link) {
  return link->inbox.received < link->peer.last_posted && clock_now() < link->deadline;
}

/* Gives the sink what the link has for it. Returns whether there was anything. */
static bool report(struct fabric_link *link) {
  const struct van_sink *sink = link->endpoint->sink;
  if (UNLIKELY(link->failed_call))
    judge_failed_call(link);
  if (UNLIKELY(link->state == FABRIC_REACHED)) {
    link->state = FABRIC_OPEN;
    if (!link->is_incoming)
      sink->connected(link->owner);
    return true;
  }
  if (link->state == FABRIC_OPEN && fabric_inbox_deliver(link))
    return true;
  if (LIKELY(fabric_link_is_sound(link)) || link->state > FABRIC_OPEN || awaits_last_frames(link))
    return false;
  if (link->state == FABRIC_DIALING)
    fabric_link_close_socket(link);
  link->state = FABRIC_FAILED;
  sink->failed(link->owner, failure_message(&link->fault), link->is_absent);
  return true;
}

/* Posts what the link has for the provider. Returns whether there was anything. */
static bool post(struct fabric_link *link, bool *is_waiting) {
  bool worked = false;
  if (UNLIKELY(!fabric_link_is_sound(link) || link->peer.state != PEER_STEADY))
    worked = fabric_fence_advance(link, is_waiting);
  if (link->state == FABRIC_OPEN && fabric_link_may_post(link))
    worked |= fabric_fetch_bodies(link, is_waiting);
  worked |= fabric_outbox_post(link);
  if (fabric_link_is_sound(link))
    *is_waiting |= link->failed_call || fabric_outbox_is_due(link);
  else
    *is_waiting |= link->state <= FABRIC_OPEN;
  return worked;
}

/* A provider that refuses posts may have room for only a few. The links that it has refused go
 * before the deliveries, or the answers that a busy link sends during those would take all room. */
static bool retry_posts(struct fabric_endpoint *endpoint) {
  bool worked = false;
  for (struct list *entry = endpoint->active.next; entry != &endpoint->active;
       entry = entry->next) {
    struct fabric_link *link = CONTAINER_OF(entry, struct fabric_link, in_active);
    link->has_retried = link->is_waiting && (fabric_fetch_retry(link) || fabric_outbox_post(link));
    worked |= link->has_retried;
  }
  return worked;
}

/* All links deliver before any asks for landings, and those that got nothing ask first next time.
 * The links therefore share the transit slab in turn. */
static bool give_turns(struct fabric_endpoint *endpoint) {
  bool worked = retry_posts(endpoint);
  for (struct list *entry = endpoint->active.next; entry != &endpoint->active;
       entry = entry->next) {
    struct fabric_link *link = CONTAINER_OF(entry, struct fabric_link, in_active);
    link->has_reported = report(link);
    worked |= link->has_reported;
  }
  struct list turns, served;
  list_init(&turns);
  list_init(&served);
  list_move_all(&turns, &endpoint->active);
  while (!list_empty(&turns)) {
    struct fabric_link *link = CONTAINER_OF(turns.next, struct fabric_link, in_active);
    link->is_waiting = false;
    bool has_posted = post(link, &link->is_waiting) || link->has_retried;
    list_remove(&link->in_active);
    if (link->is_waiting || link->has_reported)
      list_append(has_posted ? &served : &endpoint->active, &link->in_active);
    worked |= has_posted;
  }
  list_move_all(&endpoint->active, &served);
  return worked;
}

bool fabric_progress_poll(struct van_endpoint *base, bool thorough) {
  struct fabric_endpoint *endpoint = fabric_endpoint_of(base);
  endpoint->is_asleep = false;
  bool worked = false;
  if (thorough) {
    endpoint->polled_at = clock_tick();
    fabric_connection_resume_accepting(endpoint);
    worked = read_sockets(endpoint);
    fabric_completions_read_events(endpoint);
  }
  worked |= fabric_completions_take(endpoint);
  endpoint->has_work = false;
  if (!list_empty(&endpoint->active))
    worked |= give_turns(endpoint);
  if (thorough || UNLIKELY(endpoint->renew_by))
    worked |= fabric_fence_renew_if_due(endpoint);
  if (worked) {
    endpoint->has_work = true;
    endpoint->nap = 0;
  }
  return worked;
}

bool fabric_progress_arm(struct van_endpoint *base) {
  struct fabric_endpoint *endpoint = fabric_endpoint_of(base);
  if (endpoint->has_work)
    return false;
  bool can_wait = endpoint->queues.wait_fd >= 0;
  if (can_wait) {
    struct fid *completions = &endpoint->queues.completions->fid;
    int result = fi_trywait(endpoint->domain->fabric, &completions, 1);
    if (result == -FI_EAGAIN)
      return false;
    can_wait = result == 0;
  }
  bool is_waiting =
      !list_empty(&endpoint->active) || endpoint->renew_by || endpoint->accepting_paused_at;
  int64_t longest = is_waiting ? LONGEST_WAITING_NAP : LONGEST_IDLE_NAP;
  if (!endpoint->nap || (!can_wait && endpoint->queues.handle))
    endpoint->nap = SHORTEST_NAP;
  else if (!endpoint->timer_at)
    endpoint->nap *= 2;
  endpoint->nap = clock_earlier(endpoint->nap, longest);
  if (is_waiting || !list_empty(&endpoint->links))
    fabric_wake_within(endpoint, endpoint->nap);
  endpoint->is_asleep = true;
  return true;
}
