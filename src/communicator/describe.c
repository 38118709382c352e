#include "communicator/describe.h"

#include "base/text.h"

#include <inttypes.h>
#include <string.h>

const char *describe_kind(int kind) {
  static const char *const names[] = {"a barrier",   "an all-reduce", "a reduce",
                                      "a broadcast", "an all-gather", "a reduce-scatter",
                                      "a gather",    "a scatter",     "an all-to-all",
                                      "a send",      "a receive"};
  return kind >= PSLITE_BARRIER && kind <= PSLITE_RECEIVE ? names[kind - PSLITE_BARRIER]
                                                          : "an unknown operation";
}

struct description describe_worker(const pslite_communicator *communicator, int worker) {
  struct description description = {""};
  int rank = communicator->members.rank_of_worker[worker];
  struct member_name name =
      cluster_member_name(communicator->mailbox->node->cluster, PSLITE_WORKER, worker);
  if (rank < 0)
    text_append(description.text, sizeof description.text, "%s", name.text);
  else
    text_append(description.text, sizeof description.text, "rank %d (%s)", rank, name.text);
  return description;
}

struct description describe_rank(const pslite_communicator *communicator, int rank) {
  return describe_worker(communicator, communicator->members.by_rank[rank].worker);
}

/* Returns a text such as "rank 1 called a reduce (sum) of 400 bytes of float32 with root 0". */
static struct description describe_call(const struct announcement *call) {
  struct description description = {""};
  char *text = description.text;
  size_t capacity = sizeof description.text;
  text_append(text, capacity, "rank %d called %s", call->rank, describe_kind(call->kind));
  if (kind_reduces(call->kind) && (uint32_t)call->reduction <= PSLITE_REDUCTION_XOR)
    text_append(text, capacity, " (%s)", reduction_name((pslite_reduction)call->reduction));
  if (call->kind != PSLITE_BARRIER)
    text_append(text, capacity, " of %" PRIu64 " bytes", call->size);
  if (text_is_word(call->type, sizeof call->type) && call->type[0])
    text_append(text, capacity, " of %s", call->type);
  if (kind_has_root(call->kind))
    text_append(text, capacity, " with root %d", call->root);
  if (kind_is_message(call->kind))
    text_append(text, capacity, " with tag %d", call->tag);
  return description;
}

static bool are_same_call(const struct announcement *a, const struct announcement *b) {
  return (a->kind == b->kind || (kind_is_message(a->kind) && kind_is_message(b->kind))) &&
         a->reduction == b->reduction && a->root == b->root &&
         memcmp(a->type, b->type, sizeof a->type) == 0;
}

pslite_status compare_announcements(const struct announcement *ours,
                                    const struct announcement *theirs, struct error *error) {
  if (ours->members_hash != theirs->members_hash)
    return FAIL(error, PSLITE_REJECTED,
                "two of its members have opened it with different lists of members. Give all the "
                "same list, in the same order. After a member has been replaced, use a new name");
  bool is_same_call = are_same_call(ours, theirs);
  if (is_same_call && ours->sends == theirs->expects && theirs->sends == ours->expects)
    return PSLITE_OK;
  const struct announcement *low = ours->rank < theirs->rank ? ours : theirs;
  const struct announcement *high = low == ours ? theirs : ours;
  error_set(error, "%s, but %s", describe_call(low).text, describe_call(high).text);
  const struct announcement *sender = low->sends != high->expects ? low : high;
  const struct announcement *receiver = sender == low ? high : low;
  if (is_same_call)
    text_append(error->text, sizeof error->text,
                ". Rank %d has %" PRIu64 " bytes for rank %d, which expects %" PRIu64, sender->rank,
                sender->sends, receiver->rank, receiver->expects);
  return PSLITE_REJECTED;
}
