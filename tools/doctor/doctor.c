/* The command line of `pslite doctor`. */
#include "doctor/doctor.h"
#include "subcommands.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: pslite doctor [-s SERVERS] [-w WORKERS] [-j JOINTS] [--alone] [--json]\n"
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
    "  mpirun -n 4 pslite doctor\n";

enum { NOT_GIVEN = -1 };

struct options {
  long servers, workers, joints;
  bool alone, json;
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

static bool parse_option(int letter, struct options *options) {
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

static int doctor_main(int argc, char **argv) {
  static const struct option names[] = {{"servers", required_argument, NULL, 's'},
                                        {"workers", required_argument, NULL, 'w'},
                                        {"joint", required_argument, NULL, 'j'},
                                        {"alone", no_argument, NULL, 'a'},
                                        {"json", no_argument, NULL, 'J'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  struct options options = {.servers = NOT_GIVEN, .workers = NOT_GIVEN};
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
  return !options.alone && is_in_job() ? examine_job(options.json) : examine_for_size(&options);
}

const struct subcommand doctor_subcommand = {
    .name = "doctor",
    .main = doctor_main,
    .summary = "say what a job here will get, and why it is slow or won't start"};
