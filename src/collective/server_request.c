#include "collective/server_request.h"

#include "kv/server.h"

#include <stdlib.h>
#include <string.h>

void chunked_save(struct chunked_request *chunked, size_t offset, const void *bytes, size_t size) {
  pslite_request *request = chunked->request;
  pslite_status status =
      offset ? PSLITE_OK
             : pslite_scratch_buffer(request, request->values_size, &chunked->saved_values);
  if (status != PSLITE_OK)
    failure_record(&chunked->refusal, status, pslite_last_error());
  if (chunked->saved_values)
    memcpy((char *)chunked->saved_values + offset, bytes, size);
}

static bool is_loss(pslite_status status) {
  return status == PSLITE_PEER_LOST || status == PSLITE_VALUES_LOST;
}

pslite_status chunked_read_abort(const struct chunked_request *chunked, struct error *error) {
  const pslite_request *request = chunked->request;
  size_t size = chunked->saved_values ? min_size(request->values_size, ERROR_CAPACITY) : 0;
  const char *values = size ? chunked->saved_values : "";
  pslite_status status = (pslite_status)values[0];
  return FAIL(error, is_loss(status) ? status : PSLITE_CANCELLED, "worker %d gave up: %.*s",
              request->worker, size ? (int)size - 1 : 0, values + !!size);
}

void reject_request(pslite_request *request, pslite_status status, const char *message) {
  struct error ignored;
  bool is_passed_on = is_loss(status) || status == DECLINED_ALWAYS || status == STATUS_MOVED ||
                      status == STATUS_ANSWER_MOVED;
  (void)request_reject(request, is_passed_on ? status : PSLITE_REJECTED, message, __func__,
                       &ignored);
}

void chunked_reject(struct chunked_request *chunked) {
  reject_request(chunked->request, chunked->refusal.status, failure_message(&chunked->refusal));
  chunked_free(chunked);
}

void chunked_free(struct chunked_request *chunked) {
  failure_clear(&chunked->refusal);
  selection_free(&chunked->selection);
  free(chunked);
}
