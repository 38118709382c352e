#include "transport/server/gate.h"

#include <inttypes.h>

static struct lane_gate *gate_of(const struct served *served) {
  return &server_lane_of(served->lane)->gate;
}

static enum service_kind kind_of(const struct served *served) {
  return service_of(served->service)->sharding.kind;
}

static bool comes_from_server(const struct served *served) {
  return served->link->peer->role == PSLITE_SERVER;
}

/* ---- Deciding on a request ---- */

static bool is_seen(const struct served *served) {
  return served->was_seen || served->incoming.destination == TO_CHUNKS;
}

/* A push that a handler has seen in part cannot wait, and must not pass those that came before. */
static bool has_partial_push(struct link *link) {
  LIST_EACH (entry, &link->reader.open) {
    const struct served *other = CONTAINER_OF(entry, struct served, incoming.entry);
    if (is_seen(other) && kind_of(other) == SERVICE_REPEATED)
      return true;
  }
  return false;
}

static enum gate_verdict check_epoch(struct served *served) {
  const struct lane_gate *gate = gate_of(served);
  uint64_t epoch = served->incoming.wire.extension.epoch;
  if (epoch >= gate->oldest_epoch)
    return epoch > gate->epoch ? GATE_PARK : GATE_PASS;
  failure_format(&served->failure, STATUS_MOVED,
                 "it was routed by the shard map of epoch %" PRIu64
                 ", but that server has given shards away in epoch %" PRIu64,
                 epoch, gate->oldest_epoch);
  return GATE_REFUSE;
}

bool gate_is_guarded(const struct served *served) {
  if (comes_from_server(served))
    return server_of(served->lane->transport)->guard != NULL;
  return kind_of(served) == SERVICE_REPEATED && atomic_load(&gate_of(served)->uses_guard);
}

enum gate_verdict gate_check_early(struct served *served) {
  if (kind_of(served) == SERVICE_BY_RANK)
    return gate_is_guarded(served) ? GATE_PARK : GATE_PASS;
  enum gate_verdict verdict = check_epoch(served);
  bool must_wait = gate_of(served)->closed_for || server_link_of(served->link)->parked_count ||
                   gate_is_guarded(served);
  return verdict == GATE_PASS && must_wait ? GATE_PARK : verdict;
}

enum gate_verdict gate_check(struct served *served, bool is_behind) {
  struct guard *guard = server_of(served->lane->transport)->guard;
  if (comes_from_server(served) && guard)
    return is_behind ? GATE_PARK : guard->check_change(guard, served);
  if (kind_of(served) == SERVICE_BY_RANK)
    return GATE_PASS;
  bool is_closed = gate_of(served)->closed_for;
  if (is_seen(served))
    return kind_of(served) == SERVICE_REPORTING && (is_closed || is_behind) ? GATE_PARK : GATE_PASS;
  enum gate_verdict verdict = is_behind ? GATE_PARK : check_epoch(served);
  return verdict == GATE_PASS && is_closed && !has_partial_push(served->link) ? GATE_PARK : verdict;
}

/* ---- Moving the gate ---- */

static struct lane_gate *lock_gate(struct lane *lane) {
  loop_lock(&lane->loop);
  server_lane_of(lane)->gate.is_in_use = true;
  return &server_lane_of(lane)->gate;
}

void gate_set_guard(struct transport *transport, struct guard *guard) {
  server_of(transport)->guard = guard;
}

void gate_close(struct transport *transport, unsigned reasons) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    lock_gate(transport->lanes[i])->closed_for |= reasons;
    loop_unlock(&transport->lanes[i]->loop);
  }
}

void gate_open(struct transport *transport, unsigned reasons) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    lock_gate(transport->lanes[i])->closed_for &= ~reasons;
    loop_unlock(&transport->lanes[i]->loop);
  }
  lanes_announce_news(transport);
}

void gate_set_epochs(struct transport *transport, uint64_t epoch, uint64_t oldest_epoch) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane_gate *gate = lock_gate(transport->lanes[i]);
    gate->epoch = epoch;
    gate->oldest_epoch = oldest_epoch;
    loop_unlock(&transport->lanes[i]->loop);
  }
}

void gate_use_guard(struct transport *transport, bool is_used) {
  for (unsigned i = 0; i < transport->lane_count; i++)
    atomic_store(&server_lane_of(transport->lanes[i])->gate.uses_guard, is_used);
}

static bool is_busy(const struct served *served, bool needs_answers) {
  if (comes_from_server(served))
    return served->gating.handlings && served->link->state != LINK_UP;
  if (kind_of(served) == SERVICE_BY_RANK)
    return false;
  if (served->gating.handlings || kind_of(served) != SERVICE_REPEATED)
    return served->gating.handlings;
  enum served_stage stage = atomic_load(&served->stage);
  return stage == SERVED_ARRIVING ? is_seen(served) && !served->gating.has_arrived
                                  : stage == SERVED_OPEN && needs_answers;
}

/* The links of a lost server are ended first, so that none of its changes can follow. */
bool gate_is_quiet(struct transport *transport, bool needs_answers, uint32_t *app) {
  bool is_quiet = true;
  for (unsigned i = 0; i < transport->lane_count && is_quiet; i++) {
    struct lane *lane = transport->lanes[i];
    loop_lock(&lane->loop);
    accept_refresh(lane);
    LIST_EACH (entry, &server_lane_of(lane)->all_served) {
      const struct served *served = CONTAINER_OF(entry, struct served, entry);
      if (served->link && is_busy(served, needs_answers)) {
        *app = served->request.app;
        is_quiet = false;
        break;
      }
    }
    loop_unlock(&lane->loop);
  }
  return is_quiet;
}

bool gate_has_early_request(struct transport *transport) {
  bool has_one = false;
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane_gate *gate = lock_gate(transport->lanes[i]);
    LIST_EACH (entry, &gate->parked) {
      const struct served *served = CONTAINER_OF(entry, struct served, parked_entry);
      has_one |= !comes_from_server(served) && served->incoming.wire.extension.epoch > gate->epoch;
    }
    loop_unlock(&transport->lanes[i]->loop);
  }
  return has_one;
}
