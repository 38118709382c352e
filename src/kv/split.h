/* A request while it is being cut into parts, on the thread that issues it. */
#ifndef PSLITE_KV_SPLIT_H
#define PSLITE_KV_SPLIT_H

#include "base/error.h"
#include "kv/worker.h"

/* A shorter run costs less to copy than to send in a frame of its own. */
#define LONG_RUN (32 * KIB)

/* A route's share of the request, and where its next key's things go. */
struct share {
  size_t keys, runs;
  size_t keys_below; /* that the second thread of sparse.c has put before `next_key` */
  uint64_t values_size, out_size;
  size_t first_key;
  uint64_t values_start, out_start;
  uint32_t part;
  uint64_t *next_key, *next_length, *next_out_length;
  char *next_value;
  struct piece *next_piece, *next_out_piece;
};

struct split {
  struct request *request;
  const pslite_transfer *transfer;
  struct lengths values, out;
  uint32_t *owners; /* each key's route */
  struct share *shares;
  size_t runs;
  bool gathers_values;
};

/* split.c: gets `request->layout` for shares of these sizes, and points each share into it. */
pslite_status split_get_layout(struct split *split, struct error *error);

/* sparse.c: gathers the keys and values of a sparse request, and counts each share's keys. False,
 * with nothing changed, for any other request. */
bool split_sparse(struct split *split);

/* sparse_avx512.c: where the processor and the request suit it, does that from key `first` on for
 * as far as it can, leaving each share within `room` keys. Returns the key at which it stopped. */
bool split_sparse_is_wide(const struct split *split);
size_t split_sparse_wide(struct split *split, size_t first, size_t room);

#endif
