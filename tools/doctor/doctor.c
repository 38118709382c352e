/* The command line of `pslite doctor`. */
#include "doctor/doctor.h"
#include "subcommands.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: pslite doctor [-s SERVERS] [-w WORKERS] [--joint] [--alone] [--json]\n"
    "\n"
    "Tries this host's limits, devices and vans, gives the fix for each finding, and ends\n"
    "with what a job here will get. It fails only if that job could not run.\n"
    "\n"
    "  -s, --servers N    the job's servers (default DMLC_NUM_SERVER, or 1)\n"
    "  -w, --workers N    its workers (default DMLC_NUM_WORKER, or 1)\n"
    "  -j, --joint        each node is a server and a worker in one process\n"
    "      --alone        examine this host even inside a job; -s, -w and -j do too\n"
    "      --json         one line for scripts and bug reports, without secrets\n"
    "\n"
    "As a job's command it checks every pair of a worker and a server instead, and\n"
    "worker 0 prints their vans, latencies and bandwidths:\n"
    "\n"
    "  pslite run -s 2 -w 2 -- pslite doctor\n"
    "  mpirun -n 4 pslite doctor\n";

struct options {
  char servers[64], workers[64];
  bool joint, alone, json;
};

static bool parse_count(const char *option, const char *variable, char setting[64]) {
  size_t digits = strspn(optarg, "0123456789");
  if (digits == 0 || digits > 9 || optarg[digits]) {
    fprintf(stderr, "pslite doctor: %s takes a whole number, not \"%s\"\n", option, optarg);
    return false;
  }
  snprintf(setting, 64, "%s=%s", variable, optarg);
  return true;
}

static bool take_option(int letter, struct options *options) {
  options->alone |= letter != 'J';
  options->json |= letter == 'J';
  options->joint |= letter == 'j';
  if (letter == 's')
    return parse_count("--servers", "DMLC_NUM_SERVER", options->servers);
  if (letter == 'w')
    return parse_count("--workers", "DMLC_NUM_WORKER", options->workers);
  if (letter == '?')
    fputs("Try: pslite doctor --help\n", stderr);
  return letter != '?';
}

/* A launcher's only task has no peer, and is there to look at its host. */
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
                                        {"joint", no_argument, NULL, 'j'},
                                        {"alone", no_argument, NULL, 'a'},
                                        {"json", no_argument, NULL, 'J'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  struct options options = {0};
  argv[0] = "pslite doctor"; /* for getopt's messages */
  for (int letter; (letter = getopt_long(argc, argv, "s:w:jh", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    }
    if (!take_option(letter, &options))
      return EXIT_USAGE;
  }
  if (optind < argc) {
    fprintf(stderr, "pslite doctor: \"%s\" is not an option\n%s", argv[optind], usage);
    return EXIT_USAGE;
  }
  if (!options.alone && is_in_job())
    return examine_job(options.json);
  const char *settings[4] = {0};
  size_t count = 0;
  if (options.servers[0])
    settings[count++] = options.servers;
  if (options.workers[0])
    settings[count++] = options.workers;
  if (options.joint)
    settings[count] = "DMLC_ROLE=joint";
  return examine_host(settings, options.json);
}

const struct subcommand doctor_subcommand = {
    .name = "doctor",
    .main = doctor_main,
    .summary = "say what a job here will get, and why it is slow or won't start"};
