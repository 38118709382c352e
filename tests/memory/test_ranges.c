#include "memory/pages.h"
#include "memory/rig.h"

#include <errno.h>
#include <sys/mman.h>

#define LANDING (REGION_PINNED | REGION_WRITABLE)

static char *memory; /* 4 MiB, page-aligned */

static void add(struct rig *rig, const void *address, size_t size) {
  assert_int_equal(memory_register(rig->memory, address, size, &thread_error), PSLITE_OK);
}

static void drop(struct rig *rig, const void *address, size_t size) {
  assert_int_equal(memory_deregister(rig->memory, address, size, &thread_error), PSLITE_OK);
}

static void with_no_device_registering_is_only_recorded(void **state) {
  struct rig *rig = *state;
  add(rig, memory, MIB);
  assert_null(memory_find(rig->memory, memory, 0));
  rig_attach(rig, UNLIMITED);
  drop(rig, memory, MIB);
  assert_int_equal(memory_deregister(rig->memory, memory, MIB, &thread_error), PSLITE_INVALID);
  assert_int_equal(rig->device.calls, 0);
  assert_int_equal(rig->warnings, 0);
}

static void a_range_registered_before_the_device_came_is_pinned_then(void **state) {
  struct rig *rig = *state;
  add(rig, memory, MIB);
  rig_attach(rig, UNLIMITED);
  memory_pin_existing(rig->memory);
  assert_true(rig_reaches(rig, memory, MIB, LANDING));
  drop(rig, memory, MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
}

static void empty_ranges_never_reach_the_device(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  add(rig, NULL, 0);
  add(rig, memory + 1, 0);
  drop(rig, memory + 1, 0);
  assert_int_equal(rig->device.calls, 0);
}

static void an_unaligned_range_is_found_to_the_byte(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  char *start = memory + pages_size() - 1;
  add(rig, start, 2);
  assert_true(rig_reaches(rig, start, 2, LANDING));
  assert_null(memory_find(rig->memory, start - 1, 0));
  assert_null(memory_find(rig->memory, start + 2, 0));
  assert_null(memory_find(rig->memory, start, REGION_SHARED));
  assert_int_equal(rig_stats(rig).pinned_bytes, 2 * pages_size());
  assert_int_equal(memory_deregister(rig->memory, start, 1, &thread_error), PSLITE_INVALID);
}

static void duplicates_are_pinned_once_and_nothing_is_cached(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  add(rig, memory, MIB);
  add(rig, memory, MIB);
  assert_int_equal(rig_stats(rig).registrations, 1);
  drop(rig, memory, MIB);
  struct region *held = memory_find(rig->memory, memory, LANDING);
  drop(rig, memory, MIB);
  assert_null(memory_find(rig->memory, memory, 0));
  assert_int_equal(rig_stats(rig).pinned_bytes, MIB);

  add(rig, memory, MIB);
  struct region *fresh = memory_find(rig->memory, memory, LANDING);
  assert_int_not_equal(fresh->id, held->id);
  region_drop(fresh);
  region_drop(held);
  assert_int_equal(rig_stats(rig).registrations, 2);
  assert_int_equal(rig_stats(rig).pinned_bytes, MIB);
}

static void of_overlapping_ranges_the_furthest_is_found(void **state) {
  enum { COUNT = 60, EXTENT = 3000 };
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  struct span ranges[COUNT] = {0};
  uint64_t seed = 1;
  for (int step = 0; step < 10000; step++) {
    struct span *range = &ranges[next_random(&seed) % COUNT];
    drop(rig, range->address, range->size);
    range->address = memory + next_random(&seed) % (EXTENT / 50) * 50;
    range->size = next_random(&seed) % (2U << next_random(&seed) % 10);
    add(rig, range->address, range->size);

    char *probe = memory + next_random(&seed) % EXTENT;
    char *furthest = probe;
    for (size_t i = 0; i < COUNT; i++)
      if (ranges[i].size && ranges[i].address <= probe &&
          ranges[i].address + ranges[i].size > furthest)
        furthest = ranges[i].address + ranges[i].size;
    struct region *found = memory_find(rig->memory, probe, LANDING);
    assert_ptr_equal(found ? found->address + found->size : probe, furthest);
    if (found) {
      assert_true(found->address <= probe);
      region_drop(found);
    }
  }
}

static void a_read_only_range_is_pinned_for_sending(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  rig->device.read_only = memory + MIB;
  add(rig, memory, 2 * MIB);
  assert_true(rig_reaches(rig, memory, 2 * MIB, REGION_PINNED));
  assert_null(memory_find(rig->memory, memory, LANDING));
  add(rig, memory, MIB);
  assert_true(rig_reaches(rig, memory, MIB, LANDING));
  assert_int_equal(rig->warnings, 0);
}

static void a_range_over_the_limit_of_the_device_is_split(void **state) {
  struct rig *rig = *state;
  rig->device.max_size = MIB + 100;
  rig_attach(rig, UNLIMITED);
  add(rig, memory + 5, 3 * MIB);
  assert_int_equal(rig_stats(rig).pinned_regions, 4);
  assert_int_equal(rig_stats(rig).pinned_bytes, 3 * MIB + pages_size());
  assert_true(rig_reaches(rig, memory + 5, MIB - 5, LANDING));
  assert_true(rig_reaches(rig, memory + MIB, MIB, LANDING));
  assert_true(rig_reaches(rig, memory + 2 * MIB, MIB, LANDING));
  assert_true(rig_reaches(rig, memory + 3 * MIB, 5, LANDING));
  drop(rig, memory + 5, 3 * MIB);
  assert_int_equal(rig_stats(rig).pinned_regions, 0);
}

static void a_refusal_midway_stages_the_whole_range(void **state) {
  struct rig *rig = *state;
  rig->device.max_size = MIB;
  rig_attach(rig, UNLIMITED);
  rig->device.limit = 2 * MIB;
  add(rig, memory, 3 * MIB);
  add(rig, memory, 4 * MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
  assert_null(memory_find(rig->memory, memory, 0));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "ibv_reg_mr on test0 failed for 1 MiB");
  assert_int_equal(rig->warnings, 1);
  drop(rig, memory, 3 * MIB);
}

static void a_range_leaves_the_room_set_aside(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 4 * MIB);
  memory_set_aside(rig->memory, 0, 2 * MIB);
  add(rig, memory, 3 * MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "2 MiB kept for queues");
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), memory_limit_fix());
  add(rig, memory, 2 * MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 2 * MIB);
}

static void ranges_leave_some_regions_to_the_van(void **state) {
  struct rig *rig = *state;
  rig->device.max_count = 8;
  rig_attach(rig, UNLIMITED);
  for (size_t i = 0; i < 10; i++)
    add(rig, memory + i, 1);
  assert_int_equal(rig_stats(rig).pinned_regions, 6);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "allows 8 regions");
}

static void pinned_pool_memory_is_not_pinned_again(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  char *address = rig_alloc(rig, MIB);
  add(rig, address + 1, 1000);
  assert_int_equal(rig_stats(rig).registrations, 1);
  drop(rig, address + 1, 1000);
  assert_true(rig_reaches(rig, address, MIB, LANDING));
}

static void what_is_not_memory_is_invalid(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  size_t page = pages_size();
  char *pages = NULL;
  assert_int_equal(pages_map_private(3 * page, &pages), 0);
  munmap(pages + page, page);
  assert_int_equal(memory_register(rig->memory, pages, 3 * page, &thread_error), PSLITE_INVALID);
  assert_mentions(pslite_last_error(), "not all of it is mapped");
  assert_int_equal(memory_deregister(rig->memory, pages, 3 * page, &thread_error), PSLITE_INVALID);
  munmap(pages, 3 * page);
  assert_int_equal(memory_register(rig->memory, NULL, 1, &thread_error), PSLITE_INVALID);
  assert_int_equal(memory_register(rig->memory, memory, SIZE_MAX, &thread_error), PSLITE_INVALID);
  assert_int_equal(memory_register(rig->memory, memory, PAGES_MAX_SIZE, &thread_error),
                   PSLITE_INVALID);
  assert_int_equal(rig->device.calls, 0);
}

static void memory_that_the_device_cannot_reach_is_staged(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  rig->device.refusal = EFAULT;
  add(rig, memory, MIB);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "EFAULT");
  assert_omits(rig_step(rig, PSLITE_STEP_STAGING), memory_limit_fix());
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(with_no_device_registering_is_only_recorded),
      RIG_TEST(a_range_registered_before_the_device_came_is_pinned_then),
      RIG_TEST(empty_ranges_never_reach_the_device),
      RIG_TEST(an_unaligned_range_is_found_to_the_byte),
      RIG_TEST(duplicates_are_pinned_once_and_nothing_is_cached),
      RIG_TEST(of_overlapping_ranges_the_furthest_is_found),
      RIG_TEST(a_read_only_range_is_pinned_for_sending),
      RIG_TEST(a_range_over_the_limit_of_the_device_is_split),
      RIG_TEST(a_refusal_midway_stages_the_whole_range),
      RIG_TEST(a_range_leaves_the_room_set_aside),
      RIG_TEST(ranges_leave_some_regions_to_the_van),
      RIG_TEST(pinned_pool_memory_is_not_pinned_again),
      RIG_TEST(what_is_not_memory_is_invalid),
      RIG_TEST(memory_that_the_device_cannot_reach_is_staged),
  };
  if (pages_map_private(4 * MIB, &memory) != 0)
    return 1;
  return cmocka_run_group_tests(tests, NULL, NULL);
}
