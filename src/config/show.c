/* Describes settings in words: the values that each accepts, and the value that it has. */
#include "config/table.h"

#include "base/clock.h"
#include "base/text.h"

#include <inttypes.h>
#include <sched.h>

struct accepted_text setting_accepted(const struct setting *setting) {
  struct accepted_text result = {""};
  char *text = result.text;
  size_t capacity = sizeof result.text;
  switch (setting->type) {
  case SETTING_BOOLEAN:
    return (struct accepted_text){"1 or 0 (also true or false, on or off, yes or no)"};
  case SETTING_ROLE:
    return (struct accepted_text){"scheduler, server, worker or joint"};
  case SETTING_LEVEL:
    return (struct accepted_text){"error, warning, info or debug"};
  case SETTING_PINS:
    return (struct accepted_text){"auto, off or always"};
  case SETTING_GPU_DIRECT:
    return (struct accepted_text){"auto, off or require"};
  case SETTING_HOST:
    return (struct accepted_text){"a host name or an IPv4 or IPv6 address, without a port"};
  case SETTING_VANS:
    return (struct accepted_text){"names of vans separated by commas, such as rdma,zmq"};
  case SETTING_INTERFACES:
    text_append(text, capacity,
                "up to %d names of interfaces separated by commas, such as eth0,eth1",
                MAX_NAMED_INTERFACES);
    break;
  case SETTING_CPUS:
    text_append(text, capacity, "numbers and ranges of cores below %d, such as 0,2-5", CPU_SETSIZE);
    break;
  case SETTING_INTEGER:
    text_append(text, capacity, "a whole number from %" PRId64 " to %" PRId64, setting->least,
                setting->most);
    break;
  case SETTING_SIZE:
    text_append(text, capacity, "a size from %s to %s, such as 65536, 64M or 64MiB",
                size_text((uint64_t)setting->least).text, size_text((uint64_t)setting->most).text);
    break;
  case SETTING_DURATION:
    text_append(text, capacity, "a time from %s to %" PRId64 " days, such as 30, 30s, 500ms or 5m",
                duration_text(setting->least).text, setting->most / (SECOND * 3600 * 24));
    break;
  case SETTING_TEXT:
  case SETTING_SECRET:
    text_append(text, capacity, "one line of up to %zu bytes", setting->size - 1);
    break;
  }
  return result;
}

static const char *level_name(pslite_log_level level) {
  static const char *const names[] = {"error", "warning", "info", "debug"};
  return names[level - PSLITE_LOG_ERROR];
}

static const char *pins_name(enum transient_pins choice) {
  static const char *const names[] = {"auto", "off", "always"};
  return names[choice];
}

static const char *gpu_direct_name(enum gpu_direct choice) {
  static const char *const names[] = {"auto", "off", "require"};
  return names[choice];
}

/* Writes a size exactly, whereas size_text rounds it. */
static void show_size(uint64_t size, char *text, size_t capacity) {
  static const char *const units[] = {"", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; size > 0 && size % 1024 == 0 && unit + 1 < COUNT_OF(units); unit++)
    size /= 1024;
  text_append(text, capacity, "%" PRIu64 "%s", size, units[unit]);
}

static void show_duration(int64_t time, char *text, size_t capacity) {
  text_append(text, capacity, "%" PRId64, time / SECOND);
  int64_t fraction = time % SECOND;
  int places = 9;
  for (; fraction > 0 && fraction % 10 == 0; places--)
    fraction /= 10;
  if (fraction > 0)
    text_append(text, capacity, ".%0*" PRId64, places, fraction);
  text_append(text, capacity, "s");
}

static void show(const struct setting *setting, const void *field, char *text, size_t capacity) {
  const struct van_list *vans = NULL;
  const struct interface_list *interfaces = NULL;
  const struct cpu_list *cpus = NULL;
  switch (setting->type) {
  case SETTING_BOOLEAN:
    text_append(text, capacity, "%d", *(const bool *)field);
    break;
  case SETTING_INTEGER:
    text_append(text, capacity, "%d", *(const int *)field);
    break;
  case SETTING_SIZE:
    show_size(*(const uint64_t *)field, text, capacity);
    break;
  case SETTING_DURATION:
    show_duration(*(const int64_t *)field, text, capacity);
    break;
  case SETTING_ROLE:
    text_append(text, capacity, "%s", role_name(*(const unsigned *)field));
    break;
  case SETTING_LEVEL:
    text_append(text, capacity, "%s", level_name(*(const pslite_log_level *)field));
    break;
  case SETTING_PINS:
    text_append(text, capacity, "%s", pins_name(*(const enum transient_pins *)field));
    break;
  case SETTING_GPU_DIRECT:
    text_append(text, capacity, "%s", gpu_direct_name(*(const enum gpu_direct *)field));
    break;
  case SETTING_TEXT:
  case SETTING_HOST:
    text_append(text, capacity, "%s", (const char *)field);
    break;
  case SETTING_SECRET:
    text_append(text, capacity, "%s", *(const char *)field ? "(hidden)" : "");
    break;
  case SETTING_VANS:
    vans = field;
    for (unsigned i = 0; i < vans->count; i++)
      text_append(text, capacity, "%s%s", i ? "," : "", vans->names[i]);
    break;
  case SETTING_INTERFACES:
    interfaces = field;
    for (unsigned i = 0; i < interfaces->count; i++)
      text_append(text, capacity, "%s%s", i ? "," : "", interfaces->names[i]);
    break;
  case SETTING_CPUS:
    cpus = field;
    for (unsigned i = 0; i < cpus->count; i++)
      text_append(text, capacity, "%s%d", i ? "," : "", cpus->numbers[i]);
    break;
  }
}

bool settings_describe(const struct settings *settings, size_t index,
                       struct setting_description *description) {
  if (index >= setting_count)
    return false;
  const struct setting *setting = &setting_table[index];
  *description =
      (struct setting_description){.name = setting->name, .origin = settings->origins[index]};
  if (setting->preset || description->origin.source != SETTING_FROM_DEFAULT)
    show(setting, (const char *)settings + setting->offset, description->value,
         sizeof description->value);
  return true;
}
