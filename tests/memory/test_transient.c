/* When memory that is not registered may be pinned for one transfer. */
#include "base/forking.h"
#include "memory/pages.h"
#include "memory/rig.h"
#include "memory/transient.h"

#include <errno.h>

#define SIZE (4 * MAX_TRANSIENT_SIZE)

static char *heap;

static struct rig *start(void **state, size_t limit) {
  struct rig *rig = *state;
  rig->settings.transient_pins = TRANSIENT_PINS_ALWAYS;
  rig_restart(rig);
  rig_attach(rig, limit);
  return rig;
}

/* Returns the size of the piece that `*piece` holds afterwards. */
static size_t pin(struct rig *rig, char *address, size_t size, struct region **piece) {
  struct region *region = memory_pin_transient(rig->memory, address, size, 0, piece);
  if (!region)
    return 0;
  assert_true(rig_is_registered(&rig->device, region));
  region_drop(region);
  return (*piece)->size;
}

static bool pins(struct rig *rig, char *address) {
  struct region *piece = NULL;
  size_t size = pin(rig, address, MIN_TRANSIENT_SIZE, &piece);
  memory_drop_transient(&piece);
  return size > 0;
}

static void a_buffer_is_pinned_piece_by_piece_and_only_for_its_own_transfer(void **state) {
  struct rig *rig = start(state, UNLIMITED);
  struct region *piece = NULL;
  assert_int_equal(pin(rig, heap + 1, MIN_TRANSIENT_SIZE - 1, &piece), 0);
  assert_int_equal(pin(rig, heap + 1, SIZE - 1, &piece), MAX_TRANSIENT_SIZE);
  assert_ptr_equal(piece->address, heap + 1);
  assert_null(memory_find(rig->memory, heap + 1, 0));
  size_t calls = rig->device.calls;
  pin(rig, heap + MAX_TRANSIENT_SIZE, 1, &piece);
  assert_int_equal(rig->device.calls, calls);
  assert_int_equal(pin(rig, heap + MAX_TRANSIENT_SIZE + 1, MAX_TRANSIENT_SIZE + 1, &piece),
                   MAX_TRANSIENT_SIZE / 2);
  assert_int_equal(rig_stats(rig).pinned_regions, 1);
  memory_drop_transient(&piece);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
}

static void the_pieces_of_all_devices_take_an_eighth_of_the_budget(void **state) {
  struct rig *rig = start(state, 16 * (MAX_TRANSIENT_SIZE + MIB));
  struct error error;
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_OK);
  struct region *piece = NULL;
  assert_int_equal(pin(rig, heap, SIZE, &piece), MAX_TRANSIENT_SIZE);
  assert_false(pins(rig, heap + SIZE / 2));
  memory_drop_transient(&piece);
  assert_true(pins(rig, heap + SIZE / 2));
}

static void a_refusal_is_quiet_and_is_not_repeated_at_once(void **state) {
  struct rig *rig = start(state, UNLIMITED);
  assert_true(pins(rig, heap));
  rig->device.refusal = EFAULT;
  size_t calls = rig->device.calls;
  assert_false(pins(rig, heap) || pins(rig, heap));
  assert_int_equal(rig->device.calls, calls + 1);
  assert_int_equal(rig_stats(rig).pinned_bytes, 0);
  assert_int_equal(rig->warnings, 0);
}

static void nothing_is_pinned_that_a_forked_child_would_lack(void **state) {
  struct rig *rig = start(state, UNLIMITED);
  assert_true(pins(rig, heap));
  struct error error;
  rig->second.hides_from_children = true;
  assert_int_equal(rig_attach_device(&rig->second, &error), PSLITE_OK);
  assert_false(pins(rig, heap));
}

static void a_slab_is_never_pinned_in_part(void **state) {
  struct rig *rig = start(state, UNLIMITED);
  rig->device.refusal = ENOMEM;
  char *unpinned = rig_alloc(rig, MIN_TRANSIENT_SIZE);
  rig->device.refusal = 0;
  assert_false(pins(rig, unpinned));
  assert_true(pins(rig, heap));
}

static void the_setting_turns_it_off(void **state) {
  struct rig *rig = *state;
  rig->settings.transient_pins = TRANSIENT_PINS_OFF;
  rig_restart(rig);
  rig_attach(rig, UNLIMITED);
  assert_false(pins(rig, heap));
}

int main(void) {
  if (!forking_copies_pinned_pages())
    return 77;
  const struct CMUnitTest tests[] = {
      RIG_TEST(a_buffer_is_pinned_piece_by_piece_and_only_for_its_own_transfer),
      RIG_TEST(the_pieces_of_all_devices_take_an_eighth_of_the_budget),
      RIG_TEST(a_refusal_is_quiet_and_is_not_repeated_at_once),
      RIG_TEST(nothing_is_pinned_that_a_forked_child_would_lack),
      RIG_TEST(a_slab_is_never_pinned_in_part),
      RIG_TEST(the_setting_turns_it_off)};
  return pages_map_private(SIZE, &heap) ? 1 : cmocka_run_group_tests(tests, NULL, NULL);
}
