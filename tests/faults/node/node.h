/* A node for the fault suite. It takes its settings from the environment and one order per line of
 * stdin, and writes each result and event as a line of JSON. At the end of stdin it leaves the job.
 * It exits with 0 however the job went: any other exit is a crash or a sanitizer's finding. */
#ifndef PSLITE_TESTS_FAULT_NODE_H
#define PSLITE_TESTS_FAULT_NODE_H

#include "pslite/pslite.h"
#include "support/pattern.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_SERVERS 8
#define MOST_WORKERS 8

/* Requests of the plain application are answered after `command` milliseconds, or never. */
enum { PLAIN_APP = 0, TRAFFIC_APP = 1, SUMMING_APP = 2, NEVER_ANSWER = -1 };

/* Checked traffic: each key is a counter at its server, to which a push-pull adds one. Both ways
 * the value is a stamp and then a pattern seeded by the stamp's `sequence`. */
struct stamp {
  char marker[16];      /* DATA_MARKER, for a test to look for on the wire */
  uint64_t incarnation; /* of the sender */
  uint64_t sequence;    /* rises with each request for the key */
  uint64_t count;       /* in an answer: the counter */
};

#define DATA_MARKER "values in clear"
#define COMMAND_MARKER "command in clear"
#define KEYS_PER_LINK 4

/* An event is report_begin, any fields, and report_end. Any thread may report. */
void report_begin(const char *event);
void report_text(const char *name, const char *text);
void report_number(const char *name, int64_t number);
void report_status(pslite_status status); /* with the thread's last error */
void report_end(void);

/* Reports that the library broke a promise. */
__attribute__((format(printf, 1, 2))) void report_violation(const char *format, ...);
void require_ok(pslite_status status);

struct order {
  const char *word; /* NULL ends a table of orders */
  void (*run)(const long *numbers);
};

void obey(const struct order *orders, char *line);
void answer(const char *order, pslite_status status);
/* cut SCHEDULER_PORT: shuts down this process's data sockets behind the library's back. */
void order_cut(const long *numbers);

uint32_t own_incarnation(pslite_node *node);

/* Sets the handlers that the node's roles call for. */
void serving_start(pslite_node *node);
int64_t serving_handled(void); /* requests of the plain application */

/* Opens an application on which key k lies on server k % server_count. */
pslite_worker *open_application(pslite_node *node, uint32_t app);

/* A thread for each server, which pauses between rounds. Sizes go up to `largest`. */
void traffic_start(pslite_node *node, size_t largest, unsigned pause_ms);
void traffic_report(int server); /* the fields of an event */
void traffic_stop(void);

/* A worker's group, with one call in flight at a time. Each worker gives its rank plus one for
 * every number, and a result other than their sum is a violation. */
enum call_kind { ALL_REDUCE, BROADCAST, ROUND };
pslite_status group_open(pslite_node *node);
pslite_status group_begin(enum call_kind kind, size_t count);
pslite_status group_end(void);

/* A communicator of all workers. The orders after the first use the one that was opened last. */
pslite_status communicator_open(pslite_node *node, long name, double timeout);
/* Repeats a large all-reduce or broadcast until one fails. Reports "repeating" after the first. */
pslite_status communicator_repeat(enum call_kind kind);
/* Does a barrier, or sends an empty message to `peer`, and waits for it. */
pslite_status communicator_perform(pslite_operation_kind kind, int peer);

#endif
