/* Serves the requests that name rows, and keeps the room that is promised to each worker. */
#include "embedding/server.h"
#include "kv/server.h"
#include "memory/memory.h"

#include <inttypes.h>
#include <string.h>

/* A worker gets credit for this many requests like its latest, and for at least LEAST_CREDIT
 * rows. */
#define CREDIT_REQUESTS 4
#define LEAST_CREDIT 256

void table_answer_with(pslite_request *request, const void *values, size_t size) {
  pslite_answer answer = {.struct_size = sizeof answer, .values = values, .values_size = size};
  (void)pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL);
}

void table_answer(pslite_request *request, struct table_reply reply) {
  table_answer_with(request, &reply, sizeof reply);
}

/* The transport does not pass PSLITE_INVALID on, so PSLITE_REFUSED stands for it. */
void table_reject(pslite_request *request, pslite_status status, const char *message) {
  struct error ignored;
  (void)request_reject(request, status == PSLITE_INVALID ? PSLITE_REFUSED : status, message,
                       __func__, &ignored);
}

pslite_status table_check_loss(struct hosted_table *table, const uint64_t *id,
                               struct error *error) {
  if (LIKELY(!atomic_load(&table->has_lost_rows)))
    return PSLITE_OK;
  error_set(error, "the table has lost rows there");
  if (id)
    error_set(error, "%s, perhaps the row of id %" PRId64, error->text, (int64_t)*id);
  return FAIL(error, PSLITE_VALUES_LOST,
              "%s. The server replaces a lost one, or a load has failed halfway.\n  Load the table "
              "from a snapshot, or call pslite_table_accept_loss (accept_loss in Python)",
              error->text);
}

pslite_status table_find_and_promise_once(struct hosted_table *table, struct access *access,
                                          bool replaces, uint64_t *promised, struct error *error) {
  struct row_store *store = &table->store;
  pslite_status status = row_store_find(store, access, error);
  if (status == PSLITE_OK && access->absent && !replaces)
    status = table_check_loss(table, &access->absent_id, error);
  if (status != PSLITE_OK || access->absent <= *promised)
    return status;
  status =
      allowance_promise(store->allowance, (access->absent - *promised) * store->row_cost, error);
  if (status != PSLITE_OK)
    return FAIL(error, status, "there is no room for %zu new rows: %s", access->absent,
                error->text);
  *promised = access->absent;
  return PSLITE_OK;
}

pslite_status table_find_and_promise(struct hosted_table *table, struct access *access,
                                     bool replaces, uint64_t *promised, struct error *error) {
  pslite_status status = table_find_and_promise_once(table, access, replaces, promised, error);
  return status == PSLITE_LIMIT && row_store_sweep_all(&table->store)
             ? table_find_and_promise_once(table, access, replaces, promised, error)
             : status;
}

/* ---- Accounts ---- */

static void withdraw(struct hosted_table *table, uint64_t rows) {
  allowance_settle(table->store.allowance, rows * table->store.row_cost, 0);
}

/* Takes `accounts_lock`. A guest's account is opened on first use. The guests for whose accounts
 * there is no memory share one, which only makes their credit inexact. */
static struct account *lock_account(struct hosted_table *table, int worker) {
  pthread_mutex_lock(&table->accounts_lock);
  if (LIKELY(worker < table->node->settings.worker_count))
    return &table->accounts[worker];
  struct hash_table *guests = &table->guest_accounts;
  if (!hash_table_find(guests, (uint64_t)worker) &&
      !hash_table_put(guests, (uint64_t)worker, &(struct account){0}))
    return &table->shared_account;
  return hash_table_find(guests, (uint64_t)worker);
}

void table_release(struct hosted_table *table, int worker, bool ends_credit) {
  struct account *account = lock_account(table, worker);
  withdraw(table, account->reserved + (ends_credit ? account->credit : 0));
  account->reserved = 0;
  account->credit = ends_credit ? 0 : account->credit;
  if (ends_credit)
    hash_table_remove(&table->guest_accounts, (uint64_t)worker);
  pthread_mutex_unlock(&table->accounts_lock);
}

/* Takes the room that this request may use out of its worker's account, and returns it. A total
 * that has fallen comes from a new holder of the worker's rank. */
static uint64_t draw(struct hosted_table *table, const struct table_message *message) {
  bool keeps_reserved = message->command == TABLE_RESERVE &&
                        (message->head.flags & (TABLE_CONTINUES | TABLE_REPEATS));
  struct account *account = lock_account(table, message->request->worker);
  uint64_t rows = min_size(message->head.spent - account->spent, account->credit);
  account->credit -= rows;
  account->spent = message->head.spent;
  if (!keeps_reserved) {
    rows += account->reserved;
    account->reserved = 0;
  }
  pthread_mutex_unlock(&table->accounts_lock);
  return rows;
}

/* Adds `reserved` to the worker's reservation, tops up its credit, and returns the total that it
 * has been granted. The only server of a job gives no credit, because its refusal is final. */
static uint64_t deposit(struct hosted_table *table, const struct table_message *message,
                        uint64_t reserved) {
  bool gives_credit = message->command != TABLE_RESERVE && !atomic_load(&table->has_lost_rows) &&
                      table_map(table)->owner_count > 1;
  uint64_t wanted = max_size(CREDIT_REQUESTS * (size_t)message->head.id_count, LEAST_CREDIT);
  struct account *account = lock_account(table, message->request->worker);
  account->reserved += reserved;
  if (gives_credit && account->credit < wanted)
    account->credit +=
        allowance_offer(table->store.allowance, wanted - account->credit, table->store.row_cost);
  uint64_t granted = account->spent + account->credit;
  pthread_mutex_unlock(&table->accounts_lock);
  return granted;
}

/* All pieces of a push belong to one step. If the map has changed since the first piece, that may
 * have gone to another server. */
static void take_step(struct hosted_table *table, const struct table_message *message,
                      struct access *access) {
  uint64_t epoch = keeper_request_epoch(message->request);
  struct account *account = lock_account(table, message->request->worker);
  if (message->head.flags & TABLE_CONTINUES) {
    row_store_rejoin_step(&table->store, access,
                          account->step_epoch == epoch ? account->step_count : 0);
  } else {
    account->step_count = row_store_take_step(&table->store, access, message->shards);
    account->step_epoch = epoch;
  }
  pthread_mutex_unlock(&table->accounts_lock);
}

/* ---- Serving ---- */

static pslite_status change_rows(struct hosted_table *table, const struct table_change *change,
                                 struct access *access, struct action *action,
                                 struct error *error) {
  const struct table_message *message = change->message;
  pslite_status status = row_store_make_room(&table->store, access, error);
  if (status != PSLITE_OK)
    return status;
  if (action->kind == ACTION_PUSH)
    take_step(table, message, access);
  status = row_store_apply(&table->store, access, action, error);
  table_change_commit(table, change, message->command, access);
  if (action->kind == ACTION_PUSH && (message->head.flags & TABLE_IS_LAST))
    row_store_sweep(&table->store, message->shards, access->count, false);
  return status;
}

/* Serves a pull, a push, a fill or a reservation. */
static pslite_status create_rows(struct hosted_table *table, const struct table_change *change,
                                 struct access *access, struct action *action,
                                 struct table_reply *reply, struct error *error) {
  const struct table_message *message = change->message;
  uint32_t flags = message->head.flags;
  bool reserves = message->command == TABLE_RESERVE;
  bool replaces = message->command == TABLE_FILL || (reserves && (flags & TABLE_REPLACES));
  uint64_t promised = draw(table, message), kept = 0;
  pslite_status status = table_find_and_promise(table, access, replaces, &promised, error);
  if (status == PSLITE_OK && !reserves)
    status = change_rows(table, change, access, action, error);
  if (status == PSLITE_OK && reserves)
    kept = access->absent;
  else if (status == PSLITE_OK && (flags & TABLE_IS_RESERVED) && !(flags & TABLE_IS_LAST))
    kept = promised - access->absent;
  withdraw(table, promised - kept);
  if (status == PSLITE_OK)
    reply->granted = deposit(table, message, kept);
  return status;
}

static pslite_status serve_access(struct hosted_table *table, const struct table_change *change,
                                  struct access *access, struct action *action,
                                  struct table_reply *reply, struct error *error) {
  enum table_command command = change->message->command;
  if (command != TABLE_PEEK && command != TABLE_DELETE && command != TABLE_FIND)
    return create_rows(table, change, access, action, reply, error);
  pslite_status status = row_store_find(&table->store, access, error);
  if (status != PSLITE_OK)
    return status;
  if (command != TABLE_PEEK) {
    reply->count = row_store_count_found(&table->store, access, command == TABLE_DELETE);
    reply->number = change->is_applied != NULL;
    if (command == TABLE_DELETE)
      table_change_commit(table, change, command, access);
    return PSLITE_OK;
  }
  status = access->absent ? table_check_loss(table, &access->absent_id, error) : PSLITE_OK;
  return status == PSLITE_OK ? row_store_apply(&table->store, access, action, error) : status;
}

/* A change that no other server can have needs no id. */
static struct change_id id_of(const struct hosted_table *table,
                              const struct table_message *message) {
  struct change_id id = keeper_request_id(message->request);
  return message->has_followers || id.is_repeated || cluster_replicas(table->node->cluster) > 1
             ? id
             : (struct change_id){0};
}

pslite_status table_serve_rows(struct hosted_table *table, const struct table_message *message,
                               struct error *error) {
  const struct row_store *store = &table->store;
  enum table_command command = message->command;
  size_t count = message->head.id_count;
  bool pulls = command == TABLE_PULL || command == TABLE_PEEK;
  size_t spare_size = command == TABLE_PEEK ? round_up(store->row_size, CACHE_LINE) : 0;
  size_t answer_size =
      sizeof(struct table_reply) + (pulls ? count * store->declaration.dim * store->type->size : 0);
  void *answer = NULL;
  if (pslite_reply_buffer(message->request, answer_size, &answer) != PSLITE_OK)
    return FAIL(error, PSLITE_NO_MEMORY, "%s", pslite_last_error());
  struct buffer scratch;
  pslite_status status = memory_get_buffer(
      table->node->memory, spare_size + access_scratch_size(count), &scratch, error);
  if (status != PSLITE_OK)
    return status;
  struct table_reply *reply = memset(answer, 0, sizeof *reply);
  struct access access = table_access(table, message->ids, count, scratch.address + spare_size);
  struct action action = {.kind = command == TABLE_PUSH   ? ACTION_PUSH
                                  : command == TABLE_FILL ? ACTION_FILL
                                  : command == TABLE_PULL ? ACTION_PULL
                                                          : ACTION_PEEK,
                          .values = message->rows,
                          .out = pulls ? (char *)(reply + 1) : NULL,
                          .spare_row = scratch.address,
                          .lr = message->head.lr};
  struct table_change change = {.message = message, .id = id_of(table, message)};
  status = table_change_open(table, &change, count, error);
  access.is_skipped = change.is_applied;
  if (status == PSLITE_OK)
    status = serve_access(table, &change, &access, &action, reply, error);
  table_change_close(table, &change);
  memory_put_buffer(table->node->memory, &scratch);
  if (status == PSLITE_OK)
    table_answer_with(message->request, answer, answer_size);
  return status;
}
