/* Which pairs and nodes the matrix marks, for made-up measurements. */
#include "doctor/doctor.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define MAX_RANKS 4

static struct pair pair_for(char letter) {
  static const struct pair pairs[] = {
      ['s'] = {"shm", 1, 200}, ['r'] = {"rdma", 4, 90},  ['n'] = {"rdma", 7, 60},
      ['b'] = {"rdma", 4, 20}, ['l'] = {"rdma", 40, 90}, ['t'] = {"tcp", 30, 10},
      ['x'] = {"rdma", 0, 0}};
  return pairs[(int)letter];
}

/* Finds the outliers of a matrix. `rows` has a letter of pair_for for each pair, and a space
 * between workers. With `joint`, the server and the worker of one rank share a host. Returns a
 * letter for each pair's kind of outlier, followed by the nodes that are outliers. */
static const char *mark_outliers(const char *rows, bool joint) {
  static struct matrix_node servers[MAX_RANKS], workers[MAX_RANKS];
  static char marks[128];
  struct pair pairs[MAX_RANKS * MAX_RANKS];
  enum outlier outliers[MAX_RANKS * MAX_RANKS];
  int width = (int)strcspn(rows, " ");
  struct matrix matrix = {width,  ((int)strlen(rows) + 1) / (width + 1), pairs, outliers, servers,
                          workers};
  for (int rank = 0; rank < MAX_RANKS; rank++) {
    snprintf(servers[rank].address, sizeof servers[rank].address, "192.0.2.%d", rank);
    snprintf(workers[rank].address, sizeof workers[rank].address, "192.0.2.%d",
             joint ? rank : MAX_RANKS + rank);
  }
  for (size_t i = 0, count = 0; rows[i]; i++)
    if (rows[i] != ' ')
      pairs[count++] = pair_for(rows[i]);
  assert_true(matrix_find_outliers(&matrix));
  char *end = marks;
  for (size_t i = 0, count = 0; rows[i]; i++)
    *end++ = rows[i] == ' ' ? ' ' : ".LBVF"[outliers[count++]];
  *end = '\0';
  for (int rank = 0; rank < matrix.server_count; rank++)
    if (matrix_node_is_outlier(&matrix, PSLITE_SERVER, rank))
      end += sprintf(end, ", server %d", rank);
  for (int rank = 0; rank < matrix.worker_count; rank++)
    if (matrix_node_is_outlier(&matrix, PSLITE_WORKER, rank))
      end += sprintf(end, ", worker %d", rank);
  return marks;
}

TEST(noise_and_the_speed_within_a_host_make_no_outlier) {
  assert_string_equal(mark_outliers("r", false), ".");
  assert_string_equal(mark_outliers("rn nr rr", false), ".. .. ..");
  assert_string_equal(mark_outliers("srr rsn rrs", true), "... ... ...");
}

TEST(a_node_on_another_van_is_an_outlier) {
  assert_string_equal(mark_outliers("rr tt rr", false), ".. VV .., worker 1");
  assert_string_equal(mark_outliers("srt rst tts", true), "..V ..V VV., server 2, worker 2");
}

TEST(the_slower_van_is_marked_however_many_take_it) {
  assert_string_equal(mark_outliers("tr tr", false), "V. V., server 0");
  assert_string_equal(mark_outliers("rtt rtt", false), ".VV .VV, server 1, server 2");
}

TEST(one_slow_pair_is_marked_but_neither_of_its_nodes) {
  assert_string_equal(mark_outliers("rb rr", false), ".B ..");
  assert_string_equal(mark_outliers("rr lr", false), ".. L.");
}

TEST(failed_pairs_take_no_part_in_the_medians) {
  assert_string_equal(mark_outliers("xxr xxr xxb", false),
                      "FF. FF. FFB, server 0, server 1, worker 2");
  assert_string_equal(mark_outliers("x", false), "F");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(noise_and_the_speed_within_a_host_make_no_outlier),
      cmocka_unit_test(a_node_on_another_van_is_an_outlier),
      cmocka_unit_test(the_slower_van_is_marked_however_many_take_it),
      cmocka_unit_test(one_slow_pair_is_marked_but_neither_of_its_nodes),
      cmocka_unit_test(failed_pairs_take_no_part_in_the_medians),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
