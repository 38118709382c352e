/* Reads the records of one of a snapshot's safetensors files, a piece at a time, and verifies the
 * file against the manifest. It trusts nothing that the file says. */
#ifndef PSLITE_SNAPSHOT_FORMAT_TENSOR_READER_H
#define PSLITE_SNAPSHOT_FORMAT_TENSOR_READER_H

#include "snapshot/format/manifest.h"

struct record_visitor {
  /* Receives each piece, and may overwrite it. The file's checksum is compared only after the last
   * piece. `read_size` is how many more of the file's bytes have been read. A failure ends the
   * reading. */
  pslite_status (*take)(void *context, struct records *records, size_t read_size,
                        struct error *error);
  void *context;
  bool splits_values; /* a large value may come in parts */
};

/* Checks only that the file is there, with its size. */
pslite_status tensor_file_find(const struct folder *folder, const struct file_entry *entry,
                               struct error *error);

/* Blocks until the whole file has been read. */
pslite_status tensor_file_read(const struct folder *folder, const struct file_entry *entry,
                               const struct record_layout *layout,
                               const struct record_visitor *visitor, struct error *error);

#endif
