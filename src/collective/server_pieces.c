/* The server's side of all-reduce and broadcast. A piece has a slot from its first worker's first
 * byte until its last worker's last, when all are answered from one buffer. */
#include "collective/server.h"
#include "collective/server_buffers.h"
#include "reduce/sum.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BUCKET_COUNT 64

/* A worker that comes late to one of the latest failed calls learns why it failed. Older calls all
 * count as failed, since nobody may be left waiting for one. */
#define REMEMBERED_FAILURES 1024

struct slot {
  struct list entry;
  uint64_t id, key;
  union piece_command terms; /* its first worker's, but for `block_shift` */
  uint64_t tensor_size;
  int first_worker;
  int folded; /* how many workers' shares are in the sum; in fixed order, also whose turn it is */
  struct tray *tray; /* NULL until the piece's size is known */
  struct sum sum;
  struct arrival *arrivals[]; /* by rank */
};

struct shard {
  pthread_mutex_t lock; /* of its slots, and of their arrivals */
  struct list buckets[BUCKET_COUNT];
};

struct failed_call {
  uint64_t id;
  struct failure failure;
};

struct pieces {
  struct aggregator *aggregator;
  int worker_count;
  bool has_fixed_order;
  struct shelf shelf;
  struct shard shards[SHARD_COUNT];
  pthread_mutex_t failures_lock; /* taken after a shard's */
  atomic_size_t failure_count;
  uint64_t first_remembered;     /* the id after that of the latest call to be forgotten */
  uint64_t first_of_this_server; /* calls before it may have failed with a predecessor */
  struct failed_call failures[REMEMBERED_FAILURES];
};

static union piece_command terms_of(const struct arrival *arrival) {
  return (union piece_command){arrival->request->command};
}

static struct shard *lock_shard(struct pieces *pieces, const struct arrival *arrival) {
  struct shard *shard = &pieces->shards[shard_of(arrival->request)];
  pthread_mutex_lock(&shard->lock);
  return shard;
}

static void free_slot(struct slot *slot) {
  list_remove(&slot->entry);
  if (slot->tray)
    sum_destroy(&slot->sum);
  tray_drop(slot->tray);
  free(slot);
}

/* ---- Failing ---- */

static bool is_before(uint64_t id, uint64_t bound) {
  return epoch_of(id) == epoch_of(bound) && id < bound;
}

/* Why the call can't complete, if it can't. */
static pslite_status check_call(struct pieces *pieces, uint64_t id, struct error *error) {
  pslite_status status = roster_check(&pieces->aggregator->roster, epoch_of(id), error);
  size_t count = min_size(atomic_load(&pieces->failure_count), REMEMBERED_FAILURES);
  if (status != PSLITE_OK || LIKELY(!count))
    return status;
  pthread_mutex_lock(&pieces->failures_lock);
  for (size_t i = 0; i < count && status == PSLITE_OK; i++)
    if (pieces->failures[i].id == id)
      status = failure_report(&pieces->failures[i].failure, error);
  if (status == PSLITE_OK && is_before(id, pieces->first_of_this_server))
    status = FAIL(error, PSLITE_PEER_LOST,
                  "server %d was lost and has been replaced, and another worker has given up this "
                  "call or a later one",
                  pieces->aggregator->loss.rank);
  if (status == PSLITE_OK && is_before(id, pieces->first_remembered))
    status =
        FAIL(error, PSLITE_CANCELLED,
             "the other workers have gone on, and %d later calls have failed", REMEMBERED_FAILURES);
  pthread_mutex_unlock(&pieces->failures_lock);
  return status;
}

/* Keeps the first reason only. */
static void remember_failure(struct pieces *pieces, uint64_t id, pslite_status status) {
  struct failure failure = {0};
  failure_record(&failure, status, pslite_last_error());
  if (check_call(pieces, id, &thread_error) != PSLITE_OK) {
    failure_clear(&failure);
    return;
  }
  failure_report(&failure, &thread_error);
  pthread_mutex_lock(&pieces->failures_lock);
  struct failed_call *call =
      &pieces->failures[atomic_fetch_add(&pieces->failure_count, 1) % REMEMBERED_FAILURES];
  if (call->failure.status != PSLITE_OK)
    pieces->first_remembered = max_size(pieces->first_remembered, call->id + 1);
  failure_clear(&call->failure);
  *call = (struct failed_call){id, failure};
  pthread_mutex_unlock(&pieces->failures_lock);
}

/* Its workers then abort the call, which clears the call's other slots. */
static void fail_slot(struct pieces *pieces, struct slot *slot, pslite_status status) {
  remember_failure(pieces, slot->id, status);
  for (int rank = 0; rank < pieces->worker_count; rank++) {
    struct arrival *arrival = slot->arrivals[rank];
    if (!arrival)
      continue;
    arrival_note(arrival, status);
    arrival->slot = NULL;
    if (arrival->is_whole)
      arrival_reject(arrival);
  }
  free_slot(slot);
}

void pieces_review(struct pieces *pieces) {
  for (struct shard *shard = pieces->shards; shard < pieces->shards + SHARD_COUNT; shard++) {
    pthread_mutex_lock(&shard->lock);
    for (size_t i = 0; i < BUCKET_COUNT; i++)
      LIST_EACH (entry, &shard->buckets[i]) {
        struct slot *slot = CONTAINER_OF(entry, struct slot, entry);
        pslite_status status = check_call(pieces, slot->id, &thread_error);
        if (status != PSLITE_OK)
          fail_slot(pieces, slot, status);
      }
    pthread_mutex_unlock(&shard->lock);
  }
}

static void stash_reason(struct aggregator *aggregator, struct arrival *arrival, size_t offset,
                         const void *bytes, size_t size) {
  (void)aggregator;
  arrival_stash(arrival, offset, bytes, size);
}

static void abort_call(struct aggregator *aggregator, struct arrival *arrival) {
  struct pieces *pieces = aggregator->pieces;
  uint64_t id = piece_id(arrival->request);
  remember_failure(pieces, id, arrival_read_reason(arrival, &thread_error));
  pthread_mutex_lock(&pieces->failures_lock);
  if (terms_of(arrival).and_earlier)
    pieces->first_of_this_server = max_size(pieces->first_of_this_server, id);
  pthread_mutex_unlock(&pieces->failures_lock);
  pieces_review(pieces);
  (void)pslite_reply(arrival->request, NULL);
  arrival_free(arrival);
}

const struct desk abort_desk = {.chunk = stash_reason, .arrived = abort_call};

/* ---- Joining a slot ---- */

static pslite_status refuse_mismatch(const struct slot *slot, const struct arrival *arrival,
                                     const char *what, struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "the calls of workers %d and %d differ in %s. Every worker must make the same calls "
              "on its group, in the same order",
              slot->first_worker, arrival->request->worker, what);
}

static pslite_status refuse_pair(const struct slot *slot, const struct arrival *arrival,
                                 const char *what, const char *first, const char *second,
                                 struct error *error) {
  char text[80];
  (void)snprintf(text, sizeof text, "%s: %s and %s", what, first, second);
  return refuse_mismatch(slot, arrival, text, error);
}

static pslite_status compare_types(const struct pieces *pieces, struct slot *slot,
                                   const struct arrival *arrival, struct error *error) {
  static const char *const rules[] = {"sum", "average"};
  const struct type_loops *types = pieces->aggregator->loops->types;
  union piece_command first = slot->terms, second = terms_of(arrival);
  if (first.type != second.type)
    return refuse_pair(slot, arrival, "type", types[first.type].name, types[second.type].name,
                       error);
  if (first.averages != second.averages)
    return refuse_pair(slot, arrival, "rule", rules[first.averages], rules[second.averages], error);
  if (first.label && second.label && first.label != second.label)
    return refuse_pair(slot, arrival, "type", broadcast_labels[first.label],
                       broadcast_labels[second.label], error);
  if (second.label && !first.label) {
    slot->terms.label = second.label;
    slot->first_worker = arrival->request->worker;
  }
  return PSLITE_OK;
}

static pslite_status refuse_malformed(const struct arrival *arrival, struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL,
              "worker %d sent a request that no group would. Applications from 2^31 on belong to "
              "pslite_aggregate",
              arrival->request->worker);
}

static pslite_status agree_on_size(struct pieces *pieces, struct slot *slot,
                                   const struct arrival *arrival, size_t size,
                                   struct error *error) {
  if (slot->tray)
    return size == slot->sum.size ? PSLITE_OK : refuse_mismatch(slot, arrival, "size", error);
  uint64_t divisor = slot->terms.averages ? (uint64_t)pieces->worker_count : 1;
  const struct type_loops *type =
      sum_choose_loops(pieces->aggregator->loops, (pslite_type)slot->terms.type, divisor);
  if (size > MAX_PIECE_SIZE || (slot->terms.kind == KIND_REDUCE && size % type->size))
    return refuse_malformed(arrival, error);
  slot->tray = shelf_take(&pieces->shelf, size * (type->sum_size / type->size));
  if (!slot->tray)
    return PSLITE_NO_MEMORY;
  sum_init(&slot->sum, type, divisor, size, slot->tray->bytes);
  return PSLITE_OK;
}

static pslite_status join(struct pieces *pieces, struct slot *slot, struct arrival *arrival,
                          struct error *error) {
  const pslite_request *request = arrival->request;
  union piece_command terms = terms_of(arrival);
  if (slot->arrivals[request->worker])
    return FAIL(error, PSLITE_INVALID,
                "worker %d has two groups for one application. Open only one", request->worker);
  slot->arrivals[request->worker] = arrival;
  arrival->slot = slot;
  if (terms.kind != slot->terms.kind)
    return refuse_mismatch(slot, arrival, "kind: one is a broadcast, and one an all-reduce", error);
  pslite_status status = compare_types(pieces, slot, arrival, error);
  if (status != PSLITE_OK)
    return status;
  if (terms.root != slot->terms.root)
    return refuse_mismatch(slot, arrival, "root", error);
  uint64_t tensor_size = low_bits(request->tag, NUMBER_BITS);
  if (tensor_size != slot->tensor_size) {
    char sizes[80];
    (void)snprintf(sizes, sizeof sizes, "size: %" PRIu64 " and %" PRIu64 " bytes",
                   slot->tensor_size, tensor_size);
    return refuse_mismatch(slot, arrival, sizes, error);
  }
  if (terms.block_shift)
    return PSLITE_OK;
  return agree_on_size(pieces, slot, arrival, max_size(request->values_size, request->pull_size),
                       error);
}

static pslite_status find_slot(struct pieces *pieces, struct shard *shard,
                               const struct arrival *arrival, struct slot **found,
                               struct error *error) {
  uint64_t key = arrival->request->keys[0], id = piece_id(arrival->request);
  struct list *bucket = &shard->buckets[(key * UINT64_C(0x9e3779b97f4a7c15) >> 32) % BUCKET_COUNT];
  LIST_EACH (entry, bucket) {
    struct slot *slot = CONTAINER_OF(entry, struct slot, entry);
    if (slot->key == key && slot->id == id) {
      *found = slot;
      return PSLITE_OK;
    }
  }
  pslite_status status = check_call(pieces, id, error);
  if (status != PSLITE_OK)
    return status;
  size_t arrivals_size = (size_t)pieces->worker_count * sizeof(struct arrival *);
  struct slot *slot = *found = malloc(sizeof *slot + arrivals_size);
  if (!slot)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  slot->id = id;
  slot->key = key;
  slot->terms = terms_of(arrival);
  slot->first_worker = arrival->request->worker;
  slot->tensor_size = low_bits(arrival->request->tag, NUMBER_BITS);
  slot->folded = 0;
  slot->tray = NULL;
  memset(slot->arrivals, 0, arrivals_size);
  list_append(bucket, &slot->entry);
  return PSLITE_OK;
}

static bool is_well_formed(const struct arrival *arrival) {
  const pslite_request *request = arrival->request;
  union piece_command terms = terms_of(arrival);
  if (request->key_count != 1 || terms.type >= TYPE_COUNT)
    return false;
  if (terms.kind == KIND_BROADCAST)
    return !terms.block_shift;
  return terms.kind == KIND_REDUCE && request->operation == (PSLITE_PUSH | PSLITE_PULL) &&
         (terms.block_shift ? request->values_size : request->values_size == request->pull_size);
}

static void begin(struct aggregator *aggregator, struct arrival *arrival) {
  struct pieces *pieces = aggregator->pieces;
  struct shard *shard = lock_shard(pieces, arrival);
  struct slot *slot = NULL;
  pslite_status status = is_well_formed(arrival)
                             ? find_slot(pieces, shard, arrival, &slot, &thread_error)
                             : refuse_malformed(arrival, &thread_error);
  if (status == PSLITE_OK)
    status = join(pieces, slot, arrival, &thread_error);
  arrival_note(arrival, status);
  if (status != PSLITE_OK && slot)
    fail_slot(pieces, slot, status);
  pthread_mutex_unlock(&shard->lock);
}

/* ---- Summing ---- */

/* A packed share must come whole. */
static pslite_status fold(struct pieces *pieces, const struct arrival *arrival, size_t offset,
                          const char *bytes, size_t size, struct error *error) {
  struct slot *slot = arrival->slot;
  union piece_command terms = terms_of(arrival);
  if (terms.kind == KIND_BROADCAST) {
    memcpy(slot->tray->bytes + offset, bytes, size);
    slot->sum.filled = offset + size;
    return PSLITE_OK;
  }
  if (!terms.block_shift) {
    sum_add(&slot->sum, offset, bytes, size);
    return PSLITE_OK;
  }
  struct blocks blocks;
  const char *set = blocks_read(&blocks, (size_t)32 << terms.block_shift, bytes, size);
  pslite_status status = set ? agree_on_size(pieces, slot, arrival, blocks.size, error)
                             : refuse_malformed(arrival, error);
  if (status != PSLITE_OK)
    return status;
  if (slot->sum.has_blocks && slot->sum.any.block_size != blocks.block_size)
    return refuse_mismatch(slot, arrival, "block size", error);
  sum_add_blocks(&slot->sum, &blocks, set);
  return PSLITE_OK;
}

static bool takes_turns(const struct pieces *pieces, const struct slot *slot) {
  return pieces->has_fixed_order && slot->terms.kind == KIND_REDUCE;
}

static bool must_wait(const struct pieces *pieces, const struct arrival *arrival, size_t size) {
  return arrival->stash ||
         (takes_turns(pieces, arrival->slot) &&
          arrival->slot->folded != arrival->request->worker) ||
         (terms_of(arrival).block_shift && size != arrival->request->values_size);
}

static void take_chunk(struct aggregator *aggregator, struct arrival *arrival, size_t offset,
                       const void *bytes, size_t size) {
  struct pieces *pieces = aggregator->pieces;
  struct shard *shard = lock_shard(pieces, arrival);
  if (arrival->slot) {
    if (must_wait(pieces, arrival, size))
      arrival_stash(arrival, offset, bytes, size);
    else
      arrival_note(arrival, fold(pieces, arrival, offset, bytes, size, &thread_error));
    if (arrival->refusal.status != PSLITE_OK)
      fail_slot(pieces, arrival->slot, failure_report(&arrival->refusal, &thread_error));
  }
  pthread_mutex_unlock(&shard->lock);
}

/* Folds in a whole share, and in fixed order those that waited for it. */
static pslite_status catch_up(struct pieces *pieces, struct slot *slot, struct arrival *arrival,
                              struct error *error) {
  bool in_turn = takes_turns(pieces, slot);
  if (in_turn)
    arrival = slot->arrivals[slot->folded];
  pslite_status status = PSLITE_OK;
  while (status == PSLITE_OK && arrival && arrival->is_whole) {
    if (arrival->stash)
      status = fold(pieces, arrival, 0, arrival->stash, arrival->request->values_size, error);
    slot->folded++;
    arrival = in_turn && slot->folded < pieces->worker_count ? slot->arrivals[slot->folded] : NULL;
  }
  return status;
}

/* ---- Answering ---- */

static void answer(pslite_request *request, struct tray *tray, size_t size) {
  if (!(request->operation & PSLITE_PULL)) {
    (void)pslite_reply(request, NULL);
    return;
  }
  atomic_fetch_add(&tray->references, 1);
  pslite_answer sum = {.struct_size = sizeof sum,
                       .values = tray->bytes,
                       .values_size = size,
                       .released = tray_drop,
                       .context = tray};
  if (pslite_reply(request, &sum) != PSLITE_OK)
    tray_drop(tray);
}

static pslite_status publish(struct pieces *pieces, struct slot *slot, struct error *error) {
  size_t packed_size = 0;
  if (slot->sum.overflow.lacks_memory)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  if (slot->terms.kind == KIND_REDUCE)
    packed_size = sum_finish(&slot->sum);
  else if (slot->sum.filled != slot->sum.size)
    return FAIL(error, PSLITE_INVALID, "no worker is the root of the broadcast");
  struct tray *packed = packed_size ? shelf_take(&pieces->shelf, packed_size) : NULL;
  if (packed_size && !packed)
    return PSLITE_NO_MEMORY;
  if (packed)
    sum_pack(&slot->sum, packed->bytes);
  for (int rank = 0; rank < pieces->worker_count; rank++) {
    struct arrival *arrival = slot->arrivals[rank];
    if (packed && terms_of(arrival).block_shift)
      answer(arrival->request, packed, packed_size);
    else
      answer(arrival->request, slot->tray, slot->sum.size);
    arrival_free(arrival);
  }
  tray_drop(packed);
  free_slot(slot);
  return PSLITE_OK;
}

static void arrived(struct aggregator *aggregator, struct arrival *arrival) {
  struct pieces *pieces = aggregator->pieces;
  struct shard *shard = lock_shard(pieces, arrival);
  struct slot *slot = arrival->slot;
  if (slot) {
    arrival->is_whole = true;
    pslite_status status = catch_up(pieces, slot, arrival, &thread_error);
    if (status == PSLITE_OK && slot->folded == pieces->worker_count)
      status = publish(pieces, slot, &thread_error);
    if (status != PSLITE_OK)
      fail_slot(pieces, slot, status);
  } else {
    arrival_reject(arrival);
  }
  pthread_mutex_unlock(&shard->lock);
}

static void abandoned(struct aggregator *aggregator, struct arrival *arrival) {
  struct shard *shard = lock_shard(aggregator->pieces, arrival);
  if (arrival->slot)
    fail_slot(aggregator->pieces, arrival->slot, PSLITE_LINK_BROKEN);
  pthread_mutex_unlock(&shard->lock);
  arrival_free(arrival);
}

const struct desk pieces_desk = {begin, take_chunk, arrived, abandoned};

/* ---- Its life ---- */

struct pieces *pieces_create(struct aggregator *aggregator) {
  struct pieces *pieces = calloc(1, sizeof *pieces);
  if (!pieces)
    return NULL;
  pieces->aggregator = aggregator;
  pieces->worker_count = aggregator->roster.worker_count;
  pieces->has_fixed_order = aggregator->options.flags & PSLITE_FIXED_ORDER;
  shelf_init(&pieces->shelf, aggregator->roster.node);
  pthread_mutex_init(&pieces->failures_lock, NULL);
  for (size_t i = 0; i < SHARD_COUNT; i++) {
    pthread_mutex_init(&pieces->shards[i].lock, NULL);
    for (size_t j = 0; j < BUCKET_COUNT; j++)
      list_init(&pieces->shards[i].buckets[j]);
  }
  return pieces;
}

static void forget_slot(struct slot *slot, int worker_count) {
  for (int rank = 0; rank < worker_count; rank++)
    if (slot->arrivals[rank])
      arrival_free(slot->arrivals[rank]);
  free_slot(slot);
}

void pieces_destroy(struct pieces *pieces) {
  if (!pieces)
    return;
  for (size_t i = 0; i < SHARD_COUNT; i++) {
    for (size_t j = 0; j < BUCKET_COUNT; j++)
      LIST_EACH (entry, &pieces->shards[i].buckets[j]) {
        forget_slot(CONTAINER_OF(entry, struct slot, entry), pieces->worker_count);
      }
    pthread_mutex_destroy(&pieces->shards[i].lock);
  }
  for (size_t i = 0; i < REMEMBERED_FAILURES; i++)
    failure_clear(&pieces->failures[i].failure);
  pthread_mutex_destroy(&pieces->failures_lock);
  shelf_destroy(&pieces->shelf);
  free(pieces);
}
