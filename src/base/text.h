/* Pieces of messages. Each is returned by value, for use as printf("%s", size_text(n).text). */
#ifndef PSLITE_BASE_TEXT_H
#define PSLITE_BASE_TEXT_H

#include "base/util.h"

struct short_text {
  char text[128];
};

/* "64 KiB", "1.5 MiB", "100 B". */
struct short_text size_text(uint64_t size);

/* "60 s", "0.25 s". */
struct short_text duration_text(int64_t nanoseconds);

/* "Cannot allocate memory (ENOMEM)". */
struct short_text errno_text(int number);

/* "scheduler", "server" or "worker", for one role bit. */
const char *role_name(unsigned role);

/* Copies `size` bytes of a user's or a peer's text so that it can't forge a log line or drive a
 * terminal: control characters become escapes such as \n and \x1b. Truncates, and terminates. */
void text_escape(char *to, size_t capacity, const void *from, size_t size);

/* As text_escape, for a peer's message that is laid out in lines: a newline stays, and the line
 * after it is indented if it was not. */
void text_escape_lines(char *to, size_t capacity, const void *from, size_t size);

/* A user's string, escaped and in double quotes. A long one is cut and ends in "...". */
struct quoted_text {
  char text[288];
};
struct quoted_text text_quote(const char *text);

/* ASCII only, where tolower and strncasecmp would follow the locale. */
static inline char text_lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? (char)(letter - 'A' + 'a') : letter;
}

/* Whether the first `size` characters, or the whole strings if shorter, differ in case at most. */
static inline bool text_same_word(const char *a, const char *b, size_t size) {
  for (size_t i = 0; i < size && (a[i] || b[i]); i++)
    if (text_lower(a[i]) != text_lower(b[i]))
      return false;
  return true;
}

/* Appends to the string in `text`, truncating at `capacity`. */
void text_append(char *text, size_t capacity, const char *format, ...) PRINTF_LIKE(3, 4);

/* Whether the text fits `capacity` with its terminator, and is all printable ASCII without spaces.
 */
bool text_is_word(const char *text, size_t capacity);

#endif
