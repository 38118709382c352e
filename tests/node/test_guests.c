/* Guests: what they may do, what the servers hear of them, and what they leave behind. */
#include "pslite/inspect.h"
#include "support/job.h"
#include "support/requests.h"

#include <dirent.h>
#include <inttypes.h>
#include <malloc.h>

enum { APP = 100, HOLD = 1, BLOCK = 2 };

/* A handler for guests that keeps the requests with the command HOLD until their guest has gone. */
struct host {
  atomic_int latest_rank, handled;
  atomic_int gone_rank, finished, lost;
  atomic_int handled_when_told;
  atomic_bool is_blocked, is_open;
  pslite_request *_Atomic held;
};

static void handle(void *context, pslite_request *request) {
  struct host *host = context;
  host->latest_rank = request->worker;
  if (request->command == BLOCK) {
    host->is_blocked = true;
    wait_at_gate(&host->is_open);
  }
  host->handled++;
  if (request->command == HOLD)
    host->held = request;
  else
    expect_ok(pslite_reply(request, NULL));
}

static void worker_changed(void *context, int rank, pslite_peer_state state) {
  struct host *host = context;
  pslite_request *held = atomic_exchange(&host->held, NULL);
  if (held && expect(held->worker == rank))
    expect_ok(pslite_reject(held, "its guest has gone"));
  host->handled_when_told = host->handled;
  host->gone_rank = rank;
  if (state == PSLITE_PEER_STATE_LOST)
    host->lost++;
  else
    host->finished++;
}

static struct host *serve(struct job *job, struct job_member *server, uint32_t flags) {
  struct host *host = job_memory(job, sizeof *host);
  pslite_server_options options = {.struct_size = sizeof options,
                                   .app = APP,
                                   .flags = flags,
                                   .handle = handle,
                                   .worker_changed = worker_changed,
                                   .context = host};
  assert_ok(pslite_serve(server->node, &options));
  return host;
}

static void aggregate(struct job *job) {
  pslite_aggregate_options options = {.struct_size = sizeof options};
  for (int rank = 0; rank < job->server_count; rank++)
    assert_ok(pslite_aggregate(job->servers[rank]->node, &options));
}

static struct job_member *connect_guest(struct job *job) {
  struct job_member *guest = job_begin_guest(job, NULL);
  assert_ok(member_join(guest));
  return guest;
}

static pslite_status finish(struct job_member *member) {
  member_begin_finish(member);
  return member_join(member);
}

static pslite_worker *open_app(struct job_member *member, uint32_t app, pslite_placement place) {
  pslite_worker_options options = {.struct_size = sizeof options, .app = app, .placement = place};
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(member->node, &options, &worker));
  return worker;
}

static pslite_table *open_table(struct job_member *member) {
  pslite_table_options options = {
      .struct_size = sizeof options, .name = "items", .dim = 1, .lr = 1};
  pslite_table *table = NULL;
  assert_ok(pslite_table_open(member->node, &options, &table, NULL));
  return table;
}

typedef pslite_status table_function(pslite_table *, const pslite_table_call *, pslite_ticket **);

static pslite_status call_table(table_function *function, pslite_table *table, float rows[4]) {
  pslite_table_call call = {.struct_size = sizeof call, .ids = counting_keys(), .id_count = 4};
  call.values = call.out = rows;
  call.values_size = call.out_size = 4 * sizeof *rows;
  pslite_ticket *ticket = NULL;
  pslite_status status = function(table, &call, &ticket);
  return status == PSLITE_OK ? settle(ticket) : status;
}

static int guests_at(struct job_member *server) {
  return pslite_count(server->node, PSLITE_GUEST);
}

static void assert_undisturbed(struct job *job) {
  for (int i = 0; i < job->member_count; i++) {
    assert_int_equal(job->members[i].losses, 0);
    assert_int_equal(member_logged(&job->members[i], "guest"), 0);
  }
}

static void a_guest_shares_sums_and_tables_with_the_workers(void) {
  struct job *job =
      job_start(PLAN(.servers = 2, .workers = 1, .server_settings = {"PSLITE_THREADS=2"}));
  aggregate(job);
  struct job_member *guest = connect_guest(job);
  assert_int_equal(pslite_roles(guest->node), PSLITE_GUEST);
  assert_int_equal(pslite_rank(guest->node, PSLITE_GUEST), 1);
  assert_int_equal(pslite_rank(guest->node, PSLITE_WORKER), -1);
  assert_int_equal(pslite_count(guest->node, PSLITE_SERVER), 2);
  assert_int_equal(pslite_count(guest->node, PSLITE_WORKER), 1);
  assert_string_equal(member_peer(guest, PSLITE_SERVER, 1).van, test_van());

  const size_t count = 256 * KIB, size = count * sizeof(float);
  float *values = test_memory(size), *sums = test_memory(size);
  for (size_t i = 0; i < count; i++)
    values[i] = (float)i;
  const pslite_transfer *both = TRANSFER(KEYS(0, 8), VALUES(values, size), OUT(sums, size));
  assert_ok(perform(pslite_push_pull, open_app(job->workers[0], 0, NULL), both));
  assert_ok(perform(pslite_push_pull, open_app(guest, 0, NULL), both));
  for (size_t i = 0; i < count; i++)
    assert_true(sums[i] == 2 * values[i]);

  float rows[4] = {1, 2, 3, 4};
  assert_ok(call_table(pslite_table_push, open_table(guest), rows));
  assert_ok(call_table(pslite_table_pull, open_table(job->workers[0]), rows));
  assert_true(rows[0] == -1 && rows[3] == -4);
  assert_ok(pslite_barrier(job->workers[0]->node, PSLITE_WORKER));
  assert_ok(finish(guest));
  assert_undisturbed(job);
  job_finish(job);
}

static void what_counts_the_workers_is_refused_by_name(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1));
  aggregate(job);
  struct job_member *guest = connect_guest(job);
  pslite_node *node = guest->node;
  pslite_ticket *ticket = NULL;
  assert_fails(pslite_barrier(node, PSLITE_WORKER), PSLITE_INVALID, "no part in barriers");
  pslite_worker_options options = {.struct_size = sizeof options};
  pslite_group *group = NULL;
  assert_fails(pslite_group_open(node, &options, &group), PSLITE_INVALID, "no part in groups");
  pslite_communicator_options members = {.struct_size = sizeof members};
  pslite_communicator *communicator = NULL;
  assert_fails(pslite_communicator_open(node, &members, &communicator), PSLITE_INVALID,
               "no part in communicators");
  pslite_command command = {.struct_size = sizeof command, .roles = PSLITE_SERVER};
  assert_fails(pslite_send_command(node, &command, &ticket), PSLITE_INVALID, "no part in commands");
  pslite_snapshot_options snapshot = {.struct_size = sizeof snapshot, .path = "unused"};
  assert_fails(pslite_save(node, &snapshot, &ticket), PSLITE_INVALID, "no part in saving");
  assert_fails(call_table(pslite_table_push_round, open_table(guest), (float[4]){0}),
               PSLITE_INVALID, "no part in rounds");
  /* The application of the summing server's groups indexes its arrays by rank. */
  assert_fails(perform(pslite_push, open_app(guest, 1U << 31, NULL), TRANSFER(KEY(0))),
               PSLITE_REJECTED, "serves no guests");

  /* A worker's placement binds a guest, but a guest's binds nobody. */
  open_app(guest, 7, pslite_place_by_range);
  open_app(job->workers[0], 7, NULL);
  pslite_worker *worker = NULL;
  options = (pslite_worker_options){sizeof options, .app = 7, .placement = pslite_place_by_range};
  assert_fails(pslite_worker_open(node, &options, &worker), PSLITE_INVALID, "worker 0 has opened");
  assert_ok(finish(guest));
  job_finish(job);
}

static void a_handler_that_did_not_ask_for_guests_hears_of_none(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct host *host = serve(job, job->servers[0], 0);
  struct job_member *guest = connect_guest(job);
  pslite_ticket *ticket = issue(pslite_push, open_app(guest, APP, NULL), TRANSFER(KEY(0)));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_REJECTED, "PSLITE_SERVE_GUESTS");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_NOT_HANDLED);
  member_leave(guest, NULL);
  await(guests_at(job->servers[0]) == 0);
  sleep_for(A_MOMENT);
  assert_int_equal(host->handled + host->lost + host->finished, 0);
  job_finish(job);
}

static void a_handler_hears_that_a_guest_has_gone_after_its_last_request(void) {
  for (uint32_t flag = 0; flag <= PSLITE_CALLBACK_THREAD; flag++) {
    struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
    struct host *host = serve(job, job->servers[0], PSLITE_SERVE_GUESTS | flag);
    struct job_member *guest = connect_guest(job);
    assert_ok(perform(pslite_push, open_app(guest, APP, NULL), TRANSFER(KEY(0))));
    assert_int_equal(host->latest_rank, 2);
    assert_ok(finish(guest));
    await(host->finished == 1);
    assert_int_equal(host->gone_rank, 2);

    guest = connect_guest(job);
    pslite_worker *worker = open_app(guest, APP, NULL);
    issue(pslite_push, worker, TRANSFER(KEY(0), .command = HOLD));
    issue(pslite_push, worker, TRANSFER(KEY(0), .command = BLOCK));
    await(host->is_blocked);
    member_leave(guest, NULL);
    await(guests_at(job->servers[0]) == 0);
    sleep_for(A_MOMENT);
    assert_int_equal(host->lost, 0);
    host->is_open = true;
    await(host->lost == 1);
    assert_int_equal(host->gone_rank, 3);
    assert_int_equal(host->handled_when_told, 3);
    await(member_stats(job->servers[0]).requests_open == 0);
    assert_undisturbed(job);
    job_finish(job);
  }
}

static void a_guest_waits_for_the_start_and_outlives_the_end(void) {
  struct job *job = job_create(PLAN(.servers = 1, .workers = 1));
  member_begin_start(&job->members[0]);
  struct job_member *guest = job_begin_guest(job, NULL);
  sleep_for(A_MOMENT);
  assert_false(guest->returned);
  for (int i = 1; i < job->member_count; i++)
    member_begin_start(&job->members[i]);
  job_gather(job);
  assert_ok(member_join(guest));

  pslite_worker *worker = open_app(guest, APP, NULL);
  struct host *host = serve(job, job->servers[0], PSLITE_SERVE_GUESTS);
  pslite_ticket *ticket = issue(pslite_push, worker, TRANSFER(KEY(0), .command = HOLD));
  await(atomic_exchange(&host->held, NULL));
  for (int i = 0; i < job->member_count; i++)
    member_begin_finish(&job->members[i]);
  for (int i = 0; i < job->member_count; i++)
    assert_ok(member_join(&job->members[i]));
  pslite_status status = settle(ticket);
  assert_true(status == PSLITE_FINISHED || status == PSLITE_LINK_BROKEN);
  assert_fails(perform(pslite_push, worker, TRANSFER(KEY(0))), PSLITE_FINISHED,
               "the job has finished");
  assert_int_equal(member_peer(guest, PSLITE_SERVER, 0).state, PSLITE_PEER_STATE_FINISHED);
  assert_ok(finish(guest));
  assert_int_equal(guest->losses, 0);
  job_finish(job);
}

static void a_guest_follows_the_replacement_of_a_server(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct job_member *server = job->servers[0], *guest = connect_guest(job);
  member_leave(server, "it is tired");
  await(guest->losses == 1);
  struct job_member *later = connect_guest(job);
  pslite_worker *workers[] = {open_app(guest, APP, NULL), open_app(later, APP, NULL)};
  for (size_t i = 0; i < COUNT(workers); i++)
    assert_fails(perform(pslite_push, workers[i], TRANSFER(KEY(0))), PSLITE_PEER_LOST, "server 0");
  member_begin_start(server);
  assert_ok(member_join(server));
  struct host *host = serve(job, server, PSLITE_SERVE_GUESTS);
  await(guest->replacements == 1 && later->replacements == 1);
  for (size_t i = 0; i < COUNT(workers); i++)
    await(perform(pslite_push, workers[i], TRANSFER(KEY(0))) == PSLITE_OK);
  assert_int_equal(guests_at(server), 2);
  assert_ok(finish(guest));
  member_leave(later, NULL);
  await(host->finished == 1 && host->lost == 1);
  job_finish(job);
}

static void guests_beyond_the_limit_or_of_another_job_are_refused(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_MAX_GUESTS=1"}));
  assert_fails(member_join(job_begin_guest(job, "PSLITE_TOKEN=some-other-job's-token")),
               PSLITE_REFUSED, "token");
  assert_fails(member_join(job_begin_guest(job, "PSLITE_JOB_ID=other")), PSLITE_REFUSED, "job id");
  struct job_member *guest = connect_guest(job);
  for (int i = 0; i < 2; i++)
    assert_fails(member_join(job_begin_guest(job, NULL)), PSLITE_REFUSED, "PSLITE_MAX_GUESTS");
  assert_int_equal(member_logged(&job->members[0], "PSLITE_MAX_GUESTS"), 1);
  assert_ok(finish(guest));
  assert_ok(finish(connect_guest(job)));
  job_finish(job);
}

static void a_guest_encrypts_if_the_job_does(void) {
  if (!test_van_is("zmq"))
    return;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_ENCRYPT=1"}));
  serve(job, job->servers[0], PSLITE_SERVE_GUESTS);
  struct job_member *guest = connect_guest(job);
  assert_ok(perform(pslite_push, open_app(guest, APP, NULL), TRANSFER(KEY(0))));
  assert_ok(finish(guest));
  job_finish(job);
}

/* ---- What guests leave behind. The whole job runs in this process. ---- */

// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern size_t __sanitizer_get_current_allocated_bytes(void) __attribute__((weak));

static size_t heap_bytes(void) {
  if (__sanitizer_get_current_allocated_bytes)
    return __sanitizer_get_current_allocated_bytes();
  struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

static size_t count_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  assert_non_null(folder);
  size_t count = 0;
  while (readdir(folder)) // NOLINT(concurrency-mt-unsafe): no other thread has this stream
    count++;
  closedir(folder);
  return count;
}

static size_t count_shared_mappings(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  assert_non_null(maps);
  size_t count = 0;
  for (char line[512]; fgets(line, sizeof line, maps);)
    count += strstr(line, "/memfd:") != NULL;
  fclose(maps);
  return count;
}

/* Every second guest finishes. The others leave with a request that the handler holds. */
static void visit(struct job *job, struct job_member *guest, struct host *host, size_t count) {
  for (size_t i = 0; i < count; i++) {
    int gone = host->finished + host->lost;
    member_begin_start(guest);
    assert_ok(member_join(guest));
    assert_ok(call_table(pslite_table_pull, open_table(guest), (float[4]){0}));
    pslite_worker *worker = open_app(guest, APP, place_by_remainder);
    const size_t size = 64 * KIB;
    void *values = NULL;
    assert_ok(pslite_alloc(guest->node, size, &values));
    assert_ok(perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, size))));
    if (i % 2) {
      issue(pslite_push, worker, TRANSFER(KEY(0), .command = HOLD));
      await(host->held);
      member_leave(guest, NULL);
    } else {
      assert_ok(finish(guest));
    }
    await(host->finished + host->lost > gone);
  }
  await(guests_at(job->servers[0]) == 0 && member_stats(job->servers[0]).requests_open == 0);
}

enum counter { HEAP, DESCRIPTORS, MAPPINGS, HELD, PINNED, COUNTERS };

/* The pause lets the scheduler and the server close what the latest guest has left. */
static void measure(struct job_member *server, int64_t counters[COUNTERS]) {
  sleep_for(4 * A_MOMENT);
  pslite_stats stats = member_stats(server);
  counters[DESCRIPTORS] = (int64_t)count_descriptors();
  counters[MAPPINGS] = (int64_t)count_shared_mappings();
  counters[HELD] = (int64_t)stats.held_bytes;
  counters[PINNED] = (int64_t)stats.pinned_bytes;
  /* The RDMA van keeps a bounded list of its links' nonces. */
  counters[HEAP] = test_van_is("rdma") ? 0 : (int64_t)heap_bytes();
}

/* One heap block for each guest would exceed 16 bytes a guest. libfabric keeps each address. */
static bool leave_something(struct job *job, struct job_member *guest, struct host *host,
                            size_t count) {
  int64_t before[COUNTERS], growth[COUNTERS], allowance = test_van_is("fabric") ? 128 : 16;
  measure(job->servers[0], before);
  visit(job, guest, host, count);
  measure(job->servers[0], growth);
  bool has_grown = false;
  for (size_t i = 0; i < COUNTERS; i++) {
    growth[i] -= before[i];
    has_grown |= growth[i] > (i == HEAP ? allowance * (int64_t)count : 0);
  }
  print_message("%zu guests left %" PRId64 " heap bytes, %" PRId64 " descriptors, %" PRId64
                " mappings, %" PRId64 " held and %" PRId64 " pinned bytes\n",
                count, growth[HEAP], growth[DESCRIPTORS], growth[MAPPINGS], growth[HELD],
                growth[PINNED]);
  return has_grown;
}

/* A pool that reaches a new peak makes a counter grow too, but not with every batch of guests.
 * PSLITE_TEST_GUESTS sets the size of a batch. */
static void guests_leave_nothing_behind(void) {
  const char *wanted = getenv("PSLITE_TEST_GUESTS");
  const size_t count = wanted ? strtoul(wanted, NULL, 10) : rounds(30);
  allow_seconds(4 * patience() + (double)count);
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  aggregate(job);
  struct host *host = serve(job, job->servers[0], PSLITE_SERVE_GUESTS);
  struct job_member *guest = connect_guest(job);
  assert_ok(finish(guest));
  await(host->finished == 1);
  visit(job, guest, host, rounds(16));
  for (int batch = 1; leave_something(job, guest, host, count); batch++)
    assert_true(batch < 12);
  assert_undisturbed(job);
  job_finish(job);
}

static void the_report_of_a_job_lists_its_guests(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  struct job_member *guests[] = {connect_guest(job), connect_guest(job)};
  assert_ok(finish(guests[0]));
  guests[0] = connect_guest(job);
  char host[300], port[40];
  snprintf(host, sizeof host, "DMLC_PS_ROOT_URI=%s",
           member_peer(guests[0], PSLITE_SCHEDULER, 0).address);
  snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", job->port);
  pslite_options options = {.struct_size = sizeof options,
                            .settings = (const char *[]){host, port, NULL},
                            .flags = PSLITE_IGNORE_ENVIRONMENT};
  pslite_job_report *report = NULL;
  assert_ok(pslite_inspect_job(&options, patience(), &report));
  assert_int_equal(report->node_count, 3);
  assert_int_equal(report->guest_count, 2);
  assert_int_equal(report->guests[0]->roles, PSLITE_GUEST);
  assert_int_equal(report->guests[0]->worker_rank, 2);
  assert_int_equal(report->guests[1]->worker_rank, 3);
  pslite_free_report(report);
  for (size_t i = 0; i < COUNT(guests); i++)
    assert_ok(finish(guests[i]));
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_guest_shares_sums_and_tables_with_the_workers),
      TEST(what_counts_the_workers_is_refused_by_name),
      TEST(a_handler_that_did_not_ask_for_guests_hears_of_none),
      TEST(a_handler_hears_that_a_guest_has_gone_after_its_last_request),
      TEST(a_guest_waits_for_the_start_and_outlives_the_end),
      TEST(a_guest_follows_the_replacement_of_a_server),
      TEST(guests_beyond_the_limit_or_of_another_job_are_refused),
      TEST(a_guest_encrypts_if_the_job_does),
      TEST(guests_leave_nothing_behind),
      TEST(the_report_of_a_job_lists_its_guests),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
