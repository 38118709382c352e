/* The pool with a device: what it pins under each limit, and how it steps down. */
#include "memory/pages.h"
#include "memory/rig.h"

#include <errno.h>
#include <sys/resource.h>

#define BOTH (REGION_SHARED | REGION_PINNED)

/* Takes pinned buffers for the library until there are no more, and returns their total. */
static size_t exhaust(struct rig *rig, size_t size) {
  size_t total = 0;
  for (struct buffer buffer; memory_try_pool_buffer(rig->memory, size, REGION_PINNED, &buffer);) {
    assert_true(region_has(buffer.region, BOTH | REGION_WRITABLE));
    total += buffer.capacity;
  }
  return total;
}

static void with_no_limit_only_the_library_stops_at_the_default_size(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  assert_int_equal(memory_pin_room(rig->memory), SIZE_MAX);
  assert_int_equal(rig->device.calls, 0);
  assert_int_equal(exhaust(rig, MIB), 256 * MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 256 * MIB);
  assert_in_range(rig_stats(rig).pinned_regions, 1, 8);
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, BOTH));
  assert_int_equal(rig->warnings, 0);
}

static void the_pool_takes_three_quarters_of_a_limit(void **state) {
  struct rig *rig = *state;
  const size_t limits[] = {8 * MIB, 16 * pages_size(), 64 * MIB};
  for (size_t i = 0; i < COUNT_OF(limits); i++) {
    rig_restart(rig);
    rig_attach(rig, limits[i]);
    assert_int_equal(memory_pin_room(rig->memory), limits[i]);
    assert_int_equal(exhaust(rig, pages_size()), limits[i] / 4 * 3);
    assert_int_equal(memory_pin_room(rig->memory), limits[i] / 4);
    assert_in_range(rig_stats(rig).pinned_regions, 1, limits[i] > 8 * MIB ? 4 : 1);
  }
  const char *message = rig_step(rig, PSLITE_STEP_SMALLER_POOL);
  assert_mentions(message, "pool is 6 MiB, not 256 MiB: RLIMIT_MEMLOCK is 8 MiB (soft and hard)");
  assert_mentions(message, memory_limit_fix());
  assert_int_equal(rig->warnings, 1);
}

static void the_warning_counts_both_slabs_of_the_van(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  struct region *slots = NULL, *transit = NULL;
  assert_int_equal(memory_make_private_slab(rig->memory, 0, 2 * MIB, &slots, &thread_error),
                   PSLITE_OK);
  assert_int_equal(memory_make_slab(rig->memory, 5 * MIB, REGION_PINNED, &transit, &thread_error),
                   PSLITE_OK);
  assert_mentions(rig_step(rig, PSLITE_STEP_SMALLER_POOL), "pool is 7 MiB");
  region_drop(slots);
  region_drop(transit);
}

static void room_is_left_for_the_van(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 10 * MIB);
  struct region *slots = NULL;
  assert_int_equal(memory_make_private_slab(rig->memory, 0, MIB, &slots, &thread_error), PSLITE_OK);
  assert_int_equal(slots->traits, REGION_PRIVATE | REGION_WRITABLE);
  memory_set_aside(rig->memory, 0, 2 * MIB);
  assert_int_equal(exhaust(rig, MIB), 5 * MIB);
  assert_mentions(rig_step(rig, PSLITE_STEP_SMALLER_POOL), "RLIMIT_MEMLOCK is 10 MiB");

  struct region *refused = NULL;
  assert_int_equal(memory_make_private_slab(rig->memory, 0, 5 * MIB, &refused, &thread_error),
                   PSLITE_UNAVAILABLE);
  assert_null(refused);
  assert_mentions(pslite_last_error(), "ibv_reg_mr on test0 failed for 5 MiB");
  assert_mentions(pslite_last_error(), "6 MiB pinned already");
  assert_mentions(pslite_last_error(), memory_limit_fix());
  rig_detach(rig);
  assert_null(region_registration(slots, 0));
  region_drop(slots);
}

static void a_limit_that_does_not_bind_is_found_by_trial(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 64 * KIB);
  rig->device.limit = UNLIMITED;
  assert_int_equal(memory_pin_room(rig->memory), SIZE_MAX);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
  assert_true(rig_reaches(rig, rig_alloc(rig, 16 * MIB), 16 * MIB, BOTH));
  assert_int_equal(rig->warnings, 0);
}

static void a_high_limit_is_not_tried_for_a_small_pool(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 16 * GIB);
  assert_int_equal(memory_pin_room(rig->memory), 16 * GIB);
  rig_alloc(rig, MIB);
  assert_int_equal(rig->device.calls, 1);
  assert_int_equal(rig->warnings, 0);
}

static void what_cannot_be_pinned_is_allocated_all_the_same(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  for (int i = 0; i < 3; i++) {
    char *address = rig_alloc(rig, 16 * MIB);
    assert_true(rig_reaches(rig, address, 16 * MIB, REGION_SHARED));
    assert_false(rig_reaches(rig, address, 1, REGION_PINNED));
  }
  assert_int_equal(rig->warnings, 1);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "RLIMIT_MEMLOCK is 8 MiB");
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), memory_limit_fix());
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, BOTH));
}

static void a_limit_of_zero_pins_nothing(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 0);
  assert_int_equal(memory_pin_room(rig->memory), 0);
  assert_int_equal(exhaust(rig, 1), 0);
  struct region *slab = NULL;
  assert_int_equal(memory_make_slab(rig->memory, MIB, REGION_PINNED, &slab, &thread_error),
                   PSLITE_UNAVAILABLE);
  assert_mentions(pslite_last_error(), "EPERM");
  assert_mentions(pslite_last_error(), memory_limit_fix());
  assert_true(rig_reaches(rig, rig_alloc(rig, 1), 1, REGION_SHARED));
}

static void the_pool_size_caps_what_is_pinned(void **state) {
  struct rig *rig = *state;
  rig->settings.pool_size = MIB;
  rig_restart(rig);
  rig_attach(rig, 8 * MIB);
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, BOTH));
  assert_false(rig_reaches(rig, rig_alloc(rig, 1), 1, REGION_PINNED));
  assert_int_equal(rig_stats(rig).pinned_bytes, MIB);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "PSLITE_POOL_SIZE is 1 MiB");
  assert_omits(rig_step(rig, PSLITE_STEP_STAGING), "MEMLOCK");
  assert_int_equal(rig->warnings, 1);
}

static void smaller_slabs_are_tried_when_the_estimate_is_wrong(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  rig->device.limit = 3 * MIB;
  assert_int_equal(exhaust(rig, 64 * KIB), 3 * MIB);
  assert_int_equal(rig_stats(rig).pinned_regions, 2);
  assert_mentions(rig_step(rig, PSLITE_STEP_SMALLER_POOL), "ENOMEM");
  assert_omits(rig_step(rig, PSLITE_STEP_SMALLER_POOL), memory_limit_fix());

  rig->device.limit = 11 * MIB;
  size_t calls = faults.calls;
  assert_int_equal(exhaust(rig, 64 * KIB), 0);
  assert_int_equal(faults.calls, calls);
  rig_idle(rig);
  assert_int_equal(exhaust(rig, 64 * KIB), 8 * MIB);
}

static void a_broken_device_is_not_asked_for_each_allocation(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  rig->device.refusal = EIO;
  assert_int_equal(exhaust(rig, 1), 0);
  for (int i = 0; i < 100; i++)
    rig_alloc(rig, 100);
  assert_int_equal(rig->device.calls, 1);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "EIO");
}

static void slabs_keep_within_the_limits_of_the_device(void **state) {
  struct rig *rig = *state;
  rig->device.max_size = MIB;
  rig->device.max_count = 8;
  rig_attach(rig, UNLIMITED);
  assert_false(rig_reaches(rig, rig_alloc(rig, 2 * MIB), 1, REGION_PINNED));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "max_mr_size");
  assert_int_equal(exhaust(rig, 64 * KIB), 6 * MIB);
  assert_int_equal(rig->device.calls, 6);
}

static void empty_slabs_make_way_for_a_larger_one(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 32 * MIB);
  assert_int_equal(memory_free(rig->memory, rig_alloc(rig, MIB), &thread_error), PSLITE_OK);
  assert_true(rig_reaches(rig, rig_alloc(rig, 20 * MIB), 20 * MIB, BOTH));
  assert_int_equal(rig_stats(rig).pinned_regions, 1);
}

static void a_slab_that_is_held_keeps_its_pinned_pages(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  char *address = rig_alloc(rig, 80 * MIB);
  struct region *slab = memory_find(rig->memory, address, BOTH);
  assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_OK);
  assert_int_equal(committed_size(slab->fd), slab->size);
  assert_true(memory_has_region(rig->memory, slab->id));
  assert_int_equal(rig_stats(rig).pinned_regions, 1);
  region_drop(slab);
  assert_int_equal(rig_stats(rig).pinned_regions, 0);
}

static void allocations_outlive_the_device(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  char *address = rig_alloc(rig, MIB);
  address[0] = 7;
  rig_detach(rig);
  assert_int_equal(exhaust(rig, 1), 0);
  assert_false(rig_reaches(rig, address, 1, REGION_PINNED));
  assert_true(rig_reaches(rig, address, MIB, REGION_SHARED));
  assert_int_equal(address[0], 7);
  rig_attach(rig, UNLIMITED);
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, BOTH));
}

static void attaching_raises_the_real_soft_limit(void **state) {
  faults.real_memlock = true;
  struct rlimit limit;
  assert_int_equal(getrlimit(RLIMIT_MEMLOCK, &limit), 0);
  assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, limit.rlim_max}), 0);
  char text[256];
  memory_describe_limit(text, sizeof text);
  assert_mentions(text, "RLIMIT_MEMLOCK is 0 B (soft");
  rig_attach(*state, UNLIMITED);
  assert_int_equal(getrlimit(RLIMIT_MEMLOCK, &limit), 0);
  assert_int_equal(limit.rlim_cur, limit.rlim_max);
}

static void what_others_have_pinned_is_taken_from_the_room(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  faults.process_status = "VmLck:\t    1024 kB\nVmPin:\t    4096 kB\nVmHWM:\t    9000 kB\n";
  assert_int_equal(memory_pin_room(rig->memory), 4 * MIB);
  assert_false(rig_reaches(rig, rig_alloc(rig, 4 * MIB), 1, REGION_PINNED));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "4 MiB pinned already");
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "the pool may take 3 MiB");
  faults.process_status = "VmPin:\t    9000 kB\n";
  assert_int_equal(memory_pin_room(rig->memory), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(with_no_limit_only_the_library_stops_at_the_default_size),
      RIG_TEST(the_pool_takes_three_quarters_of_a_limit),
      RIG_TEST(the_warning_counts_both_slabs_of_the_van),
      RIG_TEST(room_is_left_for_the_van),
      RIG_TEST(a_limit_that_does_not_bind_is_found_by_trial),
      RIG_TEST(a_high_limit_is_not_tried_for_a_small_pool),
      RIG_TEST(what_cannot_be_pinned_is_allocated_all_the_same),
      RIG_TEST(a_limit_of_zero_pins_nothing),
      RIG_TEST(the_pool_size_caps_what_is_pinned),
      RIG_TEST(smaller_slabs_are_tried_when_the_estimate_is_wrong),
      RIG_TEST(a_broken_device_is_not_asked_for_each_allocation),
      RIG_TEST(slabs_keep_within_the_limits_of_the_device),
      RIG_TEST(empty_slabs_make_way_for_a_larger_one),
      RIG_TEST(a_slab_that_is_held_keeps_its_pinned_pages),
      RIG_TEST(allocations_outlive_the_device),
      RIG_TEST(attaching_raises_the_real_soft_limit),
      RIG_TEST(what_others_have_pinned_is_taken_from_the_room),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
