/* Handlers and snapshots in jobs whose servers join and leave, or have replicas. */
#include "snapshot/handler.h"
#include "support/resizing.h"

#include <string.h>
#include <time.h>

static const uint32_t thread_flags[] = {0, PSLITE_CALLBACK_THREAD};

static struct job *handler_job(const struct job_plan *plan, uint32_t flags) {
  struct job *job = job_start(plan);
  for (int rank = 0; rank < job->server_count; rank++)
    serve(job, rank, flags, NULL, NULL);
  return job;
}

static void add_handler_server(struct job *job, uint32_t flags, const char *folder) {
  serve(job, pslite_rank(job_add_server(job)->node, PSLITE_SERVER), flags, NULL, folder);
  job_await_shards(job);
}

static void add_summing_server(struct job *job, const char *folder) {
  assert_ok(pslite_aggregate(job_add_server(job)->node, &SUMMING(.snapshot = folder)));
  job_await_shards(job);
}

/* ---- Handlers ---- */

static void a_handler_keeps_its_values_through_joins_drains_and_losses(void) {
  for (size_t i = 0; i < COUNT(thread_flags); i++) {
    struct job *job = handler_job(
        PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS, "PSLITE_THREADS=2"}),
        thread_flags[i]);
    pslite_worker *worker = open_app(job, 0, 0, NULL);
    push_numbered(worker, KEY_COUNT, WIDTH, 1);
    add_handler_server(job, thread_flags[i], NULL);
    job_drain_server(job, 0);
    assert_numbered(worker, KEY_COUNT, WIDTH, 1);
    push_numbered(worker, KEY_COUNT, WIDTH, 2);
    job_lose_server(job, 1);
    assert_numbered(worker, KEY_COUNT, WIDTH, 2);
    job_finish(job);
  }
}

/* These operations keep the first thread of a follower busy at the start of each group's copy. */
static pslite_status export_one_key(void *context, pslite_shard_call *call) {
  (void)context;
  uint64_t key = 0;
  while (key < 10000 && !pslite_shard_has_key(call, key))
    key++;
  pslite_shard_piece piece = {sizeof piece, &key, 1, &key, sizeof key, NULL};
  return call->thread ? PSLITE_OK : pslite_shard_put(call, &piece);
}

static pslite_status import_slowly(void *context, pslite_shard_call *call,
                                   const pslite_shard_piece *piece) {
  (void)context;
  (void)call;
  (void)piece;
  nanosleep(&(struct timespec){.tv_nsec = 3000000}, NULL);
  return PSLITE_OK;
}

static pslite_status drop_nothing(void *context, pslite_shard_call *call) {
  (void)context;
  (void)call;
  return PSLITE_OK;
}

/* On the callback thread, a handler exports the keys of every lane together. */
static void a_push_does_not_overtake_the_copy_of_its_key(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_THREADS=2"}));
  pslite_shard_options slow = {sizeof slow, 1,    0,   export_one_key, import_slowly, drop_nothing,
                               NULL,        NULL, NULL};
  struct values *values = NULL;
  for (int rank = 0; rank < 2; rank++) {
    values = serve(job, rank, PSLITE_CALLBACK_THREAD, NULL, NULL);
    assert_ok(pslite_serve_shards(job->servers[rank]->node, &slow));
  }
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  struct job_member *leaver = job->servers[0];
  assert_ok(pslite_begin_drain(leaver->node, NULL, NULL));
  member_begin_finish(leaver);
  while (!leaver->returned)
    push_numbered(worker, KEY_COUNT, WIDTH, 2);
  assert_ok(member_join(leaver));
  assert_int_equal(values->overwritten, 0);
  job_finish(job);
}

struct waiter {
  pslite_worker *worker;
  uint64_t key;
  pslite_ticket *push;
};

static const float any_value[WIDTH];

static void push_and_wait(void *context, pslite_ticket *ticket, pslite_status status) {
  struct waiter *waiter = context;
  (void)ticket;
  expect_ok(status);
  expect_ok(pslite_push(
      waiter->worker,
      TRANSFER(.keys = &waiter->key, .key_count = 1, VALUES(any_value, sizeof any_value)),
      &waiter->push));
  expect_fails(pslite_wait(waiter->push, PSLITE_FOREVER), PSLITE_DEADLOCK, "");
}

static void a_callback_cannot_wait_for_the_replica_on_its_own_thread(void) {
  struct job *job =
      handler_job(PLAN(.joints = 2, .settings = {WITH_REPLICAS}), PSLITE_CALLBACK_THREAD);
  struct waiter waiter = {open_app(job, 0, 0, NULL), spread_key(0), NULL};
  int own = pslite_rank(job->workers[0]->node, PSLITE_SERVER);
  for (size_t i = 1; pslite_place_by_hash(NULL, waiter.key, 2) == own; i++)
    waiter.key = spread_key(i);
  pslite_worker *outer = NULL;
  assert_ok(
      pslite_worker_open(job->workers[0]->node,
                         &(pslite_worker_options){.struct_size = sizeof(pslite_worker_options),
                                                  .flags = PSLITE_CALLBACK_THREAD},
                         &outer));
  assert_ok(perform(pslite_push, outer, TRANSFER(.callback = push_and_wait, .context = &waiter)));
  assert_ok(settle(waiter.push));
  job_finish(job);
}

static void a_handler_without_the_operations_is_refused_where_shards_are_copied(void) {
  const char *names = "export_shards, import_shards and drop_shards";
  pslite_server_options plain = {.struct_size = sizeof plain, .app = 1, .handle = handle};
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  assert_fails(pslite_serve(job->servers[0]->node, &plain), PSLITE_INVALID, names);
  assert_contains(pslite_last_error(), "PSLITE_REPLICAS");
  job_finish(job);

  job = handler_job(PLAN(.servers = 2, .workers = 1), 0);
  job_drain_server(job, 0);
  assert_fails(pslite_serve(job->servers[1]->node, &plain), PSLITE_INVALID, names);
  job_finish(job);

  job = handler_job(PLAN(.servers = 2, .workers = 1), 0);
  assert_ok(pslite_serve(job->servers[0]->node, &plain));
  assert_fails(pslite_drain(job->members[0].node, 0), PSLITE_REFUSED, "export_shards");
  job_finish(job);
}

static void what_a_handler_holds_before_it_serves_reaches_its_replicas(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  for (int rank = 0; rank < 2; rank++) {
    struct values *values = serve_shards(job->servers[rank], 0, NULL);
    for (size_t i = 0; rank == 0 && i < KEY_COUNT; i++)
      for (size_t j = 0; j < WIDTH; j++)
        values->numbers[0][i][j] = (float)(1 + i + j);
    serve_values(job->servers[rank], values);
  }
  uint64_t key = 0;
  assert_int_equal(pslite_place_by_hash(NULL, key, 2), 0);
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  assert_numbered(worker, 1, WIDTH, 1);
  job_await_shards(job);
  job_lose_server(job, 0);
  assert_numbered(worker, 1, WIDTH, 1);
  job_finish(job);
}

/* The drained server has two followers. Only one of them gets the key whose length is wrong. */
static void no_follower_applies_a_part_of_a_rejected_push(void) {
  struct job *job = summing_job(
      PLAN(.servers = 3, .workers = 1, .settings = {"PSLITE_LOG_LEVEL=info"}), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 1, WIDTH + 1, 1);
  pslite_transfer push = numbered(KEY_COUNT, WIDTH, 1);
  struct job_member *server = job->servers[pslite_place_by_hash(NULL, push.keys[0], 3)];
  assert_ok(pslite_begin_drain(server->node, NULL, NULL));
  member_begin_finish(server);
  do {
    assert_fails(perform(pslite_push, worker, &push), PSLITE_REJECTED, "keeps its length");
    assert_int_equal(member_logged(&job->members[0], "could not pass its shards on"), 0);
  } while (!server->returned);
  assert_ok(member_join(server));
  job_finish(job);
}

/* ---- Snapshots ---- */

static void note_item(void *context, const pslite_snapshot_item *item) {
  pslite_snapshot_item *noted = context;
  noted->key_count += item->key_count;
  noted->server_count = item->server_count;
}

static void assert_saves_each_key_once(struct job *job, const char *folder, int server_count) {
  pslite_snapshot_item item = {0};
  assert_ok(save(job, AT(folder)));
  assert_ok(pslite_check_snapshot(folder, note_item, NULL, &item));
  assert_int_equal(item.key_count, KEY_COUNT);
  assert_int_equal(item.server_count, server_count);
}

static void a_job_with_a_vacant_first_rank_saves_and_loads(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  add_summing_server(job, NULL);
  job_drain_server(job, 0);
  assert_saves_each_key_once(job, folder, 2);
  push_numbered(worker, KEY_COUNT, WIDTH, 2);
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, KEY_COUNT, WIDTH, 1);
  job_finish(job);

  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING(.snapshot = folder));
  assert_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  job_finish(job);
}

static void replicas_are_not_saved_and_have_a_load_when_it_completes(void) {
  const struct job_plan *plan = PLAN(.servers = 3, .workers = 1, .settings = {WITH_REPLICAS});
  for (int sums = 0; sums <= 1; sums++) {
    const char *folder = new_folder();
    struct job *job = sums ? summing_job(plan, SUMMING()) : handler_job(plan, 0);
    pslite_worker *worker = open_app(job, 0, 0, NULL);
    push_numbered(worker, KEY_COUNT, WIDTH, 1);
    assert_saves_each_key_once(job, folder, 3);
    push_numbered(worker, KEY_COUNT, WIDTH, 2);
    assert_ok(load(job, AT(folder)));
    job_lose_server(job, 0);
    assert_numbered(worker, KEY_COUNT, WIDTH, 1);
    assert_saves_each_key_once(job, folder, 2);
    job_finish(job);
  }
}

/* Each server loads before the next one has a summing server to receive its copies. */
static void a_job_with_replicas_starts_from_a_snapshot(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, pslite_place_by_range), KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = summing_job(PLAN(.servers = 3, .workers = 1, .settings = {WITH_REPLICAS}),
                    SUMMING(.snapshot = folder));
  assert_saves_each_key_once(job, new_folder(), 3);
  job_await_shards(job);
  job_lose_server(job, 1);
  assert_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  assert_ok(load(job, AT(folder)));
  job_finish(job);
}

static const char *save_numbered(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  return folder;
}

static void no_empty_replica_replaces_a_server_whose_first_load_failed(void) {
  const char *folder = save_numbered();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.snapshot = folder)));
  assert_true(pslite_aggregate(job->servers[1]->node, &SUMMING(.snapshot = new_folder())));
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  member_leave(job->servers[1], "a test");
  pslite_transfer push = numbered(KEY_COUNT, WIDTH, 1);
  assert_fails(perform(pslite_push, worker, &push), PSLITE_PEER_LOST, "server 1");
  job_finish_with(job, PSLITE_PEER_LOST);
}

static bool has_copy_failure(struct job *job) {
  pslite_job_report *report = job_inspect(job);
  bool has_one = false;
  for (size_t i = 0; i < report->node_count; i++)
    has_one |= report->nodes[i]->copy_failure &&
               strstr(report->nodes[i]->copy_failure, "its values were lost");
  pslite_free_report(report);
  return has_one;
}

static bool lacks_values(struct job *job, int rank) {
  pslite_peer_info info = {.struct_size = sizeof info};
  assert_ok(pslite_get_peer(job->servers[rank]->node, PSLITE_SERVER, rank, &info));
  assert_true(info.incarnation > 0);
  return info.lacks_values;
}

/* Server 1 fails its load, so it leaves no replica behind. */
static void a_replacement_gets_replicas_after_a_load_or_an_accepted_loss(void) {
  const char *folder = save_numbered();
  for (int loads = 0; loads <= 1; loads++) {
    struct job *job = job_start(
        PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS, "PSLITE_REJOIN_TIMEOUT=60"}));
    assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.snapshot = folder)));
    struct job_member *replaced = job->servers[1];
    assert_true(pslite_aggregate(replaced->node, &SUMMING(.snapshot = new_folder())));
    member_leave(replaced, "a test");
    replaced->setting = "PSLITE_RANK=1";
    member_begin_start(replaced);
    assert_ok(member_join(replaced));
    await(job->workers[0]->replacements);
    assert_ok(pslite_aggregate(replaced->node, &SUMMING()));
    assert_true(lacks_values(job, 1));
    await(has_copy_failure(job));

    assert_ok(loads ? load(job, AT(folder)) : pslite_accept_loss(job->workers[0]->node, 0, -1));
    job_await_shards(job);
    assert_false(has_copy_failure(job));
    job_lose_server(job, 1);
    if (loads)
      assert_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
    add_summing_server(job, NULL);
    assert_false(lacks_values(job, 1));
    job_finish(job);
  }
}

static void no_empty_replica_replaces_a_server_that_left_before_its_load(void) {
  const char *folder = save_numbered();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.snapshot = folder)));
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  member_leave(job->servers[1], "a test");
  pslite_transfer push = numbered(KEY_COUNT, WIDTH, 1);
  assert_fails(perform(pslite_push, worker, &push), PSLITE_PEER_LOST, "before it loaded");
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void a_replica_loads_the_shards_of_a_server_that_left_before_any_load(void) {
  const char *folder = save_numbered();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  job_lose_server(job, 1);
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.snapshot = folder)));
  assert_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  job_finish(job);
}

static void a_first_load_is_refused_after_shards_have_gone_to_a_new_server(void) {
  const char *folder = save_numbered();
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  add_summing_server(job, folder);
  assert_fails(pslite_aggregate(job->servers[0]->node, &SUMMING(.snapshot = folder)),
               PSLITE_INVALID, "server 1 has joined the job");
  job_finish(job);
}

static void saves_and_loads_succeed_while_shards_move(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 3, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  for (int rank = 0; rank < 3; rank++) {
    struct job_member *server = job->servers[rank];
    assert_ok(pslite_begin_drain(server->node, NULL, NULL));
    member_begin_finish(server);
    do {
      pslite_snapshot_item item = {0};
      assert_ok(rank % 2 ? load(job, AT(folder)) : save(job, AT(folder)));
      assert_ok(pslite_check_snapshot(folder, note_item, NULL, &item));
      assert_int_equal(item.key_count, KEY_COUNT);
    } while (!server->returned);
    assert_ok(member_join(server));
    assert_ok(pslite_aggregate(job_add_server(job)->node, &SUMMING()));
    assert_ok(rank % 2 ? save(job, AT(folder)) : load(job, AT(folder)));
    job_await_shards(job);
    assert_numbered(worker, KEY_COUNT, WIDTH, 1);
  }
  job_finish(job);
}

static void a_server_that_joins_loads_nothing_before_it_serves(void) {
  for (int sums = 0; sums <= 1; sums++) {
    const char *folder = new_folder();
    const struct job_plan *plan = PLAN(.servers = 2, .workers = 1);
    struct job *job = sums ? summing_job(plan, SUMMING()) : handler_job(plan, 0);
    pslite_worker *worker = open_app(job, 0, 0, NULL);
    push_numbered(worker, KEY_COUNT, WIDTH, 1);
    assert_ok(save(job, AT(folder)));
    push_numbered(worker, KEY_COUNT, WIDTH, 2);
    job_drain_server(job, 0);
    for (int i = 0; i < 2; i++) /* the first takes the vacant rank, and the second a new one */
      if (sums)
        add_summing_server(job, folder);
      else
        add_handler_server(job, 0, folder);
    assert_numbered(worker, KEY_COUNT, WIDTH, 2);
    assert_saves_each_key_once(job, new_folder(), 3);
    for (int rank = 0; rank < 3; rank++)
      assert_ok(pslite_load_own_shards(job->servers[rank]->node, AT(folder)));
    assert_numbered(worker, KEY_COUNT, WIDTH, 1);
    job_finish(job);
  }
}

static void a_job_that_grew_from_one_server_saves_as_one_server(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, place_by_remainder), KEY_COUNT, WIDTH, 1);
  add_summing_server(job, NULL);
  assert_saves_each_key_once(job, folder, 1);
  job_finish(job);
  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  assert_fails(load(job, AT(folder)), PSLITE_INVALID, "must move from 1 servers to 2");
  job_finish(job);
}

static void a_save_that_loses_a_server_fails_despite_replicas(void) {
  const char *folder = new_folder();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  serve(job, 0, 0, NULL, NULL);
  struct values *values = serve(job, 1, 0, NULL, NULL);
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  push_numbered(worker, KEY_COUNT, WIDTH, 2);
  values->never_ends = true;
  pslite_ticket *ticket = start_save(job, AT(folder));
  job_lose_server(job, 1);
  assert_fails(settle(ticket), PSLITE_PEER_LOST, "server 1");
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, KEY_COUNT, WIDTH, 1);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_handler_keeps_its_values_through_joins_drains_and_losses),
      TEST(a_push_does_not_overtake_the_copy_of_its_key),
      TEST(a_callback_cannot_wait_for_the_replica_on_its_own_thread),
      TEST(a_handler_without_the_operations_is_refused_where_shards_are_copied),
      TEST(what_a_handler_holds_before_it_serves_reaches_its_replicas),
      TEST(no_follower_applies_a_part_of_a_rejected_push),
      TEST(a_job_with_a_vacant_first_rank_saves_and_loads),
      TEST(replicas_are_not_saved_and_have_a_load_when_it_completes),
      TEST(a_job_with_replicas_starts_from_a_snapshot),
      TEST(no_empty_replica_replaces_a_server_whose_first_load_failed),
      TEST(a_replacement_gets_replicas_after_a_load_or_an_accepted_loss),
      TEST(no_empty_replica_replaces_a_server_that_left_before_its_load),
      TEST(a_replica_loads_the_shards_of_a_server_that_left_before_any_load),
      TEST(a_first_load_is_refused_after_shards_have_gone_to_a_new_server),
      TEST(saves_and_loads_succeed_while_shards_move),
      TEST(a_server_that_joins_loads_nothing_before_it_serves),
      TEST(a_job_that_grew_from_one_server_saves_as_one_server),
      TEST(a_save_that_loses_a_server_fails_despite_replicas),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
