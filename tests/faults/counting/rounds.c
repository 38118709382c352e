/* The calls that all workers make together. After each, every count is known exactly. The last
 * number is no count: a worker adds to it to make all workers stop after the same call. */
#include "counting.h"

#define KEYS 48
#define FIRST_KEY 1000000 /* above those of counters.c */
#define NUMBERS ((size_t)KEYS * MOST_WORKERS)
#define REDUCED_NUMBERS 8000

struct round {
  uint64_t keys[KEYS];
  size_t count;
  float values[REDUCED_NUMBERS], out[REDUCED_NUMBERS];
};

static bool call_table(struct stream *stream, pslite_table *table, struct round *round) {
  pslite_ticket *ticket = NULL;
  pslite_table_call push = {.struct_size = sizeof push, .ids = round->keys, .id_count = KEYS};
  pslite_table_call pull = push;
  push.values = round->values;
  pull.out = round->out;
  push.values_size = pull.out_size = NUMBERS * sizeof(float);
  return complete(stream, pslite_table_push_round(table, &push, &ticket), &ticket) &&
         complete(stream, pslite_table_pull(table, &pull, &ticket), &ticket);
}

static bool call_round(struct stream *stream, pslite_group *group, struct round *round) {
  pslite_ticket *ticket = NULL;
  pslite_transfer share = {.struct_size = sizeof share,
                           .keys = round->keys,
                           .key_count = KEYS,
                           .values = round->values,
                           .values_size = NUMBERS * sizeof(float),
                           .out = round->out,
                           .out_size = NUMBERS * sizeof(float)};
  return complete(stream, pslite_push_round(group, &share, &ticket), &ticket);
}

static bool call_all_reduce(struct stream *stream, pslite_group *group, struct round *round) {
  pslite_ticket *ticket = NULL;
  pslite_collective sum = {.struct_size = sizeof sum,
                           .values = round->values,
                           .out = round->out,
                           .size = sizeof round->out};
  return complete(stream, pslite_all_reduce(group, &sum, &ticket), &ticket);
}

static bool check_counts(const struct stream *stream, const struct round *round, float expected) {
  for (size_t i = 0; i + 1 < round->count; i++)
    if (round->out[i] != expected) {
      report_violation("%s: number %zu is %g, not %g", stream_names[stream->kind], i, round->out[i],
                       expected);
      return false;
    }
  return true;
}

static void prepare(const struct stream *stream, struct round *round, size_t count, float one) {
  round->count = count;
  for (size_t i = 0; i < KEYS; i++)
    round->keys[i] = FIRST_KEY + i;
  for (size_t i = stream->rank; i < count; i += stream->workers)
    round->values[i] = one;
}

void *count_together(void *argument) {
  struct stream *stream = argument;
  bool is_table = stream->kind == TABLE_ROUNDS;
  pslite_table *table = is_table ? open_counting_table(stream, MOST_WORKERS) : NULL;
  pslite_group *group = NULL;
  if (!is_table)
    require_ok(pslite_group_open(stream->node, NULL, &group));
  struct round round = {0}, sum = {0};
  float one = is_table ? -1 : 1;
  prepare(stream, &round, NUMBERS, one);
  prepare(stream, &sum, REDUCED_NUMBERS, 1);
  for (; (table || group) && round.out[NUMBERS - 1] == 0; stream->steps++) {
    round.values[NUMBERS - 1] = stream->is_stopping ? one : 0;
    if (!(table ? call_table(stream, table, &round) : call_round(stream, group, &round)) ||
        !check_counts(stream, &round, (float)(stream->steps + 1)))
      break;
    if (stream->kind == ROUNDS_AND_SUMS &&
        !(call_all_reduce(stream, group, &sum) && check_counts(stream, &sum, 1)))
      break;
    rest(stream);
  }
  return NULL;
}
