/* Encodes and checks a Roster, which is the list of all members of a job. */
#ifndef PSLITE_CONTROL_PROTOCOL_ROSTER_H
#define PSLITE_CONTROL_PROTOCOL_ROSTER_H

#include "cluster/shard_map.h"
#include "config/settings.h"
#include "control/protocol/codec.h"

/* Adds the map and the number of replicas to a roster, and returns it as a ToNode. Returns NULL
 * when out of memory. */
struct packet *roster_encode(Ctl__Roster *roster, const struct shard_map *map, int replicas);

static inline int roster_server_count(const Ctl__Roster *roster, const struct settings *settings) {
  return settings->server_count + (int)roster->added_ranks;
}

bool roster_member_is_valid(const Ctl__Member *member);

/* Returns PSLITE_PROTOCOL unless the scheduler comes first, and every rank has exactly one holder.
 */
pslite_status roster_check(const Ctl__Roster *roster, const struct settings *settings,
                           struct error *error);

#endif
