/* The command line of `pslite run`. */
#include "run/run.h"
#include "subcommands.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_NODES 65536
#define MAX_GRACE 86400
#define DEFAULT_GRACE 3

static const char usage[] =
    "usage: pslite run [-s SERVERS] [-w WORKERS] [-j JOINT] [--grace SECONDS] -- COMMAND...\n"
    "\n"
    "Starts a job on this host: a scheduler on a free loopback port, and COMMAND once for\n"
    "each other node, with its role, its rank and a fresh token in the environment.\n"
    "\n"
    "  -s, --servers N    servers (default 1, or 0 with --joint)\n"
    "  -w, --workers N    workers (default 1, or 0 with --joint)\n"
    "  -j, --joint N      further nodes that are a server and a worker in one process\n"
    "      --grace T      seconds that the nodes get to end by themselves after one has\n"
    "                     failed, or after Ctrl-C (default 3)\n"
    "\n"
    "Lines on stderr are labelled with their node; lines on stdout only on a terminal.\n"
    "The exit status is that of the first node that failed.\n";

static bool parse_count(const char *option, const char *text, int *count) {
  char *end;
  long value = strtol(text, &end, 10);
  if (end == text || *end || value < 0 || value > MAX_NODES) {
    fprintf(stderr, "pslite run: %s takes a whole number from 0 to %d, not \"%s\"\n", option,
            MAX_NODES, text);
    return false;
  }
  *count = (int)value;
  return true;
}

static bool parse_grace(const char *text, double *seconds) {
  char *end;
  *seconds = strtod(text, &end);
  if (end != text && !*end && *seconds >= 0 && *seconds <= MAX_GRACE)
    return true;
  fprintf(stderr, "pslite run: --grace takes seconds from 0 to %d, not \"%s\"\n", MAX_GRACE, text);
  return false;
}

static bool parse_option(int letter, struct run_options *options) {
  switch (letter) {
  case 's':
    return parse_count("--servers", optarg, &options->servers);
  case 'w':
    return parse_count("--workers", optarg, &options->workers);
  case 'j':
    return parse_count("--joint", optarg, &options->joints);
  case 'g':
    return parse_grace(optarg, &options->grace);
  default:
    fputs("Try: pslite run --help\n", stderr);
    return false;
  }
}

static bool apply_defaults_and_check(struct run_options *options) {
  int by_default = options->joints ? 0 : 1;
  if (options->servers < 0)
    options->servers = by_default;
  if (options->workers < 0)
    options->workers = by_default;
  if (!options->command[0]) {
    fprintf(stderr, "pslite run: no COMMAND was given\n%s", usage);
    return false;
  }
  if (!options->joints && (!options->servers || !options->workers)) {
    fputs("pslite run: a job needs at least one server and one worker\n", stderr);
    return false;
  }
  return true;
}

bool options_parse(int argc, char **argv, struct run_options *options, int *exit_status) {
  static const struct option names[] = {
      {"servers", required_argument, NULL, 's'}, {"workers", required_argument, NULL, 'w'},
      {"joint", required_argument, NULL, 'j'},   {"grace", required_argument, NULL, 'g'},
      {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0}};
  *options = (struct run_options){.servers = -1, .workers = -1, .grace = DEFAULT_GRACE};
  *exit_status = EXIT_USAGE;
  argv[0] = "pslite run"; /* for getopt's messages */
  for (int letter; (letter = getopt_long(argc, argv, "+s:w:j:h", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      *exit_status = EXIT_SUCCESS;
      return false;
    }
    if (!parse_option(letter, options))
      return false;
  }
  options->command = argv + optind;
  return apply_defaults_and_check(options);
}
