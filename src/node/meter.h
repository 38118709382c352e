/* Samples a node's counters, so that one question yields its rates and how long it has stood still.
 * For the control thread only. Zero is a fresh meter. */
#ifndef PSLITE_NODE_METER_H
#define PSLITE_NODE_METER_H

#include "control/control.h"

#define METER_SAMPLES 6

struct meter {
  struct sample {
    int64_t time;
    pslite_stats stats;
  } samples[METER_SAMPLES]; /* a ring */
  uint64_t count;
  int64_t worker_moved_at;
  int64_t server_moved_at;
};

void meter_tick(pslite_node *node, int64_t now);
void meter_report(pslite_node *node, struct control_report *report);

#endif
