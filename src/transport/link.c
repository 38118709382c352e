/* A link's life: from the van's first word to its last. */
#include "transport/link.h"

#include "base/text.h"
#include "net/local.h"
#include "transport/device_link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A van's own threads need a deeper window to stay busy, unless the node has many links. It is
 * taken only where the hold limit leaves each link room for all that it may then pile up. */
#define FEW_LINKS 16
#define ROOM_FOR_A_DEEP_LINK (32 * MIB)

static void time_out(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  error_set(&thread_error, link->state == LINK_CONNECTING
                               ? "the connection was not answered in time"
                               : "the greeting was not answered in time");
  link_break(link, CAUSE_SILENT, PSLITE_LINK_BROKEN);
}

struct link *link_create(struct port *port) {
  struct link *link = calloc(1, sizeof *link);
  if (!link)
    return NULL;
  link->lane = port->lane;
  link->port = port;
  link->references = 1;
  link->timer.fire = time_out;
  struct list *lists[] = {&link->dirty,   &link->broken, &link->stranger,
                          &link->sending, &link->open,   &link->gated};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    list_init(lists[i]);
  list_append(&link->lane->links, &link->entry);
  port->link_count++;
  return link;
}

void link_drop(struct link *link) {
  if (--link->references)
    return;
  failure_clear(&link->failure);
  free(link->bodies);
  free(link->slots);
  free(link->apps);
  free(link);
}

uint32_t link_choose_window(const struct link *link) {
  const struct transport *transport = link->lane->transport;
  const struct settings *settings = transport->config.settings;
  size_t link_count = (size_t)transport->peer_count * transport->lane_count;
  bool is_deep = !settings->window && link->port->ops->has_threads && link_count <= FEW_LINKS &&
                 link_count * ROOM_FOR_A_DEEP_LINK <= settings->hold_limit;
  return (uint32_t)settings_window(settings) * (is_deep ? 2 : 1);
}

void link_heed_priorities(struct link *link) {
  link->has_priorities = true;
  link->send_limit =
      (uint32_t)min_size(link->window, settings_window(link->lane->transport->config.settings));
}

void link_rise(struct link *link, uint32_t window) {
  lane_clear_timer(link->lane, &link->timer);
  link->state = LINK_UP;
  link->was_up = true;
  link->window = link->send_limit = window;
  link->frame_cost = (uint32_t)max_size(KIB, window / (VAN_MAX_UNREAD / 4));
  link->max_head = round_down(min_size(link->van->max_head, window / 8), 8);
  link->max_body = round_down(min_size(VAN_MAX_BODY, window / 4), CHUNK_SIZE);
  link->spoke_at = link->lane->now;
  link->has_notices = true;
  link_touch(link);

  struct route *route = link->route;
  route->state = ROUTE_UP;
  struct transport *transport = link->lane->transport;
  atomic_fetch_or(&transport->reach, link->port->ops->reach);
  pthread_mutex_lock(&transport->peers_lock);
  route->peer->van = link->port->ops->name;
  route->peer->in_process = link->is_in_process;
  atomic_store(&route->peer->ipc_fails, false);
  pthread_mutex_unlock(&transport->peers_lock);
}

void link_break(struct link *link, enum link_cause cause, pslite_status status) {
  if (link->state >= LINK_BROKEN)
    return;
  link->state = LINK_BROKEN;
  link->cause = cause;
  failure_record(&link->failure, status, pslite_last_error());
  list_append(&link->lane->broken, &link->broken);
  link->lane->needs_driver = true;
}

void link_violation(struct link *link, const char *what) {
  error_set(&thread_error,
            "it broke the protocol by sending %s. Check that every node runs the same release of "
            "pslite",
            what);
  link_break(link, CAUSE_PROTOCOL, PSLITE_PROTOCOL);
}

void link_end(struct link *link) {
  struct lane *lane = link->lane;
  const struct van_ops *ops = link->port->ops;
  link->state = LINK_ENDED;
  lane_clear_timer(lane, &link->timer);
  list_remove(&link->dirty);
  list_remove(&link->entry);
  if (link->unflushed)
    ops->flush(link->van);
  ops->stop(link->van);
  if (link->device)
    device_link_end(link);
  landing_forget_all(link);
  send_abandon(link);
  receive_abandon(link);
  link_side(link)->ended(link);
  list_append(&lane->lingering, &link->entry);
  if (ops->close(link->van))
    link_closed(link);
}

void link_closed(struct link *link) {
  bodies_release(link);
  list_remove(&link->entry);
  link->port->link_count--;
  link_drop(link);
}

/* ---- The keepalive ---- */

static struct mtu_advice advise_on_mtu(const struct link *link) {
  struct transport *transport = link->lane->transport;
  char host[HOST_CAPACITY];
  pthread_mutex_lock(&transport->peers_lock);
  memcpy(host, link->route->peer->host, sizeof host);
  pthread_mutex_unlock(&transport->peers_lock);
  return net_advise_on_mtu(host);
}

static void keep_alive(struct link *link, int64_t now, int64_t listened, int64_t timeout) {
  if (link->spoke) {
    link->spoke_at = now;
    link->spoke = false;
  } else if (now - link->spoke_at >= link->shorter_timeout / 8) {
    link->owes_ack = true;
    link_touch(link);
  }
  link->silence = link->heard || link->van->heard ? 0 : link->silence + listened;
  link->heard = link->van->heard = false;
  /* The peer may have fallen silent just after one tick, and is judged only at another. */
  if (link->silence >= timeout - clock_earlier(timeout / 4, SECOND)) {
    error_set(&thread_error,
              "it has sent nothing over %s for %s (PSLITE_PEER_TIMEOUT): it is frozen, or the "
              "network between the two nodes is cut.%s",
              link->port->ops->name, duration_text(timeout).text, advise_on_mtu(link).text);
    link_break(link, CAUSE_SILENT, PSLITE_PEER_LOST);
  }
}

/* Silence counts only while this end was listening: not while its driver was in a callback, or its
 * process was frozen. */
void links_keep_alive(struct lane *lane) {
  int64_t timeout = lane->transport->config.settings->peer_timeout;
  int64_t now = clock_now();
  bool listening = lane->passes != lane->passes_at_tick || atomic_load(&lane->asleep);
  int64_t listened = listening ? clock_earlier(now - lane->ticked_at, timeout / 4) : 0;
  lane->passes_at_tick = lane->passes;
  lane->ticked_at = now;
  LIST_EACH (entry, &lane->links) {
    struct link *link = CONTAINER_OF(entry, struct link, entry);
    if (link->state == LINK_UP)
      keep_alive(link, now, listened, timeout);
  }
}

/* ---- The van's sink ---- */

static void *on_accepted(void *context, struct van_link *van, const char *from) {
  struct port *port = context;
  if (atomic_load(&port->lane->transport->closing))
    return NULL;
  struct link *link = link_create(port);
  if (!link)
    return NULL;
  link->van = van;
  link->state = LINK_GREETING;
  text_escape(link->from, sizeof link->from, from, strlen(from));
  accept_stranger(link);
  return link;
}

static void on_connected(void *owner) {
  struct link *link = owner;
  if (link->state != LINK_CONNECTING)
    return;
  link->state = LINK_GREETING;
  dial_connected(link);
}

static void on_failed(void *owner, const char *reason, bool absent) {
  error_set(&thread_error, "%s", reason);
  link_break(owner, absent ? CAUSE_ABSENT : CAUSE_FAILED, PSLITE_LINK_BROKEN);
}

static void on_closed(void *owner) {
  link_closed(owner);
}

const struct van_sink link_sink = {.accepted = on_accepted,
                                   .connected = on_connected,
                                   .failed = on_failed,
                                   .frame = receive_frame,
                                   .place = landing_place,
                                   .landed = landing_landed,
                                   .closed = on_closed};
