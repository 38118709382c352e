/* Rounds, all-reduces and broadcasts while servers join, are drained and are lost. */
#include "collective/rig.h"
#include "collective/server.h"
#include "collective/worker_group.h"
#include "node/reserved_apps.h"
#include "support/resizing.h"

enum { KEY_COUNT = 400, LENGTH = 8, NUMBERS = KEY_COUNT * LENGTH, TENSOR = 300000 };

/* An application whose keys are placed by hash, and a thread for each worker that uses it. */
struct load {
  struct rig rig;
  pslite_aggregate_options options;
  void (*step)(struct load *load, int rank, int number);
  size_t round_numbers; /* in each share; at most half of TENSOR */
  pthread_mutex_t lock; /* guards `is_ending`, and changes of `started` */
  bool is_ending;
  atomic_int started, finished, may_fail_until; /* the numbers of steps */
  struct runner {
    struct load *load;
    int rank;
    pthread_t thread;
    float *tensor;
  } runners[JOB_MAX_RANKS];
};

static struct load *open_load(struct job *job, pslite_aggregate_options options) {
  struct load *load = job_memory(job, sizeof *load);
  load->rig = (struct rig){.job = job, .app = options.app = ++job->last_app};
  load->options = options;
  load->round_numbers = NUMBERS;
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, &options));
  pslite_worker_options by_hash = {.struct_size = sizeof by_hash, .app = options.app};
  for (int rank = 0; rank < job->worker_count; rank++) {
    assert_ok(pslite_group_open(job->workers[rank]->node, &by_hash, &load->rig.groups[rank]));
    assert_ok(pslite_worker_open(job->workers[rank]->node, &by_hash, &load->rig.workers[rank]));
    load->runners[rank] = (struct runner){load, rank, .tensor = job_memory(job, 4 * TENSOR)};
  }
  return load;
}

static int add_server(struct load *load) {
  pslite_node *node = job_add_server(load->rig.job)->node;
  assert_ok(pslite_aggregate(node, &load->options));
  job_await_shards(load->rig.job);
  return pslite_rank(node, PSLITE_SERVER);
}

/* Every worker makes each step that one has begun. */
static bool begins_step(struct load *load, int number) {
  pthread_mutex_lock(&load->lock);
  if (!load->is_ending && number > load->started)
    load->started = number;
  pthread_mutex_unlock(&load->lock);
  return number <= load->started;
}

static void *run_steps(void *context) {
  struct runner *runner = context;
  struct load *load = runner->load;
  for (int number = 1; begins_step(load, number); number++) {
    load->step(load, runner->rank, number);
    if (!runner->rank)
      load->finished = number;
  }
  return NULL;
}

static void begin_steps(struct load *load, void (*step)(struct load *, int, int)) {
  load->step = step;
  pthread_mutex_init(&load->lock, NULL);
  for (int rank = 0; rank < load->rig.job->worker_count; rank++)
    load->runners[rank].thread = start_thread(run_steps, &load->runners[rank]);
}

static void await_steps(struct load *load) {
  int target = load->started + 2;
  await(load->finished >= target);
}

static void end_steps(struct load *load) {
  await_steps(load);
  pthread_mutex_lock(&load->lock);
  load->is_ending = true;
  pthread_mutex_unlock(&load->lock);
  for (int rank = 0; rank < load->rig.job->worker_count; rank++)
    pthread_join(load->runners[rank].thread, NULL);
}

static void join_and_drain(struct load *load) {
  struct job *job = load->rig.job;
  await_steps(load);
  int joiner = add_server(load);
  await_steps(load);
  job_drain_server(job, 0);
  await_steps(load);
  assert_int_equal(add_server(load), 0);
  await_steps(load);
  job_drain_server(job, joiner);
}

/* ---- Rounds ---- */

/* Adds the sums, and the round's number too, so that a wrong number shows in the values. */
static pslite_status add_with_number(void *context, const pslite_round *round) {
  (void)context;
  for (size_t i = 0; i < round->key_count; i++)
    for (size_t j = 0; j < round->counts[i]; j++)
      ((float *)round->values[i])[j] +=
          ((const float *)round->sums[i])[j] + (float)(round->number % 5);
  return PSLITE_OK;
}

/* Worker r pushes (r + 1) times this. */
static float base_of(size_t index, int number) {
  return (float)(2 * ((index + (size_t)number) % 7));
}

/* The worker's tensor keeps what it expects. Each round is a push-pull in place. */
static void run_round(struct load *load, int rank, int number) {
  int workers = load->rig.job->worker_count, weight = workers * (workers + 1) / 2;
  float *expected = load->runners[rank].tensor, *values = expected + TENSOR / 2;
  size_t size = load->round_numbers * sizeof(float);
  for (size_t i = 0; i < load->round_numbers; i++) {
    values[i] = base_of(i, number) * (float)(rank + 1);
    float sum = base_of(i, number) * (float)weight;
    if (load->options.rule == PSLITE_AVERAGE)
      sum /= (float)workers;
    if (load->options.update)
      expected[i] += sum + (float)((number - 1) % 5);
    else
      expected[i] = sum + (load->options.rule == PSLITE_ADD ? expected[i] : 0);
  }
  pslite_ticket *ticket = NULL;
  expect_ok(pslite_push_round(load->rig.groups[rank],
                              TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, size), OUT(values, size)),
                              &ticket));
  expect_ok(settle(ticket));
  expect(memcmp(values, expected, size) == 0);
}

/* A large share then arrives in many chunks. */
#define SMALL_WINDOW "PSLITE_WINDOW=64K"

static const pslite_aggregate_options kinds_of_round[] = {
    {.struct_size = sizeof(pslite_aggregate_options)},
    {.struct_size = sizeof(pslite_aggregate_options),
     .flags = PSLITE_FIXED_ORDER,
     .update = add_with_number},
    {.struct_size = sizeof(pslite_aggregate_options),
     .rule = PSLITE_AVERAGE,
     .update = add_with_number}};

static void rounds_are_applied_once_through_joins_and_drains(void) {
  for (int i = 0; i < (int)COUNT(kinds_of_round); i++) {
    struct job *job = job_start(PLAN(.servers = i ? 2 : 1, .workers = 2,
                                     .settings = {SMALL_WINDOW, i ? "PSLITE_THREADS=2" : NULL}));
    struct load *load = open_load(job, kinds_of_round[i]);
    load->round_numbers *= i % 2 ? 1 : 32;
    begin_steps(load, run_round);
    join_and_drain(load);
    end_steps(load);
    job_finish(job);
  }
}

static void rounds_are_applied_once_through_losses(void) {
  for (int i = 0; i < (int)COUNT(kinds_of_round); i++) {
    struct job *job = job_start(
        PLAN(.servers = 3, .workers = 2,
             .settings = {WITH_REPLICAS, SMALL_WINDOW, i == 2 ? "PSLITE_THREADS=2" : NULL}));
    struct load *load = open_load(job, kinds_of_round[i]);
    load->round_numbers *= i % 2 ? 1 : 32;
    begin_steps(load, run_round);
    await_steps(load);
    job_lose_server(job, i);
    await_steps(load);
    job_lose_server(job, (i + 1) % 3);
    end_steps(load);
    job_finish(job);
  }
}

struct counted_update {
  atomic_int calls;
  const atomic_bool *gate; /* or NULL */
};

static pslite_status add_behind_gate(void *context, const pslite_round *round) {
  struct counted_update *update = context;
  update->calls++;
  if (update->gate)
    wait_at_gate(update->gate);
  return add_with_number(NULL, round);
}

static void open_gate(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  atomic_store((atomic_bool *)context, true);
}

/* Server 0 is lost while it applies the round, which server 1 has applied to its own shards. */
static void a_round_reaches_only_the_shards_that_lack_it(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  atomic_bool *gate = job_memory(job, sizeof *gate);
  struct counted_update *updates = job_memory(job, 2 * sizeof *updates);
  updates[0].gate = gate;
  for (int rank = 0; rank < 2; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node,
                               &SUMMING(.update = add_behind_gate, .context = &updates[rank])));
  struct rig rig = {.job = job};
  assert_ok(pslite_group_open(job->workers[0]->node, NULL, rig.groups));
  float *values = small_numbers(PSLITE_FLOAT32, NUMBERS, 1), *out = test_memory(4 * NUMBERS);
  const pslite_transfer *share =
      TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, 4 * NUMBERS), OUT(out, 4 * NUMBERS),
               .callback = open_gate, .context = gate);
  pslite_ticket *ticket = start_round(&rig, 0, share);
  await(updates[0].calls && updates[1].calls);
  job_lose_server(job, 0);
  assert_ok(settle(ticket));
  assert_int_equal(updates[1].calls, 2);
  assert_memory_equal(out, values, 4 * NUMBERS);
  assert_ok(settle(start_round(&rig, 0, share)));
  for (size_t i = 0; i < NUMBERS; i++)
    assert_true(out[i] == 2 * values[i] + 1);
  job_finish(job);
}

static void an_open_round_survives_a_join_and_a_drain(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2));
  struct load *load = open_load(job, SUMMING());
  float *values = small_numbers(PSLITE_FLOAT32, NUMBERS, 1), *out = test_memory(4 * NUMBERS);
  const pslite_transfer *push = TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, 4 * NUMBERS));
  assert_ok(perform(pslite_push, load->rig.workers[0], push));
  pslite_ticket *tickets[] = {
      start_round(&load->rig, 0,
                  TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, 4 * NUMBERS), OUT(out, 4 * NUMBERS))),
      NULL};
  add_server(load);
  job_drain_server(job, 0);
  tickets[1] = start_round(&load->rig, 1, push);
  assert_all_succeed(tickets, 2);
  for (size_t i = 0; i < NUMBERS; i++)
    assert_true(out[i] == 3 * values[i]);
  job_finish(job);
}

static void the_count_of_a_mean_moves_with_its_key(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  struct load *load = open_load(job, SUMMING(.type = PSLITE_FLOAT64, .rule = PSLITE_AVERAGE,
                                             .flags = PSLITE_APPLY_IN_PIECES));
  double values[KEY_COUNT];
  const pslite_transfer *both =
      TRANSFER(KEYS(0, KEY_COUNT), VALUES(values, sizeof values), OUT(values, sizeof values));
  for (int step = 0; step < 5; step++) {
    for (size_t i = 0; i < KEY_COUNT; i++)
      values[i] = (double)i + 2 * step;
    assert_ok(step ? perform(pslite_push_pull, load->rig.workers[0], both)
                   : settle(start_round(&load->rig, 0, both)));
    for (size_t i = 0; i < KEY_COUNT; i++)
      assert_true(values[i] == (double)i + step);
    if (step == 1)
      job_lose_server(job, 0);
    else if (step == 2)
      add_server(load);
    else if (step == 3)
      job_lose_server(job, 1);
  }
  assert_ok(pslite_accept_loss(job->workers[0]->node, load->rig.app, -1));
  job_finish(job);
}

/* Server 1 is replaced, and then gets the shards of server 0 too. */
static void a_loss_does_not_spread_to_shards_that_a_replacement_gains(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_REJOIN_TIMEOUT=60"}));
  struct load *load = open_load(job, SUMMING());
  struct job_member *replaced = job->servers[1];
  member_leave(replaced, "a test");
  replaced->setting = "PSLITE_RANK=1";
  member_begin_start(replaced);
  assert_ok(member_join(replaced));
  await(job->workers[0]->replacements);
  assert_ok(pslite_aggregate(replaced->node, &load->options));
  job_drain_server(job, 0);
  for (uint64_t key = 0; key < 8; key++) {
    float value = 1;
    pslite_status status =
        perform(pslite_push, load->rig.workers[0], TRANSFER(KEY(key), VALUES(&value, 4)));
    assert_int_equal(status, pslite_place_by_hash(NULL, key, 2) ? PSLITE_VALUES_LOST : PSLITE_OK);
  }
  assert_ok(pslite_accept_loss(job->workers[0]->node, load->rig.app, -1));
  for (uint64_t key = 0; key < 8; key++)
    assert_true(pull_float(&load->rig, key) == (float)!pslite_place_by_hash(NULL, key, 2));
  job_finish(job);
}

/* ---- All-reduces and broadcasts ---- */

static float number_of(size_t index, int number) {
  return index % 4096 < 2048 ? 0 : (float)((index + (size_t)number) % 11);
}

/* The steps take turns: a dense all-reduce, a broadcast, and a packed all-reduce. All are in place.
 */
static pslite_ticket *start_collective(struct load *load, int rank, int number) {
  float *tensor = load->runners[rank].tensor;
  for (size_t i = 0; i < TENSOR; i += 97)
    tensor[i] = number_of(i, number) * (float)(rank + 1);
  pslite_collective call =
      *COLLECTIVE(IN_PLACE(tensor, 4 * TENSOR), .block_size = number % 3 ? 1024 : 0,
                  .root = number / 3 % load->rig.job->worker_count);
  if (number % 3 == 1 && call.root == rank && number % 2)
    call.out = NULL;
  pslite_ticket *ticket = NULL;
  expect_ok((number % 3 == 1 ? pslite_broadcast : pslite_all_reduce)(load->rig.groups[rank], &call,
                                                                     &ticket));
  return ticket;
}

static void check_collective(struct load *load, int rank, int number, pslite_ticket *ticket) {
  int workers = load->rig.job->worker_count;
  int weight = number % 3 == 1 ? number / 3 % workers + 1 : workers * (workers + 1) / 2;
  pslite_status status = settle(ticket);
  if (status == PSLITE_PEER_LOST && number <= load->may_fail_until)
    return;
  bool is_right = expect_ok(status);
  for (size_t i = 0; is_right && i < TENSOR; i += 97)
    is_right = expect(load->runners[rank].tensor[i] == number_of(i, number) * (float)weight);
}

static void run_collective(struct load *load, int rank, int number) {
  check_collective(load, rank, number, start_collective(load, rank, number));
}

static void collectives_go_on_through_joins_and_drains(void) {
  for (int servers = 1; servers <= 2; servers++) {
    struct job *job =
        servers == 1 ? job_start(PLAN(.servers = 1, .workers = 2))
                     : job_start_on_hosts(PLAN(.servers = 2, .workers = 4, .van = ""), "ababab");
    struct load *load = open_load(job, SUMMING());
    begin_steps(load, run_collective);
    join_and_drain(load);
    end_steps(load);
    job_finish(job);
  }
}

static void a_joiner_takes_its_part_of_the_pieces(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct load *load = open_load(job, SUMMING());
  struct job_member *joiner = job->servers[add_server(load)];
  check_all_reduce(&load->rig, PSLITE_FLOAT32, PSLITE_ADD, 2 * MIB);
  assert_in_range(member_stats(joiner).received_bytes, 4 * MIB, 12 * MIB);
  job_finish(job);
}

/* Two hosts have two workers each. Those of the first have their partial sums when their server is
 * drained, because one worker of the second host is late. */
static void a_leader_relays_a_result_when_the_server_of_its_host_has_gone(void) {
  for (int number = 1; number <= 7; number += number == 4 ? 3 : 1) {
    struct job *job = job_start_on_hosts(PLAN(.servers = 2, .workers = 4, .van = ""), "abaabb");
    struct load *load = open_load(job, SUMMING());
    int late = pslite_rank(job->members[6].node, PSLITE_WORKER);
    check_all_reduce(&load->rig, PSLITE_FLOAT32, PSLITE_ADD, 1);
    pslite_ticket *tickets[4];
    for (int rank = 0; rank < 4; rank++)
      if (rank != late)
        tickets[rank] = start_collective(load, rank, number);
    sleep_for(A_MOMENT);
    job_drain_server(job, pslite_rank(job->members[1].node, PSLITE_SERVER));
    tickets[late] = start_collective(load, late, number);
    for (int rank = 0; rank < 4; rank++)
      check_collective(load, rank, number, tickets[rank]);
    await(member_logged(job->workers[0], "no longer add up their tensors"));
    job_finish(job);
  }
}

static void a_server_that_joins_learns_of_calls_that_have_failed(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct load *load = open_load(job, SUMMING());
  float value = 1;
  const pslite_transfer *share = TRANSFER(KEY(0), VALUES(&value, 4), .deadline = 0.01);
  const pslite_collective *call = COLLECTIVE(IN_PLACE(&value, 4), .deadline = 0.01);
  assert_fails(settle(start_reduce(&load->rig, 0, call)), PSLITE_TIMED_OUT, "");
  assert_fails(settle(start_round(&load->rig, 0, share)), PSLITE_TIMED_OUT, "");
  add_server(load);
  job_drain_server(job, 0);
  assert_fails(settle(start_reduce(&load->rig, 1, COLLECTIVE(IN_PLACE(&value, 4)))),
               PSLITE_REJECTED, "worker 0 gave up");
  assert_fails(settle(start_round(&load->rig, 1, TRANSFER(KEY(0), VALUES(&value, 4)))),
               PSLITE_REJECTED, "worker 0 gave up");
  check_all_reduce(&load->rig, PSLITE_FLOAT32, PSLITE_ADD, 1000);
  job_finish(job);
}

static void collectives_work_again_after_a_loss(void) {
  for (int hosts = 1; hosts <= 2; hosts++) {
    struct job *job =
        job_start_on_hosts(PLAN(.servers = 3, .workers = 3, .van = "", .settings = {WITH_REPLICAS}),
                           hosts == 1 ? "aaaaaa" : "abbaab");
    struct load *load = open_load(job, SUMMING());
    begin_steps(load, run_collective);
    await_steps(load);
    load->may_fail_until = INT32_MAX;
    job_lose_server(job, pslite_rank(job->members[1].node, PSLITE_SERVER));
    load->may_fail_until = load->started;
    end_steps(load);
    job_finish(job);
  }
}

/* The joiner does not serve the application, as it would not that of the communicators. */
static void a_group_that_keeps_its_servers_ignores_a_joiner(void) {
  struct job *job =
      job_start_on_hosts(PLAN(.joints = 3, .van = "", .settings = {WITH_REPLICAS}), "aab");
  struct load *load = open_load(job, SUMMING());
  struct rig fixed = {.job = job};
  struct error error;
  for (int rank = 0; rank < 3; rank++) {
    pslite_node *node = job->workers[rank]->node;
    assert_ok(summing_server_serve_only_groups(node, COMMUNICATOR_SUM_APP, &error));
    assert_ok(group_create(node, &(pslite_worker_options){.app = COMMUNICATOR_SUM_APP}, true,
                           &fixed.groups[rank], &error));
  }
  struct job_member *joiner = job->servers[add_server(load)];
  uint64_t before = member_stats(joiner).received_bytes;
  check_all_reduce(&fixed, PSLITE_INT32, PSLITE_ADD, TENSOR);
  assert_in_range(member_stats(joiner).received_bytes - before, 0, 64 * KIB);
  job_finish(job);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(rounds_are_applied_once_through_joins_and_drains),
                               TEST(rounds_are_applied_once_through_losses),
                               TEST(a_round_reaches_only_the_shards_that_lack_it),
                               TEST(an_open_round_survives_a_join_and_a_drain),
                               TEST(the_count_of_a_mean_moves_with_its_key),
                               TEST(a_loss_does_not_spread_to_shards_that_a_replacement_gains),
                               TEST(collectives_go_on_through_joins_and_drains),
                               TEST(a_joiner_takes_its_part_of_the_pieces),
                               TEST(a_leader_relays_a_result_when_the_server_of_its_host_has_gone),
                               TEST(a_server_that_joins_learns_of_calls_that_have_failed),
                               TEST(collectives_work_again_after_a_loss),
                               TEST(a_group_that_keeps_its_servers_ignores_a_joiner)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
