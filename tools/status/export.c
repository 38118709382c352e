/* The status for scripts: one line of JSON. */
#include "status/status.h"

#include "json.h"

static void write_rank(struct json *json, const char *name, int rank) {
  if (rank < 0)
    json_text(json, name, NULL);
  else
    json_integer(json, name, rank);
}

static void write_counters(struct json *json, const pslite_stats *stats) {
  json_open(json, "counters", '{');
#define COUNTER(name) json_integer(json, #name, (int64_t)stats->name)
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
  json_close(json, '}');
}

static void write_answer(struct json *json, const pslite_node_report *node) {
  json_open(json, "vans", '{');
  for (size_t i = 0; i < node->van_count; i++)
    json_integer(json, node->vans[i], node->van_peers[i]);
  json_close(json, '}');
  json_open(json, "steps_down", '[');
  for (size_t i = 0; i < node->step_count; i++)
    if (node->steps[i])
      json_text(json, NULL, node->steps[i]);
  json_close(json, ']');
  if (!node->stats) {
    json_text(json, "rates", NULL);
    json_text(json, "counters", NULL);
    return;
  }
  json_open(json, "rates", '{');
  json_real(json, "requests", RATE(node, requests));
  json_real(json, "sent_bytes", RATE(node, sent_bytes));
  json_real(json, "received_bytes", RATE(node, received_bytes));
  json_close(json, '}');
  write_counters(json, node->stats);
}

static void write_node(struct json *json, const pslite_node_report *node) {
  json_open(json, NULL, '{');
  json_text(json, "role", role_name(node->roles));
  write_rank(json, "worker_rank", node->worker_rank);
  write_rank(json, "server_rank", node->server_rank);
  json_integer(json, "incarnation", node->incarnation);
  json_text(json, "host", node->host_name);
  json_text(json, "address", node->address);
  json_integer(json, "pid", node->process_id);
  json_text(json, "version", node->version);
  json_text(json, "state", node_state(node));
  json_text(json, "loss", node->loss);
  write_answer(json, node);
  json_close(json, '}');
}

static void write_parties(struct json *json, const char *name, const struct parties *parties) {
  json_open(json, name, '[');
  for (size_t i = 0; i < parties->count; i++) {
    const struct party *party = &parties->list[i];
    json_open(json, NULL, '{');
    json_text(json, "role", role_name(party->role));
    write_rank(json, "rank", party->rank);
    json_text(json, "host", party->node ? party->node->host_name : NULL);
    json_close(json, '}');
  }
  json_close(json, ']');
}

static void write_findings(struct json *json, const struct findings *findings) {
  write_rank(json, "busiest_server", findings->busiest ? findings->busiest->server_rank : -1);
  json_real(json, "imbalance", findings->busiest ? findings->imbalance : 1);
  json_open(json, "waits", '[');
  for (size_t i = 0; i < findings->wait_count; i++) {
    const struct wait *wait = &findings->waits[i];
    json_open(json, NULL, '{');
    json_text(json, "kind", wait->kind);
    json_real(json, "seconds", wait->seconds);
    write_parties(json, "for", &wait->awaited);
    json_close(json, '}');
  }
  json_close(json, ']');
  write_parties(json, "stragglers", &findings->stragglers);
}

void print_json(const pslite_job_report *job, const struct findings *findings) {
  struct json json = {.stream = stdout};
  json_open(&json, NULL, '{');
  json_text(&json, "scheduler", job->scheduler);
  json_text(&json, "job_id", job->job_id);
  json_text(&json, "phase", phase_name(job->phase));
  json_real(&json, "age", job->age);
  json_integer(&json, "servers", job->server_count);
  json_integer(&json, "workers", job->worker_count);
  json_open(&json, "nodes", '[');
  for (size_t i = 0; i < job->node_count; i++)
    write_node(&json, job->nodes[i]);
  json_close(&json, ']');
  write_findings(&json, findings);
  json_close(&json, '}');
  putchar('\n');
}
