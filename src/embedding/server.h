/* The server's side of embedding tables. server.c receives each request and finds its table.
 * server_rows.c serves pulls, pushes and fills, and keeps the workers' credit. server_round.c
 * serves rounds, and server_source.c snapshots and moves. server_change.c passes changes from a
 * shard's owner to its followers. The node owns the tables, and frees them when it
 * ends. */
#ifndef PSLITE_EMBEDDING_SERVER_H
#define PSLITE_EMBEDDING_SERVER_H

#include "base/hash_table.h"
#include "embedding/protocol.h"
#include "embedding/row_store.h"
#include "memory/memory.h"
#include "node/node.h"
#include "pslite/server.h"
#include "shards/keeper.h"

/* Makes a server host tables, unless it does so already. With `accepts_loss`, a replacement starts
 * the lost rows again from their initialisers. With `awaits_load`, requests wait until
 * tables_end_first_load. If that load has failed, every table counts as having lost its rows. */
pslite_status tables_host(pslite_node *node, bool accepts_loss, bool awaits_load,
                          struct error *error);
void tables_end_first_load(pslite_node *node, bool has_succeeded);

/* The memory limit of a server for which tables_host has succeeded. */
struct allowance *tables_allowance(pslite_node *node);

#define MOVED_TEXT "the shard map has changed"

/* The room that a table has promised to one worker, in rows. */
struct account {
  uint64_t spent; /* as in the worker's latest request */
  uint64_t credit, reserved;
  /* What row_store_take_step returned for the worker's latest push, and that request's epoch. */
  uint64_t step_count, step_epoch;
};

enum gate_state { GATE_OPEN, GATE_CLOSED, GATE_OPENING };

struct table_gate {
  void (*serve)(struct table_gate *gate, pslite_request *request); /* for a held request */
  pthread_mutex_t lock;                                            /* guards the rest */
  pthread_cond_t changed;
  enum gate_state state;
  unsigned inside_count;
  void *held, **held_end; /* a list of requests, linked by their `user` */
};

struct hosted_table {
  struct hosted_table *next;
  pslite_node *node;
  struct row_store store;
  uint32_t rank; /* of this server */
  /* A load or another server has made the table, and no worker's declaration has come yet. The
   * first may change the fields that are not binding, under `declaration_lock`. An export begins
   * under that lock too. */
  atomic_bool is_undeclared;
  pthread_mutex_t declaration_lock;
  _Atomic uint64_t first_epoch;
  atomic_bool has_lost_rows; /* with a server that this one replaces, or in a failed load */
  atomic_bool is_loading;
  struct table_round *round;
  struct table_gate gate;
  struct source source;
  void *export_extra; /* the `extra` of an open export to a follower */
  pthread_mutex_t accounts_lock;
  struct hash_table guest_accounts; /* by rank */
  struct account shared_account;
  struct account accounts[]; /* indexed by the worker's rank */
};

/* A request whose form has been checked. `ids`, `shards` and `rows` last as long as its values do.
 */
struct table_message {
  pslite_request *request;
  enum table_command command;
  struct table_request head;
  const uint64_t *ids;
  struct shard_runs shards;
  const char *rows;
  bool has_followers; /* as keeper_begin_change has said */
};

static inline const struct shard_map *table_map(const struct hosted_table *table) {
  return keeper_map(table->node->keeper);
}

/* An access to ids of the shards that the server owns. */
static inline struct access table_access(const struct hosted_table *table, const uint64_t *ids,
                                         size_t count, void *scratch) {
  return (struct access){ids, count, scratch, .map = table_map(table), .owner = table->rank};
}

/* ---- server_rows.c. A function that takes a message answers it if it returns PSLITE_OK. ---- */

void table_answer(pslite_request *request, struct table_reply reply);
/* `values` starts with a `struct table_reply`. */
void table_answer_with(pslite_request *request, const void *values, size_t size);
void table_reject(pslite_request *request, pslite_status status, const char *message);

/* Fails with PSLITE_VALUES_LOST if the table has lost rows. `id` is an absent row, or NULL. */
pslite_status table_check_loss(struct hosted_table *table, const uint64_t *id, struct error *error);

/* Finds the rows of an access. Unless `replaces` is set, it fails if an absent row may have been
 * lost. It then makes sure that `*promised` covers the absent rows, and raises that if needed. If
 * there is no room, the second frees the expired rows, and tries again. */
pslite_status table_find_and_promise_once(struct hosted_table *table, struct access *access,
                                          bool replaces, uint64_t *promised, struct error *error);
pslite_status table_find_and_promise(struct hosted_table *table, struct access *access,
                                     bool replaces, uint64_t *promised, struct error *error);

/* Serves the commands with ids, except TABLE_SHARE. */
pslite_status table_serve_rows(struct hosted_table *table, const struct table_message *message,
                               struct error *error);

/* Withdraws a worker's reservation, and perhaps its credit too. */
void table_release(struct hosted_table *table, int worker, bool ends_credit);

/* ---- server_round.c ---- */

/* Returns NULL if there is no memory. */
struct table_round *table_round_create(struct hosted_table *table);

/* `round` may be NULL. */
void table_round_destroy(struct table_round *round);

/* Answers the message now or later, if it returns PSLITE_OK. */
pslite_status table_round_serve(struct table_round *round, const struct table_message *message,
                                struct error *error);

/* Fails the open round if a worker can no longer take part. Any thread may call. */
void table_round_recheck(struct table_round *round);

/* Gives up the open attempt, which the workers then repeat by the new map. */
void table_round_note_map(struct table_round *round);

/* ---- server_change.c ---- */

/* What one request or round changes. */
struct table_change {
  const struct table_message *message;
  struct change_id id;
  bool *is_applied; /* by shard, if an earlier attempt has reached any shard; else NULL */
  struct buffer buffer;
};

/* Gets the memory for a change of `id_count` rows, and finds the shards that have had it. The
 * caller sets the first two fields. After a failure too, call table_change_close. */
pslite_status table_change_open(struct hosted_table *table, struct table_change *change,
                                size_t id_count, struct error *error);
void table_change_close(struct hosted_table *table, struct table_change *change);

/* Tells the keeper what `command` has done to the rows of the access. */
void table_change_commit(struct hosted_table *table, const struct table_change *change,
                         enum table_command command, const struct access *access);

/* Makes the `extra` of an export of `shards`. The caller holds `declaration_lock`, and frees the
 * result, which is NULL if there is no memory. */
void *table_make_extra(struct hosted_table *table, const struct shard_set *shards, size_t *size);

/* On a follower: takes in the `extra` of a change or an export. */
pslite_status table_follow_extra(struct hosted_table *table, const struct source_change *change,
                                 struct error *error);

/* Lets an undeclared table adopt a worker's declaration. Fails if the two still differ. */
pslite_status table_match_declaration(struct hosted_table *table,
                                      const struct declaration *declaration, struct error *error);

/* ---- server_gate.c ---- */

void table_gate_init(struct table_gate *gate, void (*serve)(struct table_gate *, pslite_request *));
void table_gate_destroy(struct table_gate *gate);

/* For the handler. If the first returns true, the handler serves the request and then calls the
 * second. Otherwise the gate has taken the request. `was_held` means that it comes from another
 * gate, which has kept its values. */
bool table_gate_enter(struct table_gate *gate, pslite_request *request, bool was_held);
void table_gate_leave(struct table_gate *gate);

/* The first blocks until no request is being served. The second serves the held requests, in order.
 * One thread at a time may use them. */
void table_gate_close(struct table_gate *gate);
void table_gate_open(struct table_gate *gate);

/* ---- server_source.c ---- */

pslite_status table_add_source(struct hosted_table *table, struct error *error);

#endif
