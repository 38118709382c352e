/* Finds the distinct ids of a call, so that each travels once, and sums the rows of repeated ids.
 * The functions keep no state. */
#ifndef PSLITE_EMBEDDING_DISTINCT_IDS_H
#define PSLITE_EMBEDDING_DISTINCT_IDS_H

#include "reduce/loops.h"

struct distinct_ids {
  size_t count;
  uint64_t *ids;     /* in the order in which they first appear */
  uint32_t *indices; /* for each of the given ids, its index in `ids` */
};

/* The size of the memory that distinct_ids_find needs. It is a multiple of CACHE_LINE. */
size_t distinct_ids_size(size_t count);

/* The result's arrays lie in `memory`. */
struct distinct_ids distinct_ids_find(const uint64_t *ids, size_t count, void *memory);

/* Rows of one type, on their way to the rows of their distinct ids. */
struct row_gathering {
  const struct type_loops *type;
  size_t dim;
  bool adds;          /* a repeated id's row is added, and does not replace the earlier one */
  char *const *sums;  /* the row of each distinct id, in the type's `sum_type` */
  size_t begun_count; /* how many of those have been written; it starts as 0 */
};

/* Gathers `count` rows, whose ids have these `indices`. Successive calls must cover the given ids
 * in order. */
void distinct_ids_gather(struct row_gathering *gathering, const uint32_t *indices, const char *rows,
                         size_t count);

#endif
