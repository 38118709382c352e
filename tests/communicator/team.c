#include "communicator/team.h"

struct team team_describe(struct job *job, const char *workers, double timeout) {
  struct team team = {.job = job, .timeout = timeout};
  (void)snprintf(team.name, sizeof team.name, "team %u", ++job->last_app);
  for (; workers[team.count]; team.count++)
    team.workers[team.count] = workers[team.count] - '0';
  return team;
}

void team_open_member(struct team *team, int rank) {
  pslite_communicator_options options = {.struct_size = sizeof options,
                                         .name = team->name,
                                         .members = team->workers,
                                         .member_count = (size_t)team->count,
                                         .timeout = team->timeout};
  assert_ok(pslite_communicator_open(team->job->workers[team->workers[rank]]->node, &options,
                                     &team->members[rank]));
}

struct team team_open(struct job *job, const char *workers, double timeout) {
  struct team team = team_describe(job, workers, timeout);
  for (int rank = 0; rank < team.count; rank++)
    team_open_member(&team, rank);
  return team;
}

pslite_ticket *start(const struct team *team, int rank, const pslite_operation *operation) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_communicate(team->members[rank], operation, &ticket));
  return ticket;
}

void assert_team_works(const struct team *team) {
  pslite_ticket *tickets[JOB_MAX_RANKS];
  for (int rank = 0; rank < team->count; rank++)
    tickets[rank] = start(team, rank, OPERATION(PSLITE_BARRIER, .deadline = patience()));
  assert_all_succeed(tickets, team->count);
}
