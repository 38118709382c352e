/* One server's part of a load: verifying its files, and then importing them into its sources. One
 * thread calls the functions in this order, and they block. */
#ifndef PSLITE_SNAPSHOT_SERVER_LOAD_H
#define PSLITE_SNAPSHOT_SERVER_LOAD_H

#include "snapshot/format/manifest.h"
#include "snapshot/server/work.h"

/* Starts zeroed, except for the first field. */
struct load {
  bool awaits_handlers; /* it waits until what it loads is served, as a request would */
  struct folder folder;
  json_t *manifest;
  bool has_turn;
  struct import *imports;
  size_t import_count;
};

/* How the workers place an application's keys, where the snapshot is not to decide. */
struct load_placement {
  const json_t *names; /* maps an application's name to a placement's; may be NULL */
  pslite_placement function;
  void *context;
};

/* Reads the manifest. */
pslite_status load_open(struct load *load, const struct work *work, struct error *error);

/* Compares the declarations, and reads every file that has keys of this server.
 *
 * An empty source is filled meanwhile, and makes its requests wait. No request sees that state
 * unless load_replace follows. */
pslite_status load_verify(struct load *load, struct work *work,
                          const struct load_placement *placement, struct error *error);

/* Empties the sources that load_verify has filled, so that their requests go on. The load can still
 * continue. It may be called at any time. */
void load_release(struct load *load, struct work *work);

/* Makes the tables that are missing, and checks that everything fits. */
pslite_status load_prepare(struct load *load, struct work *work, struct error *error);

/* It ends the turn. The replicas lack the new values until keeper_await_replicas returns. */
pslite_status load_replace(struct load *load, struct work *work, struct error *error);

/* May follow any step. */
void load_end(struct load *load, struct work *work);

#endif
