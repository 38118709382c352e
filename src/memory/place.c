#include "memory/place.h"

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

/* These nest, and the innermost sets the limit. A container doesn't inherit Slurm's variables, so
 * where they are seen, Slurm is the innermost. */
enum place place_detect(const char *root) {
  char cgroups[4096];
  read_cgroups(root, cgroups, sizeof cgroups);
  if (is_set("SLURM_JOB_ID"))
    return PLACE_SLURM;
  if (is_set("KUBERNETES_SERVICE_HOST") || strstr(cgroups, "kubepods"))
    return PLACE_KUBERNETES;
  if (exists(root, "/.dockerenv") || exists(root, "/run/.containerenv") ||
      strstr(cgroups, "/docker/") || strstr(cgroups, "/docker-"))
    return PLACE_DOCKER;
  /* Logins and terminals run in scopes, though they may inherit a service's variables. */
  if (strstr(cgroups, ".scope\n"))
    return PLACE_SHELL;
  return is_set("INVOCATION_ID") || strstr(cgroups, ".service\n") ? PLACE_SYSTEMD : PLACE_SHELL;
}

const char *place_memlock_fix(enum place place) {
  switch (place) {
  case PLACE_SYSTEMD:
    return "To lift the limit under systemd: set LimitMEMLOCK=infinity in the unit (for a user "
           "unit, in user@.service too)";
  case PLACE_DOCKER:
    return "To lift the limit in Docker: docker run --ulimit memlock=-1";
  case PLACE_KUBERNETES:
    return "To lift the limit in Kubernetes: set LimitMEMLOCK=infinity in the host's "
           "containerd.service, or give a container that runs as root the IPC_LOCK capability";
  case PLACE_SLURM:
    return "To lift the limit under Slurm: set PropagateResourceLimitsExcept=MEMLOCK in "
           "slurm.conf, and LimitMEMLOCK=infinity in slurmd.service";
  case PLACE_SHELL:
    break;
  }
  return "To lift the limit in a shell: ulimit -l unlimited; if that is refused, add "
         "\"USER - memlock unlimited\" to /etc/security/limits.conf and log in again";
}
