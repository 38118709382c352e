/* The arguments and results of publishes and fetches, waits for a version, and memory limits. */
#include "memory/memory.h"
#include "node/node.h"
#include "publishing/layout.h"
#include "publishing/protocol.h"
#include "publishing/rig.h"

#include <math.h>

#define BYTES(tensor_name, memory, byte_count)                                                     \
  { .name = (tensor_name), .type = "bytes", .address = (memory), .size = (byte_count) }
#define FROM_ARRAY(array) .name = "policy", .tensors = (array), .tensor_count = COUNT(array)
#define INTO_ARRAY(array) .name = "policy", .out = (array), .out_count = COUNT(array)

static void wrong_calls_are_refused(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  char byte = 0, *long_name = memset(test_memory(257), 'a', 256);
  const struct {
    pslite_tensor second;
    const char *words;
  } cases[] = {
      {BYTES("a", &byte, 1), "two tensors with the name \"a\""},
      {BYTES(NULL, &byte, 1), "in `tensors[1]`, `name`"},
      {BYTES("b", NULL, 1), "`address` is NULL"},
      {BYTES("b", &byte, SIZE_MAX), "impossible size"},
      {{.name = "b", .type = "", .dimension_count = 1}, "`shape` is NULL"},
  };
  for (size_t i = 0; i < COUNT(cases); i++) {
    pslite_tensor tensors[] = {BYTES("a", &byte, 1), cases[i].second};
    assert_fails(publish(node, PUBLISH(FROM_ARRAY(tensors))), PSLITE_INVALID, cases[i].words);
  }
  pslite_tensor huge[] = {BYTES("a", &byte, (size_t)1 << 41)}, *allocated = NULL;
  assert_fails(publish(node, PUBLISH(FROM_ARRAY(huge))), PSLITE_LIMIT, "1 TiB for each server");
  assert_fails(publish(node, PUBLISH(.name = "")), PSLITE_INVALID, "`name`");
  assert_fails(fetch(node, FETCH(.name = long_name)), PSLITE_INVALID, "`name`");
  assert_fails(fetch(node, FETCH(.name = "a", .deadline = NAN)), PSLITE_INVALID, "`deadline`");
  assert_fails(fetch(node, FETCH(.name = "a", .out_count = 1)), PSLITE_INVALID, "`out` is NULL");
  assert_fails(fetch(node, FETCH(.name = "a", .allocated = &allocated)), PSLITE_INVALID, "either");
  assert_fails(pslite_publish(node, PUBLISH(.name = "a"), NULL), PSLITE_INVALID, "`ticket`");
  assert_fails(publish(job->servers[0]->node, PUBLISH(.name = "a")), PSLITE_INVALID, "no worker");
  assert_invalid(fetch(NULL, FETCH(.name = "a")));
  assert_invalid(fetch(node, NULL));
  job_finish(job);
}

static void a_server_that_holds_no_versions_is_named(void) {
  struct job *job =
      job_start(PLAN(.servers = 1, .workers = 1, .worker_settings = {"PSLITE_PEER_TIMEOUT=1"}));
  pslite_node *node = job->workers[0]->node;
  assert_fails(fetch(node, FETCH(.name = "a")), PSLITE_UNAVAILABLE, "has not answered for 1 s");
  member_begin_finish(job->servers[0]);
  assert_fails(publish(node, PUBLISH(.name = "a")), PSLITE_UNAVAILABLE, "\"a\": server 0 at");
  job_finish(job);
  job = job_start(PLAN(.joints = 1));
  assert_fails(fetch(job->workers[0]->node, FETCH(.name = "a")), PSLITE_UNAVAILABLE, "server too");
  job_finish(job);
}

static void a_different_out_is_named_and_not_written(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  const int64_t wide[] = {2, 3}, tall[] = {3, 2};
  char *in = patterned(48, 1), *out = patterned(48, 2);
  pslite_tensor given[] = {{"w", "float32", wide, 2, in, 24, NULL}, BYTES("b", in + 24, 24)};
  assert_ok(publish(node, PUBLISH(FROM_ARRAY(given))));
  const struct {
    pslite_tensor second;
    const char *words;
  } cases[] = {
      {{"w", "float32", tall, 2, out, 24, NULL},
       "\"w\": the version has float32[2, 3], but `out` has float32[3, 2]"},
      {{"w", "int32", wide, 2, out, 24, NULL}, "has float32[2, 3], but `out` has int32[2, 3]"},
      {{"w", "float32", wide, 1, out, 24, NULL}, "but `out` has float32[2]"},
      {{"w", "float32", wide, 2, out, 20, NULL}, "in 24 bytes, but `out` has float32[2, 3] in 20"},
      {{"v", "float32", wide, 2, out, 24, NULL},
       "`out` has no such tensor\n  \"v\": the version has no such tensor, but `out` has float32"},
  };
  for (size_t i = 0; i < COUNT(cases); i++) {
    pslite_tensor tensors[] = {BYTES("b", out + 24, 24), cases[i].second};
    assert_fails(fetch(node, FETCH(INTO_ARRAY(tensors))), PSLITE_WRONG_SIZE, cases[i].words);
    assert_true(pattern_matches(out, 48, 2));
  }
  assert_fails(fetch(node, FETCH(.name = "policy")), PSLITE_WRONG_SIZE, "in 2 tensors");
  job_finish(job);
}

static void tied_tensors_travel_once(void) {
  const size_t size = 256 * KIB;
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  char *first = patterned(size, 1), *second = patterned(size, 2), *third = patterned(size, 3);
  pslite_tensor tied[] = {BYTES("a", first, size), BYTES("none", NULL, 0), BYTES("b", first, size)};
  pslite_tensor apart[] = {BYTES("b", second, size), BYTES("a", third, size), tied[1]};
  assert_ok(publish(node, PUBLISH(FROM_ARRAY(tied))));
  assert_int_equal(stored_size(job), size);
  assert_ok(fetch(node, FETCH(INTO_ARRAY(apart))));
  assert_true(pattern_matches(second, size, 1) && pattern_matches(third, size, 1));

  pslite_tensor *allocated = NULL;
  size_t count = 0;
  assert_ok(
      fetch(node, FETCH(.name = "policy", .allocated = &allocated, .allocated_count = &count)));
  assert_int_equal(count, 3);
  assert_string_equal(allocated[2].name, "b");
  assert_string_equal(allocated[2].type, "bytes");
  assert_ptr_equal(allocated[0].address, allocated[2].address);
  assert_true(pattern_matches(allocated[2].address, allocated[2].size, 1));
  free(allocated);

  pattern_fill(third, size, 3);
  assert_ok(publish(node, PUBLISH(FROM_ARRAY(apart))));
  assert_ok(fetch(node, FETCH(INTO_ARRAY(tied))));
  assert_true(pattern_matches(first, size, 3));
  job_finish(job);
}

static void small_tensors_share_requests(void) {
  enum { TENSOR_COUNT = 2000 };
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_tensor given[TENSOR_COUNT], out[TENSOR_COUNT];
  for (size_t i = 0; i < TENSOR_COUNT; i++) {
    char *name = test_memory(8);
    size_t size = i % 500 ? i % 700 : 20 * KIB;
    (void)snprintf(name, 8, "%zu", i);
    given[i] = (pslite_tensor)BYTES(name, patterned(size + 1, i), size);
    out[i] = (pslite_tensor)BYTES(name, test_memory(size + 1), size);
  }
  assert_ok(publish(job->workers[0]->node, PUBLISH(FROM_ARRAY(given))));
  assert_ok(fetch(job->workers[0]->node, FETCH(INTO_ARRAY(out))));
  for (size_t i = 0; i < TENSOR_COUNT; i++) {
    assert_true(memcmp(out[i].address, given[i].address, out[i].size) == 0);
    assert_int_equal(((char *)out[i].address)[out[i].size], 0);
  }
  assert_in_range(member_stats(job->workers[0]).requests, 1, 100);
  job_finish(job);
}

static void one_node_publishes_in_the_order_of_its_calls(void) {
  struct job *job = start_hosts(PLAN(.servers = 2, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  struct model *large = make_model(1, MIB), *small = make_model(1, 8);
  pslite_ticket *first = start_publish(node, PUBLISH(FROM(large)));
  assert_int_equal(publish_stamp(node, small, 7), 2);
  assert_ok(settle(first));
  assert_int_equal(fetch_stamp(node, small, 7), 2);
  uint64_t version = 0;
  assert_ok(publish(node, PUBLISH(.name = "another name", .version = &version)));
  assert_int_equal(version, 1);
  job_finish(job);
}

/* ---- Waiting ---- */

static void await_waits(struct job *job, uint64_t count) {
  await(member_stats(job->servers[0]).requests_open == count);
}

static void a_fetch_waits_for_a_version_without_polling(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 2));
  pslite_node *trainer = job->workers[0]->node, *reader = job->workers[1]->node;
  struct model *model = make_model(1, KIB), *out = make_model(1, KIB);
  pslite_ticket *ticket = start_fetch(reader, FETCH(INTO(out)));
  await(member_stats(job->workers[1]).requests == 2);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_int_equal(member_stats(job->workers[1]).requests, 2);
  publish_stamp(trainer, model, 1);
  assert_ok(settle(ticket));

  ticket = start_fetch(reader, FETCH(INTO(out), .newer_than = 2));
  publish_stamp(trainer, model, 2);
  assert_pending(pslite_wait(ticket, A_MOMENT));
  publish_stamp(trainer, model, 3);
  assert_ok(settle(ticket));
  assert_int_equal(out->version, 3);
  assert_int_equal(stamp_of(out->tensors, out->count), 3);

  assert_fails(fetch(reader, FETCH(INTO(out), .newer_than = 3, .deadline = A_MOMENT)),
               PSLITE_TIMED_OUT, "deadline passed");
  await_waits(job, 0);
  ticket = start_fetch(reader, FETCH(.name = "absent"));
  assert_pending(pslite_wait(ticket, A_MOMENT));
  await_waits(job, 1);
  assert_ok(pslite_cancel(ticket));
  assert_fails(settle(ticket), PSLITE_CANCELLED, "fetching \"absent\"");
  await_waits(job, 0);
  job_finish(job);
}

static void waits_fail_when_no_publisher_is_left(void) {
  for (int is_lost = 0; is_lost <= 1; is_lost++) {
    struct job *job = start_hosts(PLAN(.servers = 1, .workers = 3));
    struct model *model = make_model(1, KIB);
    publish_stamp(job->workers[0]->node, model, 1);
    const pslite_fetch_options *next = FETCH(INTO(model), .newer_than = 1);
    pslite_ticket *ticket = start_fetch(job->workers[1]->node, next);
    if (is_lost)
      member_leave(job->workers[0], "a test");
    else
      member_begin_finish(job->workers[0]);
    assert_pending(pslite_wait(ticket, A_MOMENT));
    pslite_status status = is_lost ? PSLITE_PEER_LOST : PSLITE_FINISHED;
    assert_fails(fetch(job->workers[2]->node, next), status, "no node is left to publish");
    assert_fails(settle(ticket), status, "no node is left to publish");
    assert_int_equal(fetch_stamp(job->workers[1]->node, model, 1), 1);
    job_finish_with(job, is_lost ? PSLITE_PEER_LOST : PSLITE_OK);
  }
}

static void a_wait_lasts_while_a_guest_is_the_publisher(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 2));
  struct job_member *guest = connect_guest(job);
  struct model *model = make_model(1, KIB), *out = make_model(1, KIB);
  assert_int_equal(publish_stamp(guest->node, model, 1), 1);
  member_begin_finish(job->workers[0]);
  pslite_ticket *ticket = start_fetch(job->workers[1]->node, FETCH(INTO(out), .newer_than = 1));
  assert_pending(pslite_wait(ticket, A_MOMENT));
  assert_int_equal(publish_stamp(guest->node, model, 2), 2);
  assert_ok(settle(ticket));
  ticket = start_fetch(job->workers[1]->node, FETCH(INTO(out), .newer_than = 2));
  member_begin_finish(guest);
  assert_ok(member_join(guest));
  assert_fails(settle(ticket), PSLITE_FINISHED, "no node is left to publish");
  job_finish(job);
}

static void a_node_that_ends_fails_its_own_waits(void) {
  struct job *job = start_hosts(PLAN(.servers = 1, .workers = 3));
  struct outcome finished = {0}, left = {0};
  assert_ok(pslite_fetch(job->workers[1]->node, FETCH(.name = "a", NOTE(&finished)), NULL));
  assert_ok(pslite_fetch(job->workers[2]->node, FETCH(.name = "a", NOTE(&left)), NULL));
  await_waits(job, 2);
  member_begin_finish(job->workers[1]);
  await(finished.calls);
  assert_int_equal(finished.status, PSLITE_FINISHED);
  member_leave(job->workers[2], "a test");
  assert_int_equal(left.failures, 1);
  await_waits(job, 0);
  job_finish_with(job, PSLITE_PEER_LOST);
}

/* ---- Memory ---- */

static void versions_and_tables_share_the_memory_limit(void) {
  struct job *job =
      start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=1M"}));
  pslite_node *node = job->workers[0]->node;
  pslite_tensor half[] = {BYTES("a", patterned(MIB / 2, 1), MIB / 2)};
  for (int i = 0; i < 4; i++)
    assert_ok(publish(node, PUBLISH(FROM_ARRAY(half))));
  pslite_table *table = open_table(job, 0, TABLE(COUNTING("items", 1)));
  assert_fails(settle(start_ones(pslite_table_push, table, 0, 20000)), PSLITE_LIMIT, "");
  assert_ok(settle(start_ones(pslite_table_push, table, 0, 1000)));
  pattern_fill(half[0].address, MIB / 2, 2);
  assert_fails(publish(node, PUBLISH(FROM_ARRAY(half))), PSLITE_LIMIT, "PSLITE_TABLE_MEMORY");
  uint64_t version = 0;
  assert_ok(fetch(node, FETCH(INTO_ARRAY(half), .version = &version)));
  assert_int_equal(version, 4);
  assert_true(pattern_matches(half[0].address, MIB / 2, 1));
  assert_ok(publish(node, PUBLISH(.name = "policy")));
  await(stored_size(job) == 36000);
  job_finish(job);
}

static void trim(struct memory *memory) {
  for (int i = 0; i <= IDLE_TRIMS; i++)
    memory_trim(memory);
}

/* Each buffer takes a slab of its own. */
static void a_server_keeps_the_pages_of_one_dropped_version(void) {
  const size_t size = 33 * MIB;
  struct settings settings = {0};
  struct log *log = log_create(NULL, NULL);
  struct memory *memory = NULL;
  struct error error;
  struct buffer buffers[3];
  assert_int_equal(memory_create(&settings, log, &memory, &error), PSLITE_OK);
  for (size_t i = 0; i < COUNT(buffers); i++) {
    assert_false(memory_reuse_storage(memory, size, &buffers[i]));
    assert_int_equal(memory_get_storage(memory, size, &buffers[i], &error), PSLITE_OK);
  }
  memory_put_storage(memory, &buffers[1]);
  memory_put_storage(memory, &buffers[2]);
  trim(memory);
  assert_true(memory_reuse_storage(memory, size, &buffers[1]));
  assert_false(memory_reuse_storage(memory, size, &buffers[2]));
  memory_put_storage(memory, &buffers[0]);
  memory_put_storage(memory, &buffers[1]);
  trim(memory);
  assert_false(memory_reuse_storage(memory, size, &buffers[0]));
  memory_destroy(memory);
  log_destroy(log);
}

/* ---- Malformed input ---- */

static void malformed_requests_are_answered(void) {
  struct job *job =
      start_hosts(PLAN(.servers = 1, .workers = 1, .settings = {"PSLITE_TABLE_MEMORY=1M"}));
  pslite_node *node = job->workers[0]->node;
  struct model *model = make_model(1, KIB);
  publish_stamp(node, model, 1);
  pslite_worker *worker = job_open_worker(job, 0, PUBLISHING_APP, 0);
  const issuer calls[] = {pslite_push, pslite_pull, pslite_push_pull, pslite_push_pull};
  const size_t sizes[] = {0, 8, sizeof(struct order), sizeof(struct home_request), 1024};
  uint64_t random = test_seed(), words[128];
  for (size_t i = 0; i < rounds(1500); i++) {
    for (size_t word = 0; word < COUNT(words); word++)
      words[word] = word < 8 ? random_below(&random, 3) << 8 * random_below(&random, 2) : 0;
    int32_t command = (int32_t)random_below(&random, 13) - 10;
    pslite_status status =
        perform(calls[i % COUNT(calls)], worker,
                TRANSFER(KEYS(0, 1 + (i % 7 == 0)),
                         VALUES(words, sizes[random_below(&random, COUNT(sizes))]),
                         .command = command == HOME_WAIT ? HOME_FIND : command,
                         .tag = random_below(&random, 3)));
    assert_true(status == PSLITE_OK || status == PSLITE_REFUSED || status == PSLITE_VALUES_LOST ||
                status == PSLITE_LIMIT);
  }
  assert_int_equal(fetch_stamp(node, model, 1), 1);
  job_finish(job);
}

static void a_damaged_tensor_list_stays_within_its_bounds(void) {
  struct model *model = make_model(test_seed(), KIB);
  struct tensor_list valid = {0}, read = {0};
  struct error error;
  assert_int_equal(tensor_list_make(model->tensors, 4, "tensors", &valid, &error), PSLITE_OK);
  uint64_t random = test_seed();
  for (size_t i = 0; i < rounds(3000); i++) {
    char *byte = &valid.encoding[random_below(&random, valid.encoding_size)], before = *byte;
    *byte = (char)random_next(&random);
    size_t size = i % 4 ? valid.encoding_size : random_below(&random, valid.encoding_size);
    pslite_status status = tensor_list_read(valid.encoding, size, &read, &error);
    for (size_t j = 0; status == PSLITE_OK && j < read.count; j++)
      assert_true(read.offsets[j] + read.tensors[j].size <= read.data_size);
    if (status == PSLITE_OK)
      (void)tensor_list_match(&read, &read, &error);
    tensor_list_clear(&read);
    *byte = before;
  }
  tensor_list_clear(&valid);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(wrong_calls_are_refused),
      TEST(a_server_that_holds_no_versions_is_named),
      TEST(a_different_out_is_named_and_not_written),
      TEST(tied_tensors_travel_once),
      TEST(small_tensors_share_requests),
      TEST(one_node_publishes_in_the_order_of_its_calls),
      TEST(a_fetch_waits_for_a_version_without_polling),
      TEST(waits_fail_when_no_publisher_is_left),
      TEST(a_wait_lasts_while_a_guest_is_the_publisher),
      TEST(a_node_that_ends_fails_its_own_waits),
      TEST(versions_and_tables_share_the_memory_limit),
      TEST(a_server_keeps_the_pages_of_one_dropped_version),
      TEST(malformed_requests_are_answered),
      TEST(a_damaged_tensor_list_stays_within_its_bounds),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
