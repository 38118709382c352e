#include "job_address.h"

#include <pslite/inspect.h>

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_SECONDS 86400

/* Returns whether an environment entry is a setting or a launcher's variable. No other entry is
 * copied from the other process. */
static bool is_job_variable(const char *entry) {
  static const char *const prefixes[] = {
      "DMLC_",         "PSLITE_", "MASTER_", "RANK=", "WORLD_SIZE=", "LOCAL_WORLD_SIZE=",
      "TORCHELASTIC_", "OMPI_",   "PMI",     "MPI_",  "SLURM_",      "HOME="};
  for (size_t i = 0; i < sizeof prefixes / sizeof prefixes[0]; i++)
    if (strncmp(entry, prefixes[i], strlen(prefixes[i])) == 0)
      return true;
  return false;
}

static bool read_environment(FILE *file) {
  char *entry = NULL;
  size_t capacity = 0;
  bool is_read = clearenv() == 0;
  while (is_read && getdelim(&entry, &capacity, '\0', file) > 0) {
    char *equals = strchr(entry, '=');
    if (!equals || !is_job_variable(entry))
      continue;
    *equals = '\0';
    is_read = setenv(entry, equals + 1, 0) == 0;
  }
  free(entry);
  return is_read && !ferror(file);
}

/* Saves the scheduler's address from the settings. pslite_inspect_settings derives it from a
 * launcher's variables as a node would, which pslite_inspect_job does not do. */
static void save_address(void *context, const pslite_setting *setting) {
  struct job_address *address = context;
  if (strcmp(setting->name, "DMLC_PS_ROOT_URI") == 0)
    snprintf(address->host, sizeof address->host, "%s=%s", setting->name, setting->value);
  if (strcmp(setting->name, "DMLC_PS_ROOT_PORT") == 0)
    snprintf(address->port, sizeof address->port, "%s=%s", setting->name, setting->value);
}

static bool copy_process_settings(const char *command, struct job_address *address) {
  int process = address->process;
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/environ", process);
  FILE *file = fopen(path, "re");
  snprintf(path, sizeof path, "/proc/%d/cwd", process); /* PSLITE_TOKEN_FILE may be relative */
  bool is_read = file && read_environment(file) && chdir(path) == 0;
  if (!is_read)
    fprintf(stderr, "%s: cannot read the environment of process %d: %s\n", command, process,
            strerror(errno));
  if (file)
    fclose(file);
  if (!is_read)
    return false;
  setenv("PSLITE_LOG_LEVEL", "error", 1); /* the node has already printed any warnings */
  if (pslite_inspect_settings(NULL, save_address, address) == PSLITE_OK)
    return true;
  fprintf(stderr, "%s: in process %d, %s\n", command, process, pslite_last_error());
  return false;
}

bool parse_seconds(const char *command, const char *option, const char *text, double *seconds) {
  char *end;
  *seconds = strtod(text, &end);
  if (end != text && !*end && *seconds >= 0.01 && *seconds <= MAX_SECONDS)
    return true;
  fprintf(stderr, "%s: %s takes seconds from 0.01 to %d\n", command, option, MAX_SECONDS);
  return false;
}

bool job_address_parse_process(const char *command, const char *text, struct job_address *address) {
  char *end;
  long number = strtol(text, &end, 10);
  address->process = !*end && number > 0 && number <= INT_MAX ? (int)number : 0;
  if (!address->process)
    fprintf(stderr, "%s: --pid takes the id of one process\n", command);
  return address->process != 0;
}

/* Splits HOST:PORT, [IPV6]:PORT or a host alone. The library checks the parts later. */
static void parse_address(const char *text, struct job_address *address) {
  const char *colon = strrchr(text, ':');
  bool has_port = colon && (colon == strchr(text, ':') || colon[-1] == ']');
  snprintf(address->host, sizeof address->host, "DMLC_PS_ROOT_URI=%.*s",
           (int)(has_port ? (size_t)(colon - text) : strlen(text)), text);
  if (has_port)
    snprintf(address->port, sizeof address->port, "DMLC_PS_ROOT_PORT=%s", colon + 1);
}

bool job_address_resolve(const char *command, const char *text, struct job_address *address) {
  if (address->process && !copy_process_settings(command, address))
    return false;
  if (text)
    parse_address(text, address);
  return true;
}

pslite_options job_address_options(struct job_address *address) {
  address->settings[0] = *address->host ? address->host : NULL;
  address->settings[1] = *address->port ? address->port : NULL;
  return (pslite_options){.struct_size = sizeof(pslite_options), .settings = address->settings};
}

void job_address_print_failure(const char *command, const struct job_address *address,
                               pslite_status status) {
  fprintf(stderr, "%s: %s\n", command, pslite_last_error());
  if (status == PSLITE_BAD_SETTING && !*address->host && !address->process)
    fputs("  To name a job, give HOST:PORT, or --pid with one of its nodes on this host.\n",
          stderr);
}
