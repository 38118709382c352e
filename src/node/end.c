#include "node/end.h"

#include "base/await.h"
#include "base/trace.h"
#include "node/command_receiver.h"
#include "node/command_sender.h"
#include "node/embedded.h"
#include "node/shard_keeping.h"
#include "pslite/compose.h"
#include "pslite/memory.h"
#include "transport/server/server.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A function that was registered with pslite_at_end. */
struct end_callback {
  struct end_callback *next;
  void (*function)(void *context);
  void *context;
};

pslite_status pslite_at_end(pslite_node *node, void (*function)(void *context), void *context) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!function)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_at_end: `function` is NULL");
  struct end_callback *callback = malloc(sizeof *callback);
  if (!callback)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_at_end: out of memory");
  *callback = (struct end_callback){atomic_load(&node->end_callbacks), function, context};
  while (!atomic_compare_exchange_weak(&node->end_callbacks, &callback->next, callback)) {
  }
  return PSLITE_OK;
}

static void run_end_callbacks(pslite_node *node) {
  for (struct end_callback *callback = atomic_load(&node->end_callbacks), *next; callback;
       callback = next) {
    next = callback->next;
    callback->function(callback->context);
    free(callback);
  }
}

/* The node's struct, its memory and its log live until the last hold is dropped. */
static void drop_memory(pslite_node *node) {
  if (atomic_fetch_sub(&node->holds, 1) > 1)
    return;
  if (node->memory)
    memory_destroy(node->memory);
  if (node->log)
    log_destroy(node->log);
  if (node->fork_marker)
    munmap((void *)node->fork_marker, 1);
  free(node);
}

pslite_status pslite_hold_memory(pslite_node *node) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status == PSLITE_OK)
    atomic_fetch_add(&node->holds, 1);
  return status;
}

void pslite_drop_memory(pslite_node *node) {
  if (node && *node->fork_marker)
    drop_memory(node);
}

/* Callbacks and handlers that are running may still answer requests and release tickets. The
 * executors are therefore drained between the steps, and nothing is freed until every thread has
 * ended. */
void node_destroy(pslite_node *node, const char *reason) {
  atomic_store(&node->takes_no_requests, true);
  if (node->control)
    control_stop(node->control, reason);
  if (node->command_sender)
    command_sender_stop(node->command_sender);
  shard_keeping_stop(node);
  for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
    if (part->stop)
      part->stop(part);
  node_each_transport(node, transport_close);
  shard_keeping_close(node);
  if (node->peer_executor)
    executor_drain(node->peer_executor);
  if (node->executor)
    executor_drain(node->executor);
  node_each_transport(node, transport_stop);
  shard_keeping_stop_links(node);
  executor_stop(node->peer_executor);
  executor_stop(node->executor);
  run_end_callbacks(node); /* a lent thread may be inside the library until these have returned */

  executor_destroy(node->peer_executor);
  executor_destroy(node->executor);
  command_sender_destroy(node->command_sender);
  command_receiver_destroy(node->command_receiver);
  for (struct node_part *part = atomic_load(&node->parts), *next; part; part = next) {
    next = part->next;
    part->destroy(part);
  }
  node_each_transport(node, transport_destroy);
  shard_keeping_destroy(node);
  trace_close(node->trace);
  vans_destroy(node->vans);
  control_close(node->control);
  embedded_end(node->embedded, node->has_departed, reason ? reason : "");
  cluster_destroy(node->cluster);
  if (node->log)
    log_flush(node->log);
  explicit_bzero(node->settings.token, sizeof node->settings.token);
  drop_memory(node);
}

/* Waits until all parts are idle at once. One pass is not enough, because a callback of one
 * pslite_worker may start requests on another. */
static void finish_parts(pslite_node *node, struct failure *outcome) {
  struct error error = {0};
  bool idle = false;
  while (!idle) {
    for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
      if (part->finish)
        failure_record(outcome, part->finish(part, &error), error.text);
    idle = true;
    for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
      idle &= !part->is_idle || part->is_idle(part);
    idle = idle || interrupted();
  }
}

static bool has_no_workers(void *context) {
  return server_has_no_workers(context);
}

static pslite_status check_end(pslite_node *node, const char *call, struct error *error) {
  pslite_status status = node_check(node, call, error);
  if (status == PSLITE_OK && node->peer_executor && executor_is_current(node->peer_executor))
    return FAIL(error, PSLITE_DEADLOCK,
                "%s was called from `worker_changed` or `server_changed`, whose thread it must "
                "end. Call it on a thread of your own",
                call);
  return status == PSLITE_OK ? node_check_wait(node, true, PSLITE_FOREVER, call, error) : status;
}

/* Waits for the other nodes to finish. If the scheduler is gone, a server learns from its links
 * when its workers have finished. */
static void await_others(pslite_node *node, int64_t deadline, struct failure *outcome) {
  struct error error = {0};
  pslite_status status = control_finish(node->control, deadline, &error);
  node->has_departed = status == PSLITE_PENDING;
  if (node->has_departed)
    control_depart(node->control);
  else
    failure_record(outcome, status, error.text);
  if (node->server && !control_is_drained(node->control) &&
      cluster_is_gone(node->cluster, PSLITE_SCHEDULER, 0, 0))
    while (
        !wakeup_await(&node->wakeup, has_no_workers, node->server, clock_now() + NODE_POLL_TIME) &&
        !interrupted() && clock_now() < deadline) {
    }
}

static pslite_status finish(pslite_node *node, double seconds, const char *call,
                            struct error *error) {
  pslite_status status = check_end(node, call, error);
  if (status != PSLITE_OK)
    return status;
  struct failure outcome = {0};
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  if (node->server)
    transport_finish(node->server);
  finish_parts(node, &outcome);
  command_receiver_finish(node->command_receiver);
  failure_record(&outcome, command_sender_finish(node->command_sender, error), error->text);
  finish_parts(node, &outcome);
  atomic_store(&node->takes_no_requests, true);
  finish_parts(node, &outcome);
  if (interrupt.has_come)
    control_stop(node->control, "it was interrupted");
  else if (node->worker)
    transport_finish(node->worker);
  if (node->settings.is_guest) {
    control_depart(node->control);
  } else {
    await_others(node, clock_after(seconds), &outcome);
    if (!control_is_drained(node->control))
      failure_record(&outcome, cluster_check(node->cluster, JOINT_ROLES, error), error->text);
  }
  node_destroy(node, NULL);
  status = failure_report(&outcome, error);
  failure_clear(&outcome);
  return node_end_blocking(&interrupt, status, call, error);
}

pslite_status pslite_finish(pslite_node *node) {
  return finish(node, PSLITE_FOREVER, __func__, &thread_error);
}

pslite_status pslite_finish_within(pslite_node *node, double seconds) {
  return finish(node, seconds, __func__, &thread_error);
}

pslite_status pslite_leave(pslite_node *node, const char *reason) {
  pslite_status status = check_end(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  /* The caller may pass pslite_last_error(), which a callback can overwrite while the node ends. */
  char copy[ERROR_CAPACITY];
  (void)snprintf(copy, sizeof copy, "%s", reason ? reason : "");
  node_destroy(node, copy);
  return PSLITE_OK;
}

void pslite_resign(pslite_node *node, const char *reason) {
  if (node_check(node, __func__, &thread_error) == PSLITE_OK)
    control_resign(node->control, reason ? reason : "");
}
