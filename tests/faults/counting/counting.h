/* A worker that counts on the servers of `pslite serve`, and so proves that each of its pushes is
 * applied exactly once. It takes orders and reports events as the node in ../node does.
 *
 * Every value is an array of floats, of which number i belongs to worker i % workers. A push adds 1
 * to the worker's own numbers. Each stream below has a thread, and ends at its first violation. */
#ifndef FAULTS_COUNTING_H
#define FAULTS_COUNTING_H

#include "../node/node.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The order `count` takes a bit for each. ROUNDS_AND_SUMS is ROUNDS with an all-reduce after each
 * round, so a worker has only one of the two. */
enum stream_kind { PUSHES, TABLE_PUSHES, ROUNDS, TABLE_ROUNDS, ROUNDS_AND_SUMS, STREAM_KINDS };

struct stream {
  enum stream_kind kind;
  pslite_node *node;
  size_t rank, workers;
  uint64_t random;
  unsigned pause_ms;
  /* A pull that is sent again after a loss can see pushes that were in flight behind it. */
  bool may_see_later_pushes;
  pthread_t thread;
  atomic_bool is_stopping;
  _Atomic int64_t steps;
};

extern const char *const stream_names[STREAM_KINDS];

/* Opens a table in which a push of -1 adds 1. Returns NULL after a violation. */
pslite_table *open_counting_table(const struct stream *stream, size_t dim);
/* Waits for a call, and releases its ticket. A failure is a violation. */
bool complete(const struct stream *stream, pslite_status issued, pslite_ticket *const *ticket);

/* Pauses between two steps of a stream. `hurry` ends the present pauses, and those that would begin
 * in the next `milliseconds`. A test so gets a heavy load only when it applies a fault. */
void rest(const struct stream *stream);
void hurry(long milliseconds);

/* The threads' functions, which take a stream. The first is for PUSHES and TABLE_PUSHES. The second
 * is for the kinds that all workers do together, and ends when any of the workers is stopping. */
void *count_alone(void *argument);
void *count_together(void *argument);

#endif
