/* Finds the rails that have gone silent, reports them, and tries them again.
 *
 * Silence counts against a rail only while the peer is heard on another. A peer that is slow,
 * frozen or in a long callback is silent on all rails, and is left to the transport's keepalives.
 * A link that waits for its peer, or that suspects a rail, asks a question on every path. */
#include "van/rails/rails.h"

#define SILENT_TICKS 10     /* until a rail counts as down */
#define STEADY_TICKS 20     /* until a new path shows that its rail is back */
#define CONNECTING_TICKS 50 /* for one attempt; TCP alone would retry less and less often */
#define UNDECIDED_TICKS 300

static const char *name_of(const struct rails_slot *slot) {
  return van_rail_name(slot->rail->adapter->rail);
}

/* Of all the links on a rail, only the first to lose it warns. */
static void report_down(struct rails_link *link, struct rails_slot *slot) {
  if (slot->is_reported)
    return;
  slot->is_reported = true;
  bool is_first = atomic_fetch_add(&slot->rail->adapter->down_links, 1) == 0;
  log_write(link->endpoint->van->log, is_first ? PSLITE_LOG_WARNING : PSLITE_LOG_DEBUG,
            "the rail %s is down: %s\n  The job continues on the other rails, and uses this one "
            "again when it returns. Check its cable and its switch, and `ip link` on both hosts.",
            name_of(slot), failure_message(&slot->failure));
}

/* Returns whether no link has the rail down any more. */
static bool withdraw_report(struct rails_slot *slot) {
  slot->is_reported = false;
  return atomic_fetch_sub(&slot->rail->adapter->down_links, 1) == 1;
}

void rails_withdraw_reports(struct rails_link *link) {
  for (struct rails_slot *slot = link->slots; slot < link->slots + VAN_MAX_RAILS; slot++)
    if (slot->is_reported)
      (void)withdraw_report(slot);
}

static void end_silent_path(struct rails_path *path) {
  struct error reason;
  error_set(&reason, "%s does not answer over it", path->peer.text);
  rails_path_end(path, reason.text);
}

/* Returns a bit for each slot that has heard the peer since the last tick. */
static unsigned collect_heard(struct rails_link *link) {
  unsigned heard = 0;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    struct rails_path *path = rails_joined_path(link, i);
    if (!path)
      continue;
    link->handle.base.heard |= path->inner->heard;
    heard |= (unsigned)(path->is_heard || path->inner->heard) << i;
    path->is_heard = path->inner->heard = false;
  }
  return heard;
}

/* Returns whether the slot is in doubt. */
static bool judge_slot(struct rails_link *link, unsigned index, unsigned heard) {
  struct rails_slot *slot = &link->slots[index];
  bool has_been_tried = rails_joined_path(link, index) || slot->failure.status != PSLITE_OK;
  if (heard & 1U << index) {
    slot->silence = 0;
    slot->path->has_asked = false;
    if (slot->is_reported && slot->path->age >= STEADY_TICKS && withdraw_report(slot))
      log_write(link->endpoint->van->log, PSLITE_LOG_INFO, "the rail %s is in use again",
                name_of(slot));
  } else if (heard && has_been_tried && slot->silence < SILENT_TICKS &&
             ++slot->silence == SILENT_TICKS) {
    if (rails_joined_path(link, index))
      end_silent_path(slot->path);
    report_down(link, slot);
  }
  bool has_failed = has_been_tried && !rails_joined_path(link, index);
  return (slot->silence > 0 || has_failed) && slot->silence < SILENT_TICKS;
}

static void retry_slot(struct rails_link *link, unsigned index) {
  struct rails_slot *slot = &link->slots[index];
  if (slot->path && slot->path->state == PATH_CONNECTING && slot->path->age >= CONNECTING_TICKS)
    end_silent_path(slot->path);
  else if (!slot->path && slot->pause > 0)
    slot->pause--;
  else if (!slot->path)
    rails_dial(link, index);
}

static void tick_link(struct rails_link *link) {
  unsigned heard = collect_heard(link);
  bool asks = link->out.queued != link->out.delivered || link->in.opened != link->in.closed;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    if (!link->slots[i].rail)
      continue;
    asks |= judge_slot(link, i, heard);
    if (link->address)
      retry_slot(link, i);
  }
  for (unsigned i = 0; asks && i < VAN_MAX_RAILS; i++) {
    struct rails_path *path = rails_joined_path(link, i);
    if (path && !path->has_asked) {
      path->has_asked = true;
      path->owes |= OWES_QUESTION;
      rails_link_make_ready(link);
    }
  }
}

void rails_tick(struct rails_endpoint *endpoint) {
  LIST_EACH (entry, &endpoint->undecided) {
    struct rails_path *path = CONTAINER_OF(entry, struct rails_path, entry);
    if (++path->age == UNDECIDED_TICKS)
      end_silent_path(path);
  }
  LIST_EACH (entry, &endpoint->paths) {
    struct rails_path *path = CONTAINER_OF(entry, struct rails_path, entry);
    path->age++;
    if (path->state == PATH_PLAIN) {
      path->handle.base.heard |= path->inner->heard;
      path->inner->heard = false;
    }
  }
  LIST_EACH (entry, &endpoint->links) {
    struct rails_link *link = CONTAINER_OF(entry, struct rails_link, in_links);
    if (link->state == JOINED_OPEN)
      tick_link(link);
  }
  bool is_idle = list_empty(&endpoint->paths) && list_empty(&endpoint->undecided);
  rails_set_timer(endpoint, is_idle ? NEVER : clock_now() + RAILS_TICK);
}
