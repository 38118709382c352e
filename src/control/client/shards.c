#include "control/client/shards.h"

#include "base/text.h"
#include "control/protocol/shard_messages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void shards_report(struct client *client, const struct shard_report *report) {
  char text[MAX_REASON_SIZE];
  (void)snprintf(text, sizeof text, "%s", report->text ? report->text : "");
  Ctl__ShardReport message = CTL__SHARD_REPORT__INIT;
  message.kind = report->kind;
  message.version = report->version;
  message.follower = report->follower;
  message.text = text;
  client_notify(client, TO_SCHEDULER(SHARD_REPORT, shard_report, &message));
}

void shards_report_epoch(struct client *client, uint64_t epoch) {
  if (epoch <= client->routed_epoch)
    return;
  client->routed_epoch = epoch;
  client_notify(client, TO_SCHEDULER(ROUTED_EPOCH, routed_epoch, epoch));
}

pslite_status shards_on_map(struct client *client, const Ctl__ShardMap *message,
                            struct error *error) {
  struct cluster *cluster = client->config.cluster;
  if (!message)
    return PSLITE_OK;
  const struct shard_map *known = cluster_shard_map(cluster);
  if (message->epoch > known->epoch && message->n_oldest_epochs < known->server_count)
    return FAIL(error, PSLITE_PROTOCOL, "the map of the shards has too few servers");
  struct shard_map *map;
  pslite_status status = shard_messages_read_map(
      message, known, (uint32_t)cluster_count(cluster, PSLITE_SERVER), &map, error);
  if (!status)
    (void)cluster_set_shard_map(cluster, map);
  return status;
}

pslite_status shards_on_plan(struct client *client, const Ctl__ToNode *message,
                             struct error *error) {
  struct cluster *cluster = client->config.cluster;
  const Ctl__ShardPlan *sent = message->plan;
  if (!client_has_joined(client) || sent->version <= client->plan_version ||
      sent->map_epoch != cluster_shard_map(cluster)->epoch)
    return FAIL(error, PSLITE_PROTOCOL, "the plan for the shards is out of order");
  struct shard_plan *plan;
  pslite_status status =
      shard_messages_read_plan(sent, cluster_shard_map(cluster),
                               (uint32_t)cluster_count(cluster, PSLITE_SERVER), &plan, error);
  if (status)
    return status;
  for (size_t i = 0; i < sent->n_sealed; i++)
    plan->is_sealed |= sent->sealed[i] == (uint32_t)client->job.self.server_rank;
  codec_free(client->plan);
  client->plan = codec_encode(&message->base);
  client->plan_version = sent->version;
  if (!client->plan || !client->config.events->plan || !(client->job.self.roles & PSLITE_SERVER)) {
    free(plan);
    return client->plan ? PSLITE_OK
                        : FAIL(error, PSLITE_NO_MEMORY, "no memory for the scheduler's plan");
  }
  pthread_mutex_unlock(&client->lock);
  client->config.events->plan(client->config.context, plan);
  pthread_mutex_lock(&client->lock);
  return PSLITE_OK;
}

/* ---- Drains ---- */

Ctl__Drain shards_write_drain(struct client *client, int rank, bool wants_outcome) {
  Ctl__Drain request = CTL__DRAIN__INIT;
  request.rank = rank;
  request.incarnation = cluster_member(client->config.cluster, PSLITE_SERVER, rank).incarnation;
  request.wants_outcome = wants_outcome;
  return request;
}

static void request_own_drain(struct client *client) {
  Ctl__Drain request = shards_write_drain(client, client->job.self.server_rank, false);
  client_notify(client, TO_SCHEDULER(DRAIN, drain, &request));
}

void shards_begin_own_drain(struct client *client, struct drain_listener listener) {
  client->own_drain = DRAIN_UNDER_WAY;
  client->drain_listener = listener;
  request_own_drain(client);
}

void shards_fail_own_drain(struct client *client, const char *reason) {
  if (client->own_drain != DRAIN_UNDER_WAY)
    return;
  struct drain_listener listener = client->drain_listener;
  client->own_drain = DRAIN_NONE;
  client->drain_listener = (struct drain_listener){0};
  char text[ERROR_CAPACITY];
  text_escape_lines(text, sizeof text, reason, strlen(reason));
  pthread_mutex_unlock(&client->lock);
  if (listener.refused)
    listener.refused(listener.context, text);
  pthread_mutex_lock(&client->lock);
}

void shards_on_draining(struct client *client, const Ctl__Outcome *outcome) {
  if (outcome->status)
    shards_fail_own_drain(client, outcome->text);
  else if (client->job.self.roles == PSLITE_SERVER)
    client->own_drain = DRAIN_UNDER_WAY;
}

pslite_status shards_on_drained(struct client *client, const Ctl__Outcome *outcome,
                                struct error *error) {
  if (client->drain.state != QUESTION_WAITING)
    return FAIL(error, PSLITE_PROTOCOL, "the scheduler answered a question that was not asked");
  char text[ERROR_CAPACITY];
  text_escape_lines(text, sizeof text, outcome->text, strlen(outcome->text));
  failure_record(&client->drain.failure, codec_status(outcome->status), text);
  client->drain.state = QUESTION_ANSWERED;
  pthread_cond_broadcast(&client->changed);
  return PSLITE_OK;
}

void shards_resume(struct client *client) {
  if (client->routed_epoch)
    client_notify(client, TO_SCHEDULER(ROUTED_EPOCH, routed_epoch, client->routed_epoch));
  if (client->own_drain == DRAIN_UNDER_WAY)
    request_own_drain(client);
  pthread_mutex_unlock(&client->lock);
  if (client->config.events->resumed)
    client->config.events->resumed(client->config.context);
  pthread_mutex_lock(&client->lock);
}
