/* Each descriptor is noted with its inode. If the number is later reused for another file, a child
 * sees a different inode and leaves the descriptor open. */
#include "base/forking.h"

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

struct identity {
  dev_t device;
  ino_t inode; /* 0 if the descriptor is not noted */
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock =
    PTHREAD_MUTEX_INITIALIZER; /* guards the next two; held across a fork */
static struct identity *noted; /* by descriptor */
static size_t capacity;

static struct identity identify(int descriptor) {
  struct stat file;
  return fstat(descriptor, &file) == 0 ? (struct identity){file.st_dev, file.st_ino}
                                       : (struct identity){0};
}

static void take_lock(void) {
  pthread_mutex_lock(&lock);
}

static void give_lock(void) {
  pthread_mutex_unlock(&lock);
}

static void close_in_child(void) {
  for (size_t descriptor = 0; descriptor < capacity; descriptor++) {
    struct identity then = noted[descriptor];
    struct identity now = then.inode ? identify((int)descriptor) : then;
    if (then.inode && now.inode == then.inode && now.device == then.device)
      close((int)descriptor);
    noted[descriptor].inode = 0;
  }
  give_lock();
}

static void watch_forks(void) {
  (void)pthread_atfork(take_lock, give_lock, close_in_child);
}

__attribute__((destructor)) static void free_noted(void) {
  take_lock();
  free(noted);
  noted = NULL;
  capacity = 0;
  give_lock();
}

static void begin(void) {
  pthread_once(&once, watch_forks);
  take_lock();
}

static bool note(int descriptor, struct identity identity) {
  size_t index = (size_t)descriptor;
  if (index >= capacity) {
    struct identity *larger = realloc(noted, (2 * index + 1) * sizeof *larger);
    if (!larger)
      return false;
    for (noted = larger; capacity <= 2 * index; capacity++)
      noted[capacity].inode = 0;
  }
  noted[index] = identity;
  return true;
}

/* Notes the descriptor that a call has just returned, and releases the lock. Preserves the call's
 * errno. */
static int end(int descriptor) {
  int number = errno;
  if (descriptor >= 0 && !note(descriptor, identify(descriptor))) {
    close(descriptor);
    descriptor = -1;
    number = ENOMEM;
  }
  give_lock();
  errno = number;
  return descriptor;
}

int forking_socket(int family, int type) {
  begin();
  return end(socket(family, type | SOCK_CLOEXEC, 0));
}

int forking_accept(int listener, struct sockaddr *address, socklen_t *size, int flags) {
  begin();
  return end(accept4(listener, address, size, flags | SOCK_CLOEXEC));
}

void forking_note(int descriptor) {
  begin();
  if (descriptor >= 0)
    (void)note(descriptor, identify(descriptor));
  give_lock();
}

void forking_note_copy(int number, int socket) {
  begin();
  struct identity identity = identify(number);
  if (identity.inode == identify(socket).inode)
    (void)note(number, identity);
  give_lock();
}

void forking_forget(int descriptor) {
  begin();
  if ((size_t)descriptor < capacity)
    noted[descriptor].inode = 0;
  give_lock();
}

bool forking_copies_pinned_pages(void) {
  struct utsname names;
  if (uname(&names) != 0)
    return false;
  char *rest = NULL;
  long major = strtol(names.release, &rest, 10);
  return major > 5 || (major == 5 && rest[0] == '.' && strtol(rest + 1, NULL, 10) >= 12);
}
