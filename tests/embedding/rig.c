#include "embedding/rig.h"

#include <ftw.h>

struct job *start_hosts(const struct job_plan *plan) {
  struct job *job = job_start(plan);
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, NULL));
  return job;
}

int add_host(struct job *job) {
  pslite_node *node = job_add_server(job)->node;
  assert_ok(pslite_aggregate(node, NULL));
  return pslite_rank(node, PSLITE_SERVER);
}

void replace_member(struct job_member *member, const char *rank_setting) {
  struct job *job = member->job;
  int before[JOB_MAX_RANKS];
  for (int rank = 0; rank < job->worker_count; rank++)
    before[rank] = job->workers[rank]->replacements;
  if (member->node)
    member_leave(member, "a test");
  member->setting = rank_setting;
  member_begin_start(member);
  assert_ok(member_join(member));
  for (int rank = 0; rank < job->worker_count; rank++)
    await(job->workers[rank] == member || job->workers[rank]->replacements > before[rank]);
}

pslite_table *open_table(struct job *job, int rank, const pslite_table_options *options) {
  pslite_table *table = NULL;
  assert_ok(pslite_table_open(job->workers[rank]->node, options, &table, NULL));
  return table;
}

pslite_ticket *start_call(table_function function, pslite_table *table,
                          const pslite_table_call *call) {
  pslite_ticket *ticket = NULL;
  assert_ok(function(table, call, &ticket));
  return ticket;
}

pslite_status make_call(table_function function, pslite_table *table,
                        const pslite_table_call *call) {
  pslite_ticket *ticket = NULL;
  pslite_status status = function(table, call, &ticket);
  return status == PSLITE_OK ? settle(ticket) : status;
}

uint64_t *id_range(uint64_t first, size_t count) {
  uint64_t *ids = test_memory((count + 1) * sizeof *ids);
  for (size_t i = 0; i < count; i++)
    ids[i] = first + i;
  return ids;
}

float *same_numbers(float number, size_t count) {
  float *numbers = test_memory((count + 1) * sizeof *numbers);
  for (size_t i = 0; i < count; i++)
    numbers[i] = number;
  return numbers;
}

pslite_ticket *start_ones(table_function function, pslite_table *table, uint64_t first,
                          size_t count) {
  return start_call(
      function, table,
      CALL(IDS(id_range(first, count), count), VALUES(same_numbers(1, count), 4 * count)));
}

void assert_rows_are(pslite_table *table, uint64_t first, size_t count, float expected) {
  float *rows = same_numbers(77, count);
  assert_ok(make_call(pslite_table_pull, table,
                      CALL(IDS(id_range(first, count), count), OUT(rows, 4 * count),
                           .flags = PSLITE_CREATE_NO_ROWS)));
  for (size_t i = 0; i < count; i++)
    if (rows[i] != expected)
      fail_msg("row %zu is %g, not %g", (size_t)first + i, rows[i], expected);
}

uint64_t count_rows(pslite_table *table) {
  uint64_t count = UINT64_MAX;
  assert_ok(make_call(pslite_table_count, table, CALL(.found_count = &count)));
  return count;
}

const char *make_folder(void) {
  static const char pattern[] = "/tmp/pslite-test-XXXXXX";
  char *path = memcpy(test_memory(sizeof pattern), pattern, sizeof pattern);
  assert_non_null(mkdtemp(path));
  return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
  (void)status;
  (void)kind;
  (void)place;
  return remove(path);
}

void remove_folder(const char *path) {
  assert_int_equal(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}
