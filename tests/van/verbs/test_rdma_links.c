/* What the RDMA van promises beyond van.h. Needs a device: test_rdma_links [TEST_PATTERN]. */
#include "van/verbs/send_queue.h"
#include "van/verbs/sides.h"

#include <stdio.h>
#include <string.h>

static const struct shape large[] = {{64, VAN_MAX_BODY}};

/* ---- Opening ---- */

static pslite_status open_alone(const char *setting) {
  static struct settings settings;
  const char *given[] = {"DMLC_ROLE=server",
                         "DMLC_NUM_SERVER=1",
                         "DMLC_NUM_WORKER=1",
                         "DMLC_PS_ROOT_URI=127.0.0.1",
                         "DMLC_PS_ROOT_PORT=1",
                         setting,
                         NULL};
  const char *environment[] = {NULL};
  struct hosts hosts = {.advertised = "127.0.0.1"};
  struct van_config config = {.settings = &settings,
                              .hosts = &hosts,
                              .log = log_create(NULL, NULL),
                              .endpoint_count = 1,
                              .link_count = 1};
  assert_int_equal(settings_read(&settings, given, environment, config.log, &harness.error),
                   PSLITE_OK);
  assert_int_equal(memory_create(&settings, config.log, &config.memory, &harness.error), PSLITE_OK);
  struct van *van = NULL;
  struct van_rail rails[VAN_MAX_RAILS];
  unsigned count = 0;
  pslite_status status = rdma_van.find_rails(&config, rails, &count, &harness.error);
  config.rail = rails;
  if (status == PSLITE_OK)
    status = rdma_van.open(&config, &van, &harness.error);
  if (status == PSLITE_OK)
    rdma_van.close_van(van);
  memory_destroy(config.memory);
  log_destroy(config.log);
  return status;
}

static void assert_refused(const char *setting, pslite_status status, const char *part) {
  assert_int_equal(open_alone(setting), status);
  assert_mentions(harness.error.text, part);
}

TEST(only_a_host_without_a_device_is_unavailable) {
  mock_options = (struct mock_options){.has_no_devices = true};
  assert_refused(NULL, PSLITE_UNAVAILABLE, "no RDMA device");
  mock_options = (struct mock_options){.has_port_down = true};
  assert_refused(NULL, PSLITE_SYSTEM, "the port is down");
  mock_options = (struct mock_options){.has_no_addresses = true};
  assert_refused(NULL, PSLITE_SYSTEM, "has no IP address");
  mock_options = (struct mock_options){.has_no_connections = true};
  assert_refused(NULL, PSLITE_SYSTEM, "no reliable connections");
}

TEST(an_unknown_device_or_port_is_refused_with_those_that_exist) {
  harness.server = side_open(NULL);
  const char *name = rdma_endpoint_of(harness.server->endpoint)->van->device.name;
  assert_refused("PSLITE_RDMA_DEVICE=nonesuch", PSLITE_BAD_SETTING, "PSLITE_RDMA_DEVICE=nonesuch");
  assert_mentions(harness.error.text, name);
  assert_refused("PSLITE_RDMA_PORT=200", PSLITE_BAD_SETTING, "PSLITE_RDMA_PORT=200");
  char setting[128];
  snprintf(setting, sizeof setting, "PSLITE_RDMA_DEVICE=%s", name);
  assert_int_equal(open_alone(setting), PSLITE_OK);
}

TEST(the_traffic_class_and_the_timeout_reach_the_queue_pair) {
  harness.setting = "PSLITE_RDMA_TRAFFIC_CLASS=104";
  harness.server = side_open(NULL);
  harness.setting = "PSLITE_RDMA_ACK_TIMEOUT=21";
  harness.client = side_open(harness.server->endpoint->address);
  side_connect(harness.client, harness.server->endpoint->address)->wanted = 1;
  AWAIT(harness.server->accepted);
  assert_int_equal(mock_pair_attributes(IBV_QPS_RTS).timeout, 21);
  side_close(&harness.client);
  harness.setting = "PSLITE_RDMA_TRAFFIC_CLASS=104";
  harness.client = side_open(harness.server->endpoint->address);
  exchange(harness_link());
  assert_int_equal(mock_pair_attributes(IBV_QPS_RTR).ah_attr.grh.traffic_class, 104);
}

TEST(a_refused_slab_or_queue_is_made_smaller_with_a_warning) {
  harness.server = side_open(NULL);
  size_t full = harness.server->endpoint->transit->size;
  assert_null(log_step_message(harness.server->log, PSLITE_STEP_SHALLOWER_QUEUES));
  /* Opening the device makes one completion queue, as a probe. */
  bool shares = rdma_endpoint_of(harness.server->endpoint)->receive_queue != NULL;
  enum call call = shares ? CALL_ibv_create_srq : CALL_ibv_create_cq;
  mock_options =
      (struct mock_options){.failing = call, .occurrence = mock_count(call) + 2 - shares};
  harness.client = side_open(harness.server->endpoint->address);
  assert_true(harness.client->endpoint->transit->size <= full);
  assert_mentions(log_step_message(harness.client->log, PSLITE_STEP_SMALLER_POOL),
                  mock_call_name(call));
  assert_non_null(log_step_message(harness.client->log, PSLITE_STEP_SHALLOWER_QUEUES));
  exchange(harness_link());
}

/* ---- What a device would feel ---- */

TEST(queued_frames_share_messages_and_one_doorbell) {
  open_sides();
  struct pair pair = harness_link();
  struct van_endpoint *endpoint = harness.client->endpoint;
  struct van_endpoint before = *endpoint;
  SEND(pair.near, small, 200);
  assert_int_equal(pair.near->sent, 201);
  assert_int_equal(endpoint->doorbells - before.doorbells, 1);
  assert_in_range(endpoint->work_requests - before.work_requests, 2, 5);
  AWAIT(pair.far->received == 201);
  harness_settle();
  assert_int_equal(endpoint->completions - before.completions, 1);
}

TEST(few_small_sends_raise_a_completion) {
  open_sides();
  struct pair pair = harness_link();
  for (unsigned i = 0; i < 96; i++) {
    SEND(pair.near, small, 1);
    AWAIT(pair.far->received == pair.near->wanted);
  }
  harness_settle();
  assert_int_equal(harness.client->endpoint->work_requests, 97);
  uint64_t credit_messages = harness.server->endpoint->work_requests;
  assert_in_range(credit_messages, 0, 97 / 8);
  assert_in_range(harness.client->endpoint->completions - credit_messages, 1, 4);
}

TEST(several_bodies_are_fetched_at_once_with_one_read_each) {
  open_sides();
  struct pair pair = harness_link();
  struct van_endpoint before = *harness.server->endpoint;
  SEND(pair.near, large, LANDING_SLOTS);
  AWAIT(pair.far->received == pair.near->wanted);
  assert_int_equal(harness.server->endpoint->work_requests - before.work_requests, LANDING_SLOTS);
  assert_int_equal(harness.server->endpoint->doorbells - before.doorbells, 1);
  assert_int_equal(mock_access_granted(),
                   IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
}

TEST(a_device_with_short_messages_and_no_inline_works) {
  mock_options = (struct mock_options){.max_message = 3000, .has_no_inline = true};
  open_sides();
  exchange(harness_link());
}

/* ---- Many links ---- */

TEST(the_completion_queue_grows_for_links_beyond_the_plan) {
  open_sides();
  unsigned resizes = mock_count(CALL_ibv_resize_cq);
  struct pair first = harness_link();
  struct pair last = first;
  while (mock_count(CALL_ibv_resize_cq) == resizes)
    last = harness_link();
  exchange(first);
  exchange(last);
}

TEST(a_link_that_the_completion_queue_cannot_hold_is_refused) {
  mock_options.max_completions = 63;
  harness.server = side_open(NULL);
  mock_options.max_completions = 0;
  harness.client = side_open(harness.server->endpoint->address);
  struct pair first = harness_link();
  struct end *end = first.near;
  for (int i = 0; i < 64 && !end->failed; i++) {
    end = side_connect(harness.client, harness.server->endpoint->address);
    AWAIT(end->connected || end->failed);
  }
  assert_mentions(end->reason, "too few for another link");
  exchange(first);
}

TEST(a_peer_that_stops_receiving_leaves_slots_for_the_others) {
  harness.setting = "PSLITE_POOL_SIZE=64K";
  struct side *stalled = harness.server = side_open(NULL);
  harness.setting = "PSLITE_WINDOW=64K";
  harness.client = side_open(stalled->endpoint->address);
  struct pair stuck[6];
  for (size_t i = 0; i < COUNT_OF(stuck); i++)
    stuck[i] = harness_link();
  harness.server = side_open(NULL);
  struct pair moving = harness_link();
  for (size_t i = 0; i < COUNT_OF(stuck); i++)
    SEND(stuck[i].near, wide, 200);
  SEND(moving.near, wide, 200);
  AWAIT(moving.far->received == 201);
  assert_true(stuck[0].near->sent < 200);
  side_close(&stalled);
}

TEST(bodies_that_cannot_be_placed_hold_no_receive_slot) {
  static const struct shape shapes[] = {{VAN_MAX_HEAD, 1}};
  open_sides();
  struct pair blocked = harness_link();
  struct pair other = harness_link();
  unsigned count = 2 * rdma_endpoint_of(harness.server->endpoint)->plan.receive_slots;
  harness.server->landing_limit = 0;
  SEND(blocked.near, shapes, count);
  AWAIT(blocked.near->sent == count + 1);
  SEND(other.near, small, 10);
  AWAIT(other.far->received == 11);
  assert_int_equal(blocked.far->received, 1);
  harness.server->landing_limit = LANDING_SLOTS;
  harness.server->asleep = false;
  AWAIT(blocked.far->received == count + 1);
}

/* ---- Fences and guards ---- */

TEST(nothing_lands_after_a_stop) {
  static const char zeros[LANDING_SLOTS * VAN_MAX_BODY];
  open_sides();
  struct pair pair = harness_link();
  SEND(pair.near, large, LANDING_SLOTS);
  AWAIT(pair.far->landing_count > 0);
  end_stop(pair.far);
  memset(harness.server->slots.address, 0, sizeof zeros);
  AWAIT(pair.near->failed);
  harness_settle();
  assert_true(memcmp(harness.server->slots.address, zeros, sizeof zeros) == 0);
}

TEST(a_peer_that_was_sent_no_body_cannot_read) {
  open_sides();
  const struct rdma_device *device = &rdma_endpoint_of(harness.server->endpoint)->van->device;
  if (device->iwarp || device->limits.vendor_id == bnxt_re_profile.vendor ||
      device->limits.vendor_id == irdma_profile.vendor)
    skip();
  struct pair pair = harness_link();
  struct region *from = harness.server->endpoint->transit;
  struct region *to = harness.client->endpoint->transit;
  memset(from->address, 1, 64);
  memset(to->address, 0, 64);
  struct rdma_work read = {.address = to->address,
                           .size = 64,
                           .key = ((struct ibv_mr *)region_registration(to, 0))->lkey,
                           .remote_address = (uintptr_t)from->address,
                           .remote_key = ((struct ibv_mr *)region_registration(from, 0))->rkey,
                           .slot = NO_SLOT,
                           .reads = true};
  rdma_send_queue_add_read(rdma_link_of(pair.near->link), &read);
  rdma_van.flush(pair.near->link);
  AWAIT(pair.near->failed || to->address[0]);
  assert_int_equal(to->address[0], 0);
  end_close(pair.near);
  AWAIT(pair.far->failed);
  exchange(harness_link());
}

TEST(a_connection_that_is_not_ours_is_refused_in_silence) {
  const struct rdma_hello newer = {.magic = WIRE_MAGIC, .version = WIRE_VERSION + 1};
  const struct rdma_hello tiny = {
      .magic = WIRE_MAGIC, .version = WIRE_VERSION, .size = sizeof tiny, .slot_size = 8};
  const struct {
    const void *greeting;
    uint8_t size;
    const char *reason;
  } cases[] = {{"", 0, "not pslite"},
               {"GET / HTTP/1.1", 14, "not pslite"},
               {&newer, sizeof newer, "version"},
               {&tiny, sizeof tiny, "malformed"}};
  open_sides();
  struct pair pair = harness_link();
  unsigned warnings = harness.server->warnings;
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    mock_options.greeting = cases[i].greeting;
    mock_options.greeting_size = cases[i].size;
    struct end *end = side_connect(harness.client, harness.server->endpoint->address);
    AWAIT(end->failed);
    assert_false(end->absent);
    assert_mentions(end->reason, cases[i].reason);
  }
  assert_int_equal(harness.server->accepted, 1);
  assert_int_equal(harness.server->warnings, warnings);
  exchange(pair);
}

TEST(a_malformed_message_ends_only_its_own_link) {
  const struct rdma_record records[] = {
      {.head_size = 12}, {.head_size = 72}, {.head_size = UINT32_MAX - 7},
      {64, 1},           {8, UINT32_MAX},   {48, VAN_MAX_BODY + 1}};
  open_sides();
  struct pair good = harness_link();
  for (size_t i = 0; i < COUNT_OF(records); i++) {
    struct pair bad = harness_link();
    char *head = rdma_van.reserve(bad.near->link, 64);
    memset(head, 0, 64);
    rdma_van.send(bad.near->link, 64, NULL);
    memcpy(head - sizeof records[i], &records[i], sizeof records[i]);
    rdma_van.flush(bad.near->link);
    AWAIT(bad.far->failed);
    assert_mentions(bad.far->reason, "malformed");
    end_close(bad.far);
  }
  exchange(good);
}

TEST(a_body_that_is_not_where_the_peer_said_ends_only_its_own_link) {
  open_sides();
  struct pair good = harness_link();
  struct pair bad = harness_link();
  struct region *transit = harness.client->endpoint->transit;
  struct span beyond = {transit->address + transit->size - 8, 16, transit};
  frame_fill_head(rdma_van.reserve(bad.near->link, 8), 1, (struct shape){8, 16});
  rdma_van.send(bad.near->link, 8, &beyond);
  rdma_van.flush(bad.near->link);
  AWAIT(bad.far->failed);
  assert_int_equal(bad.far->received, 1);
  end_close(bad.far);
  exchange(good);
}

TEST(a_listener_that_cannot_accept_tells_the_peer_why) {
  open_sides();
  struct pair pair = harness_link();
  fail_from_now(CALL_rdma_accept);
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  AWAIT(end->failed);
  assert_mentions(end->reason, "rdma_accept failed");
  assert_mentions(harness.server->warning, "rdma_accept failed");
  fail_from_now(CALL_rdma_reject);
  mock_options.greeting = "";
  end = side_connect(harness.client, harness.server->endpoint->address);
  AWAIT(end->failed);
  exchange(pair);
}

TEST(a_completion_queue_that_cannot_grow_refuses_the_link) {
  open_sides();
  fail_from_now(CALL_ibv_resize_cq);
  struct pair first = harness_link();
  struct end *end = first.near;
  for (int i = 0; i < 200 && !end->failed; i++) {
    end = side_connect(harness.client, harness.server->endpoint->address);
    AWAIT(end->connected || end->failed);
  }
  assert_mentions(end->reason, "ibv_resize_cq");
  exchange(first);
}

int main(int count, char **arguments) {
  harness.ops = &rdma_van;
  harness.host = "127.0.0.1";
  if (count > 1)
    cmocka_set_test_filter(arguments[1]);
  const struct CMUnitTest tests[] = {
      LINK_TEST(only_a_host_without_a_device_is_unavailable),
      LINK_TEST(an_unknown_device_or_port_is_refused_with_those_that_exist),
      LINK_TEST(the_traffic_class_and_the_timeout_reach_the_queue_pair),
      LINK_TEST(a_refused_slab_or_queue_is_made_smaller_with_a_warning),
      LINK_TEST(queued_frames_share_messages_and_one_doorbell),
      LINK_TEST(few_small_sends_raise_a_completion),
      LINK_TEST(several_bodies_are_fetched_at_once_with_one_read_each),
      LINK_TEST(a_device_with_short_messages_and_no_inline_works),
      LINK_TEST(the_completion_queue_grows_for_links_beyond_the_plan),
      LINK_TEST(a_link_that_the_completion_queue_cannot_hold_is_refused),
      LINK_TEST(a_peer_that_stops_receiving_leaves_slots_for_the_others),
      LINK_TEST(bodies_that_cannot_be_placed_hold_no_receive_slot),
      LINK_TEST(nothing_lands_after_a_stop),
      LINK_TEST(a_peer_that_was_sent_no_body_cannot_read),
      LINK_TEST(a_connection_that_is_not_ours_is_refused_in_silence),
      LINK_TEST(a_malformed_message_ends_only_its_own_link),
      LINK_TEST(a_body_that_is_not_where_the_peer_said_ends_only_its_own_link),
      LINK_TEST(a_listener_that_cannot_accept_tells_the_peer_why),
      LINK_TEST(a_completion_queue_that_cannot_grow_refuses_the_link),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
