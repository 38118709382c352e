/* The subcommands of `pslite`. Each folder NAME in tools/ defines NAME_subcommand. The build
 * generates SUBCOMMAND_LIST from the folders, so a new subcommand needs only a new folder. */
#ifndef PSLITE_TOOLS_SUBCOMMANDS_H
#define PSLITE_TOOLS_SUBCOMMANDS_H

#include "subcommand_list.h"

#define EXIT_USAGE 2

/* The name of the process that `pslite run` starts to watch over a job's nodes. */
#define SUPERVISOR_NAME "pslite-keeper"

struct subcommand {
  const char *name;
  /* Runs the subcommand and returns the exit status. argv[0] is the subcommand's name. It must
   * handle --help. */
  int (*main)(int argc, char **argv);
  const char *summary;
  const char *aliases[2]; /* other spellings of the name, such as "--help" */
};

#define DECLARE_SUBCOMMAND(name) extern const struct subcommand name##_subcommand;
SUBCOMMAND_LIST(DECLARE_SUBCOMMAND)

#endif
