#include "snapshot/rig.h"

#include "snapshot/format/tensor_reader.h"

#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <sys/stat.h>

static char root[PATH_MAX];

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *place) {
  (void)facts;
  (void)kind;
  (void)place;
  return remove(path);
}

static void remove_root(void) {
  disk_watch(NULL, NULL);
  (void)nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

const char *new_folder(void) {
  if (!*root) {
    char made[] = P_tmpdir "/pslite-snapshot-XXXXXX";
    assert_true(mkdtemp(made) && realpath(made, root));
    assert_int_equal(atexit(remove_root), 0);
  }
  const char *folder = mkdtemp((char *)path_in(root, "XXXXXX"));
  assert_non_null(folder);
  return folder;
}

const char *path_in(const char *folder, const char *name) {
  char *path = test_memory(PATH_MAX);
  (void)snprintf(path, PATH_MAX, "%s/%s", folder, name);
  return path;
}

static size_t match(const char *folder, const char *pattern, char *first) {
  glob_t found = {0};
  size_t count = glob(path_in(folder, pattern), 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  if (count && first)
    (void)snprintf(first, PATH_MAX, "%s", found.gl_pathv[0]);
  globfree(&found);
  return count;
}

size_t count_matches(const char *folder, const char *pattern) {
  return match(folder, pattern, NULL);
}

const char *only_match(const char *folder, const char *pattern) {
  char *path = test_memory(PATH_MAX);
  assert_int_equal(match(folder, pattern, path), 1);
  return path;
}

void write_file(const char *path, const char *text) {
  FILE *file = fopen(path, "we");
  assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

struct job *summing_job(const struct job_plan *plan, pslite_aggregate_options options) {
  struct job *job = job_start(plan);
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, &options));
  return job;
}

void replace_server_1(struct job *job) {
  struct job_member *member = job->servers[1];
  int before = job->workers[0]->replacements;
  member_leave(member, "a test");
  member->setting = "PSLITE_RANK=1";
  member_begin_start(member);
  assert_ok(member_join(member));
  await(job->workers[0]->replacements > before);
}

pslite_worker *open_app(struct job *job, int rank, uint32_t app, pslite_placement placement) {
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = app, .placement = placement};
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(job->workers[rank]->node, &options, &worker));
  return worker;
}

pslite_ticket *start_save(struct job *job, const pslite_snapshot_options *options) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_save(job->workers[0]->node, options, &ticket));
  return ticket;
}

pslite_status save(struct job *job, const pslite_snapshot_options *options) {
  return settle(start_save(job, options));
}

pslite_status load(struct job *job, const pslite_snapshot_options *options) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_load(job->workers[0]->node, options, &ticket));
  return settle(ticket);
}

uint64_t spread_key(size_t index) {
  return index * UINT64_C(0x9e3779b97f4a7c15);
}

pslite_transfer numbered(size_t count, size_t width, float base) {
  uint64_t *keys = test_memory(count * sizeof *keys);
  float *values = test_memory(count * width * sizeof *values);
  for (size_t i = 0; i < count; i++) {
    keys[i] = spread_key(i);
    for (size_t j = 0; j < width; j++)
      values[i * width + j] = base + (float)(i + j);
  }
  return *TRANSFER(.keys = keys, .key_count = count,
                   VALUES(values, count * width * sizeof *values));
}

void push_numbered(pslite_worker *worker, size_t count, size_t width, float base) {
  pslite_transfer push = numbered(count, width, base);
  push.command = PSLITE_COMMAND_RESTORE;
  assert_ok(perform(pslite_push, worker, &push));
}

void assert_numbered(pslite_worker *worker, size_t count, size_t width, float base) {
  pslite_transfer pull = numbered(count, width, base);
  pull.out = test_memory(pull.values_size);
  pull.out_size = pull.values_size;
  assert_ok(perform(pslite_pull, worker, &pull));
  assert_true(memcmp(pull.out, pull.values, pull.out_size) == 0);
}

static pslite_status note_base(void *context, struct records *records, size_t read_size,
                               struct error *error) {
  (void)read_size;
  (void)error;
  float *bases = context;
  for (size_t i = 0; i < records->count; i++)
    for (size_t index = 0; index < SAVED_KEYS; index++)
      if (spread_key(index) == ((const uint64_t *)records->columns[0])[i])
        bases[index] = ((const float *)records->columns[2])[i * SAVED_WIDTH] - (float)index;
  return PSLITE_OK;
}

int saved_base(const char *path) {
  assert_ok(pslite_check_snapshot(path, NULL, NULL, NULL));
  struct folder folder;
  struct error error;
  struct item item;
  json_t *manifest;
  float bases[SAVED_KEYS] = {0};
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
  for (size_t i = 0; i < SAVED_KEYS; i++)
    assert_true(bases[i] == bases[0]);
  return (int)bases[0];
}

static const char *held_call;
static atomic_bool is_reached, is_released;

static int wait_for_release(const char *call, const char *path) {
  if (strcmp(call, held_call) == 0 && strstr(path, ".safetensors")) {
    is_reached = true;
    wait_at_gate(&is_released);
  }
  return 0;
}

void hold_disk(const char *folder, const char *call) {
  held_call = call;
  is_reached = is_released = false;
  disk_watch(folder, wait_for_release);
}

bool disk_is_reached(void) {
  return is_reached;
}

void release_disk(void) {
  disk_watch(NULL, NULL);
  is_released = true;
}
