/* Control planes for tests: several in this process, or one in a child that can be killed. */
#ifndef PSLITE_TESTS_CONTROL_RIG_H
#define PSLITE_TESTS_CONTROL_RIG_H

#include "base/clock.h"
#include "control/control.h"
#include "pslite/command.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/types.h>

#include <cmocka.h>

#define RIG_MAX_NODES 160
#define RIG_MAX_SETTINGS 16
#define RIG_PATIENCE (60 * SECOND)
#define RIG_MEMBERS (PSLITE_SERVER | PSLITE_WORKER)
#define RIG_EVERYONE (PSLITE_SCHEDULER | RIG_MEMBERS)

/* A node echoes every command, but rejects RIG_REJECT and leaves RIG_HOLD unanswered. */
enum { RIG_REJECT = 100, RIG_HOLD = 101, RIG_HELLO = 102 };

/* A blocking call that runs on a thread of its own. */
struct rig_call {
  struct rig_node *node;
  pslite_status (*run)(struct rig_call *call);
  unsigned roles;
  pthread_t thread;
  atomic_bool has_returned;
  pslite_status status;
  char message[ERROR_CAPACITY];
};

struct rig_node {
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  struct cluster *cluster;
  struct control *control;
  const struct control_job *job;
  const char *join_failure;
  const char *ready_failure;
  const struct cut *early_cut; /* is reported before the node is ready */
  struct rig_call call;

  /* Lines for what was logged and for each event, such as "lost server 0" and "reply 7 from ...".
   */
  pthread_mutex_t lock;
  char journal[16 * KIB];
  atomic_int ticks;
  atomic_int commands;
  atomic_int last_replies;
  atomic_size_t replied_bytes;
  _Atomic uint64_t held;
};

struct rig {
  int port;
  int port_holder;
  char settings[RIG_MAX_SETTINGS][128];
  size_t setting_count;
  struct rig_node *nodes[RIG_MAX_NODES];
  size_t node_count;
  pid_t children[8];
  size_t child_count;
};

int rig_setup(void **state);
int rig_teardown(void **state);
#define RIG_TEST(name) cmocka_unit_test_setup_teardown(name, rig_setup, rig_teardown)

/* Call it first in main: in a child of rig_spawn it doesn't return. */
void rig_run_child(int count, char **arguments);

/* Settings for the nodes made from now on. */
void rig_set(struct rig *rig, const char *format, ...) PRINTF_LIKE(2, 3);
void rig_size(struct rig *rig, int servers, int workers);

/* `setting` is the node's own, or NULL. Before rig_open, the test may change the node. */
struct rig_node *rig_make(struct rig *rig, const char *role, const char *setting);
pslite_status rig_open(struct rig_node *node);

/* These begin the node's call. To start is to open if need be, join, and get ready. */
struct rig_node *rig_start(struct rig_node *node);
struct rig_node *rig_launch(struct rig *rig, const char *role, const char *setting);
void rig_barrier(struct rig_call *call, struct rig_node *node, unsigned roles);
void rig_finish(struct rig_node *node);

/* Waits for a call, and checks its status and that its message has `text`, unless that is NULL. */
void rig_expect(struct rig_call *call, pslite_status status, const char *text);

/* These apply to every node that is not closed. */
void rig_expect_all(struct rig *rig, pslite_status status, const char *text);
void rig_finish_all(struct rig *rig, pslite_status status, const char *text);
void rig_close_all(struct rig *rig);

/* Starts a whole job, whose nodes are the scheduler, the servers and the workers, in rank order. */
void rig_start_job(struct rig *rig, int servers, int workers);
void rig_close(struct rig_node *node);

void rig_send(struct rig_node *node, uint64_t id, unsigned role, int rank, int32_t command,
              const char *body);
bool rig_has_noted(struct rig_node *node, const char *text);
void rig_await_note(struct rig_node *node, const char *text);
void rig_await_count(atomic_int *count, int least);

/* Waits until the node's cluster has lost the member, and checks that the message has `text`. */
void rig_await_loss(struct rig_node *node, unsigned role, int rank, const char *text);

/* Lets the node's control thread run for so many more ticks. */
void rig_await_ticks(struct rig_node *node, int count);

/* A process that starts, sends RIG_HELLO to everyone, and finishes. It exits with 0 if its journal
 * then has `expected`. With `forks`, it first makes a child that outlives it. */
pid_t rig_spawn(struct rig *rig, const char *role, const char *expected, bool forks);
void rig_expect_exit(struct rig *rig, pid_t child);

#endif
