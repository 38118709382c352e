#include "embedding/declaration_fields.h"

#include "reduce/loops.h"

#include <inttypes.h>

static const char *const initializer_names[] = {"Zeros", "Normal", "Uniform"};

#define EVERY_CHOICE 0xff
#define ADAGRADS (1 << PSLITE_ADAGRAD | 1 << PSLITE_ROWWISE_ADAGRAD)
#define PLACES(option, field)                                                                      \
#option, offsetof(pslite_table_options, option), offsetof(struct declaration, field)

/* The real numbers of a declaration, with the sets of initialisers and optimisers that use them. */
static const struct {
  const char *name;
  size_t option_offset, offset;
  unsigned initializers, optimizers;
} numbers[] = {
    {PLACES(mean, init_first), 1 << PSLITE_NORMAL, EVERY_CHOICE},
    {PLACES(std, init_second), 1 << PSLITE_NORMAL, EVERY_CHOICE},
    {PLACES(low, init_first), 1 << PSLITE_UNIFORM, EVERY_CHOICE},
    {PLACES(high, init_second), 1 << PSLITE_UNIFORM, EVERY_CHOICE},
    {PLACES(lr, lr), EVERY_CHOICE, EVERY_CHOICE},
    {PLACES(lr_decay, lr_decay), EVERY_CHOICE, ADAGRADS},
    {PLACES(initial_accumulator_value, initial_accumulator_value), EVERY_CHOICE, ADAGRADS},
    {PLACES(beta1, beta1), EVERY_CHOICE, 1 << PSLITE_ADAM},
    {PLACES(beta2, beta2), EVERY_CHOICE, 1 << PSLITE_ADAM},
    {PLACES(eps, eps), EVERY_CHOICE, ADAGRADS | 1 << PSLITE_ADAM},
};

void declaration_to_fields(const struct declaration *declaration, struct fields *fields) {
  fields_add(fields, "dim", "%" PRIu32, declaration->dim);
  fields_add(fields, "dtype", "%s", portable_loops.types[declaration->type].name);
  fields_add(fields, "optimizer", "%s", optimizer_name(declaration->optimizer));
  fields_add(fields, "init", "%s", initializer_names[declaration->init]);
  if (declaration->init != PSLITE_ZEROS)
    fields_add(fields, "seed", "%" PRIu64, declaration->seed);
  for (size_t i = 0; i < COUNT_OF(numbers); i++) {
    double number = 0;
    memcpy(&number, (const char *)declaration + numbers[i].offset, sizeof number);
    if ((numbers[i].initializers >> declaration->init & 1) &&
        (numbers[i].optimizers >> declaration->optimizer & 1))
      fields_add(fields, numbers[i].name, "%s", exact_number_text(number).text);
  }
  if (declaration->expire_after)
    fields_add(fields, "expire_after", "%" PRIu32, declaration->expire_after);
}

/* A name that is not known gives a choice beyond the last, which declaration_make refuses. */
pslite_status declaration_from_fields(const char *name, const struct fields *fields,
                                      struct declaration *declaration, struct error *error) {
  pslite_table_options options = {.name = name,
                                  .dim = fields_get_number(fields, "dim"),
                                  .has_seed = 1,
                                  .seed = fields_get_number(fields, "seed"),
                                  .expire_after = fields_get_number(fields, "expire_after")};
  while (options.type <= PSLITE_BFLOAT16 &&
         strcmp(fields_get(fields, "dtype"), portable_loops.types[options.type].name) != 0)
    options.type++;
  while (options.optimizer <= PSLITE_ADAM &&
         strcmp(fields_get(fields, "optimizer"), optimizer_name(options.optimizer)) != 0)
    options.optimizer++;
  while (options.init <= PSLITE_UNIFORM &&
         strcmp(fields_get(fields, "init"), initializer_names[options.init]) != 0)
    options.init++;
  for (size_t i = 0; i < COUNT_OF(numbers); i++) {
    double number = exact_number_read(fields_get(fields, numbers[i].name));
    memcpy((char *)&options + numbers[i].option_offset, &number, sizeof number);
  }
  return declaration_make(&options, declaration, error);
}

static void add_column(struct record_layout *layout, const char *name, const char *dtype,
                       size_t width) {
  struct column *column = &layout->columns[layout->count++];
  (void)snprintf(column->name, sizeof column->name, "%s", name);
  (void)snprintf(column->dtype, sizeof column->dtype, "%s", dtype);
  column->width = width;
}

/* The names of the optimiser's state are PyTorch's. */
struct record_layout declaration_layout(const struct declaration *declaration) {
  const char *dtype = declaration->type == PSLITE_FLOAT64 ? "F64" : "F32";
  struct record_layout layout = {0};
  add_column(&layout, "ids", "I64", 0);
  add_column(&layout, "rows", dtype, declaration->dim);
  if (declaration->optimizer == PSLITE_ADAM) {
    add_column(&layout, "exp_avg", dtype, declaration->dim);
    add_column(&layout, "exp_avg_sq", dtype, declaration->dim);
  } else if (declaration->optimizer != PSLITE_SGD) {
    add_column(&layout, "sum", dtype,
               declaration->optimizer == PSLITE_ADAGRAD ? declaration->dim : 0);
  }
  if (declaration->expire_after)
    add_column(&layout, "last_used", "I32", 0);
  return layout;
}
