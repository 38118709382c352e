#include "transport/client/reply.h"

#include "base/text.h"
#include "transport/client/call.h"
#include "transport/client/link.h"
#include "transport/client/progress.h"
#include "transport/client/state.h"
#include "transport/gpu/values.h"
#include "transport/message/landing.h"

#include <inttypes.h>
#include <stdlib.h>

static struct reply *reply_of(struct incoming *message) {
  return CONTAINER_OF(message, struct reply, incoming);
}

static struct free_list *unused_replies(struct lane *lane) {
  return &client_lane_of(lane)->replies;
}

void reply_recycle(struct link *link, struct incoming *message) {
  struct reply *reply = reply_of(message);
  if (reply->call)
    reply->call->reply = NULL;
  free_list_put(unused_replies(link->lane), &reply->entry);
}

void reply_clear_lane(struct lane *lane) {
  for (struct free_entry *entry; (entry = free_list_take(unused_replies(lane)));)
    free(CONTAINER_OF(entry, struct reply, entry));
}

/* Finds the call that a reply begins for, which is NULL if it has ended already. Returns false, and
 * breaks the link, if no reply with that id is due. */
static bool find_call(struct link *link, uint32_t id, struct call **call) {
  struct client_link *own = client_link_of(link);
  *call = id < own->slot_count ? own->slots[id].call : NULL;
  if (id >= own->slot_count || own->slots[id].state != SLOT_AWAITS_REPLY ||
      (*call && ((*call)->request.state != OUTGOING_SENT || (*call)->request.exposed)))
    return link_reject(link, "a reply that was not due");
  own->slots[id].state = SLOT_RECEIVES_REPLY;
  return true;
}

/* Frees the id of a reply that has arrived. Returns its call, or NULL if that has ended already. */
static struct call *take_call(struct link *link, uint32_t id) {
  struct call *call = client_link_of(link)->slots[id].call;
  client_link_remove_call(link, id);
  if (call)
    call->fate = PSLITE_FATE_HANDLED;
  return call;
}

static bool is_well_formed(const struct wire_message *wire, const struct call *call) {
  if (wire->status != PSLITE_OK)
    return wire->value_size <= WIRE_MAX_ERROR_SIZE && !(wire->head.flags & WIRE_LENGTHS);
  return !call || ((call->request.wire.head.flags & WIRE_PULL) &&
                   wire->key_count == call->request.wire.key_count);
}

static char *get_room_for_lengths(struct link *link, struct call *call, size_t size) {
  struct error error;
  pslite_status status =
      memory_get_buffer(lane_memory(link->lane), size, &call->answer_lengths, &error);
  if (status != PSLITE_OK)
    call_fail(call, status, "%s", error.text);
  return call->answer_lengths.address;
}

struct incoming *reply_begin(struct link *link, const struct wire_message *wire) {
  struct call *call = NULL;
  if (!find_call(link, wire->head.id, &call))
    return NULL;
  if (!is_well_formed(wire, call)) {
    link_reject(link, "a reply that does not match its request");
    return NULL;
  }
  struct free_entry *unused = free_list_take(unused_replies(link->lane));
  struct reply *reply = unused ? CONTAINER_OF(unused, struct reply, entry) : malloc(sizeof *reply);
  if (!reply) {
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY, "there is no memory to receive a reply");
    return NULL;
  }
  reply->call = call;
  reply->incoming.index = NULL;
  if (call)
    call->reply = reply;
  if (call && (wire->head.flags & WIRE_LENGTHS))
    reply->incoming.index = get_room_for_lengths(link, call, wire_index_size(wire));
  return &reply->incoming;
}

/* Fails the call unless its answer has the lengths that the caller expects. */
static void check_lengths(struct call *call) {
  size_t count = call->request.wire.key_count;
  const uint64_t *found = (const uint64_t *)(void *)call->answer_lengths.address;
  const uint64_t *expected = call->out_lengths;
  if (found ? !lengths_add_up(found, count, call->answer_size) : call->answer_size % count != 0) {
    call_fail(call, PSLITE_PROTOCOL, "the lengths in its answer don't add up to the answer's size");
    return;
  }
  if (call->any_lengths && call->answer_size > call->out_size)
    call_fail(call, PSLITE_WRONG_SIZE,
              "its answer has %" PRIu64 " bytes, but `out` holds only %" PRIu64, call->answer_size,
              call->out_size);
  if (call->any_lengths || (!found && !expected && call->answer_size == call->out_size))
    return;
  uint64_t each_found = call->answer_size / count, each_expected = call->out_size / count;
  for (size_t i = 0; i < count; i++) {
    uint64_t has = found ? found[i] : each_found, wanted = expected ? expected[i] : each_expected;
    if (has == wanted)
      continue;
    call_fail(call, PSLITE_WRONG_SIZE,
              "the value of key %" PRIu64 " has %" PRIu64 " bytes, but `out` expects %" PRIu64
              ". Set `found_lengths` to accept any lengths, or let the library size the buffer",
              call->request.keys[i], has, wanted);
    return;
  }
}

static void land_in_buffer(struct link *link, struct reply *reply) {
  struct call *call = reply->call;
  struct error error;
  pslite_status status = landing_get_buffer(link, &reply->incoming, &call->answer, &error);
  if (status != PSLITE_OK)
    call_fail(call, status, "%s", error.text);
  reply->piece = (struct piece){call->answer.address, call->answer_size};
  reply->incoming.values = (struct cursor){&reply->piece, 0};
}

void reply_choose(struct link *link, struct incoming *message, enum view view) {
  (void)view;
  struct call *call = reply_of(message)->call;
  message->destination = TO_NOWHERE;
  if (!call || call->failure.status != PSLITE_OK)
    return;
  bool is_rejection = message->wire.status != PSLITE_OK;
  call->answer_size = message->wire.value_size;
  if (!is_rejection)
    check_lengths(call);
  if (call->failure.status != PSLITE_OK)
    return;
  if (call->answer_size && (is_rejection || !call->out)) {
    land_in_buffer(link, reply_of(message));
  } else {
    message->values = (struct cursor){call->out, 0};
    message->gpu = call->out_gpu;
    if (UNLIKELY(message->gpu))
      message->region = message->gpu->span.region;
  }
  if (call->failure.status == PSLITE_OK)
    message->destination = TO_PIECES;
}

static void take_rejection(struct call *call, const struct wire_message *wire) {
  char text[ERROR_CAPACITY];
  text_escape_lines(text, sizeof text, call->answer.address ? call->answer.address : "",
                    call->answer.address ? call->answer_size : 0);
  bool is_passed_on = wire->status == PSLITE_LIMIT || wire->status == PSLITE_NO_MEMORY ||
                      wire->status == PSLITE_PEER_LOST || wire->status == PSLITE_VALUES_LOST ||
                      wire->status == PSLITE_REFUSED ||
                      (wire->status == STATUS_ANSWER_MOVED && call->routing &&
                       call->routing->kind == ROUTING_TO_OWNER);
  bool was_handled = !(wire->head.flags & WIRE_UNHANDLED);
  call_fail(call, is_passed_on ? (pslite_status)wire->status : PSLITE_REJECTED, "%s%s",
            was_handled && wire->status == PSLITE_REJECTED ? "its handler answered: " : "", text);
  call->has_wrong_epoch = wire->head.flags & WIRE_WRONG_EPOCH;
  if (!was_handled)
    call->fate = PSLITE_FATE_NOT_HANDLED;
}

void reply_arrived(struct link *link, struct incoming *message) {
  struct call *call = take_call(link, message->wire.head.id);
  /* A call that was stopped while its reply arrived has received only a part of it. */
  if (call && message->destination == TO_NOWHERE && call->stop_status != PSLITE_OK)
    call_fail_as_stopped(call);
  else if (call && message->wire.status != PSLITE_OK)
    take_rejection(call, &message->wire);
  reply_recycle(link, message);
  if (call && UNLIKELY(call->has_wrong_epoch) && call->routing)
    call_take_refusal(call);
  else if (call)
    call_end(call);
}

void reply_done(struct link *link, uint32_t id) {
  struct call *call = NULL;
  if (!find_call(link, id, &call) || !take_call(link, id) || !call)
    return;
  if (call->request.wire.head.flags & WIRE_PULL)
    check_lengths(call);
  call_end(call);
}
