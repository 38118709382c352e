#include "support/job.h"

#include "kv/worker.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

struct job_cleanup {
  struct job_cleanup *next;
  void (*run)(void *);
  void *object;
};

struct setting_list {
  const char *items[24];
  char texts[24][128];
  size_t count;
};

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER; /* also guards `jobs` */
static struct job *jobs;
static struct job *shared;

static const char *scheduler_host(void) {
  const char *host = getenv("PSLITE_TEST_HOST");
  return host && *host ? host : "127.0.0.1";
}

/* A socket that is bound but doesn't listen keeps the kernel from giving the port to anyone else,
 * and still lets the scheduler bind it. */
static void hold_free_port(struct job *job) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  socklen_t size = sizeof address;
  int on = 1;
  job->port_holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_int_equal(setsockopt(job->port_holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
  assert_int_equal(bind(job->port_holder, (struct sockaddr *)&address, size), 0);
  assert_int_equal(getsockname(job->port_holder, (struct sockaddr *)&address, &size), 0);
  job->port = ntohs(address.sin_port);
}

static void capture_log(void *context, pslite_log_level level, const char *message) {
  static const char *const levels[] = {"?", "error", "warning", "info", "debug"};
  struct job_member *member = context;
  if (!expect(level >= PSLITE_LOG_ERROR && level <= PSLITE_LOG_DEBUG))
    return;
  pthread_mutex_lock(&log_lock);
  size_t used = strlen(member->log);
  /* A slow machine causes these, so they must not count as warnings. */
  const char *label = strstr(message, "waiting for the job to start") ? "waiting" : levels[level];
  snprintf(member->log + used, sizeof member->log - used, "%s: %s\f", label, message);
  if (getenv("PSLITE_TEST_VERBOSE"))
    fprintf(stderr, "%s: %s\n", levels[level], message);
  pthread_mutex_unlock(&log_lock);
}

int member_logged(struct job_member *member, const char *words) {
  int count = 0;
  pthread_mutex_lock(&log_lock);
  for (const char *at = member->log; at && (at = strstr(at, words)); at = strchr(at, '\f'))
    count++;
  pthread_mutex_unlock(&log_lock);
  return count;
}

void job_print_logs(void) {
  pthread_mutex_lock(&log_lock);
  for (struct job *job = jobs; job; job = job->next)
    for (int i = 0; i < job->member_count; i++)
      for (const char *at = job->members[i].log; *at; at++)
        fputc(*at == '\f' ? '\n' : *at, stderr);
  pthread_mutex_unlock(&log_lock);
}

static void note_change(void *context, unsigned role, int rank, pslite_peer_state state) {
  struct job_member *member = context;
  member->changed_role = role;
  member->changed_rank = rank;
  if (state == PSLITE_PEER_STATE_LOST)
    member->losses++;
  else
    member->replacements++;
}

__attribute__((format(printf, 2, 3))) static void set(struct setting_list *list, const char *format,
                                                      ...) {
  char text[sizeof list->texts[0]];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  size_t index = 0;
  while (index < list->count && strncmp(list->items[index], text, strcspn(text, "=") + 1) != 0)
    index++;
  if (index == list->count)
    list->count++;
  list->items[index] = memcpy(list->texts[index], text, sizeof text);
}

static void set_all(struct setting_list *list, const char *const *settings) {
  for (size_t i = 0; i < JOB_MAX_SETTINGS && settings[i]; i++)
    set(list, "%s", settings[i]);
}

static void list_settings(const struct job_member *member, struct setting_list *list) {
  static const char *const names[] = {[PSLITE_SCHEDULER] = "scheduler",
                                      [PSLITE_SERVER] = "server",
                                      [PSLITE_WORKER] = "worker",
                                      [JOINT] = "joint"};
  const struct job *job = member->job;
  if (member->roles != PSLITE_GUEST) {
    set(list, "DMLC_ROLE=%s", names[member->roles]);
    set(list, "DMLC_NUM_SERVER=%d", job->plan.servers + job->plan.joints);
    set(list, "DMLC_NUM_WORKER=%d", job->worker_count);
    set(list, "PSLITE_JOB_ID=suite");
  }
  set(list, "DMLC_PS_ROOT_URI=%s", scheduler_host());
  set(list, "DMLC_PS_ROOT_PORT=%d", job->port);
  set(list, "PSLITE_VAN=%s", test_van());
  set(list, "PSLITE_START_TIMEOUT=%d", (int)patience());
  set(list, "PSLITE_PEER_TIMEOUT=%d", 2 * (int)patience());
  const char *srq = getenv("PSLITE_RDMA_SRQ");
  if (srq)
    set(list, "PSLITE_RDMA_SRQ=%s", srq);
  if (member->roles != PSLITE_GUEST)
    set_all(list, job->plan.settings);
  if (member->roles & PSLITE_SERVER)
    set_all(list, job->plan.server_settings);
  if (member->roles & PSLITE_WORKER)
    set_all(list, job->plan.worker_settings);
  if (member->setting)
    set(list, "%s", member->setting);
}

static void *conclude(struct job_member *member, pslite_status status) {
  member->status = status;
  snprintf(member->error, sizeof member->error, "%s", status ? pslite_last_error() : "");
  member->returned = true;
  return NULL;
}

static void *call_start(void *argument) {
  struct job_member *member = argument;
  struct setting_list list = {0};
  list_settings(member, &list);
  pslite_options options = {.struct_size = sizeof options,
                            .settings = list.items,
                            .log = capture_log,
                            .peer_changed = note_change,
                            .context = member,
                            .flags = member->flags};
  return conclude(member, member->roles == PSLITE_GUEST ? pslite_connect(&options, &member->node)
                                                        : pslite_start(&options, &member->node));
}

static void *call_barrier(void *argument) {
  struct job_member *member = argument;
  return conclude(member, pslite_barrier(member->node, member->barrier_roles));
}

static void *call_finish(void *argument) {
  struct job_member *member = argument;
  pslite_status status = pslite_finish(member->node);
  member->node = NULL;
  return conclude(member, status);
}

static void begin(struct job_member *member, void *(*call)(void *)) {
  assert_false(member->busy);
  member->busy = true;
  member->returned = false;
  member->thread = start_thread(call, member);
}

void member_begin_start(struct job_member *member) {
  begin(member, call_start);
}

struct job_member *job_begin_guest(struct job *job, const char *setting) {
  struct job_member *guest = job_memory(job, sizeof *guest);
  guest->job = job;
  guest->roles = PSLITE_GUEST;
  guest->setting = setting;
  guest->flags = PSLITE_IGNORE_ENVIRONMENT;
  member_begin_start(guest);
  return guest;
}

void member_begin_barrier(struct job_member *member, unsigned roles) {
  member->barrier_roles = roles;
  begin(member, call_barrier);
}

void member_begin_finish(struct job_member *member) {
  begin(member, call_finish);
}

pslite_status member_join(struct job_member *member) {
  assert_true(member->busy);
  pthread_join(member->thread, NULL);
  member->busy = false;
  remember_message(member->error);
  return member->status;
}

void member_leave(struct job_member *member, const char *reason) {
  assert_ok(pslite_leave(member->node, reason));
  member->node = NULL;
}

pslite_stats member_stats(struct job_member *member) {
  pslite_stats stats = {.struct_size = sizeof stats};
  assert_ok(pslite_get_stats(member->node, &stats));
  return stats;
}

pslite_peer_info member_peer(struct job_member *member, unsigned role, int rank) {
  pslite_peer_info info = {.struct_size = sizeof info};
  assert_ok(pslite_get_peer(member->node, role, rank, &info));
  return info;
}

static void add_members(struct job *job, unsigned roles, int count) {
  for (int i = 0; i < count; i++) {
    struct job_member *member = &job->members[job->member_count++];
    member->job = job;
    member->roles = roles;
    member->flags = PSLITE_IGNORE_ENVIRONMENT;
  }
}

struct job *job_create(const struct job_plan *plan) {
  struct job *job = memset(must_allocate(sizeof *job), 0, sizeof *job);
  job->plan = *plan;
  job->server_count = plan->servers + plan->joints;
  job->worker_count = plan->workers + plan->joints;
  assert_true(job->server_count <= JOB_MAX_RANKS && job->worker_count <= JOB_MAX_RANKS);
  add_members(job, PSLITE_SCHEDULER, 1);
  add_members(job, PSLITE_SERVER, plan->servers);
  add_members(job, PSLITE_WORKER, plan->workers);
  add_members(job, JOINT, plan->joints);
  hold_free_port(job);
  pthread_mutex_lock(&log_lock);
  job->next = jobs;
  jobs = job;
  pthread_mutex_unlock(&log_lock);
  return job;
}

static void file_by_rank(struct job_member *member, unsigned role, struct job_member **ranks,
                         int count) {
  if (!(member->roles & role))
    return;
  int rank = pslite_rank(member->node, role);
  assert_in_range(rank, 0, count - 1);
  assert_null(ranks[rank]);
  ranks[rank] = member;
}

static void assert_vans(struct job *job) {
  const char *expected = job->plan.van ? job->plan.van : test_van();
  for (int worker = 0; worker < job->worker_count; worker++)
    for (int server = 0; server < job->server_count; server++) {
      const char *van = member_peer(job->workers[worker], PSLITE_SERVER, server).van;
      assert_non_null(van);
      /* A joint node may reach itself by a shorter way. */
      if (*expected && job->workers[worker] != job->servers[server])
        assert_string_equal(van, expected);
    }
}

void job_gather(struct job *job) {
  for (int i = 0; i < job->member_count; i++) {
    struct job_member *member = &job->members[i];
    assert_ok(member_join(member));
    file_by_rank(member, PSLITE_SERVER, job->servers, job->server_count);
    file_by_rank(member, PSLITE_WORKER, job->workers, job->worker_count);
  }
  assert_vans(job);
}

struct job *job_begin(struct job *job) {
  for (int i = 0; i < job->member_count; i++)
    member_begin_start(&job->members[i]);
  return job;
}

struct job *job_start(const struct job_plan *plan) {
  struct job *job = job_begin(job_create(plan));
  job_gather(job);
  return job;
}

static void destroy(struct job *job) {
  while (job->cleanups) {
    struct job_cleanup *cleanup = job->cleanups;
    job->cleanups = cleanup->next;
    cleanup->run(cleanup->object);
    free(cleanup);
  }
  pthread_mutex_lock(&log_lock);
  struct job **link = &jobs;
  while (*link != job)
    link = &(*link)->next;
  *link = job->next;
  pthread_mutex_unlock(&log_lock);
  close(job->port_holder);
  free(job);
}

void job_finish_with(struct job *job, pslite_status expected) {
  for (int i = 0; i < job->member_count; i++)
    if (!job->members[i].busy && job->members[i].node)
      member_begin_finish(&job->members[i]);
  for (int i = 0; i < job->member_count; i++)
    if (job->members[i].busy)
      assert_fails(member_join(&job->members[i]), expected, expected ? "" : NULL);
  destroy(job);
}

void job_finish(struct job *job) {
  job_finish_with(job, PSLITE_OK);
}

struct job *job_shared(void) {
  if (!shared)
    shared = job_start(PLAN(.servers = 2, .workers = 2));
  return shared;
}

void job_finish_shared(void) {
  if (shared)
    job_finish(shared);
  shared = NULL;
  assert_null(jobs);
}

void job_defer(struct job *job, void (*cleanup)(void *), void *object) {
  struct job_cleanup *entry = must_allocate(sizeof *entry);
  *entry = (struct job_cleanup){job->cleanups, cleanup, object};
  job->cleanups = entry;
}

void *job_memory(struct job *job, size_t size) {
  void *memory = memset(must_allocate(size), 0, size);
  job_defer(job, free, memory);
  return memory;
}

int place_by_remainder(void *context, uint64_t key, int server_count) {
  (void)context;
  return (int)(key % (uint64_t)server_count);
}

pslite_worker *job_open_worker(struct job *job, int rank, uint32_t app, uint32_t flags) {
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = app, .flags = flags, .placement = place_by_remainder};
  pslite_worker *worker = NULL;
  pslite_node *node = job->workers[rank]->node;
  assert_ok(app > INT32_MAX ? worker_open(node, &options, &worker, &thread_error)
                            : pslite_worker_open(node, &options, &worker));
  return worker;
}

pslite_worker *job_serve(struct job *job, pslite_server_options options) {
  options.struct_size = sizeof options;
  options.app = ++job->last_app;
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_serve(job->servers[rank]->node, &options));
  return job_open_worker(job, 0, options.app, 0);
}
