/* Detects what started the process, because the way to lift a limit depends on that. */
#ifndef PSLITE_MEMORY_LAUNCH_ENVIRONMENT_H
#define PSLITE_MEMORY_LAUNCH_ENVIRONMENT_H

enum launch_environment {
  LAUNCH_SHELL,
  LAUNCH_SYSTEMD,
  LAUNCH_DOCKER,
  LAUNCH_KUBERNETES,
  LAUNCH_SLURM
};

/* Looks at environment variables and at the files under `root`, which is "" for the real files. */
enum launch_environment launch_environment_detect(const char *root);

/* Returns one line of static text that says how to lift RLIMIT_MEMLOCK in that environment. */
const char *launch_environment_memlock_fix(enum launch_environment environment);

#endif
