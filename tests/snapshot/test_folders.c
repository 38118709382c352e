/* Folders that are locked, that the servers do not share, or that are not allowed. */
#include "snapshot/format/folder.h"
#include "snapshot/rig.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static void two_jobs_cannot_save_to_one_folder_at_once(void) {
  const char *folder = new_folder();
  struct job *jobs[2];
  for (size_t i = 0; i < 2; i++) {
    jobs[i] = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
    push_numbered(open_app(jobs[i], 0, 0, NULL), SAVED_KEYS, SAVED_WIDTH, (float)i + 1);
  }
  hold_disk(folder, "pwrite");
  pslite_ticket *first = start_save(jobs[0], AT(folder));
  assert_fails(save(jobs[1], AT(folder)), PSLITE_INVALID, "another job is saving");
  release_disk();
  assert_ok(settle(first));
  assert_int_equal(saved_base(folder), 1);

  struct folder reader;
  struct error error;
  assert_int_equal(folder_open(&reader, folder, FOLDER_READ, &error), PSLITE_OK);
  assert_ok(save(jobs[1], AT(folder)));
  assert_int_equal(count_matches(folder, "*.safetensors"), 2);
  folder_close(&reader);
  job_finish(jobs[0]);
  job_finish(jobs[1]);
}

static void a_folder_that_another_program_has_locked_is_read_and_tidied(void) {
  const char *folder = new_folder();
  int fd = open(folder, O_RDONLY | O_CLOEXEC);
  assert_int_equal(flock(fd, LOCK_EX), 0);
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, NULL), SAVED_KEYS, SAVED_WIDTH, 1);
  for (int i = 0; i < 2; i++)
    assert_ok(save(job, AT(folder)));
  job_finish(job);
  assert_int_equal(count_matches(folder, "*.safetensors"), 1);
  assert_ok(pslite_check_snapshot(folder, NULL, NULL, NULL));
  assert_int_equal(close(fd), 0);
}

static const char *swapped_folder, *swapped_to;

/* Puts another folder at the path once server 0 has opened it, as another host would have. */
static int swap_folder(const char *call, const char *path) {
  if (strcmp(call, "openat") == 0 && strstr(path, ".tmp"))
    expect(rename(swapped_folder, swapped_to) == 0 && mkdir(swapped_folder, 0700) == 0);
  return 0;
}

static void servers_that_see_different_folders_are_told_so(void) {
  swapped_folder = new_folder();
  swapped_to = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  disk_watch(swapped_folder, swap_folder);
  assert_fails(save(job, AT(swapped_folder)), PSLITE_SYSTEM, "All servers must share");
  disk_watch(NULL, NULL);
  assert_int_equal(count_matches(swapped_folder, "*") + count_matches(swapped_to, "*"), 0);
  job_finish(job);
}

static void a_server_can_confine_snapshots_to_one_folder(void) {
  const char *root = new_folder();
  char setting[PATH_MAX], sibling[PATH_MAX];
  (void)snprintf(setting, sizeof setting, "PSLITE_SNAPSHOT_ROOT=%s/", root);
  (void)snprintf(sibling, sizeof sibling, "%s2", root);
  struct job *job =
      summing_job(PLAN(.servers = 1, .workers = 1, .server_settings = {setting}), SUMMING());
  assert_ok(save(job, AT(path_in(root, "a b/\"c\xff/..d"))));
  assert_ok(load(job, AT(path_in(root, "a b/\"c\xff/..d"))));
  assert_fails(save(job, AT(sibling)), PSLITE_INVALID, "PSLITE_SNAPSHOT_ROOT");
  assert_fails(load(job, AT(path_in(root, "../other"))), PSLITE_INVALID, "PSLITE_SNAPSHOT_ROOT");
  job_finish(job);
  job = summing_job(
      PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_TOKEN=", "PSLITE_ALLOW_ANYONE=1"}),
      SUMMING());
  assert_fails(save(job, AT(root)), PSLITE_INVALID, "anyone may join");
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(two_jobs_cannot_save_to_one_folder_at_once),
      TEST(a_folder_that_another_program_has_locked_is_read_and_tidied),
      TEST(servers_that_see_different_folders_are_told_so),
      TEST(a_server_can_confine_snapshots_to_one_folder),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
