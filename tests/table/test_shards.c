/* A store's shard operations, between which it serves pushes and rounds. No job runs. */
#include "reduce/numbers.h"
#include "support/harness.h"
#include "table/store_drop.h"
#include "table/store_import.h"
#include "table/store_round.h"

#include <sys/mman.h>
#include <unistd.h>

/* More than one step of a drop handles, and than one step of filling an index. */
enum { KEY_COUNT = 60000, SHARD_COUNT = 64, MOST_KEYS = 300, MOST_LENGTH = 3 };

/* A store, and what it should hold. Each number of a key has the same value. */
struct model {
  struct store store;
  struct value_loss loss;
  bool is_ragged;
  uint64_t random;
  bool has_shard[SHARD_COUNT];
  struct shard_set chosen;
  bool exists[KEY_COUNT], is_in_round[KEY_COUNT];
  float values[KEY_COUNT], sums[KEY_COUNT];
};

static struct model *open_model(bool is_ragged) {
  struct model *model = test_memory(sizeof *model);
  store_init(&model->store, loops_available(0), PSLITE_FLOAT32, PSLITE_ADD, &model->loss);
  model->is_ragged = is_ragged;
  model->random = test_seed();
  for (size_t shard = 0; shard < SHARD_COUNT; shard++)
    model->has_shard[shard] = shard % 4 != 1;
  model->chosen = (struct shard_set){SHARD_COUNT, model->has_shard};
  return model;
}

static size_t length_of(const struct model *model, uint64_t key) {
  return model->is_ragged ? 1 + key % MOST_LENGTH : 1;
}

static void push(struct model *model, const uint64_t *keys, size_t count, bool is_for_round) {
  struct store *store = &model->store;
  uint64_t lengths[MOST_KEYS];
  float values[MOST_KEYS * MOST_LENGTH], *value = values;
  for (size_t i = 0; i < count; i++) {
    float number = (float)(1 + next_random(&model->random) % 9);
    lengths[i] = length_of(model, keys[i]) * sizeof(float);
    for (size_t j = 0; j < length_of(model, keys[i]); j++)
      *value++ = number;
    (is_for_round ? model->sums : model->values)[keys[i]] += number;
    (is_for_round ? model->is_in_round : model->exists)[keys[i]] = true;
  }
  pslite_request request = {.operation = PSLITE_PUSH,
                            .keys = keys,
                            .key_count = count,
                            .lengths = lengths,
                            .values_size = (size_t)(value - values) * sizeof(float)};
  struct error error;
  struct progress progress = {0};
  assert_ok(store_select(store, &request, is_for_round ? SELECT_FOR_ROUND : 0, &store->selection,
                         &error));
  if (is_for_round) {
    assert_ok(store_add_to_round(store, &store->selection, &error));
    store_sum(store, &store->selection, &progress, values, request.values_size);
  } else {
    store_apply(store, &store->selection, false, &progress, values, request.values_size);
  }
}

/* Pushes the even keys below `end`. They are sorted if `step` is 1. */
static void fill(struct model *model, uint64_t end, uint64_t step) {
  uint64_t keys[MOST_KEYS];
  for (size_t done = 0; done < end / 2; done += MOST_KEYS) {
    for (size_t i = 0; i < MOST_KEYS; i++)
      keys[i] = 2 * (done + i) * step % end;
    push(model, keys, MOST_KEYS, false);
  }
}

/* Pushes keys that follow each other, but none of the chosen shards. With a `stride` of 2, they are
 * keys that `fill` has pushed. */
static void push_others(struct model *model, uint64_t stride, bool is_for_round) {
  uint64_t keys[MOST_KEYS], key = next_random(&model->random) % (KEY_COUNT / 2) * 2;
  size_t count = 0;
  for (; count < MOST_KEYS && key < KEY_COUNT; key += stride)
    if (!shard_set_has_key(&model->chosen, key))
      keys[count++] = key;
  if (count)
    push(model, keys, count, is_for_round);
}

static void end_round(struct model *model, enum round_outcome outcome) {
  struct error error;
  if (outcome == ROUND_BY_RULE)
    assert_ok(store_list_round(&model->store, &error));
  store_end_round(&model->store, outcome);
  for (size_t key = 0; key < KEY_COUNT; key++) {
    if (outcome == ROUND_BY_RULE) {
      model->values[key] += model->sums[key];
      model->exists[key] |= model->is_in_round[key];
    }
    model->sums[key] = 0;
    model->is_in_round[key] = false;
  }
}

static void forget_chosen(struct model *model) {
  for (size_t key = 0; key < KEY_COUNT; key++)
    if (shard_set_has_key(&model->chosen, key)) {
      model->exists[key] = false;
      model->values[key] = 0;
    }
}

static void assert_holds(struct store *store, const struct model *model) {
  size_t count = 0;
  for (uint64_t key = 0; key < KEY_COUNT; key++) {
    struct error error;
    pslite_request pull = {.operation = PSLITE_PULL, .keys = &key, .key_count = 1};
    assert_ok(store_select(store, &pull, 0, &store->selection, &error));
    uint32_t position = store->selection.runs->position;
    assert_true((position != ABSENT) == model->exists[key]);
    if (position == ABSENT)
      continue;
    count++;
    const float *numbers = store_address(store, &store->values, position);
    assert_int_equal(table_length(&store->table, position), length_of(model, key));
    assert_true(numbers[0] == model->values[key] &&
                numbers[length_of(model, key) - 1] == model->values[key]);
  }
  assert_int_equal(store->table.count, count);
}

static void drop_under_load(bool is_ragged, uint64_t order, uint64_t stride,
                            enum round_outcome outcome, int steps_of_round) {
  struct model *model = open_model(is_ragged);
  fill(model, KEY_COUNT, order);
  push_others(model, stride, true);
  store_begin_drop(&model->store, &model->chosen);
  int steps = 0;
  while (store_drop_step(&model->store)) {
    push_others(model, stride, false);
    push_others(model, stride, true);
    if (++steps % steps_of_round == 0)
      end_round(model, outcome);
  }
  assert_true(steps > 2);
  end_round(model, outcome);
  forget_chosen(model);
  fill(model, KEY_COUNT / 4, 1);
  push_others(model, 1, true);
  end_round(model, ROUND_BY_RULE);
  assert_holds(&model->store, model);
  store_destroy(&model->store);
}

static void pushes_and_rounds_go_on_during_a_drop(void) {
  for (int i = 0; i < 16; i++)
    drop_under_load(i & 1, i & 2 ? 7919 : 1, i & 4 ? 1 : 2, i & 8 ? ROUND_FAILED : ROUND_BY_RULE,
                    i % 3 ? 1 + i % 3 : 1000);
}

static void a_large_index_is_filled_in_steps(void) {
  for (uint64_t order = 1; order < 8000; order += 7918) {
    struct model *model = open_model(order > 1);
    fill(model, KEY_COUNT, order);
    size_t steps = 0;
    for (uint64_t key = 1; key < KEY_COUNT; key += 2) {
      push(model, (uint64_t[]){key, (key * 7919 + 1) % KEY_COUNT}, 2, false);
      steps += model->store.table.unindexed != 0;
    }
    assert_true(steps > 0);
    assert_holds(&model->store, model);
    store_destroy(&model->store);
  }
}

static size_t count_resident_pages(const struct mapped_array *array) {
  size_t count = array->capacity / (size_t)sysconf(_SC_PAGESIZE), resident = 0;
  unsigned char *pages = test_memory(count);
  assert_int_equal(mincore(array->address, array->capacity, pages), 0);
  for (size_t i = 0; i < count; i++)
    resident += pages[i] & 1;
  return resident;
}

static void a_drop_gives_memory_back(void) {
  struct model *model = open_model(true);
  fill(model, KEY_COUNT, 7919);
  size_t values = count_resident_pages(&model->store.values);
  size_t slots = model->store.table.index.slots.capacity;
  store_begin_drop(&model->store, &model->chosen);
  while (store_drop_step(&model->store))
    continue;
  assert_true(count_resident_pages(&model->store.values) < values / 2);
  assert_true(model->store.table.index.slots.capacity < slots);
  store_destroy(&model->store);
}

struct follower {
  struct sink sink;
  struct store store;
};

static void follow(struct sink *sink, const struct records *records) {
  struct error error;
  assert_ok(store_import(&CONTAINER_OF(sink, struct follower, sink)->store, records, 0, 1, &error));
}

/* Keys beyond those of the model make the store too large for the export to count its keys. */
static void an_export_has_the_chosen_shards_as_they_were(void) {
  for (size_t more = 0; more <= 300000; more += 300000) {
    struct model *model = open_model(false), *before = test_memory(sizeof *before);
    struct store *store = &model->store;
    struct follower follower = {.sink.put = follow};
    store_init(&follower.store, loops_available(0), PSLITE_FLOAT32, PSLITE_ADD, &model->loss);
    fill(model, KEY_COUNT, 7919);
    uint64_t *keys = test_memory(8 * more + 8);
    for (uint64_t count = 0, key = KEY_COUNT; count < more; key++)
      if (shard_set_has_key(&model->chosen, key))
        keys[count++] = key;
    struct error error;
    pslite_request request = {
        .operation = PSLITE_PUSH, .keys = keys, .key_count = more, .values_size = 4 * more};
    assert_ok(more ? store_select(store, &request, 0, &store->selection, &error) : PSLITE_OK);
    push_others(model, 1, true);
    bool others[SHARD_COUNT];
    for (size_t shard = 0; shard < SHARD_COUNT; shard++)
      others[shard] = !model->has_shard[shard];
    *before = *model;
    forget_chosen(before);
    assert_ok(store_begin_export(store, &(struct shard_set){SHARD_COUNT, others}, &follower.sink,
                                 &error));
    fill(model, KEY_COUNT / 4, 1);
    push_others(model, 1, false);
    end_round(model, ROUND_FAILED);
    while (store_export_piece(store))
      push_others(model, 1, false);
    store_end_export(store);
    assert_holds(&follower.store, before);
    assert_true(follower.sink.count == (more ? UNKNOWN_COUNT : follower.store.table.count));
    store_destroy(&follower.store);
    store_destroy(store);
  }
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(pushes_and_rounds_go_on_during_a_drop), TEST(a_large_index_is_filled_in_steps),
      TEST(a_drop_gives_memory_back), TEST(an_export_has_the_chosen_shards_as_they_were)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
