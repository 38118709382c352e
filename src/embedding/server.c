#include "embedding/server.h"

#include "embedding/declaration_fields.h"
#include "kv/server.h"
#include "transport/server/services.h"

#include <stdlib.h>
#include <string.h>

struct table_host {
  pslite_node *node;
  bool accepts_loss;
  atomic_bool awaits_load, has_failed_load;
  struct table_gate load_gate; /* is closed until the first load has ended */
  struct allowance allowance;
  pthread_mutex_t lock;                  /* is held to add a table */
  _Atomic(struct hosted_table *) tables; /* they are only ever added, at the front */
};

static void serve_held(struct table_gate *gate, pslite_request *request);

/* ---- Tables ---- */

static void destroy_table(struct hosted_table *table) {
  table_round_destroy(table->round);
  row_store_destroy(&table->store);
  table_gate_destroy(&table->gate);
  pthread_mutex_destroy(&table->accounts_lock);
  hash_table_clear(&table->guest_accounts);
  pthread_mutex_destroy(&table->declaration_lock);
  free(table);
}

static struct hosted_table *find_table(struct table_host *host, const char *name) {
  struct hosted_table *table = atomic_load(&host->tables);
  while (table && strncmp(table->store.declaration.name, name, TABLE_NAME_CAPACITY) != 0)
    table = table->next;
  return table;
}

/* The caller holds the host's lock. A server that lacks no values would know any table that had
 * been declared before. */
static pslite_status create_table(struct table_host *host, const struct declaration *declaration,
                                  uint64_t first_epoch, bool is_undeclared,
                                  struct hosted_table **created, struct error *error) {
  pslite_node *node = host->node;
  int rank = pslite_rank(node, PSLITE_SERVER);
  size_t accounts_size = (size_t)pslite_count(node, PSLITE_WORKER) * sizeof(struct account);
  struct hosted_table *table = calloc(1, sizeof *table + accounts_size);
  if (!table)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  table->node = node;
  table->rank = (uint32_t)rank;
  pthread_mutex_init(&table->accounts_lock, NULL);
  table->guest_accounts = HASH_TABLE_OF(struct account);
  pthread_mutex_init(&table->declaration_lock, NULL);
  atomic_init(&table->is_undeclared, is_undeclared);
  table_gate_init(&table->gate, serve_held);
  struct member self = cluster_member(node->cluster, PSLITE_SERVER, rank);
  atomic_init(&table->first_epoch, self.lacks_values ? first_epoch : cluster_epoch(node->cluster));
  atomic_init(&table->has_lost_rows,
              (self.lacks_values && first_epoch < self.joined_in && !host->accepts_loss) ||
                  atomic_load(&host->has_failed_load));
  pslite_status status =
      row_store_init(&table->store, declaration, cluster_shard_map(node->cluster)->shard_count,
                     &host->allowance, error);
  if (status == PSLITE_OK && !(table->round = table_round_create(table)))
    status = FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (status == PSLITE_OK)
    status = table_add_source(table, error);
  if (status != PSLITE_OK) {
    destroy_table(table);
    return status;
  }
  table->next = atomic_load(&host->tables);
  atomic_store(&host->tables, table);
  *created = table;
  return PSLITE_OK;
}

/* Finds the table that a request names, or creates it. */
static pslite_status declare(struct table_host *host, const struct table_request *head,
                             struct hosted_table **table, struct error *error) {
  const struct declaration *declaration = &head->declaration;
  *table = find_table(host, declaration->name);
  if (LIKELY(*table))
    return table_match_declaration(*table, declaration, error);
  pslite_status status = declaration_check(declaration, error);
  if (status != PSLITE_OK)
    return status;
  pthread_mutex_lock(&host->lock);
  *table = find_table(host, declaration->name);
  status = *table ? table_match_declaration(*table, declaration, error)
                  : create_table(host, declaration, head->first_epoch, false, table, error);
  pthread_mutex_unlock(&host->lock);
  return status;
}

/* ---- Requests ---- */

static void count_rows(struct hosted_table *table, const struct table_message *message) {
  struct table_reply reply = {0};
  EACH_SHARD (number, message->shards)
    reply.count += row_store_count(&table->store, number, false);
  table_answer(message->request, reply);
}

static pslite_status list_rows(struct hosted_table *table, const struct table_message *message,
                               struct error *error) {
  struct row_store *store = &table->store;
  struct stored_shard *shard =
      message->shards.count ? row_store_shard(store, message->shards.all->first) : NULL;
  struct table_reply reply = {0};
  if (!shard) {
    table_answer(message->request, reply);
    return PSLITE_OK;
  }
  void *buffer = NULL;
  pthread_mutex_lock(&shard->lock);
  pslite_status status = pslite_reply_buffer(
      message->request, sizeof reply + shard->set.count * sizeof(uint64_t), &buffer);
  if (status == PSLITE_OK)
    reply.count = row_store_list(store, shard, (uint64_t *)((struct table_reply *)buffer + 1));
  pthread_mutex_unlock(&shard->lock);
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s", pslite_last_error());
  table_answer_with(message->request, memcpy(buffer, &reply, sizeof reply),
                    sizeof reply + reply.count * sizeof(uint64_t));
  return PSLITE_OK;
}

static pslite_status serve_command(struct hosted_table *table, const struct table_message *message,
                                   struct error *error) {
  pslite_status status = PSLITE_OK;
  switch (message->command) {
  case TABLE_SHARE:
  case TABLE_READY:
  case TABLE_COMMIT:
  case TABLE_ABORT:
    if (message->request->worker >= table->node->settings.worker_count)
      return FAIL(error, PSLITE_INVALID, "a guest takes no part in rounds");
    return table_round_serve(table->round, message, error);
  case TABLE_COUNT:
    status = table_check_loss(table, NULL, error);
    if (status == PSLITE_OK)
      count_rows(table, message);
    return status;
  case TABLE_LIST:
    status = table_check_loss(table, NULL, error);
    return status == PSLITE_OK ? list_rows(table, message, error) : status;
  case TABLE_RELEASE:
    table_release(table, message->request->worker, false);
    break;
  case TABLE_ACCEPT_LOSS:
    if (atomic_exchange(&table->has_lost_rows, false))
      keeper_note_recovery(table->node->keeper);
    break;
  default:
    return table_serve_rows(table, message, error);
  }
  table_answer(message->request, (struct table_reply){0});
  return PSLITE_OK;
}

static bool may_change_rows(enum table_command command) {
  return command == TABLE_PUSH || command == TABLE_FILL || command == TABLE_PULL ||
         command == TABLE_DELETE || command == TABLE_READY || command == TABLE_COMMIT;
}

/* A request that a gate has held may be older than the map. */
static pslite_status check_shards(const struct hosted_table *table,
                                  const struct table_message *message, struct error *error) {
  const struct shard_map *map = table_map(table);
  if (UNLIKELY(map->epoch) && table->rank < map->server_count &&
      keeper_request_epoch(message->request) < map->ranks[table->rank].oldest_epoch)
    return FAIL(error, STATUS_MOVED, MOVED_TEXT);
  uint32_t end = 0, others = 0;
  for (size_t i = 0; i < message->shards.count; i++) {
    struct shard_run run = message->shards.all[i];
    if (run.first < end || run.first >= run.end || run.end > map->shard_count)
      return FAIL(error, PSLITE_INVALID, "the request's shards are malformed");
    for (end = run.first; end < run.end; end++)
      others |= map->servers[end] ^ table->rank;
  }
  return others ? FAIL(error, PSLITE_INVALID, "a shard belongs to another server") : PSLITE_OK;
}

/* A request that only reads takes the keeper's lock too. It could otherwise see a change on another
 * thread, and be answered before the followers have that change. */
static pslite_status serve(struct hosted_table *table, struct table_message *message,
                           struct error *error) {
  bool uses_rows = message->command != TABLE_SHARE;
  bool has_followers = uses_rows && keeper_begin_change(table->node->keeper, &table->source);
  message->has_followers = has_followers && may_change_rows(message->command);
  pslite_status status = check_shards(table, message, error);
  if (status == PSLITE_OK)
    status = serve_command(table, message, error);
  if (uses_rows)
    keeper_end_change(&table->source);
  return status;
}

static pslite_status refuse_form(struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "the request is malformed. Application %u is reserved for embedding tables",
              TABLE_APP);
}

/* The size is checked before the declaration, so that a malformed request declares no table. */
static pslite_status read_message(pslite_request *request, struct table_message *message,
                                  struct error *error) {
  if (request->command < TABLE_PUSH || request->command >= TABLE_COMMAND_END ||
      request->key_count != 1 || request->values_size < sizeof message->head ||
      (uintptr_t)request->values % sizeof(uint64_t))
    return refuse_form(error);
  message->request = request;
  message->command = (enum table_command)request->command;
  memcpy(&message->head, request->values, sizeof message->head);
  size_t count = message->head.id_count, run_count = message->head.run_count;
  if (count > TABLE_MAX_IDS ||
      (count > 1 &&
       count * declaration_values_size(&message->head.declaration) > TABLE_MAX_ROWS_SIZE) ||
      request->values_size !=
          table_request_size(&message->head.declaration, message->command, count, run_count))
    return refuse_form(error);
  message->ids = (const uint64_t *)((const struct table_request *)request->values + 1);
  message->shards =
      (struct shard_runs){(const struct shard_run *)(message->ids + count), run_count};
  message->rows = (const char *)request->values + table_rows_offset(count, run_count);
  return declaration_check_lr(message->head.lr, error);
}

/* A request that a gate has held may be served after its guest's account was closed. */
static void close_late_account(struct hosted_table *table, int worker) {
  pslite_node *node = table->node;
  if (worker >= node->settings.worker_count && !cluster_has_guest(node->cluster, worker))
    table_release(table, worker, true);
}

/* The values may have moved, so the message is read again. */
static void serve_held(struct table_gate *gate, pslite_request *request) {
  struct error error;
  struct table_message message;
  struct hosted_table *table = CONTAINER_OF(gate, struct hosted_table, gate);
  int worker = request->worker;
  pslite_status status = read_message(request, &message, &error);
  if (status == PSLITE_OK)
    status = serve(table, &message, &error);
  if (status != PSLITE_OK)
    table_reject(request, status, error.text);
  close_late_account(table, worker);
}

/* A declaration passes both gates, so that a worker can tell a slow load from a server that hosts
 * no tables. */
static void serve_request(struct table_host *host, pslite_request *request, bool was_held) {
  struct error error;
  struct table_message message;
  struct hosted_table *table = NULL;
  pslite_status status = read_message(request, &message, &error);
  if (status == PSLITE_OK)
    status = declare(host, &message.head, &table, &error);
  if (status == PSLITE_OK && message.command == TABLE_DECLARE) {
    table_answer(request, (struct table_reply){.number = atomic_load(&table->first_epoch)});
  } else if (status == PSLITE_OK && table_gate_enter(&table->gate, request, was_held)) {
    status = serve(table, &message, &error);
    table_gate_leave(&table->gate);
  }
  if (status != PSLITE_OK)
    table_reject(request, status, error.text);
}

static void serve_after_first_load(struct table_gate *gate, pslite_request *request) {
  struct table_host *host = CONTAINER_OF(gate, struct table_host, load_gate);
  int worker = request->worker;
  serve_request(host, request, true);
  for (struct hosted_table *table = atomic_load(&host->tables); table; table = table->next)
    close_late_account(table, worker);
}

static void handle(void *context, pslite_request *request) {
  struct table_host *host = context;
  if (LIKELY(!atomic_load(&host->awaits_load)) || request->command == TABLE_DECLARE) {
    serve_request(host, request, false);
  } else if (table_gate_enter(&host->load_gate, request, false)) {
    serve_request(host, request, false);
    table_gate_leave(&host->load_gate);
  }
}

/* ---- The host ---- */

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  struct table_host *host = context;
  for (struct hosted_table *table = atomic_load(&host->tables); table; table = table->next) {
    if (state != PSLITE_PEER_STATE_ALIVE)
      table_release(table, rank, true);
    table_round_recheck(table->round);
  }
}

static void map_changed(void *context, const struct shard_map *map) {
  (void)map;
  struct table_host *host = context;
  for (struct hosted_table *table = atomic_load(&host->tables); table; table = table->next)
    table_round_note_map(table->round);
}

static pslite_status make_saved_table(void *context, const char *name, const struct fields *fields,
                                      struct error *error) {
  struct table_host *host = context;
  struct declaration declaration;
  struct hosted_table *table = NULL;
  pslite_status status = declaration_from_fields(name, fields, &declaration, error);
  if (status != PSLITE_OK)
    return FAIL(error, PSLITE_BAD_SNAPSHOT, "the manifest's declaration of table %s is wrong: %s",
                text_quote(name).text, error->text);
  pthread_mutex_lock(&host->lock);
  if (!find_table(host, declaration.name))
    status = create_table(host, &declaration, 0, true, &table, error);
  pthread_mutex_unlock(&host->lock);
  return status;
}

static void destroy_host(void *context) {
  struct table_host *host = context;
  for (struct hosted_table *table = atomic_load(&host->tables), *next; table; table = next) {
    next = table->next;
    destroy_table(table);
  }
  table_gate_destroy(&host->load_gate);
  allowance_destroy(&host->allowance);
  pthread_mutex_destroy(&host->lock);
  free(host);
}

/* If two threads call at once, one's host stays unused until the node ends. */
pslite_status tables_host(pslite_node *node, bool accepts_loss, bool awaits_load,
                          struct error *error) {
  if (services_find(node->server, PSLITE_WORKER, TABLE_APP))
    return PSLITE_OK;
  struct table_host *host = calloc(1, sizeof *host);
  if (!host)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  host->node = node;
  host->accepts_loss = accepts_loss;
  atomic_init(&host->awaits_load, awaits_load);
  table_gate_init(&host->load_gate, serve_after_first_load);
  table_gate_close(&host->load_gate);
  allowance_init(&host->allowance, node->settings.table_memory, "/proc");
  pthread_mutex_init(&host->lock, NULL);
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = TABLE_APP,
                                   .flags = PSLITE_SERVE_GUESTS,
                                   .handle = handle,
                                   .worker_changed = worker_changed,
                                   .context = host};
  pslite_status status = pslite_at_end(node, destroy_host, host);
  if (status != PSLITE_OK) {
    destroy_host(host);
    return FAIL(error, status, "%s", pslite_last_error());
  }
  status = handler_add_sharded(node, &options,
                               (struct service_sharding){SERVICE_REPORTING, map_changed}, error);
  if (status == PSLITE_OK)
    return sources_set_table_maker(node, make_saved_table, host, error);
  return services_find(node->server, PSLITE_WORKER, TABLE_APP) ? PSLITE_OK : status;
}

void tables_end_first_load(pslite_node *node, bool has_succeeded) {
  const pslite_server_options *service = services_find(node->server, PSLITE_WORKER, TABLE_APP);
  struct table_host *host = service && service->handle == handle ? service->context : NULL;
  if (!host || !atomic_load(&host->awaits_load))
    return;
  pthread_mutex_lock(&host->lock);
  atomic_store(&host->has_failed_load, !has_succeeded);
  for (struct hosted_table *table = atomic_load(&host->tables); table && !has_succeeded;
       table = table->next)
    atomic_store(&table->has_lost_rows, true);
  pthread_mutex_unlock(&host->lock);
  table_gate_open(&host->load_gate);
  atomic_store(&host->awaits_load, false);
}

struct allowance *tables_allowance(pslite_node *node) {
  const pslite_server_options *service = services_find(node->server, PSLITE_WORKER, TABLE_APP);
  return &((struct table_host *)service->context)->allowance;
}
