/* What both vans over TCP owe beyond van.h: test_sockets tcp|zmq [HOST]. */
#include "van/sockets/raw_client.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define LISTEN_FLAG "--listen"
#define FEW_DESCRIPTORS 128

extern const struct van_ops tcp_van, zmq_van;

static const struct shape small[] = {{64, 0}};
static const struct shape large[] = {{64, VAN_MAX_BODY}};

/* ---- Raw clients ---- */

TEST(a_probe_is_hung_up_on_and_disturbs_nobody) {
  const char *probes[] = {"GET / HTTP/1.1\r\nHost: a\r\n\r\n", "\x16\x03\x01\x02\x01\x01\x01\xfc",
                          "SSH-2.0-probe\r\n", "\r\n"};
  struct pair pair = harness_link();
  for (size_t i = 0; i < COUNT_OF(probes); i++) {
    struct end *end;
    int fd = raw_client_connect(&end);
    raw_client_write(fd, probes[i], strlen(probes[i]));
    AWAIT(end->failed);
    assert_int_equal(end->received, 0);
    expect_text(end->reason, harness.host);
    raw_client_await_hang_up(fd);
    expect_traffic(pair);
  }
}

TEST(a_raw_client_that_says_nothing_can_be_stopped) {
  struct end *end;
  int fd = raw_client_connect(&end);
  expect_traffic(harness_link());
  harness_settle();
  assert_false(end->failed);
  end_stop(end);
  raw_client_await_hang_up(fd);
}

TEST(a_port_scan_leaves_no_link_open) {
  struct pair pair = harness_link();
  for (int i = 0; i < 200; i++) {
    const struct linger reset = {.l_onoff = i % 2};
    int fd = raw_client_socket();
    raw_client_dial(fd);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset), 0);
    if (i % 3 == 0)
      side_poll(harness.server, true);
    close(fd);
  }
  expect_traffic(pair);
  harness_settle();
  LIST_EACH (entry, &harness.server->ends) {
    struct end *end = CONTAINER_OF(entry, struct end, entry);
    AWAIT(end == pair.far || end->failed);
  }
  expect_traffic(pair);
}

/* ---- Listening ---- */

static int server_port(void) {
  struct sockaddr_storage address;
  socklen_t size;
  char host[HOST_CAPACITY];
  assert_true(net_parse(harness.server->endpoint->address, &address, &size));
  return net_split((struct sockaddr *)&address, host);
}

/* Opens and closes one more listener on the client's van. */
static pslite_status try_listening(int port, char address[VAN_ADDRESS_CAPACITY]) {
  struct van_endpoint_config config = {.sink = &recording_sink, .listens = true, .port = port};
  struct van_endpoint *endpoint;
  pslite_status status =
      harness.ops->open_endpoint(harness.client->van, &config, &endpoint, &harness.error);
  if (status == PSLITE_OK) {
    memcpy(address, endpoint->address, VAN_ADDRESS_CAPACITY);
    harness.ops->close_endpoint(endpoint);
  }
  return status;
}

TEST(a_busy_port_is_named_with_the_fix) {
  char address[VAN_ADDRESS_CAPACITY];
  assert_int_equal(try_listening(server_port(), address), PSLITE_SYSTEM);
  expect_text(harness.error.text, harness.server->endpoint->address);
  expect_text(harness.error.text, "busy");
  expect_text(harness.error.text, "PSLITE_PORT");
}

TEST(a_busy_port_that_may_move_does) {
  char address[VAN_ADDRESS_CAPACITY];
  harness.client->settings.port_may_move = true;
  assert_int_equal(try_listening(server_port(), address), PSLITE_OK);
  assert_string_not_equal(address, harness.server->endpoint->address);
}

TEST(the_advertised_host_need_not_be_the_one_listened_on) {
  char address[VAN_ADDRESS_CAPACITY];
  snprintf(harness.client->hosts.advertised, HOST_CAPACITY, "2001:db8::1");
  assert_int_equal(try_listening(0, address), PSLITE_OK);
  expect_text(address, "[2001:db8::1]:");
}

/* ---- Ends ---- */

/* The leaver has a frame unread, with which a plain close would reset the connection. */
TEST(flushed_frames_outlive_an_immediate_close) {
  for (int round = 0; round < 40; round++) {
    struct pair pair = harness_link();
    struct end *leaver = round % 2 ? pair.near : pair.far;
    struct end *stayer = round % 2 ? pair.far : pair.near;
    end_send(stayer, small, 1, round % 4 / 2);
    end_send(leaver, small, 1, 50);
    end_close(leaver);
    AWAIT(stayer->failed);
    assert_int_equal(stayer->received, leaver->wanted);
    end_close(stayer);
  }
}

TEST(a_forked_child_keeps_neither_a_link_nor_the_port_open) {
  struct pair pairs[] = {harness_link(), harness_link()};
  int port = server_port();
  pid_t child = fork();
  assert_true(child >= 0);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pause();
    _exit(0);
  }
  end_close(pairs[0].near);
  end_close(pairs[1].far);
  AWAIT(pairs[0].far->failed && pairs[1].near->failed);
  side_close(&harness.server);
  char address[VAN_ADDRESS_CAPACITY];
  pslite_status status = try_listening(port, address);
  kill(child, SIGKILL);
  assert_int_equal(waitpid(child, NULL, 0), child);
  assert_int_equal(status, PSLITE_OK);
}

/* The other process: makes or accepts one link, greets, and checks all that comes until it fails.
 */
static int run_peer(const char *address) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  struct end *end;
  if (strcmp(address, LISTEN_FLAG) == 0) {
    harness.server = side_open(NULL);
    if (write(STDOUT_FILENO, harness.server->endpoint->address, VAN_ADDRESS_CAPACITY) < 0)
      return 1;
    AWAIT(harness.server->newest && harness.server->newest->received);
    end = harness.server->newest;
  } else {
    harness.client = side_open(address);
    end = side_connect(harness.client, address);
  }
  end_send(end, small, 1, 1);
  AWAIT(end->failed);
  side_close(&harness.client);
  side_close(&harness.server);
  return 0;
}

static struct end *start_peer(bool listens, pid_t *child) {
  const char *arguments[] = {"test_sockets", harness.ops->name, harness.host,
                             listens ? LISTEN_FLAG : harness.server->endpoint->address, NULL};
  int output[2];
  posix_spawn_file_actions_t actions;
  assert_int_equal(pipe2(output, O_CLOEXEC), 0);
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output[1], STDOUT_FILENO);
  assert_int_equal(
      posix_spawn(child, "/proc/self/exe", &actions, NULL, (char *const *)arguments, environ), 0);
  posix_spawn_file_actions_destroy(&actions);
  close(output[1]);
  struct end *end = NULL;
  char address[VAN_ADDRESS_CAPACITY];
  if (listens) {
    assert_int_equal(read(output[0], address, sizeof address), sizeof address);
    end = side_connect(harness.client, address);
    end_send(end, small, 1, 1);
  }
  close(output[0]);
  AWAIT((end || (end = harness.server->newest)) && end->received);
  return end;
}

/* The peer checks every byte, so it fails if any body is read after the stop. */
static void stop_against_a_frozen_peer(bool peer_listens) {
  pid_t child;
  int status;
  struct end *end = start_peer(peer_listens, &child);
  kill(child, SIGSTOP);
  assert_int_equal(waitpid(child, &status, WUNTRACED), child);
  end_send(end, large, 1, 64);
  harness_settle();
  end_stop(end);
  memset(end->side->pattern.address, 0, PATTERN_SIZE);
  kill(child, SIGCONT);
  pid_t ended;
  AWAIT_QUIETLY((ended = waitpid(child, &status, WNOHANG)) != 0);
  assert_int_equal(ended, child);
  assert_int_equal(status, 0);
}

TEST(a_connector_fences_its_bodies_without_a_frozen_peer) {
  stop_against_a_frozen_peer(true);
}

TEST(a_listener_fences_its_bodies_without_a_frozen_peer) {
  stop_against_a_frozen_peer(false);
}

/* ---- Descriptors ---- */

struct held_descriptors {
  int descriptors[FEW_DESCRIPTORS];
  size_t count;
};

static void exhaust_descriptors(struct held_descriptors *held, bool for_good) {
  struct rlimit limit;
  assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = FEW_DESCRIPTORS;
  if (for_good)
    limit.rlim_max = FEW_DESCRIPTORS;
  assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
  held->count = 0;
  for (int fd; (fd = open("/dev/null", O_RDONLY | O_CLOEXEC)) >= 0;)
    held->descriptors[held->count++] = fd;
}

static void release_descriptors(struct held_descriptors *held) {
  while (held->count > 0)
    close(held->descriptors[--held->count]);
}

TEST(the_soft_limit_on_descriptors_is_raised_when_needed) {
  struct held_descriptors held;
  int fd = raw_client_socket();
  exhaust_descriptors(&held, false);
  raw_client_dial(fd);
  AWAIT(harness.server->accepted == 1);
  expect_traffic(harness_link());
  assert_int_equal(harness.server->warnings, 0);
  release_descriptors(&held);
  close(fd);
}

static int64_t processor_time(void) {
  struct timespec time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

/* Whether no thread of this process spins. */
static bool rests_for_a_while(void) {
  int64_t used = processor_time();
  for (int64_t end = clock_now() + 300 * MILLISECOND; harness_step(end);)
    continue;
  return processor_time() - used < 10 * MILLISECOND;
}

/* The hard limit can't be raised again, so this test comes last. */
TEST(without_descriptors_a_van_says_so_and_rests) {
  struct held_descriptors held;
  struct pair pair = harness_link();
  expect_traffic(pair);
  int waiting[] = {raw_client_socket(), raw_client_socket(), raw_client_socket()};
  exhaust_descriptors(&held, true);

  struct van_link *link;
  struct van_address server = harness_address(harness.server->endpoint->address);
  assert_int_not_equal(
      harness.ops->connect(harness.client->endpoint, &server, NULL, &link, &harness.error),
      PSLITE_OK);
  expect_text(harness.error.text, "RLIMIT_NOFILE");
  char address[VAN_ADDRESS_CAPACITY];
  assert_int_not_equal(try_listening(0, address), PSLITE_OK);
  expect_text(harness.error.text, "RLIMIT_NOFILE");

  for (size_t i = 0; i < COUNT_OF(waiting); i++)
    raw_client_dial(waiting[i]);
  AWAIT(harness.server->warnings > 0);
  expect_text(harness.server->warning, "RLIMIT_NOFILE");
  AWAIT_QUIETLY(rests_for_a_while());
  expect_traffic(pair);
  assert_int_equal(harness.server->warnings, 1);

  release_descriptors(&held);
  for (size_t i = 0; i < COUNT_OF(waiting); i++)
    close(waiting[i]);
  expect_traffic(harness_link());
}

int main(int count, char **arguments) {
  harness.ops = count > 1 && strcmp(arguments[1], "zmq") == 0 ? &zmq_van : &tcp_van;
  harness.host = count > 2 ? arguments[2] : "127.0.0.1";
  if (count > 3)
    return run_peer(arguments[3]);
  const struct CMUnitTest tests[] = {
      HARNESS_TEST(a_probe_is_hung_up_on_and_disturbs_nobody),
      HARNESS_TEST(a_raw_client_that_says_nothing_can_be_stopped),
      HARNESS_TEST(a_port_scan_leaves_no_link_open),
      HARNESS_TEST(a_busy_port_is_named_with_the_fix),
      HARNESS_TEST(a_busy_port_that_may_move_does),
      HARNESS_TEST(the_advertised_host_need_not_be_the_one_listened_on),
      HARNESS_TEST(flushed_frames_outlive_an_immediate_close),
      HARNESS_TEST(a_forked_child_keeps_neither_a_link_nor_the_port_open),
      HARNESS_TEST(a_connector_fences_its_bodies_without_a_frozen_peer),
      HARNESS_TEST(a_listener_fences_its_bodies_without_a_frozen_peer),
      HARNESS_TEST(the_soft_limit_on_descriptors_is_raised_when_needed),
      HARNESS_TEST(without_descriptors_a_van_says_so_and_rests),
  };
  return cmocka_run_group_tests_name(harness.ops->name, tests, NULL, NULL);
}
