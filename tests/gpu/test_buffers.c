/* Every kind of GPU memory arrives, by the path that is promised. */
#include "gpu/depot.h"

static const size_t sizes[] = {0, 1, 4000, 70 * KIB + 1, MIB, LARGE};

static void every_kind_goes_to_a_host_server_and_back(void) {
  struct job *job = job_shared();
  pslite_worker *whole = store_open(job, STORE_WHOLE), *chunked = store_open(job, STORE_CHUNKED);
  for (enum gpu_kind kind = 0; kind < GPU_KIND_COUNT; kind++) {
    char *buffer = job_gpu_memory(job, kind, LARGE + 8);
    for (size_t i = 0; i < COUNT(sizes); i++)
      assert_round_trip((i + kind) % 2 ? whole : chunked, buffer + i, sizes[i], i);
  }
}

static void every_kind_goes_to_a_gpu_server_in_this_process_without_the_host(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  for (enum gpu_kind kind = 0; kind < GPU_PINNED; kind++) {
    struct depot *depot = depot_open(job, (kind + 1) % GPU_PINNED);
    char *buffer = job_gpu_memory(job, kind, LARGE + 1) + 1;
    assert_int_equal(path_to_server(job->workers[0], buffer, LARGE).path, PSLITE_PATH_IPC);
    assert_int_equal(path_to_server(job->workers[0], buffer, 4 * KIB).path, PSLITE_PATH_STAGED);
    assert_round_trip(depot->worker, buffer, LARGE, kind);
    assert_true(gpu_matches(depot_slot(depot, 0), LARGE, kind));
  }
  assert_int_equal(member_stats(job->workers[0]).copied_bytes, 0);
  assert_int_equal(member_stats(job->servers[0]).copied_bytes, 0);
  job_finish(job);
}

static void a_host_worker_uses_a_gpu_server(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct depot *depot = depot_open(job, GPU_PLAIN);
  void *allocated = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, LARGE, &allocated));
  for (size_t i = 0; i < COUNT(sizes); i++) {
    assert_round_trip(depot->worker, test_memory(sizes[i]), sizes[i], i);
    assert_round_trip(depot->worker, allocated, sizes[i], i + 10);
    assert_true(gpu_matches(depot_slot(depot, 0), sizes[i], i + 10));
  }
  job_finish(job);
}

/* Such a push travels whole in the head of one frame. */
static void a_small_push_is_placed_on_a_gpu(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  for (enum gpu_kind kind = 0; kind < GPU_PINNED; kind++) {
    struct depot *depot = depot_open(job, kind);
    for (size_t size = 1; size <= 512; size *= 8) {
      assert_ok(perform(pslite_push, depot->worker,
                        TRANSFER(KEY(1), VALUES(patterned(size, size), size))));
      assert_true(gpu_matches(depot_slot(depot, 1), size, size));
    }
  }
  job_finish(job);
}

static void buffers_on_two_gpus_share_a_link(void) {
  if (gpu_count() < 2)
    return;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct depot *depot = depot_open(job, GPU_PLAIN);
  pslite_worker *host = store_open(job, STORE_WHOLE);
  char *first = job_gpu_memory(job, GPU_PLAIN, LARGE);
  gpu_use(1);
  char *second = job_gpu_memory(job, GPU_POOLED, LARGE);
  gpu_use(0);
  assert_int_equal(path_to_server(job->workers[0], second, LARGE).device, 1);
  for (uint64_t seed = 0; seed < 2; seed++) {
    pslite_worker *worker = seed ? host : depot->worker;
    gpu_fill(second, LARGE, seed);
    assert_ok(perform(pslite_push_pull, worker,
                      TRANSFER(KEY(0), VALUES(second, LARGE), OUT(first, LARGE))));
    assert_true(gpu_matches(first, LARGE, seed));
    assert_round_trip(worker, second, LARGE, 7);
  }
  job_finish(job);
}

/* Runs of keys that are gathered on the host, and runs that are sent from where they lie. */
static void keys_on_several_servers_keep_their_order(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  const size_t shapes[][2] = {{4000, 4}, {500, 129}, {9, 100 * KIB + 1}};
  for (size_t i = 0; i < COUNT(shapes); i++) {
    size_t count = shapes[i][0], size = count * shapes[i][1];
    char *buffer = job_gpu_memory(job, GPU_PLAIN, size), *host = test_memory(size);
    gpu_fill(buffer, size, i);
    assert_ok(perform(pslite_push, worker, TRANSFER(KEYS(0, count), VALUES(buffer, size))));
    assert_ok(perform(pslite_pull, worker, TRANSFER(KEYS(0, count), OUT(host, size))));
    assert_true(pattern_matches(host, size, i));
    gpu_fill(buffer, size, 99);
    assert_ok(perform(pslite_pull, worker, TRANSFER(KEYS(0, count), OUT(buffer, size))));
    assert_true(gpu_matches(buffer, size, i));
  }
}

static void a_range_past_its_allocation_is_refused(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, 4 * MIB);
  assert_fails(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(buffer + 1, 4 * MIB))),
               PSLITE_INVALID, "past the end");
  assert_fails(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(buffer, 4 * MIB + 1))),
               PSLITE_INVALID, "past the end");
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(buffer + 4 * MIB, 0))));
  assert_ok(pslite_register(job->workers[0]->node, buffer + 1, MIB));
  assert_round_trip(worker, buffer, 4 * MIB, 1);
  assert_ok(pslite_deregister(job->workers[0]->node, buffer + 1, MIB));
  assert_invalid(pslite_deregister(job->workers[0]->node, buffer + 1, MIB));
}

static void the_setting_turns_direct_paths_off(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .worker_settings = {"PSLITE_GPU_DIRECT=off"}));
  char *buffer = job_gpu_memory(job, GPU_PLAIN, LARGE);
  pslite_path_info info = path_to_server(job->workers[0], buffer, LARGE);
  assert_string_equal(pslite_path_name(info.path), "staged");
  assert_contains(info.reason, "PSLITE_GPU_DIRECT");
  assert_round_trip(depot_open(job, GPU_PLAIN)->worker, buffer, LARGE, 1);
  assert_true(member_stats(job->workers[0]).copied_bytes >= 2 * LARGE);
  assert_null(pslite_get_step(job->workers[0]->node, PSLITE_STEP_GPU_STAGING));

  info = path_to_server(job->workers[0], job_gpu_memory(job, GPU_PINNED, 8), 8);
  assert_true(info.path == PSLITE_PATH_HOST && info.device == -1);
  assert_invalid(pslite_get_path(job->workers[0]->node, PSLITE_WORKER, 0, buffer, 1, &info));
  assert_invalid(pslite_get_path(job->workers[0]->node, PSLITE_SERVER, 1, buffer, 1, &info));
  job_finish(job);
}

/* Urgent values pass between the bodies of others, and links compete for one small stage. */
static void a_small_pool_and_window_still_carry_everything(void) {
  enum { REQUESTS = 12, SIZE = 300 * KIB + 5 };
  struct job *job = job_start(
      PLAN(.servers = 4, .workers = 1, .settings = {"PSLITE_WINDOW=64K", "PSLITE_POOL_SIZE=128K"}));
  pslite_worker *worker = store_open(job, STORE_CHUNKED);
  char *buffer = job_gpu_memory(job, GPU_PLAIN, (size_t)2 * REQUESTS * SIZE);
  char *out = buffer + (size_t)REQUESTS * SIZE;
  gpu_fill(buffer, (size_t)REQUESTS * SIZE, 5);
  for (size_t i = 0; i < REQUESTS; i++)
    assert_ok(pslite_push_pull(worker,
                               TRANSFER(KEY(i), VALUES(buffer + i * SIZE, SIZE),
                                        OUT(out + i * SIZE, SIZE), .priority = (int)i),
                               NULL));
  assert_ok(pslite_wait_all(worker, patience()));
  assert_true(gpu_matches(out, (size_t)REQUESTS * SIZE, 5));
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_kind_goes_to_a_host_server_and_back),
      TEST(every_kind_goes_to_a_gpu_server_in_this_process_without_the_host),
      TEST(a_host_worker_uses_a_gpu_server),
      TEST(a_small_push_is_placed_on_a_gpu),
      TEST(buffers_on_two_gpus_share_a_link),
      TEST(keys_on_several_servers_keep_their_order),
      TEST(a_range_past_its_allocation_is_refused),
      TEST(the_setting_turns_direct_paths_off),
      TEST(a_small_pool_and_window_still_carry_everything)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
