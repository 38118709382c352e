/* The compiler vectorises these loops. It may not fuse a multiplication with an addition here (see
 * src/CMakeLists.txt), because the result would then depend on the processor. */
#include "embedding/row_math.h"

#include "reduce/float16.h"

#include <math.h>

#define INLINED static inline __attribute__((always_inline))
#define GOLDEN_STEP UINT64_C(0x9e3779b97f4a7c15)

/* Users' initial rows depend on the next four functions, so they must never change. They use only
 * operations that IEEE 754 defines to the bit, which the functions of libm are not. */

/* The natural logarithm of a positive normal number, from the series of atanh. */
INLINED float logarithm(float number) {
  const uint32_t root_of_half = 0x3f3504f3;
  uint32_t bits = float_bits(number) - root_of_half;
  float exponent = (float)((int32_t)bits >> 23);
  float mantissa = float_from_bits((bits & 0x7fffff) + root_of_half);
  float s = (mantissa - 1) / (mantissa + 1), square = s * s;
  return exponent * 0.69314718F +
         s * (2 + square * (0.66666667F + square * (0.4F + square * 0.28571429F)));
}

/* The sine of an angle from -pi/2 to pi/2, from its Taylor series. */
INLINED float sine(float angle) {
  float square = angle * angle;
  float tail = -1.9841270e-4F + square * (2.7557319e-6F + square * -2.5052108e-8F);
  return angle * (1 + square * (-0.16666667F + square * (8.3333333e-3F + square * tail)));
}

/* The method of Box and Muller. The sine has the same distribution over half a circle as over a
 * whole one. */
INLINED float standard_normal(uint64_t random) {
  float uniform = (float)(int32_t)((random >> 33) | 1) * 0x1p-31F;
  float angle = (float)(int32_t)(uint32_t)random * (1.5707963F * 0x1p-31F);
  return sqrtf(-2 * logarithm(uniform)) * sine(angle);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and attributes

/* The numbers of a row come from a SplitMix64 sequence that starts at a hash of the seed and the
 * id. */
#define DEFINE_INITIALIZER(number, name, target)                                                   \
  target static void name(void *row, const struct declaration *declaration, uint64_t id) {         \
    number *restrict values = row;                                                                 \
    size_t dim = declaration->dim;                                                                 \
    uint64_t state = mix_bits(mix_bits(declaration->seed + GOLDEN_STEP) ^ id);                     \
    float first = (float)declaration->init_first, second = (float)declaration->init_second;        \
    if (declaration->init == PSLITE_NORMAL)                                                        \
      for (size_t i = 0; i < dim; i++)                                                             \
        values[i] = first + second * standard_normal(mix_bits(state += GOLDEN_STEP));              \
    else if (declaration->init == PSLITE_UNIFORM)                                                  \
      for (size_t i = 0; i < dim; i++)                                                             \
        values[i] = first + (second - first) * 0x1p-24F *                                          \
                                (float)(int32_t)(mix_bits(state += GOLDEN_STEP) >> 40);            \
    else                                                                                           \
      memset(values, 0, dim * sizeof *values);                                                     \
  }

#define UPDATE(name, target)                                                                       \
  target static void name(void *restrict row, const void *restrict gradients,                      \
                          const struct update *update)

#define BEGIN_UPDATE(number)                                                                       \
  number *values = row, step_size = (number)update->step_size;                                     \
  const number *gradient = gradients;                                                              \
  size_t dim = update->dim

/* The order of the operations is PyTorch's. Row-wise Adagrad keeps 16 partial sums, whatever the
 * size of a vector is. */
#define DEFINE_OPTIMIZERS(number, root, suffix, target)                                            \
  UPDATE(sgd_##suffix, target) {                                                                   \
    BEGIN_UPDATE(number);                                                                          \
    for (size_t i = 0; i < dim; i++)                                                               \
      values[i] -= step_size * gradient[i];                                                        \
  }                                                                                                \
  UPDATE(adagrad_##suffix, target) {                                                               \
    BEGIN_UPDATE(number);                                                                          \
    number *restrict sums = values + dim, eps = (number)update->eps;                               \
    for (size_t i = 0; i < dim; i++) {                                                             \
      number sum = sums[i] += gradient[i] * gradient[i];                                           \
      values[i] -= step_size * (gradient[i] / (root(sum) + eps));                                  \
    }                                                                                              \
  }                                                                                                \
  UPDATE(rowwise_adagrad_##suffix, target) {                                                       \
    BEGIN_UPDATE(number);                                                                          \
    number partial[16] = {0}, sum = 0;                                                             \
    size_t done = 0;                                                                               \
    for (; done + 16 <= dim; done += 16)                                                           \
      for (size_t i = 0; i < 16; i++)                                                              \
        partial[i] += gradient[done + i] * gradient[done + i];                                     \
    for (; done < dim; done++)                                                                     \
      sum += gradient[done] * gradient[done];                                                      \
    for (size_t i = 0; i < 16; i++)                                                                \
      sum += partial[i];                                                                           \
    values[dim] += sum / (number)dim;                                                              \
    step_size /= root(values[dim]) + (number)update->eps;                                          \
    for (size_t i = 0; i < dim; i++)                                                               \
      values[i] -= step_size * gradient[i];                                                        \
  }                                                                                                \
  UPDATE(adam_##suffix, target) {                                                                  \
    BEGIN_UPDATE(number);                                                                          \
    number *restrict means = values + dim, *restrict squares = values + 2 * dim;                   \
    number rate1 = (number)update->rate1, rate2 = (number)update->rate2;                           \
    number eps = (number)update->eps;                                                              \
    for (size_t i = 0; i < dim; i++) {                                                             \
      number mean = means[i] += (gradient[i] - means[i]) * rate1;                                  \
      number square = squares[i] += (gradient[i] * gradient[i] - squares[i]) * rate2;              \
      values[i] -= step_size * (mean / (root(square) + eps));                                      \
    }                                                                                              \
  }

#define OPTIMIZERS(suffix)                                                                         \
  { sgd_##suffix, adagrad_##suffix, rowwise_adagrad_##suffix, adam_##suffix }

#define DEFINE_SET(set, target)                                                                    \
  DEFINE_INITIALIZER(float, initialize_float_##set, target)                                        \
  DEFINE_INITIALIZER(double, initialize_double_##set, target)                                      \
  DEFINE_OPTIMIZERS(float, sqrtf, float_##set, target)                                             \
  DEFINE_OPTIMIZERS(double, sqrt, double_##set, target)                                            \
  static const struct row_math set = {{initialize_float_##set, initialize_double_##set},           \
                                      {OPTIMIZERS(float_##set), OPTIMIZERS(double_##set)}}

// NOLINTEND(bugprone-macro-parentheses)

DEFINE_SET(portable, );
#ifdef __x86_64__
DEFINE_SET(avx2, __attribute__((target("avx2"))));
DEFINE_SET(avx512, __attribute__((target("avx512f,avx512dq,avx512vl"))));
#endif

const struct row_math *row_math_available(size_t index) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && index-- == 0)
    return &avx512;
  if (__builtin_cpu_supports("avx2") && index-- == 0)
    return &avx2;
#endif
  return index == 0 ? &portable : NULL;
}

void row_reset_state(void *row, const struct declaration *declaration) {
  size_t first = declaration->dim, end = first + declaration_state_count(declaration);
  double initial = declaration->initial_accumulator_value;
  if (declaration->type == PSLITE_FLOAT64)
    for (size_t i = first; i < end; i++)
      ((double *)row)[i] = initial;
  else
    for (size_t i = first; i < end; i++)
      ((float *)row)[i] = (float)initial;
}

struct update update_for_step(const struct declaration *declaration, double lr, uint64_t step) {
  double beta1 = declaration->beta1, beta2 = declaration->beta2, steps = (double)step;
  double step_size = declaration->optimizer == PSLITE_ADAM
                         ? lr * sqrt(1 - pow(beta2, steps)) / (1 - pow(beta1, steps))
                         : lr / (1 + (steps - 1) * declaration->lr_decay);
  return (struct update){declaration->dim, step_size, declaration->eps, 1 - beta1, 1 - beta2};
}
