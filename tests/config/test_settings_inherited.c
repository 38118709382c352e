#include "base/fixture.h"

#define VANS(...)                                                                                  \
  (READ(__VA_ARGS__) == PSLITE_OK ? described("PSLITE_VAN")->value : pslite_last_error())

static void a_request_for_rdma_keeps_the_socket_vans_behind_it(void **state) {
  (void)state;
  assert_string_equal(VANS("DMLC_PS_VAN_TYPE=ibverbs"), "rdma,tcp,zmq");
  assert_string_equal(VANS("DMLC_ENABLE_RDMA=ibverbs"), "rdma,tcp,zmq");
  assert_string_equal(VANS("DMLC_ENABLE_RDMA=1", "DMLC_ENABLE_UCX=0"), "rdma,tcp,zmq");
  assert_string_equal(logged, "");
  assert_string_equal(VANS("DMLC_ENABLE_RDMA=0"), "shm,tcp,zmq");
  assert_string_equal(VANS("DMLC_ENABLE_RDMA=zmq"), "zmq");
  assert_string_equal(VANS("DMLC_PS_VAN_TYPE=ZMQ"), "zmq");
}

static void a_van_that_we_lack_maps_to_the_nearest_with_a_notice(void **state) {
  (void)state;
  assert_string_equal(VANS("DMLC_PS_VAN_TYPE=p3"), "zmq");
  assert_contains(logged, "DMLC_PS_VAN_TYPE: pslite has no p3 van");
  assert_string_equal(VANS("DMLC_PS_VAN_TYPE=fabric"), "fabric,tcp,zmq");
  assert_string_equal(VANS("DMLC_ENABLE_RDMA=ucx"), "rdma,tcp,zmq");
  assert_contains(logged, "no UCX van; using the nearest, PSLITE_VAN=rdma,tcp,zmq");
  assert_string_equal(VANS("DMLC_ENABLE_UCX=1", "DMLC_ENABLE_RDMA=0"), "rdma,tcp,zmq");
  assert_contains(logged, "no UCX van");
}

static void the_switches_for_one_host_add_or_remove_shared_memory(void **state) {
  (void)state;
  assert_string_equal(VANS("BYTEPS_ENABLE_IPC=1", "DMLC_ENABLE_RDMA=1"), "shm,rdma,tcp,zmq");
  assert_string_equal(VANS("BYTEPS_ENABLE_IPC=1", "DMLC_ENABLE_RDMA=0"), "shm,tcp,zmq");
  assert_string_equal(VANS("BYTEPS_ENABLE_IPC=0", "DMLC_ENABLE_RDMA=1"), "rdma,tcp,zmq");
  assert_string_equal(VANS("BYTEPS_ENABLE_IPC=0"), "tcp,zmq");
  assert_string_equal(VANS("BYTEPS_ENABLE_IPC=1"), "");
  assert_string_equal(VANS("DMLC_LOCAL=1", "DMLC_PS_VAN_TYPE=zmq"), "shm,zmq");
  assert_string_equal(VANS("DMLC_LOCAL=1", "PSLITE_VAN=zmq"), "zmq");
}

static void a_variable_that_loses_to_another_is_reported(void **state) {
  (void)state;
  assert_string_equal(VANS("PSLITE_VAN=tcp", "DMLC_ENABLE_RDMA=1"), "tcp");
  assert_contains(logged, "DMLC_ENABLE_RDMA has no effect, because PSLITE_VAN is set");
  assert_accepted("PSLITE_RANK=1", "DMLC_WORKER_ID=1");
  assert_string_equal(logged, "");
}

static void a_worker_id_counts_only_for_workers(void **state) {
  (void)state;
  assert_accepted("DMLC_WORKER_ID=3", "DMLC_RANK=1");
  assert_int_equal(parsed.rank, 3);
  assert_accepted("DMLC_ROLE=server", "DMLC_WORKER_ID=3");
  assert_int_equal(parsed.rank, -1);
  assert_accepted("DMLC_ROLE=server", "DMLC_WORKER_ID=3", "DMLC_RANK=1");
  assert_int_equal(parsed.rank, 1);
}

static void an_inherited_port_is_a_wish_and_never_the_schedulers(void **state) {
  (void)state;
  assert_accepted("DMLC_ROLE=server", "PORT=8001");
  assert_true(parsed.port == 8001 && parsed.port_may_move);
  assert_accepted("DMLC_ROLE=server", "PORT=8001", "DMLC_PORT=8002");
  assert_true(parsed.port == 8002 && parsed.port_may_move);
  assert_accepted("DMLC_ROLE=server", "PORT=8001", "PSLITE_PORT=8003");
  assert_true(parsed.port == 8003 && !parsed.port_may_move);
  assert_accepted("DMLC_ROLE=server", "PORT=9000");
  assert_int_equal(parsed.port, 0);
}

static void heartbeats_verbosity_groups_and_ordered_hosts_carry_over(void **state) {
  (void)state;
  assert_accepted("PS_HEARTBEAT_TIMEOUT=0", "PS_HEARTBEAT_INTERVAL=0", "PS_VERBOSE=3");
  assert_int_equal(parsed.peer_timeout, 60 * SECOND);
  assert_int_equal(parsed.log_level, PSLITE_LOG_DEBUG);
  assert_accepted("PS_HEARTBEAT_TIMEOUT=10", "PS_HEARTBEAT_INTERVAL=2", "PS_VERBOSE=1");
  assert_int_equal(parsed.peer_timeout, 10 * SECOND);
  assert_contains(logged, "PS_HEARTBEAT_INTERVAL has no effect");
  assert_accepted("DMLC_GROUP_SIZE=4", "BYTEPS_ORDERED_HOSTS=192.0.2.2:1,192.0.2.1");
  assert_int_equal(parsed.threads, 4);
  assert_string_equal(parsed.ordered_hosts, "192.0.2.2:1,192.0.2.1");
}

static void the_job_id_is_the_outermost_launchers(void **state) {
  (void)state;
  assert_accepted("TORCHELASTIC_RUN_ID=run", "SLURM_JOB_ID=77");
  assert_string_equal(parsed.job_id, "77");
  assert_string_equal(logged, "");
  assert_accepted("TORCHELASTIC_RUN_ID=run");
  assert_string_equal(parsed.job_id, "run");
  assert_accepted("TORCHELASTIC_RUN_ID=none", "PMIX_NAMESPACE=prterun-1");
  assert_string_equal(parsed.job_id, "prterun-1");
  assert_accepted("SLURM_JOB_ID=77", "PSLITE_JOB_ID=mine");
  assert_string_equal(parsed.job_id, "mine");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_request_for_rdma_keeps_the_socket_vans_behind_it),
      cmocka_unit_test(a_van_that_we_lack_maps_to_the_nearest_with_a_notice),
      cmocka_unit_test(the_switches_for_one_host_add_or_remove_shared_memory),
      cmocka_unit_test(a_variable_that_loses_to_another_is_reported),
      cmocka_unit_test(a_worker_id_counts_only_for_workers),
      cmocka_unit_test(an_inherited_port_is_a_wish_and_never_the_schedulers),
      cmocka_unit_test(heartbeats_verbosity_groups_and_ordered_hosts_carry_over),
      cmocka_unit_test(the_job_id_is_the_outermost_launchers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
