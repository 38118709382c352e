#include "communicator/reduction.h"

#include "communicator/exchange.h"
#include "memory/memory.h"
#include "transport/gpu/values.h"

#include <stdlib.h>

static void report_refusal(const struct exchange *exchange, struct error *error) {
  error_set(error, "a communicator can't sum on the GPU: %s.", error->text);
  gpu_report_staging(exchange->mailbox->node->worker, STAGING_NO_SUM, error->text);
}

void reduction_prepare(struct exchange *exchange) {
  struct error error;
  exchange->has_kernel = exchange->has_kernel && exchange->gpu.kind != DEVICE_NONE &&
                         !is_inline(exchange, exchange->call.size) &&
                         gpu_direct_setting(exchange->mailbox->node->worker) != GPU_DIRECT_OFF;
  if (exchange->has_kernel &&
      device_prepare_sum(exchange->gpu.device, exchange->combiner.float_type, &error) !=
          PSLITE_OK) {
    exchange->has_kernel = false;
    report_refusal(exchange, &error);
  }
}

char *reduction_take_gpu_buffer(const struct exchange *exchange, size_t size) {
  char *address = NULL;
  struct error error;
  if (gpu_arena_take(&exchange->mailbox->gpu_arena, exchange->gpu.device, size, &address, &error) !=
      PSLITE_OK)
    report_refusal(exchange, &error);
  return address;
}

static bool suits_kernel(const struct combiner *combiner, struct range range) {
  return range.is_on_gpu && (uintptr_t)range.address % combiner->number_size == 0;
}

/* Returns false if the kernel can't take these operands. It adds no widened ones. */
static bool describe_sum(const struct exchange *exchange, const struct reduced_range *operands,
                         size_t count, size_t size, struct reduced_range result,
                         struct device_sum *sum) {
  const struct combiner *combiner = &exchange->combiner;
  if (!exchange->has_kernel || count > DEVICE_MAX_ADDENDS || !suits_kernel(combiner, result.range))
    return false;
  /* Without a divisor, the kernel never writes to the flag. */
  *sum = (struct device_sum){.out = result.range.address,
                             .count = size / combiner->number_size,
                             .addend_count = (uint32_t)count,
                             .divisor = result.is_partial ? 1 : (uint32_t)combiner->divisor,
                             .overflow_flag = result.is_partial ? result.range.address : NULL};
  for (size_t i = 0; i < count; i++) {
    if (!suits_kernel(combiner, operands[i].range) || operands[i].range.size != size)
      return false;
    sum->addends[i] = operands[i].range.address;
  }
  return true;
}

/* Returns where a range is in host memory. One that is on the GPU gets the next part of `*room`. */
static struct range on_host(struct range range, char **room) {
  if (!range.is_on_gpu)
    return range;
  *room += range.size;
  return (struct range){*room - range.size, range.size, false};
}

static pslite_status combine_on_host(const struct exchange *exchange,
                                     const struct reduced_range *operands, struct operand *copies,
                                     size_t count, size_t size, struct reduced_range result,
                                     char *room, struct error *error) {
  for (size_t i = 0; i < count; i++) {
    struct range copy = on_host(operands[i].range, &room);
    copies[i] = (struct operand){copy.address, operands[i].is_partial};
    pslite_status status = exchange_copy(exchange, copy, operands[i].range, error);
    if (status != PSLITE_OK)
      return status;
  }
  struct range out = on_host(result.range, &room);
  combine(&exchange->combiner, copies, count, size,
          (struct operand){out.address, result.is_partial});
  return exchange_copy(exchange, result.range, out, error);
}

pslite_status reduction_run(const struct exchange *exchange, const struct reduced_range *operands,
                            size_t count, size_t size, struct reduced_range result,
                            struct error *error) {
  struct device_sum sum;
  if (describe_sum(exchange, operands, count, size, result, &sum))
    return device_sum(exchange->gpu.device, exchange->combiner.float_type, &sum, error);
  size_t room_size = result.range.is_on_gpu ? result.range.size : 0;
  for (size_t i = 0; i < count; i++)
    room_size += operands[i].range.is_on_gpu ? operands[i].range.size : 0;
  struct memory *memory = exchange->mailbox->node->memory;
  struct buffer room = {0};
  struct operand *copies = malloc((count + 1) * sizeof *copies);
  if (!copies)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status = room_size ? memory_get_buffer(memory, room_size, &room, error) : PSLITE_OK;
  if (status == PSLITE_OK)
    status = combine_on_host(exchange, operands, copies, count, size, result, room.address, error);
  memory_put_buffer(memory, &room);
  free(copies);
  return status;
}
