#include "transport/server/arrival.h"

#include "transport/link/frame_writer.h"
#include "transport/message/landing.h"
#include "transport/server/answer.h"
#include "transport/server/gate.h"

#include <inttypes.h>
#include <string.h>

static struct served *served_of(struct incoming *message) {
  return CONTAINER_OF(message, struct served, incoming);
}

/* ---- The first frame ---- */

static bool is_well_formed(const struct wire_message *wire) {
  unsigned flags = wire->head.flags;
  if (!wire->key_count || !(flags & (WIRE_PUSH | WIRE_PULL)))
    return false;
  if (!(flags & WIRE_PUSH))
    return !wire->value_size && !(flags & WIRE_LENGTHS);
  return (flags & WIRE_LENGTHS) || wire->key_count == 1 || wire->value_size % wire->key_count == 0;
}

/* Unanswered requests use up no credit, so they need a limit of their own. */
static void check_admission(struct served *served, const struct wire_message *wire) {
  const struct server_lane *lane = server_lane_of(served->lane);
  if (UNLIKELY(served->link->peer->role == PSLITE_GUEST) &&
      !(served->service->flags & PSLITE_SERVE_GUESTS))
    failure_format(&served->failure, PSLITE_REJECTED,
                   "the handler of application %u serves no guests. To allow them, give "
                   "pslite_serve the flag PSLITE_SERVE_GUESTS (in Python, remove guests=False)",
                   wire->app);
  if (UNLIKELY(server_link_of(served->link)->unanswered > lane->max_unanswered) &&
      served->link->peer->role != PSLITE_SERVER)
    failure_format(&served->failure, PSLITE_LIMIT,
                   "%" PRIu64
                   " of this worker's requests await their answers there, which is all that its "
                   "PSLITE_HOLD_LIMIT allows. Keep fewer in flight, or raise that",
                   lane->max_unanswered);
}

static char *get_index_buffer(struct served *served, size_t size) {
  struct error error;
  pslite_status status = memory_get_buffer(lane_memory(served->lane), size, &served->index, &error);
  failure_record(&served->failure, status, error.text);
  return served->index.address;
}

/* Each field is set by itself, because clearing the whole struct first is measurably slower. */
static void describe_request(struct served *served, const struct wire_message *wire) {
  const uint64_t *keys = (const uint64_t *)(void *)served->incoming.index;
  pslite_request *request = &served->request;
  request->operation = wire->head.flags & (WIRE_PUSH | WIRE_PULL);
  request->worker = server_link_of(served->link)->base.client_rank;
  request->app = wire->app;
  request->command = wire->command;
  request->priority = wire->priority;
  request->tag = wire->extension.tag;
  request->thread = served->lane->index;
  request->keys = keys;
  request->key_count = wire->key_count;
  request->lengths = keys && (wire->head.flags & WIRE_LENGTHS) ? keys + wire->key_count : NULL;
  request->values = NULL;
  request->values_size = wire->value_size;
  request->pull_size = wire->pull_size;
  request->user = NULL;
}

struct incoming *arrival_begin(struct link *link, const struct wire_message *wire) {
  const pslite_server_options *service =
      services_find(link_transport(link), services_role_of(link->peer), wire->app);
  struct guard *guard = server_of(link_transport(link))->guard;
  if (UNLIKELY(!service) && guard && link->peer->role == PSLITE_SERVER)
    service = &guard->service.options;
  if (!service || !is_well_formed(wire)) {
    link_reject(link, "a malformed request");
    return NULL;
  }
  struct served *served = served_create(link);
  if (!served) {
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY, "there is no memory to receive a request");
    return NULL;
  }
  served->service = service;
  check_admission(served, wire);
  if (UNLIKELY(wire->priority))
    credit_heed_priorities(link);
  uint64_t index_size = wire_index_size(wire);
  served->incoming.index = index_size <= sizeof served->small_index
                               ? (char *)served->small_index
                               : get_index_buffer(served, index_size);
  describe_request(served, wire);
  return &served->incoming;
}

/* ---- The values ---- */

/* `place` must not see a key while an earlier request for that key has yet to reach the handler. */
bool arrival_may_choose_early(struct link *link, struct incoming *message) {
  const struct served *served = served_of(message);
  if (!served->service->place || !served->request.keys)
    return true;
  for (struct list *entry = link->reader.open.next; entry != &message->entry; entry = entry->next) {
    struct incoming *earlier = CONTAINER_OF(entry, struct incoming, entry);
    const pslite_request *other = &served_of(earlier)->request;
    if (other->key_count > 1 || served->request.key_count > 1 || !other->keys ||
        earlier->arrived < earlier->index_size || other->keys[0] == served->request.keys[0])
      return false;
  }
  return true;
}

static void land_at(struct served *served, void *address, enum values_location location) {
  served->values_are = location;
  served->request.values = address;
  served->value_piece = (struct piece){address, served->request.values_size};
  served->incoming.values = (struct cursor){&served->value_piece, 0};
  served->incoming.destination = TO_PIECES;
}

static void land_in_buffer(struct served *served) {
  struct error error;
  pslite_status status =
      landing_get_buffer(served->link, &served->incoming, &served->values, &error);
  if (status == PSLITE_OK) {
    land_at(served, served->values.address, VALUES_BUFFERED);
  } else {
    failure_record(&served->failure, status, error.text);
    served->incoming.destination = TO_NOWHERE;
  }
}

static void open_placed_values(struct served *served, void *address) {
  struct error error;
  pslite_status status = served_open_gpu_values(served, address, served->request.values_size,
                                                &served->placed_values, &error);
  if (status != PSLITE_OK)
    failure_format(&served->failure, status, "the buffer that `place` gave can't be used: %s",
                   error.text);
}

/* Runs between loop_begin_callbacks and loop_end_callbacks. */
static void *call_place(struct served *served) {
  void *address = served->service->place(served->service->context, &served->request);
  if (address && device_in_use())
    open_placed_values(served, address);
  return address;
}

static bool is_placed_on_gpu(const struct served *served) {
  return UNLIKELY(served->uses_gpu) && gpu_values_are_used(&served->placed_values);
}

static void land_where_placed(struct served *served, void *address) {
  if (UNLIKELY(served->failure.status != PSLITE_OK))
    return;
  land_at(served, address, VALUES_PLACED);
  if (is_placed_on_gpu(served)) {
    served->incoming.gpu = &served->placed_values;
    served->incoming.region = served->placed_values.span.region;
  }
}

/* Returns false if the application's `place` names no buffer. */
static bool ask_for_place(struct served *served) {
  served->was_seen = true;
  loop_begin_callbacks(&served->lane->loop);
  void *address = call_place(served);
  loop_end_callbacks(&served->lane->loop);
  if (address)
    land_where_placed(served, address);
  return address != NULL;
}

void arrival_choose(struct link *link, struct incoming *message, enum view view) {
  struct served *served = served_of(message);
  const pslite_server_options *service = served->service;
  const pslite_request *request = &served->request;
  if (message->destination == TO_VIEW) {
    land_in_buffer(served);
    return;
  }
  message->destination = TO_NOWHERE;
  if (request->lengths &&
      !lengths_add_up(request->lengths, request->key_count, request->values_size))
    link_reject(link, "lengths that don't add up to its values");
  if (link->state != LINK_UP || served->failure.status != PSLITE_OK || !request->values_size)
    return;
  enum gate_verdict verdict = gate_concerns(served) ? gate_check_early(served) : GATE_PASS;
  if (UNLIKELY(verdict == GATE_REFUSE))
    return;
  bool is_whole = served->gating.is_whole = verdict == GATE_PARK;
  served->owes_place = service->place && (view == VIEW_IN_HEAD || is_whole);
  if (service->place && !served->owes_place && ask_for_place(served))
    return;
  if (service->chunk && view != VIEW_IN_HEAD && !is_whole) {
    message->destination = TO_CHUNKS;
    message->cutter = cutter_for(&message->wire, request->lengths);
  } else if (view != VIEW_NONE && !(service->flags & PSLITE_CALLBACK_THREAD)) {
    message->destination = TO_VIEW;
  } else {
    land_in_buffer(served);
  }
}

void arrival_chunk(struct link *link, struct incoming *message, uint64_t offset, const void *bytes,
                   size_t size) {
  struct served *served = served_of(message);
  served->was_seen = true;
  loop_begin_callbacks(link_loop(link));
  served->service->chunk(served->service->context, &served->request, offset, bytes, size);
  loop_end_callbacks(link_loop(link));
}

void arrival_abandon(struct link *link, struct incoming *message) {
  struct served *served = served_of(message);
  if (served->was_seen && served->service->abandon) {
    loop_begin_callbacks(link_loop(link));
    served->service->abandon(served->service->context, &served->request);
    loop_end_callbacks(link_loop(link));
  }
  served_drop(served);
}

/* ---- The handler ---- */

/* A thread that answers learns of the request from the handler, which orders these stores for it.
 */
static void run_handler(struct served *served) {
  atomic_store_explicit(&served->in_handler, true, memory_order_relaxed);
  atomic_store_explicit(&served->stage, SERVED_OPEN, memory_order_relaxed);
  served->service->handle(served->service->context, &served->request);
  atomic_store_explicit(&served->in_handler, false, memory_order_relaxed);
}

static void after_handler(struct served *served) {
  const pslite_server_options *service = served->service;
  lane_count(&served->lane->counters.in_handler, -1);
  served->gating.handlings--;
  /* Large values that the driver has not dealt with itself keep another thread busy. A lent thread
   * deals with them when it has stopped driving. */
  if (served->request.values_size >= LARGE_WORK && !service->chunk &&
      !atomic_load(&served->lane->loop.is_lent) &&
      ((service->flags & PSLITE_CALLBACK_THREAD) || atomic_load(&served->stage) == SERVED_OPEN))
    served->lane->loop.has_busy_thread = true;
  if (!served->keeps_values)
    served_put_buffer(served, &served->values);
  served_drop(served);
}

static void refuse(struct served *served) {
  struct link *link = served->link;
  answer_refuse(served);
  arrival_abandon(link, &served->incoming);
}

static void copy_to_place(struct served *served, void *address) {
  const char *view = served->incoming.view;
  size_t size = served->request.values_size;
  served->values_are = VALUES_PLACED;
  served->request.values = address;
  if (LIKELY(!is_placed_on_gpu(served))) {
    memcpy(address, view, size);
    return;
  }
  struct error error;
  int device = served->placed_values.buffer.device;
  pslite_status status = device_copy(device, DEVICE_FROM_HOST, address, view, size, &error);
  failure_record(&served->failure, status, error.text);
}

/* Inside a callback: gives the application values that still lie in the van's memory or the
 * client's. Calling `place` and `chunk` only now lets the lock be released once and not twice. */
static void offer_view(struct served *served) {
  const pslite_server_options *service = served->service;
  const char *view = served->incoming.view;
  void *address = served->owes_place ? call_place(served) : NULL;
  if (UNLIKELY(served->failure.status != PSLITE_OK))
    return;
  if (address) {
    copy_to_place(served, address);
  } else if (service->chunk) {
    service->chunk(service->context, &served->request, 0, view, served->request.values_size);
  } else {
    served->values_are = VALUES_BORROWED;
    served->request.values = view;
  }
}

bool arrival_run_handler(struct served *served) {
  if (served->incoming.view)
    offer_view(served);
  if (LIKELY(served->failure.status == PSLITE_OK)) {
    run_handler(served);
    return true;
  }
  /* The guard answers such a request, so it never gets to arrival_abandon. */
  if (served->gating.is_guarded && served->service->abandon)
    served->service->abandon(served->service->context, &served->request);
  return false;
}

static void run_guard(struct served *served) {
  struct guard *guard = server_of(served->lane->transport)->guard;
  guard->serve(guard, served);
}

/* What a request that waits for the executor adds to its link's backlog. */
static size_t backlog_of(const struct served *served) {
  return served->link->terms.frame_cost + served->incoming.total;
}

static void return_from_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  credit_remove_backlog(served->link, backlog_of(served));
  frames_schedule_flush(served->link);
  if (UNLIKELY(served->gating.is_pull_due))
    loop_defer(&served->lane->loop, &served->answer.task);
  after_handler(served);
}

static void handle_on_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  if (UNLIKELY(served->gating.is_guarded))
    run_guard(served);
  else
    (void)arrival_run_handler(served);
  task->run = return_from_executor;
  loop_post(&served->lane->loop, task);
}

static void handle_on_driver(struct served *served) {
  struct lane *lane = served->lane;
  bool is_refused = false;
  loop_begin_callbacks(&lane->loop);
  if (UNLIKELY(served->gating.is_guarded))
    run_guard(served);
  else
    is_refused = !arrival_run_handler(served);
  loop_end_callbacks(&lane->loop);
  if (UNLIKELY(is_refused)) {
    lane_count(&lane->counters.in_handler, -1);
    served->gating.handlings--;
    served->was_seen = true;
    refuse(served);
  } else {
    after_handler(served);
  }
}

static inline void dispatch(struct served *served) {
  lane_count(&served->lane->counters.in_handler, 1);
  served->gating.handlings++;
  if (served->service->flags & PSLITE_CALLBACK_THREAD) {
    credit_add_backlog(served->link, backlog_of(served));
    served->handling.run = handle_on_executor;
    executor_post(served->lane->transport->config.executor, &served->handling);
  } else {
    handle_on_driver(served);
  }
}

/* ---- Through the gate ---- */

/* Makes values that were received into a buffer look like a view, which `place` and `chunk` can
 * still be given, and which the handler cannot overwrite or take away. */
static void view_buffered_values(struct served *served) {
  if (served->values_are != VALUES_BUFFERED)
    return;
  served->kept = served->values;
  served->values = (struct buffer){0};
  served->values_are = VALUES_NONE;
  served->request.values = NULL;
  served->incoming.view = served->kept.address;
}

static bool has_passing_view(const struct served *served) {
  return served->incoming.view && !served->kept.address;
}

static pslite_status copy_view(struct served *served, unsigned reach, struct error *error) {
  struct memory *memory = lane_memory(served->lane);
  size_t size = served->request.values_size;
  bool is_pooled = reach && size > served->link->terms.max_head &&
                   memory_try_pool_buffer(memory, size, reach, &served->kept);
  pslite_status status =
      is_pooled ? PSLITE_OK : memory_get_buffer(memory, size, &served->kept, error);
  if (status == PSLITE_OK)
    served->incoming.view = memcpy(served->kept.address, served->incoming.view, size);
  return status;
}

/* A client that has reset its link may have changed the values while they were being copied. */
static pslite_status check_copy(struct link *link, struct error *error) {
  return !link->credit.delivery.is_in_place || link_check_intact(link)
             ? PSLITE_OK
             : FAIL(error, PSLITE_LINK_BROKEN, "its link was reset while its values were read");
}

/* Only the driver has a view that passes, and only the driver begins a delivery. */
pslite_status arrival_keep_view(struct served *served, unsigned reach, struct error *error) {
  if (!has_passing_view(served))
    return PSLITE_OK;
  pslite_status status = copy_view(served, reach, error);
  if (status != PSLITE_OK || !served->link->credit.delivery.is_in_place)
    return status;
  loop_lock(&served->lane->loop);
  status = check_copy(served->link, error);
  loop_unlock(&served->lane->loop);
  return status;
}

/* For a request that leaves the driver's hands before its handler runs. */
static bool keep_view(struct served *served) {
  if (!has_passing_view(served))
    return true;
  struct error error;
  pslite_status status = copy_view(served, 0, &error);
  if (status == PSLITE_OK)
    status = check_copy(served->link, &error);
  failure_record(&served->failure, status, error.text);
  return status == PSLITE_OK;
}

static void pass_gate(struct served *served) {
  served->gating.is_guarded = gate_is_guarded(served);
  if (served->gating.is_whole || served->gating.is_guarded)
    view_buffered_values(served);
  if (served->gating.is_guarded)
    served->owes_place = served->service->place != NULL;
  if ((served->service->flags & PSLITE_CALLBACK_THREAD) && !keep_view(served)) {
    refuse(served);
    return;
  }
  /* A worker is slowed down to the pace of the followers, for which its values are kept. */
  served->gating.has_backlog =
      served->gating.is_guarded && served->link->peer->role != PSLITE_SERVER;
  if (served->gating.has_backlog)
    credit_add_backlog(served->link, backlog_of(served));
  dispatch(served);
}

static void park(struct served *served) {
  server_link_of(served->link)->parked_count++;
  credit_add_backlog(served->link, backlog_of(served));
  list_append(&server_lane_of(served->lane)->gate.parked, &served->parked_entry);
}

static void unpark(struct served *served) {
  server_link_of(served->link)->parked_count--;
  credit_remove_backlog(served->link, backlog_of(served));
  frames_schedule_flush(served->link);
  list_remove(&served->parked_entry);
}

/* Nothing arrives during a pass, because the driver makes it outside any van's poll. A request of a
 * link that has ended is dropped, since its client may have sent it again by now. */
static void pass_over_parked(struct task *task) {
  struct lane_gate *gate = CONTAINER_OF(task, struct lane_gate, pass);
  gate->is_pass_due = false;
  gate->passes++;
  LIST_EACH (entry, &gate->parked) {
    struct served *served = CONTAINER_OF(entry, struct served, parked_entry);
    struct server_link *own = server_link_of(served->link);
    enum gate_verdict verdict = GATE_REFUSE;
    if (served->link->state == LINK_UP)
      verdict = gate_check(served, own->blocked_in == gate->passes);
    else
      failure_record(&served->failure, PSLITE_LINK_BROKEN, "its link has ended");
    if (verdict == GATE_PARK) {
      own->blocked_in = gate->passes;
      continue;
    }
    unpark(served);
    if (verdict == GATE_PASS)
      pass_gate(served);
    else
      refuse(served);
  }
}

void arrival_review_parked(struct lane *lane) {
  struct lane_gate *gate = &server_lane_of(lane)->gate;
  if (gate->is_pass_due || list_empty(&gate->parked))
    return;
  gate->is_pass_due = true;
  gate->pass.run = pass_over_parked;
  loop_defer(&lane->loop, &gate->pass);
}

/* Turns a push-pull whose push has been answered into a pull, which waits its turn at the gate. */
static void pull_next(struct served *served) {
  served->references++;
  if (served->answer.released) {
    loop_begin_callbacks(&served->lane->loop);
    served->answer.released(served->answer.released_context);
    loop_end_callbacks(&served->lane->loop);
  }
  served_put_buffer(served, &served->scratch);
  atomic_store(&served->stage, SERVED_ARRIVING);
  describe_request(served, &served->incoming.wire);
  served->request.operation = PSLITE_PULL;
  served->request.lengths = NULL;
  served->request.values_size = 0;
  served->incoming.view = NULL;
  served->was_seen = false;
  park(served);
  arrival_review_parked(served->lane);
}

/* The executor may not have handed the request back yet, and the pull needs the same task. */
static void defer_pull(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, answer.task);
  served->gating.is_pull_due = served->gating.handlings > 0;
  if (!served->gating.is_pull_due)
    pull_next(served);
}

static void send_held(struct task *task) {
  for (struct served *served = CONTAINER_OF(task, struct served, answer.task), *next; served;
       served = next) {
    next = served->hold.next;
    if (served->gating.has_backlog) {
      credit_remove_backlog(served->link, backlog_of(served));
      frames_schedule_flush(served->link);
    }
    if (UNLIKELY(served->hold.pulls_next) && served->failure.status == PSLITE_OK) {
      served->answer.task.run = defer_pull;
      loop_defer(&served->lane->loop, &served->answer.task);
    } else {
      answer_send_held(served);
    }
  }
}

void arrival_send_held(struct served *first) {
  first->answer.task.run = send_held;
  loop_post(&first->lane->loop, &first->answer.task);
}

OUT_OF_LINE static void arrive_at_gate(struct served *served) {
  served->gating.has_arrived = true;
  enum gate_verdict verdict = gate_check(served, server_link_of(served->link)->parked_count);
  if (verdict == GATE_PASS)
    pass_gate(served);
  else if (verdict == GATE_PARK && keep_view(served))
    park(served);
  else
    refuse(served);
}

void arrival_complete(struct link *link, struct incoming *message) {
  (void)link;
  struct served *served = served_of(message);
  served->references++;
  if (UNLIKELY(served->failure.status != PSLITE_OK))
    refuse(served);
  else if (gate_concerns(served))
    arrive_at_gate(served);
  else
    dispatch(served);
}
