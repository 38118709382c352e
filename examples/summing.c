/* Every worker adds 1.5 to the value of key 7, and then reads the total. */
#include <pslite/pslite.h>

#include <stdio.h>
#include <stdlib.h>

static void check(pslite_status status) {
  if (status != PSLITE_OK) {
    fprintf(stderr, "%s\n", pslite_last_error());
    exit(EXIT_FAILURE);
  }
}

int main(void) {
  pslite_node *node;
  check(pslite_start(NULL, &node)); /* the environment gives this process its role */
  if (pslite_roles(node) & PSLITE_SERVER)
    check(pslite_aggregate(node, NULL)); /* the built-in server adds up what is pushed */
  if (pslite_roles(node) & PSLITE_WORKER) {
    pslite_worker *worker;
    check(pslite_worker_open(node, NULL, &worker));
    uint64_t key = 7;
    float value = 1.5F;
    pslite_transfer transfer = {.struct_size = sizeof transfer, .keys = &key, .key_count = 1};
    transfer.values = transfer.out = &value;
    transfer.values_size = transfer.out_size = sizeof value;
    check(pslite_push(worker, &transfer, NULL));
    check(pslite_wait_all(worker, PSLITE_FOREVER));
    check(pslite_barrier(node, PSLITE_WORKER)); /* wait until every worker has pushed */
    check(pslite_pull(worker, &transfer, NULL));
    check(pslite_wait_all(worker, PSLITE_FOREVER));
    printf("the total is %g\n", value);
  }
  check(pslite_finish(node)); /* a server keeps serving until every node has called this */
  return EXIT_SUCCESS;
}
