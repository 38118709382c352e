/* What the subcommands share that ask a running job's scheduler: the arguments that name the job,
 * and their time limits. `command` is the subcommand's name in messages, as in "pslite status". A
 * function that returns false has printed why. */
#ifndef PSLITE_TOOLS_JOB_ADDRESS_H
#define PSLITE_TOOLS_JOB_ADDRESS_H

#include <pslite/node.h>

#include <stdbool.h>

/* It starts as zeros, which leave the scheduler's address to the environment. */
struct job_address {
  int process; /* the value of --pid, or 0 */
  /* Two "NAME=value" settings, of which either may be empty. */
  char host[320];
  char port[64];
  const char *settings[3]; /* for job_address_options */
};

bool parse_seconds(const char *command, const char *option, const char *text, double *seconds);
bool job_address_parse_process(const char *command, const char *text, struct job_address *address);

/* Completes the address. `text` is the argument HOST:PORT, or NULL. With --pid, this replaces the
 * process's environment and working directory with those of that node. */
bool job_address_resolve(const char *command, const char *text, struct job_address *address);

/* The options point into `address`. */
pslite_options job_address_options(struct job_address *address);

/* Prints the library's message for a failed call, and how to name a job if none was named. */
void job_address_print_failure(const char *command, const struct job_address *address,
                               pslite_status status);

#endif
