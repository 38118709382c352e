#include "aggregate/aggregator.h"

#include <stdlib.h>
#include <string.h>

void arrival_note(struct arrival *arrival, pslite_status status) {
  if (status != PSLITE_OK)
    failure_record(&arrival->refusal, status);
}

void arrival_stash(struct arrival *arrival, size_t offset, const void *bytes, size_t size) {
  if (!offset)
    arrival_note(arrival, pslite_scratch_buffer(arrival->request, arrival->request->values_size,
                                                &arrival->stash));
  if (arrival->stash)
    memcpy((char *)arrival->stash + offset, bytes, size);
}

pslite_status arrival_read_reason(const struct arrival *arrival) {
  const pslite_request *request = arrival->request;
  size_t size = arrival->stash ? min_size(request->values_size, ERROR_CAPACITY) : 0;
  return FAIL(PSLITE_CANCELLED, "worker %d gave up: %.*s", request->worker, (int)size,
              size ? (const char *)arrival->stash : "");
}

void arrival_reject(struct arrival *arrival) {
  (void)pslite_reject(arrival->request, arrival->refusal.message);
  arrival_free(arrival);
}

void arrival_free(struct arrival *arrival) {
  failure_clear(&arrival->refusal);
  selection_free(&arrival->selection);
  free(arrival);
}
