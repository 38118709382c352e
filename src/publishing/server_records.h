/* The form in which published versions reach the followers of their shards. A record is one change
 * of one key. An export gives the changes that make the key's present state, so a key has many
 * records, and their order matters. A record may come twice.
 *
 * Open uploads, waits and pins stay with the owner. A call that has lost them starts again. */
#ifndef PSLITE_PUBLISHING_SERVER_RECORDS_H
#define PSLITE_PUBLISHING_SERVER_RECORDS_H

#include "shards/keeper.h"

enum record_kind {
  /* The newest version of a home. `number` is the publisher's rank, and the bytes are the value of
   * its HOME_COMMIT. */
  RECORD_HOME,
  /* The rest are for stripes. The last three are ignored if the stripe lacks the upload. */
  RECORD_NEWS,  /* `number` is `first_open` */
  RECORD_OPEN,  /* `number` is the block's size */
  RECORD_BYTES, /* `number` is their offset in the block */
  RECORD_SEAL,  /* `version` is 0 if it is not known */
  RECORD_REMOVE
};

struct record_head {
  uint64_t kind, upload, version, number;
};

struct published_record {
  uint64_t key;
  struct record_head head;
  const void *bytes;
  size_t size;
};

/* Where records go: to the sinks of an export, or else to the keeper, or nowhere if it is zeroed.
 */
struct record_target {
  struct source *source;
  struct sink *const *sinks;
  struct keeper *keeper;
};

struct record_layout published_record_layout(void);

/* Calls keeper_begin_change. The target is zeroed if the server has no followers. */
struct record_target published_begin_change(struct keeper *keeper, struct source *source);

void published_record_send(const struct record_target *target, struct published_record record);

/* `*offset` is 0 for the first record, and must be passed on to the next. */
struct published_record published_record_at(const struct records *records, size_t index,
                                            size_t *offset);

#endif
