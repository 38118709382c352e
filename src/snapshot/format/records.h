/* The form in which state leaves and enters a server. A record is a key with all that the server
 * holds for it, divided into columns. In a snapshot's file, each column is one tensor. */
#ifndef PSLITE_SNAPSHOT_FORMAT_RECORDS_H
#define PSLITE_SNAPSHOT_FORMAT_RECORDS_H

#include "base/util.h"

#define MAX_COLUMNS 8

/* About how many bytes one step of an export gives, and one import takes. */
#define PIECE_SIZE (256 * KIB)

#define UNKNOWN_COUNT UINT64_MAX

struct column {
  char name[32];
  char dtype[8]; /* as safetensors spells it: "I64", "F32", "BF16" */
  size_t width;  /* the tensor has the shape [records, width], or [records] if this is 0 */
};

/* Column 0 has the keys, as "U64" or "I64". Put columns with larger elements first, so that every
 * tensor is aligned. */
struct record_layout {
  size_t count;
  struct column columns[MAX_COLUMNS];
  /* The values differ in length. The last column then has the values without gaps, and column 1 has
   * the number of that column's rows in each record, as "I64". */
  bool is_ragged;
};

/* Some records, in memory that the caller owns. Only the keys and lengths are aligned. */
struct records {
  size_t count;
  const void *columns[MAX_COLUMNS]; /* where each column of the first record is */
  /* The bytes from one record to the next in each column. 0 means that there are no gaps, which is
   * always so in an import, and for the lengths and values of a ragged layout. */
  size_t strides[MAX_COLUMNS];
  /* Of a ragged layout: the bytes in the last column. A large value may come in several parts, in
   * order and with no other record between them. `count` is then 1, and `value_offset` says how
   * many of the value's bytes came earlier. */
  size_t values_size, value_offset;
  /* Of a load: how far the "step" of the state that it restores is ahead of the "step" of the
   * server that saved these records, modulo 2^64. */
  uint64_t step_shift;
};

/* Returns the safetensors name of a type such as "float32", or NULL if there is none. */
const char *dtype_named(const char *type);

/* Returns the bytes of one row of the column's tensor, or 0 if its dtype is unknown. */
size_t column_size(const struct column *column);

/* Returns how many columns have exactly one row for each record. They come first. */
static inline size_t layout_fixed_count(const struct record_layout *layout) {
  return layout->count - layout->is_ragged;
}

bool layout_is_valid(const struct record_layout *layout);

/* "ids I64 [n], rows F32 [n, 64]". Layouts are equal if these texts are. */
struct layout_text {
  char text[MAX_COLUMNS * 72];
};
struct layout_text layout_text(const struct record_layout *layout);

#endif
