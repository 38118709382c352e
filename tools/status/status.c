/* The command line of `pslite status`, and its loop. */
#include "status/status.h"

#include "subcommands.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_SECONDS 86400

static const char usage[] =
    "usage: pslite status [--watch[=SECONDS]] [--json] [--timeout SECONDS] [HOST:PORT | --pid "
    "PID]\n"
    "\n"
    "Shows each node of a job, and whom the job is waiting for. The scheduler is at HOST:PORT,\n"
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
  int process; /* the value of --pid, or 0 */
  struct address address;
};

static bool parse_seconds(const char *option, const char *text, double *seconds) {
  char *end;
  *seconds = strtod(text, &end);
  if (end != text && !*end && *seconds >= 0.01 && *seconds <= MAX_SECONDS)
    return true;
  fprintf(stderr, "pslite status: %s takes seconds from 0.01 to %d\n", option, MAX_SECONDS);
  return false;
}

/* Splits HOST:PORT, [IPV6]:PORT or a host alone. The library checks the parts later. */
static void parse_address(const char *text, struct address *address) {
  const char *colon = strrchr(text, ':');
  bool has_port = colon && (colon == strchr(text, ':') || colon[-1] == ']');
  snprintf(address->host, sizeof address->host, "DMLC_PS_ROOT_URI=%.*s",
           (int)(has_port ? (size_t)(colon - text) : strlen(text)), text);
  if (has_port)
    snprintf(address->port, sizeof address->port, "DMLC_PS_ROOT_PORT=%s", colon + 1);
}

static bool parse_process(const char *text, int *process) {
  char *end;
  long number = strtol(text, &end, 10);
  *process = !*end && number > 0 && number <= INT_MAX ? (int)number : 0;
  if (!*process)
    fputs("pslite status: --pid takes the id of one process\n", stderr);
  return *process != 0;
}

static bool parse_option(int letter, struct options *options) {
  switch (letter) {
  case 'w':
    return parse_seconds("--watch", optarg ? optarg : "1", &options->period);
  case 't':
    return parse_seconds("--timeout", optarg, &options->timeout);
  case 'p':
    return parse_process(optarg, &options->process);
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
static int show(const struct options *options) {
  const struct address *address = &options->address;
  const char *settings[] = {*address->host ? address->host : NULL,
                            *address->port ? address->port : NULL, NULL};
  pslite_options query = {.struct_size = sizeof query, .settings = settings};
  for (bool is_first = true;; is_first = false) {
    pslite_job_report *job;
    pslite_status status = pslite_inspect_job(&query, options->timeout, &job);
    if (status == PSLITE_PEER_LOST && !is_first) {
      fputs("pslite status: the scheduler has gone\n", stderr);
      return EXIT_SUCCESS;
    }
    if (status != PSLITE_OK)
      fprintf(stderr, "pslite status: %s\n", pslite_last_error());
    if (status == PSLITE_BAD_SETTING && !*address->host && !options->process)
      fputs("  To name a job, give HOST:PORT, or --pid with one of its nodes on this host.\n",
            stderr);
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
  argv[0] = "pslite status"; /* for getopt's messages */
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
  if (options.process && !copy_process_settings(options.process, &options.address))
    return EXIT_FAILURE;
  if (optind < argc)
    parse_address(argv[optind], &options.address);
  return show(&options);
}

const struct subcommand status_subcommand = {
    "status", status_main, "show a job's nodes, and whom it is waiting for", {NULL}};
