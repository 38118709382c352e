/* One van's step in the check of two hosts. Each host is a joint node, and the two take turns as
 * the worker. Every transfer carries a new pattern, which is written before it and checked after
 * it, so that neither counts towards its time. */
#include "doctor/two_hosts.h"
#include "throughput/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define LARGEST_SIZE (((size_t)16 << 20) + 3)
#define LEAST_REPEATS 2
#define REPEAT_SECONDS 0.03

static const size_t sizes[] = {8, 4099, 65536, (size_t)1 << 20, LARGEST_SIZE};

enum memory { HEAP, LIBRARY, GPU, MEMORY_COUNT };

static const char *const memory_names[] = {"heap", "pslite_alloc", "GPU"};

/* A request's command is one of these plus its kind of memory, and its tag is the pattern's seed.
 * The last two push a size, and have the server write or check that much of its buffer. */
enum { COMMAND_TRANSFER = 0, COMMAND_WRITE = MEMORY_COUNT, COMMAND_CHECK = 2 * MEMORY_COUNT };

/* The main thread has one of these, and the handler has another. */
struct checker {
  const struct two_hosts *options;
  pslite_node *node;
  pslite_worker *worker;
  char *buffers[MEMORY_COUNT]; /* without a GPU, the last is the one before it */
  char *expected, *scratch;
  uint64_t seed;
  bool has_failed, is_cut_off;
};

/* ---- Patterns ---- */

static bool is_on_gpu(const struct checker *checker, enum memory memory) {
  return memory == GPU && checker->buffers[GPU] != checker->buffers[LIBRARY];
}

static void make_pattern(char *bytes, size_t size, uint64_t seed) {
  for (size_t offset = 0; offset < size; offset += sizeof seed) {
    uint64_t word = ((seed << 32) + offset + 1) * UINT64_C(0x9e3779b97f4a7c15);
    word ^= word >> 32;
    memcpy(bytes + offset, &word, size - offset < sizeof word ? size - offset : sizeof word);
  }
}

/* These two return false after writing the reason to `fault`. */
static bool write_buffer(struct checker *checker, enum memory memory, size_t size, uint64_t seed,
                         char fault[NOTE_CAPACITY]) {
  bool on_gpu = is_on_gpu(checker, memory);
  make_pattern(on_gpu ? checker->scratch : checker->buffers[memory], size, seed);
  (void)snprintf(fault, NOTE_CAPACITY, "a copy to the GPU failed");
  return !on_gpu || gpu_copy(checker->buffers[GPU], checker->scratch, size);
}

static bool check_buffer(struct checker *checker, enum memory memory, size_t size, uint64_t seed,
                         char fault[NOTE_CAPACITY]) {
  bool on_gpu = is_on_gpu(checker, memory);
  (void)snprintf(fault, NOTE_CAPACITY, "a copy from the GPU failed");
  if (on_gpu && !gpu_copy(checker->scratch, checker->buffers[GPU], size))
    return false;
  const char *found = on_gpu ? checker->scratch : checker->buffers[memory];
  make_pattern(checker->expected, size, seed);
  if (memcmp(found, checker->expected, size) == 0)
    return true;
  size_t count = 0, first = 0;
  for (size_t i = 0; i < size; i++)
    if (found[i] != checker->expected[i] && count++ == 0)
      first = i;
  (void)snprintf(fault, NOTE_CAPACITY,
                 "WRONG BYTES: %zu of %zu; the first is at offset %zu, and is 0x%02x, not 0x%02x",
                 count, size, first, (unsigned char)found[first],
                 (unsigned char)checker->expected[first]);
  return false;
}

/* ---- The server ---- */

static void *place(void *context, pslite_request *request) {
  struct checker *checker = context;
  bool fits = (unsigned)request->command < MEMORY_COUNT && request->values_size <= LARGEST_SIZE;
  return fits ? checker->buffers[request->command] : NULL;
}

/* The worker asks for a change of the buffer only after it has the whole answer. */
static void ignore_release(void *context) {
  (void)context;
}

static void handle(void *context, pslite_request *request) {
  struct checker *checker = context;
  unsigned command = (unsigned)request->command;
  enum memory memory = command % MEMORY_COUNT;
  uint64_t size = request->pull_size;
  if (command >= COMMAND_WRITE && request->values_size == sizeof size)
    memcpy(&size, request->values, sizeof size);
  char fault[NOTE_CAPACITY] = "the request arrived changed";
  bool is_good = size <= LARGEST_SIZE;
  if (is_good && command >= COMMAND_WRITE)
    is_good = (command >= COMMAND_CHECK ? check_buffer : write_buffer)(checker, memory, size,
                                                                       request->tag, fault);
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values = checker->buffers[memory],
                          .values_size = size,
                          .released = ignore_release};
  if (!is_good)
    pslite_reject(request, fault);
  else if (pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL) ==
           PSLITE_INVALID)
    pslite_reject(request, pslite_last_error());
}

/* ---- The worker ---- */

static int place_at_other_host(void *context, uint64_t key, int server_count) {
  (void)key, (void)server_count;
  return ((const struct checker *)context)->options->listens;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static bool request(struct checker *checker, bool pulls, unsigned command, void *bytes, size_t size,
                    char fault[NOTE_CAPACITY]) {
  static const uint64_t key = 0;
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &key,
                              .key_count = 1,
                              .values = pulls ? NULL : bytes,
                              .values_size = pulls ? 0 : size,
                              .out = pulls ? bytes : NULL,
                              .out_size = pulls ? size : 0,
                              .command = (int32_t)command,
                              .tag = checker->seed,
                              .deadline = (double)checker->options->timeout};
  pslite_ticket *ticket = NULL;
  pslite_status status = (pulls ? pslite_pull : pslite_push)(checker->worker, &transfer, &ticket);
  if (status == PSLITE_OK)
    status = pslite_wait(ticket, PSLITE_FOREVER);
  if (status != PSLITE_OK)
    (void)snprintf(fault, NOTE_CAPACITY, "%s", pslite_last_error());
  checker->is_cut_off |= status == PSLITE_TIMED_OUT || status == PSLITE_PEER_LOST;
  pslite_release(ticket);
  return status == PSLITE_OK;
}

static bool transfer_once(struct checker *checker, bool pulls, enum memory memory, uint64_t size,
                          double *seconds, char fault[NOTE_CAPACITY]) {
  checker->seed += 2; /* the other host has the seeds in between */
  if (!(pulls ? request(checker, false, COMMAND_WRITE + memory, &size, sizeof size, fault)
              : write_buffer(checker, memory, size, checker->seed, fault)))
    return false;
  double start = now();
  if (!request(checker, pulls, COMMAND_TRANSFER + memory, checker->buffers[memory], size, fault))
    return false;
  *seconds = now() - start;
  return pulls ? check_buffer(checker, memory, size, checker->seed, fault)
               : request(checker, false, COMMAND_CHECK + memory, &size, sizeof size, fault);
}

/* Takes the fastest transfer, because other work on the hosts can only slow one. */
static bool time_transfers(struct checker *checker, bool pulls, enum memory memory, size_t size,
                           double *best, char fault[NOTE_CAPACITY]) {
  double end = now() + REPEAT_SECONDS;
  for (unsigned count = 0; count < LEAST_REPEATS || now() < end; count++) {
    double seconds = 0;
    if (!transfer_once(checker, pulls, memory, size, &seconds, fault))
      return false;
    *best = count == 0 || seconds < *best ? seconds : *best;
  }
  return true;
}

static void check_case(struct checker *checker, enum memory memory, size_t size) {
  char cells[2][64] = {"", ""}, faults[2][NOTE_CAPACITY];
  bool has_failed[2] = {false, false};
  for (int pulls = 0; pulls < 2 && !checker->is_cut_off; pulls++) {
    double best = 0;
    has_failed[pulls] = !time_transfers(checker, pulls, memory, size, &best, faults[pulls]);
    if (has_failed[pulls])
      (void)snprintf(cells[pulls], sizeof cells[pulls], "FAILED");
    else
      (void)snprintf(cells[pulls], sizeof cells[pulls], "%10.1f us %8.3f Gbps", best * 1e6,
                     (double)size * 8 / best * 1e-9);
  }
  printf("%-12s %9zu %28s %28s\n", memory_names[memory], size, cells[0], cells[1]);
  for (int pulls = 0; pulls < 2; pulls++)
    if (has_failed[pulls])
      printf("  the %s failed: %s\n", pulls ? "pull" : "push", faults[pulls]);
  checker->has_failed |= has_failed[0] || has_failed[1];
}

/* ---- The job ---- */

/* The step of one rail takes only the largest size, which keeps the report short. */
static bool take_turns(struct checker *checker) {
  size_t count = sizeof sizes / sizeof sizes[0];
  size_t first = strchr(checker->options->step, '/') ? count - 1 : 0;
  printf("%-12s %9s %28s %28s\n", "memory", "bytes", "push", "pull");
  for (enum memory memory = HEAP; memory < MEMORY_COUNT; memory++)
    for (size_t i = first; i < count; i++)
      for (int rank = 0; rank < 2; rank++) {
        if (rank == pslite_rank(checker->node, PSLITE_WORKER) &&
            (memory != GPU || is_on_gpu(checker, memory)))
          check_case(checker, memory, sizes[i]);
        if (checker->is_cut_off || pslite_barrier(checker->node, PSLITE_WORKER) != PSLITE_OK)
          return false;
      }
  return true;
}

/* `heap` has room for three of the largest values. */
static bool take_buffers(struct checker *checker, pslite_node *node, char *heap, char *on_gpu) {
  void *allocated = NULL;
  if (pslite_alloc(node, LARGEST_SIZE, &allocated) != PSLITE_OK)
    return false;
  checker->buffers[HEAP] = heap;
  checker->buffers[LIBRARY] = allocated;
  checker->buffers[GPU] = on_gpu ? on_gpu : allocated;
  checker->expected = heap + LARGEST_SIZE;
  checker->scratch = heap + 2 * LARGEST_SIZE;
  return true;
}

static bool prepare(struct checker *checker, struct checker *server, char *heap) {
  bool has_gpu = checker->options->has_gpu && gpu_open();
  char *own_gpu = has_gpu ? gpu_allocate(LARGEST_SIZE) : NULL;
  char *server_gpu = own_gpu ? gpu_allocate(LARGEST_SIZE) : NULL;
  if (checker->options->has_gpu && !server_gpu)
    puts("GPU buffers are not tried on this host.");
  pslite_server_options serving = {
      .struct_size = sizeof serving, .handle = handle, .place = place, .context = server};
  pslite_worker_options working = {.struct_size = sizeof working,
                                   .placement = place_at_other_host,
                                   .placement_context = checker};
  return two_hosts_join(checker->options, &checker->node) == PSLITE_OK &&
         take_buffers(checker, checker->node, heap, server_gpu ? own_gpu : NULL) &&
         take_buffers(server, checker->node, heap + 3 * LARGEST_SIZE, server_gpu) &&
         pslite_serve(checker->node, &serving) == PSLITE_OK &&
         pslite_worker_open(checker->node, &working, &checker->worker) == PSLITE_OK;
}

int check_van(const struct two_hosts *options) {
  char *heap = malloc(6 * LARGEST_SIZE);
  if (!heap) {
    puts("FAILED: there is no memory for the buffers");
    return EXIT_FAILURE;
  }
  struct checker checker = {.options = options, .seed = options->listens}, server = {0};
  bool is_complete = prepare(&checker, &server, heap) && take_turns(&checker);
  if (is_complete) {
    is_complete = pslite_finish(checker.node) == PSLITE_OK;
    checker.node = NULL;
  }
  if (!is_complete && !checker.is_cut_off)
    printf("FAILED: %s\n", pslite_last_error());
  if (checker.node)
    pslite_leave(checker.node, "its check has failed");
  free(heap);
  return is_complete && !checker.has_failed && !two_hosts_saw_rail_down() ? EXIT_SUCCESS
                                                                          : EXIT_FAILURE;
}
