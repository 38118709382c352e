/* The table of settings, and the functions that the files of src/config share. The table drives the
 * parsing, the warning about unknown names and the reference page. Most other code needs only
 * settings.h. */
#ifndef PSLITE_CONFIG_TABLE_H
#define PSLITE_CONFIG_TABLE_H

#include "base/error.h"
#include "config/settings.h"

enum setting_section {
  SECTION_JOB,
  SECTION_ADDRESSES,
  SECTION_VANS,
  SECTION_RDMA,
  SECTION_TIMEOUTS,
  SECTION_ACCESS,
  SECTION_LOG,
  SECTION_INHERITED,
  SECTION_COUNT
};

/* The comment on each type gives the C type of its field. */
enum setting_type {
  SETTING_BOOLEAN,    /* bool */
  SETTING_INTEGER,    /* int */
  SETTING_SIZE,       /* uint64_t */
  SETTING_DURATION,   /* int64_t */
  SETTING_ROLE,       /* unsigned */
  SETTING_LEVEL,      /* pslite_log_level */
  SETTING_PINS,       /* enum transient_pins */
  SETTING_GPU_DIRECT, /* enum gpu_direct */
  SETTING_TEXT,       /* char[] */
  SETTING_SECRET,     /* char[]; never shown */
  SETTING_HOST,       /* char[] */
  SETTING_VANS,       /* struct van_list */
  SETTING_INTERFACES, /* struct interface_list */
  SETTING_CPUS        /* struct cpu_list */
};

/* A variable's value before it is parsed. */
struct setting_value {
  const char *variable;
  enum setting_source source;
  char text[SETTING_VALUE_CAPACITY];
  const char *notice; /* a warning to log if the value is used, or NULL */
};

enum translation {
  TRANSLATION_DONE,    /* the text now has the form that the setting accepts */
  TRANSLATION_UNSET,   /* the value leaves the setting unset */
  TRANSLATION_INVALID, /* the alias does not accept the value */
  TRANSLATION_FAILED   /* `error` says why */
};

/* Rewrites an alias's value. `settings` holds only the rows that come before the alias's row. */
typedef enum translation setting_translator(const struct settings *settings,
                                            struct setting_value *value, struct error *error);

/* Another variable that can give a setting. */
struct setting_alias {
  const char *name;
  const char *help;
  setting_translator *translate; /* NULL if the value needs no translation */
  const char *accepted;          /* describes the valid values; NULL if they are the setting's */
  unsigned roles; /* the alias applies only to a node with one of these roles; 0: to all */
  bool ambient;   /* it is often set for other reasons, so overriding it gives no warning */
};

struct setting {
  const char *name;
  enum setting_section section;
  enum setting_type type;
  size_t offset; /* of the field in struct settings */
  size_t size;
  int64_t least; /* the range of a number */
  int64_t most;
  bool required;
  const char *preset;      /* the default, which is parsed like any value; NULL means zero */
  const char *preset_help; /* what the default means, where `preset` doesn't say */
  const char *help;
  const struct setting_alias *aliases; /* in order of precedence; the last has no name */
};

extern const struct setting setting_table[];
extern const size_t setting_count;

/* These find the row of a member of struct settings, and the origin of its value. */
size_t setting_index_at(size_t offset);
#define INDEX_OF(member) setting_index_at(offsetof(struct settings, member))
#define ORIGIN(settings, member) (&(settings)->origins[INDEX_OF(member)])

/* Whether every required setting is set. */
bool settings_are_complete(const struct settings *settings);

/* ---- values.c ---- */

/* Removes the surrounding white space and quotes, by changing `*text` and `*size`. */
void setting_trim(const char **text, size_t *size);

bool setting_parse_boolean(const char *text, bool *value);
bool setting_parse_integer(const char *text, int64_t *value);
bool setting_parse_duration(const char *text, int64_t *value);

/* Parses `text` into the setting's field. Returns false if the text is not valid. */
bool setting_parse(const struct setting *setting, const char *text, struct settings *settings);

/* ---- show.c ---- */

struct accepted_text {
  char text[160];
};
struct accepted_text setting_accepted(const struct setting *setting);

/* ---- aliases.c ---- */

setting_translator setting_from_van_type;
setting_translator setting_from_enable_rdma;
setting_translator setting_from_enable_ucx;
setting_translator setting_from_port;
setting_translator setting_from_heartbeat_timeout;
setting_translator setting_from_verbose;
setting_translator setting_from_run_id;

/* ---- token.c ---- */

setting_translator setting_from_token_file;

/* ---- sources.c ---- */

/* Fails if an entry of `given` is not NAME=value. In this section, either list may be NULL. */
pslite_status settings_check_given(const char *const *given, struct error *error);

/* Finds the trimmed value of `variable`. If it is unset or empty, its source is
 * SETTING_FROM_DEFAULT. */
pslite_status settings_find(const char *const *given, const char *const *environment,
                            const char *variable, struct setting_value *value, struct error *error);

void settings_warn_of_unknown(const char *const *given, const char *const *environment,
                              struct log *log);

/* ---- layout.c ---- */

/* If a required setting is missing, fills in the settings that follow from a launcher's
 * variables. */
pslite_status settings_follow_launcher(struct settings *settings, const char *const *environment,
                                       struct error *error);

/* Fills in only the scheduler's address, from MASTER_ADDR and MASTER_PORT. */
pslite_status settings_follow_master(struct settings *settings, const char *const *environment,
                                     struct error *error);

/* ---- rules.c ---- */

/* Checks the settings against each other, and fills in those that follow from others. */
pslite_status settings_apply_rules(struct settings *settings, struct log *log, struct error *error);

/* Reads a token from `descriptor`, and closes it. Pass the result of open() directly, even if it is
 * -1. A failure's message begins with `name`. */
pslite_status token_read(int descriptor, const char *name, struct setting_value *value,
                         struct error *error);

#endif
