/* The first owner's part of a save. It holds the folder against other saves, and alone decides
 * which snapshot the folder has, by renaming the new manifest into place. The functions block. */
#ifndef PSLITE_SNAPSHOT_SERVER_COMMIT_H
#define PSLITE_SNAPSHOT_SERVER_COMMIT_H

#include "snapshot/format/manifest.h"
#include "snapshot/server/work.h"

/* Starts zeroed. */
struct commit {
  struct folder folder;
  json_t *manifest; /* the one that is in the folder, or NULL */
  bool may_sweep;   /* `manifest` is known to be what a reader would find, even after a crash */
  struct file draft;
};

/* The name of the new manifest before its renaming. A server that can't see this file doesn't share
 * the folder with the first owner. */
struct file_name commit_draft_name(const struct work *work);

/* Creates and locks the folder, and reads the snapshot that it has. */
pslite_status commit_open(struct commit *commit, const struct work *work, struct error *error);

/* Refuses a save of everything if the folder has an item that the new snapshot would lack. */
pslite_status commit_check_sources(const struct commit *commit, const struct work *work,
                                   struct error *error);

/* Puts `items` in place of the items of the same names, and keeps the others. It adds those to
 * `items`. */
pslite_status commit_items(struct commit *commit, json_t *items, struct error *error);

/* Removes pslite's files that the folder's manifest doesn't list, and unlocks the folder. */
void commit_close(struct commit *commit);

#endif
