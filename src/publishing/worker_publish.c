/* The steps of a publish, from the last to the first. */
#include "publishing/worker.h"

/* Whether the home may have served a request that has failed. `ticket` may be NULL. */
static bool is_outcome_unknown(pslite_ticket *ticket, int server_count) {
  pslite_fate fate = PSLITE_FATE_NOT_HANDLED;
  for (int server = 0; ticket && server < server_count && fate != PSLITE_FATE_UNKNOWN; server++)
    (void)pslite_get_fate(ticket, server, &fate);
  return fate == PSLITE_FATE_UNKNOWN;
}

static void after_commit(struct publishing_operation *operation) {
  struct publishing_client *client = operation->client;
  if (publishing_read_home_reply(operation, NULL)) {
    operation->must_close_home = false;
  } else if (is_outcome_unknown(operation->order_ticket,
                                pslite_count(client->node, PSLITE_SERVER))) {
    pthread_mutex_lock(&client->lock);
    struct failure cause = operation->failure;
    operation->failure = (struct failure){0};
    failure_format(&operation->failure, cause.status, "%s\n  The version may have been published.",
                   failure_message(&cause));
    pthread_mutex_unlock(&client->lock);
    failure_clear(&cause);
  }
  publishing_end_attempt(operation);
}

/* From here on a cancel is ignored, so that a cancelled publish has never made a version. */
static void commit(struct publishing_operation *operation) {
  if (publishing_must_stop(operation)) {
    publishing_end_attempt(operation);
    return;
  }
  pthread_mutex_lock(&operation->client->lock);
  operation->ignores_cancel = true;
  pthread_mutex_unlock(&operation->client->lock);
  publishing_send_to_home(operation, HOME_COMMIT, operation->upload);
  publishing_continue(operation, after_commit);
}

static void seal(struct publishing_operation *operation) {
  if (!publishing_must_stop(operation))
    publishing_send_to_stripes(operation, STRIPE_SEAL, operation->upload);
  publishing_continue(operation, commit);
}

static void push_pieces(struct publishing_operation *operation) {
  if (!publishing_must_stop(operation))
    publishing_send_pieces(operation, &operation->given);
  publishing_continue(operation, seal);
}

static void open_stripes(struct publishing_operation *operation) {
  const struct home_reply *reply = publishing_read_home_reply(operation, NULL);
  if (reply && !publishing_must_stop(operation)) {
    operation->upload = reply->upload;
    operation->data_size = operation->given.data_size;
    publishing_send_to_stripes(operation, STRIPE_OPEN, operation->upload);
  }
  publishing_continue(operation, push_pieces);
}

void publish_begin(struct publishing_operation *operation) {
  operation->must_close_home = true;
  publishing_send_to_home(operation, HOME_OPEN, 0);
  publishing_continue(operation, open_stripes);
}
