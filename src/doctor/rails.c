#include "doctor/rails.h"

#include "base/text.h"
#include "doctor/dry_run.h"
#include "net/local.h"
#include "van/ranking.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_ROWS 128
#define NO_GPU (-1)
#define MEGABIT 1000000

struct row {
  const struct van_ops *van;
  struct van_rail rail;
  bool is_open; /* in the current dry run */
  bool has_servers, has_workers;
  bool is_left_by_servers; /* their reason is then kept, because the workers only follow them */
  struct short_text worker_gpus;
  char reason[ERROR_CAPACITY]; /* the latest that a node gave for passing it over */
};

struct survey {
  struct report *report;
  const struct settings *settings;
  const struct hosts *hosts;
  struct gpus *gpus;
  const struct van_ops *van; /* the one that is being tried */
  size_t count;
  struct row rows[MAX_ROWS];
};

static void list_number(struct short_text *list, int number) {
  text_append(list->text, sizeof list->text, "%s%d", list->text[0] ? ", " : "", number);
}

static void hear(void *context, const struct van_rail *rail, const char *reason) {
  struct survey *survey = context;
  struct row *row = survey->rows, *end = row + survey->count;
  while (row < end &&
         !(row->van == survey->van && ranking_is_same_rail(survey->settings, &row->rail, rail)))
    row++;
  if (row == survey->rows + MAX_ROWS)
    return;
  survey->count += row == end;
  row->van = survey->van;
  row->rail = *rail;
  /* The tcp van opens on an interface that is down, because that may come up. */
  char unused[HOST_CAPACITY];
  if (!reason && !rail->device[0])
    reason = net_interface_fault(rail->interface, rail->address.any.sa_family, unused);
  row->is_open = !reason;
  if (reason && !row->is_left_by_servers)
    snprintf(row->reason, sizeof row->reason, "%s", reason);
}

static void record_users(struct survey *survey, unsigned roles, int gpu) {
  for (struct row *row = survey->rows; row < survey->rows + survey->count; row++) {
    row->is_left_by_servers |= roles == PSLITE_SERVER && row->van == survey->van && !row->is_open;
    if (!row->is_open)
      continue;
    row->is_open = false;
    row->has_servers |= (roles & PSLITE_SERVER) != 0;
    row->has_workers |= (roles & PSLITE_WORKER) != 0;
    if (gpu != NO_GPU)
      list_number(&row->worker_gpus, gpu);
  }
}

static void check_distance(struct survey *survey, struct memory *memory, int gpu) {
  struct gpus *gpus = survey->gpus;
  struct error error = {0};
  if (survey->settings->gpu_direct == GPU_DIRECT_OFF ||
      memory_check_distance(memory, gpu, &error) == PSLITE_OK)
    return;
  report_finding(survey->report, GPUS_STAGING_FORMAT, error.text);
  if (gpu == 0) {
    gpus->rdma_path = PSLITE_PATH_STAGED;
    snprintf(gpus->rdma_reason, sizeof gpus->rdma_reason, "%s", error.text);
  }
}

/* Opens the van as a node with `roles` would. A node that listens writes `*server`, and a worker
 * reads it. Returns whether the van opened. */
static bool try_node(struct survey *survey, unsigned roles, int gpu, struct van_address *server) {
  struct dry_run *node = NULL;
  struct error ignored = {0};
  struct rail_observer observer = {hear, survey};
  bool listens = roles & PSLITE_SERVER, opens = false;
  if (dry_run_begin(survey->settings, survey->hosts, roles, &node, &ignored) == PSLITE_OK) {
    vans_observe(node->vans, &observer);
    topology_set_gpu(memory_topology(node->memory),
                     gpu == NO_GPU ? "" : survey->gpus->probe.gpus[gpu].bus);
    for (unsigned index = 0; index < vans_count(node->vans); index++)
      if (vans_ops(node->vans, index) == survey->van)
        opens = dry_run_open(node, index, listens ? NULL : server, &ignored) == PSLITE_OK;
  }
  if (opens && listens)
    opens = van_address_parse(survey->van, node->endpoints[0]->address, NULL, server);
  if (opens && gpu != NO_GPU)
    check_distance(survey, node->memory, gpu);
  record_users(survey, roles, gpu);
  dry_run_end(node);
  return opens;
}

static void try_van(struct survey *survey) {
  struct van_address server;
  unsigned roles = survey->settings->roles;
  size_t earlier = survey->count;
  if (roles != JOINT &&
      (!try_node(survey, PSLITE_SERVER, NO_GPU, &server) || survey->count == earlier))
    return;
  int gpu_count = survey->gpus->probe.gpu_count;
  for (int gpu = gpu_count ? 0 : NO_GPU; gpu < gpu_count; gpu++)
    if (!try_node(survey, roles, gpu, &server) || survey->count == earlier)
      return;
}

/* A job with nothing to choose does without hwloc, so its absence must not become a finding. */
static bool needs_topology(const struct survey *survey, const struct van_ops *van) {
  size_t rails = 0;
  for (size_t i = 0; i < survey->count; i++)
    rails += survey->rows[i].van == van;
  return (van->reach & REGION_PINNED) && (rails > 1 || survey->gpus->probe.gpu_count > 0);
}

struct place {
  int numa_node; /* or -1 */
  struct short_text switch_gpus;
};

static struct place locate(const struct survey *survey, struct topology *topology,
                           const struct van_rail *rail) {
  const struct device_report *probe = &survey->gpus->probe;
  struct place place = {.numa_node = ranking_locate(topology, rail).numa_node};
  for (int gpu = 0; gpu < probe->gpu_count; gpu++) {
    topology_set_gpu(topology, probe->gpus[gpu].bus);
    if (ranking_locate(topology, rail).distance == DISTANCE_SWITCH)
      list_number(&place.switch_gpus, gpu);
  }
  return place;
}

static void describe_rail(const struct van_rail *rail, const struct place *place, char *text,
                          size_t capacity) {
  text_append(text, capacity, "%s%s%s", rail->interface,
              rail->interface[0] && rail->device[0] ? " on " : "", rail->device);
  if (rail->port)
    text_append(text, capacity, " port %u", rail->port);
  if (rail->bits_per_second)
    text_append(text, capacity, ", %g Gbps", (double)rail->bits_per_second / 1e9);
  if (place->numa_node >= 0)
    text_append(text, capacity, ", NUMA node %d", place->numa_node);
  if (place->switch_gpus.text[0])
    text_append(text, capacity, ", on the switch of GPU %s", place->switch_gpus.text);
}

static void describe_use(const struct row *row, char *text, size_t capacity) {
  if (row->has_workers)
    text_append(text, capacity, "; used by %s%s%s",
                row->has_servers ? "servers and workers" : "workers",
                row->worker_gpus.text[0] ? " on GPU " : "", row->worker_gpus.text);
  else
    text_append(text, capacity, "; %s: %.*s",
                row->has_servers ? "used by servers, but passed over by a worker" : "passed over",
                (int)strcspn(row->reason, "\n"), row->reason);
}

static void report_row(struct report *report, const struct row *row, const struct place *place,
                       bool follows_assumed_scheduler) {
  const struct van_rail *rail = &row->rail;
  char text[ERROR_CAPACITY] = "", address[HOST_CAPACITY] = "";
  describe_rail(rail, place, text, sizeof text);
  describe_use(row, text, sizeof text);
  net_split(&rail->address.any, address);
  if (follows_assumed_scheduler && net_is_loopback(address))
    text_append(text, sizeof text,
                "\n  DMLC_PS_ROOT_URI is not set, so the scheduler is assumed to be on loopback.\n"
                "  Set it, or DMLC_INTERFACE, to see the interface of a job on several hosts.");
  report_heading(report, PSLITE_FACT_ITEM, "rails", "%s: %s", row->van->name, text);
  report_text(report, "van", row->van->name);
  report_text(report, "interface", rail->interface);
  report_text(report, "address", address);
  report_text(report, "device", rail->device);
  report_number(report, "port", rail->port ? rail->port : SIZE_MAX);
  report_number(report, "mbps", rail->bits_per_second ? rail->bits_per_second / MEGABIT : SIZE_MAX);
  report_number(report, "numa_node", place->numa_node >= 0 ? (size_t)place->numa_node : SIZE_MAX);
  report_text(report, "switch_gpus", place->switch_gpus.text);
  report_boolean(report, "servers", row->has_servers);
  report_boolean(report, "workers", row->has_workers);
  report_text(report, "worker_gpus", row->worker_gpus.text);
  report_text(report, "reason", row->has_workers ? "" : row->reason);
}

void rails_report(struct report *report, const struct settings *settings, const struct hosts *hosts,
                  bool assumes_scheduler, struct log *log, struct gpus *gpus) {
  struct survey *survey = calloc(1, sizeof *survey);
  struct topology *topology = survey ? topology_create(settings, log) : NULL;
  if (topology) {
    survey->report = report;
    survey->settings = settings;
    survey->hosts = hosts;
    survey->gpus = gpus;
    for (size_t i = 0; (survey->van = van_table[i]); i++)
      if (survey->van->find_rails)
        try_van(survey);
  }
  size_t count = topology ? survey->count : 0;
  report_list(report, "rails", count, NULL);
  for (size_t i = 0; i < count; i++) {
    const struct row *row = &survey->rows[i];
    struct place place = needs_topology(survey, row->van) ? locate(survey, topology, &row->rail)
                                                          : (struct place){.numa_node = -1};
    report_row(report, row, &place, assumes_scheduler && !settings->interfaces.count);
  }
  topology_destroy(topology);
  free(survey);
}
