/* The command line of `pslite status`, and its loop. */
#include "status/status.h"

#include "job_address.h"
#include "subcommands.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define COMMAND "pslite status"

static const char usage[] =
    "usage: pslite status [--watch[=SECONDS]] [--json] [--timeout SECONDS] [HOST:PORT | --pid "
    "PID]\n"
    "\n"
    "Shows a job's nodes and shards, and whom it is waiting for. The scheduler is at HOST:PORT,\n"
    "or else where DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT say. It needs the job's token: the one\n"
    "in ~/.pslite-token, or else PSLITE_TOKEN or PSLITE_TOKEN_FILE.\n"
    "\n"
    "  -p, --pid PID     take the address and the token from a node that runs on this host\n"
    "  -w, --watch[=T]   show it again every T seconds (default 1) until the job ends\n"
    "      --json        a line of JSON each time, for scripts\n"
    "      --timeout T   how long to wait for the scheduler (default 10)\n"
    "\n"
    "Exits with 1 if the scheduler can't be asked.\n";

struct options {
  double period; /* seconds between reports; 0 for a single report */
  double timeout;
  bool is_json;
  struct job_address address;
};

static bool parse_option(int letter, struct options *options) {
  switch (letter) {
  case 'w':
    return parse_seconds(COMMAND, "--watch", optarg ? optarg : "1", &options->period);
  case 't':
    return parse_seconds(COMMAND, "--timeout", optarg, &options->timeout);
  case 'p':
    return job_address_parse_process(COMMAND, optarg, &options->address);
  case 'j':
    options->is_json = true;
    return true;
  default:
    fputs("Try: pslite status --help\n", stderr);
    return false;
  }
}

static bool print(const struct options *options, const pslite_job_report *job, bool is_first) {
  struct analysis analysis = {0};
  analyze_load(&analysis, job);
  bool is_analyzed = analyze_waits(&analysis, job);
  if (!is_analyzed) {
    fputs("pslite status: out of memory\n", stderr);
  } else if (options->is_json) {
    print_json(job, &analysis);
  } else {
    bool clears = options->period > 0 && isatty(STDOUT_FILENO);
    fputs(clears ? "\033[H\033[2J" : is_first ? "" : "\n", stdout);
    print_table(job, &analysis);
  }
  analysis_free(&analysis);
  return is_analyzed && fflush(stdout) == 0;
}

static void pause_for(double seconds) {
  time_t whole = (time_t)seconds;
  nanosleep(&(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)}, NULL);
}

/* Prints the status once, or repeatedly with --watch. After the first report, a timeout does not
 * end the loop, because the scheduler may only be frozen. The loop ends when the scheduler is gone.
 */
static int show(struct options *options) {
  pslite_options query = job_address_options(&options->address);
  for (bool is_first = true;; is_first = false) {
    pslite_job_report *job;
    pslite_status status = pslite_inspect_job(&query, options->timeout, &job);
    if (status == PSLITE_PEER_LOST && !is_first) {
      fputs("pslite status: the scheduler has gone\n", stderr);
      return EXIT_SUCCESS;
    }
    if (status != PSLITE_OK)
      job_address_print_failure(COMMAND, &options->address, status);
    bool can_continue = status == PSLITE_OK ? print(options, job, is_first)
                                            : status == PSLITE_TIMED_OUT && !is_first;
    pslite_free_report(job);
    if (!can_continue || options->period == 0)
      return can_continue ? EXIT_SUCCESS : EXIT_FAILURE;
    pause_for(options->period);
  }
}

static int status_main(int argc, char **argv) {
  static const struct option names[] = {
      {"watch", optional_argument, NULL, 'w'}, {"pid", required_argument, NULL, 'p'},
      {"json", no_argument, NULL, 'j'},        {"timeout", required_argument, NULL, 't'},
      {"help", no_argument, NULL, 'h'},        {NULL, 0, NULL, 0}};
  struct options options = {.timeout = 10};
  argv[0] = COMMAND; /* for getopt's messages */
  for (int letter; (letter = getopt_long(argc, argv, "w::p:h", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    }
    if (!parse_option(letter, &options))
      return EXIT_USAGE;
  }
  /* Refuse a bare number. The user probably meant --watch=N, and it would be read as a host. */
  if (argc - optind > 1 || (optind < argc && !argv[optind][strspn(argv[optind], "0123456789")])) {
    fputs(usage, stderr);
    return EXIT_USAGE;
  }
  if (!job_address_resolve(COMMAND, argv[optind], &options.address))
    return EXIT_FAILURE;
  return show(&options);
}

const struct subcommand status_subcommand = {
    "status", status_main, "show a job's nodes, and whom it is waiting for", {NULL}};
