/* `pslite status`: a job's report, what follows from it, and the two ways to print them. */
#ifndef PSLITE_TOOLS_STATUS_STATUS_H
#define PSLITE_TOOLS_STATUS_STATUS_H

#include <pslite/inspect.h>

#include <stdbool.h>

/* One of the job's ranks. */
struct party {
  unsigned role;
  int rank;                       /* -1: it has none yet */
  const pslite_node_report *node; /* NULL: it has not joined */
};

struct parties {
  struct party *list;
  size_t count;
};

/* Something that the job is waiting for. */
struct wait {
  const char *kind; /* for scripts */
  char subject[160];
  const char *note; /* may be NULL */
  double seconds;
  struct parties awaited;
};

#define MAX_WAITS 12 /* the start, silence, seven barriers, the finish, and two for requests */

struct findings {
  struct wait waits[MAX_WAITS];
  size_t wait_count;
  struct parties stragglers; /* awaited for a while, and waiting for nobody themselves */

  uint64_t served_bytes; /* by all servers; 0 before the first request, or if one is silent */
  const pslite_node_report *busiest; /* of the servers, or NULL */
  double imbalance;                  /* its bytes over their mean */
};

/* findings.c. False when out of memory; clear the findings either way. */
bool findings_draw(struct findings *findings, const pslite_job_report *job);
void findings_clear(struct findings *findings);

/* The scheduler's, as "NAME=value" settings; "" leaves one to the environment. */
struct address {
  char host[320];
  char port[64];
};

/* borrow.c. Makes the job's variables in another process this one's. Says why if it can't. */
bool borrow_settings(int process, struct address *address);

/* words.c */
const char *role_name(unsigned roles);
const char *phase_name(pslite_phase phase);
const char *node_state(const pslite_node_report *node);

/* Of a node that has answered, over its latest interval. */
#define RATE(node, counter)                                                                        \
  ((node)->interval > 0                                                                            \
       ? (double)((node)->stats->counter - (node)->earlier_stats->counter) / (node)->interval      \
       : 0)

void print_table(const pslite_job_report *job, const struct findings *findings);
void print_json(const pslite_job_report *job, const struct findings *findings);

#endif
