/* What sending and receiving commands share: checking and copying the body of a message. */
#ifndef PSLITE_NODE_COMMAND_BODY_H
#define PSLITE_NODE_COMMAND_BODY_H

#include "base/text.h"
#include "control/control.h"
#include "pslite/command.h"

#include <string.h>

/* Copies the body to `body`, which has room for a terminating zero too, and returns a message that
 * points to the copy. */
static inline pslite_message command_body_copy(const struct control_message *from, char *body) {
  memcpy(body, from->body, from->body_size);
  body[from->body_size] = '\0';
  return (pslite_message){from->role, from->rank, from->app, from->command, body, from->body_size};
}

static inline pslite_status command_body_check(const char *call, const void *body, size_t size,
                                               struct error *error) {
  if (!body && size)
    return FAIL(error, PSLITE_INVALID, "%s: the body is NULL, but its size is %zu", call, size);
  if (size > PSLITE_MAX_COMMAND_SIZE)
    return FAIL(error, PSLITE_LIMIT,
                "%s: the body has %zu bytes, and the limit is %s.\n  Push larger values instead.",
                call, size, size_text(PSLITE_MAX_COMMAND_SIZE).text);
  return PSLITE_OK;
}

#endif
