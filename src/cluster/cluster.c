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
  struct record *other_role; /* of a joint node; otherwise NULL */
};

struct cluster {
  const struct hosts *hosts;
  struct cluster_observer observer;
  struct machine_id machine;
  int server_count, worker_count;
  struct shard_map *shard_map;

  pthread_mutex_t lock; /* guards the rest */
  uint64_t epoch, worker_epoch;
  int missing_workers; /* those that are gone or have finished */
  /* `worker_epoch`, or UINT64_MAX while a worker is missing. It is read without the lock. */
  _Atomic uint64_t epoch_with_all_workers;
  unsigned most_threads;
  struct record records[]; /* the scheduler, then the servers, then the workers */
};

static size_t record_count(const struct cluster *cluster) {
  return 1 + (size_t)cluster->server_count + (size_t)cluster->worker_count;
}

static struct record *record_of(struct cluster *cluster, unsigned role, int rank) {
  int first = role == PSLITE_SCHEDULER ? 0 : role == PSLITE_SERVER ? 1 : 1 + cluster->server_count;
  return &cluster->records[first + rank];
}

pslite_status cluster_create(const struct settings *settings, const struct hosts *hosts,
                             struct cluster_observer observer, struct cluster **created,
                             struct error *error) {
  size_t count = 1 + (size_t)settings->server_count + (size_t)settings->worker_count;
  struct cluster *cluster = calloc(1, sizeof *cluster + count * sizeof(struct record));
  struct shard_map *shard_map = shard_map_create((uint32_t)settings->server_count);
  if (!cluster || !shard_map) {
    free(cluster);
    free(shard_map);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the list of the job's %zu nodes", count);
  }
  cluster->hosts = hosts;
  cluster->observer = observer;
  cluster->machine = net_machine_id();
  cluster->server_count = settings->server_count;
  cluster->worker_count = settings->worker_count;
  cluster->shard_map = shard_map;
  pthread_mutex_init(&cluster->lock, NULL);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1)
    for (int rank = 0; rank < cluster_count(cluster, role); rank++)
      record_of(cluster, role, rank)->member = (struct member){.role = role, .rank = rank};
  *created = cluster;
  return PSLITE_OK;
}

void cluster_destroy(struct cluster *cluster) {
  if (!cluster)
    return;
  for (size_t i = 0; i < record_count(cluster); i++) {
    free(cluster->records[i].loss);
    free(cluster->records[i].addresses);
  }
  pthread_mutex_destroy(&cluster->lock);
  free(cluster->shard_map);
  free(cluster);
}

/* ---- Reading ---- */

int cluster_count(const struct cluster *cluster, unsigned role) {
  if (role == PSLITE_SERVER)
    return cluster->server_count;
  return role == PSLITE_WORKER ? cluster->worker_count : role == PSLITE_SCHEDULER;
}

uint64_t cluster_epoch(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  uint64_t epoch = cluster->epoch;
  pthread_mutex_unlock(&cluster->lock);
  return epoch;
}

struct worker_summary cluster_summarize_workers(struct cluster *cluster) {
  pthread_mutex_lock(&cluster->lock);
  struct worker_summary summary = {cluster->worker_epoch, -1, -1};
  for (int rank = cluster->worker_count - 1; rank >= 0; rank--) {
    const struct member *member = &record_of(cluster, PSLITE_WORKER, rank)->member;
    if (member->state != MEMBER_ALIVE && member->reported_state != MEMBER_DEPARTED)
      summary.lost = rank;
    else if (member->state != MEMBER_ALIVE || member->has_finished)
      summary.finished = rank;
  }
  pthread_mutex_unlock(&cluster->lock);
  return summary;
}

bool cluster_has_all_workers(struct cluster *cluster, uint64_t epoch) {
  return atomic_load(&cluster->epoch_with_all_workers) == epoch;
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
  const struct record *server = record_of(cluster, PSLITE_WORKER, worker)->other_role;
  int rank = server ? server->member.rank : -1;
  pthread_mutex_unlock(&cluster->lock);
  return rank;
}

struct member_name cluster_member_name(struct cluster *cluster, unsigned role, int rank) {
  struct member_name name;
  (void)snprintf(name.text, sizeof name.text, "%s %d at %s", role_name(role), rank,
                 cluster_member(cluster, role, rank).host);
  return name;
}

bool cluster_is_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation) {
  pthread_mutex_lock(&cluster->lock);
  bool is_gone = incarnation < record_of(cluster, role, rank)->gone_below;
  pthread_mutex_unlock(&cluster->lock);
  return is_gone;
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
  pthread_mutex_unlock(&cluster->lock);
  return status;
}

pslite_status cluster_check(struct cluster *cluster, unsigned roles, struct error *error) {
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&cluster->lock);
  for (size_t i = 0; i < record_count(cluster) && status == PSLITE_OK; i++) {
    const struct record *record = &cluster->records[i];
    if ((record->member.role & roles) && record->member.state == MEMBER_LOST &&
        !record->is_loss_unnoticed)
      status = explain_loss(record, error);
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
  const struct record *record = record_of(cluster, PSLITE_SERVER, server);
  pthread_mutex_lock(&cluster->lock);
  unsigned count = record->addresses ? addresses_lane_count(record->addresses) : 0;
  pthread_mutex_unlock(&cluster->lock);
  return count;
}

bool cluster_find_address(struct cluster *cluster, int server, const struct van_ops *van,
                          unsigned lane, struct van_address *address) {
  const struct record *record = record_of(cluster, PSLITE_SERVER, server);
  pthread_mutex_lock(&cluster->lock);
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
  bool is_missing = member->state != MEMBER_ALIVE || member->has_finished;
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

/* Returns whether the observer must hear of a replacement. */
static bool take_rank(struct cluster *cluster, struct record *record, struct member holder) {
  bool is_replacement = record->member.host[0];
  holder.role = record->member.role;
  holder.rank = record->member.rank;
  if (holder.incarnation < record->gone_below)
    holder.state = record->member.state;
  else
    record->gone_below = holder.incarnation;
  record->member = holder;
  count_worker(cluster, record);
  record->is_loss_unnoticed = false;
  if (holder.joined_in > cluster->epoch)
    cluster->epoch = holder.joined_in;
  if (holder.threads > cluster->most_threads)
    cluster->most_threads = holder.threads;
  return is_replacement && holder.state == MEMBER_ALIVE;
}

pslite_status cluster_set_node(struct cluster *cluster, const struct node_info *node,
                               struct error *error) {
  struct member holder = {.incarnation = node->incarnation,
                          .joined_in = node->joined_in,
                          .is_on_this_machine = strcmp(node->machine, cluster->machine.text) == 0,
                          .host_id = node->host_id,
                          .threads = node->threads};
  const struct hosts *own = cluster->hosts;
  (void)snprintf(holder.host, sizeof holder.host, "%s", node->host);
  net_take_scope(holder.host, strchr(own->advertised, '%') ? own->advertised : own->scheduler);
  struct record *server =
      node->roles & PSLITE_SERVER ? record_of(cluster, PSLITE_SERVER, node->server_rank) : NULL;
  struct record *worker =
      node->roles & PSLITE_WORKER ? record_of(cluster, PSLITE_WORKER, node->worker_rank) : NULL;
  struct server_addresses *addresses = NULL;
  if (server && node->addresses[0]) {
    pslite_status status = addresses_parse(node->addresses, holder.host, &addresses, error);
    if (status != PSLITE_OK)
      return status;
  }
  pthread_mutex_lock(&cluster->lock);
  bool is_server_replaced = false, is_worker_replaced = false;
  if (node->roles == PSLITE_SCHEDULER)
    (void)take_rank(cluster, record_of(cluster, PSLITE_SCHEDULER, 0), holder);
  if (server && is_new_holder(server, node->incarnation)) {
    is_server_replaced = take_rank(cluster, server, holder);
    server->other_role = worker;
    free(server->addresses);
    server->addresses = addresses;
    addresses = NULL;
  }
  if (worker && is_new_holder(worker, node->incarnation)) {
    is_worker_replaced = take_rank(cluster, worker, holder);
    worker->other_role = server;
  }
  if (is_server_replaced)
    announce(cluster, server, CHANGE_REPLACED);
  if (is_worker_replaced)
    announce(cluster, worker, CHANGE_REPLACED);
  if (worker)
    set_finished(cluster, worker, node->finished ? (uint64_t)node->incarnation + 1 : 0);
  pthread_mutex_unlock(&cluster->lock);
  free(addresses);
  return PSLITE_OK;
}

/* Returns whether that was news. */
static bool set_gone(struct cluster *cluster, struct record *record, uint32_t incarnation,
                     enum member_state state, const char *message) {
  if (incarnation < record->gone_below)
    return false;
  record->gone_below = (uint64_t)incarnation + 1;
  record->member.state = state;
  count_worker(cluster, record);
  free(record->loss);
  record->loss = message ? strdup(message) : NULL;
  record->is_loss_unnoticed = !message;
  return true;
}

static void announce_gone(struct cluster *cluster, const struct record *record) {
  if (!record->is_loss_unnoticed)
    announce(cluster, record, record->member.state == MEMBER_LOST ? CHANGE_LOST : CHANGE_DEPARTED);
}

bool cluster_set_gone(struct cluster *cluster, unsigned role, int rank, uint32_t incarnation,
                      enum member_state state, const char *message) {
  struct record *record = record_of(cluster, role, rank);
  pthread_mutex_lock(&cluster->lock);
  bool is_news = set_gone(cluster, record, incarnation, state, message);
  if (is_news)
    announce_gone(cluster, record);
  pthread_mutex_unlock(&cluster->lock);
  return is_news;
}

static bool set_reported_gone(struct cluster *cluster, struct record *record,
                              enum member_state state, const char *message) {
  if (record->member.reported_state == MEMBER_ALIVE)
    record->member.reported_state = state;
  return set_gone(cluster, record, record->member.incarnation, state, message);
}

void cluster_set_reported_gone(struct cluster *cluster, unsigned role, int rank,
                               enum member_state state, const char *message) {
  struct record *record = record_of(cluster, role, rank);
  pthread_mutex_lock(&cluster->lock);
  struct record *other = record->other_role;
  bool is_news = set_reported_gone(cluster, record, state, message);
  bool is_other_news = other && set_reported_gone(cluster, other, state, message);
  if (is_news)
    announce_gone(cluster, record);
  if (is_other_news)
    announce_gone(cluster, other);
  pthread_mutex_unlock(&cluster->lock);
}

void cluster_set_finished(struct cluster *cluster, int worker, uint32_t incarnation) {
  pthread_mutex_lock(&cluster->lock);
  set_finished(cluster, record_of(cluster, PSLITE_WORKER, worker), (uint64_t)incarnation + 1);
  pthread_mutex_unlock(&cluster->lock);
}
