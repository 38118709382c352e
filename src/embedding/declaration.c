#include "embedding/declaration.h"

#include "reduce/loops.h"

#include <float.h>
#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_DIM (UINT32_C(1) << 26)
#define MAX_EXPIRY (UINT32_C(1) << 30) /* a row keeps only the low 32 bits of a step */

_Static_assert(sizeof(struct declaration) == TABLE_NAME_CAPACITY + 88, "it has no padding");

static bool is_adagrad(const struct declaration *declaration) {
  return declaration->optimizer == PSLITE_ADAGRAD ||
         declaration->optimizer == PSLITE_ROWWISE_ADAGRAD;
}

static pslite_status check_range(const char *name, double number, double least, double most,
                                 struct error *error) {
  return number >= least && number <= most
             ? PSLITE_OK
             : FAIL(error, PSLITE_INVALID, "`%s` is %g, but must be from %g to %g", name, number,
                    least, most);
}

pslite_status declaration_check_lr(double lr, struct error *error) {
  return check_range("lr", lr, 0, FLT_MAX, error);
}

static pslite_status check_numbers(const struct declaration *declaration, struct error *error) {
  bool is_uniform = declaration->init == PSLITE_UNIFORM;
  const struct {
    const char *name;
    double number, least, most;
  } ranges[] = {
      {is_uniform ? "low" : "mean", declaration->init_first, -FLT_MAX, FLT_MAX},
      {is_uniform ? "high" : "std", declaration->init_second,
       is_uniform ? declaration->init_first : 0, FLT_MAX},
      {"lr", declaration->lr, 0, FLT_MAX},
      {"lr_decay", declaration->lr_decay, 0, FLT_MAX},
      {"initial_accumulator_value", declaration->initial_accumulator_value, 0, FLT_MAX},
      {"beta1", declaration->beta1, 0, 1},
      {"beta2", declaration->beta2, 0, 1},
      {"eps", declaration->eps, 0, FLT_MAX},
  };
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < COUNT_OF(ranges) && status == PSLITE_OK; i++)
    status = check_range(ranges[i].name, ranges[i].number, ranges[i].least, ranges[i].most, error);
  if (status != PSLITE_OK)
    return status;
  if (declaration->beta1 == 1 || declaration->beta2 == 1)
    return FAIL(error, PSLITE_INVALID, "Adam's betas are %g and %g, but must be below 1",
                declaration->beta1, declaration->beta2);
  if (declaration->optimizer != PSLITE_SGD && declaration->eps == 0 &&
      declaration->initial_accumulator_value == 0)
    return FAIL(error, PSLITE_INVALID,
                "`eps` is 0, so a gradient of 0 would give NaN. PyTorch's default is %s",
                is_adagrad(declaration) ? "1e-10" : "1e-8");
  return PSLITE_OK;
}

pslite_status declaration_check(const struct declaration *declaration, struct error *error) {
  if (!declaration->name[0] || !text_is_word(declaration->name, sizeof declaration->name))
    return FAIL(error, PSLITE_INVALID,
                "a table's name must have 1 to %d printable ASCII characters, and no spaces",
                TABLE_NAME_CAPACITY - 1);
  if (declaration->dim < 1 || declaration->dim > MAX_DIM)
    return FAIL(error, PSLITE_INVALID, "`dim` must be from 1 to %" PRIu32, MAX_DIM);
  if (declaration->type > PSLITE_BFLOAT16)
    return FAIL(error, PSLITE_INVALID,
                "a table's type must be float32, float64, float16 or bfloat16");
  if (declaration->init > PSLITE_UNIFORM)
    return FAIL(error, PSLITE_INVALID, "`init` is no pslite_initializer");
  if (declaration->optimizer > PSLITE_ADAM)
    return FAIL(error, PSLITE_INVALID, "`optimizer` is no pslite_optimizer");
  if (declaration->expire_after > MAX_EXPIRY)
    return FAIL(error, PSLITE_INVALID, "`expire_after` must be at most %" PRIu32, MAX_EXPIRY);
  return check_numbers(declaration, error);
}

/* A number that is too large for its field stays too large, so that the check refuses it. Adding 0
 * turns -0 into 0. */
pslite_status declaration_make(const pslite_table_options *options, struct declaration *declaration,
                               struct error *error) {
  *declaration =
      (struct declaration){.dim = (uint32_t)min_size(options->dim, UINT32_MAX),
                           .expire_after = (uint32_t)min_size(options->expire_after, UINT32_MAX),
                           .type = (uint16_t)min_size((unsigned)options->type, UINT16_MAX),
                           .init = (uint16_t)min_size((unsigned)options->init, UINT16_MAX),
                           .optimizer = options->optimizer,
                           .lr = options->lr + 0.0,
                           .eps = options->optimizer == PSLITE_SGD ? 0 : options->eps + 0.0};
  if (options->name)
    memcpy(declaration->name, options->name, strnlen(options->name, sizeof declaration->name));
  if (options->init != PSLITE_ZEROS) {
    bool is_uniform = options->init == PSLITE_UNIFORM;
    declaration->init_first = (is_uniform ? options->low : options->mean) + 0.0;
    declaration->init_second = (is_uniform ? options->high : options->std) + 0.0;
    declaration->seed = options->has_seed ? options->seed : declaration_hash_name(declaration);
  }
  if (is_adagrad(declaration)) {
    declaration->lr_decay = options->lr_decay + 0.0;
    declaration->initial_accumulator_value = options->initial_accumulator_value + 0.0;
  } else if (options->optimizer == PSLITE_ADAM) {
    declaration->beta1 = options->beta1 + 0.0;
    declaration->beta2 = options->beta2 + 0.0;
  }
  return declaration_check(declaration, error);
}

bool declaration_adopt(struct declaration *own, const struct declaration *other) {
  if (own->dim != other->dim || own->type != other->type || own->optimizer != other->optimizer ||
      !own->expire_after != !other->expire_after)
    return false;
  own->expire_after = other->expire_after;
  own->init = other->init;
  size_t offset = offsetof(struct declaration, seed);
  memcpy((char *)own + offset, (const char *)other + offset, sizeof *own - offset);
  return true;
}

/* This is the default seed, so it must never change. */
uint64_t declaration_hash_name(const struct declaration *declaration) {
  uint64_t hash = 0;
  for (size_t i = 0; i < sizeof declaration->name && declaration->name[i]; i++)
    hash = mix_bits(hash + (unsigned char)declaration->name[i]);
  return hash;
}

/* The program's locale may write a decimal comma. glibc and musl make the locale "C" without
 * allocating. */
static locale_t enter_c_locale(void) {
  return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0));
}

struct short_text exact_number_text(double number) {
  struct short_text result;
  locale_t previous = enter_c_locale();
  (void)snprintf(result.text, sizeof result.text, "%.15g", number);
  if (strtod(result.text, NULL) != number)
    (void)snprintf(result.text, sizeof result.text, "%.17g", number);
  uselocale(previous);
  return result;
}

double exact_number_read(const char *text) {
  locale_t previous = enter_c_locale();
  double number = strtod(text, NULL);
  uselocale(previous);
  return number;
}

const char *optimizer_name(pslite_optimizer optimizer) {
  static const char *const names[] = {"SGD", "Adagrad", "RowwiseAdagrad", "Adam"};
  return names[optimizer];
}

struct declaration_text declaration_describe(const struct declaration *declaration) {
  struct declaration_text result = {""};
  char *text = result.text;
  size_t capacity = sizeof result.text;
  bool is_uniform = declaration->init == PSLITE_UNIFORM;
  text_append(text, capacity, "dim=%" PRIu32 ", dtype=%s, init=", declaration->dim,
              portable_loops.types[declaration->type].name);
  if (declaration->init == PSLITE_ZEROS)
    text_append(text, capacity, "Zeros()");
  else
    text_append(text, capacity, "%s=%s, %s=%s, seed=%" PRIu64 ")",
                is_uniform ? "Uniform(low" : "Normal(mean",
                exact_number_text(declaration->init_first).text, is_uniform ? "high" : "std",
                exact_number_text(declaration->init_second).text, declaration->seed);
  text_append(text, capacity, ", optimizer=%s(lr=%s", optimizer_name(declaration->optimizer),
              exact_number_text(declaration->lr).text);
  if (is_adagrad(declaration))
    text_append(text, capacity, ", lr_decay=%s, initial_accumulator_value=%s",
                exact_number_text(declaration->lr_decay).text,
                exact_number_text(declaration->initial_accumulator_value).text);
  if (declaration->optimizer == PSLITE_ADAM)
    text_append(text, capacity, ", betas=(%s, %s)", exact_number_text(declaration->beta1).text,
                exact_number_text(declaration->beta2).text);
  if (declaration->optimizer != PSLITE_SGD)
    text_append(text, capacity, ", eps=%s", exact_number_text(declaration->eps).text);
  text_append(text, capacity, ")");
  if (declaration->expire_after)
    text_append(text, capacity, ", expire_after=%" PRIu32, declaration->expire_after);
  return result;
}
