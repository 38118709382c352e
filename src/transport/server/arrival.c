#include "transport/server/arrival.h"

#include "transport/link/frame_writer.h"
#include "transport/message/landing.h"
#include "transport/server/answer.h"
#include "transport/server/services.h"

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

static bool has_wrong_epoch(const struct lane *lane, const struct wire_message *wire) {
  return wire->extension.epoch != server_lane_of(lane)->shard_map->epoch;
}

/* Unanswered requests use up no credit, so they need a limit of their own. */
static void check_admission(struct served *served, const struct wire_message *wire) {
  const struct server_lane *lane = server_lane_of(served->lane);
  if (UNLIKELY(served->link->peer->role == PSLITE_GUEST) &&
      !(served->service->flags & PSLITE_SERVE_GUESTS))
    failure_format(&served->failure, PSLITE_REJECTED,
                   "the handler of application %u serves no guests. To allow them, give "
                   "pslite_serve the flag PSLITE_SERVE_GUESTS (in Python, guests=True)",
                   wire->app);
  if (UNLIKELY(has_wrong_epoch(served->lane, wire)))
    failure_format(&served->failure, PSLITE_REJECTED,
                   "it was routed by the shard map of epoch %" PRIu64
                   ", but that server's is of epoch %" PRIu64,
                   wire->extension.epoch, lane->shard_map->epoch);
  if (UNLIKELY(server_link_of(served->link)->unanswered > lane->max_unanswered))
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
  served->owes_place = service->place && view == VIEW_IN_HEAD;
  if (service->place && !served->owes_place && ask_for_place(served))
    return;
  if (service->chunk && view != VIEW_IN_HEAD) {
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

/* What a request that waits for the executor adds to its link's backlog. */
static size_t backlog_of(const struct served *served) {
  return served->link->terms.frame_cost + served->incoming.total;
}

static void return_from_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  credit_remove_backlog(served->link, backlog_of(served));
  frames_schedule_flush(served->link);
  after_handler(served);
}

static void handle_on_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  run_handler(served);
  task->run = return_from_executor;
  loop_post(&served->lane->loop, task);
}

static void refuse(struct served *served) {
  struct link *link = served->link;
  answer_refuse(served, has_wrong_epoch(link->lane, &served->incoming.wire) ? WIRE_WRONG_EPOCH : 0);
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

static void handle_on_driver(struct served *served) {
  struct lane *lane = served->lane;
  loop_begin_callbacks(&lane->loop);
  if (served->incoming.view)
    offer_view(served);
  bool is_refused = UNLIKELY(served->failure.status != PSLITE_OK);
  if (!is_refused)
    run_handler(served);
  loop_end_callbacks(&lane->loop);
  if (is_refused) {
    lane_count(&lane->counters.in_handler, -1);
    served->was_seen = true;
    refuse(served);
  } else {
    after_handler(served);
  }
}

void arrival_complete(struct link *link, struct incoming *message) {
  struct served *served = served_of(message);
  served->references++;
  if (UNLIKELY(served->failure.status != PSLITE_OK)) {
    refuse(served);
    return;
  }
  lane_count(&link->lane->counters.in_handler, 1);
  if (served->service->flags & PSLITE_CALLBACK_THREAD) {
    credit_add_backlog(link, backlog_of(served));
    served->handling.run = handle_on_executor;
    executor_post(link_transport(link)->config.executor, &served->handling);
  } else {
    handle_on_driver(served);
  }
}
