/* `pslite status` asks the scheduler for a report of the job, analyzes the report, and prints both
 * as a table or as JSON. */
#ifndef PSLITE_TOOLS_STATUS_STATUS_H
#define PSLITE_TOOLS_STATUS_STATUS_H

#include <pslite/inspect.h>

#include <stdbool.h>

/* A node that the job is waiting for, in one of its roles. */
struct awaited {
  unsigned role;
  int rank;                       /* -1 if the node has no rank yet */
  const pslite_node_report *node; /* NULL if the node has not joined */
};

struct awaited_list {
  struct awaited *entries;
  size_t count;
};

/* Something that the job is waiting for. */
struct wait {
  const char *kind; /* the "kind" in the JSON */
  char subject[160];
  const char *note; /* may be NULL */
  double seconds;
  struct awaited_list awaited;
};

#define MAX_WAITS 12 /* one start, one silence, seven barriers, one finish, two for requests */

/* What follows from one report. It points into that report, which must outlive it. */
struct analysis {
  struct wait waits[MAX_WAITS];
  size_t wait_count;
  struct awaited_list stragglers; /* awaited for long, and not waiting for another node */

  uint64_t served_bytes; /* by all servers; 0 before the first request, or if one is silent */
  const pslite_node_report *busiest; /* the server with the most bytes, or NULL */
  double imbalance;                  /* that server's bytes divided by the mean */
};

/* waits.c. Fills the waits and the stragglers, in an analysis that starts as zeros. Returns false
 * when out of memory. Call analysis_free afterwards in either case. */
bool analyze_waits(struct analysis *analysis, const pslite_job_report *job);
void analysis_free(struct analysis *analysis);

/* load.c. Fills the fields about the servers' load, in an analysis that starts as zeros. */
void analyze_load(struct analysis *analysis, const pslite_job_report *job);

/* names.c */
const char *role_name(unsigned roles);
const char *phase_name(pslite_phase phase);
const char *move_stage_name(pslite_move_stage stage);
const char *node_state(const pslite_node_report *node);

/* How much a counter grew per second in the node's latest interval. `node->stats` must not be NULL.
 */
#define RATE(node, counter)                                                                        \
  ((node)->interval > 0                                                                            \
       ? (double)((node)->stats->counter - (node)->earlier_stats->counter) / (node)->interval      \
       : 0)

/* print_table.c and print_json.c */
void print_table(const pslite_job_report *job, const struct analysis *analysis);
void print_json(const pslite_job_report *job, const struct analysis *analysis);

#endif
