/* Writes records to a safetensors file, with each column as one tensor. The columns grow side by
 * side. One thread at a time uses a writer, and the functions block. */
#ifndef PSLITE_SNAPSHOT_FORMAT_TENSOR_WRITER_H
#define PSLITE_SNAPSHOT_FORMAT_TENSOR_WRITER_H

#include "snapshot/format/manifest.h"

struct tensor_output {
  /* If the tensor's place is not known yet, it waits in this nameless file. */
  struct file spill;
  uint64_t start, size;
  uint64_t flushing; /* the disk has been asked to write this many of its bytes */
};

struct tensor_writer {
  const struct record_layout *layout;
  struct file file;
  struct tensor_output tensors[MAX_COLUMNS];
  struct file_checksum *checksum;
  struct file_entry entry;
};

/* `writer` is zeroed. `count` is the number of records, or UNKNOWN_COUNT. `stem` and `id` are for
 * own_file_name. Call tensor_writer_close after a failure too. */
pslite_status tensor_writer_open(struct tensor_writer *writer, const struct folder *folder,
                                 const char *stem, uint64_t id, const struct record_layout *layout,
                                 uint64_t count, struct error *error);

/* Asks the file system for room for about `size` bytes of records, which makes writing faster. */
void tensor_writer_reserve(const struct tensor_writer *writer, uint64_t size);

/* Appends bytes to a column. Keys come whole and aligned. */
pslite_status tensor_writer_append(struct tensor_writer *writer, size_t column, const void *bytes,
                                   size_t size, struct error *error);

/* Completes the file, makes it durable, and fills in `entry` except for its `server`. */
pslite_status tensor_writer_finish(struct tensor_writer *writer, struct error *error);

/* The file stays in the folder. A zeroed writer is allowed. */
void tensor_writer_close(struct tensor_writer *writer);

#endif
