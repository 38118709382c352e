#include "libsvm.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\v\f\x1a"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

struct reader {
  struct dataset *dataset;
  const char *path;
  size_t part, parts;
  size_t line;
  size_t capacity;
  bool has_label[2]; /* -1, and 0 */
};

/* Shows `word` so that a terminal takes it as text. */
static bool refuse(const struct reader *reader, const char *word, const char *problem) {
  char shown[4 * 40 + 1] = "";
  for (size_t i = 0, size = 0; word[i] && i < 40; i++) {
    unsigned char byte = (unsigned char)word[i];
    size +=
        (size_t)snprintf(shown + size, sizeof shown - size, isprint(byte) ? "%c" : "\\x%02x", byte);
  }
  snprintf(reader->dataset->error, sizeof reader->dataset->error, "%s:%zu: %s%s%s%s", reader->path,
           reader->line, *word ? "\"" : "", shown, *word ? "\" " : "", problem);
  return false;
}

static bool parse_number(const char *text, float *number) {
  char *end;
  *number = strtof(text, &end);
  return end != text && !*end && isfinite(*number);
}

static bool parse_label(struct reader *reader, const char *word, bool *is_positive) {
  float label;
  if (!parse_number(word, &label) || (label != 1 && label != 0 && label != -1))
    return refuse(reader, word, "is no label: a line starts with 0 or 1, or with -1 or +1");
  *is_positive = label == 1;
  if (label != 1)
    reader->has_label[label == 0] = true;
  if (reader->has_label[0] && reader->has_label[1])
    return refuse(reader, word, "is ambiguous: the file has both the labels 0 and -1");
  return true;
}

static bool parse_feature(const struct reader *reader, const char *word, struct feature *feature) {
  char *colon;
  errno = 0;
  feature->index = strtoull(word, &colon, 10);
  if (!isdigit((unsigned char)*word) || *colon != ':')
    return refuse(reader, word, "is not index:value, with a whole number from 0 as the index");
  if (errno || feature->index == BIAS)
    return refuse(reader, word, "has too large an index");
  if (!parse_number(colon + 1, &feature->value))
    return refuse(reader, word, "has no finite number, such as 0.5, as its value");
  return true;
}

static int compare_features(const void *a, const void *b) {
  uint64_t first = ((const struct feature *)a)->index, second = ((const struct feature *)b)->index;
  return (first > second) - (first < second);
}

/* Goes on where strtok_r left `rest`. */
static bool parse_features(const struct reader *reader, char **rest, struct example *example) {
  struct feature *features = example->features;
  size_t count = 0;
  for (char *word; (word = strtok_r(NULL, BLANKS, rest));)
    if (strncmp(word, "qid:", 4) != 0 && !parse_feature(reader, word, &features[count++]))
      return false;
  features[count++] = (struct feature){BIAS, 1};
  qsort(features, count, sizeof *features, compare_features);
  for (size_t i = 1; i < count; i++)
    if (features[i].index == features[i - 1].index) {
      char index[24];
      snprintf(index, sizeof index, "%" PRIu64, features[i].index);
      return refuse(reader, index, "is the index of two values");
    }
  example->feature_count = count;
  return true;
}

static bool keep(struct reader *reader, const struct example *example) {
  struct dataset *dataset = reader->dataset;
  if (dataset->count == reader->capacity) {
    reader->capacity = 2 * reader->capacity + 64;
    struct example *examples = realloc(dataset->examples, reader->capacity * sizeof *examples);
    if (!examples)
      return refuse(reader, "", "out of memory");
    dataset->examples = examples;
  }
  dataset->examples[dataset->count++] = *example;
  return true;
}

static bool parse_line(struct reader *reader, char *line) {
  if (strncmp(line, BYTE_ORDER_MARK, 3) == 0)
    line += 3;
  line[strcspn(line, "#")] = '\0';
  size_t room = 2; /* for the bias, and for a word without a colon */
  for (const char *colon = line; (colon = strchr(colon, ':')); colon++)
    room++;
  char *rest, *label = strtok_r(line, BLANKS, &rest);
  if (!label)
    return true;
  struct example example = {.number = reader->dataset->total++,
                            .features = malloc(room * sizeof(struct feature))};
  if (!example.features)
    return refuse(reader, "", "out of memory");
  bool is_ours = example.number % reader->parts == reader->part;
  bool is_good = parse_label(reader, label, &example.is_positive) &&
                 parse_features(reader, &rest, &example) && (!is_ours || keep(reader, &example));
  if (!is_good || !is_ours)
    free(example.features);
  return is_good;
}

/* `text` is what came before an LF. A CR that is not part of that line end is one itself. */
static bool parse_lines(struct reader *reader, char *text, size_t size) {
  bool is_compressed = strncmp(text, "BZh", 3) == 0 || strncmp(text, "\x1f\x8b", 2) == 0;
  if (strlen(text) != size || is_compressed) {
    reader->line++;
    return refuse(reader, "", "this is not plain text: unpack the file, or save it as UTF-8");
  }
  while (size && (text[size - 1] == '\n' || text[size - 1] == '\r'))
    text[--size] = '\0';
  for (char *line; (line = strsep(&text, "\r"));) {
    reader->line++;
    if (!parse_line(reader, line))
      return false;
  }
  return true;
}

bool dataset_read(struct dataset *dataset, const char *path, size_t part, size_t parts) {
  *dataset = (struct dataset){0};
  struct reader reader = {.dataset = dataset, .path = path, .part = part, .parts = parts};
  FILE *file = fopen(path, "r");
  char *text = NULL;
  size_t capacity = 0;
  bool is_good = true;
  for (ssize_t size; file && is_good && (size = getline(&text, &capacity, file)) >= 0;)
    is_good = parse_lines(&reader, text, (size_t)size);
  const char *problem = !file || !feof(file) ? strerror(errno)
                        : !dataset->total    ? "it has no examples"
                                             : NULL;
  if (is_good && problem)
    snprintf(dataset->error, sizeof dataset->error, "%s: %s", path, problem);
  free(text);
  if (file)
    fclose(file);
  return is_good && !problem;
}

void dataset_free(struct dataset *dataset) {
  for (size_t i = 0; i < dataset->count; i++)
    free(dataset->examples[i].features);
  free(dataset->examples);
}
