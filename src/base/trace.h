/* Writes requests as JSON trace events to the file that PSLITE_TRACE names. All nodes that can see
 * the file append to it under a lock, and the file is valid JSON between their writes. A separate
 * thread formats and writes the events. If that thread falls behind, requests are left out and
 * counted. */
#ifndef PSLITE_BASE_TRACE_H
#define PSLITE_BASE_TRACE_H

#include "base/log.h"

struct trace;

/* One request, as its worker or its server saw it. */
struct trace_span {
  unsigned role;      /* the role of the node that records the span */
  unsigned operation; /* PSLITE_PUSH, PSLITE_PULL or both */
  int peer;
  uint32_t app;
  int32_t priority;
  pslite_status status;
  uint64_t first_key;
  uint64_t key_count;
  uint64_t pushed_bytes;
  uint64_t pulled_bytes;
  int64_t began;
  int64_t ended;
};

/* Returns NULL if `path` is "". If the file cannot be written, it logs a warning and returns NULL.
 * `log` must outlive the trace. */
struct trace *trace_open(const char *path, struct log *log);

/* Starts writing, once the ranks are known. A rank is -1 if the node lacks that role. If `empties`
 * is true, this discards an earlier job's trace, so no node of this job may have recorded anything
 * yet. `trace` may be NULL. */
void trace_start(struct trace *trace, int server_rank, int worker_rank, bool empties);

/* Any thread may call. Never waits for the file. */
void trace_record(struct trace *trace, const struct trace_span *span);

/* Writes the remaining spans and frees the trace. Call it after the last trace_record. `trace` may
 * be NULL. */
void trace_close(struct trace *trace);

#endif
