/* Every worker adds its gradient to a table on the servers, and reads back the sum.
 * Run it with: pslite run -s 2 -w 3 -- ./first */
#include <pslite/pslite.h>

#include <stdio.h>
#include <stdlib.h>

#define KEYS 4

static void check(pslite_status status) {
  if (status != PSLITE_OK) {
    fprintf(stderr, "%s\n", pslite_last_error());
    exit(EXIT_FAILURE);
  }
}

/* A server's handler. It gets the keys of a request that belong to this server. */
static void handle(void *context, pslite_request *request) {
  float *table = context, sums[KEYS];
  const float *pushed = request->values;
  size_t size = request->key_count * sizeof(float);
  int fits = request->key_count <= KEYS &&
             (!(request->operation & PSLITE_PUSH) || request->values_size == size);
  for (size_t i = 0; fits && i < request->key_count; i++)
    fits = request->keys[i] < KEYS;
  if (!fits) {
    check(pslite_reject(request, "the table has four keys of one float each"));
    return;
  }
  for (size_t i = 0; i < request->key_count; i++) {
    if (request->operation & PSLITE_PUSH)
      table[request->keys[i]] += pushed[i];
    sums[i] = table[request->keys[i]];
  }
  pslite_answer answer = {.struct_size = sizeof answer, .values = sums, .values_size = size};
  check(pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL));
}

static void work(pslite_node *node) {
  pslite_worker *worker;
  check(pslite_worker_open(node, NULL, &worker));
  uint64_t keys[KEYS] = {0, 1, 2, 3};
  float gradient[KEYS] = {1, 2, 3, 4}, sums[KEYS];

  pslite_transfer push = {.struct_size = sizeof push, .keys = keys, .key_count = KEYS};
  pslite_transfer pull = push;
  push.values = gradient;
  push.values_size = sizeof gradient;
  check(pslite_push(worker, &push, NULL));
  check(pslite_wait_all(worker, PSLITE_FOREVER));
  check(pslite_barrier(node, PSLITE_WORKER)); /* now every worker has pushed */

  pull.out = sums;
  pull.out_size = sizeof sums;
  check(pslite_pull(worker, &pull, NULL));
  check(pslite_wait_all(worker, PSLITE_FOREVER));
  printf("worker %d pulled %g %g %g %g\n", pslite_rank(node, PSLITE_WORKER), sums[0], sums[1],
         sums[2], sums[3]);
}

int main(void) {
  pslite_node *node;
  check(pslite_start(NULL, &node)); /* the role and the job come from the environment */
  float table[KEYS] = {0};
  pslite_server_options server = {.struct_size = sizeof server, .handle = handle, .context = table};
  if (pslite_roles(node) & PSLITE_SERVER)
    check(pslite_serve(node, &server));
  if (pslite_roles(node) & PSLITE_WORKER)
    work(node);
  check(pslite_finish(node)); /* servers and the scheduler stay until the workers are done */
  return EXIT_SUCCESS;
}
