/* The public calls of tables. They check their arguments, and submit an operation. */
#include "embedding/worker.h"

#include "base/sized.h"
#include "kv/worker.h"
#include "transport/server/services.h"
#include "transport/transport.h"

#include <stdlib.h>

#define MAX_CALL_IDS ((size_t)1 << 31)

/* ---- The handle ---- */

static pslite_table *table_of(struct node_part *part) {
  return CONTAINER_OF(part, pslite_table, part);
}

static bool is_idle(void *context) {
  return atomic_load(&((pslite_table *)context)->in_flight) == 0;
}

static bool table_is_idle(struct node_part *part) {
  return is_idle(table_of(part));
}

/* After a failed round, another worker may never have made that call. */
static bool table_needs_restart(struct node_part *part) {
  pslite_table *table = table_of(part);
  return atomic_load(&table->needed_restart_count) > control_restart_count(table->node->control);
}

static pslite_status finish_table(struct node_part *part, struct error *error) {
  (void)error;
  pslite_table *table = table_of(part);
  atomic_store(&table->is_awaited, true);
  node_wait(table->node, false, is_idle, table, NEVER);
  return PSLITE_OK;
}

static void destroy_table(struct node_part *part) {
  pslite_table *table = table_of(part);
  table_operations_free(table);
  pthread_mutex_destroy(&table->lock);
  free(table->credits);
  free(table);
}

/* Returns the oldest handle with this declaration, so that threads that each make one agree. */
static pslite_table *find_table(pslite_node *node, const struct declaration *declaration) {
  pslite_table *found = NULL;
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->destroy == destroy_table &&
        declarations_are_equal(table_declaration(table_of(part)), declaration))
      found = table_of(part);
  return found;
}

/* The reverse of table_key. */
static int place_by_high_half(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return (int)(key >> 32);
}

static pslite_status create_table(pslite_node *node, const struct declaration *declaration,
                                  struct error *error) {
  pslite_worker *worker = NULL;
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = TABLE_APP, .placement = place_by_high_half};
  pslite_status status = worker_open_routed(
      node, &options, (struct routing){.kind = ROUTING_TO_OWNER}, &worker, error);
  if (status != PSLITE_OK)
    return status;
  pslite_table *table = calloc(1, sizeof *table);
  if (!table)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  table->part = (struct node_part){.finish = finish_table,
                                   .is_idle = table_is_idle,
                                   .needs_restart = table_needs_restart,
                                   .destroy = destroy_table};
  table->node = node;
  table->worker = worker;
  table->has_replicas = cluster_replicas(node->cluster) > 1;
  table->type = &loops_available(0)->types[declaration->type];
  table->bare_request.declaration = *declaration;
  atomic_init(&table->lr, declaration->lr);
  pthread_mutex_init(&table->lock, NULL);
  list_init(&table->waiting_operations);
  list_init(&table->begun_operations);
  list_init(&table->all_operations);
  table->spread =
      (uint32_t)declaration_hash_name(declaration) + (uint32_t)pslite_rank(node, PSLITE_WORKER);
  node_adopt(node, &table->part);
  return PSLITE_OK;
}

/* ---- Checking a call ---- */

/* What a public function does. */
struct call_kind {
  enum table_command command;
  const char *name;
  uint32_t flags; /* those that it accepts */
};

static bool has_ids(enum table_command command) {
  return command <= TABLE_DELETE;
}

static pslite_status check_rows(const pslite_table *table, size_t id_count, const char *name,
                                const void *rows, size_t size, struct error *error) {
  const struct declaration *declaration = table_declaration(table);
  size_t expected = id_count * declaration->dim * table->type->size;
  if (size != expected)
    return FAIL(error, PSLITE_INVALID,
                "`%s_size` is %zu, but %zu rows of table \"%s\", which has the width %u and the "
                "type %s, take %zu bytes",
                name, size, id_count, declaration->name, declaration->dim, table->type->name,
                expected);
  return size && !rows ? FAIL(error, PSLITE_INVALID, "`%s` is NULL", name) : PSLITE_OK;
}

static pslite_status check_call(const pslite_table *table, const struct call_kind *kind,
                                const pslite_table_call *call, struct error *error) {
  size_t id_size = call->flags & PSLITE_INT32_IDS ? sizeof(int32_t) : sizeof(uint64_t);
  if (kind->command == TABLE_SHARE && node_refuse_guest(table->node, "rounds", error))
    return PSLITE_INVALID;
  if (call->flags & ~kind->flags)
    return FAIL(error, PSLITE_INVALID, "it takes none of the flags %#x",
                call->flags & ~kind->flags);
  if (!(call->deadline >= 0))
    return FAIL(error, PSLITE_INVALID,
                "`deadline` is %g, but must be seconds, or 0 for the default", call->deadline);
  if (kind->command == TABLE_LIST && (!call->found_ids || !call->found_count))
    return FAIL(error, PSLITE_INVALID, "`found_ids` or `found_count` is NULL");
  if (!has_ids(kind->command))
    return PSLITE_OK;
  if (call->id_count > MAX_CALL_IDS)
    return FAIL(error, PSLITE_LIMIT, "a call has at most %zu ids, not %zu. Split it", MAX_CALL_IDS,
                call->id_count);
  if (call->id_count && !call->ids && kind->command != TABLE_FILL)
    return FAIL(error, PSLITE_INVALID, "`ids` is NULL, but `id_count` is %zu", call->id_count);
  if ((uintptr_t)call->ids % id_size)
    return FAIL(error, PSLITE_INVALID, "`ids` is not aligned to %zu bytes", id_size);
  if (kind->command == TABLE_PULL)
    return check_rows(table, call->id_count, "out", call->out, call->out_size, error);
  return table_command_has_rows(kind->command)
             ? check_rows(table, call->id_count, "values", call->values, call->values_size, error)
             : PSLITE_OK;
}

static pslite_status locate(struct table_operation *operation, struct operation_array *array,
                            const void *address, size_t size, struct error *error) {
  array->address = (char *)address;
  if (LIKELY(!operation->call.stream && !device_in_use()) || !address || !size)
    return PSLITE_OK;
  pslite_status status = device_locate(address, size, &array->place, error);
  return status == PSLITE_OK ? stream_wait_add(&operation->stream_wait, &array->place,
                                               operation->call.stream, error)
                             : status;
}

static pslite_status locate_arrays(struct table_operation *operation, struct error *error) {
  const pslite_table_call *call = &operation->call;
  size_t id_size = call->flags & PSLITE_INT32_IDS ? sizeof(int32_t) : sizeof(uint64_t);
  operation->id_count = call->id_count;
  operation->values_type = operation->table->type;
  pslite_status status =
      locate(operation, &operation->ids, call->ids, call->id_count * id_size, error);
  if (status != PSLITE_OK || operation->command == TABLE_DELETE)
    return status;
  return table_command_has_rows(operation->command)
             ? locate(operation, &operation->values, call->values, call->values_size, error)
             : locate(operation, &operation->out, call->out, call->out_size, error);
}

static pslite_status submit(pslite_table *table, const struct call_kind *kind,
                            const pslite_table_call *call, pslite_ticket **ticket,
                            struct error *error) {
  if (atomic_load(&table->node->takes_no_requests))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  struct table_operation *operation = table_operation_create(table);
  if (!operation)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  operation->command = call->flags & PSLITE_CREATE_NO_ROWS ? TABLE_PEEK : kind->command;
  operation->name = kind->name;
  operation->call = *call;
  if (operation->command == TABLE_SHARE && call->deadline == 0)
    operation->call.deadline = TABLE_ROUND_TIMEOUT;
  pslite_status status = has_ids(operation->command) ? locate_arrays(operation, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    table_operation_submit(operation, table_steps_begin, ticket);
  else
    table_operation_discard(operation);
  return status;
}

static pslite_status check_table(const pslite_table *table, const char *function) {
  return LIKELY(table) ? node_check(table->node, function, &thread_error)
                       : FAIL(&thread_error, PSLITE_INVALID, "%s: the table is NULL", function);
}

static pslite_status issue(const char *function, pslite_table *table, struct call_kind kind,
                           const pslite_table_call *given, pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  pslite_status status = check_table(table, function);
  if (status != PSLITE_OK)
    return status;
  pslite_table_call call;
  kind.flags |= has_ids(kind.command) ? PSLITE_INT32_IDS : 0;
  status = sized_read(&call, sizeof call, given, "pslite_table_call", error);
  if (status == PSLITE_OK && !ticket && !call.callback)
    status = FAIL(error, PSLITE_INVALID, "give a `ticket` or a `callback`, to learn the outcome");
  if (status == PSLITE_OK)
    status = check_call(table, &kind, &call, error);
  if (status == PSLITE_OK)
    status = submit(table, &kind, &call, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", function, error->text);
}

/* ---- The public functions ---- */

static pslite_status check_node(pslite_node *node, struct error *error) {
  if (!node->worker)
    return FAIL(error, PSLITE_INVALID, "this node is no worker. Check pslite_roles first");
  if (node->server && !services_find(node->server, PSLITE_WORKER, TABLE_APP))
    return FAIL(error, PSLITE_UNAVAILABLE,
                "this node is a server too, and hosts no tables.\n  " TABLE_HOSTING_FIX);
  return PSLITE_OK;
}

pslite_status pslite_table_open(pslite_node *node, const pslite_table_options *given,
                                pslite_table **opened, pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  if (!opened)
    return FAIL(error, PSLITE_INVALID, "pslite_table_open: `table` is NULL");
  *opened = NULL;
  pslite_table_options options;
  pslite_status status = node_check(node, __func__, error);
  if (status == PSLITE_OK)
    status = sized_read(&options, sizeof options, given, "pslite_table_options", error);
  bool blocks = status == PSLITE_OK && !ticket && !options.callback;
  if (blocks)
    status = node_check_wait(node, false, PSLITE_FOREVER, __func__, error);
  if (status != PSLITE_OK)
    return status;
  struct declaration declaration;
  status = declaration_make(&options, &declaration, error);
  if (status == PSLITE_OK)
    status = check_node(node, error);
  if (status == PSLITE_OK && !find_table(node, &declaration))
    status = create_table(node, &declaration, error);
  pslite_table_call call = {.deadline = (double)node_hosting_timeout(node) / SECOND,
                            .callback = options.callback,
                            .context = options.context};
  pslite_ticket *own = NULL;
  if (status == PSLITE_OK) {
    *opened = find_table(node, &declaration);
    status = submit(*opened, &(struct call_kind){TABLE_DECLARE, "declaring", 0}, &call,
                    blocks ? &own : ticket, error);
  }
  if (own)
    status = pslite_wait(own, PSLITE_FOREVER);
  pslite_release(own);
  if (status == PSLITE_OK)
    return status;
  *opened = NULL;
  return FAIL(error, status, "%s: %s", __func__, error->text);
}

pslite_status pslite_table_pull(pslite_table *table, const pslite_table_call *call,
                                pslite_ticket **ticket) {
  struct call_kind kind = {TABLE_PULL, "pulling from", PSLITE_CREATE_NO_ROWS};
  return issue(__func__, table, kind, call, ticket);
}

pslite_status pslite_table_push(pslite_table *table, const pslite_table_call *call,
                                pslite_ticket **ticket) {
  return issue(__func__, table, (struct call_kind){TABLE_PUSH, "pushing to", 0}, call, ticket);
}

pslite_status pslite_table_fill(pslite_table *table, const pslite_table_call *call,
                                pslite_ticket **ticket) {
  return issue(__func__, table, (struct call_kind){TABLE_FILL, "filling", 0}, call, ticket);
}

pslite_status pslite_table_push_round(pslite_table *table, const pslite_table_call *call,
                                      pslite_ticket **ticket) {
  struct call_kind kind = {TABLE_SHARE, "a round of", PSLITE_AVERAGE_GRADIENTS};
  return issue(__func__, table, kind, call, ticket);
}

pslite_status pslite_table_delete(pslite_table *table, const pslite_table_call *call,
                                  pslite_ticket **ticket) {
  return issue(__func__, table, (struct call_kind){TABLE_DELETE, "deleting from", 0}, call, ticket);
}

pslite_status pslite_table_count(pslite_table *table, const pslite_table_call *call,
                                 pslite_ticket **ticket) {
  return issue(__func__, table, (struct call_kind){TABLE_COUNT, "counting", 0}, call, ticket);
}

pslite_status pslite_table_list(pslite_table *table, const pslite_table_call *call,
                                pslite_ticket **ticket) {
  return issue(__func__, table, (struct call_kind){TABLE_LIST, "listing", 0}, call, ticket);
}

pslite_status pslite_table_accept_loss(pslite_table *table, const pslite_table_call *call,
                                       pslite_ticket **ticket) {
  struct call_kind kind = {TABLE_ACCEPT_LOSS, "accepting a loss in", 0};
  return issue(__func__, table, kind, call, ticket);
}

pslite_status pslite_table_set_lr(pslite_table *table, double lr) {
  pslite_status status = check_table(table, __func__);
  if (status != PSLITE_OK)
    return status;
  if (declaration_check_lr(lr, &thread_error) != PSLITE_OK)
    return FAIL(&thread_error, PSLITE_INVALID, "%s: %s", __func__, thread_error.text);
  atomic_store(&table->lr, lr);
  return PSLITE_OK;
}

pslite_status pslite_table_get_lr(pslite_table *table, double *lr) {
  pslite_status status = check_table(table, __func__);
  if (status != PSLITE_OK)
    return status;
  if (!lr)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_table_get_lr: `lr` is NULL");
  *lr = atomic_load(&table->lr);
  return PSLITE_OK;
}
