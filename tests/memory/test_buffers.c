#include "memory/pages.h"
#include "memory/rig.h"

static struct buffer get(struct rig *rig, size_t size) {
  struct buffer buffer;
  assert_int_equal(memory_get_buffer(rig->memory, size, &buffer, &thread_error), PSLITE_OK);
  return buffer;
}

static void check_size(struct rig *rig, size_t size) {
  struct buffer buffer = get(rig, size);
  assert_in_range(buffer.capacity, size, size + size / 4 + CACHE_LINE);
  assert_int_equal((uintptr_t)buffer.address % (size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE), 0);
  assert_null(buffer.region);
  buffer.address[buffer.capacity - 1] = 1;
  assert_int_equal(rig_stats(rig).held_bytes, buffer.capacity);
  memory_put_buffer(rig->memory, &buffer);
  assert_null(buffer.address);
  memory_put_buffer(rig->memory, &buffer);
  assert_int_equal(rig_stats(rig).held_bytes, 0);
}

static void every_size_is_served_with_bounded_waste(void **state) {
  for (size_t size = 0; size < 5000; size++)
    check_size(*state, size);
  for (size_t power = 4 * KIB; power <= 16 * MIB; power *= 2)
    for (size_t size = power; size < 2 * power; size += power / 4)
      for (size_t near = size - 1; near <= size + 1; near++)
        check_size(*state, near);
}

static void sizes_over_4_gib_are_served(void **state) {
  if (pages_on_host() < 6 * GIB)
    skip();
  check_size(*state, 4 * GIB + 1);
}

static void the_latest_buffer_is_reused_first(void **state) {
  struct rig *rig = *state;
  struct buffer first = get(rig, MIB);
  struct buffer second = get(rig, MIB);
  char *latest = first.address;
  memory_put_buffer(rig->memory, &second);
  memory_put_buffer(rig->memory, &first);
  first = get(rig, MIB - 1000);
  assert_ptr_equal(first.address, latest);
  memory_put_buffer(rig->memory, &first);
}

static void the_hold_limit_fails_a_buffer_without_allocating(void **state) {
  struct rig *rig = *state;
  rig->settings.hold_limit = 3 * MIB;
  rig_restart(rig);
  struct buffer held = get(rig, 2 * MIB);
  struct buffer refused;
  size_t calls = faults.calls;
  assert_int_equal(memory_get_buffer(rig->memory, SIZE_MAX, &refused, &thread_error), PSLITE_LIMIT);
  assert_int_equal(memory_get_buffer(rig->memory, MIB + 1, &refused, &thread_error), PSLITE_LIMIT);
  assert_mentions(pslite_last_error(), "PSLITE_HOLD_LIMIT (3 MiB)");
  assert_int_equal(faults.calls, calls);
  assert_null(refused.address);

  /* The application's buffers don't count, and go with the node if it forgets them. */
  assert_int_equal(memory_give_buffer(rig->memory, &held, &thread_error), PSLITE_OK);
  struct buffer whole = get(rig, 3 * MIB);
  char *spare = whole.address;
  memory_put_buffer(rig->memory, &whole);

  /* Nor do spare ones stay beyond the limit. */
  struct buffer small = get(rig, 100);
  assert_false(pages_are_mapped(spare, 3 * MIB));
  memory_put_buffer(rig->memory, &small);
}

static void a_size_that_no_host_has_is_out_of_memory(void **state) {
  struct rig *rig = *state;
  rig->settings.hold_limit = UINT64_MAX;
  rig_restart(rig);
  struct buffer buffer;
  assert_int_equal(memory_get_buffer(rig->memory, PAGES_MAX_SIZE, &buffer, &thread_error),
                   PSLITE_NO_MEMORY);
  assert_int_equal(rig_stats(rig).held_bytes, 0);
}

static void only_idle_buffers_are_trimmed(void **state) {
  struct rig *rig = *state;
  struct buffer idle = get(rig, 4 * MIB);
  struct buffer busy = get(rig, 4 * MIB);
  char *idle_address = idle.address;
  memory_put_buffer(rig->memory, &idle);
  memory_put_buffer(rig->memory, &busy);
  size_t calls = faults.calls;
  for (int i = 0; i < IDLE_TRIMS; i++) {
    assert_true(pages_are_mapped(idle_address, 4 * MIB));
    busy = get(rig, 4 * MIB);
    memory_put_buffer(rig->memory, &busy);
    memory_trim(rig->memory);
  }
  assert_false(pages_are_mapped(idle_address, 4 * MIB));
  assert_int_equal(faults.calls, calls);
}

static void run_requests(struct rig *rig) {
  for (size_t size = 1; size <= 16 * MIB; size *= 4) {
    struct buffer buffers[3] = {get(rig, size)};
    assert_int_equal(memory_try_pool_buffer(rig->memory, size, REGION_PINNED, &buffers[1]),
                     size <= 4 * MIB);
    assert_true(memory_try_pool_buffer(rig->memory, size, REGION_SHARED, &buffers[2]));
    assert_true(rig_reaches(rig, buffers[2].address, size, REGION_SHARED));
    char *taken = buffers[0].address;
    assert_int_equal(memory_give_buffer(rig->memory, &buffers[0], &thread_error), PSLITE_OK);
    assert_int_equal(memory_free(rig->memory, taken, &thread_error), PSLITE_OK);
    for (size_t i = 0; i < COUNT_OF(buffers); i++)
      memory_put_buffer(rig->memory, &buffers[i]);
  }
}

static void a_steady_state_allocates_and_registers_nothing(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  run_requests(rig);
  size_t calls = faults.calls + rig->device.calls;
  for (int i = 0; i < 20; i++)
    run_requests(rig);
  assert_int_equal(faults.calls + rig->device.calls, calls);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(every_size_is_served_with_bounded_waste),
      RIG_TEST(sizes_over_4_gib_are_served),
      RIG_TEST(the_latest_buffer_is_reused_first),
      RIG_TEST(the_hold_limit_fails_a_buffer_without_allocating),
      RIG_TEST(a_size_that_no_host_has_is_out_of_memory),
      RIG_TEST(only_idle_buffers_are_trimmed),
      RIG_TEST(a_steady_state_allocates_and_registers_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
