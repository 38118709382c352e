/* The mock's kernels. It cannot run PTX, so it sums with the library's loops for the host. */
#include "gpu/mock/mock.h"
#include "reduce/sum.h"

#include <stdlib.h>
#include <string.h>

static struct kernel {
  const struct context *context;
  pslite_type type;
} kernels[GPU_COUNT][TYPE_COUNT];

int cuModuleLoadData(void **module, const void *text) {
  CALL(true, (*module = (void *)text, 0));
}

int cuModuleUnload(void *module) {
  CALL(true, module ? 0 : INVALID_HANDLE);
}

static int find_kernel(void **found, const char *text, const char *name) {
  for (int type = 0; type < TYPE_COUNT; type++)
    if (strstr(text, name) && strcmp(name + strlen("sum_"), portable_loops.types[type].name) == 0) {
      struct kernel *kernel = *found = &kernels[current()->device][type];
      *kernel = (struct kernel){current(), (pslite_type)type};
      return 0;
    }
  return INVALID_VALUE;
}

int cuModuleGetFunction(void **kernel, void *module, const char *name) {
  CALL(true, find_kernel(kernel, module, name));
}

struct launch {
  pslite_type type;
  struct device_sum arrays;
};

/* An address that would make a GPU fault ends the program. */
static char *numbers_at(const char *address, size_t size, const struct type_loops *type) {
  char *numbers = backing_of((uintptr_t)address, size);
  if (!numbers || (uintptr_t)address % type->size)
    abort();
  return numbers;
}

static void run_sum(const void *context) {
  const struct launch *launch = context;
  const struct device_sum *arrays = &launch->arrays;
  const struct type_loops *type = sum_choose_loops(&portable_loops, launch->type, arrays->divisor);
  size_t size = arrays->count * type->size;
  char *sums = malloc(arrays->count * type->sum_size);
  if (!sums)
    abort();
  struct sum sum;
  sum_init(&sum, &portable_loops, type, arrays->divisor, size, sums);
  for (uint32_t i = 0; i < arrays->addend_count; i++)
    sum_add(&sum, ADDEND_NUMBERS, 0, numbers_at(arrays->addends[i], size, type), size);
  enum addend result = arrays->overflow_flag ? ADDEND_PARTIAL_SUM : ADDEND_NUMBERS;
  if (arrays->overflow_flag && sum.overflow.is_scaled)
    memcpy(backing_of((uintptr_t)arrays->overflow_flag, 4), &(uint32_t){1}, 4);
  sum_finish(&sum, result);
  size *= addend_widening(result, type);
  memcpy(numbers_at(arrays->out, size, type), sums, size);
  sum_destroy(&sum);
  free(sums);
}

static int queue_sum(const struct kernel *kernel, void *stream, const struct device_sum *arrays) {
  struct launch launch = {kernel->type, *arrays};
  return kernel->context == current() ? queue_function(stream, run_sum, &launch, sizeof launch)
                                      : INVALID_HANDLE;
}

int cuLaunchKernel(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_size,
                   void *stream, void **parameters, void **extra) {
  bool has_threads = grid_x && grid_y && grid_z && block_x && block_y && block_z;
  CALL(true, has_threads && !shared_size && !extra ? queue_sum(kernel, stream, parameters[0])
                                                   : INVALID_VALUE);
}
