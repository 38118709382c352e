/* GPU memory that is registered with several devices, on the mock of CUDA. An argument names
 * another mock to load: that of HIP. */
#include "gpu/probe.h"
#include "memory/rig.h"

#include <dlfcn.h>
#include <errno.h>
#include <unistd.h>

#define SIZE (2 * MIB)

static struct device_buffer buffers[2];
static struct error error;
static uint64_t exported_offset; /* where an allocation begins in its dma-buf */

struct trial_counts {
  struct rig *rig;
  unsigned runs;
  unsigned with_second; /* the runs whose scratch buffer the second device had too */
};

static pslite_status count_trial(void *context, int device, struct span scratch,
                                 struct error *unused) {
  (void)device;
  (void)unused;
  struct trial_counts *counts = context;
  counts->runs++;
  counts->with_second += rig_is_registered(&counts->rig->second, scratch.region);
  return PSLITE_OK;
}

/* Returns NULL after a failure. */
static struct region *expose(struct trial_counts *counts, const struct device_buffer *buffer) {
  struct region *region = NULL;
  (void)memory_expose(counts->rig->memory, buffer, (struct span){buffer->base, SIZE, NULL},
                      &(struct direct_trial){count_trial, counts}, &region, &error);
  return region;
}

static void assert_in_both(struct rig *rig, struct region *region, bool by_dmabuf) {
  assert_non_null(region);
  assert_true(region_has(region, REGION_PINNED | REGION_WRITABLE));
  assert_int_equal(region->is_dmabuf, by_dmabuf);
  assert_true(!by_dmabuf || rig->device.dmabuf_offset == exported_offset);
  assert_true(!by_dmabuf || rig->second.dmabuf_offset == exported_offset);
  assert_true(rig_is_registered(&rig->device, region));
  assert_true(rig_is_registered(&rig->second, region));
  region_drop(region);
}

static void attach_both(struct rig *rig) {
  rig_attach(rig, UNLIMITED);
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_OK);
}

static void a_buffer_is_registered_once_with_each_device(void **state) {
  struct rig *rig = *state;
  struct trial_counts counts = {.rig = rig};
  attach_both(rig);
  for (int use = 0; use < 3; use++)
    assert_in_both(rig, expose(&counts, &buffers[0]), true);
  assert_int_equal(counts.with_second, 1);
  assert_int_equal(rig->second.calls, 2); /* for the trial, and for the buffer */
}

static void a_later_device_gets_the_buffers_in_use_and_its_own_trial(void **state) {
  struct rig *rig = *state;
  struct trial_counts counts = {.rig = rig};
  rig_attach(rig, UNLIMITED);
  struct region *in_transfer = expose(&counts, &buffers[0]);
  region_drop(expose(&counts, &buffers[1]));
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_OK);
  assert_int_equal(rig->second.calls, 1);
  assert_in_both(rig, in_transfer, true);
  assert_in_both(rig, expose(&counts, &buffers[1]), true);
  assert_int_equal(counts.runs, 2);
  assert_int_equal(counts.with_second, 1);
}

static void all_devices_use_peer_memory_if_one_lacks_dmabuf(void **state) {
  struct rig *rig = *state;
  struct trial_counts counts = {.rig = rig};
  rig->second.lacks_dmabuf = true;
  attach_both(rig);
  assert_in_both(rig, expose(&counts, &buffers[0]), false);
}

static void a_refusal_lasts_only_while_the_refusing_device_is_attached(void **state) {
  struct rig *rig = *state;
  struct trial_counts counts = {.rig = rig};
  attach_both(rig);
  rig->second.refusal = EFAULT;
  assert_null(expose(&counts, &buffers[0]));
  assert_mentions(error.text, "ibv_reg_mr on test1 failed");
  assert_int_equal(rig->device.count, 0);

  rig_detach_device(&rig->second);
  struct region *region = expose(&counts, &buffers[0]);
  assert_non_null(region);
  assert_true(rig_is_registered(&rig->device, region));
  region_drop(region);
}

static bool allocate_buffers(const char *mock) {
  static struct device_report report;
  if (!dlopen(mock, RTLD_NOW))
    return false;
  device_probe(&report);
  for (size_t i = 0; i < COUNT_OF(buffers); i++) {
    char *address = NULL;
    if (device_allocate(0, SIZE, &address, &error) != PSLITE_OK ||
        device_locate(address, SIZE, &buffers[i], &error) != PSLITE_OK)
      return false;
  }
  return true;
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(a_buffer_is_registered_once_with_each_device),
      RIG_TEST(a_later_device_gets_the_buffers_in_use_and_its_own_trial),
      RIG_TEST(all_devices_use_peer_memory_if_one_lacks_dmabuf),
      RIG_TEST(a_refusal_lasts_only_while_the_refusing_device_is_attached),
  };
  exported_offset = argc > 1 ? (uint64_t)getpagesize() : 0;
  if (!allocate_buffers(argc > 1 ? argv[1] : CUDA_MOCK))
    return 1;
  return cmocka_run_group_tests(tests, NULL, NULL);
}
