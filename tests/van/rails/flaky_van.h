/* A van within one thread whose rails a test can slow down, cut and reset. It uses every freedom
 * that van.h gives: it reads bodies late, places ahead, stops later, and goes on touching landings
 * and bodies until it has stopped. A listener's address is the number of its rail. */
#ifndef PSLITE_TESTS_VAN_RAILS_FLAKY_VAN_H
#define PSLITE_TESTS_VAN_RAILS_FLAKY_VAN_H

#include "van/van.h"

struct flaky_rail {
  size_t speed; /* the bytes that it carries to each end in one poll */
  bool is_cut;  /* nothing passes, and nobody is told */
  size_t carried;
  unsigned connections; /* that have ever been accepted */
  struct van_endpoint *listener;
};

extern struct flaky_rail flaky_rails[VAN_MAX_RAILS];

/* A test may set its `reach` before it opens the van. The rail's number is its `port`. */
extern struct van_ops flaky_van;

/* Fails one end of each of the rail's connections. The other end learns of it when that one stops.
 */
void flaky_reset(unsigned rail, bool at_listener);

/* Returns how many of the rail's connections are open at the connecting end. */
unsigned flaky_count_open(unsigned rail);

void flaky_seed(uint64_t seed);
size_t flaky_random(size_t bound);

#endif
