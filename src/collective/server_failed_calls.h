/* Remembers which all-reduces and broadcasts have failed, so that a worker that makes such a call
 * later learns why, and does not wait. Any thread may call. The lock is taken after any other. */
#ifndef PSLITE_COLLECTIVE_SERVER_FAILED_CALLS_H
#define PSLITE_COLLECTIVE_SERVER_FAILED_CALLS_H

#include "collective/collective.h"

#include <pthread.h>
#include <stdatomic.h>

/* Once a failure has been forgotten, its call and all earlier calls count as failed. */
#define REMEMBERED_FAILURES 1024

struct failed_call {
  uint64_t id;
  struct failure failure;
};

struct failed_calls {
  int server_rank;
  atomic_size_t count;           /* includes the forgotten ones */
  pthread_mutex_t lock;          /* guards the rest */
  uint64_t first_remembered;     /* one more than the highest id that has been forgotten */
  uint64_t first_of_this_server; /* earlier calls may have failed on the server that was lost */
  struct failed_call latest[REMEMBERED_FAILURES];
};

/* `calls` must be zeroed. */
void failed_calls_init(struct failed_calls *calls, int server_rank);
void failed_calls_destroy(struct failed_calls *calls);

/* Returns the failure of a call, or PSLITE_OK. It takes no lock as long as no call has failed. */
pslite_status failed_calls_check(struct failed_calls *calls, uint64_t id, struct error *error);

void failed_calls_add(struct failed_calls *calls, uint64_t id, pslite_status status,
                      const char *message);

/* Makes every call before `id` count as failed. A server that replaces a lost one does this. */
void failed_calls_add_earlier(struct failed_calls *calls, uint64_t id);

#endif
