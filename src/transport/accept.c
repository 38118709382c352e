/* A server's routes: admitting the links of the job's workers, and nobody else's. */
#include "base/text.h"
#include "transport/link.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define GREETING_TIME (30 * SECOND)

/* Beyond the links that the job itself may be making. The oldest gives way to a new one. */
#define MAX_STRANGERS 128

/* A living worker makes a broken link again well within this time. */
#define REDIAL_TIME (1500 * MILLISECOND)

/* The same for a worker whose attempts have been going unanswered, and may be timing out. */
#define DOUBT_TIME (3 * SECOND)

/* A peer gets no answer while a handler runs, so its time passes in steps, and a step that ends
 * late counts no more than another. */
#define STEPS 16

/* For a timer that has fired: false, with the next step set, unless the lane has listened for
 * `time` after `*since`. */
static bool has_listened(struct lane *lane, struct timer *timer, int64_t *since, int64_t time) {
  *since += lane->now - timer->entry.key;
  int64_t rest = *since + time - lane->now;
  if (rest > 0)
    lane_set_timer(lane, timer, lane->now + clock_earlier(rest, time / STEPS));
  return rest <= 0;
}

static void judge_stranger(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct link, timer);
  if (!has_listened(link->lane, timer, &link->spoke_at, GREETING_TIME))
    return;
  error_set(&thread_error, "it did not greet in time");
  link_break(link, CAUSE_SILENT, PSLITE_LINK_BROKEN);
}

static void forget_stranger(struct link *link) {
  if (!list_empty(&link->stranger))
    link->lane->stranger_count--;
  list_remove(&link->stranger);
}

void accept_stranger(struct link *link) {
  struct lane *lane = link->lane;
  size_t own_links = (size_t)lane->transport->peer_count + lane->transport->extra_links;
  if (lane->stranger_count >= MAX_STRANGERS + own_links) {
    struct link *oldest = CONTAINER_OF(lane->strangers.next, struct link, stranger);
    forget_stranger(oldest);
    error_set(&thread_error, "too many connections had yet to greet");
    link_break(oldest, CAUSE_OURS, PSLITE_LIMIT);
  }
  list_append(&lane->strangers, &link->stranger);
  lane->stranger_count++;
  link->spoke_at = clock_now();
  link->timer.fire = judge_stranger;
  lane_set_timer(lane, &link->timer, link->spoke_at + GREETING_TIME / STEPS);
}

static void refuse(struct link *link, const char *reason) {
  struct {
    struct wire_head head;
    char text[160];
  } refusal = {{.type = WIRE_REFUSAL}, ""};
  (void)snprintf(refusal.text, sizeof refusal.text, "%s", reason);
  greeting_send_frame(link, &refusal, sizeof refusal);
  error_set(&thread_error, "%s", reason);
  link_break(link, CAUSE_OURS, PSLITE_REFUSED);
}

/* While the scheduler lives it judges the workers, and a link that stays down means little. */
static void judge_absence(struct timer *timer) {
  struct route *route = CONTAINER_OF(timer, struct route, timer);
  if (!has_listened(route->lane, timer, &route->down_since,
                    route->doubt_read ? DOUBT_TIME : REDIAL_TIME))
    return;
  if (route->doubt_read)
    error_set(&thread_error, "it can't make its link to this server again: %s", route->doubt_read);
  else
    error_set(&thread_error,
              "its link broke and it has not made another, and the scheduler is lost too");
  route_lose_peer(route, pslite_last_error());
}

static struct route *find_route(struct link *link, struct peer *peer, unsigned index) {
  for (struct route *route = peer->routes; route; route = route->next)
    if (route->lane == link->lane && route->index == index)
      return route;
  struct route *route = calloc(1, sizeof *route);
  if (route) {
    *route = (struct route){.lane = link->lane,
                            .peer = peer,
                            .index = index,
                            .next = peer->routes,
                            .timer.fire = judge_absence};
    peer->routes = route;
    list_append(&link->lane->routes, &route->entry);
  }
  return route;
}

/* A replacement may greet before the scheduler's news of it comes. */
static const char *admit(struct link *link, const struct wire_greeting *hello,
                         struct route **route) {
  struct transport *transport = link->lane->transport;
  if (hello->server_rank != (uint32_t)transport->rank ||
      hello->server_incarnation != transport->incarnation)
    return "another server has this address now";
  if (hello->worker_rank >= (uint32_t)transport->peer_count || hello->link_index >= WIRE_MAX_LINKS)
    return "the job has no such worker";
  struct peer *peer = &transport->peers[hello->worker_rank];
  pthread_mutex_lock(&transport->peers_lock);
  bool succeeds = hello->worker_incarnation > peer->incarnation;
  if (succeeds)
    peer_succeed(peer, hello->worker_incarnation);
  bool lives = hello->worker_incarnation == peer->incarnation && !peer->lost;
  *route = lives ? find_route(link, peer, hello->link_index) : NULL;
  pthread_mutex_unlock(&transport->peers_lock);
  if (succeeds)
    transport_spread_news(transport);
  if (!*route)
    return lives ? "the server is out of memory" : "the server holds this worker to be lost";
  if ((*route)->incarnation == hello->worker_incarnation && hello->attempt <= (*route)->attempt)
    return "a later link has been made already";
  return NULL;
}

static void drop_link(struct route *route, const char *reason) {
  lane_clear_timer(route->lane, &route->timer);
  free(route->doubt_read);
  route->doubt_read = NULL;
  if (route->link) {
    error_set(&thread_error, "%s", reason);
    link_break(route->link, CAUSE_OURS, PSLITE_LINK_BROKEN);
    route->link = NULL;
  }
}

void accept_greet(struct link *link, const struct van_frame *frame) {
  struct wire_greeting greeting;
  struct route *route = NULL;
  const char *fault = greeting_read(link, frame, WIRE_HELLO, &greeting);
  if (!fault)
    fault = admit(link, &greeting, &route);
  if (fault) {
    refuse(link, fault);
    return;
  }
  greeting.window = (uint32_t)min_size(greeting.window, link_choose_window(link));
  drop_link(route, "the worker has made a new link");
  forget_stranger(link);
  route->incarnation = greeting.worker_incarnation;
  route->attempt = greeting.attempt;
  route->link = link;
  link->route = route;
  link_rise(link, greeting.window);
  greeting_send(link, WIRE_WELCOME, &greeting);
}

void accept_notice(struct link *link, const struct frame *frame) {
  if (frame->head.type != WIRE_LAST) {
    link_violation(link, "a frame of unknown type");
    return;
  }
  struct route *route = link->route;
  struct transport *transport = link->lane->transport;
  route->state = ROUTE_DONE;
  pthread_mutex_lock(&transport->peers_lock);
  bool is_news = !route->peer->finished && route->peer->incarnation == route->incarnation;
  route->peer->finished |= is_news;
  pthread_mutex_unlock(&transport->peers_lock);
  if (is_news)
    transport->config.finished(transport->config.node, route->peer->rank);
}

void accept_ended(struct link *link) {
  struct route *route = link->route;
  struct transport *transport = link->lane->transport;
  const char *reason = link->failure.message ? link->failure.message : "out of memory";
  forget_stranger(link);
  if (!route) {
    log_write(transport->config.log, PSLITE_LOG_DEBUG, "dropped a connection from %s: %s",
              link->from, reason);
    return;
  }
  if (route->link != link)
    return;
  route->link = NULL;
  if (route->state != ROUTE_UP)
    return;
  route->state = ROUTE_DOWN;
  /* Of any cause but a mere break, the worker can't know. */
  bool is_news =
      link->failure.status != PSLITE_LINK_BROKEN && link->failure.status != PSLITE_FINISHED;
  if (link->cause == CAUSE_SILENT)
    route_lose_peer(route, reason);
  else
    log_write(transport->config.log, is_news ? PSLITE_LOG_WARNING : PSLITE_LOG_INFO,
              "the link from %s ended: %s", peer_name(transport, route->peer).text, reason);
  accept_refresh(route);
}

void accept_refresh(struct route *route) {
  struct transport *transport = route->lane->transport;
  pthread_mutex_lock(&transport->peers_lock);
  bool lost = route->peer->lost || route->peer->incarnation != route->incarnation;
  bool finished = route->peer->finished;
  char *doubt = route->doubt;
  bool is_doubted = doubt && route->doubted_attempt >= route->attempt && !route->doubt_read;
  route->doubt = NULL;
  pthread_mutex_unlock(&transport->peers_lock);
  if (is_doubted)
    route->doubt_read = doubt;
  else
    free(doubt);
  if (lost || atomic_load(&transport->closing)) {
    drop_link(route, lost ? "the worker was lost" : "this node left the job");
    route->state = lost ? ROUTE_LOST : ROUTE_DONE;
  } else if (!finished && !route->timer.entry.origin &&
             (is_doubted ||
              (route->state == ROUTE_DOWN && atomic_load(&transport->scheduler_lost)))) {
    route->down_since = clock_now();
    lane_set_timer(route->lane, &route->timer, route->down_since + REDIAL_TIME / STEPS);
  }
}
