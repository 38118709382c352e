/* Formats and escapes the pieces of messages. Short pieces are returned by value, so that they can
 * be used as in printf("%s", size_text(n).text). */
#ifndef PSLITE_BASE_TEXT_H
#define PSLITE_BASE_TEXT_H

#include "base/util.h"

struct short_text {
  char text[128];
};

/* Returns a text such as "64 KiB", "1.5 MiB" or "100 B". */
struct short_text size_text(uint64_t size);

/* Returns a text such as "60 s" or "0.25 s". */
struct short_text duration_text(int64_t nanoseconds);

/* Returns a text such as "Cannot allocate memory (ENOMEM)". */
struct short_text errno_text(int number);

/* Returns "scheduler", "server" or "worker". `role` must be a single role bit. */
const char *role_name(unsigned role);

/* Copies `size` bytes of a user's or a peer's text, and turns control characters into escapes such
 * as \n and \x1b. The copy cannot forge a log line or control a terminal. It is truncated to fit,
 * and always ends with a zero. */
void text_escape(char *to, size_t capacity, const void *from, size_t size);

/* As text_escape, for a peer's message that has several lines. Newlines stay, and every line after
 * the first is indented. */
void text_escape_lines(char *to, size_t capacity, const void *from, size_t size);

/* Returns a user's string, escaped and in double quotes. A long string is cut and ends in "...". */
struct quoted_text {
  char text[288];
};
struct quoted_text text_quote(const char *text);

/* Changes only ASCII letters. Unlike tolower, it does not depend on the locale. */
static inline char text_lower(char letter) {
  return letter >= 'A' && letter <= 'Z' ? (char)(letter - 'A' + 'a') : letter;
}

/* Whether two strings are equal apart from ASCII case. Compares at most `size` characters. */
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
