/* Provides a job's default token. Each user has one, in a file that only that user can read. The
 * file lies in the home folder. If that cannot be written, it lies in a folder that all processes
 * of the host share. */
#include "config/table.h"

#include "base/error.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define FILE_NAME ".pslite-token"
#define TOKEN_BYTES 32
#define OTHERS_ACCESS (S_IRWXG | S_IRWXO)

struct candidate {
  char path[PATH_MAX];
  bool is_in_home;
  uid_t owner; /* this user, or for root the owner of the home folder */
};

/* Whether an error is temporary, so that it is no reason to use another file. */
static bool is_temporary_error(int number) {
  return number == EMFILE || number == ENFILE || number == ENOMEM || number == EIO ||
         number == ESTALE;
}

static bool find_home(struct candidate *candidate) {
  char room[4 * KIB];
  struct passwd entry, *found = NULL;
  const char *home = secure_getenv("HOME");
  if (!home || *home != '/')
    home = getpwuid_r(geteuid(), &entry, room, sizeof room, &found) == 0 && found ? found->pw_dir
                                                                                  : NULL;
  struct stat folder = {0};
  if (!home)
    return false;
  /* After a temporary error the folder is still used, so that opening the file reports the
   * error. */
  if (stat(home, &folder) != 0 && !is_temporary_error(errno))
    return false;
  *candidate =
      (struct candidate){.is_in_home = true, .owner = geteuid() ? geteuid() : folder.st_uid};
  text_append(candidate->path, sizeof candidate->path, "%s/" FILE_NAME, home);
  return true;
}

/* A write beyond RLIMIT_FSIZE would raise SIGXFSZ. */
static bool may_write(size_t size) {
  struct rlimit limit;
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur >= size;
}

/* Makes the file atomically. If several nodes make it at once, one of them wins. It makes no file
 * on a file system that has no permissions, since the token would not be secret there. */
static void make_file(const struct candidate *candidate) {
  uint8_t secret[TOKEN_BYTES];
  char line[2 * TOKEN_BYTES + 1], draft[PATH_MAX + 8] = "";
  text_append(draft, sizeof draft, "%s.XXXXXX", candidate->path);
  int descriptor = may_write(sizeof line) ? mkostemp(draft, O_CLOEXEC) : -1;
  if (descriptor < 0)
    return;
  randombytes_buf(secret, sizeof secret);
  sodium_bin2hex(line, sizeof line, secret, sizeof secret);
  line[sizeof line - 1] = '\n';
  struct stat file;
  bool is_whole =
      (candidate->owner == geteuid() || fchown(descriptor, candidate->owner, (gid_t)-1) == 0) &&
      fstat(descriptor, &file) == 0 && !(file.st_mode & OTHERS_ACCESS) &&
      write(descriptor, line, sizeof line) == sizeof line && fsync(descriptor) == 0;
  /* Some file systems have no hard links. */
  if (close(descriptor) == 0 && is_whole && link(draft, candidate->path) != 0 && errno != EEXIST)
    (void)renameat2(AT_FDCWD, draft, AT_FDCWD, candidate->path, RENAME_NOREPLACE);
  (void)unlink(draft);
  sodium_memzero(secret, sizeof secret);
  sodium_memzero(line, sizeof line);
}

static int open_file(const struct candidate *candidate) {
  return open(candidate->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY |
                                   (candidate->is_in_home ? 0 : O_NOFOLLOW));
}

static pslite_status take_token(struct settings *settings, int descriptor, const char *path,
                                struct error *error) {
  char name[2 * sizeof(struct quoted_text)] = "";
  text_append(name, sizeof name, "this user's token is in %s", text_quote(path).text);
  struct setting_value value = {0};
  bool is_read = token_read(descriptor, name, &value, error) == PSLITE_OK;
  bool fits = is_read && setting_parse(&setting_table[INDEX_OF(token)], value.text, settings);
  explicit_bzero(&value, sizeof value);
  if (is_read && !fits)
    error_set(error,
              "%s, which is too long or has control characters. Delete it to have a new one made",
              name);
  text_escape(settings->token_file, sizeof settings->token_file, path, strlen(path));
  return fits ? PSLITE_OK : PSLITE_BAD_SETTING;
}

/* Skips a candidate, with a warning if its file exists. Other nodes may be using that file, and
 * would then refuse this node. */
static pslite_status skip_candidate(const struct candidate *candidate, struct log *log,
                                    const char *reason) {
  struct stat file;
  if (lstat(candidate->path, &file) == 0)
    log_write(log, PSLITE_LOG_WARNING, "the token in %s is not used: %s",
              text_quote(candidate->path).text, reason);
  return PSLITE_UNAVAILABLE;
}

/* Returns PSLITE_UNAVAILABLE, with no message, if the token cannot be kept in that file. */
static pslite_status try_candidate(struct settings *settings, const struct candidate *candidate,
                                   struct log *log, struct error *error) {
  int descriptor = open_file(candidate);
  if (descriptor < 0 && errno == ENOENT) {
    make_file(candidate);
    descriptor = open_file(candidate);
  }
  if (descriptor < 0)
    return is_temporary_error(errno)
               ? FAIL_ERRNO(error, errno, "could not open %s", text_quote(candidate->path).text)
               : skip_candidate(candidate, log, errno_text(errno).text);
  struct stat file;
  bool is_own = fstat(descriptor, &file) == 0 && S_ISREG(file.st_mode) &&
                (file.st_uid == geteuid() || file.st_uid == candidate->owner);
  if (is_own && !(file.st_mode & OTHERS_ACCESS))
    return take_token(settings, descriptor, candidate->path, error);
  close(descriptor);
  if (!is_own)
    return skip_candidate(candidate, log, "it belongs to another user, or is not a regular file");
  return FAIL(
      error, PSLITE_BAD_SETTING,
      "other users have access to %s, which holds the token that lets a node join this "
      "user's jobs.\n  Make it private with chmod 600, or delete it to have a new one made.",
      text_quote(candidate->path).text);
}

pslite_status settings_find_token(struct settings *settings, struct log *log, struct error *error) {
  static const char *const shared_folders[] = {"/tmp", "/dev/shm"};
  if (settings->token[0] || settings->allow_anyone)
    return PSLITE_OK;
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "could not initialise libsodium");
  struct candidate candidate;
  pslite_status status =
      find_home(&candidate) ? try_candidate(settings, &candidate, log, error) : PSLITE_UNAVAILABLE;
  for (size_t i = 0; i < COUNT_OF(shared_folders) && status == PSLITE_UNAVAILABLE; i++) {
    candidate = (struct candidate){.owner = geteuid()};
    text_append(candidate.path, sizeof candidate.path, "%s/" FILE_NAME "-%u", shared_folders[i],
                (unsigned)geteuid());
    status = try_candidate(settings, &candidate, log, error);
  }
  if (status != PSLITE_UNAVAILABLE)
    return status;
  return FAIL(error, PSLITE_BAD_SETTING,
              "this node has no token, and can make " FILE_NAME
              " neither in its home folder nor in "
              "/tmp or /dev/shm.\n  Give every node the same PSLITE_TOKEN or PSLITE_TOKEN_FILE.");
}
