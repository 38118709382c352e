#include "node.h"

#define SIZE ((size_t)4 << 20)

static struct {
  pslite_node *node;
  pslite_communicator *communicator;
  int rank, count;
} own;

pslite_status communicator_open(pslite_node *node, long name, double timeout) {
  char text[32];
  (void)snprintf(text, sizeof text, "%ld", name);
  own.node = node;
  own.rank = pslite_rank(node, PSLITE_WORKER);
  own.count = pslite_count(node, PSLITE_WORKER);
  pslite_communicator_options options = {
      .struct_size = sizeof options, .name = text, .timeout = timeout};
  return pslite_communicator_open(node, &options, &own.communicator);
}

static pslite_status perform(pslite_operation operation) {
  pslite_ticket *ticket = NULL;
  operation.struct_size = sizeof operation;
  pslite_status status = pslite_communicate(own.communicator, &operation, &ticket);
  if (status == PSLITE_OK)
    status = pslite_wait(ticket, PSLITE_FOREVER);
  pslite_release(ticket);
  return status;
}

pslite_status communicator_perform(pslite_operation_kind kind, int peer) {
  return perform((pslite_operation){.kind = kind,
                                    .peer = peer,
                                    .inputs = &(pslite_span){NULL, 0},
                                    .input_count = kind == PSLITE_SEND});
}

/* Each member gives a bit of its own in every byte. */
static pslite_status run_once(enum call_kind kind, char *bytes) {
  pslite_span span = {memset(bytes, 1 << own.rank, SIZE), SIZE};
  bool sums = kind == ALL_REDUCE;
  pslite_status status =
      perform((pslite_operation){.kind = sums ? PSLITE_ALL_REDUCE : PSLITE_BROADCAST,
                                 .type = "int8",
                                 .inputs = &span,
                                 .input_count = sums || own.rank == 0,
                                 .outputs = &span,
                                 .output_count = sums || own.rank != 0});
  int expected = sums ? (1 << own.count) - 1 : 1;
  if (status == PSLITE_OK && (bytes[0] != expected || memcmp(bytes, bytes + 1, SIZE - 1) != 0))
    report_violation("a collective gave wrong bytes");
  return status;
}

/* On one host, the other members read the memory of an even rank in place. */
pslite_status communicator_repeat(enum call_kind kind) {
  void *bytes = own.rank % 2 ? malloc(SIZE) : NULL;
  if (!bytes)
    require_ok(pslite_alloc(own.node, SIZE, &bytes));
  pslite_status status = run_once(kind, bytes);
  report_begin("repeating");
  report_status(status);
  report_end();
  while (status == PSLITE_OK)
    status = run_once(kind, bytes);
  memset(bytes, 0x70, SIZE);
  if (own.rank % 2)
    free(bytes);
  return status;
}
