/* What stored values and groups come to when nodes are replaced. */
#include "collective/rig.h"

#define REJOINING .settings = {"PSLITE_REJOIN_TIMEOUT=60"}

static void replace(struct job_member *member, const char *rank_setting) {
  struct job *job = member->job;
  int before = job->workers[0]->replacements;
  member_leave(member, "a test");
  member->setting = rank_setting;
  member_begin_start(member);
  assert_ok(member_join(member));
  await(job->workers[0]->replacements > before);
}

/* Keys 0 to 3 hold 5, and then server 1, which has the odd ones, is replaced. */
static struct rig lose_odd_keys(uint32_t flags) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 2, REJOINING));
  struct rig rig = rig_open(job, SUMMING());
  const float fives[] = {5, 5, 5, 5};
  assert_ok(perform(pslite_push, rig.workers[0], TRANSFER(KEYS(0, 4), VALUES(fives, 16))));
  replace(job->servers[1], "PSLITE_RANK=1");
  await(job->workers[1]->replacements == 1);
  assert_ok(pslite_aggregate(job->servers[1]->node, &SUMMING(.app = rig.app, .flags = flags)));
  return rig;
}

static void assert_all_reduce_works(const struct rig *rig) {
  const size_t count = MIB; /* enough for a part on each server */
  float *tensors[] = {test_memory(4 * count), test_memory(4 * count)};
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++) {
    tensors[rank][0] = tensors[rank][count - 1] = (float)rank + 1;
    tickets[rank] = start_reduce(rig, rank, COLLECTIVE(IN_PLACE(tensors[rank], 4 * count)));
  }
  assert_all_succeed(tickets, 2);
  assert_true(tensors[0][0] == 3 && tensors[1][count - 1] == 3);
}

static void lost_values_fail_until_they_are_restored_or_given_up(void) {
  struct rig rig = lose_odd_keys(0);
  float number = 7;
  const pslite_transfer *odd = TRANSFER(KEY(1), VALUES(&number, 4), OUT(&number, 4));
  const issuer calls[] = {pslite_pull, pslite_push, pslite_push_pull};
  for (size_t i = 0; i < COUNT(calls); i++)
    assert_fails(perform(calls[i], rig.workers[i % 2], odd), PSLITE_VALUES_LOST, "server 1");
  const float pair[] = {1, 1};
  pslite_ticket *round[] = {start_round(&rig, 0, TRANSFER(KEYS(0, 2), VALUES(pair, 8))),
                            start_round(&rig, 1, TRANSFER())};
  for (int rank = 0; rank < 2; rank++)
    assert_fails(settle(round[rank]), PSLITE_VALUES_LOST, "server 1");
  assert_true(pull_float(&rig, 0) == 5);
  assert_all_reduce_works(&rig);

  for (uint64_t key = 0; key < 2; key++) {
    assert_ok(perform(pslite_push, rig.workers[1],
                      TRANSFER(KEY(key), VALUES(&number, 4), .command = PSLITE_COMMAND_RESTORE)));
    assert_true(pull_float(&rig, key) == 7);
  }
  assert_fails(perform(pslite_pull, rig.workers[0], TRANSFER(KEY(3), OUT(&number, 4))),
               PSLITE_VALUES_LOST, "key 3");
  assert_ok(pslite_accept_loss(rig.job->workers[1]->node, rig.app, -1));
  assert_true(pull_float(&rig, 1) == 7 && pull_float(&rig, 2) == 5 && pull_float(&rig, 3) == 0);

  replace(rig.job->servers[1], "PSLITE_RANK=1");
  assert_ok(pslite_aggregate(rig.job->servers[1]->node, &SUMMING(.app = rig.app)));
  assert_fails(perform(pslite_pull, rig.workers[0], odd), PSLITE_VALUES_LOST, "server 1");
  await(rig.job->workers[1]->replacements == 2);
  assert_ok(pslite_accept_loss(rig.job->workers[1]->node, rig.app, 1));
  assert_true(pull_float(&rig, 1) == 0);
  job_finish(rig.job);
}

static void a_server_may_accept_the_loss_beforehand(void) {
  struct rig rig = lose_odd_keys(PSLITE_ACCEPT_LOSS);
  assert_true(pull_float(&rig, 0) == 5 && pull_float(&rig, 1) == 0);
  job_finish(rig.job);
}

struct restorer {
  pslite_worker *_Atomic worker;
  atomic_int losses, restorations;
};

static void restore(void *context, int rank, pslite_peer_state state) {
  struct restorer *restorer = context;
  const float saved = 42;
  expect(rank == 1);
  if (state == PSLITE_PEER_STATE_LOST) {
    restorer->losses++;
    return;
  }
  expect_ok(perform(pslite_push, restorer->worker,
                    TRANSFER(KEY(1), VALUES(&saved, 4), .command = PSLITE_COMMAND_RESTORE)));
  restorer->restorations++;
}

static void a_worker_can_restore_values_when_it_is_told_of_the_replacement(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, REJOINING));
  struct rig rig = rig_open(job, SUMMING());
  struct restorer *restorer = job_memory(job, sizeof *restorer);
  pslite_worker_options options = {.struct_size = sizeof options,
                                   .app = rig.app,
                                   .placement = place_by_remainder,
                                   .server_changed = restore,
                                   .context = restorer};
  pslite_worker *worker = NULL;
  assert_ok(pslite_worker_open(job->workers[0]->node, &options, &worker));
  restorer->worker = worker;
  replace(job->servers[1], "PSLITE_RANK=1");
  assert_ok(pslite_aggregate(job->servers[1]->node, &SUMMING(.app = rig.app)));
  await(restorer->restorations == 1);
  assert_true(restorer->losses == 1 && pull_float(&rig, 1) == 42);
  job_finish(job);
}

static void run_round(const struct rig *rig) {
  const float one = 1;
  pslite_ticket *tickets[2];
  for (int rank = 0; rank < 2; rank++)
    tickets[rank] = start_round(rig, rank, TRANSFER(KEY(0), VALUES(&one, 4)));
  assert_all_succeed(tickets, 2);
}

static void groups_recover_however_many_workers_were_replaced(void) {
  struct job *job = job_start(PLAN(.servers = 1, .workers = 2, REJOINING));
  struct rig rig = rig_open(job, SUMMING());
  run_round(&rig);
  for (size_t i = 0; i < rounds(130); i++)
    replace(job->workers[1], "PSLITE_RANK=1");
  for (int rank = 0; rank < 2; rank++)
    rig.groups[rank] = rig_open_group(&rig, job->workers[rank]->node, 0);
  run_round(&rig);
  assert_true(pull_float(&rig, 0) == 4);
  assert_all_reduce_works(&rig);
  job_finish(job);
}

static void a_new_server_neither_ends_a_group_nor_allows_a_second(void) {
  struct rig rig = lose_odd_keys(0);
  pslite_worker_options options = {
      .struct_size = sizeof options, .app = rig.app, .placement = place_by_remainder};
  pslite_group *second = NULL;
  assert_fails(pslite_group_open(rig.job->workers[0]->node, &options, &second), PSLITE_INVALID,
               "already");
  assert_all_reduce_works(&rig);
  job_finish(rig.job);
}

int main(int argc, char **argv) {
  const struct test tests[] = {
      TEST(lost_values_fail_until_they_are_restored_or_given_up),
      TEST(a_server_may_accept_the_loss_beforehand),
      TEST(a_worker_can_restore_values_when_it_is_told_of_the_replacement),
      TEST(a_new_server_neither_ends_a_group_nor_allows_a_second),
      TEST(groups_recover_however_many_workers_were_replaced),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
