/* Writes JSON to a stream, on one line. Each value has a `name`, which is NULL for the outermost
 * and in an array. */
#ifndef PSLITE_TOOLS_JSON_H
#define PSLITE_TOOLS_JSON_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

struct json {
  FILE *stream;
  bool needs_comma; /* starts as false */
};

/* `bracket` is '{' or '[', and then '}' or ']'. */
void json_open(struct json *json, const char *name, char bracket);
void json_close(struct json *json, char bracket);

/* NULL becomes null, and a byte that is not UTF-8 the replacement character. */
void json_text(struct json *json, const char *name, const char *text);
void json_integer(struct json *json, const char *name, int64_t number);

/* What is not finite becomes null. */
void json_real(struct json *json, const char *name, double number);
void json_boolean(struct json *json, const char *name, bool value);

#endif
