#include "cluster/cluster.h"

#include "base/text.h"
#include "net/local.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* One rank. A link can report on a replacement before the scheduler has announced it, so losses and
 * finishes are kept as bounds on the incarnation, which hold for later holders too. */
struct record {
  struct member member;
  uint64_t gone_below;     /* every holder with a lower incarnation is gone */
  uint64_t finished_below; /* the holder whose incarnation is one less has finished */
  char *loss;              /* the message of the latest loss, or NULL */
  bool is_loss_unnoticed;
  bool is_missing; /* it is counted in `missing_workers` */
  struct server_addresses *addresses;
  int other_rank; /* of a joint node, in its other role; otherwise -1 */
};

/* The ranks of one role. The array moves when it grows. */
struct role_records {
  struct record *by_rank;
  size_t capacity;
  atomic_int count; /* is read without the lock */
};

enum { ROLE_COUNT = 4 };

struct cluster {
  const struct hosts *hosts;
  struct cluster_observer observer;
  struct machine_id machine;
  struct shard_map *_Atomic shard_map;
  int replicas;
  atomic_bool has_left;
  bool is_only_server; /* this node has no other role */

  pthread_mutex_t lock; /* guards the rest */
  uint64_t epoch, worker_epoch, loss_epoch;
  int missing_workers; /* those that are gone or have finished */
  /* `worker_epoch`, or UINT64_MAX while a worker is missing. It is read without the lock. */
  _Atomic uint64_t epoch_with_all_workers;
  unsigned most_threads;
  bool has_job_finished;
  bool is_scheduler_absent;
  struct role_records roles[ROLE_COUNT]; /* by the position of the role's bit */
};

/* The caller holds the lock. */
static struct record *record_of(struct cluster *cluster, unsigned role, int rank) {
  return &cluster->roles[__builtin_ctz(role)].by_rank[rank];
}

static pslite_status grow(struct cluster *cluster, unsigned role, int count, struct error *error) {
  struct role_records *records = &cluster->roles[__builtin_ctz(role)];
  if ((size_t)count > records->capacity) {
    size_t capacity = max_size((size_t)count, 2 * records->capacity);
    struct record *by_rank = realloc(records->by_rank, capacity * sizeof *by_rank);
    if (!by_rank)
      return FAIL(error, PSLITE_NO_MEMORY, "no memory for a list of %d %ss", count,
                  role_name(role));
    records->by_rank = by_rank;
    records->capacity = capacity;
  }
  enum member_state state = role == PSLITE_GUEST ? MEMBER_DEPARTED : MEMBER_ALIVE;
  for (int rank = records->count; rank < count; rank++)
    records->by_rank[rank] = (struct record){.member = {.role = role, .rank = rank, .state = state},
                                             .gone_below = state != MEMBER_ALIVE,
                                             .other_rank = -1};
  if (count > records->count)
    records->count = count;
  return PSLITE_OK;
}

pslite_status cluster_grow(struct cluster *cluster, unsigned role, int count, struct error *error) {
  pthread_mutex_lock(&cluster->lock);
  pslite_status status = grow(cluster, role, count, error);
  pthread_mutex_unlock(&cluster->lock);
  return status;
}

pslite_status cluster_set_counts(struct cluster *cluster, int server_count, int worker_count,
                                 struct error *error) {
  free(cluster->shard_map);
  cluster->shard_map = shard_map_create((uint32_t)server_count);
  if (!cluster->shard_map)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the map of %d servers", server_count);
  pslite_status status = cluster_grow(cluster, PSLITE_SERVER, server_count, error);
  return status == PSLITE_OK ? cluster_grow(cluster, PSLITE_WORKER, worker_count, error) : status;
}

pslite_status cluster_create(const struct settings *settings, const struct hosts *hosts,
                             struct cluster_observer observer, struct cluster **created,
                             struct error *error) {
  struct cluster *cluster = calloc(1, sizeof *cluster);
  if (!cluster)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the list of the job's nodes");
  cluster->hosts = hosts;
  cluster->replicas = 1;
  cluster->is_only_server = settings->roles == PSLITE_SERVER;
  cluster->observer = observer;
  cluster->machine = net_machine_id();
  pthread_mutex_init(&cluster->lock, NULL);
  pslite_status status = cluster_grow(cluster, PSLITE_SCHEDULER, 1, error);
  if (status == PSLITE_OK)
    status = cluster_set_counts(cluster, settings->server_count, settings->worker_count, error);
  if (status == PSLITE_OK)
    *created = cluster;
  else
    cluster_destroy(cluster);
  return status;
}

void cluster_destroy(struct cluster *cluster) {
  if (!cluster)
    return;
  for (struct role_records *role = cluster->roles; role < cluster->roles + ROLE_COUNT; role++) {
    for (int rank = 0; rank < role->count; rank++) {
      free(role->by_rank[rank].loss);
      free(role->by_rank[rank].addresses);
    }
    free(role->by_rank);
  }
  pthread_mutex_destroy(&cluster->lock);
  for (struct shard_map *map = cluster->shard_map, *earlier; map; map = earlier) {
    earlier = map->earlier;
    free(map);
  }
  free(cluster);
}

/* ---- Reading ---- */

int cluster_count(const struct cluster *cluster, unsigned role) {
  bool is_one_role = role && role <= PSLITE_GUEST && !(role & (role - 1));
  return is_one_role ? cluster->roles[__builtin_ctz(role)].count : 0;
}

/* Counts the present guests whose numbers are from `least` to `most`. */
static int count_guests(struct cluster *cluster, uint32_t least, uint32_t most) {
  int count = 0;
  pthread_mutex_lock(&cluster->lock);
  for (int slot = 0; slot < cluster_count(cluster, PSLITE_GUEST); slot++) {
    const struct member *guest = &record_of(cluster, PSLITE_GUEST, slot)->member;
    count +=
        guest->state == MEMBER_ALIVE && guest->incarnation >= least && guest->incarnation <= most;
  }
  pthread_mutex_unlock(&cluster->lock);
  return count;
}

int cluster_count_guests(struct cluster *cluster) {
  return count_guests(cluster, 0, UINT32_MAX);
}

bool cluster_has_guest(struct cluster *cluster, int number) {
  return count_guests(cluster, (uint32_t)number, (uint32_t)number) > 0;
}

uint64_t cluster_epoch(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  uint64_t epoch = cluster->epoch;
  pthread_mutex_unlock(&cluster->lock);
  return epoch;
}

uint64_t cluster_loss_epoch(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  uint64_t epoch = cluster->loss_epoch;
  pthread_mutex_unlock(&cluster->lock);
  return epoch;
}

struct worker_summary cluster_summarize_workers(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  struct worker_summary summary = {cluster->worker_epoch, -1, -1};
  for (int rank = cluster_count(cluster, PSLITE_WORKER) - 1; rank >= 0; rank--) {
    const struct member *member = &record_of(cluster, PSLITE_WORKER, rank)->member;
    if (member_counts_as_gone(member) && member->reported_state != MEMBER_DEPARTED)
      summary.lost = rank;
    else if (member_counts_as_gone(member) || member->has_finished)
      summary.finished = rank;
  }
  pthread_mutex_unlock(&cluster->lock);
  return summary;
}

bool cluster_has_all_workers(struct cluster *cluster, uint64_t epoch) {
  return atomic_load(&cluster->epoch_with_all_workers) == epoch;
}

int cluster_replicas(const struct cluster *cluster) {
  return cluster->replicas;
}

const struct shard_map *cluster_shard_map(const struct cluster *cluster) {
  return cluster->shard_map;
}

struct member cluster_member(struct cluster *cluster, unsigned role, int rank) {
  pthread_mutex_lock(&cluster->lock);
  struct member member = record_of(cluster, role, rank)->member;
  pthread_mutex_unlock(&cluster->lock);
  return member;
}

int cluster_server_of_worker(struct cluster *cluster, int worker) {
  pthread_mutex_lock(&cluster->lock);
  int rank = record_of(cluster, PSLITE_WORKER, worker)->other_rank;
  pthread_mutex_unlock(&cluster->lock);
  return rank;
}

struct member_name cluster_member_name(struct cluster *cluster, unsigned role, int rank) {
  struct member_name name;
  struct member member = cluster_member(cluster, role, rank);
  (void)snprintf(name.text, sizeof name.text, "%s %d at %s", role_name(role),
                 role == PSLITE_GUEST ? (int)member.incarnation : rank, member.host);
  return name;
}

bool cluster_is_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation) {
  pthread_mutex_lock(&cluster->lock);
  bool is_gone = incarnation < record_of(cluster, role, rank)->gone_below;
  pthread_mutex_unlock(&cluster->lock);
  return is_gone;
}

bool cluster_has_left(const struct cluster *cluster) {
  return cluster->has_left;
}

bool cluster_has_scheduler(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  bool has_one = !cluster->is_scheduler_absent &&
                 record_of(cluster, PSLITE_SCHEDULER, 0)->member.state == MEMBER_ALIVE;
  pthread_mutex_unlock(&cluster->lock);
  return has_one;
}

bool cluster_has_finished(struct cluster *cluster, int worker, uint32_t incarnation) {
  pthread_mutex_lock(&cluster->lock);
  uint64_t finished_below = record_of(cluster, PSLITE_WORKER, worker)->finished_below;
  pthread_mutex_unlock(&cluster->lock);
  return finished_below == (uint64_t)incarnation + 1;
}

static pslite_status explain_loss(const struct record *record, struct error *error) {
  if (record->loss)
    return FAIL(error, PSLITE_PEER_LOST, "%s", record->loss);
  return FAIL(error, PSLITE_PEER_LOST, "%s %d was lost", role_name(record->member.role),
              record->member.rank);
}

pslite_status cluster_explain_loss(struct cluster *cluster, unsigned role, int rank,
                                   struct error *error) {
  pthread_mutex_lock(&cluster->lock);
  pslite_status status = explain_loss(record_of(cluster, role, rank), error);
  if (cluster->has_job_finished)
    status = PSLITE_FINISHED;
  pthread_mutex_unlock(&cluster->lock);
  return status;
}

pslite_status cluster_check(struct cluster *cluster, unsigned roles, struct error *error) {
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&cluster->lock);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1) {
    for (int rank = 0; rank < cluster_count(cluster, role & roles) && status == PSLITE_OK; rank++) {
      const struct record *record = record_of(cluster, role, rank);
      if (record->member.state == MEMBER_LOST && !record->is_loss_unnoticed &&
          !record->member.awaits_verdict)
        status = explain_loss(record, error);
    }
  }
  pthread_mutex_unlock(&cluster->lock);
  return status;
}

unsigned cluster_most_threads(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  unsigned threads = cluster->most_threads;
  pthread_mutex_unlock(&cluster->lock);
  return threads;
}

unsigned cluster_lane_count(struct cluster *cluster, int server) {
  pthread_mutex_lock(&cluster->lock);
  const struct record *record = record_of(cluster, PSLITE_SERVER, server);
  unsigned count = record->addresses ? addresses_lane_count(record->addresses) : 0;
  pthread_mutex_unlock(&cluster->lock);
  return count;
}

bool cluster_find_address(struct cluster *cluster, int server, const struct van_ops *van,
                          unsigned lane, struct van_address *address) {
  pthread_mutex_lock(&cluster->lock);
  const struct record *record = record_of(cluster, PSLITE_SERVER, server);
  const struct van_address *found =
      record->addresses ? addresses_find(record->addresses, van, lane) : NULL;
  if (found)
    *address = *found;
  pthread_mutex_unlock(&cluster->lock);
  return found != NULL;
}

/* ---- Writing. Both members of a joint node change before the observer hears of either, because
 * cluster_has_all_workers does not wait for the lock. ---- */

/* Call this after each change of a member, before the observer hears of it. */
static void count_worker(struct cluster *cluster, struct record *record) {
  const struct member *member = &record->member;
  if (member->role != PSLITE_WORKER)
    return;
  bool is_missing = member_counts_as_gone(member) || member->has_finished;
  cluster->missing_workers += is_missing - record->is_missing;
  record->is_missing = is_missing;
  if (member->joined_in > cluster->worker_epoch)
    cluster->worker_epoch = member->joined_in;
  atomic_store(&cluster->epoch_with_all_workers,
               cluster->missing_workers ? UINT64_MAX : cluster->worker_epoch);
}

static void announce(struct cluster *cluster, const struct record *record,
                     enum member_change change) {
  if (cluster->observer.changed)
    cluster->observer.changed(cluster->observer.context, &record->member, change);
}

static void set_finished(struct cluster *cluster, struct record *record, uint64_t finished_below) {
  struct member *member = &record->member;
  if (finished_below > record->finished_below)
    record->finished_below = finished_below;
  if (member->has_finished || record->finished_below != (uint64_t)member->incarnation + 1)
    return;
  member->has_finished = true;
  count_worker(cluster, record);
  announce(cluster, record, CHANGE_FINISHED);
}

static bool is_new_holder(const struct record *record, uint32_t incarnation) {
  return !record->member.host[0] || incarnation > record->member.incarnation;
}

/* Whether the job may go on without a member that a link has given up. */
static bool may_be_spared(const struct cluster *cluster, const struct member *member) {
  if (member->role == PSLITE_WORKER)
    return cluster->replicas > 1;
  return member->role == PSLITE_SERVER && (cluster->replicas > 1 || cluster->is_only_server ||
                                           !shard_map_owned(cluster->shard_map, member->rank));
}

/* Returns whether the observer must hear of a new holder. */
static bool take_rank(struct cluster *cluster, struct record *record, struct member holder) {
  bool is_replacement = record->member.host[0] || holder.is_added;
  holder.role = record->member.role;
  holder.rank = record->member.rank;
  if (holder.incarnation < record->gone_below)
    holder.state = record->member.state;
  else if (holder.role != PSLITE_SCHEDULER)
    record->gone_below = holder.incarnation;
  holder.awaits_verdict = holder.state != MEMBER_ALIVE && may_be_spared(cluster, &holder);
  record->member = holder;
  count_worker(cluster, record);
  record->is_loss_unnoticed = false;
  if (holder.joined_in > cluster->epoch)
    cluster->epoch = holder.joined_in;
  if ((holder.role == PSLITE_WORKER || holder.lacks_values) &&
      holder.joined_in > cluster->loss_epoch)
    cluster->loss_epoch = holder.joined_in;
  if (holder.threads > cluster->most_threads)
    cluster->most_threads = holder.threads;
  return is_replacement && holder.state == MEMBER_ALIVE;
}

static struct member describe_holder(const struct cluster *cluster, const struct node_info *node) {
  struct member holder = {.incarnation = node->incarnation,
                          .joined_in = node->joined_in,
                          .is_added = node->is_added,
                          .lacks_values = node->lacks_values,
                          .is_on_this_machine = strcmp(node->machine, cluster->machine.text) == 0,
                          .host_id = node->host_id,
                          .threads = node->threads};
  const struct hosts *own = cluster->hosts;
  (void)snprintf(holder.host, sizeof holder.host, "%s", node->host);
  net_take_scope(holder.host, strchr(own->advertised, '%') ? own->advertised : own->scheduler);
  return holder;
}

/* Takes `*addresses` over if it needs them. */
static void set_node(struct cluster *cluster, const struct node_info *node, struct member holder,
                     struct server_addresses **addresses) {
  struct record *server =
      node->roles & PSLITE_SERVER ? record_of(cluster, PSLITE_SERVER, node->server_rank) : NULL;
  struct record *worker =
      node->roles & PSLITE_WORKER ? record_of(cluster, PSLITE_WORKER, node->worker_rank) : NULL;
  bool is_server_replaced = false, is_worker_replaced = false;
  if (node->roles == PSLITE_SCHEDULER)
    (void)take_rank(cluster, record_of(cluster, PSLITE_SCHEDULER, 0), holder);
  if (server && is_new_holder(server, node->incarnation)) {
    is_server_replaced = take_rank(cluster, server, holder);
    server->other_rank = worker ? node->worker_rank : -1;
    free(server->addresses);
    server->addresses = *addresses;
    *addresses = NULL;
  }
  if (worker && is_new_holder(worker, node->incarnation)) {
    is_worker_replaced = take_rank(cluster, worker, holder);
    worker->other_rank = server ? node->server_rank : -1;
  }
  if (is_server_replaced)
    announce(cluster, server,
             holder.is_added && !holder.lacks_values ? CHANGE_JOINED : CHANGE_REPLACED);
  if (is_worker_replaced)
    announce(cluster, worker, CHANGE_REPLACED);
  if (worker)
    set_finished(cluster, worker, node->finished ? (uint64_t)node->incarnation + 1 : 0);
}

pslite_status cluster_set_node(struct cluster *cluster, const struct node_info *node,
                               struct error *error) {
  struct member holder = describe_holder(cluster, node);
  struct server_addresses *addresses = NULL;
  if ((node->roles & PSLITE_SERVER) && node->addresses[0]) {
    pslite_status status = addresses_parse(node->addresses, holder.host, &addresses, error);
    if (status != PSLITE_OK)
      return status;
  }
  pthread_mutex_lock(&cluster->lock);
  pslite_status status =
      grow(cluster, PSLITE_SERVER, node_info_rank(node, PSLITE_SERVER) + 1, error);
  if (status == PSLITE_OK)
    set_node(cluster, node, holder, &addresses);
  pthread_mutex_unlock(&cluster->lock);
  free(addresses);
  return status;
}

static void set_loss(struct record *record, enum member_state state, const char *message) {
  record->member.state = state;
  free(record->loss);
  record->loss = message ? strdup(message) : NULL;
  record->is_loss_unnoticed = !message;
}

/* Returns whether that was news. */
static bool set_gone(struct cluster *cluster, struct record *record, uint32_t incarnation,
                     enum member_state state, const char *message) {
  if (incarnation < record->gone_below)
    return false;
  record->gone_below = (uint64_t)incarnation + 1;
  set_loss(record, state, message);
  count_worker(cluster, record);
  return true;
}

static void announce_gone(struct cluster *cluster, const struct record *record) {
  if (record->member.awaits_verdict)
    announce(cluster, record, CHANGE_SUSPECTED);
  else if (!record->is_loss_unnoticed)
    announce(cluster, record, record->member.state == MEMBER_LOST ? CHANGE_LOST : CHANGE_DEPARTED);
}

/* Once the scheduler is gone, a link's verdict is the last. */
static void review_verdict(struct cluster *cluster, struct record *record) {
  struct member *member = &record->member;
  member->awaits_verdict = record_of(cluster, PSLITE_SCHEDULER, 0)->member.state == MEMBER_ALIVE;
  if (!member->awaits_verdict)
    member->reported_state = member->state;
  count_worker(cluster, record);
}

bool cluster_set_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation,
                      enum member_state state, const char *message) {
  pthread_mutex_lock(&cluster->lock);
  struct record *record = record_of(cluster, role, rank);
  bool is_news = set_gone(cluster, record, incarnation, state, message);
  if (is_news && may_be_spared(cluster, &record->member))
    review_verdict(cluster, record);
  if (is_news)
    announce_gone(cluster, record);
  pthread_mutex_unlock(&cluster->lock);
  return is_news;
}

static void set_guest(struct cluster *cluster, int slot, struct member guest) {
  struct record *record = record_of(cluster, PSLITE_GUEST, slot);
  struct member *member = &record->member;
  if (guest.incarnation > member->incarnation) {
    if (set_gone(cluster, record, member->incarnation, MEMBER_LOST, "a later guest has its slot"))
      announce_gone(cluster, record);
    record->gone_below = guest.incarnation;
  } else if (guest.incarnation < record->gone_below || !guest.host[0]) {
    return;
  }
  guest.role = PSLITE_GUEST;
  guest.rank = slot;
  *member = guest;
  if (guest.threads > cluster->most_threads)
    cluster->most_threads = guest.threads;
}

pslite_status cluster_set_guest(struct cluster *cluster, int slot, uint32_t incarnation,
                                const struct node_info *node, struct error *error) {
  struct member guest = node ? describe_holder(cluster, node) : (struct member){0};
  guest.incarnation = incarnation;
  pthread_mutex_lock(&cluster->lock);
  pslite_status status = grow(cluster, PSLITE_GUEST, slot + 1, error);
  if (status == PSLITE_OK)
    set_guest(cluster, slot, guest);
  pthread_mutex_unlock(&cluster->lock);
  return status;
}

void cluster_set_replicas(struct cluster *cluster, int replicas) {
  cluster->replicas = replicas;
}

const struct shard_map *cluster_set_shard_map(struct cluster *cluster, struct shard_map *map) {
  pthread_mutex_lock(&cluster->lock);
  struct shard_map *latest = cluster->shard_map;
  if (map->epoch > latest->epoch) {
    map->earlier = latest;
    cluster->shard_map = latest = map;
    announce(cluster, record_of(cluster, PSLITE_SCHEDULER, 0), CHANGE_MAP);
  } else {
    free(map);
  }
  pthread_mutex_unlock(&cluster->lock);
  return latest;
}

void cluster_set_left(struct cluster *cluster) {
  cluster->has_left = true;
}

void cluster_set_scheduler_absent(struct cluster *cluster, bool is_absent) {
  pthread_mutex_lock(&cluster->lock);
  bool is_news = cluster->is_scheduler_absent != is_absent;
  cluster->is_scheduler_absent = is_absent;
  if (is_news)
    announce(cluster, record_of(cluster, PSLITE_SCHEDULER, 0), CHANGE_ABSENCE);
  pthread_mutex_unlock(&cluster->lock);
}

void cluster_end_job(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  cluster->has_job_finished = true;
  pthread_mutex_unlock(&cluster->lock);
}

static bool set_reported_gone(struct cluster *cluster, struct record *record,
                              enum member_state state, const char *message) {
  struct member *member = &record->member;
  if (member->reported_state != MEMBER_ALIVE)
    return false;
  bool is_spared =
      member->role == PSLITE_SERVER && !shard_map_owned(cluster->shard_map, member->rank);
  bool overrules_link = member->awaits_verdict || (is_spared && member->state == MEMBER_LOST);
  member->reported_state = is_spared ? MEMBER_DEPARTED : state;
  member->awaits_verdict = false;
  if (overrules_link) {
    set_loss(record, member->reported_state, message);
    count_worker(cluster, record);
  }
  return set_gone(cluster, record, member->incarnation, member->reported_state, message) ||
         overrules_link;
}

static void end_verdicts(struct cluster *cluster) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    for (int rank = 0; rank < cluster_count(cluster, role); rank++) {
      struct record *record = record_of(cluster, role, rank);
      if (record->member.awaits_verdict) {
        review_verdict(cluster, record);
        announce_gone(cluster, record);
      }
    }
  }
}

void cluster_set_reported_gone(struct cluster *cluster, unsigned role, int rank,
                               enum member_state state, const char *message) {
  pthread_mutex_lock(&cluster->lock);
  struct record *record = record_of(cluster, role, rank);
  struct record *other =
      record->other_rank < 0 ? NULL : record_of(cluster, role ^ JOINT_ROLES, record->other_rank);
  bool is_news = set_reported_gone(cluster, record, state, message);
  bool is_other_news = other && set_reported_gone(cluster, other, state, message);
  if (is_news)
    announce_gone(cluster, record);
  if (is_other_news)
    announce_gone(cluster, other);
  if (role == PSLITE_SCHEDULER)
    end_verdicts(cluster);
  pthread_mutex_unlock(&cluster->lock);
}

void cluster_set_finished(struct cluster *cluster, int worker, uint32_t incarnation) {
  pthread_mutex_lock(&cluster->lock);
  set_finished(cluster, record_of(cluster, PSLITE_WORKER, worker), (uint64_t)incarnation + 1);
  pthread_mutex_unlock(&cluster->lock);
}
