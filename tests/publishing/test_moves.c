/* Published versions in jobs whose servers join, leave and die. */
#include "node/node.h"
#include "publishing/layout.h"
#include "publishing/pause.h"
#include "publishing/rig.h"
#include "support/resizing.h"

#include <inttypes.h>
#include <stdio.h>

static void add_server(struct job *job) {
  assert_ok(pslite_aggregate(job_add_server(job)->node, NULL));
  job_await_shards(job);
}

/* Replaces each of the job's first servers, by a drain or by a loss. */
static void restart_servers(struct job *job, bool kills) {
  for (int rank = 0; rank < job->plan.servers; rank++) {
    if (kills)
      job_lose_server(job, rank);
    else
      job_drain_server(job, rank);
    add_server(job);
  }
}

static struct job *start_job(bool has_replicas) {
  return start_hosts(PLAN(.servers = 2, .workers = 2,
                          .settings = {"PSLITE_THREADS=2", has_replicas ? WITH_REPLICAS : NULL}));
}

static void a_version_and_a_wait_outlive_every_server(void) {
  for (unsigned kills = 0; kills <= 1; kills++) {
    struct job *job = start_job(kills);
    pslite_node *publisher = job->workers[0]->node;
    struct model *model = make_model(test_seed(), 8 * MIB),
                 *other = make_model(test_seed(), 8 * MIB);
    for (uint64_t stamp = 1; stamp <= 2; stamp++)
      assert_int_equal(publish_stamp(publisher, model, stamp), stamp);
    struct job_member *guest = connect_guest(job);
    pslite_ticket *wait = start_fetch(guest->node, FETCH(INTO(other), .newer_than = 2));
    restart_servers(job, kills);
    assert_int_equal(fetch_stamp(job->workers[1]->node, model, 2), 2);
    assert_pending(pslite_test(wait));
    assert_int_equal(publish_stamp(publisher, model, 3), 3);
    assert_ok(settle(wait));
    assert_int_equal(stamp_of(other->tensors, other->count), 3);
    await(stored_size(job) == (1 + kills) * model->stored_size);
    member_leave(guest, "a test");
    job_finish(job);
  }
}

static bool has_link_from_worker(pslite_node *server, int rank) {
  pslite_peer_info worker = {.struct_size = sizeof worker};
  assert_ok(pslite_get_peer(server, PSLITE_WORKER, rank, &worker));
  return worker.van != NULL;
}

/* The server that has seen the call's earlier requests owns no shard when the call goes on. A
 * paused worker makes no link, so the new server joins before the pause, and serves only after it.
 */
static void a_call_goes_on_whichever_step_a_move_interrupts(void) {
  static const int32_t commands[] = {STRIPE_OPEN, LATER_PIECE, STRIPE_SEAL, HOME_COMMIT,
                                     LATER_PIECE};
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 2));
  pslite_node *steady = job->workers[0]->node, *disturbed = job->workers[1]->node;
  struct model *model = make_model(test_seed(), MIB), *other = make_model(test_seed(), MIB);
  for (uint64_t i = 0; i < COUNT(commands); i++) {
    bool fetches = i + 1 == COUNT(commands);
    stamp_model(other, i + 1);
    pslite_node *joiner = job_add_server(job)->node;
    await(has_link_from_worker(joiner, 1));
    pause_before(disturbed, commands[i]);
    pslite_ticket *ticket = fetches ? start_fetch(disturbed, FETCH(INTO(other)))
                                    : start_publish(disturbed, PUBLISH(FROM(other)));
    await(pause_is_reached());
    assert_ok(pslite_aggregate(joiner, NULL));
    job_await_shards(job);
    int rank = (int)i % 2;
    assert_ok(pslite_begin_drain(job->servers[rank]->node, NULL, NULL));
    member_begin_finish(job->servers[rank]);
    await(!cluster_shard_map(steady->cluster)->ranks[rank].shard_count);
    if (fetches)
      assert_int_equal(publish_stamp(steady, model, i + 1), i + 1);
    pause_end();
    assert_ok(settle(ticket));
    assert_ok(member_join(job->servers[rank]));
    assert_int_equal(other->version, i + 1);
    assert_int_equal(stamp_of(other->tensors, other->count), i + 1);
    assert_int_equal(fetch_stamp(steady, model, i + 1), i + 1);
    await(stored_size(job) == model->stored_size);
  }
  job_finish(job);
}

struct caller_loop {
  pslite_node *node;
  struct model *model;
  atomic_bool stops;
};

static void *publish_until_stopped(void *context) {
  struct caller_loop *loop = context;
  for (uint64_t stamp = 1; !loop->stops; stamp++)
    if (!expect(publish_stamp(loop->node, loop->model, stamp) == stamp))
      break;
  return NULL;
}

static void *fetch_until_stopped(void *context) {
  struct caller_loop *loop = context;
  struct model *model = loop->model;
  for (uint64_t seen = 0; !loop->stops; seen = model->version) {
    if (!expect_ok(fetch(loop->node, FETCH(INTO(model), .newer_than = seen))))
      break;
    uint64_t stamp = stamp_of(model->tensors, model->count);
    if (!expect(model->version > seen && stamp == model->version)) {
      fprintf(stderr,
              "after version %" PRIu64 " came version %" PRIu64 " with the stamp %" PRIu64
              " (0 is a mixture)\n",
              seen, model->version, stamp);
      break;
    }
  }
  return NULL;
}

static void calls_in_flight_succeed_while_every_server_is_replaced(void) {
  for (int kills = 0; kills <= 1; kills++) {
    struct job *job = start_job(kills);
    struct caller_loop publisher = {job->workers[0]->node, make_model(test_seed(), MIB), false};
    struct caller_loop reader = {job->workers[1]->node, make_model(test_seed(), MIB), false};
    pthread_t publishing = start_thread(publish_until_stopped, &publisher);
    pthread_t fetching = start_thread(fetch_until_stopped, &reader);
    for (size_t i = 0; i < 2; i++)
      restart_servers(job, kills);
    reader.stops = true;
    pthread_join(fetching, NULL);
    publisher.stops = true;
    pthread_join(publishing, NULL);
    await(stored_size(job) == (kills ? 2 : 1) * publisher.model->stored_size);
    job_finish(job);
  }
}

static void a_name_that_was_lost_and_then_moved_goes_on_from_a_higher_version(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1, REJOINING));
  struct model *model = make_model(test_seed(), KIB);
  int home = pslite_place_by_hash(NULL, layout_home_key("policy"), 2);
  assert_int_equal(publish_stamp(job->workers[0]->node, model, 1), 1);
  replace_member(job->servers[home], home ? "PSLITE_RANK=1" : "PSLITE_RANK=0");
  assert_ok(
      pslite_aggregate(job->servers[home]->node,
                       &(pslite_aggregate_options){.struct_size = sizeof(pslite_aggregate_options),
                                                   .flags = PSLITE_ACCEPT_LOSS}));
  job_drain_server(job, home);
  assert_true(publish_stamp(job->workers[0]->node, model, 2) > 1);
  assert_true(fetch_stamp(job->workers[0]->node, model, 2) > 1);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_version_and_a_wait_outlive_every_server),
      TEST(a_call_goes_on_whichever_step_a_move_interrupts),
      TEST(calls_in_flight_succeed_while_every_server_is_replaced),
      TEST(a_name_that_was_lost_and_then_moved_goes_on_from_a_higher_version),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
