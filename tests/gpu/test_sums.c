/* The kernels that sum, compared with the loops for the host. Only a real GPU runs the kernels. */
#include "gpu/depot.h"
#include "gpu/device.h"
#include "reduce/numbers.h"
#include "reduce/sum.h"

#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Random bits give NaNs, infinities, subnormal numbers and ties. In two numbers of three, the
 * exponent is then made large or small, so that sums overflow or stay subnormal. */
static void fill(pslite_type type, unsigned char *numbers, size_t count, uint64_t seed) {
  size_t size = size_of(type);
  pattern_fill(numbers, count * size, seed);
  for (size_t i = 0; i < count; i++) {
    unsigned char *top = &numbers[(i + 1) * size - 1];
    if (i % 3 == 1)
      *top &= 0x80;
    if (i % 3 == 2) {
      *top |= type == PSLITE_FLOAT16 ? 0x78 : 0x7f;
      if (type == PSLITE_FLOAT64)
        top[-1] = (top[-1] & 0x0f) | 0xe0;
    }
  }
}

static void assert_same_numbers(pslite_type type, const char *found, const char *expected,
                                size_t count) {
  size_t size = size_of(type);
  for (size_t i = 0; i < count; i++)
    if (memcmp(found + i * size, expected + i * size, size) != 0 &&
        !(isnan(number_at(type, found, i)) && isnan(number_at(type, expected, i))))
      fail_msg("number %zu of type %d is %a, not %a", i, (int)type, number_at(type, found, i),
               number_at(type, expected, i));
}

/* The library chooses the vendor when it first meets a GPU's memory. */
static struct gpu_memory allocate_for_sums(size_t size) {
  struct gpu_memory memory = gpu_allocate(GPU_PLAIN, size);
  struct device_buffer buffer;
  struct error error;
  assert_ok(device_locate(memory.address, size, &buffer, &error));
  assert_string_equal(device_terms()->platform, BY_VENDOR("CUDA", "HIP"));
  return memory;
}

/* The sum replaces the first addend, and the number after it stays. */
static void compare_with_host(pslite_type type, size_t count, uint32_t addend_count,
                              uint32_t divisor) {
  const struct type_loops *loops = sum_choose_loops(loops_available(0), type, divisor);
  size_t size = count * loops->size, stride = size + loops->size;
  struct gpu_memory memory = allocate_for_sums(stride * addend_count);
  struct device_sum arrays = {
      .out = memory.address, .count = count, .addend_count = addend_count, .divisor = divisor};
  char *numbers = malloc(stride), *sums = malloc(count * loops->sum_size), after[8];
  struct sum sum;
  sum_init(&sum, loops_available(0), loops, divisor, size, sums);
  for (uint32_t i = 0; i < addend_count; i++) {
    fill(type, (unsigned char *)numbers, count + 1, i + 1);
    if (i == 0)
      memcpy(after, numbers + size, loops->size);
    sum_add(&sum, ADDEND_NUMBERS, 0, numbers, size);
    gpu_copy(memory.address + i * stride, numbers, stride);
    arrays.addends[i] = memory.address + i * stride;
  }
  sum_finish(&sum, ADDEND_NUMBERS);
  struct error error;
  if (device_sum(memory.device, type, &arrays, &error) != PSLITE_OK)
    fail_msg("%s", error.text);
  gpu_copy(numbers, memory.address, stride);
  assert_same_numbers(type, numbers, sums, count);
  assert_memory_equal(numbers + size, after, loops->size);
  sum_destroy(&sum);
  free(sums);
  free(numbers);
  gpu_free(memory);
}

static void sums_and_averages_have_the_bits_of_the_host(void) {
  static const uint32_t addend_counts[] = {1, 2, 3, 4, 7, DEVICE_MAX_ADDENDS};
  size_t count = gpu_is_real() ? 100003 : 103;
  for (pslite_type type = 0; type < TYPES; type++)
    for (size_t i = 0; i < COUNT(addend_counts); i++) {
      compare_with_host(type, count, addend_counts[i], 1);
      compare_with_host(type, count, addend_counts[i], addend_counts[i]);
    }
}

static void an_array_may_have_more_numbers_than_there_are_threads(void) {
  compare_with_host(PSLITE_BFLOAT16, gpu_is_real() ? 5000001 : 1001, 2, 2);
}

/* No kernel may have been loaded yet. */
static void a_compiler_that_fails_or_would_abort_gives_a_message(void) {
  if (!gpu_is_hip())
    return;
  struct error error;
  gpu_free(allocate_for_sums(1));
  setenv("HIPRTC_MOCK_FAIL", "unknown target", 1);
  pslite_status status = device_prepare_sum(0, PSLITE_FLOAT32, &error);
  unsetenv("HIPRTC_MOCK_FAIL");
  assert_int_equal(status, PSLITE_SYSTEM);
  assert_contains(error.text, "HIPRTC_ERROR_COMPILATION. unknown target");
  if (gpu_is_real())
    return;
  unsigned *header_size =
      dlsym(dlopen("libhiprtc-builtins.so.7", RTLD_NOW | RTLD_NOLOAD), "__hipRTC_header_size");
  *header_size = 0;
  status = device_prepare_sum(0, PSLITE_FLOAT32, &error);
  *header_size = 1;
  assert_int_equal(status, PSLITE_UNAVAILABLE);
  assert_contains(error.text, "HIP's compiler is broken");
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(a_compiler_that_fails_or_would_abort_gives_a_message),
                                      TEST(sums_and_averages_have_the_bits_of_the_host),
                                      TEST(an_array_may_have_more_numbers_than_there_are_threads)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
