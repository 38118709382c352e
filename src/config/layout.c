/* Assigns roles and ranks to a launcher's tasks, and chooses where the scheduler runs. It fills in
 * only the settings that the user has not set. */
#include "config/launch.h"

#include "base/error.h"
#include "base/text.h"
#include "config/table.h"

#define JOINT (PSLITE_SERVER | PSLITE_WORKER)

/* If the setting is unset, marks it as coming from the launcher and returns true. */
#define CLAIM(member) claim(ORIGIN(settings, member), launch)

static bool claim(struct setting_origin *origin, const struct launch *launch) {
  if (origin->source != SETTING_FROM_DEFAULT)
    return false;
  *origin = (struct setting_origin){SETTING_FROM_LAUNCHER, launch->launcher};
  return true;
}

static int the_rest(int tasks, int taken) {
  return taken < tasks ? tasks - taken : tasks;
}

static void complete_counts(struct settings *settings, const struct launch *launch) {
  int tasks = launch->task_count;
  bool lacks_workers = CLAIM(worker_count);
  if (CLAIM(server_count))
    settings->server_count = lacks_workers ? tasks : the_rest(tasks, settings->worker_count);
  if (lacks_workers)
    settings->worker_count = the_rest(tasks, settings->server_count);
}

/* The joint tasks come first, then the workers, then the servers. A worker's rank is therefore its
 * task's number, and a joint node's two ranks are equal. */
static pslite_status assign_role(struct settings *settings, const struct launch *launch,
                                 struct error *error) {
  complete_counts(settings, launch);
  int tasks = launch->task_count;
  int servers = settings->server_count;
  int workers = settings->worker_count;
  int joints = servers + workers - tasks;
  if (joints < 0 || servers > tasks || workers > tasks || workers == 0)
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s started %d tasks, which can't be %d servers (DMLC_NUM_SERVER) and %d workers "
                "(DMLC_NUM_WORKER).\n  A task is a server, a worker or both, and the scheduler "
                "needs none. Set DMLC_NUM_SERVER alone, and the other tasks are workers.",
                launch->launcher, tasks, servers, workers);
  int task = launch->task;
  CLAIM(roles);
  settings->roles = task < joints ? JOINT : task < workers ? PSLITE_WORKER : PSLITE_SERVER;
  if (CLAIM(rank))
    settings->rank = task < workers ? task : joints + task - workers;
  return PSLITE_OK;
}

/* Handles a launch in which DMLC_ROLE gives every task the same role. If the launch is only a part
 * of the job, the scheduler chooses the ranks. */
static pslite_status take_role(struct settings *settings, const struct launch *launch,
                               struct error *error) {
  int tasks = launch->task_count;
  bool serves = settings->roles & PSLITE_SERVER;
  bool works = settings->roles & PSLITE_WORKER;
  if (serves && CLAIM(server_count))
    settings->server_count = tasks;
  if (works && CLAIM(worker_count))
    settings->worker_count = tasks;
  bool lacks_servers = serves && settings->server_count < tasks;
  if (lacks_servers || (works && settings->worker_count < tasks))
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s started %d tasks, and DMLC_ROLE makes each a %s, but %s is %d.\n  Unset that, "
                "or unset DMLC_ROLE to have the roles dealt out.",
                launch->launcher, tasks, lacks_servers ? "server" : "worker",
                lacks_servers ? "DMLC_NUM_SERVER" : "DMLC_NUM_WORKER",
                lacks_servers ? settings->server_count : settings->worker_count);
  if ((works ? settings->worker_count : settings->server_count) == tasks && CLAIM(rank))
    settings->rank = launch->task;
  return PSLITE_OK;
}

static pslite_status take_address(struct settings *settings, const struct launch *launch,
                                  struct error *error) {
  if (launch->port && CLAIM(scheduler_port))
    settings->scheduler_port = launch->port;
  if (!launch->host[0] || !CLAIM(scheduler_host))
    return PSLITE_OK;
  const struct setting *setting = &setting_table[INDEX_OF(scheduler_host)];
  if (!setting_parse(setting, launch->host, settings))
    return FAIL(error, PSLITE_BAD_SETTING,
                "%s gives the scheduler's host as %s, but that must be %s.\n  Set "
                "DMLC_PS_ROOT_URI.",
                launch->launcher, text_quote(launch->host).text, setting_accepted(setting).text);
  return PSLITE_OK;
}

pslite_status settings_follow_launcher(struct settings *settings, const char *const *environment,
                                       struct error *error) {
  if (settings->roles == PSLITE_SCHEDULER || settings_are_complete(settings))
    return PSLITE_OK;
  struct launch found;
  const struct launch *launch = &found;
  pslite_status status = launch_find(environment, &found, error);
  if (status != PSLITE_OK || !launch->launcher)
    return status;
  bool has_both_roles = !settings->roles || settings->roles == JOINT;
  status =
      settings->roles ? take_role(settings, launch, error) : assign_role(settings, launch, error);
  if (status != PSLITE_OK)
    return status;
  if (has_both_roles && settings->rank >= 0 && CLAIM(embed_scheduler))
    settings->embed_scheduler = true;
  if (!settings->embed_scheduler)
    return PSLITE_OK;
  status = take_address(settings, launch, error);
  settings->launch_id = launch->id;
  settings->may_span_hosts =
      !launch->is_on_one_host && ORIGIN(settings, scheduler_host)->source == SETTING_FROM_LAUNCHER;
  /* Nodes that are started by hand try only the first port, so the port may move only if the launch
   * is the whole job. */
  settings->scheduler_port_may_move =
      ORIGIN(settings, scheduler_port)->source == SETTING_FROM_LAUNCHER &&
      settings->server_count <= launch->task_count && settings->worker_count <= launch->task_count;
  if (status == PSLITE_OK && !settings->scheduler_host[0])
    return FAIL(error, PSLITE_BAD_SETTING,
                "the scheduler runs inside task 0, and %s doesn't say which host has that.\n  Name "
                "the first host of the launch: %s",
                launch->launcher, launch->advice);
  return status;
}

pslite_status settings_follow_master(struct settings *settings, const char *const *environment,
                                     struct error *error) {
  struct launch launch = {.launcher = "MASTER_ADDR"};
  launch_find_master(environment, &launch);
  return take_address(settings, &launch, error);
}
