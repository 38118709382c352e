/* Random calls on a table, compared with a plain array. The gradients are small whole numbers, so
 * their sums are exact in any order. */
#include "embedding/rig.h"

#include <math.h>

enum { DIM = 3, POOL = 3000, LARGE_CALL = 70000, BURST = 8, WORKERS = 2 };

struct model_row {
  bool exists;
  uint64_t used_at;
  float values[DIM], sums[DIM];
};

struct model {
  uint64_t random;
  uint64_t ids[POOL];
  float initial[POOL][DIM];
  struct model_row rows[POOL];
  uint64_t steps, expire_after;
  double lr;
};

/* A call in flight, with what it must return. */
struct expectation {
  pslite_ticket *ticket;
  float *out, *expected;
  size_t size;
  uint64_t count, expected_count;
  uint64_t *ids, expected_id_sum;
};

struct batch {
  size_t count;
  size_t *indices; /* into the pool */
  uint64_t *ids;
  float *values;
};

static bool is_alive(const struct model *model, size_t index) {
  const struct model_row *row = &model->rows[index];
  return row->exists && (!model->expire_after || model->steps - row->used_at < model->expire_after);
}

static struct model_row *use(struct model *model, size_t index) {
  struct model_row *row = &model->rows[index];
  if (!is_alive(model, index)) {
    *row = (struct model_row){.exists = true, .sums = {1, 1, 1}};
    memcpy(row->values, model->initial[index], sizeof row->values);
  }
  row->used_at = model->steps;
  return row;
}

/* Takes a step of Adagrad, with a decay of 0.25, on the sum of the batches. */
static void take_step(struct model *model, const struct batch *batches, size_t count,
                      float divisor) {
  float(*gradients)[DIM] = test_memory(POOL * sizeof *gradients);
  bool *is_named = test_memory(POOL);
  for (const struct batch *batch = batches; batch < batches + count; batch++)
    for (size_t i = 0; i < batch->count * DIM; i++) {
      gradients[batch->indices[i / DIM]][i % DIM] += batch->values[i];
      is_named[batch->indices[i / DIM]] = true;
    }
  float lr = (float)(model->lr / (1 + (double)model->steps * 0.25));
  for (size_t index = 0; index < POOL; index++) {
    struct model_row *row = is_named[index] ? use(model, index) : NULL;
    for (size_t i = 0; row && i < DIM; i++) {
      float gradient = gradients[index][i] / divisor;
      row->sums[i] += gradient * gradient;
      row->values[i] -= lr * gradient / (sqrtf(row->sums[i]) + 0.125F);
      row->used_at = model->steps + 1;
    }
  }
  model->steps++;
}

static struct batch make_batch(struct model *model) {
  const size_t bounds[] = {1, 3, 40, 40, 600, 600};
  size_t count =
      random_below(&model->random, 60)
          ? random_below(&model->random, bounds[random_below(&model->random, COUNT(bounds))] + 1)
          : LARGE_CALL;
  struct batch batch = {count, test_memory(count * sizeof(size_t) + 1), id_range(0, count),
                        same_numbers(0, count * DIM)};
  size_t range = random_below(&model->random, 2) ? 50 : POOL;
  for (size_t i = 0; i < count; i++) {
    batch.indices[i] = random_below(&model->random, range);
    batch.ids[i] = model->ids[batch.indices[i]];
    for (size_t j = 0; j < DIM; j++)
      batch.values[i * DIM + j] = (float)random_below(&model->random, 9) - 4;
  }
  return batch;
}

#define ROWS_OF(batch)                                                                             \
  IDS((batch).ids, (batch).count), VALUES((batch).values, (batch).count *DIM * 4)

static void start_pull(struct model *model, pslite_table *table, struct expectation *expectation,
                       bool creates) {
  struct batch batch = make_batch(model);
  expectation->size = batch.count * DIM;
  expectation->out = batch.values;
  expectation->expected = same_numbers(0, expectation->size);
  for (size_t i = 0; i < batch.count; i++) {
    size_t index = batch.indices[i];
    if (creates)
      use(model, index);
    memcpy(expectation->expected + i * DIM,
           is_alive(model, index) ? model->rows[index].values : model->initial[index],
           DIM * sizeof(float));
  }
  expectation->ticket =
      start_call(pslite_table_pull, table,
                 CALL(IDS(batch.ids, batch.count), OUT(batch.values, 4 * expectation->size),
                      .flags = creates ? 0 : PSLITE_CREATE_NO_ROWS));
}

static void start_change(struct model *model, pslite_table *table, struct expectation *expectation,
                         table_function function) {
  struct batch batch = make_batch(model);
  if (function == pslite_table_push)
    take_step(model, &batch, 1, 1);
  for (size_t i = 0; function != pslite_table_push && i < batch.count; i++) {
    size_t index = batch.indices[i];
    expectation->expected_count += function == pslite_table_delete && is_alive(model, index);
    model->rows[index].exists = false;
    if (function == pslite_table_fill)
      memcpy(use(model, index)->values, batch.values + i * DIM, DIM * sizeof(float));
  }
  expectation->ticket =
      start_call(function, table, CALL(ROWS_OF(batch), .found_count = &expectation->count));
}

static void start_census(struct model *model, pslite_table *table, struct expectation *expectation,
                         table_function function) {
  for (size_t index = 0; index < POOL; index++) {
    expectation->expected_count += is_alive(model, index);
    expectation->expected_id_sum += is_alive(model, index) ? model->ids[index] : 0;
  }
  expectation->ticket = start_call(
      function, table, CALL(.found_count = &expectation->count, .found_ids = &expectation->ids));
}

static void start_any(struct model *model, pslite_table *table, struct expectation *expectation) {
  size_t kind = random_below(&model->random, 16);
  if (kind < 6)
    start_pull(model, table, expectation, kind < 3);
  else if (kind < 14)
    start_change(model, table, expectation,
                 kind < 12    ? pslite_table_push
                 : kind == 12 ? pslite_table_fill
                              : pslite_table_delete);
  else
    start_census(model, table, expectation, kind == 14 ? pslite_table_count : pslite_table_list);
}

static void check(struct expectation *expectation) {
  assert_ok(settle(expectation->ticket));
  assert_int_equal(expectation->count, expectation->expected_count);
  for (size_t i = 0; i < expectation->size; i++)
    if (!(fabsf(expectation->out[i] - expectation->expected[i]) < 1e-4F))
      fail_msg("number %zu is %g, not %g", i, expectation->out[i], expectation->expected[i]);
  for (size_t i = 0; expectation->ids && i < expectation->count; i++)
    expectation->expected_id_sum -= expectation->ids[i];
  assert_true(!expectation->ids || !expectation->expected_id_sum);
  free(expectation->ids);
}

/* Has a server join, drains one, or loses one, by turns. */
static void change_servers(struct job *job, size_t number) {
  int rank = (int)(number / 2 % 2);
  if (number % 2 == 0) {
    add_host(job);
    job_await_shards(job);
  } else {
    (rank ? job_lose_server : job_drain_server)(job, rank);
  }
}

/* One worker makes several calls without waiting. One of them may be a round. If `changed` is not
 * NULL, that job's servers change while the round waits for the other worker. */
static void run_burst(struct model *model, pslite_table **tables, struct job *changed,
                      size_t change_number) {
  size_t rank = random_below(&model->random, WORKERS);
  size_t round_at = random_below(&model->random, changed ? BURST : 2 * (size_t)BURST);
  struct expectation expectations[BURST] = {0};
  struct batch shares[] = {make_batch(model), make_batch(model)};
  uint32_t flags = random_below(&model->random, 2) ? PSLITE_AVERAGE_GRADIENTS : 0;
  for (size_t i = 0; i < BURST; i++) {
    model->lr = 0.5 + (double)random_below(&model->random, 4);
    assert_ok(pslite_table_set_lr(tables[rank], model->lr));
    if (i != round_at) {
      start_any(model, tables[rank], &expectations[i]);
      continue;
    }
    assert_ok(pslite_table_set_lr(tables[!rank], model->lr));
    take_step(model, shares, WORKERS, flags ? WORKERS : 1);
    expectations[i].ticket =
        start_call(pslite_table_push_round, tables[rank], CALL(ROWS_OF(shares[0]), .flags = flags));
  }
  if (changed)
    change_servers(changed, change_number);
  if (round_at < BURST)
    assert_ok(make_call(pslite_table_push_round, tables[!rank],
                        CALL(ROWS_OF(shares[1]), .flags = flags)));
  for (size_t i = 0; i < BURST; i++)
    check(&expectations[i]);
}

static void run_model(const struct job_plan *plan, uint64_t expire_after, size_t change_count) {
  struct job *job = start_hosts(plan);
  struct model *model = test_memory(sizeof *model);
  model->random = test_seed() + expire_after;
  model->expire_after = expire_after;
  const uint64_t edges[] = {0, 1, UINT64_MAX, UINT64_MAX - 1, INT64_MAX, UINT64_C(1) << 63};
  for (size_t i = 0; i < POOL; i++)
    model->ids[i] = i < COUNT(edges) ? edges[i] : i % 2 ? i << 40 : random_next(&model->random);
  const pslite_table_options *options =
      TABLE(.name = "model", .dim = DIM, .init = PSLITE_NORMAL, .std = 1,
            .optimizer = PSLITE_ADAGRAD, .lr = 1, .lr_decay = 0.25, .initial_accumulator_value = 1,
            .eps = 0.125, .expire_after = expire_after);
  pslite_table *tables[] = {open_table(job, 0, options), open_table(job, 1, options)};
  assert_ok(make_call(pslite_table_pull, tables[0],
                      CALL(IDS(model->ids, POOL), OUT(model->initial, sizeof model->initial),
                           .flags = PSLITE_CREATE_NO_ROWS)));
  for (size_t i = 0; i < rounds(20); i++)
    run_burst(model, tables, i % 2 && i / 2 < change_count ? job : NULL, i / 2);
  job_finish(job);
}

static void one_server_follows_the_model(void) {
  run_model(PLAN(.servers = 1, .workers = WORKERS), 0, 0);
}

static void servers_with_threads_and_expiry_follow_the_model(void) {
  run_model(PLAN(.servers = 3, .workers = WORKERS, .settings = {"PSLITE_THREADS=2"}), 9, 0);
}

static void servers_that_come_and_go_follow_the_model(void) {
  run_model(PLAN(.servers = 2, .workers = WORKERS, .settings = {"PSLITE_THREADS=2", WITH_REPLICAS}),
            9, 4);
}

enum { SHARED_IDS = 500 };

struct pusher {
  pslite_table *table;
  uint64_t *ids; /* the shared ones, and as many of its own */
  float *ones;
};

static void *push_and_delete(void *argument) {
  struct pusher *pusher = argument;
  const size_t count = 2 * (size_t)SHARED_IDS;
  for (size_t i = 0; i < rounds(30); i++) {
    uint64_t deleted = 0;
    expect_ok(make_call(pslite_table_push, pusher->table,
                        CALL(IDS(pusher->ids, count), VALUES(pusher->ones, 4 * count))));
    expect_ok(make_call(pslite_table_delete, pusher->table,
                        CALL(IDS(pusher->ids + SHARED_IDS, SHARED_IDS), .found_count = &deleted)));
    expect(deleted == SHARED_IDS);
  }
  return NULL;
}

/* Each deletion moves rows that another thread of the server has just found. */
static void concurrent_pushes_and_deletions_lose_no_update(void) {
  struct job *job =
      start_hosts(PLAN(.servers = 1, .workers = 3, .server_settings = {"PSLITE_THREADS=3"}));
  struct pusher pushers[3];
  for (int rank = 0; rank < 3; rank++) {
    pushers[rank] = (struct pusher){open_table(job, rank, TABLE(COUNTING("shared", 1))),
                                    id_range(0, 2 * (size_t)SHARED_IDS),
                                    same_numbers(1, 2 * (size_t)SHARED_IDS)};
    for (size_t i = 0; i < SHARED_IDS; i++)
      pushers[rank].ids[SHARED_IDS + i] += (uint64_t)rank << 32;
  }
  run_threads(push_and_delete, pushers, sizeof pushers[0], 3);
  assert_int_equal(count_rows(pushers[0].table), SHARED_IDS);
  assert_rows_are(pushers[0].table, 0, SHARED_IDS, -3 * (float)rounds(30));
  job_finish(job);
}

/* Adagrad moves a new row by the step size, whatever the gradient is. That halves in step 2. */
static void a_push_of_several_pieces_is_one_step(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_table *table = open_table(
      job, 0,
      TABLE(COUNTING("large", 1), .optimizer = PSLITE_ADAGRAD, .lr_decay = 1, .eps = 1e-20));
  uint64_t *ids = id_range(0, LARGE_CALL);
  ids[LARGE_CALL - 1] = 0;
  assert_ok(make_call(
      pslite_table_push, table,
      CALL(IDS(ids, LARGE_CALL), VALUES(same_numbers(1, LARGE_CALL), 4 * (size_t)LARGE_CALL))));
  assert_rows_are(table, 0, LARGE_CALL - 1, -1);
  assert_ok(settle(start_ones(pslite_table_push, table, LARGE_CALL, 10)));
  assert_rows_are(table, LARGE_CALL, 10, -0.5F);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(one_server_follows_the_model),
      TEST(servers_with_threads_and_expiry_follow_the_model),
      TEST(servers_that_come_and_go_follow_the_model),
      TEST(concurrent_pushes_and_deletions_lose_no_update),
      TEST(a_push_of_several_pieces_is_one_step),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
