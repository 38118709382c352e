#include "support/probe.h"

static void record(const struct probe_server *server, pslite_request *request) {
  struct sighting sighting = {.server = server->rank, .thread = pthread_self(), .fields = *request};
  for (size_t i = 0; i < request->key_count && i < PROBE_MAX_KEYS; i++) {
    sighting.keys[i] = request->keys[i];
    sighting.lengths[i] =
        request->lengths ? request->lengths[i] : request->values_size / request->key_count;
  }
  sighting.patterned = pattern_matches(request->values, request->values_size, PROBE_SEED);
  if (request->command == PROBE_HOLD) {
    if (request->operation & PSLITE_PUSH)
      expect_ok(pslite_keep_values(request));
    sighting.request = request;
  }
  struct probe *probe = server->probe;
  pthread_mutex_lock(&probe->lock);
  if (probe->seen < PROBE_MAX_SIGHTINGS)
    probe->sightings[probe->seen] = sighting;
  probe->seen++;
  pthread_mutex_unlock(&probe->lock);
}

static void answer(pslite_request *request) {
  if (!(request->operation & PSLITE_PULL)) {
    expect_ok(pslite_reply(request, NULL));
    return;
  }
  size_t length = request->pull_size / request->key_count;
  char *values = must_allocate(request->pull_size);
  for (size_t i = 0; i < request->key_count; i++)
    pattern_fill(values + i * length, length, request->keys[i]);
  expect_ok(pslite_reply(request, ANSWER(VALUES(values, request->pull_size))));
  free(values);
}

static void handle(void *context, pslite_request *request) {
  const struct probe_server *server = context;
  int32_t command = request->command;
  record(server, request);
  if (command == PROBE_BLOCK)
    wait_at_gate(&server->probe->open);
  if (command == PROBE_REJECT)
    expect_ok(pslite_reject(request, PROBE_REJECTION));
  else if (command != PROBE_HOLD)
    answer(request);
}

struct probe *probe_create(struct job *job) {
  struct probe *probe = job_memory(job, sizeof *probe);
  pthread_mutex_init(&probe->lock, NULL);
  probe->job = job;
  probe->app = ++job->last_app;
  probe->worker = job_open_worker(job, 0, probe->app, 0);
  return probe;
}

void probe_serve(struct probe *probe, int server, uint32_t flags) {
  probe->servers[server] = (struct probe_server){probe, server};
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = probe->app,
                                   .flags = flags,
                                   .handle = handle,
                                   .context = &probe->servers[server]};
  assert_ok(pslite_serve(probe->job->servers[server]->node, &options));
}

struct probe *probe_open(struct job *job) {
  struct probe *probe = probe_create(job);
  for (int server = 0; server < job->server_count; server++)
    probe_serve(probe, server, 0);
  return probe;
}

const struct sighting *probe_sighting(struct probe *probe, size_t index) {
  assert_true(index < PROBE_MAX_SIGHTINGS && index < probe->seen);
  return &probe->sightings[index];
}

const struct sighting *probe_await(struct probe *probe, size_t index) {
  await(probe->seen > index);
  return probe_sighting(probe, index);
}

void probe_answer(struct probe *probe, size_t index) {
  pslite_request *request = probe_await(probe, index)->request;
  assert_non_null(request);
  answer(request);
}

static int recorded(struct probe *probe) {
  size_t seen = probe->seen;
  assert_true(seen <= PROBE_MAX_SIGHTINGS);
  return (int)seen;
}

int probe_find(struct probe *probe, uint64_t key) {
  for (int i = 0; i < recorded(probe); i++)
    if (probe->sightings[i].keys[0] == key)
      return i;
  return -1;
}

int probe_count(struct probe *probe, uint64_t key) {
  int count = 0;
  for (int i = 0; i < recorded(probe); i++)
    count += probe->sightings[i].keys[0] == key;
  return count;
}

pslite_ticket *probe_block(struct probe *probe, int server) {
  size_t seen = probe->seen;
  probe->open = false;
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(server), .command = PROBE_BLOCK));
  probe_await(probe, seen);
  return ticket;
}

void assert_usable(struct probe *probe) {
  enum { FIRST = 4000 };
  size_t count = (size_t)probe->job->server_count;
  uint64_t values[JOB_MAX_RANKS] = {0};
  size_t size = count * sizeof *values;
  assert_ok(perform(pslite_push_pull, probe->worker,
                    TRANSFER(KEYS(FIRST, count), VALUES(values, size), OUT(values, size))));
  for (size_t i = 0; i < count; i++)
    assert_true(pattern_matches(&values[i], sizeof *values, FIRST + i));
}
