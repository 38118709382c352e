#include "transport/link/link.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct link *link_create(struct lane_endpoint *endpoint, void (*end)(struct task *ending)) {
  const struct side *side = endpoint->lane->transport->side;
  struct link *link = calloc(1, side->link_size);
  if (!link)
    return NULL;
  link->lane = endpoint->lane;
  link->side = side;
  link->endpoint = endpoint;
  link->ops = endpoint->polled.van->ops;
  link->references = 1;
  link->ending.run = end;
  list_init(&link->writer.entry);
  list_init(&link->reader.open);
  list_init(&link->retired_entry);
  list_append(&link->lane->links, &link->entry);
  return link;
}

void link_drop(struct link *link) {
  if (--link->references)
    return;
  failure_clear(&link->failure);
  free(link);
}

bool link_advance(struct link *link, enum link_state state) {
  if (state <= link->state)
    return false;
  link->state = state;
  if (state >= LINK_UP)
    loop_clear_timer(link_loop(link), &link->timer);
  if (state == LINK_BROKEN)
    loop_defer(link_loop(link), &link->ending);
  if (state == LINK_STOPPING)
    list_remove(&link->writer.entry);
  if (state == LINK_STOPPED) {
    list_remove(&link->entry);
    list_append(&link->lane->stopped_links, &link->entry);
  }
  return true;
}

void link_establish(struct link *link, struct peer *peer, struct link_terms terms) {
  terms.frame_cost = (uint32_t)max_size(KIB, terms.window / (VAN_MAX_UNREAD / 4));
  terms.max_head = round_down(min_size(link->van->max_head, terms.window / 8), 8);
  terms.max_body = round_down(min_size(VAN_MAX_BODY, terms.window / 4), CHUNK_SIZE);
  link->terms = terms;
  link->keepalive.sent_at = link_loop(link)->now;
  link->peer = peer;
  link_advance(link, LINK_UP);
}

void link_break(struct link *link, enum link_cause cause, pslite_status status, const char *format,
                ...) {
  if (!link_advance(link, LINK_BROKEN))
    return;
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  link->cause = cause;
  failure_record(&link->failure, status, reason);
}

bool link_reject(struct link *link, const char *what) {
  link_break(link, CAUSE_PROTOCOL, PSLITE_PROTOCOL,
             "it broke the protocol by sending %s. Check that every node runs the same release of "
             "pslite",
             what);
  return false;
}

bool link_check_intact(struct link *link) {
  if (!link->ops->intact || link->ops->intact(link->van))
    return true;
  link_break(link, CAUSE_FAILED, PSLITE_LINK_BROKEN,
             "the peer closed it while a value was being read");
  return false;
}
