#include "aggregate/aggregator.h"

#include <stdlib.h>
#include <string.h>

void arrival_note(struct arrival *arrival, pslite_status status) {
  if (status != PSLITE_OK)
    failure_record(&arrival->refusal, status);
}

void arrival_stash(struct arrival *arrival, size_t offset, const void *bytes, size_t size) {
  size_t whole_size = arrival->request->values_size;
  if (!offset)
    arrival->stash = malloc(whole_size);
  if (arrival->stash)
    memcpy(arrival->stash + offset, bytes, size);
  else
    arrival_note(arrival,
                 FAIL(PSLITE_NO_MEMORY, "there is no memory to hold %zu bytes", whole_size));
}

pslite_status arrival_read_reason(const struct arrival *arrival) {
  const pslite_request *request = arrival->request;
  size_t size = arrival->stash ? min_size(request->values_size, ERROR_CAPACITY) : 0;
  return FAIL(PSLITE_CANCELLED, "worker %d gave up: %.*s", request->worker, (int)size,
              arrival->stash ? arrival->stash : "");
}

void arrival_reject(struct arrival *arrival) {
  (void)pslite_reject(arrival->request, arrival->refusal.message);
  arrival_free(arrival);
}

void arrival_free(struct arrival *arrival) {
  failure_clear(&arrival->refusal);
  selection_free(&arrival->selection);
  free(arrival->stash);
  free(arrival);
}
