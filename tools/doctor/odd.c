/* Finds the odd ones out. Pairs within a host and pairs between hosts are judged apart, since they
 * differ by nature. */
#include "doctor/doctor.h"

#include <stdlib.h>
#include <string.h>

#define SLOW_BANDWIDTH 2 /* times less than the median */
#define SLOW_LATENCY 3   /* times more */

static size_t pair_count(const struct matrix *matrix) {
  return (size_t)matrix->server_count * (size_t)matrix->worker_count;
}

/* Whether the pair is of that kind, and nothing has been found against it yet. */
static bool is_usual(const struct matrix *matrix, size_t index, bool local) {
  size_t width = (size_t)matrix->server_count;
  const char *worker = matrix->workers[index / width].address;
  const char *server = matrix->servers[index % width].address;
  bool is_local = strcmp(worker, server) == 0 || strcmp(matrix->pairs[index].van, "shm") == 0;
  return matrix->oddities[index] == ODD_NOT && is_local == local;
}

static size_t slowness(const struct pair *pair) {
  static const char *const fastest_first[] = {"shm", "rdma", "tcp", "zmq", NULL};
  size_t index = 0;
  while (fastest_first[index] && strcmp(fastest_first[index], pair->van) != 0)
    index++;
  return index;
}

/* One fast pair shows what the others could have. */
static void mark_slower_vans(struct matrix *matrix, bool local) {
  size_t best = SIZE_MAX;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_usual(matrix, i, local) && slowness(&matrix->pairs[i]) < best)
      best = slowness(&matrix->pairs[i]);
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_usual(matrix, i, local) && slowness(&matrix->pairs[i]) > best)
      matrix->oddities[i] = ODD_VAN;
}

/* Higher is better. */
static double merit(const struct pair *pair, enum oddity oddity) {
  return oddity == ODD_BANDWIDTH ? pair->gbps : 1 / pair->latency_us;
}

static void mark_slow(struct matrix *matrix, bool local, enum oddity oddity, double factor,
                      double *merits) {
  size_t count = 0;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_usual(matrix, i, local))
      merits[count++] = merit(&matrix->pairs[i], oddity);
  double least = count ? median(merits, count) / factor : 0;
  for (size_t i = 0; i < pair_count(matrix); i++)
    if (is_usual(matrix, i, local) && merit(&matrix->pairs[i], oddity) < least)
      matrix->oddities[i] = oddity;
}

bool matrix_judge(struct matrix *matrix) {
  double *merits = calloc(pair_count(matrix) + 1, sizeof *merits);
  if (!merits)
    return false;
  for (size_t i = 0; i < pair_count(matrix); i++) {
    const struct pair *pair = &matrix->pairs[i];
    matrix->oddities[i] = pair->latency_us > 0 && pair->gbps > 0 ? ODD_NOT : ODD_FAILED;
  }
  for (int local = 0; local < 2; local++) {
    mark_slower_vans(matrix, local);
    mark_slow(matrix, local, ODD_BANDWIDTH, SLOW_BANDWIDTH, merits);
    mark_slow(matrix, local, ODD_LATENCY, SLOW_LATENCY, merits);
  }
  free(merits);
  return true;
}

/* A pair within a host doesn't clear a node whose network is at fault. */
bool matrix_blames(const struct matrix *matrix, unsigned role, int rank) {
  bool works = role == PSLITE_WORKER;
  int peer_count = works ? matrix->server_count : matrix->worker_count;
  int odd = 0, usual[2] = {0};
  for (int peer = 0; peer < peer_count; peer++) {
    size_t index = (size_t)(works ? rank : peer) * (size_t)matrix->server_count +
                   (size_t)(works ? peer : rank);
    odd += matrix->oddities[index] != ODD_NOT;
    for (int local = 0; local < 2; local++)
      usual[local] += is_usual(matrix, index, local);
  }
  bool has_fellows = (works ? matrix->worker_count : matrix->server_count) > 1;
  return has_fellows && odd > usual[true] && !usual[false];
}
