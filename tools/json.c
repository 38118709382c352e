#include "json.h"

#include <inttypes.h>
#include <math.h>

/* Of the UTF-8 character that `text` begins with, beyond ASCII; 0 if it is malformed. */
static size_t character_size(const unsigned char *text) {
  if (text[0] < 0xc2 || text[0] > 0xf4)
    return 0;
  size_t size = text[0] < 0xe0 ? 2 : text[0] < 0xf0 ? 3 : 4;
  uint32_t code = text[0] & (0x7fU >> size);
  for (size_t i = 1; i < size; i++) {
    if ((text[i] & 0xc0) != 0x80)
      return 0;
    code = code << 6 | (text[i] & 0x3fU);
  }
  static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
  return code >= least[size] && code <= 0x10ffff && (code < 0xd800 || code > 0xdfff) ? size : 0;
}

static void write_string(FILE *stream, const char *string) {
  fputc('"', stream);
  for (const unsigned char *text = (const unsigned char *)string; *text;) {
    size_t size = *text < 0x80 ? 1 : character_size(text);
    if (size == 0)
      fputs("\\ufffd", stream);
    else if (*text == '"' || *text == '\\')
      fprintf(stream, "\\%c", *text);
    else if (*text < ' ' || *text == 0x7f)
      fprintf(stream, "\\u%04x", *text);
    else
      fwrite(text, 1, size, stream);
    text += size ? size : 1;
  }
  fputc('"', stream);
}

static FILE *begin_value(struct json *json, const char *name) {
  if (json->needs_comma)
    fputs(", ", json->stream);
  json->needs_comma = true;
  if (name) {
    write_string(json->stream, name);
    fputs(": ", json->stream);
  }
  return json->stream;
}

void json_open(struct json *json, const char *name, char bracket) {
  fputc(bracket, begin_value(json, name));
  json->needs_comma = false;
}

void json_close(struct json *json, char bracket) {
  fputc(bracket, json->stream);
  json->needs_comma = true;
}

void json_text(struct json *json, const char *name, const char *text) {
  FILE *stream = begin_value(json, name);
  if (text)
    write_string(stream, text);
  else
    fputs("null", stream);
}

void json_integer(struct json *json, const char *name, int64_t number) {
  fprintf(begin_value(json, name), "%" PRId64, number);
}

void json_real(struct json *json, const char *name, double number) {
  FILE *stream = begin_value(json, name);
  if (isfinite(number))
    fprintf(stream, "%.6g", number);
  else
    fputs("null", stream);
}

void json_boolean(struct json *json, const char *name, bool value) {
  fputs(value ? "true" : "false", begin_value(json, name));
}
