#include "communicator/blame.h"

#include "base/text.h"
#include "communicator/describe.h"
#include "communicator/exchange.h"

#include <stdlib.h>

#define MAX_NAMED_MEMBERS 8

/* A member whose alarm rings this late has not been running. It has not read what the others have
 * sent meanwhile, so it must not blame them. */
#define STOPPED_DELAY SECOND

/* ---- Asking and answering ---- */

struct question {
  pslite_communicator *communicator;
  int rank;
  uint64_t key;
  int32_t answer;
};

static void question_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct question *question = context;
  pslite_communicator *communicator = question->communicator;
  (void)ticket;
  bool is_valid = status == PSLITE_OK && question->answer < communicator->members.worker_count;
  mailbox_lock(communicator->mailbox);
  communicator->probes[question->rank] = (struct probe_result){0, is_valid ? question->answer : -1};
  mailbox_unlock(communicator->mailbox);
  free(question);
}

static void ask(pslite_communicator *communicator, int rank, int64_t now) {
  struct question *question = malloc(sizeof *question);
  if (!question)
    return;
  *question = (struct question){communicator, rank,
                                request_key(communicator->members.by_rank[rank].server, 0, 0), -1};
  struct mailbox *mailbox = communicator->mailbox;
  pslite_transfer transfer = {.keys = &question->key,
                              .out = &question->answer,
                              .out_size = sizeof question->answer,
                              .command = REQUEST_PROBE,
                              .deadline = (double)mailbox->node->settings.peer_timeout / SECOND,
                              .callback = question_ended,
                              .context = question};
  struct error error;
  if (mailbox_issue(mailbox, PSLITE_PULL, &transfer, NULL, &error) == PSLITE_OK)
    communicator->probes[rank] = (struct probe_result){now, -1};
  else
    free(question);
}

void blame_ask_members(struct exchange *exchange) {
  pslite_communicator *communicator = exchange->communicator;
  int64_t now = clock_now();
  if (now - communicator->probed_at < blame_lead_time(exchange))
    return;
  communicator->probed_at = now;
  for (int rank = 0; rank < communicator->members.count; rank++)
    if (rank != communicator->members.own_rank && !communicator->probes[rank].asked_at)
      ask(communicator, rank, now);
}

/* Whether the exchange waits for that member to make its call. */
static bool lacks_call_of(const struct exchange *exchange, int rank) {
  if (exchange->stage >= EXCHANGE_AGREED || exchange->stage == EXCHANGE_AWAITS_STREAM)
    return false;
  if (kind_is_message(exchange->call.kind))
    return rank == exchange->peer;
  const struct member_table *members = members_of(exchange);
  if (rank == members->own_rank || exchange->partners[rank].announcement)
    return false;
  if (exchange->stage == EXCHANGE_QUEUED)
    LIST_EACH (entry, &exchange->communicator->early_notices) {
      const struct notice *notice = notice_at(entry);
      if (notice->call.number == exchange->number &&
          notice->worker == members->by_rank[rank].worker)
        return false;
    }
  return true;
}

/* Returns a member whose call, piece or answer the exchange waits for, or -1. */
static int find_awaited_rank(const struct exchange *exchange) {
  for (int rank = 0; rank < members_of(exchange)->count; rank++)
    if (exchange->partners[rank].awaited)
      return rank;
  return list_empty(&exchange->pushes) || exchange->stage == EXCHANGE_AWAITS_STREAM
             ? -1
             : CONTAINER_OF(exchange->pushes.next, struct push, entry)->rank;
}

int32_t blame_find_awaited_worker(struct mailbox *mailbox) {
  LIST_EACH (entry, &mailbox->exchanges) {
    const struct exchange *exchange = CONTAINER_OF(entry, struct exchange, entry);
    int rank = find_awaited_rank(exchange);
    if (rank >= 0)
      return members_of(exchange)->by_rank[rank].worker;
  }
  return -1;
}

/* ---- Explaining ---- */

static bool is_silent(const struct exchange *exchange, int rank) {
  int64_t asked_at = exchange->communicator->probes[rank].asked_at;
  return asked_at && clock_now() - asked_at >= blame_lead_time(exchange) / 2;
}

/* Follows the answers from a member to a worker that waits for nobody, as far as is known. Returns
 * the member's own worker if they lead in a circle, or back to this member. */
static int find_cause(const struct exchange *exchange, int first) {
  const struct member_table *members = members_of(exchange);
  for (int rank = first, steps = 0; rank != members->own_rank && steps < members->count; steps++) {
    int32_t worker = exchange->communicator->probes[rank].awaited_worker;
    if (worker < 0)
      return members->by_rank[rank].worker;
    if ((rank = members->rank_of_worker[worker]) < 0)
      return worker;
  }
  return members->by_rank[first].worker;
}

static bool is_late_by_itself(const struct exchange *exchange, int rank) {
  return lacks_call_of(exchange, rank) &&
         find_cause(exchange, rank) == members_of(exchange)->by_rank[rank].worker;
}

/* Appends the members that pass `test`, followed by the verb. Returns false if there are none. */
static bool name_members(const struct exchange *exchange,
                         bool (*test)(const struct exchange *exchange, int rank),
                         const char *singular, const char *plural, struct error *error) {
  int count = 0;
  for (int rank = 0; rank < members_of(exchange)->count; rank++)
    if (test(exchange, rank) && ++count <= MAX_NAMED_MEMBERS)
      text_append(error->text, sizeof error->text, "%s%s", count > 1 ? ", " : "",
                  describe_rank(exchange->communicator, rank).text);
  if (count > MAX_NAMED_MEMBERS)
    text_append(error->text, sizeof error->text, " and %d more", count - MAX_NAMED_MEMBERS);
  if (count)
    text_append(error->text, sizeof error->text, " %s", count > 1 ? plural : singular);
  return count;
}

static bool name_late_members(const struct exchange *exchange, struct error *error) {
  const char *singular = exchange->call.kind == PSLITE_SEND      ? "has not received the message"
                         : exchange->call.kind == PSLITE_RECEIVE ? "has not sent the message"
                                                                 : "has not called it";
  if (name_members(exchange, is_late_by_itself, singular, "have not called it", error))
    return true;
  for (int rank = 0; rank < members_of(exchange)->count; rank++)
    if (lacks_call_of(exchange, rank)) {
      text_append(error->text, sizeof error->text,
                  "%s keeps worker %d waiting in another operation",
                  describe_worker(exchange->communicator, find_cause(exchange, rank)).text,
                  members_of(exchange)->by_rank[rank].worker);
      return true;
    }
  return false;
}

static bool is_silent_partner(const struct exchange *exchange, int rank) {
  return is_silent(exchange, rank) &&
         (!kind_is_message(exchange->call.kind) || exchange->peer == rank ||
          exchange->peer == PSLITE_ANY_MEMBER);
}

void blame_explain(const struct exchange *exchange, int64_t delay, struct error *error) {
  pslite_communicator *communicator = exchange->communicator;
  error_set(error, "it timed out after %s, because ", duration_text(exchange->timeout).text);
  char *text = error->text;
  if (exchange->stage == EXCHANGE_AWAITS_STREAM) {
    text_append(text, sizeof error->text, "the work on the GPU stream of %s has not ended",
                describe_rank(communicator, communicator->members.own_rank).text);
    return;
  }
  if (delay >= STOPPED_DELAY) {
    text_append(text, sizeof error->text, "%s was stopped, or got no processor time",
                describe_rank(communicator, communicator->members.own_rank).text);
    return;
  }
  if (name_late_members(exchange, error) ||
      name_members(exchange, is_silent_partner, "does not answer", "do not answer", error))
    return;
  bool lacks_sender = exchange->call.kind == PSLITE_RECEIVE && exchange->peer == PSLITE_ANY_MEMBER;
  text_append(text, sizeof error->text, "%s",
              lacks_sender ? "no member has sent the message"
                           : "its values were still on their way. Allow it more time");
}
