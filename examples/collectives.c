/* Every member contributes its rank. All of them learn the largest rank, and rank 0 prints it. */
#include <pslite/pslite.h>

#include <stdio.h>
#include <stdlib.h>

static int fail(pslite_node *node) {
  fprintf(stderr, "%s\n", pslite_last_error());
  if (node)
    pslite_leave(node, pslite_last_error());
  return EXIT_FAILURE;
}

int main(void) {
  pslite_node *node;
  pslite_communicator *all;
  pslite_communicator_options options = {.struct_size = sizeof options, .timeout = 60};
  if (pslite_start(NULL, &node) != PSLITE_OK ||
      pslite_communicator_open(node, &options, &all) != PSLITE_OK)
    return fail(node);
  int32_t rank = pslite_rank(node, PSLITE_WORKER), largest;
  pslite_operation maximum = {.struct_size = sizeof maximum,
                              .kind = PSLITE_ALL_REDUCE,
                              .reduction = PSLITE_REDUCTION_MAX,
                              .type = "int32",
                              .inputs = &(pslite_span){&rank, sizeof rank},
                              .input_count = 1,
                              .outputs = &(pslite_span){&largest, sizeof largest},
                              .output_count = 1};
  pslite_ticket *ticket;
  if (pslite_communicate(all, &maximum, &ticket) != PSLITE_OK ||
      pslite_wait(ticket, PSLITE_FOREVER) != PSLITE_OK)
    return fail(node);
  pslite_release(ticket);
  if (rank == 0)
    printf("the largest rank is %d\n", largest);
  return pslite_finish(node) == PSLITE_OK ? EXIT_SUCCESS : fail(NULL);
}
