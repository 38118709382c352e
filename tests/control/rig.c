#include "control/rig.h"

#include "base/text.h"
#include "net/local.h"

#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHILD_EXPECTED = 1, CHILD_FORKS, CHILD_ROLE, CHILD_SETTINGS };

static void note(struct rig_node *node, const char *format, ...) PRINTF_LIKE(2, 3);
static void note(struct rig_node *node, const char *format, ...) {
  char line[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(line, sizeof line, format, arguments);
  va_end(arguments);
  pthread_mutex_lock(&node->lock);
  text_append(node->journal, sizeof node->journal, "%s\n", line);
  pthread_mutex_unlock(&node->lock);
}

static void on_log(void *context, pslite_log_level level, const char *message) {
  note(context, "log %d: %s", level, message);
}

static void on_change(void *context, const struct member *member, enum member_change change) {
  const char *role = role_name(member->role);
  if (change == CHANGE_LOST || change == CHANGE_DEPARTED)
    note(context, "lost %s %d", role, member->rank);
  else if (change == CHANGE_REPLACED)
    note(context, "replaced %s %d incarnation %u epoch %" PRIu64, role, member->rank,
         member->incarnation, member->joined_in);
}

static void on_cut(void *context, const struct cut *cut) {
  note(context, "cut by %s %d: %s", role_name(cut->role), cut->rank, cut->reason);
}

static void on_command(void *context, const struct control_message *command) {
  struct rig_node *node = context;
  note(node, "command %d from %s %d", command->command, role_name(command->role), command->rank);
  struct control_message reply = *command;
  reply.status = command->command == RIG_REJECT ? PSLITE_REJECTED : PSLITE_OK;
  if (command->command == RIG_HOLD)
    node->held = command->id;
  else
    (void)control_reply(node->control, &reply, &thread_error);
  node->commands++;
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  struct rig_node *node = context;
  note(node, "reply %" PRIu64 " from %s %d, %s: %.*s", reply->id,
       reply->role ? role_name(reply->role) : "nobody", reply->rank,
       pslite_status_name(reply->status), (int)min_size(reply->body_size, 256),
       (const char *)reply->body);
  node->replied_bytes += reply->body_size;
  node->last_replies += last;
}

static void on_tick(void *context) {
  ((struct rig_node *)context)->ticks++;
}

static const struct control_events events = {
    .cut = on_cut, .command = on_command, .reply = on_reply, .tick = on_tick};

int rig_setup(void **state) {
  struct rig *rig = calloc(1, sizeof *rig);
  assert_non_null(rig);
  assert_int_equal(net_hold_port("127.0.0.1", &rig->port, &rig->port_holder), 0);
  rig_set(rig, "DMLC_PS_ROOT_URI=127.0.0.1");
  rig_set(rig, "DMLC_PS_ROOT_PORT=%d", rig->port);
  rig_set(rig, "PSLITE_START_TIMEOUT=60");
  rig_set(rig, "PSLITE_JOB_ID=rig");
  *state = rig;
  return 0;
}

int rig_teardown(void **state) {
  struct rig *rig = *state;
  for (size_t index = 0; index < rig->child_count; index++) {
    if (rig->children[index]) {
      kill(-rig->children[index], SIGKILL);
      waitpid(rig->children[index], NULL, 0);
    }
  }
  rig_close_all(rig);
  close(rig->port_holder);
  free(rig);
  return 0;
}

void rig_set(struct rig *rig, const char *format, ...) {
  char setting[sizeof rig->settings[0]];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(setting, sizeof setting, format, arguments);
  va_end(arguments);
  size_t index = 0;
  while (index < rig->setting_count &&
         strncmp(rig->settings[index], setting, strcspn(setting, "=") + 1) != 0)
    index++;
  assert_true(index < RIG_MAX_SETTINGS);
  memcpy(rig->settings[index], setting, sizeof setting);
  rig->setting_count = max_size(rig->setting_count, index + 1);
}

void rig_size(struct rig *rig, int servers, int workers) {
  rig_set(rig, "DMLC_NUM_SERVER=%d", servers);
  rig_set(rig, "DMLC_NUM_WORKER=%d", workers);
}

struct rig_node *rig_make(struct rig *rig, const char *role, const char *setting) {
  struct rig_node *node = calloc(1, sizeof *node);
  assert_non_null(node);
  assert_true(rig->node_count < RIG_MAX_NODES);
  rig->nodes[rig->node_count++] = node;
  pthread_mutex_init(&node->lock, NULL);
  node->log = log_create(on_log, node);

  char role_setting[32];
  (void)snprintf(role_setting, sizeof role_setting, "DMLC_ROLE=%s", role);
  const char *shared[RIG_MAX_SETTINGS + 1] = {0};
  for (size_t index = 0; index < rig->setting_count; index++)
    shared[index] = rig->settings[index];
  if (settings_read(&node->settings, (const char *[]){role_setting, setting, NULL}, shared,
                    node->log, &thread_error) ||
      settings_find_token(&node->settings, node->log, &thread_error) ||
      net_find_hosts(&node->settings, node->log, NEVER, &node->hosts, &thread_error))
    fail_msg("%s", pslite_last_error());
  return node;
}

pslite_status rig_open(struct rig_node *node) {
  if (!node->cluster &&
      cluster_create(&node->settings, &node->hosts, (struct cluster_observer){on_change, node},
                     &node->cluster, &thread_error))
    fail_msg("%s", pslite_last_error());
  const struct control_config config = {.settings = &node->settings,
                                        .hosts = &node->hosts,
                                        .log = node->log,
                                        .cluster = node->cluster,
                                        .events = &events,
                                        .context = node,
                                        .start_deadline =
                                            clock_now() + node->settings.start_timeout};
  return control_open(&config, &node->control, &thread_error);
}

static void *run_call(void *context) {
  struct rig_call *call = context;
  call->status = call->run(call);
  (void)snprintf(call->message, sizeof call->message, "%s",
                 call->status ? pslite_last_error() : "");
  call->has_returned = true;
  return NULL;
}

static void begin(struct rig_call *call, struct rig_node *node,
                  pslite_status (*run)(struct rig_call *), unsigned roles) {
  *call = (struct rig_call){.node = node, .run = run, .roles = roles};
  assert_int_equal(pthread_create(&call->thread, NULL, run_call, call), 0);
}

static pslite_status start(struct rig_call *call) {
  struct rig_node *node = call->node;
  pslite_status status = control_join(node->control, "1\ntcp 0 127.0.0.1:70\n", node->join_failure,
                                      &node->job, &thread_error);
  if (!status && node->early_cut)
    control_report_cut(node->control, node->early_cut);
  return status ? status : control_ready(node->control, node->ready_failure, &thread_error);
}

static pslite_status meet(struct rig_call *call) {
  return control_barrier(call->node->control, call->roles, false, &thread_error);
}

static pslite_status finish(struct rig_call *call) {
  return control_finish(call->node->control, NEVER, &thread_error);
}

struct rig_node *rig_start(struct rig_node *node) {
  if (!node->control && rig_open(node))
    fail_msg("%s", pslite_last_error());
  begin(&node->call, node, start, 0);
  return node;
}

struct rig_node *rig_launch(struct rig *rig, const char *role, const char *setting) {
  return rig_start(rig_make(rig, role, setting));
}

void rig_barrier(struct rig_call *call, struct rig_node *node, unsigned roles) {
  begin(call, node, meet, roles);
}

void rig_finish(struct rig_node *node) {
  begin(&node->call, node, finish, 0);
}

static bool keep_waiting(int64_t since) {
  usleep(1000);
  return clock_now() - since < RIG_PATIENCE;
}

static void reap(struct rig_call *call) {
  if (call->run)
    pthread_join(call->thread, NULL);
  call->run = NULL;
}

void rig_expect(struct rig_call *call, pslite_status status, const char *text) {
  for (int64_t since = clock_now(); !call->has_returned;)
    if (!keep_waiting(since))
      fail_msg("a call that should end with %s hangs", pslite_status_name(status));
  reap(call);
  if (call->status != status || (text && !strstr(call->message, text)))
    fail_msg("expected %s \"%s\", got %s \"%s\"", pslite_status_name(status), text ? text : "",
             pslite_status_name(call->status), call->message);
}

void rig_expect_all(struct rig *rig, pslite_status status, const char *text) {
  for (size_t index = 0; index < rig->node_count; index++)
    if (rig->nodes[index]->control)
      rig_expect(&rig->nodes[index]->call, status, text);
}

void rig_finish_all(struct rig *rig, pslite_status status, const char *text) {
  for (size_t index = 0; index < rig->node_count; index++)
    if (rig->nodes[index]->control)
      rig_finish(rig->nodes[index]);
  rig_expect_all(rig, status, text);
}

void rig_close(struct rig_node *node) {
  if (node->control)
    control_stop(node->control, NULL);
  reap(&node->call);
  control_close(node->control);
  node->control = NULL;
}

void rig_close_all(struct rig *rig) {
  for (size_t index = 0; index < rig->node_count; index++) {
    struct rig_node *node = rig->nodes[index];
    rig_close(node);
    cluster_destroy(node->cluster);
    log_destroy(node->log);
    pthread_mutex_destroy(&node->lock);
    free(node);
  }
  rig->node_count = 0;
}

void rig_start_job(struct rig *rig, int servers, int workers) {
  rig_size(rig, servers, workers);
  rig_launch(rig, "scheduler", NULL);
  for (int index = 0; index < servers + workers; index++) {
    struct rig_node *node = rig_make(rig, index < servers ? "server" : "worker", NULL);
    node->settings.rank = index < servers ? index : index - servers;
    rig_start(node);
  }
  rig_expect_all(rig, PSLITE_OK, NULL);
}

void rig_send(struct rig_node *node, uint64_t id, unsigned role, int rank, int32_t command,
              const char *body) {
  const struct control_message message = {id,      role,      rank, 0,
                                          command, PSLITE_OK, body, strlen(body)};
  assert_int_equal(control_send(node->control, &message, &thread_error), PSLITE_OK);
}

bool rig_has_noted(struct rig_node *node, const char *text) {
  pthread_mutex_lock(&node->lock);
  bool found = strstr(node->journal, text) != NULL;
  pthread_mutex_unlock(&node->lock);
  return found;
}

void rig_await_note(struct rig_node *node, const char *text) {
  for (int64_t since = clock_now(); !rig_has_noted(node, text);)
    if (!keep_waiting(since))
      fail_msg("\"%s\" never came; there is only:\n%s", text, node->journal);
}

void rig_await_loss(struct rig_node *node, unsigned role, int rank, const char *text) {
  char line[64];
  (void)snprintf(line, sizeof line, "lost %s %d\n", role_name(role), rank);
  rig_await_note(node, line);
  struct error error = {0};
  (void)cluster_explain_loss(node->cluster, role, rank, &error);
  if (!strstr(error.text, text))
    fail_msg("expected \"%s\" in \"%s\"", text, error.text);
}

void rig_await_count(atomic_int *count, int least) {
  for (int64_t since = clock_now(); *count < least;)
    if (!keep_waiting(since))
      fail_msg("a count stayed at %d, short of %d", *count, least);
}

void rig_await_ticks(struct rig_node *node, int count) {
  rig_await_count(&node->ticks, node->ticks + count);
}

pid_t rig_spawn(struct rig *rig, const char *role, const char *expected, bool forks) {
  const char *arguments[CHILD_SETTINGS + RIG_MAX_SETTINGS + 1] = {"node", expected,
                                                                  forks ? "1" : "", role};
  for (size_t index = 0; index < rig->setting_count; index++)
    arguments[CHILD_SETTINGS + index] = rig->settings[index];
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t child = 0;
  assert_true(rig->child_count < COUNT_OF(rig->children));
  assert_int_equal(
      posix_spawn(&child, "/proc/self/exe", NULL, &attributes, (char **)arguments, environ), 0);
  posix_spawnattr_destroy(&attributes);
  return rig->children[rig->child_count++] = child;
}

void rig_expect_exit(struct rig *rig, pid_t child) {
  int status = 0;
  for (int64_t since = clock_now(); waitpid(child, &status, WNOHANG) != child;)
    if (!keep_waiting(since))
      fail_msg("a child doesn't exit");
  for (size_t index = 0; index < rig->child_count; index++)
    if (rig->children[index] == child)
      rig->children[index] = 0;
  assert_int_equal(status, 0);
}

void rig_run_child(int count, char **arguments) {
  if (count <= CHILD_SETTINGS)
    return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  struct rig rig = {0};
  for (int index = CHILD_SETTINGS; index < count; index++)
    rig_set(&rig, "%s", arguments[index]);
  struct rig_node *node = rig_launch(&rig, arguments[CHILD_ROLE], NULL);
  rig_expect(&node->call, PSLITE_OK, NULL);
  if (*arguments[CHILD_FORKS] && fork() == 0) {
    sleep(2 * RIG_PATIENCE / SECOND);
    _exit(0);
  }
  rig_send(node, 1, RIG_EVERYONE, PSLITE_EVERY_RANK, RIG_HELLO, "");
  pslite_status status = control_finish(node->control, NEVER, &thread_error);
  note(node, "finish: %s", status ? pslite_last_error() : "ok");
  if (cluster_check(node->cluster, PSLITE_SERVER, &thread_error))
    note(node, "a server is gone: %s", pslite_last_error());
  bool is_expected = rig_has_noted(node, arguments[CHILD_EXPECTED]);
  if (!is_expected)
    print_error("the child expected \"%s\" in:\n%s", arguments[CHILD_EXPECTED], node->journal);
  rig_close_all(&rig);
  exit(!is_expected); // NOLINT(concurrency-mt-unsafe): its other threads have ended
}
