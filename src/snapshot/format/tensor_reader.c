#include "snapshot/format/tensor_reader.h"

#include "snapshot/format/checksum.h"

#include <fcntl.h>
#include <inttypes.h>

/* safetensors allows 100 MB, but a snapshot's files have only a few tensors. */
#define MAX_HEADER_SIZE MIB

struct tensor_input {
  size_t row_size;
  uint64_t next, end; /* offsets in the file */
  char *buffer;
  size_t capacity;
};

struct reader {
  struct file file;
  const struct file_entry *entry;
  const struct record_layout *layout;
  const struct record_visitor *visitor;
  char *header;
  size_t header_size;
  struct tensor_input tensors[MAX_COLUMNS];
  struct file_checksum *checksum;
  size_t unreported; /* bytes that have been read since the visitor's last piece */
};

static pslite_status open_whole(struct file *file, const struct folder *folder,
                                const struct file_entry *entry, struct error *error) {
  pslite_status status = file_open(file, folder, entry->name, error);
  if (status != PSLITE_OK || file->size == entry->size)
    return status;
  return file_refuse(file, error, "is %s: it has %" PRIu64 " bytes, but the manifest says %" PRIu64,
                     file->size < entry->size ? "truncated" : "damaged", file->size, entry->size);
}

pslite_status tensor_file_find(const struct folder *folder, const struct file_entry *entry,
                               struct error *error) {
  struct file file;
  pslite_status status = open_whole(&file, folder, entry, error);
  file_close(&file);
  return status;
}

static bool locate_tensor(struct reader *reader, const json_t *header, size_t index) {
  const struct column *column = &reader->layout->columns[index];
  const char *dtype;
  json_t *shape;
  json_int_t start, end, rows, width = 0;
  if (json_unpack(json_object_get(header, column->name), "{ss so s[II!]}", "dtype", &dtype, "shape",
                  &shape, "data_offsets", &start, &end) != 0 ||
      json_unpack(shape, column->width ? "[II!]" : "[I!]", &rows, &width) != 0 || start < 0 ||
      end < start || (uint64_t)end > reader->file.size - reader->header_size)
    return false;
  size_t row_size = column_size(column), size = (size_t)(end - start);
  reader->tensors[index] = (struct tensor_input){.row_size = row_size,
                                                 .next = reader->header_size + (uint64_t)start,
                                                 .end = reader->header_size + (uint64_t)end};
  return strcmp(dtype, column->dtype) == 0 && (size_t)width == column->width &&
         size % row_size == 0 && size / row_size == (uint64_t)rows &&
         (index >= layout_fixed_count(reader->layout) || (uint64_t)rows == reader->entry->count);
}

/* Whether the tensors fill the file without overlapping, so that the checksum covers every byte. */
static bool tensors_fill_file(const struct reader *reader) {
  uint64_t size = reader->header_size;
  for (size_t i = 0; i < reader->layout->count; i++) {
    const struct tensor_input *tensor = &reader->tensors[i];
    size += tensor->end - tensor->next;
    for (const struct tensor_input *other = reader->tensors; other < tensor; other++)
      if (max_size(tensor->next, other->next) < min_size(tensor->end, other->end))
        return false;
  }
  return size == reader->file.size;
}

static pslite_status read_header(struct reader *reader, struct error *error) {
  const struct file *file = &reader->file;
  uint64_t length;
  pslite_status status = file_read(file, &length, sizeof length, 0, error);
  if (status != PSLITE_OK)
    return status;
  if (length > MAX_HEADER_SIZE || length + sizeof length > file->size)
    return file_refuse(file, error, "is damaged: the length of its header is wrong");
  reader->header_size = length + sizeof length;
  reader->header = malloc(reader->header_size);
  if (!reader->header)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the header of a file");
  status = file_read(file, reader->header, reader->header_size, 0, error);
  if (status != PSLITE_OK)
    return status;
  reader->unreported = reader->header_size;
  json_t *header = json_loadb(reader->header + sizeof length, length, JSON_REJECT_DUPLICATES, NULL);
  bool matches = header != NULL;
  for (size_t i = 0; matches && i < reader->layout->count; i++)
    matches = locate_tensor(reader, header, i);
  json_decref(header);
  if (!matches || !tensors_fill_file(reader))
    return file_refuse(file, error, "is damaged: its header doesn't match the manifest");
  return PSLITE_OK;
}

/* Reads the next bytes of a tensor into its buffer. The tensor must have that many left. */
static pslite_status read_next(struct reader *reader, size_t column, size_t size,
                               struct error *error) {
  struct tensor_input *tensor = &reader->tensors[column];
  if (size > tensor->capacity || !tensor->buffer) {
    free(tensor->buffer);
    tensor->capacity = round_up(max_size(size, PIECE_SIZE), CACHE_LINE);
    tensor->buffer = aligned_alloc(CACHE_LINE, tensor->capacity); /* the kernel copies faster */
    if (!tensor->buffer)
      return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for a value of %zu bytes", size);
  }
  pslite_status status = file_read(&reader->file, tensor->buffer, size, tensor->next, error);
  if (status == PSLITE_OK)
    file_checksum_add(reader->checksum, column, tensor->buffer, size);
  tensor->next += size;
  reader->unreported += size;
  return status;
}

/* Hands over `records`, whose fixed columns start at record `first` of their buffers. */
static pslite_status visit(struct reader *reader, size_t first, struct records records,
                           struct error *error) {
  for (size_t i = 0; i < reader->layout->count; i++)
    records.columns[i] =
        reader->tensors[i].buffer +
        (i < layout_fixed_count(reader->layout) ? first * reader->tensors[i].row_size : 0);
  size_t read_size = reader->unreported;
  reader->unreported = 0;
  return reader->visitor->take(reader->visitor->context, &records, read_size, error);
}

static pslite_status refuse_lengths(const struct reader *reader, struct error *error) {
  return file_refuse(&reader->file, error, "is damaged: its lengths don't add up to its values");
}

/* Reads `size` bytes of values for some records. Only a single value can be too large for a piece.
 */
static pslite_status read_values(struct reader *reader, size_t first, size_t count, size_t size,
                                 struct error *error) {
  size_t column = reader->layout->count - 1, row_size = reader->tensors[column].row_size;
  size_t most = count == 1 && reader->visitor->splits_values
                    ? max_size(PIECE_SIZE / row_size, 1) * row_size
                    : SIZE_MAX;
  struct records part = {.count = count};
  pslite_status status;
  do {
    part.values_size = min_size(size - part.value_offset, most);
    status = read_next(reader, column, part.values_size, error);
    if (status == PSLITE_OK)
      status = visit(reader, first, part, error);
    part.value_offset += part.values_size;
  } while (status == PSLITE_OK && part.value_offset < size);
  return status;
}

static pslite_status read_ragged(struct reader *reader, size_t count, struct error *error) {
  const struct tensor_input *values = &reader->tensors[reader->layout->count - 1];
  const uint64_t *lengths = (const uint64_t *)(void *)reader->tensors[1].buffer;
  uint64_t piece_rows = PIECE_SIZE / values->row_size;
  pslite_status status = PSLITE_OK;
  for (size_t first = 0, end = 0; first < count && status == PSLITE_OK; first = end) {
    uint64_t rows = 0, left = (values->end - values->next) / values->row_size;
    do {
      if (lengths[end] > left - rows)
        return refuse_lengths(reader, error);
      rows += lengths[end++];
    } while (end < count && rows <= piece_rows && lengths[end] <= piece_rows - rows);
    status = read_values(reader, first, end - first, rows * values->row_size, error);
  }
  return status;
}

static pslite_status read_records(struct reader *reader, struct error *error) {
  const struct record_layout *layout = reader->layout;
  size_t record_size = 0;
  for (size_t i = 0; i < layout_fixed_count(layout); i++)
    record_size += reader->tensors[i].row_size;
  pslite_status status = PSLITE_OK;
  for (uint64_t left = reader->entry->count; left && status == PSLITE_OK;) {
    size_t count = min_size(left, max_size(PIECE_SIZE / max_size(record_size, 1), 1));
    for (size_t i = 0; i < layout_fixed_count(layout) && status == PSLITE_OK; i++)
      status = read_next(reader, i, count * reader->tensors[i].row_size, error);
    if (status == PSLITE_OK)
      status = layout->is_ragged ? read_ragged(reader, count, error)
                                 : visit(reader, 0, (struct records){.count = count}, error);
    left -= count;
  }
  const struct tensor_input *last = &reader->tensors[layout->count - 1];
  return status == PSLITE_OK && last->next != last->end ? refuse_lengths(reader, error) : status;
}

static pslite_status read_file(struct reader *reader, struct error *error) {
  (void)posix_fadvise(reader->file.fd, 0, 0, POSIX_FADV_SEQUENTIAL);
  reader->checksum = file_checksum_create(reader->layout->count);
  pslite_status status = reader->checksum ? read_header(reader, error)
                                          : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (status == PSLITE_OK)
    status = read_records(reader, error);
  if (status == PSLITE_OK && file_checksum_end(reader->checksum, reader->header,
                                               reader->header_size) != reader->entry->checksum)
    return file_refuse(&reader->file, error,
                       "is damaged: its checksum differs from the manifest's");
  return status;
}

pslite_status tensor_file_read(const struct folder *folder, const struct file_entry *entry,
                               const struct record_layout *layout,
                               const struct record_visitor *visitor, struct error *error) {
  struct reader reader = {.entry = entry, .layout = layout, .visitor = visitor};
  pslite_status status = open_whole(&reader.file, folder, entry, error);
  if (status == PSLITE_OK)
    status = read_file(&reader, error);
  for (size_t i = 0; i < layout->count; i++)
    free(reader.tensors[i].buffer);
  free(reader.checksum);
  free(reader.header);
  file_close(&reader.file);
  return status;
}
