/* Chooses the files and the records of a snapshot that belong to one server. */
#ifndef PSLITE_SNAPSHOT_SERVER_KEY_FILTER_H
#define PSLITE_SNAPSHOT_SERVER_KEY_FILTER_H

#include "cluster/shard_map.h"
#include "pslite/worker.h"
#include "snapshot/format/manifest.h"

struct key_filter {
  pslite_placement placement; /* NULL means that each file returns to the rank that wrote it */
  void *context;
  int rank, server_count;
  const struct shard_map *map; /* if it is not NULL, it places the keys, and `placement` does not */
};

enum file_share { SHARE_NONE, SHARE_SOME, SHARE_ALL };

/* Judges from the manifest alone how many of a file's keys the server gets. */
enum file_share key_filter_share(const struct key_filter *filter, const struct file_entry *entry);

/* Removes the other servers' records from a piece that has been read, in place. It fails if the
 * placement names no server. */
pslite_status key_filter_apply(const struct key_filter *filter, const struct record_layout *layout,
                               struct records *records, struct error *error);

#endif
