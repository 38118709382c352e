/* `--pid`: finds a job through the environment of one of its nodes on this host. */
#include "status/status.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
  struct address *address = context;
  if (strcmp(setting->name, "DMLC_PS_ROOT_URI") == 0)
    snprintf(address->host, sizeof address->host, "%s=%s", setting->name, setting->value);
  if (strcmp(setting->name, "DMLC_PS_ROOT_PORT") == 0)
    snprintf(address->port, sizeof address->port, "%s=%s", setting->name, setting->value);
}

bool copy_process_settings(int process, struct address *address) {
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/environ", process);
  FILE *file = fopen(path, "re");
  snprintf(path, sizeof path, "/proc/%d/cwd", process); /* PSLITE_TOKEN_FILE may be relative */
  bool is_read = file && read_environment(file) && chdir(path) == 0;
  if (!is_read)
    fprintf(stderr, "pslite status: cannot read the environment of process %d: %s\n", process,
            strerror(errno));
  if (file)
    fclose(file);
  if (!is_read)
    return false;
  setenv("PSLITE_LOG_LEVEL", "error", 1); /* the node has already printed any warnings */
  if (pslite_inspect_settings(NULL, save_address, address) == PSLITE_OK)
    return true;
  fprintf(stderr, "pslite status: in process %d, %s\n", process, pslite_last_error());
  return false;
}
