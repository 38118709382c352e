/* A request's way from its first frame to the application's handler. */
#include "transport/served.h"

#include "transport/link.h"
#include "transport/tracing.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A struct is reused only after this many others have been freed, so that a second answer which
 * follows soon is refused. */
#define RECYCLING_DELAY 32

static struct served *served_of(struct incoming *message) {
  return CONTAINER_OF(message, struct served, incoming);
}

static struct memory *memory_of(const struct lane *lane) {
  return lane->transport->config.memory;
}

const pslite_server_options *transport_service(struct transport *transport, uint32_t app) {
  unsigned count = atomic_load(&transport->service_count);
  for (unsigned i = 0; i < count; i++)
    if (transport->services[i]->options.app == app)
      return &transport->services[i]->options;
  return NULL;
}

void transport_tell_handlers(struct transport *transport, int worker, pslite_peer_state state) {
  for (unsigned i = 0; i < atomic_load(&transport->service_count); i++) {
    const pslite_server_options *service = &transport->services[i]->options;
    if (service->worker_changed)
      service->worker_changed(service->context, worker, state);
  }
}

static pslite_status add_service(struct transport *transport, const pslite_server_options *options,
                                 const struct wire_type_name *type, struct error *error) {
  unsigned count = atomic_load(&transport->service_count);
  if (atomic_load(&transport->finishing))
    return FAIL(error, PSLITE_FINISHED, "pslite_serve: this node has called pslite_finish");
  if (transport_service(transport, options->app))
    return FAIL(error, PSLITE_INVALID, "pslite_serve: application %u has a handler already",
                options->app);
  if (count == WIRE_MAX_APPS)
    return FAIL(error, PSLITE_LIMIT, "pslite_serve: a node serves at most %d applications",
                WIRE_MAX_APPS);
  struct service *service = transport->services[count] = malloc(sizeof *service);
  if (!service)
    return FAIL(error, PSLITE_NO_MEMORY, "pslite_serve: out of memory");
  unsigned flags = (options->chunk ? WIRE_CHUNKS : 0) | (options->place ? WIRE_PLACES : 0);
  *service = (struct service){
      *options, {{.type = WIRE_OPEN, .flags = (uint8_t)flags, .id = options->app}, *type}};
  service->options.type = NULL;
  atomic_store(&transport->service_count, count + 1);
  return PSLITE_OK;
}

pslite_status transport_serve(struct transport *transport, const pslite_server_options *options,
                              const struct wire_type_name *type, struct error *error) {
  pthread_mutex_lock(&transport->peers_lock);
  pslite_status status = add_service(transport, options, type, error);
  pthread_mutex_unlock(&transport->peers_lock);
  transport_spread_news(transport);
  return status;
}

/* ---- The struct's life ---- */

static struct served *take_served(struct lane *lane) {
  if (lane->spare_count > RECYCLING_DELAY) {
    lane->spare_count--;
    return CONTAINER_OF(list_pop(&lane->spares), struct served, spare);
  }
  struct served *served = calloc(1, sizeof *served);
  if (served) {
    served->lane = lane;
    served->node = lane->transport->config.node;
    list_append(&lane->made, &served->made);
  }
  return served;
}

static void put_buffer(struct lane *lane, struct buffer *buffer) {
  if (buffer->address)
    memory_put_buffer(memory_of(lane), buffer);
}

static void empty(struct served *served) {
  struct lane *lane = served->lane;
  put_buffer(lane, &served->index);
  put_buffer(lane, &served->values);
  put_buffer(lane, &served->answer);
  put_buffer(lane, &served->answer_lengths);
  put_buffer(lane, &served->scratch);
  if (UNLIKELY(served->uses_device))
    served_close_device(served);
  if (served->failure.status != PSLITE_OK)
    failure_clear(&served->failure);
  if (served->link)
    link_drop(served->link);
  served->link = NULL;
}

void served_drop(struct served *served) {
  if (--served->references)
    return;
  served->link->unanswered--;
  lane_count(&served->lane->counters.open, -1);
  if (UNLIKELY(served->lane->trace))
    tracing_add_served(served);
  empty(served);
  if (UNLIKELY(served_is_sanitized())) {
    list_remove(&served->made);
    free(served);
    return;
  }
  list_append(&served->lane->spares, &served->spare);
  served->lane->spare_count++;
}

static void free_served(struct lane *lane, struct list *entry) {
  (void)lane;
  struct served *served = CONTAINER_OF(entry, struct served, made);
  empty(served);
  free(served);
}

/* ---- Arriving ---- */

static bool is_well_formed(const struct wire_message *wire) {
  unsigned flags = wire->head.flags;
  if (!wire->key_count || !(flags & (WIRE_PUSH | WIRE_PULL)))
    return false;
  if (!(flags & WIRE_PUSH))
    return !wire->value_size && !(flags & WIRE_LENGTHS);
  return (flags & WIRE_LENGTHS) || wire->key_count == 1 || wire->value_size % wire->key_count == 0;
}

static char *find_room_for_index(struct served *served, const struct wire_message *wire) {
  uint64_t size = wire_index_size(wire);
  if (size <= sizeof served->small_index)
    return (char *)served->small_index;
  pslite_status status =
      memory_get_buffer(memory_of(served->lane), size, &served->index, &thread_error);
  if (status != PSLITE_OK)
    failure_record(&served->failure, status, pslite_last_error());
  return served->index.address;
}

/* Unanswered requests use up no credit, so nothing else bounds them. */
static void refuse_one_too_many(struct served *served) {
  error_set(&thread_error,
            "%" PRIu64
            " of this worker's requests await their answers there, which is all that its "
            "PSLITE_HOLD_LIMIT allows. Keep fewer in flight, or raise that",
            served->lane->max_unanswered);
  failure_record(&served->failure, PSLITE_LIMIT, pslite_last_error());
}

static struct incoming *begin(struct link *link, const struct wire_message *wire) {
  struct lane *lane = link->lane;
  const pslite_server_options *service = transport_service(lane->transport, wire->app);
  if (!service || !is_well_formed(wire)) {
    link_violation(link, "a malformed request");
    return NULL;
  }
  struct served *served = take_served(lane);
  if (!served) {
    error_set(&thread_error, "there is no memory to receive a request");
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY);
    return NULL;
  }
  link->references++;
  served->link = link;
  served->service = service;
  served->references = 1;
  served->seen = false;
  served->kept = false;
  served->values_are = VALUES_NONE;
  /* No thread may look at it before the handler is called, which orders this for them. */
  atomic_store_explicit(&served->stage, SERVED_ARRIVING, memory_order_relaxed);
  if (UNLIKELY(link->unanswered++ >= lane->max_unanswered))
    refuse_one_too_many(served);
  if (UNLIKELY(wire->priority))
    link_heed_priorities(link);
  served->incoming.index = find_room_for_index(served, wire);
  const uint64_t *keys = (const uint64_t *)(void *)served->incoming.index;
  bool has_lengths = keys && (wire->head.flags & WIRE_LENGTHS);
  /* Field by field: to clear the whole struct first costs a string instruction. */
  pslite_request *request = &served->request;
  request->operation = wire->head.flags & (WIRE_PUSH | WIRE_PULL);
  request->worker = link->route->peer->rank;
  request->app = wire->app;
  request->command = wire->command;
  request->priority = wire->priority;
  request->tag = wire->tag;
  request->thread = lane->index;
  request->keys = keys;
  request->key_count = wire->key_count;
  request->lengths = has_lengths ? keys + wire->key_count : NULL;
  request->values = NULL;
  request->values_size = wire->value_size;
  request->pull_size = wire->pull_size;
  request->user = NULL;
  lane_count(&lane->counters.requests, 1);
  lane_count(&lane->counters.open, 1);
  if (UNLIKELY(lane->trace))
    served->traced_from = clock_now();
  return &served->incoming;
}

/* `place` must not see a key while an earlier request for it has yet to reach the handler. */
static bool may_run_ahead(struct link *link, struct incoming *message) {
  const struct served *served = served_of(message);
  if (!served->service->place || !served->request.keys)
    return true;
  for (struct list *entry = link->open.next; entry != &message->open; entry = entry->next) {
    struct incoming *earlier = CONTAINER_OF(entry, struct incoming, open);
    const pslite_request *other = &served_of(earlier)->request;
    if (other->key_count > 1 || served->request.key_count > 1 || !other->keys ||
        earlier->arrived < earlier->index_size || other->keys[0] == served->request.keys[0])
      return false;
  }
  return true;
}

static void land_in(struct served *served, void *address) {
  served->request.values = address;
  served->value_piece = (struct piece){address, served->request.values_size};
  served->incoming.values = (struct cursor){&served->value_piece, 0};
  served->incoming.destination = TO_PIECES;
}

static void land_in_buffer(struct served *served) {
  pslite_status status =
      landing_get_buffer(served->link, &served->incoming, &served->values, &thread_error);
  if (status == PSLITE_OK) {
    served->values_are = VALUES_BUFFERED;
    land_in(served, served->values.address);
  } else {
    failure_record(&served->failure, status, pslite_last_error());
    served->incoming.destination = TO_NOWHERE;
  }
}

static bool land_where_placed(struct served *served) {
  served->seen = true;
  lane_leave(served->lane);
  void *address = served->service->place(served->service->context, &served->request);
  if (address && device_in_use())
    served_open_placed(served, address);
  lane_return(served->lane);
  if (!address || UNLIKELY(served->failure.status != PSLITE_OK))
    return address != NULL;
  served->values_are = VALUES_PLACED;
  land_in(served, address);
  if (UNLIKELY(served->uses_device) && device_values_are_used(&served->placed)) {
    served->incoming.device = &served->placed;
    served->incoming.region = served->placed.span.region;
  }
  return true;
}

static void choose(struct link *link, struct incoming *message, enum offer offer) {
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
    link_violation(link, "lengths that don't add up to its values");
  if (link->state != LINK_UP || served->failure.status != PSLITE_OK || !request->values_size ||
      (service->place && land_where_placed(served)))
    return;
  if (service->chunk && offer != OFFER_INLINE) {
    message->destination = TO_CHUNKS;
    message->cutter = cutter_for(&message->wire, request->lengths);
  } else if (offer != OFFER_NONE && !(service->flags & PSLITE_CALLBACK_THREAD)) {
    message->destination = TO_VIEW;
  } else {
    land_in_buffer(served);
  }
}

static void chunk(struct link *link, struct incoming *message, uint64_t offset, const void *bytes,
                  size_t size) {
  struct served *served = served_of(message);
  served->seen = true;
  lane_leave(link->lane);
  served->service->chunk(served->service->context, &served->request, offset, bytes, size);
  lane_return(link->lane);
}

static void abandoned(struct link *link, struct incoming *message) {
  struct served *served = served_of(message);
  if (served->seen && served->service->abandon) {
    lane_leave(link->lane);
    served->service->abandon(served->service->context, &served->request);
    lane_return(link->lane);
  }
  served_drop(served);
}

/* ---- The handler ---- */

/* Whoever answers learns of the request from the handler, which orders these stores for them. */
static void handle(struct served *served) {
  atomic_store_explicit(&served->in_handler, true, memory_order_relaxed);
  atomic_store_explicit(&served->stage, SERVED_OPEN, memory_order_relaxed);
  served->service->handle(served->service->context, &served->request);
  atomic_store_explicit(&served->in_handler, false, memory_order_relaxed);
}

static void after_handler(struct served *served) {
  lane_count(&served->lane->counters.in_handler, -1);
  const pslite_server_options *service = served->service;
  /* Whole values that the handler has not dealt with here are some other thread's work. */
  if (served->request.values_size >= LARGE_WORK && !service->chunk &&
      ((service->flags & PSLITE_CALLBACK_THREAD) || atomic_load(&served->stage) == SERVED_OPEN))
    served->lane->has_busy_neighbour = true;
  if (!served->kept)
    put_buffer(served->lane, &served->values);
  served_drop(served);
}

static size_t weight_of(const struct served *served) {
  return served->link->frame_cost + served->incoming.total;
}

static void return_from_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  served->link->backlog -= weight_of(served);
  link_touch(served->link);
  after_handler(served);
}

static void handle_on_executor(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, handling);
  handle(served);
  task->run = return_from_executor;
  lane_post(served->lane, task);
}

/* Values that came in one head make one chunk, which saves the lock a second round. */
static void handle_here(struct served *served) {
  const pslite_server_options *service = served->service;
  const char *view = served->incoming.view;
  if (view && !service->chunk) {
    served->values_are = VALUES_BORROWED;
    served->request.values = view;
  }
  lane_leave(served->lane);
  if (view && service->chunk)
    service->chunk(service->context, &served->request, 0, view, served->request.values_size);
  handle(served);
  lane_return(served->lane);
  after_handler(served);
}

static void arrived(struct link *link, struct incoming *message) {
  struct served *served = served_of(message);
  served->references++;
  if (UNLIKELY(served->failure.status != PSLITE_OK)) {
    served_refuse(served);
    abandoned(link, message);
    return;
  }
  lane_count(&link->lane->counters.in_handler, 1);
  if (served->service->flags & PSLITE_CALLBACK_THREAD) {
    link->backlog += weight_of(served);
    served->handling.run = handle_on_executor;
    executor_post(link->lane->transport->config.executor, &served->handling);
  } else {
    handle_here(served);
  }
}

const struct side server_side = {.incoming_type = WIRE_REQUEST,
                                 .greet = accept_greet,
                                 .notice = accept_notice,
                                 .begin = begin,
                                 .may_run_ahead = may_run_ahead,
                                 .choose = choose,
                                 .chunk = chunk,
                                 .arrived = arrived,
                                 .abandoned = abandoned,
                                 .sent = served_sent,
                                 .refused = served_refused,
                                 .ended = accept_ended,
                                 .refresh = accept_refresh,
                                 .free_spare = free_served};
