/* Where the process runs, which decides how its limits are lifted. */
#ifndef PSLITE_MEMORY_PLACE_H
#define PSLITE_MEMORY_PLACE_H

enum place { PLACE_SHELL, PLACE_SYSTEMD, PLACE_DOCKER, PLACE_KUBERNETES, PLACE_SLURM };

/* Judges by the environment and by the files under `root`, which is "" for the real ones. */
enum place place_detect(const char *root);

/* How to lift RLIMIT_MEMLOCK there. Static text of one line. */
const char *place_memlock_fix(enum place place);

#endif
