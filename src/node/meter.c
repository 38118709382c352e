#include "node/meter.h"

#include "node/node.h"
#include "transport/transport.h"

#include <string.h>

#define SAMPLE_INTERVAL (200 * MILLISECOND)
/* A role counts as active if it moved this many bytes between two samples. Fewer bytes may be only
 * the links' keepalives. */
#define ACTIVE_BYTES (32 * KIB)

static uint64_t worker_bytes(const pslite_stats *stats) {
  return stats->sent_bytes + stats->received_bytes - stats->served_bytes;
}

static bool worker_was_active(const pslite_stats *then, const pslite_stats *now) {
  return now->requests - now->served_requests != then->requests - then->served_requests ||
         now->requests_in_flight != then->requests_in_flight ||
         worker_bytes(now) >= worker_bytes(then) + ACTIVE_BYTES;
}

static bool server_was_active(const pslite_stats *then, const pslite_stats *now) {
  return now->served_requests != then->served_requests ||
         now->requests_open != then->requests_open ||
         now->requests_in_handler != then->requests_in_handler ||
         now->served_bytes >= then->served_bytes + ACTIVE_BYTES;
}

/* Returns the sample that is `age` samples older than the latest. */
static const struct sample *sample_at(const struct meter *meter, uint64_t age) {
  return &meter->samples[(meter->count - 1 - age) % METER_SAMPLES];
}

static struct sample measure(pslite_node *node, int64_t now) {
  struct meter *meter = &node->meter;
  struct sample sample = {now, node_stats(node)};
  if (!meter->count || worker_was_active(&sample_at(meter, 0)->stats, &sample.stats))
    meter->worker_active_at = now;
  if (!meter->count || server_was_active(&sample_at(meter, 0)->stats, &sample.stats))
    meter->server_active_at = now;
  return sample;
}

void meter_tick(pslite_node *node, int64_t now) {
  struct meter *meter = &node->meter;
  if (meter->count && now - sample_at(meter, 0)->time < SAMPLE_INTERVAL)
    return;
  struct sample sample = measure(node, now);
  meter->samples[meter->count++ % METER_SAMPLES] = sample;
}

static void count_vans(struct transport *transport, unsigned role, int peers,
                       struct control_report *report) {
  for (int rank = 0; transport && rank < peers; rank++) {
    const char *van = transport_van(transport, role, rank);
    size_t index = 0;
    while (van && index < report->van_count && strcmp(report->vans[index], van) != 0)
      index++;
    if (!van || index == MAX_VANS)
      continue;
    report->van_count = max_size(report->van_count, index + 1);
    report->vans[index] = van;
    report->van_peers[index]++;
  }
}

void meter_report(pslite_node *node, struct control_report *report) {
  const struct meter *meter = &node->meter;
  int64_t now = clock_now();
  meter_tick(node, now);
  report->stats = measure(node, now).stats;
  uint64_t age = 0;
  while (age + 1 < min_size(meter->count, METER_SAMPLES) &&
         now - sample_at(meter, age)->time < SECOND)
    age++;
  report->earlier_stats = sample_at(meter, age)->stats;
  report->interval = now - sample_at(meter, age)->time;
  report->worker_idle = now - meter->worker_active_at;
  report->server_idle = now - meter->server_active_at;
  count_vans(node->worker, PSLITE_SERVER, node->settings.server_count, report);
  count_vans(node->server, PSLITE_WORKER, node->settings.worker_count, report);
}
