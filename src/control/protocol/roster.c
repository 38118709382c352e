#include "control/protocol/roster.h"

#include "control/protocol/shard_messages.h"

#include "base/text.h"
#include "net/net.h"

#include <stdlib.h>
#include <string.h>

bool roster_member_is_valid(const Ctl__Member *member) {
  return text_is_word(member->host, HOST_CAPACITY) &&
         text_is_word(member->machine, sizeof(struct machine_id)) &&
         strlen(member->addresses) <= CONTROL_MAX_ADDRESSES;
}

/* `is_held` has an entry for each rank of the role. Returns false if the rank cannot be taken. */
static bool take_rank(bool *is_held, int count, int rank, int *taken) {
  if (rank < 0)
    return true;
  if (rank >= count || is_held[rank])
    return false;
  is_held[rank] = true;
  ++*taken;
  return true;
}

struct packet *roster_encode(Ctl__Roster *roster, const struct shard_map *map, int replicas) {
  roster->has_replicas = replicas > 1;
  roster->map = map->epoch ? shard_messages_write_map(map) : NULL;
  struct packet *packet =
      map->epoch && !roster->map ? NULL : codec_encode(TO_NODE(ROSTER, roster, roster));
  free(roster->map);
  return packet;
}

pslite_status roster_check(const Ctl__Roster *roster, const struct settings *settings,
                           struct error *error) {
  if (roster->added_ranks > (uint32_t)(MAX_RANKS - settings->server_count))
    return FAIL(error, PSLITE_PROTOCOL, "the list of the job's nodes has too many servers");
  int servers = roster_server_count(roster, settings), workers = settings->worker_count, taken = 0;
  bool *is_held = calloc((size_t)servers + (size_t)workers + 1, sizeof *is_held);
  if (!is_held)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a list of %zu nodes", roster->n_members);
  bool is_valid = roster->n_members && *roster->members[0]->host;
  for (size_t index = 0; is_valid && index < roster->n_members; index++) {
    const Ctl__Member *member = roster->members[index];
    bool is_scheduler = member->server_rank < 0 && member->worker_rank < 0;
    is_valid = roster_member_is_valid(member) && is_scheduler == (index == 0) &&
               take_rank(is_held, servers, member->server_rank, &taken) &&
               take_rank(is_held + servers, workers, member->worker_rank, &taken);
  }
  free(is_held);
  return is_valid && taken == servers + workers
             ? PSLITE_OK
             : FAIL(error, PSLITE_PROTOCOL, "the list of the job's nodes is malformed");
}
