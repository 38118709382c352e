#include "communicator/model.h"

#include <math.h>

/* A buffer repeats itself after this many values, so the model computes only that many. The number
 * is prime, so a misplaced piece shows. */
#define PERIOD 251
#define MAX_BATCH 3
#define GUARD 16

enum family { FLOATS, SIGNED, UNSIGNED, BOOLEANS };

static const struct model_type {
  const char *name;
  size_t size; /* of one number */
  enum family family;
  pslite_type float_type;
  size_t numbers; /* in one value */
} types[] = {{"float32", 4, FLOATS, PSLITE_FLOAT32, 1},
             {"float64", 8, FLOATS, PSLITE_FLOAT64, 1},
             {"float16", 2, FLOATS, PSLITE_FLOAT16, 1},
             {"bfloat16", 2, FLOATS, PSLITE_BFLOAT16, 1},
             {"complex64", 4, FLOATS, PSLITE_FLOAT32, 2},
             {"complex128", 8, FLOATS, PSLITE_FLOAT64, 2},
             {"int8", 1, SIGNED, 0, 1},
             {"int16", 2, SIGNED, 0, 1},
             {"int32", 4, SIGNED, 0, 1},
             {"int64", 8, SIGNED, 0, 1},
             {"uint8", 1, UNSIGNED, 0, 1},
             {"uint16", 2, UNSIGNED, 0, 1},
             {"uint32", 4, UNSIGNED, 0, 1},
             {"uint64", 8, UNSIGNED, 0, 1},
             {"bool", 1, BOOLEANS, 0, 1}};

struct period {
  _Alignas(8) char bytes[PERIOD * 8];
};

struct model_buffer {
  char *address;
  size_t size;
  struct period expected; /* after the collective */
};

struct model_member {
  struct model_buffer inputs[JOB_MAX_RANKS], outputs[JOB_MAX_RANKS];
  size_t input_count, output_count;
  uint64_t memory_choice;
  pslite_ticket *ticket;
};

struct model_call {
  struct model *model;
  pslite_operation_kind kind;
  pslite_reduction reduction;
  const struct model_type *type;
  int count, root;
  struct model_member members[JOB_MAX_RANKS];
};

/* ---- Numbers ---- */

static uint64_t integer_at(const struct model_type *type, const char *bytes, size_t index) {
  uint64_t bits = 0, sign = UINT64_C(1) << (8 * type->size - 1);
  memcpy(&bits, bytes + index * type->size, type->size);
  return type->family == SIGNED ? (bits ^ sign) - sign : bits;
}

/* Every result is exact as a float32, and many are not as a 16-bit float. */
static struct period random_period(struct model_call *call) {
  const struct model_type *type = call->type;
  struct period period = {{0}};
  double bound = call->reduction == PSLITE_REDUCTION_PRODUCT ? 5 : 255;
  for (size_t i = 0; i < PERIOD; i++) {
    uint64_t bits = random_next(&call->model->random);
    /* A GPU and a CPU make NaNs with different bits, and each may reduce a part of one buffer. */
    bool is_nan = !(bits >> 56) && !call->model->memory;
    double number = is_nan ? NAN : fmod((double)(uint32_t)bits, 2 * bound + 1) - bound;
    bits = type->family == BOOLEANS ? bits >> 63 : bits;
    if (type->family == FLOATS)
      set_number(type->float_type, period.bytes, i, number);
    else
      memcpy(period.bytes + i * type->size, &bits, type->size);
  }
  return period;
}

static double reduce_floats(pslite_reduction reduction, double a, double b) {
  if (isnan(a) || isnan(b))
    return NAN;
  if (reduction == PSLITE_REDUCTION_MIN || reduction == PSLITE_REDUCTION_MAX)
    return (a < b) == (reduction == PSLITE_REDUCTION_MIN) ? a : b;
  return reduction == PSLITE_REDUCTION_PRODUCT ? a * b : a + b;
}

static uint64_t reduce_integers(const struct model_call *call, uint64_t a, uint64_t b) {
  bool is_less = call->type->family == SIGNED ? (int64_t)a < (int64_t)b : a < b;
  const uint64_t results[] = {a + b, a + b, is_less ? a : b, is_less ? b : a,
                              a * b, a & b, a | b,           a ^ b};
  return call->type->family == BOOLEANS ? results[call->reduction] != 0 : results[call->reduction];
}

static void reduce_number(const struct model_call *call, size_t input, size_t i, char *result) {
  const struct model_type *type = call->type;
  int64_t divisor = call->reduction == PSLITE_REDUCTION_AVERAGE ? call->count : 1;
  double number = 0;
  uint64_t bits = 0;
  for (int rank = 0; rank < call->count; rank++) {
    const char *bytes = call->members[rank].inputs[input].expected.bytes;
    if (type->family == FLOATS) {
      double next = number_at(type->float_type, bytes, i);
      number = rank ? reduce_floats(call->reduction, number, next) : next;
    } else {
      bits = rank ? reduce_integers(call, bits, integer_at(type, bytes, i))
                  : integer_at(type, bytes, i);
    }
  }
  if (type->family == FLOATS) {
    set_number(type->float_type, result, i, number / (double)divisor);
    return;
  }
  bits = integer_at(type, (const char *)&bits, 0);
  bits = type->family == SIGNED ? (uint64_t)((int64_t)bits / divisor) : bits / (uint64_t)divisor;
  memcpy(result + i * type->size, &bits, type->size);
}

/* ---- Buffers ---- */

static char *repeat(const struct model_call *call, const struct period *period, size_t size) {
  size_t step = PERIOD * call->type->size;
  char *bytes = must_allocate(size + GUARD);
  for (size_t done = 0; done < size; done += step)
    memcpy(bytes + done, period->bytes, size - done < step ? size - done : step);
  memset(bytes + size, 0x5a, GUARD);
  return bytes;
}

static void fill(struct model_call *call, int rank, struct model_buffer *buffer, size_t size) {
  const struct model_memory *memory = call->model->memory;
  *buffer = (struct model_buffer){.size = size, .expected = random_period(call)};
  char *bytes = buffer->address = repeat(call, &buffer->expected, size);
  if (!memory)
    return;
  buffer->address = memory->allocate(size + GUARD, call->members[rank].memory_choice);
  memory->copy(buffer->address, bytes, size + GUARD);
  free(bytes);
}

static void check(const struct model_call *call, const struct model_buffer *buffer) {
  char *expected = repeat(call, &buffer->expected, buffer->size), *found = buffer->address;
  if (call->model->memory)
    call->model->memory->copy(found = must_allocate(buffer->size + GUARD), buffer->address,
                              buffer->size + GUARD);
  /* NaNs may have other bits, so the first period is compared number by number. */
  size_t step = PERIOD * call->type->size, head = buffer->size < step ? buffer->size : step;
  if (call->type->family == FLOATS)
    assert_same_numbers(call->type->float_type, found, expected, head / call->type->size);
  else
    assert_true(memcmp(found, expected, head) == 0);
  assert_true(memcmp(found, found + head, buffer->size - head) == 0);
  assert_true(memcmp(found + buffer->size, expected + buffer->size, GUARD) == 0);
  if (call->model->memory)
    free(found);
  free(expected);
}

static size_t random_size(struct model_call *call) {
  uint64_t *random = &call->model->random;
  const size_t bounds[] = {
      1, 100, 10 * KIB, 150 * KIB, call->model->large_size, call->model->large_size};
  size_t size = call->model->type
                    ? call->model->large_size - random_below(random, 1000)
                    : random_below(random, bounds[random_below(random, COUNT(bounds))]);
  size_t value_size = call->type->size * call->type->numbers;
  return size / value_size * value_size;
}

/* ---- Collectives ---- */

static void make_inputs(struct model_call *call) {
  pslite_operation_kind kind = call->kind;
  bool has_input_for_each =
      kind == PSLITE_REDUCE_SCATTER || kind == PSLITE_SCATTER || kind == PSLITE_ALL_TO_ALL;
  bool is_reduced =
      kind == PSLITE_ALL_REDUCE || kind == PSLITE_REDUCE || kind == PSLITE_REDUCE_SCATTER;
  for (int rank = 0; rank < call->count; rank++) {
    struct model_member *member = &call->members[rank];
    member->memory_choice = random_next(&call->model->random);
    member->input_count = has_input_for_each ? (size_t)call->count : kind != PSLITE_BARRIER;
    if ((kind == PSLITE_BROADCAST || kind == PSLITE_SCATTER) && rank != call->root)
      member->input_count = 0;
    size_t parts = kind == PSLITE_ALL_TO_ALL ? 2 : 1, unit = call->type->size * call->type->numbers;
    for (size_t i = 0; i < member->input_count; i++)
      fill(call, rank, &member->inputs[i],
           is_reduced && rank ? call->members[0].inputs[i].size
                              : random_size(call) / unit / parts * unit);
  }
}

/* Adds an output that must end up like `source`. An output for the member's own input `own` is
 * often that input itself. */
static void add_output(struct model_call *call, int rank, struct model_buffer source,
                       struct model_buffer *own) {
  struct model_member *member = &call->members[rank];
  struct model_buffer *output = &member->outputs[member->output_count++];
  if (own && random_below(&call->model->random, 2))
    *output = *own;
  else
    fill(call, rank, output, source.size);
  output->expected = source.expected;
}

static struct model_buffer reduced(const struct model_call *call, size_t input) {
  struct model_buffer result = {.size = call->members[0].inputs[input].size};
  for (size_t i = 0; i < PERIOD; i++)
    reduce_number(call, input, i, result.expected.bytes);
  return result;
}

static void make_outputs(struct model_call *call, int rank) {
  struct model_buffer *own = call->members[rank].inputs, *roots = call->members[call->root].inputs;
  pslite_operation_kind kind = call->kind;
  bool is_root = rank == call->root;
  size_t index = kind == PSLITE_ALL_TO_ALL || kind == PSLITE_REDUCE_SCATTER ? (size_t)rank : 0;
  if (kind == PSLITE_ALL_REDUCE || kind == PSLITE_REDUCE_SCATTER ||
      (kind == PSLITE_REDUCE && is_root))
    add_output(call, rank, reduced(call, index), &own[index]);
  else if (kind == PSLITE_BROADCAST && !is_root)
    add_output(call, rank, roots[0], NULL);
  else if (kind == PSLITE_SCATTER)
    add_output(call, rank, roots[rank], is_root ? &own[rank] : NULL);
  else if (kind == PSLITE_ALL_GATHER || kind == PSLITE_ALL_TO_ALL ||
           (kind == PSLITE_GATHER && is_root))
    for (int other = 0; other < call->count; other++)
      add_output(call, rank, call->members[other].inputs[index],
                 other == rank ? &own[index] : NULL);
}

static bool has_reduction(const struct model_call *call) {
  if (call->type->numbers == 2 || call->model->type)
    return call->reduction <= PSLITE_REDUCTION_AVERAGE;
  return call->type->family == FLOATS
             ? call->reduction <= PSLITE_REDUCTION_PRODUCT
             : call->type->family != BOOLEANS || call->reduction != PSLITE_REDUCTION_AVERAGE;
}

static void make_call(struct model_call *call, struct model *model, int count) {
  static const pslite_operation_kind kinds[] = {
      PSLITE_BARRIER,   PSLITE_ALL_REDUCE, PSLITE_ALL_REDUCE, PSLITE_REDUCE,  PSLITE_REDUCE_SCATTER,
      PSLITE_BROADCAST, PSLITE_ALL_GATHER, PSLITE_GATHER,     PSLITE_SCATTER, PSLITE_ALL_TO_ALL};
  uint64_t *random = &model->random;
  *call = (struct model_call){.model = model, .count = count};
  call->kind = model->kind ? model->kind : kinds[random_below(random, COUNT(kinds))];
  call->root = (int)random_below(random, (size_t)count);
  do {
    call->type = &types[random_below(random, COUNT(types))];
    call->reduction = (pslite_reduction)random_below(random, PSLITE_REDUCTION_XOR + 1);
  } while (!has_reduction(call) || (model->type && strcmp(model->type, call->type->name) != 0));
  make_inputs(call);
  for (int rank = 0; rank < count; rank++)
    make_outputs(call, rank);
}

static void start_member(struct model_call *call, const struct team *team, int rank) {
  struct model_member *member = &call->members[rank];
  pslite_span inputs[JOB_MAX_RANKS], outputs[JOB_MAX_RANKS];
  for (size_t i = 0; i < JOB_MAX_RANKS; i++) {
    inputs[i] = (pslite_span){member->inputs[i].address, member->inputs[i].size};
    outputs[i] = (pslite_span){member->outputs[i].address, member->outputs[i].size};
  }
  member->ticket =
      start(team, rank,
            OPERATION(call->kind, .reduction = call->reduction, .type = call->type->name,
                      .inputs = inputs, .input_count = member->input_count, .outputs = outputs,
                      .output_count = member->output_count, .peer = call->root));
}

/* The buffers are freed at once, so that a sanitizer sees it if the library touches them later. */
static void finish_member(struct model_call *call, struct model_member *member) {
  assert_ok(settle(member->ticket));
  for (size_t i = 0; i < member->output_count + member->input_count; i++) {
    bool is_output = i < member->output_count;
    struct model_buffer *buffer =
        is_output ? &member->outputs[i] : &member->inputs[i - member->output_count];
    for (size_t j = 0; is_output && j < member->input_count; j++)
      if (member->inputs[j].address == buffer->address)
        member->inputs[j].address = NULL;
    if (buffer->address)
      check(call, buffer);
    if (!call->model->memory)
      free(buffer->address);
  }
}

/* Half of the teams have all workers. */
static struct team random_team(struct model *model, struct job *job) {
  char workers[] = "01234567";
  size_t all = (size_t)job->worker_count;
  for (size_t i = 1; i < all; i++) {
    size_t other = random_below(&model->random, i + 1);
    char moved = workers[other];
    workers[other] = workers[i];
    workers[i] = moved;
  }
  bool has_all = model->type || random_below(&model->random, 2);
  workers[has_all ? all : 1 + random_below(&model->random, all)] = '\0';
  return team_open(job, workers, 0);
}

void model_run(struct model *model, struct job *job, size_t count) {
  struct model_call *calls = test_memory(MAX_BATCH * sizeof *calls);
  while (count) {
    struct team team = random_team(model, job);
    size_t batch = 1 + random_below(&model->random, count < MAX_BATCH ? count : MAX_BATCH);
    for (size_t i = 0; i < batch; i++)
      make_call(&calls[i], model, team.count);
    for (int rank = 0; rank < team.count; rank++)
      for (size_t i = 0; i < batch; i++)
        start_member(&calls[i], &team, rank);
    for (int rank = 0; rank < team.count; rank++) {
      for (size_t i = 0; i < batch; i++)
        finish_member(&calls[i], &calls[i].members[rank]);
      pslite_communicator_close(team.members[rank]);
    }
    if (model->memory)
      model->memory->free_all();
    count -= batch;
  }
}
