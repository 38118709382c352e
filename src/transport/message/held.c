#include "transport/message/held.h"

#include "transport/gpu/stream_wait.h"
#include "transport/message/send.h"

/* A check looks at no more than this many of the held messages. */
#define MAX_CHECKED 64

/* A stream raises no event that the driver could sleep on, so it is checked on a timer. The pause
 * is a sixteenth of the time waited so far, within these bounds. */
#define MIN_PAUSE (2 * MICROSECOND)
#define MAX_PAUSE (250 * MICROSECOND)

static struct held_messages *held_of(const struct link *link) {
  return &message_link_of(link)->held;
}

static struct outgoing *message_at(struct list *entry) {
  return CONTAINER_OF(entry, struct outgoing, entry);
}

/* Replies have no order. Requests keep their order only if they may share a key. */
static bool must_follow(const struct outgoing *message, const struct outgoing *earlier) {
  const struct wire_message *ours = &message->wire, *theirs = &earlier->wire;
  return ours->head.type == WIRE_REQUEST && ours->app == theirs->app &&
         ours->priority <= theirs->priority &&
         (ours->key_count > 1 || theirs->key_count > 1 || message->keys[0] == earlier->keys[0]);
}

/* Returns PSLITE_PENDING if the message must wait for its stream, or behind one of the held
 * messages before `end`. */
static pslite_status test_message(struct held_messages *held, struct outgoing *message,
                                  const struct list *end) {
  unsigned checked = 0;
  for (struct list *entry = held->messages.next; entry != end; entry = entry->next)
    if (++checked > MAX_CHECKED || must_follow(message, message_at(entry)))
      return PSLITE_PENDING;
  return message->stream_wait ? stream_wait_test(message->stream_wait) : PSLITE_OK;
}

static void check_later(struct link *link) {
  int64_t now = clock_now();
  int64_t pause = clock_earlier(MIN_PAUSE + (now - held_of(link)->since) / 16, MAX_PAUSE);
  loop_set_timer(link_loop(link), &held_of(link)->timer, now + pause);
}

static void check_messages(struct timer *timer) {
  struct link *link = &CONTAINER_OF(timer, struct message_link, held.timer)->link;
  struct held_messages *held = held_of(link);
  unsigned waiting = 0;
  LIST_EACH (entry, &held->messages) {
    if (link->state != LINK_UP || waiting == MAX_CHECKED)
      break;
    struct outgoing *message = message_at(entry);
    pslite_status status = test_message(held, message, entry);
    if (status == PSLITE_PENDING) {
      waiting++;
      continue;
    }
    held_remove(link, message);
    held->since = link_loop(link)->now;
    if (status == PSLITE_OK)
      send_enqueue(link, message);
    else
      link->side->stream_failed(link, message, status,
                                failure_message(&message->stream_wait->failure));
  }
  if (held_has_any(link) && link->state == LINK_UP)
    check_later(link);
}

bool held_try_hold(struct link *link, struct outgoing *message) {
  struct held_messages *held = held_of(link);
  if (test_message(held, message, &held->messages) == PSLITE_OK)
    return false;
  if (!held_has_any(link)) {
    held->since = clock_now();
    held->timer.fire = check_messages;
    check_later(link);
  }
  message->state = OUTGOING_HELD;
  list_append(&held->messages, &message->entry);
  return true;
}

void held_remove(struct link *link, struct outgoing *message) {
  list_remove(&message->entry);
  message->state = OUTGOING_IDLE;
  if (!held_has_any(link))
    loop_clear_timer(link_loop(link), &held_of(link)->timer);
}

void held_abandon(struct link *link) {
  LIST_EACH (entry, &held_of(link)->messages) {
    held_remove(link, message_at(entry));
    message_link_release(link, message_at(entry));
  }
}
