/* Keeps recent samples of a node's counters. A single status query can then show the node's rates,
 * and how long it has been idle. Only the control thread may use it. A zeroed meter is ready for
 * use. */
#ifndef PSLITE_NODE_METER_H
#define PSLITE_NODE_METER_H

#include "control/control.h"

#define METER_SAMPLES 6

struct meter {
  struct sample {
    int64_t time;
    pslite_stats stats;
  } samples[METER_SAMPLES]; /* a ring buffer */
  uint64_t count;
  int64_t worker_active_at;
  int64_t server_active_at;
};

void meter_tick(pslite_node *node, int64_t now);
void meter_report(pslite_node *node, struct control_report *report);

#endif
