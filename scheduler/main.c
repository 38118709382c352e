/* pslite-scheduler: the scheduler of one job. */
#include <pslite/pslite.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXIT_USAGE 2

static const char help[] =
    "Usage: pslite-scheduler [--help] [--version]\n"
    "\n"
    "Runs the scheduler of one job, until every server and worker has finished or been lost.\n"
    "Its settings come from the environment, and must match those of the other nodes:\n"
    "\n"
    "  DMLC_NUM_SERVER     how many servers the job has\n"
    "  DMLC_NUM_WORKER     how many workers\n"
    "  DMLC_PS_ROOT_URI    this host's name or address, as the other nodes know it\n"
    "  DMLC_PS_ROOT_PORT   the port to listen on\n"
    "  PSLITE_TOKEN_FILE   a file with a secret that every node must hold (~/.pslite-token)\n"
    "\n"
    "DMLC_ROLE is ignored. docs/settings.md lists the other settings.\n"
    "Exits with 0 if the job finished, 1 if it failed to start or lost a node, and 2 for a\n"
    "wrong argument.\n";

static int schedule(void) {
  static const char *const settings[] = {"DMLC_ROLE=scheduler", NULL};
  const pslite_options options = {.struct_size = sizeof options, .settings = settings};
  pslite_node *node = NULL;
  if (pslite_start(&options, &node) == PSLITE_OK && pslite_finish(node) == PSLITE_OK)
    return EXIT_SUCCESS;
  (void)fprintf(stderr, "pslite-scheduler: %s\n", pslite_last_error());
  return EXIT_FAILURE;
}

int main(int count, char **arguments) {
  if (count < 2)
    return schedule();
  if (count == 2 && (!strcmp(arguments[1], "--help") || !strcmp(arguments[1], "-h"))) {
    (void)fputs(help, stdout);
  } else if (count == 2 && !strcmp(arguments[1], "--version")) {
    (void)printf("pslite-scheduler %s\n", pslite_version());
  } else {
    (void)fputs("pslite-scheduler: the only arguments are --help and --version; settings come from "
                "the environment\n",
                stderr);
    return EXIT_USAGE;
  }
  return fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}
