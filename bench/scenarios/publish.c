#include "scenario.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char scenario_about[] =
    "Publishes (--mode push) or fetches (--mode pull) a transformer of about --size, which has "
    "291\n"
    "tensors. Takes turns with a plain push or pull of as many bytes, as --inflight equal values "
    "for\n"
    "each server, which the summing server stores. Gives both speeds, and their ratio.\n";
const bool scenario_takes_chunks = false;

#define LAYERS 24
#define TENSOR_COUNT (12 * LAYERS + 3)
#define WARM_UP_TURNS 3
#define MAX_TURNS 1000

struct model {
  pslite_tensor tensors[TENSOR_COUNT];
  char names[TENSOR_COUNT][8];
  size_t count, size;
};

void scenario_serve(struct job *job) {
  pslite_aggregate_options options = {
      .struct_size = sizeof options, .app = SCENARIO_APP, .rule = PSLITE_ASSIGN};
  require(pslite_aggregate(job->node, &options));
}

static void add_tensor(struct job *job, struct model *model, size_t numbers) {
  size_t index = model->count++, size = numbers * sizeof(float);
  snprintf(model->names[index], sizeof model->names[index], "%zu", index);
  model->tensors[index] = (pslite_tensor){
      .name = model->names[index], .type = "bytes", .address = job_buffer(job, size), .size = size};
  model->size += size;
}

/* Each layer has four matrices and eight vectors, as in GPT-2. */
static void make_model(struct job *job, struct model *model) {
  static const size_t matrices[] = {3, 1, 4, 4}, vectors[] = {1, 1, 3, 1, 1, 1, 4, 1};
  const size_t embedding = 48;
  size_t width = 16;
  while ((12 * LAYERS + embedding) * width * width * sizeof(float) < job->work.size)
    width += 16;
  add_tensor(job, model, embedding * width * width);
  for (size_t i = 0; i < (size_t)4 * LAYERS; i++) {
    add_tensor(job, model, matrices[i % 4] * width * width);
    add_tensor(job, model, vectors[2 * i % 8] * width);
    add_tensor(job, model, vectors[(2 * i + 1) % 8] * width);
  }
  add_tensor(job, model, width);
  add_tensor(job, model, width);
}

static double time_version(struct job *job, const struct model *model, enum mode mode) {
  pslite_publish_options publish = {.struct_size = sizeof publish,
                                    .name = "model",
                                    .tensors = model->tensors,
                                    .tensor_count = model->count};
  pslite_fetch_options fetch = {.struct_size = sizeof fetch,
                                .name = "model",
                                .out = model->tensors,
                                .out_count = model->count};
  int64_t start = latency_now();
  pslite_ticket *ticket = NULL;
  require(mode == MODE_PUSH ? pslite_publish(job->node, &publish, &ticket)
                            : pslite_fetch(job->node, &fetch, &ticket));
  return (double)job_finish(ticket, start);
}

/* The values of the plain requests. */
struct values {
  pslite_worker *worker;
  char *bytes;
  uint64_t *keys;
  size_t count, size;
};

static double time_plain(const struct values *values, enum mode mode) {
  int64_t start = latency_now();
  for (size_t i = 0; i < values->count; i++)
    pslite_release(job_issue(values->worker, mode, &values->keys[i],
                             values->bytes + i * values->size, values->size));
  require(pslite_wait_all(values->worker, PSLITE_FOREVER));
  return (double)(latency_now() - start);
}

static void verify(struct job *job, const struct model *model) {
  for (size_t i = 0; i < model->count; i++)
    memset(model->tensors[i].address, (int)i, model->tensors[i].size);
  time_version(job, model, MODE_PUSH);
  for (size_t i = 0; i < model->count; i++)
    memset(model->tensors[i].address, (int)i + 1, model->tensors[i].size);
  time_version(job, model, MODE_PULL);
  for (size_t i = 0; i < model->count; i++) {
    const unsigned char *bytes = model->tensors[i].address;
    if (bytes[0] != (unsigned char)i || memcmp(bytes, bytes + 1, model->tensors[i].size - 1) != 0) {
      fprintf(stderr, "scenario: tensor %zu is not what was published\n", i);
      _Exit(EXIT_FAILURE);
    }
  }
}

static int compare(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *numbers, size_t count) {
  qsort(numbers, count, sizeof *numbers, compare);
  return numbers[count / 2];
}

void scenario_run(struct job *job) {
  static struct model model;
  static double ours[MAX_TURNS], plain[MAX_TURNS];
  enum mode mode = job->work.mode;
  make_model(job, &model);
  struct values values = {.worker = job_open_scenario_app(job),
                          .bytes = job_buffer(job, model.size),
                          .count =
                              job->work.inflight * (size_t)pslite_count(job->node, PSLITE_SERVER)};
  values.size = model.size / values.count / CACHE_LINE * CACHE_LINE;
  values.keys = job_buffer(job, values.count * sizeof *values.keys);
  for (size_t i = 0; i < values.count; i++)
    values.keys[i] = i;
  for (int turn = 0; turn < WARM_UP_TURNS; turn++) {
    time_version(job, &model, turn ? mode : MODE_PUSH);
    time_plain(&values, turn ? mode : MODE_PUSH);
  }
  size_t turns = 0;
  for (int64_t end = latency_deadline(job->work.seconds);
       turns < MAX_TURNS && (!turns || latency_now() < end); turns++) {
    ours[turns] = time_version(job, &model, mode);
    plain[turns] = time_plain(&values, mode);
  }
  verify(job, &model);
  double gbps = 8 * (double)model.size / median(ours, turns);
  double plain_gbps = 8 * (double)(values.count * values.size) / median(plain, turns);
  job_report(job, "gbps", gbps);
  job_report(job, "plain_gbps", plain_gbps);
  job_report(job, "of_plain", gbps / plain_gbps);
}
