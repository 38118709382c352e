/* Encodes and decodes a `struct change_message`: a head, and then sections that each start on a
 * cache line. */
#include "shards/protocol.h"

enum section {
  SECTION_NAME,
  SECTION_DECLARATION,
  SECTION_STATE,
  SECTION_EXTRA,
  SECTION_BITS,
  SECTION_REMOVED,
  SECTION_COLUMNS,
  SECTION_COUNT = SECTION_COLUMNS + MAX_COLUMNS
};

struct change_head {
  uint32_t kind, app;
  uint64_t count, value_offset;
  uint64_t client, sequence, settled;
  uint64_t sizes[SECTION_COUNT];
};

/* Counts the bytes of a message, and writes them unless `out` is NULL. */
struct writer {
  char *out;
  size_t used, section_start;
  struct change_head head;
};

static void write_bytes(struct writer *writer, const void *bytes, size_t size) {
  if (writer->out && size)
    memcpy(writer->out + writer->used, bytes, size);
  writer->used += size;
}

static void end_section(struct writer *writer, size_t section) {
  size_t end = round_up(writer->used, CACHE_LINE);
  if (section < SECTION_COUNT)
    writer->head.sizes[section] = writer->used - writer->section_start;
  if (writer->out)
    memset(writer->out + writer->used, 0, end - writer->used);
  writer->used = writer->section_start = end;
}

static void write_fields(struct writer *writer, const struct fields *fields, enum section section) {
  for (size_t i = 0; fields && i < fields->count; i++) {
    write_bytes(writer, fields->all[i].name, strlen(fields->all[i].name) + 1);
    write_bytes(writer, fields->all[i].value, strlen(fields->all[i].value) + 1);
  }
  end_section(writer, section);
}

static bool takes_key(const struct change_parts *parts, uint64_t key) {
  return !parts->filter || bits_have(parts->filter, shard_of_key(key, parts->shard_count));
}

static bool takes_record(const struct change_parts *parts, size_t index) {
  const struct records *records = parts->change->records;
  size_t stride = records->strides[0] ? records->strides[0] : sizeof(uint64_t);
  const uint64_t *key = (const void *)((const char *)records->columns[0] + index * stride);
  return takes_key(parts, *key);
}

/* Returns how many records it has written. */
static size_t write_column(struct writer *writer, const struct change_parts *parts, size_t column) {
  const struct records *records = parts->change->records;
  const struct record_layout *layout = &parts->source->layout;
  const char *next = records->columns[column];
  size_t size = column_size(&layout->columns[column]), stride = records->strides[column];
  bool is_ragged = column == layout_fixed_count(layout);
  if (records->count == 1 && !takes_record(parts, 0))
    return 0;
  if (records->count == 1 || (!parts->filter && !stride)) {
    write_bytes(writer, next, is_ragged ? records->values_size : records->count * size);
    return records->count;
  }
  size_t count = 0;
  for (size_t i = 0; i < records->count; i++) {
    size_t length = is_ragged ? ((const uint64_t *)records->columns[1])[i] * size : size;
    if (takes_record(parts, i)) {
      write_bytes(writer, next, length);
      count++;
    }
    next += stride ? stride : length;
  }
  return count;
}

size_t change_encode(const struct change_parts *parts, char *out) {
  const struct source *source = parts->source;
  const struct source_change *change = parts->change;
  struct writer writer = {.out = out, .used = sizeof(struct change_head)};
  end_section(&writer, SECTION_COUNT);
  write_bytes(&writer, source->name, strlen(source->name) + 1);
  end_section(&writer, SECTION_NAME);
  write_fields(&writer, parts->declares ? &source->declaration : NULL, SECTION_DECLARATION);
  write_fields(&writer, change->state, SECTION_STATE);
  write_bytes(&writer, change->extra, change->extra_size);
  end_section(&writer, SECTION_EXTRA);
  write_bytes(&writer, parts->bits, parts->id.sequence ? bits_size(parts->shard_count) : 0);
  end_section(&writer, SECTION_BITS);
  for (size_t i = 0; i < change->removed_count; i++)
    if (takes_key(parts, change->removed_keys[i]))
      write_bytes(&writer, &change->removed_keys[i], sizeof(uint64_t));
  end_section(&writer, SECTION_REMOVED);
  struct change_head *head = &writer.head;
  for (size_t column = 0; change->records && column < source->layout.count; column++) {
    head->count = write_column(&writer, parts, column);
    head->value_offset = change->records->value_offset;
    end_section(&writer, SECTION_COLUMNS + column);
  }
  head->kind = source->kind;
  head->app = source->app;
  head->client = parts->id.client;
  head->sequence = parts->id.sequence;
  head->settled = parts->id.settled;
  if (out)
    memcpy(out, head, sizeof *head);
  bool says_anything = head->count || head->sizes[SECTION_REMOVED] || change->state ||
                       change->extra_size || parts->id.sequence;
  return says_anything ? writer.used : 0;
}

bool change_decode(const void *bytes, size_t size, uint32_t shard_count,
                   struct change_message *message) {
  const struct change_head *head = bytes;
  const char *sections[SECTION_COUNT];
  size_t used = round_up(sizeof *head, CACHE_LINE);
  for (size_t section = 0; section < SECTION_COUNT; section++) {
    if (used > size || head->sizes[section] > size - used)
      return false;
    sections[section] = (const char *)bytes + used;
    used += round_up(head->sizes[section], CACHE_LINE);
  }
  *message =
      (struct change_message){.kind = (enum source_kind)head->kind,
                              .app = head->app,
                              .name = sections[SECTION_NAME],
                              .declaration = sections[SECTION_DECLARATION],
                              .declaration_size = head->sizes[SECTION_DECLARATION],
                              .state = sections[SECTION_STATE],
                              .state_size = head->sizes[SECTION_STATE],
                              .extra = sections[SECTION_EXTRA],
                              .extra_size = head->sizes[SECTION_EXTRA],
                              .records = {.count = head->count, .value_offset = head->value_offset},
                              .removed_keys = (const void *)sections[SECTION_REMOVED],
                              .removed_count = head->sizes[SECTION_REMOVED] / sizeof(uint64_t),
                              .id = {head->client, head->sequence, head->settled, false},
                              .bits = (const void *)sections[SECTION_BITS]};
  for (size_t column = 0; column < MAX_COLUMNS; column++)
    message->records.columns[column] = sections[SECTION_COLUMNS + column];
  size_t name_size = head->sizes[SECTION_NAME];
  return name_size && name_size <= SOURCE_NAME_CAPACITY && !message->name[name_size - 1] &&
         head->count <= size &&
         head->sizes[SECTION_BITS] == (head->sequence ? bits_size(shard_count) : 0);
}

bool change_fit(const void *bytes, const struct source *source, struct records *records) {
  const struct change_head *head = bytes;
  const struct record_layout *layout = &source->layout;
  const uint64_t *sizes = head->sizes + SECTION_COLUMNS;
  for (size_t column = 0; column < layout_fixed_count(layout); column++)
    if (sizes[column] != records->count * column_size(&layout->columns[column]))
      return false;
  if (layout->is_ragged)
    records->values_size = sizes[layout->count - 1];
  return true;
}

static bool read_text(const char **next, const char *end, char *text, size_t capacity) {
  size_t length = strnlen(*next, (size_t)(end - *next));
  if (length >= capacity || *next + length == end)
    return false;
  memcpy(text, *next, length + 1);
  *next += length + 1;
  return true;
}

bool change_read_fields(const char *text, size_t size, struct fields *fields) {
  const char *end = text + size;
  for (fields->count = 0; text < end && fields->count < MAX_FIELDS; fields->count++) {
    struct field *field = &fields->all[fields->count];
    if (!read_text(&text, end, field->name, sizeof field->name) ||
        !read_text(&text, end, field->value, sizeof field->value))
      return false;
  }
  return text == end;
}
