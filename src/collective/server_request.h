/* What the summing server keeps for a request whose values arrive in chunks, from the first chunk
 * until the answer. The request's `user` points to it. Once the request has joined a piece or waits
 * in a round, the lock of that piece or round guards it. */
#ifndef PSLITE_COLLECTIVE_SERVER_REQUEST_H
#define PSLITE_COLLECTIVE_SERVER_REQUEST_H

#include "base/list.h"
#include "collective/collective.h"
#include "table/store.h"

struct chunked_request {
  pslite_request *request;
  struct failure refusal; /* why the request will be rejected, if it will */
  void *saved_values;     /* a copy of the values, if they could not be used as they came */

  /* For a piece. */
  struct pending_piece *piece; /* NULL if the request has been refused */
  bool has_arrived;            /* the last chunk has come */

  /* For a plain request or a part of a round. */
  struct selection selection;
  struct progress progress;
  uint64_t generation; /* the round's `generation` */
  uint64_t layout;     /* the store's `layout` when the keys were selected */
  size_t summed_size;  /* of a round's keys: how many bytes have been added to the sums */
  bool is_applied;     /* it repeats a round that all shards of this server have applied */
  struct list entry;
  bool is_partial; /* it counts among its store's `partial_pushes` */
};

/* Copies a chunk into `saved_values`. If there is no memory for those, it records a refusal. */
void chunked_save(struct chunked_request *chunked, size_t offset, const void *bytes, size_t size);

/* Returns the failure that a worker has sent in an abort, whose values have been saved. */
pslite_status chunked_read_abort(const struct chunked_request *chunked, struct error *error);

/* Rejects the request with its refusal, and frees `chunked`. */
void chunked_reject(struct chunked_request *chunked);
void chunked_free(struct chunked_request *chunked);

/* The worker gets `status` if that reports a lost node or lost values, or has the request sent
 * elsewhere. It gets PSLITE_REJECTED otherwise. */
void reject_request(pslite_request *request, pslite_status status, const char *message);

#endif
