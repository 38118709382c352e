#include "node/shard_keeping.h"

#include "transport/client/client.h"

#include <stdlib.h>

struct keeper_thread {
  struct shard_keeping *keeping;
  int64_t (*run)(struct keeper *keeper);
  pthread_t thread;
  bool is_running;
};

struct shard_keeping {
  pslite_node *node;
  struct transport_config peer_config;
  struct wakeup wakeup;
  atomic_bool is_stopping;
  struct keeper_thread threads[2];
};

static void *run_thread(void *context) {
  const struct keeper_thread *own = context;
  struct shard_keeping *keeping = own->keeping;
  for (;;) {
    unsigned count = wakeup_count(&keeping->wakeup);
    if (atomic_load(&keeping->is_stopping))
      return NULL;
    int64_t due_at = own->run(keeping->node->keeper);
    if (due_at)
      wakeup_sleep(&keeping->wakeup, count, due_at);
  }
}

/* The transport hears of the cluster's changes from before its start on. */
static pslite_status open_peers(void *context, struct transport **peers, struct error *error) {
  struct shard_keeping *keeping = context;
  pslite_node *node = keeping->node;
  if (atomic_load(&node->peers))
    return FAIL(error, PSLITE_UNAVAILABLE, "an earlier attempt has failed");
  pslite_status status = client_create(&keeping->peer_config, peers, error);
  if (status != PSLITE_OK)
    return status;
  atomic_store(&node->peers, *peers);
  const struct control_job *job = node->job;
  status =
      transport_start(*peers, job->self.server_rank, job->self.incarnation, job->secret, error);
  if (status == PSLITE_OK)
    transport_add_companion(node->server, *peers);
  return status;
}

static void report(void *context, const struct shard_report *made) {
  control_report_shards(((struct shard_keeping *)context)->node->control, made);
}

static void wake(void *context) {
  wakeup_all(&((struct shard_keeping *)context)->wakeup);
}

static void resign(void *context, const char *reason) {
  control_resign(((struct shard_keeping *)context)->node->control, reason);
}

pslite_status shard_keeping_create(pslite_node *node, const struct transport_config *peer_config,
                                   struct error *error) {
  struct shard_keeping *keeping = node->shard_keeping = calloc(1, sizeof *keeping);
  if (!keeping)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the server's shards");
  keeping->node = node;
  keeping->peer_config = *peer_config;
  keeping->threads[0] = (struct keeper_thread){.keeping = keeping, .run = keeper_step};
  keeping->threads[1] = (struct keeper_thread){.keeping = keeping, .run = keeper_work};
  return keeper_create(
      &(struct keeper_config){node->server, open_peers, report, wake, resign, keeping},
      &node->keeper, error);
}

void shard_keeping_take_plan(pslite_node *node, struct shard_plan *plan) {
  if (!node->keeper) { /* the start is failing */
    free(plan);
    return;
  }
  keeper_take_plan(node->keeper, plan);
  for (size_t i = 0; i < COUNT_OF(node->shard_keeping->threads); i++) {
    struct keeper_thread *own = &node->shard_keeping->threads[i];
    struct error error;
    if (own->is_running)
      continue;
    own->is_running =
        thread_start(&own->thread, "pslite-shards", run_thread, own, &error) == PSLITE_OK;
    if (!own->is_running) {
      log_write(node->log, PSLITE_LOG_WARNING, "%s", error.text);
      control_resign(node->control, "it could not start the threads that keep its shards");
      return;
    }
  }
}

void shard_keeping_stop(pslite_node *node) {
  struct shard_keeping *keeping = node->shard_keeping;
  if (!node->keeper)
    return;
  atomic_store(&keeping->is_stopping, true);
  wakeup_all(&keeping->wakeup);
  for (size_t i = 0; i < COUNT_OF(keeping->threads); i++)
    if (keeping->threads[i].is_running)
      pthread_join(keeping->threads[i].thread, NULL);
  keeper_stop(node->keeper);
}

void shard_keeping_close(pslite_node *node) {
  struct transport *peers = atomic_load(&node->peers);
  if (peers)
    transport_close(peers);
  if (node->keeper)
    keeper_close(node->keeper);
}

/* The last callbacks of the links may have queued more for the server, which has stopped. */
void shard_keeping_stop_links(pslite_node *node) {
  struct transport *peers = atomic_load(&node->peers);
  if (!peers)
    return;
  transport_stop(peers);
  transport_stop(node->server);
}

void shard_keeping_destroy(pslite_node *node) {
  transport_destroy(atomic_load(&node->peers));
  keeper_destroy(node->keeper);
  free(node->shard_keeping);
}
