/* The gate stands between a request that has arrived and its handler, in a job whose shards move or
 * have replicas. It refuses a request that was routed by an old map, and parks one that comes too
 * early. It hands the others to a guard, if the server's shards have followers. In any other job
 * the gate is never in use, and costs a request two tests. */
#ifndef PSLITE_TRANSPORT_SERVER_GATE_H
#define PSLITE_TRANSPORT_SERVER_GATE_H

#include "transport/server/served.h"
#include "transport/server/services.h"

enum gate_verdict {
  GATE_PASS,
  GATE_PARK,
  GATE_REFUSE /* with `served->failure` */
};

/* How the gate calls the layer that keeps replicas. */
struct guard {
  /* Takes every request of another server at first, whatever its application. */
  struct service service;
  /* Decides on such a request, under the lane's lock. It may change `served->service`. After
   * GATE_PARK it is asked again when the lane has news. */
  enum gate_verdict (*check_change)(struct guard *guard, struct served *served);
  /* Runs in place of the handler of a SERVICE_REPEATED, and of any request of another server. It
   * must call arrival_run_handler or answer the request. */
  void (*serve)(struct guard *guard, struct served *served);
  /* Gets a worker's answer in place of its link, on the thread that has answered. It must pass the
   * request on to arrival_send_held. */
  void (*hold_answer)(struct guard *guard, struct served *served);
};

/* ---- For the guard's layer. Any thread may call, with no lane's lock held. ---- */

/* Call it before transport_start. */
void gate_set_guard(struct transport *transport, struct guard *guard);

/* The gate is closed while it has any of the bits of `reasons`. Workers' requests are then parked.
 */
void gate_close(struct transport *transport, unsigned reasons);
void gate_open(struct transport *transport, unsigned reasons);

/* These two need a closed gate that has become quiet, except for turning the guard off. */
void gate_set_epochs(struct transport *transport, uint64_t epoch, uint64_t oldest_epoch);
void gate_use_guard(struct transport *transport, bool is_used);

/* For a closed gate: whether no handler is dealing with a request of a worker or of a lost server,
 * and no SERVICE_REPEATED has seen only a part of one. With `needs_answers`, such a service must
 * also have answered all its requests. If the result is false, `app` is one that is busy. */
bool gate_is_quiet(struct transport *transport, bool needs_answers, uint32_t *app);

/* Whether a worker's request is parked because its epoch is ahead of the gate's. */
bool gate_has_early_request(struct transport *transport);

/* ---- For this folder, under the lane's lock ---- */

static inline bool gate_concerns(const struct served *served) {
  return UNLIKELY(server_lane_of(served->lane)->gate.is_in_use |
                  served->incoming.wire.extension.epoch);
}

/* Before a request's values arrive. After GATE_PARK, no handler may see them until they are whole.
 */
enum gate_verdict gate_check_early(struct served *served);

/* For a request that is whole. `is_behind` says that an earlier one of its link is parked. */
enum gate_verdict gate_check(struct served *served, bool is_behind);

/* Whether a request that has passed goes to the guard. */
bool gate_is_guarded(const struct served *served);

#endif
