/* The protocol by which shards move and get replicas, with scripted servers. */
#include "control/protocol/shard_messages.h"
#include "control/scripted_job.h"

#include <stdlib.h>
#include <string.h>

#define SERVER(rank) (scripted.servers[rank])
#define WORKER(rank) (scripted.workers[rank])

static const struct shard_map *map_of(const struct scripted_node *node) {
  return cluster_shard_map(node->cluster);
}

static uint32_t owned_by(int rank) {
  return shard_map_owned(map_of(WORKER(0)), rank);
}

static struct member server_in(const struct scripted_node *node, int rank) {
  return cluster_member(node->cluster, PSLITE_SERVER, rank);
}

static struct scripted_node *join_guest(void) {
  struct scripted_node *guest = scripted_make(PSLITE_WORKER);
  guest->settings.is_guest = true;
  return scripted_join(guest);
}

static void expect_text(const char *text, const char *part) {
  if (!text || !strstr(text, part))
    fail_msg("\"%s\" is not in \"%s\"", part, text ? text : "");
}

/* The server is gone, and that is no failure of the job. */
static void expect_spared(int rank) {
  struct error error;
  assert_int_equal(server_in(WORKER(0), rank).state, MEMBER_DEPARTED);
  assert_int_equal(cluster_check(WORKER(0)->cluster, EVERY_ROLE, &error), PSLITE_OK);
  assert_int_equal(WORKER(0)->losses, 0);
}

/* ---- Joining and draining ---- */

static void a_job_that_never_changes_has_no_plan(void **state) {
  (void)state;
  scripted_start(3, 1);
  scripted_kill(SERVER(1));
  struct scripted_node *replacement = scripted_join(scripted_make(PSLITE_SERVER));
  assert_true(server_in(WORKER(0), 1).lacks_values);
  assert_null(replacement->plan);
  assert_null(SERVER(0)->plan);
  assert_int_equal(map_of(WORKER(0))->epoch, 0);
}

static void shards_move_only_after_the_copy_and_the_seal(void **state) {
  (void)state;
  scripted_start(1, 1);
  SERVER(0)->withholds_copies = SERVER(0)->withholds_seal = true;
  struct scripted_node *joiner = scripted_add_server();
  assert_int_equal(joiner->job->self.server_rank, 1);
  assert_false(server_in(WORKER(0), 1).lacks_values);
  assert_int_equal(cluster_summarize_workers(SERVER(0)->cluster).epoch, 0);
  assert_false(SERVER(0)->plan->is_sealed);
  const pslite_job_report *status = scripted_status();
  assert_int_equal(status->move_count, 1);
  assert_int_equal(status->moves[0]->shard_count, 32);
  assert_int_equal(status->moves[0]->stage, PSLITE_MOVE_COPYING);
  assert_int_equal(status->nodes[4]->server_state, PSLITE_SERVER_JOINING);

  scripted_report(SERVER(0), REPORT_SEALED, NO_SERVER, "");
  scripted_report(SERVER(0), REPORT_COPIED, NO_SERVER, "");
  assert_true(SERVER(0)->plan->is_sealed && !joiner->plan->is_sealed);
  assert_int_equal(scripted_status()->moves[0]->stage, PSLITE_MOVE_HANDING_OVER);
  assert_int_equal(map_of(WORKER(0))->epoch, 0);

  scripted_report(SERVER(0), REPORT_SEALED, NO_SERVER, "");
  assert_false(SERVER(0)->plan->is_sealed);
  assert_int_equal(owned_by(1), 32);
  assert_int_equal(map_of(join_guest())->ranks[0].oldest_epoch, 1);
}

static void a_seal_counts_only_for_the_latest_plan(void **state) {
  (void)state;
  scripted_start(3, 1);
  for (int rank = 0; rank < 3; rank++)
    SERVER(rank)->withholds_seal = true;
  scripted_add_server();
  uint64_t version = SERVER(0)->plan->version;
  scripted_report(SERVER(0), REPORT_SEALED, NO_SERVER, "");
  scripted_report(SERVER(2), REPORT_CHANGED, NO_SERVER, "");
  assert_true(SERVER(0)->plan->is_sealed && SERVER(0)->plan->version > version);
  shards_report(&SERVER(0)->client, &(struct shard_report){REPORT_SEALED, version, NO_SERVER, ""});
  scripted_report(SERVER(1), REPORT_SEALED, NO_SERVER, "");
  assert_int_equal(owned_by(3), 0);
  scripted_report(SERVER(0), REPORT_SEALED, NO_SERVER, "");
  assert_int_equal(owned_by(3), 32);
}

static void a_drained_server_stays_until_no_call_can_be_at_it(void **state) {
  (void)state;
  scripted_start(2, 1);
  struct scripted_node *guest = join_guest();
  WORKER(1)->withholds_epoch = guest->withholds_epoch = true;
  scripted_drain(SERVER(0));
  assert_int_equal(owned_by(0), 0);
  scripted_wait(SECOND);
  WORKER(1)->withholds_epoch = false;
  scripted_wait(SECOND);
  assert_int_equal(SERVER(0)->client.phase, CLIENT_RUNNING);
  scripted_wait(SCRIPTED_PEER_TIMEOUT);
  assert_int_equal(SERVER(0)->client.own_drain, DRAIN_COMPLETE);
  expect_spared(0);
}

static void a_restarted_server_waits_for_its_rank_to_be_drained(void **state) {
  (void)state;
  scripted_start(2, 2);
  WORKER(0)->withholds_epoch = true;
  scripted_drain(SERVER(1));
  struct scripted_node *successor = scripted_make(PSLITE_SERVER);
  successor->settings.rank = 1;
  scripted_join(successor);
  scripted_wait(SECOND);
  assert_int_equal(successor->client.phase, CLIENT_JOINING);
  WORKER(0)->withholds_epoch = false;
  scripted_wait(SECOND);
  assert_int_equal(successor->job->self.incarnation, 1);
  assert_false(server_in(WORKER(0), 1).lacks_values);
  assert_int_equal(owned_by(1), 64);
  assert_int_equal(scripted_status()->unreplicated_shards, 0);
}

static void a_drain_keeps_the_replicas_of_a_server_that_has_died_unnoticed(void **state) {
  (void)state;
  scripted_start(2, 2);
  SERVER(0)->is_frozen = true;
  scripted_drain(SERVER(1));
  scripted_wait(2 * SCRIPTED_PEER_TIMEOUT);
  expect_text(SERVER(1)->drain_refusal, "last server");
  assert_int_equal(owned_by(1), 128);
}

static void no_server_waits_when_all_are_drained_at_once(void **state) {
  (void)state;
  scripted_start(3, 1);
  SERVER(0)->withholds_copies = SERVER(1)->withholds_copies = true;
  for (int rank = 0; rank < 3; rank++)
    scripted_drain(SERVER(rank));
  expect_text(SERVER(2)->drain_refusal, "last server");
  scripted_kill(SERVER(2));
  expect_text(SERVER(0)->drain_refusal, "last server");
  scripted_kill(SERVER(0));
  expect_text(SERVER(1)->drain_refusal, "last server");
}

static void a_seal_that_takes_too_long_is_lifted_and_at_last_fails_the_drain(void **state) {
  (void)state;
  scripted_start(2, 1);
  SERVER(0)->withholds_seal = true;
  scripted_drain(SERVER(0));
  assert_true(SERVER(0)->plan->is_sealed);
  scripted_wait(2 * SECOND);
  assert_false(SERVER(0)->plan->is_sealed);
  scripted_wait(40 * SECOND);
  expect_text(SERVER(0)->drain_refusal, "did not come to rest");
  assert_false(SERVER(0)->plan->is_sealed);
  assert_int_equal(map_of(WORKER(0))->epoch, 0);
}

static void a_refusal_fails_the_drain_or_the_join_and_is_not_tried_again(void **state) {
  (void)state;
  scripted_start(2, 1);
  SERVER(0)->withholds_copies = SERVER(1)->withholds_copies = true;
  scripted_drain(SERVER(0));
  scripted_report(SERVER(0), REPORT_REFUSED, NO_SERVER, "no export");
  expect_text(SERVER(0)->drain_refusal, "no export");
  struct scripted_node *joiner = scripted_add_server();
  scripted_report(SERVER(1), REPORT_REFUSED, 2, "no import");
  expect_text(failure_message(&joiner->client.outcome), "no import");
  uint64_t version = SERVER(0)->plan->version;
  scripted_wait(10 * SECOND);
  assert_int_equal(SERVER(0)->plan->version, version);
  assert_int_equal(scripted_status()->move_count, 0);
  expect_spared(2);
}

static void servers_that_do_not_fit_the_job_are_refused_with_the_fix(void **state) {
  (void)state;
  scripted_start(2, 1);
  struct scripted_node *node = scripted_join(scripted_make(PSLITE_SERVER));
  scripted_wait(SECOND);
  expect_text(failure_message(&node->client.outcome), "--join");
  node = scripted_make(PSLITE_SERVER);
  node->settings.joins = true;
  node->settings.threads = 2;
  expect_text(failure_message(&scripted_join(node)->client.outcome), "PSLITE_THREADS");
  node = scripted_make(PSLITE_SERVER);
  node->settings.joins = true;
  node->settings.replicas = 2;
  expect_text(failure_message(&scripted_join(node)->client.outcome), "PSLITE_REPLICAS");
}

static void a_placement_other_than_hash_rules_moves_out(void **state) {
  (void)state;
  scripted_start(2, 1);
  assert_null(scripted_declare(WORKER(0), 1, "hash"));
  assert_null(scripted_declare(WORKER(1), 1, "custom"));
  scripted_restart_scheduler();
  expect_text(failure_message(&scripted_add_server()->client.outcome), "\"custom\"");
  scripted_drain(SERVER(0));
  expect_text(SERVER(0)->drain_refusal, "by hash");
}

static void a_move_rules_other_placements_out(void **state) {
  (void)state;
  scripted_start(2, 1);
  scripted_add_server();
  expect_text(scripted_declare(WORKER(0), 1, "range"), "moves shards");
  assert_null(scripted_declare(WORKER(0), 1, "hash"));
}

/* ---- Replicas ---- */

static void a_job_survives_one_loss_after_another(void **state) {
  (void)state;
  scripted_start(3, 2);
  assert_int_equal(SERVER(0)->plan->version, 1);
  assert_true(SERVER(0)->plan->followers[0][0].is_complete);
  scripted_kill(SERVER(0));
  assert_int_equal(owned_by(1), 96);
  scripted_kill(SERVER(1));
  assert_int_equal(owned_by(2), 192);
  expect_spared(1);
  assert_int_equal(scripted_status()->unreplicated_shards, 192);
  assert_int_equal(scripted_add_server()->job->self.server_rank, 0);
  assert_int_equal(scripted_status()->unreplicated_shards, 0);
}

static void a_loss_names_the_shards_that_had_no_other_copy(void **state) {
  (void)state;
  scripted_start(3, 2);
  SERVER(1)->withholds_copies = true;
  scripted_kill(SERVER(0));
  scripted_kill(SERVER(1));
  struct error error;
  assert_int_equal(cluster_check(WORKER(0)->cluster, PSLITE_SERVER, &error), PSLITE_PEER_LOST);
  expect_text(error.text, "shards 0-63.");
  assert_int_equal(scripted_status()->lost_shards, 64);
  assert_int_equal(scripted_add_server()->job->self.server_rank, 1);
  assert_true(server_in(WORKER(0), 1).lacks_values);
}

static void a_follower_that_has_failed_is_dropped_and_added_again_later(void **state) {
  (void)state;
  scripted_start(2, 2);
  scripted_report(SERVER(0), REPORT_FOLLOWER_FAILED, 1, "a link broke");
  scripted_wait(2 * LONGEST_TICK);
  assert_int_equal(SERVER(0)->plan->followers[0][0].server, NO_SERVER);
  scripted_wait(SECOND);
  assert_true(SERVER(0)->plan->followers[0][0].is_complete);
  uint64_t since = SERVER(0)->plan->followers[0][0].since;
  scripted_report(SERVER(0), REPORT_CHANGED, NO_SERVER, "");
  assert_true(SERVER(0)->plan->followers[0][0].since > since);
  assert_int_equal(SERVER(0)->plan->followers[64][0].since, 1);
}

/* ---- Cuts ---- */

static void a_cut_costs_the_server_once_the_worker_has_answered(void **state) {
  (void)state;
  scripted_start(3, 2);
  WORKER(0)->is_frozen = true;
  scripted_cut(SERVER(1), PSLITE_WORKER, 0);
  scripted_wait(SECOND);
  assert_int_equal(SERVER(1)->client.phase, CLIENT_RUNNING);
  WORKER(0)->is_frozen = false;
  scripted_settle();
  expect_text(failure_message(&SERVER(1)->client.outcome), "cannot reach each other");
  expect_spared(1);
}

static void a_cut_costs_no_server_whose_partner_has_died_unnoticed(void **state) {
  (void)state;
  scripted_start(2, 2);
  SERVER(0)->is_frozen = true;
  scripted_cut(WORKER(1), PSLITE_SERVER, 1);
  scripted_wait(SCRIPTED_PEER_TIMEOUT + SECOND);
  assert_int_equal(SERVER(1)->client.phase, CLIENT_RUNNING);
  assert_int_equal(owned_by(1), 128);
}

static void a_frozen_worker_costs_no_server(void **state) {
  (void)state;
  scripted_start(2, 2);
  WORKER(1)->is_frozen = true;
  scripted_cut(SERVER(1), PSLITE_WORKER, 1);
  scripted_wait(SCRIPTED_PEER_TIMEOUT);
  assert_int_equal(SERVER(1)->client.phase, CLIENT_RUNNING);
  assert_int_equal(cluster_summarize_workers(SERVER(0)->cluster).lost, 1);
}

static void a_worker_that_is_cut_off_costs_only_one_server(void **state) {
  (void)state;
  scripted_start(4, 2);
  scripted_cut(WORKER(1), PSLITE_SERVER, 0);
  scripted_cut(WORKER(1), PSLITE_SERVER, 2);
  assert_int_equal(WORKER(1)->client.phase, CLIENT_ENDED);
  assert_int_equal(SERVER(2)->client.phase, CLIENT_RUNNING);
}

static void a_cut_never_costs_the_only_copy_of_a_shard(void **state) {
  (void)state;
  scripted_start(2, 1);
  scripted_cut(SERVER(0), PSLITE_SERVER, 1);
  scripted_wait(SECOND);
  assert_int_equal(WORKER(0)->losses, 0);
  SERVER(0)->withholds_copies = true;
  scripted_add_server();
  scripted_cut(SERVER(0), PSLITE_SERVER, 2);
  expect_spared(2);
}

static void a_server_that_is_cut_off_costs_no_other_though_it_reports_first(void **state) {
  (void)state;
  scripted_start(3, 2);
  scripted_report(SERVER(1), REPORT_FOLLOWER_FAILED, 2, "the link broke");
  scripted_cut(SERVER(1), PSLITE_SERVER, 2);
  scripted_wait(2 * SECOND);
  scripted_cut(SERVER(0), PSLITE_SERVER, 1);
  expect_spared(1);
  assert_int_equal(owned_by(2), 96);
}

static void further_reports_of_a_server_that_is_cut_off_leave_its_replica(void **state) {
  (void)state;
  scripted_start(3, 2);
  SERVER(1)->withholds_copies = true;
  scripted_add_server();
  scripted_report(SERVER(1), REPORT_FOLLOWER_FAILED, 2, "the link broke");
  scripted_report(SERVER(1), REPORT_FOLLOWER_FAILED, 3, "the link broke");
  scripted_report(SERVER(1), REPORT_FOLLOWER_FAILED, 2, "the link broke");
  scripted_cut(WORKER(0), PSLITE_SERVER, 1);
  expect_spared(1);
}

static void one_of_two_servers_that_cannot_reach_each_other_leaves(void **state) {
  (void)state;
  scripted_start(2, 2);
  for (int rank = 0; rank < 2; rank++) {
    scripted_cut(SERVER(rank), PSLITE_SERVER, 1 - rank);
    scripted_report(SERVER(rank), REPORT_FOLLOWER_FAILED, 1 - (uint32_t)rank, "the link broke");
  }
  scripted_wait(SCRIPTED_PEER_TIMEOUT / 2);
  expect_spared(1);
}

static void a_guest_that_cannot_reach_a_server_is_dismissed(void **state) {
  (void)state;
  scripted_start(2, 2);
  struct scripted_node *guest = join_guest();
  scripted_cut(guest, PSLITE_SERVER, 0);
  assert_int_equal(guest->client.phase, CLIENT_ENDED);
  assert_int_equal(SERVER(0)->client.phase, CLIENT_RUNNING);
}

static void a_links_verdict_counts_only_when_the_scheduler_is_gone(void **state) {
  (void)state;
  scripted_start(2, 2);
  struct error error;
  cluster_set_gone(WORKER(0)->cluster, PSLITE_SERVER, 1, 0, MEMBER_LOST, "the link broke");
  assert_int_equal(cluster_check(WORKER(0)->cluster, PSLITE_SERVER, &error), PSLITE_OK);
  assert_int_equal(WORKER(0)->losses, 0);
  scheduler_leave(scripted.scheduler, "");
  scripted_settle();
  assert_int_equal(server_in(WORKER(0), 1).reported_state, MEMBER_LOST);
  assert_int_equal(cluster_check(WORKER(0)->cluster, PSLITE_SERVER, &error), PSLITE_PEER_LOST);
  assert_int_equal(WORKER(0)->losses, 2);
}

/* ---- A restarted scheduler ---- */

static void a_restart_lifts_the_seal_and_the_drain_goes_on(void **state) {
  (void)state;
  scripted_start(2, 2);
  struct scripted_node *joiner = scripted_add_server();
  SERVER(0)->withholds_seal = true;
  scripted_drain(SERVER(0));
  assert_true(SERVER(0)->plan->is_sealed);
  SERVER(0)->withholds_seal = false;
  scripted_restart_scheduler();
  assert_int_equal(joiner->resumptions, 1);
  assert_int_equal(SERVER(0)->client.own_drain, DRAIN_COMPLETE);
  assert_int_equal(owned_by(2), 64);
  expect_spared(0);
}

static void a_map_that_only_one_node_has_heard_of_wins(void **state) {
  (void)state;
  scripted_start(1, 1);
  SERVER(0)->withholds_seal = true;
  struct scripted_node *joiner = scripted_add_server();
  joiner->is_frozen = WORKER(0)->is_frozen = true;
  shards_report(&SERVER(0)->client,
                &(struct shard_report){REPORT_SEALED, SERVER(0)->plan->version, NO_SERVER, ""});
  struct list outbox;
  client_take_outbox(&SERVER(0)->client, &outbox);
  struct packet *report = codec_pop(&outbox);
  SERVER(0)->is_frozen = true;
  scheduler_receive(scripted.scheduler, &SERVER(0)->connection, report->bytes, report->size);
  codec_free(report);
  scripted_settle();
  assert_int_equal(map_of(WORKER(1))->epoch, 1);
  scripted_restart_scheduler();
  assert_int_equal(owned_by(1), 32);
  assert_int_equal(SERVER(0)->plan->map->epoch, 1);
  assert_false(SERVER(0)->plan->is_sealed);
}

static void the_replicas_of_a_server_that_died_with_the_scheduler_take_over(void **state) {
  (void)state;
  scripted_start(3, 2);
  SERVER(2)->is_dead = true;
  scripted_restart_scheduler();
  scripted_wait(SCRIPTED_PEER_TIMEOUT);
  expect_spared(2);
  assert_int_equal(scripted_status()->unreplicated_shards, 0);
}

static bool has_first_replica(void) {
  return SERVER(0)->plan->followers[0][0].is_complete;
}

/* Server 1 follows server 0, misses a change, and hears nothing more from the scheduler. */
static void cut_replica_off(void) {
  SERVER(1)->is_frozen = SERVER(0)->withholds_copies = true;
  scripted_report(SERVER(0), REPORT_FOLLOWER_FAILED, 1, "a link broke");
  scripted_wait(SECOND);
}

static void lose_owner_and_scheduler(void) {
  SERVER(0)->is_dead = true;
  scripted_restart_scheduler();
  scripted_wait(SCRIPTED_PEER_TIMEOUT);
}

static void a_restart_never_promotes_a_replica_that_its_owner_has_left_behind(void **state) {
  (void)state;
  scripted_start(2, 2);
  cut_replica_off();
  assert_false(has_first_replica());
  lose_owner_and_scheduler();
  struct error error;
  assert_int_equal(cluster_check(WORKER(0)->cluster, PSLITE_SERVER, &error), PSLITE_PEER_LOST);
  expect_text(error.text, "whose values are lost");
  assert_int_equal(owned_by(1), 64);
}

static void an_owner_keeps_its_replica_until_another_member_knows(void **state) {
  (void)state;
  scripted_start(2, 2);
  WORKER(0)->is_frozen = WORKER(1)->is_frozen = true;
  cut_replica_off();
  assert_true(has_first_replica());
  lose_owner_and_scheduler();
  expect_spared(0);
}

/* ---- Messages ---- */

static void malformed_maps_and_plans_are_refused(void **state) {
  (void)state;
  scripted_start(2, 2);
  const struct shard_plan *plan = SERVER(0)->plan;
  struct error error;
  static const struct {
    size_t at;
    uint64_t value;
  } faults[] = {{0, 65}, {0, 63}, {2, 1}, {2, 3}, {2, 7}, {3, 2}, {3, 0}};
  for (size_t i = 0; i < COUNT_OF(faults); i++) {
    Ctl__ShardPlan *message = shard_messages_write_plan(plan, plan->map);
    struct shard_plan *result;
    message->runs[faults[i].at] = faults[i].value;
    assert_int_equal(shard_messages_read_plan(message, plan->map, 2, &result, &error),
                     PSLITE_PROTOCOL);
    free(message);
  }
  for (size_t at = 0; at < 4; at++) {
    Ctl__ShardMap *message = shard_messages_write_map(plan->map);
    struct shard_map *result;
    message->runs[at] += 2;
    assert_int_equal(shard_messages_read_map(message, plan->map, 2, &result, &error),
                     PSLITE_PROTOCOL);
    free(message);
  }
}

#define TEST(name) cmocka_unit_test_teardown(name, scripted_end)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_job_that_never_changes_has_no_plan),
      TEST(shards_move_only_after_the_copy_and_the_seal),
      TEST(a_seal_counts_only_for_the_latest_plan),
      TEST(a_drained_server_stays_until_no_call_can_be_at_it),
      TEST(a_restarted_server_waits_for_its_rank_to_be_drained),
      TEST(a_drain_keeps_the_replicas_of_a_server_that_has_died_unnoticed),
      TEST(no_server_waits_when_all_are_drained_at_once),
      TEST(a_seal_that_takes_too_long_is_lifted_and_at_last_fails_the_drain),
      TEST(a_refusal_fails_the_drain_or_the_join_and_is_not_tried_again),
      TEST(servers_that_do_not_fit_the_job_are_refused_with_the_fix),
      TEST(a_placement_other_than_hash_rules_moves_out),
      TEST(a_move_rules_other_placements_out),
      TEST(a_job_survives_one_loss_after_another),
      TEST(a_loss_names_the_shards_that_had_no_other_copy),
      TEST(a_follower_that_has_failed_is_dropped_and_added_again_later),
      TEST(a_cut_costs_the_server_once_the_worker_has_answered),
      TEST(a_cut_costs_no_server_whose_partner_has_died_unnoticed),
      TEST(a_frozen_worker_costs_no_server),
      TEST(a_worker_that_is_cut_off_costs_only_one_server),
      TEST(a_cut_never_costs_the_only_copy_of_a_shard),
      TEST(a_server_that_is_cut_off_costs_no_other_though_it_reports_first),
      TEST(further_reports_of_a_server_that_is_cut_off_leave_its_replica),
      TEST(one_of_two_servers_that_cannot_reach_each_other_leaves),
      TEST(a_guest_that_cannot_reach_a_server_is_dismissed),
      TEST(a_links_verdict_counts_only_when_the_scheduler_is_gone),
      TEST(a_restart_lifts_the_seal_and_the_drain_goes_on),
      TEST(a_map_that_only_one_node_has_heard_of_wins),
      TEST(the_replicas_of_a_server_that_died_with_the_scheduler_take_over),
      TEST(a_restart_never_promotes_a_replica_that_its_owner_has_left_behind),
      TEST(an_owner_keeps_its_replica_until_another_member_knows),
      TEST(malformed_maps_and_plans_are_refused)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
