#include "doctor/rehearsal.h"

#include "base/clock.h"
#include "control/control.h"
#include "van/addresses.h"

#include <stdlib.h>
#include <string.h>

const struct hosts rehearsal_loopback = {"127.0.0.1", "127.0.0.1", "127.0.0.1", false};

void rehearsal_discard(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  (void)message;
}

pslite_status rehearsal_begin(const struct settings *settings, const struct hosts *hosts,
                              unsigned roles, struct rehearsal **begun, struct error *error) {
  struct rehearsal *rehearsal = *begun = calloc(1, sizeof *rehearsal);
  if (rehearsal)
    rehearsal->log = log_create(rehearsal_discard, NULL);
  if (!rehearsal || !rehearsal->log)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to try a node's start");
  rehearsal->settings = *settings;
  rehearsal->settings.roles = roles;
  rehearsal->hosts = hosts;
  pslite_status status =
      memory_create(&rehearsal->settings, rehearsal->log, &rehearsal->memory, error);
  if (status != PSLITE_OK)
    return status;
  return vans_create(&rehearsal->settings, hosts, rehearsal->log, rehearsal->memory,
                     &rehearsal->vans, error);
}

void rehearsal_end(struct rehearsal *rehearsal) {
  if (!rehearsal)
    return;
  for (size_t i = 0; i < rehearsal->endpoint_count; i++)
    rehearsal->endpoints[i]->ops->close_endpoint(rehearsal->endpoints[i]);
  transport_destroy(rehearsal->server);
  vans_destroy(rehearsal->vans);
  memory_destroy(rehearsal->memory);
  log_destroy(rehearsal->log);
  explicit_bzero(rehearsal->settings.token, sizeof rehearsal->settings.token);
  free(rehearsal);
}

pslite_status rehearsal_listen(struct rehearsal *rehearsal, struct error *error) {
  struct transport_config config = {.role = PSLITE_SERVER,
                                    .settings = &rehearsal->settings,
                                    .log = rehearsal->log,
                                    .memory = rehearsal->memory,
                                    .vans = rehearsal->vans,
                                    .wakeup = &rehearsal->wakeup};
  return transport_create(&config, &rehearsal->server, error);
}

pslite_status rehearsal_open(struct rehearsal *rehearsal, unsigned van, const char *peer,
                             struct error *error) {
  static const struct van_sink never_polled;
  const struct settings *settings = &rehearsal->settings;
  struct van_endpoint_config config = {
      .sink = &never_polled,
      .listens = !peer,
      .link_count = (size_t)(peer ? settings->server_count : settings->worker_count)};
  struct van_address address;
  if (peer && !van_address_parse(vans_ops(rehearsal->vans, van), peer, NULL, &address))
    return FAIL(error, PSLITE_INVALID, "%s is not an address of that van", peer);
  for (int lane = 0; lane < settings->threads; lane++) {
    pslite_status status =
        vans_open_endpoint(rehearsal->vans, van, peer ? &address : NULL, &config,
                           &rehearsal->endpoints[rehearsal->endpoint_count], error);
    if (status != PSLITE_OK)
      return status;
    rehearsal->endpoint_count++;
  }
  return PSLITE_OK;
}

static void ignore_tick(void *context) {
  (void)context;
}

pslite_status rehearsal_schedule(const struct settings *settings, struct error *error) {
  static const struct control_events events = {.tick = ignore_tick};
  struct rehearsal *rehearsal = NULL;
  pslite_status status =
      rehearsal_begin(settings, &rehearsal_loopback, PSLITE_SCHEDULER, &rehearsal, error);
  if (status == PSLITE_OK) {
    rehearsal->settings.scheduler_port = 0;
    struct control_config config = {.settings = &rehearsal->settings,
                                    .hosts = &rehearsal_loopback,
                                    .log = rehearsal->log,
                                    .events = &events,
                                    .start_deadline = NEVER};
    struct control *control = NULL;
    status = control_open(&config, &control, error);
    control_close(control);
  }
  rehearsal_end(rehearsal);
  return status;
}
