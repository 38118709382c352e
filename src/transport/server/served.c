#include "transport/server/served.h"

#include "base/trace.h"

#include <stdlib.h>

/* A struct is reused only after this many others have been freed, so that a second answer which
 * follows the first soon is refused. */
#define REUSE_DELAY 32

/* A server allows one unanswered request for each KiB of its hold limit, divided equally among its
 * links. Each link is allowed at least MIN_UNANSWERED. */
#define MIN_UNANSWERED 4096

void served_init_lane(struct lane *lane) {
  const struct transport_config *config = &lane->transport->config;
  const struct settings *settings = config->settings;
  struct server_lane *own = server_lane_of(lane);
  size_t link_count = max_size((size_t)settings->worker_count, 1) * (size_t)settings->threads;
  own->max_unanswered = max_size(settings->hold_limit / KIB / link_count, MIN_UNANSWERED);
  list_init(&own->gate.parked);
  list_init(&own->all_served);
}

struct served *served_create(struct link *link) {
  struct lane *lane = link->lane;
  struct server_lane *own = server_lane_of(lane);
  struct served *served = NULL;
  if (own->unused_served.count > REUSE_DELAY) {
    served = CONTAINER_OF(free_list_take(&own->unused_served), struct served, unused);
  } else {
    served = calloc(1, sizeof *served);
    if (!served)
      return NULL;
    served->lane = lane;
    served->node = lane->transport->config.node;
    list_append(&own->all_served, &served->entry);
  }
  link->references++;
  server_link_of(link)->unanswered++;
  served->link = link;
  served->references = 1;
  served->gating = (struct served_gating){0};
  served->was_seen = false;
  served->owes_place = false;
  served->keeps_values = false;
  served->values_are = VALUES_NONE;
  /* No other thread learns of the request before the handler is called, which orders this store. */
  atomic_store_explicit(&served->stage, SERVED_ARRIVING, memory_order_relaxed);
  lane_count(&lane->counters.requests, 1);
  lane_count(&lane->counters.open, 1);
  if (UNLIKELY(lane->trace))
    served->traced_from = clock_now();
  return served;
}

pslite_status served_open_gpu_values(struct served *served, const void *address, size_t size,
                                     struct gpu_values *values, struct error *error) {
  struct link *link = served->link;
  served->uses_gpu = true;
  pslite_status status =
      gpu_values_open(link_transport(link), address, size, link->ops->reach, values, error);
  bool are_sent = values == &served->answer_values;
  return status == PSLITE_OK
             ? gpu_values_check_path(link_transport(link), link->peer, values, are_sent, error)
             : status;
}

static void release_resources(struct served *served) {
  served_put_buffer(served, &served->index);
  served_put_buffer(served, &served->values);
  served_put_buffer(served, &served->kept);
  served_put_buffer(served, &served->scratch);
  served_put_buffer(served, &served->answer.values);
  served_put_buffer(served, &served->answer.lengths);
  if (UNLIKELY(served->uses_gpu)) {
    gpu_values_close(&served->placed_values);
    gpu_values_close(&served->answer_values);
    stream_wait_clear(&served->stream_wait);
    served->uses_gpu = false;
  }
  if (served->failure.status != PSLITE_OK)
    failure_clear(&served->failure);
  if (served->link)
    link_drop(served->link);
  served->link = NULL;
}

static void trace_served(const struct served *served) {
  const struct incoming *incoming = &served->incoming;
  bool has_keys = incoming->arrived >= incoming->index_size;
  struct trace_span span =
      wire_trace_span(&incoming->wire, has_keys ? served->request.keys : NULL, served->traced_from);
  span.role = PSLITE_SERVER;
  span.peer = served->request.worker;
  span.status = served->failure.status;
  if (span.status == PSLITE_OK && atomic_load(&served->stage) != SERVED_ANSWERED)
    span.status = PSLITE_CANCELLED;
  span.pulled_bytes = span.status == PSLITE_OK ? served->answer.reply.wire.value_size : 0;
  trace_record(served->lane->trace, &span);
}

void served_drop(struct served *served) {
  if (--served->references)
    return;
  server_link_of(served->link)->unanswered--;
  lane_count(&served->lane->counters.open, -1);
  if (UNLIKELY(served->lane->trace))
    trace_served(served);
  release_resources(served);
  if (UNLIKELY(served_is_sanitized())) {
    list_remove(&served->entry);
    free(served);
  } else {
    free_list_put_last(&server_lane_of(served->lane)->unused_served, &served->unused);
  }
}

void served_clear_lane(struct lane *lane) {
  LIST_EACH (entry, &server_lane_of(lane)->all_served) {
    struct served *served = CONTAINER_OF(entry, struct served, entry);
    release_resources(served);
    free(served);
  }
}
