/* Publishers and readers that are slow, give up or die, and servers that are replaced. */
#include "publishing/layout.h"
#include "publishing/pause.h"
#include "publishing/rig.h"

/* Worker 0 publishes without trouble, and worker 1 is the one that a test disturbs. */
struct pair {
  struct job *job;
  pslite_node *steady, *disturbed;
  struct model *model, *other; /* the steady worker's, and the disturbed one's */
};

/* Version 1 has the stamp 1, and `other` the stamp 100. */
static struct pair start_pair(const struct job_plan *plan) {
  struct job *job = start_hosts(plan);
  struct pair pair = {job, job->workers[0]->node, job->workers[1]->node,
                      make_model(test_seed(), MIB), make_model(test_seed(), MIB)};
  assert_int_equal(publish_stamp(pair.steady, pair.model, 1), 1);
  stamp_model(pair.other, 100);
  return pair;
}

static void await_versions(const struct pair *pair, uint64_t count) {
  await(stored_size(pair->job) == count * pair->model->stored_size);
}

static const int32_t steps_before_commit[] = {STRIPE_OPEN, LATER_PIECE, STRIPE_SEAL};

static void a_cancelled_publish_leaves_the_previous_version(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  for (size_t i = 0; i < COUNT(steps_before_commit); i++) {
    pause_before(pair.disturbed, steps_before_commit[i]);
    pslite_ticket *ticket = start_publish(pair.disturbed, PUBLISH(FROM(pair.other)));
    pslite_ticket *queued = start_publish(pair.disturbed, PUBLISH(FROM(pair.other)));
    await(pause_is_reached());
    assert_int_equal(fetch_stamp(pair.steady, pair.model, 1), 1);
    assert_ok(pslite_cancel(queued));
    assert_ok(pslite_cancel(ticket));
    pause_end();
    assert_fails(settle(ticket), PSLITE_CANCELLED, "publishing \"policy\"");
    assert_fails(settle(queued), PSLITE_CANCELLED, "it was cancelled");
    await_versions(&pair, 1);
    assert_int_equal(fetch_stamp(pair.steady, pair.model, 1), 1);
  }
  pause_before(pair.disturbed, HOME_COMMIT);
  pslite_ticket *ticket = start_publish(pair.disturbed, PUBLISH(FROM(pair.other)));
  await(pause_is_reached());
  assert_ok(pslite_cancel(ticket));
  pause_end();
  assert_ok(settle(ticket));
  assert_int_equal(fetch_stamp(pair.steady, pair.model, 100), 2);
  job_finish(pair.job);
}

static void kill_publisher_before(struct pair *pair, int32_t command) {
  struct outcome outcome = {0};
  pause_before(pair->disturbed, command);
  for (int i = 0; i < 100; i++)
    assert_ok(pslite_publish(pair->disturbed, PUBLISH(FROM(pair->other), NOTE(&outcome)), NULL));
  await(pause_is_reached());
  member_leave(pair->job->workers[1], "a test");
  pause_end();
  assert_int_equal(outcome.calls, 100);
  assert_int_equal(outcome.failures, command == STRIPE_CLOSE ? 99 : 100);
  for (int rank = 0; rank < pair->job->server_count; rank++)
    await(pair->job->servers[rank]->losses);
}

static void a_publisher_that_dies_halfway_leaves_the_previous_version(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  kill_publisher_before(&pair, LATER_PIECE);
  await_versions(&pair, 1);
  assert_int_equal(fetch_stamp(pair.steady, pair.model, 1), 1);
  assert_int_equal(publish_stamp(pair.steady, pair.model, 2), 2);
  job_finish_with(pair.job, PSLITE_PEER_LOST);
}

static bool fetch_leaves_one_version(struct pair *pair, uint64_t stamp, uint64_t version) {
  assert_int_equal(fetch_stamp(pair->steady, pair->model, stamp), version);
  return stored_size(pair->job) == pair->model->stored_size;
}

static void the_next_fetch_settles_a_publisher_that_died_around_its_commit(void) {
  for (uint64_t has_committed = 0; has_committed <= 1; has_committed++) {
    struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
    kill_publisher_before(&pair, has_committed ? STRIPE_CLOSE : HOME_COMMIT);
    await_versions(&pair, 2);
    await(fetch_leaves_one_version(&pair, has_committed ? 100 : 1, 1 + has_committed));
    job_finish_with(pair.job, PSLITE_PEER_LOST);
  }
}

static void a_slower_publisher_commits_the_later_version(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  pause_before(pair.disturbed, HOME_COMMIT);
  pslite_ticket *ticket = start_publish(pair.disturbed, PUBLISH(FROM(pair.other)));
  await(pause_is_reached());
  assert_int_equal(publish_stamp(pair.steady, pair.model, 2), 2);
  assert_int_equal(fetch_stamp(pair.steady, pair.model, 2), 2);
  pause_end();
  assert_ok(settle(ticket));
  assert_int_equal(fetch_stamp(pair.steady, pair.model, 100), 3);
  await_versions(&pair, 1);
  job_finish(pair.job);
}

/* ---- Readers ---- */

/* Stops a fetch of version 1 between its pieces, and publishes the versions up to 4. */
static pslite_ticket *outrun_fetch(struct pair *pair) {
  pause_before(pair->disturbed, LATER_PIECE);
  pslite_ticket *ticket = start_fetch(pair->disturbed, FETCH(INTO(pair->other)));
  await(pause_is_reached());
  for (uint64_t stamp = 2; stamp <= 4; stamp++)
    assert_int_equal(publish_stamp(pair->steady, pair->model, stamp), stamp);
  await_versions(pair, 2);
  return ticket;
}

static void a_version_stays_while_it_is_being_fetched(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  pslite_ticket *ticket = outrun_fetch(&pair);
  pause_end();
  assert_ok(settle(ticket));
  assert_int_equal(pair.other->version, 1);
  assert_int_equal(stamp_of(pair.other->tensors, pair.other->count), 1);
  await_versions(&pair, 1);
  job_finish(pair.job);
}

static void a_reader_that_cancels_or_dies_keeps_no_version(void) {
  for (int dies = 0; dies <= 1; dies++) {
    struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
    pslite_ticket *ticket = outrun_fetch(&pair);
    if (dies)
      member_leave(pair.job->workers[1], "a test");
    else
      assert_ok(pslite_cancel(ticket));
    pause_end();
    if (!dies)
      assert_fails(settle(ticket), PSLITE_CANCELLED, "fetching \"policy\"");
    await_versions(&pair, 1);
    job_finish_with(pair.job, dies ? PSLITE_PEER_LOST : PSLITE_OK);
  }
}

/* Each guest dies while the servers hold something for it: an upload, a pin, or a wait. */
static void guests_that_die_leave_nothing_behind(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  struct job_member *guest = connect_guest(pair.job);
  pair.disturbed = guest->node;
  (void)outrun_fetch(&pair);
  member_leave(guest, "a test");
  await_versions(&pair, 1);

  guest = connect_guest(pair.job);
  pause_before(guest->node, LATER_PIECE);
  (void)start_publish(guest->node, PUBLISH(FROM(pair.other)));
  await(pause_is_reached());
  await_versions(&pair, 2);
  member_leave(guest, "a test");
  pause_end();
  await_versions(&pair, 1);

  guest = connect_guest(pair.job);
  assert_int_equal(fetch_stamp(guest->node, pair.other, 4), 4);
  assert_pending(pslite_wait(start_fetch(guest->node, FETCH(.name = "absent")), A_MOMENT));
  member_leave(guest, "a test");
  for (int rank = 0; rank < 2; rank++)
    await(member_stats(pair.job->servers[rank]).requests_open == 0);
  job_finish(pair.job);
}

static void a_reader_finishes_though_versions_come_faster_than_its_requests(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  struct outcome outcome = {0};
  pause_before(pair.disturbed, STRIPE_PIN);
  assert_ok(pslite_fetch(pair.disturbed, FETCH(INTO(pair.other), NOTE(&outcome)), NULL));
  for (uint64_t stamp = 2; !outcome.calls; pause_pass(PSLITE_OK)) {
    await(pause_is_reached() || outcome.calls);
    assert_in_range(stamp, 2, 30);
    for (int i = 0; i < 3; i++, stamp++)
      assert_int_equal(publish_stamp(pair.steady, pair.model, stamp), stamp);
  }
  pause_end();
  assert_int_equal(outcome.failures, 0);
  assert_true(pair.other->version > 1);
  assert_int_equal(stamp_of(pair.other->tensors, pair.other->count), pair.other->version);
  await_versions(&pair, 1);
  job_finish(pair.job);
}

static void a_close_is_repeated_after_a_broken_link(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2));
  pause_before(pair.disturbed, STRIPE_CLOSE);
  pslite_ticket *ticket = start_fetch(pair.disturbed, FETCH(INTO(pair.other)));
  await(pause_is_reached());
  assert_int_equal(publish_stamp(pair.steady, pair.model, 2), 2);
  pause_pass(PSLITE_LINK_BROKEN);
  await(pause_is_reached());
  pause_end();
  assert_ok(settle(ticket));
  await_versions(&pair, 1);
  job_finish(pair.job);
}

/* ---- Servers ---- */

static int home_server(const struct job *job) {
  return pslite_place_by_hash(NULL, layout_home_key("policy"), job->server_count);
}

static void replace_server(struct job *job, int rank) {
  replace_member(job->servers[rank], rank ? "PSLITE_RANK=1" : "PSLITE_RANK=0");
  assert_ok(pslite_aggregate(job->servers[rank]->node, NULL));
}

static void a_version_that_lost_a_part_is_skipped(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2, REJOINING));
  int rank = 1 - home_server(pair.job);
  member_leave(pair.job->servers[rank], "a test");
  assert_fails(fetch(pair.disturbed, FETCH(INTO(pair.other))), PSLITE_PEER_LOST, "server");
  assert_fails(publish(pair.disturbed, PUBLISH(FROM(pair.other))), PSLITE_PEER_LOST, "server");
  replace_server(pair.job, rank);
  pslite_ticket *ticket = start_fetch(pair.disturbed, FETCH(INTO(pair.other)));
  await(member_logged(pair.job->workers[1], "version 1 of \"policy\" was lost when server"));
  assert_fails(fetch(pair.steady, FETCH(INTO(pair.model), .deadline = A_MOMENT)), PSLITE_TIMED_OUT,
               "deadline passed");
  assert_int_equal(stamp_of(pair.other->tensors, pair.other->count), 100);
  assert_int_equal(publish_stamp(pair.steady, pair.model, 2), 2);
  assert_ok(settle(ticket));
  assert_int_equal(stamp_of(pair.other->tensors, pair.other->count), 2);
  await_versions(&pair, 1);
  job_finish(pair.job);
}

static void versions_rise_when_their_home_is_replaced(void) {
  struct pair pair = start_pair(PLAN(.servers = 2, .workers = 2, REJOINING));
  for (uint64_t stamp = 2, previous = 1; stamp <= 3; stamp++) {
    pslite_ticket *ticket =
        start_fetch(pair.disturbed, FETCH(INTO(pair.other), .newer_than = previous));
    member_leave(pair.job->servers[home_server(pair.job)], "a test");
    assert_fails(settle(ticket), PSLITE_PEER_LOST, "server");
    replace_server(pair.job, home_server(pair.job));
    ticket = start_fetch(pair.disturbed, FETCH(INTO(pair.other), .newer_than = previous));
    assert_true(publish_stamp(pair.steady, pair.model, stamp) > previous);
    previous = pair.model->version;
    assert_ok(settle(ticket));
    assert_int_equal(pair.other->version, previous);
    assert_int_equal(stamp_of(pair.other->tensors, pair.other->count), stamp);
    await_versions(&pair, 1);
  }
  job_finish(pair.job);
}

/* The paused node's requests go to the replacement, or fail because it is not linked yet. */
static void a_call_fails_if_a_server_is_replaced_halfway(void) {
  static const int32_t commands[] = {LATER_PIECE, STRIPE_SEAL, HOME_COMMIT, LATER_PIECE};
  struct pair pair = start_pair(PLAN(.servers = 1, .workers = 2, REJOINING));
  for (size_t i = 0; i < COUNT(commands); i++) {
    assert_true(publish_stamp(pair.steady, pair.model, 1));
    pause_before(pair.disturbed, commands[i]);
    pslite_ticket *ticket = i + 1 < COUNT(commands)
                                ? start_publish(pair.disturbed, PUBLISH(FROM(pair.other)))
                                : start_fetch(pair.disturbed, FETCH(INTO(pair.other)));
    await(pause_is_reached());
    replace_server(pair.job, 0);
    pause_end();
    pslite_status status = settle(ticket);
    assert_true(status == PSLITE_VALUES_LOST || status == PSLITE_PEER_LOST ||
                status == PSLITE_LINK_BROKEN);
    assert_fails(fetch(pair.steady, FETCH(INTO(pair.model), .deadline = A_MOMENT)),
                 PSLITE_TIMED_OUT, "deadline passed");
    await_versions(&pair, 0);
  }
  job_finish(pair.job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_cancelled_publish_leaves_the_previous_version),
      TEST(a_publisher_that_dies_halfway_leaves_the_previous_version),
      TEST(the_next_fetch_settles_a_publisher_that_died_around_its_commit),
      TEST(a_slower_publisher_commits_the_later_version),
      TEST(a_version_stays_while_it_is_being_fetched),
      TEST(a_reader_that_cancels_or_dies_keeps_no_version),
      TEST(guests_that_die_leave_nothing_behind),
      TEST(a_reader_finishes_though_versions_come_faster_than_its_requests),
      TEST(a_close_is_repeated_after_a_broken_link),
      TEST(a_version_that_lost_a_part_is_skipped),
      TEST(versions_rise_when_their_home_is_replaced),
      TEST(a_call_fails_if_a_server_is_replaced_halfway),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
