/* Allocated and registered memory, and what is copied on the way. */
#include "support/probe.h"
#include "support/store.h"

#include <sys/mman.h>
#include <unistd.h>

static void assert_round_trip(pslite_worker *worker, const char *in, char *out, size_t size) {
  memset(out, 0, size);
  assert_ok(perform(pslite_push_pull, worker, TRANSFER(KEY(0), VALUES(in, size), OUT(out, size))));
  assert_true(memcmp(in, out, size) == 0);
}

static char *allocate(struct job_member *member, size_t size) {
  void *address = NULL;
  assert_ok(pslite_alloc(member->node, size, &address));
  return address;
}

static char *map(size_t size) {
  char *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  assert_true(address != MAP_FAILED);
  return address;
}

static void allocations_are_aligned_and_separate_on_every_role(void) {
  struct job *job = job_shared();
  const size_t sizes[] = {1, 4096, 4097, 300 * KIB, 5 * MIB};
  for (int n = 0; n < job->member_count; n++) {
    char *blocks[COUNT(sizes)];
    for (size_t i = 0; i < COUNT(sizes); i++) {
      blocks[i] = allocate(&job->members[n], sizes[i]);
      assert_int_equal((uintptr_t)blocks[i] % (uintptr_t)sysconf(_SC_PAGESIZE), 0);
      pattern_fill(blocks[i], sizes[i], i);
    }
    for (size_t i = 0; i < COUNT(sizes); i++) {
      assert_true(pattern_matches(blocks[i], sizes[i], i));
      assert_ok(pslite_free(job->members[n].node, blocks[i]));
    }
    assert_ok(pslite_free(job->members[n].node, NULL));
  }
  assert_int_equal(member_stats(&job->members[0]).pinned_bytes, 0);
}

static void any_part_of_an_allocation_can_travel(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *in = allocate(job->workers[0], 2 * MIB), *out = allocate(job->workers[0], 2 * MIB);
  pattern_fill(in, 2 * MIB, 3);
  assert_round_trip(worker, in, out, 2 * MIB);
  assert_round_trip(worker, in + 4099, out + 1, MIB + 5);
  assert_round_trip(worker, in + 2 * MIB - 7, out + 2 * MIB - 7, 7);
  assert_ok(pslite_free(job->workers[0]->node, in));
  assert_ok(pslite_free(job->workers[0]->node, out));
}

/* What the worker and server 0 together copy for one push. */
static uint64_t copied_by_push(struct job *job, pslite_worker *worker, const char *values,
                               size_t size) {
  uint64_t before =
      member_stats(job->workers[0]).copied_bytes + member_stats(job->servers[0]).copied_bytes;
  assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, size))));
  return member_stats(job->workers[0]).copied_bytes + member_stats(job->servers[0]).copied_bytes -
         before;
}

static void a_push_from_allocated_memory_is_not_copied(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  for (size_t size = 256 * KIB; size <= 4 * MIB; size *= 4) {
    char *values = allocate(job->workers[0], size);
    pattern_fill(values, size, PROBE_SEED);
    uint64_t copied = copied_by_push(job, probe->worker, values, size);
    assert_true(probe_sighting(probe, probe->seen - 1)->patterned);
    /* ZeroMQ receives into buffers of its own, from which the pieces must be put together. */
    assert_in_range(copied, 0, test_van_is("zmq") ? size : 0);
    assert_ok(pslite_free(job->workers[0]->node, values));
  }
}

static void a_push_from_the_heap_is_staged_only_where_the_van_needs_it(void) {
  struct job *job = job_shared();
  uint64_t copied = copied_by_push(job, probe_open(job)->worker, test_memory(MIB), MIB);
  if (test_van_is("shm") || test_van_pins())
    assert_in_range(copied, MIB, 2 * MIB);
  else
    assert_in_range(copied, 0, test_van_is("zmq") ? MIB : 0);
}

static void registered_memory_is_pinned_only_for_rdma(void) {
  struct job *job = job_shared();
  struct job_member *member = job->workers[0];
  pslite_worker *worker = probe_open(job)->worker;
  char *values = map(MIB);
  pslite_stats before = member_stats(member);
  assert_ok(pslite_register(member->node, values, MIB));
  if (!test_van_pins()) {
    assert_int_equal(member_stats(member).pinned_bytes, 0);
  } else if (!pslite_get_step(member->node, PSLITE_STEP_STAGING)) {
    assert_int_equal(member_stats(member).pinned_bytes, before.pinned_bytes + MIB);
    assert_int_equal(copied_by_push(job, worker, values, MIB), 0);
  }
  assert_ok(pslite_deregister(member->node, values, MIB));
  assert_int_equal(member_stats(member).pinned_regions, before.pinned_regions);
  munmap(values, MIB);
}

static void empty_unaligned_and_overlapping_ranges_work(void) {
  struct job *job = job_shared();
  pslite_node *node = job->workers[0]->node;
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *in = patterned(MIB, 5), *out = test_memory(MIB);
  const size_t ranges[][2] = {{0, 0}, {3, 1}, {3, 500001}, {3, 500001}, {400000, 300000}};
  for (size_t i = 0; i < COUNT(ranges); i++) {
    assert_ok(pslite_register(node, in + ranges[i][0], ranges[i][1]));
    assert_ok(pslite_register(node, out + ranges[i][0], ranges[i][1]));
  }
  for (size_t i = 0; i < COUNT(ranges); i++) {
    assert_round_trip(worker, in + 3, out + 5, 400000);
    assert_round_trip(worker, in + 1, out, MIB - 1);
    assert_ok(pslite_deregister(node, in + ranges[i][0], ranges[i][1]));
    assert_ok(pslite_deregister(node, out + ranges[i][0], ranges[i][1]));
  }
}

static void a_read_only_range_can_be_pushed(void) {
  struct job *job = job_shared();
  char *values = map(MIB);
  pattern_fill(values, MIB, 6);
  assert_int_equal(mprotect(values, MIB, PROT_READ), 0);
  assert_ok(pslite_register(job->workers[0]->node, values, MIB));
  assert_round_trip(store_open(job, STORE_WHOLE), values, test_memory(MIB), MIB);
  assert_ok(pslite_deregister(job->workers[0]->node, values, MIB));
  munmap(values, MIB);
}

static void new_memory_at_an_old_address_sends_its_own_bytes(void) {
  struct job *job = job_shared();
  pslite_worker *worker = store_open(job, STORE_WHOLE);
  char *values = map(MIB), *out = test_memory(MIB);
  for (uint64_t turn = 0; turn < 4; turn++) {
    assert_ptr_equal(
        mmap(values, MIB, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
        values);
    pattern_fill(values, MIB, turn);
    if (turn % 2)
      assert_ok(pslite_register(job->workers[0]->node, values, MIB));
    assert_round_trip(worker, values, out, MIB);
    if (turn % 2)
      assert_ok(pslite_deregister(job->workers[0]->node, values, MIB));
  }
  munmap(values, MIB);
}

static void many_allocations_come_and_go(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  for (size_t i = 0; i < rounds(80); i++) {
    size_t size = (1 + i % 5) * 20 * MIB, sent = 100 * KIB;
    char *block = allocate(job->workers[0], size);
    pattern_fill(block + size - sent, sent, PROBE_SEED);
    assert_ok(
        perform(pslite_push, probe->worker, TRANSFER(KEY(i), VALUES(block + size - sent, sent))));
    assert_true(probe_sighting(probe, i)->patterned);
    memset(block + size - sent, 0, sent);
    assert_ok(pslite_free(job->workers[0]->node, block));
  }
}

static void an_allocation_may_exceed_the_pool(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_POOL_SIZE=256K"}));
  char *in = allocate(job->workers[0], 3 * MIB);
  pattern_fill(in, 3 * MIB, 7);
  assert_round_trip(store_open(job, STORE_WHOLE), in, allocate(job->workers[0], 3 * MIB), 3 * MIB);
  assert_in_range(member_stats(job->workers[0]).pinned_bytes, 0, 256 * KIB);
  if (test_van_pins())
    assert_contains(pslite_get_step(job->workers[0]->node, PSLITE_STEP_STAGING),
                    "PSLITE_POOL_SIZE");
  job_finish(job);
}

static void wrong_memory_calls_are_refused(void) {
  struct job *job = job_shared();
  pslite_node *node = job->workers[0]->node;
  char *block = allocate(job->workers[0], 64 * KIB), *heap = test_memory(64);
  void *address = NULL;
  assert_invalid(pslite_alloc(NULL, 8, &address));
  assert_invalid(pslite_alloc(node, 8, NULL));
  assert_fails(pslite_alloc(node, SIZE_MAX - 100, &address), PSLITE_NO_MEMORY, "");
  assert_invalid(pslite_free(node, heap));
  assert_invalid(pslite_free(node, block + 4096));
  assert_invalid(pslite_free(job->workers[1]->node, block));
  assert_ok(pslite_free(node, block));
  assert_invalid(pslite_free(node, block));
  assert_invalid(pslite_register(node, NULL, 8));
  assert_invalid(pslite_register(node, heap, SIZE_MAX));
  assert_ok(pslite_register(node, heap, 64));
  assert_invalid(pslite_deregister(node, heap, 32));
  assert_ok(pslite_deregister(node, heap, 64));
  assert_invalid(pslite_deregister(node, heap, 64));
  assert_usable(probe_open(job));
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(allocations_are_aligned_and_separate_on_every_role),
      TEST(any_part_of_an_allocation_can_travel),
      TEST(a_push_from_allocated_memory_is_not_copied),
      TEST(a_push_from_the_heap_is_staged_only_where_the_van_needs_it),
      TEST(registered_memory_is_pinned_only_for_rdma),
      TEST(empty_unaligned_and_overlapping_ranges_work),
      TEST(a_read_only_range_can_be_pushed),
      TEST(new_memory_at_an_old_address_sends_its_own_bytes),
      TEST(many_allocations_come_and_go),
      TEST(an_allocation_may_exceed_the_pool),
      TEST(wrong_memory_calls_are_refused),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
