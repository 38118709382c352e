/* Saving and loading the summing server's values. */
#include "snapshot/rig.h"
#include "snapshot/server/sources.h"

#include <unistd.h>

#define THREADS(count) .server_settings = {"PSLITE_THREADS=" #count}

enum { RAGGED_KEYS = 40, APP_COUNT = 15 };

/* Key 7 is larger than a piece. */
static pslite_transfer ragged(pslite_type type, uint64_t seed) {
  uint64_t *lengths = test_memory(RAGGED_KEYS * sizeof *lengths);
  size_t size = 0;
  for (size_t i = 0; i < RAGGED_KEYS; i++)
    size += lengths[i] = (i == 7 ? 70001 : 1 + i % 5) * size_of(type);
  return *TRANSFER(KEYS(0, RAGGED_KEYS), .lengths = lengths, .out_lengths = lengths,
                   VALUES(patchy_numbers(type, size / size_of(type), seed), size),
                   OUT(test_memory(size), size));
}

static struct job *job_with_every_type_and_rule(const struct job_plan *plan) {
  struct job *job = job_start(plan);
  for (int rank = 0; rank < job->server_count; rank++)
    for (uint32_t app = 0; app < APP_COUNT; app++)
      assert_ok(pslite_aggregate(job->servers[rank]->node,
                                 &SUMMING(.app = app, .type = app % 5, .rule = app / 5)));
  return job;
}

/* A further push shows whether the wide sums and the counts of pushes have survived. */
static void every_type_and_rule_continues_exactly_on_other_servers_and_threads(void) {
  const char *folder = new_folder();
  struct job *job = job_with_every_type_and_rule(PLAN(.servers = 2, .workers = 1, THREADS(2)));
  pslite_worker *workers[APP_COUNT];
  for (uint32_t app = 0; app < APP_COUNT; app++) {
    workers[app] = open_app(job, 0, app, NULL);
    for (uint64_t seed = 1; seed <= 3; seed++) {
      pslite_transfer push = ragged(app % 5, seed);
      assert_ok(perform(pslite_push, workers[app], &push));
    }
  }
  assert_ok(save(job, AT(folder)));
  struct job *next = job_with_every_type_and_rule(
      PLAN(.servers = 3, .workers = 1, THREADS(3), .worker_settings = {"PSLITE_THREADS=4"}));
  assert_ok(load(next, AT(folder)));
  for (uint32_t app = 0; app < APP_COUNT; app++) {
    pslite_worker *worker = open_app(next, 0, app, NULL);
    for (size_t i = 0; i < 2; i++) {
      pslite_transfer expected = ragged(app % 5, 4), found = ragged(app % 5, 4);
      assert_ok(perform(i ? pslite_push_pull : pslite_pull, workers[app], &expected));
      assert_ok(perform(i ? pslite_push_pull : pslite_pull, worker, &found));
      assert_same_numbers(app % 5, expected.out, found.out, found.out_size / size_of(app % 5));
    }
  }
  job_finish(job);
  job_finish(next);
}

static void a_load_replaces_what_the_servers_hold(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.joints = 2), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 30000, 3, 1);
  assert_ok(save(job, AT(folder)));
  push_numbered(worker, 30001, 3, 2);
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, 30000, 3, 1);
  uint64_t later = spread_key(30000);
  float value[3] = {1, 1, 1};
  assert_ok(perform(pslite_pull, worker, TRANSFER(.keys = &later, .key_count = 1, OUT(value, 12))));
  assert_true(value[0] == 0);
  job_finish(job);
}

static void requests_go_on_while_the_disk_is_busy_and_are_not_saved(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 1024, 1024, 1);
  hold_disk(folder, "pwrite");
  pslite_ticket *ticket = start_save(job, AT(folder));
  await(disk_is_reached());
  float ones[1024] = {1};
  for (size_t i = 1000; i < 1030; i++) {
    uint64_t key = spread_key(i);
    assert_ok(perform(
        pslite_push_pull, worker,
        TRANSFER(.keys = &key, .key_count = 1, VALUES(ones, sizeof ones), OUT(ones, sizeof ones))));
  }
  assert_pending(pslite_test(ticket));
  release_disk();
  assert_ok(settle(ticket));
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, 1024, 1024, 1);
  job_finish(job);
}

static pslite_status add_round_number(void *context, const pslite_round *round) {
  (void)context;
  for (size_t i = 0; i < round->key_count; i++)
    for (size_t j = 0; j < round->counts[i]; j++)
      ((float *)round->values[i])[j] += (float)round->number + 1;
  return PSLITE_OK;
}

enum { ROUND_KEYS = 12, ROUND_WIDTH = 100000 };

static void assert_all_are(const struct rig *rig, size_t key_count, float expected) {
  size_t count = key_count * ROUND_WIDTH, same = 0;
  float *values = test_memory(4 * count);
  assert_ok(
      perform(pslite_pull, rig->workers[0], TRANSFER(KEYS(0, key_count), OUT(values, 4 * count))));
  while (same < count && values[same] == expected)
    same++;
  assert_int_equal(same, count);
}

/* Worker 1 is already in the next round, with a new key, when worker 0 saves. */
static void a_save_between_rounds_is_exact_though_the_workers_go_on(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2, THREADS(2)));
  struct rig rig = rig_open(job, SUMMING(.update = add_round_number));
  size_t each = 4 * (size_t)ROUND_WIDTH;
  void *zeros = test_memory((ROUND_KEYS + 1) * each);
  const pslite_transfer *share = TRANSFER(KEYS(0, ROUND_KEYS), VALUES(zeros, ROUND_KEYS * each));
  const pslite_transfer *more =
      TRANSFER(KEYS(0, ROUND_KEYS + 1), VALUES(zeros, (ROUND_KEYS + 1) * each));
  assert_all_succeed((pslite_ticket *[]){start_round(&rig, 0, share), start_round(&rig, 1, share)},
                     2);
  pslite_ticket *early = start_round(&rig, 1, more);
  rig_flush(&rig, 1);
  pslite_ticket *saving = start_save(job, AT(folder, .app = &rig.app));
  assert_all_succeed((pslite_ticket *[]){start_round(&rig, 0, share), early, saving}, 3);
  assert_all_are(&rig, ROUND_KEYS, 3);

  early = start_round(&rig, 1, share);
  rig_flush(&rig, 1);
  assert_ok(load(job, AT(folder)));
  assert_fails(settle(early), PSLITE_REJECTED, "during the round");
  assert_fails(settle(start_round(&rig, 0, share)), PSLITE_REJECTED, "during the round");
  assert_all_are(&rig, ROUND_KEYS, 1);
  float shorter = 0;
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEY(ROUND_KEYS), VALUES(&shorter, 4))));
  assert_all_succeed((pslite_ticket *[]){start_round(&rig, 0, share), start_round(&rig, 1, share)},
                     2);
  assert_all_are(&rig, ROUND_KEYS, 3);
  job_finish(job);
}

/* The keys behind a failed round's new key move down while the export is open. */
static void a_round_that_fails_during_a_save_loses_no_key(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct rig rig = rig_open(job, SUMMING());
  push_numbered(rig.workers[0], 1000, 512, 1);
  float one = 1;
  pslite_ticket *round = start_round(&rig, 1, TRANSFER(KEY(5), VALUES(&one, 4)));
  rig_flush(&rig, 1);
  push_numbered(rig.workers[0], 1010, 512, 1);
  hold_disk(folder, "pwrite");
  pslite_ticket *saving = start_save(job, AT(folder, .app = &rig.app));
  assert_ok(pslite_cancel(round));
  assert_fails(settle(round), PSLITE_CANCELLED, NULL);
  rig_flush(&rig, 1);
  release_disk();
  assert_ok(settle(saving));
  assert_ok(load(job, AT(folder)));
  assert_numbered(rig.workers[0], 1010, 512, 1);
  job_finish(job);
}

struct pusher {
  pslite_worker *worker;
  pslite_transfer push;
  atomic_bool stops;
};

static void *push_until_stopped(void *context) {
  struct pusher *pusher = context;
  while (!pusher->stops && expect_ok(perform(pslite_push, pusher->worker, &pusher->push)))
    continue;
  return NULL;
}

static void a_push_that_is_applied_in_pieces_is_saved_whole_or_not_at_all(void) {
  const size_t count = MIB;
  const struct job_plan *plan =
      PLAN(.servers = 1, .workers = 2, .settings = {"PSLITE_VAN=tcp"}, .van = "tcp");
  struct job *job = summing_job(plan, SUMMING(.flags = PSLITE_APPLY_IN_PIECES));
  float *ones = test_memory(4 * count), *found = test_memory(4 * count);
  for (size_t i = 0; i < count; i++)
    ones[i] = 1;
  struct pusher pushers[2];
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) {
    pushers[i] = (struct pusher){open_app(job, i, 0, NULL),
                                 *TRANSFER(KEY(0), VALUES(ones, 4 * count)), false};
    threads[i] = start_thread(push_until_stopped, &pushers[i]);
  }
  const char *folders[] = {new_folder(), new_folder(), new_folder(), new_folder()};
  for (size_t i = 0; i < COUNT(folders); i++)
    expect_ok(save(job, AT(folders[i])));
  for (int i = 0; i < 2; i++) {
    pushers[i].stops = true;
    pthread_join(threads[i], NULL);
  }
  for (size_t i = 0; i < COUNT(folders); i++) {
    assert_ok(load(job, AT(folders[i])));
    assert_ok(perform(pslite_pull, pushers[0].worker, TRANSFER(KEY(0), OUT(found, 4 * count))));
    assert_true(found[0] == found[count - 1]);
  }
  job_finish(job);
}

static const char *saved_with(int servers, pslite_placement placement) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = servers, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, placement), 500, 2, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  return folder;
}

static void a_load_follows_the_placement_of_the_snapshot_or_of_the_job(void) {
  const char *by_range = saved_with(1, pslite_place_by_range);
  struct job *job = summing_job(PLAN(.servers = 3, .workers = 2), SUMMING());
  assert_ok(load(job, AT(by_range)));
  pslite_worker *worker;
  assert_fails(pslite_worker_open(job->workers[1]->node, NULL, &worker), PSLITE_INVALID, "range");
  worker = open_app(job, 1, 0, pslite_place_by_range);
  assert_numbered(worker, 500, 2, 1);
  assert_ok(save(job, AT(by_range)));
  job_finish(job);

  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING(.snapshot = by_range));
  assert_numbered(open_app(job, 0, 0, pslite_place_by_range), 500, 2, 1);
  job_finish(job);

  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  worker = open_app(job, 0, 0, NULL);
  assert_ok(load(job, AT(by_range)));
  assert_numbered(worker, 500, 2, 1);
  job_finish(job);
}

static void a_placement_of_the_program_moves_keys_only_where_the_servers_have_it(void) {
  const char *folder = saved_with(2, place_by_remainder);
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  assert_ok(load(job, AT(folder)));
  assert_numbered(open_app(job, 0, 0, place_by_remainder), 500, 2, 1);
  job_finish(job);

  job = summing_job(PLAN(.servers = 3, .workers = 1), SUMMING());
  assert_fails(load(job, AT(folder)), PSLITE_INVALID, "pslite_load_own_shards");
  for (int rank = 0; rank < 3; rank++)
    assert_ok(pslite_load_own_shards(job->servers[rank]->node,
                                     AT(folder, .placement = place_by_remainder)));
  assert_numbered(open_app(job, 0, 0, place_by_remainder), 500, 2, 1);
  job_finish(job);
}

static void a_replacement_loads_only_its_own_files_and_is_whole_again(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(
      PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_REJOIN_TIMEOUT=60"}), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 100, 2, 1);
  assert_ok(save(job, AT(folder)));
  replace_server_1(job);
  struct job_member *member = job->servers[1];
  assert_ok(pslite_aggregate(member->node, NULL));
  assert_fails(save(job, AT(folder)), PSLITE_VALUES_LOST, "server 1");
  assert_ok(pslite_check_snapshot(folder, NULL, NULL, NULL));

  assert_int_equal(unlink(only_match(folder, "summing-0-0-*")), 0);
  assert_ok(pslite_load_own_shards(member->node, AT(folder)));
  assert_numbered(worker, 100, 2, 1);
  float zeros[20];
  assert_ok(perform(pslite_pull, worker, TRANSFER(KEYS(1, 20), OUT(zeros, sizeof zeros))));
  job_finish(job);
}

static void saving_one_application_never_destroys_another(void) {
  const char *folder = new_folder();
  const uint32_t apps[] = {0, 1};
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.app = 1)));
  pslite_worker *workers[] = {open_app(job, 0, 0, NULL), open_app(job, 0, 1, NULL)};
  for (int pass = 0; pass < 2; pass++) {
    pslite_ticket *tickets[2];
    for (size_t i = 0; i < 2; i++) {
      push_numbered(workers[i], 10, 2, (float)i);
      tickets[i] = start_save(job, AT(folder, .app = &apps[i]));
      push_numbered(workers[i], 10, 2, 9);
    }
    assert_all_succeed(tickets, 2);
  }
  assert_int_equal(count_matches(folder, "*"), 3);
  assert_ok(load(job, AT(folder, .app = &apps[1])));
  assert_numbered(workers[0], 10, 2, 9);
  assert_numbered(workers[1], 10, 2, 1);
  assert_ok(load(job, AT(folder)));
  assert_numbered(workers[0], 10, 2, 0);
  job_finish(job);

  job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_fails(save(job, AT(folder)), PSLITE_INVALID, "has application 1, which this job");
  job_finish(job);
}

static void an_application_that_only_one_server_serves_loads_again(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.app = 1)));
  member_begin_finish(job->servers[1]);
  pslite_worker *worker = open_app(job, 0, 1, pslite_place_by_range);
  push_numbered(worker, 1, 2, 1);
  assert_ok(save(job, AT(folder)));
  push_numbered(worker, 1, 2, 5);
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, 1, 2, 1);
  job_finish(job);
}

struct importing_sink {
  struct sink sink;
  struct source *target;
};

static void import_at_once(struct sink *sink, const struct records *records) {
  struct source *target = CONTAINER_OF(sink, struct importing_sink, sink)->target;
  struct error error;
  expect(target->ops->import(target, records, &error) == PSLITE_OK);
}

static void some_shards_move_between_stores_without_a_file(void) {
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1, THREADS(2)), SUMMING());
  pslite_node *node = job->servers[0]->node;
  assert_ok(pslite_aggregate(node, &SUMMING(.app = 1)));
  pslite_worker *workers[] = {open_app(job, 0, 0, NULL), open_app(job, 0, 1, NULL)};
  push_numbered(workers[0], 300, 1, 1);
  struct source *from = sources_find(node, "", 0);
  struct importing_sink sink = {{.put = import_at_once}, sources_find(node, "", 1)};
  const struct shard_set shards = {3, (const bool[]){false, true, false}};
  struct error error;
  assert_int_equal(from->ops->begin_export(from, &shards, (struct sink *[]){&sink.sink, &sink.sink},
                                           &(struct fields){0}, &error),
                   PSLITE_OK);
  while (from->ops->export_piece(from, &error) == PSLITE_PENDING)
    continue;
  from->ops->end_export(from);
  assert_int_equal(from->ops->drop(from, &shards, &error), PSLITE_OK);
  for (size_t i = 0; i < 600; i++) {
    uint64_t key = spread_key(i / 2);
    float value, pushed = (float)(i >> 1) + 1;
    assert_ok(perform(pslite_pull, workers[i % 2],
                      TRANSFER(.keys = &key, .key_count = 1, OUT(&value, 4))));
    assert_true(value == (shard_set_has_key(&shards, key) == i % 2 ? pushed : 0));
  }
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_type_and_rule_continues_exactly_on_other_servers_and_threads),
      TEST(a_load_replaces_what_the_servers_hold),
      TEST(requests_go_on_while_the_disk_is_busy_and_are_not_saved),
      TEST(a_save_between_rounds_is_exact_though_the_workers_go_on),
      TEST(a_round_that_fails_during_a_save_loses_no_key),
      TEST(a_push_that_is_applied_in_pieces_is_saved_whole_or_not_at_all),
      TEST(a_load_follows_the_placement_of_the_snapshot_or_of_the_job),
      TEST(a_placement_of_the_program_moves_keys_only_where_the_servers_have_it),
      TEST(a_replacement_loads_only_its_own_files_and_is_whole_again),
      TEST(saving_one_application_never_destroys_another),
      TEST(an_application_that_only_one_server_serves_loads_again),
      TEST(some_shards_move_between_stores_without_a_file),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
