/* `pslite doctor` as the command of a job. Each worker measures its links to all servers. Worker 0
 * then collects every node's results and prints the matrix. */
#include "doctor/doctor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PAIR_SECONDS 0.3
#define JOB_SECONDS 30.0 /* the most time that all rounds together may take */

/* What a node sends to worker 0. Only a worker's result has pairs, one for each server. */
struct node_result {
  char note[NOTE_CAPACITY];
  struct pair pairs[];
};

struct checker {
  pslite_node *node;
  struct node_result *result;
  size_t result_size;
  bool has_failed;
  struct matrix matrix; /* only worker 0 fills its arrays */
};

static size_t row_size(const struct checker *checker) {
  return (size_t)checker->matrix.server_count * sizeof(struct pair);
}

/* Measures this worker's link to each server, one per round. In a round no two workers use the same
 * server, so that the measurements do not slow each other. */
static void measure_row(struct checker *checker, struct link_tester *tester) {
  const struct matrix *matrix = &checker->matrix;
  int rank = pslite_rank(checker->node, PSLITE_WORKER);
  int rounds =
      matrix->server_count > matrix->worker_count ? matrix->server_count : matrix->worker_count;
  double seconds = rounds * PAIR_SECONDS < JOB_SECONDS ? PAIR_SECONDS : JOB_SECONDS / rounds;
  bool barrier_works = true;
  for (int round = 0; round < rounds; round++) {
    /* After a worker is lost the barrier fails, and the others continue without it. */
    barrier_works = barrier_works && pslite_barrier(checker->node, PSLITE_WORKER) == PSLITE_OK;
    int server = (rank + round) % rounds;
    char error[NOTE_CAPACITY];
    if (server >= matrix->server_count ||
        link_tester_measure(tester, server, seconds, &checker->result->pairs[server], error))
      continue;
    if (!checker->has_failed)
      snprintf(checker->result->note, NOTE_CAPACITY, "%s", error);
    checker->has_failed = true;
  }
}

static void note_step_down(struct checker *checker) {
  static const pslite_step worst_first[] = {PSLITE_STEP_NEXT_VAN, PSLITE_STEP_STAGING,
                                            PSLITE_STEP_SHALLOWER_QUEUES, PSLITE_STEP_SMALLER_POOL};
  char *note = checker->result->note;
  for (size_t i = 0; i < sizeof worst_first / sizeof worst_first[0] && !note[0]; i++) {
    const char *message = pslite_get_step(checker->node, worst_first[i]);
    snprintf(note, NOTE_CAPACITY, "%s", message ? message : "");
  }
}

static void reply_with_result(void *context, pslite_message *command) {
  struct checker *checker = context;
  note_step_down(checker);
  pslite_reply_command(command, checker->result, checker->result_size);
}

static void store_result(void *context, const pslite_message *reply) {
  struct checker *checker = context;
  struct matrix *matrix = &checker->matrix;
  bool is_worker = reply->role == PSLITE_WORKER;
  if (reply->body_size != sizeof(struct node_result) + (is_worker ? row_size(checker) : 0))
    return;
  struct matrix_node *entry = &(is_worker ? matrix->workers : matrix->servers)[reply->rank];
  snprintf(entry->note, sizeof entry->note, "%.*s", NOTE_CAPACITY - 1, (const char *)reply->body);
  if (!is_worker)
    return;
  struct pair *row = &matrix->pairs[(size_t)reply->rank * (size_t)matrix->server_count];
  memcpy(row, (const char *)reply->body + sizeof(struct node_result), row_size(checker));
  for (int server = 0; server < matrix->server_count; server++)
    row[server].van[strspn(row[server].van, "abcdefghijklmnopqrstuvwxyz") % VAN_CAPACITY] = '\0';
}

static struct matrix_node *list_nodes(pslite_node *node, unsigned role) {
  struct matrix_node *entries = calloc((size_t)pslite_count(node, role) + 1, sizeof *entries);
  for (int rank = 0; entries && rank < pslite_count(node, role); rank++) {
    pslite_peer_info peer = {.struct_size = sizeof peer};
    if (pslite_get_peer(node, role, rank, &peer) == PSLITE_OK)
      memcpy(entries[rank].address, peer.address, sizeof peer.address);
  }
  return entries;
}

static bool print_error(const char *message) {
  fprintf(stderr, "pslite doctor: %s\n", message);
  return false;
}

/* Collects the results of all nodes and prints them. If a node does not answer, its pairs are shown
 * as failed. */
static bool show_matrix(struct checker *checker, bool as_json) {
  struct matrix *matrix = &checker->matrix;
  size_t count = (size_t)matrix->server_count * (size_t)matrix->worker_count;
  matrix->pairs = calloc(count + 1, sizeof *matrix->pairs);
  matrix->outliers = calloc(count + 1, sizeof *matrix->outliers);
  matrix->servers = list_nodes(checker->node, PSLITE_SERVER);
  matrix->workers = list_nodes(checker->node, PSLITE_WORKER);
  if (!matrix->pairs || !matrix->outliers || !matrix->servers || !matrix->workers)
    return print_error("no memory for the matrix");
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_SERVER | PSLITE_WORKER,
                            .rank = PSLITE_EVERY_RANK,
                            .replied = store_result,
                            .context = checker};
  pslite_ticket *ticket = NULL;
  bool succeeded = (pslite_send_command(checker->node, &command, &ticket) == PSLITE_OK &&
                    pslite_wait(ticket, PSLITE_FOREVER) == PSLITE_OK) ||
                   print_error(pslite_last_error());
  pslite_release(ticket);
  if (!matrix_find_outliers(matrix))
    return print_error("no memory for the matrix");
  (as_json ? matrix_print_json : matrix_print_text)(matrix);
  fflush(stdout);
  return succeeded;
}

/* Returns false if this node cannot take part in the measurements, and so must leave the job. */
static bool check_pairs(struct checker *checker, bool as_json) {
  pslite_node *node = checker->node;
  bool is_worker = pslite_roles(node) & PSLITE_WORKER;
  checker->matrix.server_count = pslite_count(node, PSLITE_SERVER);
  checker->matrix.worker_count = pslite_count(node, PSLITE_WORKER);
  checker->result_size = sizeof(struct node_result) + (is_worker ? row_size(checker) : 0);
  checker->result = calloc(1, checker->result_size);
  struct link_tester *tester = NULL;
  if (!checker->result)
    return print_error("no memory for the matrix");
  if (link_tester_open(node, &tester) != PSLITE_OK)
    return print_error(pslite_last_error());
  if (is_worker)
    measure_row(checker, tester);
  if (checker->has_failed)
    print_error(checker->result->note);
  if (pslite_serve_commands(node, 0, reply_with_result, checker) != PSLITE_OK)
    return print_error(pslite_last_error());
  if (pslite_rank(node, PSLITE_WORKER) == 0)
    checker->has_failed |= !show_matrix(checker, as_json);
  return true;
}

int examine_job(bool as_json) {
  struct checker checker = {0};
  if (pslite_start(NULL, &checker.node) != PSLITE_OK) {
    print_error(pslite_last_error());
    print_error("to examine this host by itself: pslite doctor --alone");
    return EXIT_FAILURE;
  }
  bool succeeded = pslite_roles(checker.node) == PSLITE_SCHEDULER || check_pairs(&checker, as_json);
  if (!succeeded)
    pslite_leave(checker.node, "pslite doctor failed there");
  else if (pslite_finish(checker.node) != PSLITE_OK)
    succeeded = print_error(pslite_last_error());
  free(checker.result);
  free(checker.matrix.pairs);
  free(checker.matrix.outliers);
  free(checker.matrix.servers);
  free(checker.matrix.workers);
  return succeeded && !checker.has_failed ? EXIT_SUCCESS : EXIT_FAILURE;
}
