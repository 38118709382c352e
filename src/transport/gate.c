#include "transport/gate.h"

#include "pslite/memory.h"
#include "transport/link.h"

/* A look at a link's held messages goes no further than this. */
#define HORIZON 64

/* A stream raises no event that a lane could sleep on. It is asked at a sixteenth of the time that
 * has been waited, within these bounds. */
#define LEAST_PAUSE (2 * MICROSECOND)
#define MOST_PAUSE (250 * MICROSECOND)

pslite_status gate_add(struct gate *gate, const struct device_buffer *buffer, void *stream,
                       struct error *error) {
  if (stream == PSLITE_NO_STREAM || (!stream && buffer->kind == DEVICE_NONE))
    return PSLITE_OK;
  return device_event_begin(buffer, stream, &gate->events[gate->events[0].event != NULL], error);
}

pslite_status gate_wait(struct gate *gate, struct error *error) {
  pslite_status status = device_event_wait(&gate->events[0], error);
  return status == PSLITE_OK ? device_event_wait(&gate->events[1], error) : status;
}

void gate_clear(struct gate *gate) {
  device_event_end(&gate->events[0]);
  device_event_end(&gate->events[1]);
  failure_clear(&gate->failure);
  gate->opening = NULL;
  gate->is_decided = false;
}

static void decide(struct gate *gate) {
  pslite_status status = device_event_test(&gate->events[0], &thread_error);
  if (status == PSLITE_OK)
    status = device_event_test(&gate->events[1], &thread_error);
  if (status == PSLITE_PENDING)
    return;
  if (status == PSLITE_OK && gate->opening)
    status = gate->opening(gate, &thread_error);
  if (status != PSLITE_OK)
    failure_record(&gate->failure, status, pslite_last_error());
  gate->is_decided = true;
}

static pslite_status test(struct gate *gate, struct error *error) {
  if (!gate)
    return PSLITE_OK;
  if (!lock_try(&gate->lock))
    return PSLITE_PENDING;
  if (!gate->is_decided)
    decide(gate);
  pslite_status status = gate->is_decided ? failure_report(&gate->failure, error) : PSLITE_PENDING;
  lock_give(&gate->lock);
  return status;
}

/* ---- A link's held messages ---- */

static struct outgoing *message_at(struct list *entry) {
  return CONTAINER_OF(entry, struct outgoing, sending);
}

/* Replies have no order, and requests have one only for a key. */
static bool must_follow(const struct outgoing *message, const struct outgoing *earlier) {
  const struct wire_message *ours = &message->wire, *theirs = &earlier->wire;
  return ours->head.type == WIRE_REQUEST && ours->app == theirs->app &&
         ours->priority <= theirs->priority &&
         (ours->key_count > 1 || theirs->key_count > 1 || message->keys[0] == earlier->keys[0]);
}

/* Whether it must stay behind one of the held messages before `end`. */
static bool is_behind(struct link *link, const struct outgoing *message, const struct list *end) {
  unsigned seen = 0;
  for (struct list *entry = link->gated.next; entry != end; entry = entry->next)
    if (++seen > HORIZON || must_follow(message, message_at(entry)))
      return true;
  return false;
}

static void look_again(struct timer *timer);

static void look_later(struct link *link) {
  int64_t now = clock_now();
  int64_t pause = clock_earlier(LEAST_PAUSE + (now - link->gated_since) / 16, MOST_PAUSE);
  link->gate_timer.fire = look_again;
  lane_set_timer(link->lane, &link->gate_timer, now + pause);
}

static void look_again(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, gate_timer);
  unsigned staying = 0;
  LIST_EACH (entry, &link->gated) {
    if (link->state != LINK_UP || staying == HORIZON)
      break;
    struct outgoing *message = message_at(entry);
    pslite_status status =
        is_behind(link, message, entry) ? PSLITE_PENDING : test(message->gate, &thread_error);
    if (status == PSLITE_PENDING) {
      staying++;
      continue;
    }
    gates_withdraw(link, message);
    link->gated_since = link->lane->now;
    if (status == PSLITE_OK)
      send_ungated(link, message);
    else
      link_side(link)->refused(link, message, status);
  }
  if (!list_empty(&link->gated))
    look_later(link);
}

bool gates_hold(struct link *link, struct outgoing *message) {
  if (!is_behind(link, message, &link->gated) && test(message->gate, &thread_error) == PSLITE_OK)
    return false;
  bool is_first = list_empty(&link->gated);
  message->state = OUTGOING_GATED;
  list_append(&link->gated, &message->sending);
  if (is_first) {
    link->gated_since = clock_now();
    look_later(link);
  }
  return true;
}

void gates_withdraw(struct link *link, struct outgoing *message) {
  list_remove(&message->sending);
  message->state = OUTGOING_IDLE;
  if (list_empty(&link->gated))
    lane_clear_timer(link->lane, &link->gate_timer);
}
