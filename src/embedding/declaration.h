/* The declaration of an embedding table, which every request carries, and the sizes that follow
 * from it. Any thread may call. */
#ifndef PSLITE_EMBEDDING_DECLARATION_H
#define PSLITE_EMBEDDING_DECLARATION_H

#include "base/error.h"
#include "base/text.h"
#include "pslite/table.h"

#include <string.h>

#define TABLE_NAME_CAPACITY 128

/* The struct has no padding, and its unused bytes are zero, so memcmp compares two of them. */
struct declaration {
  char name[TABLE_NAME_CAPACITY];
  uint32_t dim, expire_after;
  uint16_t type, init; /* a pslite_type and a pslite_initializer */
  uint32_t optimizer;  /* a pslite_optimizer */
  uint64_t seed;
  double init_first, init_second; /* the mean and the deviation, or the two bounds */
  double lr, lr_decay, initial_accumulator_value, beta1, beta2, eps;
};

/* Makes a declaration from a program's options, and checks it. */
pslite_status declaration_make(const pslite_table_options *options, struct declaration *declaration,
                               struct error *error);

/* Checks a declaration that may hold any bytes. */
pslite_status declaration_check(const struct declaration *declaration, struct error *error);

static inline bool declarations_are_equal(const struct declaration *a,
                                          const struct declaration *b) {
  return memcmp((const char *)a, (const char *)b, sizeof *a) == 0;
}

/* If the two declarations store their rows alike, this gives `own` the initialiser, the optimiser's
 * numbers and the expiry of `other`, and returns true. It writes no other field. */
bool declaration_adopt(struct declaration *own, const struct declaration *other);

pslite_status declaration_check_lr(double lr, struct error *error);

/* Returns a checked declaration without its name, in the notation of the Python package. */
struct declaration_text {
  char text[512];
};
struct declaration_text declaration_describe(const struct declaration *declaration);

const char *optimizer_name(pslite_optimizer optimizer);

/* The first returns a short text from which the second gets the same number, in any locale. */
struct short_text exact_number_text(double number);
double exact_number_read(const char *text);

uint64_t declaration_hash_name(const struct declaration *declaration);

/* The size of a number as servers store it, and as gradients travel. */
static inline size_t declaration_number_size(const struct declaration *declaration) {
  return declaration->type == PSLITE_FLOAT64 ? sizeof(double) : sizeof(float);
}

/* The size of a row's stored values, without the optimiser's state. */
static inline size_t declaration_values_size(const struct declaration *declaration) {
  return declaration->dim * declaration_number_size(declaration);
}

/* How many numbers of the optimiser's state follow the values of a row. */
static inline size_t declaration_state_count(const struct declaration *declaration) {
  size_t counts[] = {[PSLITE_SGD] = 0,
                     [PSLITE_ADAGRAD] = declaration->dim,
                     [PSLITE_ROWWISE_ADAGRAD] = 1,
                     [PSLITE_ADAM] = 2 * (size_t)declaration->dim};
  return counts[declaration->optimizer];
}

/* The finaliser of SplitMix64. Users' initial rows depend on it, so it must never change. */
static inline uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
  return bits ^ (bits >> 31);
}

#endif
