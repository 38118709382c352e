/* What is particular to the tcp van: its stream of bytes, its system calls and its buffers. */
#include "van/sockets/bbr.h"
#include "van/sockets/raw_client.h"
#include "van/tcp/tcp.h"

#include <sys/epoll.h>
#include <unistd.h>

static struct calls {
  unsigned sends, receives, epolls; /* receives that found nothing are left out */
  size_t buffered;                  /* bytes received other than into a landing */
} calls;

#define WRAP(type, name, parameters)                                                               \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters

WRAP(ssize_t, send, (int fd, const void *bytes, size_t size, int flags)) {
  calls.sends++;
  return __real_send(fd, bytes, size, flags);
}

WRAP(ssize_t, sendmsg, (int fd, const struct msghdr *message, int flags)) {
  calls.sends++;
  return __real_sendmsg(fd, message, flags);
}

WRAP(ssize_t, recv, (int fd, void *bytes, size_t capacity, int flags)) {
  ssize_t size = __real_recv(fd, bytes, capacity, flags);
  calls.receives += size > 0;
  calls.buffered += size > 0 ? (size_t)size : 0;
  return size;
}

WRAP(ssize_t, recvmsg, (int fd, struct msghdr *message, int flags)) {
  ssize_t size = __real_recvmsg(fd, message, flags);
  calls.receives += size > 0;
  if (size > (ssize_t)message->msg_iov[0].iov_len)
    calls.buffered += (size_t)size - message->msg_iov[0].iov_len;
  return size;
}

WRAP(int, epoll_wait, (int fd, struct epoll_event *events, int capacity, int timeout)) {
  calls.epolls++;
  return __real_epoll_wait(fd, events, capacity, timeout);
}

WRAP(int, epoll_ctl, (int fd, int operation, int member, struct epoll_event *event)) {
  calls.epolls++;
  return __real_epoll_ctl(fd, operation, member, event);
}

static const struct shape small[] = {{64, 0}};
static const struct shape large[] = {{64, VAN_MAX_BODY}};

/* ---- The stream ---- */

static const struct shape awkward[] = {{8, 0}, {16, 5}, {24, 0}, {8, 16}, {32, 27}, {8, 1}, {8, 0}};

/* Returns the size of the stream, which `bytes` must have room for. */
static size_t write_stream(char *bytes) {
  size_t size = 0;
  for (unsigned i = 0; i < COUNT_OF(awkward); i++) {
    struct shape shape = awkward[i];
    framing_write(bytes + size, shape.head_size, shape.body_size);
    size += FRAMING_PREFIX;
    frame_fill_head(bytes + size, i, shape);
    size += shape.head_size;
    memcpy(bytes + size, frame_body(i), shape.body_size);
    size += round_up(shape.body_size, FRAMING_ALIGNMENT);
  }
  return size;
}

static void say_and_await_reading(int fd, const char *bytes, size_t size) {
  unsigned before = calls.receives;
  raw_client_write(fd, bytes, size);
  AWAIT(calls.receives > before);
}

TEST(frames_survive_a_cut_at_every_byte) {
  char bytes[512] = {0};
  size_t size = write_stream(bytes);
  for (size_t cut = 1; cut < size; cut++) {
    struct end *end;
    int fd = raw_client_connect(&end);
    end->part_size = cut % 4;
    say_and_await_reading(fd, bytes, cut);
    raw_client_write(fd, bytes + cut, size - cut);
    AWAIT(end->received == COUNT_OF(awkward));
    end_close(end);
    close(fd);
  }
}

TEST(frames_survive_arriving_byte_by_byte) {
  char bytes[512] = {0};
  size_t size = write_stream(bytes);
  struct end *end;
  int fd = raw_client_connect(&end);
  for (size_t i = 0; i < size; i++)
    say_and_await_reading(fd, bytes + i, 1);
  assert_int_equal(end->received, COUNT_OF(awkward));
  close(fd);
}

TEST(whole_frames_are_delivered_before_a_reset) {
  char bytes[512] = {0};
  size_t size = write_stream(bytes);
  const struct linger reset = {.l_onoff = 1};
  struct end *end;
  int fd = raw_client_connect(&end);
  raw_client_write(fd, bytes, size - 1);
  assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset), 0);
  close(fd);
  end_send(end, small, 1, 1);
  AWAIT(end->failed);
  assert_int_equal(end->received, COUNT_OF(awkward) - 1);
  expect_text(end->reason, "ECONNRESET");
}

TEST(a_prefix_that_breaks_a_limit_fails_the_link) {
  const struct shape shapes[] = {
      {VAN_MAX_HEAD + 8, 0}, {12, 0}, {8, VAN_MAX_BODY + 1}, {8, UINT32_MAX}};
  for (size_t i = 0; i < COUNT_OF(shapes); i++) {
    char prefix[FRAMING_PREFIX];
    struct end *end;
    int fd = raw_client_connect(&end);
    framing_write(prefix, shapes[i].head_size, shapes[i].body_size);
    raw_client_write(fd, prefix, sizeof prefix);
    AWAIT(end->failed);
    expect_text(end->reason, "no pslite frame");
    raw_client_await_hang_up(fd);
  }
}

/* ---- Costs ---- */

static void spin_until_delivered(struct end *from, struct end *to) {
  for (int64_t deadline = clock_now() + TEST_PATIENCE; to->received < from->wanted;) {
    assert_true(clock_now() < deadline);
    side_poll(to->side, false);
  }
}

static void make_round_trips(struct pair pair, unsigned count) {
  for (unsigned i = 0; i < count; i++) {
    end_send(pair.near, small, 1, 1);
    spin_until_delivered(pair.near, pair.far);
    end_send(pair.far, small, 1, 1);
    spin_until_delivered(pair.far, pair.near);
  }
}

TEST(a_round_trip_is_one_send_and_one_receive_on_each_side) {
  struct pair pair = harness_link();
  make_round_trips(pair, 100);
  calls = (struct calls){0};
  make_round_trips(pair, 100);
  assert_int_equal(calls.sends, 200);
  assert_int_equal(calls.receives, 200);
  assert_int_equal(calls.epolls, 0);
}

TEST(links_that_left_the_epoll_set_return_for_a_sleep_or_a_crowd) {
  struct pair pair = harness_link();
  make_round_trips(pair, 100);
  assert_int_equal(tcp_link_of(pair.far->link)->watched, 0);
  harness_settle();
  expect_traffic(pair);

  make_round_trips(pair, 100);
  int crowd[] = {raw_client_socket(), raw_client_socket()};
  raw_client_dial(crowd[0]);
  raw_client_dial(crowd[1]);
  for (int64_t deadline = clock_now() + TEST_PATIENCE; harness.server->accepted < 3;) {
    assert_true(clock_now() < deadline);
    side_poll(harness.server, true);
  }
  make_round_trips(pair, 1);
  close(crowd[0]);
  close(crowd[1]);
}

TEST(queued_frames_go_in_one_call) {
  static const struct shape shapes[] = {{64, 0}, {64, 21}};
  struct pair pair = harness_link();
  calls = (struct calls){0};
  end_send(pair.near, shapes, COUNT_OF(shapes), 40);
  spin_until_delivered(pair.near, pair.far);
  assert_int_equal(calls.sends, 1);
  assert_int_equal(calls.receives, 1);
}

TEST(large_bodies_pass_by_the_buffer) {
  static const struct shape shapes[] = {{64, 64 * KIB}};
  struct pair pair = harness_link();
  calls = (struct calls){0};
  end_send(pair.near, shapes, 1, 256);
  AWAIT(pair.far->received == pair.near->wanted);
  assert_in_range(calls.buffered, 1, 256 * (64 * KIB) / 20);
}

TEST(a_backlog_stays_with_the_transport) {
  struct pair pair = harness_link();
  end_send(pair.near, large, 1, 64);
  for (int i = 0; i < 100; i++)
    side_poll(harness.client, true);
  assert_in_range(pair.near->sent, 1, 8);
  assert_in_range(tcp_link_of(pair.near->link)->out.unsent, 1, 2 * MIB);
  AWAIT(pair.far->received == pair.near->wanted);
}

TEST(idle_links_hold_no_buffers) {
  struct pair pairs[64];
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    pairs[i] = harness_link();
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    end_send(pairs[i].near, large, 1, 1);
  for (size_t i = 0; i < COUNT_OF(pairs); i++)
    expect_traffic(pairs[i]);
  harness_settle();
  for (size_t i = 0; i < COUNT_OF(pairs); i++) {
    assert_null(tcp_link_of(pairs[i].far->link)->in.block);
    assert_null(tcp_link_of(pairs[i].far->link)->out.block);
  }
  assert_in_range(tcp_endpoint_of(harness.server->endpoint)->spares.count, 1, COUNT_OF(pairs) / 4);
}

static int socket_of(struct van_link *link) {
  return tcp_link_of(link)->fd;
}

TEST(bbr_is_used_only_on_a_long_path_or_if_it_is_asked_for) {
  assert_bbr_only_after_widening(socket_of);
  harness.setting = "PSLITE_TCP_KEEP_BBR=1";
  const char *address = harness.server->endpoint->address;
  struct side *side = side_open(address);
  assert_true(uses_bbr(tcp_link_of(side_connect(side, address)->link)->fd));
  side_close(&side);
  harness.setting = NULL;
}

int main(void) {
  harness.ops = &tcp_van;
  harness.host = "127.0.0.1";
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(frames_survive_a_cut_at_every_byte),
      HARNESS_TEST(frames_survive_arriving_byte_by_byte),
      HARNESS_TEST(whole_frames_are_delivered_before_a_reset),
      HARNESS_TEST(a_prefix_that_breaks_a_limit_fails_the_link),
      HARNESS_TEST(a_round_trip_is_one_send_and_one_receive_on_each_side),
      HARNESS_TEST(links_that_left_the_epoll_set_return_for_a_sleep_or_a_crowd),
      HARNESS_TEST(queued_frames_go_in_one_call),
      HARNESS_TEST(large_bodies_pass_by_the_buffer),
      HARNESS_TEST(a_backlog_stays_with_the_transport),
      HARNESS_TEST(idle_links_hold_no_buffers),
      HARNESS_TEST(bbr_is_used_only_on_a_long_path_or_if_it_is_asked_for),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
