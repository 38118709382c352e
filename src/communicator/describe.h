/* Puts calls and members into words, for error messages. No lock is needed. */
#ifndef PSLITE_COMMUNICATOR_DESCRIBE_H
#define PSLITE_COMMUNICATOR_DESCRIBE_H

#include "communicator/state.h"

struct description {
  char text[HOST_CAPACITY + 160];
};

/* Returns a text such as "an all-reduce". */
const char *describe_kind(int kind);

/* Returns a text such as "rank 2 (worker 5 at 192.0.2.7)". For a worker that is no member, it has
 * only the part in brackets. */
struct description describe_worker(const pslite_communicator *communicator, int worker);
struct description describe_rank(const pslite_communicator *communicator, int rank);

/* Returns PSLITE_REJECTED, with a message that names both calls, unless the two fit together.
 * `ours` is what this member announces to the member that announced `theirs`. */
pslite_status compare_announcements(const struct announcement *ours,
                                    const struct announcement *theirs, struct error *error);

#endif
