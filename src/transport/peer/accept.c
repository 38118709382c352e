#include "transport/peer/accept.h"

#include "base/text.h"
#include "transport/link/frame_writer.h"
#include "transport/peer/greeting.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define GREETING_TIME (30 * SECOND)

/* How many ungreeted links a lane allows beyond those that the job itself may be making. */
#define MAX_EXTRA_UNGREETED 128

/* A living client makes a broken link again well within REDIAL_TIME. It gets DOUBT_TIME if its
 * attempts have been going unanswered, because one of them may still be timing out. */
#define REDIAL_TIME (1500 * MILLISECOND)
#define DOUBT_TIME (3 * SECOND)

#define LISTENING_STEPS 16

struct accepted_route {
  struct route route;
  unsigned link_count; /* of its links that have `brings_requests` */
  char *doubt; /* why the client cannot make its link, while the timer runs for that; or NULL */
};

static struct accepting_lane *accepting(struct lane *lane) {
  return CONTAINER_OF(lane, struct accepting_lane, lane);
}

static struct accepted_link *accepted(struct link *link) {
  return CONTAINER_OF(link, struct accepted_link, base.link);
}

static struct accepted_route *route_of(const struct link *link) {
  return CONTAINER_OF(link->route, struct accepted_route, route);
}

static void forget_doubt(struct accepted_route *route) {
  free(route->doubt);
  route->doubt = NULL;
}

void accept_init_lane(struct lane *lane) {
  accepting(lane)->routes = HASH_TABLE_OF(struct accepted_route *);
  list_init(&accepting(lane)->ungreeted);
}

void accept_clear_lane(struct lane *lane) {
  struct hash_table *routes = &accepting(lane)->routes;
  size_t position = 0;
  for (struct accepted_route **route; (route = hash_table_next(routes, &position, NULL));) {
    forget_doubt(*route);
    free(*route);
  }
  hash_table_clear(routes);
}

/* A client gets no answer while a handler runs, so only the time that the lane was listening may
 * count against it. The time therefore passes in steps, and a step that ends late counts no more
 * than another. Call this when `timer` fires: it returns true if the lane has listened for `time`
 * after `*since`, and otherwise sets the timer for the next step. */
static bool has_listened(struct loop *loop, struct timer *timer, int64_t *since, int64_t time) {
  *since += loop->now - timer->entry.key;
  int64_t rest = *since + time - loop->now;
  if (rest > 0)
    loop_set_timer(loop, timer, loop->now + clock_earlier(rest, time / LISTENING_STEPS));
  return rest <= 0;
}

/* ---- Links that have not greeted ---- */

static void check_greeting_time(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  if (has_listened(link_loop(link), timer, &accepted(link)->accepted_at, GREETING_TIME))
    link_break(link, CAUSE_SILENT, PSLITE_LINK_BROKEN, "it did not greet in time");
}

static void remove_from_ungreeted(struct link *link) {
  if (!list_empty(&accepted(link)->entry))
    accepting(link->lane)->ungreeted_count--;
  list_remove(&accepted(link)->entry);
}

/* A client with more threads than this server makes several links to each lane. */
static size_t max_ungreeted(const struct transport *transport) {
  size_t threads = max_size(cluster_most_threads(transport->config.cluster), 1);
  size_t links_per_client = (threads + transport->lane_count - 1) / transport->lane_count;
  size_t guests = (size_t)cluster_count(transport->config.cluster, PSLITE_GUEST);
  return (transport->expected_peers + guests) * links_per_client + MAX_EXTRA_UNGREETED;
}

void accept_connected(struct link *link, const char *from) {
  struct accepting_lane *lane = accepting(link->lane);
  if (lane->ungreeted_count >= max_ungreeted(link_transport(link))) {
    struct link *oldest =
        &CONTAINER_OF(lane->ungreeted.next, struct accepted_link, entry)->base.link;
    remove_from_ungreeted(oldest);
    link_break(oldest, CAUSE_OURS, PSLITE_LIMIT, "too many connections had yet to greet");
  }
  struct accepted_link *own = accepted(link);
  text_escape(own->from, sizeof own->from, from, strlen(from));
  list_append(&lane->ungreeted, &own->entry);
  lane->ungreeted_count++;
  own->accepted_at = clock_now();
  link->timer.fire = check_greeting_time;
  loop_set_timer(link_loop(link), &link->timer, own->accepted_at + GREETING_TIME / LISTENING_STEPS);
}

/* ---- Routes without a link ---- */

static void check_absence(struct timer *timer) {
  struct accepted_route *own = CONTAINER_OF(timer, struct accepted_route, route.timer);
  struct route *route = &own->route;
  if (!has_listened(&route->lane->loop, timer, &route->down_since,
                    own->doubt ? DOUBT_TIME : REDIAL_TIME))
    return;
  struct error error = {
      "its link broke and it has not made another, and the scheduler is lost too"};
  if (own->doubt)
    error_set(&error, "it can't make its link to this server again: %s", own->doubt);
  route_lose_peer(route, error.text);
}

/* While the scheduler lives it finds dead clients, so a link that stays down means little. The
 * server sets a time for the link's return only without the scheduler, or after a doubt. */
static void refresh_route(struct accepted_route *own) {
  struct route *route = &own->route;
  struct transport *transport = route->lane->transport;
  struct cluster *cluster = transport->config.cluster;
  struct peer *peer = route->peer;
  bool is_lost = cluster_is_gone(cluster, peer->role, peer->rank, route->incarnation) ||
                 peer_latest_link(peer).incarnation > route->incarnation;
  if (is_lost || atomic_load(&transport->is_closing)) {
    forget_doubt(own);
    route_drop_all_links(route, PSLITE_LINK_BROKEN,
                         is_lost ? "its client was lost" : "this node left");
    route_apply(route, is_lost ? ROUTE_PEER_LOST : ROUTE_FINISHED);
    return;
  }
  bool is_missing =
      own->doubt || (route->state == ROUTE_DOWN && !route->standby && !route_has_scheduler(route));
  bool has_finished =
      peer->role == PSLITE_WORKER && cluster_has_finished(cluster, peer->rank, route->incarnation);
  if (is_missing && !has_finished && !timer_is_set(&route->timer)) {
    route->down_since = clock_now();
    loop_set_timer(&route->lane->loop, &route->timer,
                   route->down_since + REDIAL_TIME / LISTENING_STEPS);
  }
}

void accept_refresh(struct lane *lane) {
  size_t position = 0;
  for (struct accepted_route **route;
       (route = hash_table_next(&accepting(lane)->routes, &position, NULL));)
    refresh_route(*route);
}

static uint64_t route_key(const struct peer *peer, unsigned index) {
  return (uint64_t)peer->role << 56 | (uint64_t)peer->rank << 32 | index;
}

static struct accepted_route *find_route(struct lane *lane, const struct peer *peer,
                                         unsigned index) {
  struct accepted_route **found = hash_table_find(&accepting(lane)->routes, route_key(peer, index));
  return found ? *found : NULL;
}

struct doubt_task {
  struct task task;
  struct lane *lane;
  const struct peer *client;
  struct cut doubt;
  char reason[];
};

/* A doubt about an attempt before the latest link's is out of date. */
static void take_doubt(struct task *task) {
  struct doubt_task *posted = CONTAINER_OF(task, struct doubt_task, task);
  const struct cut *doubt = &posted->doubt;
  struct accepted_route *own = find_route(posted->lane, posted->client, doubt->link_index);
  if (own && !own->doubt && own->route.incarnation == doubt->incarnation &&
      doubt->attempt >= own->route.attempt) {
    own->doubt = strdup(posted->reason);
    refresh_route(own);
  }
  free(posted);
}

/* Only the lane that has the route knows that it does, so every lane is told. A doubt for which
 * there is no memory is dropped, since the client repeats it. */
void accept_hear_doubt(struct transport *transport, const struct peer *client,
                       const struct cut *doubt) {
  size_t size = strlen(doubt->reason) + 1;
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct doubt_task *posted = malloc(sizeof *posted + size);
    if (!posted)
      return;
    *posted = (struct doubt_task){{.run = take_doubt}, transport->lanes[i], client, *doubt};
    memcpy(posted->reason, doubt->reason, size);
    loop_post(&transport->lanes[i]->loop, &posted->task);
  }
}

/* ---- Greetings ---- */

static struct accepted_route *add_route(struct lane *lane, struct peer *peer, unsigned index) {
  struct accepted_route *own = calloc(1, sizeof *own);
  if (!own || !hash_table_put(&accepting(lane)->routes, route_key(peer, index), &own)) {
    free(own);
    return NULL;
  }
  own->route =
      (struct route){.lane = lane, .peer = peer, .index = index, .timer.fire = check_absence};
  list_init(&own->route.retired);
  return own;
}

/* Finds the route that a greeting names. Returns why the link is refused, or NULL. A replacement is
 * admitted, and so are a guest and a new server, even if it greets before the scheduler's news of
 * it has come. */
static const char *admit(struct lane *lane, const struct wire_link_name *name,
                         struct accepted_route **own) {
  struct transport *transport = lane->transport;
  struct cluster *cluster = transport->config.cluster;
  if (name->server_rank != (uint32_t)transport->rank ||
      name->server_incarnation != transport->incarnation)
    return "another server has this address now";
  struct error ignored;
  bool is_guest = name->client_role == PSLITE_GUEST;
  if (is_guest && (name->client_rank >= MAX_RANKS || name->client_incarnation > INT_MAX ||
                   name->client_incarnation < (uint32_t)cluster_count(cluster, PSLITE_WORKER)))
    return "the job has no such guest";
  if (is_guest &&
      cluster_set_guest(cluster, (int)name->client_rank, name->client_incarnation, NULL, &ignored))
    return "the server is out of memory";
  if (name->client_role == PSLITE_SERVER && name->client_rank < MAX_RANKS &&
      cluster_grow(cluster, PSLITE_SERVER, (int)name->client_rank + 1, &ignored))
    return "the server is out of memory";
  if (name->client_role == PSLITE_SCHEDULER || name->link_index >= WIRE_MAX_LINKS ||
      name->client_rank >= (uint32_t)cluster_count(cluster, name->client_role))
    return "the job has no such node";
  struct peer *peer = transport_peer(transport, name->client_role, (int)name->client_rank);
  if (!peer)
    return "the server is out of memory";
  if (cluster_is_gone(cluster, peer->role, peer->rank, name->client_incarnation) ||
      name->client_incarnation < peer_latest_link(peer).incarnation)
    return "the server holds this node to be lost";
  *own = find_route(lane, peer, name->link_index);
  bool is_known = *own && (*own)->route.incarnation == name->client_incarnation;
  if (name->probe && !is_known)
    return "a probe came before its route's first link";
  if (!*own && !(*own = add_route(lane, peer, name->link_index)))
    return "the server is out of memory";
  const struct route *route = &(*own)->route;
  bool is_later = name->probe ? name->probe > route->probe : name->attempt > route->attempt;
  return is_known && !is_later ? "a later link has been made already" : NULL;
}

static void set_brings_requests(struct link *link, bool brings_requests) {
  route_of(link)->link_count += brings_requests - accepted(link)->brings_requests;
  accepted(link)->brings_requests = brings_requests;
}

static void replace_link(struct accepted_route *own, struct link *link,
                         const struct wire_link_name *name, struct link_terms terms) {
  struct route *route = &own->route;
  forget_doubt(own);
  if (route->incarnation != name->client_incarnation) {
    route_drop_all_links(route, PSLITE_LINK_BROKEN, "its client has been replaced");
    route->probe = 0;
  }
  route_drop_link(route, PSLITE_LINK_BROKEN, "its client has made a new link");
  route->incarnation = name->client_incarnation;
  route->attempt = name->attempt;
  route_establish(route, link, terms);
  set_brings_requests(link, true);
}

void accept_greeted(struct link *link, const struct van_frame *frame) {
  struct wire_link_name name;
  struct link_terms terms;
  struct accepted_route *own = NULL;
  const char *fault = greeting_read(link, frame, WIRE_HELLO, &name, &terms);
  if (!fault)
    fault = admit(link->lane, &name, &own);
  if (fault) {
    greeting_refuse(link, fault);
    return;
  }
  struct route *route = &own->route;
  bool is_replacement = name.client_incarnation > peer_latest_link(route->peer).incarnation;
  bool is_guest = route->peer->role == PSLITE_GUEST;
  accepted(link)->client_rank = is_guest ? (int)name.client_incarnation : route->peer->rank;
  remove_from_ungreeted(link);
  route_drop_standby(route);
  if (name.probe) {
    route->probe = name.probe;
    route_establish_standby(route, link, terms);
  } else {
    replace_link(own, link, &name, terms);
  }
  greeting_send(link, WIRE_WELCOME, &name, terms.window,
                window_can_grow(link) ? terms.max_window : 0);
  if (is_replacement) /* so the other routes of its predecessor must end */
    lanes_announce_news(link_transport(link));
}

/* If the probe's link has ended meanwhile, the client will make another. */
void accept_move(struct link *link, uint32_t probe) {
  struct route *route = link->route;
  if (link != route->link || link->reader.open_count) {
    link_reject(link, "a move that was not due");
    return;
  }
  set_brings_requests(link, false);
  route_move(route, route->standby && route->probe == probe);
  if (route->link) {
    set_brings_requests(route->link, true);
    accepted(route->link)->owes_move = true;
  }
  refresh_route(route_of(link));
}

bool accept_may_serve(const struct link *link) {
  return link == link->route->link && route_of(link)->link_count == 1;
}

bool accept_send_notice(struct link *link) {
  struct accepted_link *own = accepted(link);
  own->owes_move = own->owes_move && !frame_send_notice(link, WIRE_MOVE, link->route->probe);
  return !own->owes_move;
}

void accept_finished(struct link *link) {
  struct cluster *cluster = link_transport(link)->config.cluster;
  route_apply(link->route, ROUTE_FINISHED);
  if (link->peer->role == PSLITE_WORKER)
    cluster_set_finished(cluster, link->peer->rank, link->route->incarnation);
  else if (link->peer->role == PSLITE_GUEST)
    cluster_set_gone(cluster, PSLITE_GUEST, link->peer->rank, link->route->incarnation,
                     MEMBER_DEPARTED, "the guest has finished");
}

void accept_ended(struct link *link) {
  struct route *route = link->route;
  struct log *log = link_transport(link)->config.log;
  const char *reason = failure_message(&link->failure);
  remove_from_ungreeted(link);
  if (!route) {
    log_write(log, PSLITE_LOG_DEBUG, "dropped a connection from %s: %s", accepted(link)->from,
              reason);
    return;
  }
  set_brings_requests(link, false);
  list_remove(&link->retired_entry);
  if (link == route->standby) {
    route->standby = NULL;
    refresh_route(route_of(link));
  }
  if (route->link != link) {
    if (route->link) /* it may have waited for this one to end */
      frames_schedule_notices(route->link);
    return;
  }
  bool was_in_use = route->state == ROUTE_UP;
  route_apply(route, ROUTE_LINK_ENDED);
  if (!was_in_use)
    return;
  /* The client sees only that the link broke, so any other cause deserves a warning here. */
  pslite_status status = link->failure.status;
  bool is_plain = status == PSLITE_LINK_BROKEN || status == PSLITE_FINISHED;
  pslite_log_level plain = route->peer->role == PSLITE_GUEST ? PSLITE_LOG_DEBUG : PSLITE_LOG_INFO;
  if (link->cause == CAUSE_SILENT && !route_has_live_standby(route))
    route_lose_peer(route, reason);
  else
    log_write(log, is_plain ? plain : PSLITE_LOG_WARNING, "the link from %s ended: %s",
              peer_name(link_transport(link), route->peer).text, reason);
  refresh_route(route_of(link));
}
