/* An application whose handler records what it sees, and does what each request's command says. */
#ifndef PSLITE_TESTS_PROBE_H
#define PSLITE_TESTS_PROBE_H

#include "support/job.h"
#include "support/requests.h"

#define PROBE_MAX_SIGHTINGS 1024
#define PROBE_MAX_KEYS 8
#define PROBE_REJECTION "the probe says no"

/* Any other command is answered at once. A pull gets, for each key, the pattern with that seed. */
enum {
  PROBE_HOLD = 1,  /* keep the values, and leave the answer to probe_answer */
  PROBE_BLOCK = 2, /* stay in the handler until `open` */
  PROBE_REJECT = 3
};

struct sighting {
  int server;
  pthread_t thread;
  pslite_request fields;   /* a copy, whose pointers are stale */
  pslite_request *request; /* if it is held */
  uint64_t keys[PROBE_MAX_KEYS], lengths[PROBE_MAX_KEYS];
  bool patterned; /* the values were the pattern with seed PROBE_SEED */
};

#define PROBE_SEED 77

struct probe {
  uint32_t app;
  pslite_worker *worker; /* of rank 0; places by remainder */
  atomic_bool open;
  atomic_size_t seen; /* only the first sightings are recorded */

  struct sighting sightings[PROBE_MAX_SIGHTINGS];
  struct job *job;
  pthread_mutex_t lock;
  struct probe_server {
    struct probe *probe;
    int rank;
  } servers[JOB_MAX_RANKS];
};

/* probe_create, then probe_serve on every server. It is freed with the job. */
struct probe *probe_open(struct job *job);

struct probe *probe_create(struct job *job);
void probe_serve(struct probe *probe, int server, uint32_t flags);

/* A sighting that must have been made. Reading through this orders it after the handler's write in
 * a way that ThreadSanitizer can see, which a van does not. */
const struct sighting *probe_sighting(struct probe *probe, size_t index);

/* Waits until there is a sighting with that index. */
const struct sighting *probe_await(struct probe *probe, size_t index);

/* Waits for that sighting, which is of a held request, and answers it. */
void probe_answer(struct probe *probe, size_t index);

/* The index of the first sighting that begins with `key`, or -1; and how many there are. */
int probe_find(struct probe *probe, uint64_t key);
int probe_count(struct probe *probe, uint64_t key);

/* Leaves the handler of that server blocked, and returns the ticket of the request that did it. */
pslite_ticket *probe_block(struct probe *probe, int server);

/* Asserts that a push and a pull to every server work. */
void assert_usable(struct probe *probe);

#endif
