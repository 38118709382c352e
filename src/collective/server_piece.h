/* One piece of an all-reduce or a broadcast on a server. It matches the workers' requests, adds up
 * their values, and answers them all from one buffer. server_pieces.c finds each request's piece,
 * and calls these functions under the lock of the piece's thread. When one of them fails, the
 * caller rejects the piece's requests and frees it. */
#ifndef PSLITE_COLLECTIVE_SERVER_PIECE_H
#define PSLITE_COLLECTIVE_SERVER_PIECE_H

#include "collective/server.h"
#include "collective/server_buffers.h"
#include "reduce/sum.h"

/* A piece only moves down this list. */
enum piece_state {
  PIECE_GATHERING,
  PIECE_AWAITS_RESULT, /* its leader has the host's partial sum */
  PIECE_ANSWERED
};

struct pending_piece {
  /* These belong to server_pieces.c. */
  struct thread_pieces *thread;
  struct list entry;
  uint64_t id, key;
  uint64_t table_key;

  const struct summing_server *server;
  struct sum_buffer_pool *buffers;
  enum piece_state state;
  /* What `first_worker` sent. The other workers must make the same call. */
  struct piece_command command;
  uint64_t tensor_size;
  int first_worker;
  int leader; /* -1 until a request of STAGE_LEADER has come */
  /* How many workers' values are in the sum. In fixed order, this is also the next rank to add. */
  int added_count;
  struct sum_buffer *buffer; /* NULL until the piece's size is known */
  struct sum sum;
  struct chunked_request *requests[]; /* the unanswered ones, indexed by rank */
};

static inline struct piece_command command_of(const struct chunked_request *chunked) {
  return piece_command_decode(chunked->request->command);
}

/* Fails unless a group would send such a request, and this server takes it. The status is
 * DECLINED_ALWAYS if the worker should send its values to the piece's own server instead. */
pslite_status piece_check_request(const struct summing_server *server,
                                  const struct chunked_request *chunked, struct error *error);

/* Makes a piece for its first request, which has yet to join. Returns NULL when out of memory. */
struct pending_piece *piece_create(const struct summing_server *server,
                                   struct sum_buffer_pool *buffers,
                                   const struct chunked_request *first);

/* Frees a piece, but not its requests. */
void piece_free(struct pending_piece *piece);

/* Adds the request to the piece, and checks that the worker's call agrees with the earlier ones. */
pslite_status piece_join(struct pending_piece *piece, struct chunked_request *chunked,
                         struct error *error);

pslite_status piece_take_chunk(struct chunked_request *chunked, size_t offset, const void *bytes,
                               size_t size, struct error *error);

/* Counts a request whose last chunk has come. If it was the last request, the piece answers. */
pslite_status piece_take_request(struct chunked_request *chunked, struct error *error);

/* Rejects each of the piece's requests, now or when its last chunk has come. */
void piece_reject(struct pending_piece *piece, pslite_status status, const char *message);

#endif
