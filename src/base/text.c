#include "base/text.h"

#include "base/clock.h"
#include "pslite/node.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Prints thousandths without trailing zeros. It avoids %f, whose decimal point follows the
 * locale. */
static struct short_text decimal_text(const char *sign, uint64_t thousandths, const char *unit) {
  struct short_text result = {""};
  text_append(result.text, sizeof result.text, "%s%" PRIu64 ".%03u", sign, thousandths / 1000,
              (unsigned)(thousandths % 1000));
  char *last = result.text + strlen(result.text) - 1;
  while (*last == '0')
    *last-- = '\0';
  if (*last == '.')
    *last = '\0';
  text_append(result.text, sizeof result.text, " %s", unit);
  return result;
}

struct short_text size_text(uint64_t size) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  double scaled = (double)size;
  for (; scaled >= 1024; unit++)
    scaled /= 1024;
  return decimal_text("", ((uint64_t)(scaled * 200) + 1) / 2 * 10, units[unit]);
}

struct short_text duration_text(int64_t nanoseconds) {
  if (nanoseconds == NEVER)
    return (struct short_text){"forever"};
  const char *sign = nanoseconds < 0 ? "-" : "";
  uint64_t length = nanoseconds < 0 ? -(uint64_t)nanoseconds : (uint64_t)nanoseconds;
  if (length > 0 && length < MILLISECOND)
    return decimal_text(sign, length, "us");
  return decimal_text(sign, (length + MILLISECOND / 2) / MILLISECOND, "s");
}

/* This replaces strerrorname_np, which needs glibc 2.32. */
static const char *errno_name(int number) {
  // clang-format off
#define N(name) {name, #name}
  static const struct {
    int number;
    const char *name;
  } names[] = {
      N(EPERM), N(ENOENT), N(ESRCH), N(EINTR), N(EIO), N(ENXIO), N(E2BIG), N(EBADF), N(EAGAIN),
      N(ENOMEM), N(EACCES), N(EFAULT), N(EBUSY), N(EEXIST), N(ENODEV), N(ENOTDIR), N(EISDIR),
      N(EINVAL), N(ENFILE), N(EMFILE), N(EFBIG), N(ENOSPC), N(EROFS), N(EPIPE), N(ERANGE),
      N(ENAMETOOLONG), N(ENOSYS), N(ELOOP), N(ENODATA), N(EPROTO), N(EOVERFLOW), N(ENOTSOCK),
      N(EMSGSIZE), N(EPROTONOSUPPORT), N(EOPNOTSUPP), N(EAFNOSUPPORT), N(EADDRINUSE),
      N(EADDRNOTAVAIL), N(ENETDOWN), N(ENETUNREACH), N(ENETRESET), N(ECONNABORTED), N(ECONNRESET),
      N(ENOBUFS), N(ENOTCONN), N(ETOOMANYREFS), N(ETIMEDOUT), N(ECONNREFUSED), N(EHOSTDOWN),
      N(EHOSTUNREACH), N(EINPROGRESS), N(ECANCELED)};
#undef N
  // clang-format on
  for (size_t i = 0; i < COUNT_OF(names); i++)
    if (names[i].number == number)
      return names[i].name;
  return NULL;
}

struct short_text errno_text(int number) {
  char buffer[96];
  const char *words = strerror_r(number, buffer, sizeof buffer);
  const char *name = errno_name(number);
  struct short_text result = {""};
  if (name)
    text_append(result.text, sizeof result.text, "%s (%s)", words, name);
  else
    text_append(result.text, sizeof result.text, "%s (errno %d)", words, number);
  return result;
}

const char *role_name(unsigned role) {
  switch (role) {
  case PSLITE_SCHEDULER:
    return "scheduler";
  case PSLITE_SERVER:
    return "server";
  case PSLITE_WORKER:
    return "worker";
  case PSLITE_GUEST:
    return "guest";
  case PSLITE_SERVER | PSLITE_WORKER:
    return "joint";
  default:
    return "node";
  }
}

/* Returns the length of the UTF-8 character at `bytes`. Returns 0 if the character is malformed or
 * would control the display. */
static size_t printable_length(const unsigned char *bytes, size_t size) {
  static const uint32_t least[] = {[2] = 0xa0, [3] = 0x800, [4] = 0x10000};
  if (bytes[0] < 0x80)
    return bytes[0] >= ' ' && bytes[0] != 0x7f;
  size_t length = 2 + (size_t)(bytes[0] >= 0xe0) + (size_t)(bytes[0] >= 0xf0);
  if (bytes[0] < 0xc0 || bytes[0] >= 0xf8 || length > size)
    return 0;
  uint32_t code = bytes[0] & (0x7fU >> length);
  for (size_t i = 1; i < length; i++) {
    if ((bytes[i] & 0xc0) != 0x80)
      return 0;
    code = code << 6 | (bytes[i] & 0x3fU);
  }
  bool valid = code >= least[length] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff);
  bool breaks_or_reorders =
      (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  return valid && !breaks_or_reorders ? length : 0;
}

enum { PIECE_CAPACITY = 8 };

/* Writes the safe form of the first character, and returns how many input bytes it used. */
static size_t escape_one(char piece[PIECE_CAPACITY], const unsigned char *bytes, size_t size,
                         bool keep_lines) {
  size_t length = printable_length(bytes, size);
  if (length > 0) {
    memcpy(piece, bytes, length);
    piece[length] = '\0';
    return length;
  }
  piece[0] = '\0';
  if (bytes[0] == '\n' && keep_lines)
    text_append(piece, PIECE_CAPACITY, "\n%s", size > 1 && bytes[1] == ' ' ? "" : "  ");
  else if (bytes[0] == '\n')
    text_append(piece, PIECE_CAPACITY, "\\n");
  else if (bytes[0] == '\r')
    text_append(piece, PIECE_CAPACITY, "\\r");
  else if (bytes[0] == '\t')
    text_append(piece, PIECE_CAPACITY, "\\t");
  else
    text_append(piece, PIECE_CAPACITY, "\\x%02x", bytes[0]);
  return 1;
}

static void escape(char *to, size_t capacity, const unsigned char *from, size_t size,
                   bool keep_lines) {
  if (capacity == 0)
    return;
  size_t used = 0;
  for (size_t done = 0; done < size;) {
    char piece[PIECE_CAPACITY];
    done += escape_one(piece, from + done, size - done, keep_lines);
    size_t length = strlen(piece);
    if (length >= capacity - used)
      break;
    memcpy(to + used, piece, length + 1);
    used += length;
  }
  to[used] = '\0';
}

void text_escape(char *to, size_t capacity, const void *from, size_t size) {
  escape(to, capacity, from, size, false);
}

void text_escape_lines(char *to, size_t capacity, const void *from, size_t size) {
  escape(to, capacity, from, size, true);
}

struct quoted_text text_quote(const char *text) {
  enum { SHOWN = sizeof(struct quoted_text) - sizeof "\"...\"" };
  char escaped[SHOWN + PIECE_CAPACITY];
  text_escape(escaped, sizeof escaped, text, strlen(text));
  bool cut = strlen(escaped) >= SHOWN;
  if (cut)
    text_escape(escaped, SHOWN, text, strlen(text));
  struct quoted_text result = {""};
  text_append(result.text, sizeof result.text, "\"%s%s\"", escaped, cut ? "..." : "");
  return result;
}

void text_append(char *text, size_t capacity, const char *format, ...) {
  size_t used = strnlen(text, capacity);
  if (used == capacity)
    return;
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text + used, capacity - used, format, arguments);
  va_end(arguments);
}

bool text_is_word(const char *text, size_t capacity) {
  size_t length = 0;
  while (length < capacity && text[length] > ' ' && text[length] <= '~')
    length++;
  return length < capacity && !text[length];
}
