/* Where a version's bytes lie. They are divided into equal ranges, one for each stripe of the name.
 * The keys of a name depend only on the name and on the number of shards, so they stay the same
 * when shards move. The functions keep no state. */
#ifndef PSLITE_PUBLISHING_LAYOUT_H
#define PSLITE_PUBLISHING_LAYOUT_H

#include "cluster/shard_map.h"
#include "publishing/tensor_list.h"

uint64_t layout_home_key(const char *name);

size_t layout_stripe_count(const struct shard_map *map);

/* Fills `keys`, which must be zeroed, with a key for each stripe. The first shard map gives equally
 * many of them to each server, and to each of up to eight threads there. */
void layout_stripe_keys(const struct shard_map *map, uint64_t home_key, uint64_t *keys);

/* The size of one stripe's range of a version. A small version leaves the last stripes empty. */
uint64_t layout_stripe_size(uint64_t data_size, size_t stripe_count, size_t stripe);

/* Fails if the stripes of such a version would be too large. */
pslite_status layout_check(const struct tensor_list *list, size_t stripe_count,
                           struct error *error);

/* The bytes of one request. They lie in one stripe, and in one tensor unless they have parts. */
struct tensor_piece {
  char *address;
  size_t size;
  size_t stripe;
  uint64_t offset;                  /* in the stripe */
  const struct tensor_piece *parts; /* the pieces that were joined into this one, or NULL */
  size_t part_count;
};

/* Cuts the tensors into pieces, sorted by stripe. Of tensors that share their memory, only the one
 * with the highest offset gets pieces. The caller frees `*pieces`. */
pslite_status layout_cut(const struct tensor_list *list, size_t stripe_count,
                         struct tensor_piece **pieces, size_t *piece_count, struct error *error);

#define MAX_JOINED_SIZE (64 * KIB)

/* Joins small neighbours among the pieces of layout_cut, because a copy of them costs less than a
 * request for each. `joined` has room for `count` pieces. Returns how many it has got. */
size_t layout_join(const struct tensor_piece *pieces, size_t count, struct tensor_piece *joined);

/* These copy between the parts of a joined piece and its `size` bytes. */
void layout_gather(const struct tensor_piece *piece, char *bytes);
void layout_scatter(const struct tensor_piece *piece, const char *bytes);

#endif
