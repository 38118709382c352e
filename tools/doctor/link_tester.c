/* Checks and times one link. Every value that is sent is a prefix of a pattern that both ends know,
 * so the receiver can check every byte. */
#include "doctor/doctor.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

#define VALUE_SIZE ((size_t)1 << 20)
#define SMALL_SIZE 8
#define MAX_BATCH 16
#define MIN_SAMPLES 5
#define MAX_SAMPLES 1000
#define DEADLINE_SECONDS 60

/* The tester is allocated with pslite_alloc, so the pattern can be sent without a copy. */
struct link_tester {
  uint64_t pattern[VALUE_SIZE / sizeof(uint64_t)];
  pslite_node *node;
  pslite_worker *worker;
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void handle(void *context, pslite_request *request) {
  const struct link_tester *tester = context;
  size_t size = request->values_size;
  pslite_answer answer = {
      .struct_size = sizeof answer, .values = tester->pattern, .values_size = VALUE_SIZE};
  if (size > VALUE_SIZE || (size && memcmp(request->values, tester->pattern, size) != 0))
    pslite_reject(request, "a pushed value arrived changed");
  else
    pslite_reply(request, request->operation & PSLITE_PULL ? &answer : NULL);
}

/* The placement of the tester's keys: key N is on server N. */
static int place_at_key(void *context, uint64_t key, int server_count) {
  (void)context;
  (void)server_count;
  return (int)key;
}

pslite_status link_tester_open(pslite_node *node, struct link_tester **opened) {
  pslite_status status = pslite_alloc(node, sizeof **opened, (void **)opened);
  if (status != PSLITE_OK)
    return status;
  struct link_tester *tester = *opened;
  tester->node = node;
  for (size_t i = 0; i < VALUE_SIZE / sizeof(uint64_t); i++)
    tester->pattern[i] = (i + 1) * UINT64_C(0x9e3779b97f4a7c15);
  pslite_server_options serving = {
      .struct_size = sizeof serving, .handle = handle, .context = tester};
  pslite_worker_options working = {.struct_size = sizeof working, .placement = place_at_key};
  if (pslite_roles(node) & PSLITE_SERVER)
    status = pslite_serve(node, &serving);
  if (status == PSLITE_OK && (pslite_roles(node) & PSLITE_WORKER))
    status = pslite_worker_open(node, &working, &tester->worker);
  return status;
}

static pslite_transfer transfer_to(const uint64_t *server) {
  return (pslite_transfer){.struct_size = sizeof(pslite_transfer),
                           .keys = server,
                           .key_count = 1,
                           .deadline = DEADLINE_SECONDS};
}

static pslite_status check_pull(struct link_tester *tester, const uint64_t *server, bool *intact) {
  pslite_transfer transfer = transfer_to(server);
  pslite_ticket *ticket = NULL;
  const void *values = NULL;
  size_t size = 0;
  pslite_status status = pslite_pull(tester->worker, &transfer, &ticket);
  if (status == PSLITE_OK)
    status = pslite_wait(ticket, PSLITE_FOREVER);
  if (status == PSLITE_OK)
    status = pslite_get_pulled(ticket, &values, &size, NULL);
  *intact = status == PSLITE_OK && size == VALUE_SIZE && memcmp(values, tester->pattern, size) == 0;
  pslite_release(ticket);
  return status;
}

static pslite_status time_pushes(struct link_tester *tester, const uint64_t *server, size_t size,
                                 size_t count, double *seconds) {
  pslite_transfer transfer = transfer_to(server);
  transfer.values = tester->pattern;
  transfer.values_size = size;
  pslite_status status = PSLITE_OK;
  double start = now();
  for (size_t i = 0; i < count && status == PSLITE_OK; i++)
    status = pslite_push(tester->worker, &transfer, NULL);
  pslite_status waited = pslite_wait_all(tester->worker, PSLITE_FOREVER);
  *seconds = now() - start;
  return status == PSLITE_OK ? waited : status;
}

static pslite_status measure_latency(struct link_tester *tester, const uint64_t *server, double end,
                                     double *latency_us) {
  double samples[MAX_SAMPLES];
  size_t count = 0;
  pslite_status status = PSLITE_OK;
  while (status == PSLITE_OK && count < MAX_SAMPLES && (count < MIN_SAMPLES || now() < end))
    status = time_pushes(tester, server, SMALL_SIZE, 1, &samples[count++]);
  *latency_us = median(samples, count) * 1e6;
  return status;
}

/* Takes the rate of the fastest batch, because other work on the hosts can only slow a batch. */
static pslite_status measure_bandwidth(struct link_tester *tester, const uint64_t *server,
                                       double end, double *gbps) {
  pslite_status status = PSLITE_OK;
  for (size_t batch = 1; status == PSLITE_OK && (batch == 1 || now() < end);
       batch = batch < MAX_BATCH ? 2 * batch : batch) {
    double seconds = 0;
    status = time_pushes(tester, server, VALUE_SIZE, batch, &seconds);
    double rate = (double)(batch * VALUE_SIZE * 8) / seconds * 1e-9;
    *gbps = rate > *gbps ? rate : *gbps;
  }
  return status;
}

bool link_tester_measure(struct link_tester *tester, int server, double seconds, struct pair *pair,
                         char error[NOTE_CAPACITY]) {
  uint64_t key = (uint64_t)server;
  pslite_peer_info peer = {.struct_size = sizeof peer};
  *pair = (struct pair){0};
  if (pslite_get_peer(tester->node, PSLITE_SERVER, server, &peer) == PSLITE_OK && peer.van)
    snprintf(pair->van, sizeof pair->van, "%s", peer.van);
  bool intact = false;
  pslite_status status = check_pull(tester, &key, &intact);
  if (intact)
    status = measure_latency(tester, &key, now() + seconds / 3, &pair->latency_us);
  if (intact && status == PSLITE_OK)
    status = measure_bandwidth(tester, &key, now() + seconds * 2 / 3, &pair->gbps);
  if (intact && status == PSLITE_OK)
    return true;
  pair->latency_us = pair->gbps = 0;
  snprintf(error, NOTE_CAPACITY, "with server %d: %s", server,
           status == PSLITE_OK ? "a pulled value arrived changed" : pslite_last_error());
  return false;
}
