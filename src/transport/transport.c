#include "transport/transport.h"

#include "base/await.h"
#include "transport/gpu/link.h"
#include "transport/link/frame_writer.h"
#include "transport/link/keepalive.h"
#include "transport/message/landing.h"
#include "transport/message/lifecycle.h"
#include "transport/message/send.h"
#include "transport/peer/accept.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define KEPT_LANDING_CHUNKS 2

/* ---- What a lane's loop calls ---- */

static void flush_link(struct list *entry) {
  send_flush(CONTAINER_OF(entry, struct link, writer.entry));
}

/* The news is a change in the cluster, a new handler, or the transport's finishing or closing. */
static void read_news(struct loop *loop) {
  struct lane *lane = CONTAINER_OF(loop, struct lane, loop);
  bool is_closing = atomic_load(&lane->transport->is_closing);
  LIST_EACH (entry, &lane->links) {
    struct link *link = CONTAINER_OF(entry, struct link, entry);
    if (link->state == LINK_UP) {
      frames_schedule_notices(link);
      send_flush(link);
    }
  }
  lane->transport->side->refresh(lane);
  if (!is_closing)
    return;
  LIST_EACH (entry, &lane->links) {
    link_break(CONTAINER_OF(entry, struct link, entry), CAUSE_OURS, PSLITE_FINISHED,
               "this node is leaving the job");
  }
  lane_advance_closing(lane, true);
}

static void tick_lane(struct task *task) {
  struct lane *lane = CONTAINER_OF(task, struct lane, tick.task);
  atomic_store(&lane->tick.is_posted, false);
  keepalive_tick(lane);
  landing_trim(lane, KEPT_LANDING_CHUNKS);
  device_unmap_idle();
}

/* ---- Starting ---- */

static pslite_status make_peers(struct transport *transport, struct error *error) {
  const struct settings *settings = transport->config.settings;
  bool serves = transport->side->incoming_type == WIRE_REQUEST;
  int servers = settings->server_count, count = servers + (serves ? settings->worker_count : 0);
  transport->expected_peers = (size_t)(serves ? settings->worker_count : servers);
  transport->peers = calloc((size_t)count + 1, sizeof *transport->peers);
  if (!transport->peers)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the table of %d peers", count);
  for (int i = 0; i < count; i++) {
    transport->peers[i].role = i < servers ? PSLITE_SERVER : PSLITE_WORKER;
    transport->peers[i].rank = i < servers ? i : i - servers;
  }
  return PSLITE_OK;
}

static pslite_status add_lane(struct transport *transport, struct error *error) {
  static const struct loop_ops ops = {.flush = flush_link, .read_news = read_news};
  struct lane *lane = calloc(1, transport->side->lane_size);
  if (!lane)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a progress thread");
  unsigned index = transport->lane_count++;
  transport->lanes[index] = lane;
  lane->tick.task.run = tick_lane;
  pslite_status status = lane_init(lane, transport, index, &ops, error);
  if (transport->side->init_lane)
    transport->side->init_lane(lane);
  return status;
}

pslite_status transport_init(struct transport *transport, const struct transport_config *config,
                             const struct side *side, struct error *error) {
  transport->config = *config;
  transport->side = side;
  pthread_mutex_init(&transport->finish_lock, NULL);
  pthread_mutex_init(&transport->late_peers_lock, NULL);
  transport->late_peers = HASH_TABLE_OF(struct peer *);
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "libsodium cannot start");
  pslite_status status = make_peers(transport, error);
  while (status == PSLITE_OK && transport->lane_count < (unsigned)config->settings->threads)
    status = add_lane(transport, error);
  return status;
}

pslite_status transport_start(struct transport *transport, int rank, uint32_t incarnation,
                              const uint8_t *secret, struct error *error) {
  const struct side *side = transport->side;
  transport->rank = rank;
  transport->incarnation = incarnation;
  memcpy(transport->secret, secret, sizeof transport->secret);
  pslite_status status = side->start ? side->start(transport, error) : PSLITE_OK;
  lanes_announce_news(transport);
  for (unsigned i = 0; i < transport->lane_count && status == PSLITE_OK; i++)
    status = driver_start_thread(&transport->lanes[i]->driver, side->thread_name, error);
  return status;
}

/* ---- Running ---- */

void transport_read_cluster(struct transport *transport) {
  lanes_announce_news(transport);
}

void transport_hear_cut(struct transport *transport, const struct cut *cut) {
  struct peer *peer = transport_peer(transport, cut->role, cut->rank);
  if (!peer)
    return;
  if (!cut->is_doubt) {
    struct error reason;
    error_set(&reason, "it has given this node up, of which it says: %s", cut->reason);
    peer_lose(transport, peer, cut->incarnation, reason.text);
  } else if (transport->side->incoming_type == WIRE_REQUEST) {
    accept_hear_doubt(transport, peer, cut);
  }
}

void transport_tick(struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = transport->lanes[i];
    if (!atomic_exchange(&lane->tick.is_posted, true))
      loop_post(&lane->loop, &lane->tick.task);
  }
}

/* A caller drives the transport only if it has a single lane. */
bool transport_wait(struct transport *transport, bool (*done)(void *context), void *context,
                    int64_t deadline) {
  if (transport->lane_count > 1)
    return wakeup_await(transport->config.wakeup, done, context, deadline);
  driver_wait(&transport->lanes[0]->driver, &(struct wait_condition){done, context, deadline});
  return done(context);
}

void transport_wake_waiter(struct transport *transport) {
  struct loop *loop = &transport->lanes[0]->loop;
  if (transport->lane_count == 1 && !loop_is_in_callback(loop))
    loop_wake(loop);
}

/* As a visitor, the caller keeps stop_lane waiting until it no longer drives. */
void transport_lend(struct transport *transport, bool (*done)(void *context), void *context) {
  if (transport->lane_count > 1)
    return;
  struct lane *lane = transport->lanes[0];
  atomic_fetch_add(&lane->visitors, 1);
  driver_lend(&lane->driver, &(struct wait_condition){done, context, NEVER});
  atomic_fetch_sub(&lane->visitors, 1);
}

void transport_recall(struct transport *transport) {
  if (transport->lane_count == 1)
    driver_recall(&transport->lanes[0]->driver);
}

void transport_add_companion(struct transport *server, struct transport *client) {
  for (unsigned i = 0; i < server->lane_count; i++) {
    struct driver *driver = &server->lanes[i]->driver;
    driver->companion_calls = &client->lanes[i]->counters.open;
    atomic_store(&driver->companion, &client->lanes[i]->driver);
  }
}

void transport_poll(struct transport *transport) {
  if (transport->lane_count == 1)
    driver_poll(&transport->lanes[0]->driver);
}

void transport_urge(struct transport *transport) {
  struct loop *loop = &transport->lanes[0]->loop;
  if (atomic_load(&loop->driver) == DRIVER_NONE)
    loop_wake(loop);
}

bool transport_in_callback(void) {
  return loop_driven != NULL;
}

void transport_mark_callback_thread(struct transport *transport) {
  loop_driven = &transport->lanes[0]->loop;
}

const char *transport_van(struct transport *transport, unsigned role, int rank) {
  struct peer *peer = transport_peer(transport, role, rank);
  const struct van_ops *van = peer ? peer_van(transport, peer) : NULL;
  return van ? van->name : NULL;
}

void transport_add_stats(struct transport *transport, pslite_stats *stats) {
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct loop *loop = &transport->lanes[i]->loop;
    struct lane_counters *counters = &transport->lanes[i]->counters;
    stats->requests += atomic_load(&counters->requests);
    stats->sent_bytes += atomic_load(&counters->sent_bytes);
    stats->received_bytes += atomic_load(&counters->received_bytes);
    stats->copied_bytes += atomic_load(&counters->copied_bytes);
    stats->work_requests += atomic_load(&loop->work_requests);
    stats->doorbells += atomic_load(&loop->doorbells);
    stats->completions += atomic_load(&loop->completions);
    if (transport->side->incoming_type == WIRE_REPLY) {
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

/* ---- Ending ---- */

void transport_finish(struct transport *transport) {
  pthread_mutex_lock(&transport->finish_lock);
  atomic_store(&transport->is_finishing, true);
  pthread_mutex_unlock(&transport->finish_lock);
  lanes_announce_news(transport);
}

static bool is_closed(void *context) {
  struct lane *lane = context;
  return !lane->driver.has_thread || atomic_load(&lane->state) == LANE_CLOSED;
}

void transport_close(struct transport *transport) {
  atomic_store(&transport->is_closing, true);
  lanes_announce_news(transport);
  for (unsigned i = 0; i < transport->lane_count; i++)
    wakeup_await(transport->config.wakeup, is_closed, transport->lanes[i], NEVER);
}

static void stop_lane(struct lane *lane) {
  driver_stop_thread(&lane->driver);
  while (atomic_load(&lane->visitors))
    nanosleep(&(struct timespec){.tv_nsec = 100 * MICROSECOND}, NULL);
  struct loop *outer = loop_driven;
  loop_driven = &lane->loop;
  loop_lock(&lane->loop);
  while (lane->loop.callbacks.first) {
    loop_begin_callbacks(&lane->loop);
    loop_end_callbacks(&lane->loop);
  }
  loop_unlock(&lane->loop);
  loop_driven = outer;
}

void transport_stop(struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++)
    stop_lane(transport->lanes[i]);
}

static void destroy_lane(struct lane *lane) {
  lifecycle_free_stopped_links(lane);
  lane->transport->side->clear_lane(lane);
  landing_trim(lane, 0);
  lane_destroy(lane);
  gpu_lane_destroy(lane->gpu);
  free(lane);
}

void transport_destroy(struct transport *transport) {
  if (!transport)
    return;
  for (unsigned i = 0; i < transport->lane_count; i++)
    destroy_lane(transport->lanes[i]);
  transport->side->clear(transport);
  copy_threads_stop(&transport->copy_threads);
  pthread_mutex_destroy(&transport->finish_lock);
  pthread_mutex_destroy(&transport->late_peers_lock);
  size_t position = 0;
  for (struct peer **peer; (peer = hash_table_next(&transport->late_peers, &position, NULL));)
    free(*peer);
  hash_table_clear(&transport->late_peers);
  free(transport->peers);
  free(transport);
}
