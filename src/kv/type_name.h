/* The name that a worker or a server gives to the type of its values. */
#ifndef PSLITE_KV_TYPE_NAME_H
#define PSLITE_KV_TYPE_NAME_H

#include "base/error.h"
#include "base/text.h"
#include "transport/link/wire.h"

#include <string.h>

/* Checks and copies the `type` of a public call's options. NULL gives an empty name. */
static inline pslite_status type_name_read(const char *given, const char *call,
                                           struct wire_type_name *type, struct error *error) {
  *type = (struct wire_type_name){0};
  if (given && !text_is_word(given, sizeof type->text))
    return FAIL(error, PSLITE_INVALID,
                "%s: `type` is %s, but must be up to %zu printable characters without spaces", call,
                text_quote(given).text, sizeof type->text - 1);
  if (given)
    memcpy(type->text, given, strlen(given));
  return PSLITE_OK;
}

#endif
