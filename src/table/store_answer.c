#include "table/store_answer.h"

#include "transport/server/answer.h"

#include <stdlib.h>
#include <string.h>

/* Copying a smaller answer delays other requests by no more than a millisecond or two. */
#define LEAST_STEPPED_ANSWER (16 * MIB)
#define STEP_SIZE (2 * MIB)

/* The size and layout of the answer to a pull. */
struct shape {
  size_t size;
  size_t absent_length; /* the size of the zeros that stand for each key that was never pushed */
  bool is_ragged;
};

/* The keys that were never pushed get equal parts of the space that the other keys leave over. */
static struct shape measure(const struct store *store, const pslite_request *request,
                            const struct selection *selection) {
  size_t numbers = 0, absent = 0;
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    if (run.position == ABSENT)
      absent += run.count;
    else
      numbers += table_extent(&store->table, run);
  }
  size_t known = numbers * store->type->size;
  size_t length = absent && request->pull_size > known ? (request->pull_size - known) / absent : 0;
  bool absent_differ = absent && length != store->table.each * store->type->size;
  return (struct shape){known + absent * length, length,
                        request->key_count > max_size(absent, 1) &&
                            (store->table.is_ragged || absent_differ)};
}

static void list_lengths(const struct store *store, const struct selection *selection,
                         size_t absent_length, uint64_t *lengths) {
  for (size_t i = 0; i < selection->count; i++) {
    struct run run = selection->runs[i];
    for (uint32_t j = 0; j < run.count; j++)
      *lengths++ = run.position == ABSENT
                       ? absent_length
                       : table_length(&store->table, run.position + j) * store->type->size;
  }
}

static struct served *served_of(pslite_request *request) {
  return CONTAINER_OF(request, struct served, request);
}

static void copy_values(const struct store *store, const struct selection *selection,
                        size_t absent_length, char *out) {
  for (size_t i = 0; i < selection->count; i++) {
    store_prefetch(store, &store->values, selection, i);
    struct run run = selection->runs[i];
    size_t zeros = run.count * absent_length;
    out = run.position == ABSENT ? (char *)memset(out, 0, zeros) + zeros
                                 : store_read(store, store->type, run, out);
  }
}

static void send_values(const struct store *store, pslite_request *request,
                        const struct selection *selection, struct shape shape, const void *values) {
  uint64_t *lengths = shape.is_ragged ? malloc(request->key_count * sizeof *lengths) : NULL;
  if (shape.is_ragged && !lengths) {
    (void)pslite_reject(request, "there is no memory for the lengths of the answer");
    return;
  }
  if (lengths)
    list_lengths(store, selection, shape.absent_length, lengths);
  (void)pslite_reply(request, &(pslite_answer){.struct_size = sizeof(pslite_answer),
                                               .values = values,
                                               .values_size = shape.size,
                                               .lengths = lengths});
  free(lengths);
}

/* ---- Answering in steps ---- */

/* Copies at most `size` more bytes of the open answer, and sends it if it is then whole. */
static void copy_step(struct store *store, size_t size) {
  struct stepped_answer *open = &store->stepped;
  const struct type_loops *type = store->type;
  const uint64_t *push_counts = store->push_counts.address;
  size_t left = table_extent(&store->table, open->run) - open->copied;
  size_t count = min_size(left, size / type->size);
  const char *values = store_address(store, &store->values, open->run.position);
  type->get(open->buffer + open->copied * type->size, values + open->copied * type->sum_size, count,
            push_counts ? max_size(push_counts[open->run.position], 1) : 1);
  open->copied += count;
  if (count < left)
    return;
  struct selection selection = {&open->run, 1, 1};
  send_values(store, open->request, &selection, measure(store, open->request, &selection),
              open->buffer);
  open->request = NULL;
}

void store_finish_answer(struct store *store) {
  if (store->stepped.request)
    copy_step(store, SIZE_MAX);
}

void store_make_way(struct store *store, const struct selection *selection) {
  const struct stepped_answer *open = &store->stepped;
  for (size_t i = 0; UNLIKELY(open->request) && i < selection->count; i++) {
    struct run run = selection->runs[i];
    if (run.position < (size_t)open->run.position + open->run.count &&
        open->run.position < (size_t)run.position + run.count)
      store_finish_answer(store);
  }
}

static void queue_step(struct task *task);

/* The loop polls its links between two of these callbacks. */
static void take_step(struct task *task) {
  struct store *store = CONTAINER_OF(task, struct store, stepped.task);
  struct stepped_answer *open = &store->stepped;
  pthread_mutex_lock(&store->lock);
  if (open->request)
    copy_step(store, STEP_SIZE);
  task->run = queue_step;
  if (open->request)
    loop_run_after_callbacks(open->loop, task);
  else
    open->loop = NULL;
  pthread_mutex_unlock(&store->lock);
}

static void queue_step(struct task *task) {
  task->run = take_step;
  loop_queue_callback(CONTAINER_OF(task, struct stepped_answer, task)->loop, task);
}

/* A step copies contiguous numbers that have one divisor. */
static bool suits_steps(const struct store *store, const struct selection *selection) {
  return selection->count == 1 && selection->runs->position != ABSENT &&
         (store->rule != PSLITE_AVERAGE || selection->runs->count == 1);
}

static void begin_steps(struct store *store, pslite_request *request, struct run run,
                        char *buffer) {
  struct stepped_answer *open = &store->stepped;
  open->request = request;
  open->run = run;
  open->buffer = buffer;
  open->copied = 0;
  if (open->loop)
    return;
  open->loop = &served_of(request)->lane->loop;
  open->task.run = queue_step;
  loop_run_after_callbacks(open->loop, &open->task);
}

void store_answer(struct store *store, pslite_request *request, const struct selection *selection,
                  bool may_take_steps) {
  if (!(request->operation & PSLITE_PULL)) {
    (void)pslite_reply(request, NULL);
    return;
  }
  struct shape shape = measure(store, request, selection);
  bool is_large = shape.size >= LEAST_STEPPED_ANSWER;
  if (is_large)
    store_finish_answer(store);
  struct error error;
  void *buffer = NULL;
  if (answer_get_buffer(served_of(request), shape.size, true, &buffer, &error) != PSLITE_OK) {
    (void)pslite_reject(request, error.text);
  } else if (is_large && may_take_steps && suits_steps(store, selection)) {
    begin_steps(store, request, selection->runs[0], buffer);
  } else {
    copy_values(store, selection, shape.absent_length, buffer);
    send_values(store, request, selection, shape, buffer);
  }
}
