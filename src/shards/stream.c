/* Sends messages to the followers, and holds the workers' answers back until the followers have
 * answered every change that came before. So no worker sees a state that a follower lacks. */
#include "shards/state.h"
#include "transport/client/client.h"
#include "transport/server/arrival.h"

#define LEAST_POOLED_SIZE (32 * KIB)

/* ---- Streams ---- */

struct stream *stream_get(struct keeper *keeper, uint32_t rank) {
  struct stream *stream = keeper->streams;
  while (stream && stream->rank != rank)
    stream = stream->next;
  if (stream)
    return stream;
  size_t words = keeper->shard_count / 64;
  stream = calloc(1, sizeof *stream + (2 * words + keeper->shard_count) * sizeof(uint64_t));
  if (!stream)
    return NULL;
  stream->rank = rank;
  stream->bits = (uint64_t *)(stream + 1);
  stream->copied = stream->bits + words;
  stream->since = stream->copied + words;
  stream->next = keeper->streams;
  return keeper->streams = stream;
}

void stream_restart_if_unused(struct keeper *keeper, struct stream *stream) {
  if (stream->shard_count)
    return;
  stream->generation = ++keeper->last_generation;
  for (unsigned lane = 0; lane < keeper->lane_count; lane++)
    stream->lanes[lane].position = position_first(stream->generation);
}

void stream_attach(struct keeper *keeper, struct stream *stream, uint32_t shard, uint64_t since) {
  stream->shard_count += !bits_have(stream->bits, shard);
  bits_add(stream->bits, shard);
  stream->since[shard] = since;
  atomic_store(&keeper->has_followers, true);
}

void stream_detach(struct keeper *keeper, struct stream *stream, uint32_t shard) {
  bits_remove(stream->bits, shard);
  bits_remove(stream->copied, shard);
  if (--stream->shard_count)
    return;
  keeper->failed_streams -= stream->failure.status != PSLITE_OK;
  failure_clear(&stream->failure);
  stream->is_failure_reported = stream->has_missed_load = false;
}

void stream_fail(struct keeper *keeper, struct stream *stream, const char *reason) {
  if (!stream_is_live(stream))
    return;
  failure_record(&stream->failure, PSLITE_LINK_BROKEN, reason);
  keeper->failed_streams++;
  keeper->failure_count++;
  keeper_wake(keeper);
}

/* ---- Answers ---- */

bool streams_have_reached(const struct keeper *keeper, uint64_t number) {
  return !keeper->failed_streams &&
         (list_empty(&keeper->awaited) ||
          CONTAINER_OF(keeper->awaited.next, struct entry, in_awaited)->number > number);
}

void streams_hold_answer(struct keeper *keeper, struct served *served) {
  served->hold.position = keeper->last_number;
  served->hold.next = NULL;
  *(keeper->first_held ? &keeper->last_held->hold.next : &keeper->first_held) = served;
  keeper->last_held = served;
}

/* Sends the answers of the first one's lane, and returns the others. */
static struct served *send_first_lane(struct served *first) {
  struct served *last = first, *others = NULL, **others_end = &others;
  for (struct served *served = first->hold.next; served; served = served->hold.next) {
    if (served->lane == first->lane) {
      last = last->hold.next = served;
    } else {
      *others_end = served;
      others_end = &served->hold.next;
    }
  }
  last->hold.next = *others_end = NULL;
  arrival_send_held(first);
  return others;
}

/* A server that has left the job fails its rounds, which its replicas can still complete. So it
 * gives no answer until its links have ended. */
static bool may_answer(const struct keeper *keeper, const struct served *served) {
  return keeper->is_closed || (streams_have_reached(keeper, served->hold.position) &&
                               !(keeper->has_replicas && cluster_has_left(keeper->cluster)));
}

void streams_unlock_and_answer(struct keeper *keeper) {
  struct served *first = keeper->first_held, *last = NULL;
  while (keeper->first_held && may_answer(keeper, keeper->first_held)) {
    last = keeper->first_held;
    keeper->first_held = last->hold.next;
  }
  pthread_mutex_unlock(&keeper->lock);
  if (!last)
    return;
  last->hold.next = NULL;
  while (first)
    first = send_first_lane(first);
}

/* ---- Entries ---- */

static void fail_entry(struct keeper *keeper, struct stream *stream, bool is_of_copy,
                       pslite_status status, const char *reason) {
  if (is_of_copy)
    failure_record(&keeper->copy_failure, status, reason);
  stream_fail(keeper, stream, reason);
}

static void recycle(struct entry *entry) {
  struct memory *memory = entry->keeper->memory;
  struct buffer *buffers[] = {&entry->buffer, &entry->call.answer, &entry->call.answer_lengths};
  for (size_t i = 0; i < COUNT_OF(buffers); i++)
    if (buffers[i]->address)
      memory_put_buffer(memory, buffers[i]);
  if (entry->call.failure.status != PSLITE_OK)
    failure_clear(&entry->call.failure);
  free_list_put(&entry->keeper->unused_entries, &entry->unused);
}

struct entry *entry_create(struct keeper *keeper, struct stream *stream, size_t size,
                           bool is_of_copy) {
  if (UNLIKELY(keeper->is_stopped)) {
    fail_entry(keeper, stream, is_of_copy, PSLITE_FINISHED, "the owner is leaving the job");
    return NULL;
  }
  struct free_entry *unused = free_list_take(&keeper->unused_entries);
  struct entry *entry =
      unused ? CONTAINER_OF(unused, struct entry, unused) : calloc(1, sizeof *entry);
  if (!entry) {
    fail_entry(keeper, stream, is_of_copy, PSLITE_NO_MEMORY, "the owner is out of memory");
    return NULL;
  }
  entry->keeper = keeper;
  entry->stream = stream;
  entry->generation = stream->generation;
  entry->is_of_copy = is_of_copy;
  unsigned reach = size >= LEAST_POOLED_SIZE ? atomic_load(&keeper->peers->reach) : 0;
  if (!size || (reach && memory_try_pool_buffer(keeper->memory, size, reach, &entry->buffer)))
    return entry;
  struct error error;
  pslite_status status = memory_get_buffer(keeper->memory, size, &entry->buffer, &error);
  if (status == PSLITE_OK)
    return entry;
  fail_entry(keeper, stream, is_of_copy, status, error.text);
  recycle(entry);
  return NULL;
}

static void release_answers(struct task *task) {
  struct keeper_lane *lane = CONTAINER_OF(task, struct keeper_lane, release);
  lane->is_release_due = false;
  pthread_mutex_lock(&lane->keeper->lock);
  streams_unlock_and_answer(lane->keeper);
}

static void queue_release(struct task *task) {
  task->run = release_answers;
  loop_queue_callback(loop_driven, task);
}

/* The answers are released once for all the replies of a pass, so that they leave together. */
static void release_soon(struct keeper *keeper, struct lane *peer_lane) {
  struct keeper_lane *lane = &keeper->lanes[peer_lane->index];
  if (lane->is_release_due)
    return;
  lane->is_release_due = true;
  lane->keeper = keeper;
  lane->release.run = queue_release;
  loop_run_after_callbacks(&peer_lane->loop, &lane->release);
}

/* Returns why the follower can no longer be trusted, or NULL. */
static const char *find_fault(const struct call *call) {
  if (!(call->request.wire.extension.epoch & POSITION_WAS_REJECTED))
    return call->failure.status == PSLITE_OK ? NULL : failure_message(&call->failure);
  if (call->failure.status == PSLITE_OK)
    return "its handler has accepted a push that the owner's handler rejected";
  return call->fate == PSLITE_FATE_HANDLED ? NULL : failure_message(&call->failure);
}

static void on_answered(struct task *task) {
  struct entry *entry = CONTAINER_OF(task, struct entry, call.task);
  struct keeper *keeper = entry->keeper;
  struct stream *stream = entry->stream;
  const char *fault = find_fault(&entry->call);
  release_soon(keeper, entry->call.route->dialer.route.lane);
  pthread_mutex_lock(&keeper->lock);
  if (UNLIKELY(fault) && entry->generation == stream->generation)
    fail_entry(keeper, stream, entry->is_of_copy, entry->call.failure.status, fault);
  if (entry->is_of_copy) {
    keeper->copy_backlog -= entry->piece.size + 1;
    keeper_wake(keeper);
  } else {
    list_remove(&entry->in_awaited);
  }
  recycle(entry);
  pthread_mutex_unlock(&keeper->lock);
}

/* The entry's message is complete, except for its position. */
static void issue(struct entry *entry, unsigned lane) {
  struct keeper *keeper = entry->keeper;
  struct stream *stream = entry->stream;
  struct call *call = &entry->call;
  if (UNLIKELY(!stream->lanes[lane].route))
    stream->lanes[lane].route = client_find_route(keeper->peers, (int)stream->rank, lane);
  if (UNLIKELY(!stream->lanes[lane].route)) {
    fail_entry(keeper, stream, entry->is_of_copy, PSLITE_NO_MEMORY, "the owner is out of memory");
    recycle(entry);
    return;
  }
  call->route = stream->lanes[lane].route;
  call->request.wire.extension.epoch |= stream->lanes[lane].position;
  stream->lanes[lane].position = position_next(stream->lanes[lane].position);
  call->request.values = (struct cursor){&entry->piece, 0};
  call->is_unattended = true;
  call->deadline = keeper->deadline;
  call->done = on_answered;
  if (entry->is_of_copy) {
    keeper->copy_backlog += entry->piece.size + 1;
  } else {
    entry->number = ++keeper->last_number;
    list_append(&keeper->awaited, &entry->in_awaited);
  }
  call_issue(call);
}

static void describe(struct entry *entry, uint32_t app, int32_t command,
                     const struct passed_push *push, struct wire_extension extension) {
  struct outgoing *message = &entry->call.request;
  unsigned flags = WIRE_PUSH | WIRE_EXTENDED | (push->lengths ? WIRE_LENGTHS : 0);
  message->wire = (struct wire_message){.head = {.type = WIRE_REQUEST, .flags = (uint8_t)flags},
                                        .command = command,
                                        .app = app,
                                        .key_count = (uint32_t)push->key_count,
                                        .value_size = push->values_size,
                                        .extension = extension};
  message->keys = push->keys;
  message->lengths = push->lengths;
  message->region = push->region;
  entry->piece = (struct piece){(char *)push->values, push->values_size};
}

void entry_send_push(struct entry *entry, const pslite_request *request,
                     const struct passed_push *push, struct change_id id, uint64_t marks) {
  describe(entry, request->app, request->command, push,
           (struct wire_extension){.tag = request->tag,
                                   .epoch = marks,
                                   .sequence = marks & POSITION_WAS_REJECTED ? 0 : id.sequence,
                                   .settled = id.settled,
                                   .origin = id.client});
  issue(entry, request->thread);
}

void entry_send(struct entry *entry, unsigned lane, enum follower_command command, size_t size) {
  struct passed_push push = {&entry->key,           NULL, 1,
                             entry->buffer.address, size, entry->buffer.region};
  describe(entry, FOLLOWER_APP, (int32_t)command, &push,
           (struct wire_extension){.origin = CLIENT_IS_NAME});
  issue(entry, lane);
}

void stream_send_change(struct keeper *keeper, struct stream *stream,
                        const struct change_parts *parts, bool is_of_copy) {
  size_t size = change_encode(parts, NULL);
  struct entry *entry = size ? entry_create(keeper, stream, size, is_of_copy) : NULL;
  if (entry)
    entry_send(entry, parts->change->lane, FOLLOW_CHANGE,
               change_encode(parts, entry->buffer.address));
}

void streams_free(struct keeper *keeper) {
  for (struct free_entry *unused; (unused = free_list_take(&keeper->unused_entries));)
    free(CONTAINER_OF(unused, struct entry, unused));
  for (struct stream *stream = keeper->streams, *next; stream; stream = next) {
    next = stream->next;
    failure_clear(&stream->failure);
    free(stream);
  }
  failure_clear(&keeper->copy_failure);
}
