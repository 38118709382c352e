/* A server's keeper carries out the scheduler's plans (see cluster/shard_plan.h). It copies shards
 * to their followers, sends those every later change, and holds each answer back until they have
 * the changes before it. It also remembers which pushes have been applied, so that one that comes
 * again after a server's death is not applied twice.
 *
 * A handler of the kind SERVICE_REPEATED needs nothing from this header. One of the kind
 * SERVICE_REPORTING uses the second section. Any thread may call, unless a comment says otherwise.
 */
#ifndef PSLITE_SHARDS_KEEPER_H
#define PSLITE_SHARDS_KEEPER_H

#include "cluster/shard_plan.h"
#include "pslite/server.h"
#include "shards/source.h"
#include "transport/link/shared.h"

struct keeper;

/* ---- For the node ---- */

/* The pointers outlive the keeper. */
struct keeper_config {
  struct transport *server;
  /* Makes and starts the client transport by which this server reaches its followers. The keeper
   * calls it once, when it first has one. The transport remains the owner's. */
  pslite_status (*open_peers)(void *context, struct transport **peers, struct error *error);
  /* Sends a report to the scheduler. It must not block. */
  void (*report)(void *context, const struct shard_report *report);
  /* Has keeper_step and keeper_work called soon. It must not block, and may run under any lock. */
  void (*wake)(void *context);
  /* Makes the node leave the job, because it cannot go on without harm. `reason` is not copied. */
  void (*resign)(void *context, const char *reason);
  void *context;
};

pslite_status keeper_create(const struct keeper_config *config, struct keeper **created,
                            struct error *error);

/* Call it just before transport_start. In a job with replicas, the server then serves no request
 * for a shard until it has its first plan. */
pslite_status keeper_start(struct keeper *keeper, int rank, struct error *error);

/* Ends every wait in this header, and any copy. Call it when keeper_step and keeper_work have
 * returned for the last time, and before the transports close. */
void keeper_stop(struct keeper *keeper);

/* Lets go of the answers that it holds. Call it after both transports have closed. */
void keeper_close(struct keeper *keeper);

/* Call it after both transports have stopped. NULL is allowed. */
void keeper_destroy(struct keeper *keeper);

/* Takes a plan over, without blocking. The cluster already has the plan's map, and has heard of the
 * losses that led to it. */
void keeper_take_plan(struct keeper *keeper, struct shard_plan *plan);

/* Has the reports that still matter sent again, for a restarted scheduler. */
void keeper_repeat_reports(struct keeper *keeper);

/* The keeper has no thread. Each of these does what is due, and returns the time at which to call
 * it again, or NEVER. The first never blocks. The second calls the operations of sources, which may
 * block, so it needs a thread of its own. */
int64_t keeper_step(struct keeper *keeper);
int64_t keeper_work(struct keeper *keeper);

/* Both are for the life of the keeper. */
void keeper_add_source(struct keeper *keeper, struct source *source);
void keeper_set_table_maker(struct keeper *keeper, table_maker make, void *context);

/* ---- For a handler that reports its own changes ---- */

/* The map by which the server is serving. It can be older than the cluster's. It does not change
 * while a handler runs, and is valid until the cluster is destroyed. */
const struct shard_map *keeper_map(struct keeper *keeper);

/* Names a change that may be asked for again. */
struct change_id {
  /* A worker, a guest, or what change_client_of_name gives for the rounds of all workers. */
  uint64_t client;
  uint64_t sequence; /* rises with each of the client's changes; 0 if it cannot come again */
  uint64_t settled;  /* no change of the client with a lower sequence will come again */
  bool is_repeated;  /* of a request: a server may have applied it already */
};

uint64_t change_client_of_name(enum source_kind kind, const char *name, uint32_t app);

/* The id and the epoch that a request's sender gave it. */
struct change_id keeper_request_id(const pslite_request *request);
uint64_t keeper_request_epoch(const pslite_request *request);

/* A handler changes its source only between these two, and takes no lock of its own before the
 * first. That returns whether the server has followers. If so, only one thread at a time gets past
 * it, and the handler must tell keeper_commit of every record that it has changed. */
bool keeper_begin_change(struct keeper *keeper, struct source *source);
void keeper_end_change(struct source *source);

/* Between those two: sends each follower its shards' part of the change, and notes that `id` has
 * been applied in `change->lane` to `shards`. NULL stands for all that this server owns. Every
 * answer that is given afterwards waits for the followers. The call copies what it needs, never
 * blocks, and may be made with the source's locks held. Without followers it only notes the id. */
void keeper_commit(struct keeper *keeper, struct source *source, const struct source_change *change,
                   struct change_id id, const struct shard_set *shards);

/* Sets `is_applied[shard]` for each shard of this server to which `id` has been applied in `lane`,
 * here or by an earlier owner, and clears the others. Returns whether it has set any. */
bool keeper_find_applied(struct keeper *keeper, struct change_id id, unsigned lane,
                         bool *is_applied);

/* ---- For saves and loads. These may block. ---- */

/* Between these two, the keeper calls no operation of a source except `follow`, and gives no shard
 * away. The server can still gain shards, when their owner is lost. The first waits for a copy that
 * is under way. It returns false, and reserves nothing, if the server is sealed: the move may be
 * waiting for another server that the same save has reserved. The second may be called on another
 * thread. */
bool keeper_reserve_sources(struct keeper *keeper);
void keeper_release_sources(struct keeper *keeper);

/* Between those two: whether the sources may have records of shards that another server owns. */
bool keeper_holds_copies(struct keeper *keeper);

/* Says that shards of this server have changed without a request, or are about to. Call it before
 * keeper_release_sources, or while a source is not served yet. */
void keeper_note_load(struct keeper *keeper);

/* Says that a source which refused to be exported may now agree, because a loss has been accepted.
 * The caller may hold the source's locks. */
void keeper_note_recovery(struct keeper *keeper);

/* Like keeper_note_load, for a load that precedes serving. Returns false if the map is no longer
 * `map`. */
bool keeper_note_first_load(struct keeper *keeper, const struct shard_map *map);

/* After keeper_release_sources: waits until no follower that has missed the load can be promoted.
 * With `awaits_copies`, it also waits until the replicas have what was loaded, or until the job has
 * no server on which to make them. A follower takes no copy while its own sources are reserved. */
pslite_status keeper_await_replicas(struct keeper *keeper, bool awaits_copies, struct error *error);

#endif
