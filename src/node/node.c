/* A node's life: starting, finishing and leaving. */
#include "node/node.h"

#include "base/await.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/trace.h"
#include "net/local.h"
#include "node/commands.h"
#include "node/embedded.h"
#include "node/members.h"
#include "node/transport_feed.h"
#include "pslite/memory.h"
#include "transport/transport.h"
#include "transport/wire.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(JOB_SECRET_SIZE == WIRE_SECRET_SIZE, "the links prove the job's secret");

/* For conditions that raise no wakeup. */
#define POLL_TIME (50 * MILLISECOND)

pslite_status node_refuse_call(const pslite_node *node, const char *call, struct error *error) {
  if (!node)
    return FAIL(error, PSLITE_INVALID, "%s: the node is NULL", call);
  return FAIL(error, PSLITE_FORKED,
              "%s: the node belongs to the process that this one was forked from. Use it only "
              "there, or start a node of this process's own",
              call);
}

void node_begin_blocking(const pslite_node *node, struct interrupt *interrupt) {
  *interrupt =
      (struct interrupt){.ask = node->options.interrupted, .context = node->options.context};
  interrupt_begin(interrupt);
}

pslite_status node_end_blocking(struct interrupt *interrupt, pslite_status status, const char *call,
                                struct error *error) {
  interrupt_end(interrupt);
  return interrupt->has_come ? FAIL(error, PSLITE_CANCELLED,
                                    "%s was interrupted, and this node has left the job", call)
                             : status;
}

void node_adopt(pslite_node *node, struct node_part *part) {
  part->next = atomic_load(&node->parts);
  while (!atomic_compare_exchange_weak(&node->parts, &part->next, part)) {
  }
}

static void each_transport(pslite_node *node, void (*act)(struct transport *transport)) {
  if (node->worker)
    act(node->worker);
  if (node->server)
    act(node->server);
}

/* ---- The control plane's events ---- */

static void on_cut(void *context, const struct cut *cut) {
  pslite_node *node = context;
  transport_feed_cut(cut->role == PSLITE_SERVER ? node->worker : node->server, cut);
}

static void on_command(void *context, const struct control_message *command) {
  commands_on_command(((pslite_node *)context)->commands, command);
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  commands_on_reply(((pslite_node *)context)->commands, reply, last);
}

static void on_tick(void *context) {
  pslite_node *node = context;
  each_transport(node, transport_tick);
  int64_t now = clock_now();
  meter_tick(node, now);
  if (now - node->trimmed_at >= SECOND) {
    node->trimmed_at = now;
    memory_trim(node->memory);
  }
}

static void on_report(void *context, struct control_report *report) {
  meter_report(context, report);
}

static const struct control_events events = {
    .cut = on_cut, .command = on_command, .reply = on_reply, .tick = on_tick, .report = on_report};

/* ---- Ending ---- */

struct farewell {
  struct farewell *next;
  void (*function)(void *context);
  void *context;
};

pslite_status pslite_at_end(pslite_node *node, void (*function)(void *context), void *context) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!function)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_at_end: `function` is NULL");
  struct farewell *farewell = malloc(sizeof *farewell);
  if (!farewell)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_at_end: out of memory");
  *farewell = (struct farewell){atomic_load(&node->farewells), function, context};
  while (!atomic_compare_exchange_weak(&node->farewells, &farewell->next, farewell)) {
  }
  return PSLITE_OK;
}

static void say_farewells(pslite_node *node) {
  for (struct farewell *farewell = atomic_load(&node->farewells), *next; farewell;
       farewell = next) {
    next = farewell->next;
    farewell->function(farewell->context);
    free(farewell);
  }
}

static void drop_memory(pslite_node *node) {
  if (atomic_fetch_sub(&node->holds, 1) > 1)
    return;
  if (node->memory)
    memory_destroy(node->memory);
  if (node->log)
    log_destroy(node->log);
  if (node->is_ours)
    munmap((void *)node->is_ours, 1);
  free(node);
}

pslite_status pslite_hold_memory(pslite_node *node) {
  pslite_status status = node_check(node, __func__, &thread_error);
  if (status == PSLITE_OK)
    atomic_fetch_add(&node->holds, 1);
  return status;
}

void pslite_drop_memory(pslite_node *node) {
  if (node && *node->is_ours)
    drop_memory(node);
}

/* Callbacks and handlers that are under way may still answer and release, so the executors are
 * drained between the steps, and nothing is freed before every thread has ended. */
static void destroy(pslite_node *node, const char *reason) {
  char kept[ERROR_CAPACITY]; /* `reason` may be this thread's own message */
  (void)snprintf(kept, sizeof kept, "%s", reason ? reason : "");
  atomic_store(&node->takes_no_requests, true);
  if (node->control)
    control_stop(node->control, reason);
  if (node->commands)
    commands_stop(node->commands);
  each_transport(node, transport_close);
  if (node->news)
    executor_drain(node->news);
  if (node->executor)
    executor_drain(node->executor);
  each_transport(node, transport_stop);
  executor_destroy(node->news);
  executor_destroy(node->executor);
  say_farewells(node);

  commands_destroy(node->commands);
  for (struct node_part *part = atomic_load(&node->parts), *next; part; part = next) {
    next = part->next;
    part->destroy(part);
  }
  each_transport(node, transport_destroy);
  trace_close(node->trace);
  vans_destroy(node->vans);
  control_close(node->control);
  embedded_end(node->embedded, node->has_departed, kept);
  cluster_destroy(node->cluster);
  if (node->log)
    log_flush(node->log);
  explicit_bzero(node->settings.token, sizeof node->settings.token);
  drop_memory(node);
}

/* Frees the node, and returns `*outcome` with its message. */
static pslite_status end_with(pslite_node *node, struct failure *outcome, const char *reason,
                              struct error *error) {
  destroy(node, reason);
  pslite_status status = failure_report(outcome, error);
  failure_clear(outcome);
  return status;
}

static void note(struct failure *outcome, pslite_status status) {
  if (status != PSLITE_OK)
    failure_record(outcome, status, pslite_last_error());
}

/* A callback of one worker may issue requests on another. */
static void finish_parts(pslite_node *node, struct failure *outcome) {
  bool idle = false;
  while (!idle) {
    for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
      if (part->finish)
        note(outcome, part->finish(part, &thread_error));
    idle = true;
    for (struct node_part *part = atomic_load(&node->parts); part; part = part->next)
      idle &= !part->is_idle || part->is_idle(part);
    idle = idle || interrupted();
  }
}

static bool is_deserted(void *context) {
  return transport_is_deserted(context);
}

static pslite_status check_end(pslite_node *node, const char *call, struct error *error) {
  pslite_status status = node_check(node, call, error);
  if (status == PSLITE_OK && node->news && executor_is_current(node->news))
    return FAIL(error, PSLITE_DEADLOCK,
                "%s was called from `worker_changed` or `server_changed`, whose thread it must "
                "end. Call it on a thread of your own",
                call);
  return status == PSLITE_OK ? node_check_wait(node, true, PSLITE_FOREVER, call, error) : status;
}

/* Without the scheduler, a server learns from its links when its workers are done. */
static void await_others(pslite_node *node, int64_t deadline, struct failure *outcome) {
  pslite_status status = control_finish(node->control, deadline, &thread_error);
  node->has_departed = status == PSLITE_PENDING;
  if (node->has_departed)
    control_depart(node->control);
  else
    note(outcome, status);
  if (node->server && cluster_is_gone(node->cluster, PSLITE_SCHEDULER, 0, 0))
    while (!wakeup_await(&node->wakeup, is_deserted, node->server, clock_now() + POLL_TIME) &&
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
  note(&outcome, commands_finish(node->commands, error));
  finish_parts(node, &outcome);
  atomic_store(&node->takes_no_requests, true);
  finish_parts(node, &outcome);
  if (interrupt.has_come)
    control_stop(node->control, "it was interrupted");
  else if (node->worker)
    transport_finish(node->worker);
  await_others(node, clock_after(seconds), &outcome);
  note(&outcome, cluster_check(node->cluster, PSLITE_SERVER | PSLITE_WORKER, error));
  return node_end_blocking(&interrupt, end_with(node, &outcome, NULL, error), call, error);
}

pslite_status pslite_finish(pslite_node *node) {
  return finish(node, PSLITE_FOREVER, __func__, &thread_error);
}

pslite_status pslite_finish_within(pslite_node *node, double seconds) {
  return finish(node, seconds, __func__, &thread_error);
}

pslite_status pslite_leave(pslite_node *node, const char *reason) {
  pslite_status status = check_end(node, __func__, &thread_error);
  if (status == PSLITE_OK)
    destroy(node, reason);
  return status;
}

/* ---- Starting ---- */

static pslite_status mark_as_ours(pslite_node *node, struct error *error) {
  bool *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED)
    return FAIL_ERRNO(error, errno, "cannot map a page for the node");
  *page = true;
  node->is_ours = page;
  if (madvise(page, 1, MADV_WIPEONFORK) != 0)
    log_write(node->log, PSLITE_LOG_INFO, "a call from a forked child will not be noticed: %s",
              errno_text(errno).text);
  return PSLITE_OK;
}

static void set_name(pslite_node *node) {
  unsigned roles = node->settings.roles;
  bool joint = roles == (PSLITE_SERVER | PSLITE_WORKER);
  char name[64];
  (void)snprintf(name, sizeof name, "%s", joint ? "joint" : role_name(roles));
  if (node->job && roles != PSLITE_SCHEDULER)
    text_append(name, sizeof name, " %d", pslite_rank(node, joint ? PSLITE_WORKER : roles));
  log_set_name(node->log, name);
}

/* What can be done without the network. */
static pslite_status prepare(pslite_node *node, struct error *error) {
  const pslite_options *options = &node->options;
  if (options->flags & ~(uint32_t)PSLITE_IGNORE_ENVIRONMENT)
    return FAIL(error, PSLITE_INVALID, "pslite_start: `flags` has unknown bits");
  node->log = log_create(options->log, options->context);
  if (!node->log)
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_start: out of memory");
  const char *const *environment =
      options->flags & PSLITE_IGNORE_ENVIRONMENT ? NULL : (const char *const *)environ;
  pslite_status status =
      settings_read(&node->settings, options->settings, environment, node->log, error);
  if (status == PSLITE_OK)
    status = settings_find_token(&node->settings, node->log, error);
  if (status != PSLITE_OK)
    return status;
  set_name(node);
  if (node->settings.roles != PSLITE_SCHEDULER)
    node->trace = trace_open(node->settings.trace, node->log);
  status = mark_as_ours(node, error);
  if (status == PSLITE_OK)
    status = memory_create(&node->settings, node->log, &node->memory, error);
  if (status == PSLITE_OK)
    status =
        vans_create(&node->settings, &node->hosts, node->log, node->memory, &node->vans, error);
  if (status == PSLITE_OK)
    status = executor_create("pslite-callback", &node->executor, error);
  if (status == PSLITE_OK && node->settings.roles != PSLITE_SCHEDULER)
    status = executor_create("pslite-news", &node->news, error);
  if (status == PSLITE_OK)
    status = cluster_create(&node->settings, &node->hosts, members_observer(node), &node->cluster,
                            error);
  return status == PSLITE_OK ? commands_create(node, &node->commands, error) : status;
}

static pslite_status make_transport(pslite_node *node, unsigned role, struct transport **made,
                                    struct error *error) {
  struct transport_config config = {.role = role,
                                    .settings = &node->settings,
                                    .log = node->log,
                                    .trace = node->trace,
                                    .memory = node->memory,
                                    .vans = node->vans,
                                    .executor = node->executor,
                                    .wakeup = &node->wakeup,
                                    .node = node,
                                    .hosts = &node->hosts};
  transport_feed_configure(&config);
  return node->settings.roles & role ? transport_create(&config, made, error) : PSLITE_OK;
}

static const char *message_of(const struct failure *failure) {
  if (failure->status == PSLITE_OK)
    return NULL;
  return failure->message ? failure->message : pslite_status_name(failure->status);
}

/* Until a scheduler on this host listens, the kernel may give its port to one of this node's
 * listeners or connections. Returns a descriptor to close once the node has joined, or -1. */
static int keep_off_schedulers_port(const pslite_node *node) {
  const char *host = node->hosts.scheduler;
  int port = node->settings.scheduler_port, holder = -1;
  if (node->settings.roles != PSLITE_SCHEDULER &&
      (embedded_descriptors(&node->settings) || net_is_local(host)))
    (void)net_hold_port(net_any_address(), &port, &holder);
  return holder;
}

/* A node that can't run still tells the scheduler, so that the others don't wait for it. */
static void join(pslite_node *node, int64_t deadline, struct failure *outcome) {
  int holder = keep_off_schedulers_port(node);
  /* A server listens before its scheduler does, so that its descriptors are counted alike each
   * time. */
  vans_leave_descriptors(node->vans, embedded_descriptors(&node->settings));
  note(outcome, make_transport(node, PSLITE_SERVER, &node->server, &thread_error));
  vans_leave_descriptors(node->vans, 0);
  if (outcome->status == PSLITE_OK)
    note(outcome, make_transport(node, PSLITE_WORKER, &node->worker, &thread_error));
  struct control_config config = {.settings = &node->settings,
                                  .hosts = &node->hosts,
                                  .log = node->log,
                                  .cluster = node->cluster,
                                  .events = &events,
                                  .context = node,
                                  .start_deadline = deadline};
  pslite_status status = embedded_start(node, deadline, &node->embedded, &thread_error);
  if (status == PSLITE_OK)
    status = control_open(&config, &node->control, &thread_error);
  if (status == PSLITE_OK)
    status = control_join(node->control, node->server ? transport_addresses(node->server) : "",
                          message_of(outcome), &node->job, &thread_error);
  note(outcome, status);
  if (holder >= 0)
    close(holder);
}

static bool is_linked(void *context) {
  return transport_linked(context, &thread_error) != PSLITE_PENDING;
}

static pslite_status make_links(pslite_node *node, int64_t deadline, struct error *error) {
  const struct control_job *job = node->job;
  pslite_status status = PSLITE_OK;
  trace_start(node->trace, job->self.server_rank, job->self.worker_rank,
              job->self.incarnation == 0);
  if (node->server)
    status = transport_start(node->server, job->self.server_rank, job->self.incarnation,
                             job->secret, error);
  if (status == PSLITE_OK && node->worker)
    status = transport_start(node->worker, job->self.worker_rank, job->self.incarnation,
                             job->secret, error);
  if (status != PSLITE_OK || !node->worker)
    return status;
  while (!wakeup_await(&node->wakeup, is_linked, node->worker, clock_now() + POLL_TIME)) {
    status = control_start_failure(node->control, error);
    if (status != PSLITE_OK)
      return status;
    if (interrupted())
      return FAIL(error, PSLITE_CANCELLED, "it was interrupted");
    if (clock_now() >= deadline)
      return FAIL(error, PSLITE_TIMED_OUT,
                  "the links to the servers were not all made within %s (PSLITE_START_TIMEOUT). "
                  "Check that the servers' data ports can be reached from this host",
                  duration_text(node->settings.start_timeout).text);
  }
  return transport_linked(node->worker, error);
}

/* Adds to the failure of make_links, if a server without a link listens only on loopback while
 * this worker is on another host. */
static void explain_missing_links(pslite_node *node, struct error *error) {
  if (!node->worker || net_is_local(node->hosts.scheduler))
    return;
  for (int rank = 0; rank < node->settings.server_count; rank++) {
    struct member server = cluster_member(node->cluster, PSLITE_SERVER, rank);
    if (transport_van(node->worker, rank) || !net_is_loopback(server.host))
      continue;
    error_set(error,
              "server %d listens only on loopback, at %s, so no other host can reach it.\n"
              "  Give that server a DMLC_PS_ROOT_URI or a DMLC_NODE_HOST that other hosts can "
              "reach.\n  The failure was: %s",
              rank, server.host, error->text);
    return;
  }
}

static void start(pslite_node *node, struct failure *outcome) {
  note(outcome, prepare(node, &thread_error));
  if (outcome->status != PSLITE_OK)
    return;
  int64_t deadline = clock_now() + node->settings.start_timeout;
  note(outcome, net_find_hosts(&node->settings, node->log, deadline, &node->hosts, &thread_error));
  if (outcome->status == PSLITE_OK)
    join(node, deadline, outcome);
  if (outcome->status != PSLITE_OK)
    return;
  set_name(node);
  pslite_status status = make_links(node, deadline, &thread_error);
  if (status != PSLITE_OK)
    explain_missing_links(node, &thread_error);
  note(outcome, status);
  note(outcome, control_ready(node->control, message_of(outcome), &thread_error));
}

pslite_status pslite_start(const pslite_options *options, pslite_node **started) {
  if (!started)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_start: `node` is NULL");
  *started = NULL;
  pslite_node *node = calloc(1, sizeof *node);
  if (!node)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_start: out of memory");
  node->holds = 1;
  struct failure outcome = {0};
  note(&outcome,
       sized_read(&node->options, sizeof node->options, options, "pslite_options", &thread_error));
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  if (outcome.status == PSLITE_OK)
    start(node, &outcome);
  if (interrupt.has_come)
    note(&outcome, FAIL(&thread_error, PSLITE_CANCELLED, "it was interrupted"));
  pslite_status status = PSLITE_OK;
  if (outcome.status == PSLITE_OK)
    *started = node;
  else
    status = end_with(node, &outcome, message_of(&outcome), &thread_error);
  return node_end_blocking(&interrupt, status, __func__, &thread_error);
}
