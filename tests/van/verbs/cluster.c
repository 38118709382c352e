/* Starting, confining and judging the processes of a job. */
#include "van/verbs/cluster.h"

#include "base/text.h"
#include "net/local.h"
#include "pslite/examine.h"

#include <dirent.h>
#include <limits.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define HANG_SECONDS 400
#define FORECAST_CAPACITY (32 * KIB)

static void require(bool holds, const char *what) {
  if (!holds) {
    perror(what);
    exit(1);
  }
}

size_t cluster_kernel_pinned(void) {
  FILE *status = fopen("/proc/self/status", "re");
  require(status, "/proc/self/status");
  char line[256];
  size_t pinned = SIZE_MAX;
  while (fgets(line, sizeof line, status))
    if (strncmp(line, "VmPin:", 6) == 0)
      pinned = strtoull(line + 6, NULL, 10) * KIB;
  fclose(status);
  return pinned;
}

/* Leaves out those of RDMA devices, of which librdmacm keeps some; the mock counts ours. */
static int count_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  require(folder, "/proc/self/fd");
  int count = 0;
  for (struct dirent *entry; (entry = readdir(folder));) {
    char target[PATH_MAX] = "";
    count += readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 &&
             !strstr(target, "infiniband");
  }
  closedir(folder);
  return count;
}

static void confine(rlim_t memlock) {
  struct rlimit limit = {memlock, memlock};
  require(setrlimit(RLIMIT_MEMLOCK, &limit) == 0, "this test needs `ulimit -Hl unlimited`");
  struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
  struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3];
  require(syscall(SYS_capget, &header, sets) == 0, "capget");
  sets[0].effective &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  sets[0].permitted &= ~CAP_TO_MASK(CAP_IPC_LOCK);
  require(syscall(SYS_capset, &header, sets) == 0, "capset");
}

static void become_child(const struct cluster_plan *plan) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(HANG_SECONDS);
  for (int number = 1; number < SIGRTMIN; number++) {
    struct sigaction action;
    /* cmocka's handlers would jump back into the parent's test. */
    if (sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_IGN &&
        !(action.sa_flags & SA_SIGINFO))
      signal(number, SIG_DFL);
  }
  confine(plan->memlock);
}

static void be_node(const struct cluster *cluster, struct node_report *report) {
  const struct cluster_plan *plan = &cluster->plan;
  become_child(plan);
  if (!plan->device_roles || (plan->device_roles & report->roles))
    mock_options = plan->device;
  int descriptors = count_descriptors();
  cluster_run_node(cluster, report);
  for (enum call call = 0; call < CALL_COUNT; call++)
    report->calls[call] = mock_count(call);
  report->leaked_objects = mock_live_objects();
  report->leaked_descriptors = count_descriptors() - descriptors;
  report->leaked_pinned = cluster_kernel_pinned();
  /* `exit` has LeakSanitizer look, which is slow: only where the van ran. */
  if (report->roles == PSLITE_SCHEDULER)
    _exit(0);
  exit(0);
}

static void add_nodes(struct cluster *cluster, unsigned roles, int count) {
  for (int i = 0; i < count; i++) {
    struct node_report *report = &cluster->nodes[cluster->node_count++];
    report->roles = roles;
    fflush(NULL);
    pid_t process = fork();
    require(process >= 0, "fork");
    if (process == 0)
      be_node(cluster, report);
    report->process = process;
  }
}

struct cluster *cluster_start(const struct cluster_plan *plan) {
  struct cluster *cluster =
      mmap(NULL, sizeof *cluster, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(cluster != MAP_FAILED, "mmap");
  cluster->plan = *plan;
  require(net_hold_port("127.0.0.1", &cluster->port, &cluster->port_holder) == 0,
          "finding a free port");
  add_nodes(cluster, PSLITE_SCHEDULER, 1);
  add_nodes(cluster, PSLITE_SERVER, plan->servers);
  add_nodes(cluster, PSLITE_WORKER, plan->workers);
  add_nodes(cluster, PSLITE_SERVER | PSLITE_WORKER, plan->joints);
  return cluster;
}

static void keep_fact(void *text, const pslite_fact *fact) {
  if (fact->kind <= PSLITE_FACT_ITEM)
    text_append(text, FORECAST_CAPACITY, "\n%s:", fact->name);
  else if (fact->kind == PSLITE_FACT_TEXT)
    text_append(text, FORECAST_CAPACITY, " %s=%s", fact->name, fact->text ? fact->text : "");
  else
    text_append(text, FORECAST_CAPACITY, " %s=%.0f", fact->name, fact->number);
}

static void be_doctor(const struct cluster_plan *plan, char *text) {
  become_child(plan);
  mock_options = plan->device;
  char made[3][64];
  snprintf(made[0], sizeof made[0], "DMLC_NUM_SERVER=%d", plan->servers + plan->joints);
  snprintf(made[1], sizeof made[1], "DMLC_NUM_WORKER=%d", plan->workers + plan->joints);
  snprintf(made[2], sizeof made[2], "PSLITE_VAN=%s", plan->vans ? plan->vans : "rdma");
  const char *settings[] = {made[0], made[1], made[2], plan->joints ? "DMLC_ROLE=joint" : NULL,
                            NULL};
  pslite_examine(&(pslite_options){.struct_size = sizeof(pslite_options), .settings = settings},
                 keep_fact, text);
  exit(mock_live_objects() || cluster_kernel_pinned());
}

const char *cluster_forecast(const struct cluster_plan *plan) {
  static char *text;
  if (!text)
    text = mmap(NULL, FORECAST_CAPACITY, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(text != MAP_FAILED, "mmap");
  text[0] = '\0';
  fflush(NULL);
  pid_t process = fork();
  if (process == 0)
    be_doctor(plan, text);
  int status = 0;
  require(process > 0 && waitpid(process, &status, 0) == process, "running the doctor");
  return status == 0 ? text : "the doctor crashed, hung or leaked";
}

static const char *judge(const struct node_report *report) {
  if (WIFSIGNALED(report->exit_status) && WTERMSIG(report->exit_status) == SIGALRM)
    return "a node hung";
  if (report->exit_status != 0)
    return "a node crashed, or a sanitizer complained";
  if (report->leaked_objects || report->leaked_descriptors || report->leaked_pinned)
    return "a node leaked";
  if (report->status != PSLITE_OK && !report->error[0])
    return "a node failed without a message";
  if (report->status == PSLITE_OK && (report->roles & PSLITE_WORKER) && !report->verified)
    return "a worker got wrong bytes";
  return NULL;
}

const char *cluster_wait(struct cluster *cluster) {
  const char *trouble = NULL;
  for (int i = 0; i < cluster->node_count; i++) {
    struct node_report *report = &cluster->nodes[i];
    require(waitpid(report->process, &report->exit_status, 0) == report->process, "waitpid");
    trouble = trouble ? trouble : judge(report);
  }
  return trouble;
}

bool cluster_succeeded(const struct cluster *cluster) {
  for (int i = 0; i < cluster->node_count; i++)
    if (cluster->nodes[i].status != PSLITE_OK)
      return false;
  return true;
}

void cluster_print(const struct cluster *cluster) {
  for (int i = 0; i < cluster->node_count; i++) {
    const struct node_report *report = &cluster->nodes[i];
    printf("-- node %d, roles %u: %s on \"%s\", wait status %d; %zu bytes pinned in %zu regions; "
           "leaked %d objects, %d descriptors, %zu bytes\n%s%s\n",
           i, report->roles, pslite_status_name(report->status), report->van, report->exit_status,
           report->kernel_pinned, (size_t)report->after.pinned_regions, report->leaked_objects,
           report->leaked_descriptors, report->leaked_pinned, report->log, report->error);
  }
  fflush(stdout);
}

void cluster_free(struct cluster *cluster) {
  close(cluster->port_holder);
  munmap(cluster, sizeof *cluster);
}
