#include "snapshot/format/tensor_writer.h"

#include "cluster/shard_map.h"
#include "snapshot/format/checksum.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* The header is written last, into this much room, and is padded with spaces. */
#define HEADER_SIZE 4096

/* The disk is asked to write each step of a tensor at once, and the steps that lie further back
 * leave the page cache. A save then takes little memory, and its last fsync has little to do. */
#define FLUSH_STEP (4 * MIB)
#define FLUSH_LAG (4 * FLUSH_STEP)

static pslite_status open_spill(struct tensor_writer *writer, size_t column, const char *stem,
                                uint64_t id, struct error *error) {
  const struct folder *folder = writer->file.folder;
  char numbered[96];
  (void)snprintf(numbered, sizeof numbered, "%zu-%s", column, stem);
  struct file_name name = own_file_name(numbered, id, true);
  pslite_status status = file_create(&writer->tensors[column].spill, folder, name.text, error);
  if (status == PSLITE_OK)
    (void)unlinkat(folder->fd, name.text, 0);
  return status;
}

/* Without a count, only one tensor's place is known. It goes to the last column, which has the
 * values. */
pslite_status tensor_writer_open(struct tensor_writer *writer, const struct folder *folder,
                                 const char *stem, uint64_t id, const struct record_layout *layout,
                                 uint64_t count, struct error *error) {
  writer->layout = layout;
  writer->entry = (struct file_entry){.name = writer->file.name,
                                      .count = count,
                                      .lowest_key = UINT64_MAX,
                                      .lowest_hash = UINT32_MAX};
  writer->checksum = file_checksum_create(layout->count);
  if (!writer->checksum)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  pslite_status status =
      file_create(&writer->file, folder, own_file_name(stem, id, false).text, error);
  uint64_t start = HEADER_SIZE;
  for (size_t i = 0; i < layout->count && status == PSLITE_OK; i++) {
    writer->tensors[i].start = start;
    if (count != UNKNOWN_COUNT)
      start += count * column_size(&layout->columns[i]);
    else if (i + 1 < layout->count)
      status = open_spill(writer, i, stem, id, error);
  }
  return status;
}

static void note_keys(struct file_entry *entry, const uint64_t *keys, size_t count) {
  struct file_entry bounds = *entry;
  for (size_t i = 0; i < count; i++) {
    uint32_t hash = shard_hash(keys[i]);
    bounds.lowest_key = min_size(bounds.lowest_key, keys[i]);
    bounds.highest_key = max_size(bounds.highest_key, keys[i]);
    bounds.lowest_hash = (uint32_t)min_size(bounds.lowest_hash, hash);
    bounds.highest_hash = (uint32_t)max_size(bounds.highest_hash, hash);
  }
  *entry = bounds;
}

/* A failed write is reported only once, so an error that is seen here must not be ignored. The
 * others mean that the kernel or the file system lacks the call. */
static bool flush_range(int fd, uint64_t start, unsigned flags) {
  return sync_file_range(fd, (off_t)start, FLUSH_STEP, flags) == 0 || errno == ENOSYS ||
         errno == EINVAL || errno == ESPIPE || errno == EPERM || errno == EOPNOTSUPP;
}

static pslite_status flush(const struct file *file, struct tensor_output *tensor,
                           struct error *error) {
  uint64_t first = round_up(tensor->start, FLUSH_STEP);
  for (; first + tensor->flushing + FLUSH_STEP <= tensor->start + tensor->size;
       tensor->flushing += FLUSH_STEP) {
    uint64_t start = first + tensor->flushing;
    if (!flush_range(file->fd, start, SYNC_FILE_RANGE_WRITE))
      return file_fail(file, "write", error);
    if (tensor->flushing < FLUSH_LAG)
      continue;
    if (!flush_range(file->fd, start - FLUSH_LAG, SYNC_FILE_RANGE_WAIT_BEFORE))
      return file_fail(file, "write", error);
    (void)posix_fadvise(file->fd, (off_t)(start - FLUSH_LAG), FLUSH_STEP, POSIX_FADV_DONTNEED);
  }
  return PSLITE_OK;
}

static pslite_status write_next(const struct file *file, struct tensor_output *tensor,
                                const void *bytes, size_t size, struct error *error) {
  pslite_status status = file_write(file, bytes, size, tensor->start + tensor->size, error);
  tensor->size += size;
  return status == PSLITE_OK ? flush(file, tensor, error) : status;
}

pslite_status tensor_writer_append(struct tensor_writer *writer, size_t column, const void *bytes,
                                   size_t size, struct error *error) {
  struct tensor_output *tensor = &writer->tensors[column];
  if (column == 0)
    note_keys(&writer->entry, bytes, size / sizeof(uint64_t));
  file_checksum_add(writer->checksum, column, bytes, size);
  return write_next(tensor->spill.folder ? &tensor->spill : &writer->file, tensor, bytes, size,
                    error);
}

void tensor_writer_reserve(const struct tensor_writer *writer, uint64_t size) {
  (void)fallocate(writer->file.fd, 0, 0, (off_t)(HEADER_SIZE + size));
}

/* Copies a tensor from its own file to the end of the real one. */
static pslite_status append_spill(struct tensor_writer *writer, struct tensor_output *tensor,
                                  struct error *error) {
  char buffer[64 * KIB];
  struct tensor_output placed = {.start = writer->entry.size};
  pslite_status status = PSLITE_OK;
  while (status == PSLITE_OK && placed.size < tensor->size) {
    size_t size = min_size(tensor->size - placed.size, sizeof buffer);
    status = file_read(&tensor->spill, buffer, size, tensor->start + placed.size, error);
    if (status == PSLITE_OK)
      status = write_next(&writer->file, &placed, buffer, size, error);
  }
  if (status == PSLITE_OK)
    status = file_sync_and_close(&tensor->spill, error);
  tensor->start = placed.start;
  writer->entry.size += placed.size;
  return status;
}

static json_t *describe_tensor(const struct column *column, const struct tensor_output *tensor) {
  json_int_t rows = (json_int_t)(tensor->size / column_size(column));
  json_int_t start = (json_int_t)(tensor->start - HEADER_SIZE);
  return json_pack("{ss so s[II]}", "dtype", column->dtype, "shape",
                   json_pack(column->width ? "[II]" : "[I]", rows, (json_int_t)column->width),
                   "data_offsets", start, start + (json_int_t)tensor->size);
}

static pslite_status write_header(struct tensor_writer *writer, struct error *error) {
  char header[HEADER_SIZE];
  uint64_t length = sizeof header - sizeof length;
  memset(header, ' ', sizeof header);
  memcpy(header, &length, sizeof length);
  json_t *tensors = json_object();
  int failures = 0;
  for (size_t i = 0; i < writer->layout->count; i++)
    failures +=
        json_object_set_new(tensors, writer->layout->columns[i].name,
                            describe_tensor(&writer->layout->columns[i], &writer->tensors[i]));
  size_t size = failures ? 0 : json_dumpb(tensors, header + sizeof length, length, JSON_COMPACT);
  json_decref(tensors);
  if (!size || size > length)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the header of a file");
  writer->entry.checksum = file_checksum_end(writer->checksum, header, sizeof header);
  return file_write(&writer->file, header, sizeof header, 0, error);
}

pslite_status tensor_writer_finish(struct tensor_writer *writer, struct error *error) {
  const struct record_layout *layout = writer->layout;
  const struct tensor_output *last = &writer->tensors[layout->count - 1];
  struct file_entry *entry = &writer->entry;
  entry->size = last->start + last->size;
  if (entry->count == UNKNOWN_COUNT)
    entry->count = writer->tensors[0].size / sizeof(uint64_t);
  pslite_status status = PSLITE_OK;
  for (size_t i = 0; i < layout_fixed_count(layout) && status == PSLITE_OK; i++) {
    if (writer->tensors[i].size != entry->count * column_size(&layout->columns[i]))
      return FAIL(error, PSLITE_INVALID, "the export did not give the records that it announced");
    if (writer->tensors[i].spill.folder)
      status = append_spill(writer, &writer->tensors[i], error);
  }
  if (status == PSLITE_OK && ftruncate(writer->file.fd, (off_t)entry->size) != 0)
    status = file_fail(&writer->file, "write", error);
  if (status == PSLITE_OK)
    status = write_header(writer, error);
  return status == PSLITE_OK ? file_sync_and_close(&writer->file, error) : status;
}

void tensor_writer_close(struct tensor_writer *writer) {
  for (size_t i = 0; i < MAX_COLUMNS; i++)
    file_close(&writer->tensors[i].spill);
  file_close(&writer->file);
  free(writer->checksum);
  writer->checksum = NULL;
}
