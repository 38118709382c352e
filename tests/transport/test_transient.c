/* Large buffers that are not registered are pinned for their transfer, and for no longer. */
#include "base/forking.h"
#include "memory/transient.h"
#include "transport/traffic.h"

#include <sys/mman.h>

#define SIZE (MIN_TRANSIENT_SIZE + 5)

static pslite_stats stats(void) {
  pslite_stats found = {0};
  memory_get_stats(pair.memory, &found);
  transport_add_stats(pair.client, &found);
  return found;
}

static uint64_t pinned_when_idle;

static int start(void **state) {
  (void)state;
  pair_settings[0] = "PSLITE_VAN=pinning";
  start_traffic(false, PSLITE_WORKER);
  pair_settle();
  pinned_when_idle = stats().pinned_bytes;
  return 0;
}

static void assert_pushed_with_copies(uint64_t copied) {
  uint64_t before = stats().copied_bytes;
  struct issued *push = issue((struct request_spec){.push_size = SIZE, .app = CHUNK_APP});
  pair_settle();
  assert_succeeded(push);
  assert_in_range(stats().copied_bytes - before, copied - min_size(copied, KIB), copied);
}

static void values_move_without_a_copy_and_nothing_stays_pinned(void **state) {
  (void)state;
  size_t size = MAX_TRANSIENT_SIZE + MIB + 5;
  struct issued *request = issue((struct request_spec){.push_size = size, .pull_size = size});
  pair_settle();
  assert_succeeded(request);
  assert_int_equal(stats().copied_bytes, 0);
  assert_int_equal(stats().pinned_bytes, pinned_when_idle);
  assert_in_range(stats().registrations, 8, 12);
}

/* The server's handler checks each byte against the pattern of the request's key. */
static void new_memory_at_an_old_address_sends_its_own_bytes(void **state) {
  (void)state;
  char *address = mmap(NULL, SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (uint64_t key = 1; key <= 2; key++) {
    assert_ptr_equal(
        mmap(address, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
        address);
    struct issued *push =
        issue((struct request_spec){.key = key, .push_size = SIZE, .source = address});
    pair_settle();
    assert_succeeded(push);
  }
  assert_int_equal(stats().copied_bytes, 0);
  munmap(address, SIZE);
}

static struct issued *begin_transfer(struct request_spec spec) {
  struct issued *request = issue(spec);
  for (int i = 0; i < 20; i++) {
    pair_pass(true);
    pair_pass(false);
  }
  assert_true(stats().pinned_bytes >= pinned_when_idle + SIZE);
  return request;
}

static void a_cancelled_push_ends_with_its_buffer_unpinned(void **state) {
  (void)state;
  struct issued *push = begin_transfer((struct request_spec){.push_size = SIZE, .app = CHUNK_APP});
  pair_cancel(&push->call);
  pair_advance(100 * MILLISECOND);
  assert_failed(push, PSLITE_CANCELLED, PSLITE_FATE_UNKNOWN, "cancelled");
  assert_int_equal(stats().pinned_bytes, pinned_when_idle);
}

static void a_cancelled_pull_ends_with_its_buffer_unpinned(void **state) {
  (void)state;
  struct issued *pull = begin_transfer((struct request_spec){.pull_size = SIZE});
  uint64_t regions = stats().pinned_regions;
  pair_cancel(&pull->call);
  assert_int_equal(pull->call.state, CALL_ENDED);
  assert_int_equal(stats().pinned_regions, regions - 1);
}

static void a_broken_link_leaves_nothing_pinned(void **state) {
  (void)state;
  const struct request_spec specs[] = {{.push_size = SIZE}, {.pull_size = SIZE}};
  for (size_t i = 0; i < COUNT_OF(specs); i++) {
    struct issued *request = begin_transfer(specs[i]);
    memory_van_cut();
    pair_advance(100 * MILLISECOND);
    assert_int_equal(request->call.failure.status, PSLITE_LINK_BROKEN);
    assert_int_equal(stats().pinned_bytes, pinned_when_idle);
  }
}

static void take_a_millisecond(void) {
  pair_skip(MILLISECOND);
}

static void after_a_slow_pin_values_are_staged_for_a_while(void **state) {
  (void)state;
  memory_van.before_pin = take_a_millisecond;
  assert_pushed_with_copies(0);
  memory_van.before_pin = NULL;
  pair_skip(90 * MILLISECOND);
  assert_pushed_with_copies(SIZE);
  pair_skip(20 * MILLISECOND);
  assert_pushed_with_copies(0);
  assert_pushed_with_copies(0);
}

#define TEST(test) cmocka_unit_test_setup_teardown(test, start, end_traffic)

int main(void) {
  if (!forking_copies_pinned_pages())
    return 77;
  const struct CMUnitTest tests[] = {TEST(values_move_without_a_copy_and_nothing_stays_pinned),
                                     TEST(new_memory_at_an_old_address_sends_its_own_bytes),
                                     TEST(a_cancelled_push_ends_with_its_buffer_unpinned),
                                     TEST(a_cancelled_pull_ends_with_its_buffer_unpinned),
                                     TEST(a_broken_link_leaves_nothing_pinned),
                                     TEST(after_a_slow_pin_values_are_staged_for_a_while)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
