/* The worker's side of every baseline: warm-up, the timed loop, the check and the report. */
#include "bare.h"
#include "throughput/latency.h"

#include <errno.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct slot {
  struct request request;
  struct tally tally;
  struct stopwatch stopwatch;
};

struct driver {
  struct work work;
  struct link *link;
  struct slot *slots;
  struct histogram latencies;
};

static pid_t server;

void bare_require(bool holds, const char *what) {
  if (holds)
    return;
  fprintf(stderr, "bare-%s: %s: %s\n", bare_name, what, strerror(errno));
  exit(EXIT_FAILURE);
}

void *bare_allocate(size_t size) {
  void *bytes = NULL;
  errno = posix_memalign(&bytes, CACHE_LINE, size);
  bare_require(bytes != NULL, "allocating");
  return memset(bytes, 0, size);
}

int bare_listen(int *port) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  socklen_t size = sizeof address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  bare_require(listener >= 0 && bind(listener, (struct sockaddr *)&address, size) == 0 &&
                   listen(listener, 1) == 0 &&
                   getsockname(listener, (struct sockaddr *)&address, &size) == 0,
               "listening on 127.0.0.1");
  *port = ntohs(address.sin_port);
  return listener;
}

void bare_start_server(void (*serve)(const struct work *work, int listener, char *store),
                       const struct work *work, int listener) {
  pid_t parent = getpid();
  server = fork();
  bare_require(server >= 0, "starting the server");
  if (server > 0) {
    close(listener);
    return;
  }
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent)
    serve(work, listener, bare_allocate(work->stride * work->inflight));
  _exit(EXIT_FAILURE);
}

void bare_stop_server(void) {
  kill(server, SIGKILL);
  waitpid(server, NULL, 0);
}

static void issue(struct driver *driver, struct slot *slot, enum mode mode) {
  slot->request.header.mode = mode;
  stopwatch_start(&slot->stopwatch, driver->work.size);
  link_issue(driver->link, &slot->request);
}

/* Keeps every slot busy for `seconds`, at least once. Returns how many requests that made. */
static uint64_t run(struct driver *driver, enum mode mode, double seconds) {
  const struct work *work = &driver->work;
  int64_t end = latency_deadline(seconds);
  memset(&driver->latencies, 0, sizeof driver->latencies);
  for (size_t i = 0; i < work->inflight; i++) {
    driver->slots[i].stopwatch = (struct stopwatch){0};
    issue(driver, &driver->slots[i], mode);
  }
  uint64_t issued = work->inflight;
  bool stopping = false;
  size_t oldest = 0;
  for (uint64_t completed = 0; completed < issued; completed++) {
    struct slot *slot = &driver->slots[oldest];
    oldest = oldest + 1 < work->inflight ? oldest + 1 : 0;
    link_await(driver->link, &slot->request);
    stopping |= stopwatch_stop(&slot->stopwatch, &driver->latencies) >= end;
    if (mode != MODE_PULL && bare_sums)
      tally_push(&slot->tally, slot->request.values, work->size);
    if (!stopping) {
      issue(driver, slot, mode);
      issued++;
    }
  }
  return issued;
}

static bool verify(struct driver *driver) {
  const struct work *work = &driver->work;
  for (size_t i = 0; i < work->inflight; i++)
    memset(driver->slots[i].request.out, 0, work->size);
  run(driver, MODE_PULL, 0);
  for (size_t i = 0; i < work->inflight; i++) {
    const struct slot *slot = &driver->slots[i];
    if (!floats_check(slot->request.out, work->size, i, bare_sums ? slot->tally.multiple : 1))
      return false;
  }
  return true;
}

static bool measure(struct driver *driver) {
  const struct work *work = &driver->work;
  run(driver, MODE_PUSH, 0);
  run(driver, work->mode, work->warm_up);
  int64_t start = latency_now();
  double requests = (double)run(driver, work->mode, work->seconds);
  double rate = requests / latency_seconds_since(start);
  double median = histogram_quantile(&driver->latencies, 0.5);
  double tail = histogram_quantile(&driver->latencies, 0.99);
  bool verified = verify(driver);
  printf("{\"baseline\": \"%s\", \"gbps\": %g, \"ops_per_s\": %.9g, \"p50_us\": %g, "
         "\"p99_us\": %g, \"verified\": %s}\n",
         bare_name, work_gbps(work, rate), rate, median, tail, verified ? "true" : "false");
  return verified;
}

int main(int argc, char **argv) {
  struct driver driver = {0};
  const struct work *work = &driver.work;
  work_parse(argc, argv,
             "Does the work of pslite-throughput without pslite, and always prints JSON.\n"
             "--buffers and --handler change nothing.\n",
             &driver.work);
  driver.link = link_open(work);
  size_t buffers_each = work->mode == MODE_PUSHPULL ? 2 : 1;
  char *buffers = bare_allocate(buffers_each * work->stride * work->inflight);
  driver.slots = bare_allocate(work->inflight * sizeof *driver.slots);
  for (size_t i = 0; i < work->inflight; i++) {
    char *values = buffers + i * buffers_each * work->stride;
    driver.slots[i].request =
        (struct request){.header.key = (uint32_t)i,
                         .values = (float *)values,
                         .out = (float *)(values + (buffers_each - 1) * work->stride)};
    floats_fill((float *)values, work->size, i, 1);
  }
  bool verified = measure(&driver);
  link_close(driver.link);
  free(driver.slots);
  free(buffers);
  return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
