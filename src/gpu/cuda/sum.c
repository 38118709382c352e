/* The kernels are written in PTX, which the driver compiles. So neither the build nor the program
 * needs the CUDA Toolkit. Each thread sums one number at a time, in the order of the addends. */
#include "gpu/cuda/sum.h"

#include "gpu/cuda/driver.h"

_Static_assert(offsetof(struct device_sum, count) == 8 &&
                   offsetof(struct device_sum, addend_count) == 16 &&
                   offsetof(struct device_sum, divisor) == 20 &&
                   offsetof(struct device_sum, addends) == 24 &&
                   offsetof(struct device_sum, overflow_flag) == 280 &&
                   sizeof(struct device_sum) == 288,
               "KERNEL reads its first parameter at these offsets");

// clang-format off

/* `size` is that of a number, and `real` is the type of the sums. The other arguments are code:
 *   load     reads the number at `address` into `number`
 *   add      adds `number` to `sum`
 *   divide   divides `sum` by `divisor`, which is more than 1
 *   store    writes `sum` to `address`
 *   keep     writes `sum` to its place in `out` as a partial sum */
#define KERNEL(name, size, real, load, add, divide, store, keep) \
  ".version 6.0\n" \
  ".target sm_50\n" \
  ".address_size 64\n" \
  ".entry " name "(.param .align 8 .b8 arrays[288], .param .f64 given_scale) {\n" \
  ".reg .u64 out, count, index, step, offset, first, end, next, address, wide, flag;\n" \
  ".reg .u32 addends, divisor, bits, other;\n" \
  ".reg .b16 half;\n" \
  ".reg .f64 wide_scale;\n" \
  ".reg ." real " sum, number, result, scale, factor;\n" \
  ".reg .pred done, divides, is_scaled, overflows, holds, is_partial;\n" \
  "  ld.param.u64 out, [arrays];\n" \
  "  ld.param.u64 count, [arrays + 8];\n" \
  "  ld.param.u32 addends, [arrays + 16];\n" \
  "  ld.param.u32 divisor, [arrays + 20];\n" \
  "  ld.param.u64 flag, [arrays + 280];\n" \
  "  setp.ne.u64 is_partial, flag, 0;\n" \
  "  cvta.to.global.u64 flag, flag;\n" \
  "  cvta.to.global.u64 out, out;\n" \
  "  ld.param.f64 wide_scale, [given_scale];\n" \
  "  setp.gt.u32 divides, divisor, 1;\n" \
  "  mov.u64 first, arrays;\n" \
  "  add.u64 first, first, 24;\n" \
  "  mad.wide.u32 end, addends, 8, first;\n" \
  "  mov.u32 other, %ntid.x;\n" \
  "  mov.u32 bits, %nctaid.x;\n" \
  "  mul.wide.u32 step, bits, other;\n" \
  "  mov.u32 bits, %tid.x;\n" \
  "  cvt.u64.u32 index, bits;\n" \
  "  mov.u32 bits, %ctaid.x;\n" \
  "  mad.wide.u32 index, bits, other, index;\n" \
  "next_number:\n" \
  "  setp.ge.u64 done, index, count;\n" \
  "  @done ret;\n" \
  "  mul.lo.u64 offset, index, " size ";\n" \
  "  mov.u64 next, first;\n" \
  FIND_ADDEND load \
  "  mov." real " sum, number;\n" \
  "  mov.pred is_scaled, 0;\n" \
  "next_addend:\n" \
  "  setp.eq.u64 done, next, end;\n" \
  "  @done bra added;\n" \
  FIND_ADDEND load add \
  "  bra next_addend;\n" \
  "added:\n" \
  "  @!is_partial bra is_whole;\n" \
  "  mov.u32 bits, 1;\n" \
  "  @is_scaled st.global.u32 [flag], bits;\n" \
  keep \
  "  bra stored;\n" \
  "is_whole:\n" \
  "  @!divides bra divided;\n" \
  divide \
  "divided:\n" \
  "  add.u64 address, out, offset;\n" \
  store \
  "stored:\n" \
  "  add.u64 index, index, step;\n" \
  "  bra next_number;\n" \
  "}\n"

#define FIND_ADDEND \
  "ld.param.u64 address, [next];\n" \
  "add.u64 next, next, 8;\n" \
  "add.u64 address, address, offset;\n" \
  "cvta.to.global.u64 address, address;\n"

/* The steps for floats are those of reduce/overflow.c. An explicit rounding mode keeps the compiler
 * from fusing two operations. `to_real` converts from f64. */
#define ADD_FLOAT(real, to_real, largest) \
  to_real " scale, wide_scale;\n" \
  "mov." real " result, number;\n" \
  "@is_scaled mul.rn." real " result, number, scale;\n" \
  "add.rn." real " result, sum, result;\n" \
  "testp.infinite." real " overflows, result;\n" \
  "and.pred overflows, overflows, divides;\n" \
  "@!overflows bra in_range;\n" \
  "testp.finite." real " overflows, sum;\n" \
  "testp.finite." real " holds, number;\n" \
  "and.pred overflows, overflows, holds;\n" \
  "@!overflows bra in_range;\n" \
  "@is_scaled bra clamp;\n" \
  "mov.pred is_scaled, 1;\n" \
  "mul.rn." real " sum, sum, scale;\n" \
  "mul.rn." real " number, number, scale;\n" \
  "add.rn." real " result, sum, number;\n" \
  "clamp:\n" \
  "testp.infinite." real " overflows, result;\n" \
  "@overflows copysign." real " result, result, " largest ";\n" \
  "in_range:\n" \
  "mov." real " sum, result;\n"

#define DIVIDE_FLOAT(real, to_real, largest) \
  to_real " scale, wide_scale;\n" \
  "cvt.rn." real ".u32 factor, divisor;\n" \
  "@is_scaled mul.rn." real " factor, factor, scale;\n" \
  "testp.finite." real " holds, sum;\n" \
  "div.rn." real " sum, sum, factor;\n" \
  "testp.infinite." real " overflows, sum;\n" \
  "and.pred overflows, overflows, holds;\n" \
  "@overflows copysign." real " sum, sum, " largest ";\n"

#define KEEP(real, size) \
  "mad.lo.u64 address, index, " size ", out;\n" \
  "st.global." real " [address], sum;\n"

#define FLOAT_KERNEL(name, size, real, real_size, to_real, largest, load, store) \
  KERNEL(name, size, real, load, ADD_FLOAT(real, to_real, largest), \
         DIVIDE_FLOAT(real, to_real, largest), store, KEEP(real, real_size))

#define FLOAT32_KERNEL(name, size, load, store) \
  FLOAT_KERNEL(name, size, "f32", "4", "cvt.rn.f32.f64", "0f7F7FFFFF", load, store)

static const struct source {
  const char *name, *text;
} sources[] = {
    [PSLITE_FLOAT32] = {"sum_float32", FLOAT32_KERNEL("sum_float32", "4",
        "ld.global.f32 number, [address];\n",
        "st.global.f32 [address], sum;\n")},
    [PSLITE_FLOAT64] = {"sum_float64", FLOAT_KERNEL("sum_float64", "8", "f64", "8", "mov.f64",
        "0d7FEFFFFFFFFFFFFF",
        "ld.global.f64 number, [address];\n",
        "st.global.f64 [address], sum;\n")},
    [PSLITE_FLOAT16] = {"sum_float16", FLOAT32_KERNEL("sum_float16", "2",
        "ld.global.b16 half, [address];\n"
        "cvt.f32.f16 number, half;\n",
        "cvt.rn.f16.f32 half, sum;\n"
        "st.global.b16 [address], half;\n")},
    /* Only recent GPUs can round to bfloat16, so this rounds as reduce/float16.h does. */
    [PSLITE_BFLOAT16] = {"sum_bfloat16", FLOAT32_KERNEL("sum_bfloat16", "2",
        "ld.global.u16 bits, [address];\n"
        "shl.b32 bits, bits, 16;\n"
        "mov.b32 number, bits;\n",
        "mov.b32 bits, sum;\n"
        "bfe.u32 other, bits, 16, 1;\n"
        "add.u32 other, other, 0x7fff;\n"
        "testp.notanumber.f32 holds, sum;\n"
        "@holds or.b32 bits, bits, 0x400000;\n"
        "@!holds add.u32 bits, bits, other;\n"
        "shr.u32 bits, bits, 16;\n"
        "st.global.u16 [address], bits;\n")},
    [PSLITE_INT32] = {"sum_int32", KERNEL("sum_int32", "4", "s64",
        "ld.global.s32 number, [address];\n",
        "add.s64 sum, sum, number;\n",
        "cvt.u64.u32 wide, divisor;\n"
        "div.s64 sum, sum, wide;\n",
        "st.global.u32 [address], sum;\n",
        /* The partial sum has 64 bits only for an average. */
        "@!divides bra divided;\n"
        KEEP("s64", "8"))}};

// clang-format on

/* A kernel stays loaded for the life of the process, as its context does. */
pslite_status cuda_find_sum_kernel(int device, pslite_type type, void **kernel,
                                   struct error *error) {
  static _Atomic(void *) kernels[MAX_DEVICES][COUNT_OF(sources)];
  *kernel = atomic_load(&kernels[device][type]);
  if (*kernel)
    return PSLITE_OK;
  void *module = NULL, *made = NULL;
  pslite_status status =
      driver_check(driver.module_load(&module, sources[type].text), "cuModuleLoadData", error);
  if (status != PSLITE_OK)
    return FAIL(error, status,
                "%s. The driver needs free memory on the GPU, and its libnvidia-ptxjitcompiler, "
                "which CUDA_DISABLE_PTX_JIT must not turn off",
                error->text);
  status = driver_check(driver.module_function(&made, module, sources[type].name),
                        "cuModuleGetFunction", error);
  if (status == PSLITE_OK && atomic_compare_exchange_strong(&kernels[device][type], kernel, made))
    *kernel = made;
  else
    driver.module_unload(module);
  return status;
}

pslite_status cuda_sum(void *stream, void *kernel, const struct gpu_sum_launch *launch,
                       struct error *error) {
  void *parameters[] = {(void *)launch->arrays, (void *)&launch->scale};
  return driver_check(driver.launch(kernel, launch->blocks, 1, 1, launch->threads, 1, 1, 0, stream,
                                    parameters, NULL),
                      "cuLaunchKernel", error);
}
