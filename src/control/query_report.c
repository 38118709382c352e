/* Converts a scheduler's Status message to the public report. It escapes all text and limits all
 * counts, because they come from the network. */
#include "control/query.h"

#include "base/text.h"
#include "control/protocol/codec.h"

#include <stdlib.h>
#include <string.h>

#define MAX_STEPS 64

struct block {
  struct block *next;
  max_align_t bytes[];
};

struct report_storage {
  pslite_job_report report;
  struct block *blocks;
  bool lacks_memory;
};

/* Returns zeroed memory that is freed with the report, or NULL. */
static void *allocate(struct report_storage *storage, size_t count, size_t size) {
  struct block *block = calloc(1, sizeof *block + count * size);
  storage->lacks_memory |= !block;
  if (!block)
    return NULL;
  block->next = storage->blocks;
  storage->blocks = block;
  return block->bytes;
}

static const char *copy(struct report_storage *storage, const char *escaped) {
  size_t size = strlen(escaped) + 1;
  char *text = allocate(storage, size, 1);
  return text ? memcpy(text, escaped, size) : NULL;
}

static const char *copy_word(struct report_storage *storage, const char *word) {
  char escaped[SETTING_TEXT_CAPACITY];
  text_escape(escaped, sizeof escaped, word, strlen(word));
  return copy(storage, escaped);
}

/* Returns NULL for an empty message. */
static const char *copy_message(struct report_storage *storage, const char *message) {
  char escaped[ERROR_CAPACITY];
  text_escape_lines(escaped, sizeof escaped, message, strlen(message));
  return *message ? copy(storage, escaped) : NULL;
}

static double seconds(int64_t time) {
  return time > 0 ? (double)time / SECOND : 0;
}

static const pslite_stats *read_stats(struct report_storage *storage, const uint64_t *counters,
                                      size_t count) {
  pslite_stats *stats = allocate(storage, 1, sizeof *stats);
  if (stats)
    stats->struct_size = sizeof *stats;
  if (stats && count)
    memcpy(CODEC_COUNTERS(stats), counters,
           min_size(count, CODEC_COUNTER_COUNT) * sizeof *counters);
  return stats;
}

static void read_answer(struct report_storage *storage, const Ctl__Report *from,
                        pslite_node_report *node) {
  node->stats = read_stats(storage, from->counters, from->n_counters);
  node->earlier_stats = read_stats(storage, from->earlier_counters, from->n_earlier_counters);
  node->interval = seconds(from->interval);
  node->worker_idle = seconds(from->worker_idle);
  node->server_idle = seconds(from->server_idle);
  node->van_count = min_size(min_size(from->n_vans, from->n_van_peers), MAX_VANS);
  node->step_count = min_size(from->n_steps, MAX_STEPS);
  const char **vans = allocate(storage, node->van_count, sizeof *vans);
  uint32_t *van_peers = allocate(storage, node->van_count, sizeof *van_peers);
  const char **steps = allocate(storage, node->step_count, sizeof *steps);
  if (storage->lacks_memory)
    return;
  for (size_t i = 0; i < node->van_count; i++) {
    vans[i] = copy_word(storage, from->vans[i]);
    van_peers[i] = from->van_peers[i];
  }
  for (size_t i = 0; i < node->step_count; i++)
    steps[i] = copy_message(storage, from->steps[i]);
  node->vans = vans;
  node->van_peers = van_peers;
  node->steps = steps;
}

static int read_rank(int rank, int count, bool has_role) {
  return has_role && rank >= 0 && rank < count ? rank : -1;
}

static const pslite_node_report *read_node(struct report_storage *storage,
                                           const Ctl__NodeStatus *from) {
  pslite_node_report *node = allocate(storage, 1, sizeof *node);
  if (!node)
    return NULL;
  const pslite_job_report *job = &storage->report;
  *node = (pslite_node_report){
      .roles = from->roles,
      .server_rank = read_rank(from->server_rank, job->server_count, from->roles & PSLITE_SERVER),
      .worker_rank = read_rank(from->worker_rank, job->worker_count, from->roles & PSLITE_WORKER),
      .incarnation = from->incarnation,
      .phase = (pslite_phase)min_size(from->phase, PSLITE_PHASE_LOST),
      .address = copy_word(storage, from->host),
      .host_name = copy_word(storage, from->host_name),
      .process_id = from->process_id,
      .version = copy_word(storage, from->release),
      .loss = copy_message(storage, from->loss),
      .barriers = from->barriers,
      .waited = seconds(from->waited),
      .silence = seconds(from->silence),
      .server_state = (pslite_server_state)min_size(from->server_state, PSLITE_SERVER_VACANT),
      .owned_shards = from->owned_shards,
      .followed_shards = from->followed_shards,
      .copy_failure = copy_message(storage, from->copy_failure)};
  if (from->roles == PSLITE_GUEST) {
    node->worker_rank = (int)min_size(from->incarnation, INT32_MAX);
    node->incarnation = 0;
  }
  struct decoding decoding;
  const Ctl__Report *answer = codec_read_report(&decoding, from->report.data, from->report.len);
  if (answer)
    read_answer(storage, answer, node);
  codec_release(&decoding);
  return node;
}

static int64_t order_of(const pslite_node_report *node) {
  if (node->roles & (PSLITE_WORKER | PSLITE_GUEST))
    return (uint32_t)node->worker_rank;
  return node->roles & PSLITE_SERVER ? (INT64_C(1) << 32) + (uint32_t)node->server_rank : -1;
}

static int compare_nodes(const void *left, const void *right) {
  int64_t a = order_of(*(const pslite_node_report *const *)left);
  int64_t b = order_of(*(const pslite_node_report *const *)right);
  return (a > b) - (a < b);
}

static const pslite_node_report *const *read_nodes(struct report_storage *storage,
                                                   Ctl__NodeStatus *const *from, size_t count) {
  const pslite_node_report **nodes = allocate(storage, count, sizeof(pslite_node_report *));
  for (size_t i = 0; i < count && !storage->lacks_memory; i++)
    nodes[i] = read_node(storage, from[i]);
  if (!storage->lacks_memory)
    qsort((void *)nodes, count, sizeof(pslite_node_report *), compare_nodes);
  return nodes;
}

static const pslite_move_report *const *read_moves(struct report_storage *storage,
                                                   Ctl__MoveStatus *const *from, size_t count) {
  const pslite_move_report **pointers = allocate(storage, count, sizeof(pslite_move_report *));
  pslite_move_report *moves = allocate(storage, count, sizeof *moves);
  for (size_t i = 0; i < count && !storage->lacks_memory; i++) {
    moves[i] = (pslite_move_report){.from = (int)min_size(from[i]->from, MAX_RANKS),
                                    .to = (int)min_size(from[i]->to, MAX_RANKS),
                                    .shard_count = from[i]->shard_count,
                                    .makes_replicas = from[i]->makes_replicas != 0,
                                    .stage = from[i]->is_handing_over ? PSLITE_MOVE_HANDING_OVER
                                                                      : PSLITE_MOVE_COPYING};
    pointers[i] = &moves[i];
  }
  return pointers;
}

static void read_job(struct report_storage *storage, const Ctl__Status *from,
                     const char *scheduler) {
  storage->report =
      (pslite_job_report){.scheduler = copy(storage, scheduler),
                          .job_id = copy_word(storage, from->job_id),
                          .phase = (pslite_phase)min_size(from->phase, PSLITE_PHASE_LOST),
                          .age = seconds(from->age),
                          .server_count = (int)min_size(from->server_count, MAX_RANKS),
                          .worker_count = (int)min_size(from->worker_count, MAX_RANKS),
                          .node_count = from->n_nodes,
                          .guest_count = from->n_guests,
                          .map_epoch = from->map_epoch,
                          .shard_count = from->shard_count,
                          .replicas = (int)min_size(from->replicas, MAX_RANKS),
                          .unreplicated_shards = from->unreplicated_shards,
                          .lost_shards = from->lost_shards,
                          .move_count = from->n_moves};
  storage->report.moves = read_moves(storage, from->moves, from->n_moves);
  storage->report.nodes = read_nodes(storage, from->nodes, from->n_nodes);
  storage->report.guests = read_nodes(storage, from->guests, from->n_guests);
}

static pslite_status read_status(const Ctl__Status *from, const char *scheduler,
                                 pslite_job_report **report, struct error *error) {
  struct report_storage *storage = calloc(1, sizeof *storage);
  if (storage)
    read_job(storage, from, scheduler);
  if (storage && !storage->lacks_memory) {
    *report = &storage->report;
    return PSLITE_OK;
  }
  query_free_report(storage ? &storage->report : NULL);
  return FAIL(error, PSLITE_NO_MEMORY, "no memory for the report of %zu nodes", from->n_nodes);
}

pslite_status query_read_report(const void *bytes, size_t size, const char *scheduler,
                                pslite_job_report **report, struct error *error) {
  struct decoding decoding;
  const Ctl__ToNode *message = codec_read_to_node(&decoding, bytes, size);
  pslite_status status =
      message && message->kind_case == CTL__TO_NODE__KIND_STATUS
          ? read_status(message->status, scheduler, report, error)
          : FAIL(error, PSLITE_PROTOCOL, "%s does not answer as a scheduler does", scheduler);
  codec_release(&decoding);
  return status;
}

void query_free_report(pslite_job_report *report) {
  if (!report)
    return;
  struct report_storage *storage = CONTAINER_OF(report, struct report_storage, report);
  while (storage->blocks) {
    struct block *block = storage->blocks;
    storage->blocks = block->next;
    free(block);
  }
  free(storage);
}
