#include "van/fabric/fence.h"

#include "van/fabric/link.h"
#include "van/fabric/notices.h"
#include "van/fabric/operations.h"
#include "van/fabric/outbox.h"

/* Abandoned sends that hold many slots for this long are ended by a renewal. */
#define ABANDONED_TIME SECOND

static struct fabric_link *link_at(struct list *entry) {
  return CONTAINER_OF(entry, struct fabric_link, in_links);
}

/* ---- Renewing the queues ---- */

static void begin_renewal(struct fabric_endpoint *endpoint) {
  if (endpoint->renew_by)
    return;
  endpoint->renew_by = clock_now() + FABRIC_PEER_WAIT;
  endpoint->has_work = true;
  LIST_EACH (entry, &endpoint->links) {
    struct fabric_link *link = link_at(entry);
    link->peer.owes_pause = link->state >= FABRIC_PROBING;
    if (fabric_link_is_sound(link))
      fabric_notice_send(link, NOTICE_RENEWING);
  }
}

/* A READ from closed queues may never complete, and its endpoint must then renew too. The pause
 * keeps one renewal from spreading through the job in that way. */
static bool have_all_paused(struct fabric_endpoint *endpoint) {
  LIST_EACH (entry, &endpoint->links) {
    const struct fabric_link *link = link_at(entry);
    if (fabric_link_is_sound(link) && (link->peer.owes_pause || link->inbox.reads))
      return false;
  }
  return true;
}

static void resume(struct fabric_link *link) {
  link->failed_call = NULL;
  if (link->state >= FABRIC_PROBING) {
    fabric_link_resolve_peer(link);
    fabric_outbox_rewind(link);
  }
  if (fabric_link_is_sound(link))
    fabric_notice_send(link, NOTICE_RENEWED);
  /* If this end read the body again, the peer would release it while its provider still had the
   * lost READ to serve. */
  if (link->has_lost_read) {
    fabric_notice_send(link, NOTICE_RENEW_TOO);
    if (link->peer.state == PEER_STEADY)
      link->peer.state = PEER_PAUSED;
  }
}

static void renew(struct fabric_endpoint *endpoint) {
  struct log *log = endpoint->van->config.log;
  struct error error;
  pslite_status status = fabric_operations_restart(endpoint, &error);
  endpoint->renew_by = 0;
  endpoint->is_asked_to_renew = false;
  if (status == PSLITE_OK)
    log_write(log, PSLITE_LOG_INFO,
              "the fabric van has renewed its queues on %s, to end the transfers of a peer that "
              "does not answer",
              endpoint->domain->name);
  else
    log_write(log, PSLITE_LOG_WARNING, "the fabric van has lost its queues: %s", error.text);
  LIST_EACH (entry, &endpoint->links) {
    struct fabric_link *link = link_at(entry);
    if (status != PSLITE_OK)
      fabric_link_fail(link, "%s", error.text);
    if (fabric_link_is_sound(link))
      resume(link);
    else
      link->peer.is_done = true; /* it never learns the new address for this link */
    if (link->state != FABRIC_STOPPED)
      fabric_link_activate(link);
  }
}

bool fabric_fence_renew_if_due(struct fabric_endpoint *endpoint) {
  if (endpoint->is_asked_to_renew ||
      (endpoint->abandoned_sends > endpoint->kinds[OPERATION_SEND].total / 4 &&
       clock_now() - endpoint->abandoned_at >= ABANDONED_TIME))
    begin_renewal(endpoint);
  if (LIKELY(!endpoint->renew_by) ||
      (clock_now() < endpoint->renew_by && !have_all_paused(endpoint)))
    return false;
  renew(endpoint);
  return true;
}

/* ---- One link ---- */

static bool follow_renewing_peer(struct fabric_link *link, bool *is_waiting) {
  if (link->peer.state == PEER_PAUSED)
    return false;
  if (link->inbox.reads) {
    *is_waiting = true;
    if (link->peer.state == PEER_RENEWED && clock_now() >= link->deadline)
      begin_renewal(link->endpoint);
    return false;
  }
  if (link->peer.state == PEER_RENEWING)
    fabric_notice_send(link, NOTICE_PAUSED);
  link->peer.state = link->peer.state == PEER_RENEWING ? PEER_PAUSED : PEER_STEADY;
  return true;
}

static void say_done_once_drained(struct fabric_link *link) {
  if (link->has_said_done || link->inbox.reads || link->has_lost_read)
    return;
  link->has_said_done = true;
  fabric_notice_send(link, NOTICE_DONE);
}

/* The end of the peer's socket proves nothing, because the network may have reset it. The sends get
 * a moment too, so that closing the endpoint does not lose the link's last frames. */
static bool try_to_stop(struct fabric_link *link) {
  say_done_once_drained(link);
  bool is_late = clock_now() >= link->deadline;
  bool is_readable = link->outbox.last_body > link->outbox.consumed && !link->peer.is_done;
  if (link->inbox.reads || is_readable) {
    if (is_late)
      begin_renewal(link->endpoint);
    return false;
  }
  if (link->outbox.sends && !is_late && link->socket >= 0)
    return false;
  fabric_operations_abandon_sends(link);
  fabric_link_close_socket(link);
  link->state = FABRIC_STOPPED;
  return true;
}

bool fabric_fence_advance(struct fabric_link *link, bool *is_waiting) {
  if (fabric_link_is_sound(link))
    return follow_renewing_peer(link, is_waiting);
  if (link->state != FABRIC_STOPPING) {
    say_done_once_drained(link);
    return false;
  }
  if (!try_to_stop(link)) {
    *is_waiting = true;
    return false;
  }
  link->endpoint->sink->stopped(link->owner);
  return true;
}

bool fabric_fence_stop(struct van_link *base) {
  struct fabric_link *link = fabric_link_of(base);
  if (fabric_link_is_sound(link))
    link->fault.status = PSLITE_CANCELLED;
  if (link->state == FABRIC_DIALING)
    fabric_link_close_socket(link);
  fabric_notice_send(link, NOTICE_END);
  link->state = FABRIC_STOPPING;
  link->deadline = clock_now() + FABRIC_PEER_WAIT;
  fabric_link_activate(link);
  return try_to_stop(link);
}

bool fabric_fence_close(struct van_link *base) {
  struct fabric_link *link = fabric_link_of(base);
  /* This wakes the lane, because other links can now use the landings that this link had. */
  fabric_link_activate(link);
  fabric_link_free(link);
  return true;
}
