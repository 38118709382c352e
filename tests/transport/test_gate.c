/* What the gate refuses, parks and lets through, and in which order. */
#include "transport/server/gate.h"
#include "transport/traffic.h"

enum { REASON = 1 };

static uint32_t sharded_app;

/* Serves what `model` serves, as a handler whose shards move. */
static void serve_like(uint32_t model) {
  pslite_server_options options = *services_find(pair.server, PSLITE_WORKER, model);
  struct error error;
  options.app = sharded_app = model + APP_COUNT;
  assert_int_equal(services_add_sharded(pair.server, &options, &(struct wire_type_name){"bytes"},
                                        (struct service_sharding){SERVICE_REPEATED, NULL}, &error),
                   PSLITE_OK);
  pair_settle();
}

static struct issued *push(uint64_t key, size_t size, uint64_t epoch) {
  return issue((struct request_spec){
      .key = key, .app = sharded_app, .push_size = size, .extension.epoch = epoch});
}

static bool is_quiet(bool needs_answers) {
  uint32_t app = 0;
  return gate_is_quiet(pair.server, needs_answers, &app);
}

static void a_request_from_before_a_handover_reaches_no_handler(void **state) {
  (void)state;
  serve_like(CHUNK_APP);
  gate_set_epochs(pair.server, 3, 2);
  struct issued *stale[] = {push(1, MIB, 1), push(1, 8, 0)}, *valid = push(2, 8, 2);
  struct issued *by_rank = issue((struct request_spec){.push_size = 8});
  pair_settle();
  for (size_t i = 0; i < COUNT_OF(stale); i++)
    assert_failed(stale[i], PSLITE_REJECTED, PSLITE_FATE_NOT_HANDLED,
                  "given shards away in epoch 2");
  assert_succeeded(valid);
  assert_succeeded(by_rank);
  assert_true(handled.count == 2 && handled.abandoned == 0);
}

static void a_request_from_a_later_epoch_waits_for_that_epoch(void **state) {
  (void)state;
  serve_like(CHUNK_APP);
  struct issued *early = push(1, MIB, 1);
  pair_settle();
  assert_true(handled.count == 0 && gate_has_early_request(pair.server));
  gate_set_epochs(pair.server, 1, 0);
  gate_open(pair.server, REASON);
  pair_settle();
  assert_succeeded(early);
}

static void parked_requests_keep_their_values_and_their_order(void **state) {
  (void)state;
  serve_like(CHUNK_APP);
  gate_close(pair.server, REASON);
  struct issued *pushes[12];
  for (size_t i = 0; i < COUNT_OF(pushes); i++)
    pushes[i] = push(i, i % 2 ? 8 : PAIR_WINDOW / 2, 0);
  pair_settle();
  assert_true(handled.count == 0 && is_quiet(true));
  gate_open(pair.server, REASON);
  pair_settle();
  for (size_t i = 0; i < COUNT_OF(pushes); i++) {
    assert_succeeded(pushes[i]);
    assert_int_equal(handled.keys[i], i);
  }
}

static void a_parked_request_is_refused_if_its_shards_have_gone(void **state) {
  (void)state;
  serve_like(WHOLE_APP);
  gate_close(pair.server, REASON);
  struct issued *parked = push(1, 8, 0);
  pair_settle();
  gate_set_epochs(pair.server, 1, 1);
  gate_open(pair.server, REASON);
  pair_settle();
  assert_failed(parked, PSLITE_REJECTED, PSLITE_FATE_NOT_HANDLED, "given shards away");
  assert_int_equal(handled.count, 0);
}

static void a_push_that_is_partly_applied_passes_a_closed_gate(void **state) {
  (void)state;
  serve_like(CHUNK_APP);
  struct issued *partial = push(1, MIB, 0);
  while (is_quiet(false))
    assert_true(pair_pass(false) + pair_pass(true));
  gate_close(pair.server, REASON);
  pair_settle();
  assert_succeeded(partial);
  assert_true(is_quiet(true));
}

static void an_unanswered_request_prevents_only_a_seal(void **state) {
  (void)state;
  serve_like(DEFERRED_APP);
  struct issued *kept = push(1, 8, 0);
  pair_settle();
  gate_close(pair.server, REASON);
  assert_true(is_quiet(false) && !is_quiet(true));
  answer_deferred();
  pair_settle();
  assert_succeeded(kept);
  assert_true(is_quiet(true));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_BOTH_VANS(a_request_from_before_a_handover_reaches_no_handler),
      ON_BOTH_VANS(a_request_from_a_later_epoch_waits_for_that_epoch),
      ON_BOTH_VANS(parked_requests_keep_their_values_and_their_order),
      ON_BOTH_VANS(a_parked_request_is_refused_if_its_shards_have_gone),
      ON_BOTH_VANS(a_push_that_is_partly_applied_passes_a_closed_gate),
      ON_STREAM_VAN(an_unanswered_request_prevents_only_a_seal)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
