/* The public calls of pslite/inspect.h. They read the settings as a node would, but start no
 * node. */
#include "pslite/inspect.h"

#include "base/interrupt.h"
#include "base/sized.h"
#include "config/table.h"
#include "control/query.h"
#include "control/socket/security.h"

#include <string.h>
#include <unistd.h>

struct reading {
  pslite_options options;
  struct log *log;
  struct settings settings;
};

typedef pslite_status settings_reader(struct settings *settings, const char *const *given,
                                      const char *const *environment, struct log *log,
                                      struct error *error);

/* Call end_reading even if this fails. */
static pslite_status begin_reading(struct reading *reading, const pslite_options *theirs,
                                   settings_reader *reader, const char *call, struct error *error) {
  pslite_options *options = &reading->options;
  reading->log = NULL;
  pslite_status status = sized_read(options, sizeof *options, theirs, "pslite_options", error);
  if (status != PSLITE_OK)
    return status;
  if (options->flags & ~(uint32_t)PSLITE_IGNORE_ENVIRONMENT)
    return FAIL(error, PSLITE_INVALID, "%s: `flags` has unknown bits", call);
  reading->log = log_create(options->log, options->context);
  if (!reading->log)
    return FAIL(error, PSLITE_NO_MEMORY, "%s: out of memory", call);
  const char *const *environment =
      options->flags & PSLITE_IGNORE_ENVIRONMENT ? NULL : (const char *const *)environ;
  return reader(&reading->settings, options->settings, environment, reading->log, error);
}

static void end_reading(struct reading *reading) {
  log_destroy(reading->log);
  explicit_bzero(reading->settings.token, sizeof reading->settings.token);
}

/* Asks for a report, or without `report` for the drain of `rank`. */
static pslite_status ask_scheduler(const pslite_options *options, double seconds, int rank,
                                   pslite_job_report **report, const char *call,
                                   struct error *error) {
  struct reading reading;
  pslite_status status = begin_reading(&reading, options, settings_read_address, call, error);
  if (status == PSLITE_OK)
    status = settings_find_token(&reading.settings, reading.log, error);
  if (status == PSLITE_OK) {
    struct interrupt interrupt = {.ask = reading.options.interrupted,
                                  .context = reading.options.context};
    interrupt_begin(&interrupt);
    int64_t deadline = clock_after(seconds);
    status = report ? query_job(&reading.settings, reading.log, deadline, report, error)
                    : query_drain(&reading.settings, reading.log, deadline, rank, error);
    interrupt_end(&interrupt);
  }
  end_reading(&reading);
  return status;
}

pslite_status pslite_inspect_job(const pslite_options *options, double seconds,
                                 pslite_job_report **report) {
  if (!report)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_inspect_job: `report` is NULL");
  *report = NULL;
  return ask_scheduler(options, seconds, -1, report, __func__, &thread_error);
}

pslite_status pslite_request_drain(const pslite_options *options, int rank, double seconds) {
  return ask_scheduler(options, seconds, rank, NULL, __func__, &thread_error);
}

void pslite_free_report(pslite_job_report *report) {
  query_free_report(report);
}

pslite_status pslite_get_token_fingerprint(const pslite_options *options,
                                           char fingerprint[PSLITE_FINGERPRINT_SIZE]) {
  if (!fingerprint)
    return FAIL(&thread_error, PSLITE_INVALID, "%s: `fingerprint` is NULL", __func__);
  *fingerprint = '\0';
  struct reading reading;
  pslite_status status =
      begin_reading(&reading, options, settings_read_given, __func__, &thread_error);
  if (status == PSLITE_OK)
    status = settings_find_token(&reading.settings, reading.log, &thread_error);
  if (status == PSLITE_OK && reading.settings.token[0])
    status = security_fingerprint(reading.settings.token, fingerprint, PSLITE_FINGERPRINT_SIZE,
                                  &thread_error);
  end_reading(&reading);
  return status;
}

static void visit_settings(const struct settings *settings,
                           void (*visit)(void *context, const pslite_setting *setting),
                           void *context) {
  static const char *const sources[] = {[SETTING_FROM_DEFAULT] = "default",
                                        [SETTING_FROM_GIVEN] = "options",
                                        [SETTING_FROM_ENVIRONMENT] = "environment",
                                        [SETTING_FROM_LAUNCHER] = "launcher"};
  for (enum setting_section section = SECTION_JOB; section < SECTION_COUNT; section++) {
    for (size_t index = 0; index < setting_count; index++) {
      const struct setting *row = &setting_table[index];
      struct setting_description described;
      if (row->section != section || !settings_describe(settings, index, &described))
        continue;
      struct accepted_text accepted = setting_accepted(row);
      enum setting_source source = described.origin.source;
      visit(context,
            &(pslite_setting){.name = row->name,
                              .value = described.value,
                              .source = sources[source],
                              .origin = described.origin.alias,
                              .meaning = source == SETTING_FROM_DEFAULT ? row->preset_help : NULL,
                              .help = row->help,
                              .accepts = accepted.text,
                              .required = row->required});
    }
  }
}

pslite_status pslite_inspect_settings(const pslite_options *options,
                                      void (*visit)(void *context, const pslite_setting *setting),
                                      void *context) {
  if (!visit)
    return FAIL(&thread_error, PSLITE_INVALID, "pslite_inspect_settings: `visit` is NULL");
  struct reading reading;
  pslite_status status =
      begin_reading(&reading, options, settings_read_some, __func__, &thread_error);
  if (status == PSLITE_OK)
    visit_settings(&reading.settings, visit, context);
  end_reading(&reading);
  return status;
}
