/* Tells the servers that this worker has given up an operation, so that nobody waits for it. */
#include "collective/worker.h"
#include "pslite/compose.h"

#include <stdlib.h>
#include <string.h>

struct notice {
  pslite_group *group;
  int server;
  uint64_t key, tag;
  int32_t command;
  size_t size;
  char reason[];
};

static void send_notice(struct notice *notice);

/* The other workers would wait for ever, unless they learn that this one is lost. */
static void resign(const pslite_group *group) {
  pslite_resign(group->node,
                "there was no memory to tell the other workers that a call had failed");
}

static bool is_alive(const struct notice *notice) {
  pslite_peer_info server = {.struct_size = sizeof server};
  return pslite_get_peer(notice->group->node, PSLITE_SERVER, notice->server, &server) ==
             PSLITE_OK &&
         server.state == PSLITE_PEER_STATE_ALIVE;
}

/* A link that breaks takes the notice with it. It is then made again, or its server is lost. A
 * server with too many of this worker's requests has room again once the others catch up. A
 * replacement that has come already may have missed the failure. */
static void notice_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct notice *notice = context;
  pslite_fate fate = PSLITE_FATE_HANDLED;
  (void)pslite_get_fate(ticket, notice->server, &fate);
  if (status == PSLITE_NO_MEMORY)
    resign(notice->group);
  if (fate != PSLITE_FATE_HANDLED && (status == PSLITE_LINK_BROKEN || status == PSLITE_LIMIT ||
                                      (status == PSLITE_PEER_LOST && is_alive(notice))))
    send_notice(notice);
  else
    free(notice);
}

static void send_notice(struct notice *notice) {
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &notice->key,
                              .key_count = 1,
                              .values = notice->reason,
                              .values_size = notice->size,
                              .command = notice->command,
                              .tag = notice->tag,
                              .callback = notice_ended,
                              .context = notice};
  pslite_status status = pslite_push(notice->group->by_piece, &transfer, NULL);
  if (status == PSLITE_NO_MEMORY)
    resign(notice->group);
  if (status != PSLITE_OK)
    free(notice);
}

/* NULL if there is no memory. */
static struct notice *make_notice(pslite_group *group, int server,
                                  const struct failed_operation *failed, bool and_earlier) {
  const char *message = failed->failure.message ? failed->failure.message : "";
  size_t size = 1 + strlen(message);
  struct notice *notice = malloc(sizeof *notice + size);
  if (!notice) {
    resign(group);
    return NULL;
  }
  union piece_command terms = {0};
  terms.kind = failed->is_round ? KIND_ROUND_ABORT : KIND_ABORT;
  terms.and_earlier = and_earlier;
  uint64_t key = piece_key(failed->id, 0);
  int first = piece_server(key, group->server_count);
  *notice = (struct notice){
      .group = group,
      .server = server,
      .key = key + (uint64_t)((server + group->server_count - first) % group->server_count),
      .tag = failed->id,
      .command = terms.command,
      .size = size};
  notice->reason[0] = (char)failed->failure.status;
  memcpy(notice->reason + 1, message, size - 1);
  return notice;
}

void operation_abort(const struct operation *operation) {
  pslite_group *group = operation->group;
  const struct failed_operation failed = {operation->id, operation->is_round, operation->failure};
  pthread_mutex_lock(&group->lock);
  struct failed_operation *latest = &group->latest_failed[failed.is_round];
  if (failed.id >= latest->id) {
    failure_clear(&latest->failure);
    *latest = (struct failed_operation){failed.id, failed.is_round, {0}};
    failure_record(&latest->failure, failure_report(&failed.failure, &thread_error),
                   pslite_last_error());
  }
  pthread_mutex_unlock(&group->lock);
  for (int server = 0; server < group->server_count; server++) {
    struct notice *notice = make_notice(group, server, &failed, false);
    if (notice)
      send_notice(notice);
  }
}

void group_hear_of_server(void *context, int rank, pslite_peer_state state) {
  pslite_group *group = context;
  for (size_t i = 0; state == PSLITE_PEER_STATE_ALIVE && i < COUNT_OF(group->latest_failed); i++) {
    const struct failed_operation *latest = &group->latest_failed[i];
    pthread_mutex_lock(&group->lock);
    struct notice *notice =
        latest->failure.status != PSLITE_OK ? make_notice(group, rank, latest, true) : NULL;
    pthread_mutex_unlock(&group->lock);
    if (notice)
      send_notice(notice);
  }
}
