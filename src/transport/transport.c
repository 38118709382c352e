/* A transport's life, and what it knows of its peers. */
#include "base/await.h"
#include "base/text.h"
#include "net/local.h"
#include "transport/link.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static pslite_status make_parts(struct transport *transport, struct error *error) {
  const struct settings *settings = transport->config.settings;
  bool serves = transport->config.role == PSLITE_SERVER;
  int peer_count = serves ? settings->worker_count : settings->server_count;
  transport->peers = calloc((size_t)peer_count + 1, sizeof *transport->peers);
  transport->lanes = calloc((size_t)settings->threads, sizeof *transport->lanes);
  if (!transport->peers || !transport->lanes)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the table of %d peers", peer_count);
  transport->peer_count = peer_count;
  for (int rank = 0; rank < peer_count; rank++)
    transport->peers[rank].rank = rank;
  while (transport->lane_count < (unsigned)settings->threads) {
    unsigned index = transport->lane_count++;
    pslite_status status = lane_init(&transport->lanes[index], transport, index, error);
    if (status != PSLITE_OK)
      return status;
  }
  return serves && peer_count ? addresses_listen(transport, error) : PSLITE_OK;
}

pslite_status transport_create(const struct transport_config *config, struct transport **created,
                               struct error *error) {
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "libsodium cannot start");
  struct transport *transport = calloc(1, sizeof *transport);
  if (!transport)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the transport");
  transport->config = *config;
  transport->side = config->role == PSLITE_SERVER ? &server_side : &worker_side;
  transport->machine = net_machine_id();
  pthread_mutex_init(&transport->peers_lock, NULL);
  pslite_status status = make_parts(transport, error);
  if (status != PSLITE_OK) {
    struct failure failure = {0};
    failure_record(&failure, status, error->text);
    transport_destroy(transport);
    failure_report(&failure, error);
    failure_clear(&failure);
    return status;
  }
  *created = transport;
  return PSLITE_OK;
}

const char *transport_addresses(const struct transport *transport) {
  return transport->addresses ? transport->addresses : "";
}

pslite_status transport_start(struct transport *transport, int rank, uint32_t incarnation,
                              const uint8_t *secret, struct error *error) {
  transport->rank = rank;
  transport->incarnation = incarnation;
  memcpy(transport->secret, secret, sizeof transport->secret);
  pslite_status status =
      transport->config.role == PSLITE_WORKER ? dial_start(transport, error) : PSLITE_OK;
  transport_spread_news(transport);
  for (unsigned i = 0; i < transport->lane_count && status == PSLITE_OK; i++)
    status = lane_start_thread(&transport->lanes[i], error);
  return status;
}

pslite_status transport_linked(struct transport *transport, struct error *error) {
  pthread_mutex_lock(&transport->peers_lock);
  pslite_status status = failure_report(&transport->start_failure, error);
  if (status == PSLITE_OK && transport->awaited_routes)
    status = PSLITE_PENDING;
  pthread_mutex_unlock(&transport->peers_lock);
  return status;
}

void transport_tick(struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = &transport->lanes[i];
    if (!atomic_exchange(&lane->ticking, true))
      lane_post(lane, &lane->tick);
  }
}

void transport_finish(struct transport *transport) {
  pthread_mutex_lock(&transport->peers_lock);
  atomic_store(&transport->finishing, true);
  pthread_mutex_unlock(&transport->peers_lock);
  transport_spread_news(transport);
}

void transport_add_stats(struct transport *transport, pslite_stats *stats) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane_counters *counters = &transport->lanes[i].counters;
    stats->requests += atomic_load(&counters->requests);
    stats->sent_bytes += atomic_load(&counters->sent_bytes);
    stats->received_bytes += atomic_load(&counters->received_bytes);
    stats->copied_bytes += atomic_load(&counters->copied_bytes);
    stats->work_requests += atomic_load(&counters->work_requests);
    stats->doorbells += atomic_load(&counters->doorbells);
    stats->completions += atomic_load(&counters->completions);
    if (transport->config.role == PSLITE_WORKER) {
      stats->requests_in_flight += atomic_load(&counters->open);
      continue;
    }
    stats->served_requests += atomic_load(&counters->requests);
    stats->served_bytes +=
        atomic_load(&counters->sent_bytes) + atomic_load(&counters->received_bytes);
    stats->requests_open += atomic_load(&counters->open);
    stats->requests_in_handler += atomic_load(&counters->in_handler);
  }
}

static bool is_closed(void *context) {
  struct lane *lane = context;
  return !lane->has_thread || atomic_load(&lane->closed);
}

void transport_close(struct transport *transport) {
  atomic_store(&transport->closing, true);
  transport_spread_news(transport);
  for (unsigned i = 0; i < transport->lane_count; i++)
    wakeup_await(transport->config.wakeup, is_closed, &transport->lanes[i], NEVER);
}

void transport_stop(struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++)
    lane_stop_thread(&transport->lanes[i]);
}

void transport_destroy(struct transport *transport) {
  if (!transport)
    return;
  for (unsigned i = 0; i < transport->lane_count; i++)
    lane_destroy(&transport->lanes[i]);
  for (int rank = 0; rank < transport->peer_count; rank++) {
    struct peer *peer = &transport->peers[rank];
    for (struct route *route = peer->routes, *next; route; route = next) {
      next = route->next;
      free(route->passed_over);
      free(route->doubt);
      free(route->doubt_read);
      free(route);
    }
    free(peer->loss);
    free(peer->addresses);
  }
  for (unsigned i = 0; i < atomic_load(&transport->service_count); i++)
    free(transport->services[i]);
  failure_clear(&transport->start_failure);
  pthread_mutex_destroy(&transport->peers_lock);
  free(transport->addresses);
  free(transport->peers);
  free(transport->lanes);
  free(transport);
}

/* ---- Peers ---- */

struct peer_name peer_name(struct transport *transport, const struct peer *peer) {
  struct peer_name name;
  pthread_mutex_lock(&transport->peers_lock);
  (void)snprintf(name.text, sizeof name.text, "%s %d at %s",
                 role_name(transport_peer_role(transport)), peer->rank, peer->host);
  pthread_mutex_unlock(&transport->peers_lock);
  return name;
}

void peer_explain_loss(struct transport *transport, const struct peer *peer) {
  pthread_mutex_lock(&transport->peers_lock);
  if (peer->loss)
    error_set(&thread_error, "%s", peer->loss);
  else
    error_set(&thread_error, "%s %d was lost", role_name(transport_peer_role(transport)),
              peer->rank);
  pthread_mutex_unlock(&transport->peers_lock);
}

static void replace_text(char **text, const char *with) {
  free(*text);
  *text = strdup(with);
}

static void mark_lost(struct peer *peer, const char *message) {
  peer->lost = true;
  peer->van = NULL;
  replace_text(&peer->loss, message);
}

/* Returns whether it is news that the worker has finished. */
static bool meet_worker(struct transport *transport, struct peer *peer,
                        const struct peer_news *news) {
  transport->extra_links -= peer->extra_links;
  peer->extra_links = news->threads ? (news->threads - 1) / transport->lane_count : 0;
  transport->extra_links += peer->extra_links;
  bool is_news = news->finished && !peer->finished;
  peer->finished |= is_news;
  return is_news;
}

void transport_meet(struct transport *transport, const struct peer_news *news) {
  struct peer *peer = &transport->peers[news->rank];
  const struct hosts *hosts = transport->config.hosts;
  bool has_finished = false;
  pthread_mutex_lock(&transport->peers_lock);
  if (news->incarnation > peer->incarnation)
    peer_succeed(peer, news->incarnation);
  if (news->incarnation == peer->incarnation && !peer->lost) {
    (void)snprintf(peer->host, sizeof peer->host, "%s", news->host);
    net_take_scope(peer->host,
                   strchr(hosts->advertised, '%') ? hosts->advertised : hosts->scheduler);
    peer->same_machine = strcmp(news->machine, transport->machine.text) == 0;
    if (transport->config.role == PSLITE_WORKER)
      replace_text(&peer->addresses, news->addresses);
    else
      has_finished = meet_worker(transport, peer, news);
    if (news->loss)
      mark_lost(peer, news->loss);
  }
  pthread_mutex_unlock(&transport->peers_lock);
  if (has_finished)
    transport->config.finished(transport->config.node, peer->rank);
  transport_spread_news(transport);
}

static void lose_peer(struct transport *transport, struct peer *peer, uint32_t incarnation,
                      const char *reason, bool is_its_word) {
  char message[ERROR_CAPACITY];
  int start = snprintf(message, sizeof message, "%s was lost: %s", peer_name(transport, peer).text,
                       is_its_word ? "it has given this node up, of which it says: " : "");
  text_append(message, sizeof message, "%s", reason);
  pthread_mutex_lock(&transport->peers_lock);
  bool is_news = peer->incarnation == incarnation && !peer->lost;
  if (is_news)
    mark_lost(peer, message);
  pthread_mutex_unlock(&transport->peers_lock);
  if (is_news)
    transport->config.lost(transport->config.node, transport_peer_role(transport), peer->rank,
                           incarnation, message, is_its_word ? NULL : message + start);
  transport_spread_news(transport);
}

void route_lose_peer(struct route *route, const char *reason) {
  lose_peer(route->lane->transport, route->peer, route->incarnation, reason, false);
}

void transport_hear_cut(struct transport *transport, int rank, uint32_t incarnation,
                        const char *reason) {
  lose_peer(transport, &transport->peers[rank], incarnation, reason, true);
}

void transport_hear_doubt(struct transport *transport, int rank, uint32_t incarnation,
                          const struct doubt *doubt) {
  struct peer *peer = &transport->peers[rank];
  pthread_mutex_lock(&transport->peers_lock);
  for (struct route *route = peer->routes; route; route = route->next)
    if (peer->incarnation == incarnation && route->index == doubt->link_index) {
      replace_text(&route->doubt, doubt->reason);
      route->doubted_attempt = doubt->attempt;
    }
  pthread_mutex_unlock(&transport->peers_lock);
  transport_spread_news(transport);
}

void transport_lose_scheduler(struct transport *transport) {
  atomic_store(&transport->scheduler_lost, true);
  transport_spread_news(transport);
}

bool transport_is_deserted(struct transport *transport) {
  bool deserted = true;
  pthread_mutex_lock(&transport->peers_lock);
  for (int rank = 0; rank < transport->peer_count && deserted; rank++) {
    const struct peer *peer = &transport->peers[rank];
    deserted = peer->lost || peer->finished || !peer->van;
  }
  pthread_mutex_unlock(&transport->peers_lock);
  return deserted;
}

bool transport_has_finished(struct transport *transport, int rank) {
  pthread_mutex_lock(&transport->peers_lock);
  bool finished = transport->peers[rank].finished;
  pthread_mutex_unlock(&transport->peers_lock);
  return finished;
}

const char *transport_van(struct transport *transport, int rank) {
  pthread_mutex_lock(&transport->peers_lock);
  const char *van = transport->peers[rank].van;
  pthread_mutex_unlock(&transport->peers_lock);
  return van;
}

void transport_spread_news(struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    atomic_store(&transport->lanes[i].has_news, true);
    lane_rouse(&transport->lanes[i]);
  }
}

static void report_closed(struct task *task) {
  struct lane *lane = CONTAINER_OF(task, struct lane, closing);
  atomic_store(&lane->closed, true);
  wakeup_all(lane->transport->config.wakeup);
}

static void close_lane(struct lane *lane) {
  error_set(&thread_error, "this node is leaving the job");
  while (!list_empty(&lane->links)) {
    struct link *link = CONTAINER_OF(lane->links.next, struct link, entry);
    link_break(link, CAUSE_OURS, PSLITE_FINISHED);
    list_remove(&link->broken);
    link_end(link);
  }
  if (!lane->closing.run) {
    lane->closing.run = report_closed;
    lane_make_ready(lane, &lane->closing);
  }
}

void routes_read_news(struct lane *lane) {
  bool closing = atomic_load(&lane->transport->closing);
  LIST_EACH (entry, &lane->links) {
    struct link *link = CONTAINER_OF(entry, struct link, entry);
    if (link->state == LINK_UP) {
      link->has_notices = true;
      send_flush(link);
    }
  }
  LIST_EACH (entry, &lane->routes) {
    lane->transport->side->refresh(CONTAINER_OF(entry, struct route, entry));
  }
  if (closing)
    close_lane(lane);
}
