/* pslite_save and pslite_load. A worker leads its saves and loads one after another, on a thread
 * that starts with the first of them.
 *
 * leader.c sends the steps of server/protocol.h. On a server, server/sessions.c receives them, and
 * server/steps.c hands each to save.c, commit.c or load.c. Those reach the state through the shard
 * operations of server/source.h, and the files through the folder format/. */
#include "pslite/command.h"
#include "pslite/compose.h"
#include "snapshot/items.h"

struct call_thread {
  struct node_part part;
  struct executor *executor;
};

/* It belongs to its ticket. */
struct snapshot_call {
  struct leader leader;
  struct task task;
  pslite_snapshot_options options; /* its strings are not valid */
  pslite_ticket *ticket;
  bool is_save;
  bool has_fixed_map;     /* every owner keeps its shards until the attempt ends */
  atomic_bool may_return; /* the servers have fixed their state, or never will */
};

static void let_caller_return(struct snapshot_call *call) {
  atomic_store(&call->may_return, true);
  wakeup_all(&call->leader.work.node->wakeup);
}

static pslite_status lead_save(struct snapshot_call *call, struct error *error) {
  struct leader *leader = &call->leader;
  pslite_status status = leader_run(leader, STEP_OPEN_SAVE, NULL, error);
  if (status == PSLITE_OK)
    status = leader_run(leader, STEP_BEGIN_SAVE, NULL, error);
  if (status != PSLITE_OK)
    return status;
  call->has_fixed_map = true;
  let_caller_return(call);
  status = leader_run(leader, STEP_WRITE, NULL, error);
  json_t *items = json_array();
  if (status == PSLITE_OK)
    status = items_join(leader, call->options.placement, items, error);
  if (status == PSLITE_OK)
    status = leader_run(leader, STEP_COMMIT, items, error);
  json_decref(items);
  return status;
}

static pslite_status lead_load(struct snapshot_call *call, struct error *error) {
  struct leader *leader = &call->leader;
  pslite_node *node = leader->work.node;
  pslite_status status = leader_run(leader, STEP_OPEN_LOAD, NULL, error);
  if (status != PSLITE_OK)
    return status;
  json_t *request = json_incref(leader->answers[first_owner(leader->work.map)].result);
  json_t *placements = json_object_get(request, "placements");
  status = items_choose_placements(&leader->work, call->options.placement, placements, error);
  if (status == PSLITE_OK)
    status = leader_run(leader, STEP_VERIFY, request, error);
  call->has_fixed_map = status == PSLITE_OK;
  if (status == PSLITE_OK)
    status = leader_run(leader, STEP_PREPARE, NULL, error);
  if (status == PSLITE_OK)
    status = items_declare_placements(node, placements, error);
  if (status == PSLITE_OK)
    status = leader_run(leader, STEP_REPLACE, NULL, error);
  json_decref(request);
  return status;
}

/* A move shows as STATUS_MOVED, or as the loss of a server that has been drained. */
static bool must_start_again(const struct snapshot_call *call, pslite_status status) {
  const struct work *work = &call->leader.work;
  bool has_old_map = cluster_shard_map(work->node->cluster)->epoch > work->epoch;
  bool may_have_left =
      status == PSLITE_PEER_LOST || status == PSLITE_FINISHED || status == PSLITE_INVALID;
  return status == STATUS_MOVED || (may_have_left && has_old_map && !call->has_fixed_map);
}

static void lead(struct task *task) {
  struct snapshot_call *call = CONTAINER_OF(task, struct snapshot_call, task);
  struct leader *leader = &call->leader;
  struct error error = {""};
  leader->report = progress_begin(&leader->work, call->is_save, &call->options);
  pslite_status status;
  while ((status = leader_begin(leader, &error)) == PSLITE_OK) {
    status = call->is_save ? lead_save(call, &error) : lead_load(call, &error);
    leader_end(leader);
    if (!must_start_again(call, status))
      break;
  }
  status = progress_end(&leader->report, status, &error);
  let_caller_return(call);
  (void)pslite_ticket_complete(call->ticket, status, error.text);
}

/* ---- The node's thread ---- */

static void stop_thread(struct node_part *part) {
  executor_drain(CONTAINER_OF(part, struct call_thread, part)->executor);
}

/* A callback may have started a load just as the node began to end. */
static void end_thread(void *executor) {
  executor_stop(executor);
}

static void destroy_thread(struct node_part *part) {
  struct call_thread *thread = CONTAINER_OF(part, struct call_thread, part);
  executor_destroy(thread->executor);
  free(thread);
}

static pslite_status find_thread(pslite_node *node, struct executor **found, struct error *error) {
  if (!node_find_part(node, destroy_thread)) {
    struct call_thread *thread = calloc(1, sizeof *thread);
    pslite_status status = thread ? executor_create("pslite-snapshot", &thread->executor, error)
                                  : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
    if (status == PSLITE_OK &&
        (status = pslite_at_end(node, end_thread, thread->executor)) != PSLITE_OK)
      executor_destroy(thread->executor);
    if (status != PSLITE_OK) {
      free(thread);
      return status;
    }
    thread->part = (struct node_part){.stop = stop_thread, .destroy = destroy_thread};
    node_adopt(node, &thread->part);
  }
  *found = CONTAINER_OF(node_find_part(node, destroy_thread), struct call_thread, part)->executor;
  return PSLITE_OK;
}

/* ---- The caller's thread ---- */

static void tell_program(void *context, pslite_ticket *ticket, pslite_status status) {
  const pslite_snapshot_options *options = &((struct snapshot_call *)context)->options;
  if (options->callback)
    options->callback(options->context, ticket, status);
}

static void cancel(void *context) {
  atomic_store(&((struct snapshot_call *)context)->leader.is_cancelled, true);
}

static bool may_return(void *context) {
  return atomic_load(&((struct snapshot_call *)context)->may_return);
}

/* After an interrupt the caller goes on, so the snapshot could have later pushes. */
static void await_fixed_state(struct snapshot_call *call) {
  pslite_node *node = call->leader.work.node;
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  if (!node_wait(node, false, may_return, call, NEVER))
    cancel(call);
  interrupt_end(&interrupt);
}

static pslite_status prepare(struct snapshot_call *call, const pslite_snapshot_options *given,
                             bool has_ticket, struct executor **executor, struct error *error) {
  pslite_node *node = call->leader.work.node;
  pslite_status status = work_read_options(&call->leader.work, given, &call->options, error);
  if (status != PSLITE_OK)
    return status;
  if (node_refuse_guest(node, "saving and loading", error))
    return PSLITE_INVALID;
  if (!node->worker || !pslite_count(node, PSLITE_SERVER))
    return FAIL(error, PSLITE_INVALID, "only a worker of a job that has servers can call this");
  if (!has_ticket && !call->options.callback)
    return FAIL(error, PSLITE_INVALID, "it needs a ticket or a callback, to report its outcome");
  if (atomic_load(&node->takes_no_requests))
    return FAIL(error, PSLITE_FINISHED, "this node has finished");
  if (call->is_save &&
      (status = node_check_wait(node, true, PSLITE_FOREVER, "it", error)) != PSLITE_OK)
    return status;
  if ((status = find_thread(node, executor, error)) != PSLITE_OK)
    return status;
  if (executor_is_current(*executor))
    return FAIL(error, PSLITE_DEADLOCK, "it was called from the `progress` of a save or a load");
  pslite_ticket_options options = {.struct_size = sizeof options,
                                   .flags = PSLITE_CALLBACK_THREAD,
                                   .callback = tell_program,
                                   .cancel = cancel,
                                   .destroy = free,
                                   .context = call};
  return pslite_ticket_open(node, &options, &call->ticket);
}

static pslite_status start(const char *name, pslite_node *node, bool is_save,
                           const pslite_snapshot_options *options, pslite_ticket **ticket) {
  struct error *error = &thread_error;
  if (ticket)
    *ticket = NULL;
  pslite_status status = node_check(node, name, error);
  if (status != PSLITE_OK)
    return status;
  struct snapshot_call *call = calloc(1, sizeof *call);
  if (!call)
    return FAIL(error, PSLITE_NO_MEMORY, "%s: out of memory", name);
  call->leader.work.node = node;
  call->is_save = is_save;
  call->task.run = lead;
  struct executor *executor = NULL;
  if ((status = prepare(call, options, ticket != NULL, &executor, error)) != PSLITE_OK) {
    free(call);
    return FAIL(error, status, "%s: %s", name, error->text);
  }
  pslite_ticket *handle = call->ticket;
  if (ticket)
    *ticket = handle;
  executor_post(executor, &call->task);
  if (is_save)
    await_fixed_state(call);
  if (!ticket)
    pslite_release(handle);
  return PSLITE_OK;
}

pslite_status pslite_save(pslite_node *node, const pslite_snapshot_options *options,
                          pslite_ticket **ticket) {
  return start(__func__, node, true, options, ticket);
}

pslite_status pslite_load(pslite_node *node, const pslite_snapshot_options *options,
                          pslite_ticket **ticket) {
  return start(__func__, node, false, options, ticket);
}
