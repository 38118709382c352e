/* The steps of a fetch. It finds the newest version at the home, pins that version at the stripes,
 * and pulls it.
 *
 * The stripes may have dropped the version before the pin arrives, because a newer one has come.
 * The fetch then starts again, and each new attempt also pins twice as many of the versions that
 * have yet to come. So the version that it finds next is soon one that is pinned already, however
 * fast the publisher is. It pins that version alone before it pulls. */
#include "publishing/worker.h"

#include "base/text.h"

#include <inttypes.h>

#define MAX_LATER_PIN_COUNT (UINT64_C(1) << 32)

static const char finished_message[] = "this node is finishing, and waits for no more versions";

static void fail_wait(struct publishing_operation *operation, pslite_status ending) {
  struct publishing_client *client = operation->client;
  struct error cause = {"the workers that could have done so have finished"};
  if (ending == PSLITE_PEER_LOST &&
      cluster_check(client->node->cluster, PSLITE_WORKER, &cause) == PSLITE_OK)
    error_set(&cause, "a worker was lost");
  error_set(&cause, "no node is left to publish a%s version: %s",
            operation->call.newer_than ? " newer" : "", cause.text);
  publishing_fail(operation, ending == PSLITE_PEER_LOST ? ending : PSLITE_FINISHED, cause.text);
}

/* The caller holds the client's lock. */
static void explain_deadline(struct publishing_operation *operation) {
  failure_clear(&operation->failure);
  if (operation->lost_version)
    failure_format(&operation->failure, PSLITE_TIMED_OUT,
                   "version %" PRIu64 " was lost with a server that has been replaced, and the "
                   "deadline passed before the next one was published",
                   operation->lost_version);
  else if (operation->news.version)
    failure_format(&operation->failure, PSLITE_TIMED_OUT,
                   "the deadline passed before a version above %" PRIu64
                   " was published. The newest is %" PRIu64,
                   operation->call.newer_than, operation->news.version);
  else
    failure_record(&operation->failure, PSLITE_TIMED_OUT,
                   "the deadline passed, and the servers have no version of that name");
}

static void after_wait(struct publishing_operation *operation) {
  const struct home_reply *reply = publishing_read_home_reply(operation, NULL);
  pthread_mutex_lock(&operation->client->lock);
  operation->awaits_version = false;
  if (operation->failure.status == PSLITE_TIMED_OUT)
    explain_deadline(operation);
  pthread_mutex_unlock(&operation->client->lock);
  operation->must_close_home = !reply;
  if (reply && reply->ending)
    fail_wait(operation, (pslite_status)reply->ending);
  fetch_begin(operation);
}

static void wait_for_version(struct publishing_operation *operation) {
  struct publishing_client *client = operation->client;
  pthread_mutex_lock(&client->lock);
  bool may_wait = operation->awaits_version = !client->refuses_waits;
  pthread_mutex_unlock(&client->lock);
  if (may_wait)
    publishing_send_to_home(operation, HOME_WAIT, operation->call.newer_than);
  else
    publishing_fail(operation, PSLITE_FINISHED, finished_message);
  publishing_continue(operation, may_wait ? after_wait : publishing_complete);
}

void fetch_refuse_waits(struct publishing_client *client) {
  pthread_mutex_lock(&client->lock);
  client->refuses_waits = true;
  LIST_EACH (entry, &client->operations) {
    struct publishing_operation *operation =
        CONTAINER_OF(entry, struct publishing_operation, entry);
    if (operation->awaits_version) {
      failure_record(&operation->failure, PSLITE_FINISHED, finished_message);
      publishing_cancel_requests(operation);
    }
  }
  pthread_mutex_unlock(&client->lock);
}

static void pull_pieces(struct publishing_operation *operation) {
  struct error error;
  pslite_status status =
      operation->call.allocated
          ? tensor_list_allocate(&operation->published, &operation->allocated, &error)
          : tensor_list_match(&operation->published, &operation->given, &error);
  if (status == PSLITE_OK) {
    publishing_send_pieces(operation, &operation->published);
  } else {
    error_set(&error, "version %" PRIu64 ": %s", operation->news.version, error.text);
    publishing_fail(operation, status, error.text);
  }
  publishing_continue(operation, publishing_end_attempt);
}

/* `stripe` lacks the version. If it has heard of no newer one, it has never had this one. */
static void skip_version(struct publishing_operation *operation, size_t stripe) {
  pslite_node *node = operation->client->node;
  uint64_t version = operation->call.newer_than = operation->news.version;
  if (operation->stripe_replies[stripe].version > version) {
    operation->later_pin_count = min_size(2 * operation->later_pin_count + 1, MAX_LATER_PIN_COUNT);
    return;
  }
  operation->lost_version = version;
  log_write(
      node->log, PSLITE_LOG_WARNING,
      "version %" PRIu64 " of %s was lost when server %u was replaced. A fetch is waiting for "
      "the next version, so publish again.",
      version, text_quote(operation->home_request->name).text,
      shard_map_server(cluster_shard_map(node->cluster), operation->name->stripe_keys[stripe]));
}

static void after_pin(struct publishing_operation *operation) {
  if (publishing_must_stop(operation)) {
    publishing_complete(operation);
    return;
  }
  for (size_t stripe = 0; stripe < operation->client->stripe_count; stripe++)
    if (operation->orders[stripe].size && !operation->stripe_replies[stripe].has_upload) {
      skip_version(operation, stripe);
      fetch_begin(operation);
      return;
    }
  if (!operation->later_pin_count) {
    pull_pieces(operation);
    return;
  }
  operation->later_pin_count = 0;
  publishing_send_to_stripes(operation, STRIPE_PIN, 0);
  publishing_continue(operation, after_pin);
}

static void after_find(struct publishing_operation *operation) {
  size_t size = 0;
  const struct home_reply *reply = publishing_read_home_reply(operation, &size);
  if (reply && reply->news.version <= operation->call.newer_than) {
    wait_for_version(operation);
    return;
  }
  struct error error;
  tensor_list_clear(&operation->published);
  if (reply)
    publishing_fail(operation, tensor_list_read(reply + 1, size, &operation->published, &error),
                    error.text);
  operation->upload = operation->news.upload;
  operation->data_size = operation->published.data_size;
  if (!publishing_must_stop(operation))
    publishing_send_to_stripes(operation, STRIPE_PIN, operation->later_pin_count);
  publishing_continue(operation, after_pin);
}

void fetch_begin(struct publishing_operation *operation) {
  bool must_stop = publishing_must_stop(operation);
  if (!must_stop)
    publishing_send_to_home(operation, HOME_FIND, operation->call.newer_than);
  publishing_continue(operation, must_stop ? publishing_complete : after_find);
}
