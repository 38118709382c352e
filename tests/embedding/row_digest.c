#include "embedding/row_digest.h"

enum { DIM = 37 };

uint64_t row_digest(const struct row_math *math) {
  const struct update update = {DIM, 0.1, 1e-8, 0.1, 0.001};
  uint64_t digest = 0;
  for (uint64_t id = 0; id < 1600; id++) {
    size_t is_double = id % 2;
    struct declaration declaration = {.dim = DIM,
                                      .type = is_double ? PSLITE_FLOAT64 : PSLITE_FLOAT32,
                                      .init = id / 2 % 2 ? PSLITE_NORMAL : PSLITE_UNIFORM,
                                      .seed = id / 100,
                                      .init_first = 0.1,
                                      .init_second = 0.7};
    uint64_t row[3 * DIM] = {0}, gradient[DIM] = {0};
    math->initialize[is_double](row, &declaration, id << id % 60);
    math->initialize[is_double](gradient, &declaration, ~id);
    for (int step = 0; step < 2; step++)
      math->update[is_double][id / 4 % 4](row, gradient, &update);
    for (size_t i = 0; i < COUNT_OF(row); i++)
      digest = mix_bits(digest + row[i] + gradient[i % DIM]);
  }
  return digest;
}

#ifdef ROW_DIGEST_PROGRAM
int main(void) {
  return row_digest(row_math_available(0)) != EXPECTED_ROW_DIGEST;
}
#endif
