/* Kills a tree of processes, even those that moved to other groups or sessions. A subreaper
 * inherits the children of each child that it kills, so killing only its own children, repeatedly,
 * reaches them all. This is safe because the kernel does not reuse a child's id before the child is
 * reaped. */
#include "run/run.h"

#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define BATCH 1024

static bool is_child(pid_t pid) {
  siginfo_t info;
  return pid > 0 && waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static size_t kill_children(pid_t spared_session, pid_t killed[BATCH]) {
  DIR *processes = opendir("/proc");
  if (!processes) {
    print_system_error("look in /proc for processes that the job has left");
    return 0;
  }
  size_t count = 0;
  for (struct dirent *entry; count < BATCH && (entry = readdir(processes));) {
    pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
    if (is_child(pid) && getsid(pid) != spared_session && kill(pid, SIGKILL) == 0)
      killed[count++] = pid;
  }
  closedir(processes);
  return count;
}

void descendants_kill(pid_t spared_session) {
  pid_t killed[BATCH];
  for (size_t count; (count = kill_children(spared_session, killed)) > 0;)
    for (size_t i = 0; i < count; i++)
      (void)TEMP_FAILURE_RETRY(waitpid(killed[i], NULL, 0));
}
