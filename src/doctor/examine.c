/* pslite_examine, which is behind pslite doctor. It reads the settings, describes the host, tries
 * each van, and reports whether the job can run. */
#include "pslite/examine.h"

#include "base/clock.h"
#include "base/sized.h"
#include "base/text.h"
#include "config/table.h"
#include "doctor/dry_run.h"
#include "doctor/forecast.h"
#include "doctor/host.h"
#include "doctor/providers.h"
#include "doctor/rails.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RESOLVE_TIME (2 * SECOND)

struct examination {
  struct report report;
  struct settings settings;
  struct hosts hosts;
  bool assumes_scheduler; /* DMLC_PS_ROOT_URI is a placeholder */
  struct trials trials;
  struct gpus gpus;
  struct forecast forecast;
  struct gpu_paths gpu_paths;
  struct failure failure; /* why the job could not run */
};

/* These replace the required settings that the user has not given. */
static const struct {
  const char *name, *entry;
} placeholders[] = {{"DMLC_ROLE", "DMLC_ROLE=worker"},
                    {"DMLC_NUM_SERVER", "DMLC_NUM_SERVER=1"},
                    {"DMLC_NUM_WORKER", "DMLC_NUM_WORKER=1"},
                    {"DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_URI=127.0.0.1"},
                    {"DMLC_PS_ROOT_PORT", "DMLC_PS_ROOT_PORT=1"}};

static void keep_warning(void *context, pslite_log_level level, const char *message) {
  const char *after_name = strstr(message, ": ");
  if (level <= PSLITE_LOG_WARNING)
    report_finding(context, "%s", after_name ? after_name + 2 : message);
}

static bool describe_a_job(struct settings *scratch, const char *const *given,
                           const char *const *environment) {
  struct error ignored = {0};
  struct log *silent = log_create(dry_run_discard_log, NULL);
  bool are_whole =
      silent && settings_read(scratch, given, environment, silent, &ignored) == PSLITE_OK;
  log_destroy(silent);
  return are_whole;
}

static pslite_status read_settings(struct examination *examination, const pslite_options *options,
                                   struct log *log, struct error *error) {
  struct settings *settings = &examination->settings;
  const char *const *environment =
      options->flags & PSLITE_IGNORE_ENVIRONMENT ? NULL : (const char *const *)environ;
  if (describe_a_job(settings, options->settings, environment))
    return settings_read(settings, options->settings, environment, log, error);
  size_t count = 0;
  while (options->settings && options->settings[count])
    count++;
  const char **given = (const char **)calloc(count + COUNT_OF(placeholders) + 3, sizeof *given);
  if (!given)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the settings");
  for (size_t i = 0; i < count; i++)
    given[i] = options->settings[i];
  for (size_t i = 0; i < COUNT_OF(placeholders); i++) {
    struct setting_value value;
    if (settings_find(given, environment, placeholders[i].name, &value, error) == PSLITE_OK &&
        value.source == SETTING_FROM_DEFAULT) {
      given[count++] = placeholders[i].entry;
      examination->assumes_scheduler |= strcmp(placeholders[i].name, "DMLC_PS_ROOT_URI") == 0;
    }
  }
  /* The user's values of these two describe one node, and may not fit the job that is examined. */
  given[count++] = "PSLITE_RANK=-1";
  given[count] = "PSLITE_EMBED_SCHEDULER=0";
  pslite_status status = settings_read(settings, given, environment, log, error);
  settings->embed_scheduler = settings->roles == JOINT; /* as under every launcher */
  free((void *)given);
  return status;
}

static void report_settings(struct report *report, const struct settings *settings) {
  struct setting_description setting;
  char summary[ERROR_CAPACITY] = "";
  for (size_t i = 0; settings_describe(settings, i, &setting); i++) {
    if (setting.origin.source != SETTING_FROM_ENVIRONMENT)
      continue;
    char shown[SETTING_TEXT_CAPACITY];
    text_escape(shown, sizeof shown, setting.value, strlen(setting.value));
    text_append(summary, sizeof summary, "%s%s=%s", summary[0] ? " " : "", setting.name, shown);
  }
  report_heading(report, PSLITE_FACT_TOPIC, "settings", "%s",
                 summary[0] ? summary : "none in the environment");
  for (size_t i = 0; settings_describe(settings, i, &setting); i++)
    if (setting.origin.source == SETTING_FROM_ENVIRONMENT)
      report_text(report, setting.name, setting.value);
}

static void check_cpus(struct report *report, const struct cpu_list *cpus) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  for (size_t i = 0; i < cpus->count; i++) {
    if (!CPU_ISSET(cpus->numbers[i], &allowed)) {
      report_finding(report,
                     "PSLITE_CPUS names CPU %d, which this process may not use. See taskset -p "
                     "for the CPUs that it may",
                     cpus->numbers[i]);
      return;
    }
  }
}

/* Reads the job's settings and addresses. After a failure it uses the defaults, so that the host is
 * still examined. */
static void configure(struct examination *examination, const pslite_options *options,
                      struct log *log) {
  struct settings *settings = &examination->settings;
  struct error error = {0};
  pslite_status status = read_settings(examination, options, log, &error);
  failure_record(&examination->failure, status, error.text);
  if (status == PSLITE_OK) {
    report_settings(&examination->report, settings);
    check_cpus(&examination->report, &settings->cpus);
    /* Examine the job as worker 0, which needs the most resources. */
    settings->roles = settings->roles == JOINT ? JOINT : PSLITE_WORKER;
    settings->rank = 0;
    int64_t deadline = clock_now() + clock_earlier(RESOLVE_TIME, settings->start_timeout);
    status = settings_find_token(settings, log, &error);
    if (status == PSLITE_OK)
      status = net_find_hosts(settings, log, deadline, &examination->hosts, &error);
    failure_record(&examination->failure, status, error.text);
  } else {
    report_heading(&examination->report, PSLITE_FACT_TOPIC, "settings", "refused: see below");
    (void)read_settings(examination, &(pslite_options){.flags = PSLITE_IGNORE_ENVIRONMENT}, log,
                        &error);
  }
  if (status != PSLITE_OK)
    examination->hosts = dry_run_loopback;
}

static const char *path_name(pslite_path path) {
  return path == PSLITE_PATH_HOST ? NULL : pslite_path_name(path);
}

static void report_job(struct examination *examination) {
  struct report *report = &examination->report;
  const struct settings *settings = &examination->settings;
  const struct forecast *forecast = &examination->forecast;
  bool runs = examination->failure.status == PSLITE_OK;
  const char *error = runs ? NULL : failure_message(&examination->failure);
  const char *near = runs && forecast->near ? forecast->near->name : NULL;
  const char *far = runs && forecast->far ? forecast->far->name : NULL;
  const char *gpu_near = path_name(examination->gpu_paths.near);
  const char *gpu_far = path_name(examination->gpu_paths.far);
  char gpu[128] = "";
  if (gpu_near)
    text_append(gpu, sizeof gpu, "\nGPU buffers: %s within this host, %s between hosts", gpu_near,
                gpu_far ? gpu_far : "no path");
  if (runs)
    report_heading(report, PSLITE_FACT_TOPIC, "job",
                   "%d server%s and %d worker%s can run: %s within this host, %s between hosts%s",
                   settings->server_count, settings->server_count == 1 ? "" : "s",
                   settings->worker_count, settings->worker_count == 1 ? "" : "s",
                   near ? near : "no van", far ? far : "no van", gpu);
  else
    report_heading(report, PSLITE_FACT_TOPIC, "job", "CANNOT RUN: %s", error);
  report_boolean(report, "runs", runs);
  report_text(report, "error", error);
  report_number(report, "servers", (size_t)settings->server_count);
  report_number(report, "workers", (size_t)settings->worker_count);
  report_text(report, "van_within_host", near);
  report_text(report, "van_between_hosts", far);
  report_text(report, "gpu_path_within_host", gpu_near);
  report_text(report, "gpu_path_between_hosts", gpu_far);
}

static void forecast_job(struct examination *examination) {
  struct report *report = &examination->report;
  struct forecast *forecast = &examination->forecast;
  struct error error = {0};
  pslite_status status = forecast_make(report, &examination->settings, &examination->hosts,
                                       &examination->trials, forecast, &error);
  if (status == PSLITE_OK)
    status = gpus_forecast(report, &examination->gpus, &examination->settings, forecast->near,
                           forecast->far, &examination->gpu_paths, &error);
  failure_record(&examination->failure, status, error.text);
}

static void examine(struct examination *examination, const pslite_options *options,
                    struct log *log) {
  struct report *report = &examination->report;
  host_report(report, "");
  configure(examination, options, log);
  host_report_environment(report);
  size_t port_count = ports_report(report, "");
  providers_report(report, &examination->settings, &examination->hosts);
  gpus_probe(report, &examination->gpus);
  trials_run(report, &examination->settings, &examination->hosts, &examination->gpus,
             &examination->trials);
  rails_report(report, &examination->settings, &examination->hosts,
               examination->assumes_scheduler && examination->failure.status == PSLITE_OK, log,
               &examination->gpus);
  if (examination->failure.status == PSLITE_OK)
    forecast_job(examination);
  topology_report(report, "", port_count > 0 && examination->gpus.probe.gpu_count > 0);
  report_findings(report);
  forecast_report_nodes(report, &examination->forecast);
  report_job(examination);
}

pslite_status pslite_examine(const pslite_options *theirs,
                             void (*visit)(void *context, const pslite_fact *fact), void *context) {
  pslite_options options;
  pslite_status status =
      sized_read(&options, sizeof options, theirs, "pslite_options", &thread_error);
  if (status != PSLITE_OK)
    return status;
  if (!visit)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_examine: `visit` is NULL");
  if (options.flags & ~(uint32_t)PSLITE_IGNORE_ENVIRONMENT)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_examine: `flags` has unknown bits");
  struct examination *examination = calloc(1, sizeof *examination);
  struct log *log = examination ? log_create(keep_warning, &examination->report) : NULL;
  if (!log) {
    free(examination);
    return FAIL(&thread_error, PSLITE_NO_MEMORY, "pslite_examine: out of memory");
  }
  examination->report.tell = visit;
  examination->report.context = context;
  examine(examination, &options, log);
  log_destroy(log);
  status = failure_report(&examination->failure, &thread_error);
  failure_clear(&examination->failure);
  explicit_bzero(examination->settings.token, sizeof examination->settings.token);
  free(examination);
  return status;
}
