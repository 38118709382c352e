#include "support/resizing.h"

struct job_member *job_add_server(struct job *job) {
  assert_true((size_t)job->member_count < COUNT(job->members));
  struct job_member *member = &job->members[job->member_count++];
  member->job = job;
  member->roles = PSLITE_SERVER;
  member->flags = PSLITE_IGNORE_ENVIRONMENT;
  member->setting = "PSLITE_JOIN=1";
  member_begin_start(member);
  assert_ok(member_join(member));
  int rank = pslite_rank(member->node, PSLITE_SERVER);
  assert_in_range(rank, 0, JOB_MAX_RANKS - 1);
  job->servers[rank] = member;
  job->server_count += rank == job->server_count;
  return member;
}

void job_drain_server(struct job *job, int rank) {
  assert_ok(pslite_drain(job->members[0].node, rank));
  member_begin_finish(job->servers[rank]);
  assert_ok(member_join(job->servers[rank]));
  job_await_shards(job);
}

void job_lose_server(struct job *job, int rank) {
  member_leave(job->servers[rank], "a test");
  job_await_shards(job);
}

pslite_job_report *job_inspect(struct job *job) {
  char port[40];
  (void)snprintf(port, sizeof port, "DMLC_PS_ROOT_PORT=%d", job->port);
  const char *settings[] = {port, "DMLC_PS_ROOT_URI=127.0.0.1", "PSLITE_JOB_ID=suite", NULL};
  pslite_options options = {
      .struct_size = sizeof options, .settings = settings, .flags = PSLITE_IGNORE_ENVIRONMENT};
  pslite_job_report *report = NULL;
  assert_ok(pslite_inspect_job(&options, patience(), &report));
  return report;
}

static bool has_settled(struct job *job) {
  pslite_job_report *report = job_inspect(job);
  int running = 0, owners = 0;
  for (int rank = 0; rank < job->server_count; rank++)
    running += job->servers[rank]->node != NULL;
  bool is_settled = !report->move_count && (!report->unreplicated_shards || running < 2);
  for (size_t i = 0; i < report->node_count; i++) {
    const pslite_node_report *node = report->nodes[i];
    if (!node->owned_shards)
      continue;
    owners++;
    is_settled &=
        job->servers[node->server_rank]->node && node->server_state == PSLITE_SERVER_SERVING;
  }
  pslite_free_report(report);
  return is_settled && owners == running;
}

void job_await_shards(struct job *job) {
  await(has_settled(job));
}
