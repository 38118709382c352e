/* Finds the pairs and the nodes that are much slower than the others. A local pair, whose worker
 * and server share a host, is naturally faster, so local and remote pairs are compared separately.
 */
#include "doctor/doctor.h"

#include <stdlib.h>
#include <string.h>

#define SLOW_BANDWIDTH 2 /* a pair is slow below the median divided by this */
#define SLOW_LATENCY 3   /* a pair is slow above the median times this */

static size_t pair_count(const struct matrix *matrix) {
  return (size_t)matrix->server_count * (size_t)matrix->worker_count;
}

/* Returns whether the pair is not marked as an outlier so far, and is local or remote as `local`
 * asks. */
static bool is_normal(const struct matrix *matrix, size_t index, bool local) {
  size_t width = (size_t)matrix->server_count;
  const char *worker = matrix->workers[index / width].address;
  const char *server = matrix->servers[index % width].address;
  bool is_local = strcmp(worker, server) == 0 || strcmp(matrix->pairs[index].van, "shm") == 0;
  return matrix->outliers[index] == OUTLIER_NONE && is_local == local;
}

static size_t van_order(const struct pair *pair) {
  static const char *const fastest_first[] = {"shm", "rdma", "fabric", "tcp", "zmq", NULL};
  size_t index = 0;
  while (fastest_first[index] && strcmp(fastest_first[index], pair->van) != 0)
    index++;
  return index;
}

/* Marks each pair whose van is slower than the best van of a comparable pair. */
static void mark_slower_vans(struct matrix *matrix, bool local) {
  size_t best = SIZE_MAX;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_normal(matrix, i, local) && van_order(&matrix->pairs[i]) < best)
      best = van_order(&matrix->pairs[i]);
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_normal(matrix, i, local) && van_order(&matrix->pairs[i]) > best)
      matrix->outliers[i] = OUTLIER_VAN;
}

/* Returns the pair's bandwidth, or the inverse of its latency, so that higher is always better. */
static double score(const struct pair *pair, enum outlier outlier) {
  return outlier == OUTLIER_BANDWIDTH ? pair->gbps : 1 / pair->latency_us;
}

/* Marks each pair whose score is below the median divided by `factor`. `scores` is scratch space.
 */
static void mark_slow(struct matrix *matrix, bool local, enum outlier outlier, double factor,
                      double *scores) {
  size_t count = 0;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_normal(matrix, i, local))
      scores[count++] = score(&matrix->pairs[i], outlier);
  double least = count ? median(scores, count) / factor : 0;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_normal(matrix, i, local) && score(&matrix->pairs[i], outlier) < least)
      matrix->outliers[i] = outlier;
}

bool matrix_find_outliers(struct matrix *matrix) {
  double *scores = calloc(pair_count(matrix) + 1, sizeof *scores);
  if (!scores)
    return false;
  for (size_t i = 0; i < pair_count(matrix); i++) {
    const struct pair *pair = &matrix->pairs[i];
    matrix->outliers[i] = pair->latency_us > 0 && pair->gbps > 0 ? OUTLIER_NONE : OUTLIER_FAILED;
  }
  for (int local = 0; local < 2; local++) {
    mark_slower_vans(matrix, local);
    mark_slow(matrix, local, OUTLIER_BANDWIDTH, SLOW_BANDWIDTH, scores);
    mark_slow(matrix, local, OUTLIER_LATENCY, SLOW_LATENCY, scores);
  }
  free(scores);
  return true;
}

/* A node is an outlier if none of its remote pairs is normal, and it has more outliers than normal
 * local pairs. A normal local pair says nothing about the node's network. */
bool matrix_node_is_outlier(const struct matrix *matrix, unsigned role, int rank) {
  bool is_worker = role == PSLITE_WORKER;
  int peer_count = is_worker ? matrix->server_count : matrix->worker_count;
  int outlier_count = 0, normal_count[2] = {0};
  for (int peer = 0; peer < peer_count; peer++) {
    size_t index = (size_t)(is_worker ? rank : peer) * (size_t)matrix->server_count +
                   (size_t)(is_worker ? peer : rank);
    outlier_count += matrix->outliers[index] != OUTLIER_NONE;
    for (int local = 0; local < 2; local++)
      normal_count[local] += is_normal(matrix, index, local);
  }
  bool role_has_others = (is_worker ? matrix->worker_count : matrix->server_count) > 1;
  return role_has_others && outlier_count > normal_count[true] && !normal_count[false];
}
