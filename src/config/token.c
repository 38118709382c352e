/* Reads the token from its file. No message here may hold any of the file's content. */
#include "config/table.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

/* The file may be a pipe, as from <(command), whose writer is slow or absent. */
#define READ_TIMEOUT (30 * SECOND)

struct token_file {
  char bytes[SETTING_VALUE_CAPACITY];
  size_t size;
};

/* Returns 0 or an errno. */
static int read_to_end(int descriptor, struct token_file *file) {
  int64_t deadline = clock_now() + READ_TIMEOUT;
  while (file->size < sizeof file->bytes) {
    int64_t left = deadline - clock_now();
    if (left <= 0)
      return ETIMEDOUT;
    struct pollfd input = {.fd = descriptor, .events = POLLIN};
    if (poll(&input, 1, (int)(left / MILLISECOND) + 1) <= 0)
      continue;
    ssize_t size = read(descriptor, file->bytes + file->size, sizeof file->bytes - file->size);
    if (size == 0)
      return 0;
    if (size > 0)
      file->size += (size_t)size;
    else if (errno != EINTR && errno != EAGAIN)
      return errno;
  }
  return EFBIG;
}

/* Converts UTF-16 with a byte order mark, which Windows PowerShell writes, to ASCII. Returns false
 * if such a file holds any other character. */
static bool narrow_utf16(struct token_file *file) {
  bool little = memcmp(file->bytes, "\xff\xfe", 2) == 0;
  if (!little && memcmp(file->bytes, "\xfe\xff", 2) != 0)
    return true;
  size_t size = 0;
  for (size_t i = 2; i + 1 < file->size; i += 2) {
    unsigned char low = (unsigned char)file->bytes[i + !little];
    if (file->bytes[i + little] != 0 || low >= 0x80)
      return false;
    file->bytes[size++] = (char)low;
  }
  bool whole = file->size % 2 == 0;
  file->size = size;
  return whole;
}

/* Returns what is wrong with the file, or NULL. */
static const char *extract_token(struct token_file *file, struct setting_value *value) {
  if (!narrow_utf16(file))
    return "is not UTF-8 text";
  const char *token = file->bytes;
  size_t size = file->size;
  setting_trim(&token, &size);
  if (size == 0)
    return "is empty";
  if (memchr(token, '\0', size))
    return "is not UTF-8 text";
  if (memchr(token, '\n', size) || memchr(token, '\r', size))
    return "has more than one line";
  memcpy(value->text, token, size);
  value->text[size] = '\0';
  return NULL;
}

pslite_status token_read(int descriptor, const char *name, struct setting_value *value,
                         struct error *error) {
  struct token_file file = {0};
  int number = descriptor < 0 ? errno : read_to_end(descriptor, &file);
  const char *fault = number ? NULL : extract_token(&file, value);
  explicit_bzero(&file, sizeof file);
  if (descriptor >= 0)
    close(descriptor);
  if (number)
    error_set_errno(error, number, "%s, which could not be read", name);
  if (fault)
    error_set(error,
              "%s, which %s. It must hold the token as its only line; to make one:\n"
              "  head -c 32 /dev/urandom | base64",
              name, fault);
  return number || fault ? PSLITE_BAD_SETTING : PSLITE_OK;
}

enum translation setting_from_token_file(const struct settings *settings,
                                         struct setting_value *value, struct error *error) {
  (void)settings;
  char name[2 * sizeof(struct quoted_text)] = "";
  text_append(name, sizeof name, "%s is %s", value->variable, text_quote(value->text).text);
  int descriptor = open(value->text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  return token_read(descriptor, name, value, error) == PSLITE_OK ? TRANSLATION_DONE
                                                                 : TRANSLATION_FAILED;
}
