#include "support/store.h"

#include <search.h>

struct item {
  uint64_t key;
  size_t size;
  char bytes[];
};

/* A request's `user`, for values that lie outside the request. */
struct arrival {
  char *values;
  size_t filled;
  bool placed;
};

struct errand {
  struct errand *next;
  pslite_request *request;
  void *values; /* a copy or taken values; NULL if they were kept */
};

/* One server's part of the map. */
struct store {
  enum store_kind kind;
  pslite_node *node;
  pthread_mutex_t lock; /* of the entries and the errands */
  void *entries;
  atomic_int loans, arrivals; /* not yet returned */

  pthread_t clerk; /* answers the errands in order */
  pthread_cond_t changed;
  struct errand *errands, **last_errand;
  bool closing;
};

struct loan {
  struct store *store;
  void *values;
  size_t size;
  bool allocated;
};

static int compare_keys(const void *left, const void *right) {
  uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
  return (a > b) - (a < b);
}

static size_t pushed_length(const pslite_request *request, size_t index) {
  return request->lengths ? request->lengths[index] : request->values_size / request->key_count;
}

static void put_values(struct store *store, const pslite_request *request, const char *values) {
  if (!(request->operation & PSLITE_PUSH))
    return;
  size_t offset = 0;
  pthread_mutex_lock(&store->lock);
  for (size_t i = 0; i < request->key_count; i++) {
    size_t size = pushed_length(request, i);
    struct item *entry = must_allocate(sizeof *entry + size);
    *entry = (struct item){.key = request->keys[i], .size = size};
    if (size)
      memcpy(entry->bytes, values + offset, size);
    offset += size;
    struct item **slot = tsearch(entry, &store->entries, compare_keys);
    if (*slot != entry) {
      free(*slot);
      *slot = entry;
    }
  }
  pthread_mutex_unlock(&store->lock);
  expect(offset == request->values_size);
}

static const struct item *find(struct store *store, const uint64_t *key) {
  static const struct item empty;
  struct item **slot = tfind(key, &store->entries, compare_keys);
  return slot ? *slot : &empty;
}

/* Spoils the bytes, so that a release that comes too early shows in the worker's buffer. */
static void return_loan(void *context) {
  struct loan *loan = context;
  memset(loan->values, 0xdd, loan->size);
  if (loan->allocated)
    expect_ok(pslite_free(loan->store->node, loan->values));
  else
    free(loan->values);
  loan->store->loans--;
  free(loan);
}

static char *prepare_answer(struct store *store, pslite_request *request, pslite_answer *answer) {
  size_t size = answer->values_size;
  void *values = NULL;
  if (request->command == STORE_REPLY_BUFFER) {
    expect_ok(pslite_reply_buffer(request, size, &values));
    return values;
  }
  bool allocated = request->command == STORE_LEND_ALLOCATED && size > 0;
  if (allocated)
    expect_ok(pslite_alloc(store->node, size, &values));
  else
    values = must_allocate(size);
  struct loan *loan = must_allocate(sizeof *loan);
  *loan = (struct loan){store, values, size, allocated};
  store->loans++;
  answer->context = loan;
  if (request->command != STORE_COPY)
    answer->released = return_loan;
  return values;
}

static void answer_pull(struct store *store, pslite_request *request) {
  pslite_answer answer = {.struct_size = sizeof answer};
  uint64_t *lengths = must_allocate(request->key_count * sizeof *lengths);
  pthread_mutex_lock(&store->lock);
  for (size_t i = 0; i < request->key_count; i++) {
    lengths[i] = find(store, &request->keys[i])->size;
    answer.values_size += lengths[i];
    if (lengths[i] != lengths[0])
      answer.lengths = lengths;
  }
  char *values = prepare_answer(store, request, &answer);
  for (size_t i = 0, offset = 0; i < request->key_count; offset += lengths[i++])
    if (lengths[i])
      memcpy(values + offset, find(store, &request->keys[i])->bytes, lengths[i]);
  pthread_mutex_unlock(&store->lock);
  answer.values = values;
  expect_ok(pslite_reply(request, &answer));
  if (answer.context && !answer.released)
    return_loan(answer.context);
  free(lengths);
}

static void answer_request(struct store *store, pslite_request *request) {
  if (request->operation & PSLITE_PULL)
    answer_pull(store, request);
  else
    expect_ok(pslite_reply(request, NULL));
}

static struct arrival *begin_arrival(struct store *store, pslite_request *request) {
  struct arrival *arrival = must_allocate(sizeof *arrival);
  *arrival = (struct arrival){.values = must_allocate(request->values_size)};
  store->arrivals++;
  return request->user = arrival;
}

static void end_arrival(struct store *store, struct arrival *arrival) {
  store->arrivals--;
  free(arrival->values);
  free(arrival);
}

static void *place(void *context, pslite_request *request) {
  struct store *store = context;
  expect(request->user == NULL && (request->operation & PSLITE_PUSH));
  if (store->kind == STORE_MIXED && request->values_size % 3 == 0)
    return NULL;
  struct arrival *arrival = begin_arrival(store, request);
  arrival->placed = true;
  return arrival->values;
}

/* Whether `offset` is the end of the values, or a multiple of 64 from the start of its value. */
static bool is_fair_cut(const pslite_request *request, size_t offset) {
  for (size_t i = 0; i < request->key_count; i++) {
    if (offset < pushed_length(request, i))
      return offset % 64 == 0;
    offset -= pushed_length(request, i);
  }
  return offset == 0;
}

static void chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                  size_t size) {
  struct arrival *arrival = request->user ? request->user : begin_arrival(context, request);
  expect(!arrival->placed && offset == arrival->filled);
  expect(is_fair_cut(request, offset + size));
  if (expect(offset + size <= request->values_size) && size)
    memcpy(arrival->values + offset, bytes, size);
  arrival->filled += size;
}

static void abandon(void *context, pslite_request *request) {
  if (request->user)
    end_arrival(context, request->user);
}

static void handle_now(void *context, pslite_request *request) {
  struct store *store = context;
  struct arrival *arrival = request->user;
  bool whole = store->kind == STORE_WHOLE || store->kind == STORE_CALLBACK_THREAD;
  if (!arrival)
    expect(whole || request->values_size == 0);
  else if (request->values_size && arrival->placed)
    expect(request->values == arrival->values);
  else if (request->values_size)
    expect(request->values == NULL && arrival->filled == request->values_size);
  put_values(store, request, arrival ? arrival->values : request->values);
  if (arrival)
    end_arrival(store, arrival);
  answer_request(store, request);
}

static void handle_later(void *context, pslite_request *request) {
  struct store *store = context;
  struct errand *errand = must_allocate(sizeof *errand);
  *errand = (struct errand){.request = request};
  bool pushes = request->operation & PSLITE_PUSH;
  if (pushes && store->kind == STORE_KEPT)
    expect_ok(pslite_keep_values(request));
  else if (pushes && store->kind == STORE_TAKEN)
    expect_ok(pslite_take_values(request, &errand->values));
  else if (request->values_size)
    errand->values =
        memcpy(must_allocate(request->values_size), request->values, request->values_size);
  pthread_mutex_lock(&store->lock);
  *store->last_errand = errand;
  store->last_errand = &errand->next;
  pthread_cond_signal(&store->changed);
  pthread_mutex_unlock(&store->lock);
}

/* NULL once the store is closing. */
static struct errand *next_errand(struct store *store) {
  pthread_mutex_lock(&store->lock);
  while (!store->errands && !store->closing)
    pthread_cond_wait(&store->changed, &store->lock);
  struct errand *errand = store->errands;
  if (errand)
    store->errands = errand->next;
  if (!store->errands)
    store->last_errand = &store->errands;
  pthread_mutex_unlock(&store->lock);
  return errand;
}

/* After the answer the job may finish at any time, so taken values go back before it. */
static void run_errand(struct store *store, struct errand *errand) {
  pslite_request *request = errand->request;
  put_values(store, request, store->kind == STORE_KEPT ? request->values : errand->values);
  if (store->kind == STORE_TAKEN)
    expect_ok(pslite_free(store->node, errand->values));
  else
    free(errand->values);
  free(errand);
  answer_request(store, request);
}

static void *run_clerk(void *argument) {
  for (struct errand *errand; (errand = next_errand(argument));)
    run_errand(argument, errand);
  return NULL;
}

static bool defers(enum store_kind kind) {
  return kind == STORE_DEFERRED || kind == STORE_KEPT || kind == STORE_TAKEN;
}

static void close_store(void *object) {
  struct store *store = object;
  pthread_mutex_lock(&store->lock);
  store->closing = true;
  pthread_cond_signal(&store->changed);
  pthread_mutex_unlock(&store->lock);
  if (defers(store->kind))
    pthread_join(store->clerk, NULL);
  expect(store->loans == 0 && store->arrivals == 0);
  tdestroy(store->entries, free);
}

static void serve_on(struct job *job, pslite_node *node, enum store_kind kind) {
  struct store *store = job_memory(job, sizeof *store);
  store->kind = kind;
  store->node = node;
  store->last_errand = &store->errands;
  pthread_mutex_init(&store->lock, NULL);
  pthread_cond_init(&store->changed, NULL);
  if (defers(kind))
    store->clerk = start_thread(run_clerk, store);
  job_defer(job, close_store, store);

  pslite_server_options options = {
      .struct_size = sizeof options,
      .app = job->last_app,
      .flags = kind == STORE_CALLBACK_THREAD ? PSLITE_CALLBACK_THREAD : 0,
      .handle = defers(kind) ? handle_later : handle_now,
      .place = kind == STORE_PLACED || kind == STORE_MIXED ? place : NULL,
      .chunk = kind == STORE_CHUNKED || kind == STORE_MIXED ? chunk : NULL,
      .abandon = abandon,
      .context = store};
  assert_ok(pslite_serve(node, &options));
}

uint32_t store_serve(struct job *job, enum store_kind kind) {
  job->last_app++;
  for (int rank = 0; rank < job->server_count; rank++)
    serve_on(job, job->servers[rank]->node, kind);
  return job->last_app;
}

pslite_worker *store_open(struct job *job, enum store_kind kind) {
  return job_open_worker(job, 0, store_serve(job, kind), 0);
}
