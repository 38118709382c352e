#include "doctor/forecast.h"

#include "base/text.h"
#include "doctor/dry_run.h"
#include "node/embedded.h"

#include <stdlib.h>

static const char *name_of(unsigned roles) {
  return roles == JOINT ? "joint" : role_name(roles);
}

/* Records a node's statistics and steps down. A step that both roles take is reported only once,
 * because its cause is the same. */
static void observe(struct report *report, struct dry_run *node, struct forecast *forecast) {
  const struct role_forecast *earlier = forecast->role_count ? &forecast->roles[0] : NULL;
  struct role_forecast *role = &forecast->roles[forecast->role_count++];
  role->roles = node->settings.roles;
  memory_get_stats(node->memory, &role->stats);
  role->pool_capacity = memory_pool_capacity(node->memory);
  for (int step = 0; step < FORECAST_STEPS; step++) {
    const char *message = log_step_message(node->log, (pslite_step)step);
    role->steps[step] = message != NULL;
    if (message && !(earlier && earlier->steps[step]))
      report_finding(report, "%s: %s", name_of(role->roles), message);
  }
}

/* Tries the vans in order, as a worker does, until it has one for this host and one for other
 * hosts. */
static pslite_status choose_vans(struct dry_run *worker, const struct server_addresses *addresses,
                                 const struct trials *trials, struct forecast *forecast,
                                 struct error *error) {
  char reasons[ERROR_CAPACITY] = "";
  for (unsigned index = 0; index < vans_count(worker->vans) && !forecast->far; index++) {
    const struct van_ops *van = vans_ops(worker->vans, index);
    const struct trial *trial = trials_find(trials, van);
    const struct van_address *address = addresses_find(addresses, van, 0);
    if (!address)
      continue;
    struct error cause = {0};
    pslite_status status = dry_run_open(worker, index, address, &cause);
    if (status != PSLITE_OK || trial->outcome == OUTCOME_UNLINKED) {
      text_append(reasons, sizeof reasons, "\n  %s: %s", van->name,
                  status == PSLITE_OK ? trial->reason : cause.text);
      continue;
    }
    if (trial->outcome == OUTCOME_FAILS)
      return FAIL(error, PSLITE_UNAVAILABLE,
                  "the job would take %s, on which a transfer fails: %s\n  Leave it out of "
                  "PSLITE_VAN.",
                  van->name, trial->reason);
    forecast->near = forecast->near ? forecast->near : van;
    forecast->far = van->same_host_only ? NULL : van;
  }
  if (!forecast->near)
    return FAIL(error, PSLITE_UNAVAILABLE, "no van in PSLITE_VAN works on a worker:%s", reasons);
  if (reasons[0])
    log_step(worker->log, PSLITE_STEP_NEXT_VAN, "the job continues on a van that may be slower:%s",
             reasons);
  return PSLITE_OK;
}

/* Starts listening. The caller frees `*addresses`. */
static pslite_status start_server(struct dry_run *node, struct server_addresses **addresses,
                                  struct error *error) {
  pslite_status status = dry_run_listen(node, error);
  return status == PSLITE_OK
             ? addresses_parse(server_addresses(node->server), NULL, addresses, error)
             : status;
}

pslite_status forecast_make(struct report *report, const struct settings *settings,
                            const struct hosts *hosts, const struct trials *trials,
                            struct forecast *forecast, struct error *error) {
  pslite_status status = dry_run_schedule(settings, error);
  if (!settings->server_count || !settings->worker_count)
    return status;
  struct server_addresses *addresses = NULL;
  for (unsigned left = JOINT; left && status == PSLITE_OK;) {
    unsigned roles = settings->roles == JOINT ? JOINT : left == JOINT ? PSLITE_SERVER : left;
    left &= ~roles;
    struct dry_run *node = NULL;
    status = dry_run_begin(settings, hosts, roles, &node, error);
    if (status == PSLITE_OK)
      vans_leave_descriptors(node->vans, embedded_descriptors(&node->settings));
    if (status == PSLITE_OK && (roles & PSLITE_SERVER))
      status = start_server(node, &addresses, error);
    if (status == PSLITE_OK && (roles & PSLITE_WORKER))
      status = choose_vans(node, addresses, trials, forecast, error);
    if (status == PSLITE_OK)
      observe(report, node, forecast);
    dry_run_end(node);
  }
  free(addresses);
  return status;
}

static void report_node(struct report *report, const struct role_forecast *role,
                        const struct forecast *forecast) {
  /* A server listens on every van, but a worker opens only the vans that it uses. */
  bool only_far = role->roles == PSLITE_WORKER && !(forecast->near->reach & REGION_PINNED);
  char pins[256] = "pins nothing";
  if (role->stats.pinned_bytes) {
    pins[0] = '\0';
    text_append(pins, sizeof pins, "pins %s at the start%s",
                size_text(role->stats.pinned_bytes).text,
                only_far ? " if a server is on another host" : "");
  }
  report_heading(report, PSLITE_FACT_ITEM, "nodes", "%s: %s; its pool may grow to %s",
                 name_of(role->roles), pins, size_text(role->pool_capacity).text);
  report_text(report, "role", name_of(role->roles));
  report_number(report, "pinned_bytes", role->stats.pinned_bytes);
  report_number(report, "pinned_regions", role->stats.pinned_regions);
  report_number(report, "pool_bytes", role->pool_capacity);
  report_boolean(report, "smaller_pool", role->steps[PSLITE_STEP_SMALLER_POOL]);
  report_boolean(report, "shallower_queues", role->steps[PSLITE_STEP_SHALLOWER_QUEUES]);
}

void forecast_report_nodes(struct report *report, const struct forecast *forecast) {
  unsigned count = forecast->near ? forecast->role_count : 0;
  report_list(report, "nodes", count, NULL);
  for (unsigned i = 0; i < count; i++)
    report_node(report, &forecast->roles[i], forecast);
}
