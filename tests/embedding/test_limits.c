/* The memory limit of a server's tables. */
#include "embedding/allowance.h"
#include "embedding/rig.h"
#include "snapshot/server/sources.h"

#include <sys/stat.h>
#include <unistd.h>

/* A row of one float32 counts for 36 bytes. */
#define ROOM_FOR_1000 "PSLITE_TABLE_MEMORY=36000"
#define ROOM_FOR_50000 "PSLITE_TABLE_MEMORY=1800000"

static void assert_refused(pslite_ticket *ticket) {
  assert_fails(settle(ticket), PSLITE_LIMIT, "PSLITE_TABLE_MEMORY");
}

static void a_full_server_refuses_only_new_rows_until_some_are_deleted(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {ROOM_FOR_1000}));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("first", 1)));
  pslite_table *other = open_table(job, 0, TABLE(COUNTING("other", 1)));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 1000)));
  assert_refused(start_ones(pslite_table_push, table, 0, 1001));
  assert_refused(start_ones(pslite_table_fill, table, 0, 1001));
  assert_refused(start_ones(pslite_table_push_round, table, 0, 1001));
  assert_refused(start_call(pslite_table_pull, other,
                            CALL(IDS(id_range(0, 1), 1), OUT(same_numbers(0, 1), 4))));
  assert_rows_are(table, 0, 1000, -1);
  assert_rows_are(table, 1000, 5000, 0);
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 1000)));
  assert_ok(settle(start_ones(pslite_table_push_round, table, 0, 1000)));
  assert_rows_are(table, 0, 1000, -3);
  assert_ok(settle(start_ones(pslite_table_delete, table, 0, 10)));
  assert_refused(start_ones(pslite_table_push, other, 0, 11));
  assert_ok(settle(start_ones(pslite_table_push, other, 0, 10)));
  job_finish(job);
}

static void rows_that_have_expired_make_room(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {ROOM_FOR_1000}));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("first", 1), .expire_after = 1));
  pslite_table *other = open_table(job, 0, TABLE(COUNTING("other", 1)));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 1000)));
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 0)));
  assert_ok(settle(start_ones(pslite_table_push, table, 1000, 1000)));
  assert_refused(start_ones(pslite_table_push, other, 0, 1000));
  for (int step = 0; step < 64; step++)
    assert_ok(settle(start_ones(pslite_table_push, table, 0, 0)));
  assert_ok(settle(start_ones(pslite_table_push, other, 0, 1000)));
  job_finish(job);
}

/* Only one of the two servers has the limit. */
static struct job *start_with_one_small_server(const char *setting) {
  struct job *job = job_create(PLAN(.servers = 2, .workers = 2));
  job->members[1].setting = setting;
  job_gather(job_begin(job));
  for (int rank = 0; rank < 2; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, NULL));
  return job;
}

/* The idle worker has last heard from the servers when they were nearly empty. */
static void a_refused_call_changes_no_server(void) {
  struct job *job = start_with_one_small_server(ROOM_FOR_1000);
  pslite_table *idle = open_table(job, 0, TABLE(COUNTING("items", 1)));
  pslite_table *busy = open_table(job, 1, TABLE(COUNTING("items", 1)));
  uint64_t end = 20;
  assert_ok(settle(start_ones(pslite_table_push, idle, 0, end)));
  pslite_table *tables[] = {busy, idle};
  for (size_t i = 0; i < COUNT(tables); i++) {
    while (settle(start_ones(pslite_table_push, tables[i], end, 20)) == PSLITE_OK)
      end += 20;
    assert_refused(start_ones(pslite_table_push, tables[i], 0, end + 20));
    assert_int_equal(count_rows(busy), end);
  }
  assert_in_range(end, 1950, 2050);
  pslite_ticket *round[] = {start_ones(pslite_table_push_round, idle, 0, end),
                            start_ones(pslite_table_push_round, busy, end, 100)};
  for (size_t i = 0; i < COUNT(round); i++)
    assert_refused(round[i]);
  assert_int_equal(count_rows(busy), end);
  assert_rows_are(busy, 0, end, -1);
  job_finish(job);
}

static void a_refused_call_of_several_pieces_changes_nothing_and_keeps_no_room(void) {
  struct job *job = start_with_one_small_server(ROOM_FOR_50000);
  pslite_table *first = open_table(job, 0, TABLE(COUNTING("items", 1)));
  pslite_table *second = open_table(job, 1, TABLE(COUNTING("items", 1)));
  assert_refused(start_ones(pslite_table_fill, first, 0, 110000));
  assert_refused(start_ones(pslite_table_push, first, 0, 110000));
  assert_int_equal(count_rows(first), 0);
  assert_ok(make_call(pslite_table_fill, second,
                      CALL(IDS(NULL, 99000), VALUES(same_numbers(5, 99000), 4 * (size_t)99000))));
  assert_rows_are(first, 0, 99000, 5);
  job_finish(job);
}

/* The server holds its answers back, as it does during a load. */
static void pushes_that_are_not_awaited_hold_bounded_memory(void) {
  const size_t dim = 4096, count = 128, size = 4 * dim * count;
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", dim)));
  struct source *source = sources_find(job->servers[0]->node, "items", -1);
  assert_true(source->ops->begin_load(source, true));
  struct outcome outcome = {0};
  const pslite_table_call *call =
      CALL(IDS(id_range(0, count), count), VALUES(test_memory(size), size), NOTE(&outcome));
  for (int i = 0; i < 24; i++)
    expect_ok(pslite_table_push(table, call, NULL));
  uint64_t held = member_stats(job->workers[0]).held_bytes;
  source->ops->end_load(source, LOAD_UNDONE, NULL);
  await(outcome.calls == 24);
  assert_int_equal(outcome.failures, 0);
  assert_in_range(held, size, 36 * MIB);
  job_finish(job);
}

/* ---- The system's memory, from files that follow the kernel's Documentation/admin-guide ---- */

static const char *root;

static void write_file(const char *name, const char *text) {
  char path[256];
  (void)snprintf(path, sizeof path, "%s/%s", root, name);
  for (char *slash = path + strlen(root) + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
    *slash = '\0';
    (void)mkdir(path, 0700);
  }
  FILE *file = fopen(path, "we");
  assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void write_mebibytes(const char *name, size_t count) {
  char text[32];
  (void)snprintf(text, sizeof text, "%zu\n", count * MIB);
  write_file(name, text);
}

/* The host has 16 GiB, of which 8 are available. */
static void make_system(const char *cgroups, const char *mounted, const char *type_and_options) {
  char mounts[512];
  root = make_folder();
  (void)snprintf(mounts, sizeof mounts,
                 "24 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
                 "30 24 0:26 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
                 "31 24 0:27 %s %s/cgroup rw,nosuid shared:9 - %s\n",
                 mounted, root, type_and_options);
  write_file("self/mountinfo", mounts);
  write_file("self/cgroup", cgroups);
  write_file("meminfo", "MemTotal:       16777216 kB\nMemFree:            1024 kB\n"
                        "MemAvailable:    8388608 kB\n");
}

static void assert_system_has(size_t limit, size_t free) {
  struct memory_files files;
  memory_files_find(root, &files);
  struct system_memory memory = system_memory_measure(&files);
  assert_int_equal(memory.limit, limit * MIB);
  assert_int_equal(memory.free, free * MIB);
  /* A save's buffer may take 4% of the state. */
  assert_true(memory.margin > memory.limit / 25);
}

static void the_fullest_cgroup_of_version_2_sets_the_limit(void) {
  make_system("0::/pod/server\n", "/", "cgroup2 cgroup2 rw,nsdelegate");
  write_file("cgroup/pod/server/memory.max", "max\n");
  assert_system_has(16384, 8192);
  write_mebibytes("cgroup/pod/server/memory.max", 1024);
  write_mebibytes("cgroup/pod/server/memory.current", 400);
  write_file("cgroup/pod/server/memory.stat", "anon 5\nfile 209715200\nshmem 104857600\n"
                                              "inactive_file 94371840\nactive_file 10485760\n");
  assert_system_has(1024, 724);
  write_mebibytes("cgroup/pod/memory.high", 4096);
  write_mebibytes("cgroup/pod/memory.current", 3896);
  assert_system_has(4096, 200);
  remove_folder(root);
}

static void a_container_of_version_1_finds_its_cgroup(void) {
  make_system("5:cpu:/other\n4:memory:/docker/a1/inner\n0::/unified\n", "/docker/a1",
              "cgroup cgroup rw,memory");
  write_file("cgroup/inner/memory.limit_in_bytes", "9223372036854771712\n");
  write_mebibytes("cgroup/inner/memory.usage_in_bytes", 300);
  write_file("cgroup/inner/memory.stat", "inactive_file 5\nhierarchical_memory_limit 1073741824\n"
                                         "total_inactive_file 104857600\ntotal_active_file 0\n");
  assert_system_has(1024, 824);
  write_mebibytes("cgroup/memory.limit_in_bytes", 1024);
  write_mebibytes("cgroup/memory.usage_in_bytes", 900);
  assert_system_has(1024, 124);
  remove_folder(root);
}

static void what_other_processes_take_counts_even_after_a_promise(void) {
  make_system("0::/\n", "/", "cgroup2 cgroup2 rw");
  write_mebibytes("cgroup/memory.max", 1024);
  write_mebibytes("cgroup/memory.current", 500);
  struct allowance allowance;
  struct error error;
  allowance_init(&allowance, 0, root);
  assert_int_equal(allowance_promise(&allowance, 400 * MIB, &error), PSLITE_OK);
  assert_int_equal(allowance_promise(&allowance, 100 * MIB, &error), PSLITE_LIMIT);
  assert_contains(error.text, "/cgroup, which is 1 GiB");
  assert_int_equal(allowance_offer(&allowance, 1, 1), 0);
  assert_int_equal(allowance_allocate(&allowance, 100 * MIB, &error), PSLITE_OK);
  write_mebibytes("cgroup/memory.current", 900);
  assert_int_equal(allowance_allocate(&allowance, 100 * MIB, &error), PSLITE_LIMIT);
  allowance_destroy(&allowance);
  remove_folder(root);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_full_server_refuses_only_new_rows_until_some_are_deleted),
      TEST(rows_that_have_expired_make_room),
      TEST(a_refused_call_changes_no_server),
      TEST(a_refused_call_of_several_pieces_changes_nothing_and_keeps_no_room),
      TEST(pushes_that_are_not_awaited_hold_bounded_memory),
      TEST(the_fullest_cgroup_of_version_2_sets_the_limit),
      TEST(a_container_of_version_1_finds_its_cgroup),
      TEST(what_other_processes_take_counts_even_after_a_promise),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
