/* pslite_start and pslite_connect: each reads the settings, builds the node's parts, joins the job
 * and makes the links. */
#include "base/await.h"
#include "base/sized.h"
#include "base/text.h"
#include "base/trace.h"
#include "net/local.h"
#include "node/command_receiver.h"
#include "node/command_sender.h"
#include "node/embedded.h"
#include "node/end.h"
#include "node/events.h"
#include "node/shard_keeping.h"
#include "node/transports.h"
#include "transport/client/client.h"
#include "transport/server/server.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert(JOB_SECRET_SIZE == WIRE_SECRET_SIZE, "the links prove the job's secret");

/* Maps the page by which node_check notices a call from a forked child. */
static pslite_status map_fork_marker(pslite_node *node, struct error *error) {
  bool *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED)
    return FAIL_ERRNO(error, errno, "cannot map a page for the node");
  *page = true;
  node->fork_marker = page;
  if (madvise(page, 1, MADV_WIPEONFORK) != 0)
    log_write(node->log, PSLITE_LOG_INFO, "a call from a forked child will not be noticed: %s",
              errno_text(errno).text);
  return PSLITE_OK;
}

static void set_name(pslite_node *node) {
  unsigned roles = pslite_roles(node);
  bool joint = roles == JOINT_ROLES;
  char name[64];
  (void)snprintf(name, sizeof name, "%s", joint ? "joint" : role_name(roles));
  if (node->job && roles != PSLITE_SCHEDULER)
    text_append(name, sizeof name, " %d", pslite_rank(node, joint ? PSLITE_WORKER : roles));
  log_set_name(node->log, name);
}

static const char *name_of_call(bool is_guest) {
  return is_guest ? "pslite_connect" : "pslite_start";
}

/* Does the part of the start that needs no network. */
static pslite_status prepare(pslite_node *node, bool is_guest, struct error *error) {
  const pslite_options *options = &node->options;
  if (options->flags & ~(uint32_t)PSLITE_IGNORE_ENVIRONMENT)
    return FAIL(error, PSLITE_INVALID, "%s: `flags` has unknown bits", name_of_call(is_guest));
  node->log = log_create(options->log, options->context);
  if (!node->log)
    return FAIL(error, PSLITE_NO_MEMORY, "%s: out of memory", name_of_call(is_guest));
  const char *const *environment =
      options->flags & PSLITE_IGNORE_ENVIRONMENT ? NULL : (const char *const *)environ;
  pslite_status status = (is_guest ? settings_read_guest : settings_read)(
      &node->settings, options->settings, environment, node->log, error);
  if (status == PSLITE_OK)
    status = settings_find_token(&node->settings, node->log, error);
  if (status != PSLITE_OK)
    return status;
  set_name(node);
  if (node->settings.roles != PSLITE_SCHEDULER)
    node->trace = trace_open(node->settings.trace, node->log);
  status = map_fork_marker(node, error);
  if (status == PSLITE_OK)
    status = memory_create(&node->settings, node->log, &node->memory, error);
  if (status == PSLITE_OK && !settings_lack_counts(&node->settings))
    status = transports_choose_vans(node, error);
  if (status == PSLITE_OK)
    status = executor_create("pslite-callback", &node->executor, error);
  if (status == PSLITE_OK && node->settings.roles != PSLITE_SCHEDULER)
    status = executor_create("pslite-peers", &node->peer_executor, error);
  if (status == PSLITE_OK)
    status = cluster_create(&node->settings, &node->hosts,
                            (struct cluster_observer){node_on_member_change, node}, &node->cluster,
                            error);
  if (status == PSLITE_OK)
    status = command_sender_create(node, &node->command_sender, error);
  if (status == PSLITE_OK)
    status = command_receiver_create(node, &node->command_receiver, error);
  return status;
}

/* Until a scheduler on this host listens, the kernel may give its port to one of this node's own
 * sockets. This prevents that. It returns a descriptor to close once the node has joined, or -1. */
static int reserve_scheduler_port(const pslite_node *node) {
  const char *host = node->hosts.scheduler;
  int port = node->settings.scheduler_port, holder = -1;
  if (node->settings.roles != PSLITE_SCHEDULER &&
      (embedded_descriptors(&node->settings) || net_is_local(host)))
    (void)net_hold_port(net_any_address(), &port, &holder);
  return holder;
}

/* `failure` is as for control_join. */
static pslite_status join_scheduler(pslite_node *node, int64_t deadline, const char *failure,
                                    struct error *error) {
  const struct control_config config = {.settings = &node->settings,
                                        .hosts = &node->hosts,
                                        .log = node->log,
                                        .cluster = node->cluster,
                                        .events = &node_control_events,
                                        .context = node,
                                        .start_deadline = deadline};
  pslite_status status = embedded_start(node, deadline, &node->embedded, error);
  if (status == PSLITE_OK)
    status = control_open(&config, &node->control, error);
  if (status == PSLITE_OK)
    status = control_join(node->control, node->server ? server_addresses(node->server) : "",
                          failure, &node->job, error);
  return status;
}

/* A node that cannot make its transports still tells the scheduler, so that the other nodes do not
 * wait for it. It returns its own failure, whatever the scheduler answers. */
static pslite_status join(pslite_node *node, int64_t deadline, struct error *error) {
  int holder = reserve_scheduler_port(node);
  pslite_status status =
      settings_lack_counts(&node->settings) ? PSLITE_OK : transports_create(node, error);
  struct error ignored = {0};
  if (status == PSLITE_OK)
    status = join_scheduler(node, deadline, NULL, error);
  else
    (void)join_scheduler(node, deadline, error->text, &ignored);
  if (holder >= 0)
    close(holder);
  return status;
}

static bool is_linked(void *context) {
  struct error ignored = {0};
  return client_check_links(context, &ignored) != PSLITE_PENDING;
}

static pslite_status make_links(pslite_node *node, int64_t deadline, struct error *error) {
  const struct control_job *job = node->job;
  pslite_status status = PSLITE_OK;
  bool is_guest = node->settings.is_guest;
  trace_start(node->trace, job->self.server_rank,
              pslite_rank(node, is_guest ? PSLITE_GUEST : PSLITE_WORKER),
              job->self.incarnation == 0 && !node->settings.joins);
  if (node->server)
    status = keeper_start(node->keeper, job->self.server_rank, error);
  if (status == PSLITE_OK && node->server)
    status = transport_start(node->server, job->self.server_rank, job->self.incarnation,
                             job->secret, error);
  if (status == PSLITE_OK && node->worker)
    status = transport_start(node->worker, is_guest ? job->self.guest_slot : job->self.worker_rank,
                             job->self.incarnation, job->secret, error);
  if (status != PSLITE_OK || !node->worker)
    return status;
  while (!wakeup_await(&node->wakeup, is_linked, node->worker, clock_now() + NODE_POLL_TIME)) {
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
  return client_check_links(node->worker, error);
}

/* Adds to the failure of make_links, if a server without a link listens only on loopback while
 * this worker is on another host. */
static void explain_missing_links(pslite_node *node, struct error *error) {
  if (!node->worker || net_is_local(node->hosts.scheduler))
    return;
  for (int rank = 0; rank < node->settings.server_count; rank++) {
    struct member server = cluster_member(node->cluster, PSLITE_SERVER, rank);
    if (transport_van(node->worker, PSLITE_SERVER, rank) || !net_is_loopback(server.host))
      continue;
    error_set(error,
              "server %d listens only on loopback, at %s, so no other host can reach it.\n"
              "  Give that server a DMLC_PS_ROOT_URI or a DMLC_NODE_HOST that other hosts can "
              "reach.\n  The failure was: %s",
              rank, server.host, error->text);
    return;
  }
}

static pslite_status start(pslite_node *node, bool is_guest, struct error *error) {
  pslite_status status = prepare(node, is_guest, error);
  if (status != PSLITE_OK)
    return status;
  int64_t deadline = clock_now() + node->settings.start_timeout;
  status = net_find_hosts(&node->settings, node->log, deadline, &node->hosts, error);
  if (status == PSLITE_OK)
    status = join(node, deadline, error);
  if (status != PSLITE_OK)
    return status;
  set_name(node);
  status = make_links(node, deadline, error);
  if (status == PSLITE_OK)
    return control_ready(node->control, NULL, error);
  explain_missing_links(node, error);
  struct error ignored = {0};
  (void)control_ready(node->control, error->text, &ignored);
  return status;
}

static pslite_status create(const pslite_options *options, bool is_guest, pslite_node **started) {
  const char *call = name_of_call(is_guest);
  if (!started)
    return FAIL(&thread_error, PSLITE_INVALID, "%s: `node` is NULL", call);
  *started = NULL;
  pslite_node *node = calloc(1, sizeof *node);
  if (!node)
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "%s: out of memory", call);
  node->holds = 1;
  /* The program's log function may change this thread's message, so the failure is kept apart. */
  struct error error = {0};
  pslite_status status =
      sized_read(&node->options, sizeof node->options, options, "pslite_options", &error);
  struct interrupt interrupt;
  node_begin_blocking(node, &interrupt);
  if (status == PSLITE_OK)
    status = start(node, is_guest, &error);
  if (status == PSLITE_OK && interrupt.has_come)
    status = FAIL(&error, PSLITE_CANCELLED, "it was interrupted");
  if (status == PSLITE_OK) {
    *started = node;
  } else {
    node_destroy(node, error.text);
    error_set(&thread_error, "%s", error.text);
  }
  return node_end_blocking(&interrupt, status, call, &thread_error);
}

pslite_status pslite_start(const pslite_options *options, pslite_node **node) {
  return create(options, false, node);
}

pslite_status pslite_connect(const pslite_options *options, pslite_node **node) {
  return create(options, true, node);
}
