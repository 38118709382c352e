/* The state of a request while the issuing thread divides it into parts, as split.c describes. */
#ifndef PSLITE_KV_SPLIT_H
#define PSLITE_KV_SPLIT_H

#include "base/error.h"
#include "kv/worker.h"

/* A run with fewer bytes than this costs less to copy than to send in a frame of its own. */
#define LONG_RUN (32 * KIB)

/* What one route gets of the request. The `next_` pointers point into the request's `layout`, at
 * the places for the route's next key, length, value and piece. */
struct route_plan {
  size_t keys, runs;
  size_t second_thread_keys; /* how many keys sparse.c has put before `next_key` */
  uint64_t values_size, out_size;
  size_t first_key; /* this and the two offsets below locate a route's only run */
  uint64_t values_start, out_start;
  uint32_t part; /* the index of the route's part */
  uint64_t *next_key, *next_length, *next_out_length;
  char *next_value;
  struct piece *next_piece, *next_out_piece;
};

struct split {
  struct request *request;
  const pslite_transfer *transfer;
  struct lengths values, out;
  uint32_t *key_routes;     /* for each key, the index of its route */
  struct route_plan *plans; /* indexed by route */
  size_t runs;
  bool gathers_values; /* the values are copied, and not sent as a list of pieces */
};

/* split.c: allocates `request->layout` for the sizes in the plans, and points each plan into it. */
pslite_status split_get_layout(struct split *split, struct error *error);

/* sparse.c: gathers the keys and values of a sparse request, and counts each route's keys. For any
 * other request it changes nothing and returns false. */
bool split_sparse(struct split *split);

/* sparse_avx512.c: gathers keys and values from key `first` on, if the processor and the request
 * allow it. No route gets more than `room` keys. Returns the index at which it stopped. */
bool split_can_use_avx512(const struct split *split);
size_t split_sparse_avx512(struct split *split, size_t first, size_t room);

#endif
