/* Whole nodes with the scheduler inside worker 0, and calls that are interrupted. */
#include "support/harness.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

struct joint {
  int rank, port;
  const char *setting;
  pslite_node *node;
  struct joint *other;
  atomic_bool interrupts;
};

/* The interrupt comes just as the barrier has been passed. */
static int interrupt_late(void *context) {
  struct joint *joint = context;
  if (!joint->interrupts)
    return 0;
  expect_ok(pslite_barrier(joint->other->node, PSLITE_WORKER));
  sleep_for(A_MOMENT);
  return 1;
}

static void *start(void *context) {
  struct joint *joint = context;
  char rank[32], port[32], timeout[48];
  snprintf(rank, sizeof rank, "PSLITE_RANK=%d", joint->rank);
  snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", joint->port);
  snprintf(timeout, sizeof timeout, "PSLITE_START_TIMEOUT=%d", (int)patience() / 2);
  const char *settings[] = {"DMLC_ROLE=joint",
                            "DMLC_NUM_SERVER=2",
                            "DMLC_NUM_WORKER=2",
                            "DMLC_PS_ROOT_URI=127.0.0.1",
                            "PSLITE_EMBED_SCHEDULER=1",
                            "PSLITE_VAN=tcp",
                            "PSLITE_LOG_LEVEL=error",
                            rank,
                            port,
                            timeout,
                            joint->setting,
                            NULL};
  pslite_options options = {.struct_size = sizeof options,
                            .settings = settings,
                            .context = joint,
                            .flags = PSLITE_IGNORE_ENVIRONMENT,
                            .interrupted = interrupt_late};
  expect_ok(pslite_start(&options, &joint->node));
  return NULL;
}

/* A bound socket keeps the port from anyone but the scheduler. */
static void start_pair(struct joint pair[2], const char *setting) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  socklen_t size = sizeof address;
  int holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  assert_int_equal(setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
  assert_int_equal(bind(holder, (struct sockaddr *)&address, size), 0);
  assert_int_equal(getsockname(holder, (struct sockaddr *)&address, &size), 0);
  for (int rank = 0; rank < 2; rank++)
    pair[rank] = (struct joint){.rank = rank,
                                .port = ntohs(address.sin_port),
                                .setting = setting,
                                .other = &pair[1 - rank]};
  run_threads(start, pair, sizeof *pair, 2);
  close(holder);
  assert_true(pair[0].node && pair[1].node);
}

static void leave_pair(struct joint pair[2]) {
  assert_ok(pslite_leave(pair[1].node, NULL));
  assert_ok(pslite_leave(pair[0].node, NULL));
}

static void an_interrupted_barrier_fails_even_if_it_was_passed(void) {
  struct joint pair[2];
  start_pair(pair, NULL);
  pair[1].interrupts = true;
  pslite_status status = pslite_barrier(pair[1].node, PSLITE_WORKER);
  expect_fails(status, PSLITE_CANCELLED, "has left the job");
  leave_pair(pair);
}

static void the_scheduler_is_found_though_data_has_another_address(void) {
  struct joint pair[2];
  start_pair(pair, "PSLITE_LISTEN_HOST=127.0.0.2");
  leave_pair(pair);
}

int main(int argc, char **argv) {
  const struct test tests[] = {TEST(an_interrupted_barrier_fails_even_if_it_was_passed),
                               TEST(the_scheduler_is_found_though_data_has_another_address)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
