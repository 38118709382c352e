#include "transport/server/answer.h"

#include "transport/link/frame_writer.h"
#include "transport/message/send.h"
#include "transport/server/gate.h"

#include <string.h>

static struct served *served_of(struct task *task) {
  return CONTAINER_OF(task, struct served, answer.task);
}

/* ---- Under the lane's lock ---- */

static void drop_after_callback(struct task *task) {
  served_drop(served_of(task));
}

static void call_released(struct task *task) {
  struct served *served = served_of(task);
  served->answer.released(served->answer.released_context);
  task->run = drop_after_callback;
  loop_run_after_callbacks(&served->lane->loop, task);
}

/* The answer's buffers are no longer needed. */
static void end_answer(struct served *served) {
  if (served->answer.released) {
    served->answer.task.run = call_released;
    loop_queue_callback(&served->lane->loop, &served->answer.task);
  } else {
    served_drop(served);
  }
}

void answer_sent(struct link *link, struct outgoing *message) {
  struct served *served = CONTAINER_OF(message, struct served, answer.reply);
  if (credit_is_withheld(link))
    frames_schedule_flush(link);
  credit_remove_backlog(link, served->answer.backlog);
  end_answer(served);
}

/* The reply gives the client its buffer back, so its head must already count a body that the
 * handler was reading in place. */
static void end_reading_in_place(struct served *served) {
  if (served->link->credit.delivery.reader == &served->incoming)
    credit_end_delivery(served->link);
}

static void send_reply(struct task *task) {
  struct served *served = served_of(task);
  struct served_answer *answer = &served->answer;
  struct link *link = served->link;
  if (link->state != LINK_UP) {
    end_answer(served);
    return;
  }
  end_reading_in_place(served);
  answer->backlog = link->terms.frame_cost + answer->values.capacity + answer->lengths.capacity;
  credit_add_backlog(link, answer->backlog);
  answer->reply.request_keys = served->request.keys;
  send_message(link, &answer->reply);
}

void answer_send_held(struct served *served) {
  served->request.keys = (const uint64_t *)(void *)served->incoming.index;
  send_reply(&served->answer.task);
}

/* ---- Describing the reply ---- */

static void describe_reply(struct served *served, pslite_status status, const void *values,
                           size_t size, const uint64_t *lengths) {
  const struct wire_message *request = &served->incoming.wire;
  struct outgoing *reply = &served->answer.reply;
  bool is_empty = status == PSLITE_OK && !size && !lengths;
  reply->wire = (struct wire_message){.head = {.type = is_empty ? WIRE_DONE : WIRE_REPLY,
                                               .flags = lengths ? WIRE_LENGTHS : 0,
                                               .id = request->head.id},
                                      .status = (int32_t)status,
                                      .priority = request->priority,
                                      .key_count = request->key_count,
                                      .value_size = size};
  reply->keys = NULL;
  reply->lengths = lengths;
  reply->region = NULL;
  reply->is_chunked = false;
  reply->is_for_gpu = request->head.flags & WIRE_FOR_DEVICE;
  reply->stream_wait = NULL;
  reply->gpu = NULL;
  served->answer.piece = (struct piece){(char *)values, size};
  reply->values = (struct cursor){&served->answer.piece, 0};
  served->answer.task.run = send_reply;
}

static void describe_failure(struct served *served) {
  const char *text = failure_message(&served->failure);
  bool has_moved = served->failure.status == STATUS_MOVED;
  describe_reply(served, has_moved ? PSLITE_REJECTED : served->failure.status, text,
                 strnlen(text, WIRE_MAX_ERROR_SIZE), NULL);
  if (has_moved)
    served->answer.reply.wire.head.flags |= WIRE_UNHANDLED | WIRE_WRONG_EPOCH;
}

/* Adds what the reply needs if its values lie on a GPU, or must wait for `stream`. */
static pslite_status describe_gpu_values(struct served *served, void *stream, struct error *error) {
  struct outgoing *reply = &served->answer.reply;
  struct gpu_values *values = &served->answer_values;
  struct piece piece = served->answer.piece;
  pslite_status status = served_open_gpu_values(served, piece.address, piece.size, values, error);
  if (status == PSLITE_OK)
    status = stream_wait_add(&served->stream_wait, &values->buffer, stream, error);
  if (status != PSLITE_OK) {
    gpu_values_close(values);
    return FAIL(error, status, "pslite_reply: %s", error->text);
  }
  if (stream_wait_is_needed(&served->stream_wait))
    reply->stream_wait = &served->stream_wait;
  if (gpu_values_are_used(values)) {
    reply->gpu = values;
    reply->ipc = reply->is_for_gpu ? IPC_POSSIBLE : IPC_NEVER;
  }
  return PSLITE_OK;
}

void answer_refuse(struct served *served) {
  served->answer.released = NULL;
  describe_failure(served);
  served->answer.reply.wire.head.flags |= WIRE_UNHANDLED;
  send_reply(&served->answer.task);
}

/* The application's answer was accepted, so its `released` is still called. */
void answer_stream_failed(struct link *link, struct outgoing *message, pslite_status status,
                          const char *reason) {
  struct served *served = CONTAINER_OF(message, struct served, answer.reply);
  failure_record(&served->failure, status, reason);
  describe_failure(served);
  send_enqueue(link, message);
}

/* ---- Copying ---- */

static pslite_status copy_values(struct served *served, const struct gpu_values *values, void *to,
                                 const void *from, size_t size, struct error *error) {
  if (size > served->link->terms.max_head)
    atomic_fetch_add(&served->lane->counters.copied_bytes, size);
  if (gpu_values_are_used(values))
    return device_copy(values->buffer.device, DEVICE_TO_HOST, to, from, size, error);
  memcpy(to, from, size);
  return PSLITE_OK;
}

pslite_status answer_get_buffer(struct served *served, size_t size, bool may_overwrite,
                                void **buffer, struct error *error) {
  struct memory *memory = lane_memory(served->lane);
  struct buffer *values = &served->answer.values;
  unsigned reach = served->link->ops->reach;
  served_put_buffer(served, values);
  bool is_pooled = reach && size > served->link->terms.max_head &&
                   memory_try_pool_buffer(memory, size, reach, values);
  if (!is_pooled && may_overwrite && served->values_are == VALUES_BUFFERED &&
      size <= served->values.capacity) {
    *values = served->values;
    served->values = (struct buffer){0};
    served->values_are = VALUES_NONE;
  }
  pslite_status status =
      values->address ? PSLITE_OK : memory_get_buffer(memory, max_size(size, 1), values, error);
  *buffer = values->address;
  return status;
}

static bool overlaps(const struct piece *piece, const void *address, size_t size) {
  uintptr_t start = (uintptr_t)piece->address, other = (uintptr_t)address;
  return address && start < other + size && other < start + piece->size;
}

/* Whether the answer's values stay valid after the call that gives them. */
static bool values_outlive_call(const struct served *served) {
  const struct served_answer *answer = &served->answer;
  if (!answer->piece.size ||
      overlaps(&answer->piece, answer->values.address, answer->values.capacity))
    return true;
  if (served->values_are != VALUES_PLACED &&
      overlaps(&answer->piece, served->request.values, served->request.values_size))
    return served->keeps_values || (served->values_are == VALUES_NONE && answer->released);
  return answer->released != NULL;
}

/* Copies the parts of the answer that are valid only during the application's call. */
static pslite_status copy_transient_parts(struct served *served, struct error *error) {
  struct served_answer *answer = &served->answer;
  struct outgoing *reply = &answer->reply;
  if (reply->lengths) {
    size_t size = wire_index_size(&reply->wire);
    pslite_status status =
        memory_get_buffer(lane_memory(served->lane), size, &answer->lengths, error);
    if (status != PSLITE_OK)
      return status;
    reply->lengths = memcpy(answer->lengths.address, reply->lengths, size);
  }
  if (!values_outlive_call(served)) {
    void *copy = NULL;
    pslite_status status = answer_get_buffer(served, answer->piece.size, false, &copy, error);
    if (status == PSLITE_OK && UNLIKELY(reply->stream_wait))
      status = stream_wait_block(reply->stream_wait, error);
    if (status == PSLITE_OK)
      status = copy_values(served, &served->answer_values, copy, answer->piece.address,
                           answer->piece.size, error);
    if (status != PSLITE_OK)
      return status;
    answer->piece.address = copy;
    reply->gpu = NULL;
  }
  reply->region = answer->values.region || !served->keeps_values ? answer->values.region
                                                                 : served->values.region;
  if (UNLIKELY(reply->gpu))
    reply->region = reply->gpu->span.region;
  return PSLITE_OK;
}

/* A client that has reset its link may have changed the values while they were being copied. */
static bool were_values_intact(struct served *served) {
  struct link *link = served->link;
  if (served->values_are != VALUES_BORROWED || served->kept.address || !link->ops->intact)
    return true;
  loop_lock(link_loop(link));
  bool is_intact = !link->credit.delivery.is_in_place || link->ops->intact(link->van);
  loop_unlock(link_loop(link));
  return is_intact;
}

pslite_status answer_own_values(struct served *served, struct error *error) {
  pslite_request *request = &served->request;
  if (served->values_are == VALUES_BUFFERED)
    return PSLITE_OK;
  pslite_status status =
      memory_get_buffer(lane_memory(served->lane), request->values_size, &served->values, error);
  if (status == PSLITE_OK)
    status = copy_values(served, &served->placed_values, served->values.address, request->values,
                         request->values_size, error);
  if (status == PSLITE_OK && !were_values_intact(served))
    status = FAIL(error, PSLITE_LINK_BROKEN,
                  "worker %d closed its link while the values were being copied", request->worker);
  if (status != PSLITE_OK) {
    served_put_buffer(served, &served->values);
    return status;
  }
  request->values = served->values.address;
  served->values_are = VALUES_BUFFERED;
  return PSLITE_OK;
}

/* ---- Answering ---- */

/* An answer may let the job end, so the lane must be kept until the answering call has returned.
 * The lane's own callbacks keep it anyway, and for them this returns NULL. */
static struct lane *begin_visit(const struct served *served) {
  if (LIKELY(loop_is_in_callback(&served->lane->loop)))
    return NULL;
  atomic_fetch_add(&served->lane->visitors, 1);
  return served->lane;
}

static void end_visit(struct lane *lane) {
  if (lane)
    atomic_fetch_sub(&lane->visitors, 1);
}

/* `is_guarded` is fixed before the handler is called. */
static bool must_hold(const struct served *served) {
  return UNLIKELY(served->gating.is_guarded |
                  atomic_load(&server_lane_of(served->lane)->gate.uses_guard)) &&
         service_of(served->service)->sharding.kind != SERVICE_BY_RANK &&
         served->link->peer->role != PSLITE_SERVER;
}

static void post_answer(struct served *served) {
  struct guard *guard = server_of(served->lane->transport)->guard;
  if (must_hold(served))
    guard->hold_answer(guard, served);
  else
    loop_post(&served->lane->loop, &served->answer.task);
}

void answer_reject(struct served *served, pslite_status status, const char *message) {
  struct lane *visited = begin_visit(served);
  failure_format(&served->failure, status, "%s", message);
  served->answer.released = NULL;
  describe_failure(served);
  if (served->gating.is_guarded && served->link->peer->role == PSLITE_SERVER)
    atomic_store(&served->hold.events, 1);
  post_answer(served);
  end_visit(visited);
}

/* The common case: a small answer goes straight from the application's memory into the van. */
static bool try_to_send_at_once(struct served *served) {
  struct link *link = served->link;
  struct loop *loop = &served->lane->loop;
  struct outgoing *reply = &served->answer.reply;
  if (served->answer.piece.size > link->terms.max_head || reply->stream_wait ||
      !loop_try_lock(loop))
    return false;
  struct head_room room = send_reserve_whole(link, reply);
  if (room.address) {
    end_reading_in_place(served);
    send_whole(link, reply, room);
    if (server_link_of(link)->unanswered > 1)
      loop_join_burst(loop, link->ops, link->writer.unflushed_size);
    end_answer(served);
  }
  loop_unlock(loop);
  return room.address != NULL;
}

static pslite_status send_answer(struct served *served, const pslite_answer *given,
                                 struct error *error) {
  served->answer.released = given->released;
  served->answer.released_context = given->context;
  describe_reply(served, PSLITE_OK, given->values, given->values_size, given->lengths);
  pslite_status status = PSLITE_OK;
  if (given->values_size && (UNLIKELY(given->stream) || device_in_use()))
    status = describe_gpu_values(served, given->stream, error);
  if (UNLIKELY(status == PSLITE_INVALID)) {
    atomic_store(&served->stage, SERVED_OPEN);
    return status;
  }
  if (status == PSLITE_OK && !must_hold(served) && try_to_send_at_once(served))
    return PSLITE_OK;
  if (status == PSLITE_OK)
    status = copy_transient_parts(served, error);
  if (status != PSLITE_OK) {
    answer_reject(served, status, error->text);
    return status;
  }
  /* The reply may have to wait for its link, and the next request may need the scratch memory. */
  if (!overlaps(&served->answer.piece, served->scratch.address, served->scratch.capacity))
    served_put_buffer(served, &served->scratch);
  post_answer(served);
  return PSLITE_OK;
}

pslite_status answer_send(struct served *served, const pslite_answer *answer, struct error *error) {
  struct lane *visited = begin_visit(served);
  pslite_status status = send_answer(served, answer, error);
  end_visit(visited);
  return status;
}
