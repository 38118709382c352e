/* Saves that are killed or find the disk full. */
#include "snapshot/rig.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int calls_left;

/* ---- Kills ---- */

static int die_when_due(const char *call, const char *path) {
  (void)call;
  (void)path;
  if (--calls_left == 0)
    (void)raise(SIGKILL);
  return 0;
}

/* A process with one joint node of two. The arguments are the folder, the base, the file call at
 * which to die (or 0 for the node that saves), and settings. It exits with the status of the save.
 */
static int run_node(char **arguments) {
  pslite_options options = {.struct_size = sizeof options,
                            .settings = (const char **)arguments + 3,
                            .flags = PSLITE_IGNORE_ENVIRONMENT};
  pslite_node *node;
  pslite_worker *worker;
  calls_left = (int)strtol(arguments[2], NULL, 10);
  bool saves = calls_left == 0;
  disk_watch(arguments[0], saves ? NULL : die_when_due);
  if (pslite_start(&options, &node) || pslite_aggregate(node, NULL) ||
      pslite_worker_open(node, NULL, &worker))
    return 100;
  pslite_status status = PSLITE_OK;
  if (saves) {
    pslite_ticket *ticket;
    push_numbered(worker, SAVED_KEYS, SAVED_WIDTH, strtof(arguments[1], NULL));
    status = pslite_save(node, AT(arguments[0]), &ticket);
    status = status ? status : settle(ticket);
  }
  /* The barrier keeps the victim serving until the save has ended. */
  if (status == PSLITE_OK)
    (void)pslite_barrier(node, PSLITE_WORKER);
  _exit((int)status);
}

/* The schedulers run in this process. One lingers for a second after a loss, so they are all joined
 * at the end. */
static struct job *ending_jobs[128];
static size_t ending_count;

/* Returns whether the victim was killed. */
static bool run_two_nodes(const char *folder, int base, int victim, int call_count, int *outcome) {
  const char *token = "PSLITE_TOKEN=of the test of snapshots";
  struct job *job = job_create(PLAN(.joints = 2, .settings = {token, "PSLITE_VAN=shm"}));
  struct job_member *scheduler = &job->members[0];
  char base_text[16], count_text[16], port[40];
  (void)snprintf(base_text, sizeof base_text, "%d", base);
  (void)snprintf(count_text, sizeof count_text, "%d", call_count);
  (void)snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", job->port);
  member_begin_start(scheduler);
  pid_t processes[2];
  int ends[2];
  for (int rank = 0; rank < 2; rank++) {
    const char *words[] = {"test",
                           "--node",
                           folder,
                           base_text,
                           rank == victim ? count_text : "0",
                           port,
                           token,
                           rank ? "PSLITE_RANK=1" : "PSLITE_RANK=0",
                           "DMLC_ROLE=joint",
                           "DMLC_NUM_SERVER=2",
                           "DMLC_NUM_WORKER=2",
                           "DMLC_PS_ROOT_URI=127.0.0.1",
                           "PSLITE_JOB_ID=suite",
                           "PSLITE_VAN=shm",
                           "PSLITE_LOG_LEVEL=error",
                           NULL};
    assert_int_equal(
        posix_spawn(&processes[rank], "/proc/self/exe", NULL, NULL, (char **)words, environ), 0);
  }
  assert_ok(member_join(scheduler));
  member_begin_finish(scheduler);
  assert_true(ending_count < COUNT(ending_jobs));
  ending_jobs[ending_count++] = job;
  for (int rank = 0; rank < 2; rank++)
    assert_int_equal(waitpid(processes[rank], &ends[rank], 0), processes[rank]);
  assert_true(WIFEXITED(ends[!victim]));
  *outcome = WEXITSTATUS(ends[!victim]);
  assert_true(ends[victim] == 0 ||
              (WIFSIGNALED(ends[victim]) && WTERMSIG(ends[victim]) == SIGKILL));
  return ends[victim] != 0;
}

static void a_kill_before_any_file_call_leaves_the_old_snapshot_or_the_new_one(void) {
  allow_seconds(5 * patience());
  const char *folder = new_folder();
  int base = 1, outcome;
  assert_false(run_two_nodes(folder, base, 0, -1, &outcome));
  write_file(path_in(folder, "model.safetensors"), "a user's");
  const char *own = only_match(folder, "summing-0-1-*");
  char copy[PATH_MAX];
  (void)snprintf(copy, sizeof copy, "%s/my_%s", folder, strrchr(own, '/') + 1);
  assert_int_equal(link(own, copy), 0);
  for (int victim = 0; victim < 2; victim++) {
    int kept = 0, count = 1;
    for (bool was_killed = true; was_killed; count++) {
      int before = saved_base(folder);
      was_killed = run_two_nodes(folder, ++base, victim, count, &outcome);
      int after = saved_base(folder);
      assert_true(outcome == PSLITE_OK ? after == base : was_killed && outcome == PSLITE_PEER_LOST);
      assert_true(after == base || after == before);
      kept += after == before;
    }
    assert_true(kept > 5);
    assert_int_equal(count_matches(folder, "*"), 5);
    assert_int_equal(count_matches(folder, ".p*"), 0);
  }
  for (size_t i = 0; i < ending_count; i++) {
    (void)member_join(&ending_jobs[i]->members[0]);
    job_finish(ending_jobs[i]);
  }
}

/* ---- A full disk ---- */

static bool can_find_disk_full(const char *call, const char *path) {
  if (strcmp(call, "close") == 0 || strcmp(call, "openat") == 0)
    return strstr(path, ".safetensors") || strstr(path, ".tmp");
  return strcmp(call, "pread") != 0 && strcmp(call, "unlinkat") != 0;
}

static int be_full_when_due(const char *call, const char *path) {
  return can_find_disk_full(call, path) && --calls_left == 0 ? ENOSPC : 0;
}

static void a_disk_that_is_full_at_any_call_leaves_the_old_snapshot(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, SAVED_KEYS, SAVED_WIDTH, 1);
  int failures = 0;
  for (int count = 1; calls_left <= 0 || count == 1; count++) {
    assert_ok(save(job, AT(folder)));
    assert_int_equal(count_matches(folder, "*"), 2);
    push_numbered(worker, SAVED_KEYS, SAVED_WIDTH, (float)count + 1);
    calls_left = count;
    disk_watch(folder, be_full_when_due);
    pslite_status status = save(job, AT(folder));
    disk_watch(NULL, NULL);
    bool is_in_place = status == PSLITE_OK || strstr(pslite_last_error(), "is in place");
    if (status != PSLITE_OK)
      assert_fails(status, PSLITE_SYSTEM, "ENOSPC");
    if (!is_in_place && !strstr(pslite_last_error(), "rename"))
      assert_int_equal(count_matches(folder, "*"), 2);
    assert_int_equal(saved_base(folder), count + is_in_place);
    failures += status != PSLITE_OK;
  }
  assert_int_equal(failures, 16); /* every such call but the closing of a file that was only read */
  job_finish(job);
}

static int fail_writeback(const char *call, const char *path) {
  (void)path;
  return strcmp(call, "sync_file_range") == 0 ? EIO : 0;
}

static void an_error_of_early_writeback_fails_the_save(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_ok(perform(pslite_push, open_app(job, 0, 0, NULL),
                    TRANSFER(KEY(0), VALUES(test_memory(9 * MIB), 9 * MIB))));
  disk_watch(folder, fail_writeback);
  assert_fails(save(job, AT(folder)), PSLITE_SYSTEM, "EIO");
  disk_watch(NULL, NULL);
  assert_fails(load(job, AT(folder)), PSLITE_BAD_SNAPSHOT, "holds no snapshot");
  job_finish(job);
}

static char durable_steps[64];

static int note_durable_step(const char *call, const char *path) {
  char step = strstr(path, ".safetensors") ? 'F' : strstr(path, "manifest") ? 'M' : 'D';
  if (strcmp(call, "fsync") == 0 || (step == 'F' && strcmp(call, "unlinkat") == 0) ||
      strcmp(call, "renameat") == 0)
    (void)snprintf(durable_steps + strlen(durable_steps), 4, "%c%c ", call[0], step);
  return 0;
}

static void files_and_folder_are_synced_before_the_rename_and_old_files_go_last(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, NULL), SAVED_KEYS, SAVED_WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  disk_watch(folder, note_durable_step);
  assert_ok(save(job, AT(folder)));
  disk_watch(NULL, NULL);
  job_finish(job);
  assert_string_equal(durable_steps, "fD fF fD fM rM fD uF ");
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_disk_that_is_full_at_any_call_leaves_the_old_snapshot),
      TEST(an_error_of_early_writeback_fails_the_save),
      TEST(files_and_folder_are_synced_before_the_rename_and_old_files_go_last),
      TEST(a_kill_before_any_file_call_leaves_the_old_snapshot_or_the_new_one),
  };
  if (argc > 5 && strcmp(argv[1], "--node") == 0)
    return run_node(argv + 2);
  return run_suite(argc, argv, tests, COUNT(tests));
}
