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

void check_all_reduce(const struct rig *rig, pslite_type type, pslite_rule rule, size_t count) {
  int workers = rig->job->worker_count;
  size_t size = count * size_of(type);
  void *values[JOB_MAX_RANKS], *outs[JOB_MAX_RANKS], *expected = test_memory(size + 1);
  for (int rank = 0; rank < workers; rank++)
    values[rank] = small_numbers(type, count, (uint64_t)rank);
  for (size_t i = 0; i < count; i++) {
    double sum = number_at(type, values[0], i);
    for (int rank = 1; rank < workers; rank++)
      sum += number_at(type, values[rank], i);
    set_number(type, expected, i, rule == PSLITE_AVERAGE ? sum / workers : sum);
  }
  pslite_ticket *tickets[JOB_MAX_RANKS];
  for (int rank = 0; rank < workers; rank++) {
    outs[rank] = rank % 2 ? test_memory(size + 1) : values[rank];
    tickets[rank] = start_reduce(rig, rank,
                                 COLLECTIVE(.values = values[rank], .out = outs[rank], .size = size,
                                            .type = type, .rule = rule));
  }
  assert_all_succeed(tickets, workers);
  for (int rank = 0; rank < workers; rank++)
    assert_true(memcmp(outs[rank], expected, size) == 0);
}

void *patchy_numbers(pslite_type type, size_t count, uint64_t seed) {
  const double specials[] = {NAN, INFINITY, -INFINITY, -0.0, 1, -3, 17, 0};
  void *numbers = test_memory(count * size_of(type));
  for (size_t i = 0; i < count;) {
    size_t end = i + 1 + next_random(&seed) % 1500, kind = next_random(&seed) % 4;
    for (; i < end && i < count; i++) {
      size_t choice = kind == 2 ? 3 : next_random(&seed) % COUNT(specials);
      if (kind >= 2)
        set_number(type, numbers, i, type == PSLITE_INT32 ? (double)choice : specials[choice]);
    }
  }
  return numbers;
}

void assert_same_numbers(pslite_type type, const char *a, const char *b, size_t count) {
  for (size_t i = 0, size = size_of(type); i < count; i++)
    if (memcmp(a + i * size, b + i * size, size) != 0)
      assert_true(isnan(number_at(type, a, i)) && isnan(number_at(type, b, i)));
}

struct job *job_start_on_hosts(const struct job_plan *plan, const char *hosts) {
  static const char *const settings[] = {"DMLC_NODE_HOST=127.0.0.2", "DMLC_NODE_HOST=127.0.0.3",
                                         "DMLC_NODE_HOST=127.0.0.4"};
  struct job *job = job_create(plan);
  assert_int_equal(strlen(hosts), job->member_count - 1);
  for (int i = 1; i < job->member_count; i++)
    job->members[i].setting = settings[hosts[i - 1] - 'a'];
  job_gather(job_begin(job));
  return job;
}
