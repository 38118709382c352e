/* A worker gives a request up while a handler is reading its values, and then reuses the buffer. */
#include "support/probe.h"

#define STALL 1

struct reader {
  atomic_bool begun, open;
  atomic_int ended, wrong;
  _Atomic uint64_t seed;
};

static void read_slowly(struct reader *reader, const pslite_request *request, size_t offset,
                        const void *bytes, size_t size) {
  uint64_t seed = reader->seed;
  if (request->command == STALL) {
    reader->begun = true;
    wait_at_gate(&reader->open);
  }
  reader->wrong += !pattern_matches_at(bytes, offset, size, request->command == STALL ? 1 : seed);
}

static void read_chunk(void *context, pslite_request *request, size_t offset, const void *bytes,
                       size_t size) {
  read_slowly(context, request, offset, bytes, size);
}

static void note_end(void *context, pslite_request *request) {
  (void)request;
  ((struct reader *)context)->ended++;
}

static void read_whole(void *context, pslite_request *request) {
  if (request->values)
    read_slowly(context, request, 0, request->values, request->values_size);
  note_end(context, request);
  expect_ok(pslite_reply(request, NULL));
}

static void push_pattern(pslite_worker *worker, struct reader *reader, char *values, size_t size,
                         uint64_t seed) {
  pslite_status status = PSLITE_OK;
  reader->seed = seed;
  pattern_fill(values, size, seed);
  await((status = perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, size)))) !=
        PSLITE_LINK_BROKEN);
  assert_ok(status);
}

static void give_up_and_overwrite(size_t size, bool in_chunks) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 1));
  pslite_node *node = job->workers[0]->node;
  struct reader *reader = job_memory(job, sizeof *reader);
  pslite_worker *worker = job_serve(job, (pslite_server_options){
                                             .handle = read_whole,
                                             .chunk = in_chunks ? read_chunk : NULL,
                                             .abandon = in_chunks ? note_end : NULL,
                                             .context = reader,
                                         });
  void *values = NULL, *neighbour = NULL;
  assert_ok(pslite_alloc(node, size, &values));
  assert_ok(pslite_alloc(node, size, &neighbour));
  pattern_fill(neighbour, size, 9);
  pattern_fill(values, size, 1);
  pslite_ticket *ticket =
      issue(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, size), .command = STALL));
  await(reader->begun);
  assert_ok(pslite_cancel(ticket));
  assert_fails(settle(ticket), PSLITE_CANCELLED, "");
  assert_true(pattern_matches(values, size, 1) && pattern_matches(neighbour, size, 9));
  pattern_fill(values, size, 2);
  reader->open = true;
  await(reader->ended == 1);
  assert_int_equal(reader->wrong, 0);

  push_pattern(worker, reader, values, size, 3);
  push_pattern(worker, reader, neighbour, size, 4);
  assert_ok(pslite_free(node, values));
  assert_ok(pslite_free(node, neighbour));
  assert_ok(pslite_alloc(node, size, &values));
  uint64_t copied = member_stats(job->workers[0]).copied_bytes;
  push_pattern(worker, reader, values, size, 5);
  assert_int_equal(reader->wrong, 0);
  if (test_van_is("shm"))
    assert_int_equal(member_stats(job->workers[0]).copied_bytes, copied);
  job_finish(job);
}

struct store {
  struct reader reader;
  char *bytes;
};

static void *place_in_store(void *context, pslite_request *request) {
  return request->command == STALL ? NULL : ((struct store *)context)->bytes;
}

/* The server is stalled in another request, and comes to this one after it was given up. */
static void a_placed_buffer_never_gets_what_was_written_later(void) {
  const size_t size = 256 * KIB;
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2));
  struct store *store = job_memory(job, sizeof *store);
  store->bytes = job_memory(job, size);
  store->reader.seed = 1;
  pslite_worker *worker = job_serve(job, (pslite_server_options){.handle = read_whole,
                                                                 .place = place_in_store,
                                                                 .abandon = note_end,
                                                                 .context = store});
  void *values = NULL;
  assert_ok(pslite_alloc(job->workers[0]->node, size, &values));
  push_pattern(worker, &store->reader, values, size, 1);
  pslite_ticket *blocker = issue(pslite_push, job_open_worker(job, 1, job->last_app, 0),
                                 TRANSFER(KEY(1), VALUES(patterned(8, 1), 8), .command = STALL));
  await(store->reader.begun);
  assert_fails(
      perform(pslite_push, worker, TRANSFER(KEY(0), VALUES(values, size), .deadline = A_MOMENT)),
      PSLITE_TIMED_OUT, "");
  pattern_fill(values, size, 2);
  store->reader.open = true;
  assert_ok(settle(blocker));
  await(perform(pslite_push, worker, TRANSFER(KEY(0))) == PSLITE_OK);
  assert_true(store->reader.wrong == 0 && pattern_matches(store->bytes, size, 1));
  job_finish(job);
}

static void a_handler_never_sees_what_was_written_later(void) {
  give_up_and_overwrite(100 * KIB + 8, false);
  give_up_and_overwrite(12 * MIB, false);
}

static void a_chunk_handler_never_sees_what_was_written_later(void) {
  give_up_and_overwrite(12 * MIB, true);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(a_handler_never_sees_what_was_written_later),
      TEST(a_chunk_handler_never_sees_what_was_written_later),
      TEST(a_placed_buffer_never_gets_what_was_written_later),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
