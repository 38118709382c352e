#include "base/fixture.h"
#include "base/free_list.h"
#include "base/hash_table.h"
#include "base/heap.h"

#include <stdlib.h>

#define KEY_COUNT 300

static void a_hash_table_agrees_with_an_array(void **state) {
  (void)state;
  unsigned seed = 1;
  uint32_t expected[KEY_COUNT] = {0};
  struct hash_table table = HASH_TABLE_OF(uint32_t);
  for (uint32_t step = 1; step < 20000; step++) {
    uint64_t index = (uint64_t)rand_r(&seed) % KEY_COUNT;
    expected[index] = rand_r(&seed) % 2 ? step : 0;
    if (expected[index])
      assert_true(hash_table_put(&table, index << 40, &step));
    else
      hash_table_remove(&table, index << 40);
    index = (uint64_t)rand_r(&seed) % KEY_COUNT;
    const uint32_t *found = hash_table_find(&table, index << 40);
    assert_int_equal(found ? *found : 0, expected[index]);
  }
  size_t position = 0, count = 0;
  uint64_t key = 0;
  for (const uint32_t *value; (value = hash_table_next(&table, &position, &key)); count++) {
    assert_int_equal(*value, expected[key >> 40]);
    expected[key >> 40] = 0;
  }
  assert_int_equal(count, table.count);
  assert_memory_equal(expected, (uint32_t[KEY_COUNT]){0}, sizeof expected);
  hash_table_clear(&table);
  assert_null(hash_table_find(&table, 0));
}

static void a_free_list_gives_its_entries_in_the_order_asked_for(void **state) {
  (void)state;
  struct free_entry entries[3];
  struct free_list list = {0};
  for (int round = 0; round < 2; round++) {
    free_list_put(&list, &entries[1]);
    free_list_put_last(&list, &entries[2]);
    free_list_put(&list, &entries[0]);
    assert_int_equal(list.count, 3);
    for (size_t i = 0; i < COUNT_OF(entries); i++)
      assert_ptr_equal(free_list_take(&list), &entries[i]);
    assert_null(free_list_take(&list));
  }
}

static void a_heap_gives_the_least_key_first_and_equal_keys_in_order(void **state) {
  (void)state;
  unsigned seed = 2;
  struct heap_entry entries[KEY_COUNT] = {0};
  struct heap heap = {0};
  for (size_t i = 0; i < KEY_COUNT; i++)
    heap_push(&heap, &entries[i], rand_r(&seed) % 10);
  for (size_t i = 0; i < KEY_COUNT; i += 3)
    heap_remove(&heap, &entries[i]);
  size_t count = 0;
  for (const struct heap_entry *previous = NULL; heap.first; count++) {
    struct heap_entry *first = heap.first;
    assert_true(!previous || previous->key < first->key ||
                (previous->key == first->key && previous < first));
    heap_remove(&heap, first);
    previous = first;
  }
  assert_int_equal(count, KEY_COUNT - KEY_COUNT / 3);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_hash_table_agrees_with_an_array),
      cmocka_unit_test(a_free_list_gives_its_entries_in_the_order_asked_for),
      cmocka_unit_test(a_heap_gives_the_least_key_first_and_equal_keys_in_order)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
