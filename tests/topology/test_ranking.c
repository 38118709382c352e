/* The order of rails on made-up hosts in the shape of real servers. Adapter N is mlx5_N, with the
 * interface mockN at 10.0.N.1. Unless a test says otherwise, all are in the first server's subnet.
 */
#include "base/fixture.h"
#include "topology/mock_host.h"
#include "van/ranking.h"
#include "van/sockets.h"

#include <arpa/inet.h>
#include <sched.h>
#include <stdio.h>

#define TEST(name) static void name(void **state __attribute__((unused)))
#define ON_A_HOST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)
#define GIGABIT UINT64_C(1000000000)
#define WORKER "DMLC_ROLE=worker"
#define SERVER "DMLC_ROLE=server"

static struct van_rail found[16];
static size_t found_count, gpu_count;
static struct short_text gpus[8];
static struct van_address server;
static char heard[16 * KIB];

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's name
__typeof__(sched_getaffinity) __wrap_sched_getaffinity;

/* A process that is not bound may use all CPUs of the made-up host. */
int __wrap_sched_getaffinity(pid_t process, size_t size, cpu_set_t *cpus) {
  (void)process;
  memset(cpus, UINT8_MAX, size);
  return 0;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)

/* `prefix` is the length of every adapter's subnet mask. */
static void set_server(const char *text, unsigned prefix) {
  server = (struct van_address){0};
  snprintf(server.text, sizeof server.text, "%s", text);
  assert_true(sockets_parse_address(&server));
  for (size_t i = 0; i < found_count; i++)
    found[i].mask.v4.sin_addr.s_addr = htonl(UINT32_MAX << (32 - prefix));
}

static void add_adapter(struct mock_bus *bus, unsigned gigabits) {
  unsigned number = (unsigned)found_count++;
  struct van_rail *rail = &found[number];
  *rail = (struct van_rail){.port = 1, .bits_per_second = gigabits * GIGABIT};
  rail->address.v4 = (struct sockaddr_in){.sin_family = AF_INET,
                                          .sin_addr.s_addr = htonl(0x0a000001 | number << 8)};
  text_append(rail->interface, sizeof rail->interface, "mock%u", number);
  text_append(rail->device, sizeof rail->device, "mlx5_%u", number);
  mock_adapter(bus, rail->device);
  set_server("10.0.200.2:1", 16);
}

/* Adds a PCIe switch under a root complex of its own. */
static void add_switch(unsigned node, unsigned gpus_on_it, unsigned adapters) {
  struct mock_bus root = mock_root(32 * (unsigned)(found_count / adapters), node);
  struct mock_bus bus = mock_switch(&root, gpus_on_it + adapters);
  while (gpus_on_it--)
    gpus[gpu_count++] = mock_gpu(&bus);
  while (adapters--)
    add_adapter(&bus, 400);
}

static int set_up(void **state) {
  (void)state;
  mock_host_begin();
  found_count = gpu_count = 0;
  return 0;
}

static int tear_down(void **state) {
  (void)state;
  mock_host_end();
  return 0;
}

static void hear(void *context, const struct van_rail *rail, const char *reason) {
  (void)context;
  text_append(heard, sizeof heard, "%s: %s\n", rail->interface, reason);
}

/* Returns the numbers of the adapters in their order, as hexadecimal digits. A node with the role
 * of a server listens, and advertises the address of adapter 1. */
static struct short_text rank_for(const char *gpu, const char *const *environment) {
  assert_success(read_lists(LIST("DMLC_NUM_SERVER=1", "DMLC_NUM_WORKER=64",
                                 "DMLC_PS_ROOT_URI=127.0.0.1", "DMLC_PS_ROOT_PORT=1"),
                            environment));
  struct van_config config = {.settings = &parsed,
                              .hosts = &(struct hosts){.advertised = "10.0.1.1"},
                              .log = recording_log(),
                              .first_peer = parsed.roles & PSLITE_SERVER ? NULL : &server,
                              .observer = &(struct rail_observer){hear, NULL}};
  heard[0] = '\0';
  assert_success(memory_create(&parsed, config.log, &config.memory, &thread_error));
  topology_set_gpu(memory_topology(config.memory), gpu);
  struct van_rail rails[VAN_MAX_RAILS];
  unsigned count = 0;
  assert_success(ranking_choose(&config, found, found_count, rails, &count, &thread_error));
  memory_destroy(config.memory);
  log_destroy(config.log);
  struct short_text order = {""};
  for (unsigned i = 0; i < count; i++)
    text_append(order.text, sizeof order.text, "%x",
                ntohl(rails[i].address.v4.sin_addr.s_addr) >> 8 & UINT8_MAX);
  return order;
}

#define assert_order(expected, gpu, ...)                                                           \
  assert_string_equal(rank_for(gpu, LIST(__VA_ARGS__)).text, expected)

/* Each rank sees only its GPU, as in a container of its own. */
static struct short_text first_of_each_gpu(const char *role) {
  struct short_text firsts = {""};
  for (size_t i = 0; i < gpu_count; i++)
    firsts.text[i] = rank_for(gpus[i].text, LIST(role, "LOCAL_RANK=0")).text[0];
  return firsts;
}

/* `cpus` has a digit for each rank: the CPU to which it is bound, or a dash for none. */
static struct short_text first_of_each_rank(const char *variable, const char *cpus) {
  struct short_text firsts = {""};
  for (size_t i = 0; cpus[i]; i++) {
    char rank[64], bound[32];
    snprintf(rank, sizeof rank, "%s=%zu", variable, i);
    snprintf(bound, sizeof bound, "PSLITE_CPUS=%.*s", cpus[i] != '-', &cpus[i]);
    firsts.text[i] = rank_for("", LIST(WORKER, rank, bound)).text[0];
  }
  return firsts;
}

TEST(eight_gpus_take_the_eight_adapters_on_their_switches) {
  for (unsigned i = 0; i < 8; i++)
    add_switch(i / 2, 1, 1);
  assert_string_equal(first_of_each_gpu(WORKER).text, "01234567");
  assert_order("54670123", gpus[5].text, "DMLC_ROLE=joint");
  assert_contains(heard, "mock4: it is farther from the node's GPU than mock5");
}

TEST(two_gpus_on_a_switch_divide_its_two_adapters) {
  for (unsigned i = 0; i < 4; i++)
    add_switch(i, 2, 2);
  assert_string_equal(first_of_each_gpu(WORKER).text, "01234567");
  assert_contains(heard, "mock6: it is left to the host's other ranks, and is as good as mock7");
  assert_string_equal(first_of_each_gpu("DMLC_ROLE=joint").text, "01234567");
}

TEST(four_gpus_share_two_adapters_by_socket) {
  for (unsigned node = 0; node < MOCK_HOST_NODES; node++) {
    struct mock_bus root = mock_root(32 * node, node);
    gpus[gpu_count++] = mock_gpu(&root);
    if (node % 2)
      add_adapter(&root, 200);
  }
  assert_string_equal(first_of_each_gpu(WORKER).text, "0011");
}

TEST(a_management_port_loses_to_a_faster_one_however_near) {
  struct mock_bus near = mock_root(0, 0), far = mock_root(128, 2), bus = mock_switch(&near, 2);
  struct short_text gpu = mock_gpu(&bus);
  add_adapter(&far, 200);
  add_adapter(&bus, 25);
  assert_order("01", gpu.text, WORKER);
  assert_order("01", "", SERVER, "PSLITE_CPUS=0");
  assert_contains(heard, "mock1: it is slower than mock0");
  found[1].bits_per_second = 100 * GIGABIT;
  assert_order("01", "", WORKER, "PSLITE_CPUS=0");
  assert_order("10", gpu.text, WORKER);
}

TEST(ranks_without_a_gpu_spread_over_the_adapters_of_their_numa_node) {
  add_switch(0, 0, 2);
  add_switch(2, 0, 2);
  assert_string_equal(first_of_each_rank("OMPI_COMM_WORLD_LOCAL_RANK", "0022").text, "0132");
  assert_string_equal(first_of_each_rank("MPI_LOCALRANKID", "0202").text, "0312");
  assert_string_equal(first_of_each_rank("BYTEPS_LOCAL_RANK", "1133").text, "0132");
  assert_string_equal(first_of_each_rank("LOCAL_RANK", "----").text, "0123");
  assert_string_equal(first_of_each_rank("PSLITE_RANK", "----").text, "0123");
}

TEST(slurm_gives_a_local_rank_only_within_a_step) {
  add_switch(0, 0, 4);
  assert_order("2301", "", WORKER, "PSLITE_RANK=1", "SLURM_LOCALID=2", "SLURM_STEP_NUM_TASKS=4");
  assert_order("1230", "", WORKER, "PSLITE_RANK=1", "SLURM_LOCALID=2");
}

TEST(reaching_the_server_counts_before_speed_and_nearness) {
  for (unsigned i = 0; i < 4; i++)
    add_switch(i, 1, 1);
  found[3].bits_per_second = 25 * GIGABIT;
  set_server("10.0.3.2:1", 24);
  assert_string_equal(first_of_each_gpu(WORKER).text, "3333");
  assert_contains(heard, "mock0: it has a worse route to the first server than mock3");
  set_server("10.0.0.2:1,10.0.1.2:1,10.0.2.2:1,10.0.3.2:1", 24);
  assert_string_equal(first_of_each_gpu(WORKER).text, "0122");
}

TEST(a_server_on_the_same_host_does_not_draw_every_rank_to_its_adapter) {
  add_switch(0, 2, 2);
  set_server("10.0.1.1:1", 16);
  assert_string_equal(first_of_each_gpu(WORKER).text, "01");
}

TEST(a_server_prefers_its_own_address_and_insists_on_a_named_one) {
  add_switch(0, 0, 3);
  assert_order("102", "", SERVER, "LOCAL_RANK=0");
  found[1].bits_per_second = 25 * GIGABIT;
  assert_order("021", "", SERVER, "LOCAL_RANK=0");
  assert_order("102", "", SERVER, "DMLC_INTERFACE=mock1");
  assert_order("102", "", "DMLC_ROLE=joint", "DMLC_NODE_HOST=10.0.1.1");
}

TEST(named_interfaces_keep_their_order) {
  add_switch(0, 1, 3);
  found[2].bits_per_second = 25 * GIGABIT;
  assert_order("20", gpus[0].text, WORKER, "DMLC_INTERFACE=mock2,eth9,mock0");
  assert_contains(heard, "mock1: DMLC_INTERFACE does not name it");
  assert_order("", "", WORKER, "DMLC_INTERFACE=eth8,eth9");
}

TEST(a_port_is_one_rail_with_the_address_that_reaches_the_server) {
  add_switch(0, 0, 2);
  strcpy(found[1].device, found[0].device);
  set_server("10.0.1.2:1", 24);
  assert_order("1", "", WORKER);
  assert_order("01", "", WORKER, "DMLC_INTERFACE=mock0,mock1");
}

TEST(every_adapter_of_many_is_some_ranks_first) {
  add_switch(0, 0, 12);
  assert_order("ab012345", "", WORKER, "LOCAL_RANK=10");
}

TEST(adapters_that_the_topology_lacks_still_spread) {
  add_switch(0, 0, 3);
  mock_host_begin();
  assert_string_equal(first_of_each_rank("LOCAL_RANK", "---").text, "012");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      ON_A_HOST(eight_gpus_take_the_eight_adapters_on_their_switches),
      ON_A_HOST(two_gpus_on_a_switch_divide_its_two_adapters),
      ON_A_HOST(four_gpus_share_two_adapters_by_socket),
      ON_A_HOST(a_management_port_loses_to_a_faster_one_however_near),
      ON_A_HOST(ranks_without_a_gpu_spread_over_the_adapters_of_their_numa_node),
      ON_A_HOST(slurm_gives_a_local_rank_only_within_a_step),
      ON_A_HOST(reaching_the_server_counts_before_speed_and_nearness),
      ON_A_HOST(a_server_on_the_same_host_does_not_draw_every_rank_to_its_adapter),
      ON_A_HOST(a_server_prefers_its_own_address_and_insists_on_a_named_one),
      ON_A_HOST(named_interfaces_keep_their_order),
      ON_A_HOST(a_port_is_one_rail_with_the_address_that_reaches_the_server),
      ON_A_HOST(every_adapter_of_many_is_some_ranks_first),
      ON_A_HOST(adapters_that_the_topology_lacks_still_spread)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
