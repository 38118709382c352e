/* Runs the shared suite on GPU buffers. With PSLITE_TEST_MEMORY set to one of gpu_kind_names, each
 * value buffer that a test gives the library is replaced by a fresh one of that kind, at an odd
 * offset, and copied back when the library has done with it. Programs link with --wrap. */
#include "support/gpu.h"

#define REMEMBERED_PULLS 4096

/* Stands for a range of the test's. */
struct shadow {
  struct gpu_memory memory;
  char *ours;
  char *theirs;
};

struct shadowed_request {
  struct shadow values, out;
  pslite_transfer original;
};

struct shadowed_answer {
  struct shadow values;
  pslite_answer original;
};

struct placement {
  struct placement *next;
  pslite_request *request;
  struct shadow shadow;
};

struct service {
  struct service *next;
  pslite_server_options original;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* of all these */
static struct placement *placements;
static struct service *services;
static struct pull {
  const pslite_ticket *ticket;
  const void *ours, *theirs;
} pulls[REMEMBERED_PULLS];
static size_t pull_count;
static _Thread_local bool in_callback;

/* GPU_KIND_COUNT for the host. */
static enum gpu_kind chosen_kind(void) {
  const char *name = getenv("PSLITE_TEST_MEMORY");
  enum gpu_kind kind = 0;
  while (kind < GPU_KIND_COUNT && (!name || strcmp(name, gpu_kind_names[kind]) != 0))
    kind++;
  expect(!name || kind < GPU_KIND_COUNT);
  return kind;
}

static bool is_on(void) {
  return chosen_kind() != GPU_KIND_COUNT;
}

static struct shadow make_shadow(const void *theirs, size_t size, bool copies) {
  if (!theirs || !size)
    return (struct shadow){.ours = (char *)theirs, .theirs = (char *)theirs};
  size_t offset = size % 5 * 3;
  struct gpu_memory memory = gpu_allocate(chosen_kind(), offset + size);
  if (copies)
    gpu_copy(memory.address + offset, theirs, size);
  return (struct shadow){memory, memory.address + offset, (char *)theirs};
}

/* ---- A worker's buffers ---- */

static void end_request(struct shadowed_request *request) {
  gpu_free(request->values.memory);
  gpu_free(request->out.memory);
  free(request);
}

static void complete(void *context, pslite_ticket *ticket, pslite_status status) {
  struct shadowed_request *request = context;
  pslite_transfer original = request->original;
  if (request->out.ours != request->out.theirs)
    gpu_copy(original.out, request->out.ours, original.out_size);
  pthread_mutex_lock(&lock);
  pulls[pull_count++ % REMEMBERED_PULLS] = (struct pull){ticket, request->out.ours, original.out};
  pthread_mutex_unlock(&lock);
  end_request(request);
  bool was_in_callback = in_callback;
  in_callback = true;
  if (original.callback)
    original.callback(original.context, ticket, status);
  in_callback = was_in_callback;
}

typedef pslite_status (*issuer)(pslite_worker *, const pslite_transfer *, pslite_ticket **);

/* A callback of ours would hide an unwatched request's failure from pslite_wait_all, and would keep
 * another callback from waiting for its request. */
static pslite_status issue(issuer call, unsigned operation, pslite_worker *worker,
                           const pslite_transfer *given, pslite_ticket **ticket) {
  if (!is_on() || !given || given->struct_size != sizeof *given ||
      (!given->callback && (!ticket || in_callback)))
    return call(worker, given, ticket);
  struct shadowed_request *request = memset(must_allocate(sizeof *request), 0, sizeof *request);
  request->original = *given;
  pslite_transfer transfer = *given;
  if (operation & PSLITE_PULL) {
    request->out = make_shadow(given->out, given->out_size, true);
    transfer.out = request->out.ours;
  }
  if (operation == (PSLITE_PUSH | PSLITE_PULL) && given->values == given->out &&
      given->values_size <= given->out_size) {
    transfer.values = transfer.out;
  } else if (operation & PSLITE_PUSH) {
    request->values = make_shadow(given->values, given->values_size, true);
    transfer.values = request->values.ours;
  }
  transfer.callback = complete;
  transfer.context = request;
  pslite_status status = call(worker, &transfer, ticket);
  if (status != PSLITE_OK)
    end_request(request);
  return status;
}

/* ---- A server's buffers ---- */

static void release_answer(void *context) {
  struct shadowed_answer *answer = context;
  gpu_free(answer->values.memory);
  if (answer->original.released)
    answer->original.released(answer->original.context);
  free(answer);
}

static struct placement *find_placement(const pslite_request *request, bool removes) {
  pthread_mutex_lock(&lock);
  struct placement **link = &placements;
  while (*link && (*link)->request != request)
    link = &(*link)->next;
  struct placement *placement = *link;
  if (placement && removes)
    *link = placement->next;
  pthread_mutex_unlock(&lock);
  return placement;
}

static void end_placement(const pslite_request *request) {
  struct placement *placement = find_placement(request, true);
  if (placement)
    gpu_free(placement->shadow.memory);
  free(placement);
}

static void *place(void *context, pslite_request *request) {
  const pslite_server_options *original = context;
  void *theirs = original->place(original->context, request);
  if (!theirs)
    return NULL;
  struct placement *placement = must_allocate(sizeof *placement);
  placement->request = request;
  placement->shadow = make_shadow(theirs, request->values_size, false);
  pthread_mutex_lock(&lock);
  placement->next = placements;
  placements = placement;
  pthread_mutex_unlock(&lock);
  return placement->shadow.ours;
}

static void handle(void *context, pslite_request *request) {
  const pslite_server_options *original = context;
  struct placement *placement = find_placement(request, false);
  if (placement) {
    expect(request->values == placement->shadow.ours);
    gpu_copy(placement->shadow.theirs, request->values, request->values_size);
    request->values = placement->shadow.theirs;
  }
  original->handle(original->context, request);
  end_placement(request);
}

static void chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                  size_t size) {
  const pslite_server_options *original = context;
  original->chunk(original->context, request, offset, bytes, size);
}

static void abandon(void *context, pslite_request *request) {
  const pslite_server_options *original = context;
  end_placement(request);
  if (original->abandon)
    original->abandon(original->context, request);
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  const pslite_server_options *original = context;
  if (original->worker_changed)
    original->worker_changed(original->context, rank, state);
}

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*): the linker's names
#define WRAPPED(name) __typeof__(name) __real_##name, __wrap_##name
WRAPPED(pslite_push);
WRAPPED(pslite_pull);
WRAPPED(pslite_push_pull);
WRAPPED(pslite_get_pulled);
WRAPPED(pslite_serve);
WRAPPED(pslite_reply);
WRAPPED(pslite_take_values);

pslite_status __wrap_pslite_push(pslite_worker *worker, const pslite_transfer *transfer,
                                 pslite_ticket **ticket) {
  return issue(__real_pslite_push, PSLITE_PUSH, worker, transfer, ticket);
}

pslite_status __wrap_pslite_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                 pslite_ticket **ticket) {
  return issue(__real_pslite_pull, PSLITE_PULL, worker, transfer, ticket);
}

pslite_status __wrap_pslite_push_pull(pslite_worker *worker, const pslite_transfer *transfer,
                                      pslite_ticket **ticket) {
  return issue(__real_pslite_push_pull, PSLITE_PUSH | PSLITE_PULL, worker, transfer, ticket);
}

pslite_status __wrap_pslite_get_pulled(pslite_ticket *ticket, const void **values, size_t *size,
                                       const uint64_t **lengths) {
  pslite_status status = __real_pslite_get_pulled(ticket, values, size, lengths);
  pthread_mutex_lock(&lock);
  for (size_t age = 1; status == PSLITE_OK && values && age <= pull_count; age++) {
    const struct pull *pull = &pulls[(pull_count - age) % REMEMBERED_PULLS];
    if (pull->ticket == ticket && pull->ours == *values) {
      *values = pull->theirs;
      break;
    }
  }
  pthread_mutex_unlock(&lock);
  return status;
}

pslite_status __wrap_pslite_serve(pslite_node *node, const pslite_server_options *given) {
  if (!is_on() || !given || !given->place || !given->handle)
    return __real_pslite_serve(node, given);
  struct service *service = must_allocate(sizeof *service);
  pthread_mutex_lock(&lock);
  *service = (struct service){services, *given};
  services = service;
  pthread_mutex_unlock(&lock);
  pslite_server_options options = *given;
  options.handle = handle;
  options.place = place;
  options.chunk = given->chunk ? chunk : NULL;
  options.abandon = abandon;
  options.worker_changed = worker_changed;
  options.context = &service->original;
  return __real_pslite_serve(node, &options);
}

pslite_status __wrap_pslite_reply(pslite_request *request, const pslite_answer *given) {
  if (!is_on() || !given || given->struct_size != sizeof *given)
    return __real_pslite_reply(request, given);
  struct shadowed_answer *shadowed = must_allocate(sizeof *shadowed);
  *shadowed =
      (struct shadowed_answer){make_shadow(given->values, given->values_size, true), *given};
  pslite_answer answer = *given;
  answer.values = shadowed->values.ours;
  answer.released = given->released ? release_answer : NULL;
  answer.context = shadowed;
  pslite_status status = __real_pslite_reply(request, &answer);
  if (status != PSLITE_OK || !answer.released) {
    gpu_free(shadowed->values.memory);
    free(shadowed);
  }
  return status;
}

pslite_status __wrap_pslite_take_values(pslite_request *request, void **values) {
  struct placement *placement = find_placement(request, false);
  if (placement && request->values == placement->shadow.theirs)
    request->values = placement->shadow.ours;
  return __real_pslite_take_values(request, values);
}
// NOLINTEND(*-reserved-identifier,cert-dcl*)
