/* The ways in which a server takes values and answers. */
#include "support/probe.h"
#include "support/store.h"

static const size_t sizes[] = {40, 5000, 100 * KIB, 3 * MIB + 8};

/* Values in each kind of memory, since a van may lend the sender's own. */
static char *values_for(struct job *job, size_t size, bool allocated) {
  void *values = NULL;
  if (!allocated)
    return patterned(size, PROBE_SEED);
  assert_ok(pslite_alloc(job->workers[0]->node, size, &values));
  pattern_fill(values, size, PROBE_SEED);
  return values;
}

/* Enough traffic to reuse whatever buffers earlier requests have given back. */
static void churn(struct probe *probe) {
  char *noise = patterned(MIB, 1);
  for (size_t i = 0; i < 8; i++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), VALUES(noise, MIB)), NULL));
  for (size_t i = 0; i < 200; i++)
    assert_ok(pslite_push(probe->worker, TRANSFER(KEY(0), VALUES(noise, 4000)), NULL));
  assert_ok(pslite_wait_all(probe->worker, patience()));
}

static void every_kind_of_handler_sends_every_kind_of_answer(void) {
  for (enum store_kind kind = 0; kind < STORE_KIND_COUNT; kind++) {
    pslite_worker *worker = store_open(job_shared(), kind);
    for (int reply = 0; reply < STORE_REPLY_COUNT; reply++)
      for (size_t size = 0; size < MIB; size = size * 500 + 602) {
        char *out = test_memory(size);
        assert_ok(perform(pslite_push_pull, worker,
                          TRANSFER(KEYS(0, 2), VALUES(patterned(size, size + kind), size),
                                   OUT(out, size), .command = reply)));
        assert_true(pattern_matches(out, size, size + kind));
      }
  }
}

static void answers_may_come_later_and_in_any_order(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *tickets[COUNT(sizes)];
  char *outs[COUNT(sizes)];
  for (size_t i = 0; i < COUNT(sizes); i++) {
    outs[i] = test_memory(sizes[i]);
    tickets[i] = issue(pslite_pull, probe->worker,
                       TRANSFER(KEY(2 * i), OUT(outs[i], sizes[i]), .command = PROBE_HOLD));
  }
  for (size_t i = COUNT(sizes); i-- > 0;) {
    assert_pending(pslite_test(tickets[i]));
    probe_answer(probe, i);
    assert_ok(settle(tickets[i]));
    assert_true(pattern_matches(outs[i], sizes[i], 2 * i));
  }
}

static void a_rejection_names_the_server_and_gives_its_message(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *ticket =
      issue(pslite_pull, probe->worker,
            TRANSFER(KEYS(0, 2), OUT(test_memory(16), 16), .command = PROBE_HOLD));
  probe_await(probe, 1);
  probe_answer(probe, (size_t)probe_find(probe, 0));
  assert_ok(pslite_reject(probe_sighting(probe, probe_find(probe, 1))->request, "100%s wrong %n"));
  assert_fails(pslite_wait(ticket, patience()), PSLITE_REJECTED, "100%s wrong %n");
  assert_fails(pslite_test(ticket), PSLITE_REJECTED, "server 1");
  assert_int_equal(fate_at(ticket, 0), PSLITE_FATE_HANDLED);
  assert_int_equal(fate_at(ticket, 1), PSLITE_FATE_HANDLED);
  pslite_release(ticket);
  assert_usable(probe);
}

static void a_rejection_may_be_very_long(void) {
  struct probe *probe = probe_open(job_shared());
  char *message = memset(test_memory(200 * KIB), 'x', 200 * KIB - 1);
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), .command = PROBE_HOLD));
  assert_ok(pslite_reject(probe_await(probe, 0)->request, message));
  assert_fails(settle(ticket), PSLITE_REJECTED, "xxxxxxxx");
  assert_usable(probe);
}

static void kept_values_last_until_the_answer(void) {
  struct job *job = job_shared();
  struct probe *probe = probe_open(job);
  pslite_ticket *tickets[2 * COUNT(sizes)];
  for (size_t i = 0; i < COUNT(tickets); i++)
    tickets[i] =
        issue(pslite_push, probe->worker,
              TRANSFER(KEY(2 * i), VALUES(values_for(job, sizes[i / 2], i % 2), sizes[i / 2]),
                       .command = PROBE_HOLD));
  churn(probe_open(job));
  for (size_t i = 0; i < COUNT(tickets); i++) {
    const pslite_request *request = probe_await(probe, i)->request;
    assert_true(request->keys[0] == 2 * i && request->values_size == sizes[i / 2]);
    assert_true(pattern_matches(request->values, request->values_size, PROBE_SEED));
    probe_answer(probe, i);
    assert_ok(settle(tickets[i]));
  }
}

static void take(void *context, pslite_request *request) {
  _Atomic(void *) *taken = context;
  void *values = NULL;
  expect_ok(pslite_take_values(request, &values));
  taken[request->command] = values;
  expect_ok(pslite_reply(request, NULL));
}

static void taken_values_are_the_servers_own(void) {
  struct job *job = job_shared();
  _Atomic(void *) taken[2 * COUNT(sizes)];
  char *sent[COUNT(taken)];
  pslite_worker *worker = job_serve(job, (pslite_server_options){.handle = take, .context = taken});
  for (size_t i = 0; i < COUNT(taken); i++) {
    sent[i] = values_for(job, sizes[i / 2], i % 2);
    assert_ok(perform(pslite_push, worker,
                      TRANSFER(KEY(0), VALUES(sent[i], sizes[i / 2]), .command = (int32_t)i)));
    pattern_fill(sent[i], sizes[i / 2], 1);
  }
  churn(probe_open(job));
  for (size_t i = 0; i < COUNT(taken); i++) {
    assert_true(pattern_matches(taken[i], sizes[i / 2], PROBE_SEED));
    memset(taken[i], 0, sizes[i / 2]);
    assert_true(pattern_matches(sent[i], sizes[i / 2], 1));
    assert_ok(pslite_free(job->servers[0]->node, taken[i]));
  }
}

static void echo(void *context, pslite_request *request) {
  (void)context;
  expect((uintptr_t)request->values % 8 == 0);
  expect_ok(pslite_reply(
      request, ANSWER(VALUES(request->values, request->values_size), .lengths = request->lengths)));
}

static void aligned_values_can_be_their_own_answer(void) {
  struct job *job = job_shared();
  pslite_worker *worker = job_serve(job, (pslite_server_options){.handle = echo});
  for (size_t i = 0; i < 2 * COUNT(sizes); i++) {
    size_t size = sizes[i / 2];
    char *values = values_for(job, size, i % 2);
    assert_ok(perform(pslite_push_pull, worker,
                      TRANSFER(KEY(i), VALUES(values, size), OUT(values, size))));
    assert_true(pattern_matches(values, size, PROBE_SEED));
  }
}

struct loan {
  char *values;
  size_t size;
  pthread_t thread;
  atomic_int releases;
};

static void spoil_loan(void *context) {
  struct loan *loan = context;
  memset(loan->values, 0, loan->size);
  loan->thread = pthread_self();
  loan->releases++;
}

static void a_lent_answer_is_released_once_on_the_requests_thread(void) {
  struct probe *probe = probe_open(job_shared());
  struct loan loans[COUNT(sizes)] = {0};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    struct loan *loan = &loans[i];
    loan->size = sizes[i];
    loan->values = patterned(loan->size, i);
    char *out = test_memory(loan->size);
    pslite_ticket *ticket = issue(pslite_pull, probe->worker,
                                  TRANSFER(KEY(0), OUT(out, loan->size), .command = PROBE_HOLD));
    const struct sighting *seen = probe_await(probe, i);
    assert_ok(pslite_reply(seen->request, ANSWER(VALUES(loan->values, loan->size),
                                                 .released = spoil_loan, .context = loan)));
    assert_ok(settle(ticket));
    await(loan->releases > 0);
    assert_true(pattern_matches(out, loan->size, i));
    assert_true(pthread_equal(loan->thread, seen->thread));
  }
  assert_usable(probe);
  for (size_t i = 0; i < COUNT(sizes); i++)
    assert_int_equal(loans[i].releases, 1);
}

static void a_copied_answer_may_change_at_once(void) {
  struct probe *probe = probe_open(job_shared());
  const size_t size = 6 * MIB;
  uint64_t keys[] = {0, 2}, lengths[] = {7, size - 7}, found[2];
  char *values = patterned(size, 9), *out = test_memory(size);
  pslite_ticket *ticket = issue(pslite_pull, probe->worker,
                                TRANSFER(.keys = keys, .key_count = 2, OUT(out, size),
                                         .found_lengths = found, .command = PROBE_HOLD));
  assert_ok(pslite_reply(probe_await(probe, 0)->request,
                         ANSWER(VALUES(values, size), .lengths = lengths)));
  lengths[0] = lengths[1] = 0;
  memset(values, 0, size);
  assert_ok(settle(ticket));
  assert_true(found[0] == 7 && found[1] == size - 7);
  assert_true(pattern_matches(out, size, 9));
}

static void *place_nothing(void *context, pslite_request *request) {
  expect(request->user == NULL && request->keys[0] == 4);
  request->user = context;
  return NULL;
}

static void check_unplaced(void *context, pslite_request *request) {
  expect(request->user == context);
  expect(pattern_matches(request->values, request->values_size, PROBE_SEED));
  expect_ok(pslite_reply(request, NULL));
}

static void values_that_are_not_placed_come_whole(void) {
  int mark = 0;
  pslite_worker *worker = job_serve(
      job_shared(),
      (pslite_server_options){.handle = check_unplaced, .place = place_nothing, .context = &mark});
  for (size_t i = 0; i < COUNT(sizes); i++)
    assert_ok(perform(pslite_push, worker,
                      TRANSFER(KEY(4), VALUES(patterned(sizes[i], PROBE_SEED), sizes[i]))));
}

static void requests_wait_for_the_handler_in_order(void) {
  struct job *job = job_shared();
  struct probe *late = probe_create(job);
  for (size_t i = 0; i < 2 * COUNT(sizes); i++)
    assert_ok(
        pslite_push(late->worker,
                    TRANSFER(KEY(0), VALUES(values_for(job, sizes[i / 2], i % 2), sizes[i / 2]),
                             .command = 100 + (int32_t)i),
                    NULL));
  assert_pending(pslite_wait_all(late->worker, A_MOMENT));
  /* They don't hold up another application. */
  churn(probe_open(job));
  probe_serve(late, 0, 0);
  assert_ok(perform(pslite_push, late->worker, TRANSFER(KEY(0), .command = 108)));
  assert_ok(pslite_wait_all(late->worker, patience()));
  assert_int_equal(late->seen, 2 * COUNT(sizes) + 1);
  for (size_t i = 0; i < late->seen; i++) {
    assert_int_equal(probe_sighting(late, i)->fields.command, 100 + i);
    assert_true(probe_sighting(late, i)->patterned);
  }
}

static void requests_wait_for_a_handler_that_places_or_takes_chunks(void) {
  struct job *job = job_shared();
  for (enum store_kind kind = STORE_PLACED; kind <= STORE_CHUNKED; kind++) {
    pslite_worker *worker = job_open_worker(job, 0, job->last_app + 1, 0);
    char *outs[COUNT(sizes)];
    for (size_t i = 0; i < COUNT(sizes); i++) {
      outs[i] = test_memory(sizes[i]);
      assert_ok(pslite_push_pull(
          worker,
          TRANSFER(KEY(i), VALUES(patterned(sizes[i], i), sizes[i]), OUT(outs[i], sizes[i])),
          NULL));
    }
    assert_pending(pslite_wait_all(worker, A_MOMENT));
    store_serve(job, kind);
    assert_ok(pslite_wait_all(worker, patience()));
    for (size_t i = 0; i < COUNT(sizes); i++)
      assert_true(pattern_matches(outs[i], sizes[i], i));
  }
}

static void a_handler_on_the_callback_thread_holds_up_no_other(void) {
  struct job *job = job_shared();
  struct probe *blocking = probe_create(job);
  probe_serve(blocking, 0, PSLITE_CALLBACK_THREAD);
  pslite_ticket *first = probe_block(blocking, 0);
  pslite_ticket *second = issue(pslite_push, blocking->worker,
                                TRANSFER(KEY(0), VALUES(values_for(job, MIB, true), MIB)));
  churn(probe_open(job));
  assert_int_equal(blocking->seen, 1);
  blocking->open = true;
  assert_ok(settle(first));
  assert_ok(settle(second));
  assert_true(probe_sighting(blocking, 1)->patterned);
}

static void run_alone(void *context, pslite_request *request) {
  atomic_int *inside = context;
  expect(++*inside == 1);
  sleep_for(0.0002);
  --*inside;
  expect_ok(pslite_reply(request, NULL));
}

static void one_thread_handles_one_request_at_a_time(void) {
  struct job *job = job_shared();
  atomic_int inside = 0;
  pslite_worker *workers[2];
  workers[0] = job_serve(job, (pslite_server_options){.handle = run_alone, .context = &inside});
  workers[1] = job_open_worker(job, 1, job->last_app, 0);
  for (size_t i = 0; i < rounds(200); i++)
    assert_ok(pslite_push(workers[i % 2], TRANSFER(KEY(2 * i)), NULL));
  assert_ok(pslite_wait_all(workers[0], patience()));
  assert_ok(pslite_wait_all(workers[1], patience()));
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(every_kind_of_handler_sends_every_kind_of_answer),
      TEST(answers_may_come_later_and_in_any_order),
      TEST(a_rejection_names_the_server_and_gives_its_message),
      TEST(a_rejection_may_be_very_long),
      TEST(kept_values_last_until_the_answer),
      TEST(taken_values_are_the_servers_own),
      TEST(aligned_values_can_be_their_own_answer),
      TEST(a_lent_answer_is_released_once_on_the_requests_thread),
      TEST(a_copied_answer_may_change_at_once),
      TEST(values_that_are_not_placed_come_whole),
      TEST(requests_wait_for_the_handler_in_order),
      TEST(requests_wait_for_a_handler_that_places_or_takes_chunks),
      TEST(a_handler_on_the_callback_thread_holds_up_no_other),
      TEST(one_thread_handles_one_request_at_a_time),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
