#include "base/fixture.h"

#include "base/text.h"

char logged[16384];
struct settings parsed;

static void record(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  text_append(logged, sizeof logged, "%s\n", message);
}

struct log *recording_log(void) {
  logged[0] = '\0';
  struct log *log = log_create(record, NULL);
  assert_non_null(log);
  return log;
}

pslite_status read_lists(const char *const *given, const char *const *environment) {
  struct log *log = recording_log();
  pslite_status status = settings_read(&parsed, given, environment, log, &thread_error);
  log_destroy(log);
  return status;
}

const struct setting_description *described(const char *name) {
  static struct setting_description description;
  for (size_t i = 0; settings_describe(&parsed, i, &description); i++)
    if (strcmp(description.name, name) == 0)
      break;
  assert_string_equal(description.name, name);
  return &description;
}
