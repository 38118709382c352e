#include "doctor/dry_run.h"

#include "base/clock.h"
#include "control/control.h"

#include <stdlib.h>
#include <string.h>

const struct hosts dry_run_loopback = {"127.0.0.1", "127.0.0.1", "127.0.0.1", false};

void dry_run_discard_log(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  (void)message;
}

pslite_status dry_run_begin(const struct settings *settings, const struct hosts *hosts,
                            unsigned roles, struct dry_run **begun, struct error *error) {
  struct dry_run *dry_run = *begun = calloc(1, sizeof *dry_run);
  if (dry_run)
    dry_run->log = log_create(dry_run_discard_log, NULL);
  if (!dry_run || !dry_run->log)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to try a node's start");
  dry_run->settings = *settings;
  dry_run->settings.roles = roles;
  dry_run->hosts = hosts;
  pslite_status status = memory_create(&dry_run->settings, dry_run->log, &dry_run->memory, error);
  if (status != PSLITE_OK)
    return status;
  return vans_create(&dry_run->settings, hosts, dry_run->log, dry_run->memory, &dry_run->vans,
                     error);
}

void dry_run_end(struct dry_run *dry_run) {
  if (!dry_run)
    return;
  for (size_t i = 0; i < dry_run->endpoint_count; i++)
    dry_run->endpoints[i]->ops->close_endpoint(dry_run->endpoints[i]);
  transport_destroy(dry_run->server);
  cluster_destroy(dry_run->cluster);
  vans_destroy(dry_run->vans);
  memory_destroy(dry_run->memory);
  log_destroy(dry_run->log);
  explicit_bzero(dry_run->settings.token, sizeof dry_run->settings.token);
  free(dry_run);
}

pslite_status dry_run_listen(struct dry_run *dry_run, struct error *error) {
  pslite_status status = cluster_create(&dry_run->settings, dry_run->hosts,
                                        (struct cluster_observer){0}, &dry_run->cluster, error);
  if (status != PSLITE_OK)
    return status;
  struct transport_config config = {.role = PSLITE_SERVER,
                                    .settings = &dry_run->settings,
                                    .log = dry_run->log,
                                    .memory = dry_run->memory,
                                    .vans = dry_run->vans,
                                    .cluster = dry_run->cluster,
                                    .wakeup = &dry_run->wakeup};
  return server_create(&config, &dry_run->server, error);
}

pslite_status dry_run_open(struct dry_run *dry_run, unsigned van, const struct van_address *peer,
                           struct error *error) {
  static const struct van_sink never_polled;
  const struct settings *settings = &dry_run->settings;
  struct van_endpoint_config config = {
      .sink = &never_polled,
      .listens = !peer,
      .link_count = (size_t)(peer ? settings->server_count : settings->worker_count)};
  for (int lane = 0; lane < settings->threads; lane++) {
    pslite_status status = vans_open_endpoint(dry_run->vans, van, peer, &config,
                                              &dry_run->endpoints[dry_run->endpoint_count], error);
    if (status != PSLITE_OK)
      return status;
    dry_run->endpoint_count++;
  }
  return PSLITE_OK;
}

static void ignore_tick(void *context) {
  (void)context;
}

pslite_status dry_run_schedule(const struct settings *settings, struct error *error) {
  static const struct control_events events = {.tick = ignore_tick};
  struct dry_run *dry_run = NULL;
  pslite_status status =
      dry_run_begin(settings, &dry_run_loopback, PSLITE_SCHEDULER, &dry_run, error);
  if (status == PSLITE_OK) {
    dry_run->settings.scheduler_port = 0;
    struct control_config config = {.settings = &dry_run->settings,
                                    .hosts = &dry_run_loopback,
                                    .log = dry_run->log,
                                    .events = &events,
                                    .start_deadline = NEVER};
    struct control *control = NULL;
    status = control_open(&config, &control, error);
    control_close(control);
  }
  dry_run_end(dry_run);
  return status;
}
