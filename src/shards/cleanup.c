/* Drops the records of shards that this server neither owns nor follows, and of those that an owner
 * is about to copy to it. */
#include "shards/state.h"

void cleanup_queue_clear(struct keeper *keeper, struct served *served) {
  pthread_mutex_lock(&keeper->lock);
  served->hold.next = NULL;
  *(keeper->first_clear ? &keeper->last_clear->hold.next : &keeper->first_clear) = served;
  keeper->last_clear = served;
  keeper_wake(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

/* Releases the lock meanwhile. */
static pslite_status drop(struct keeper *keeper, const bool *has, struct error *error) {
  uint64_t *bits = memset(keeper->scratch_bits, 0, bits_size(keeper->shard_count));
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    if (has[shard])
      bits_add(bits, shard);
  ledger_forget_shards(&keeper->ledger, bits);
  pthread_mutex_unlock(&keeper->lock);
  pslite_status status = PSLITE_OK;
  for (struct source *source = atomic_load(&keeper->sources); source && status == PSLITE_OK;
       source = source->next_kept)
    status = source->ops->drop(source, &(struct shard_set){keeper->shard_count, has}, error);
  pthread_mutex_lock(&keeper->lock);
  return status;
}

/* The message names the plan that made this server a follower. A later plan may have undone that.
 */
static pslite_status clear(struct keeper *keeper, const uint64_t *message, bool *has,
                           struct error *error) {
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    const struct follower *own = plan_find_follower(keeper->plan, shard, keeper->rank);
    has[shard] = bits_have(message + 1, shard);
    if (has[shard] && (!own || own->is_complete || own->since != message[0]))
      return FAIL(error, PSLITE_REJECTED, "that server has a later plan");
  }
  return drop(keeper, has, error);
}

/* A shard that fails to be dropped only takes up memory, until its next copy clears it. */
static void drop_unused(struct keeper *keeper, bool *has) {
  bool has_any = false;
  keeper->drop_at = NEVER;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    has[shard] = keeper->may_hold[shard] && !bits_have(keeper->owned, shard) &&
                 !plan_find_follower(keeper->plan, shard, keeper->rank);
    keeper->may_hold[shard] &= !has[shard];
    has_any |= has[shard];
  }
  struct error error;
  if (has_any && drop(keeper, has, &error) != PSLITE_OK)
    log_write(keeper->log, PSLITE_LOG_WARNING,
              "the memory of shards that have moved away stays in use: %s", error.text);
}

int64_t cleanup_work(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  struct served *served = keeper->first_clear;
  const uint64_t *message = served ? (const void *)served->incoming.view : NULL;
  bool clears = served && keeper->plan && keeper->plan->version >= message[0];
  bool is_due = clears || (keeper->plan && clock_now() >= keeper->drop_at);
  if (!is_due || !keeper_begin_work(keeper)) {
    int64_t due_at = is_due ? NEVER : keeper->drop_at; /* the end of the other work wakes it */
    pthread_mutex_unlock(&keeper->lock);
    return due_at;
  }
  bool *has = keeper->may_hold + keeper->shard_count;
  struct error error;
  pslite_status status = PSLITE_OK;
  if (clears) {
    keeper->first_clear = served->hold.next;
    status = clear(keeper, message, has, &error);
  } else {
    drop_unused(keeper, has);
  }
  keeper_end_work(keeper);
  pthread_mutex_unlock(&keeper->lock);
  if (clears)
    keeper_answer(served, status, error.text);
  return 0;
}
