/* Finds variables in the caller's list and the environment, and notices unknown ones. No message
 * here shows a value, which might be a token under a mistyped name. */
#include "config/table.h"

#include "base/error.h"
#include "base/text.h"

#include <string.h>

#define OUR_PREFIX "PSLITE_"

enum { NAME_CAPACITY = 96 };

struct entry {
  char name[NAME_CAPACITY]; /* a longer name is cut, and then matches no known name */
  const char *value;
};

static bool split_entry(const char *text, struct entry *entry) {
  const char *equals = strchr(text, '=');
  if (!equals)
    return false;
  size_t size = (size_t)(equals - text);
  setting_trim(&text, &size);
  text_escape(entry->name, sizeof entry->name, text, size);
  entry->value = equals + 1;
  return size > 0;
}

pslite_status settings_check_given(const char *const *given, struct error *error) {
  struct entry entry;
  for (size_t i = 0; given && given[i]; i++)
    if (!split_entry(given[i], &entry))
      return FAIL(error, PSLITE_BAD_SETTING,
                  "entry %zu (from 0) of pslite_options.settings is not of the form NAME=value", i);
  return PSLITE_OK;
}

/* If a variable is repeated, the last entry counts in the caller's list. In the environment the
 * first one counts, as it does for getenv. */
static const char *find_in(const char *const *list, const char *variable, bool take_last) {
  const char *found = NULL;
  struct entry entry;
  for (; list && *list && (take_last || !found); list++)
    if (strstr(*list, variable) && split_entry(*list, &entry) && strcmp(entry.name, variable) == 0)
      found = entry.value;
  return found;
}

/* Whether Kubernetes made this variable. It gives every pod such variables for each service in its
 * namespace, so a service called pslite sets PSLITE_PORT=tcp://10.0.0.1:9000. */
static bool is_service_link(const char *name, const char *value) {
  const char *port = strstr(name, "_PORT");
  if (port && port[5] == '\0' &&
      (strncmp(value, "tcp://", 6) == 0 || strncmp(value, "udp://", 6) == 0))
    return strcmp(name, "DMLC_PS_ROOT_PORT") != 0;
  return strstr(name, "_SERVICE_HOST") || strstr(name, "_SERVICE_PORT") ||
         (port && port[5] == '_' && port[6] >= '0' && port[6] <= '9');
}

pslite_status settings_find(const char *const *given, const char *const *environment,
                            const char *variable, struct setting_value *value,
                            struct error *error) {
  *value = (struct setting_value){.variable = variable};
  const char *text = find_in(given, variable, true);
  enum setting_source source = text ? SETTING_FROM_GIVEN : SETTING_FROM_ENVIRONMENT;
  if (!text)
    text = find_in(environment, variable, false);
  if (!text || (source == SETTING_FROM_ENVIRONMENT && is_service_link(variable, text)))
    return PSLITE_OK;
  size_t size = strlen(text);
  setting_trim(&text, &size);
  if (size >= sizeof value->text)
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s is %zu bytes long, and no setting takes more than %zu", variable, size,
                sizeof value->text - 1);
  memcpy(value->text, text, size);
  if (size > 0)
    value->source = source;
  return PSLITE_OK;
}

/* Returns the Levenshtein distance, ignoring case. `name` must be shorter than NAME_CAPACITY. */
static size_t edit_distance(const char *name, const char *known) {
  size_t length = strlen(name);
  size_t row[NAME_CAPACITY];
  for (size_t i = 0; i < NAME_CAPACITY; i++)
    row[i] = i;
  for (; *known; known++) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i <= length; i++) {
      size_t replaced = diagonal + (text_lower(name[i - 1]) != text_lower(*known));
      diagonal = row[i];
      row[i] = min_size(replaced, min_size(row[i], row[i - 1]) + 1);
    }
  }
  return row[length];
}

static const char *after_prefix(const char *name) {
  const char *underscore = strchr(name, '_');
  return underscore ? underscore + 1 : name;
}

struct nearest {
  const char *name;
  size_t distance;
  bool exact;
};

/* A wrong prefix counts as one edit, so that DMLC_ROLE is suggested for PSLITE_ROLE. */
static void consider(struct nearest *nearest, const char *name, const char *known) {
  size_t distance = min_size(edit_distance(name, known),
                             1 + edit_distance(after_prefix(name), after_prefix(known)));
  nearest->exact |= strcmp(name, known) == 0;
  if (distance < nearest->distance) {
    nearest->name = known;
    nearest->distance = distance;
  }
}

static void warn_if_unknown(const char *name, struct log *log) {
  if (strncmp(name, OUR_PREFIX "TEST_", strlen(OUR_PREFIX "TEST_")) == 0)
    return;
  struct nearest nearest = {.name = "", .distance = SIZE_MAX};
  for (size_t i = 0; i < setting_count; i++) {
    consider(&nearest, name, setting_table[i].name);
    for (const struct setting_alias *alias = setting_table[i].aliases; alias && alias->name;
         alias++)
      consider(&nearest, name, alias->name);
  }
  if (!nearest.exact)
    log_write(log, PSLITE_LOG_WARNING, "%s is not a setting and has no effect; the nearest is %s",
              name, nearest.name);
}

void settings_warn_of_unknown(const char *const *given, const char *const *environment,
                              struct log *log) {
  struct entry entry;
  for (const char *const *text = given; text && *text; text++)
    if (split_entry(*text, &entry))
      warn_if_unknown(entry.name, log);
  for (const char *const *text = environment; text && *text; text++)
    if (text_same_word(*text, OUR_PREFIX, strlen(OUR_PREFIX)) && split_entry(*text, &entry) &&
        entry.value[0] && !is_service_link(entry.name, entry.value) &&
        !find_in(given, entry.name, false))
      warn_if_unknown(entry.name, log);
}
