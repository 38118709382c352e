#include "json_output.h"

#include <math.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_CHARACTER_SIZE 4
#define SIGNIFICANT_DIGITS 6

static void *allocate_or_exit(size_t size) {
  void *memory = malloc(size);
  if (!memory) {
    fputs("pslite: out of memory\n", stderr);
    exit(EXIT_FAILURE);
  }
  return memory;
}

void json_output_init(void) {
  json_set_alloc_funcs(allocate_or_exit, free);
}

/* Returns the size of the UTF-8 character at the start of `text`, or 0 if there is no valid one.
 * Jansson decides what is valid. */
static size_t character_size(const char *text) {
  for (size_t size = 1; size <= MAX_CHARACTER_SIZE && text[size - 1]; size++) {
    json_t *character = json_stringn(text, size);
    if (character) {
      json_decref(character);
      return size;
    }
  }
  return 0;
}

static json_t *replace_invalid_bytes(const char *text) {
  static const char replacement[] = u8"\ufffd";
  char *valid = allocate_or_exit(strlen(text) * strlen(replacement) + 1), *end = valid;
  while (*text) {
    size_t size = character_size(text);
    end = size ? mempcpy(end, text, size) : stpcpy(end, replacement);
    text += size ? size : 1;
  }
  json_t *string = json_stringn(valid, (size_t)(end - valid));
  free(valid);
  return string;
}

json_t *text_to_json(const char *text) {
  if (!text)
    return json_null();
  json_t *string = json_string(text);
  return string ? string : replace_invalid_bytes(text);
}

json_t *number_to_json(double number) {
  if (!isfinite(number))
    return json_null();
  bool is_whole = fabs(number) < 0x1p63 && number == floor(number);
  return is_whole ? json_integer((json_int_t)number) : json_real(number);
}

void add_json_member(json_t *object, const char *name, json_t *value) {
  json_t *valid_name = text_to_json(name);
  json_object_set_new(object, json_string_value(valid_name), value);
  json_decref(valid_name);
}

void print_json_line(json_t *document) {
  json_dumpf(document, stdout, JSON_REAL_PRECISION(SIGNIFICANT_DIGITS));
  putchar('\n');
  json_decref(document);
}
