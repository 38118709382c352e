#include "collective/worker_abort.h"

#include <stdlib.h>
#include <string.h>

/* One abort request to one server. It frees itself when it has ended. */
struct abort_message {
  pslite_group *group;
  int server;
  uint64_t key, tag;
  int32_t command;
  size_t size;
  char values[];
};

static void send_abort(struct abort_message *message);

static bool is_alive(const struct abort_message *message) {
  struct cluster *cluster = message->group->node->cluster;
  return cluster_member(cluster, PSLITE_SERVER, message->server).state == MEMBER_ALIVE;
}

/* An abort that the server has not handled is sent again in three cases:
 * - The link broke. It will be made again, or the server will be declared lost.
 * - The server held too many of this worker's requests. It has room once the others catch up.
 * - The server was lost, and its replacement has already joined and may have missed the failure. */
static void abort_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct abort_message *message = context;
  pslite_fate fate = PSLITE_FATE_HANDLED;
  (void)pslite_get_fate(ticket, message->server, &fate);
  if (status == PSLITE_NO_MEMORY)
    resign_for_lack_of_memory(message->group->node);
  if (fate != PSLITE_FATE_HANDLED && (status == PSLITE_LINK_BROKEN || status == PSLITE_LIMIT ||
                                      (status == PSLITE_PEER_LOST && is_alive(message))))
    send_abort(message);
  else
    free(message);
}

static void send_abort(struct abort_message *message) {
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &message->key,
                              .key_count = 1,
                              .values = message->values,
                              .values_size = message->size,
                              .command = message->command,
                              .tag = message->tag,
                              .callback = abort_ended,
                              .context = message};
  pslite_status status = pslite_push(message->group->by_rank, &transfer, NULL);
  if (status == PSLITE_NO_MEMORY)
    resign_for_lack_of_memory(message->group->node);
  if (status != PSLITE_OK)
    free(message);
}

/* A round ignores `kind`, because a server has only one round open. If there is no memory, this
 * makes the node resign and returns NULL. */
static struct abort_message *create_abort(pslite_group *group, int server,
                                          const struct failed_operation *failed,
                                          enum request_kind kind) {
  const char *text = failure_message(&failed->failure);
  size_t size = 1 + strlen(text);
  struct abort_message *message = malloc(sizeof *message + size);
  if (!message) {
    resign_for_lack_of_memory(group->node);
    return NULL;
  }
  *message = (struct abort_message){.group = group,
                                    .server = server,
                                    .key = piece_key(failed->id, (uint64_t)server),
                                    .tag = failed->id,
                                    .command = failed->is_round ? KIND_ROUND_ABORT : (int32_t)kind,
                                    .size = size};
  message->values[0] = (char)failed->failure.status;
  memcpy(message->values + 1, text, size - 1);
  return message;
}

void abort_on_servers(pslite_group *group, const struct failed_operation *failed) {
  pthread_mutex_lock(&group->lock);
  struct failed_operation *latest = &group->latest_failed[failed->is_round];
  if (failed->id >= latest->id) {
    failure_clear(&latest->failure);
    *latest = (struct failed_operation){failed->id, failed->is_round, {0}};
    failure_record(&latest->failure, failed->failure.status, failure_message(&failed->failure));
  }
  pthread_mutex_unlock(&group->lock);
  const struct shard_map *map = cluster_shard_map(group->node->cluster);
  int count = group->keeps_servers ? group->server_count : (int)map->server_count;
  for (int server = 0; server < count; server++) {
    if (!group->keeps_servers && !map->ranks[server].shard_count)
      continue;
    struct abort_message *message = create_abort(group, server, failed, KIND_ABORT);
    if (message)
      send_abort(message);
  }
}

void abort_on_replacement(pslite_group *group, int rank) {
  for (size_t i = 0; i < COUNT_OF(group->latest_failed); i++) {
    const struct failed_operation *latest = &group->latest_failed[i];
    pthread_mutex_lock(&group->lock);
    struct abort_message *message = latest->failure.status != PSLITE_OK
                                        ? create_abort(group, rank, latest, KIND_ABORT_UP_TO)
                                        : NULL;
    pthread_mutex_unlock(&group->lock);
    if (message)
      send_abort(message);
  }
}
