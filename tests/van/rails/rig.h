/* One joined link between two nodes on flaky rails, with a clock that moves only in rig_step.
 *
 * Each node stands in for the transport. It keeps a window of frames in flight, frees each body as
 * soon as the peer's count covers it, and frees each landing as soon as it has landed. It fails the
 * test if a frame is lost, repeated, out of order or wrong. */
#ifndef PSLITE_TESTS_VAN_RAILS_RIG_H
#define PSLITE_TESTS_VAN_RAILS_RIG_H

#include "base/clock.h"
#include "van/rails/flaky_van.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define RIG_WINDOW 64 /* frames */

struct node {
  unsigned warnings, returns; /* messages that a rail is down, and that it is back */
  char warning[ERROR_CAPACITY];
  struct van *van;
  struct van_endpoint *endpoint;
  struct van_link *link;
  bool is_connected, is_stopping;
  bool is_in_handler; /* it is not polled */
  char failure[ERROR_CAPACITY];

  size_t body_size; /* 0: a mixture of sizes */
  unsigned wanted, sent, released, told;
  char *bodies[RIG_WINDOW];
  size_t in_flight;

  size_t landing_size; /* at most; 0: a mixture */
  unsigned received, placing;
  size_t landed_size;
  char *landings[VAN_MAX_LANDINGS];
  unsigned opened, closed;
};

struct rig {
  struct node client, server;
  int64_t step_time;
};

extern struct rig rig;

/* Starts the link, whose rails have the state that `flaky_rails` has. */
void rig_open(unsigned client_rails, unsigned server_rails);
/* Also returns `flaky_rails` to their defaults. It is a cmocka fixture. */
int rig_close(void **state);

/* Advances the clock, and polls each node that is not in a handler. */
void rig_step(void);
void rig_run_for(int64_t time);
/* Runs until all wanted frames have arrived, and returns how long that took. */
int64_t rig_finish(void);

/* Sends a frame that is not counted. Returns false if the link is full. */
bool rig_send_keepalive(struct node *node);
void rig_stop(struct node *node);

#endif
