/* What the ledger remembers of the changes that shards have had, and when it forgets. */
#include "shards/ledger.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define SHARD_COUNT 128

static struct ledger ledger;

static int start(void **state) {
  (void)state;
  ledger_init(&ledger, SHARD_COUNT);
  return 0;
}

static int end(void **state) {
  (void)state;
  ledger_clear(&ledger);
  return 0;
}

static void add(struct note note, uint64_t settled) {
  assert_true(ledger_add(&ledger, &note, settled));
}

static void assert_shards(uint64_t client, uint64_t sequence, unsigned lane, uint64_t low,
                          uint64_t high) {
  uint64_t bits[2] = {0};
  assert_int_equal(ledger_find(&ledger, client, sequence, lane, bits), low || high);
  assert_int_equal(bits[0], low);
  assert_int_equal(bits[1], high);
}

static void the_parts_of_a_change_add_up_within_one_lane(void **state) {
  (void)state;
  add((struct note){7, 5, 0, 3, NULL}, 0);
  add((struct note){7, 5, 0, 0, (uint64_t[]){1, 2}}, 0);
  add((struct note){7, 5, 1, 4, NULL}, 0);
  assert_shards(7, 5, 0, 9, 2);
  assert_shards(7, 5, 1, 16, 0);
  assert_shards(7, 6, 0, 0, 0);
  assert_shards(8, 5, 0, 0, 0);
}

static void a_note_lasts_until_it_is_settled_whatever_the_order(void **state) {
  (void)state;
  for (uint64_t i = 0; i < 4000; i++) {
    uint64_t sequence = 1 + (i ^ 7), settled = i < 100 ? 0 : i - 100;
    add((struct note){1, sequence, 0, sequence % 64, NULL}, settled);
    for (uint64_t earlier = i < 120 ? 0 : i - 120; earlier <= i; earlier++) {
      uint64_t asked = 1 + (earlier ^ 7);
      assert_shards(1, asked, 0, asked < settled ? 0 : UINT64_C(1) << asked % 64, 0);
    }
  }
}

static void a_shard_that_is_replaced_has_had_no_change(void **state) {
  (void)state;
  add((struct note){1, 1, 0, 64, NULL}, 0);
  add((struct note){1, 2, 0, 0, (uint64_t[]){1, 1}}, 0);
  ledger_forget_shards(&ledger, (uint64_t[]){0, 1});
  assert_shards(1, 1, 0, 0, 0);
  assert_shards(1, 2, 0, 1, 0);
}

static bool is_odd(void *context, uint64_t client) {
  (void)context;
  return client % 2;
}

static void a_client_is_forgotten_when_it_is_found_gone_twice(void **state) {
  (void)state;
  add((struct note){1, 1, 0, 0, (uint64_t[]){1, 0}}, 0);
  add((struct note){2, 1, 0, 0, NULL}, 0);
  ledger_forget_clients(&ledger, is_odd, NULL);
  assert_shards(1, 1, 0, 1, 0);
  ledger_forget_clients(&ledger, is_odd, NULL);
  assert_shards(1, 1, 0, 0, 0);
  assert_shards(2, 1, 0, 1, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, end)

int main(void) {
  const struct CMUnitTest tests[] = {TEST(the_parts_of_a_change_add_up_within_one_lane),
                                     TEST(a_note_lasts_until_it_is_settled_whatever_the_order),
                                     TEST(a_shard_that_is_replaced_has_had_no_change),
                                     TEST(a_client_is_forgotten_when_it_is_found_gone_twice)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
