/* A reply at the worker: checked against what its call expects before a byte of it lands. */
#include "base/text.h"
#include "transport/call.h"
#include "transport/device_values.h"
#include "transport/link.h"

#include <inttypes.h>
#include <stdlib.h>

static struct reply *reply_of(struct incoming *message) {
  return CONTAINER_OF(message, struct reply, incoming);
}

static struct memory *memory_of(const struct link *link) {
  return link->lane->transport->config.memory;
}

static struct reply *take_reply(struct lane *lane) {
  struct list *spare = list_pop(&lane->spares);
  if (spare)
    return CONTAINER_OF(spare, struct reply, spare);
  struct reply *reply = malloc(sizeof *reply);
  if (reply)
    list_append(&lane->made, &reply->made);
  return reply;
}

void reply_recycle(struct link *link, struct incoming *message) {
  struct reply *reply = reply_of(message);
  if (reply->call)
    reply->call->reply = NULL;
  list_append(&link->lane->spares, &reply->spare);
}

static bool is_well_formed(const struct wire_message *wire, const struct call *call) {
  if (wire->command != PSLITE_OK)
    return wire->value_size <= WIRE_MAX_ERROR_SIZE && !(wire->head.flags & WIRE_LENGTHS);
  return !call || ((call->request.wire.head.flags & WIRE_PULL) &&
                   wire->key_count == call->request.wire.key_count);
}

struct incoming *reply_begin(struct link *link, const struct wire_message *wire) {
  struct call *call = NULL;
  if (!call_find(link, wire->head.id, &call))
    return NULL;
  if (!is_well_formed(wire, call)) {
    link_violation(link, "a reply that does not match its request");
    return NULL;
  }
  struct reply *reply = take_reply(link->lane);
  if (!reply) {
    error_set(&thread_error, "there is no memory to receive a reply");
    link_break(link, CAUSE_OURS, PSLITE_NO_MEMORY);
    return NULL;
  }
  reply->call = call;
  reply->incoming.index = NULL;
  if (!call)
    return &reply->incoming;
  call->reply = reply;
  if (wire->head.flags & WIRE_LENGTHS) {
    pslite_status status = memory_get_buffer(memory_of(link), wire_index_size(wire),
                                             &call->answer_lengths, &thread_error);
    if (status != PSLITE_OK)
      call_fail(call, status);
    reply->incoming.index = call->answer_lengths.address;
  }
  return &reply->incoming;
}

static pslite_status check_lengths(const struct call *call, struct error *error) {
  size_t count = call->request.wire.key_count;
  const uint64_t *found = (const uint64_t *)(void *)call->answer_lengths.address;
  const uint64_t *expected = call->out_lengths;
  if (found ? !lengths_add_up(found, count, call->answer_size) : call->answer_size % count != 0)
    return FAIL(error, PSLITE_PROTOCOL,
                "the lengths in its answer don't add up to the answer's size");
  if (call->any_lengths)
    return call->answer_size <= call->out_size
               ? PSLITE_OK
               : FAIL(error, PSLITE_WRONG_SIZE,
                      "its answer has %" PRIu64 " bytes, but `out` holds only %" PRIu64,
                      call->answer_size, call->out_size);
  if (!found && !expected && call->answer_size == call->out_size)
    return PSLITE_OK;
  uint64_t each_found = call->answer_size / count, each_expected = call->out_size / count;
  for (size_t i = 0; i < count; i++) {
    uint64_t has = found ? found[i] : each_found, wanted = expected ? expected[i] : each_expected;
    if (has != wanted)
      return FAIL(error, PSLITE_WRONG_SIZE,
                  "the value of key %" PRIu64 " has %" PRIu64 " bytes, but `out` expects %" PRIu64
                  ". Set `found_lengths` to accept any lengths, or let the library size the buffer",
                  call->request.keys[i], has, wanted);
  }
  return PSLITE_OK;
}

void reply_choose(struct link *link, struct incoming *message) {
  struct reply *reply = reply_of(message);
  struct call *call = reply->call;
  message->destination = TO_NOWHERE;
  if (!call || call->failure.status != PSLITE_OK)
    return;
  bool failed = message->wire.command != PSLITE_OK;
  call->answer_size = message->wire.value_size;
  pslite_status status = failed ? PSLITE_OK : check_lengths(call, &thread_error);
  if (status == PSLITE_OK && call->answer_size && (failed || !call->out)) {
    status = landing_get_buffer(link, message, &call->answer, &thread_error);
    reply->piece = (struct piece){call->answer.address, call->answer_size};
    message->values = (struct cursor){&reply->piece, 0};
  } else {
    message->values = (struct cursor){call->out, 0};
    message->device = call->out_device;
    if (UNLIKELY(message->device))
      message->region = message->device->span.region;
  }
  if (status == PSLITE_OK)
    message->destination = TO_PIECES;
  else
    call_fail(call, status);
}

static void take_error(struct call *call, const struct wire_message *wire) {
  char text[ERROR_CAPACITY];
  text_escape_lines(text, sizeof text, call->answer.address ? call->answer.address : "",
                    call->answer.address ? call->answer_size : 0);
  bool known = wire->command == PSLITE_REJECTED || wire->command == PSLITE_LIMIT ||
               wire->command == PSLITE_NO_MEMORY || wire->command == PSLITE_PEER_LOST ||
               wire->command == PSLITE_VALUES_LOST;
  error_set(&thread_error, wire->command == PSLITE_REJECTED ? "its handler answered: %s" : "%s",
            text);
  call_fail(call, known ? (pslite_status)wire->command : PSLITE_REJECTED);
  if (wire->head.flags & WIRE_UNHANDLED)
    call->fate = PSLITE_FATE_NOT_HANDLED;
}

void reply_arrived(struct link *link, struct incoming *message) {
  struct call *call = call_answered(link, message->wire.head.id);
  /* A call that was stopped while its reply came has had only a part of it. */
  bool cut_short = call && message->destination == TO_NOWHERE && call->stopping != PSLITE_OK;
  if (cut_short) {
    error_set(&thread_error,
              call->stopping == PSLITE_CANCELLED ? "it was cancelled" : "its deadline passed");
    call_fail(call, call->stopping);
  } else if (call && message->wire.command != PSLITE_OK) {
    take_error(call, &message->wire);
  }
  reply_recycle(link, message);
  if (call)
    call_end(call);
}

void reply_done(struct link *link, uint32_t id) {
  struct call *call = NULL;
  if (!call_find(link, id, &call) || !call_answered(link, id))
    return;
  pslite_status status =
      call->request.wire.head.flags & WIRE_PULL ? check_lengths(call, &thread_error) : PSLITE_OK;
  if (status != PSLITE_OK)
    call_fail(call, status);
  call_end(call);
}
