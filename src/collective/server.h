/* The summing server of one application. It applies plain pushes itself, and hands what groups send
 * to two desks: one for the pieces of all-reduces and broadcasts, and one for rounds. */
#ifndef PSLITE_COLLECTIVE_SERVER_H
#define PSLITE_COLLECTIVE_SERVER_H

#include "base/error.h"
#include "base/list.h"
#include "collective/membership.h"
#include "table/store.h"

/* The most that PSLITE_THREADS allows. A key always comes on the same thread. */
#define SHARD_COUNT 64

struct aggregator {
  pslite_aggregate_options options;
  const struct loops *loops;
  struct roster roster;
  struct pieces *pieces;
  struct rounds *rounds;
  struct loss loss;
  struct store stores[SHARD_COUNT];
};

/* A request, from its first chunk to its answer. It is in the request's `user`. */
struct arrival {
  pslite_request *request;
  struct failure refusal; /* why it will be rejected */
  void *stash;            /* its values, if they can't be used as they come: the scratch buffer */
  bool is_whole;
  /* Of a piece. */
  struct slot *slot;
  /* Of keys. */
  struct selection selection;
  struct progress progress;
  uint64_t generation; /* of the round, or for a plain push of the store's layout */
  struct list entry;
};

/* What is done with a kind of request. All run on the request's thread; `arrived` and
 * `abandoned` take over the arrival. */
struct desk {
  void (*begin)(struct aggregator *aggregator, struct arrival *arrival);
  void (*chunk)(struct aggregator *aggregator, struct arrival *arrival, size_t offset,
                const void *bytes, size_t size);
  void (*arrived)(struct aggregator *aggregator, struct arrival *arrival);
  void (*abandoned)(struct aggregator *aggregator, struct arrival *arrival);
};

static inline size_t shard_of(const pslite_request *request) {
  return request->thread % SHARD_COUNT;
}

/* Whether a plain push replaces its keys' values, so that what they were doesn't matter. */
static inline bool push_replaces(const struct aggregator *aggregator,
                                 const pslite_request *request) {
  return aggregator->options.rule == PSLITE_ASSIGN || request->command == PSLITE_COMMAND_RESTORE;
}

/* arrival.c. A lack of memory, or its limit, becomes the refusal. */
void arrival_stash(struct arrival *arrival, size_t offset, const void *bytes, size_t size);

/* Notes a failed status, with this thread's message, as the refusal. */
void arrival_note(struct arrival *arrival, pslite_status status);

/* Makes the text that a worker pushed with its abort this thread's message. */
pslite_status arrival_read_reason(const struct arrival *arrival, struct error *error);

void request_reject(pslite_request *request, pslite_status status, const char *message);

/* Rejects the request with the refusal, and frees the arrival. */
void arrival_reject(struct arrival *arrival);
void arrival_free(struct arrival *arrival);

/* pieces.c and rounds.c. A review fails what the roster no longer allows. Creating gives NULL if
 * there is no memory, which destroying accepts. */
extern const struct desk pieces_desk, abort_desk, rounds_desk;
struct pieces *pieces_create(struct aggregator *aggregator);
void pieces_review(struct pieces *pieces);
void pieces_destroy(struct pieces *pieces);
struct rounds *rounds_create(struct aggregator *aggregator);
void rounds_review(struct rounds *rounds);
void rounds_destroy(struct rounds *rounds);

#endif
