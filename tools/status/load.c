/* Works out from a job's report how evenly its servers are loaded. */
#include "status/status.h"

void analyze_load(struct analysis *analysis, const pslite_job_report *job) {
  int servers = 0, vacant = 0;
  uint64_t bytes = 0;
  const pslite_node_report *busiest = NULL;
  for (size_t i = 0; i < job->node_count; i++) {
    const pslite_node_report *node = job->nodes[i];
    vacant += node->server_state == PSLITE_SERVER_VACANT;
    if (!(node->roles & PSLITE_SERVER) || !node->stats)
      continue;
    servers++;
    bytes += node->stats->served_bytes;
    if (node->stats->served_requests &&
        (!busiest || node->stats->served_bytes > busiest->stats->served_bytes))
      busiest = node;
  }
  if (!busiest || !bytes || servers + vacant < job->server_count)
    return;
  analysis->served_bytes = bytes;
  analysis->busiest = busiest;
  analysis->imbalance = (double)busiest->stats->served_bytes * (double)servers / (double)bytes;
}
