/* Calls that follow their shards. Server 0 owns every key here at first, and gives the odd shards
 * to server 2. The handlers stand in for the servers' checks of the epoch. */
#include "transport/memory_van.h"
#include "transport/pair.h"
#include "transport/server/answer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { KEY_COUNT = 6, MAX_REQUESTS = 16, OLD_SERVER = 0, NEW_SERVER = 2 };
enum answer_way { INTO_OUT, ANY_LENGTHS, INTO_BUFFER, ANSWER_WAY_COUNT };

struct request {
  struct call call;
  uint64_t lengths[KEY_COUNT];
  struct piece values, out;
  unsigned endings;
  uint64_t epoch_at_end;
};

/* A push sets each of its keys to its command, which rises by one with each push. */
static struct {
  uint64_t keys[KEY_COUNT]; /* the even ones stay, and the odd ones move */
  size_t unit;              /* the value of key i has i + 1 units, but the last is empty */
  int32_t versions[KEY_COUNT];
  uint64_t oldest_epoch; /* of the old server */
  size_t refused_count;
  struct wire_extension seen[2]; /* lately, by the old server and the new */
  bool defers[2];
  struct served *deferred;
  struct request requests[MAX_REQUESTS];
  size_t request_count;
} test;

static const struct routing by_key = {.kind = ROUTING_BY_KEY}, to_rank = {.kind = ROUTING_TO_RANK},
                            to_owner = {.kind = ROUTING_TO_OWNER};

static struct cluster *cluster(void) {
  return pair.client->config.cluster;
}

static size_t length_of(size_t index) {
  return (index + 1) % KEY_COUNT * test.unit;
}

static char *put_value(char *to, size_t index, int32_t version) {
  memset(to, version * KEY_COUNT + (int)index, length_of(index));
  return to + length_of(index);
}

static size_t index_of(uint64_t key) {
  size_t index = 0;
  while (test.keys[index] != key)
    index++;
  return index;
}

static void answer(struct served *served) {
  const pslite_request *request = &served->request;
  char *values = malloc(KEY_COUNT * KEY_COUNT * test.unit), *end = values;
  uint64_t lengths[KEY_COUNT];
  for (size_t i = 0; i < request->key_count; i++) {
    size_t index = index_of(request->keys[i]);
    bool may_be_known = served->incoming.wire.extension.sequence & WIRE_REPEATED;
    if (!may_be_known || request->command > test.versions[index])
      assert_int_equal(request->command, ++test.versions[index]);
    lengths[i] = length_of(index);
    end = put_value(end, index, request->command);
  }
  assert_int_equal(request->values_size, end - values);
  assert_memory_equal(request->values, values, request->values_size);
  pslite_answer pulled = {
      .values = values, .values_size = request->values_size, .lengths = lengths};
  struct error error;
  served->stage = SERVED_ANSWERED;
  bool pulls = served->incoming.wire.head.flags & WIRE_PULL;
  assert_int_equal(answer_send(served, pulls ? &pulled : &(pslite_answer){0}, &error), PSLITE_OK);
  free(values);
}

static void handle(void *context, pslite_request *request) {
  (void)context;
  struct served *served = CONTAINER_OF(request, struct served, request);
  bool is_new = served->lane->transport->rank == NEW_SERVER;
  test.seen[is_new] = served->incoming.wire.extension;
  if (!is_new && test.seen[is_new].epoch < test.oldest_epoch) {
    test.refused_count++;
    served->stage = SERVED_ANSWERED;
    answer_reject(served, STATUS_MOVED, "it has moved");
  } else if (test.defers[is_new]) {
    test.deferred = served;
  } else {
    answer(served);
  }
}

static void note_end(struct task *task) {
  struct request *request = CONTAINER_OF(task, struct request, call.task);
  request->endings++;
  request->epoch_at_end = client_view(pair.client)->map->epoch;
}

/* Makes a push-pull of every key, for the old server by the first map. */
static struct request *prepare(const struct routing *routing, enum answer_way way) {
  struct request *request = &test.requests[test.request_count++];
  int32_t version = (int32_t)test.request_count;
  char *values = malloc(KEY_COUNT * KEY_COUNT * test.unit), *end = values;
  for (size_t i = 0; i < KEY_COUNT; i++) {
    request->lengths[i] = length_of(i);
    end = put_value(end, i, version);
  }
  size_t size = (size_t)(end - values);
  request->values = (struct piece){values, size};
  request->out = (struct piece){calloc(1, size), size};
  request->call =
      (struct call){.route = client_find_route(pair.client, OLD_SERVER, 0),
                    .routing = routing,
                    .request = {.wire = {.head = {.type = WIRE_REQUEST,
                                                  .flags = WIRE_PUSH | WIRE_PULL | WIRE_LENGTHS},
                                         .command = version,
                                         .key_count = KEY_COUNT,
                                         .value_size = size},
                                .keys = test.keys,
                                .lengths = request->lengths,
                                .values = {&request->values, 0}},
                    .out = way == INTO_BUFFER ? NULL : &request->out,
                    .out_size = size,
                    .out_lengths = way == ANY_LENGTHS ? NULL : request->lengths,
                    .any_lengths = way == ANY_LENGTHS,
                    .deadline = NEVER,
                    .done = note_end};
  return request;
}

static struct request *issue(const struct routing *routing) {
  struct request *request = prepare(routing, test.request_count % ANSWER_WAY_COUNT);
  call_issue(&request->call);
  return request;
}

static void assert_all_succeeded(void) {
  for (size_t i = 0; i < test.request_count; i++) {
    const struct request *request = &test.requests[i];
    const struct call *call = &request->call;
    assert_int_equal(request->endings, 1);
    if (call->failure.status != PSLITE_OK)
      fail_msg("%s", failure_message(&call->failure));
    assert_int_equal(call->fate, PSLITE_FATE_HANDLED);
    assert_int_equal(call->answer_size, request->values.size);
    assert_memory_equal(call->out ? request->out.address : call->answer.address,
                        request->values.address, request->values.size);
    assert_memory_equal(call->answer_lengths.address, request->lengths, sizeof request->lengths);
  }
  for (size_t i = 0; i < KEY_COUNT; i++)
    assert_int_equal(test.versions[i], test.request_count);
}

static void assert_failed(const struct request *request, pslite_status status, pslite_fate fate,
                          const char *words) {
  const char *message = failure_message(&request->call.failure);
  assert_int_equal(request->endings, 1);
  assert_int_equal(request->call.failure.status, status);
  assert_int_equal(request->call.fate, fate);
  if (!strstr(message, words))
    fail_msg("\"%s\" is not in: %s", words, message);
}

/* Gives the client a map in which the new server has the odd shards, or all of them. */
static void send_map(uint64_t epoch, bool moves_all) {
  struct shard_map *map = shard_map_allocate(2 * SHARDS_PER_SERVER, 3);
  map->epoch = map->ranks[OLD_SERVER].oldest_epoch = epoch;
  for (uint32_t shard = 0; shard < map->shard_count; shard++)
    map->servers[shard] = moves_all || shard % 2 ? NEW_SERVER : OLD_SERVER;
  shard_map_count(map);
  cluster_set_shard_map(cluster(), map);
}

static void start(bool van_lends, bool has_replicas, size_t unit) {
  memset(&test, 0, sizeof test);
  test.unit = unit;
  for (uint64_t key = 0, count = 0; count < KEY_COUNT; key++) {
    uint32_t shard = shard_of_key(key, 2 * SHARDS_PER_SERVER);
    if (shard < SHARDS_PER_SERVER && shard % 2 == count % 2)
      test.keys[count++] = key;
  }
  pair_has_replicas = has_replicas;
  pair_start(van_lends, PSLITE_WORKER);
  pair_add_server();
  pair_serve(PSLITE_WORKER, (pslite_server_options){.handle = handle});
  pair_settle();
}

static void end(void) {
  if (test.deferred)
    answer_reject(test.deferred, PSLITE_REJECTED, "the test has ended");
  transport_close(pair.client);
  pair_settle();
  assert_int_equal(pair.client->lanes[0]->counters.open, 0);
  assert_int_equal(client_unsent_calls(pair.client), 0);
  for (size_t i = 0; i < test.request_count; i++) {
    struct request *request = &test.requests[i];
    assert_int_equal(request->endings, 1);
    failure_clear(&request->call.failure);
    memory_put_buffer(pair.memory, &request->call.answer);
    memory_put_buffer(pair.memory, &request->call.answer_lengths);
    free(request->values.address);
    free(request->out.address);
  }
  pair_end();
}

static void run_passes(unsigned count) {
  for (unsigned pass = 0; pass < count; pass++)
    pair_pass(pass % 2);
}

/* A server that has died takes no link, and answers nothing. */
static void kill_old_server(void) {
  memory_van_cut();
  transport_close(pair.server);
}

static void calls_keep_their_order_whenever_shards_move(void **state) {
  (void)state;
  const size_t units[] = {3, 20 * KIB};
  for (unsigned round = 0; round < 48; round++) {
    start(round % 2, false, units[round / 2 % 2]);
    for (uint64_t epoch = 1; epoch <= 2; epoch++) {
      for (int i = 0; i < 3; i++)
        issue(&by_key);
      run_passes(round / 4 * 3);
      test.oldest_epoch = epoch;
      run_passes(round % 7);
      issue(&by_key);
      send_map(epoch, epoch == 2);
      run_passes(round % 5);
      issue(&by_key);
    }
    pair_settle();
    assert_all_succeeded();
    assert_int_equal(pair.reported_epoch, 2);
    end();
  }
}

static void the_view_changes_only_when_the_old_server_has_answered(void **state) {
  (void)state;
  start(false, false, 20 * KIB);
  test.oldest_epoch = 1;
  for (int i = 0; i < 8; i++)
    issue(&by_key);
  send_map(1, false);
  pair_advance_client(100 * MILLISECOND);
  assert_int_equal(client_view(pair.client)->map->epoch + pair.reported_epoch, 0);
  pair_settle();
  assert_int_equal(client_view(pair.client)->map->epoch, 1);
  assert_int_equal(test.refused_count, 1); /* the others had not begun to leave */
  assert_all_succeeded();
  end();
}

static void a_divided_call_can_be_cancelled_or_time_out(void **state) {
  (void)state;
  for (int times_out = 0; times_out < 2; times_out++) {
    start(false, false, 8);
    test.oldest_epoch = 1;
    test.defers[1] = true;
    struct request *request = prepare(&by_key, INTO_OUT);
    request->call.deadline = clock_now() + SECOND;
    call_issue(&request->call);
    send_map(1, false);
    pair_advance(SECOND - 1);
    assert_int_equal(request->endings, 0);
    if (!times_out)
      pair_cancel(&request->call);
    pair_advance(1);
    assert_failed(request, times_out ? PSLITE_TIMED_OUT : PSLITE_CANCELLED, PSLITE_FATE_UNKNOWN,
                  "don't repeat them");
    end();
  }
}

static void a_refused_call_fails_when_the_scheduler_is_gone(void **state) {
  (void)state;
  start(false, false, 8);
  test.oldest_epoch = 1;
  struct request *requests[] = {issue(&to_owner), issue(&by_key), NULL};
  cluster_set_scheduler_absent(cluster(), true);
  pair_advance(SECOND);
  assert_int_equal(requests[0]->endings + requests[1]->endings, 0);
  cluster_set_gone(cluster(), PSLITE_SCHEDULER, 0, 0, MEMBER_LOST, "it was killed");
  pair_settle();
  requests[2] = issue(&by_key);
  pair_settle();
  for (size_t i = 0; i < COUNT_OF(requests); i++)
    assert_failed(requests[i], PSLITE_PEER_LOST, PSLITE_FATE_NOT_HANDLED, "it was killed");
  end();
}

static void a_call_to_a_rank_goes_there_again(void **state) {
  (void)state;
  start(false, false, 8);
  test.oldest_epoch = 1;
  issue(&to_rank);
  pair_settle();
  send_map(1, true);
  pair_settle();
  assert_all_succeeded();
  assert_true(test.seen[0].epoch == 1 && test.seen[1].epoch == 0);
  end();
}

static uint32_t find_first_shard(void *context, uint64_t key, uint32_t shard_count) {
  (void)context, (void)key, (void)shard_count;
  return 0;
}

static void an_open_call_for_a_shard_that_stays_does_not_delay_the_map(void **state) {
  (void)state;
  static const struct routing by_shard = {.kind = ROUTING_BY_SHARD, .find_shard = find_first_shard};
  start(false, false, 8);
  test.defers[0] = true;
  issue(&by_shard);
  pair_settle();
  for (uint64_t epoch = 1; epoch <= 2; epoch++) {
    send_map(epoch, epoch == 2);
    pair_settle();
    assert_int_equal(pair.reported_epoch, 1);
  }
  answer_reject(test.deferred, STATUS_MOVED, "it has moved");
  test.deferred = NULL;
  pair_settle();
  assert_all_succeeded();
  assert_int_equal(test.seen[1].epoch, 2);
  end();
}

static void a_call_to_an_owner_ends_as_moved_once_there_is_a_newer_map(void **state) {
  (void)state;
  for (int dies = 0; dies < 2; dies++) {
    start(false, true, 8);
    test.oldest_epoch = 1;
    struct request *request = issue(&to_owner);
    if (dies)
      kill_old_server();
    pair_advance(2 * SECOND);
    assert_int_equal(request->endings, 0);
    send_map(1, true);
    if (dies)
      cluster_set_reported_gone(cluster(), PSLITE_SERVER, OLD_SERVER, MEMBER_DEPARTED, "it died");
    pair_settle();
    assert_failed(request, STATUS_MOVED, dies ? PSLITE_FATE_UNKNOWN : PSLITE_FATE_NOT_HANDLED, "");
    assert_int_equal(request->epoch_at_end, 1);
    end();
  }
}

static void a_server_without_shards_may_leave_only_when_its_answers_have_come(void **state) {
  (void)state;
  start(false, false, 8);
  test.defers[0] = true;
  issue(&to_owner);
  pair_settle();
  send_map(1, true);
  pair_settle();
  assert_int_equal(pair.reported_epoch, 0);
  answer(test.deferred);
  test.deferred = NULL;
  pair_settle();
  assert_int_equal(pair.reported_epoch, 1);
  assert_all_succeeded();
  end();
}

static void a_new_link_to_a_rank_whose_shards_have_moved_fails_no_call(void **state) {
  (void)state;
  start(false, true, 8);
  struct request *request = issue(&to_owner);
  memory_van_cut();
  send_map(1, true);
  pair_advance(100 * MILLISECOND);
  assert_failed(request, STATUS_MOVED, PSLITE_FATE_UNKNOWN, "");
  end();
}

static void with_replicas_pushes_are_repeated_in_order_on_a_new_link(void **state) {
  (void)state;
  for (unsigned passes = 0; passes < 12; passes++) {
    start(passes % 2, true, 8);
    for (int i = 0; i < 3; i++) /* so that later calls get their ids in reverse order */
      issue(&by_key);
    pair_settle();
    for (int i = 0; i < 8; i++)
      issue(&by_key);
    run_passes(passes);
    memory_van_cut();
    pair_advance(100 * MILLISECOND);
    assert_all_succeeded();
    assert_int_equal(test.seen[0].sequence, 11 | WIRE_REPEATED);
    assert_int_equal(test.seen[0].settled, 4);
    issue(&by_key);
    pair_settle();
    assert_true(test.seen[0].sequence == 12 && test.seen[0].settled == 12);
    end();
  }
}

static void with_replicas_calls_wait_for_the_verdict_on_their_server(void **state) {
  (void)state;
  enum { COVERED, PARTLY_COVERED, NO_VERDICT, OUTCOME_COUNT };
  for (int outcome = 0; outcome < OUTCOME_COUNT; outcome++) {
    start(false, true, 8);
    struct request *request = issue(&by_key);
    kill_old_server();
    pair_advance(PAIR_PEER_TIMEOUT + SECOND);
    assert_int_not_equal(cluster_member(cluster(), PSLITE_SERVER, OLD_SERVER).state, MEMBER_ALIVE);
    assert_int_equal(request->endings, 0);
    if (outcome == NO_VERDICT) {
      pair_advance(2 * PAIR_PEER_TIMEOUT);
    } else {
      send_map(1, outcome == COVERED);
      pair_settle();
      cluster_set_reported_gone(cluster(), PSLITE_SERVER, OLD_SERVER, MEMBER_LOST, "it was lost");
      pair_advance(100 * MILLISECOND);
      assert_int_equal(test.seen[1].sequence, 1 | WIRE_REPEATED);
    }
    if (outcome == COVERED)
      assert_all_succeeded();
    else
      assert_failed(request, PSLITE_PEER_LOST, PSLITE_FATE_UNKNOWN, "lost");
    end();
  }
}

static void closing_ends_the_calls_that_wait_for_a_map(void **state) {
  (void)state;
  start(false, false, 8);
  test.oldest_epoch = 1;
  issue(&to_owner);
  issue(&by_key);
  pair_settle();
  end();
}

static void a_server_dials_another_only_for_a_call(void **state) {
  (void)state;
  pair_has_replicas = false;
  pair_start(false, PSLITE_SERVER);
  pair_advance(SECOND);
  assert_non_null(client_find_route(pair.client, 0, 0));
  assert_null(client_find_route(pair.client, 2, 0));
  assert_int_equal(memory_van.connects, 0);
  pair_end();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(calls_keep_their_order_whenever_shards_move),
      cmocka_unit_test(the_view_changes_only_when_the_old_server_has_answered),
      cmocka_unit_test(a_divided_call_can_be_cancelled_or_time_out),
      cmocka_unit_test(a_refused_call_fails_when_the_scheduler_is_gone),
      cmocka_unit_test(a_call_to_a_rank_goes_there_again),
      cmocka_unit_test(an_open_call_for_a_shard_that_stays_does_not_delay_the_map),
      cmocka_unit_test(a_call_to_an_owner_ends_as_moved_once_there_is_a_newer_map),
      cmocka_unit_test(a_server_without_shards_may_leave_only_when_its_answers_have_come),
      cmocka_unit_test(a_new_link_to_a_rank_whose_shards_have_moved_fails_no_call),
      cmocka_unit_test(with_replicas_pushes_are_repeated_in_order_on_a_new_link),
      cmocka_unit_test(with_replicas_calls_wait_for_the_verdict_on_their_server),
      cmocka_unit_test(closing_ends_the_calls_that_wait_for_a_map),
      cmocka_unit_test(a_server_dials_another_only_for_a_call)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
