/* A snapshot is a folder that holds the servers' state: safetensors files, and a manifest that
 * lists them. A worker asks the servers to save or load one. Tables and the summing server need
 * nothing more. A handler takes part through three operations on its shards. */
#ifndef PSLITE_SNAPSHOT_H
#define PSLITE_SNAPSHOT_H

#include "pslite/worker.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The version of the format that this release writes. It also reads every earlier version. */
#define PSLITE_SNAPSHOT_VERSION 1

/* Tells how many bytes a save, a load or a check has dealt with. It is called a few times a second,
 * and must not wait for the library. `total` is an estimate, and may grow. */
typedef void (*pslite_progress)(void *context, uint64_t done, uint64_t total);

/* Describes a save or a load. The library copies the struct and its strings. */
typedef struct pslite_snapshot_options {
  size_t struct_size;
  /* The folder, on a file system that all servers share. A relative path starts at the caller's
   * working directory, and "~/" at the caller's home folder. */
  const char *path;
  /* Set one of these to save or load only that table, or only that application. If both are NULL,
   * the call covers everything that the servers hold. */
  const char *table;
  const uint32_t *app;
  /* Optional. How the workers place the keys of applications, as in pslite_worker_options. NULL
   * means the placement with which an application was opened, or else the one in the snapshot. */
  pslite_placement placement;
  void *placement_context;
  pslite_progress progress; /* optional; runs on a thread of the library */
  pslite_callback callback; /* optional; runs on the node's callback thread */
  void *context;
} pslite_snapshot_options;

/* Starts a save, from one worker. The function blocks until every server has fixed the state that
 * it will write, so later pushes are not in the snapshot. It first waits for earlier saves and
 * loads of the job. The ticket completes when the snapshot is on disk. Until then, and after any
 * failure, an earlier snapshot in the folder stays whole.
 *
 * `ticket` may be NULL only if there is a callback. If it is not NULL, the caller must release the
 * ticket. Callbacks and handlers can't call this function. */
PSLITE_API pslite_status pslite_save(pslite_node *node, const pslite_snapshot_options *options,
                                     pslite_ticket **ticket);

/* Starts a load, from one worker, and returns without waiting. The snapshot replaces what the
 * servers hold, and may come from any number of servers. No server changes until every server has
 * verified its files. The rule of pslite_save for `ticket` applies here too. */
PSLITE_API pslite_status pslite_load(pslite_node *node, const pslite_snapshot_options *options,
                                     pslite_ticket **ticket);

/* Makes a server load its own keys from a snapshot, and blocks until it has. The other servers take
 * no part. On a replacement, this ends PSLITE_VALUES_LOST. `progress` runs on the calling thread,
 * and `callback` must be NULL. Callbacks and handlers can't call this function.
 *
 * A server that has joined a running job loads nothing before it serves, because the other servers
 * give it newer values. */
PSLITE_API pslite_status pslite_load_own_shards(pslite_node *node,
                                                const pslite_snapshot_options *options);

/* One table or application of a snapshot. It is valid during the call of `describe`. */
typedef struct pslite_snapshot_item {
  int version;      /* of the snapshot's format */
  const char *kind; /* "table", "summing" or "handler" */
  const char *name; /* the table's name, or the application's number */
  const char *declaration;
  const char *tensors;   /* the names, types and shapes of the tensors in each file */
  const char *placement; /* "hash", "range", "range32", "custom", or "any" after one server */
  const char *saved_at;  /* in UTC, such as "2026-01-31T12:00:00Z" */
  int server_count;      /* of the job that saved it */
  size_t file_count;
  uint64_t key_count;
  uint64_t size;
} pslite_snapshot_item;

/* Reads a snapshot without a node. It calls `describe` for each item, and then verifies every byte
 * of every file. The message of PSLITE_BAD_SNAPSHOT names the first file that is at fault. Both
 * functions may be NULL. They run on the calling thread. */
PSLITE_API pslite_status pslite_check_snapshot(const char *path,
                                               void (*describe)(void *context,
                                                                const pslite_snapshot_item *item),
                                               pslite_progress progress, void *context);

/* ---- The shard operations of a handler ---- */

/* Some keys with their values, which lie one after another without gaps. */
typedef struct pslite_shard_piece {
  size_t struct_size;
  const uint64_t *keys;
  size_t key_count;
  const void *values;
  size_t values_size;
  /* The length of each value. NULL means that each is values_size / key_count. */
  const uint64_t *lengths;
} pslite_shard_piece;

/* One export, import or drop of some shards. A shard is a set of keys that are always on the same
 * server. The library creates the struct, and the program may write only to `cursor` and `user`. */
typedef struct pslite_shard_call {
  /* A server with several threads gets one call on each, for the keys that this thread receives. */
  unsigned thread;
  /* The remaining fields are for an export. It should give about this many bytes at a time. */
  size_t piece_size;
  /* For the program's own use, from one piece to the next. They start as 0 and NULL. */
  uint64_t cursor;
  void *user;
  /* Non-zero if the library gives up an export that has begun. Free `user`, and return. */
  int is_abandoned;
} pslite_shard_call;

/* The three operations with which the library reads and replaces the state of a handler. They run
 * on the handler's threads, between its requests, so they need no locks that the handler doesn't
 * need. Each returns PSLITE_OK, or the result of pslite_shard_fail. */
typedef struct pslite_shard_options {
  size_t struct_size;
  uint32_t app;
  /* PSLITE_CALLBACK_THREAD if the handler has that flag. A server that replaces a lost one refuses
   * saves until it has loaded a snapshot, unless PSLITE_ACCEPT_LOSS is set. */
  uint32_t flags;

  /* Gives the next piece of the state to pslite_shard_put, and returns PSLITE_PENDING while more
   * follow. It gives each key once, with its whole value. The first call comes before pslite_save
   * returns. */
  pslite_status (*export_shards)(void *context, pslite_shard_call *call);
  /* Stores a piece. The piece always has `lengths`, and is valid during the call. */
  pslite_status (*import_shards)(void *context, pslite_shard_call *call,
                                 const pslite_shard_piece *piece);
  /* Forgets every key for which pslite_shard_has_key is true. */
  pslite_status (*drop_shards)(void *context, pslite_shard_call *call);
  void *context;

  /* Optional. The type of the values, as "bfloat16" or as a name from NumPy such as "float32". The
   * files then have tensors of that type instead of bytes. */
  const char *type;
  /* Optional. Up to 255 bytes of text that say how to read the values, such as "width=8". A
   * snapshot with another text or another type is refused. The library copies both strings. */
  const char *declaration;
} pslite_shard_options;

/* Gives an application's handler its shard operations, for the life of the node. Call this before
 * pslite_serve. Between the two calls, pslite_load_own_shards can fill the handler before any
 * request reaches it.
 *
 * The operations also let the handler's shards move and have replicas. The handler then gets the
 * pushes to the shards that its server follows too. A push must have the same effect on every
 * server, and must be answered without waiting for another request. */
PSLITE_API pslite_status pslite_serve_shards(pslite_node *node,
                                             const pslite_shard_options *options);

/* Returns non-zero if the key belongs to the call's shards and to its thread. */
PSLITE_API int pslite_shard_has_key(const pslite_shard_call *call, uint64_t key);

/* Copies a piece into an export, and skips the keys for which pslite_shard_has_key is false. It
 * blocks while the export's buffer is full. If it refuses a piece, the export fails.
 *
 * Until the export has ended, the handler may call this too, on the call's thread. A handler that
 * gives a key's old value before it changes that value gets an exact snapshot. */
PSLITE_API pslite_status pslite_shard_put(pslite_shard_call *call, const pslite_shard_piece *piece);

/* Records why an operation fails, and returns the status that the operation should return. */
PSLITE_API pslite_status pslite_shard_fail(pslite_shard_call *call, const char *message);

#ifdef __cplusplus
}
#endif
#endif
