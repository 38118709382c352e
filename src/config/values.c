/* Parses values as people type them, independently of the process's locale. */
#include "config/table.h"

#include "base/clock.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <sched.h>
#include <string.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define BLANKS " \t"

static bool drop_start(const char **text, size_t *size, const char *mark) {
  size_t length = strlen(mark);
  if (*size < length || memcmp(*text, mark, length) != 0)
    return false;
  *text += length;
  *size -= length;
  return true;
}

static bool drop_end(const char *text, size_t *size, const char *mark) {
  size_t length = strlen(mark);
  if (*size < length || memcmp(text + *size - length, mark, length) != 0)
    return false;
  *size -= length;
  return true;
}

void setting_trim(const char **text, size_t *size) {
  /* These include what editors and web pages add: no-break space, zero-width space and byte order
   * mark. */
  static const char *const spaces[] = {" ", "\t", "\r", "\n", "\u00a0", "\u200b", "\ufeff"};
  static const char *const quotes[][2] = {
      {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
  for (size_t before = SIZE_MAX; *size < before;) {
    before = *size;
    for (size_t i = 0; i < COUNT_OF(spaces); i++) {
      drop_start(text, size, spaces[i]);
      drop_end(*text, size, spaces[i]);
    }
    for (size_t i = 0; i < COUNT_OF(quotes); i++) {
      size_t inner = *size;
      if (drop_end(*text, &inner, quotes[i][1]) && drop_start(text, &inner, quotes[i][0]))
        *size = inner;
    }
  }
}

/* A word that stands for a value. A list of words ends with one that has no spellings. */
struct word {
  const char *spellings; /* lower case, separated by | */
  int64_t value;
};

static bool parse_word(const struct word *words, const char *text, int64_t *value) {
  size_t size = strlen(text);
  for (; words->spellings; words++)
    for (const char *spelling = words->spellings;; spelling++) {
      size_t length = strcspn(spelling, "|");
      if (length == size && text_same_word(spelling, text, size)) {
        *value = words->value;
        return true;
      }
      spelling += length;
      if (!*spelling)
        break;
    }
  return false;
}

bool setting_parse_boolean(const char *text, bool *value) {
  static const struct word words[] = {{"1|true|on|yes|y", 1}, {"0|false|off|no|n", 0}, {0}};
  int64_t number = 0;
  bool known = parse_word(words, text, &number);
  *value = number != 0;
  return known;
}

/* Takes one or more digits from the start of `*text`. */
static bool take_number(const char **text, int64_t *value) {
  size_t length = strspn(*text, DIGITS);
  *value = 0;
  for (size_t i = 0; i < length; i++)
    if (__builtin_mul_overflow(*value, 10, value) ||
        __builtin_add_overflow(*value, (*text)[i] - '0', value))
      return false;
  *text += length;
  return length > 0;
}

bool setting_parse_integer(const char *text, int64_t *value) {
  bool negative = *text == '-';
  text += negative || *text == '+';
  if (!take_number(&text, value) || *text)
    return false;
  *value = negative ? -*value : *value;
  return true;
}

/* Parses a decimal number followed by one of `units`. The result is rounded down to a whole
 * number. */
static bool parse_quantity(const struct word *units, const char *text, int64_t *value) {
  int64_t whole = 0;
  int64_t unit = 0;
  text += *text == '+';
  if (*text != '.' && !take_number(&text, &whole))
    return false;
  const char *fraction = text + (*text == '.');
  size_t places = strspn(fraction, DIGITS);
  if (*text == '.' && places == 0)
    return false;
  text = fraction + places;
  if (!parse_word(units, text + strspn(text, BLANKS), &unit) || (unit == 1 && places > 0))
    return false;
  int64_t part = 0;
  while (places-- > 0)
    part = (part + (fraction[places] - '0') * unit) / 10;
  return !__builtin_mul_overflow(whole, unit, value) &&
         !__builtin_add_overflow(*value, part, value);
}

static bool parse_size(const char *text, int64_t *value) {
  static const struct word units[] = {{"|b|byte|bytes", 1},       {"k|kb|ki|kib", KIB},
                                      {"m|mb|mi|mib", MIB},       {"g|gb|gi|gib", GIB},
                                      {"t|tb|ti|tib", KIB * GIB}, {0}};
  return parse_quantity(units, text, value);
}

bool setting_parse_duration(const char *text, int64_t *value) {
  static const struct word units[] = {{"ms|msec", MILLISECOND},
                                      {"|s|sec|secs|second|seconds", SECOND},
                                      {"m|min|mins|minute|minutes", SECOND * 60},
                                      {"h|hr|hour|hours", SECOND * 3600},
                                      {"d|day|days", SECOND * 3600 * 24},
                                      {0}};
  return parse_quantity(units, text, value);
}

static bool parse_text(const char *text, size_t size, char *field, size_t capacity) {
  if (size >= capacity)
    return false;
  for (size_t i = 0; i < size; i++)
    if ((unsigned char)text[i] < ' ' || text[i] == 0x7f)
      return false;
  memcpy(field, text, size);
  field[size] = '\0';
  return true;
}

static bool is_name(const char *text) {
  return *text && !text[strspn(text, LETTERS DIGITS "._-")];
}

static bool is_ipv6(const char *text) {
  char address[INET6_ADDRSTRLEN];
  struct in6_addr parsed;
  size_t length = strcspn(text, "%");
  return parse_text(text, length, address, sizeof address) &&
         inet_pton(AF_INET6, address, &parsed) == 1 &&
         (!text[length] || is_name(text + length + 1));
}

static bool parse_host(const char *text, char *field, size_t capacity) {
  size_t size = strlen(text);
  if (drop_start(&text, &size, "[") && !drop_end(text, &size, "]"))
    return false;
  if (!parse_text(text, size, field, capacity))
    return false;
  /* No host name consists only of digits and dots. 10.0.0 and 10.0.0.256 are therefore typing
   * errors, and the node must not wait for them to resolve. */
  struct in_addr parsed;
  if (!field[strspn(field, DIGITS ".")])
    return inet_pton(AF_INET, field, &parsed) == 1;
  return is_name(field) || is_ipv6(field);
}

int settings_van_index(const struct van_list *vans, const char *name) {
  for (unsigned i = 0; i < vans->count; i++)
    if (strcmp(vans->names[i], name) == 0)
      return (int)i;
  return -1;
}

static bool parse_vans(const char *text, struct van_list *vans) {
  static const char separators[] = ",;" BLANKS;
  *vans = (struct van_list){0};
  for (text += strspn(text, separators); *text; text += strspn(text, separators)) {
    char name[VAN_NAME_CAPACITY] = "";
    size_t length = strspn(text, LETTERS DIGITS "_-");
    if (length == 0 || length >= sizeof name)
      return false;
    for (size_t i = 0; i < length; i++)
      name[i] = text_lower(*text++);
    if (settings_van_index(vans, name) >= 0)
      continue;
    if (vans->count == MAX_VANS)
      return false;
    memcpy(vans->names[vans->count++], name, sizeof name);
  }
  return vans->count > 0;
}

int settings_interface_index(const struct interface_list *interfaces, const char *name) {
  for (unsigned i = 0; i < interfaces->count; i++)
    if (strcmp(interfaces->names[i], name) == 0)
      return (int)i;
  return -1;
}

static bool parse_interfaces(const char *text, struct interface_list *interfaces) {
  *interfaces = (struct interface_list){0};
  while (*text) {
    const char *start = text;
    size_t length = strcspn(text, ",");
    text += length + (text[length] == ',');
    setting_trim(&start, &length);
    char name[SETTING_TEXT_CAPACITY];
    if (!parse_text(start, length, name, sizeof name))
      return false;
    if (length == 0 || settings_interface_index(interfaces, name) >= 0)
      continue;
    if (interfaces->count == MAX_NAMED_INTERFACES)
      return false;
    memcpy(interfaces->names[interfaces->count++], name, length + 1);
  }
  return interfaces->count > 0;
}

static bool parse_cpus(const char *text, struct cpu_list *cpus) {
  *cpus = (struct cpu_list){0};
  while (*text) {
    int64_t first = 0;
    if (!take_number(&text, &first))
      return false;
    int64_t last = first;
    text += strspn(text, BLANKS);
    if (*text == '-') {
      text += 1 + strspn(text + 1, BLANKS);
      if (!take_number(&text, &last))
        return false;
    }
    if (last < first || last >= CPU_SETSIZE)
      return false;
    /* A range may name more cores than there can be threads. The further cores are ignored. */
    for (; first <= last && cpus->count < MAX_THREADS; first++)
      cpus->numbers[cpus->count++] = (int)first;
    text += strspn(text, "," BLANKS);
  }
  return true;
}

static bool parse_number(const struct setting *setting, const char *text, int64_t *number) {
  bool parsed = false;
  if (setting->type == SETTING_SIZE)
    parsed = parse_size(text, number);
  else if (setting->type == SETTING_DURATION)
    parsed = setting_parse_duration(text, number);
  else
    parsed = setting_parse_integer(text, number);
  return parsed && *number >= setting->least && *number <= setting->most;
}

bool setting_parse(const struct setting *setting, const char *text, struct settings *settings) {
  static const struct word roles[] = {{"scheduler", PSLITE_SCHEDULER},
                                      {"server", PSLITE_SERVER},
                                      {"worker", PSLITE_WORKER},
                                      {"joint", PSLITE_SERVER | PSLITE_WORKER},
                                      {0}};
  static const struct word levels[] = {{"error", PSLITE_LOG_ERROR},
                                       {"warning|warn", PSLITE_LOG_WARNING},
                                       {"info", PSLITE_LOG_INFO},
                                       {"debug", PSLITE_LOG_DEBUG},
                                       {0}};
  static const struct word pins[] = {{"auto|1|true|on|yes", TRANSIENT_PINS_AUTO},
                                     {"off|0|false|no", TRANSIENT_PINS_OFF},
                                     {"always", TRANSIENT_PINS_ALWAYS},
                                     {0}};
  static const struct word gpu_directs[] = {{"auto|1|true|on|yes", GPU_DIRECT_AUTO},
                                            {"off|0|false|no", GPU_DIRECT_OFF},
                                            {"require|required", GPU_DIRECT_REQUIRE},
                                            {0}};
  void *field = (char *)settings + setting->offset;
  int64_t number = 0;
  bool parsed = false;
  switch (setting->type) {
  case SETTING_BOOLEAN:
    return setting_parse_boolean(text, field);
  case SETTING_INTEGER:
    parsed = parse_number(setting, text, &number);
    *(int *)field = (int)number;
    return parsed;
  case SETTING_SIZE:
  case SETTING_DURATION:
    return parse_number(setting, text, field);
  case SETTING_ROLE:
    parsed = parse_word(roles, text, &number);
    *(unsigned *)field = (unsigned)number;
    return parsed;
  case SETTING_LEVEL:
    parsed = parse_word(levels, text, &number);
    *(pslite_log_level *)field = (pslite_log_level)number;
    return parsed;
  case SETTING_PINS:
    parsed = parse_word(pins, text, &number);
    *(enum transient_pins *)field = (enum transient_pins)number;
    return parsed;
  case SETTING_GPU_DIRECT:
    parsed = parse_word(gpu_directs, text, &number);
    *(enum gpu_direct *)field = (enum gpu_direct)number;
    return parsed;
  case SETTING_TEXT:
  case SETTING_SECRET:
    return parse_text(text, strlen(text), field, setting->size);
  case SETTING_HOST:
    return parse_host(text, field, setting->size);
  case SETTING_VANS:
    return parse_vans(text, field);
  case SETTING_INTERFACES:
    return parse_interfaces(text, field);
  case SETTING_CPUS:
    return parse_cpus(text, field);
  }
  return false;
}
