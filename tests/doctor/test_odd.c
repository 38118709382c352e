/* Which pairs and nodes the matrix marks, for made-up measurements. */
#include "doctor/doctor.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define MOST 4

static struct pair pair_for(char letter) {
  static const struct pair pairs[] = {
      ['s'] = {"shm", 1, 200}, ['r'] = {"rdma", 4, 90},  ['n'] = {"rdma", 7, 60},
      ['b'] = {"rdma", 4, 20}, ['l'] = {"rdma", 40, 90}, ['t'] = {"tcp", 30, 10},
      ['x'] = {"rdma", 0, 0}};
  return pairs[(int)letter];
}

/* `rows` has a letter for each pair, and a space after each worker's. With `joint`, the server and
 * the worker of one rank share a host. Gives the marks in that form, then the nodes blamed. */
static const char *judge(const char *rows, bool joint) {
  static struct host servers[MOST], workers[MOST];
  static char verdict[128];
  struct pair pairs[MOST * MOST];
  enum oddity oddities[MOST * MOST];
  int width = (int)strcspn(rows, " ");
  struct matrix matrix = {width,  ((int)strlen(rows) + 1) / (width + 1), pairs, oddities, servers,
                          workers};
  for (int rank = 0; rank < MOST; rank++) {
    snprintf(servers[rank].address, sizeof servers[rank].address, "192.0.2.%d", rank);
    snprintf(workers[rank].address, sizeof workers[rank].address, "192.0.2.%d",
             joint ? rank : MOST + rank);
  }
  for (size_t i = 0, count = 0; rows[i]; i++)
    if (rows[i] != ' ')
      pairs[count++] = pair_for(rows[i]);
  assert_true(matrix_judge(&matrix));
  char *end = verdict;
  for (size_t i = 0, count = 0; rows[i]; i++)
    *end++ = rows[i] == ' ' ? ' ' : ".LBVF"[oddities[count++]];
  *end = '\0';
  for (int rank = 0; rank < matrix.server_count; rank++)
    if (matrix_blames(&matrix, PSLITE_SERVER, rank))
      end += sprintf(end, ", server %d", rank);
  for (int rank = 0; rank < matrix.worker_count; rank++)
    if (matrix_blames(&matrix, PSLITE_WORKER, rank))
      end += sprintf(end, ", worker %d", rank);
  return verdict;
}

TEST(noise_and_the_speed_within_a_host_are_not_odd) {
  assert_string_equal(judge("r", false), ".");
  assert_string_equal(judge("rn nr rr", false), ".. .. ..");
  assert_string_equal(judge("srr rsn rrs", true), "... ... ...");
}

TEST(a_node_on_another_van_is_blamed) {
  assert_string_equal(judge("rr tt rr", false), ".. VV .., worker 1");
  assert_string_equal(judge("srt rst tts", true), "..V ..V VV., server 2, worker 2");
}

TEST(the_slower_van_is_odd_however_many_take_it) {
  assert_string_equal(judge("tr tr", false), "V. V., server 0");
  assert_string_equal(judge("rtt rtt", false), ".VV .VV, server 1, server 2");
}

TEST(one_slow_pair_is_marked_and_blames_neither_end) {
  assert_string_equal(judge("rb rr", false), ".B ..");
  assert_string_equal(judge("rr lr", false), ".. L.");
}

TEST(failed_pairs_take_no_part_in_the_medians) {
  assert_string_equal(judge("xxr xxr xxb", false), "FF. FF. FFB, server 0, server 1, worker 2");
  assert_string_equal(judge("x", false), "F");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(noise_and_the_speed_within_a_host_are_not_odd),
      cmocka_unit_test(a_node_on_another_van_is_blamed),
      cmocka_unit_test(the_slower_van_is_odd_however_many_take_it),
      cmocka_unit_test(one_slow_pair_is_marked_and_blames_neither_end),
      cmocka_unit_test(failed_pairs_take_no_part_in_the_medians),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
