/* A worker for `pslite serve --app 7 --type int32`. Each sends ten times its rank plus one in two
 * rounds and in an all-reduce, and prints the results. */
#include "support/requests.h"

#include "pslite/aggregate.h"

int main(void) {
  pslite_node *node = NULL;
  pslite_group *group = NULL;
  pslite_worker_options options = {.struct_size = sizeof options, .app = 7};
  bool works =
      expect_ok(pslite_start(NULL, &node)) && expect_ok(pslite_group_open(node, &options, &group));
  int32_t number = 10 * (pslite_rank(node, PSLITE_WORKER) + 1), stored = 0, sum = 0;
  pslite_ticket *ticket = NULL;
  const pslite_transfer *share = TRANSFER(KEY(5), VALUES(&number, 4), OUT(&stored, 4));
  for (int round = 0; works && round < 2; round++)
    works = expect_ok(pslite_push_round(group, share, &ticket)) && expect_ok(settle(ticket));
  pslite_collective all = {
      .struct_size = sizeof all, .values = &number, .out = &sum, .size = 4, .type = PSLITE_INT32};
  works = works && expect_ok(pslite_all_reduce(group, &all, &ticket)) && expect_ok(settle(ticket));
  printf("stored %d, sum %d\n", stored, sum);
  return expect_ok(pslite_finish(node)) && works ? EXIT_SUCCESS : EXIT_FAILURE;
}
