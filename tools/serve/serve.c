/* `pslite serve`: the summing server as a program. */
#include "serve/serve.h"

#include "subcommands.h"

#include <pslite/inspect.h>
#include <pslite/pslite.h>

#include <getopt.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define INSPECTION_SECONDS 10

static const char usage[] =
    "usage: pslite serve [--type TYPE] [--rule RULE] [--app N] [--fixed-order] [--in-pieces]\n"
    "                    [--accept-loss] [--load FOLDER] [--join | --join-if-running]\n"
    "                    [--ready-file PATH]\n"
    "\n"
    "Joins the job that the DMLC_* variables describe as a server, and sums what its workers\n"
    "send until they finish: pushes, rounds, all-reduces and broadcasts.\n"
    "\n"
    "      --type TYPE    of stored values: float32 (default), float64, float16, bfloat16\n"
    "                     or int32; an all-reduce brings its own\n"
    "      --rule RULE    what a push or a round does: add (default), average or assign\n"
    "      --app N        the application to serve (default 0)\n"
    "      --fixed-order  sum in the order of the workers' ranks, to repeat bit for bit\n"
    "      --in-pieces    apply a large push as it arrives; a pull may see half of it\n"
    "      --accept-loss  in place of a lost server, let its values start from zero\n"
    "      --load FOLDER  first load this server's own shards from the snapshot in FOLDER\n"
    "      --join         be one more server for a job that is running\n"
    "      --join-if-running\n"
    "                     --join if the job has started, or else be one of its first servers\n"
    "      --ready-file PATH\n"
    "                     remove PATH at the start, and create it once this server serves\n"
    "\n"
    "SIGTERM drains the server: it gives its shards to the other servers, and exits with 0.\n"
    "If it can't be drained, or at a second SIGTERM, it ends at once.\n";

struct options {
  pslite_aggregate_options aggregate;
  enum { JOIN_NEVER, JOIN_ALWAYS, JOIN_IF_RUNNING } join;
  const char *ready_file;
};

static const char *const types[] = {
    [PSLITE_FLOAT32] = "float32",   [PSLITE_FLOAT64] = "float64", [PSLITE_FLOAT16] = "float16",
    [PSLITE_BFLOAT16] = "bfloat16", [PSLITE_INT32] = "int32",     NULL};
static const char *const rules[] = {
    [PSLITE_ADD] = "add", [PSLITE_AVERAGE] = "average", [PSLITE_ASSIGN] = "assign", NULL};

/* Returns the index of `word` in `words`. If it is not there, prints the choices and returns -1. */
static int choose(const char *option, const char *const *words, const char *word) {
  for (int i = 0; words[i]; i++)
    if (strcasecmp(word, words[i]) == 0)
      return i;
  fprintf(stderr, "pslite serve: %s takes one of:", option);
  for (int i = 0; words[i]; i++)
    fprintf(stderr, " %s", words[i]);
  fputc('\n', stderr);
  return -1;
}

static bool parse_app(const char *text, uint32_t *app) {
  char *end;
  long long number = strtoll(text, &end, 10);
  *app = (uint32_t)number;
  if (end != text && !*end && number >= 0 && number <= INT32_MAX)
    return true;
  fprintf(stderr, "pslite serve: --app takes a whole number from 0 to %d\n", INT32_MAX);
  return false;
}

static bool parse_option(int letter, struct options *all) {
  pslite_aggregate_options *options = &all->aggregate;
  int index = 0;
  if (letter == 'a')
    return parse_app(optarg, &options->app);
  if (letter == 't')
    options->type = (pslite_type)(index = choose("--type", types, optarg));
  else if (letter == 'r')
    options->rule = (pslite_rule)(index = choose("--rule", rules, optarg));
  else if (letter == 'f' || letter == 'p')
    options->flags |= letter == 'f' ? PSLITE_FIXED_ORDER : PSLITE_APPLY_IN_PIECES;
  else if (letter == 'l')
    options->flags |= PSLITE_ACCEPT_LOSS;
  else if (letter == 's')
    options->snapshot = optarg;
  else if (letter == 'j' || letter == 'i')
    all->join = letter == 'j' ? JOIN_ALWAYS : JOIN_IF_RUNNING;
  else if (letter == 'y')
    all->ready_file = optarg;
  else
    index = -1;
  return index >= 0;
}

static int print_error(const char *message) {
  fprintf(stderr, "pslite serve: %s\n", message);
  return EXIT_FAILURE;
}

static int leave(pslite_node *node, const char *message) {
  char reason[2048];
  (void)snprintf(reason, sizeof reason, "%s", message);
  (void)pslite_leave(node, reason);
  return print_error(reason);
}

static void find_roles(void *roles, const pslite_setting *setting) {
  if (strcmp(setting->name, "DMLC_ROLE") != 0)
    return;
  bool is_joint = strcmp(setting->value, "joint") == 0;
  *(unsigned *)roles = (is_joint || strcmp(setting->value, "worker") == 0 ? PSLITE_WORKER : 0) |
                       (is_joint || strcmp(setting->value, "server") == 0 ? PSLITE_SERVER : 0);
}

static void drop_message(void *context, pslite_log_level level, const char *message) {
  (void)context;
  (void)level;
  (void)message;
}

/* Returns the roles that a node with these settings would have, without joining. A worker that
 * joined and then left would end its job. Warnings and errors are dropped here, since pslite_start
 * reports them. */
static unsigned roles_with(const char *const *settings) {
  unsigned roles = 0;
  pslite_options start = {.struct_size = sizeof start, .settings = settings, .log = drop_message};
  (void)pslite_inspect_settings(&start, find_roles, &roles);
  return roles;
}

/* Without an answer the server starts as one of the first. If the job does run, the server can then
 * still take a vacant rank. */
static bool is_job_running(void) {
  pslite_options query = {.struct_size = sizeof query, .log = drop_message};
  pslite_job_report *job = NULL;
  bool is_running = pslite_inspect_job(&query, INSPECTION_SECONDS, &job) == PSLITE_OK &&
                    job->phase == PSLITE_PHASE_RUNNING;
  pslite_free_report(job);
  return is_running;
}

static pslite_status begin_serving(pslite_node *node, const struct options *options) {
  pslite_status status = termination_set_server(node);
  if (status == PSLITE_OK)
    status = pslite_aggregate(node, &options->aggregate);
  if (status == PSLITE_OK) {
    termination_allow_drain();
    readiness_announce(options->ready_file);
  }
  return status;
}

/* Runs the node until the job ends. If DMLC_ROLE makes it the scheduler, it serves nothing, so that
 * one command line can start both the scheduler and the servers. */
static int serve(const struct options *options) {
  const char *role = getenv("DMLC_ROLE"), *as_server[] = {"DMLC_ROLE=server", NULL};
  const char *as_joiner[] = {"DMLC_ROLE=server", "PSLITE_JOIN=1", NULL};
  /* Use the role from DMLC_ROLE, or from a launcher that also starts the workers. Otherwise be a
   * server. */
  bool has_role = (role && *role) || (!roles_with(as_server) && roles_with(NULL) == PSLITE_SERVER);
  pslite_options start = {.struct_size = sizeof start, .settings = has_role ? NULL : as_server};
  if (options->ready_file)
    (void)unlink(options->ready_file);
  termination_watch();
  if (options->join == JOIN_ALWAYS || (options->join == JOIN_IF_RUNNING && is_job_running()))
    start.settings = as_joiner;
  if (roles_with(start.settings) & PSLITE_WORKER)
    return print_error("DMLC_ROLE makes this node a worker, but `pslite serve` only serves.\n"
                       "  Unset DMLC_ROLE here, and run your own program for the workers.");
  pslite_node *node = NULL;
  if (pslite_start(&start, &node) != PSLITE_OK)
    return print_error(pslite_last_error());
  if ((pslite_roles(node) & PSLITE_SERVER) && begin_serving(node, options) != PSLITE_OK)
    return leave(node, pslite_last_error());
  return pslite_finish(node) == PSLITE_OK ? EXIT_SUCCESS : print_error(pslite_last_error());
}

static int serve_main(int argc, char **argv) {
  static const struct option names[] = {{"type", required_argument, NULL, 't'},
                                        {"rule", required_argument, NULL, 'r'},
                                        {"app", required_argument, NULL, 'a'},
                                        {"fixed-order", no_argument, NULL, 'f'},
                                        {"in-pieces", no_argument, NULL, 'p'},
                                        {"accept-loss", no_argument, NULL, 'l'},
                                        {"load", required_argument, NULL, 's'},
                                        {"join", no_argument, NULL, 'j'},
                                        {"join-if-running", no_argument, NULL, 'i'},
                                        {"ready-file", required_argument, NULL, 'y'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  struct options options = {.aggregate.struct_size = sizeof options.aggregate};
  argv[0] = "pslite serve"; /* for getopt's messages */
  bool is_valid = true;
  for (int letter; is_valid && (letter = getopt_long(argc, argv, "h", names, NULL)) != -1;) {
    if (letter == 'h') {
      fputs(usage, stdout);
      return EXIT_SUCCESS;
    }
    is_valid = parse_option(letter, &options);
  }
  if (is_valid && optind == argc)
    return serve(&options);
  if (is_valid)
    print_error("it takes options only");
  fputs("Try: pslite serve --help\n", stderr);
  return EXIT_USAGE;
}

const struct subcommand serve_subcommand = {
    "serve", serve_main, "be a server that sums pushes, rounds and all-reduces", {NULL}};
