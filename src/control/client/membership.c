#include "control/client/membership.h"

#include "base/text.h"
#include "control/client/shards.h"
#include "control/protocol/roster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LEAST_GUEST_ROOM 16
#define DESCRIPTORS_PER_LINK 4 /* an estimate for any van */

bool membership_has_rank(const struct client *client, unsigned role, int rank) {
  return rank >= 0 && rank < cluster_count(client->config.cluster, role);
}

static pslite_status refuse_malformed(struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL, "the scheduler sent a malformed list of the job's nodes");
}

static struct node_info node_with_ranks(int server_rank, int worker_rank) {
  unsigned roles = (server_rank < 0 ? 0 : PSLITE_SERVER) | (worker_rank < 0 ? 0 : PSLITE_WORKER);
  return (struct node_info){.roles = roles ? roles : PSLITE_SCHEDULER,
                            .server_rank = server_rank < 0 ? -1 : server_rank,
                            .worker_rank = worker_rank < 0 ? -1 : worker_rank};
}

static bool is_own_rank(const struct client *client, unsigned role, int rank) {
  if (role == PSLITE_SCHEDULER)
    return client->job.self.roles == PSLITE_SCHEDULER;
  return rank ==
         (role == PSLITE_SERVER ? client->job.self.server_rank : client->job.self.worker_rank);
}

/* Whether the node is a server or a worker of this job, and is not this node. */
static bool is_another_node(const struct client *client, const struct node_info *node) {
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    int rank = node_info_rank(node, role);
    if (rank >= 0 && (!membership_has_rank(client, role, rank) || is_own_rank(client, role, rank)))
      return false;
  }
  return node->roles != PSLITE_SCHEDULER;
}

/* Returns the cluster's entry for one of the roles of a server or a worker. */
static struct member member_of(const struct client *client, const struct node_info *node) {
  unsigned role = node->roles & PSLITE_SERVER ? PSLITE_SERVER : PSLITE_WORKER;
  return cluster_member(client->config.cluster, role, node_info_rank(node, role));
}

/* `located` is the entry that gives the node's host and machine. The result points into both. */
static struct node_info read_node(const struct client *client, const Ctl__Member *member,
                                  const Ctl__Member *located) {
  struct node_info node = node_with_ranks(member->server_rank, member->worker_rank);
  node.incarnation = member->incarnation;
  node.joined_in = member->joined_in;
  node.host_id = located->host_id;
  node.lost = member->lost;
  node.departed = member->departed;
  node.finished = member->finished;
  node.is_added = member->is_added && node.roles == PSLITE_SERVER;
  node.lacks_values = member->lacks_values;
  node.threads = (unsigned)min_size(member->threads, MAX_THREADS);
  node.host = member->follows_scheduler && *client->reached_at ? client->reached_at : located->host;
  node.machine = located->machine;
  node.addresses = member->addresses;
  return node;
}

static void log_change(struct client *client, pslite_log_level level, const char *message) {
  if (client->config.is_embedded)
    return;
  pthread_mutex_unlock(&client->lock);
  log_write(client->config.log, level, "%s", message);
  pthread_mutex_lock(&client->lock);
}

/* ---- The roster ---- */

/* `loss` is the text that goes with a node that is gone. */
typedef pslite_status node_visitor(struct client *client, const struct node_info *node,
                                   const char *loss, struct error *error);

static pslite_status visit_nodes(struct client *client, const Ctl__Roster *roster,
                                 node_visitor *visit, struct error *error) {
  pslite_status status = PSLITE_OK;
  const Ctl__Member *located = roster->members[0];
  for (size_t index = 0; index < roster->n_members && !status; index++) {
    const Ctl__Member *member = roster->members[index];
    located = *member->host ? member : located;
    struct node_info node = read_node(client, member, located);
    status = visit(client, &node, member->loss, error);
  }
  return status;
}

static pslite_status record_node(struct client *client, const struct node_info *node,
                                 const char *loss, struct error *error) {
  (void)loss;
  return cluster_set_node(client->config.cluster, node, error);
}

/* A loss from before this node joined concerns it only if the two would have had a data link. Where
 * shards have moved or have replicas, only the scheduler's text says which of them are lost. */
static pslite_status record_earlier_loss(struct client *client, const struct node_info *node,
                                         const char *loss, struct error *error) {
  (void)error;
  struct cluster *cluster = client->config.cluster;
  if (!node->lost || node->roles == PSLITE_SCHEDULER)
    return PSLITE_OK;
  unsigned own = client->job.self.roles;
  bool is_peer = ((node->roles & PSLITE_SERVER) && (own & PSLITE_WORKER)) ||
                 ((node->roles & PSLITE_WORKER) && (own & PSLITE_SERVER));
  struct member member = member_of(client, node);
  char message[ERROR_CAPACITY];
  (void)snprintf(message, sizeof message, "%s %d at %s %s before this node joined",
                 role_name(member.role), member.rank, node->host,
                 node->departed ? "had departed" : "was lost");
  if (*loss && (cluster_replicas(cluster) > 1 || cluster_shard_map(cluster)->epoch))
    text_escape_lines(message, sizeof message, loss, strlen(loss));
  cluster_set_reported_gone(cluster, member.role, member.rank,
                            node->departed ? MEMBER_DEPARTED : MEMBER_LOST,
                            is_peer ? message : NULL);
  return PSLITE_OK;
}

/* A guest is not in the roster, and has its number from the Welcome. */
static bool find_self(struct client *client, const Ctl__Roster *roster) {
  const struct settings *settings = client->config.settings;
  client->job.self.roles = settings->roles;
  client->job.self.server_rank = client->job.self.worker_rank = -1;
  if (settings->is_guest)
    return client->job.self.incarnation != 0;
  if (client->index >= roster->n_members)
    return false;
  const Ctl__Member *own = roster->members[client->index];
  struct node_info self = read_node(client, own, own);
  client->job.self.server_rank = self.server_rank;
  client->job.self.worker_rank = self.worker_rank;
  client->job.self.incarnation = self.incarnation;
  return self.roles == settings->roles;
}

pslite_status membership_on_roster(struct client *client, const Ctl__Roster *roster,
                                   struct error *error) {
  pslite_status status = roster_check(roster, client->config.settings, error);
  if (status)
    return status;
  if (!find_self(client, roster))
    return refuse_malformed(error);
  *client->job_result = &client->job;

  struct cluster *cluster = client->config.cluster;
  cluster_set_replicas(cluster, roster->has_replicas ? 2 : 1);
  status = visit_nodes(client, roster, record_node, error);
  if (!status)
    status = shards_on_map(client, roster->map, error);
  client->routed_epoch = cluster_shard_map(cluster)->epoch;
  return status ? status : visit_nodes(client, roster, record_earlier_loss, error);
}

/* ---- Changes ---- */

/* The scheduler's report is logged even if a link has found the loss first, because it often gives
 * a better reason. */
pslite_status membership_on_loss(struct client *client, const Ctl__Loss *loss,
                                 struct error *error) {
  struct cluster *cluster = client->config.cluster;
  struct node_info node = node_with_ranks(loss->server_rank, loss->worker_rank);
  if (!is_another_node(client, &node))
    return refuse_malformed(error);
  struct member member = member_of(client, &node);
  if (member.reported_state != MEMBER_ALIVE)
    return PSLITE_OK;
  char message[ERROR_CAPACITY];
  text_escape_lines(message, sizeof message, loss->text, strlen(loss->text));
  log_change(client, loss->departed && !loss->is_unplanned ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING,
             message);
  if (loss->departed && node.worker_rank >= 0)
    cluster_set_finished(cluster, node.worker_rank, member.incarnation);
  cluster_set_reported_gone(cluster, member.role, member.rank,
                            loss->departed ? MEMBER_DEPARTED : MEMBER_LOST, message);
  return PSLITE_OK;
}

static pslite_status replace(struct client *client, const struct node_info *node,
                             struct error *error) {
  char message[sizeof(struct node_name) + 64];
  bool is_joiner = node->is_added && !node->lacks_values;
  (void)snprintf(message, sizeof message, "%s has joined%s", node_info_name(node).text,
                 is_joiner ? "" : " in place of the one that was lost");
  log_change(client, is_joiner ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, message);
  return cluster_set_node(client->config.cluster, node, error);
}

static bool takes_next_rank(const struct client *client, const struct node_info *node) {
  return node->is_added && node->server_rank < MAX_RANKS &&
         node->server_rank == cluster_count(client->config.cluster, PSLITE_SERVER);
}

pslite_status membership_on_replacement(struct client *client, const Ctl__Member *member,
                                        struct error *error) {
  struct node_info node = read_node(client, member, member);
  if (!*member->host || !roster_member_is_valid(member) ||
      (!takes_next_rank(client, &node) &&
       (!is_another_node(client, &node) ||
        node.incarnation <= member_of(client, &node).incarnation)))
    return refuse_malformed(error);
  return replace(client, &node, error);
}

pslite_status membership_on_finishers(struct client *client, const Ctl__Finishers *finishers,
                                      struct error *error) {
  struct cluster *cluster = client->config.cluster;
  for (size_t i = 0; i < finishers->n_ranks; i++) {
    int rank = finishers->ranks[i];
    if (!membership_has_rank(client, PSLITE_WORKER, rank))
      return refuse_malformed(error);
    cluster_set_finished(cluster, rank, cluster_member(cluster, PSLITE_WORKER, rank).incarnation);
  }
  return PSLITE_OK;
}

/* Raises the limit on descriptors ahead of the guests' links, as far as the hard limit allows. */
static void make_room_for_guest(struct client *client, const Ctl__Guest *guest) {
  if (guest->slot < client->guest_room)
    return;
  uint32_t added = (uint32_t)max_size(guest->slot + 1, LEAST_GUEST_ROOM);
  size_t links = max_size(min_size(guest->threads, MAX_THREADS), 1) +
                 (size_t)client->config.settings->threads - 1;
  struct error error = {0};
  client->guest_room = guest->slot + added;
  if (net_reserve_descriptors(added * links * DESCRIPTORS_PER_LINK, "the links of guests", &error))
    log_change(client, PSLITE_LOG_WARNING, error.text);
}

pslite_status membership_on_guest(struct client *client, const Ctl__Guest *guest,
                                  struct error *error) {
  struct cluster *cluster = client->config.cluster;
  if (!(client->job.self.roles & PSLITE_SERVER) || guest->slot >= MAX_RANKS ||
      guest->number > INT32_MAX || !text_is_word(guest->host, HOST_CAPACITY))
    return refuse_malformed(error);
  make_room_for_guest(client, guest);
  if (guest->number >= client->next_guest)
    client->next_guest = guest->number + 1;
  struct node_info node = {.threads = (unsigned)min_size(guest->threads, MAX_THREADS),
                           .host = guest->host,
                           .machine = guest->machine};
  pslite_status status = cluster_set_guest(cluster, (int)guest->slot, guest->number, &node, error);
  if (!status && guest->change != CTL__GUEST__CHANGE__JOINED)
    cluster_set_gone(cluster, PSLITE_GUEST, (int)guest->slot, guest->number,
                     guest->change == CTL__GUEST__CHANGE__LOST ? MEMBER_LOST : MEMBER_DEPARTED,
                     "the guest has gone");
  return status;
}

void membership_on_job_end(struct client *client, const char *failure) {
  char message[ERROR_CAPACITY];
  (void)snprintf(message, sizeof message, "the job has %s%s",
                 failure ? "ended with a failure: " : "finished", failure ? failure : "");
  client->has_job_finished = !failure;
  if (!failure)
    cluster_end_job(client->config.cluster);
  membership_lose_all(client, EVERY_ROLE, false, message);
}

void membership_on_drained(struct client *client) {
  client->has_job_finished = true;
  cluster_end_job(client->config.cluster);
  membership_lose_all(client, EVERY_ROLE, false, "this server was drained, and has left the job");
}

void membership_lose_all(struct client *client, unsigned roles, bool includes_self,
                         const char *message) {
  struct cluster *cluster = client->config.cluster;
  bool has_logged = false;
  if (roles == EVERY_ROLE)
    cluster_set_left(cluster);
  for (unsigned role = PSLITE_SCHEDULER; role <= PSLITE_WORKER; role <<= 1) {
    bool has_departed =
        client->has_job_finished || (role == PSLITE_SCHEDULER && client->has_scheduler_departed);
    for (int rank = 0; rank < cluster_count(cluster, role & roles); rank++) {
      if ((!includes_self && is_own_rank(client, role, rank)) ||
          cluster_member(cluster, role, rank).reported_state != MEMBER_ALIVE)
        continue;
      if (!has_logged)
        log_change(client, has_departed ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING, message);
      has_logged = true;
      cluster_set_reported_gone(cluster, role, rank, has_departed ? MEMBER_DEPARTED : MEMBER_LOST,
                                message);
    }
  }
}

/* ---- A restarted scheduler ---- */

/* One entry of a view, with the texts that it points to. */
struct view_entry {
  Ctl__Member message;
  char host[HOST_CAPACITY];
  char *loss;
};

static void write_entry(struct cluster *cluster, struct view_entry *entry, int server_rank,
                        int worker_rank) {
  unsigned role = worker_rank >= 0   ? PSLITE_WORKER
                  : server_rank >= 0 ? PSLITE_SERVER
                                     : PSLITE_SCHEDULER;
  int rank = worker_rank >= 0 ? worker_rank : server_rank >= 0 ? server_rank : 0;
  struct member member = cluster_member(cluster, role, rank);
  Ctl__Member *message = &entry->message;
  ctl__member__init(message);
  message->server_rank = server_rank;
  message->worker_rank = worker_rank;
  message->incarnation = member.incarnation;
  message->joined_in = member.joined_in;
  message->lost = member.reported_state != MEMBER_ALIVE;
  message->departed = member.reported_state == MEMBER_DEPARTED;
  message->finished = member.has_finished;
  message->is_added = member.is_added;
  message->lacks_values = member.lacks_values;
  message->threads = member.threads;
  message->host_id = member.host_id;
  message->host = memcpy(entry->host, member.host, sizeof entry->host);
  struct error loss = {0};
  if (message->lost && cluster_explain_loss(cluster, role, rank, &loss) &&
      (entry->loss = strdup(loss.text)))
    message->loss = entry->loss;
}

static size_t write_entries(struct cluster *cluster, struct view_entry *entries, bool *is_joint) {
  size_t count = 0;
  write_entry(cluster, &entries[count++], -1, -1);
  for (int worker = 0; worker < cluster_count(cluster, PSLITE_WORKER); worker++) {
    int server = cluster_server_of_worker(cluster, worker);
    if (server >= 0)
      is_joint[server] = true;
    write_entry(cluster, &entries[count++], server, worker);
  }
  for (int server = 0; server < cluster_count(cluster, PSLITE_SERVER); server++)
    if (!is_joint[server])
      write_entry(cluster, &entries[count++], server, -1);
  return count;
}

struct packet *membership_encode_view(struct client *client) {
  const struct settings *settings = client->config.settings;
  struct cluster *cluster = client->config.cluster;
  int server_count = cluster_count(cluster, PSLITE_SERVER);
  size_t most = 1 + (size_t)server_count + (size_t)settings->worker_count;
  struct view_entry *entries = calloc(most, sizeof *entries);
  bool *is_joint = calloc(most, sizeof *is_joint);
  Ctl__Roster roster = CTL__ROSTER__INIT;
  roster.members = calloc(most, sizeof(Ctl__Member *));
  struct packet *packet = NULL;
  if (entries && is_joint && roster.members) {
    roster.n_members = write_entries(client->config.cluster, entries, is_joint);
    for (size_t index = 0; index < roster.n_members; index++)
      roster.members[index] = &entries[index].message;
    roster.added_ranks = (uint32_t)(server_count - settings->server_count);
    packet = roster_encode(&roster, cluster_shard_map(cluster), cluster_replicas(cluster));
    for (size_t index = 0; index < roster.n_members; index++)
      free(entries[index].loss);
  }
  free(roster.members);
  free(is_joint);
  free(entries);
  return packet;
}

static pslite_status report_loss(struct client *client, const struct node_info *node,
                                 bool has_departed, const char *text, struct error *error) {
  Ctl__Loss loss = CTL__LOSS__INIT;
  loss.server_rank = node->server_rank;
  loss.worker_rank = node->worker_rank;
  loss.departed = has_departed;
  loss.text = (char *)text;
  return membership_on_loss(client, &loss, error);
}

/* A server whose successor has lost no values needs no report of its own loss. */
static pslite_status catch_up_on_holder(struct client *client, const struct node_info *node,
                                        const char *loss, struct error *error) {
  (void)loss;
  if (node->roles == PSLITE_SCHEDULER)
    return cluster_set_node(client->config.cluster, node, error);
  if (takes_next_rank(client, node))
    return replace(client, node, error);
  if (!is_another_node(client, node) || node->incarnation <= member_of(client, node).incarnation)
    return PSLITE_OK;
  struct member known = member_of(client, node);
  struct error text = {0};
  error_set(&text, "%s was lost just before the scheduler was",
            cluster_member_name(client->config.cluster, known.role, known.rank).text);
  pslite_status status = node->is_added && !node->lacks_values
                             ? PSLITE_OK
                             : report_loss(client, node, false, text.text, error);
  return status ? status : replace(client, node, error);
}

static pslite_status catch_up_on_state(struct client *client, const struct node_info *node,
                                       const char *loss, struct error *error) {
  if (!is_another_node(client, node) || node->incarnation < member_of(client, node).incarnation)
    return PSLITE_OK;
  if (node->finished && node->worker_rank >= 0)
    cluster_set_finished(client->config.cluster, node->worker_rank, node->incarnation);
  return node->lost ? report_loss(client, node, node->departed, loss, error) : PSLITE_OK;
}

pslite_status membership_catch_up(struct client *client, const Ctl__Roster *roster,
                                  struct error *error) {
  pslite_status status = roster_check(roster, client->config.settings, error);
  if (!status)
    status = visit_nodes(client, roster, catch_up_on_holder, error);
  if (!status)
    status = shards_on_map(client, roster->map, error);
  return status ? status : visit_nodes(client, roster, catch_up_on_state, error);
}

/* A guest that the new scheduler has admitted may have made its link already. */
void membership_keep_guests(struct client *client, const Ctl__Resumption *resumption) {
  struct cluster *cluster = client->config.cluster;
  for (int slot = 0; slot < cluster_count(cluster, PSLITE_GUEST); slot++) {
    uint32_t number = cluster_member(cluster, PSLITE_GUEST, slot).incarnation;
    bool has_returned =
        (size_t)slot < resumption->n_guest_numbers && resumption->guest_numbers[slot] == number;
    if (!has_returned && number < resumption->next_guest)
      cluster_set_gone(cluster, PSLITE_GUEST, slot, number, MEMBER_LOST,
                       "the guest has not returned to the restarted scheduler");
  }
}
