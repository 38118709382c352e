/* A whole job as nodes of this process, on a free port, over the van under test. Only the main
 * thread calls these functions. */
#ifndef PSLITE_TESTS_JOB_H
#define PSLITE_TESTS_JOB_H

#include "support/harness.h"

#define JOB_MAX_RANKS 8
#define JOB_MAX_SETTINGS 4
#define JOINT (PSLITE_SERVER | PSLITE_WORKER)

struct job_plan {
  int servers, workers, joints;
  /* "NAME=value", for every node and for the nodes of one role. The last for a name wins. */
  const char *settings[JOB_MAX_SETTINGS];
  const char *server_settings[JOB_MAX_SETTINGS];
  const char *worker_settings[JOB_MAX_SETTINGS];
  const char *van; /* that every link must have; NULL: the van under test; "": any */
};

struct job_member {
  struct job *job;
  unsigned roles;
  const char *setting; /* one more, for this node alone */
  uint32_t flags;
  pslite_node *node; /* NULL unless it is running */

  /* The call that runs on a thread of its own, and how it ended. */
  pthread_t thread;
  bool busy;
  unsigned barrier_roles;
  atomic_bool returned;
  pslite_status status;
  char error[2048];

  /* What `peer_changed` was told. */
  atomic_int losses, replacements;
  atomic_uint changed_role;
  atomic_int changed_rank;

  char log[16 * KIB]; /* under the lock of all logs */
};

struct job {
  struct job_plan plan;
  int port, port_holder;
  /* The scheduler, the servers, the workers, the joint nodes. */
  struct job_member members[2 * JOB_MAX_RANKS + 1];
  int member_count;
  int server_count, worker_count; /* joint nodes count in both */
  /* By rank, once started. */
  struct job_member *servers[JOB_MAX_RANKS], *workers[JOB_MAX_RANKS];
  uint32_t last_app;
  struct job_cleanup *cleanups;
  struct job *next;
};

#define PLAN(...) (&(struct job_plan){__VA_ARGS__})

/* Starts every node, and asserts that they are up and linked by the right van. */
struct job *job_start(const struct job_plan *plan);

/* Finishes every node that still runs, asserts that they all give `expected`, and frees the job. */
void job_finish_with(struct job *job, pslite_status expected);
void job_finish(struct job *job);

/* Two servers and two workers with default settings, for the tests that leave a job healthy. */
struct job *job_shared(void);
void job_finish_shared(void);

/* The steps of job_start, for tests of starting: create, begin every member's start, and gather. */
struct job *job_create(const struct job_plan *plan);
struct job *job_begin(struct job *job);
void job_gather(struct job *job);

/* Each begins a blocking call on a thread; member_join waits for it and returns its status. */
void member_begin_start(struct job_member *member);
void member_begin_barrier(struct job_member *member, unsigned roles);
void member_begin_finish(struct job_member *member);
pslite_status member_join(struct job_member *member);

/* Begins pslite_connect for a new guest, with no counts and no job id. `setting` may be NULL. The
 * guest lives as long as the job, but job_finish does not end it. */
struct job_member *job_begin_guest(struct job *job, const char *setting);

void member_leave(struct job_member *member, const char *reason);

/* How many of the node's messages have `words`. Each begins with its level, as in "warning: ". */
int member_logged(struct job_member *member, const char *words);

pslite_stats member_stats(struct job_member *member);
pslite_peer_info member_peer(struct job_member *member, unsigned role, int rank);

/* Calls `cleanup(object)` when all the job's nodes are gone. */
void job_defer(struct job *job, void (*cleanup)(void *), void *object);

/* Zeroed, and freed when all the job's nodes are gone: for the context of a handler. */
void *job_memory(struct job *job, size_t size);

/* Key k lies on server k % server_count. */
int place_by_remainder(void *context, uint64_t key, int server_count);

/* A handle on `app` that places by remainder. `app` may be one that the library serves itself. */
pslite_worker *job_open_worker(struct job *job, int rank, uint32_t app, uint32_t flags);

/* Serves a new application, job->last_app, on every server, and opens it on worker 0. */
pslite_worker *job_serve(struct job *job, pslite_server_options options);

/* Prints the logs of every job that has not ended. For any thread. */
void job_print_logs(void);

#endif
