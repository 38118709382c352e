/* One server's part of a save: exporting its sources into files. One thread calls the functions in
 * this order, and they block. */
#ifndef PSLITE_SNAPSHOT_SERVER_SAVE_H
#define PSLITE_SNAPSHOT_SERVER_SAVE_H

#include "snapshot/server/commit.h"

/* Starts zeroed. */
struct save {
  struct folder folder;
  bool has_turn;
  struct file_sinks *sinks;
  struct list exports;
};

/* Waits for the sources, and takes the turn. The caller ends it if `has_turn` is set. */
pslite_status save_take_turn(struct save *save, struct work *work, struct error *error);

/* Fixes the state of every source that the work covers. `commit` is open only on the first owner.
 */
pslite_status save_begin(struct save *save, struct work *work, const struct commit *commit,
                         struct error *error);

/* Writes the files. `items` gets this server's part of each item of the manifest, with one "state"
 * in place of "states". */
pslite_status save_write(struct save *save, struct work *work, json_t **items, struct error *error);

/* May follow any step. It removes the files unless save_write has written them all. */
void save_end(struct save *save);

#endif
