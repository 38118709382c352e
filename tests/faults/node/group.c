#include "node.h"

#define MOST_NUMBERS ((size_t)1 << 20)

static struct {
  pslite_group *group;
  int rank, worker_count, server_count;
  pslite_ticket *ticket;
  float expected;
  size_t count;
  uint64_t keys[MOST_SERVERS];
  float numbers[MOST_NUMBERS];
} own;

static int place(void *context, uint64_t key, int server_count) {
  (void)context;
  return (int)(key % (uint64_t)server_count);
}

pslite_status group_open(pslite_node *node) {
  own.rank = pslite_rank(node, PSLITE_WORKER);
  own.worker_count = pslite_count(node, PSLITE_WORKER);
  own.server_count = pslite_count(node, PSLITE_SERVER);
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = SUMMING_APP, .placement = place};
  return pslite_group_open(node, &options, &own.group);
}

/* A key keeps its length, so each count has keys of its own: one on every server. */
static pslite_status begin_round(void) {
  size_t servers = (size_t)own.server_count;
  for (size_t i = 0; i < servers; i++)
    own.keys[i] = own.count * servers + i;
  own.count -= own.count % servers;
  pslite_transfer share = {.struct_size = sizeof share,
                           .keys = own.keys,
                           .key_count = servers,
                           .values = own.numbers,
                           .values_size = own.count * sizeof(float),
                           .out = own.numbers,
                           .out_size = own.count * sizeof(float)};
  return pslite_push_round(own.group, &share, &own.ticket);
}

pslite_status group_begin(enum call_kind kind, size_t count) {
  own.count = count < MOST_NUMBERS ? count : MOST_NUMBERS;
  own.expected = kind == BROADCAST ? 1 : (float)(own.worker_count * (own.worker_count + 1)) / 2;
  for (size_t i = 0; i < own.count; i++)
    own.numbers[i] = (float)own.rank + 1;
  if (kind == ROUND)
    return begin_round();
  pslite_collective call = {.struct_size = sizeof call,
                            .values = own.numbers,
                            .out = own.numbers,
                            .size = own.count * sizeof(float)};
  return (kind == BROADCAST ? pslite_broadcast : pslite_all_reduce)(own.group, &call, &own.ticket);
}

pslite_status group_end(void) {
  pslite_status status = pslite_wait(own.ticket, PSLITE_FOREVER);
  size_t right = 0;
  while (right < own.count && own.numbers[right] == own.expected)
    right++;
  if (status == PSLITE_OK && right < own.count)
    report_violation("number %zu of a result is %g, not %g", right, own.numbers[right],
                     own.expected);
  pslite_release(own.ticket);
  own.ticket = NULL;
  return status;
}
