/* The subcommands of `pslite`. Each folder NAME here defines NAME_subcommand. */
#ifndef PSLITE_TOOLS_SUBCOMMANDS_H
#define PSLITE_TOOLS_SUBCOMMANDS_H

#include "subcommand_list.h"

#define EXIT_USAGE 2

struct subcommand {
  const char *name;
  /* Takes the arguments from its own name on, answers --help, and returns the exit status. */
  int (*main)(int argc, char **argv);
  const char *summary;
  const char *options[2]; /* that mean the same as the name */
};

#define DECLARE_SUBCOMMAND(name) extern const struct subcommand name##_subcommand;
SUBCOMMAND_LIST(DECLARE_SUBCOMMAND)

#endif
