/* The server's side of publishing. server.c receives each request, and passes it to server_home.c
 * or to server_stripes.c. The node owns the state, and frees it when it ends. The handlers of all
 * the server's threads use it at once. */
#ifndef PSLITE_PUBLISHING_SERVER_H
#define PSLITE_PUBLISHING_SERVER_H

#include "embedding/allowance.h"
#include "node/node.h"
#include "pslite/server.h"
#include "publishing/protocol.h"
#include "publishing/server_records.h"

/* Makes a server hold published versions, unless it does so already. They count against
 * `allowance`, which must last until the functions given to pslite_at_end before this call run. */
pslite_status publishing_host(pslite_node *node, struct allowance *allowance, struct error *error);

/* One publish or fetch of one node. */
struct caller {
  int worker;
  uint32_t incarnation;
  uint64_t call;
};

static inline struct caller caller_of(const pslite_request *request, const struct order *order) {
  return (struct caller){request->worker, (uint32_t)order->incarnation, order->call};
}

static inline bool callers_are_equal(struct caller a, struct caller b) {
  return a.worker == b.worker && a.incarnation == b.incarnation && a.call == b.call;
}

static inline bool caller_is_guest(pslite_node *node, struct caller caller) {
  return caller.worker >= node->settings.worker_count;
}

/* Whether `worker_changed` may have reported the caller's end already. That report follows a
 * guest's last request, but not a worker's. So ask this under the lock under which a caller is
 * recorded. */
static inline bool caller_is_late(pslite_node *node, struct caller caller) {
  return !caller_is_guest(node, caller) &&
         cluster_is_gone(node->cluster, PSLITE_WORKER, caller.worker, caller.incarnation);
}

/* Whether a `worker_changed` for `rank` means that the caller is gone. */
static inline bool caller_ends_with(pslite_node *node, struct caller caller, int rank) {
  return caller.worker == rank && (caller_is_guest(node, caller) || caller_is_late(node, caller));
}

static inline bool server_owns_key(pslite_node *node, const struct shard_map *map, uint64_t key) {
  return shard_map_server(map, key) == (uint32_t)pslite_rank(node, PSLITE_SERVER);
}

static inline pslite_status refuse_publishing_request(struct error *error) {
  return FAIL(error, PSLITE_REFUSED,
              "the request is malformed. Application %u is reserved for published tensors",
              PUBLISHING_APP);
}

/* For both files below: a `create` function returns NULL if there is no memory, and `destroy`
 * accepts NULL. A `serve` function answers the request, now or later, if it returns PSLITE_OK. The
 * `recheck` functions are for `worker_changed`, and end what a node that is gone has left.
 *
 * The `export`, `follow` and `drop` functions do the work of the operations of `source`. The
 * `end_moved_calls` functions forget the calls for keys that the server no longer owns. */

/* ---- server_home.c ---- */

struct homes *homes_create(pslite_node *node, struct source *source);
void homes_destroy(struct homes *homes);
pslite_status homes_serve(struct homes *homes, pslite_request *request, struct error *error);
void homes_recheck(struct homes *homes, int rank);
void homes_end_moved_calls(struct homes *homes, const struct shard_map *map);
void homes_export(struct homes *homes, const struct shard_set *shards,
                  const struct record_target *target, struct fields *state);
pslite_status homes_follow(struct homes *homes, const struct published_record *record,
                           struct error *error);
void homes_follow_state(struct homes *homes, const struct fields *state);
void homes_drop(struct homes *homes, const struct shard_set *shards);

/* ---- server_stripes.c ---- */

struct stripes *stripes_create(pslite_node *node, struct source *source,
                               struct allowance *allowance);
void stripes_destroy(struct stripes *stripes);
pslite_status stripes_serve_orders(struct stripes *stripes, pslite_request *request,
                                   struct error *error);
void stripes_recheck(struct stripes *stripes, int rank);
void stripes_end_moved_calls(struct stripes *stripes, const struct shard_map *map);
pslite_status stripes_follow(struct stripes *stripes, const struct published_record *record,
                             struct error *error);
void stripes_drop(struct stripes *stripes, const struct shard_set *shards);

/* The first gives all but the bytes of the blocks. It drops the uploads that are not sealed, whose
 * bytes may be arriving. The second returns whether bytes are left. */
void stripes_begin_export(struct stripes *stripes, const struct shard_set *shards,
                          const struct record_target *target);
bool stripes_export_piece(struct stripes *stripes, const struct record_target *target);
void stripes_end_export(struct stripes *stripes);

/* The `place`, `handle` and `abandon` of a piece. */
void *stripes_place_piece(struct stripes *stripes, pslite_request *request);
pslite_status stripes_serve_piece(struct stripes *stripes, pslite_request *request,
                                  struct error *error);
void stripes_abandon_piece(pslite_request *request);

#endif
