#include "counting.h"

#include <time.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t hurried = PTHREAD_COND_INITIALIZER;
static int64_t hurry_end; /* in milliseconds */

const char *const stream_names[STREAM_KINDS] = {"pushes", "table-pushes", "rounds", "table-rounds",
                                                "rounds-and-sums"};

pslite_table *open_counting_table(const struct stream *stream, size_t dim) {
  pslite_table_options options = {
      .struct_size = sizeof options, .name = stream_names[stream->kind], .dim = dim, .lr = 1};
  pslite_table *table = NULL;
  require_ok(pslite_table_open(stream->node, &options, &table, NULL));
  return table;
}

bool complete(const struct stream *stream, pslite_status issued, pslite_ticket *const *ticket) {
  pslite_status status = issued == PSLITE_OK ? pslite_wait(*ticket, PSLITE_FOREVER) : issued;
  if (status != PSLITE_OK)
    report_violation("%s: a call failed with %s: %s", stream_names[stream->kind],
                     pslite_status_name(status), pslite_last_error());
  if (issued == PSLITE_OK)
    pslite_release(*ticket);
  return status == PSLITE_OK;
}

static int64_t now_in_milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void rest(const struct stream *stream) {
  pthread_mutex_lock(&lock);
  int64_t now = now_in_milliseconds(), end = now + stream->pause_ms;
  if (now >= hurry_end)
    pthread_cond_timedwait(&hurried, &lock, &(struct timespec){end / 1000, end % 1000 * 1000000});
  pthread_mutex_unlock(&lock);
}

void hurry(long milliseconds) {
  pthread_mutex_lock(&lock);
  if (milliseconds)
    hurry_end = now_in_milliseconds() + milliseconds;
  pthread_cond_broadcast(&hurried);
  pthread_mutex_unlock(&lock);
}
