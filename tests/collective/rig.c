#include "collective/rig.h"

#include <math.h>

pslite_group *rig_open_group(const struct rig *rig, pslite_node *node, uint32_t flags) {
  pslite_worker_options options = {.struct_size = sizeof options,
                                   .app = rig->app,
                                   .flags = flags,
                                   .placement = place_by_remainder};
  pslite_group *group = NULL;
  assert_ok(pslite_group_open(node, &options, &group));
  return group;
}

static void acknowledge(void *context, pslite_request *request) {
  (void)context;
  expect_ok(pslite_reply(request, NULL));
}

/* A worker holds an application's requests back until it has heard of its handler, and it hears of
 * handlers in order. Before that, rig_flush could pass a group's requests. */
static void await_handlers(struct job *job) {
  job_serve(job, (pslite_server_options){.handle = acknowledge});
  for (int rank = 0; rank < job->worker_count; rank++)
    assert_ok(perform(pslite_push, job_open_worker(job, rank, job->last_app, 0),
                      TRANSFER(KEYS(0, (size_t)job->server_count))));
}

struct rig rig_open(struct job *job, pslite_aggregate_options options) {
  struct rig rig = {.job = job, .app = ++job->last_app};
  options.app = rig.app;
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, &options));
  for (int rank = 0; rank < job->worker_count; rank++) {
    rig.groups[rank] = rig_open_group(&rig, job->workers[rank]->node, 0);
    rig.workers[rank] = job_open_worker(job, rank, rig.app, 0);
  }
  await_handlers(job);
  return rig;
}

pslite_ticket *start_reduce(const struct rig *rig, int rank, const pslite_collective *collective) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_all_reduce(rig->groups[rank], collective, &ticket));
  return ticket;
}

pslite_ticket *start_broadcast(const struct rig *rig, int rank,
                               const pslite_collective *collective) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_broadcast(rig->groups[rank], collective, &ticket));
  return ticket;
}

pslite_ticket *start_round(const struct rig *rig, int rank, const pslite_transfer *transfer) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_push_round(rig->groups[rank], transfer, &ticket));
  return ticket;
}

void assert_all_succeed(pslite_ticket **tickets, int count) {
  for (int i = 0; i < count; i++)
    assert_ok(settle(tickets[i]));
}

void rig_flush(const struct rig *rig, int rank) {
  assert_ok(
      perform(pslite_pull, rig->workers[rank], TRANSFER(KEYS(0, (size_t)rig->job->server_count))));
}

float pull_float(const struct rig *rig, uint64_t key) {
  float value = NAN;
  assert_ok(perform(pslite_pull, rig->workers[0],
                    TRANSFER(.keys = &key, .key_count = 1, OUT(&value, sizeof value))));
  return value;
}
