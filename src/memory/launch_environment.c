#include "memory/launch_environment.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_set(const char *name) {
  const char *value = getenv(name); // NOLINT(concurrency-mt-unsafe): the library never sets one
  return value && *value;
}

static bool exists(const char *root, const char *name) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s%s", root, name);
  return access(path, F_OK) == 0;
}

static void read_cgroups(const char *root, char *text, size_t capacity) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
  FILE *file = fopen(path, "re");
  text[0] = '\0';
  if (!file)
    return;
  text[fread(text, 1, capacity - 1, file)] = '\0';
  fclose(file);
}

/* Environments can be nested, and the innermost one sets the limit. A container does not inherit
 * Slurm's variables, so if they are set, Slurm is the innermost. */
enum launch_environment launch_environment_detect(const char *root) {
  char cgroups[4096];
  read_cgroups(root, cgroups, sizeof cgroups);
  if (is_set("SLURM_JOB_ID"))
    return LAUNCH_SLURM;
  if (is_set("KUBERNETES_SERVICE_HOST") || strstr(cgroups, "kubepods"))
    return LAUNCH_KUBERNETES;
  if (exists(root, "/.dockerenv") || exists(root, "/run/.containerenv") ||
      strstr(cgroups, "/docker/") || strstr(cgroups, "/docker-"))
    return LAUNCH_DOCKER;
  /* Logins and terminals run in systemd scopes, although they may inherit a service's variables. */
  if (strstr(cgroups, ".scope\n"))
    return LAUNCH_SHELL;
  return is_set("INVOCATION_ID") || strstr(cgroups, ".service\n") ? LAUNCH_SYSTEMD : LAUNCH_SHELL;
}

const char *launch_environment_memlock_fix(enum launch_environment environment) {
  switch (environment) {
  case LAUNCH_SYSTEMD:
    return "To lift the limit under systemd: set LimitMEMLOCK=infinity in the unit (for a user "
           "unit, in user@.service too)";
  case LAUNCH_DOCKER:
    return "To lift the limit in Docker: docker run --ulimit memlock=-1";
  case LAUNCH_KUBERNETES:
    return "To lift the limit in Kubernetes: set LimitMEMLOCK=infinity in the host's "
           "containerd.service, or give a container that runs as root the IPC_LOCK capability";
  case LAUNCH_SLURM:
    return "To lift the limit under Slurm: set PropagateResourceLimitsExcept=MEMLOCK in "
           "slurm.conf, and LimitMEMLOCK=infinity in slurmd.service";
  case LAUNCH_SHELL:
    break;
  }
  return "To lift the limit in a shell: ulimit -l unlimited; if that is refused, add "
         "\"USER - memlock unlimited\" to /etc/security/limits.conf and log in again";
}
