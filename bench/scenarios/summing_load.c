/* A worker for `pslite serve --type int32`, in a job whose servers may come, go and have replicas.
 */
#include "throughput/latency.h"
#include "throughput/work.h"

#include <pslite/pslite.h>

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const char about[] =
    "Takes a word before its options: dense, sparse or pauses. Keeps --inflight pushes in flight,\n"
    "and then checks their sums. A dense push has one key, and a sparse one has --size / 4 "
    "unsorted\n"
    "ids. `pauses` spreads dense pushes over 128 MiB, and also gives the longest time of a push.\n"
    "The timed part begins with the line \"timing\", and SIGUSR1 ends it early.\n";

#define PAUSES_STORE ((size_t)128 << 20)
#define SCATTER UINT64_C(0x9e3779b97f4a7c15) /* it is odd, so different numbers stay different */

/* One push at a time, to each of `turn_count` sets of keys in turn. */
struct slot {
  uint64_t *keys;
  _Atomic uint64_t completed;
  int64_t issued, longest;
};

static struct {
  struct work work;
  pslite_worker *worker;
  int32_t *ones;
  size_t key_count, turn_count;
  bool times_pushes;
  atomic_bool is_timed, is_stopping;
} load;

static void require(pslite_status status) {
  if (status == PSLITE_OK)
    return;
  fprintf(stderr, "summing-load: %s\n", pslite_last_error());
  _Exit(EXIT_FAILURE);
}

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count, size);
  require(memory ? PSLITE_OK : PSLITE_NO_MEMORY);
  return memory;
}

static pslite_transfer transfer_of(const struct slot *slot, uint64_t turn) {
  return (pslite_transfer){.struct_size = sizeof(pslite_transfer),
                           .keys = slot->keys + turn % load.turn_count * load.key_count,
                           .key_count = load.key_count};
}

static void push_again(void *context, pslite_ticket *ticket, pslite_status status);

static void push(struct slot *slot) {
  pslite_transfer transfer = transfer_of(slot, slot->completed);
  transfer.values = load.ones;
  transfer.values_size = load.work.size;
  transfer.callback = push_again;
  transfer.context = slot;
  slot->issued = load.times_pushes && load.is_timed ? latency_now() : 0;
  require(pslite_push(load.worker, &transfer, NULL));
}

static void push_again(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct slot *slot = context;
  require(status);
  int64_t time = slot->issued ? latency_now() - slot->issued : 0;
  slot->longest = time > slot->longest ? time : slot->longest;
  slot->completed++;
  if (!load.is_stopping)
    push(slot);
}

static bool has_right_sums(const struct slot *slot, int32_t *sums) {
  bool is_right = true;
  for (size_t turn = 0; turn < load.turn_count; turn++) {
    pslite_transfer transfer = transfer_of(slot, turn);
    transfer.out = sums;
    transfer.out_size = load.work.size;
    require(pslite_pull(load.worker, &transfer, NULL));
    require(pslite_wait_all(load.worker, PSLITE_FOREVER));
    uint64_t expected = (slot->completed + load.turn_count - 1 - turn) / load.turn_count;
    for (size_t i = 0; i < load.work.size / sizeof *sums; i++)
      is_right &= (uint64_t)sums[i] == expected;
  }
  return is_right;
}

static uint64_t count_completed(const struct slot *slots) {
  uint64_t count = 0;
  for (size_t i = 0; i < load.work.inflight; i++)
    count += slots[i].completed;
  return count;
}

static void pause_for(const sigset_t *signals, double seconds) {
  time_t whole = (time_t)seconds;
  sigtimedwait(signals, NULL, &(struct timespec){whole, (long)((seconds - (double)whole) * 1e9)});
}

/* Returns the pushes per second. The warm-up lasts until every key has a value. */
static double run(struct slot *slots, const sigset_t *signals) {
  for (size_t i = 0; i < load.work.inflight; i++)
    push(&slots[i]);
  for (size_t i = 0; i < load.work.inflight; i++)
    while (slots[i].completed < load.turn_count)
      pause_for(signals, 0.001);
  pause_for(signals, load.times_pushes ? 0.1 : load.work.warm_up);
  load.is_timed = true;
  puts("timing");
  (void)fflush(stdout);
  uint64_t before = count_completed(slots);
  int64_t start = latency_now();
  pause_for(signals, load.work.seconds);
  double rate = (double)(count_completed(slots) - before) / latency_seconds_since(start);
  load.is_stopping = true;
  require(pslite_wait_all(load.worker, PSLITE_FOREVER));
  return rate;
}

static struct slot *prepare(const char *kind) {
  size_t numbers = load.work.size / sizeof(int32_t), inflight = load.work.inflight;
  load.times_pushes = strcmp(kind, "pauses") == 0;
  load.key_count = strcmp(kind, "sparse") == 0 ? numbers : 1;
  load.turn_count = 1 + (load.times_pushes ? (PAUSES_STORE - 1) / load.work.size / inflight : 0);
  load.ones = allocate(numbers, sizeof *load.ones);
  for (size_t i = 0; i < numbers; i++)
    load.ones[i] = 1;
  struct slot *slots = allocate(inflight, sizeof *slots);
  size_t count = load.turn_count * load.key_count;
  for (size_t i = 0; i < inflight; i++) {
    slots[i].keys = allocate(count, sizeof *slots[i].keys);
    for (size_t k = 0; k < count; k++)
      slots[i].keys[k] = (i * count + k) * (load.key_count > 1 ? SCATTER : 1);
  }
  return slots;
}

int main(int argc, char **argv) {
  int skipped = argc > 1 && argv[1][0] != '-';
  work_parse(argc - skipped, argv + skipped, about, &load.work);
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGUSR1);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  struct slot *slots = prepare(skipped ? argv[1] : "dense");
  pslite_node *node = NULL;
  require(pslite_start(NULL, &node));
  require(pslite_worker_open(node, NULL, &load.worker));
  pslite_peer_info server = {.struct_size = sizeof server};
  require(pslite_get_peer(node, PSLITE_SERVER, 0, &server));
  double rate = run(slots, &signals);
  bool verified = true;
  int64_t longest = 0;
  for (size_t i = 0; i < load.work.inflight; i++) {
    verified &= has_right_sums(&slots[i], load.ones);
    longest = slots[i].longest > longest ? slots[i].longest : longest;
    free(slots[i].keys);
  }
  printf("{\"van\": \"%s\", \"verified\": %s, \"ops_per_s\": %g, \"longest_ms\": %g}\n", server.van,
         verified ? "true" : "false", rate, (double)longest / 1e6);
  free(slots);
  require(pslite_finish(node));
  return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
