/* Saves that are killed or find the disk full, and loads of damaged snapshots. */
#include "snapshot/format/checksum.h"
#include "snapshot/format/tensor_reader.h"
#include "snapshot/rig.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KEY_COUNT = 64, WIDTH = 4 };

static pslite_status note_base(void *context, struct records *records, size_t read_size,
                               struct error *error) {
  (void)read_size;
  (void)error;
  float *bases = context;
  for (size_t i = 0; i < records->count; i++)
    for (size_t index = 0; index < KEY_COUNT; index++)
      if (spread_key(index) == ((const uint64_t *)records->columns[0])[i])
        bases[index] = ((const float *)records->columns[2])[i * WIDTH] - (float)index;
  return PSLITE_OK;
}

/* Verifies the snapshot, and returns the one `base` with which all its keys were pushed. */
static int saved_base(const char *path) {
  assert_ok(pslite_check_snapshot(path, NULL, NULL, NULL));
  struct folder folder;
  struct error error;
  struct item item;
  json_t *manifest;
  float bases[KEY_COUNT] = {0};
  assert_int_equal(folder_open(&folder, path, FOLDER_READ, &error), PSLITE_OK);
  assert_int_equal(manifest_read(&folder, &manifest, &error), PSLITE_OK);
  item_at(manifest, 0, &item);
  for (size_t i = 0; i < json_array_size(item.files); i++) {
    struct file_entry entry = item_file(&item, i);
    struct record_visitor visitor = {note_base, bases, false};
    assert_int_equal(tensor_file_read(&folder, &entry, &item.layout, &visitor, &error), PSLITE_OK);
  }
  json_decref(manifest);
  folder_close(&folder);
  for (size_t i = 0; i < KEY_COUNT; i++)
    assert_true(bases[i] == bases[0]);
  return (int)bases[0];
}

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
    push_numbered(worker, KEY_COUNT, WIDTH, strtof(arguments[1], NULL));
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
  push_numbered(worker, KEY_COUNT, WIDTH, 1);
  int failures = 0;
  for (int count = 1; calls_left <= 0 || count == 1; count++) {
    assert_ok(save(job, AT(folder)));
    assert_int_equal(count_matches(folder, "*"), 2);
    push_numbered(worker, KEY_COUNT, WIDTH, (float)count + 1);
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
  push_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
  assert_ok(save(job, AT(folder)));
  disk_watch(folder, note_durable_step);
  assert_ok(save(job, AT(folder)));
  disk_watch(NULL, NULL);
  job_finish(job);
  assert_string_equal(durable_steps, "fD fF fD fM rM fD uF ");
}

/* ---- Damage ---- */

static void flip_bit(const char *path, off_t offset) {
  int fd = open(path, O_RDWR | O_CLOEXEC);
  char byte = 0;
  assert_int_equal(pread(fd, &byte, 1, offset), 1);
  byte ^= 1;
  assert_true(pwrite(fd, &byte, 1, offset) == 1 && close(fd) == 0);
}

static off_t file_size(const char *path) {
  struct stat facts;
  assert_int_equal(stat(path, &facts), 0);
  return facts.st_size;
}

static void every_flipped_bit_is_noticed(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, NULL), 3, 2, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  const char *paths[] = {only_match(folder, "*.json"), only_match(folder, "*.safetensors")};
  for (size_t i = 0; i < COUNT(paths); i++)
    for (off_t offset = 0; offset < file_size(paths[i]);
         offset += i && offset > 256 && offset < 4000 ? 97 : 1) {
      flip_bit(paths[i], offset);
      assert_fails(pslite_check_snapshot(folder, NULL, NULL, NULL), PSLITE_BAD_SNAPSHOT,
                   strrchr(paths[i], '/') + 1);
      flip_bit(paths[i], offset);
    }
}

/* The damaged file is server 1's. One job holds values, and the other's servers are empty. */
static void a_refused_load_changes_no_server(void) {
  const char *folder = new_folder();
  struct job *jobs[] = {summing_job(PLAN(.servers = 2, .workers = 1), SUMMING()),
                        summing_job(PLAN(.servers = 2, .workers = 1), SUMMING())};
  pslite_worker *workers[] = {open_app(jobs[0], 0, 0, NULL), open_app(jobs[1], 0, 0, NULL)};
  const char *const faults[] = {"checksum differs", "is truncated", "is missing",
                                "not a regular file"};
  for (size_t fault = 0; fault < COUNT(faults); fault++) {
    push_numbered(workers[0], KEY_COUNT, WIDTH, 1);
    assert_ok(save(jobs[0], AT(folder)));
    push_numbered(workers[0], KEY_COUNT, WIDTH, 2);
    const char *path = only_match(folder, "summing-0-1-*");
    if (fault == 0)
      flip_bit(path, file_size(path) - 1);
    else
      assert_int_equal(fault == 1 ? truncate(path, file_size(path) - 1) : unlink(path), 0);
    if (fault == 3)
      assert_int_equal(mkfifo(path, 0600), 0);
    for (size_t i = 0; i < 2; i++) {
      assert_fails(load(jobs[i], AT(folder)), PSLITE_BAD_SNAPSHOT, faults[fault]);
      assert_contains(pslite_last_error(), strrchr(path, '/') + 1);
    }
    assert_numbered(workers[0], KEY_COUNT, WIDTH, 2);
  }
  push_numbered(workers[1], KEY_COUNT, WIDTH + 1, 3); /* a key that had stayed would have WIDTH */
  job_finish(jobs[0]);
  job_finish(jobs[1]);
}

static void another_declaration_is_refused(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING(.type = PSLITE_FLOAT16));
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_fails(load(job, AT(folder)), PSLITE_INVALID,
               "type=\"float16\" in the snapshot, but type=\"float32\"");
  assert_fails(load(job, AT(folder, .table = "items")), PSLITE_INVALID, "no table \"items\"");
  job_finish(job);
}

static void a_file_name_cannot_leave_the_folder(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  push_numbered(open_app(job, 0, 0, NULL), 1, 1, 1);
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  json_t *manifest = json_load_file(path_in(folder, "manifest.json"), 0, NULL), *changed = NULL;
  json_t *file =
      json_array_get(json_object_get(json_array_get(manifest_items(manifest), 0), "files"), 0);
  const char *const names[] = {"../a", "/a", "a/b", "..", ""};
  struct error error;
  for (size_t i = 0; i < COUNT(names); i++) {
    json_object_set_new(file, "name", json_string(names[i]));
    assert_int_equal(manifest_create(manifest_items(manifest), &changed, &error), PSLITE_INVALID);
    assert_contains(error.text, "not a plain name");
  }
  json_decref(manifest);
}

/* Stored manifests would all look damaged if a release of Jansson wrote another text. */
static void the_checksum_of_a_manifest_is_that_of_the_documented_text(void) {
  const char *text =
      "[{\"declaration\":{\"Z\":\"\",\"a\":\"\\\"\\\\/"
      "\\b\\f\\n\\r\\t\\u001F\x7f\xc3\xa9\",\"ab\":\"\"},"
      "\"files\":[],\"kind\":\"table\",\"name\":\"t\",\"placement\":\"hash\",\"saved_at\":\"now\","
      "\"states\":[{}],\"tensors\":[{\"dtype\":\"I64\",\"name\":\"ids\",\"ragged\":false,"
      "\"width\":0}]}]";
  json_t *items = json_loads(text, 0, NULL), *manifest = NULL;
  struct error error;
  assert_int_equal(manifest_create(items, &manifest, &error), PSLITE_OK);
  assert_true(strtoull(manifest_checksum(manifest), NULL, 16) == checksum_of(text, strlen(text)));
  json_decref(manifest);
  json_decref(items);
}

/* The sample of version 1 is too small to reach the vector instructions. */
static void a_checksum_does_not_depend_on_the_processor_or_on_the_pieces(void) {
  const size_t size = 100000;
  char *bytes = test_memory(size);
  for (size_t i = 0; i < size; i++)
    bytes[i] = (char)(spread_key(i) >> 56);
  struct file_checksum *checksum = file_checksum_create(1);
  for (size_t done = 0, part = 1; done < size; done += part, part = 3 * part + 1)
    file_checksum_add(checksum, 0, bytes + done, min_size(part, size - done));
  const uint64_t hashes[] = {checksum_of("head", 4), checksum_of(bytes, size)};
  assert_true(file_checksum_end(checksum, "head", 4) == checksum_of(hashes, sizeof hashes));
  free(checksum);
}

static void a_save_overwrites_no_manifest_that_it_cannot_read(void) {
  const char *folder = new_folder(), *path = path_in(folder, "manifest.json");
  const char *const cases[][2] = {{"{\"model\": 1}", "not the manifest of a pslite snapshot"},
                                  {"{\"format\": \"pslite snapshot\", \"version\": 2}", "newer"}};
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  for (size_t i = 0; i < COUNT(cases); i++) {
    write_file(path, cases[i][0]);
    assert_fails(save(job, AT(folder)), PSLITE_BAD_SNAPSHOT, cases[i][1]);
    assert_fails(load(job, AT(folder)), PSLITE_BAD_SNAPSHOT, cases[i][1]);
    assert_int_equal(file_size(path), strlen(cases[i][0]));
  }
  job_finish(job);
}

static int fail_read_when_due(const char *call, const char *path) {
  return strcmp(call, "openat") == 0 && strstr(path, ".safetensors") && --calls_left == 0 ? EIO : 0;
}

static void a_load_that_fails_halfway_serves_no_zeros_for_the_rest(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, NULL);
  push_numbered(worker, 1, 1, 1);
  assert_ok(save(job, AT(folder)));
  calls_left = 3; /* the file is found, verified, and then imported */
  disk_watch(folder, fail_read_when_due);
  assert_fails(load(job, AT(folder)), PSLITE_SYSTEM, "Load it again");
  disk_watch(NULL, NULL);
  float value;
  assert_fails(perform(pslite_pull, worker, TRANSFER(KEY(0), OUT(&value, 4))), PSLITE_VALUES_LOST,
               "halfway");
  assert_ok(load(job, AT(folder)));
  assert_numbered(worker, 1, 1, 1);
  job_finish(job);
}

static void an_import_that_fails_does_not_stop_the_next(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  assert_ok(pslite_aggregate(job->servers[0]->node, &SUMMING(.app = 1)));
  pslite_worker *workers[] = {open_app(job, 0, 0, NULL), open_app(job, 0, 1, NULL)};
  for (size_t i = 0; i < 2; i++)
    push_numbered(workers[i], 1, 1, 1);
  assert_ok(save(job, AT(folder)));
  push_numbered(workers[1], 1, 1, 2);
  calls_left = 5; /* both files are found and verified, and then the first is imported */
  disk_watch(folder, fail_read_when_due);
  assert_fails(load(job, AT(folder)), PSLITE_SYSTEM, "only a part of application 0");
  disk_watch(NULL, NULL);
  assert_numbered(workers[1], 1, 1, 1);
  job_finish(job);
}

struct restart {
  struct job *job;
  const char *folder;
};

static void *serve_from_snapshot(void *context) {
  const struct restart *restart = context;
  expect_ok(
      pslite_aggregate(restart->job->servers[0]->node, &SUMMING(.snapshot = restart->folder)));
  return NULL;
}

static void *release_disk_soon(void *unused) {
  sleep_for(4 * A_MOMENT);
  release_disk();
  return unused;
}

static pslite_table *open_items(struct job *job) {
  pslite_table_options options = {
      .struct_size = sizeof options, .name = "items", .dim = 1, .lr = 1};
  pslite_table *table = NULL;
  assert_ok(pslite_table_open(job->workers[0]->node, &options, &table, NULL));
  return table;
}

static void a_save_waits_for_the_load_with_which_a_server_starts(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
  const uint64_t id = 7;
  float row;
  pslite_table_call pull = {
      .struct_size = sizeof pull, .ids = &id, .id_count = 1, .out = &row, .out_size = sizeof row};
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_table_pull(open_items(job), &pull, &ticket));
  assert_ok(settle(ticket));
  assert_ok(save(job, AT(folder, .table = "items")));
  job_finish(job);

  struct restart restart = {job_start(PLAN(.servers = 1, .workers = 1)), folder};
  hold_disk(folder, "openat");
  pthread_t serving = start_thread(serve_from_snapshot, &restart);
  await(disk_is_reached());
  open_items(restart.job);
  pthread_t releasing = start_thread(release_disk_soon, NULL);
  expect_ok(save(restart.job, AT(folder, .table = "items")));
  pthread_join(releasing, NULL);
  pthread_join(serving, NULL);
  job_finish(restart.job);
  json_t *manifest = json_load_file(path_in(folder, "manifest.json"), 0, NULL);
  size_t file_count =
      json_array_size(json_object_get(json_array_get(manifest_items(manifest), 0), "files"));
  json_decref(manifest);
  assert_int_equal(file_count, 1);
}

static void a_server_that_is_lost_during_a_load_fails_it_and_frees_the_others(void) {
  const char *folder = new_folder();
  struct job *job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  float value = 1;
  assert_ok(perform(pslite_push, open_app(job, 0, 0, pslite_place_by_range),
                    TRANSFER(KEY(0), VALUES(&value, 4))));
  assert_ok(save(job, AT(folder)));
  job_finish(job);
  job = summing_job(PLAN(.servers = 2, .workers = 1), SUMMING());
  pslite_worker *worker = open_app(job, 0, 0, pslite_place_by_range);
  hold_disk(folder, "pread");
  pslite_ticket *loading;
  assert_ok(pslite_load(job->workers[0]->node, AT(folder), &loading));
  await(disk_is_reached());
  pslite_ticket *pull = issue(pslite_pull, worker, TRANSFER(KEY(0), OUT(&value, 4)));
  member_leave(job->servers[1], "a test");
  assert_pending(pslite_wait(pull, A_MOMENT));
  release_disk();
  assert_fails(settle(loading), PSLITE_PEER_LOST, "server 1");
  assert_ok(settle(pull));
  assert_true(value == 0);
  job_finish_with(job, PSLITE_PEER_LOST);
}

/* ---- Folders ---- */

static void two_jobs_cannot_save_to_one_folder_at_once(void) {
  const char *folder = new_folder();
  struct job *jobs[2];
  for (size_t i = 0; i < 2; i++) {
    jobs[i] = summing_job(PLAN(.servers = 1, .workers = 1), SUMMING());
    push_numbered(open_app(jobs[i], 0, 0, NULL), KEY_COUNT, WIDTH, (float)i + 1);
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
  push_numbered(open_app(job, 0, 0, NULL), KEY_COUNT, WIDTH, 1);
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
      TEST(a_disk_that_is_full_at_any_call_leaves_the_old_snapshot),
      TEST(an_error_of_early_writeback_fails_the_save),
      TEST(files_and_folder_are_synced_before_the_rename_and_old_files_go_last),
      TEST(every_flipped_bit_is_noticed),
      TEST(a_refused_load_changes_no_server),
      TEST(another_declaration_is_refused),
      TEST(a_file_name_cannot_leave_the_folder),
      TEST(the_checksum_of_a_manifest_is_that_of_the_documented_text),
      TEST(a_checksum_does_not_depend_on_the_processor_or_on_the_pieces),
      TEST(a_save_overwrites_no_manifest_that_it_cannot_read),
      TEST(a_load_that_fails_halfway_serves_no_zeros_for_the_rest),
      TEST(an_import_that_fails_does_not_stop_the_next),
      TEST(a_save_waits_for_the_load_with_which_a_server_starts),
      TEST(a_server_that_is_lost_during_a_load_fails_it_and_frees_the_others),
      TEST(two_jobs_cannot_save_to_one_folder_at_once),
      TEST(a_folder_that_another_program_has_locked_is_read_and_tidied),
      TEST(servers_that_see_different_folders_are_told_so),
      TEST(a_server_can_confine_snapshots_to_one_folder),
      TEST(a_kill_before_any_file_call_leaves_the_old_snapshot_or_the_new_one),
  };
  if (argc > 5 && strcmp(argv[1], "--node") == 0)
    return run_node(argv + 2);
  return run_suite(argc, argv, tests, COUNT(tests));
}
