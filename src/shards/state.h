/* The keeper's state, and what the files of this folder offer each other.
 *
 *   keeper.c       starts and ends the keeper, and reports followers that have failed
 *   plan.c         takes up plans
 *   seal.c         seals the server before it gives shards away
 *   copy.c         copies shards to a new follower, with the exports of exports.c
 *   owner.c        serves a worker's push once, and passes each change on
 *   stream.c       sends to the followers, and holds answers back until they have replied
 *   follower.c     repeats the changes of other servers
 *   cleanup.c      drops the shards that this server no longer holds, or is about to be sent
 *   reservation.c  lets a save or a load use the sources
 *
 * Locks are taken in this order: a source's `change_lock`, the source's own locks, and the keeper's
 * `lock`. No lane of the server is locked while the keeper is, nor the other way round. */
#ifndef PSLITE_SHARDS_STATE_H
#define PSLITE_SHARDS_STATE_H

#include "shards/protocol.h"
#include "shards/push_part.h"
#include "transport/client/call.h"
#include "transport/server/gate.h"

/* How soon a step looks again at a condition for which nothing wakes it. */
#define KEEPER_POLL_TIME (200 * MICROSECOND)

enum { CLOSED_FOR_PLAN = 1, CLOSED_FOR_COPY = 2 };

/* What this server sends to one other server. The struct lasts as long as the keeper. */
struct stream {
  struct stream *next;
  uint32_t rank;
  uint64_t generation;  /* rises when it gets a shard after having had none */
  uint32_t shard_count; /* how many shards are attached, which means that it gets their changes */
  uint64_t *bits;       /* those shards */
  uint64_t *since;      /* for each attached shard, the plan that added the follower */
  uint64_t *copied;     /* the attached shards that it has whole */
  uint64_t given_up_version; /* no copy to it is tried for this plan, or an earlier one */
  struct failure failure;    /* it has missed a change; answers wait until it has no shard */
  bool is_failure_reported;
  bool has_missed_load; /* that is the failure */
  struct {
    struct client_route *route;
    uint64_t position;
  } lanes[MAX_THREADS];
};

/* One message to a follower. */
struct entry {
  struct call call;
  struct keeper *keeper;
  struct stream *stream;
  uint64_t generation;
  struct piece piece;
  struct buffer buffer;
  uint64_t key;
  bool is_of_copy; /* no answer waits for it */
  uint64_t number; /* otherwise, it counts the entries that answers wait for */
  struct list in_awaited;
  struct free_entry unused;
};

enum copy_stage {
  COPY_NONE,
  COPY_FLUSHING,  /* the follower's earlier messages must be answered first */
  COPY_PREPARING, /* the follower drops what it had, and shows that it has every source */
  COPY_PAUSING,   /* the gate is closed, and must become quiet */
  COPY_BEGINNING, /* the exports begin, and those that are loose run to their end */
  COPY_EXPORTING, /* the gate is open again */
  COPY_ENDING     /* the last messages have yet to be answered */
};

struct export;

/* The copy that is under way. It belongs to keeper_work. */
struct copy {
  enum copy_stage stage;
  struct stream *stream;
  uint64_t since, generation;
  bool *remaining; /* the shards that have not been attached yet */
  bool *group;     /* those that are being exported */
  uint32_t group_size;
  int64_t paused_at, resumes_at;
  uint64_t flush_number;
  struct export *exports;
  size_t export_count;
};

/* A lane's own part. The lane's lock guards the first field. */
struct keeper_lane {
  struct hash_table readers; /* of struct stream_reader *, by rank and incarnation */
  /* Only the driver of the same lane of `peers` uses these. */
  struct keeper *keeper;
  struct task release;
  bool is_release_due;
};

enum seal_state { SEAL_NONE, SEAL_WANTED, SEAL_FLUSHING, SEAL_REPORTED };

struct keeper {
  struct guard guard;
  struct keeper_config config;
  struct cluster *cluster;
  struct memory *memory;
  struct log *log;

  /* These are fixed by keeper_start. */
  uint32_t rank, shard_count;
  unsigned lane_count;
  bool has_replicas;

  /* Any thread may read these. */
  struct source *_Atomic sources;
  _Atomic(table_maker) make_table;
  void *maker_context; /* is set before `make_table` */
  const struct shard_map *_Atomic map;
  struct transport *_Atomic peers;
  atomic_bool has_followers;

  /* These belong to keeper_step. */
  bool is_gate_closed;
  int64_t next_tick, sealed_at;

  struct copy copy;
  struct keeper_lane lanes[MAX_THREADS];

  pthread_mutex_t lock; /* guards the rest. Only keeper_step changes `plan`. */
  pthread_cond_t changed;
  struct shard_plan *plan, *next_plan;
  enum seal_state seal;
  uint64_t copied_reported; /* the plan of the latest REPORT_COPIED */
  uint64_t *owned;
  uint64_t *scratch_bits; /* two sets, one after the other */
  uint32_t owned_count;
  struct ledger ledger;
  bool is_started, is_stopped, is_closed;
  bool has_recovered;      /* REPORT_RECOVERED is due */
  bool has_loaded_first;   /* it has loaded its own shards before it served them */
  bool has_scheduler_gone; /* for good, so no copy is of use */

  /* Who may call the operations of sources. */
  bool is_working, is_reserved;
  unsigned reserve_waiters;

  /* stream.c */
  struct stream *streams;
  uint64_t last_generation;
  uint64_t failure_count, failures_at_load; /* of streams and copies */
  unsigned failed_streams;
  int64_t deadline;    /* for a message that is sent now */
  struct list awaited; /* the unanswered entries that answers wait for, the oldest first */
  uint64_t last_number;
  struct served *first_held, *last_held;
  struct free_list unused_entries;
  size_t copy_backlog; /* the bytes of the copy's unanswered entries, and 1 for each */
  struct failure copy_failure;

  /* cleanup.c */
  bool *may_hold; /* the shards of which the sources may have records; a spare array follows */
  int64_t drop_at;
  struct served *first_clear, *last_clear;
};

/* Makes the node leave the job. The keeper can no longer tell which pushes it has applied. */
static inline void keeper_lack_memory(struct keeper *keeper) {
  keeper->config.resign(keeper->config.context, "it had no memory to keep track of its shards");
}

static inline void keeper_wake(struct keeper *keeper) {
  keeper->config.wake(keeper->config.context);
}

static inline void keeper_report(struct keeper *keeper, enum shard_report_kind kind,
                                 uint64_t version, uint32_t follower, const char *text) {
  keeper->config.report(keeper->config.context,
                        &(struct shard_report){kind, version, follower, text});
}

/* Returns the plan's entry for one follower of a shard, or NULL. */
static inline const struct follower *plan_find_follower(const struct shard_plan *plan,
                                                        uint32_t shard, uint32_t rank) {
  for (size_t i = 0; i < MAX_FOLLOWERS; i++)
    if (plan->followers[shard][i].server == rank)
      return &plan->followers[shard][i];
  return NULL;
}

static inline struct source *keeper_find_source(struct keeper *keeper, enum source_kind kind,
                                                const char *name, uint32_t app) {
  struct source *source = atomic_load(&keeper->sources);
  while (source && (source->kind != kind ||
                    (kind == SOURCE_TABLE ? strcmp(source->name, name) != 0 : source->app != app)))
    source = source->next_kept;
  return source;
}

/* ---- plan.c and seal.c, for keeper_step. The first two need the lock. ---- */

void plan_take_map(struct keeper *keeper, const struct shard_map *map);

/* Call it when shards have been detached. */
void plan_note_followers(struct keeper *keeper);

void plan_set_gate(struct keeper *keeper, bool is_closed);

/* These return false while they have more to do. */
bool plan_take_up_next(struct keeper *keeper);
bool seal_step(struct keeper *keeper);

/* ---- exports.c: the exports of the copy's group. Only the first needs the lock. ---- */

/* Lists an export for each source. None has begun yet. */
pslite_status exports_list(struct keeper *keeper, struct error *error);

/* Takes one step of one export, and returns PSLITE_OK if there was none left to take. With
 * `is_paused` it begins them all and runs the loose ones, and otherwise it runs the others. */
pslite_status exports_advance(struct copy *copy, bool is_paused, struct error *error);
void exports_end(struct copy *copy);

/* Has the follower show that it has each source, with the same declaration. */
void exports_send_declarations(struct keeper *keeper);

/* ---- stream.c. The caller holds the lock, except for the last two. ---- */

/* Returns the stream to a rank, which it makes if there is none. NULL means no memory. */
struct stream *stream_get(struct keeper *keeper, uint32_t rank);

/* Begins a new generation if the stream has no shard, so that the follower takes it up afresh. */
void stream_restart_if_unused(struct keeper *keeper, struct stream *stream);

void stream_attach(struct keeper *keeper, struct stream *stream, uint32_t shard, uint64_t since);
void stream_detach(struct keeper *keeper, struct stream *stream, uint32_t shard);
void stream_fail(struct keeper *keeper, struct stream *stream, const char *reason);

/* Whether the stream gets changes now. */
static inline bool stream_is_live(const struct stream *stream) {
  return stream->shard_count && stream->failure.status == PSLITE_OK;
}

/* Returns an entry whose buffer has `size` bytes, or fails the stream and returns NULL. */
struct entry *entry_create(struct keeper *keeper, struct stream *stream, size_t size,
                           bool is_of_copy);

/* These send an entry, and take it over. The arrays of `push` must last until it has been answered.
 * `marks` has the bits above the position. The second sends `size` bytes of the entry's buffer. */
void entry_send_push(struct entry *entry, const pslite_request *request,
                     const struct passed_push *push, struct change_id id, uint64_t marks);
void entry_send(struct entry *entry, unsigned lane, enum follower_command command, size_t size);

/* Encodes a change, and sends it unless it says nothing. */
void stream_send_change(struct keeper *keeper, struct stream *stream,
                        const struct change_parts *parts, bool is_of_copy);

/* Whether the followers have every change up to entry `number`. */
bool streams_have_reached(const struct keeper *keeper, uint64_t number);

/* Queues an answer behind the entries so far. */
void streams_hold_answer(struct keeper *keeper, struct served *served);

/* Releases the lock, and sends the answers that need wait no longer. */
void streams_unlock_and_answer(struct keeper *keeper);
void streams_free(struct keeper *keeper);

/* ---- owner.c: the guard's operations for the requests of workers ---- */

void owner_serve(struct keeper *keeper, struct served *served);
void owner_hold_answer(struct guard *guard, struct served *served);

/* Under the lock: notes in the ledger that the shards of a push's keys have had it, and returns
 * their number. `most_shards` is an upper limit of that number, or 0. */
uint32_t owner_note_push(struct keeper *keeper, const pslite_request *request, struct change_id id,
                         uint32_t most_shards);

/* ---- follower.c: the guard's operations for the requests of other servers ---- */

enum gate_verdict follower_check(struct guard *guard, struct served *served);
void follower_serve(struct keeper *keeper, struct served *served);
void follower_free(struct keeper *keeper);

/* Answers a request, without the checks of the public calls. */
void keeper_answer(struct served *served, pslite_status status, const char *message);

/* ---- copy.c and cleanup.c. Each `work` returns the time at which to call it again. ---- */

int64_t copy_work(struct keeper *keeper);
void copy_abandon(struct keeper *keeper);

/* Fails if a handler of this server prevents moves and replicas. */
pslite_status copy_check_handlers(struct keeper *keeper, struct error *error);

/* Whether a source is not served yet. It may still be loaded, so no copy begins meanwhile. */
bool copy_awaits_serving(struct keeper *keeper);

int64_t cleanup_work(struct keeper *keeper);

/* Takes a FOLLOW_CLEAR, whose values have been kept. */
void cleanup_queue_clear(struct keeper *keeper, struct served *served);

/* Under the lock: takes the right to call the operations of sources, if nobody has or wants it. */
static inline bool keeper_begin_work(struct keeper *keeper) {
  if (keeper->is_working || keeper->is_reserved || keeper->reserve_waiters)
    return false;
  keeper->is_working = true;
  return true;
}

static inline void keeper_end_work(struct keeper *keeper) {
  keeper->is_working = false;
  pthread_cond_broadcast(&keeper->changed);
}

#endif
