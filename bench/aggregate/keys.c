/* bench-keys KEYS REPEATS: one worker pushes a float for each key, and pulls the sums. ps_keys.cc
 * does the same through ps-lite. */
#include "keys.h"
#include "timing.h"

static double time_push(pslite_worker *worker, const uint64_t *keys, size_t count,
                        const float *values) {
  pslite_transfer push = {.struct_size = sizeof push,
                          .keys = keys,
                          .key_count = count,
                          .values = values,
                          .values_size = count * sizeof *values};
  pslite_ticket *ticket;
  double start = now();
  check(pslite_push(worker, &push, &ticket));
  return time_until(ticket, start);
}

static void measure(pslite_worker *worker, size_t count, size_t repeats) {
  uint64_t *keys = allocate(count * sizeof *keys);
  float *values = allocate(count * sizeof *values), *sums = allocate(count * sizeof *sums);
  for (size_t i = 0; i < count; i++)
    values[i] = sums[i] = (float)(i % 100);
  choose_keys(keys, count, 0);
  double first = time_push(worker, keys, count, values);
  double pushes[MAX_REPEATS], pulls[MAX_REPEATS], tenths[MAX_REPEATS];
  pslite_transfer pull = {.struct_size = sizeof pull,
                          .keys = keys,
                          .key_count = count,
                          .out = sums,
                          .out_size = count * sizeof *sums};
  for (size_t repeat = 0; repeat < repeats; repeat++) {
    pushes[repeat] = time_push(worker, keys, count, values);
    pslite_ticket *ticket;
    double start = now();
    check(pslite_pull(worker, &pull, &ticket));
    pulls[repeat] = time_until(ticket, start);
  }
  for (size_t i = 0; i < count; i++)
    if (sums[i] != values[i] * (float)(repeats + 1))
      fail("a sum is wrong");
  for (size_t repeat = 0; repeat < repeats; repeat++)
    tenths[repeat] = time_push(worker, keys, choose_keys(keys, count, repeat + 1), values);
  printf("{\"first push\": %g, \"push\": %g, \"pull\": %g, \"push of a random tenth\": %g}\n",
         first, median(pushes, repeats), median(pulls, repeats), median(tenths, repeats));
  free(keys);
  free(values);
  free(sums);
}

int main(int argc, char **argv) {
  if (argc != 3)
    fail("usage: bench-keys KEYS REPEATS");
  pslite_node *node = start_summing();
  if (pslite_roles(node) & PSLITE_WORKER) {
    pslite_worker *worker;
    check(pslite_worker_open(node, NULL, &worker));
    measure(worker, parse_count(argv[1], 1 << 28), parse_count(argv[2], MAX_REPEATS));
  }
  check(pslite_finish(node));
  return EXIT_SUCCESS;
}
