/* A short list of named texts. It holds the declaration of a table or an application, or the state
 * that belongs to no key, such as a count of steps. Numbers are texts too, so that no reader of
 * JSON can round them. A zeroed struct is an empty list. */
#ifndef PSLITE_SNAPSHOT_FORMAT_FIELDS_H
#define PSLITE_SNAPSHOT_FORMAT_FIELDS_H

#include "base/util.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FIELDS 24

struct field {
  char name[32], value[256];
};

struct fields {
  size_t count;
  struct field all[MAX_FIELDS];
};

/* The list must have room. A name must be new, and the value must be UTF-8. */
PRINTF_LIKE(3, 4)
static inline void fields_add(struct fields *fields, const char *name, const char *format, ...) {
  struct field *field = &fields->all[fields->count++];
  (void)snprintf(field->name, sizeof field->name, "%s", name);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(field->value, sizeof field->value, format, arguments);
  va_end(arguments);
}

/* Returns "" if the list has no such field. */
static inline const char *fields_get(const struct fields *fields, const char *name) {
  for (size_t i = 0; i < fields->count; i++)
    if (strcmp(fields->all[i].name, name) == 0)
      return fields->all[i].value;
  return "";
}

/* Returns 0 if the list has no such field. */
static inline uint64_t fields_get_number(const struct fields *fields, const char *name) {
  return strtoull(fields_get(fields, name), NULL, 10);
}

#endif
