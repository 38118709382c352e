/* The owner's side of a change. A push to a SERVICE_REPEATED goes to its handler unless it has been
 * applied already, and then to the followers. Other handlers bring their changes to keeper_commit.
 */
#include "shards/state.h"
#include "transport/server/answer.h"
#include "transport/server/arrival.h"

/* The events of a guarded request. Its answer is queued when it has had the first two. */
enum { WAS_PASSED_ON = 1, WAS_ANSWERED = 2, WAS_REJECTED = 4 };

static const struct served *served_of(const pslite_request *request) {
  return CONTAINER_OF(request, struct served, request);
}

const struct shard_map *keeper_map(struct keeper *keeper) {
  const struct shard_map *map = atomic_load(&keeper->map);
  return map ? map : cluster_shard_map(keeper->cluster);
}

uint64_t change_client_of_name(enum source_kind kind, const char *name, uint32_t app) {
  uint64_t hash = ((uint64_t)kind << 32 | app) * KEY_HASH_MIXER;
  for (const char *next = name ? name : ""; *next; next++)
    hash = (hash ^ hash >> 32 ^ (uint8_t)*next) * KEY_HASH_MIXER;
  return hash >> 2 | CLIENT_IS_NAME;
}

struct change_id keeper_request_id(const pslite_request *request) {
  const struct served *served = served_of(request);
  const struct wire_extension *extension = &served->incoming.wire.extension;
  uint64_t incarnation = server_link_of(served->link)->client_incarnation & (UINT32_MAX >> 2);
  return (struct change_id){CLIENT_IS_NODE | incarnation << 32 | (uint32_t)request->worker,
                            extension->sequence & ~WIRE_REPEATED, extension->settled,
                            extension->sequence & WIRE_REPEATED};
}

uint64_t keeper_request_epoch(const pslite_request *request) {
  return served_of(request)->incoming.wire.extension.epoch;
}

void keeper_answer(struct served *served, pslite_status status, const char *message) {
  struct error ignored;
  atomic_store(&served->stage, SERVED_ANSWERED);
  if (status == PSLITE_OK)
    (void)answer_send(served, &(pslite_answer){0}, &ignored);
  else
    answer_reject(served, status, message);
}

/* ---- The ledger ---- */

static void note(struct keeper *keeper, const struct note *note, uint64_t settled) {
  if (!ledger_add(&keeper->ledger, note, settled))
    keeper_lack_memory(keeper);
}

/* A large push usually has every shard that it can have among its first keys. */
static uint32_t find_shards(const pslite_request *request, uint32_t shard_count,
                            uint32_t most_shards, uint64_t *bits) {
  uint32_t found = 0;
  for (size_t i = 0; i < request->key_count; i++) {
    uint32_t shard = shard_of_key(request->keys[i], shard_count);
    if (bits_have(bits, shard))
      continue;
    bits_add(bits, shard);
    if (++found == most_shards)
      break;
  }
  return found;
}

uint32_t owner_note_push(struct keeper *keeper, const pslite_request *request, struct change_id id,
                         uint32_t most_shards) {
  uint32_t shard_count = keeper->shard_count, found = 1;
  struct note applied = {id.client, id.sequence, request->thread,
                         shard_of_key(request->keys[0], shard_count), NULL};
  if (request->key_count > 1) {
    applied.bits = memset(keeper->scratch_bits, 0, bits_size(shard_count));
    found = find_shards(request, shard_count, most_shards, keeper->scratch_bits);
  }
  note(keeper, &applied, id.settled);
  return found;
}

/* Under the lock: leaves the shards that have had the change in `scratch_bits`. */
static bool find_applied(struct keeper *keeper, struct change_id id, unsigned lane) {
  memset(keeper->scratch_bits, 0, bits_size(keeper->shard_count));
  return id.sequence &&
         ledger_find(&keeper->ledger, id.client, id.sequence, lane, keeper->scratch_bits);
}

bool keeper_find_applied(struct keeper *keeper, struct change_id id, unsigned lane,
                         bool *is_applied) {
  pthread_mutex_lock(&keeper->lock);
  uint64_t *bits = keeper->scratch_bits;
  bool has_any = find_applied(keeper, id, lane) &&
                 bits_intersect(bits, bits, keeper->owned, keeper->shard_count);
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    is_applied[shard] = has_any && bits_have(bits, shard);
  pthread_mutex_unlock(&keeper->lock);
  return has_any;
}

static struct passed_push push_of(const struct served *served) {
  const pslite_request *request = &served->request;
  return (struct passed_push){request->keys,         request->lengths,     request->key_count,
                              served->incoming.view, request->values_size, served->kept.region};
}

/* ---- A push that comes again ---- */

static void replace_push(struct served *served, const struct passed_push *part) {
  pslite_request *request = &served->request;
  request->keys = part->keys;
  request->key_count = part->key_count;
  request->lengths = part->lengths;
  request->values_size = part->values_size;
  served->incoming.view = part->values_size ? part->values : NULL;
}

/* Leaves only the keys that have not had the push. A pull of all keys must then follow. */
static pslite_status keep_rest(struct keeper *keeper, struct served *served,
                               const struct push_filter *rest, struct passed_push *part,
                               struct error *error) {
  struct buffer buffer = {0};
  pslite_status status = memory_get_buffer(keeper->memory, push_part_size(part), &buffer, error);
  if (status != PSLITE_OK)
    return status;
  push_part_gather(rest, &buffer, part);
  served_put_buffer(served, &served->kept);
  served->kept = buffer;
  replace_push(served, part);
  served->hold.pulls_next = served->request.operation & PSLITE_PULL;
  served->request.operation = PSLITE_PUSH;
  return PSLITE_OK;
}

/* Takes from a request what has been applied already. That may leave it without an operation. */
static pslite_status remove_applied(struct keeper *keeper, struct served *served,
                                    struct change_id id, struct error *error) {
  pslite_request *request = &served->request;
  struct passed_push push = push_of(served);
  struct push_filter rest = {&push, keeper->scratch_bits, keeper->shard_count, true};
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&keeper->lock);
  struct passed_push part =
      find_applied(keeper, id, request->thread) ? push_part_measure(&rest) : push;
  if (!part.key_count) {
    request->operation &= PSLITE_PULL;
    replace_push(served, &(struct passed_push){.keys = push.keys, .key_count = push.key_count});
  } else if (part.key_count < push.key_count) {
    status = keep_rest(keeper, served, &rest, &part, error);
  }
  pthread_mutex_unlock(&keeper->lock);
  return status;
}

/* ---- Serving ---- */

static void pass_on(struct keeper *keeper, struct stream *stream, const pslite_request *request,
                    const struct passed_push *push, struct change_id id, uint64_t marks) {
  struct push_filter filter = {push, stream->bits, keeper->shard_count, false};
  struct passed_push part =
      stream->shard_count == keeper->owned_count ? *push : push_part_measure(&filter);
  bool is_whole = part.key_count == push->key_count;
  /* A follower would accept the part of a rejected push that lacks the faulty key. */
  if (!part.key_count || ((marks & POSITION_WAS_REJECTED) && !is_whole))
    return;
  struct entry *entry = entry_create(keeper, stream, is_whole ? 0 : push_part_size(&part), false);
  if (entry && !is_whole)
    push_part_gather(&filter, &entry->buffer, &part);
  if (entry)
    entry_send_push(entry, request, is_whole ? push : &part, id, marks);
}

/* With several lanes, a round that ends on another must not come between a push's effect and its
 * place in the stream. Returns the source that it has locked, or NULL. */
static struct source *exclude_rounds(struct keeper *keeper, const pslite_request *request) {
  struct source *source =
      keeper->lane_count > 1 ? keeper_find_source(keeper, SOURCE_SUMMING, "", request->app) : NULL;
  if (source)
    pthread_rwlock_rdlock(&source->change_lock);
  return source;
}

/* Returns with the keeper's lock held. A request that accepts a loss concerns only this server. */
static void serve_push(struct keeper *keeper, struct served *served, struct change_id id) {
  const pslite_request *request = &served->request;
  struct passed_push push = push_of(served);
  struct source *locked = exclude_rounds(keeper, request);
  bool has_run = arrival_run_handler(served);
  if (!has_run)
    keeper_answer(served, served->failure.status, "");
  bool was_rejected = atomic_load(&served->hold.events) & WAS_REJECTED;
  pthread_mutex_lock(&keeper->lock);
  uint64_t shards =
      id.sequence && !was_rejected ? owner_note_push(keeper, request, id, keeper->owned_count) : 0;
  uint64_t marks = (was_rejected ? POSITION_WAS_REJECTED : 0) |
                   (shards <= POSITION_MOST_SHARDS ? shards << POSITION_BITS : 0);
  for (struct stream *stream = keeper->streams; stream && has_run; stream = stream->next)
    if (stream_is_live(stream) && request->command != PSLITE_COMMAND_ACCEPT_LOSS)
      pass_on(keeper, stream, request, &push, id, marks);
  if (locked)
    pthread_rwlock_unlock(&locked->change_lock);
}

void owner_serve(struct keeper *keeper, struct served *served) {
  pslite_request *request = &served->request;
  struct change_id id = keeper_request_id(request);
  struct error error;
  pslite_status status = PSLITE_OK;
  atomic_store_explicit(&served->hold.events, 0, memory_order_relaxed); /* the handler orders it */
  served->hold.pulls_next = false;
  if (UNLIKELY(id.is_repeated) && (request->operation & PSLITE_PUSH))
    status = remove_applied(keeper, served, id, &error);
  bool pushes = request->operation & PSLITE_PUSH;
  if (status == PSLITE_OK && pushes && atomic_load(&keeper->has_followers))
    status = arrival_keep_view(served, atomic_load(&keeper->peers->reach), &error);
  if (status == PSLITE_OK && pushes) {
    serve_push(keeper, served, id);
  } else {
    if (status != PSLITE_OK || !request->operation)
      keeper_answer(served, status, error.text);
    else
      (void)arrival_run_handler(served);
    pthread_mutex_lock(&keeper->lock);
  }
  if (atomic_fetch_or(&served->hold.events, WAS_PASSED_ON) & WAS_ANSWERED)
    streams_hold_answer(keeper, served);
  streams_unlock_and_answer(keeper);
}

void owner_hold_answer(struct guard *guard, struct served *served) {
  struct keeper *keeper = CONTAINER_OF(guard, struct keeper, guard);
  unsigned events = WAS_ANSWERED | (served->failure.status == PSLITE_OK ? 0 : WAS_REJECTED);
  if (!served->gating.is_guarded)
    served->hold.pulls_next = false;
  else if (!(atomic_fetch_or(&served->hold.events, events) & WAS_PASSED_ON))
    return;
  pthread_mutex_lock(&keeper->lock);
  streams_hold_answer(keeper, served);
  streams_unlock_and_answer(keeper);
}

/* ---- Changes that a handler reports ---- */

/* A follower is attached only while no handler runs. */
bool keeper_begin_change(struct keeper *keeper, struct source *source) {
  bool has_followers = atomic_load(&keeper->has_followers);
  if (has_followers)
    pthread_rwlock_wrlock(&source->change_lock);
  else
    pthread_rwlock_rdlock(&source->change_lock);
  return has_followers;
}

void keeper_end_change(struct source *source) {
  pthread_rwlock_unlock(&source->change_lock);
}

void keeper_commit(struct keeper *keeper, struct source *source, const struct source_change *change,
                   struct change_id id, const struct shard_set *shards) {
  if (!id.sequence && !atomic_load(&keeper->has_followers))
    return;
  uint32_t shard_count = keeper->shard_count;
  pthread_mutex_lock(&keeper->lock);
  uint64_t *bits = memcpy(keeper->scratch_bits, keeper->owned, bits_size(shard_count));
  uint64_t *common = bits + shard_count / 64;
  for (uint32_t shard = 0; id.sequence && shards && shards->has && shard < shard_count; shard++)
    if (!shards->has[shard])
      bits_remove(bits, shard);
  if (id.sequence)
    note(keeper, &(struct note){id.client, id.sequence, change->lane, 0, bits}, id.settled);
  for (struct stream *stream = keeper->streams; stream; stream = stream->next) {
    if (!stream_is_live(stream))
      continue;
    struct change_parts parts = {
        .source = source,
        .change = change,
        .shard_count = shard_count,
        .filter = stream->shard_count == keeper->owned_count ? NULL : stream->bits,
        .bits = common,
        .declares = source->kind == SOURCE_TABLE};
    if (bits_intersect(common, bits, stream->bits, shard_count))
      parts.id = id;
    stream_send_change(keeper, stream, &parts, false);
  }
  pthread_mutex_unlock(&keeper->lock);
}
