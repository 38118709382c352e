#include "control/scheduler/planner.h"

#include <stdlib.h>
#include <string.h>

static const struct follower no_follower = {.server = NO_SERVER};

static struct planner_server *owner_of(const struct planner *planner, uint32_t shard) {
  return &planner->servers[planner->map->servers[shard]];
}

/* Returns the shard's entry for `server`, or NULL. NO_SERVER finds an unused entry. */
static struct follower *find_entry(const struct planner *planner, uint32_t shard, uint32_t server) {
  struct follower *entries = planner->plan->followers[shard];
  return entries[0].server == server ? entries : entries[1].server == server ? entries + 1 : NULL;
}

static bool is_incomplete(const struct follower *entry) {
  return entry->server != NO_SERVER && !entry->is_complete;
}

static unsigned count_complete(const struct planner *planner, uint32_t shard) {
  const struct follower *entries = planner->plan->followers[shard];
  return (unsigned)entries[0].is_complete + entries[1].is_complete;
}

bool planner_init(struct planner *planner, uint32_t server_count, int replicas) {
  size_t shard_count = (size_t)server_count * SHARDS_PER_SERVER;
  *planner = (struct planner){
      .replicas = replicas,
      .map = shard_map_create(server_count),
      .plan = calloc(1, sizeof *planner->plan + shard_count * sizeof *planner->plan->followers),
      .targets = calloc(shard_count + 1, sizeof *planner->targets),
      .servers = calloc(server_count + 1, sizeof *planner->servers)};
  if (!planner->map || !planner->plan || !planner->targets || !planner->servers)
    return false;
  for (size_t shard = 0; shard < shard_count; shard++) {
    planner->plan->followers[shard][0] = planner->plan->followers[shard][1] = no_follower;
    planner->targets[shard] = NO_SERVER;
  }
  planner_count(planner);
  return true;
}

bool planner_grow(struct planner *planner, uint32_t server_count) {
  struct shard_map *old = planner->map;
  if (server_count <= old->server_count)
    return true;
  struct planner_server *servers = realloc(planner->servers, server_count * sizeof *servers);
  if (!servers)
    return false;
  planner->servers = servers;
  struct shard_map *map = shard_map_allocate(old->shard_count, server_count);
  if (!map)
    return false;
  memset(servers + old->server_count, 0, (server_count - old->server_count) * sizeof *servers);
  memcpy(map->servers, old->servers, old->shard_count * sizeof *map->servers);
  memcpy(map->ranks, old->ranks, old->server_count * sizeof *map->ranks);
  map->epoch = old->epoch;
  map->owner_count = old->owner_count;
  planner->map = map;
  free(old);
  return true;
}

void planner_free(struct planner *planner) {
  free(planner->map);
  free(planner->plan);
  free(planner->targets);
  free(planner->servers);
}

void planner_count(struct planner *planner) {
  shard_map_count(planner->map);
  for (uint32_t rank = 0; rank < planner->map->server_count; rank++) {
    struct planner_server *server = &planner->servers[rank];
    server->followed = server->unreplicated = 0;
    server->is_copying = server->is_giving = false;
  }
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    struct planner_server *owner = owner_of(planner, shard);
    owner->unreplicated += !count_complete(planner, shard);
    owner->is_giving |= planner->targets[shard] != NO_SERVER;
    for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
      const struct follower *entry = &planner->plan->followers[shard][i];
      owner->is_copying |= is_incomplete(entry);
      if (entry->server != NO_SERVER)
        planner->servers[entry->server].followed++;
    }
  }
}

static bool count_if(struct planner *planner, bool has_changed) {
  if (has_changed)
    planner_count(planner);
  return has_changed;
}

bool planner_is_moving(const struct planner *planner) {
  for (uint32_t rank = 0; rank < planner->map->server_count; rank++)
    if (planner->servers[rank].is_giving)
      return true;
  return false;
}

bool planner_holds_copy(const struct planner *planner, uint32_t server, uint32_t owner) {
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    if (planner->map->servers[shard] == owner &&
        (server == owner || find_entry(planner, shard, server)))
      return true;
  return false;
}

bool planner_holds_replica(const struct planner *planner, uint32_t server, uint32_t owner) {
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    const struct follower *entry = find_entry(planner, shard, server);
    if (planner->map->servers[shard] == owner && entry && entry->is_complete &&
        count_complete(planner, shard) == 1)
      return true;
  }
  return false;
}

/* ---- Choosing the server for each owner's replicas ---- */

static bool has_several_hosts(const struct planner *planner) {
  const struct planner_server *first = NULL;
  for (uint32_t rank = 0; rank < planner->map->server_count; rank++) {
    const struct planner_server *server = &planner->servers[rank];
    if (server->use == USE_ACTIVE && first && server->host != first->host)
      return true;
    if (server->use == USE_ACTIVE)
      first = server;
  }
  return false;
}

static bool may_follow(const struct planner *planner, uint32_t rank, uint32_t owner,
                       bool needs_other_host) {
  return rank != NO_SERVER && rank != owner && planner->servers[rank].use == USE_ACTIVE &&
         (!needs_other_host || planner->servers[rank].host != planner->servers[owner].host);
}

/* Starts each owner with the server that follows most of its shards, by a majority vote in one
 * pass. A shard votes for its newest follower, so a choice holds while it is carried out. */
static void find_present_replicas(struct planner *planner, bool needs_other_host) {
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    const struct follower *entries = planner->plan->followers[shard];
    uint32_t newest = entries[entries[1].since > entries[0].since].server;
    struct planner_server *owner = owner_of(planner, shard);
    if (!may_follow(planner, newest, planner->map->servers[shard], needs_other_host))
      continue;
    if (!owner->votes)
      owner->replica = newest;
    owner->votes = owner->replica == newest ? owner->votes + 1 : owner->votes - 1;
  }
}

/* Gives an owner the least loaded server that comes after it, if it has none or if that spreads the
 * replicas more evenly. Returns whether it has done so. */
static bool improve_replica(struct planner *planner, uint32_t owner, bool needs_other_host) {
  struct planner_server *servers = planner->servers;
  uint32_t count = planner->map->server_count, present = servers[owner].replica, best = present;
  uint32_t least = present == NO_SERVER ? UINT32_MAX : servers[present].load - 1;
  for (uint32_t distance = 1; distance < count && least; distance++) {
    uint32_t rank = (owner + distance) % count;
    if (servers[rank].load < least && may_follow(planner, rank, owner, needs_other_host)) {
      best = rank;
      least = servers[rank].load;
    }
  }
  if (best == present)
    return false;
  if (present != NO_SERVER)
    servers[present].load--;
  servers[best].load++;
  servers[owner].replica = best;
  return true;
}

static void choose_replicas(struct planner *planner) {
  struct planner_server *servers = planner->servers;
  uint32_t count = planner->map->server_count;
  for (uint32_t rank = 0; rank < count; rank++) {
    servers[rank].replica = NO_SERVER;
    servers[rank].votes = servers[rank].load = 0;
  }
  if (planner->replicas < 2)
    return;
  bool needs_other_host = has_several_hosts(planner);
  find_present_replicas(planner, needs_other_host);
  for (uint32_t rank = 0; rank < count; rank++)
    if (servers[rank].replica != NO_SERVER)
      servers[servers[rank].replica].load++;
  for (bool has_improved = true; has_improved;) {
    has_improved = false;
    for (uint32_t rank = 0; rank < count; rank++)
      if (servers[rank].use != USE_NONE && planner->map->ranks[rank].shard_count)
        has_improved |= improve_replica(planner, rank, needs_other_host);
  }
}

void planner_place_first_replicas(struct planner *planner) {
  choose_replicas(planner);
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    if (owner_of(planner, shard)->replica != NO_SERVER)
      planner->plan->followers[shard][0] =
          (struct follower){owner_of(planner, shard)->replica, true, planner->plan->version + 1};
  planner_count(planner);
}

/* ---- Removing followers ---- */

static unsigned rate_follower(const struct planner *planner, uint32_t shard, uint32_t rank) {
  const struct planner_server *owner = owner_of(planner, shard), *server = &planner->servers[rank];
  return 8U * (rank == owner->replica) + 4U * (server->use != USE_NONE) +
         2U * (server->use == USE_ACTIVE) + (server->host != owner->host);
}

static void remove_entry(struct planner *planner, uint32_t shard, struct follower *entry) {
  planner->servers[planner->map->servers[shard]].has_lost_follower |= entry->is_complete;
  *entry = no_follower;
}

/* A draining server keeps a replica until another server has one, unless there is no other. */
static bool tidy_shard(struct planner *planner, uint32_t shard) {
  struct follower *entries = planner->plan->followers[shard];
  const struct planner_server *owner = owner_of(planner, shard);
  bool has_changed = planner->replicas > 1 && count_complete(planner, shard) > 1;
  if (has_changed)
    remove_entry(planner, shard,
                 &entries[rate_follower(planner, shard, entries[0].server) >=
                          rate_follower(planner, shard, entries[1].server)]);
  for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
    if (entries[i].server != NO_SERVER &&
        (planner->replicas < 2 || (owner->replica == NO_SERVER && owner->use == USE_ACTIVE &&
                                   planner->servers[entries[i].server].use == USE_DRAINING))) {
      remove_entry(planner, shard, &entries[i]);
      has_changed = true;
    }
  }
  return has_changed;
}

bool planner_tidy(struct planner *planner) {
  choose_replicas(planner);
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    if (planner->targets[shard] == NO_SERVER)
      has_changed |= tidy_shard(planner, shard);
  return count_if(planner, has_changed);
}

/* ---- Adding followers ---- */

/* Returns false if the server follows the shard already, or if there is no room. */
static bool add_follower(struct planner *planner, uint32_t shard, uint32_t rank) {
  struct follower *unused = find_entry(planner, shard, NO_SERVER);
  if (!unused || find_entry(planner, shard, rank))
    return false;
  *unused = (struct follower){rank, false, planner->plan->version + 1};
  return true;
}

static bool add_replicas(struct planner *planner, bool only_missing) {
  bool has_added = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    const struct planner_server *owner = owner_of(planner, shard);
    if (owner->replica != NO_SERVER && !owner->is_paused && !owner->is_copying &&
        !owner->is_giving && !(only_missing && count_complete(planner, shard)))
      has_added |= add_follower(planner, shard, owner->replica);
  }
  return has_added;
}

/* The shards that do not divide evenly go first to the servers that then need not give any, and
 * next to those that then give one less. Returns false if no server is active. */
static bool find_surpluses(struct planner *planner) {
  struct planner_server *servers = planner->servers;
  uint32_t count = planner->map->server_count, active = 0, shards = 0;
  for (uint32_t rank = 0; rank < count; rank++) {
    servers[rank].surplus =
        servers[rank].use == USE_NONE ? 0 : planner->map->ranks[rank].shard_count;
    shards += (uint32_t)servers[rank].surplus;
    active += servers[rank].use == USE_ACTIVE;
  }
  if (!active)
    return false;
  uint32_t share = shards / active, left = shards % active;
  for (int turn = 0; turn < 3; turn++) {
    for (uint32_t rank = 0; rank < count; rank++) {
      uint32_t owned = planner->map->ranks[rank].shard_count;
      if (servers[rank].use != USE_ACTIVE || turn != (owned <= share ? 2 : owned > share + 1))
        continue;
      servers[rank].surplus -= share + (left > 0);
      left -= left > 0;
    }
  }
  return true;
}

/* Returns false unless the shard's owner has one too many, and `rank` one too few. */
static bool set_target(struct planner *planner, uint32_t shard, uint32_t rank) {
  struct planner_server *owner = owner_of(planner, shard);
  if (owner->surplus <= 0 || owner->is_paused || planner->targets[shard] != NO_SERVER ||
      rank >= planner->map->server_count || planner->servers[rank].surplus >= 0 ||
      (!add_follower(planner, shard, rank) && !find_entry(planner, shard, rank)))
    return false;
  planner->targets[shard] = rank;
  owner->surplus--;
  planner->servers[rank].surplus++;
  return true;
}

/* The shards that need no copy go first. Taking the others in order keeps the map's runs long. */
static bool begin_move(struct planner *planner) {
  if (!find_surpluses(planner))
    return false;
  bool has_begun = false;
  for (uint32_t shard = planner->map->shard_count; shard--;)
    for (size_t i = 0; i < MAX_FOLLOWERS; i++)
      has_begun |= set_target(planner, shard, planner->plan->followers[shard][i].server);
  for (uint32_t shard = planner->map->shard_count, taker = 0; shard--;) {
    while (taker < planner->map->server_count && planner->servers[taker].surplus >= 0)
      taker++;
    has_begun |= set_target(planner, shard, taker);
  }
  return has_begun;
}

bool planner_advance(struct planner *planner) {
  choose_replicas(planner);
  bool is_busy = false;
  for (uint32_t rank = 0; rank < planner->map->server_count; rank++)
    is_busy |= planner->servers[rank].is_copying || planner->servers[rank].is_giving;
  return count_if(planner, add_replicas(planner, true) ||
                               (!is_busy && (begin_move(planner) || add_replicas(planner, false))));
}

/* ---- What happens to the servers ---- */

/* Returns the follower to which `owner` is copying the shard for plan `version` or an earlier one,
 * or NULL. */
static struct follower *find_copy(const struct planner *planner, uint32_t shard, uint32_t owner,
                                  uint64_t version) {
  for (size_t i = 0; i < MAX_FOLLOWERS && planner->map->servers[shard] == owner; i++) {
    struct follower *entry = &planner->plan->followers[shard][i];
    if (is_incomplete(entry) && entry->since <= version)
      return entry;
  }
  return NULL;
}

bool planner_is_asked(const struct planner *planner, uint32_t owner, uint64_t version) {
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    if (find_copy(planner, shard, owner, version))
      return true;
  return false;
}

bool planner_set_copied(struct planner *planner, uint32_t owner, uint64_t version) {
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    for (struct follower *entry; (entry = find_copy(planner, shard, owner, version));)
      has_changed = entry->is_complete = true;
  return count_if(planner, has_changed);
}

static bool drop_entries(struct planner *planner, uint32_t shard, uint32_t follower,
                         uint64_t version) {
  bool has_dropped = false;
  for (size_t i = 0; i < MAX_FOLLOWERS; i++) {
    struct follower *entry = &planner->plan->followers[shard][i];
    if (entry->server == NO_SERVER || entry->since > version ||
        (follower != ANY_SERVER && entry->server != follower))
      continue;
    if (planner->targets[shard] == entry->server)
      planner->targets[shard] = NO_SERVER;
    remove_entry(planner, shard, entry);
    has_dropped = true;
  }
  return has_dropped;
}

bool planner_drop(struct planner *planner, uint32_t owner, uint32_t follower, uint64_t version) {
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    if (planner->map->servers[shard] == owner)
      has_changed |= drop_entries(planner, shard, follower, version);
  return count_if(planner, has_changed);
}

bool planner_drop_incomplete(struct planner *planner, uint32_t owner, uint64_t version) {
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++)
    for (struct follower *entry; (entry = find_copy(planner, shard, owner, version));)
      has_changed |= drop_entries(planner, shard, entry->server, version);
  return count_if(planner, has_changed);
}

bool planner_withdraw(struct planner *planner, uint32_t owner) {
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    if (owner != ANY_SERVER && planner->map->servers[shard] != owner)
      continue;
    has_changed |= planner->targets[shard] != NO_SERVER;
    planner->targets[shard] = NO_SERVER;
    bool lacks_replica = planner->replicas > 1 && !count_complete(planner, shard);
    for (size_t i = 0; i < MAX_FOLLOWERS && !lacks_replica; i++) {
      const struct follower *entry = &planner->plan->followers[shard][i];
      if (is_incomplete(entry))
        has_changed |= drop_entries(planner, shard, entry->server, UINT64_MAX);
    }
  }
  return count_if(planner, has_changed);
}

static void change_owner(struct shard_map *map, uint32_t shard, uint32_t rank, uint64_t epoch) {
  map->epoch = map->ranks[map->servers[shard]].oldest_epoch = epoch;
  map->servers[shard] = rank;
}

/* All copies of a sealed shard are the same, so the old owner is a complete follower. */
void planner_hand_over(struct planner *planner, uint64_t epoch) {
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    uint32_t target = planner->targets[shard];
    if (target == NO_SERVER)
      continue;
    *find_entry(planner, shard, target) =
        (struct follower){planner->map->servers[shard], true, planner->plan->version + 1};
    change_owner(planner->map, shard, target, epoch);
    planner->targets[shard] = NO_SERVER;
  }
  planner_count(planner);
}

static uint32_t find_heir(const struct planner *planner, uint32_t shard) {
  const struct follower *entries = planner->plan->followers[shard];
  if (count_complete(planner, shard) < 2)
    return entries[0].is_complete   ? entries[0].server
           : entries[1].is_complete ? entries[1].server
                                    : NO_SERVER;
  return entries[rate_follower(planner, shard, entries[1].server) >
                 rate_follower(planner, shard, entries[0].server)]
      .server;
}

/* Two followers of a lost owner may differ in its last changes, so only the heir keeps the shard.
 */
bool planner_remove_server(struct planner *planner, uint32_t rank, uint64_t epoch) {
  planner->servers[rank].use = USE_NONE;
  choose_replicas(planner);
  bool has_changed = false;
  for (uint32_t shard = 0; shard < planner->map->shard_count; shard++) {
    bool is_owner = planner->map->servers[shard] == rank;
    uint32_t heir = is_owner ? find_heir(planner, shard) : NO_SERVER;
    if (heir != NO_SERVER)
      change_owner(planner->map, shard, heir, epoch);
    has_changed |= drop_entries(planner, shard, is_owner ? ANY_SERVER : rank, UINT64_MAX);
  }
  if (count_if(planner, has_changed))
    (void)planner_withdraw(planner, ANY_SERVER);
  return has_changed;
}
