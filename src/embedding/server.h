/* The server's side of embedding tables. server.c receives each request and finds its table.
 * server_rows.c serves pulls, pushes and fills, and keeps the workers' credit. server_round.c
 * serves rounds. The node owns the tables, and frees them when it ends. */
#ifndef PSLITE_EMBEDDING_SERVER_H
#define PSLITE_EMBEDDING_SERVER_H

#include "embedding/protocol.h"
#include "embedding/row_store.h"
#include "node/node.h"
#include "pslite/server.h"

/* Makes a server host tables, unless it does so already. With `accepts_loss`, a replacement starts
 * the lost rows again from their initialisers. */
pslite_status tables_host(pslite_node *node, bool accepts_loss, struct error *error);

/* The room that a table has promised to one worker, in rows. */
struct account {
  uint64_t spent; /* as in the worker's latest request */
  uint64_t credit, reserved;
  uint64_t step; /* of the worker's latest push */
};

struct hosted_table {
  struct hosted_table *next;
  pslite_node *node;
  struct row_store store;
  uint64_t first_epoch;
  atomic_bool has_lost_rows; /* an absent row may have been on a server that this one replaces */
  struct table_round *round;
  pthread_mutex_t accounts_lock;
  struct account accounts[]; /* indexed by the worker's rank */
};

/* A request whose form has been checked. `ids` and `rows` last as long as its values do. */
struct table_message {
  pslite_request *request;
  enum table_command command;
  struct table_request head;
  const uint64_t *ids;
  const char *rows;
};

/* ---- server_rows.c. A function that takes a message answers it if it returns PSLITE_OK. ---- */

void table_answer(pslite_request *request, struct table_reply reply);
/* `values` starts with a `struct table_reply`. */
void table_answer_with(pslite_request *request, const void *values, size_t size);
void table_reject(pslite_request *request, pslite_status status, const char *message);

/* Fails with PSLITE_VALUES_LOST if the table has lost rows. `id` is an absent row, or NULL. */
pslite_status table_check_loss(struct hosted_table *table, const uint64_t *id, struct error *error);

/* Finds the rows of an access. Unless `replaces` is set, it fails if an absent row may have been
 * lost. It then makes sure that `*promised` covers the absent rows, and raises that if needed. */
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

#endif
