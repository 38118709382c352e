/* What the subcommands need, beside Jansson's own functions, to print JSON. Jansson refuses text
 * that is not UTF-8 and numbers that are not finite. Host names, messages and measurements can be
 * either, so convert them with the functions here. */
#ifndef PSLITE_TOOLS_JSON_OUTPUT_H
#define PSLITE_TOOLS_JSON_OUTPUT_H

#include <jansson.h>

/* Makes the program exit with a message if Jansson runs out of memory. Callers then need not check
 * each value that they build, and no document is printed with a part missing. Call it first. */
void json_output_init(void);

/* Returns a new string, in which each byte that is not valid UTF-8 is replaced by U+FFFD. If `text`
 * is NULL, returns JSON's null. */
json_t *text_to_json(const char *text);

/* Returns a new integer if `number` is whole, a new real if it is not, and JSON's null if it is
 * infinite or NaN. */
json_t *number_to_json(double number);

/* Adds a member whose name may not be valid UTF-8. The object takes ownership of `value`. */
void add_json_member(json_t *object, const char *name, json_t *value);

/* Prints `document` to stdout as one line, and frees it. Reals have six significant digits. */
void print_json_line(json_t *document);

#endif
