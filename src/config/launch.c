#include "config/launch.h"

#include "base/error.h"
#include "base/text.h"
#include "config/table.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* The range of derived scheduler ports. It lies below the ports that the kernel and Kubernetes
 * assign, and below those that PyTorch's users usually pick. PORT_COUNT does not divide FIRST_PORT,
 * so a derived port never equals the port that it came from. */
#define FIRST_PORT 20000
#define PORT_COUNT 9000
#define PORT_STEP 1013
#define MOST_ANCESTORS 32

enum { TORCHRUN, OPEN_MPI, MPICH, SRUN, LAUNCHER_COUNT };

struct launcher {
  const char *name;
  const char *task;
  const char *task_count;
  const char *local_count; /* gives the number of tasks on this host */
  const char *identity[2]; /* equal for all tasks of one launch */
  const char *advice;
};

/* Launchers can be nested, and this table lists the innermost first. Slurm is recognised by
 * SLURM_STEP_NUM_TASKS, because a batch script also has SLURM_PROCID and SLURM_NTASKS. */
static const struct launcher launchers[LAUNCHER_COUNT] = {
    [TORCHRUN] = {"torchrun",
                  "RANK",
                  "WORLD_SIZE",
                  "LOCAL_WORLD_SIZE",
                  {"TORCHELASTIC_RUN_ID"},
                  "set MASTER_ADDR or DMLC_PS_ROOT_URI"},
    [OPEN_MPI] = {"mpirun",
                  "OMPI_COMM_WORLD_RANK",
                  "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_LOCAL_SIZE",
                  {"OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE"},
                  "mpirun -x DMLC_PS_ROOT_URI=HOST"},
    [MPICH] = {"mpiexec",
               "PMI_RANK",
               "PMI_SIZE",
               "MPI_LOCALNRANKS",
               {"SLURM_JOB_ID"},
               "mpiexec -genv DMLC_PS_ROOT_URI HOST"},
    [SRUN] = {"srun",
              "SLURM_PROCID",
              "SLURM_STEP_NUM_TASKS",
              NULL,
              {"SLURM_JOB_ID", "SLURM_STEP_ID"},
              "export DMLC_PS_ROOT_URI=HOST"},
};

/* Returns a variable's value, or "" if it is unset. The value is not copied, because a list of
 * hosts may be longer than any setting. */
static const char *find(const char *const *environment, const char *variable) {
  size_t length = variable ? strlen(variable) : 0;
  for (; length && environment && *environment; environment++)
    if (strncmp(*environment, variable, length) == 0 && (*environment)[length] == '=')
      return *environment + length + 1;
  return "";
}

/* Returns a variable's value if it is a number from 0 to `most`, and otherwise -1. */
static int find_number(const char *const *environment, const char *variable, int most) {
  int64_t number = 0;
  bool fits =
      setting_parse_integer(find(environment, variable), &number) && number >= 0 && number <= most;
  return fits ? (int)number : -1;
}

static const struct launcher *choose(const char *const *environment) {
  const struct launcher *srun = &launchers[SRUN];
  for (const struct launcher *launcher = launchers; launcher <= srun; launcher++) {
    const char *task = find(environment, launcher->task);
    const char *count = find(environment, launcher->task_count);
    /* srun --mpi=pmi2 sets MPICH's variables beside its own. */
    bool is_srun = launcher == &launchers[MPICH] && !*find(environment, launcher->local_count) &&
                   strcmp(count, find(environment, srun->task_count)) == 0;
    if (*task && *count && !is_srun)
      return launcher;
  }
  return NULL;
}

int launch_local_rank(const char *const *environment) {
  static const char *const variables[] = {"BYTEPS_LOCAL_RANK", "LOCAL_RANK",
                                          "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                                          "SLURM_LOCALID"};
  /* Every process of a batch script inherits the same SLURM_LOCALID. */
  size_t count = COUNT_OF(variables) - !*find(environment, launchers[SRUN].task_count);
  int rank = -1;
  for (size_t i = 0; i < count && rank < 0; i++)
    rank = find_number(environment, variables[i], MAX_RANKS);
  return rank;
}

/* Writes the first host of a list in Slurm's form. For "rack[2-3]-gpu[07,09],login" that is
 * rack2-gpu07. */
static void take_first_host(const char *list, char host[SETTING_TEXT_CAPACITY]) {
  while (*list && *list != ',') {
    bool is_range = *list == '[';
    list += is_range;
    size_t length = strcspn(list, is_range ? "-,]" : "[,");
    text_append(host, SETTING_TEXT_CAPACITY, "%.*s", (int)length, list);
    list += is_range ? strcspn(list, "]") : length;
    list += is_range && *list;
  }
}

/* Adds a text to an FNV-1a hash. */
static uint32_t mix(uint32_t hash, const char *text) {
  do
    hash = (hash ^ (unsigned char)*text) * UINT32_C(16777619);
  while (*text++);
  return hash;
}

static uint32_t hash_identity(const char *const *environment, const struct launcher *launcher) {
  uint32_t hash = mix(UINT32_C(2166136261), find(environment, "PSLITE_JOB_ID"));
  for (size_t i = 0; i < COUNT_OF(launcher->identity); i++)
    hash = mix(hash, find(environment, launcher->identity[i]));
  return hash;
}

int settings_scheduler_port(const struct settings *settings, unsigned choice) {
  int first = settings->scheduler_port;
  return choice ? FIRST_PORT + (first - FIRST_PORT + (int)choice * PORT_STEP) % PORT_COUNT : first;
}

/* MPICH gives a launch no name. On one host, the sockets of all its tasks lead to one process,
 * whose id identifies the launch. */
static uint32_t find_proxy(const char *const *environment) {
  struct ucred proxy = {0};
  socklen_t size = sizeof proxy;
  (void)getsockopt(find_number(environment, "PMI_FD", INT32_MAX), SOL_SOCKET, SO_PEERCRED, &proxy,
                   &size);
  return (uint32_t)proxy.pid;
}

/* Reads the start of a process's file in /proc, adds a zero, and returns how many bytes it read. */
static size_t read_process_file(pid_t process, const char *name, char *text, size_t capacity) {
  char path[64] = "";
  text_append(path, sizeof path, "/proc/%d/%s", (int)process, name);
  int descriptor = open(path, O_RDONLY | O_CLOEXEC);
  ssize_t result = descriptor < 0 ? 0 : read(descriptor, text, capacity - 1);
  if (descriptor >= 0)
    close(descriptor);
  size_t size = result > 0 ? (size_t)result : 0;
  text[size] = '\0';
  return size;
}

/* Returns 0 if the parent is unknown. */
static pid_t find_parent(pid_t process) {
  static const char label[] = "\nPPid:";
  char status[512];
  read_process_file(process, "status", status, sizeof status);
  const char *line = strstr(status, label);
  return line ? (pid_t)strtol(line + strlen(label), NULL, 10) : 0;
}

/* MPICH starts each host's tasks from a hydra_pmi_proxy. The proxies of one launch all have the
 * address of its mpiexec on their command lines. */
static uint32_t mix_control_port(uint32_t hash) {
  pid_t process = getppid();
  for (int count = 0; count < MOST_ANCESTORS && process > 0; count++) {
    char words[4 * KIB];
    const char *end = words + read_process_file(process, "cmdline", words, sizeof words);
    bool is_proxy = strstr(words, "pmi_proxy");
    for (const char *word = words, *next; is_proxy && word < end; word = next) {
      next = word + strlen(word) + 1;
      if (next < end && strcmp(word, "--control-port") == 0)
        return mix(hash, next);
    }
    process = find_parent(process);
  }
  return hash;
}

static uint64_t derive_id(const char *const *environment, const struct launcher *launcher,
                          bool is_local) {
  uint32_t hash = hash_identity(environment, launcher);
  if (launcher == &launchers[MPICH])
    hash = is_local ? hash ^ find_proxy(environment) : mix_control_port(hash);
  int port = find_number(environment, "MASTER_PORT", UINT16_MAX);
  return hash * (UINT64_C(1) << 32) + (uint32_t)(port + 2);
}

void launch_find_master(const char *const *environment, struct launch *launch) {
  text_append(launch->host, sizeof launch->host, "%s", find(environment, "MASTER_ADDR"));
  int port = find_number(environment, "MASTER_PORT", UINT16_MAX);
  if (port > 0)
    launch->port = FIRST_PORT + port % PORT_COUNT;
}

static bool is_on_one_host(const char *const *environment, const struct launcher *launcher,
                           int task_count) {
  if (launcher == &launchers[SRUN])
    return find_number(environment, "SLURM_STEP_NUM_NODES", 1) == 1;
  return find_number(environment, launcher->local_count, task_count) == task_count;
}

pslite_status launch_find(const char *const *environment, struct launch *launch,
                          struct error *error) {
  *launch = (struct launch){0};
  const struct launcher *launcher = choose(environment);
  if (!launcher)
    return PSLITE_OK;
  int count = find_number(environment, launcher->task_count, MAX_RANKS);
  int task = find_number(environment, launcher->task, count - 1);
  if (task < 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s is %s and %s is %s, but under %s they must be a task's number, from 0, and a "
                "number of tasks up to %d",
                launcher->task, text_quote(find(environment, launcher->task)).text,
                launcher->task_count, text_quote(find(environment, launcher->task_count)).text,
                launcher->name, MAX_RANKS);
  *launch =
      (struct launch){.launcher = launcher->name,
                      .advice = launcher->advice,
                      .task = task,
                      .task_count = count,
                      .port = FIRST_PORT + (int)(hash_identity(environment, launcher) % PORT_COUNT),
                      .is_on_one_host = is_on_one_host(environment, launcher, count)};
  launch->id = derive_id(environment, launcher, launch->is_on_one_host);
  launch_find_master(environment, launch);
  if (!launch->host[0] && launch->is_on_one_host)
    text_append(launch->host, sizeof launch->host, "127.0.0.1");
  if (!launch->host[0] && launcher == &launchers[SRUN])
    take_first_host(find(environment, "SLURM_STEP_NODELIST"), launch->host);
  return PSLITE_OK;
}
