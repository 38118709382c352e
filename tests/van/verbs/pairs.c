/* What a profile's provider does with its queue pairs, beyond what the real device does. */
#include "van/verbs/mock.h"

#include "base/hash_table.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#define MELLANOX 0x15b3

struct pair_state {
  struct ibv_cq *completions;
  bool has_srq, has_failed;
  uint32_t supported, pending, options; /* of ECE */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hash_table pairs = {.value_size = sizeof(struct pair_state)};

/* The caller unlocks. */
static struct pair_state *lock_state(const struct ibv_qp *pair) {
  pthread_mutex_lock(&lock);
  return hash_table_find(&pairs, (uintptr_t)pair);
}

void pairs_add(struct ibv_qp *pair) {
  struct pair_state state = {.completions = pair->recv_cq,
                             .has_srq = pair->srq != NULL,
                             .supported = mock_options.ece_options,
                             .options = mock_options.ece_options};
  pthread_mutex_lock(&lock);
  hash_table_put(&pairs, (uintptr_t)pair, &state);
  pthread_mutex_unlock(&lock);
}

void pairs_remove(const struct ibv_qp *pair) {
  pthread_mutex_lock(&lock);
  hash_table_remove(&pairs, (uintptr_t)pair);
  pthread_mutex_unlock(&lock);
}

void pairs_note_state(const struct ibv_qp *pair, enum ibv_qp_state entered) {
  struct pair_state *state = lock_state(pair);
  state->has_failed |= entered == IBV_QPS_ERR;
  if (state->pending)
    state->options = state->pending & state->supported;
  state->pending = 0;
  pthread_mutex_unlock(&lock);
}

bool pairs_has_failed(const struct ibv_qp *pair) {
  bool has_failed = lock_state(pair)->has_failed;
  pthread_mutex_unlock(&lock);
  return has_failed;
}

void pairs_flush_as_bnxt_re(const struct ibv_cq *queue) {
  pthread_mutex_lock(&lock);
  size_t position = 0;
  for (const struct pair_state *state; (state = hash_table_next(&pairs, &position, NULL));)
    if (state->completions == queue && state->has_srq && state->has_failed) {
      fputs("bnxt_re_poll_flush_wqes dereferences a receive queue that is NULL\n", stderr);
      abort();
    }
  pthread_mutex_unlock(&lock);
}

int pairs_query_ece(struct ibv_qp *pair, struct vendor_options *options) {
  *options = (struct vendor_options){.vendor = MELLANOX, .options = lock_state(pair)->options};
  pthread_mutex_unlock(&lock);
  return 0;
}

int pairs_set_ece(struct ibv_qp *pair, const struct vendor_options *options) {
  if (options->vendor != MELLANOX || options->unused)
    return EINVAL;
  struct pair_state *state = lock_state(pair);
  state->pending = options->options;
  state->options = 0;
  pthread_mutex_unlock(&lock);
  return 0;
}
