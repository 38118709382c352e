#include "collective/server_failed_calls.h"

void failed_calls_init(struct failed_calls *calls, int server_rank) {
  calls->server_rank = server_rank;
  pthread_mutex_init(&calls->lock, NULL);
}

void failed_calls_destroy(struct failed_calls *calls) {
  for (size_t i = 0; i < REMEMBERED_FAILURES; i++)
    failure_clear(&calls->latest[i].failure);
  pthread_mutex_destroy(&calls->lock);
}

static bool is_before(uint64_t id, uint64_t bound) {
  return epoch_of(id) == epoch_of(bound) && id < bound;
}

pslite_status failed_calls_check(struct failed_calls *calls, uint64_t id, struct error *error) {
  size_t count = min_size(atomic_load(&calls->count), REMEMBERED_FAILURES);
  if (LIKELY(!count))
    return PSLITE_OK;
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&calls->lock);
  for (size_t i = 0; i < count && status == PSLITE_OK; i++)
    if (calls->latest[i].id == id)
      status = failure_report(&calls->latest[i].failure, error);
  if (status == PSLITE_OK && is_before(id, calls->first_of_this_server))
    status = FAIL(
        error, PSLITE_PEER_LOST,
        "server %d has joined the job or has been replaced, and another worker has given up this "
        "call or a later one",
        calls->server_rank);
  if (status == PSLITE_OK && is_before(id, calls->first_remembered))
    status =
        FAIL(error, PSLITE_CANCELLED,
             "the other workers have gone on, and %d later calls have failed", REMEMBERED_FAILURES);
  pthread_mutex_unlock(&calls->lock);
  return status;
}

void failed_calls_add(struct failed_calls *calls, uint64_t id, pslite_status status,
                      const char *message) {
  pthread_mutex_lock(&calls->lock);
  struct failed_call *call = &calls->latest[calls->count++ % REMEMBERED_FAILURES];
  if (call->failure.status != PSLITE_OK)
    calls->first_remembered = max_size(calls->first_remembered, call->id + 1);
  failure_clear(&call->failure);
  call->id = id;
  failure_record(&call->failure, status, message);
  pthread_mutex_unlock(&calls->lock);
}

void failed_calls_add_earlier(struct failed_calls *calls, uint64_t id) {
  pthread_mutex_lock(&calls->lock);
  calls->first_of_this_server = max_size(calls->first_of_this_server, id);
  pthread_mutex_unlock(&calls->lock);
}
