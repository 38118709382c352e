#include "transport/message/passing.h"

#include "pslite/aggregate.h"

/* Passing is paid for from an allowance, which grows by each byte that a large message sends, up to
 * a window. A message that passes pays its cost in credit. Comparing two messages costs this much,
 * and one more for each pair of keys. So neither small messages nor the comparisons can take more
 * than about half of a large message's time. */
#define COMPARISON_COST 256

static bool is_large(const struct link *link, const struct outgoing *message) {
  return outgoing_size(message) > link->terms.window;
}

static bool pay(struct sender *sender, uint64_t cost) {
  if (cost > sender->allowance)
    return false;
  sender->allowance -= cost;
  return true;
}

static const uint64_t *keys_of(const struct outgoing *message) {
  return message->wire.head.type == WIRE_REQUEST ? message->keys : message->request_keys;
}

/* The applications are not compared, because the summing server has two for the same values. */
static bool are_independent(struct sender *sender, const struct outgoing *message,
                            const struct outgoing *earlier) {
  const uint64_t *ours = keys_of(message), *theirs = keys_of(earlier);
  size_t our_count = message->wire.key_count, their_count = earlier->wire.key_count;
  if (!ours || !theirs || !pay(sender, (uint64_t)our_count * their_count))
    return false;
  for (size_t i = 0; i < our_count; i++)
    for (size_t j = 0; j < their_count; j++)
      if (ours[i] == theirs[j])
        return false;
  return true;
}

/* A request that accepts the loss of values concerns every key, not only its own. The
 * changes that a server passes on to a follower keep their order. */
static bool may_pass(struct link *link, const struct outgoing *message, int64_t ordinary) {
  struct sender *sender = &message_link_of(link)->sender;
  uint64_t size = outgoing_size(message);
  if (!sender->allowance || size > link->terms.window / 4 ||
      message->wire.command == PSLITE_COMMAND_ACCEPT_LOSS || message->wire.extension.origin)
    return false;
  bool passes_large = false;
  struct list *lists[] = {&sender->sending, &sender->waiting};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    LIST_EACH (entry, lists[i]) {
      const struct outgoing *earlier = CONTAINER_OF(entry, struct outgoing, entry);
      if (!pay(sender, COMPARISON_COST)) {
        sender->allowance = 0;
        return false;
      }
      if (earlier->queued.key != ordinary)
        continue;
      if (!are_independent(sender, message, earlier))
        return false;
      passes_large |= is_large(link, earlier);
    }
  return passes_large && pay(sender, link->terms.frame_cost + size);
}

int64_t passing_choose_position(struct link *link, const struct outgoing *message) {
  if (is_large(link, message))
    message_link_of(link)->sender.allowance = link->terms.window;
  int64_t ordinary = -2 * (int64_t)message->wire.priority;
  return ordinary - may_pass(link, message, ordinary);
}

void passing_note_sent(struct link *link, const struct outgoing *message, size_t size) {
  struct sender *sender = &message_link_of(link)->sender;
  if (is_large(link, message))
    sender->allowance = min_size(sender->allowance + size, link->terms.window);
}
