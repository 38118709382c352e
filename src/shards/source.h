/* A source is one body of state on a server: a table, a summing server's values, or a handler's.
 * It offers the three shard operations (export, import and drop), and knows nothing of files or
 * links. keeper.h builds moves and replicas from them, and snapshot/server saves and loads.
 *
 * Unless a comment says otherwise, the operations are called one at a time, on a thread that serves
 * no requests and may block. A source takes its own locks, and holds them only for about a piece's
 * worth of work. It has at most one export open, and gets no import or drop meanwhile. */
#ifndef PSLITE_SHARDS_SOURCE_H
#define PSLITE_SHARDS_SOURCE_H

#include "base/error.h"
#include "cluster/shard_map.h"
#include "pslite/node.h"
#include "snapshot/format/fields.h"
#include "snapshot/format/records.h"

#include <pthread.h>

/* Receives the records of one part of an export, in any order, each once. */
struct sink {
  /* Copies the records. Any thread may call, with the source's locks held. It blocks while the
   * buffer is full, but never waits for the source. A failure ends the export by other means. */
  void (*put)(struct sink *sink, const struct records *records);
  /* `begin_export` sets these, before the first put. */
  uint64_t count;   /* exactly how many records will be put, or UNKNOWN_COUNT */
  uint64_t size;    /* about how many bytes those have, or 0 if that is not known */
  bool is_follower; /* the records go to a follower, and not to a snapshot */
  /* Optional, for a follower and in the first sink. `begin_export` sets the `extra` of a change
   * that precedes the records. It is valid until `end_export`. */
  const void *extra;
  size_t extra_size;
};

/* What a load has done to a source. */
enum load_outcome {
  LOAD_UNDONE,  /* the source was empty, and is empty again */
  LOAD_PARTIAL, /* it failed halfway, so any key that the source lacks may have been lost */
  LOAD_COMPLETE /* a replacement server has its values back */
};

/* What has become of some keys of a source. Any of the parts may be empty. */
struct source_change {
  /* The changes of one lane reach a follower in order. An export's part is its lane. */
  unsigned lane;
  const struct records *records; /* or NULL */
  const uint64_t *removed_keys;
  size_t removed_count;
  const struct fields *state; /* what belongs to no key, as in `begin_export`; or NULL */
  const void *extra; /* bytes that only the source understands; a follower gets all of them */
  size_t extra_size;
};

struct source;

struct source_ops {
  /* Fixes the state that will be exported: the records of `shards` as they are now. Until
   * `end_export`, whoever changes or removes a record that has not been put must put it first, and
   * records that are newer than this call are not put. `sinks` has one sink for each part.
   *
   * `state` starts empty, and gets what belongs to no key. PSLITE_PENDING means: call again soon. A
   * replacement that lacks its values returns PSLITE_VALUES_LOST. */
  pslite_status (*begin_export)(struct source *source, const struct shard_set *shards,
                                struct sink *const *sinks, struct fields *state,
                                struct error *error);
  /* Puts about PIECE_SIZE more bytes. Returns PSLITE_PENDING until every record has been put. */
  pslite_status (*export_piece)(struct source *source, struct error *error);
  /* Follows every `begin_export`, whatever that returned, and perhaps before the last piece. The
   * sinks and `shards` are valid until it returns. */
  void (*end_export)(struct source *source);

  /* Stores the records, in place of any that have the same keys. */
  pslite_status (*import)(struct source *source, const struct records *records,
                          struct error *error);
  pslite_status (*drop)(struct source *source, const struct shard_set *shards, struct error *error);

  /* Repeats a change that another server has made to shards that this one follows. It runs on the
   * thread of `lane`, or on the callback thread if the source says so, and at any time: during an
   * export or a drop of other shards too. The records replace any that have the same keys. */
  pslite_status (*follow)(struct source *source, const struct source_change *change,
                          struct error *error);

  /* The rest are optional. A load calls `check_room`, `begin_load`, `drop`, `import` for each
   * piece, and `end_load`. */

  /* Refuses a load, before any server changes, if `count` records would not fit in place of the
   * present ones. `*growth` is the bytes by which the load's earlier sources will have grown, and
   * the operation adds its own. */
  pslite_status (*check_room)(struct source *source, uint64_t count, int64_t *growth,
                              struct error *error);
  /* Makes requests wait until `end_load`, and returns true. With `only_if_empty`, it does nothing
   * and returns false if the source has a record. An empty source is filled while its files are
   * being verified, which saves reading them twice. A source that can't make requests wait always
   * returns false for `only_if_empty`. */
  bool (*begin_load)(struct source *source, bool only_if_empty);
  /* Says, before the first import, how many records the snapshot has for all servers together. */
  void (*expect)(struct source *source, uint64_t count);
  /* `state` is NULL unless the outcome is LOAD_COMPLETE. It is what this rank saved. If the number
   * of servers has changed, it is the state whose field "step" has the highest number. */
  void (*end_load)(struct source *source, enum load_outcome outcome, const struct fields *state);
};

enum source_kind { SOURCE_TABLE, SOURCE_SUMMING, SOURCE_HANDLER, SOURCE_PUBLISHED };

#define SOURCE_NAME_CAPACITY 256

/* The owner embeds this struct and fills it in. It does not change once it has been added,
 * except that `begin_export` may change the declaration's fields that are not binding. */
struct source {
  const struct source_ops *ops;
  enum source_kind kind;
  char name[SOURCE_NAME_CAPACITY]; /* of a table, in UTF-8. A table's keys are placed by hash. */
  uint32_t app;                    /* of the other kinds */
  struct fields declaration;       /* a snapshot whose declaration differs is refused */
  size_t binding_field_count; /* if it is not 0, only so many of the first fields are compared */
  /* Optional. A field that adds a column, and so must be in both declarations or in neither. */
  const char *column_field;
  bool has_column_field;
  struct record_layout layout;
  unsigned part_count; /* at least 1; each part of an export becomes a file */
  bool splits_values;  /* `import` accepts a ragged value in several parts */
  /* An export may give a record as it was at any time since `begin_export`. The source's requests
   * therefore wait while its shards are copied to a follower. */
  bool has_loose_export;
  bool follows_on_callback_thread;

  /* The rest is not for the owner. */
  struct source *next, *next_kept;
  pthread_rwlock_t change_lock; /* see keeper_begin_change */
};

/* Makes an empty table that a snapshot has and this server lacks, and adds its source. It succeeds
 * too if a worker has declared the table meanwhile. */
typedef pslite_status (*table_maker)(void *context, const char *name,
                                     const struct fields *declaration, struct error *error);

#endif
