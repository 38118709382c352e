#include "control/client/rejoin.h"

#include "base/text.h"
#include "control/client/membership.h"
#include "control/client/shards.h"

#include <string.h>

/* The only function that changes the contact. */
static void set_contact(struct client *client, enum client_contact contact) {
  client->contact = contact;
  cluster_set_scheduler_absent(client->config.cluster, contact != CONTACT_ATTACHED);
}

static void warn(struct client *client, const char *news) {
  struct address_text address = client_scheduler_address(client);
  pthread_mutex_unlock(&client->lock);
  log_write(client->config.log, PSLITE_LOG_WARNING, "the scheduler at %s %s", address.text, news);
  pthread_mutex_lock(&client->lock);
}

static void warn_of_absence(struct client *client, const char *sign) {
  struct error news = {0};
  error_set(&news,
            "%s.\n  Pushes and pulls continue. Barriers wait for up to %s for it to be restarted "
            "(PSLITE_REJOIN_TIMEOUT).",
            sign, duration_text(client->restart_timeout).text);
  warn(client, news.text);
}

void rejoin_on_welcome(struct client *client, const Ctl__Welcome *welcome) {
  client->restart_timeout = welcome->restart_timeout;
  client->next_guest = welcome->next_guest;
  for (size_t roles = 0; roles < min_size(welcome->n_passes, ROLE_SETS); roles++)
    client->passes[roles] = welcome->passes[roles];
}

/* ---- Waiting ---- */

static bool may_return(const struct client *client) {
  return client->restart_timeout > 0 && client_is_in_running_job(client);
}

static bool is_overdue(const struct client *client) {
  return client->awake_time - client->missed_since >= client->restart_timeout;
}

void rejoin_give_up(struct client *client, const char *reason) {
  struct error error = {0};
  error_set(&error, "the scheduler at %s was lost: its connection closed.\n  %s",
            client_scheduler_address(client).text, reason);
  client_lose(client, PSLITE_SCHEDULER, PSLITE_PEER_LOST, error.text);
}

static void give_up_if_overdue(struct client *client) {
  if (!is_overdue(client))
    return;
  struct error reason = {0};
  error_set(&reason, "It was not restarted within %s (PSLITE_REJOIN_TIMEOUT).",
            duration_text(client->restart_timeout).text);
  rejoin_give_up(client, reason.text);
}

/* A command in flight is not repeated, because its receivers may have handled it. */
bool rejoin_on_closed(struct client *client) {
  if (!may_return(client))
    return false;
  bool had_session = client_has_session(client);
  if (client->contact == CONTACT_ATTACHED)
    client->missed_since = client->awake_time;
  codec_free_all(&client->outbox);
  set_contact(client, CONTACT_SEEKING);
  if (had_session) {
    client_fail_commands(client, PSLITE_PEER_LOST,
                         "the scheduler was lost before the answers came. The command may have "
                         "been handled");
    warn_of_absence(client, "has gone: its connection closed");
  } else {
    give_up_if_overdue(client);
  }
  return true;
}

bool rejoin_on_tick(struct client *client, bool is_silent) {
  if (!may_return(client))
    return false;
  if (client->contact == CONTACT_SEEKING) {
    give_up_if_overdue(client);
    return true;
  }
  if (client->contact == CONTACT_SILENT && !is_silent) {
    set_contact(client, CONTACT_ATTACHED);
    warn(client, "answers again");
  } else if (client->contact == CONTACT_ATTACHED && is_silent) {
    client->missed_since = client->heartbeat.heard_at;
    if (client->restart_timeout <= client->config.settings->peer_timeout)
      return false;
    set_contact(client, CONTACT_SILENT);
    warn_of_absence(client, "is silent");
  }
  return !is_overdue(client);
}

/* ---- Telling the new scheduler. These return false when out of memory. ---- */

static uint32_t count_reported_gone(struct cluster *cluster) {
  uint32_t count = 0;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1)
    for (int rank = 0; rank < cluster_count(cluster, role); rank++)
      count += cluster_member(cluster, role, rank).reported_state != MEMBER_ALIVE;
  return count;
}

static bool send_rejoin(struct client *client) {
  struct cluster *cluster = client->config.cluster;
  Ctl__Rejoin rejoin = CTL__REJOIN__INIT;
  rejoin.join = (ProtobufCBinaryData){client->join->size, client->join->bytes};
  rejoin.secret = (ProtobufCBinaryData){sizeof client->job.secret, client->job.secret};
  rejoin.server_rank = client->job.self.server_rank;
  rejoin.worker_rank = client->job.self.worker_rank;
  rejoin.incarnation = client->job.self.incarnation;
  rejoin.guest_slot = (uint32_t)client->job.self.guest_slot;
  rejoin.scheduler_incarnation = cluster_member(cluster, PSLITE_SCHEDULER, 0).incarnation;
  rejoin.epoch = cluster_epoch(cluster);
  rejoin.gone_count = count_reported_gone(cluster);
  rejoin.n_passes = ROLE_SETS;
  rejoin.passes = client->passes;
  rejoin.restart_count = atomic_load(&client->restart_count);
  rejoin.next_guest = client->next_guest;
  rejoin.guest_count = (uint32_t)cluster_count_guests(cluster);
  rejoin.map_epoch = cluster_shard_map(cluster)->epoch;
  rejoin.is_draining = client->own_drain == DRAIN_UNDER_WAY;
  rejoin.fixed_placement = client->fixed_placement;
  const struct packet *plan = client->plan;
  return client_try_send(client, TO_SCHEDULER(REJOIN, rejoin, &rejoin)) &&
         (!plan ||
          client_try_send(
              client, TO_SCHEDULER(PLAN, plan, ((ProtobufCBinaryData){plan->size, plan->bytes}))));
}

static bool send_declarations(struct client *client) {
  bool is_sent = true;
  for (size_t i = 0; i < client->declarations.count && is_sent; i++) {
    struct declaration *known = &client->declarations.all[i];
    Ctl__Declaration message = CTL__DECLARATION__INIT;
    message.app = known->app;
    message.placement = known->placement;
    message.worker_rank = known->worker_rank;
    is_sent = client_try_send(client, TO_SCHEDULER(DECLARATION, declaration, &message));
  }
  return is_sent;
}

/* Reports the peers that this node's links have given up, and that no scheduler has called lost. */
static bool send_cuts(struct client *client) {
  struct cluster *cluster = client->config.cluster;
  bool is_sent = true;
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    bool has_links = role == PSLITE_SERVER || (client->job.self.roles & PSLITE_SERVER);
    for (int rank = 0; has_links && rank < cluster_count(cluster, role) && is_sent; rank++) {
      struct member peer = cluster_member(cluster, role, rank);
      if (peer.state != MEMBER_LOST || peer.reported_state != MEMBER_ALIVE)
        continue;
      struct error loss = {0};
      (void)cluster_explain_loss(cluster, role, rank, &loss);
      loss.text[MAX_REASON_SIZE - 1] = '\0';
      Ctl__Cut cut = CTL__CUT__INIT;
      cut.role = role;
      cut.rank = rank;
      cut.incarnation = peer.incarnation;
      cut.text = loss.text;
      cut.awaits_verdict = peer.awaits_verdict;
      is_sent = client_try_send(client, TO_SCHEDULER(CUT, cut, &cut));
    }
  }
  return is_sent;
}

void rejoin_on_connected(struct client *client) {
  client->is_connected = true;
  client->heartbeat.heard_at = client->awake_time;
  set_contact(client, CONTACT_REJOINING);
  Ctl__Empty ready = CTL__EMPTY__INIT;
  if (!send_rejoin(client) || !send_declarations(client) || !send_cuts(client) ||
      !client_try_send(client, TO_SCHEDULER(READY, ready, &ready)))
    rejoin_give_up(client, "This node had no memory to join the restarted one.");
}

static pslite_status refuse_message(struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL, "the scheduler's message is malformed or out of order");
}

static pslite_status lack_memory(struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "this node had no memory to join the restarted scheduler");
}

pslite_status rejoin_on_recall(struct client *client, struct error *error) {
  if (client->contact != CONTACT_REJOINING)
    return refuse_message(error);
  struct packet *view = membership_encode_view(client);
  bool is_sent =
      view &&
      client_try_send(client,
                      TO_SCHEDULER(VIEW, view, ((ProtobufCBinaryData){view->size, view->bytes})));
  codec_free(view);
  return is_sent ? PSLITE_OK : lack_memory(error);
}

/* ---- Going on. These return false when out of memory. ---- */

static bool ask_again(struct client *client, const struct client_question *question) {
  if (question->state != QUESTION_WAITING)
    return true;
  struct packet *packet = codec_share(question->packet);
  if (packet)
    client_queue(client, packet);
  return packet != NULL;
}

static bool resume_barriers(struct client *client, const Ctl__Resumption *resumption) {
  const uint64_t *passes = resumption->passes;
  bool is_sent = true;
  for (size_t roles = 0; roles < ROLE_SETS; roles++) {
    struct client_question *barrier = &client->barriers[roles];
    if (barrier->state == QUESTION_WAITING && client->passes[roles] < passes[roles]) {
      barrier->state = QUESTION_ANSWERED;
      if (roles & PSLITE_WORKER)
        atomic_store(&client->restart_count, resumption->restart_count);
    }
    client->passes[roles] = passes[roles];
    is_sent &= ask_again(client, barrier);
  }
  pthread_cond_broadcast(&client->changed);
  return is_sent;
}

pslite_status rejoin_on_resumption(struct client *client, const Ctl__Resumption *resumption,
                                   struct error *error) {
  if (client->contact != CONTACT_REJOINING || resumption->n_passes != ROLE_SETS)
    return refuse_message(error);
  membership_keep_guests(client, resumption);
  client->next_guest = resumption->next_guest;
  set_contact(client, CONTACT_ATTACHED);
  for (struct packet *packet; (packet = codec_pop(&client->held_commands));)
    client_queue(client, packet);
  if (!resume_barriers(client, resumption) || !ask_again(client, &client->declaration) ||
      !ask_again(client, &client->drain) || !send_cuts(client) ||
      (client->is_finishing && client_finish(client, error)))
    return lack_memory(error);
  shards_resume(client);
  warn(client, "has been restarted, and has taken the job up");
  return PSLITE_OK;
}
