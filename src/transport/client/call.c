#include "transport/client/call.h"

#include "base/trace.h"
#include "transport/client/link.h"
#include "transport/gpu/receive.h"
#include "transport/link/frame_writer.h"
#include "transport/message/body.h"
#include "transport/message/send.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* A stopped call waits this long for the server to let go of its buffers. Then the link is reset to
 * take them back. */
#define BUFFER_RELEASE_WAIT (200 * MILLISECOND)

/* The calls of a broken link wait this long for a report that the server has died. */
#define LOSS_REPORT_WAIT (1500 * MILLISECOND)

static struct route *route_of(const struct call *call) {
  return &call->route->dialer.route;
}

static struct lane *lane_of(const struct call *call) {
  return route_of(call)->lane;
}

/* Changes the state of a call that has reached its lane, and keeps its route's lists in step. */
static inline void move_call(struct call *call, enum call_state state) {
  struct lane *lane = lane_of(call);
  if (call->state == CALL_WAITING || call->state == CALL_UNLINKED)
    list_remove(&call->entry);
  if (call->state == CALL_WAITING || state == CALL_WAITING)
    lane_count(&lane->counters.unsent, state == CALL_WAITING ? 1 : -1);
  call->state = state;
  if (state == CALL_WAITING)
    list_append(&call->route->waiting, &call->entry);
  else if (state == CALL_UNLINKED)
    list_append(&call->route->unlinked, &call->entry);
}

/* ---- Ending ---- */

static const char *operation_of(const struct call *call) {
  unsigned operation = call->request.wire.head.flags & (WIRE_PUSH | WIRE_PULL);
  return operation == WIRE_PUSH ? "push to" : operation == WIRE_PULL ? "pull from" : "push-pull to";
}

void call_fail(struct call *call, pslite_status status, const char *format, ...) {
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  failure_format(&call->failure, status, "a %s %s failed: %s", operation_of(call),
                 peer_name(lane_of(call)->transport, route_of(call)->peer).text, reason);
}

void call_fail_as_stopped(struct call *call) {
  call_fail(call, call->stop_status,
            call->stop_status == PSLITE_CANCELLED ? "it was cancelled" : "its deadline passed");
}

static void trace_call(const struct call *call) {
  struct trace_span span =
      wire_trace_span(&call->request.wire, call->request.keys, call->traced_from);
  span.role = PSLITE_WORKER;
  span.peer = route_of(call)->peer->rank;
  span.status = call->failure.status;
  span.pulled_bytes = call->answer_size;
  trace_record(lane_of(call)->trace, &span);
}

void call_end(struct call *call) {
  struct lane *lane = lane_of(call);
  move_call(call, CALL_ENDED);
  loop_clear_timer(&lane->loop, &call->timer);
  if (UNLIKELY(call->request.lent_region))
    region_drop(call->request.lent_region);
  lane_count(&lane->counters.open, -1);
  if (UNLIKELY(lane->trace))
    trace_call(call);
  call->task.run = call->done;
  loop_queue_callback(&lane->loop, &call->task);
}

/* Ends the call with this failure, in place of any earlier one. The message of a loss already has
 * the server's address. */
static void end_with(struct call *call, pslite_status status, const char *reason) {
  failure_clear(&call->failure);
  if (status == PSLITE_PEER_LOST)
    failure_format(&call->failure, status, "a %s server %d failed: %s", operation_of(call),
                   route_of(call)->peer->rank, reason);
  else
    call_fail(call, status, "%s", reason);
  call_end(call);
}

static void end_as_stopped(struct call *call) {
  failure_clear(&call->failure);
  call_fail_as_stopped(call);
  call_end(call);
}

void calls_end_unlinked(struct client_route *route) {
  LIST_EACH (entry, &route->unlinked) {
    call_end(CONTAINER_OF(entry, struct call, entry));
  }
}

void calls_fail_all(struct client_route *route, pslite_status status, const char *reason) {
  struct list *lists[] = {&route->unlinked, &route->waiting};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    LIST_EACH (entry, lists[i]) {
      end_with(CONTAINER_OF(entry, struct call, entry), status, reason);
    }
}

void call_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                        const char *reason) {
  client_link_remove_call(link, message->wire.head.id);
  end_with(CONTAINER_OF(message, struct call, request), status, reason);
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
  move_call(call, CALL_LINKED);
  if (UNLIKELY(call->request.wire.priority))
    credit_heed_priorities(link);
  call->link = link;
  call->is_seen_early = app->flags & (WIRE_CHUNKS | WIRE_PLACES);
  call->request.is_chunked = app->flags & WIRE_CHUNKS;
  call->request.ipc = app->flags & WIRE_PLACES ? IPC_POSSIBLE : IPC_NEVER;
  lane_count(&link->lane->counters.requests, 1);
  send_message(link, &call->request);
}

/* Fails a call that cannot be sent now, and returns true, if it never will be. */
static bool fail_if_hopeless(struct call *call) {
  const struct route *route = route_of(call);
  struct error error;
  if (route->state == ROUTE_LOST) {
    pslite_status status = cluster_explain_loss(route->lane->transport->config.cluster,
                                                PSLITE_SERVER, route->peer->rank, &error);
    end_with(call, status, error.text);
  } else if (route->state == ROUTE_DONE) {
    end_with(call, PSLITE_FINISHED, "this node has finished");
  } else if (route->link && route->link->state == LINK_UP &&
             client_link_of(route->link)->has_all_apps) {
    error_set(&error,
              "it called pslite_finish with no handler for application %u. Call pslite_serve for "
              "that application first",
              call->request.wire.app);
    end_with(call, PSLITE_FINISHED, error.text);
  }
  return call->state == CALL_ENDED;
}

/* Sends the call or fails it. Returns false if it must wait. */
static inline bool try_to_send(struct call *call) {
  struct link *link = route_of(call)->link;
  const struct server_app *app = link ? client_link_find_app(link, call->request.wire.app) : NULL;
  if (UNLIKELY(!app))
    return fail_if_hopeless(call);
  if (UNLIKELY(call->route->dialer.probe.state == PROBE_DRAINING))
    return false;
  send_call(link, call, app);
  return true;
}

void calls_send_waiting(struct client_route *route) {
  LIST_EACH (entry, &route->waiting) {
    try_to_send(CONTAINER_OF(entry, struct call, entry));
  }
}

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

static void submit(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  struct lane *lane = lane_of(call);
  lane_count(&lane->counters.open, 1);
  if (UNLIKELY(lane->trace))
    call->traced_from = clock_now();
  if (UNLIKELY(call->deadline != NEVER))
    loop_set_timer(&lane->loop, &call->timer, call->deadline);
  /* The application may have heard of a replacement before this lane has read the news. */
  if (UNLIKELY(route_of(call)->state == ROUTE_LOST || !call->route->is_dialled))
    route_dial(call->route);
  if (!try_to_send(call))
    move_call(call, CALL_WAITING);
  ensure_progress(&lane->loop, call);
}

/* ---- Stopping, by a cancel or a deadline ---- */

static void note_fate(struct call *call) {
  enum outgoing_state state = call->request.state;
  bool is_partly_sent = state == OUTGOING_SENDING || state == OUTGOING_CUT_SHORT;
  if (state == OUTGOING_SENT || (is_partly_sent && call->is_seen_early))
    call->fate = PSLITE_FATE_UNKNOWN;
}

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
    end_as_stopped(call);
  } else if (now - call->stopping_since < BUFFER_RELEASE_WAIT) {
    loop_set_timer(link_loop(link), &call->timer, now + MILLISECOND);
  } else {
    link_break(
        link, CAUSE_OURS, PSLITE_LINK_BROKEN,
        "it was reset to take back the buffers of a request that was cancelled or timed out");
  }
}

static void stop(struct call *call, pslite_status status) {
  if (call->state == CALL_ENDED || call->stop_status != PSLITE_OK)
    return;
  call->stop_status = status;
  if (call->state != CALL_LINKED) {
    end_as_stopped(call);
    return;
  }
  struct link *link = call->link;
  if (link->state != LINK_UP) /* the call ends when the link has stopped */
    return;
  note_fate(call);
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

/* ---- Losing the link ---- */

/* If the link broke by itself, the server may have died. That would be the more useful failure. */
static void lose_link(struct link *link, struct call *call) {
  const char *reason = failure_message(&link->failure);
  note_fate(call);
  if (call->request.lent_region)
    bodies_detach_lent(link, &call->request);
  if (call->stop_status != PSLITE_OK) {
    end_as_stopped(call);
    return;
  }
  if (link->route->link != link && !link_is_retired(link)) { /* the whole route has failed */
    end_with(call, link->failure.status, reason);
    return;
  }
  failure_clear(&call->failure);
  /* The route decides whether a silent link means a lost server. */
  pslite_status status = link->cause == CAUSE_SILENT ? PSLITE_LINK_BROKEN : link->failure.status;
  call_fail(call, status, "its link over %s broke: %s", link->ops->name, reason);
  if (link->cause == CAUSE_OURS || link->cause == CAUSE_PROTOCOL) {
    call_end(call);
    return;
  }
  move_call(call, CALL_UNLINKED);
  loop_set_timer(link_loop(link), &call->timer,
                 clock_earlier(call->deadline, clock_now() + LOSS_REPORT_WAIT));
}

void calls_leave_link(struct link *link) {
  struct client_link *own = client_link_of(link);
  for (uint32_t id = 0; id < own->slot_count; id++)
    if (own->slots[id].call)
      lose_link(link, own->slots[id].call);
}

/* ---- For the owner ---- */

void call_post(struct call *call, struct task *task) {
  loop_post(&lane_of(call)->loop, task);
}

void call_issue(struct call *call) {
  call->state = CALL_POSTED;
  call->fate = PSLITE_FATE_NOT_HANDLED;
  call->has_wrong_epoch = false;
  call->answer_size = 0;
  call->reply = NULL;
  call->stop_status = PSLITE_OK;
  call->request.lent_region = NULL;
  call->timer.entry.origin = NULL;
  call->timer.fire = on_timer;
  call->task.run = submit;
  call_post(call, &call->task);
}

static void skip(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  task->run = call->done;
  loop_queue_callback(&lane_of(call)->loop, task);
}

void call_skip(struct call *call) {
  call->task.run = skip;
  call_post(call, &call->task);
}
