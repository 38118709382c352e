#include "support/requests.h"

static uint64_t keys[4096];

static void count_keys(void) {
  for (size_t i = 0; i < COUNT(keys); i++)
    keys[i] = i;
}

const uint64_t *counting_keys(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, count_keys);
  return keys;
}

pslite_ticket *issue(issuer call, pslite_worker *worker, const pslite_transfer *transfer) {
  pslite_ticket *ticket = NULL;
  assert_ok(call(worker, transfer, &ticket));
  assert_non_null(ticket);
  return ticket;
}

pslite_status settle(pslite_ticket *ticket) {
  pslite_status status = pslite_wait(ticket, patience());
  remember_message(status == PSLITE_OK ? "" : pslite_last_error());
  pslite_release(ticket);
  return status;
}

pslite_status perform(issuer call, pslite_worker *worker, const pslite_transfer *transfer) {
  pslite_ticket *ticket = NULL;
  pslite_status status = call(worker, transfer, &ticket);
  return status == PSLITE_OK ? settle(ticket) : status;
}

pslite_fate fate_at(pslite_ticket *ticket, int server) {
  pslite_fate fate = PSLITE_FATE_UNKNOWN;
  assert_ok(pslite_get_fate(ticket, server, &fate));
  return fate;
}

void *patterned(size_t size, uint64_t seed) {
  void *buffer = test_memory(size);
  pattern_fill(buffer, size, seed);
  return buffer;
}

void note_outcome(void *context, pslite_ticket *ticket, pslite_status status) {
  struct outcome *outcome = context;
  expect(ticket != NULL);
  if (status != PSLITE_OK) {
    expect(*pslite_last_error() != '\0');
    outcome->failures++;
  }
  outcome->status = status;
  outcome->calls++;
}
