/* PSLITE_VAN: the choice of a van for each pair, falling back, and its errors. RDMA is made to fail
 * by naming a device that doesn't exist, which works on hosts with and without one. */
#include "support/probe.h"

#define NO_DEVICE "PSLITE_RDMA_DEVICE=absent0"

/* "PSLITE_VAN=first,second", for as long as the test runs. */
static const char *van_list(const char *first, const char *second) {
  char *text = test_memory(64);
  snprintf(text, 64, "PSLITE_VAN=%s,%s", first, second);
  return text;
}

static const char *another_van(void) {
  return test_van_is("zmq") ? "tcp" : "zmq";
}

/* Asserts that no node starts, and that each has `words` in its message. */
static void assert_no_start(struct job *job, const char *words) {
  for (int i = 0; i < job->member_count; i++) {
    assert_int_not_equal(member_join(&job->members[i]), PSLITE_OK);
    assert_contains(job->members[i].error, words);
    assert_null(job->members[i].node);
  }
}

static void by_default_one_host_uses_shared_memory_quietly(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_VAN="}, .van = "shm"));
  assert_usable(probe_open(job));
  assert_null(pslite_get_step(job->workers[0]->node, PSLITE_STEP_NEXT_VAN));
  assert_int_equal(member_logged(job->workers[0], "warning: "), 0);
  job_finish(job);
}

static void the_first_van_of_the_list_is_taken(void) {
  job_finish(job_start(
      PLAN(.servers = 1, .workers = 1, .settings = {van_list(test_van(), another_van())})));
  job_finish(
      job_start(PLAN(.servers = 1, .workers = 1, .settings = {van_list(another_van(), test_van())},
                     .van = another_van())));
}

static void the_van_must_suit_both_ends(void) {
  job_finish(job_start(
      PLAN(.servers = 1, .workers = 1, .worker_settings = {van_list(another_van(), test_van())})));
  job_finish(job_start(
      PLAN(.servers = 1, .workers = 1, .server_settings = {van_list(another_van(), test_van())})));
}

static void one_job_can_mix_vans(void) {
  struct job *job = job_create(
      PLAN(.servers = 2, .workers = 1, .settings = {van_list(test_van(), another_van())}));
  job->members[2].setting = test_van_is("zmq") ? "PSLITE_VAN=tcp" : "PSLITE_VAN=zmq";
  job->plan.van = "";
  job_gather(job_begin(job));
  for (int rank = 0; rank < 2; rank++)
    assert_string_equal(member_peer(job->workers[0], PSLITE_SERVER, rank).van,
                        job->servers[rank]->setting ? another_van() : test_van());
  assert_usable(probe_open(job));
  job_finish(job);
}

static void a_van_that_fails_falls_back_with_one_warning(void) {
  const char *next = test_van_is("rdma") ? "zmq" : test_van();
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2,
                                   .settings = {van_list("rdma", next), NO_DEVICE}, .van = next));
  assert_usable(probe_open(job));
  assert_int_equal(member_logged(&job->members[0], "warning: "), 0);
  for (int i = 1; i < job->member_count; i++) {
    const char *warning = pslite_get_step(job->members[i].node, PSLITE_STEP_NEXT_VAN);
    assert_contains(warning, "rdma");
    assert_contains(warning, next);
    assert_int_equal(member_logged(&job->members[i], "warning: "), 1);
  }
  job_finish(job);
}

static void rdma_alone_is_rdma_or_a_clear_error(void) {
  struct job *job = job_begin(
      job_create(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_VAN=rdma", NO_DEVICE})));
  assert_no_start(job, "rdma");
  assert_int_equal(job->members[1].status, PSLITE_UNAVAILABLE);
  assert_contains(job->members[1].error, "PSLITE_VAN");
  job_finish(job);
}

static void ends_with_no_van_in_common_say_so(void) {
  struct job *job =
      job_begin(job_create(PLAN(.servers = 1, .workers = 1,
                                .worker_settings = {van_list(another_van(), another_van())})));
  assert_no_start(job, "PSLITE_VAN");
  assert_int_equal(job->members[2].status, PSLITE_UNAVAILABLE);
  assert_contains(job->members[2].error, test_van());
  assert_contains(job->members[2].error, another_van());
  job_finish(job);
}

static void an_unknown_van_is_refused_with_the_known_ones(void) {
  struct job *job = job_create(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_VAN=pigeon"}));
  member_begin_start(&job->members[2]);
  assert_fails(member_join(&job->members[2]), PSLITE_BAD_SETTING, "pigeon");
  assert_contains(job->members[2].error, "PSLITE_VAN");
  assert_contains(job->members[2].error, "zmq");
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(by_default_one_host_uses_shared_memory_quietly),
      TEST(the_first_van_of_the_list_is_taken),
      TEST(the_van_must_suit_both_ends),
      TEST(one_job_can_mix_vans),
      TEST(a_van_that_fails_falls_back_with_one_warning),
      TEST(rdma_alone_is_rdma_or_a_clear_error),
      TEST(ends_with_no_van_in_common_say_so),
      TEST(an_unknown_van_is_refused_with_the_known_ones),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
