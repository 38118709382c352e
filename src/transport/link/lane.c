#include "transport/link/lane.h"

#include <stdlib.h>

/* Returns the core for the lane's own thread, or -1. A joint node's worker lanes take the cores
 * that follow those of its server lanes. */
static int choose_cpu(const struct transport_config *config, unsigned index) {
  const struct settings *settings = config->settings;
  if (config->role == PSLITE_WORKER && (settings->roles & PSLITE_SERVER))
    index += (unsigned)settings->threads;
  return settings->cpus.count ? settings->cpus.numbers[index % settings->cpus.count] : -1;
}

pslite_status lane_init(struct lane *lane, struct transport *transport, unsigned index,
                        const struct loop_ops *ops, struct error *error) {
  const struct transport_config *config = &transport->config;
  lane->transport = transport;
  lane->index = index;
  lane->trace = config->trace;
  lane->driver.loop = &lane->loop;
  lane->driver.wakeup = config->wakeup;
  lane->driver.log = config->log;
  lane->driver.cpu = choose_cpu(config, index);
  list_init(&lane->links);
  list_init(&lane->stopped_links);
  for (unsigned i = 0; i < vans_count(config->vans); i++)
    lane->endpoints[i] = (struct lane_endpoint){.lane = lane, .ops = vans_ops(config->vans, i)};
  pslite_status status = loop_init(&lane->loop, ops, error);
  lane->discarded = malloc(LANE_DISCARD_SIZE);
  if (status == PSLITE_OK && !lane->discarded)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a progress thread");
  return status;
}

void lane_destroy(struct lane *lane) {
  for (struct lane_endpoint *endpoint = lane->endpoints; endpoint < lane->endpoints + MAX_VANS;
       endpoint++) {
    arena_destroy(&endpoint->staging_out);
    arena_destroy(&endpoint->staging_in);
    if (endpoint->polled.van)
      endpoint->polled.van->ops->close_endpoint(endpoint->polled.van);
    failure_clear(&endpoint->failure);
  }
  free(lane->discarded);
  loop_destroy(&lane->loop);
}

pslite_status lane_set_staging(struct lane_endpoint *endpoint, struct region *slab, size_t size,
                               struct error *error) {
  size_t equal_share = size / max_size(endpoint->lane->transport->expected_peers, 1);
  endpoint->staging_per_link = max_size(equal_share, min_size(size / 2, 512 * KIB));
  return arena_init(&endpoint->staging_out, slab, 0, size, error);
}

/* A van that lends its bodies to the receiver needs no room to stage incoming ones. */
static pslite_status divide_transit(struct lane_endpoint *endpoint, struct error *error) {
  struct region *transit = endpoint->polled.van->transit;
  size_t in = endpoint->ops->lends_bodies ? 0 : round_down(transit->size / 2, CHUNK_SIZE);
  size_t out = round_down(transit->size - in, CHUNK_SIZE);
  pslite_status status = lane_set_staging(endpoint, transit, out, error);
  return status == PSLITE_OK && in ? arena_init(&endpoint->staging_in, transit, out, in, error)
                                   : status;
}

_Static_assert(VAN_SECRET_SIZE == WIRE_SECRET_SIZE, "a van may prove the job's secret too");

pslite_status lane_open_endpoint(struct lane_endpoint *endpoint, const struct van_sink *sink,
                                 const struct van_address *first_peer, int port,
                                 struct error *error) {
  if (endpoint->polled.van || endpoint->failure.status != PSLITE_OK)
    return failure_report(&endpoint->failure, error);
  struct lane *lane = endpoint->lane;
  struct van_endpoint_config config = {.sink = sink,
                                       .context = endpoint,
                                       .listens = !first_peer,
                                       .port = port,
                                       .link_count = lane->transport->expected_peers,
                                       .secret = lane->transport->secret};
  struct van_endpoint *opened = NULL;
  pslite_status status =
      vans_open_endpoint(lane->transport->config.vans, (unsigned)(endpoint - lane->endpoints),
                         first_peer, &config, &opened, error);
  if (status == PSLITE_OK) {
    endpoint->polled.van = opened;
    if (endpoint->ops->reach)
      status = divide_transit(endpoint, error);
  }
  if (status == PSLITE_OK)
    loop_add_endpoint(&lane->loop, &endpoint->polled);
  else
    failure_record(&endpoint->failure, status, error->text);
  return status;
}

void lane_allow_reopening(struct lane_endpoint *endpoint) {
  struct lane *lane = endpoint->lane;
  if (endpoint->polled.van || endpoint->failure.status == PSLITE_OK)
    return;
  failure_clear(&endpoint->failure);
  vans_allow_reopening(lane->transport->config.vans, (unsigned)(endpoint - lane->endpoints));
}

/* Callbacks run in order, so this one runs after those of the lane's last requests. */
static void report_closed(struct task *task) {
  struct lane *lane = CONTAINER_OF(task, struct lane, closing);
  lane->state = LANE_CLOSED;
  wakeup_all(lane->transport->config.wakeup);
}

void lane_advance_closing(struct lane *lane, bool begins) {
  if (lane->state == LANE_OPEN && begins)
    lane->state = LANE_ENDING_LINKS;
  if (lane->state == LANE_ENDING_LINKS && list_empty(&lane->links)) {
    lane->state = LANE_RUNNING_CALLBACKS;
    lane->closing.run = report_closed;
    loop_queue_callback(&lane->loop, &lane->closing);
  }
}

void lanes_announce_news(const struct transport *transport) {
  for (unsigned i = 0; i < transport->lane_count; i++)
    loop_announce_news(&transport->lanes[i]->loop);
}
