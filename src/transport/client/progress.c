#include "transport/client/progress.h"

#include "base/trace.h"
#include "transport/client/division.h"
#include "transport/client/state.h"

#include <stdarg.h>
#include <stdio.h>

static uint64_t stamp_at(struct list *entry) {
  return CONTAINER_OF(entry, struct call, entry)->stamp;
}

OUT_OF_LINE static void leave_state(struct call *call) {
  struct client_lane *lane = client_lane_of(call_lane(call));
  if (call->state == CALL_WAITING)
    lane_count(&lane->lane.counters.unsent, -1);
  if (call->state != CALL_LINKED && call->state != CALL_DIVIDED)
    list_remove(&call->entry);
  if (call->is_awaited && --lane->awaited_calls == 0)
    loop_announce_news(&lane->lane.loop);
  call->is_awaited = false;
}

OUT_OF_LINE static void enter_list(struct call *call) {
  struct client_route *route = call->taken_route;
  if (call->state == CALL_WAITING) {
    lane_count(&call_lane(call)->counters.unsent, 1);
    if (!list_empty(&route->waiting) && stamp_at(route->waiting.previous) > call->stamp)
      route->is_unsorted = true;
    list_append(&route->waiting, &call->entry);
  } else if (call->state == CALL_UNLINKED) {
    list_append(&route->unlinked, &call->entry);
  } else if (call->state == CALL_MOVED) {
    list_append(&client_lane_of(call_lane(call))->moved, &call->entry);
  }
}

void call_move(struct call *call, enum call_state state) {
  if (UNLIKELY(call->state == CALL_LINKED ? call->is_awaited : call->state != CALL_POSTED))
    leave_state(call);
  call->state = state;
  if (UNLIKELY(state != CALL_LINKED && state != CALL_ENDED))
    enter_list(call);
}

/* Moves the first `count` calls of `from` to the empty list `to`, with a merge sort. */
// NOLINTNEXTLINE(misc-no-recursion): the depth is the logarithm of the count
static void sort_into(struct list *to, struct list *from, size_t count) {
  if (count == 1) {
    list_append(to, list_pop(from));
    return;
  }
  struct list first, second;
  list_init(&first);
  list_init(&second);
  sort_into(&first, from, count / 2);
  sort_into(&second, from, count - count / 2);
  while (!list_empty(&first) && !list_empty(&second))
    list_append(to, list_pop(stamp_at(second.next) < stamp_at(first.next) ? &second : &first));
  list_move_all(to, &first);
  list_move_all(to, &second);
}

void calls_sort_waiting(struct client_route *route) {
  if (!route->is_unsorted)
    return;
  route->is_unsorted = false;
  struct list unsorted;
  list_init(&unsorted);
  list_move_all(&unsorted, &route->waiting);
  size_t count = 0;
  for (struct list *entry = unsorted.next; entry != &unsorted; entry = entry->next)
    count++;
  if (count)
    sort_into(&route->waiting, &unsorted, count);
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
                 peer_name(call_lane(call)->transport, call_route(call)->peer).text, reason);
}

void call_fail_as_stopped(struct call *call) {
  call_fail(call, call->stop_status,
            call->stop_status == PSLITE_CANCELLED ? "it was cancelled" : "its deadline passed");
}

static void trace_call(const struct call *call) {
  struct trace_span span =
      wire_trace_span(&call->request.wire, call->request.keys, call->traced_from);
  span.role = PSLITE_WORKER;
  span.peer = call_route(call)->peer->rank;
  span.status = call->failure.status;
  span.pulled_bytes = call->answer_size;
  trace_record(call_lane(call)->trace, &span);
}

static void end_alone(struct call *call) {
  struct lane *lane = call_lane(call);
  call_move(call, CALL_ENDED);
  loop_clear_timer(&lane->loop, &call->timer);
  if (UNLIKELY(call->request.lent_region))
    region_drop(call->request.lent_region);
  if (UNLIKELY(call->may_be_handled) && call->fate == PSLITE_FATE_NOT_HANDLED)
    call->fate = PSLITE_FATE_UNKNOWN;
  if (UNLIKELY(call->sequence.number))
    sequence_close(lane->transport, &call->sequence);
  lane_count(&lane->counters.open, -1);
  if (UNLIKELY(lane->trace))
    trace_call(call);
}

/* Returns the parent of a sub-call that has just ended, if the parent must end now too. */
COLD static struct call *join_parent(const struct call *call) {
  struct call *parent = call->parent;
  if (--parent->division->open_count)
    return NULL;
  struct error error;
  pslite_status status = division_join(parent, &error);
  if (status != PSLITE_OK)
    call_fail(parent, status, "%s", error.text);
  return parent;
}

void call_end(struct call *call) {
  for (end_alone(call); UNLIKELY(call->parent); end_alone(call))
    if (!(call = join_parent(call)))
      return;
  call->task.run = call->done;
  loop_queue_callback(&call_lane(call)->loop, &call->task);
}

/* The message of a loss already has the server's address. */
void call_end_with(struct call *call, pslite_status status, const char *reason) {
  failure_clear(&call->failure);
  if (status == PSLITE_PEER_LOST)
    failure_format(&call->failure, status, "a %s server %d failed: %s", operation_of(call),
                   call_route(call)->peer->rank, reason);
  else
    call_fail(call, status, "%s", reason);
  call_end(call);
}

void call_end_as_stopped(struct call *call) {
  failure_clear(&call->failure);
  call_fail_as_stopped(call);
  call_end(call);
}

void call_end_as_moved(struct call *call) {
  struct lane *lane = call_lane(call);
  if (client_of(lane->transport)->view.map->epoch > call_epoch(call)) {
    call_end_with(call, STATUS_MOVED, "its shards may have moved to another server");
  } else if (atomic_load(&lane->transport->is_closing)) {
    call_end_with(call, PSLITE_FINISHED, "this node left the job");
  } else if (call->state != CALL_MOVED) {
    call_reset_timer(call);
    call_move(call, CALL_MOVED);
    loop_announce_news(&lane->loop);
  }
}

/* ---- Leaving a link without ending ---- */

void call_note_fate(struct call *call) {
  enum outgoing_state state = call->request.state;
  bool is_partly_sent = state == OUTGOING_SENDING || state == OUTGOING_CUT_SHORT;
  if (state == OUTGOING_SENT || (is_partly_sent && call->is_seen_early))
    call->fate = PSLITE_FATE_UNKNOWN;
}

void call_reset_timer(struct call *call) {
  struct loop *loop = &call_lane(call)->loop;
  loop_clear_timer(loop, &call->timer);
  if (call->deadline != NEVER)
    loop_set_timer(loop, &call->timer, call->deadline);
}

void call_take_back(struct call *call) {
  struct outgoing *request = &call->request;
  call->may_be_handled |= call->fate != PSLITE_FATE_NOT_HANDLED;
  if (call->may_be_handled && request->wire.extension.sequence)
    request->wire.extension.sequence |= WIRE_REPEATED;
  if (request->lent_region)
    region_drop(request->lent_region);
  request->lent_region = NULL;
  request->values = (struct cursor){call->first_piece, 0};
  call->fate = PSLITE_FATE_NOT_HANDLED;
  call->has_wrong_epoch = false;
  call->answer_size = 0;
  failure_clear(&call->failure);
  memory_put_buffer(lane_memory(call_lane(call)), &call->answer);
  memory_put_buffer(lane_memory(call_lane(call)), &call->answer_lengths);
  call_reset_timer(call);
  call_move(call, CALL_WAITING);
}
