/* Reports the libraries' versions, the system and launch environment, and the process's limits. */
#include "doctor/host.h"

#include "doctor/files.h"
#include "memory/budget.h"
#include "memory/launch_environment.h"
#include "pslite/version.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

static void report_versions(struct report *report) {
  char lines[1024];
  char summary[sizeof lines] = "";
  pslite_describe_libraries(lines, sizeof lines);
  for (const char *line = lines; *line;) {
    size_t length = strcspn(line, "\n");
    text_append(summary, sizeof summary, ", %.*s", (int)length, line);
    line += length + (line[length] != '\0');
  }
  report_heading(report, PSLITE_FACT_TOPIC, "versions", "pslite %s%s", pslite_version(), summary);
  report_text(report, "pslite", pslite_version());
  char *rest = NULL;
  for (char *name = strtok_r(lines, " ", &rest); name; name = strtok_r(NULL, " ", &rest))
    report_text(report, name, strtok_r(NULL, "\n", &rest));
}

static void report_system(struct report *report, const char *root) {
  static const struct {
    const char *name, *phrase;
  } environments[] = {[LAUNCH_SHELL] = {"shell", "in a shell"},
                      [LAUNCH_SYSTEMD] = {"systemd", "under systemd"},
                      [LAUNCH_DOCKER] = {"docker", "in a container"},
                      [LAUNCH_KUBERNETES] = {"kubernetes", "in Kubernetes"},
                      [LAUNCH_SLURM] = {"slurm", "under Slurm"}};
  enum launch_environment environment = launch_environment_detect(root);
  struct utsname system = {0};
  uname(&system);
  char name[sizeof system.nodename];
  text_escape(name, sizeof name, system.nodename, strlen(system.nodename));
  cpu_set_t allowed;
  int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : -1;
  struct short_text usable = {""};
  if (cores > 0)
    text_append(usable.text, sizeof usable.text, ", %d usable core%s", cores, cores > 1 ? "s" : "");
  report_heading(report, PSLITE_FACT_TOPIC, "host", "%s, Linux %s on %s%s, %s", name,
                 system.release, system.machine, usable.text, environments[environment].phrase);
  report_text(report, "name", name);
  report_text(report, "kernel", system.release);
  report_text(report, "machine", system.machine);
  report_number(report, "cores", (size_t)cores);
  report_text(report, "place", environments[environment].name);
}

static struct short_text count_text(size_t count) {
  struct short_text text;
  snprintf(text.text, sizeof text.text, "%zu", count);
  return text;
}

static struct short_text limits_text(size_t soft, size_t hard, bool are_sizes) {
  struct short_text texts[2], both = {""};
  size_t limits[] = {soft, hard};
  for (size_t i = 0; i < 2; i++)
    texts[i] = limits[i] == SIZE_MAX ? (struct short_text){"unlimited"}
               : are_sizes           ? size_text(limits[i])
                                     : count_text(limits[i]);
  text_append(both.text, sizeof both.text, "%s", texts[0].text);
  if (soft != hard)
    text_append(both.text, sizeof both.text, " (hard: %s)", texts[1].text);
  return both;
}

static void report_limits(struct report *report, const char *root) {
  struct memlock memlock = budget_read_memlock();
  struct rlimit files = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_NOFILE, &files);
  struct short_text mappings = files_line("%s/proc/sys/vm/max_map_count", root);
  report_heading(report, PSLITE_FACT_TOPIC, "limits",
                 "memlock %s, descriptors %s, vm.max_map_count %s",
                 limits_text(memlock.soft, memlock.hard, true).text,
                 limits_text(files.rlim_cur, files.rlim_max, false).text,
                 mappings.text[0] ? mappings.text : "unknown");
  report_number(report, "memlock_soft", memlock.soft);
  report_number(report, "memlock_hard", memlock.hard);
  report_number(report, "descriptors_soft", files.rlim_cur);
  report_number(report, "descriptors_hard", files.rlim_max);
  report_number(report, "max_map_count", files_number(mappings));
}

void host_report(struct report *report, const char *root) {
  report_versions(report);
  report_system(report, root);
  report_limits(report, root);
}

/* Returns the value to show for an entry of the environment and writes its name, or returns NULL.
 * Some providers of libfabric take a UUID as the key of a job. */
static const char *read_variable(const char *entry, struct short_text *name) {
  const char *equals = strchr(entry, '=');
  if (!equals || (strncmp(entry, "FI_", 3) != 0 && strncmp(entry, "HWLOC_", 6) != 0))
    return NULL;
  text_escape(name->text, sizeof name->text, entry, (size_t)(equals - entry));
  return strstr(name->text, "_UUID") ? "(hidden)" : equals + 1;
}

void host_report_environment(struct report *report) {
  char summary[2 * ERROR_CAPACITY] = "", shown[ERROR_CAPACITY / 2];
  struct short_text name;
  for (char **entry = environ; entry && *entry; entry++) {
    const char *value = read_variable(*entry, &name);
    if (!value)
      continue;
    text_escape(shown, sizeof shown, value, strlen(value));
    text_append(summary, sizeof summary, "%s%s=%s", summary[0] ? "\n" : "", name.text, shown);
  }
  report_heading(report, PSLITE_FACT_TOPIC, "environment", "%s", summary);
  for (char **entry = environ; entry && *entry; entry++) {
    const char *value = read_variable(*entry, &name);
    if (value)
      report_text(report, name.text, value);
  }
}
