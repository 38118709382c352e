#include "van/pairing.h"

#include "van/addresses.h"
#include "van/affinity.h"

/* A default route says no more about a pair than no route does. Addresses that are not IP addresses
 * are all equally good. */
static enum affinity rate_pair(const struct van_ops *van, const struct van_rail *own,
                               const struct van_address *listener, unsigned theirs) {
  struct van_address address;
  van_address_take_rail(van, listener, theirs, &address);
  if (address.ip_count == 0)
    return AFFINITY_ROUTE;
  enum affinity affinity = own ? affinity_to_peer(own, &address) : AFFINITY_NO_ROUTE;
  return affinity < AFFINITY_ROUTE ? AFFINITY_NO_ROUTE : affinity;
}

void pairing_match(const struct van_ops *van, const struct van_rail *const *own, unsigned count,
                   const struct van_address *listener, unsigned *partners) {
  unsigned their_count = van_address_count_rails(listener);
  int scores[VAN_MAX_RAILS * VAN_MAX_RAILS] = {0};
  for (unsigned ours = 0; ours < count; ours++) {
    partners[ours] = PAIRING_NONE;
    for (unsigned theirs = 0; theirs < their_count; theirs++)
      scores[ours * VAN_MAX_RAILS + theirs] =
          2 * (int)rate_pair(van, own[ours], listener, theirs) + (ours == theirs);
  }
  for (size_t left = min_size(count, their_count); left > 0; left--) {
    unsigned best = 0;
    for (unsigned pair = 1; pair < COUNT_OF(scores); pair++)
      best = scores[pair] > scores[best] ? pair : best;
    unsigned ours = best / VAN_MAX_RAILS, theirs = best % VAN_MAX_RAILS;
    partners[ours] = theirs;
    for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
      scores[ours * VAN_MAX_RAILS + i] = scores[i * VAN_MAX_RAILS + theirs] = 0;
  }
}

unsigned pairing_choose(const struct van_ops *van, const struct van_rail *own,
                        const struct van_address *listener, unsigned turn) {
  unsigned equals[VAN_MAX_RAILS], count = 0, last_resort = 0;
  int best = 2 * AFFINITY_ROUTE;
  for (unsigned theirs = 0; theirs < van_address_count_rails(listener); theirs++) {
    bool is_spare = van_address_is_spare(listener, theirs);
    if (is_spare)
      last_resort = theirs;
    int score = 2 * (int)rate_pair(van, own, listener, theirs) + !is_spare;
    if (score > best) {
      best = score;
      count = 0;
    }
    if (score == best)
      equals[count++] = theirs;
  }
  return count ? equals[turn % count] : last_resort;
}
