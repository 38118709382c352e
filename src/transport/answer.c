/* A request's way from the application's answer to the release of its buffers. */
#include "transport/link.h"
#include "transport/served.h"

#include <string.h>

static struct memory *memory_of(const struct served *served) {
  return served->lane->transport->config.memory;
}

static void count_copy(struct served *served, size_t size) {
  if (size > served->link->max_head)
    atomic_fetch_add(&served->lane->counters.copied_bytes, size);
}

/* ---- Under the lane's lock ---- */

static void drop_afterwards(struct task *task) {
  served_drop(CONTAINER_OF(task, struct served, answering));
}

static void tell_released(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, answering);
  served->released(served->released_context);
  task->run = drop_afterwards;
  lane_run_afterwards(served->lane, task);
}

static void let_go(struct served *served) {
  if (served->released) {
    served->answering.run = tell_released;
    lane_make_ready(served->lane, &served->answering);
  } else {
    served_drop(served);
  }
}

void served_sent(struct link *link, struct outgoing *message) {
  struct served *served = CONTAINER_OF(message, struct served, reply);
  bool was_backed_up = link_is_backed_up(link);
  link->backlog -= served->backlog;
  if (was_backed_up)
    link_touch(link);
  let_go(served);
}

/* The reply frees the worker's buffer, so it must already say that the request was taken. */
static void end_borrowing(struct served *served) {
  if (served->link->unsettled.borrower == &served->incoming)
    receive_settle(served->link);
}

static void send_reply(struct task *task) {
  struct served *served = CONTAINER_OF(task, struct served, answering);
  struct link *link = served->link;
  if (link->state != LINK_UP) {
    let_go(served);
    return;
  }
  end_borrowing(served);
  served->backlog = link->frame_cost + served->answer.capacity + served->answer_lengths.capacity;
  link->backlog += served->backlog;
  send_message(link, &served->reply);
}

/* ---- On the thread that answers ---- */

static void describe_reply(struct served *served, pslite_status status, const void *values,
                           size_t size, const uint64_t *lengths) {
  const struct wire_message *request = &served->incoming.wire;
  struct outgoing *reply = &served->reply;
  bool is_empty = status == PSLITE_OK && !size && !lengths;
  reply->wire = (struct wire_message){.head = {.type = is_empty ? WIRE_DONE : WIRE_REPLY,
                                               .flags = lengths ? WIRE_LENGTHS : 0,
                                               .id = request->head.id},
                                      .command = (int32_t)status,
                                      .priority = request->priority,
                                      .key_count = request->key_count,
                                      .value_size = size};
  reply->keys = NULL;
  reply->lengths = lengths;
  reply->region = NULL;
  reply->chunked = false;
  reply->gate = NULL;
  reply->device = NULL;
  served->answer_piece = (struct piece){(char *)values, size};
  reply->values = (struct cursor){&served->answer_piece, 0};
  served->answering.run = send_reply;
}

static void describe_failure(struct served *served) {
  const char *text = served->failure.message ? served->failure.message : "";
  served->released = NULL;
  describe_reply(served, served->failure.status, text, strnlen(text, WIRE_MAX_ERROR_SIZE), NULL);
}

void served_refuse(struct served *served) {
  describe_failure(served);
  served->reply.wire.head.flags |= WIRE_UNHANDLED;
  send_reply(&served->answering);
}

/* The answer was accepted, so its owner must still hear that it is released. */
void served_refused(struct link *link, struct outgoing *message, pslite_status status) {
  struct served *served = CONTAINER_OF(message, struct served, reply);
  void (*released)(void *context) = served->released;
  failure_record(&served->failure, status, pslite_last_error());
  describe_failure(served);
  served->released = released;
  send_ungated(link, message);
}

/* Keeps the lane until `leave`, unless this is its own callback, which does that already. */
static struct lane *visit(struct served *served) {
  if (LIKELY(lane_calling == served->lane))
    return NULL;
  atomic_fetch_add(&served->lane->answerers, 1);
  return served->lane;
}

static void leave(struct lane *lane) {
  if (lane)
    atomic_fetch_sub(&lane->answerers, 1);
}

void served_fail(struct served *served, pslite_status status) {
  struct lane *visited = visit(served);
  failure_record(&served->failure, status, pslite_last_error());
  describe_failure(served);
  lane_post(served->lane, &served->answering);
  leave(visited);
}

/* The common case: a small answer goes straight from the caller's memory into the van. */
static bool reply_at_once(struct served *served) {
  struct lane *lane = served->lane;
  if (served->answer_piece.size > served->link->max_head || served->reply.gate ||
      !lane_try_lock(lane))
    return false;
  struct link *link = served->link;
  void *head = send_reserve_whole(link, &served->reply);
  if (head) {
    end_borrowing(served);
    send_whole(link, &served->reply, head);
    if (link->unanswered > 1)
      lane_join_burst(lane, link);
    let_go(served);
  }
  lane_unlock(lane);
  return head != NULL;
}

static pslite_status get_sendable_buffer(struct served *served, size_t size, struct buffer *buffer,
                                         struct error *error) {
  unsigned reach = served->link->port->ops->reach;
  if (reach && size > served->link->max_head &&
      memory_try_pool_buffer(memory_of(served), size, reach, buffer))
    return PSLITE_OK;
  return memory_get_buffer(memory_of(served), size, buffer, error);
}

static bool overlaps(const struct piece *piece, const void *address, size_t size) {
  uintptr_t start = (uintptr_t)piece->address, other = (uintptr_t)address;
  return address && start < other + size && other < start + piece->size;
}

/* Whether the answer's values will outlive the call that gives them. */
static bool will_last(const struct served *served) {
  const struct piece *piece = &served->answer_piece;
  if (!piece->size || overlaps(piece, served->answer.address, served->answer.capacity))
    return true;
  if (served->values_are != VALUES_PLACED &&
      overlaps(piece, served->request.values, served->request.values_size))
    return served->kept || (served->values_are == VALUES_NONE && served->released);
  return served->released != NULL;
}

static pslite_status copy_what_must_last(struct served *served, struct error *error) {
  struct outgoing *reply = &served->reply;
  struct piece *piece = &served->answer_piece;
  if (reply->lengths) {
    size_t size = wire_index_size(&reply->wire);
    pslite_status status =
        memory_get_buffer(memory_of(served), size, &served->answer_lengths, error);
    if (status != PSLITE_OK)
      return status;
    reply->lengths = memcpy(served->answer_lengths.address, reply->lengths, size);
  }
  if (!will_last(served)) {
    memory_put_buffer(memory_of(served), &served->answer);
    pslite_status status = get_sendable_buffer(served, piece->size, &served->answer, error);
    if (status == PSLITE_OK && UNLIKELY(reply->gate))
      status = gate_wait(reply->gate, error);
    if (status == PSLITE_OK)
      status = served_copy(&served->answered, served->answer.address, piece->address, piece->size,
                           error);
    if (status != PSLITE_OK)
      return status;
    piece->address = served->answer.address;
    reply->device = NULL;
    count_copy(served, piece->size);
  }
  reply->region =
      served->answer.region || !served->kept ? served->answer.region : served->values.region;
  if (UNLIKELY(reply->device))
    reply->region = reply->device->span.region;
  return PSLITE_OK;
}

static pslite_status answer_with(struct served *served, const pslite_answer *answer,
                                 struct error *error) {
  served->released = answer->released;
  served->released_context = answer->context;
  describe_reply(served, PSLITE_OK, answer->values, answer->values_size, answer->lengths);
  pslite_status status = PSLITE_OK;
  if (answer->values_size && (UNLIKELY(answer->stream) || device_in_use()))
    status = served_open_answer(served, answer->stream, error);
  if (UNLIKELY(status == PSLITE_INVALID)) {
    atomic_store(&served->stage, SERVED_OPEN);
    return status;
  }
  if (status == PSLITE_OK && reply_at_once(served))
    return PSLITE_OK;
  if (status == PSLITE_OK)
    status = copy_what_must_last(served, error);
  if (status == PSLITE_OK) {
    /* The reply may wait for its link, and the next one may need this room. */
    if (!overlaps(&served->answer_piece, served->scratch.address, served->scratch.capacity))
      memory_put_buffer(memory_of(served), &served->scratch);
    lane_post(served->lane, &served->answering);
    return PSLITE_OK;
  }
  struct failure failure = {0};
  failure_record(&failure, status, error->text);
  served_fail(served, status);
  failure_report(&failure, error);
  failure_clear(&failure);
  return status;
}

pslite_status served_reply(struct served *served, const pslite_answer *answer,
                           struct error *error) {
  struct lane *visited = visit(served);
  pslite_status status = answer_with(served, answer, error);
  leave(visited);
  return status;
}

pslite_status served_reply_buffer(struct served *served, size_t size, void **buffer,
                                  struct error *error) {
  memory_put_buffer(memory_of(served), &served->answer);
  pslite_status status = get_sendable_buffer(served, max_size(size, 1), &served->answer, error);
  *buffer = served->answer.address;
  return status;
}

/* A worker that has reset its link may have changed the values while they were copied. */
static bool was_intact(struct served *served) {
  struct link *link = served->link;
  const struct van_ops *ops = link->port->ops;
  if (served->values_are != VALUES_BORROWED || !ops->intact)
    return true;
  lane_lock(served->lane);
  bool intact = !link->unsettled.in_place || ops->intact(link->van);
  lane_unlock(served->lane);
  return intact;
}

pslite_status served_own_values(struct served *served, struct error *error) {
  pslite_request *request = &served->request;
  if (served->values_are == VALUES_BUFFERED)
    return PSLITE_OK;
  pslite_status status =
      memory_get_buffer(memory_of(served), request->values_size, &served->values, error);
  if (status != PSLITE_OK)
    return status;
  status = served_copy(&served->placed, served->values.address, request->values,
                       request->values_size, error);
  if (status != PSLITE_OK) {
    memory_put_buffer(memory_of(served), &served->values);
    return status;
  }
  count_copy(served, request->values_size);
  if (!was_intact(served))
    return FAIL(error, PSLITE_LINK_BROKEN,
                "worker %d closed its link while the values were being copied", request->worker);
  request->values = served->values.address;
  served->values_are = VALUES_BUFFERED;
  return PSLITE_OK;
}
