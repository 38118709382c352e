/* The table of settings, from which come their parsing, the warning about unknown names and the
 * reference page. Only the settings_*.c files and their tests need this. */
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

/* Each with the C type of its field. */
enum setting_type {
  SETTING_BOOLEAN,    /* bool */
  SETTING_INTEGER,    /* int */
  SETTING_SIZE,       /* uint64_t */
  SETTING_DURATION,   /* int64_t */
  SETTING_ROLE,       /* unsigned */
  SETTING_LEVEL,      /* pslite_log_level */
  SETTING_GPU_DIRECT, /* enum gpu_direct */
  SETTING_TEXT,       /* char[] */
  SETTING_SECRET,     /* char[]; never shown */
  SETTING_HOST,       /* char[] */
  SETTING_VANS,       /* struct van_list */
  SETTING_CPUS        /* struct cpu_list */
};

/* A variable's value on its way to a setting. */
struct setting_value {
  const char *variable;
  enum setting_source source;
  char text[SETTING_VALUE_CAPACITY];
  const char *notice; /* to log if the value is used; may be NULL */
};

enum translation {
  TRANSLATION_DONE,     /* the text is now the setting's own form */
  TRANSLATION_UNSET,    /* the value asks for nothing */
  TRANSLATION_NONSENSE, /* it is not one of those accepted */
  TRANSLATION_FAILED    /* `error` says why */
};

/* `settings` holds the rows above the alias's own. */
typedef enum translation setting_translator(const struct settings *settings,
                                            struct setting_value *value, struct error *error);

/* Another variable that can give a setting. */
struct setting_alias {
  const char *name;
  const char *help;
  setting_translator *translate; /* NULL: the value is taken as it is */
  const char *accepted;          /* NULL: what the setting accepts */
  unsigned roles;                /* it counts only for a node with one of these; 0: for all */
  bool ambient;                  /* often set for other reasons, so overriding it is no news */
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
  const char *preset;      /* the default, parsed like any value; NULL: zero */
  const char *preset_help; /* what the default means, where `preset` doesn't say */
  const char *help;
  const struct setting_alias *aliases; /* in order of precedence, up to one without a name */
};

extern const struct setting setting_table[];
extern const size_t setting_count;

/* The row of a member of struct settings, and where its value came from. */
size_t setting_index_at(size_t offset);
#define INDEX_OF(member) setting_index_at(offsetof(struct settings, member))
#define ORIGIN(settings, member) (&(settings)->origins[INDEX_OF(member)])

/* Whether every required setting is set. */
bool settings_are_complete(const struct settings *settings);

/* settings_values.c */

/* Narrows `*text` and `*size` to what lies within any white space and quotes. */
void setting_trim(const char **text, size_t *size);

bool setting_parse_boolean(const char *text, bool *value);
bool setting_parse_integer(const char *text, int64_t *value);
bool setting_parse_duration(const char *text, int64_t *value);

/* Stores `text` in the setting's field, or returns false. */
bool setting_parse(const struct setting *setting, const char *text, struct settings *settings);

/* settings_show.c */

struct accepted_text {
  char text[160];
};
struct accepted_text setting_accepted(const struct setting *setting);

/* settings_aliases.c */

setting_translator setting_from_van_type;
setting_translator setting_from_enable_rdma;
setting_translator setting_from_enable_ucx;
setting_translator setting_from_port;
setting_translator setting_from_heartbeat_timeout;
setting_translator setting_from_verbose;
setting_translator setting_from_run_id;

/* settings_token.c */

setting_translator setting_from_token_file;

/* settings_sources.c */

/* Fails if an entry of `given` is not NAME=value. Either list may be NULL, here and below. */
pslite_status settings_check_given(const char *const *given, struct error *error);

/* Finds the trimmed value of `variable`. An unset or empty one has SETTING_FROM_DEFAULT. */
pslite_status settings_find(const char *const *given, const char *const *environment,
                            const char *variable, struct setting_value *value, struct error *error);

void settings_warn_of_unknown(const char *const *given, const char *const *environment,
                              struct log *log);

/* settings_layout.c */

/* Where a required setting is missing, fills in what follows from a launcher's variables. */
pslite_status settings_follow_launcher(struct settings *settings, const char *const *environment,
                                       struct error *error);

/* Fills in only the scheduler's address, from MASTER_ADDR and MASTER_PORT. */
pslite_status settings_follow_master(struct settings *settings, const char *const *environment,
                                     struct error *error);

/* settings_rules.c */

/* Checks the settings against each other, and fills in those that follow from others. */
pslite_status settings_apply_rules(struct settings *settings, struct log *log, struct error *error);

/* Reads a token from what open() has just returned, and closes that. A failure's message begins
 * with `name`. */
pslite_status token_read(int descriptor, const char *name, struct setting_value *value,
                         struct error *error);

#endif
