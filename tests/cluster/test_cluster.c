#include "base/fixture.h"
#include "base/text.h"
#include "cluster/cluster.h"

static struct cluster *cluster;
static char heard[256];
static struct error error;
static bool had_all_workers; /* of epoch 1, when the observer last heard of a server */

static void hear(void *context, const struct member *member, enum member_change change) {
  (void)context;
  static const char *const names[] = {[CHANGE_LOST] = "lost",
                                      [CHANGE_DEPARTED] = "departed",
                                      [CHANGE_REPLACED] = "replaced",
                                      [CHANGE_FINISHED] = "finished",
                                      [CHANGE_SUSPECTED] = "suspected"};
  text_append(heard, sizeof heard, "%s %d %s;", role_name(member->role), member->rank,
              names[change]);
  if (member->role == PSLITE_SERVER)
    had_all_workers = cluster_has_all_workers(cluster, 1);
}

static void set_member(unsigned role, int rank, uint32_t incarnation, uint64_t epoch,
                       const char *addresses) {
  struct node_info node = {.roles = role,
                           .server_rank = rank,
                           .worker_rank = rank,
                           .incarnation = incarnation,
                           .joined_in = epoch,
                           .host = "192.0.2.7",
                           .machine = "far",
                           .addresses = addresses};
  assert_int_equal(cluster_set_node(cluster, &node, &error), PSLITE_OK);
}

static int set_up(void **state) {
  (void)state;
  static const struct settings settings = {.server_count = 2, .worker_count = 2};
  static const struct hosts hosts;
  if (cluster_create(&settings, &hosts, (struct cluster_observer){hear, NULL}, &cluster, &error))
    return -1;
  for (int rank = 0; rank < 2; rank++) {
    set_member(PSLITE_SERVER, rank, 0, 0, "2\ntcp 0 10.0.0.1:70\ntcp 1 10.0.0.1:71\nnew 0 x\n");
    set_member(PSLITE_WORKER, rank, 0, 0, "");
  }
  heard[0] = '\0';
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  cluster_destroy(cluster);
  return 0;
}

static void a_loss_is_news_once_and_keeps_its_first_message(void **state) {
  (void)state;
  assert_int_equal(cluster_check(cluster, PSLITE_SERVER, &error), PSLITE_OK);
  assert_true(cluster_set_gone(cluster, PSLITE_SERVER, 1, 0, MEMBER_LOST, "first"));
  assert_false(cluster_set_gone(cluster, PSLITE_SERVER, 1, 0, MEMBER_LOST, "second"));
  assert_string_equal(heard, "server 1 lost;");
  assert_int_equal(cluster_check(cluster, PSLITE_WORKER, &error), PSLITE_OK);
  assert_int_equal(cluster_check(cluster, PSLITE_SERVER, &error), PSLITE_PEER_LOST);
  assert_string_equal(error.text, "first");
}

static void a_departure_is_no_failure(void **state) {
  (void)state;
  cluster_set_gone(cluster, PSLITE_WORKER, 0, 0, MEMBER_DEPARTED, "it left");
  assert_true(cluster_is_gone(cluster, PSLITE_WORKER, 0, 0));
  assert_int_equal(cluster_check(cluster, PSLITE_WORKER, &error), PSLITE_OK);
}

static void a_replacement_begins_an_epoch_and_outdates_news_of_its_predecessor(void **state) {
  (void)state;
  cluster_set_finished(cluster, 1, 0);
  set_member(PSLITE_WORKER, 1, 1, 5, "");
  set_member(PSLITE_WORKER, 1, 0, 0, "");
  assert_false(cluster_set_gone(cluster, PSLITE_WORKER, 1, 0, MEMBER_LOST, "late"));
  assert_string_equal(heard, "worker 1 finished;worker 1 replaced;");
  assert_int_equal(cluster_epoch(cluster), 5);
  struct member member = cluster_member(cluster, PSLITE_WORKER, 1);
  assert_true(member.incarnation == 1 && member.state == MEMBER_ALIVE && !member.has_finished);
  assert_true(cluster_is_gone(cluster, PSLITE_WORKER, 1, 0));
  assert_false(cluster_is_gone(cluster, PSLITE_WORKER, 1, 1));
}

static void news_from_a_link_may_come_before_the_schedulers(void **state) {
  (void)state;
  cluster_set_gone(cluster, PSLITE_WORKER, 0, 1, MEMBER_LOST, "the replacement is lost");
  cluster_set_finished(cluster, 1, 1);
  set_member(PSLITE_WORKER, 0, 1, 1, "");
  set_member(PSLITE_WORKER, 1, 1, 2, "");
  assert_int_equal(cluster_member(cluster, PSLITE_WORKER, 0).state, MEMBER_LOST);
  assert_string_equal(heard, "worker 0 lost;worker 1 replaced;worker 1 finished;");
}

static void the_schedulers_report_does_not_undo_what_a_link_found(void **state) {
  (void)state;
  cluster_set_gone(cluster, PSLITE_SERVER, 0, 0, MEMBER_LOST, "the link broke");
  assert_int_equal(cluster_member(cluster, PSLITE_SERVER, 0).reported_state, MEMBER_ALIVE);
  cluster_set_reported_gone(cluster, PSLITE_SERVER, 0, MEMBER_DEPARTED, "it left");
  assert_int_equal(cluster_member(cluster, PSLITE_SERVER, 0).reported_state, MEMBER_DEPARTED);
  assert_int_equal(cluster_check(cluster, PSLITE_SERVER, &error), PSLITE_PEER_LOST);
  assert_string_equal(error.text, "the link broke");
  assert_string_equal(heard, "server 0 lost;");
}

static void an_unnoticed_loss_is_no_failure_but_the_replacements_loss_is(void **state) {
  (void)state;
  cluster_set_reported_gone(cluster, PSLITE_WORKER, 0, MEMBER_LOST, NULL);
  assert_true(cluster_is_gone(cluster, PSLITE_WORKER, 0, 0));
  assert_int_equal(cluster_check(cluster, PSLITE_WORKER, &error), PSLITE_OK);
  set_member(PSLITE_WORKER, 0, 1, 1, "");
  cluster_set_reported_gone(cluster, PSLITE_WORKER, 0, MEMBER_LOST, "lost again");
  assert_int_equal(cluster_check(cluster, PSLITE_WORKER, &error), PSLITE_PEER_LOST);
  assert_string_equal(heard, "worker 0 replaced;worker 0 lost;");
}

static void both_members_of_a_joint_node_change_before_either_is_announced(void **state) {
  (void)state;
  set_member(JOINT_ROLES, 1, 1, 1, "");
  assert_string_equal(heard, "server 1 replaced;worker 1 replaced;");
  assert_true(had_all_workers);
  heard[0] = '\0';
  cluster_set_reported_gone(cluster, PSLITE_SERVER, 1, MEMBER_LOST, "it was killed");
  assert_string_equal(heard, "server 1 lost;worker 1 lost;");
  assert_false(had_all_workers);
  assert_int_equal(cluster_member(cluster, PSLITE_WORKER, 1).reported_state, MEMBER_LOST);
  assert_false(cluster_is_gone(cluster, PSLITE_WORKER, 0, 0));
}

static void a_server_is_found_at_the_host_by_which_this_node_knows_it(void **state) {
  (void)state;
  struct van_address address;
  assert_int_equal(cluster_lane_count(cluster, 0), 2);
  assert_true(cluster_find_address(cluster, 0, van_named("tcp"), 1, &address));
  assert_string_equal(address.text, "192.0.2.7:71");
  assert_false(cluster_find_address(cluster, 0, van_named("zmq"), 0, &address));
}

static void assert_workers(uint64_t epoch, int lost, int finished) {
  struct worker_summary summary = cluster_summarize_workers(cluster);
  assert_true(summary.epoch == epoch && summary.lost == lost && summary.finished == finished);
  assert_true(cluster_has_all_workers(cluster, epoch) == (lost < 0 && finished < 0));
  assert_false(cluster_has_all_workers(cluster, epoch + 1));
}

static void the_summary_of_the_workers_ignores_servers(void **state) {
  (void)state;
  cluster_set_gone(cluster, PSLITE_SERVER, 0, 0, MEMBER_LOST, "lost");
  assert_workers(0, -1, -1);
  set_member(PSLITE_SERVER, 0, 1, 1, "");
  assert_workers(0, -1, -1);
  cluster_set_gone(cluster, PSLITE_WORKER, 1, 0, MEMBER_LOST, "lost");
  assert_workers(0, 1, -1);
  set_member(PSLITE_WORKER, 1, 1, 2, "");
  assert_workers(2, -1, -1);
  cluster_set_finished(cluster, 0, 0);
  assert_workers(2, -1, 0);
}

static void with_replicas_only_the_scheduler_can_end_a_workers_rounds(void **state) {
  (void)state;
  cluster_set_replicas(cluster, 2);
  for (int rank = 0; rank < 2; rank++)
    assert_true(cluster_set_gone(cluster, PSLITE_WORKER, rank, 0, MEMBER_LOST, "it was silent"));
  assert_true(cluster_has_all_workers(cluster, 0));
  cluster_set_reported_gone(cluster, PSLITE_WORKER, 1, MEMBER_LOST, "it died");
  assert_workers(0, 1, -1);
  cluster_set_reported_gone(cluster, PSLITE_SCHEDULER, 0, MEMBER_LOST, "it died too");
  assert_workers(0, 0, -1);
  assert_string_equal(
      heard, "worker 0 suspected;worker 1 suspected;worker 1 lost;scheduler 0 lost;worker 0 lost;");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_loss_is_news_once_and_keeps_its_first_message),
      TEST(a_departure_is_no_failure),
      TEST(with_replicas_only_the_scheduler_can_end_a_workers_rounds),
      TEST(the_summary_of_the_workers_ignores_servers),
      TEST(a_replacement_begins_an_epoch_and_outdates_news_of_its_predecessor),
      TEST(news_from_a_link_may_come_before_the_schedulers),
      TEST(the_schedulers_report_does_not_undo_what_a_link_found),
      TEST(an_unnoticed_loss_is_no_failure_but_the_replacements_loss_is),
      TEST(both_members_of_a_joint_node_change_before_either_is_announced),
      TEST(a_server_is_found_at_the_host_by_which_this_node_knows_it)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
