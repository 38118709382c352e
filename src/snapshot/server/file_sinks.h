/* The sinks of one save on one server. Each becomes a file. They copy records into buffers, which
 * one thread of theirs writes to the disk, so that no source waits for the disk while there is
 * room. The thread of the save calls these functions. */
#ifndef PSLITE_SNAPSHOT_SERVER_FILE_SINKS_H
#define PSLITE_SNAPSHOT_SERVER_FILE_SINKS_H

#include "snapshot/format/manifest.h"
#include "snapshot/server/work.h"

struct file_sinks;

pslite_status file_sinks_create(struct work *work, const struct folder *folder,
                                struct file_sinks **created, struct error *error);

/* Returns a sink for one part of a source, or NULL when out of memory. */
struct sink *file_sinks_add(struct file_sinks *sinks, const struct source *source);

/* Adds the sizes that the sources have announced to the work's total, and scales the buffers. */
void file_sinks_measure(struct file_sinks *sinks);

/* Blocks until few buffers are waiting, so that the rest is free for records that are about to
 * change. Returns the first failure of any sink. */
pslite_status file_sinks_await_room(struct file_sinks *sinks, struct error *error);

/* Makes every put, even one that is blocked, discard its records. */
void file_sinks_give_up(struct file_sinks *sinks);

/* Makes all files durable, once every export has ended. */
pslite_status file_sinks_finish(struct file_sinks *sinks, struct error *error);

/* Returns the entry of a finished sink's file, or NULL if the sink got no records. */
const struct file_entry *file_sink_entry(const struct sink *sink);

/* Every export must have ended. It removes the files unless file_sinks_finish has succeeded. NULL
 * is allowed. */
void file_sinks_destroy(struct file_sinks *sinks);

#endif
