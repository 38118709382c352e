#include "simulation/collectives.h"

#include "simulation/counters.h"

#include <stdlib.h>
#include <string.h>

#define FIRST_KEY 1000 /* no counter has these keys */
#define ROUND_KEYS 12
#define HURRIED_STEPS 4

struct member {
  struct node *node;
  pslite_group *group;
  pslite_table *table;
  int rounds;
};

static struct {
  unsigned begun; /* the most steps that any worker has begun */
  unsigned hurried_until;
  int ended_workers;
} collectives;

void collectives_begin(void) {
  memset(&collectives, 0, sizeof collectives);
}

static bool succeeds(pslite_status status, const char *what) {
  CHECK(status != PSLITE_PENDING, "%s hangs", what);
  CHECK(status == PSLITE_OK || job.may_lose_shards, "%s failed: %s", what, pslite_last_error());
  return status == PSLITE_OK;
}

static pslite_status outcome_of(pslite_status status, pslite_ticket **ticket) {
  if (status == PSLITE_OK)
    status = pslite_wait(*ticket, (double)PATIENCE / SECOND);
  pslite_release(*ticket);
  *ticket = NULL;
  return status;
}

static bool completes(pslite_status status, pslite_ticket **ticket, const char *what) {
  return succeeds(outcome_of(status, ticket), what);
}

/* Worker R gives R + 1. */
static int sum_of_shares(void) {
  return job.worker_count * (job.worker_count + 1) / 2;
}

/* It may fail if a server is lost meanwhile, and the job then goes on. */
static bool all_reduce(struct member *member, unsigned step) {
  size_t count = step % 5 ? 100 : 100000;
  int32_t *values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++)
    values[i] = (int32_t)(step + i) * (member->node->rank + 1);
  pslite_collective collective = {.struct_size = sizeof collective,
                                  .values = values,
                                  .out = values,
                                  .size = count * sizeof *values,
                                  .type = PSLITE_INT32};
  pslite_ticket *ticket = NULL;
  pslite_status status =
      outcome_of(pslite_all_reduce(member->group, &collective, &ticket), &ticket);
  bool is_spoilt = status == PSLITE_PEER_LOST && job.may_lose_servers;
  bool is_ok = is_spoilt || succeeds(status, "an all-reduce");
  for (size_t i = 0; status == PSLITE_OK && i < count; i++)
    CHECK(values[i] == (int32_t)(step + i) * sum_of_shares(), "all-reduce %u has a wrong sum",
          step);
  free(values);
  return is_ok;
}

/* No later round can be applied before this worker has read the rows, because it has no share. */
static bool push_round(struct member *member) {
  uint64_t keys[ROUND_KEYS];
  int32_t shares[ROUND_KEYS], sums[ROUND_KEYS];
  float gradients[ROUND_KEYS], rows[ROUND_KEYS];
  for (unsigned i = 0; i < ROUND_KEYS; i++) {
    keys[i] = FIRST_KEY + i;
    shares[i] = member->node->rank + 1;
    gradients[i] = (float)-shares[i];
  }
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = keys,
                              .key_count = ROUND_KEYS,
                              .values = shares,
                              .values_size = sizeof shares,
                              .out = sums,
                              .out_size = sizeof sums};
  pslite_table_call push = {.struct_size = sizeof push,
                            .ids = keys,
                            .id_count = ROUND_KEYS,
                            .values = gradients,
                            .values_size = sizeof gradients};
  pslite_table_call pull = {.struct_size = sizeof pull,
                            .ids = keys,
                            .id_count = ROUND_KEYS,
                            .out = rows,
                            .out_size = sizeof rows};
  pslite_ticket *ticket = NULL;
  bool is_ok =
      member->table
          ? completes(pslite_table_push_round(member->table, &push, &ticket), &ticket, "a round") &&
                completes(pslite_table_pull(member->table, &pull, &ticket), &ticket, "a pull")
          : completes(pslite_push_round(member->group, &transfer, &ticket), &ticket, "a round");
  member->rounds++;
  for (unsigned i = 0; is_ok && i < ROUND_KEYS; i++) {
    int sum = member->table ? (int)rows[i] : sums[i];
    CHECK(sum == member->rounds * sum_of_shares(), "after round %d, key %u has the sum %d",
          member->rounds, FIRST_KEY + i, sum);
  }
  return is_ok;
}

void *collectives_run(void *context) {
  struct member member = {.node = context};
  pslite_node *node = member.node->node;
  pslite_table_options table = {.struct_size = sizeof table, .name = "rounds", .dim = 1, .lr = 1};
  bool is_ok =
      succeeds(job.store == STORE_TABLE ? pslite_table_open(node, &table, &member.table, NULL)
                                        : pslite_group_open(node, NULL, &member.group),
               "opening");
  for (unsigned step = 0; is_ok && (!job.is_stopping || step < collectives.begun); step++) {
    collectives.begun += step == collectives.begun;
    world_trace(2, "begins collective step %u", step);
    is_ok = member.table || step % 2 ? push_round(&member) : all_reduce(&member, step);
    totals.collectives++;
    bool is_hurried = step < collectives.hurried_until;
    world_wait(&collectives,
               world_now() + world_random_time(is_hurried ? 8 * MILLISECOND : 2 * SECOND));
  }
  collectives.ended_workers++;
  return NULL;
}

void collectives_hurry(void) {
  collectives.hurried_until = collectives.begun + HURRIED_STEPS;
  EACH_NODE(node)
  world_wake(&node->process, &collectives);
}

void collectives_await_end(void) {
  collectives_hurry();
  while (job.has_collectives && collectives.ended_workers < job.worker_count)
    world_sleep(10 * MILLISECOND);
}
