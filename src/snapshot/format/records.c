#include "snapshot/format/records.h"

#include "base/text.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a snapshot's numbers are little-endian");

static const struct {
  const char *type, *dtype;
  size_t size;
} dtypes[] = {{"bool", "BOOL", 1},   {"uint8", "U8", 1},      {"int8", "I8", 1},
              {"uint16", "U16", 2},  {"int16", "I16", 2},     {"uint32", "U32", 4},
              {"int32", "I32", 4},   {"uint64", "U64", 8},    {"int64", "I64", 8},
              {"float16", "F16", 2}, {"bfloat16", "BF16", 2}, {"float32", "F32", 4},
              {"float64", "F64", 8}};

const char *dtype_named(const char *type) {
  for (size_t i = 0; i < COUNT_OF(dtypes); i++)
    if (strcmp(type, dtypes[i].type) == 0)
      return dtypes[i].dtype;
  return NULL;
}

size_t column_size(const struct column *column) {
  for (size_t i = 0; i < COUNT_OF(dtypes); i++)
    if (strcmp(column->dtype, dtypes[i].dtype) == 0)
      return dtypes[i].size * max_size(column->width, 1);
  return 0;
}

static bool holds_integers(const struct column *column) {
  return !column->width && (strcmp(column->dtype, "U64") == 0 || strcmp(column->dtype, "I64") == 0);
}

bool layout_is_valid(const struct record_layout *layout) {
  if (layout->count < (layout->is_ragged ? 3 : 1) || layout->count > MAX_COLUMNS)
    return false;
  for (size_t i = 0; i < layout->count; i++) {
    const struct column *column = &layout->columns[i];
    if (!text_is_word(column->name, sizeof column->name) || column->width > UINT32_MAX ||
        !column_size(column))
      return false;
    for (size_t earlier = 0; earlier < i; earlier++)
      if (strcmp(column->name, layout->columns[earlier].name) == 0)
        return false;
  }
  return holds_integers(&layout->columns[0]) &&
         (!layout->is_ragged || holds_integers(&layout->columns[1]));
}

struct layout_text layout_text(const struct record_layout *layout) {
  struct layout_text result = {""};
  for (size_t i = 0; i < layout->count; i++) {
    const struct column *column = &layout->columns[i];
    text_append(result.text, sizeof result.text, "%s%s %s [%c", i ? ", " : "", column->name,
                column->dtype, i < layout_fixed_count(layout) ? 'n' : 'm');
    if (column->width)
      text_append(result.text, sizeof result.text, ", %zu", column->width);
    text_append(result.text, sizeof result.text, "]");
  }
  return result;
}
