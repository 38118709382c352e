/* AMD GPUs share no machine code, so the kernel is compiled from its source for the GPU that needs
 * it. Each thread sums one number at a time, in the order of the addends. */
#include "gpu/hip/sum.h"

#include "gpu/hip/compiler.h"
#include "gpu/hip/runtime.h"

#include <stdio.h>
#include <stdlib.h>

_Static_assert(offsetof(struct device_sum, overflow_flag) == 280 &&
                   sizeof(struct device_sum) == 288,
               "the kernel's struct arrays is a struct device_sum");

/* NUMBER is the type of the arrays, SUM that of their sums, and LARGEST the largest finite SUM. The
 * steps are those of reduce/overflow.c, and bfloat16 rounds as in reduce/float16.h. */
// clang-format off
static const char source[] =
  "struct arrays {\n"
  "  void *out;\n"
  "  unsigned long long count;\n"
  "  unsigned addend_count, divisor;\n"
  "  const void *addends[32];\n"
  "  unsigned *overflow_flag;\n"
  "};\n"
  "struct bfloat16 {\n"
  "  unsigned short bits;\n"
  "  __device__ explicit bfloat16(float x) {\n"
  "    unsigned wide = __float_as_uint(x);\n"
  "    bits = (x != x ? wide | 0x400000 : wide + 0x7fff + (wide >> 16 & 1)) >> 16;\n"
  "  }\n"
  "  __device__ explicit operator float() const { return __uint_as_float((unsigned)bits << 16); }\n"
  "};\n"
  "typedef SUM sum_t;\n"
  "static __device__ bool is_finite(sum_t x) { return x >= -LARGEST && x <= LARGEST; }\n"
  "static __device__ sum_t limit(sum_t x) {\n"
  "  return x > LARGEST ? LARGEST : x < -LARGEST ? -LARGEST : x;\n"
  "}\n"
  "extern \"C\" __global__ void NAME(const arrays all, double given_scale) {\n"
  "  const sum_t scale = (sum_t)given_scale;\n"
  "  const bool divides = all.divisor > 1, is_integer = (sum_t)0.5 == 0;\n"
  "  const unsigned long long step = gridDim.x * blockDim.x;\n"
  "  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < all.count; i += step) {\n"
  "    sum_t sum = (sum_t)((const NUMBER *)all.addends[0])[i];\n"
  "    bool is_scaled = false;\n"
  "    for (unsigned addend = 1; addend < all.addend_count; addend++) {\n"
  "      const sum_t number = (sum_t)((const NUMBER *)all.addends[addend])[i];\n"
  "      sum_t result = sum + (is_scaled ? number * scale : number);\n"
  "      if (divides && !is_finite(result) && is_finite(sum) && is_finite(number)) {\n"
  "        result = limit(is_scaled ? result : sum * scale + number * scale);\n"
  "        is_scaled = true;\n"
  "      }\n"
  "      sum = result;\n"
  "    }\n"
  "    if (all.overflow_flag && (divides || !is_integer)) {\n"
  "      if (is_scaled)\n"
  "        *all.overflow_flag = 1;\n"
  "      ((sum_t *)all.out)[i] = sum;\n"
  "      continue;\n"
  "    }\n"
  "    if (divides) {\n"
  "      const sum_t average = sum / ((sum_t)all.divisor * (is_scaled ? scale : 1));\n"
  "      sum = is_finite(sum) ? limit(average) : average;\n"
  "    }\n"
  "    ((NUMBER *)all.out)[i] = (NUMBER)sum;\n"
  "  }\n"
  "}\n";
// clang-format on

#define VARIANT(name, number, sum, largest)                                                        \
  { name, "-DNAME=" name, "-DNUMBER=" number, "-DSUM=" sum, "-DLARGEST=" largest }
#define FLOAT32_VARIANT(name, number) VARIANT(name, number, "float", "3.402823466e38f")

static const struct variant {
  const char *name;
  const char *define_name, *define_number, *define_sum, *define_largest;
} variants[] = {
    [PSLITE_FLOAT32] = FLOAT32_VARIANT("sum_float32", "float"),
    [PSLITE_FLOAT64] = VARIANT("sum_float64", "double", "double", "1.7976931348623157e308"),
    [PSLITE_FLOAT16] = FLOAT32_VARIANT("sum_float16", "_Float16"),
    [PSLITE_BFLOAT16] = FLOAT32_VARIANT("sum_bfloat16", "bfloat16"),
    [PSLITE_INT32] = VARIANT("sum_int32", "int", "decltype(0LL)", "0x7fffffffffffffffLL")};

/* The options keep the bits of the host's sums: no fused operations, and no flushed subnormals. */
pslite_status hip_compile_sum_kernel(const char *architecture, pslite_type type, char **code,
                                     struct error *error) {
  char target[300];
  snprintf(target, sizeof target, "--offload-arch=%.256s", architecture);
  const struct variant *variant = &variants[type];
  const char *options[] = {target,
                           "-ffp-contract=off",
                           "-fno-gpu-flush-denormals-to-zero",
                           variant->define_name,
                           variant->define_number,
                           variant->define_sum,
                           variant->define_largest};
  return hip_compile(source, options, COUNT_OF(options), code, error);
}

/* HIP may read a module's code for as long as the module is loaded. */
static pslite_status load_module(int device, pslite_type type, char **code, void **module,
                                 struct error *error) {
  struct rocm_properties properties;
  pslite_status status =
      hip_check(hip.properties(&properties, device), "hipGetDeviceProperties", error);
  if (status == PSLITE_OK)
    status = hip_compile_sum_kernel(properties.architecture, type, code, error);
  if (status != PSLITE_OK)
    return status;
  status = hip_check(hip.module_load(module, *code), "hipModuleLoadData", error);
  if (status != PSLITE_OK)
    free(*code);
  return status;
}

/* A kernel stays loaded for the life of the process. */
pslite_status hip_find_sum_kernel(int device, pslite_type type, void **kernel,
                                  struct error *error) {
  static struct loaded {
    _Atomic(void *) kernel;
    char *volatile code; /* only keeps the code reachable */
  } all[MAX_DEVICES][COUNT_OF(variants)];
  struct loaded *loaded = &all[device][type];
  *kernel = atomic_load(&loaded->kernel);
  if (*kernel)
    return PSLITE_OK;
  char *code = NULL;
  void *module = NULL, *made = NULL;
  pslite_status status = load_module(device, type, &code, &module, error);
  if (status != PSLITE_OK)
    return status;
  status = hip_check(hip.module_function(&made, module, variants[type].name),
                     "hipModuleGetFunction", error);
  if (status == PSLITE_OK && atomic_compare_exchange_strong(&loaded->kernel, kernel, made)) {
    *kernel = made;
    loaded->code = code;
    return PSLITE_OK;
  }
  hip_succeeded(hip.module_unload(module));
  free(code);
  return status;
}

pslite_status hip_sum(void *stream, void *kernel, const struct gpu_sum_launch *launch,
                      struct error *error) {
  void *parameters[] = {(void *)launch->arrays, (void *)&launch->scale};
  return hip_check(
      hip.launch(kernel, launch->blocks, 1, 1, launch->threads, 1, 1, 0, stream, parameters, NULL),
      "hipModuleLaunchKernel", error);
}
