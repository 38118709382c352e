#include "snapshot/format/folder.h"

#include "base/clock.h"
#include "base/text.h"
#include "snapshot/format/checksum.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* It exists only during a save. NFS locks files for all hosts, but folders only for one. */
#define LOCK_NAME ".pslite-lock"

#define NAME_CHECK_DIGITS 8

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

/* One slash is enough, because Python's pathlib turns "s3://bucket" into "s3:/bucket". */
static bool is_url(const char *path) {
  size_t length = strspn(path, LETTERS "0123456789+-.");
  return strspn(path, LETTERS) && strncmp(path + length, ":/", 2) == 0;
}

pslite_status folder_resolve(const char *given, char path[PATH_MAX], struct error *error) {
  if (!given || !*given)
    return FAIL(error, PSLITE_INVALID, "the snapshot's path is empty");
  if (is_url(given))
    return FAIL(error, PSLITE_INVALID,
                "%s is a URL, but a snapshot must be a folder of a file system.\n"
                "  Give the path of a folder, and copy the snapshot to or from other storage "
                "yourself. If a folder has this name, put ./ before it",
                text_quote(given).text);
  char directory[PATH_MAX] = "";
  const char *start = directory, *separator = "";
  if (given[0] == '~' && (!given[1] || given[1] == '/')) {
    start = getenv("HOME");
    if (!start || *start != '/')
      return FAIL(error, PSLITE_INVALID, "the path begins with ~, but HOME names no folder");
    given++;
  } else if (given[0] != '/') {
    if (!getcwd(directory, sizeof directory))
      return FAIL_ERRNO(error, errno, "could not find the working directory");
    separator = directory[1] ? "/" : "";
  }
  if (snprintf(path, PATH_MAX, "%s%s%s", start, separator, given) >= PATH_MAX)
    return FAIL(error, PSLITE_INVALID, "the snapshot's path is longer than %d bytes", PATH_MAX - 1);
  return PSLITE_OK;
}

/* Some file systems can't sync a folder, and say so with EINVAL. */
static bool sync_folder(int fd) {
  return fsync(fd) == 0 || errno == EINVAL;
}

static bool sync_parent(const char *path) {
  char parent[PATH_MAX + 4];
  (void)snprintf(parent, sizeof parent, "%s/..", path);
  int fd = open(parent, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  bool is_synced = fd < 0 ? errno == EACCES : sync_folder(fd);
  int number = errno;
  if (fd >= 0)
    close(fd);
  errno = number;
  return is_synced;
}

static pslite_status make_folders(const char *path, struct error *error) {
  char start[PATH_MAX];
  for (size_t size = 0; path[size];) {
    size += 1 + strcspn(path + size + 1, "/");
    (void)snprintf(start, sizeof start, "%.*s", (int)size, path);
    if (access(start, F_OK) != 0 &&
        (mkdir(start, 0777) == 0 ? !sync_parent(start) : errno != EEXIST))
      return FAIL_ERRNO(error, errno, "could not create the folder %s", text_quote(start).text);
  }
  return PSLITE_OK;
}

/* A save removes the lock's file when it ends. Locking a file that has been removed proves nothing,
 * so that is tried again. A file system without locks is used without them. */
static pslite_status lock_out_saves(struct folder *folder, struct error *error) {
  for (int tries = 0; tries < 8; tries++) {
    int fd = openat(folder->fd, LOCK_NAME, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (fd < 0)
      return FAIL_ERRNO(error, errno, "could not write to the folder %s",
                        text_quote(folder->path).text);
    struct stat locked, named;
    if ((flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) && fstat(fd, &locked) == 0 &&
        fstatat(folder->fd, LOCK_NAME, &named, 0) == 0 && locked.st_ino == named.st_ino) {
      folder->lock_fd = fd;
      return PSLITE_OK;
    }
    close(fd);
  }
  return FAIL(error, PSLITE_INVALID,
              "another job is saving to %s. Wait until it has finished, or use another folder",
              text_quote(folder->path).text);
}

/* A save has the exclusive lock only for a moment, so a longer one is another program's. */
static void lock_as_reader(int fd) {
  for (int tries = 0; tries < 200 && flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
       tries++)
    nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
}

pslite_status folder_open(struct folder *folder, const char *path, enum folder_use use,
                          struct error *error) {
  pslite_status status = use == FOLDER_COMMIT ? make_folders(path, error) : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (fd < 0) {
    bool is_missing = use == FOLDER_READ && (errno == ENOENT || errno == ENOTDIR);
    error_set_errno(error, errno, "could not open the folder %s", text_quote(path).text);
    return is_missing ? PSLITE_BAD_SNAPSHOT : PSLITE_SYSTEM;
  }
  *folder = (struct folder){path, fd, -1};
  if (use == FOLDER_READ)
    lock_as_reader(fd);
  if (use == FOLDER_COMMIT && (status = lock_out_saves(folder, error)) != PSLITE_OK)
    folder_close(folder);
  return status;
}

/* Closing alone would leave the locks with a child that was forked meanwhile. */
void folder_close(struct folder *folder) {
  if (!folder->path)
    return;
  if (folder->lock_fd >= 0) {
    (void)unlinkat(folder->fd, LOCK_NAME, 0);
    (void)flock(folder->lock_fd, LOCK_UN);
    close(folder->lock_fd);
  }
  (void)flock(folder->fd, LOCK_UN);
  close(folder->fd);
  folder->path = NULL;
}

bool folder_has_reader(const struct folder *folder) {
  bool has_reader = flock(folder->fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK &&
                    flock(folder->fd, LOCK_SH | LOCK_NB) == 0;
  (void)flock(folder->fd, LOCK_UN);
  return has_reader;
}

pslite_status folder_sync(const struct folder *folder, struct error *error) {
  return sync_folder(folder->fd) ? PSLITE_OK
                                 : FAIL_ERRNO(error, errno, "could not sync the folder %s",
                                              text_quote(folder->path).text);
}

/* ---- Names ---- */

static void end_name(struct file_name *name, bool is_temporary) {
  text_append(name->text, sizeof name->text, "%0*" PRIx32 "%s", NAME_CHECK_DIGITS,
              (uint32_t)checksum_of(name->text, strlen(name->text)),
              is_temporary ? ".tmp" : ".safetensors");
}

struct file_name own_file_name(const char *stem, uint64_t id, bool is_temporary) {
  struct file_name name;
  (void)snprintf(name.text, sizeof name.text, "%.80s-%016" PRIx64, stem, id);
  for (char *letter = name.text; *letter; letter++)
    if ((text_lower(*letter) < 'a' || text_lower(*letter) > 'z') &&
        (*letter < '0' || *letter > '9') && *letter != '-')
      *letter = '_';
  end_name(&name, is_temporary);
  return name;
}

bool is_own_file_name(const char *name) {
  const char *suffix = strchr(name, '.');
  if (!suffix || suffix - name <= NAME_CHECK_DIGITS)
    return false;
  struct file_name own;
  (void)snprintf(own.text, sizeof own.text, "%.*s", (int)(suffix - name - NAME_CHECK_DIGITS), name);
  end_name(&own, strcmp(suffix, ".tmp") == 0);
  return strcmp(name, own.text) == 0;
}

/* ---- Files ---- */

static pslite_status open_in(struct file *file, const struct folder *folder, const char *name,
                             int flags, struct error *error) {
  *file = (struct file){.folder = folder};
  (void)snprintf(file->name, sizeof file->name, "%s", name);
  file->fd = openat(folder->fd, name, flags | O_CLOEXEC, 0666);
  if (file->fd >= 0)
    return PSLITE_OK;
  bool is_missing = errno == ENOENT && !(flags & O_CREAT);
  if (is_missing)
    (void)file_refuse(file, error, "is missing");
  else
    (void)file_fail(file, flags & O_CREAT ? "create" : "open", error);
  file->folder = NULL;
  return is_missing ? PSLITE_BAD_SNAPSHOT : PSLITE_SYSTEM;
}

pslite_status file_create(struct file *file, const struct folder *folder, const char *name,
                          struct error *error) {
  return open_in(file, folder, name, O_RDWR | O_CREAT | O_EXCL, error);
}

/* Without O_NONBLOCK, opening a named pipe would wait for a writer. */
pslite_status file_open(struct file *file, const struct folder *folder, const char *name,
                        struct error *error) {
  pslite_status status = open_in(file, folder, name, O_RDONLY | O_NONBLOCK | O_NOCTTY, error);
  if (status != PSLITE_OK)
    return status;
  struct stat facts;
  if (fstat(file->fd, &facts) != 0 || fcntl(file->fd, F_SETFL, 0) != 0)
    status = file_fail(file, "open", error);
  else if (!S_ISREG(facts.st_mode))
    status = file_refuse(file, error, "is not a regular file");
  else
    file->size = (uint64_t)facts.st_size;
  if (status != PSLITE_OK)
    file_close(file);
  return status;
}

bool file_exists(const struct folder *folder, const char *name) {
  struct stat facts;
  return fstatat(folder->fd, name, &facts, AT_SYMLINK_NOFOLLOW) == 0 || errno != ENOENT;
}

pslite_status file_read(const struct file *file, void *bytes, size_t size, uint64_t offset,
                        struct error *error) {
  for (size_t done = 0; done < size;) {
    ssize_t count = pread(file->fd, (char *)bytes + done, size - done, (off_t)(offset + done));
    if (count == 0)
      return file_refuse(file, error, "is truncated");
    if (count < 0 && errno != EINTR)
      return file_fail(file, "read", error);
    done += count > 0 ? (size_t)count : 0;
  }
  return PSLITE_OK;
}

pslite_status file_write(const struct file *file, const void *bytes, size_t size, uint64_t offset,
                         struct error *error) {
  for (size_t done = 0; done < size;) {
    ssize_t count =
        pwrite(file->fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
    if (count == 0)
      errno = ENOSPC;
    if (count <= 0 && errno != EINTR)
      return file_fail(file, "write", error);
    done += count > 0 ? (size_t)count : 0;
  }
  return PSLITE_OK;
}

pslite_status file_sync_and_close(struct file *file, struct error *error) {
  pslite_status status = fsync(file->fd) == 0 ? PSLITE_OK : file_fail(file, "write", error);
  if (close(file->fd) != 0 && errno != EINTR && status == PSLITE_OK)
    status = file_fail(file, "write", error);
  file->folder = NULL;
  return status;
}

void file_close(struct file *file) {
  if (file->folder)
    close(file->fd);
  file->folder = NULL;
}

pslite_status file_fail(const struct file *file, const char *verb, struct error *error) {
  int number = errno;
  error_set_errno(error, number, "could not %s %s in %s", verb, text_quote(file->name).text,
                  text_quote(file->folder->path).text);
  if (number == ENOSPC || number == EDQUOT)
    error_set(error, "%s.\n  A folder needs room for the old snapshot and the new one at once",
              error->text);
  return PSLITE_SYSTEM;
}

pslite_status file_refuse(const struct file *file, struct error *error, const char *format, ...) {
  char raw[1024], fault[sizeof raw];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(raw, sizeof raw, format, arguments);
  va_end(arguments);
  text_escape(fault, sizeof fault, raw, strlen(raw));
  return FAIL(error, PSLITE_BAD_SNAPSHOT, "%s in %s %s", text_quote(file->name).text,
              text_quote(file->folder->path).text, fault);
}
