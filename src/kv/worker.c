/* Opens a worker, and checks the arguments of its pushes and pulls. request.c does the rest. */
#include "kv/worker.h"

#include "base/sized.h"
#include "cluster/placement.h"
#include "control/protocol/declarations.h"
#include "kv/type_name.h"
#include "node/reserved_apps.h"
#include "transport/server/services.h"

#include <stdlib.h>

/* If this many calls are waiting to be sent, a new request blocks until half of them have left. */
#define MAX_UNSENT 65536

static bool is_idle(void *context) {
  pslite_worker *worker = context;
  return atomic_load(&worker->in_flight) == 0;
}

static bool completes_on_executor(const pslite_worker *worker) {
  return worker->options.flags & PSLITE_CALLBACK_THREAD;
}

bool worker_blocks_own_handler(const pslite_worker *worker) {
  pslite_node *node = worker->node;
  if (!node->server || !executor_is_current(node->executor))
    return false;
  const pslite_server_options *service =
      services_find(node->server, PSLITE_WORKER, worker->options.app);
  return service && (service->flags & PSLITE_CALLBACK_THREAD);
}

static pslite_status wait_all(pslite_worker *worker, int64_t deadline, struct error *error) {
  atomic_fetch_add(&worker->waiters, 1);
  bool idle = node_wait(worker->node, !completes_on_executor(worker), is_idle, worker, deadline);
  atomic_fetch_sub(&worker->waiters, 1);
  if (!idle)
    return FAIL(error, PSLITE_PENDING, "%zu requests are still in flight",
                atomic_load(&worker->in_flight));
  spinlock_take(&worker->lock);
  pslite_status status = failure_report(&worker->unreported_failure, error);
  failure_clear(&worker->unreported_failure);
  spinlock_give(&worker->lock);
  return status;
}

static pslite_status finish_worker(struct node_part *part, struct error *error) {
  return wait_all(CONTAINER_OF(part, pslite_worker, part), NEVER, error);
}

static bool worker_is_idle(struct node_part *part) {
  return is_idle(CONTAINER_OF(part, pslite_worker, part));
}

static void notify_server_changed(struct node_part *part, int rank, pslite_peer_state state) {
  const pslite_worker_options *options = &CONTAINER_OF(part, pslite_worker, part)->options;
  if (options->server_changed)
    options->server_changed(options->context, rank, state);
}

static void destroy_worker(struct node_part *part) {
  pslite_worker *worker = CONTAINER_OF(part, pslite_worker, part);
  requests_free(worker);
  failure_clear(&worker->unreported_failure);
  free(worker);
}

pslite_placement worker_find_placement(pslite_node *node, uint32_t app) {
  pslite_placement oldest = NULL;
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next) {
    pslite_worker *worker =
        part->destroy == destroy_worker ? CONTAINER_OF(part, pslite_worker, part) : NULL;
    if (worker && (worker->options.app == app || (worker->options.app & INT32_MAX) == app) &&
        worker->is_placed_by_program)
      oldest = worker->options.placement ? worker->options.placement : pslite_place_by_hash;
  }
  return oldest;
}

int worker_place_by_rank(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return (int)key;
}

/* A job that started with one server declares nothing, because it routes every key by its hash. */
pslite_status worker_declare_placement(pslite_node *node, const pslite_worker_options *options,
                                       struct error *error) {
  const char *name = placement_name(options->placement);
  bool is_for_library = options->placement == worker_place_by_rank ||
                        reserved_apps_check_requests(options->app, "", error) != PSLITE_OK;
  if (node->settings.server_count <= 1 || (!name && is_for_library))
    return PSLITE_OK;
  return control_declare(node->control, options->app, name ? name : CUSTOM_PLACEMENT, error);
}

static pslite_status check_options(const pslite_node *node, const pslite_worker_options *options,
                                   struct wire_type_name *type, struct error *error) {
  if (!node->worker)
    return FAIL(error, PSLITE_INVALID,
                "pslite_worker_open: this node is no worker. Check pslite_roles first");
  if (!node->settings.server_count)
    return FAIL(error, PSLITE_INVALID,
                "pslite_worker_open: the job has no server (DMLC_NUM_SERVER is 0)");
  if (options->flags &
      ~(uint32_t)(PSLITE_CALLBACK_THREAD | PSLITE_FAIL_TOGETHER | PSLITE_TELL_OUT_SIZE))
    return FAIL(error, PSLITE_INVALID, "pslite_worker_open: unknown flags %#x", options->flags);
  return type_name_read(options->type, "pslite_worker_open", type, error);
}

pslite_status worker_open(pslite_node *node, const pslite_worker_options *options,
                          pslite_worker **opened, struct error *error) {
  struct wire_type_name type;
  pslite_status status = check_options(node, options, &type, error);
  if (status != PSLITE_OK)
    return status;
  status = worker_declare_placement(node, options, error);
  if (status == PSLITE_OK)
    status = worker_create(node, options, type, opened, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "pslite_worker_open: %s", error->text);
}

/* `routing` is NULL if the placement decides it. */
static pslite_status create(pslite_node *node, const pslite_worker_options *options,
                            struct wire_type_name type, const struct routing *routing,
                            pslite_worker **opened, struct error *error) {
  pslite_worker *worker = calloc(1, sizeof *worker);
  if (!worker)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  worker->part = (struct node_part){.finish = finish_worker,
                                    .is_idle = worker_is_idle,
                                    .server_changed = notify_server_changed,
                                    .destroy = destroy_worker};
  worker->node = node;
  worker->options = *options;
  worker->options.type = NULL;
  worker->type = type;
  if (!routing && options->placement == pslite_place_by_hash)
    worker->options.placement = NULL;
  worker->is_placed_by_program = !routing && options->placement != worker_place_by_rank;
  if (routing)
    worker->routing = *routing;
  else if (!worker->is_placed_by_program ||
           (worker->options.placement && node->settings.server_count > 1))
    worker->routing.kind = ROUTING_TO_RANK;
  worker->view = client_view(node->worker);
  worker->only_loop = node->worker->lane_count == 1 ? &node->worker->lanes[0]->loop : NULL;
  list_init(&worker->all_requests);
  node_adopt(node, &worker->part);
  *opened = worker;
  return PSLITE_OK;
}

pslite_status worker_create(pslite_node *node, const pslite_worker_options *options,
                            struct wire_type_name type, pslite_worker **opened,
                            struct error *error) {
  return create(node, options, type, NULL, opened, error);
}

pslite_status worker_open_routed(pslite_node *node, const pslite_worker_options *options,
                                 struct routing routing, pslite_worker **opened,
                                 struct error *error) {
  pslite_worker_options own = *options;
  if (routing_follows_map(&routing))
    own.placement = NULL;
  else if (!own.placement)
    own.placement = worker_place_by_rank;
  struct wire_type_name type;
  pslite_status status = check_options(node, options, &type, error);
  return status == PSLITE_OK ? create(node, &own, type, &routing, opened, error) : status;
}

pslite_status pslite_worker_open(pslite_node *node, const pslite_worker_options *given,
                                 pslite_worker **opened) {
  if (!opened)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_worker_open: `worker` is NULL");
  *opened = NULL;
  pslite_status status = node_check(node, __func__, &thread_error);
  pslite_worker_options options;
  if (status == PSLITE_OK)
    status = sized_read(&options, sizeof options, given, "pslite_worker_options", &thread_error);
  if (status == PSLITE_OK)
    status = reserved_apps_check_requests(options.app, __func__, &thread_error);
  return status == PSLITE_OK ? worker_open(node, &options, opened, &thread_error) : status;
}

static pslite_status check_worker(const pslite_worker *worker, const char *call,
                                  struct error *error) {
  return LIKELY(worker) ? node_check(worker->node, call, error)
                        : FAIL(error, PSLITE_INVALID, "%s: the worker is NULL", call);
}

pslite_status pslite_wait_all(pslite_worker *worker, double seconds) {
  pslite_status status = check_worker(worker, __func__, &thread_error);
  if (status == PSLITE_OK && !is_idle(worker))
    status = node_check_wait(worker->node,
                             completes_on_executor(worker) || worker_blocks_own_handler(worker),
                             seconds, __func__, &thread_error);
  return status == PSLITE_OK ? wait_all(worker, clock_after(seconds), &thread_error) : status;
}

/* ---- Issuing ---- */

/* The names of the fields that describe one buffer of a transfer, for use in messages. */
struct field_names {
  const char *buffer, *size, *lengths;
};

static pslite_status check_buffer(const char *call, const struct field_names *names,
                                  const void *buffer, size_t size, const uint64_t *lengths,
                                  size_t key_count, struct error *error) {
  if (UNLIKELY(size && !buffer))
    return FAIL(error, PSLITE_INVALID, "%s: `%s` is NULL, but `%s` is %zu", call, names->buffer,
                names->size, size);
  if (UNLIKELY(size > WIRE_MAX_VALUE_SIZE))
    return FAIL(error, PSLITE_INVALID, "%s: `%s` is %zu, beyond the limit of 16 TiB", call,
                names->size, size);
  if (lengths && !lengths_add_up(lengths, key_count, size))
    return FAIL(error, PSLITE_INVALID, "%s: the %zu `%s` don't add up to `%s`, %zu", call,
                key_count, names->lengths, names->size, size);
  if (!lengths && key_count != 1 && (key_count ? size % key_count : size))
    return FAIL(error, PSLITE_INVALID,
                "%s: `%s`, %zu, is no multiple of the %zu keys. Give `%s` for values that differ",
                call, names->size, size, key_count, names->lengths);
  return PSLITE_OK;
}

static pslite_status check_transfer(const char *call, unsigned operation,
                                    const pslite_transfer *transfer, bool has_ticket_or_callback,
                                    struct error *error) {
  static const struct field_names pushed = {"values", "values_size", "lengths"};
  static const struct field_names pulled = {"out", "out_size", "out_lengths"};
  size_t count = transfer->key_count;
  if (UNLIKELY(count && !transfer->keys))
    return FAIL(error, PSLITE_INVALID, "%s: `keys` is NULL, but `key_count` is %zu", call, count);
  if (UNLIKELY(count > WIRE_MAX_KEYS))
    return FAIL(error, PSLITE_LIMIT, "%s: a request has at most %zu keys, not %zu. Split it", call,
                WIRE_MAX_KEYS, count);
  if (UNLIKELY(!(transfer->deadline >= 0)))
    return FAIL(error, PSLITE_INVALID,
                "%s: `deadline` is %g, but must be seconds from now, or 0 for none", call,
                transfer->deadline);
  pslite_status status = PSLITE_OK;
  if (operation & PSLITE_PUSH)
    status = check_buffer(call, &pushed, transfer->values, transfer->values_size, transfer->lengths,
                          count, error);
  if (status != PSLITE_OK || !(operation & PSLITE_PULL))
    return status;
  if (UNLIKELY(operation == PSLITE_PULL && transfer->values && !transfer->out &&
               !has_ticket_or_callback))
    return FAIL(error, PSLITE_INVALID, "%s: a pull's buffer is `out`, not `values`", call);
  if (UNLIKELY(transfer->found_lengths && transfer->out_lengths))
    return FAIL(error, PSLITE_INVALID, "%s: give `out_lengths` or `found_lengths`, not both", call);
  return check_buffer(call, &pulled, transfer->out, transfer->out_size, transfer->out_lengths,
                      transfer->found_lengths ? 1 : count, error);
}

static bool has_few_unsent_calls(void *context) {
  return client_unsent_calls(context) <= MAX_UNSENT / 2;
}

/* Slows down a caller that issues requests faster than they can be sent. Callbacks are not made to
 * wait, because the library needs their threads. */
static void wait_for_unsent_calls(pslite_worker *worker) {
  pslite_node *node = worker->node;
  if (client_unsent_calls(node->worker) < MAX_UNSENT || transport_in_callback() ||
      executor_is_current(node->executor))
    return;
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  /* Nothing signals that calls have left, so the wait polls. It does not drive the transport,
   * because that would run callbacks inside the caller's push. */
  int64_t ask_at = interrupt_deadline(NEVER);
  while (
      !node_wait(node, false, has_few_unsent_calls, node->worker, clock_now() + 2 * MILLISECOND)) {
    if (clock_now() < ask_at)
      continue;
    if (interrupted())
      break;
    ask_at = interrupt_deadline(NEVER);
  }
  interrupt_end(&interrupt);
}

/* Every push and pull starts here. `call` is the name of the public function. */
static pslite_status issue(const char *call, pslite_worker *worker, unsigned operation,
                           const pslite_transfer *given, const struct routed_request *routed,
                           pslite_ticket **ticket, struct error *error) {
  if (ticket)
    *ticket = NULL;
  pslite_status status = check_worker(worker, call, error);
  if (UNLIKELY(status != PSLITE_OK))
    return status;
  if (UNLIKELY(!given))
    return FAIL(error, PSLITE_INVALID, "%s: the transfer is NULL", call);
  pslite_transfer resized;
  const pslite_transfer *transfer = given;
  if (UNLIKELY(given->struct_size != sizeof resized)) {
    status = sized_read(&resized, sizeof resized, given, "pslite_transfer", error);
    transfer = &resized;
  }
  if (status == PSLITE_OK)
    status = check_transfer(call, operation, transfer, ticket || transfer->callback, error);
  if (UNLIKELY(status != PSLITE_OK))
    return status;
  if (UNLIKELY(atomic_load(&worker->node->takes_no_requests)))
    return FAIL(error, PSLITE_FINISHED, "%s: this node has finished", call);
  if (UNLIKELY(atomic_load(&worker->in_flight) > MAX_UNSENT / worker->view->table->route_count))
    wait_for_unsent_calls(worker);
  status = routed ? worker_issue_routed(worker, operation, transfer, *routed, ticket, error)
                  : request_issue(worker, operation, transfer, ticket, error);
  return LIKELY(status == PSLITE_OK) ? status : FAIL(error, status, "%s: %s", call, error->text);
}

pslite_status worker_check_and_issue(pslite_worker *worker, unsigned operation,
                                     const pslite_transfer *transfer,
                                     const struct routed_request *routed, pslite_ticket **ticket,
                                     struct error *error) {
  const char *call = operation == PSLITE_PUSH   ? "pslite_push"
                     : operation == PSLITE_PULL ? "pslite_pull"
                                                : "pslite_push_pull";
  return issue(call, worker, operation, transfer, routed, ticket, error);
}

pslite_status pslite_push(pslite_worker *worker, const pslite_transfer *transfer,
                          pslite_ticket **ticket) {
  return issue(__func__, worker, PSLITE_PUSH, transfer, NULL, ticket, &thread_error);
}

pslite_status pslite_pull(pslite_worker *worker, const pslite_transfer *transfer,
                          pslite_ticket **ticket) {
  return issue(__func__, worker, PSLITE_PULL, transfer, NULL, ticket, &thread_error);
}

pslite_status pslite_push_pull(pslite_worker *worker, const pslite_transfer *transfer,
                               pslite_ticket **ticket) {
  return issue(__func__, worker, PSLITE_PUSH | PSLITE_PULL, transfer, NULL, ticket, &thread_error);
}
