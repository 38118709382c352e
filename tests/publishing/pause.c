#include "publishing/pause.h"

#include "kv/worker.h"

static _Atomic(pslite_node *) paused_node;
static _Atomic int32_t paused_command;
static atomic_uint arrivals, passes;
static _Atomic pslite_status passed_status;

void pause_before(pslite_node *node, int32_t command) {
  passes = arrivals;
  paused_command = command;
  paused_node = node;
}

bool pause_is_reached(void) {
  return arrivals > passes;
}

void pause_pass(pslite_status status) {
  passed_status = status;
  passes++;
}

void pause_end(void) {
  paused_node = NULL;
}

static pslite_status pause_if_chosen(const pslite_worker *worker, const pslite_transfer *transfer) {
  pslite_node *node = worker->node;
  if (node != paused_node || worker->options.app != PUBLISHING_APP ||
      paused_command != (transfer->command > 0 ? LATER_PIECE : transfer->command))
    return PSLITE_OK;
  unsigned number = ++arrivals;
  while (passes < number && paused_node && !node->takes_no_requests)
    sleep_for(0.001);
  return passes < number ? PSLITE_OK : passed_status;
}

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names
#define WRAP(function)                                                                             \
  pslite_status __real_##function(pslite_worker *, const pslite_transfer *, pslite_ticket **);     \
  pslite_status __wrap_##function(pslite_worker *, const pslite_transfer *, pslite_ticket **);     \
  pslite_status __wrap_##function(pslite_worker *worker, const pslite_transfer *transfer,          \
                                  pslite_ticket **ticket) {                                        \
    pslite_status status = pause_if_chosen(worker, transfer);                                      \
    return status == PSLITE_OK ? __real_##function(worker, transfer, ticket) : status;             \
  }

WRAP(pslite_push)
WRAP(pslite_pull)
WRAP(pslite_push_pull)
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
