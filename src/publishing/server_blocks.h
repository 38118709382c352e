/* A block is the memory for one stripe's range of one upload or version. Blocks lie in the node's
 * pool, which peers can read in place, and which reuses the pages of dropped blocks. Any thread may
 * call. */
#ifndef PSLITE_PUBLISHING_SERVER_BLOCKS_H
#define PSLITE_PUBLISHING_SERVER_BLOCKS_H

#include "memory/memory.h"
#include "publishing/server.h"

struct block_store {
  struct memory *memory;
  struct allowance *allowance;
  atomic_uint_fast64_t held_size; /* of all blocks */
};

struct block {
  struct block_store *store;
  struct buffer buffer;
  uint64_t key, size, upload;
  atomic_uint
      references; /* one for its stripe, one for an export, and one for each piece under way */
  struct list export_entry;
  /* The lock of the stripes guards these. */
  struct list entry;
  struct caller publisher; /* NO_PUBLISHER, unless this server got the STRIPE_OPEN */
  bool is_sealed;
  uint64_t version; /* 0 until the stripe hears of it */
};

#define NO_PUBLISHER ((struct caller){.worker = -1})

/* Hold no lock, because new memory can take long to get. */
pslite_status block_create(struct block_store *store, uint64_t key, uint64_t upload, uint64_t size,
                           struct block **created, struct error *error);

/* Gives up one reference to a struct block. */
void block_drop(void *context);

#endif
