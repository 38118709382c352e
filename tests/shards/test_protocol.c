/* A change comes out of its message as it went in, with only the follower's keys. */
#include "shards/protocol.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define SHARD_COUNT 64
#define KEY_COUNT 40

static const struct source ragged = {
    .kind = SOURCE_SUMMING,
    .name = "3",
    .app = 3,
    .declaration = {1, {{"rule", "add"}}},
    .layout = {3, {{"keys", "U64", 0}, {"lengths", "I64", 0}, {"values", "I32", 0}}, true}};

static uint64_t keys[KEY_COUNT], lengths[KEY_COUNT];
static int32_t values[3 * KEY_COUNT];
static const uint64_t even_shards = UINT64_C(0x5555555555555555);

static bool is_followed(uint64_t key) {
  return bits_have(&even_shards, shard_of_key(key, SHARD_COUNT));
}

/* Key k has k % 3 numbers, which are all k. */
static char *encode(size_t *size) {
  size_t count = 0;
  for (uint64_t key = 0; key < KEY_COUNT; key++)
    for (keys[key] = key, lengths[key] = 0; lengths[key] < key % 3; lengths[key]++)
      values[count++] = (int32_t)key;
  struct records records = {
      KEY_COUNT, {keys, lengths, values}, .values_size = count * sizeof *values};
  struct source_change change = {.records = &records,
                                 .removed_keys = keys,
                                 .removed_count = KEY_COUNT,
                                 .state = &(struct fields){1, {{"step", "9"}}}};
  struct change_parts parts = {&ragged,          &change,      SHARD_COUNT, &even_shards,
                               {5, 6, 4, false}, &even_shards, true};
  *size = change_encode(&parts, NULL);
  char *bytes = malloc(*size);
  assert_int_equal(change_encode(&parts, bytes), *size);
  return bytes;
}

static void a_follower_gets_the_records_and_removals_of_its_shards(void **state) {
  (void)state;
  size_t size = 0, count = 0, numbers = 0;
  char *bytes = encode(&size);
  struct change_message message;
  assert_true(change_decode(bytes, size, SHARD_COUNT, &message));
  assert_true(change_fit(bytes, &ragged, &message.records));
  const struct records *records = &message.records;
  for (uint64_t key = 0; key < KEY_COUNT; key++) {
    if (!is_followed(key))
      continue;
    assert_int_equal(message.removed_keys[count], key);
    assert_int_equal(((const uint64_t *)records->columns[0])[count], key);
    assert_int_equal(((const uint64_t *)records->columns[1])[count++], key % 3);
    for (size_t i = 0; i < key % 3; i++)
      assert_int_equal(((const int32_t *)records->columns[2])[numbers++], key);
  }
  assert_in_range(count, 1, KEY_COUNT - 1);
  assert_true(records->count == count && message.removed_count == count);
  assert_int_equal(records->values_size, numbers * sizeof *values);
  assert_true(message.id.client == 5 && message.id.sequence == 6 && *message.bits == even_shards);
  struct fields fields;
  assert_true(change_read_fields(message.state, message.state_size, &fields));
  assert_int_equal(fields_get_number(&fields, "step"), 9);
  assert_true(change_read_fields(message.declaration, message.declaration_size, &fields));
  assert_string_equal(fields_get(&fields, "rule"), "add");
  assert_false(change_read_fields(message.state, message.state_size - 1, &fields));
  free(bytes);
}

static void a_message_that_is_cut_short_or_of_another_layout_is_refused(void **state) {
  (void)state;
  size_t size = 0;
  char *bytes = encode(&size);
  struct change_message message;
  for (size_t cut = 0; cut + CACHE_LINE <= size; cut++)
    assert_false(change_decode(bytes, cut, SHARD_COUNT, &message));
  assert_true(change_decode(bytes, size, SHARD_COUNT, &message));
  static const struct source rows = {.layout = {2, {{"ids", "I64", 0}, {"rows", "F32", 4}}, false}};
  assert_false(change_fit(bytes, &rows, &message.records));
  free(bytes);
}

static void a_change_without_followed_keys_is_not_sent(void **state) {
  (void)state;
  struct source_change change = {.removed_keys = &(uint64_t){1}, .removed_count = 1};
  assert_int_equal(change_encode(&(struct change_parts){&ragged, &change, SHARD_COUNT,
                                                        &(uint64_t){0}, .declares = true},
                                 NULL),
                   0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_follower_gets_the_records_and_removals_of_its_shards),
      cmocka_unit_test(a_message_that_is_cut_short_or_of_another_layout_is_refused),
      cmocka_unit_test(a_change_without_followed_keys_is_not_sent)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
