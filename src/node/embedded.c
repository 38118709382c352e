#include "node/embedded.h"

#include "base/text.h"
#include "net/local.h"

#include <stdlib.h>
#include <string.h>

/* The descriptors of the scheduler's sockets and spare connections, and of the node's own control
 * plane. */
#define OWN_DESCRIPTORS 28

struct embedded {
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct cluster *cluster;
  struct control *control;
  const struct control_job *job;
  pthread_t thread;
  bool has_thread;
};

/* No program sees this scheduler's failures. When it runs out of memory it leaves the job, because
 * the nodes would otherwise wait for it. */
static void resign_without_memory(struct embedded *embedded, pslite_status status) {
  if (status == PSLITE_NO_MEMORY)
    control_resign(embedded->control, "it ran out of memory");
}

static void on_command(void *context, const struct control_message *command) {
  static const char text[] = "the scheduler runs inside worker 0 (PSLITE_EMBED_SCHEDULER), and has "
                             "no handler. Send the command to a server or a worker";
  struct embedded *embedded = context;
  const struct control_message reply = {
      .id = command->id, .status = PSLITE_REJECTED, .body = text, .body_size = sizeof text - 1};
  struct error ignored = {0};
  resign_without_memory(embedded, control_reply(embedded->control, &reply, &ignored));
}

/* This scheduler sends no command, so it needs no `reply` event. */
static const struct control_events events = {.command = on_command};

static void *run(void *context) {
  struct embedded *embedded = context;
  struct error ignored = {0};
  pslite_status status = control_join(embedded->control, "", NULL, &embedded->job, &ignored);
  if (status == PSLITE_OK)
    status = control_ready(embedded->control, NULL, &ignored);
  if (status == PSLITE_OK)
    status = control_finish(embedded->control, NEVER, &ignored);
  resign_without_memory(embedded, status);
  return NULL;
}

/* PSLITE_LISTEN_HOST also applies to the worker, and may name another network than the one on which
 * the nodes look for the scheduler. The scheduler then ignores it. */
static pslite_status find_hosts(struct embedded *embedded, int64_t deadline, struct error *error) {
  struct settings *settings = &embedded->settings;
  struct hosts *hosts = &embedded->hosts;
  pslite_status status = net_find_hosts(settings, embedded->log, deadline, hosts, error);
  if (status != PSLITE_OK || !settings->listen_host[0] || net_is_wildcard(hosts->listening) ||
      strcmp(hosts->listening, hosts->scheduler) == 0 || !net_is_local(hosts->scheduler))
    return status;
  settings->listen_host[0] = '\0';
  return net_find_hosts(settings, embedded->log, deadline, hosts, error);
}

static pslite_status listen_and_run(struct embedded *embedded, int64_t deadline,
                                    struct error *error) {
  const struct settings *settings = &embedded->settings;
  log_set_level(embedded->log, settings->log_level);
  log_set_name(embedded->log, "scheduler");
  pslite_status status = find_hosts(embedded, deadline, error);
  if (status == PSLITE_OK)
    status = cluster_create(settings, &embedded->hosts, (struct cluster_observer){0},
                            &embedded->cluster, error);
  struct control_config config = {.settings = settings,
                                  .hosts = &embedded->hosts,
                                  .log = embedded->log,
                                  .cluster = embedded->cluster,
                                  .events = &events,
                                  .context = embedded,
                                  .start_deadline = deadline,
                                  .is_embedded = true};
  if (status == PSLITE_OK)
    status = control_open(&config, &embedded->control, error);
  if (status == PSLITE_OK)
    status = thread_start(&embedded->thread, "pslite-schedule", run, embedded, error);
  embedded->has_thread = status == PSLITE_OK;
  if (status == PSLITE_OK)
    log_write(embedded->log, PSLITE_LOG_INFO,
              "running inside worker 0. To see the job: pslite status %s",
              net_join(embedded->hosts.scheduler, control_port(embedded->control)).text);
  return status;
}

static bool runs_scheduler(const struct settings *settings) {
  return settings->embed_scheduler && (settings->roles & PSLITE_WORKER) && settings->rank == 0;
}

/* This counts a joint node twice, as the scheduler does. */
size_t embedded_descriptors(const struct settings *settings) {
  size_t nodes = (size_t)settings->server_count + (size_t)settings->worker_count;
  return runs_scheduler(settings) ? nodes + OWN_DESCRIPTORS : 0;
}

pslite_status embedded_start(const pslite_node *node, int64_t deadline, struct embedded **result,
                             struct error *error) {
  const struct settings *settings = &node->settings;
  *result = NULL;
  if (!runs_scheduler(settings))
    return PSLITE_OK;
  struct embedded *embedded = *result = calloc(1, sizeof *embedded);
  if (!embedded || !(embedded->log = log_create(node->options.log, node->options.context)))
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler");
  embedded->settings = *settings;
  embedded->settings.roles = PSLITE_SCHEDULER;
  return listen_and_run(embedded, deadline, error);
}

void embedded_end(struct embedded *embedded, bool has_departed, const char *reason) {
  if (!embedded)
    return;
  char message[ERROR_CAPACITY] = "it ran inside worker 0, which has left";
  if (*reason)
    text_append(message, sizeof message, ": %s", reason);
  if (embedded->control && has_departed)
    control_depart(embedded->control);
  else if (embedded->control)
    control_stop(embedded->control, message);
  if (embedded->has_thread)
    pthread_join(embedded->thread, NULL);
  control_close(embedded->control);
  cluster_destroy(embedded->cluster);
  log_destroy(embedded->log);
  explicit_bzero(embedded->settings.token, sizeof embedded->settings.token);
  free(embedded);
}
