#include "transport/client/call.h"

#include "transport/client/division.h"
#include "transport/client/link.h"
#include "transport/client/loss.h"
#include "transport/client/progress.h"
#include "transport/client/state.h"
#include "transport/gpu/receive.h"
#include "transport/link/frame_writer.h"
#include "transport/message/send.h"

#include <string.h>

/* A stopped call waits this long for the server to let go of its buffers. Then the link is reset to
 * take them back. */
#define BUFFER_RELEASE_WAIT (200 * MILLISECOND)

void call_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                        const char *reason) {
  client_link_remove_call(link, message->wire.head.id);
  call_end_with(CONTAINER_OF(message, struct call, request), status, reason);
}

/* ---- Sending ---- */

static void send_call(struct link *link, struct call *call, const struct server_app *app) {
  if (UNLIKELY(call->type && app->type.text[0] &&
               memcmp(call->type, &app->type, sizeof app->type) != 0)) {
    call_fail(call, PSLITE_INVALID,
              "this worker's values are %s, but that server's are %s. Give both the same type",
              call->type->text, app->type.text);
    call_end(call);
    return;
  }
  if (!client_link_add_call(link, call, &call->request.wire.head.id)) {
    call_fail(call, PSLITE_NO_MEMORY,
              "there is no room to note one more of its %u requests in flight",
              client_link_of(link)->used_slots);
    call_end(call);
    return;
  }
  call_move(call, CALL_LINKED);
  if (UNLIKELY(call->request.wire.priority))
    credit_heed_priorities(link);
  call->link = link;
  call->is_seen_early = app->flags & (WIRE_CHUNKS | WIRE_PLACES);
  call->request.is_chunked = app->flags & WIRE_CHUNKS;
  call->request.ipc = app->flags & WIRE_PLACES ? IPC_POSSIBLE : IPC_NEVER;
  lane_count(&link->lane->counters.requests, 1);
  send_message(link, &call->request);
}

/* Fails a call that cannot be sent now, if it never will be. */
static void fail_if_hopeless(struct call *call) {
  const struct route *route = call_route(call);
  struct error error;
  if (route->state == ROUTE_LOST) {
    pslite_status status = cluster_explain_loss(route->lane->transport->config.cluster,
                                                PSLITE_SERVER, route->peer->rank, &error);
    call_lose_route(call, status, error.text);
  } else if (route->state == ROUTE_DONE) {
    call_end_with(call, PSLITE_FINISHED, "this node has finished");
  } else if (route->link && route->link->state == LINK_UP &&
             client_link_of(route->link)->has_all_apps) {
    error_set(&error,
              "it called pslite_finish with no handler for application %u. Call pslite_serve for "
              "that application first",
              call->request.wire.app);
    call_end_with(call, PSLITE_FINISHED, error.text);
  }
}

/* The call's state stays as it is if it must wait. */
static inline void try_to_send(struct call *call) {
  const struct client_route *route = call->taken_route;
  if (UNLIKELY(route->is_held) && call->routing && route->dialer.route.state != ROUTE_DONE)
    return;
  struct link *link = route->dialer.route.link;
  const struct server_app *app = link ? client_link_find_app(link, call->request.wire.app) : NULL;
  if (UNLIKELY(!app))
    fail_if_hopeless(call);
  else if (LIKELY(route->dialer.probe.state != PROBE_DRAINING))
    send_call(link, call, app);
}

void calls_send_waiting(struct client_route *route) {
  calls_sort_waiting(route);
  LIST_EACH (entry, &route->waiting) {
    try_to_send(CONTAINER_OF(entry, struct call, entry));
  }
}

static inline void send_or_wait(struct call *call) {
  /* The application may have heard of a replacement before this lane has read the news. */
  if (UNLIKELY(call_route(call)->state == ROUTE_LOST || !call->taken_route->is_dialled))
    route_dial(call->taken_route);
  try_to_send(call);
  if (UNLIKELY(call->state == CALL_POSTED))
    call_move(call, CALL_WAITING);
}

/* ---- Following the lane's map ---- */

static void on_timer(struct timer *timer);

static inline void init_call(struct call *call) {
  call->state = CALL_POSTED;
  call->taken_route = call->route;
  call->first_piece = call->request.values.piece;
  call->sequence.number = 0;
  call->parent = NULL;
  call->is_awaited = call->may_be_handled = false;
  call->lost_links = 0;
  call->fate = PSLITE_FATE_NOT_HANDLED;
  call->has_wrong_epoch = false;
  call->answer_size = 0;
  call->reply = NULL;
  call->stop_status = PSLITE_OK;
  call->request.lent_region = NULL;
  call->timer.entry.origin = NULL;
  call->timer.fire = on_timer;
}

static inline void count_call(struct lane *lane, struct call *call) {
  lane_count(&lane->counters.open, 1);
  if (UNLIKELY(lane->trace))
    call->traced_from = clock_now();
}

/* The last sub-call to end ends the call, but the division is freed only later. */
static void send_sub_calls(struct call *call) {
  struct division *division = call->division;
  call_move(call, CALL_DIVIDED);
  for (uint32_t i = 0; i < division->count; i++) {
    struct call *sub_call = &division->shares[i].call;
    init_call(sub_call);
    sub_call->parent = call;
    sub_call->stamp = call->stamp;
    sub_call->may_be_handled = call->may_be_handled;
    count_call(call_lane(call), sub_call);
    send_or_wait(sub_call);
  }
}

/* Takes a call that was routed by an earlier map than `map`. */
COLD static void send_by_map(struct call *call, const struct shard_map *map) {
  if (call->routing->kind == ROUTING_TO_OWNER) {
    if (route_gave_shards(call->taken_route, map, call_epoch(call)))
      call_end_as_moved(call);
    else
      send_or_wait(call);
    return;
  }
  call->request.wire.extension.epoch = map->epoch;
  call->request.wire.head.flags |= WIRE_EXTENDED;
  if (!call_follows_map(call) || division_take_only_route(call, map))
    send_or_wait(call);
  else if (division_create(call, map))
    send_sub_calls(call);
  else
    call_end_with(call, PSLITE_NO_MEMORY,
                  "there is no memory to divide it among its keys' new servers");
}

void call_dispatch(struct call *call) {
  const struct shard_map *map = client_lane_of(call_lane(call))->map;
  if (UNLIKELY(call_epoch(call) < map->epoch) && call->routing)
    send_by_map(call, map);
  else
    send_or_wait(call);
}

/* A server that has refused one call refuses the later ones of that epoch too, so they need not be
 * sent. If the lane has a later map already, the call keeps its stamp and simply tries that. */
void call_take_refusal(struct call *call) {
  struct client_lane *lane = client_lane_of(call_lane(call));
  if (call->stop_status != PSLITE_OK) {
    call_end_as_stopped(call);
  } else if (call->routing->kind == ROUTING_TO_OWNER) {
    call_end_as_moved(call);
  } else if (call_epoch(call) < lane->map->epoch) {
    call_take_back(call);
    call_move(call, CALL_POSTED);
    call_dispatch(call);
  } else {
    call_take_back(call);
    call->taken_route->is_held = true;
    loop_announce_news(&lane->lane.loop);
  }
}

/* ---- Issuing ---- */

/* If the loop has no driver, a burst of small calls is flushed when the caller waits, or when the
 * loop's own thread takes over. A call that needs more than a flush wakes that thread at once. */
static void ensure_progress(struct loop *loop, const struct call *call) {
  bool is_sent = call->state == CALL_LINKED && call->request.state == OUTGOING_SENT;
  bool is_unattended = call->is_unattended && !atomic_load(&loop->is_lent);
  if (atomic_load(&loop->driver) == DRIVER_NONE && (is_unattended || !is_sent))
    loop->needs_driver = true;
  else if (is_sent && client_link_of(call->link)->used_slots > 1)
    loop_join_burst(loop, call->link->ops, call->link->writer.unflushed_size);
}

static void number_push(struct call *call) {
  struct wire_message *wire = &call->request.wire;
  if (!call_is_routed(call, ROUTING_BY_KEY) || call->routing->is_idempotent ||
      !(wire->head.flags & WIRE_PUSH))
    return;
  wire->extension.settled = sequence_open(call_lane(call)->transport, &call->sequence);
  wire->extension.sequence = call->sequence.number;
  wire->head.flags |= WIRE_EXTENDED;
}

static void submit(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  struct lane *lane = call_lane(call);
  count_call(lane, call);
  call->stamp = ++client_lane_of(lane)->latest_stamp;
  if (UNLIKELY(call->deadline != NEVER))
    loop_set_timer(&lane->loop, &call->timer, call->deadline);
  if (UNLIKELY(client_of(lane->transport)->has_replicas))
    number_push(call);
  call_dispatch(call);
  ensure_progress(&lane->loop, call);
}

/* ---- Stopping, by a cancel or a deadline ---- */

static bool buffers_are_released(const struct call *call) {
  return !call->request.exposed && !call->request.lent_region &&
         !(call->reply && call->reply->incoming.landings);
}

/* A request that was sent keeps its id until its reply has come, and that reply is dropped. */
static void leave_link(struct call *call) {
  uint32_t id = call->request.wire.head.id;
  if (call->request.state == OUTGOING_SENT)
    client_link_of(call->link)->slots[id].call = NULL;
  else
    client_link_remove_call(call->link, id);
  if (call->reply) {
    gpu_receive_drain(call->link);
    call->reply->call = NULL;
    call->reply->incoming.gpu = NULL;
    call->reply->incoming.region = NULL;
    memory_drop_transient(&call->reply->incoming.transient);
  }
}

/* Ends a stopped call once neither the van nor the server can touch its buffers. */
static void end_when_released(struct call *call) {
  struct link *link = call->link;
  int64_t now = clock_now();
  if (link->state != LINK_UP)
    return;
  /* The reply may have begun since the last check. */
  if (call->reply) {
    call->reply->incoming.index = NULL;
    call->reply->incoming.destination = TO_NOWHERE;
  }
  if (buffers_are_released(call)) {
    leave_link(call);
    call_end_as_stopped(call);
  } else if (now - call->stopping_since < BUFFER_RELEASE_WAIT) {
    loop_set_timer(link_loop(link), &call->timer, now + MILLISECOND);
  } else {
    link_break(
        link, CAUSE_OURS, PSLITE_LINK_BROKEN,
        "it was reset to take back the buffers of a request that was cancelled or timed out");
  }
}

// NOLINTNEXTLINE(misc-no-recursion): a call is divided at most once for each new map
static void stop(struct call *call, pslite_status status) {
  if (call->state == CALL_ENDED || call->stop_status != PSLITE_OK)
    return;
  call->stop_status = status;
  if (call->state == CALL_DIVIDED) {
    struct division *division = call->division;
    for (uint32_t i = 0; i < division->count; i++)
      stop(&division->shares[i].call, status);
    return;
  }
  if (call->state != CALL_LINKED) {
    call_end_as_stopped(call);
    return;
  }
  struct link *link = call->link;
  if (link->state != LINK_UP) /* the call ends when the link has stopped */
    return;
  call_note_fate(call);
  if (call->request.state != OUTGOING_SENT)
    send_withdraw(link, &call->request);
  if (call->request.exposed)
    credit_ask_for_ack(link);
  frames_schedule_flush(link);
  call->stopping_since = clock_now();
  end_when_released(call);
}

void call_cancel(struct call *call) {
  stop(call, PSLITE_CANCELLED);
}

static void on_timer(struct timer *timer) {
  struct call *call = CONTAINER_OF(timer, struct call, timer);
  if (call->state == CALL_UNLINKED)
    call_end(call);
  else if (call->stop_status == PSLITE_OK)
    stop(call, PSLITE_TIMED_OUT);
  else
    end_when_released(call);
}

/* ---- For the owner ---- */

void call_post(struct call *call, struct task *task) {
  loop_post(&call->route->dialer.route.lane->loop, task);
}

void call_issue(struct call *call) {
  init_call(call);
  call->task.run = submit;
  call_post(call, &call->task);
}

static void skip(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  task->run = call->done;
  loop_queue_callback(&call->route->dialer.route.lane->loop, task);
}

void call_skip(struct call *call) {
  call->task.run = skip;
  call_post(call, &call->task);
}
