/* Opens one communicator on several nodes of a test job. */
#ifndef PSLITE_TESTS_COMMUNICATOR_TEAM_H
#define PSLITE_TESTS_COMMUNICATOR_TEAM_H

#include "collective/rig.h"

#define OPERATION(operation_kind, ...)                                                             \
  (&(pslite_operation){                                                                            \
      .struct_size = sizeof(pslite_operation), .kind = (operation_kind), __VA_ARGS__})
#define BARRIER OPERATION(PSLITE_BARRIER, .peer = 0)

/* Fields of an OPERATION. */
#define INPUT(address, size) .inputs = &(pslite_span){address, size}, .input_count = 1
#define OUTPUT(address, size) .outputs = &(pslite_span){address, size}, .output_count = 1
#define BOTH(address, size) INPUT(address, size), OUTPUT(address, size)

/* Too large to travel with an announcement, and several pieces with a short last one. */
#define LARGE_SIZE (3 * MIB + 8)

struct team {
  struct job *job;
  int count;
  int workers[JOB_MAX_RANKS];
  char name[16];
  double timeout;
  pslite_communicator *members[JOB_MAX_RANKS];
};

/* `workers` has a digit for each member. The first function opens nothing yet. */
struct team team_describe(struct job *job, const char *workers, double timeout);
void team_open_member(struct team *team, int rank);
struct team team_open(struct job *job, const char *workers, double timeout);

/* Asserts that the operation starts. */
pslite_ticket *start(const struct team *team, int rank, const pslite_operation *operation);

/* Asserts that a barrier of all members succeeds. */
void assert_team_works(const struct team *team);

#endif
