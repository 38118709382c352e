/* Divides a call whose keys have several owners by a new map. It gets one sub-call for each owner,
 * with the same sequence, and their outcomes are joined into its own. Every function here needs the
 * lane's lock. */
#ifndef PSLITE_TRANSPORT_CLIENT_DIVISION_H
#define PSLITE_TRANSPORT_CLIENT_DIVISION_H

#include "transport/client/call_types.h"

/* What one server gets of the call. */
struct share {
  struct call call;
  char *arrays; /* one allocation for the rest */
  uint64_t *keys, *lengths, *out_lengths;
  struct piece *pieces, *out_pieces;
  size_t piece_count, out_piece_count;
  char *gathered_values;
  /* How far the share has been filled, and later how far its answer has been read. */
  size_t done_keys;
  uint64_t done_size;
};

struct division {
  uint32_t count;
  uint32_t open_count;  /* of the sub-calls that have not ended; the caller lowers it */
  uint32_t *key_shares; /* for each key of the call, the index of its share */
  bool gathers_values, merges_answers;
  struct memory *memory;
  struct task freeing;
  struct share shares[];
};

/* If one server owns all of the call's keys, makes the call take its route and returns true. */
bool division_take_only_route(struct call *call, const struct shard_map *map);

/* Sets the call's `division`, and fills in the owner's part of each sub-call. Returns false if
 * there is no memory. */
bool division_create(struct call *call, const struct shard_map *map);

/* When every sub-call has ended: gives the call their fate, and their failure or their answers. It
 * fails if the answers cannot be delivered. The lane frees the division among its callbacks. */
pslite_status division_join(struct call *call, struct error *error);

#endif
