/* What the two ends of a request must agree on, and what a server may say when it refuses. */
#include "support/probe.h"

static void count_and_answer(void *context, pslite_request *request) {
  ++*(atomic_int *)context;
  expect_ok(pslite_reply(request, NULL));
}

static pslite_status open_as(struct job *job, int rank, pslite_worker_options options,
                             pslite_worker **worker) {
  options.struct_size = sizeof options;
  options.app = job->last_app;
  return pslite_worker_open(job->workers[rank]->node, &options, worker);
}

static void a_request_of_another_type_reaches_no_handler(void) {
  struct job *job = job_shared();
  atomic_int *handled = job_memory(job, sizeof *handled);
  pslite_worker *untyped = job_serve(
      job,
      (pslite_server_options){.handle = count_and_answer, .context = handled, .type = "float32"});
  pslite_worker *same = NULL, *other = NULL;
  assert_ok(open_as(job, 0, (pslite_worker_options){.type = "float32"}, &same));
  assert_ok(open_as(job, 1, (pslite_worker_options){.type = "float64"}, &other));
  double numbers[] = {1.5, 3};
  const pslite_transfer *both = TRANSFER(KEY(1), VALUES(numbers, 16), OUT(numbers, 16));
  const issuer calls[] = {pslite_push, pslite_pull, pslite_push_pull};
  for (size_t i = 0; i < COUNT(calls); i++)
    assert_fails(perform(calls[i], other, both), PSLITE_INVALID,
                 "values are float64, but that server's are float32");
  assert_int_equal(*handled, 0);
  assert_ok(perform(pslite_push, same, both));
  assert_ok(perform(pslite_push, untyped, both));
  assert_int_equal(*handled, 2);
  assert_invalid(open_as(job, 0, (pslite_worker_options){.type = "sixteen_letters_"}, &other));
  assert_invalid(open_as(job, 0, (pslite_worker_options){.type = "a\nb"}, &other));
}

static void an_application_has_one_placement_in_the_whole_job(void) {
  struct job *job = job_shared();
  const pslite_worker_options by[] = {{.placement = NULL}, {.placement = pslite_place_by_range}};
  pslite_worker *worker = NULL;
  for (int first = 0; first < 2; first++) {
    job->last_app++;
    assert_ok(open_as(job, 0, by[first], &worker));
    for (int rank = 0; rank < 2; rank++) {
      assert_fails(open_as(job, rank, by[!first], &worker), PSLITE_INVALID, "by range");
      assert_contains(pslite_last_error(), "by hash");
      assert_ok(open_as(job, rank, by[first], &worker));
    }
  }
}

static void placements_are_compared_after_the_scheduler_is_lost(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2));
  const pslite_worker_options by_range = {.placement = pslite_place_by_range};
  pslite_worker *worker = NULL;
  assert_ok(open_as(job, 0, by_range, &worker));
  member_leave(&job->members[0], "a test");
  await(job->workers[1]->losses == 1);
  assert_fails(open_as(job, 1, (pslite_worker_options){0}, &worker), PSLITE_INVALID, "by range");
  assert_ok(open_as(job, 1, by_range, &worker));
  job->last_app++;
  assert_ok(open_as(job, 1, by_range, &worker));
  assert_fails(open_as(job, 1, (pslite_worker_options){0}, &worker), PSLITE_INVALID, "by range");
  job_finish_with(job, PSLITE_PEER_LOST);
}

static void reject_as_commanded(void *context, pslite_request *request) {
  (void)context;
  expect_fails(pslite_reject_as(request, PSLITE_OK, "fine"), PSLITE_INVALID, "");
  expect_ok(pslite_reject_as(request, (pslite_status)request->command, "as asked"));
}

static void a_handler_chooses_the_status_of_its_refusal(void) {
  pslite_worker *worker =
      job_serve(job_shared(), (pslite_server_options){.handle = reject_as_commanded});
  const pslite_status statuses[] = {PSLITE_REJECTED, PSLITE_PEER_LOST, PSLITE_VALUES_LOST};
  for (size_t i = 0; i < COUNT(statuses); i++)
    assert_fails(perform(pslite_push, worker, TRANSFER(KEY(1), .command = (int32_t)statuses[i])),
                 statuses[i], "as asked");
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_request_of_another_type_reaches_no_handler),
      TEST(an_application_has_one_placement_in_the_whole_job),
      TEST(placements_are_compared_after_the_scheduler_is_lost),
      TEST(a_handler_chooses_the_status_of_its_refusal),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
