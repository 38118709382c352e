/* A handler of application 0 that keeps the latest value of each key of push_numbered, and has the
 * three shard operations. */
#ifndef PSLITE_TESTS_SNAPSHOT_HANDLER_H
#define PSLITE_TESTS_SNAPSHOT_HANDLER_H

#include "snapshot/rig.h"

enum { KEY_COUNT = 200, WIDTH = 3, MOST_THREADS = 3 };

/* Each thread has its own values and takes no lock, so ThreadSanitizer sees an operation that runs
 * on another thread. */
struct values {
  float numbers[MOST_THREADS][KEY_COUNT][WIDTH];
  bool uses_one_part;
  atomic_bool fails, never_ends, ignores_a_refusal;
  atomic_int abandoned;
  atomic_int overwritten; /* imports of a key that had a value */
};

/* The `context` of these two is a struct values. */
void handle(void *context, pslite_request *request);
pslite_status export_shards(void *context, pslite_shard_call *call);

/* These two give a server the shard operations, and then the handler. */
struct values *serve_shards(struct job_member *server, uint32_t flags, const char *declaration);
void serve_values(struct job_member *server, struct values *values);

/* Does both. With a `folder`, the server loads its own shards before it serves. */
struct values *serve(struct job *job, int rank, uint32_t flags, const char *declaration,
                     const char *folder);

#endif
