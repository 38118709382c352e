/* Prints a job's status as one line of JSON. docs/monitoring.md lists the fields. */
#include "status/status.h"

#include "json_output.h"

static json_t *rank_to_json(int rank) {
  return rank < 0 ? json_null() : json_integer(rank);
}

static json_t *counters_to_json(const pslite_stats *stats) {
  json_t *object = json_object();
#define COUNTER(name) add_json_member(object, #name, json_integer((json_int_t)stats->name))
  COUNTER(requests);
  COUNTER(sent_bytes);
  COUNTER(received_bytes);
  COUNTER(copied_bytes);
  COUNTER(served_requests);
  COUNTER(served_bytes);
  COUNTER(requests_in_flight);
  COUNTER(requests_open);
  COUNTER(requests_in_handler);
  COUNTER(held_bytes);
  COUNTER(pool_bytes);
  COUNTER(pool_size);
  COUNTER(pinned_bytes);
  COUNTER(pinned_regions);
  COUNTER(registrations);
  COUNTER(work_requests);
  COUNTER(doorbells);
  COUNTER(completions);
#undef COUNTER
  return object;
}

static json_t *rates_to_json(const pslite_node_report *node) {
  json_t *object = json_object();
  add_json_member(object, "requests", number_to_json(RATE(node, requests)));
  add_json_member(object, "sent_bytes", number_to_json(RATE(node, sent_bytes)));
  add_json_member(object, "received_bytes", number_to_json(RATE(node, received_bytes)));
  return object;
}

static json_t *vans_to_json(const pslite_node_report *node) {
  json_t *object = json_object();
  for (size_t i = 0; i < node->van_count; i++)
    add_json_member(object, node->vans[i], json_integer(node->van_peers[i]));
  return object;
}

static json_t *steps_to_json(const pslite_node_report *node) {
  json_t *array = json_array();
  for (size_t i = 0; i < node->step_count; i++)
    if (node->steps[i])
      json_array_append_new(array, text_to_json(node->steps[i]));
  return array;
}

static json_t *node_to_json(const pslite_node_report *node) {
  json_t *object = json_object();
  add_json_member(object, "role", text_to_json(role_name(node->roles)));
  add_json_member(object, "worker_rank", rank_to_json(node->worker_rank));
  add_json_member(object, "server_rank", rank_to_json(node->server_rank));
  add_json_member(object, "incarnation", json_integer(node->incarnation));
  add_json_member(object, "host", text_to_json(node->host_name));
  add_json_member(object, "address", text_to_json(node->address));
  add_json_member(object, "pid", json_integer(node->process_id));
  add_json_member(object, "version", text_to_json(node->version));
  add_json_member(object, "state", text_to_json(node_state(node)));
  add_json_member(object, "loss", text_to_json(node->loss));
  add_json_member(object, "shards", json_integer(node->owned_shards));
  add_json_member(object, "followed_shards", json_integer(node->followed_shards));
  add_json_member(object, "copy_failure", text_to_json(node->copy_failure));
  add_json_member(object, "vans", vans_to_json(node));
  add_json_member(object, "steps_down", steps_to_json(node));
  add_json_member(object, "rates", node->stats ? rates_to_json(node) : json_null());
  add_json_member(object, "counters", node->stats ? counters_to_json(node->stats) : json_null());
  return object;
}

static json_t *awaited_list_to_json(const struct awaited_list *nodes) {
  json_t *array = json_array();
  for (size_t i = 0; i < nodes->count; i++) {
    const struct awaited *awaited = &nodes->entries[i];
    json_t *object = json_object();
    add_json_member(object, "role", text_to_json(role_name(awaited->role)));
    add_json_member(object, "rank", rank_to_json(awaited->rank));
    add_json_member(object, "host", text_to_json(awaited->node ? awaited->node->host_name : NULL));
    json_array_append_new(array, object);
  }
  return array;
}

static json_t *waits_to_json(const struct analysis *analysis) {
  json_t *array = json_array();
  for (size_t i = 0; i < analysis->wait_count; i++) {
    const struct wait *wait = &analysis->waits[i];
    json_t *object = json_object();
    add_json_member(object, "kind", text_to_json(wait->kind));
    add_json_member(object, "seconds", number_to_json(wait->seconds));
    add_json_member(object, "for", awaited_list_to_json(&wait->awaited));
    json_array_append_new(array, object);
  }
  return array;
}

static json_t *moves_to_json(const pslite_job_report *job) {
  json_t *array = json_array();
  for (size_t i = 0; i < job->move_count; i++) {
    const pslite_move_report *move = job->moves[i];
    json_t *object = json_object();
    add_json_member(object, "from", rank_to_json(move->from));
    add_json_member(object, "to", rank_to_json(move->to));
    add_json_member(object, "shards", json_integer(move->shard_count));
    add_json_member(object, "makes_replicas", json_boolean(move->makes_replicas));
    add_json_member(object, "stage", text_to_json(move_stage_name(move->stage)));
    json_array_append_new(array, object);
  }
  return array;
}

void print_json(const pslite_job_report *job, const struct analysis *analysis) {
  json_t *nodes = json_array();
  for (size_t i = 0; i < job->node_count; i++)
    json_array_append_new(nodes, node_to_json(job->nodes[i]));
  json_t *guests = json_array();
  for (size_t i = 0; i < job->guest_count; i++)
    json_array_append_new(guests, node_to_json(job->guests[i]));
  const pslite_node_report *busiest = analysis->busiest;
  json_t *document = json_object();
  add_json_member(document, "scheduler", text_to_json(job->scheduler));
  add_json_member(document, "job_id", text_to_json(job->job_id));
  add_json_member(document, "phase", text_to_json(phase_name(job->phase)));
  add_json_member(document, "age", number_to_json(job->age));
  add_json_member(document, "servers", json_integer(job->server_count));
  add_json_member(document, "workers", json_integer(job->worker_count));
  add_json_member(document, "epoch", json_integer((json_int_t)job->map_epoch));
  add_json_member(document, "shards", json_integer(job->shard_count));
  add_json_member(document, "replicas", json_integer(job->replicas));
  add_json_member(document, "unreplicated_shards", json_integer(job->unreplicated_shards));
  add_json_member(document, "lost_shards", json_integer(job->lost_shards));
  add_json_member(document, "moves", moves_to_json(job));
  add_json_member(document, "nodes", nodes);
  add_json_member(document, "guests", guests);
  add_json_member(document, "busiest_server", rank_to_json(busiest ? busiest->server_rank : -1));
  add_json_member(document, "imbalance", number_to_json(busiest ? analysis->imbalance : 1));
  add_json_member(document, "waits", waits_to_json(analysis));
  add_json_member(document, "stragglers", awaited_list_to_json(&analysis->stragglers));
  print_json_line(document);
}
