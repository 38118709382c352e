#include "communicator/arguments.h"

#include "base/text.h"
#include "communicator/describe.h"

#include <string.h>

#define MAX_BUFFER_SIZE ((size_t)1 << 43)

/* The members to which a call's inputs go, or from which its outputs come. */
enum reach {
  NOBODY,
  THE_PEER,   /* one buffer, for the root or the other end of a message */
  THE_OTHERS, /* one buffer for all other members */
  EVERYBODY,  /* one buffer for all members */
  EACH        /* a buffer for each member */
};

struct shape {
  enum reach inputs, outputs;
};

static struct shape shape_of(pslite_operation_kind kind, bool is_root) {
  switch (kind) {
  case PSLITE_ALL_REDUCE:
    return (struct shape){EVERYBODY, EVERYBODY};
  case PSLITE_REDUCE:
    return (struct shape){THE_PEER, is_root ? EVERYBODY : NOBODY};
  case PSLITE_BROADCAST:
    return is_root ? (struct shape){THE_OTHERS, NOBODY} : (struct shape){NOBODY, THE_PEER};
  case PSLITE_ALL_GATHER:
    return (struct shape){EVERYBODY, EACH};
  case PSLITE_REDUCE_SCATTER:
    return (struct shape){EACH, EVERYBODY};
  case PSLITE_GATHER:
    return (struct shape){THE_PEER, is_root ? EACH : NOBODY};
  case PSLITE_SCATTER:
    return (struct shape){is_root ? EACH : NOBODY, THE_PEER};
  case PSLITE_ALL_TO_ALL:
    return (struct shape){EACH, EACH};
  case PSLITE_SEND:
    return (struct shape){THE_PEER, NOBODY};
  case PSLITE_RECEIVE:
    return (struct shape){NOBODY, EVERYBODY};
  default:
    return (struct shape){NOBODY, NOBODY};
  }
}

static pslite_status read_span(struct exchange *exchange, const pslite_span *span,
                               const char *field, struct range *range, struct error *error) {
  if (span->size && !span->address)
    return FAIL(error, PSLITE_INVALID, "one of `%s` has %zu bytes, but its address is NULL", field,
                span->size);
  if (span->size > MAX_BUFFER_SIZE)
    return FAIL(error, PSLITE_LIMIT, "one of `%s` has %zu bytes, beyond the limit of 8 TiB", field,
                span->size);
  if (kind_reduces(exchange->call.kind) && span->size % exchange->combiner.value_size)
    return FAIL(error, PSLITE_INVALID, "one of `%s` has %zu bytes, which is no whole number of %s",
                field, span->size, exchange->call.type);
  struct device_buffer buffer;
  pslite_status status = device_locate(span->address, span->size, &buffer, error);
  *range = (struct range){span->address, span->size, buffer.kind != DEVICE_NONE};
  if (status != PSLITE_OK || !range->is_on_gpu)
    return status;
  if (exchange->gpu.kind == DEVICE_NONE)
    exchange->gpu = buffer;
  if (buffer.device != exchange->gpu.device)
    return FAIL(error, PSLITE_INVALID, "its buffers lie on GPU %d and GPU %d, but may use only one",
                exchange->gpu.device, buffer.device);
  exchange->has_kernel = exchange->has_kernel && device_can_sum_in(&buffer);
  return PSLITE_OK;
}

/* Gives each partner its input or its output. */
static pslite_status read_spans(struct exchange *exchange, const pslite_span *spans, size_t count,
                                enum reach reach, bool are_inputs, struct error *error) {
  const struct member_table *members = members_of(exchange);
  const char *field = are_inputs ? "inputs" : "outputs";
  size_t needed = reach == EACH ? (size_t)members->count : reach != NOBODY;
  if (count != needed || (count && !spans))
    return FAIL(error, PSLITE_INVALID, "`%s` has %zu buffers, but on rank %d %s takes %zu", field,
                spans ? count : 0, members->own_rank, describe_kind(exchange->call.kind), needed);
  struct range range = {0};
  size_t total = 0;
  for (int rank = 0; rank < members->count; rank++) {
    if ((size_t)rank < count) {
      pslite_status status = read_span(exchange, &spans[rank], field, &range, error);
      if (status != PSLITE_OK)
        return status;
      total += range.size;
    }
    struct partner *partner = &exchange->partners[rank];
    if (reach == THE_PEER ? rank == exchange->peer
                          : reach != THE_OTHERS || rank != members->own_rank)
      *(are_inputs ? &partner->sent : &partner->received) = range;
  }
  exchange->call.size = max_size(exchange->call.size, total);
  return PSLITE_OK;
}

static bool spans_overlap(pslite_span a, pslite_span b) {
  return a.size && b.size && (uintptr_t)a.address < (uintptr_t)b.address + b.size &&
         (uintptr_t)b.address < (uintptr_t)a.address + a.size;
}

static pslite_span hull_of(const pslite_span *spans, size_t count) {
  uintptr_t start = UINTPTR_MAX, end = 0;
  for (size_t i = 0; i < count; i++)
    if (spans[i].size) {
      start = min_size(start, (uintptr_t)spans[i].address);
      end = max_size(end, (uintptr_t)spans[i].address + spans[i].size);
    }
  return (pslite_span){(void *)start, end ? end - start : 0};
}

/* Only the bytes that a member sends to itself may stay in place. Any other output could be written
 * before the input beneath it has been sent. */
static pslite_status check_overlap(const pslite_operation *operation, size_t own_rank,
                                   struct error *error) {
  pslite_span hull = hull_of(operation->inputs, operation->input_count);
  size_t own_input = operation->input_count > 1 ? own_rank : 0;
  size_t own_output = operation->output_count > 1 ? own_rank : 0;
  for (size_t out = 0; out < operation->output_count; out++) {
    pslite_span output = operation->outputs[out];
    for (size_t in = 0; in < operation->input_count && spans_overlap(hull, output); in++)
      if (spans_overlap(operation->inputs[in], output) &&
          (in != own_input || out != own_output || operation->inputs[in].address != output.address))
        return FAIL(
            error, PSLITE_INVALID,
            "input %zu and output %zu overlap. Only the input and the output that belong to "
            "this rank may be the same range",
            in, out);
  }
  return PSLITE_OK;
}

/* A member of an all-gather may pass a large output on, so other members would get wrong bytes. */
static pslite_status check_gathered_outputs(const struct exchange *exchange,
                                            const pslite_span *outputs, size_t count,
                                            struct error *error) {
  pslite_span hull = {0}; /* of the outputs so far */
  for (size_t i = 0; i < count; i++) {
    for (size_t j = 0; j < i && spans_overlap(hull, outputs[i]); j++)
      if (spans_overlap(outputs[j], outputs[i]) &&
          !is_inline(exchange, max_size(outputs[j].size, outputs[i].size)))
        return FAIL(error, PSLITE_INVALID, "outputs %zu and %zu overlap", j, i);
    hull = hull_of((pslite_span[]){hull, outputs[i]}, 2);
  }
  return PSLITE_OK;
}

static pslite_status read_buffers(struct exchange *exchange, const pslite_operation *operation,
                                  struct error *error) {
  int own_rank = members_of(exchange)->own_rank;
  struct shape shape = shape_of(operation->kind, operation->peer == own_rank);
  pslite_status status =
      read_spans(exchange, operation->inputs, operation->input_count, shape.inputs, true, error);
  if (status == PSLITE_OK)
    status = read_spans(exchange, operation->outputs, operation->output_count, shape.outputs, false,
                        error);
  if (status != PSLITE_OK || kind_is_message(operation->kind))
    return status;
  const struct partner *own = &exchange->partners[own_rank];
  if (own->sent.size != own->received.size)
    return FAIL(error, PSLITE_INVALID,
                "this rank's own input has %zu bytes, but its output for them has %zu",
                own->sent.size, own->received.size);
  if (operation->kind == PSLITE_ALL_GATHER && !is_inline(exchange, exchange->call.size))
    status = check_gathered_outputs(exchange, operation->outputs, operation->output_count, error);
  return status == PSLITE_OK ? check_overlap(operation, (size_t)own_rank, error) : status;
}

static pslite_status check_fields(const pslite_operation *operation, int member_count,
                                  struct error *error) {
  pslite_operation_kind kind = operation->kind;
  if (kind < PSLITE_BARRIER || kind > PSLITE_RECEIVE)
    return FAIL(error, PSLITE_INVALID, "`kind` is %d, which is no pslite_operation_kind",
                (int)kind);
  if (!(operation->deadline >= 0))
    return FAIL(error, PSLITE_INVALID, "`deadline` is %g, but must be seconds from now, or 0",
                operation->deadline);
  if ((kind_has_root(kind) || kind_is_message(kind)) &&
      (operation->peer < (kind == PSLITE_RECEIVE ? PSLITE_ANY_MEMBER : 0) ||
       operation->peer >= member_count))
    return FAIL(error, PSLITE_INVALID, "`peer` is %d, but the ranks are 0 to %d", operation->peer,
                member_count - 1);
  if (operation->type && !text_is_word(operation->type, TYPE_NAME_CAPACITY))
    return FAIL(error, PSLITE_INVALID, "`type` is %s, but must be a word of at most %d characters",
                text_quote(operation->type).text, TYPE_NAME_CAPACITY - 1);
  return PSLITE_OK;
}

pslite_status arguments_read(struct exchange *exchange, const pslite_operation *operation,
                             struct error *error) {
  const struct member_table *members = members_of(exchange);
  pslite_status status = check_fields(operation, members->count, error);
  if (status != PSLITE_OK)
    return status;
  int kind = (int)operation->kind;
  exchange->operation = *operation;
  exchange->peer = operation->peer;
  exchange->call = (struct announcement){.members_hash = members->hash,
                                         .rank = members->own_rank,
                                         .kind = kind,
                                         .root = kind_has_root(kind) ? operation->peer : 0,
                                         .tag = kind_is_message(kind) ? operation->tag : 0};
  if (operation->type && kind != PSLITE_BARRIER)
    text_append(exchange->call.type, sizeof exchange->call.type, "%s", operation->type);
  if (kind_reduces(kind)) {
    exchange->call.reduction = (int32_t)operation->reduction;
    status = combiner_choose(exchange->call.type, operation->reduction, (uint64_t)members->count,
                             &exchange->combiner, error);
    exchange->has_kernel = exchange->combiner.floats && exchange->combiner.adds;
  }
  return status == PSLITE_OK ? read_buffers(exchange, operation, error) : status;
}
