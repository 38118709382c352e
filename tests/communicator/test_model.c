/* Random collectives give the model's results, in jobs of several shapes. */
#include "communicator/model.h"

static void run_model(struct job *job, size_t count) {
  allow_seconds(300);
  model_run(&(struct model){.random = test_seed(), .large_size = 1200 * KIB}, job, rounds(count));
  job_finish(job);
}

static void on_one_host(void) {
  run_model(job_start(PLAN(.joints = 3)), 40);
}

/* The hosts have three, two and one members, and a server that is no member takes a rank. */
static void on_hosts_of_different_sizes(void) {
  struct job *job = job_start_on_hosts(PLAN(.servers = 1, .joints = 6), "aabacab");
  for (pslite_operation_kind kind = PSLITE_ALL_REDUCE; kind <= PSLITE_REDUCE_SCATTER; kind++)
    model_run(&(struct model){.random = kind,
                              .large_size = kind == PSLITE_BROADCAST ? 4 * MIB : 600 * KIB,
                              .kind = kind,
                              .type = "bfloat16"},
              job, 1);
  run_model(job, 30);
}

static void with_small_windows_little_memory_and_two_threads(void) {
  run_model(job_start_on_hosts(
                PLAN(.joints = 4, .settings = {"PSLITE_WINDOW=64K", "PSLITE_HOLD_LIMIT=16M",
                                               "PSLITE_THREADS=2"}),
                "abab"),
            20);
}

static void with_blocks_that_are_written_past_the_caches(void) {
  struct job *job = job_start(PLAN(.joints = 2));
  model_run(
      &(struct model){
          .random = test_seed(), .large_size = 9 * MIB, .kind = PSLITE_ALL_GATHER, .type = "int8"},
      job, 2);
  job_finish(job);
}

static void every_type_has_every_reduction(void) {
  struct job *job = job_start(PLAN(.joints = 3));
  model_run(
      &(struct model){.random = test_seed(), .large_size = 10 * KIB, .kind = PSLITE_ALL_REDUCE},
      job, rounds(400));
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(on_one_host), TEST(on_hosts_of_different_sizes),
                                      TEST(with_small_windows_little_memory_and_two_threads),
                                      TEST(with_blocks_that_are_written_past_the_caches),
                                      TEST(every_type_has_every_reduction)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
