#include "reduce/combine.h"

#include "base/text.h"

#include <string.h>

/* The operands are combined a tile at a time, so that intermediate results stay in the first cache.
 */
#define TILE_SIZE (4 * KIB)

#define REDUCTION_COUNT (PSLITE_REDUCTION_XOR + 1)
#define WIDTH 16

/* The processor's own prefetcher stops at the end of each page. */
static inline void prefetch(const char *address) {
  __builtin_prefetch((const void *)((uintptr_t)address + 4 * KIB), 0, 2);
}

/* `expression` combines the vectors `a` and `b`. The last vector is filled up with zeros. */
#define DEFINE_LOOP(name, type, expression)                                                        \
  static inline void name##_once(char *to, const char *left, const char *right, size_t size) {     \
    typedef type vector __attribute__((vector_size(WIDTH)));                                       \
    vector a = {0}, b = {0};                                                                       \
    memcpy(&a, left, size);                                                                        \
    memcpy(&b, right, size);                                                                       \
    a = (vector)(expression);                                                                      \
    memcpy(to, &a, size);                                                                          \
  }                                                                                                \
  static void name(char *to, const char *left, const char *right, size_t size) {                   \
    size_t i = 0;                                                                                  \
    for (; i + CACHE_LINE <= size; i += CACHE_LINE) {                                              \
      prefetch(left + i);                                                                          \
      prefetch(right + i);                                                                         \
      _Pragma("GCC unroll 4") for (size_t j = 0; j < CACHE_LINE; j += WIDTH)                       \
          name##_once(to + i + j, left + i + j, right + i + j, WIDTH);                             \
    }                                                                                              \
    for (; i < size; i += WIDTH)                                                                   \
      name##_once(to + i, left + i, right + i, min_size(WIDTH, size - i));                         \
  }

typedef uint8_t bits __attribute__((vector_size(WIDTH)));

/* Gives `b` in the lanes where the comparison holds, and `a` in the others. */
#define B_WHERE(comparison) (((bits)(comparison) & (bits)b) | (~(bits)(comparison) & (bits)a))

#define DEFINE_ARITHMETIC(name, type)                                                              \
  DEFINE_LOOP(add_##name, type, a + b)                                                             \
  DEFINE_LOOP(multiply_##name, type, (a) * (b))

#define DEFINE_INTEGER(type)                                                                       \
  DEFINE_LOOP(min_##type, type##_t, B_WHERE(b < a))                                                \
  DEFINE_LOOP(max_##type, type##_t, B_WHERE(b > a))                                                \
  static void divide_##type(void *to, const void *from, size_t count, uint64_t divisor) {          \
    for (size_t i = 0; i < count; i++) {                                                           \
      type##_t number;                                                                             \
      memcpy(&number, (const char *)from + i * sizeof number, sizeof number);                      \
      number = (type##_t)(number / (int64_t)divisor);                                              \
      memcpy((char *)to + i * sizeof number, &number, sizeof number);                              \
    }                                                                                              \
  }

/* Signed integers are added and multiplied as unsigned ones, which wrap around. */
#define DEFINE_INTEGERS(width)                                                                     \
  DEFINE_ARITHMETIC(width, uint##width##_t)                                                        \
  DEFINE_INTEGER(int##width)                                                                       \
  DEFINE_INTEGER(uint##width)

/* A NaN in `a` stays, because no comparison with it holds. */
#define DEFINE_FLOAT(type)                                                                         \
  DEFINE_ARITHMETIC(type, type)                                                                    \
  DEFINE_LOOP(min_##type, type, B_WHERE((b < a) | (b != b)))                                       \
  DEFINE_LOOP(max_##type, type, B_WHERE((b > a) | (b != b)))

// NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
DEFINE_FLOAT(float)
DEFINE_FLOAT(double)
// NOLINTEND(misc-redundant-expression)
DEFINE_INTEGERS(8)
DEFINE_INTEGERS(16)
DEFINE_INTEGERS(32)
DEFINE_INTEGERS(64)
DEFINE_LOOP(and_bits, uint8_t, (a) & (b))
DEFINE_LOOP(or_bits, uint8_t, a | b)
DEFINE_LOOP(xor_bits, uint8_t, a ^ b)

struct value_type {
  const char *name;
  size_t value_size;
  combine_loop loops[REDUCTION_COUNT]; /* NULL where the type lacks the reduction */
  divide_loop divide;                  /* NULL for floats */
  pslite_type float_type;
};

#define INTEGER(type, width)                                                                       \
  {                                                                                                \
    .name = #type, .value_size = (width) / 8, .divide = divide_##type, .loops = {                  \
      add_##width,                                                                                 \
      add_##width,                                                                                 \
      min_##type,                                                                                  \
      max_##type,                                                                                  \
      multiply_##width,                                                                            \
      and_bits,                                                                                    \
      or_bits,                                                                                     \
      xor_bits                                                                                     \
    }                                                                                              \
  }
#define REAL(type) add_##type, add_##type, min_##type, max_##type, multiply_##type

static const struct value_type types[] = {
    {"float32", 4, {REAL(float)}, NULL, PSLITE_FLOAT32},
    {"bfloat16", 2, {REAL(float)}, NULL, PSLITE_BFLOAT16},
    {"float16", 2, {REAL(float)}, NULL, PSLITE_FLOAT16},
    {"float64", 8, {REAL(double)}, NULL, PSLITE_FLOAT64},
    {"complex32", 4, {add_float, add_float}, NULL, PSLITE_FLOAT16},
    {"complex64", 8, {add_float, add_float}, NULL, PSLITE_FLOAT32},
    {"complex128", 16, {add_double, add_double}, NULL, PSLITE_FLOAT64},
    {.name = "bool",
     .value_size = 1,
     .divide = divide_uint8,
     .loops = {or_bits, NULL, and_bits, or_bits, and_bits, and_bits, or_bits, xor_bits}},
    INTEGER(int64, 64),
    INTEGER(int32, 32),
    INTEGER(int16, 16),
    INTEGER(int8, 8),
    INTEGER(uint64, 64),
    INTEGER(uint32, 32),
    INTEGER(uint16, 16),
    INTEGER(uint8, 8)};

const char *reduction_name(pslite_reduction reduction) {
  static const char *const names[REDUCTION_COUNT] = {"sum",     "average", "min", "max",
                                                     "product", "and",     "or",  "xor"};
  return names[reduction];
}

pslite_status combiner_choose(const char *name, pslite_reduction reduction, uint64_t count,
                              struct combiner *combiner, struct error *error) {
  if ((unsigned)reduction >= REDUCTION_COUNT)
    return FAIL(error, PSLITE_INVALID, "`reduction` is %d, which is no pslite_reduction",
                (int)reduction);
  const struct value_type *type = types;
  while (type < types + COUNT_OF(types) && strcmp(type->name, name) != 0)
    type++;
  if (type == types + COUNT_OF(types))
    return FAIL(error, PSLITE_INVALID,
                "`type` is %s, but a reduction needs a type such as \"float32\" or \"int64\"",
                text_quote(name).text);
  if (!type->loops[reduction])
    return FAIL(error, PSLITE_INVALID, "the reduction \"%s\" does not exist for %s",
                reduction_name(reduction), name);
  const struct type_loops *floats =
      type->divide ? NULL : &loops_available(0)->types[type->float_type];
  *combiner = (struct combiner){.value_size = type->value_size,
                                .number_size = floats ? floats->size : type->value_size,
                                .widening = floats ? floats->sum_size / floats->size : 1,
                                .apply = type->loops[reduction],
                                .divide = floats ? floats->get : type->divide,
                                .floats = floats,
                                .float_type = type->float_type,
                                .adds = reduction <= PSLITE_REDUCTION_AVERAGE,
                                .divisor = reduction == PSLITE_REDUCTION_AVERAGE ? count : 1};
  return PSLITE_OK;
}

static char *tile_of(const struct combiner *combiner, struct operand operand, size_t offset) {
  return operand.address + operand_size(combiner, operand.is_partial, offset);
}

static void combine_tile(const struct combiner *combiner, const struct operand *operands,
                         size_t count, size_t offset, size_t size, struct operand result) {
  _Alignas(CACHE_LINE) char partial[TILE_SIZE];
  char *out = result.address + offset;
  const char *left = operands[0].address + offset;
  for (size_t i = 1; i < count; i++, left = partial)
    combiner->apply(i + 1 == count ? out : partial, left, operands[i].address + offset, size);
  if (!result.is_partial && combiner->divisor > 1)
    combiner->divide(out, out, size / combiner->number_size, combiner->divisor);
}

static void combine_widened_tile(const struct combiner *combiner, const struct operand *operands,
                                 size_t count, size_t offset, size_t size, struct operand result) {
  _Alignas(CACHE_LINE) char partial[2 * TILE_SIZE], widened[2 * TILE_SIZE];
  size_t numbers = size / combiner->number_size;
  for (size_t i = 0; i < count; i++) {
    const char *tile = tile_of(combiner, operands[i], offset);
    if (operands[i].is_partial && i == 0) {
      memcpy(partial, tile, 2 * size);
    } else if (operands[i].is_partial) {
      combiner->apply(partial, partial, tile, 2 * size);
    } else if (i == 0 || combiner->adds) {
      (i ? combiner->floats->add : combiner->floats->set)(partial, tile, numbers);
    } else {
      combiner->floats->set(widened, tile, numbers);
      combiner->apply(partial, partial, widened, 2 * size);
    }
  }
  if (result.is_partial)
    memcpy(tile_of(combiner, result, offset), partial, 2 * size);
  else
    combiner->divide(tile_of(combiner, result, offset), partial, numbers, combiner->divisor);
}

void combine(const struct combiner *combiner, const struct operand *operands, size_t count,
             size_t size, struct operand result) {
  for (size_t offset = 0; offset < size; offset += TILE_SIZE)
    (combiner->widening > 1 ? combine_widened_tile : combine_tile)(
        combiner, operands, count, offset, min_size(TILE_SIZE, size - offset), result);
}
