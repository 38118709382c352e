/* The shm van with foreign connections, and with peers that break its protocol. */
#include "van/shm/mock_peer.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define REGION_SIZE (2 * MIB)
#define OTHER_USER 12345

static const struct shm_packet hello = {.kind = SHM_PACKET_HELLO, .slot = 4};

static void assert_contains(const char *text, const char *part) {
  if (!strstr(text, part))
    fail_msg("\"%s\" lacks \"%s\"", text, part);
}

static void assert_server_is_well(void) {
  harness_link();
  harness_settle();
}

/* ---- Before the link is made ---- */

static void expect_dropped(int socket) {
  unsigned accepted = harness.server->accepted;
  AWAIT(mock_peer_was_dropped(socket));
  close(socket);
  assert_int_equal(harness.server->accepted, accepted);
  assert_int_equal(harness.server->warnings, 0);
}

static void expect_greeting_refused(struct shm_packet packet, int fd) {
  int socket = mock_peer_dial();
  mock_peer_send_packet(socket, packet, fd);
  expect_dropped(socket);
}

static int good_rings(void) {
  return mock_peer_memfd(sizeof(struct shm_shared), true);
}

TEST(a_connection_that_sends_garbage_is_dropped) {
  static const char probe[4096] = "GET / HTTP/1.1\r\n\r\n";
  const size_t sizes[] = {0, 1, sizeof(struct shm_packet), sizeof probe};
  for (size_t i = 0; i < COUNT_OF(sizes); i++) {
    int socket = mock_peer_dial();
    assert_int_equal(send(socket, probe, sizes[i], 0), sizes[i]);
    expect_dropped(socket);
  }
  assert_server_is_well();
}

TEST(a_hello_needs_sealed_rings_of_the_right_size) {
  int pipe_ends[2];
  assert_int_equal(pipe(pipe_ends), 0);
  close(pipe_ends[1]);
  expect_greeting_refused(hello, pipe_ends[0]);
  expect_greeting_refused(hello, -1);
  expect_greeting_refused(hello, mock_peer_memfd(sizeof(struct shm_shared), false));
  expect_greeting_refused(hello, mock_peer_memfd(4 * KIB, true));
  expect_greeting_refused((struct shm_packet){.kind = SHM_PACKET_HELLO}, good_rings());
  expect_greeting_refused((struct shm_packet){.kind = SHM_PACKET_HELLO, .slot = UINT32_MAX},
                          good_rings());
  expect_greeting_refused((struct shm_packet){.kind = SHM_PACKET_REGION, .slot = 4}, good_rings());
  assert_server_is_well();
}

TEST(surplus_descriptors_are_closed) {
  for (size_t count = 2; count <= 8; count += 6) {
    int socket = mock_peer_dial();
    int fd = good_rings();
    struct shm_packet packet = hello;
    packet.protocol = SHM_PROTOCOL;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(8 * sizeof fd)] = {0};
    struct cmsghdr header = {CMSG_LEN(count * sizeof fd), SOL_SOCKET, SCM_RIGHTS};
    memcpy(control, &header, sizeof header);
    for (size_t i = 0; i < count; i++)
      memcpy(control + CMSG_LEN(i * sizeof fd), &fd, sizeof fd);
    struct msghdr message = {.msg_iov = &(struct iovec){&packet, sizeof packet},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = header.cmsg_len};
    assert_int_equal(sendmsg(socket, &message, 0), sizeof packet);
    close(fd);
    expect_dropped(socket);
  }
}

TEST(ungreeted_connections_are_bounded_and_keep_nobody_out) {
  const size_t limit = 80;
  int sockets[120];
  shm_endpoint_of(harness.server->endpoint)->ungreeted_limit = limit;
  for (size_t i = 0; i < COUNT_OF(sockets); i++)
    sockets[i] = mock_peer_dial();
  assert_server_is_well();
  size_t kept = 0;
  for (size_t i = 0; i < COUNT_OF(sockets); i++) {
    kept += !mock_peer_was_dropped(sockets[i]);
    close(sockets[i]);
  }
  assert_in_range(kept, 0, limit);
}

TEST(a_peer_gets_no_memory_until_a_body_is_sent) {
  struct mock_peer peer = mock_peer_link();
  end_send(peer.end, &(struct shape){64, 0}, 1, 1);
  struct shm_packet packet;
  int fd;
  assert_int_equal(shm_packet_receive(peer.socket, &packet, &fd), SHM_RECEIVED);
  assert_int_equal(packet.kind, SHM_PACKET_WELCOME);
  assert_int_equal(shm_packet_receive(peer.socket, &packet, &fd), SHM_NOTHING_YET);
  mock_peer_close(&peer);
}

TEST(another_user_is_refused_at_both_ends) {
  if (geteuid() != 0 || seteuid(OTHER_USER) != 0)
    skip();
  int socket = mock_peer_dial();
  mock_peer_send_packet(socket, hello, good_rings());
  struct end *end = side_connect(harness.client, harness.server->endpoint->address);
  assert_int_equal(seteuid(0), 0);
  prctl(PR_SET_DUMPABLE, 1); /* a change of user clears it, and LeakSanitizer needs it */
  expect_dropped(socket);
  AWAIT(end->failed);
  assert_true(end->absent);
  assert_contains(end->reason, "this one as user 12345");
}

TEST(a_listener_that_answers_wrongly_fails_the_attempt) {
  char address[VAN_ADDRESS_CAPACITY];
  memcpy(address, harness.server->endpoint->address, sizeof address);
  side_close(&harness.server);
  struct sockaddr_un name;
  socklen_t size = socket_name(address, &name);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  assert_true(listener >= 0 && bind(listener, (struct sockaddr *)&name, size) == 0 &&
              listen(listener, 0) == 0);
  const struct shm_packet answers[] = {{.kind = SHM_PACKET_DOORBELL, .slot = 4},
                                       {.kind = SHM_PACKET_WELCOME},
                                       {.kind = SHM_PACKET_WELCOME, .slot = SHM_MAX_SLOTS + 1}};
  /* The backlog holds one, so the others have to dial again. */
  struct end *ends[COUNT_OF(answers)];
  for (size_t i = 0; i < COUNT_OF(ends); i++)
    ends[i] = side_connect(harness.client, address);
  for (size_t i = 0; i < COUNT_OF(ends); i++) {
    AWAIT(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) == 1);
    int socket = accept(listener, NULL, NULL);
    mock_peer_send_packet(socket, answers[i], -1);
    AWAIT(ends[i]->failed);
    assert_false(ends[i]->connected || ends[i]->absent);
    close(socket);
  }
  close(listener);
}

/* ---- Afterwards ---- */

static void expect_rejected(struct mock_peer *peer, unsigned received, const char *reason) {
  AWAIT(peer->end->failed);
  assert_contains(peer->end->reason, "broke the shm protocol");
  assert_contains(peer->end->reason, reason);
  assert_int_equal(peer->end->received, received);
  mock_peer_close(peer);
}

static void pass_region(struct mock_peer *peer, uint32_t generation, const char *bytes) {
  int fd = mock_peer_memfd(REGION_SIZE, true);
  assert_int_equal(pwrite(fd, bytes, 4 * KIB, 0), 4 * KIB);
  mock_peer_send_packet(peer->socket,
                        (struct shm_packet){.kind = SHM_PACKET_REGION,
                                            .slot = 1,
                                            .generation = generation,
                                            .size = REGION_SIZE,
                                            .position = peer->position},
                        fd);
}

TEST(a_bad_header_ends_the_link_after_the_good_frames) {
  const struct {
    unsigned kind;
    size_t head_size;
  } headers[] = {{0, 64},
                 {SHM_FRAME_SKIP + 1, 64},
                 {SHM_FRAME_PLAIN, 12},
                 {SHM_FRAME_PLAIN, SHM_MAX_HEAD + 8},
                 {SHM_FRAME_BODY, 65528}};
  for (size_t i = 0; i < COUNT_OF(headers); i++) {
    struct mock_peer peer = mock_peer_link();
    mock_peer_send(&peer, 64, NULL);
    mock_peer_publish(&peer, headers[i].kind, headers[i].head_size);
    expect_rejected(&peer, 1, "its ring has a frame");
  }
  assert_server_is_well();
}

TEST(a_frame_may_not_pass_the_end_of_the_ring) {
  struct mock_peer peer = mock_peer_link();
  while (peer.position < SHM_RING_SIZE - CACHE_LINE)
    mock_peer_send(&peer, 8, NULL);
  mock_peer_publish(&peer, SHM_FRAME_BODY, CACHE_LINE - 2 * SHM_HEADER_SIZE);
  expect_rejected(&peer, peer.sent, "its ring has a frame");
}

TEST(a_body_must_lie_in_a_region_that_was_passed) {
  const struct {
    struct shm_body body;
    const char *reason;
  } cases[] = {{{0, 0, 1, 1}, "lends 0 bytes"},
               {{0, VAN_MAX_BODY + 1, 1, 1}, "lends 1048577 bytes"},
               {{REGION_SIZE - 7, 8, 1, 1}, "lends 8 bytes"},
               {{UINT64_MAX - 3, 8, 1, 1}, "lends 8 bytes"},
               {{0, 8, 2, 0}, "a region of 0"},
               {{0, 8, 1, 2}, "has not passed"},
               {{0, 8, SHM_TRANSIT_SLOT, 1}, "has not passed"},
               {{0, 8, SHM_MAX_SLOTS, 1}, "from slot 256"}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    struct mock_peer peer = mock_peer_link();
    pass_region(&peer, 1, frame_body(0));
    mock_peer_send(&peer, 8, &(struct shm_body){0, 100, 1, 1});
    mock_peer_send(&peer, 8, &cases[i].body);
    expect_rejected(&peer, 1, cases[i].reason);
  }
}

TEST(a_bad_packet_ends_the_link) {
  enum { NONE, SEALED, UNSEALED, DEVICE };
  const struct {
    struct shm_packet packet;
    int descriptor;
    const char *reason;
  } cases[] = {{{.kind = SHM_PACKET_REGION, .size = MIB}, UNSEALED, "sealed"},
               {{.kind = SHM_PACKET_REGION, .size = MIB}, DEVICE, "sealed"},
               {{.kind = SHM_PACKET_REGION, .size = MIB}, NONE, "malformed"},
               {{.kind = SHM_PACKET_REGION, .size = 2 * MIB}, SEALED, "1048576 bytes, not 2097152"},
               {{.kind = SHM_PACKET_REGION}, SEALED, "a region of 0 bytes"},
               {{.kind = SHM_PACKET_REGION, .size = UINT64_MAX}, SEALED, "a region of"},
               {{.kind = SHM_PACKET_REGION, .size = MIB, .slot = SHM_MAX_SLOTS}, SEALED, "slot"},
               {{.kind = SHM_PACKET_RETIRE, .slot = UINT32_MAX}, NONE, "slot"},
               {{.kind = SHM_PACKET_DOORBELL}, SEALED, "malformed"},
               {{.kind = SHM_PACKET_HELLO}, SEALED, "kind 1"},
               {{.kind = 99}, NONE, "kind 99"}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    struct mock_peer peer = mock_peer_link();
    int fd = -1;
    if (cases[i].descriptor == DEVICE)
      fd = open("/dev/zero", O_RDONLY);
    else if (cases[i].descriptor != NONE)
      fd = mock_peer_memfd(MIB, cases[i].descriptor == SEALED);
    mock_peer_send_packet(peer.socket, cases[i].packet, fd);
    expect_rejected(&peer, 0, cases[i].reason);
  }
}

TEST(an_impossible_read_position_ends_the_link_of_a_sleeping_sender) {
  static const struct shape shape = {64, 0};
  const uint64_t positions[] = {1, 2 * SHM_RING_SIZE, UINT64_MAX - CACHE_LINE + 1};
  for (size_t i = 0; i < COUNT_OF(positions); i++) {
    struct mock_peer peer = mock_peer_link();
    harness_settle();
    atomic_store(&peer.shared->signals[SHM_CONNECTOR].read, positions[i]);
    end_send(peer.end, &shape, 1, 1000);
    expect_rejected(&peer, 0, "claims to have read");
  }
}

TEST(a_slot_is_replaced_in_order_with_the_frames) {
  struct mock_peer peer = mock_peer_link();
  /* More than one poll delivers, so that the packets are read with frames still waiting. */
  while (peer.position < SHM_RING_SIZE / 2)
    mock_peer_send(&peer, 1000, NULL);
  for (uint16_t generation = 1; generation <= 20; generation++) {
    pass_region(&peer, generation, frame_body(peer.sent));
    mock_peer_send(&peer, 8, &(struct shm_body){0, 4 * KIB, 1, generation});
  }
  AWAIT(peer.end->received == peer.sent || peer.end->failed);
  assert_string_equal(peer.end->reason, "");
  mock_peer_close(&peer);
}

TEST(a_body_stays_readable_when_its_region_is_retired_early) {
  struct mock_peer peer = mock_peer_link();
  pass_region(&peer, 1, frame_body(0));
  mock_peer_send(&peer, 8, &(struct shm_body){0, 100, 1, 1});
  AWAIT(peer.end->received == 1);
  mock_peer_send_packet(
      peer.socket, (struct shm_packet){.kind = SHM_PACKET_RETIRE, .slot = 1, .generation = 2}, -1);
  static const char zeros[100];
  AWAIT(memcmp(peer.end->lent, zeros, sizeof zeros) == 0);
  mock_peer_close(&peer);
}

TEST(frames_written_before_a_death_are_delivered_first) {
  struct mock_peer peer = mock_peer_link();
  while (peer.position < SHM_RING_SIZE - CACHE_LINE)
    mock_peer_send(&peer, 8, NULL);
  pass_region(&peer, 1, frame_body(peer.sent));
  mock_peer_send(&peer, 8, &(struct shm_body){0, 100, 1, 1});
  mock_peer_close(&peer); /* with the welcome unread, which resets the connection */
  AWAIT(peer.end->failed);
  assert_int_equal(peer.end->received, peer.sent);
  assert_int_equal(peer.end->torn, 0);
  assert_contains(peer.end->reason, "has died");
}

int main(void) {
  harness.ops = &shm_van;
  harness.host = "127.0.0.1";
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(a_connection_that_sends_garbage_is_dropped),
      HARNESS_TEST(a_hello_needs_sealed_rings_of_the_right_size),
      HARNESS_TEST(surplus_descriptors_are_closed),
      HARNESS_TEST(ungreeted_connections_are_bounded_and_keep_nobody_out),
      HARNESS_TEST(a_peer_gets_no_memory_until_a_body_is_sent),
      HARNESS_TEST(another_user_is_refused_at_both_ends),
      HARNESS_TEST(a_listener_that_answers_wrongly_fails_the_attempt),
      HARNESS_TEST(a_bad_header_ends_the_link_after_the_good_frames),
      HARNESS_TEST(a_frame_may_not_pass_the_end_of_the_ring),
      HARNESS_TEST(a_body_must_lie_in_a_region_that_was_passed),
      HARNESS_TEST(a_bad_packet_ends_the_link),
      HARNESS_TEST(an_impossible_read_position_ends_the_link_of_a_sleeping_sender),
      HARNESS_TEST(a_slot_is_replaced_in_order_with_the_frames),
      HARNESS_TEST(a_body_stays_readable_when_its_region_is_retired_early),
      HARNESS_TEST(frames_written_before_a_death_are_delivered_first),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
