/* `pslite drain`: asks a job's scheduler to take one server out of the job, and waits for that. */
#include "job_address.h"
#include "subcommands.h"

#include <pslite/inspect.h>

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COMMAND "pslite drain"
#define EXIT_TIMED_OUT 3

static const char usage[] =
    "usage: pslite drain [--timeout SECONDS] RANK [HOST:PORT | --pid PID]\n"
    "\n"
    "Moves the shards of the server RANK to the other servers while the job goes on, and waits\n"
    "until that server has left the job. The scheduler is at HOST:PORT, or else where\n"
    "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT say. It needs the job's token: the one in\n"
    "~/.pslite-token, or else PSLITE_TOKEN or PSLITE_TOKEN_FILE.\n"
    "\n"
    "  -p, --pid PID     take the address and the token from a node that runs on this host\n"
    "      --timeout T   how long to wait (default 3600)\n"
    "\n"
    "Exits with 0 when the server has left, with 1 if it can't be drained or the scheduler\n"
    "can't be asked, and with 3 after the timeout, when the drain may still go on.\n";

static bool parse_rank(const char *text, int *rank) {
  char *end;
  long number = strtol(text, &end, 10);
  *rank = (int)number;
  if (end != text && !*end && number >= 0 && number <= INT_MAX)
    return true;
  fprintf(stderr, COMMAND ": RANK is a server's number, as in `pslite status`, not \"%s\"\n", text);
  return false;
}

static int drain(struct job_address *address, int rank, double timeout) {
  pslite_options options = job_address_options(address);
  pslite_status status = pslite_request_drain(&options, rank, timeout);
  if (status == PSLITE_OK) {
    printf("Server %d has given its shards away, and has left the job.\n", rank);
    return EXIT_SUCCESS;
  }
  job_address_print_failure(COMMAND, address, status);
  return status == PSLITE_TIMED_OUT ? EXIT_TIMED_OUT : EXIT_FAILURE;
}

static int drain_main(int argc, char **argv) {
  static const struct option names[] = {{"pid", required_argument, NULL, 'p'},
                                        {"timeout", required_argument, NULL, 't'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  struct job_address address = {0};
  double timeout = 3600;
  argv[0] = COMMAND; /* for getopt's messages */
  bool is_valid = true;
  for (int letter; is_valid && (letter = getopt_long(argc, argv, "p:h", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    }
    is_valid = (letter == 'p' && job_address_parse_process(COMMAND, optarg, &address)) ||
               (letter == 't' && parse_seconds(COMMAND, "--timeout", optarg, &timeout));
  }
  int rank = 0;
  /* A second number is refused. The user probably meant a second rank, not a host. */
  if (is_valid &&
      (optind == argc || argc - optind > 2 ||
       (argv[optind + 1] && !argv[optind + 1][strspn(argv[optind + 1], "0123456789")]))) {
    fputs(COMMAND ": it takes the rank of one server\n", stderr);
    is_valid = false;
  }
  if (!is_valid || !parse_rank(argv[optind], &rank)) {
    fputs("Try: pslite drain --help\n", stderr);
    return EXIT_USAGE;
  }
  if (!job_address_resolve(COMMAND, argv[optind + 1], &address))
    return EXIT_FAILURE;
  return drain(&address, rank, timeout);
}

const struct subcommand drain_subcommand = {
    "drain", drain_main, "move a server's shards away, and let it leave its job", {NULL}};
