/* The subcommands of `pslite`. Each takes the arguments from its own name on, answers --help, and
 * returns the exit status. To add one, declare it here and give it a row in main.c. */
#ifndef PSLITE_TOOLS_SUBCOMMANDS_H
#define PSLITE_TOOLS_SUBCOMMANDS_H

#define EXIT_USAGE 2

int run_main(int argc, char **argv);

#endif
