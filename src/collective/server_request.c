#include "collective/server.h"

#include <stdlib.h>
#include <string.h>

void arrival_note(struct arrival *arrival, pslite_status status) {
  if (status != PSLITE_OK)
    failure_record(&arrival->refusal, status, pslite_last_error());
}

void arrival_stash(struct arrival *arrival, size_t offset, const void *bytes, size_t size) {
  if (!offset)
    arrival_note(arrival, pslite_scratch_buffer(arrival->request, arrival->request->values_size,
                                                &arrival->stash));
  if (arrival->stash)
    memcpy((char *)arrival->stash + offset, bytes, size);
}

/* The statuses that reach every worker as they are. Others become PSLITE_REJECTED. */
static bool is_loss(pslite_status status) {
  return status == PSLITE_PEER_LOST || status == PSLITE_VALUES_LOST;
}

pslite_status arrival_read_reason(const struct arrival *arrival, struct error *error) {
  const pslite_request *request = arrival->request;
  size_t size = arrival->stash ? min_size(request->values_size, ERROR_CAPACITY) : 0;
  const char *reason = size ? arrival->stash : "";
  error_set(error, "worker %d gave up: %.*s", request->worker, size ? (int)size - 1 : 0,
            reason + !!size);
  return is_loss((pslite_status)reason[0]) ? (pslite_status)reason[0] : PSLITE_CANCELLED;
}

void request_reject(pslite_request *request, pslite_status status, const char *message) {
  (void)pslite_reject_as(request, is_loss(status) ? status : PSLITE_REJECTED, message);
}

void arrival_reject(struct arrival *arrival) {
  request_reject(arrival->request, arrival->refusal.status, arrival->refusal.message);
  arrival_free(arrival);
}

void arrival_free(struct arrival *arrival) {
  failure_clear(&arrival->refusal);
  selection_free(&arrival->selection);
  free(arrival);
}
