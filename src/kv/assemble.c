/* Puts the servers' answers to a pull together, in the order of the caller's keys. */
#include "kv/worker.h"

#include <string.h>

/* The unread rest of one part's answer. */
struct reader {
  const char *value;
  struct lengths lengths;
};

/* Sets `lengths` to the array that receives the length of each key's value, or to NULL if the
 * caller needs none. */
static pslite_status find_lengths(struct request *request, uint64_t **lengths,
                                  struct error *error) {
  *lengths = request->transfer.found_lengths;
  if (!request_allocates_answer(request))
    return PSLITE_OK;
  pslite_status status = memory_get_buffer(request->worker->node->memory,
                                           request->transfer.key_count * sizeof(uint64_t),
                                           &request->answer_lengths, error);
  *lengths = (uint64_t *)(void *)request->answer_lengths.address;
  return status;
}

static void take_only_answer(struct request *request, uint64_t *lengths) {
  struct call *call = &request->parts[0].call;
  request->answer = call->answer;
  call->answer = (struct buffer){0};
  struct lengths found = call_answer_lengths(call);
  for (size_t i = 0; lengths && i < request->transfer.key_count; i++)
    lengths[i] = length_at(found, i);
}

/* Does what `interleave` does, faster, for values that all have the constant `size`. */
static inline void interleave_equal(const struct request *request, struct reader *readers,
                                    char *out, size_t size) {
  const uint32_t *key_parts = (const uint32_t *)(void *)request->key_parts.address;
  for (size_t i = 0, count = request->transfer.key_count; i < count; i++) {
    const char *value = readers[key_parts[i]].value;
    readers[key_parts[i]].value = value + size;
    memcpy(out + i * size, value, size);
  }
}

/* Copies each key's value from the answer of its part to `out`. */
static void interleave(const struct request *request, struct reader *readers, char *out,
                       uint64_t *lengths) {
  const uint32_t *key_parts = (const uint32_t *)(void *)request->key_parts.address;
  for (size_t i = 0; i < request->transfer.key_count; i++) {
    struct reader *reader = &readers[key_parts[i]];
    uint64_t length = reader->lengths.array ? *reader->lengths.array++ : reader->lengths.each;
    if (lengths)
      lengths[i] = length;
    if (length) {
      memcpy(out, reader->value, length);
      out += length;
      reader->value += length;
    }
  }
}

static pslite_status merge_answers(struct request *request, char *out, uint64_t *lengths,
                                   struct error *error) {
  struct memory *memory = request->worker->node->memory;
  struct buffer buffer = {0};
  pslite_status status =
      memory_get_buffer(memory, request->part_count * sizeof(struct reader), &buffer, error);
  if (status != PSLITE_OK)
    return status;
  struct reader *readers = (struct reader *)(void *)buffer.address;
  for (size_t i = 0; i < request->part_count; i++) {
    const struct call *call = &request->parts[i].call;
    readers[i] = (struct reader){call->answer.address, call_answer_lengths(call)};
  }
  bool are_equal = !lengths && !request->transfer.out_lengths;
  size_t size = are_equal ? request->answer_size / request->transfer.key_count : 0;
  if (size == 4)
    interleave_equal(request, readers, out, 4);
  else if (size == 8)
    interleave_equal(request, readers, out, 8);
  else
    interleave(request, readers, out, lengths);
  memory_put_buffer(memory, &buffer);
  return PSLITE_OK;
}

pslite_status request_assemble(struct request *request, struct error *error) {
  const pslite_transfer *transfer = &request->transfer;
  for (size_t i = 0; i < request->part_count; i++)
    request->answer_size += request->parts[i].call.answer_size;
  if (!request->part_count || (!request->needs_assembly && !request_takes_any_lengths(request)))
    return PSLITE_OK;
  bool allocates_answer = request_allocates_answer(request);
  if (!allocates_answer && request->answer_size > transfer->out_size)
    return FAIL(error, PSLITE_WRONG_SIZE,
                "a pull failed: the servers' answers have %zu bytes, but `out` holds only %zu",
                request->answer_size, transfer->out_size);
  uint64_t *lengths = NULL;
  pslite_status status = find_lengths(request, &lengths, error);
  if (status != PSLITE_OK)
    return status;
  if (!request->needs_assembly) {
    take_only_answer(request, lengths);
  } else {
    bool for_device = gpu_values_are_used(&request->gpu_out);
    bool uses_own_buffer = allocates_answer || for_device;
    if (uses_own_buffer && request->answer_size)
      status = memory_get_buffer(request->worker->node->memory, request->answer_size,
                                 &request->answer, error);
    if (status == PSLITE_OK)
      status = merge_answers(request, uses_own_buffer ? request->answer.address : transfer->out,
                             lengths, error);
    if (status == PSLITE_OK && for_device)
      status = request_deliver_to_gpu(request, error);
  }
  if (status == PSLITE_OK && allocates_answer && transfer->found_lengths)
    memcpy(transfer->found_lengths, lengths, transfer->key_count * sizeof *lengths);
  return status;
}
