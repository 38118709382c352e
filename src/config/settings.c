/* Reads each row of the table from the variable that takes precedence. */
#include "config/table.h"

#include "base/error.h"
#include "base/text.h"
#include "config/launch.h"

#include <string.h>

struct reader {
  struct settings *settings;
  const char *const *given;
  const char *const *environment;
  struct log *log;
  struct setting_value chosen; /* the value that was taken for the current row */
  struct setting_value candidate;
};

static pslite_status refuse(const struct setting *setting, const struct setting_alias *alias,
                            const char *text, struct error *error) {
  struct accepted_text accepted = setting_accepted(setting);
  if (setting->type == SETTING_SECRET)
    return FAIL(error, PSLITE_BAD_SETTING,
                "the token from %s (not shown) must be %s, with no control characters", alias->name,
                accepted.text);
  return FAIL(error, PSLITE_BAD_SETTING, "%s is %s, but it must be %s", alias->name,
              text_quote(text).text, alias->accepted ? alias->accepted : accepted.text);
}

static enum translation translate(struct reader *reader, const struct setting_alias *alias,
                                  struct error *error) {
  return alias->translate ? alias->translate(reader->settings, &reader->candidate, error)
                          : TRANSLATION_DONE;
}

static pslite_status choose(struct reader *reader, const struct setting *setting,
                            const struct setting_alias *alias, struct error *error) {
  const struct setting_value *value = &reader->candidate;
  enum translation translation = translate(reader, alias, error);
  if (translation == TRANSLATION_UNSET)
    return PSLITE_OK;
  if (translation == TRANSLATION_FAILED)
    return PSLITE_BAD_SETTING;
  if (translation == TRANSLATION_INVALID || !setting_parse(setting, value->text, reader->settings))
    return refuse(setting, alias, value->text, error);
  if (value->notice)
    log_write(reader->log, PSLITE_LOG_WARNING, "%s: %s; using the nearest, %s=%s", alias->name,
              value->notice, setting->name, value->text);
  reader->chosen = *value;
  return PSLITE_OK;
}

/* Warns if a variable has no effect because another from the same source comes first, which is
 * probably an accident. A caller's list that overrides the environment gets no warning. */
static void pass_over(struct reader *reader, const struct setting_alias *alias) {
  if (alias->ambient || reader->candidate.source != reader->chosen.source)
    return;
  struct error ignored = {0};
  if (translate(reader, alias, &ignored) != TRANSLATION_UNSET &&
      strcmp(reader->candidate.text, reader->chosen.text) != 0)
    log_write(reader->log, PSLITE_LOG_WARNING,
              "%s has no effect, because %s is set too and comes first", alias->name,
              reader->chosen.variable);
}

static pslite_status read_variable(struct reader *reader, const struct setting *setting,
                                   const struct setting_alias *alias, enum setting_source source,
                                   struct error *error) {
  if (alias->roles && !(alias->roles & reader->settings->roles))
    return PSLITE_OK;
  pslite_status status =
      settings_find(reader->given, reader->environment, alias->name, &reader->candidate, error);
  if (status != PSLITE_OK || reader->candidate.source != source)
    return status;
  if (reader->chosen.source == SETTING_FROM_DEFAULT)
    return choose(reader, setting, alias, error);
  pass_over(reader, alias);
  return PSLITE_OK;
}

static pslite_status read_source(struct reader *reader, const struct setting *setting,
                                 enum setting_source source, struct error *error) {
  const struct setting_alias itself = {.name = setting->name};
  pslite_status status = read_variable(reader, setting, &itself, source, error);
  for (const struct setting_alias *alias = setting->aliases;
       status == PSLITE_OK && alias && alias->name; alias++)
    status = read_variable(reader, setting, alias, source, error);
  return status;
}

static pslite_status read_setting(struct reader *reader, size_t index, struct error *error) {
  const struct setting *setting = &setting_table[index];
  reader->chosen = (struct setting_value){.variable = setting->name};
  if (setting->preset)
    setting_parse(setting, setting->preset, reader->settings);
  pslite_status status = read_source(reader, setting, SETTING_FROM_GIVEN, error);
  if (status == PSLITE_OK)
    status = read_source(reader, setting, SETTING_FROM_ENVIRONMENT, error);
  const char *variable = reader->chosen.variable;
  reader->settings->origins[index] =
      (struct setting_origin){reader->chosen.source, variable == setting->name ? NULL : variable};
  if (status == PSLITE_OK && setting->type == SETTING_LEVEL)
    log_set_level(reader->log, reader->settings->log_level);
  return status;
}

static pslite_status check_required(const struct settings *settings, struct error *error) {
  char missing[ERROR_CAPACITY] = "";
  for (size_t i = 0; i < setting_count; i++)
    if (setting_table[i].required && settings->origins[i].source == SETTING_FROM_DEFAULT)
      text_append(missing, sizeof missing, "\n  %s is not set: it must be %s.",
                  setting_table[i].name, setting_accepted(&setting_table[i]).text);
  if (!missing[0])
    return PSLITE_OK;
  return FAIL(error, PSLITE_BAD_SETTING,
              "this node doesn't know its job.%s\n  To start a whole job on this host: pslite run "
              "-s 1 -w 1 -- COMMAND",
              missing);
}

pslite_status settings_read_given(struct settings *settings, const char *const *given,
                                  const char *const *environment, struct log *log,
                                  struct error *error) {
  memset(settings, 0, sizeof *settings);
  struct reader reader = {
      .settings = settings, .given = given, .environment = environment, .log = log};
  pslite_status status = settings_check_given(given, error);
  for (size_t i = 0; i < setting_count && status == PSLITE_OK; i++)
    status = read_setting(&reader, i, error);
  settings->local_rank = launch_local_rank(environment);
  explicit_bzero(&reader, sizeof reader);
  settings_warn_of_unknown(given, environment, log);
  return status;
}

static pslite_status find_address(struct settings *settings, const char *const *environment,
                                  struct error *error) {
  pslite_status status = settings_follow_master(settings, environment, error);
  if (status == PSLITE_OK && (!settings->scheduler_host[0] || !settings->scheduler_port))
    return FAIL(error, PSLITE_BAD_SETTING,
                "the scheduler's address is not known: set DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT");
  return status;
}

/* A node that comes to a running job has no use for a place that a launcher has given it. */
static void forget_place(struct settings *settings, unsigned roles) {
  settings->roles = roles;
  settings->server_count = settings->worker_count = 0;
  settings->rank = -1;
  settings->embed_scheduler = false;
  if (!settings_name_job(settings))
    settings->job_id[0] = '\0';
}

static pslite_status become_joiner(struct settings *settings, struct error *error) {
  if (settings->roles & ~(unsigned)PSLITE_SERVER)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_JOIN is on, but only a node that is just a server can join a running job. "
                "Set DMLC_ROLE=server, or unset PSLITE_JOIN");
  forget_place(settings, PSLITE_SERVER);
  return PSLITE_OK;
}

pslite_status settings_read_some(struct settings *settings, const char *const *given,
                                 const char *const *environment, struct log *log,
                                 struct error *error) {
  pslite_status status = settings_read_given(settings, given, environment, log, error);
  if (status == PSLITE_OK)
    status = settings->joins ? become_joiner(settings, error)
                             : settings_follow_launcher(settings, environment, error);
  return status == PSLITE_OK ? settings_apply_rules(settings, log, error) : status;
}

pslite_status settings_read(struct settings *settings, const char *const *given,
                            const char *const *environment, struct log *log, struct error *error) {
  pslite_status status = settings_read_some(settings, given, environment, log, error);
  if (status != PSLITE_OK)
    return status;
  return settings->joins ? find_address(settings, environment, error)
                         : check_required(settings, error);
}

pslite_status settings_read_address(struct settings *settings, const char *const *given,
                                    const char *const *environment, struct log *log,
                                    struct error *error) {
  pslite_status status = settings_read_given(settings, given, environment, log, error);
  return status == PSLITE_OK ? find_address(settings, environment, error) : status;
}

pslite_status settings_read_guest(struct settings *settings, const char *const *given,
                                  const char *const *environment, struct log *log,
                                  struct error *error) {
  pslite_status status = settings_read_address(settings, given, environment, log, error);
  if (status != PSLITE_OK)
    return status;
  settings->is_guest = true;
  settings->joins = false;
  forget_place(settings, PSLITE_WORKER);
  return settings_apply_rules(settings, log, error);
}
