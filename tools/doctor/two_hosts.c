/* Leads the check of two hosts, and prints its report. Both hosts print the same one. */
#include "doctor/two_hosts.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOST_COUNT 2

struct check {
  const struct two_hosts *options;
  pslite_node *node;
  struct step_result results[HOST_COUNT]; /* of the latest step, by rank */
  char to_try[HOST_COUNT][WORDS_CAPACITY];
  char failed[HOST_COUNT * WORDS_CAPACITY]; /* the names of the steps that failed */
  unsigned van_count;                       /* that were tried */
};

static char letter_of(int rank) {
  return (char)('A' + rank);
}

static int own_rank(const struct check *check) {
  return pslite_rank(check->node, PSLITE_WORKER);
}

static void store_result(void *context, pslite_message *command) {
  struct check *check = context;
  struct step_result *result = &check->results[!own_rank(check)];
  if (command->body_size != sizeof *result) {
    pslite_reject_command(command, "the two hosts have different releases of pslite");
    return;
  }
  memcpy(result, command->body, sizeof *result);
  result->text[STEP_TEXT_CAPACITY - 1] = '\0';
  pslite_reply_command(command, NULL, 0);
}

/* The first barrier keeps a host's result from arriving while the other still reads the last one.
 */
static bool exchange_results(struct check *check) {
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_WORKER,
                            .rank = !own_rank(check),
                            .body = &check->results[own_rank(check)],
                            .body_size = sizeof(struct step_result)};
  pslite_ticket *ticket = NULL;
  bool has_succeeded = pslite_barrier(check->node, PSLITE_WORKER) == PSLITE_OK &&
                       pslite_send_command(check->node, &command, &ticket) == PSLITE_OK &&
                       pslite_wait(ticket, PSLITE_FOREVER) == PSLITE_OK &&
                       pslite_barrier(check->node, PSLITE_WORKER) == PSLITE_OK;
  pslite_release(ticket);
  return has_succeeded;
}

static bool has_word(const char *words, const char *word) {
  size_t length = strlen(word);
  for (const char *found = strstr(words, word); found; found = strstr(found + 1, word))
    if (found > words && found[-1] == ' ' && (found[length] == ' ' || !found[length]))
      return true;
  return false;
}

static void begin_heading(const char *step) {
  fputs("\n== ", stdout);
  print_indented(step, 0); /* the name may be the other host's */
}

/* Runs a step on both hosts, and prints its results. Returns false if the other host is lost. */
static bool take_step(struct check *check, const char *step) {
  struct two_hosts options = *check->options;
  options.step = step;
  options.has_gpu = has_word(check->to_try[own_rank(check)], GPU_WORD);
  options.has_rail = strchr(step, '/') && has_word(check->to_try[own_rank(check)], step);
  step_run(&options, &check->results[own_rank(check)]);
  bool has_both = exchange_results(check), has_passed = has_both;
  for (int rank = 0; rank < HOST_COUNT; rank++) {
    if (!has_both && rank != own_rank(check))
      continue;
    if (strcmp(step, STEP_EXAMINE) == 0) {
      printf("\n== host %c ==\n", letter_of(rank));
    } else {
      begin_heading(step);
      printf(": the worker on %c, the server on %c ==\n", letter_of(rank), letter_of(!rank));
    }
    print_indented(check->results[rank].text, 0);
    has_passed = has_passed && check->results[rank].has_passed;
  }
  fflush(stdout);
  size_t length = strlen(check->failed);
  if (!has_passed)
    (void)snprintf(check->failed + length, sizeof check->failed - length, " %s", step);
  return has_both;
}

static void note_what_to_try(struct check *check) {
  for (int rank = 0; rank < HOST_COUNT; rank++) {
    const char *line = strstr(check->results[rank].text, "\n" TO_TRY_LABEL);
    const char *words = line ? line + strlen("\n" TO_TRY_LABEL) : "";
    (void)snprintf(check->to_try[rank], WORDS_CAPACITY, "%.*s", (int)strcspn(words, "\n"), words);
  }
}

/* Takes the steps of both hosts once each, host A's first, and names those whose van a host lacks.
 * A rail may have different names on the two hosts, so one host's listing it is enough. */
static bool try_vans(struct check *check) {
  for (int rank = 0; rank < HOST_COUNT; rank++) {
    char words[WORDS_CAPACITY], van[WORDS_CAPACITY], *rest = NULL;
    memcpy(words, check->to_try[rank], sizeof words);
    for (char *step = strtok_r(words, " ", &rest); step; step = strtok_r(NULL, " ", &rest)) {
      if (strcmp(step, GPU_WORD) == 0 || (rank > 0 && has_word(check->to_try[0], step)))
        continue;
      (void)snprintf(van, sizeof van, "%.*s", (int)strcspn(step + 1, "/") + 1, step);
      if (!has_word(check->to_try[!rank], van)) {
        begin_heading(step);
        printf(": not tried, because host %c lacks it ==\n", letter_of(!rank));
      } else {
        check->van_count++;
        if (!take_step(check, step))
          return false;
      }
    }
  }
  return true;
}

/* Returns false if the job of the two programs has failed. */
static bool take_steps(struct check *check) {
  if (pslite_serve_commands(check->node, 0, store_result, check) != PSLITE_OK)
    return false;
  printf("A check of two hosts by pslite doctor. Host A listened on %s, and host B connected.\n"
         "In messages, host A has rank 0, and host B has rank 1.\n",
         check->options->address);
  if (!take_step(check, STEP_EXAMINE))
    return false;
  note_what_to_try(check);
  return try_vans(check);
}

static int conclude(const struct check *check) {
  if (check->failed[0]) {
    fputs("\nFAILED:", stdout);
    print_indented(check->failed, 0);
    putchar('\n');
  } else {
    puts(check->van_count ? "\nPASSED: every byte arrived unchanged"
                          : "\nFAILED: the two hosts have no van in common");
  }
  return check->van_count && !check->failed[0] ? EXIT_SUCCESS : EXIT_FAILURE;
}

int check_two_hosts(const struct two_hosts *options) {
  static struct check check;
  check.options = options;
  (void)signal(SIGCHLD, SIG_DFL); /* if it were ignored, a step's exit status would be lost */
  if (options->listens)
    fprintf(stderr, "On the other host, run: pslite doctor --connect %s --port %ld\n",
            options->address, options->port);
  if (!two_hosts_share_token(options))
    return EXIT_FAILURE;
  if (two_hosts_join(options, &check.node) != PSLITE_OK) {
    printf("FAILED: the two hosts did not meet: %s\n"
           "Check the code, and that a firewall lets TCP ports %ld and %ld of %s through.\n",
           pslite_last_error(), options->port, options->port + 1, options->address);
    return EXIT_FAILURE;
  }
  if (!take_steps(&check)) {
    printf("\nFAILED: the check was cut short: %s\n", pslite_last_error());
    pslite_leave(check.node, NULL);
    return EXIT_FAILURE;
  }
  pslite_finish_within(check.node, (double)options->timeout);
  return conclude(&check);
}
