/* Servers that join and leave a test job. Only the main thread calls these functions. */
#ifndef PSLITE_TESTS_RESIZING_H
#define PSLITE_TESTS_RESIZING_H

#include "support/job.h"

#define WITH_REPLICAS "PSLITE_REPLICAS=2"

/* Starts one more server, and enters it in `job->servers`, which may raise `job->server_count`. The
 * caller makes it serve, and it then gets its shards. */
struct job_member *job_add_server(struct job *job);

/* Drains a server, and finishes its node. */
void job_drain_server(struct job *job, int rank);

/* Makes a server leave, and waits until its replicas have taken over and have new replicas. */
void job_lose_server(struct job *job, int rank);

/* Waits until exactly the running servers own shards, none is moving, and each has the replica that
 * it can have. */
void job_await_shards(struct job *job);

/* The caller frees the report. */
pslite_job_report *job_inspect(struct job *job);

#endif
