/* One node of a job that checks all its pairs. Each worker measures its own, and worker 0 then asks
 * every node for what it found. */
#include "doctor/doctor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PAIR_SECONDS 0.3
#define JOB_SECONDS 30.0 /* that a large job shares out among its rounds */

/* A node's answer to worker 0. A node that is no worker sends no pairs. */
struct findings {
  char note[NOTE_CAPACITY];
  struct pair pairs[];
};

struct checker {
  pslite_node *node;
  struct findings *findings;
  size_t findings_size;
  bool has_failed;
  struct matrix matrix; /* worker 0's */
};

static size_t row_size(const struct checker *checker) {
  return (size_t)checker->matrix.server_count * sizeof(struct pair);
}

/* In a round no two workers share a server, so that pairs don't slow each other. */
static void measure_row(struct checker *checker, struct gauge *gauge) {
  const struct matrix *matrix = &checker->matrix;
  int rank = pslite_rank(checker->node, PSLITE_WORKER);
  int rounds =
      matrix->server_count > matrix->worker_count ? matrix->server_count : matrix->worker_count;
  double seconds = rounds * PAIR_SECONDS < JOB_SECONDS ? PAIR_SECONDS : JOB_SECONDS / rounds;
  bool in_step = true;
  for (int round = 0; round < rounds; round++) {
    /* Once a worker is lost, the rest go on at their own pace. */
    in_step = in_step && pslite_barrier(checker->node, PSLITE_WORKER) == PSLITE_OK;
    int server = (rank + round) % rounds;
    char error[NOTE_CAPACITY];
    if (server >= matrix->server_count ||
        gauge_measure(gauge, server, seconds, &checker->findings->pairs[server], error))
      continue;
    if (!checker->has_failed)
      snprintf(checker->findings->note, NOTE_CAPACITY, "%s", error);
    checker->has_failed = true;
  }
}

static void note_step_down(struct checker *checker) {
  static const pslite_step gravest_first[] = {PSLITE_STEP_NEXT_VAN, PSLITE_STEP_STAGING,
                                              PSLITE_STEP_SHALLOWER_QUEUES,
                                              PSLITE_STEP_SMALLER_POOL};
  char *note = checker->findings->note;
  for (size_t i = 0; i < sizeof gravest_first / sizeof gravest_first[0] && !note[0]; i++) {
    const char *message = pslite_get_step(checker->node, gravest_first[i]);
    snprintf(note, NOTE_CAPACITY, "%s", message ? message : "");
  }
}

static void tell_findings(void *context, pslite_message *command) {
  struct checker *checker = context;
  note_step_down(checker);
  pslite_reply_command(command, checker->findings, checker->findings_size);
}

static void take_findings(void *context, const pslite_message *reply) {
  struct checker *checker = context;
  struct matrix *matrix = &checker->matrix;
  bool works = reply->role == PSLITE_WORKER;
  if (reply->body_size != sizeof(struct findings) + (works ? row_size(checker) : 0))
    return;
  struct host *host = &(works ? matrix->workers : matrix->servers)[reply->rank];
  snprintf(host->note, sizeof host->note, "%.*s", NOTE_CAPACITY - 1, (const char *)reply->body);
  if (!works)
    return;
  struct pair *row = &matrix->pairs[(size_t)reply->rank * (size_t)matrix->server_count];
  memcpy(row, (const char *)reply->body + sizeof(struct findings), row_size(checker));
  for (int server = 0; server < matrix->server_count; server++)
    row[server].van[strspn(row[server].van, "abcdefghijklmnopqrstuvwxyz") % VAN_CAPACITY] = '\0';
}

static struct host *list_hosts(pslite_node *node, unsigned role) {
  struct host *hosts = calloc((size_t)pslite_count(node, role) + 1, sizeof *hosts);
  for (int rank = 0; hosts && rank < pslite_count(node, role); rank++) {
    pslite_peer_info peer = {.struct_size = sizeof peer};
    if (pslite_get_peer(node, role, rank, &peer) == PSLITE_OK)
      memcpy(hosts[rank].address, peer.address, sizeof peer.address);
  }
  return hosts;
}

static bool complain(const char *message) {
  fprintf(stderr, "pslite doctor: %s\n", message);
  return false;
}

/* A node that doesn't answer leaves its pairs as failed. */
static bool show_matrix(struct checker *checker, bool as_json) {
  struct matrix *matrix = &checker->matrix;
  size_t count = (size_t)matrix->server_count * (size_t)matrix->worker_count;
  matrix->pairs = calloc(count + 1, sizeof *matrix->pairs);
  matrix->oddities = calloc(count + 1, sizeof *matrix->oddities);
  matrix->servers = list_hosts(checker->node, PSLITE_SERVER);
  matrix->workers = list_hosts(checker->node, PSLITE_WORKER);
  if (!matrix->pairs || !matrix->oddities || !matrix->servers || !matrix->workers)
    return complain("no memory for the matrix");
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_SERVER | PSLITE_WORKER,
                            .rank = PSLITE_EVERY_RANK,
                            .replied = take_findings,
                            .context = checker};
  pslite_ticket *ticket = NULL;
  bool sound = (pslite_send_command(checker->node, &command, &ticket) == PSLITE_OK &&
                pslite_wait(ticket, PSLITE_FOREVER) == PSLITE_OK) ||
               complain(pslite_last_error());
  pslite_release(ticket);
  if (!matrix_judge(matrix))
    return complain("no memory for the matrix");
  (as_json ? matrix_print_json : matrix_print_text)(matrix);
  fflush(stdout);
  return sound;
}

/* False if this node can't play its part, and so must leave. */
static bool check_pairs(struct checker *checker, bool as_json) {
  pslite_node *node = checker->node;
  bool works = pslite_roles(node) & PSLITE_WORKER;
  checker->matrix.server_count = pslite_count(node, PSLITE_SERVER);
  checker->matrix.worker_count = pslite_count(node, PSLITE_WORKER);
  checker->findings_size = sizeof(struct findings) + (works ? row_size(checker) : 0);
  checker->findings = calloc(1, checker->findings_size);
  struct gauge *gauge = NULL;
  if (!checker->findings)
    return complain("no memory for the matrix");
  if (gauge_open(node, &gauge) != PSLITE_OK)
    return complain(pslite_last_error());
  if (works)
    measure_row(checker, gauge);
  if (checker->has_failed)
    complain(checker->findings->note);
  if (pslite_serve_commands(node, 0, tell_findings, checker) != PSLITE_OK)
    return complain(pslite_last_error());
  if (pslite_rank(node, PSLITE_WORKER) == 0)
    checker->has_failed |= !show_matrix(checker, as_json);
  return true;
}

int examine_job(bool as_json) {
  struct checker checker = {0};
  if (pslite_start(NULL, &checker.node) != PSLITE_OK) {
    complain(pslite_last_error());
    complain("to examine this host by itself: pslite doctor --alone");
    return EXIT_FAILURE;
  }
  bool sound = pslite_roles(checker.node) == PSLITE_SCHEDULER || check_pairs(&checker, as_json);
  if (!sound)
    pslite_leave(checker.node, "pslite doctor failed there");
  else if (pslite_finish(checker.node) != PSLITE_OK)
    sound = complain(pslite_last_error());
  free(checker.findings);
  free(checker.matrix.pairs);
  free(checker.matrix.oddities);
  free(checker.matrix.servers);
  free(checker.matrix.workers);
  return sound && !checker.has_failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
