/* Runs one step of the check of two hosts in a child process, and collects what it prints. */
#include "doctor/two_hosts.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOTE_ROOM 256 /* at the end of the text, for how the child ended */
#define CHECK_MILLISECONDS 20

/* Returns 0 or an errno. */
static int spawn(const struct two_hosts *options, int output, pid_t *child) {
  char port[32], timeout[32];
  (void)snprintf(port, sizeof port, "--port=%ld", options->port);
  (void)snprintf(timeout, sizeof timeout, "--timeout=%ld", options->timeout);
  const char *role = options->listens ? "--listen" : "--connect";
  const char *words[11] = {"pslite", "doctor", role,           options->address,
                           port,     timeout,  "--child-step", options->step};
  size_t count = 8;
  if (options->has_gpu)
    words[count++] = "--child-has-gpu";
  if (options->has_rail)
    words[count] = "--child-has-rail";
  posix_spawn_file_actions_t actions;
  int number = posix_spawn_file_actions_init(&actions);
  if (number)
    return number;
  for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO && !number; fd++)
    number = posix_spawn_file_actions_adddup2(&actions, output, fd);
  if (!number)
    number = posix_spawn(child, "/proc/self/exe", &actions, NULL, (char **)words, environ);
  posix_spawn_file_actions_destroy(&actions);
  return number;
}

/* Returns false if the child fell silent without closing its output. */
static bool read_output(int fd, long patience, char *text) {
  for (size_t size = 0;;) {
    char bytes[4096];
    if (poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, (int)patience * 1000) == 0)
      return false;
    ssize_t count = read(fd, bytes, sizeof bytes);
    if (count <= 0)
      return true;
    for (ssize_t i = 0; i < count && size < STEP_TEXT_CAPACITY - NOTE_ROOM; i++)
      text[size++] = bytes[i];
  }
}

/* Returns false if the child has not ended within `seconds`. */
static bool reap(pid_t child, long seconds, int *status) {
  for (long waited = 0; waited < seconds * 1000; waited += CHECK_MILLISECONDS) {
    if (waitpid(child, status, WNOHANG) == child)
      return true;
    poll(NULL, 0, CHECK_MILLISECONDS);
  }
  return false;
}

static void follow(pid_t child, int output, long patience, struct step_result *result) {
  int status = 0;
  bool has_ended = read_output(output, patience, result->text) && reap(child, patience, &status);
  char *end = result->text + strlen(result->text);
  if (!has_ended) {
    kill(child, SIGKILL);
    reap(child, 1, &status); /* a process that is stuck in a driver may never end */
    (void)snprintf(end, NOTE_ROOM, "FAILED: this step did nothing for %ld s, and was killed\n",
                   patience);
  } else if (WIFSIGNALED(status)) {
    (void)snprintf(end, NOTE_ROOM, "FAILED: this step died of signal %d (%s)\n", WTERMSIG(status),
                   strsignal(WTERMSIG(status)));
  }
  result->has_passed = (char)(has_ended && status == 0);
}

void step_run(const struct two_hosts *options, struct step_result *result) {
  memset(result, 0, sizeof *result);
  int ends[2];
  pid_t child = 0;
  int number = pipe2(ends, O_CLOEXEC) == 0 ? 0 : errno;
  if (!number) {
    number = spawn(options, ends[1], &child);
    close(ends[1]);
    if (!number)
      follow(child, ends[0], 2 * options->timeout, result);
    close(ends[0]);
  }
  if (number)
    (void)snprintf(result->text, NOTE_ROOM, "FAILED: cannot start a process: %s\n",
                   strerror(number));
}
