/* Reads examples for two classes from a LIBSVM file: on each line a label, then index:value pairs.
 */
#ifndef LOGISTIC_LIBSVM_H
#define LOGISTIC_LIBSVM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* No file may use this index. Every example gets it, with the value 1. */
#define BIAS UINT64_MAX

struct feature {
  uint64_t index;
  float value;
};

struct example {
  size_t number; /* among the file's examples, from 0 */
  bool is_positive;
  struct feature *features; /* sorted by index */
  size_t feature_count;
};

struct dataset {
  size_t total; /* of the file */
  struct example *examples;
  size_t count;
  char error[512];
};

/* Checks the whole file, and keeps each example whose number leaves `part` when divided by `parts`.
 * On failure `error` says where and why. Free the dataset either way. */
bool dataset_read(struct dataset *dataset, const char *path, size_t part, size_t parts);

void dataset_free(struct dataset *dataset);

#endif
