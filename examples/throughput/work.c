#include "throughput/work.h"

#include <errno.h>
#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define EXIT_USAGE 2
#define MAX_SIZE 0x1p40
#define MAX_INFLIGHT 1000000
#define MAX_SECONDS 1e9
#define DEFAULT_INFLIGHT 40
#define DEFAULT_BYTES_IN_FLIGHT 0x1p30

const char *const work_mode_names[] = {"push", "pull", "pushpull", NULL};
const char *const work_buffers_names[] = {"heap", "library", "registered", NULL};
const char *const work_memory_names[] = {"host", "cuda", NULL};
const char *const work_handler_names[] = {"sum", "discard", "whole", "take", NULL};

static const char option_help[] =
    "  --mode push|pull|pushpull   the kind of request (default push)\n"
    "  --size BYTES                of a value: a multiple of 4, such as 64, 64K or 1MiB\n"
    "                              (default 1MiB)\n"
    "  --inflight N                requests in flight, each with its own key and buffer\n"
    "                              (default 40, or as many as fit in 1 GiB)\n"
    "  --seconds T                 how long to measure, after a warm-up (default 3)\n"
    "  --buffers heap|library|registered\n"
    "                              where the workers' buffers and the servers' stores lie:\n"
    "                              malloc, pslite_alloc or pslite_register (default heap)\n"
    "  --memory host|cuda          puts the workers' buffers on their first GPU (default host)\n"
    "  --server-memory host|cuda   the same for the servers' stores, with --handler discard\n"
    "  --handler sum|whole|take|discard\n"
    "                              add pushed floats to the store chunk by chunk, once they are\n"
    "                              whole, or after pslite_take_values; or leave the bytes alone\n"
    "                              (default sum)\n"
    "  --json                      print the result as one line of JSON\n";

static _Noreturn void refuse(const char *option, const char *accepted, const char *text) {
  fprintf(stderr, "%s: %s takes %s, not \"%s\"\n", program_invocation_short_name, option, accepted,
          text);
  exit(EXIT_USAGE);
}

static int parse_choice(const char *option, const char *const *names, const char *text) {
  char accepted[64] = "";
  for (int i = 0; names[i]; i++) {
    if (strcasecmp(text, names[i]) == 0)
      return i;
    size_t used = strlen(accepted);
    snprintf(accepted + used, sizeof accepted - used, "%s%s", i ? "|" : "", names[i]);
  }
  refuse(option, accepted, text);
}

/* K, KB and KiB are all 1024. Returns 0 for an unknown unit. */
static double unit_size(const char *unit) {
  static const char prefixes[] = "KMGT";
  if (!*unit || strcasecmp(unit, "B") == 0)
    return 1;
  for (int i = 0; prefixes[i]; i++)
    if (strncasecmp(unit, &prefixes[i], 1) == 0 &&
        (!unit[1] || strcasecmp(unit + 1, "B") == 0 || strcasecmp(unit + 1, "iB") == 0))
      return ldexp(1, 10 * (i + 1));
  return 0;
}

static size_t parse_size(const char *text) {
  char *unit;
  double size = strtod(text, &unit);
  size *= unit_size(unit + strspn(unit, " "));
  if (!(size > 0 && size <= MAX_SIZE && fmod(size, sizeof(float)) == 0))
    refuse("--size", "a multiple of 4 bytes up to 1TiB, such as 64, 64K or 1MiB", text);
  return (size_t)size;
}

static size_t parse_inflight(const char *text) {
  char *end;
  long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > MAX_INFLIGHT)
    refuse("--inflight", "a whole number from 1 to 1000000", text);
  return (size_t)count;
}

static double parse_seconds(const char *text) {
  char *end;
  double seconds = strtod(text, &end);
  if ((*end && strcmp(end, "s") != 0) || !(seconds > 0 && seconds <= MAX_SECONDS))
    refuse("--seconds", "a time above 0, such as 0.5 or 10", text);
  return seconds;
}

static void parse_option(int letter, const char *about, struct work *work) {
  switch (letter) {
  case 'm':
    work->mode = (enum mode)parse_choice("--mode", work_mode_names, optarg);
    break;
  case 'b':
    work->buffers = (enum buffers)parse_choice("--buffers", work_buffers_names, optarg);
    break;
  case 'y':
    work->memory = (enum memory)parse_choice("--memory", work_memory_names, optarg);
    break;
  case 'Y':
    work->server_memory = (enum memory)parse_choice("--server-memory", work_memory_names, optarg);
    break;
  case 'a':
    work->handler = (enum handler)parse_choice("--handler", work_handler_names, optarg);
    break;
  case 's':
    work->size = parse_size(optarg);
    break;
  case 'i':
    work->inflight = parse_inflight(optarg);
    break;
  case 't':
    work->seconds = parse_seconds(optarg);
    break;
  case 'j':
    work->json = true;
    break;
  case 'h':
    printf("usage: %s [OPTION...]\n\n%s\n%s", program_invocation_short_name, about, option_help);
    exit(EXIT_SUCCESS);
  default:
    fprintf(stderr, "Try: %s --help\n", program_invocation_short_name);
    exit(EXIT_USAGE);
  }
}

void work_parse(int argc, char **argv, const char *about, struct work *work) {
  static const struct option names[] = {{"mode", required_argument, NULL, 'm'},
                                        {"size", required_argument, NULL, 's'},
                                        {"inflight", required_argument, NULL, 'i'},
                                        {"seconds", required_argument, NULL, 't'},
                                        {"buffers", required_argument, NULL, 'b'},
                                        {"memory", required_argument, NULL, 'y'},
                                        {"server-memory", required_argument, NULL, 'Y'},
                                        {"handler", required_argument, NULL, 'a'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"help", no_argument, NULL, 'h'},
                                        {NULL, 0, NULL, 0}};
  *work = (struct work){.size = (size_t)1 << 20, .seconds = 3};
  for (int letter; (letter = getopt_long(argc, argv, "h", names, NULL)) != -1;)
    parse_option(letter, about, work);
  if (optind < argc)
    refuse("the command line", "only options", argv[optind]);
  if (work->server_memory == MEMORY_CUDA && work->handler != HANDLER_DISCARD)
    refuse("--server-memory cuda", "--handler discard", work_handler_names[work->handler]);
  if (!work->inflight)
    work->inflight =
        (size_t)fmax(1, fmin(DEFAULT_INFLIGHT, DEFAULT_BYTES_IN_FLIGHT / (double)work->size));
  work->stride = (work->size + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  work->warm_up = fmin(work->seconds / 5, 1);
}

double work_gbps(const struct work *work, double requests_per_second) {
  double ways = work->mode == MODE_PUSHPULL ? 2 : 1;
  return requests_per_second * ways * (double)work->size * 8 / 1e9;
}
