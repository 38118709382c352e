/* bench-reduce BYTES REPEATS: all-reduces of float32 in place, dense and block-sparse in turn, on a
 * tensor with 1% of each worker's blocks set and on one with all. Every result is checked. */
#include "timing.h"

#include <stdbool.h>

#define BLOCK_NUMBERS 256

static const struct mode {
  const char *name;
  unsigned percent_set;
  bool skips_zeros;
} modes[] = {{"dense, 1% set", 1, false},
             {"sparse, 1% set", 1, true},
             {"dense, all set", 100, false},
             {"sparse, all set", 100, true}};

#define MODE_COUNT (sizeof modes / sizeof modes[0])

struct bench {
  pslite_node *node;
  pslite_group *group;
  float *tensor;
  size_t block_count;
};

/* What the workers from `first` to before `end` have in a block, together. */
static float sum_in(const struct mode *mode, size_t block, int first, int end) {
  float sum = 0;
  for (int rank = first; rank < end; rank++) {
    uint64_t hash = (block + ((uint64_t)rank << 40)) * UINT64_C(0x9e3779b97f4a7c15);
    hash = (hash ^ hash >> 32) * UINT64_C(0xd6e8feb86659fd93);
    sum += (hash >> 32) % 100 < mode->percent_set ? (float)(rank + 1 + block % 7) : 0;
  }
  return sum;
}

static uint64_t sent_bytes(pslite_node *node) {
  pslite_stats stats = {.struct_size = sizeof stats};
  check(pslite_get_stats(node, &stats));
  return stats.sent_bytes;
}

static double time_once(const struct bench *bench, const struct mode *mode, uint64_t *sent) {
  int rank = pslite_rank(bench->node, PSLITE_WORKER);
  for (size_t block = 0; block < bench->block_count; block++) {
    float number = sum_in(mode, block, rank, rank + 1);
    for (size_t i = 0; i < BLOCK_NUMBERS; i++)
      bench->tensor[block * BLOCK_NUMBERS + i] = number;
  }
  pslite_collective call = {.struct_size = sizeof call,
                            .values = bench->tensor,
                            .out = bench->tensor,
                            .size = bench->block_count * BLOCK_NUMBERS * sizeof(float),
                            .block_size = mode->skips_zeros ? BLOCK_NUMBERS * sizeof(float) : 0};
  uint64_t sent_before = sent_bytes(bench->node);
  check(pslite_barrier(bench->node, PSLITE_WORKER));
  pslite_ticket *ticket;
  double start = now();
  check(pslite_all_reduce(bench->group, &call, &ticket));
  double time = time_until(ticket, start);
  check(pslite_barrier(bench->node, PSLITE_WORKER));
  *sent = sent_bytes(bench->node) - sent_before;
  for (size_t block = 0; block < bench->block_count; block++) {
    float sum = sum_in(mode, block, 0, pslite_count(bench->node, PSLITE_WORKER));
    int wrong = 0;
    for (size_t i = 0; i < BLOCK_NUMBERS; i++)
      wrong |= bench->tensor[block * BLOCK_NUMBERS + i] != sum;
    if (wrong)
      fail("a sum is wrong");
  }
  return time;
}

static void measure(pslite_node *node, size_t size, size_t repeats) {
  struct bench bench = {node, NULL, allocate(size), size / (BLOCK_NUMBERS * sizeof(float))};
  check(pslite_group_open(node, NULL, &bench.group));
  double times[MODE_COUNT][MAX_REPEATS];
  uint64_t sent[MODE_COUNT];
  time_once(&bench, modes, sent);
  for (size_t repeat = 0; repeat < repeats; repeat++)
    for (size_t i = 0; i < MODE_COUNT; i++)
      times[i][repeat] = time_once(&bench, &modes[i], &sent[i]);
  for (size_t i = 0; i < MODE_COUNT && pslite_rank(node, PSLITE_WORKER) == 0; i++)
    printf("%s\"%s\": %g, \"bytes %s\": %.0f%s", i ? ", " : "{", modes[i].name,
           median(times[i], repeats), modes[i].name, (double)sent[i],
           i + 1 == MODE_COUNT ? "}\n" : "");
  free(bench.tensor);
}

int main(int argc, char **argv) {
  if (argc != 3)
    fail("usage: bench-reduce BYTES REPEATS");
  pslite_node *node = start_summing();
  if (pslite_roles(node) & PSLITE_WORKER)
    measure(node, parse_count(argv[1], (size_t)1 << 40), parse_count(argv[2], MAX_REPEATS));
  check(pslite_finish(node));
  return EXIT_SUCCESS;
}
