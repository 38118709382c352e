#include "doctor/providers.h"

#include "doctor/dry_run.h"
#include "van/fabric/describe.h"

#include <stdlib.h>
#include <string.h>

static void report_offer(struct report *report, const struct fabric_offer *offer,
                         const char *version) {
  report_heading(report, PSLITE_FACT_ITEM, "providers", "%s%s%s: %s%s", offer->provider,
                 offer->domain[0] ? " on " : "", offer->domain,
                 offer->objection ? "passed over: " : "used, with libfabric ",
                 offer->objection ? offer->objection : version);
  report_text(report, "name", offer->provider);
  report_text(report, "domain", offer->domain);
  report_text(report, "libfabric", version);
  report_boolean(report, "used", !offer->objection);
  report_text(report, "reason", offer->objection);
}

void providers_report(struct report *report, const struct settings *settings,
                      const struct hosts *hosts) {
  if (!fabric_is_wanted(settings)) {
    report_list(report, "providers", 0, "none: the job does not load libfabric");
    return;
  }
  struct fabric_survey *survey = calloc(1, sizeof *survey);
  struct dry_run *dry_run = NULL;
  struct error error = {"no memory to list them"};
  if (survey && dry_run_begin(settings, hosts, settings->roles, &dry_run, &error) == PSLITE_OK) {
    struct van_config config = {
        .settings = settings, .hosts = hosts, .log = dry_run->log, .memory = dry_run->memory};
    (void)fabric_survey(&config, survey, &error);
  }
  dry_run_end(dry_run);
  /* The van's trial reports the whole message. */
  error.text[strcspn(error.text, "\n")] = '\0';
  unsigned count = survey ? survey->count : 0;
  report_list(report, "providers", count, error.text);
  for (unsigned i = 0; i < count; i++)
    report_offer(report, &survey->offers[i], survey->version);
  free(survey);
}
