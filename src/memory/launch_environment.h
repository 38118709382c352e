/* Where the process runs, which decides how its limits are lifted. */
#ifndef PSLITE_MEMORY_LAUNCH_ENVIRONMENT_H
#define PSLITE_MEMORY_LAUNCH_ENVIRONMENT_H

enum launch_environment {
  LAUNCH_SHELL,
  LAUNCH_SYSTEMD,
  LAUNCH_DOCKER,
  LAUNCH_KUBERNETES,
  LAUNCH_SLURM
};

/* Judges by the environment and by the files under `root`, which is "" for the real ones. */
enum launch_environment launch_environment_detect(const char *root);

/* How to lift RLIMIT_MEMLOCK there. Static text of one line. */
const char *launch_environment_memlock_fix(enum launch_environment environment);

#endif
