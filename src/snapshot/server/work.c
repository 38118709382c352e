#include "snapshot/server/work.h"

#include "base/sized.h"
#include "base/text.h"
#include "shards/keeper.h"
#include "snapshot/format/folder.h"

#define TELL_INTERVAL (50 * MILLISECOND)
#define LOG_INTERVAL (5 * SECOND)

pslite_status work_read_options(struct work *work, const pslite_snapshot_options *given,
                                pslite_snapshot_options *options, struct error *error) {
  pslite_status status =
      sized_read(options, sizeof *options, given, "pslite_snapshot_options", error);
  if (status != PSLITE_OK)
    return status;
  if (options->table && options->app)
    return FAIL(error, PSLITE_INVALID, "give a table or an application, not both");
  if (options->table && (!*options->table || strlen(options->table) >= SOURCE_NAME_CAPACITY))
    return FAIL(error, PSLITE_INVALID, "a table's name has 1 to %d bytes",
                SOURCE_NAME_CAPACITY - 1);
  work->subject = (struct subject){.app = options->app ? (int64_t)*options->app : -1};
  if (options->table)
    memcpy(work->subject.table, options->table, strlen(options->table));
  return folder_resolve(options->path, work->path, error);
}

pslite_status work_pause(struct work *work, struct error *error) {
  nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
  return work->check(work, error);
}

pslite_status work_await_map(struct work *work, struct error *error) {
  pslite_status status = PSLITE_OK;
  const struct shard_map *map;
  while ((map = keeper_map(work->node->keeper))->epoch < work->epoch)
    if ((status = work_pause(work, error)) != PSLITE_OK)
      return status;
  if (map->epoch > work->epoch)
    return FAIL(error, STATUS_MOVED, "shards have moved meanwhile");
  work->map = map;
  return PSLITE_OK;
}

struct progress_report progress_begin(const struct work *work, bool is_save,
                                      const pslite_snapshot_options *options) {
  int64_t now = clock_now();
  return (struct progress_report){work, is_save, options->progress, options->context, now, 0, now};
}

/* Without a function of the program, the progress is logged at a level that is shown by default. */
void progress_tell(struct progress_report *report) {
  const struct work *work = report->work;
  int64_t now = clock_now();
  uint64_t done = atomic_load(&work->done), total = max_size(atomic_load(&work->total), done);
  if (report->progress && total && now - report->told_at >= TELL_INTERVAL) {
    report->told_at = now;
    report->progress(report->context, done, total);
  }
  if (now - report->logged_at < LOG_INTERVAL)
    return;
  report->logged_at = now;
  pslite_log_level level = report->progress ? PSLITE_LOG_INFO : PSLITE_LOG_WARNING;
  const char *doing = report->is_save ? "saving" : "loading";
  if (done && done == total) /* a handler does not tell its size */
    log_write(work->node->log, level, "%s %s: %s so far", doing, text_quote(work->path).text,
              size_text(done).text);
  else if (total)
    log_write(work->node->log, level, "%s %s: %.0f%% (%s of %s)", doing,
              text_quote(work->path).text, 100.0 * (double)done / (double)total,
              size_text(done).text, size_text(total).text);
  else
    log_write(work->node->log, level,
              "%s %s: waiting for an earlier save or load, or for a server to begin serving", doing,
              text_quote(work->path).text);
}

pslite_status progress_end(struct progress_report *report, pslite_status status,
                           struct error *error) {
  const struct work *work = report->work;
  if (status != PSLITE_OK)
    return FAIL(error, status, "could not %s %s: %s", report->is_save ? "save" : "load",
                text_quote(work->path).text, error->text);
  uint64_t total = max_size(atomic_load(&work->total), atomic_load(&work->done));
  if (report->progress)
    report->progress(report->context, total, total);
  log_write(work->node->log, PSLITE_LOG_INFO, "%s %s in %s", report->is_save ? "saved" : "loaded",
            text_quote(work->path).text, duration_text(clock_now() - report->began_at).text);
  return PSLITE_OK;
}
