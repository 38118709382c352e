/* The file of PSLITE_TRACE: requests as JSON trace events. All nodes that can see the file add to
 * it, under a lock, and it is whole JSON between their writes. A thread of its own formats and
 * writes; when that falls behind, requests are left out and counted. */
#ifndef PSLITE_BASE_TRACE_H
#define PSLITE_BASE_TRACE_H

#include "base/log.h"

struct trace;

/* A request's life at one of its two ends. */
struct trace_span {
  unsigned role;      /* this end's */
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

/* Returns NULL if `path` is "", or after a warning if it can't be written. `log` outlives it. */
struct trace *trace_open(const char *path, struct log *log);

/* Once the ranks are known, -1 for a role that the node lacks. With `empties` it discards the trace
 * of an earlier job, so no node of this one may have recorded anything yet. NULL is allowed. */
void trace_start(struct trace *trace, int server_rank, int worker_rank, bool empties);

/* From any thread. It never waits for the file. */
void trace_record(struct trace *trace, const struct trace_span *span);

/* After the last trace_record: writes what is left. NULL is allowed. */
void trace_close(struct trace *trace);

#endif
