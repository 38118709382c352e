/* A snapshot's folder: opening and locking it, and naming, reading and writing the files in it. The
 * functions block. One thread uses a folder, except that any may create and open files. */
#ifndef PSLITE_SNAPSHOT_FORMAT_FOLDER_H
#define PSLITE_SNAPSHOT_FORMAT_FOLDER_H

#include "base/error.h"

#include <limits.h>

/* Makes a user's path absolute, from this process's working directory or home folder. It refuses a
 * URL. */
pslite_status folder_resolve(const char *given, char path[PATH_MAX], struct error *error);

enum folder_use {
  FOLDER_READ,  /* a save on this host removes no files until the folder is closed */
  FOLDER_WRITE, /* adds files to a save for which another server has the folder as FOLDER_COMMIT */
  FOLDER_COMMIT /* creates the folder, and keeps other saves out of it */
};

struct folder {
  const char *path; /* NULL unless the folder is open; not owned */
  int fd, lock_fd;
};

pslite_status folder_open(struct folder *folder, const char *path, enum folder_use use,
                          struct error *error);

/* Does nothing for a zeroed folder. */
void folder_close(struct folder *folder);

/* Whether a reader on this host has the folder open. */
bool folder_has_reader(const struct folder *folder);

/* Makes the folder's list of names durable. */
pslite_status folder_sync(const struct folder *folder, struct error *error);

struct file_name {
  char text[128];
};

/* Names a file of the save `id`. The name ends in a checksum of its beginning, by which later saves
 * tell pslite's files from all others, even from renamed copies. */
struct file_name own_file_name(const char *stem, uint64_t id, bool is_temporary);
bool is_own_file_name(const char *name);

/* A file in a folder. */
struct file {
  const struct folder *folder; /* NULL unless the file is open */
  char name[NAME_MAX + 1];
  int fd;
  uint64_t size; /* when it was opened */
};

pslite_status file_create(struct file *file, const struct folder *folder, const char *name,
                          struct error *error);
pslite_status file_open(struct file *file, const struct folder *folder, const char *name,
                        struct error *error);
bool file_exists(const struct folder *folder, const char *name);

pslite_status file_read(const struct file *file, void *bytes, size_t size, uint64_t offset,
                        struct error *error);
pslite_status file_write(const struct file *file, const void *bytes, size_t size, uint64_t offset,
                         struct error *error);

/* Makes what was written durable, and closes the file. */
pslite_status file_sync_and_close(struct file *file, struct error *error);

/* Does nothing unless the file is open. */
void file_close(struct file *file);

/* Returns PSLITE_SYSTEM, with a message that names the file and errno. */
pslite_status file_fail(const struct file *file, const char *verb, struct error *error);

/* Returns PSLITE_BAD_SNAPSHOT, with a message that begins with the file's name and folder. */
pslite_status file_refuse(const struct file *file, struct error *error, const char *format, ...)
    PRINTF_LIKE(3, 4);

#endif
