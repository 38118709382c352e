/* Memory that is registered with two or three devices. */
#include "memory/pages.h"
#include "memory/rig.h"

#include <errno.h>

static char *own; /* 4 MiB of the caller's memory, page-aligned */
static struct error error;

static void attach(struct device *device) {
  if (rig_attach_device(device, &error) != PSLITE_OK)
    fail_msg("%s", error.text);
}

static void attach_all(struct rig *rig, size_t limit) {
  rig_attach(rig, limit);
  attach(&rig->second);
  attach(&rig->third);
}

static void register_own(struct rig *rig, size_t offset, size_t size) {
  assert_int_equal(memory_register(rig->memory, own + offset, size, &error), PSLITE_OK);
}

static bool is_in_every_domain(struct rig *rig, const struct region *region) {
  const struct device *devices[] = {&rig->device, &rig->second, &rig->third};
  for (size_t i = 0; i < COUNT_OF(devices); i++)
    if (devices[i]->attached && !rig_is_registered(devices[i], region))
      return false;
  return true;
}

static void assert_pinned(struct rig *rig, const void *address) {
  struct region *region = memory_find(rig->memory, address, REGION_PINNED);
  assert_non_null(region);
  assert_true(is_in_every_domain(rig, region));
  region_drop(region);
}

static size_t exhaust_pool(struct rig *rig) {
  size_t total = 0;
  for (struct buffer buffer; memory_try_pool_buffer(rig->memory, MIB, REGION_PINNED, &buffer);) {
    assert_true(is_in_every_domain(rig, buffer.region));
    total += buffer.capacity;
  }
  return total;
}

static void every_device_registers_slabs_and_ranges(void **state) {
  struct rig *rig = *state;
  attach_all(rig, UNLIMITED);
  assert_pinned(rig, rig_alloc(rig, MIB));
  register_own(rig, 0, MIB);
  assert_pinned(rig, own);
  assert_int_equal(rig_stats(rig).pinned_bytes, 3 * (8 * MIB + MIB));
  assert_int_equal(memory_deregister(rig->memory, own, MIB, &error), PSLITE_OK);
  assert_int_equal(rig_stats(rig).pinned_regions, 3);
  assert_int_equal(rig->warnings, 0);
}

static void a_later_device_registers_what_is_pinned(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  char *allocated = rig_alloc(rig, MIB);
  struct region *transit = NULL;
  assert_int_equal(memory_make_slab(rig->memory, MIB, REGION_PINNED, &transit, &error), PSLITE_OK);
  register_own(rig, 0, MIB);
  register_own(rig, MIB, MIB);
  struct region *in_transfer = memory_find(rig->memory, own + MIB, REGION_PINNED);
  assert_int_equal(memory_deregister(rig->memory, own + MIB, MIB, &error), PSLITE_OK);

  attach(&rig->second);
  assert_pinned(rig, allocated);
  assert_pinned(rig, own);
  assert_true(is_in_every_domain(rig, transit));
  assert_true(is_in_every_domain(rig, in_transfer));
  assert_int_equal(rig->device.calls, 4);
  region_drop(transit);
  region_drop(in_transfer);
  assert_int_equal(rig_stats(rig).pinned_regions, 4);
}

static void detaching_one_device_leaves_the_others(void **state) {
  struct rig *rig = *state;
  attach_all(rig, UNLIMITED);
  char *allocated = rig_alloc(rig, MIB);
  rig_detach_device(&rig->device);
  assert_pinned(rig, allocated);
  register_own(rig, 0, MIB);
  assert_pinned(rig, own);
  assert_int_equal(rig_stats(rig).pinned_regions, 4);

  attach(&rig->device);
  assert_pinned(rig, own);
  rig_detach_device(&rig->third);
  rig_detach_device(&rig->second);
  assert_pinned(rig, allocated);
  rig_detach_device(&rig->device);
  assert_null(memory_find(rig->memory, allocated, REGION_PINNED));
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
}

static void a_device_that_refuses_any_region_is_not_attached(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  attach(&rig->second);
  char *allocated = rig_alloc(rig, MIB);
  register_own(rig, 0, MIB);
  register_own(rig, MIB, MIB);
  for (size_t call = 1; call <= 3; call++) {
    rig->third.failing_call = rig->third.calls + call;
    assert_int_equal(rig_attach_device(&rig->third, &error), PSLITE_UNAVAILABLE);
    assert_mentions(error.text, "ibv_reg_mr on test2 failed");
    assert_mentions(error.text, "EIO");
    assert_int_equal(rig->third.count, 0);
    assert_int_equal(rig_stats(rig).pinned_regions, 6);
    assert_pinned(rig, allocated);
  }
  register_own(rig, 2 * MIB, MIB);
  assert_int_equal(rig->third.count, 0);
  attach(&rig->third);
  assert_int_equal(rig->third.count, 4);
}

static void a_device_without_room_is_not_asked(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 8 * MIB);
  assert_int_equal(exhaust_pool(rig), 6 * MIB);
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_UNAVAILABLE);
  assert_mentions(error.text, "test1 has no room for 6 MiB");
  assert_mentions(error.text, memory_limit_fix());

  register_own(rig, 0, 1);
  rig->second.max_count = 1;
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_UNAVAILABLE);
  assert_mentions(error.text, "allows 1 regions (max_mr), and this node has 2");
  assert_int_equal(rig->second.calls, 0);
}

static void a_refusal_by_one_device_leaves_a_range_in_none(void **state) {
  struct rig *rig = *state;
  attach_all(rig, UNLIMITED);
  rig->third.refusal = EIO;
  register_own(rig, 0, MIB);
  assert_null(memory_find(rig->memory, own, 0));
  assert_null(memory_find(rig->memory, rig_alloc(rig, MIB), REGION_PINNED));
  assert_int_equal(rig_stats(rig).pinned_regions, 0);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "ibv_reg_mr on test2 failed for 1 MiB");

  rig_detach_device(&rig->third);
  memory_pin_existing(rig->memory);
  assert_pinned(rig, own);
}

/* The device would keep the private pages after the slab had mapped the shared ones again. */
static void a_slab_is_not_registered_while_it_has_detached_pages(void **state) {
  struct rig *rig = *state;
  char *lent = rig_alloc(rig, MIB), *kept = rig_alloc(rig, MIB);
  struct region *slab = memory_find(rig->memory, lent, REGION_SHARED);
  assert_int_equal(region_detach(slab, lent, MIB), 0);
  rig_attach(rig, UNLIMITED);
  memory_pin_existing(rig->memory);
  assert_false(region_has(slab, REGION_PINNED));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "a cancelled request");
  assert_int_equal(memory_register(rig->memory, lent, MIB, &error), PSLITE_OK);
  assert_false(rig_reaches(rig, lent, MIB, REGION_PINNED));
  assert_int_equal(memory_deregister(rig->memory, lent, MIB, &error), PSLITE_OK);

  assert_int_equal(memory_free(rig->memory, lent, &error), PSLITE_OK);
  memory_pin_existing(rig->memory);
  assert_pinned(rig, kept);

  assert_int_equal(region_detach(slab, kept, MIB), 0);
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_UNAVAILABLE);
  region_drop(slab);
}

static void a_range_is_read_only_everywhere_if_one_device_cannot_write_it(void **state) {
  struct rig *rig = *state;
  attach_all(rig, UNLIMITED);
  rig->second.read_only = own;
  register_own(rig, 0, MIB);
  assert_pinned(rig, own);
  assert_null(memory_find(rig->memory, own, REGION_WRITABLE));
  assert_int_equal(rig_stats(rig).pinned_regions, 3);
}

static void one_budget_covers_all_devices(void **state) {
  struct rig *rig = *state;
  attach_all(rig, 24 * MIB);
  assert_int_equal(memory_pool_capacity(rig->memory), 6 * MIB);
  assert_int_equal(exhaust_pool(rig), 6 * MIB);
  assert_int_equal(memory_pin_room(rig->memory), 6 * MIB);
  register_own(rig, 0, 3 * MIB);
  assert_null(memory_find(rig->memory, own, 0));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "has no room for 3 MiB");
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "once for each of 3 devices");
  register_own(rig, 0, 2 * MIB);
  assert_pinned(rig, own);
}

static void the_limit_is_blamed_when_only_the_last_device_passes_it(void **state) {
  struct rig *rig = *state;
  attach_all(rig, 8 * MIB);
  struct region *slab = NULL;
  assert_int_equal(memory_make_slab(rig->memory, 3 * MIB, REGION_PINNED, &slab, &error),
                   PSLITE_UNAVAILABLE);
  assert_mentions(error.text, "ibv_reg_mr on test2 failed for 3 MiB");
  assert_mentions(error.text, "once for each of 3 devices");
  assert_mentions(error.text, memory_limit_fix());
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
}

static void what_each_device_sets_aside_adds_up_until_it_is_detached(void **state) {
  struct rig *rig = *state;
  attach_all(rig, 32 * MIB);
  memory_set_aside(rig->memory, rig->second.domain, 8 * MIB);
  memory_set_aside(rig->memory, rig->third.domain, 8 * MIB);
  assert_int_equal(memory_pool_capacity(rig->memory), 4 * MIB);
  rig_detach_device(&rig->third);
  assert_int_equal(memory_pool_capacity(rig->memory), 9 * MIB);
  attach(&rig->third);
  assert_int_equal(memory_pool_capacity(rig->memory), 6 * MIB);
}

static void a_private_slab_is_registered_and_charged_once(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, 32 * MIB);
  attach(&rig->second);
  struct region *slots = NULL;
  assert_int_equal(
      memory_make_private_slab(rig->memory, rig->second.domain, 6 * MIB, &slots, &error),
      PSLITE_OK);
  attach(&rig->third);
  assert_true(rig_is_registered(&rig->second, slots));
  assert_false(region_has(slots, REGION_PINNED));
  assert_int_equal(rig_stats(rig).pinned_bytes, 6 * MIB);
  assert_int_equal(exhaust_pool(rig), 6 * MIB);
  assert_int_equal(rig_stats(rig).pinned_bytes, 24 * MIB);
  region_drop(slots);
}

static void regions_keep_within_the_limits_of_every_device(void **state) {
  struct rig *rig = *state;
  rig->second.max_size = MIB;
  rig->third.max_count = 8;
  attach_all(rig, UNLIMITED);
  register_own(rig, 0, 4 * MIB);
  assert_pinned(rig, own + 3 * MIB);
  assert_int_equal(rig->device.count, 4);
  assert_int_equal(exhaust_pool(rig), 2 * MIB);
  rig_alloc(rig, MIB);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "test2 has too few regions left");
}

static void the_number_of_domains_is_limited(void **state) {
  struct rig *rig = *state;
  for (int i = 0; i < MAX_DOMAINS; i++)
    attach(&rig->device);
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_UNAVAILABLE);
  assert_mentions(error.text, "at most 16 devices");
  for (unsigned domain = 0; domain < rig->device.domain; domain++)
    memory_detach(rig->memory, domain);
}

struct churn {
  struct rig *rig;
  atomic_bool stops;
  atomic_size_t rounds, misses;
};

static void *register_and_use(void *context) {
  struct churn *churn = context;
  struct memory *memory = churn->rig->memory;
  struct error ignored = {0};
  for (; !churn->stops; churn->rounds++) {
    (void)memory_register(memory, own, MIB, &ignored);
    struct region *region = memory_find(memory, own, REGION_PINNED);
    (void)memory_deregister(memory, own, MIB, &ignored);
    churn->misses += !region || !rig_is_registered(&churn->rig->device, region);
    if (region)
      region_drop(region);
  }
  return NULL;
}

static void a_device_comes_and_goes_while_another_is_in_use(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  struct churn churn = {.rig = rig};
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, register_and_use, &churn), 0);
  size_t lacking = 0;
  for (int round = 0; round < 500 || churn.rounds < 500; round++) {
    attach(&rig->second);
    struct region *region = memory_find(rig->memory, own, REGION_PINNED);
    if (region) {
      lacking += !is_in_every_domain(rig, region);
      region_drop(region);
    }
    rig_detach_device(&rig->second);
  }
  churn.stops = true;
  pthread_join(thread, NULL);
  assert_int_equal(lacking + churn.misses, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(every_device_registers_slabs_and_ranges),
      RIG_TEST(a_later_device_registers_what_is_pinned),
      RIG_TEST(detaching_one_device_leaves_the_others),
      RIG_TEST(a_device_that_refuses_any_region_is_not_attached),
      RIG_TEST(a_device_without_room_is_not_asked),
      RIG_TEST(a_refusal_by_one_device_leaves_a_range_in_none),
      RIG_TEST(a_slab_is_not_registered_while_it_has_detached_pages),
      RIG_TEST(a_range_is_read_only_everywhere_if_one_device_cannot_write_it),
      RIG_TEST(one_budget_covers_all_devices),
      RIG_TEST(the_limit_is_blamed_when_only_the_last_device_passes_it),
      RIG_TEST(what_each_device_sets_aside_adds_up_until_it_is_detached),
      RIG_TEST(a_private_slab_is_registered_and_charged_once),
      RIG_TEST(regions_keep_within_the_limits_of_every_device),
      RIG_TEST(the_number_of_domains_is_limited),
      RIG_TEST(a_device_comes_and_goes_while_another_is_in_use),
  };
  if (pages_map_private(4 * MIB, &own) != 0)
    return 1;
  return cmocka_run_group_tests(tests, NULL, NULL);
}
