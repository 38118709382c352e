/* The command line of `pslite doctor`. */
#include "doctor/two_hosts.h"
#include "subcommands.h"

#include <getopt.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

static const char usage[] =
    "usage: pslite doctor [-s SERVERS] [-w WORKERS] [-j JOINTS] [--alone] [--json]\n"
    "       pslite doctor --listen|--connect ADDRESS [--port N] [--timeout SECONDS]\n"
    "\n"
    "Tries this host's limits, devices and vans, gives the fix for each finding, and ends\n"
    "with what a job here will get. It fails only if that job could not run.\n"
    "\n"
    "  -s, --servers N    the job's servers (default DMLC_NUM_SERVER, or 1)\n"
    "  -w, --workers N    its workers (default DMLC_NUM_WORKER, or 1)\n"
    "  -j, --joint N      further nodes that are both; -s and -w then default to 0\n"
    "      --alone        examine this host even inside a job; -s, -w and -j do too\n"
    "      --json         one line for scripts and bug reports, without secrets\n"
    "\n"
    "As a job's command it checks every pair of a worker and a server instead, and\n"
    "worker 0 prints their vans, latencies and bandwidths:\n"
    "\n"
    "  pslite run -s 2 -w 2 -- pslite doctor\n"
    "  mpirun -n 4 pslite doctor\n"
    "\n"
    "With --listen on one host and --connect on another, it checks every byte of transfers\n"
    "over each van that both have, and prints a report to attach to a bug:\n"
    "\n"
    "      --listen ADDRESS   wait at this host's address, and show a code for the other\n"
    "      --connect ADDRESS  go to that address, and read the code from stdin\n"
    "      --port N           the hosts meet at this TCP port and the next (default 29700)\n"
    "      --timeout SECONDS  the longest wait for a peer or a transfer (default 60)\n";

#define DEFAULT_PORT 29700
#define DEFAULT_TIMEOUT 60
#define MAX_TIMEOUT 86400

enum { NOT_GIVEN = -1 };

struct options {
  long servers, workers, joints;
  bool alone, json;
  bool wants_two_hosts;
  struct two_hosts two_hosts;
};

static bool parse_count(const char *option, long *count) {
  size_t digits = strspn(optarg, "0123456789");
  if (digits == 0 || digits > 9 || optarg[digits]) {
    fprintf(stderr, "pslite doctor: %s takes a whole number, not \"%s\"\n", option, optarg);
    return false;
  }
  *count = strtol(optarg, NULL, 10);
  return true;
}

static bool parse_two_hosts_option(int letter, struct two_hosts *options) {
  if (letter == 'P')
    return parse_count("--port", &options->port);
  if (letter == 'T')
    return parse_count("--timeout", &options->timeout);
  if (letter == 'S') {
    options->step = optarg;
  } else if (letter == 'G') {
    options->has_gpu = true;
  } else if (letter == 'R') {
    options->has_rail = true;
  } else if (options->address) {
    fputs("pslite doctor: give one host --listen, and the other --connect\n", stderr);
    return false;
  } else {
    options->address = optarg;
    options->listens = letter == 'L';
  }
  return true;
}

static bool parse_option(int letter, struct options *options) {
  if (strchr("LCPTSGR", letter)) {
    options->wants_two_hosts = true;
    return parse_two_hosts_option(letter, &options->two_hosts);
  }
  options->alone |= letter != 'J';
  options->json |= letter == 'J';
  if (letter == 's')
    return parse_count("--servers", &options->servers);
  if (letter == 'w')
    return parse_count("--workers", &options->workers);
  if (letter == 'j')
    return parse_count("--joint", &options->joints);
  if (letter == '?')
    fputs("Try: pslite doctor --help\n", stderr);
  return letter != '?';
}

/* Examines this host for a job with the numbers of nodes that the options give. */
static int examine_for_size(const struct options *options) {
  const char *names[] = {"DMLC_NUM_SERVER", "DMLC_NUM_WORKER"}, *settings[4] = {0};
  const long given[] = {options->servers, options->workers};
  char texts[2][64];
  size_t count = 0;
  for (size_t i = 0; i < 2; i++) {
    if (given[i] == NOT_GIVEN && !options->joints)
      continue;
    (void)snprintf(texts[i], sizeof texts[i], "%s=%ld", names[i],
                   options->joints + (given[i] == NOT_GIVEN ? 0 : given[i]));
    settings[count++] = texts[i];
  }
  if (options->joints)
    settings[count] = "DMLC_ROLE=joint";
  return examine_host(settings, options->json);
}

/* Returns whether the environment makes this process a node of a job. If a launcher started only
 * one task, there is no pair to measure, so that task examines its host instead. */
static bool is_in_job(void) {
  static const char *const task_counts[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                            "SLURM_STEP_NUM_TASKS"};
  const char *role = getenv("DMLC_ROLE");
  if (role && role[0])
    return true;
  for (size_t i = 0; i < sizeof task_counts / sizeof task_counts[0]; i++) {
    const char *count = getenv(task_counts[i]);
    if (count && count[0])
      return strtol(count, NULL, 10) > 1;
  }
  return false;
}

static int run_for_two_hosts(const struct options *given) {
  const struct two_hosts *options = &given->two_hosts;
  const char *fault = NULL;
  if (!options->address)
    fault = "--port and --timeout need --listen or --connect";
  else if (given->alone || given->json)
    fault = "--listen and --connect take only --port and --timeout";
  else if (options->port < 1 || options->port >= UINT16_MAX)
    fault = "--port takes a number from 1 to 65534";
  else if (options->timeout < 1 || options->timeout > MAX_TIMEOUT)
    fault = "--timeout takes from 1 to 86400 seconds";
  if (fault) {
    fprintf(stderr, "pslite doctor: %s\n", fault);
    return EXIT_USAGE;
  }
  if (!options->step)
    return check_two_hosts(options);
  (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
  (void)setvbuf(stdout, NULL, _IOLBF, 0);
  return strcmp(options->step, STEP_EXAMINE) == 0 ? examine_for_two_hosts() : check_van(options);
}

static int doctor_main(int argc, char **argv) {
  static const struct option names[] = {
      {"servers", required_argument, NULL, 's'}, {"workers", required_argument, NULL, 'w'},
      {"joint", required_argument, NULL, 'j'},   {"alone", no_argument, NULL, 'a'},
      {"json", no_argument, NULL, 'J'},          {"listen", required_argument, NULL, 'L'},
      {"connect", required_argument, NULL, 'C'}, {"port", required_argument, NULL, 'P'},
      {"timeout", required_argument, NULL, 'T'}, {"child-step", required_argument, NULL, 'S'},
      {"child-has-gpu", no_argument, NULL, 'G'}, {"child-has-rail", no_argument, NULL, 'R'},
      {"help", no_argument, NULL, 'h'},          {NULL, 0, NULL, 0}};
  struct options options = {.servers = NOT_GIVEN,
                            .workers = NOT_GIVEN,
                            .two_hosts = {.port = DEFAULT_PORT, .timeout = DEFAULT_TIMEOUT}};
  argv[0] = "pslite doctor"; /* for getopt's messages */
  for (int letter; (letter = getopt_long(argc, argv, "s:w:j:h", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    }
    if (!parse_option(letter, &options))
      return EXIT_USAGE;
  }
  if (optind < argc) {
    fprintf(stderr, "pslite doctor: \"%s\" is not an option\n%s", argv[optind], usage);
    return EXIT_USAGE;
  }
  if (options.wants_two_hosts)
    return run_for_two_hosts(&options);
  return !options.alone && is_in_job() ? examine_job(options.json) : examine_for_size(&options);
}

const struct subcommand doctor_subcommand = {
    .name = "doctor",
    .main = doctor_main,
    .summary = "say what a job here will get, and why it is slow or won't start"};
