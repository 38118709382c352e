#include "memory/arena.h"
#include "memory/rig.h"

#include <errno.h>
#include <string.h>

static struct arena open_arena(struct rig *rig, size_t offset, size_t size) {
  struct region *slab = NULL;
  assert_int_equal(
      memory_make_slab(rig->memory, offset + size, REGION_SHARED, &slab, &thread_error), PSLITE_OK);
  struct arena arena;
  assert_int_equal(arena_init(&arena, slab, offset, size, &thread_error), PSLITE_OK);
  return arena;
}

static void close_arena(struct arena *arena) {
  region_drop(arena->region);
  arena_destroy(arena);
  arena_destroy(arena);
}

static size_t first_fit(const bool *taken, size_t total, size_t count) {
  size_t run = 0;
  for (size_t i = 0; i < total; i++) {
    run = taken[i] ? 0 : run + 1;
    if (run == count)
      return i + 1 - count;
  }
  return SIZE_MAX;
}

enum { MAX_CHUNKS = 700, RUNS = 48 };

static void compare_with_model(struct rig *rig, uint64_t seed, size_t total) {
  struct arena arena = open_arena(rig, 3 * CHUNK_SIZE, total * CHUNK_SIZE);
  bool taken[MAX_CHUNKS] = {0};
  struct span runs[RUNS] = {0};
  size_t used = 0;
  for (int step = 0; step < 20000; step++) {
    struct span *run = &runs[next_random(&seed) % RUNS];
    bool giving = run->address;
    if (!giving)
      run->size = 1 + next_random(&seed) % (CHUNK_SIZE << next_random(&seed) % 9);
    size_t count = round_up(run->size, CHUNK_SIZE) / CHUNK_SIZE;
    if (giving) {
      memset(&taken[(size_t)(run->address - arena.base) / CHUNK_SIZE], false, count);
      arena_give(&arena, run->address, run->size);
      run->address = NULL;
      used -= count;
    } else {
      size_t start = first_fit(taken, total, count);
      run->address = arena_take(&arena, run->size);
      assert_ptr_equal(run->address, start == SIZE_MAX ? NULL : arena.base + start * CHUNK_SIZE);
      if (start != SIZE_MAX) {
        memset(&taken[start], true, count);
        used += count;
      }
    }
    assert_int_equal(arena.used, used * CHUNK_SIZE);
  }
  close_arena(&arena);
}

static void random_runs_agree_with_a_first_fit_model(void **state) {
  const size_t totals[] = {1, 2, 63, 64, 65, 128, 333, MAX_CHUNKS};
  for (size_t i = 0; i < COUNT_OF(totals); i++)
    compare_with_model(*state, i + 1, totals[i]);
}

static void sizes_that_can_never_fit_are_refused(void **state) {
  struct arena arena = open_arena(*state, 0, MIB);
  assert_null(arena_take(&arena, MIB + 1));
  assert_null(arena_take(&arena, SIZE_MAX));
  assert_ptr_equal(arena_take(&arena, MIB), arena.base);
  close_arena(&arena);
}

static void pages_are_committed_as_runs_are_taken(void **state) {
  struct arena arena = open_arena(*state, 32 * MIB, 64 * MIB);
  assert_int_equal(committed_size(arena.region->fd), 0);
  faults.interruptions = 3;
  char *run = arena_take(&arena, 5 * MIB);
  assert_non_null(run);
  size_t committed = committed_size(arena.region->fd);
  assert_in_range(committed, 5 * MIB, 8 * MIB);
  memset(run, 1, 5 * MIB);
  assert_int_equal(committed_size(arena.region->fd), committed);

  faults.fallocate_error = ENOSPC;
  assert_null(arena_take(&arena, MIB));
  arena_give(&arena, run, 5 * MIB);
  assert_ptr_equal(arena_take(&arena, MIB), run);
  close_arena(&arena);
}

static void runs_given_in_quarantine_wait_for_its_end(void **state) {
  struct arena arena = open_arena(*state, 0, 2 * CHUNK_SIZE);
  char *first = arena_take(&arena, 1);
  region_quarantine(arena.region);
  region_quarantine(arena.region);
  arena_give(&arena, first, 1);
  assert_ptr_equal(arena_take(&arena, 1), first + CHUNK_SIZE);
  region_end_quarantine(arena.region);
  assert_null(arena_take(&arena, 1));
  region_end_quarantine(arena.region);
  assert_ptr_equal(arena_take(&arena, 1), first);
  assert_null(arena_take(&arena, 1));
  close_arena(&arena);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(random_runs_agree_with_a_first_fit_model),
      RIG_TEST(sizes_that_can_never_fit_are_refused),
      RIG_TEST(pages_are_committed_as_runs_are_taken),
      RIG_TEST(runs_given_in_quarantine_wait_for_its_end),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
