/* Threads make every call at random. Each stamps what it holds, and must find the stamps intact. */
#include "memory/rig.h"

enum { THREADS = 4, SLOTS = 12, STEPS = 6000, STAMP_STRIDE = 4096 };

enum kind { ALLOCATED, REGISTERED, POOLED, PLAIN, GIVEN, KIND_COUNT };

struct slot {
  enum kind kind;
  struct buffer buffer;
  char *address; /* NULL: empty */
  size_t size;
  char stamp;
};

struct actor {
  pthread_t thread;
  struct memory *memory;
  uint64_t seed;
  struct slot slots[SLOTS];
  size_t errors;
};

static void expect(struct actor *actor, bool condition) {
  actor->errors += !condition;
}

static void acquire(struct actor *actor, struct slot *slot) {
  struct memory *memory = actor->memory;
  void *address = NULL;
  if (slot->kind == ALLOCATED) {
    expect(actor, memory_alloc(memory, slot->size, &address, &thread_error) == PSLITE_OK);
    slot->address = address;
    return;
  }
  unsigned traits = next_random(&actor->seed) % 2 ? REGION_SHARED : REGION_PINNED;
  bool pooled = slot->kind == POOLED || (slot->kind == GIVEN && traits == REGION_SHARED);
  if (!pooled || !memory_try_pool_buffer(memory, slot->size, traits, &slot->buffer))
    expect(actor, memory_get_buffer(memory, slot->size, &slot->buffer, &thread_error) == PSLITE_OK);
  slot->address = slot->buffer.address;
  if (slot->kind == GIVEN)
    expect(actor, memory_give_buffer(memory, &slot->buffer, &thread_error) == PSLITE_OK);
  if (slot->kind == REGISTERED)
    expect(actor, memory_register(memory, slot->address, slot->size, &thread_error) == PSLITE_OK);
}

static void fill(struct actor *actor, struct slot *slot) {
  slot->kind = next_random(&actor->seed) % KIND_COUNT;
  slot->size = 1 + next_random(&actor->seed) % (64U << next_random(&actor->seed) % 17);
  slot->stamp = (char)next_random(&actor->seed);
  acquire(actor, slot);
  for (size_t i = 0; slot->address && i < slot->size; i += STAMP_STRIDE)
    slot->address[i] = slot->stamp;
}

static void empty(struct actor *actor, struct slot *slot) {
  if (!slot->address)
    return;
  for (size_t i = 0; i < slot->size; i += STAMP_STRIDE)
    expect(actor, slot->address[i] == slot->stamp);
  struct region *region = memory_find(actor->memory, slot->address + slot->size - 1, 0);
  expect(actor, region || slot->kind != ALLOCATED);
  bool quarantine = region && next_random(&actor->seed) % 16 == 0;
  if (quarantine)
    region_quarantine(region);
  if (slot->kind == REGISTERED)
    expect(actor,
           memory_deregister(actor->memory, slot->address, slot->size, &thread_error) == PSLITE_OK);
  if (slot->kind == ALLOCATED || slot->kind == GIVEN)
    expect(actor, memory_free(actor->memory, slot->address, &thread_error) == PSLITE_OK);
  if (quarantine) {
    expect(actor, slot->address[0] == slot->stamp || slot->kind != ALLOCATED);
    region_end_quarantine(region);
  }
  if (region)
    region_drop(region);
  memory_put_buffer(actor->memory, &slot->buffer);
  slot->address = NULL;
}

static void *act(void *context) {
  struct actor *actor = context;
  for (int step = 0; step < STEPS; step++) {
    struct slot *slot = &actor->slots[next_random(&actor->seed) % SLOTS];
    if (slot->address)
      empty(actor, slot);
    else
      fill(actor, slot);
    if (step % 50 == 0) {
      pslite_stats stats;
      memory_get_stats(actor->memory, &stats);
      memory_trim(actor->memory);
    }
  }
  for (size_t i = 0; i < SLOTS; i++)
    empty(actor, &actor->slots[i]);
  return NULL;
}

static void threads_never_share_or_lose_a_byte(void **state) {
  struct rig *rig = *state;
  const size_t limits[] = {0, 8 * MIB, 32 * MIB, UNLIMITED}; /* 0: no device */
  for (size_t round = 0; round < COUNT_OF(limits); round++) {
    rig_restart(rig);
    if (limits[round])
      rig_attach(rig, limits[round]);
    struct actor actors[THREADS];
    for (size_t i = 0; i < THREADS; i++) {
      actors[i] = (struct actor){.memory = rig->memory, .seed = round * THREADS + i};
      assert_int_equal(pthread_create(&actors[i].thread, NULL, act, &actors[i]), 0);
    }
    size_t errors = 0;
    for (size_t i = 0; i < THREADS; i++) {
      pthread_join(actors[i].thread, NULL);
      errors += actors[i].errors;
    }
    assert_int_equal(errors, 0);
    assert_int_equal(rig_stats(rig).held_bytes, 0);
    assert_in_range(count_slab_mappings(), 0, 12);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {RIG_TEST(threads_never_share_or_lose_a_byte)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
