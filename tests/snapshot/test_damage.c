/* Snapshots that are damaged, or that do not fit the job. */
#include "snapshot/format/checksum.h"
#include "snapshot/format/manifest.h"
#include "snapshot/rig.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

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
    push_numbered(workers[0], SAVED_KEYS, SAVED_WIDTH, 1);
    assert_ok(save(jobs[0], AT(folder)));
    push_numbered(workers[0], SAVED_KEYS, SAVED_WIDTH, 2);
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
    assert_numbered(workers[0], SAVED_KEYS, SAVED_WIDTH, 2);
  }
  push_numbered(workers[1], SAVED_KEYS, SAVED_WIDTH + 1,
                3); /* a key that had stayed would have SAVED_WIDTH */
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

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_flipped_bit_is_noticed),
      TEST(a_refused_load_changes_no_server),
      TEST(another_declaration_is_refused),
      TEST(a_file_name_cannot_leave_the_folder),
      TEST(the_checksum_of_a_manifest_is_that_of_the_documented_text),
      TEST(a_checksum_does_not_depend_on_the_processor_or_on_the_pieces),
      TEST(a_save_overwrites_no_manifest_that_it_cannot_read),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
