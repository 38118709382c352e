/* A call's way from its issue to its end, by reply, cancel, deadline or the loss of its link. */
#include "transport/call.h"

#include "base/text.h"
#include "transport/device_link.h"
#include "transport/link.h"
#include "transport/tracing.h"

#include <stdlib.h>
#include <string.h>

/* How long a stopped call waits for the server to let go of its buffers, before the link is reset
 * to take them back. */
#define FENCE_TIME (200 * MILLISECOND)

/* How long the calls of a broken link wait to learn whether the server has died. */
#define DOOM_TIME (1500 * MILLISECOND)

#define MAX_SLOTS ((uint32_t)1 << 26)

static struct lane *lane_of(const struct call *call) {
  return call->route->lane;
}

static const char *operation_of(const struct call *call) {
  unsigned operation = call->request.wire.head.flags & (WIRE_PUSH | WIRE_PULL);
  return operation == WIRE_PUSH ? "push to" : operation == WIRE_PULL ? "pull from" : "push-pull to";
}

void call_fail(struct call *call, pslite_status status) {
  error_set(&thread_error, "a %s %s failed: %s", operation_of(call),
            peer_name(lane_of(call)->transport, call->route->peer).text, pslite_last_error());
  failure_record(&call->failure, status, pslite_last_error());
}

static void leave_list(struct call *call) {
  if (call->state == CALL_PARKED)
    lane_count(&lane_of(call)->counters.unsent, -1);
  if (call->state == CALL_PARKED || call->state == CALL_DOOMED)
    list_remove(&call->entry);
}

void call_end(struct call *call) {
  struct lane *lane = lane_of(call);
  leave_list(call);
  lane_clear_timer(lane, &call->timer);
  if (UNLIKELY(call->request.staying))
    region_drop(call->request.staying);
  lane_count(&lane->counters.open, -1);
  if (UNLIKELY(lane->trace))
    tracing_add_call(call);
  call->state = CALL_ENDED;
  call->task.run = call->done;
  lane_make_ready(lane, &call->task);
}

static void end_with(struct call *call, pslite_status status) {
  struct failure cause = {0};
  failure_record(&cause, status, pslite_last_error());
  failure_clear(&call->failure);
  if (status == PSLITE_PEER_LOST) {
    error_set(&thread_error, "a %s server %d failed: %s", operation_of(call),
              call->route->peer->rank, pslite_last_error());
    failure_record(&call->failure, status, pslite_last_error());
  } else {
    call_fail(call, status);
  }
  call_end(call);
  failure_report(&cause, &thread_error);
  failure_clear(&cause);
}

void calls_fail(struct list *calls, pslite_status status) {
  LIST_EACH (entry, calls) {
    struct call *call = CONTAINER_OF(entry, struct call, entry);
    if (status == PSLITE_OK)
      call_end(call);
    else
      end_with(call, status);
  }
}

/* ---- Slots: the numbers by which replies name their calls ---- */

static bool grow_slots(struct link *link) {
  uint32_t count = link->slot_count ? 2 * link->slot_count : 64;
  struct call_slot *slots = count <= MAX_SLOTS ? realloc(link->slots, count * sizeof *slots) : NULL;
  if (!slots)
    return false;
  for (uint32_t id = link->slot_count; id < count; id++)
    slots[id] = (struct call_slot){.next_free = id + 1};
  link->slots = slots;
  link->slot_count = count;
  return true;
}

static void free_slot(struct link *link, uint32_t id) {
  link->slots[id] = (struct call_slot){.next_free = link->free_slot};
  link->free_slot = id;
  link->calls_in_flight--;
}

bool call_find(struct link *link, uint32_t id, struct call **call) {
  *call = id < link->slot_count ? link->slots[id].call : NULL;
  if (id >= link->slot_count || link->slots[id].state != SLOT_AWAITS ||
      (*call && ((*call)->request.state != OUTGOING_SENT || (*call)->request.exposed))) {
    link_violation(link, "a reply that was not due");
    return false;
  }
  link->slots[id].state = SLOT_RECEIVES;
  return true;
}

struct call *call_answered(struct link *link, uint32_t id) {
  struct call *call = link->slots[id].call;
  free_slot(link, id);
  if (call)
    call->fate = PSLITE_FATE_HANDLED;
  return call;
}

/* ---- Issuing ---- */

static const struct open_app *find_app(const struct link *link, uint32_t app) {
  for (unsigned i = 0; link && link->state == LINK_UP && i < link->app_count; i++)
    if (link->apps[i].app == app)
      return &link->apps[i];
  return NULL;
}

static bool differs_in_type(const struct call *call, const struct open_app *app) {
  return call->type && app->type.text[0] && memcmp(call->type, &app->type, sizeof app->type) != 0;
}

static void send_call(struct link *link, struct call *call, const struct open_app *app) {
  if (UNLIKELY(differs_in_type(call, app))) {
    error_set(&thread_error,
              "this worker's values are %s, but that server's are %s. Give both the same type",
              call->type->text, app->type.text);
    end_with(call, PSLITE_INVALID);
    return;
  }
  if (link->free_slot == link->slot_count && !grow_slots(link)) {
    error_set(&thread_error, "there is no room to note one more of its %u requests in flight",
              link->slot_count);
    end_with(call, PSLITE_NO_MEMORY);
    return;
  }
  leave_list(call);
  uint32_t id = link->free_slot;
  link->free_slot = link->slots[id].next_free;
  link->slots[id] = (struct call_slot){.call = call, .state = SLOT_AWAITS};
  link->calls_in_flight++;
  if (UNLIKELY(call->request.wire.priority))
    link_heed_priorities(link);
  call->state = CALL_LINKED;
  call->link = link;
  call->is_seen_early = app->flags & (WIRE_CHUNKS | WIRE_PLACES);
  call->request.chunked = app->flags & WIRE_CHUNKS;
  call->request.ipc = app->flags & WIRE_PLACES ? IPC_POSSIBLE : IPC_NEVER;
  call->request.wire.head.id = id;
  lane_count(&link->lane->counters.requests, 1);
  send_message(link, &call->request);
}

/* Returns false if the call must stay parked. */
static bool dispatch(struct call *call) {
  struct route *route = call->route;
  struct link *link = route->link;
  const struct open_app *app = find_app(link, call->request.wire.app);
  if (LIKELY(app)) {
    send_call(link, call, app);
  } else if (route->state == ROUTE_LOST) {
    peer_explain_loss(route->lane->transport, route->peer);
    end_with(call, PSLITE_PEER_LOST);
  } else if (route->state == ROUTE_DONE) {
    error_set(&thread_error, "this node has finished");
    end_with(call, PSLITE_FINISHED);
  } else if (link && link->state == LINK_UP && link->heard_last) {
    error_set(&thread_error,
              "it called pslite_finish with no handler for application %u. Call pslite_serve for "
              "that application first",
              call->request.wire.app);
    end_with(call, PSLITE_FINISHED);
  } else {
    return false;
  }
  return true;
}

void calls_unpark(struct route *route) {
  LIST_EACH (entry, &route->parked) {
    dispatch(CONTAINER_OF(entry, struct call, entry));
  }
}

/* Without a driver, a burst of small calls leaves when the caller waits, or the lane's own thread
 * takes over. Anything that needs more than a flush gets that thread at once. */
static void plan_progress(struct lane *lane, const struct call *call) {
  bool is_sent = call->state == CALL_LINKED && call->request.state == OUTGOING_SENT;
  if (atomic_load(&lane->driver) == DRIVER_NONE && (call->unattended || !is_sent))
    lane->needs_driver = true;
  else if (is_sent && call->link->calls_in_flight > 1)
    lane_join_burst(lane, call->link);
}

static void submit(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  struct route *route = call->route;
  struct lane *lane = route->lane;
  lane_count(&lane->counters.open, 1);
  if (UNLIKELY(lane->trace))
    call->traced_from = clock_now();
  if (UNLIKELY(call->deadline != NEVER))
    lane_set_timer(lane, &call->timer, call->deadline);
  /* The application may have heard of a replacement before this lane has. */
  if (UNLIKELY(route->state == ROUTE_LOST))
    dial_refresh(route);
  if (!dispatch(call)) {
    call->state = CALL_PARKED;
    list_append(&route->parked, &call->entry);
    lane_count(&lane->counters.unsent, 1);
  }
  plan_progress(lane, call);
}

static void on_timer(struct timer *timer);

void call_issue(struct call *call) {
  call->state = CALL_POSTED;
  call->fate = PSLITE_FATE_NOT_HANDLED;
  call->answer_size = 0;
  call->reply = NULL;
  call->stopping = PSLITE_OK;
  call->request.staying = NULL;
  call->timer.entry.origin = NULL;
  call->timer.fire = on_timer;
  call->task.run = submit;
  lane_post(lane_of(call), &call->task);
}

static void skip(struct task *task) {
  struct call *call = CONTAINER_OF(task, struct call, task);
  task->run = call->done;
  lane_make_ready(lane_of(call), task);
}

void call_skip(struct call *call) {
  call->task.run = skip;
  lane_post(lane_of(call), &call->task);
}

void call_post(struct call *call, struct task *task) {
  lane_post(lane_of(call), task);
}

uint64_t transport_unsent(struct transport *transport) {
  uint64_t count = 0;
  /* Calls pile up in an inbox while the lock's holder is kept from the processor. */
  for (struct lane *lane = transport->lanes; lane < transport->lanes + transport->lane_count;
       lane++)
    count += atomic_load(&lane->inbox_size) + atomic_load(&lane->counters.unsent);
  return count;
}

/* ---- Stopping ---- */

static void end_stopped(struct call *call) {
  error_set(&thread_error,
            call->stopping == PSLITE_CANCELLED ? "it was cancelled" : "its deadline passed");
  end_with(call, call->stopping);
}

static void note_fate(struct call *call) {
  enum outgoing_state state = call->request.state;
  if (state == OUTGOING_SENT || (state == OUTGOING_SENDING && call->is_seen_early))
    call->fate = PSLITE_FATE_UNKNOWN;
}

static bool is_fenced(const struct call *call) {
  return !call->request.exposed && !call->request.staying &&
         !(call->reply && call->reply->incoming.landings);
}

/* Ends a stopped call once neither the van nor the server can touch its buffers. */
static void fence(struct call *call) {
  struct link *link = call->link;
  int64_t now = clock_now();
  if (link->state != LINK_UP)
    return;
  /* The reply may have begun since the last look. */
  if (call->reply) {
    call->reply->incoming.index = NULL;
    call->reply->incoming.destination = TO_NOWHERE;
  }
  if (is_fenced(call)) {
    uint32_t id = call->request.wire.head.id;
    if (call->request.state == OUTGOING_SENT)
      link->slots[id].call = NULL;
    else
      free_slot(link, id);
    if (call->reply) {
      device_receive_drain(link);
      call->reply->call = NULL;
      call->reply->incoming.device = NULL;
      call->reply->incoming.region = NULL;
    }
    end_stopped(call);
  } else if (now - call->stopping_since < FENCE_TIME) {
    lane_set_timer(link->lane, &call->timer, now + MILLISECOND);
  } else {
    error_set(&thread_error,
              "it was reset to take back the buffers of a request that was cancelled or timed out");
    link_break(link, CAUSE_OURS, PSLITE_LINK_BROKEN);
  }
}

static void stop(struct call *call, pslite_status status) {
  if (call->state == CALL_ENDED || call->stopping != PSLITE_OK)
    return;
  call->stopping = status;
  if (call->state != CALL_LINKED) {
    end_stopped(call);
    return;
  }
  struct link *link = call->link;
  if (link->state != LINK_UP)
    return;
  note_fate(call);
  if (call->request.state != OUTGOING_SENT)
    send_withdraw(link, &call->request);
  link->wants_ack |= call->request.exposed != 0;
  link_touch(link);
  call->stopping_since = clock_now();
  fence(call);
}

void call_cancel(struct call *call) {
  stop(call, PSLITE_CANCELLED);
}

static void on_timer(struct timer *timer) {
  struct call *call = CONTAINER_OF(timer, struct call, timer);
  if (call->state == CALL_DOOMED)
    call_end(call);
  else if (call->stopping == PSLITE_OK)
    stop(call, PSLITE_TIMED_OUT);
  else
    fence(call);
}

/* ---- The worker's side of a link ---- */

static void orphan(struct link *link, struct call *call) {
  struct route *route = link->route;
  note_fate(call);
  if (call->request.staying)
    bodies_detach_staying(link, &call->request);
  if (call->stopping != PSLITE_OK) {
    end_stopped(call);
    return;
  }
  failure_report(&link->failure, &thread_error);
  if (route->link != link) {
    end_with(call, link->failure.status);
    return;
  }
  error_set(&thread_error, "its link over %s broke: %s", link->port->ops->name,
            pslite_last_error());
  failure_clear(&call->failure);
  call_fail(call, link->failure.status);
  if (link->cause == CAUSE_OURS || link->cause == CAUSE_PROTOCOL) {
    call_end(call);
    return;
  }
  call->state = CALL_DOOMED;
  list_append(&route->doomed, &call->entry);
  lane_set_timer(link->lane, &call->timer, clock_earlier(call->deadline, clock_now() + DOOM_TIME));
}

static void on_ended(struct link *link) {
  for (uint32_t id = 0; id < link->slot_count; id++)
    if (link->slots[id].call)
      orphan(link, link->slots[id].call);
  dial_ended(link);
}

static void open_app(struct link *link, const struct wire_open *open) {
  if (!text_is_word(open->type.text, sizeof open->type.text)) {
    link_violation(link, "a malformed name of a type");
    return;
  }
  if (link->app_count == WIRE_MAX_APPS) {
    link_violation(link, "too many applications");
    return;
  }
  struct open_app *apps = realloc(link->apps, (link->app_count + 1) * sizeof *apps);
  if (!apps) {
    error_set(&thread_error, "there is no memory to note its applications");
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY);
    return;
  }
  link->apps = apps;
  apps[link->app_count++] = (struct open_app){open->head.id, open->head.flags, open->type};
}

static void on_notice(struct link *link, const struct frame *frame) {
  const struct wire_head *head = &frame->head;
  if (LIKELY(head->type == WIRE_DONE)) {
    reply_done(link, head->id);
    return;
  }
  if (head->type == WIRE_OPEN)
    open_app(link, &frame->open);
  else if (head->type == WIRE_LAST)
    link->heard_last = true;
  else
    link_violation(link, "a frame of unknown type");
  calls_unpark(link->route);
}

static void on_sent(struct link *link, struct outgoing *message) {
  (void)link;
  (void)message;
}

static void on_refused(struct link *link, struct outgoing *message, pslite_status status) {
  free_slot(link, message->wire.head.id);
  end_with(CONTAINER_OF(message, struct call, request), status);
}

static bool always(struct link *link, struct incoming *message) {
  (void)link;
  (void)message;
  return true;
}

static void on_choose(struct link *link, struct incoming *message, enum offer offer) {
  (void)offer;
  reply_choose(link, message);
}

static void free_reply(struct lane *lane, struct list *entry) {
  (void)lane;
  free(CONTAINER_OF(entry, struct reply, made));
}

const struct side worker_side = {.incoming_type = WIRE_REPLY,
                                 .greet = dial_greet,
                                 .notice = on_notice,
                                 .begin = reply_begin,
                                 .may_run_ahead = always,
                                 .choose = on_choose,
                                 .arrived = reply_arrived,
                                 .abandoned = reply_recycle,
                                 .sent = on_sent,
                                 .refused = on_refused,
                                 .ended = on_ended,
                                 .refresh = dial_refresh,
                                 .free_spare = free_reply};
