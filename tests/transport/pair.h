/* A client and a server, joined by the memory van. They have no threads, and their clock stands
 * still until the test advances it, so every run takes the same course. The job has two servers
 * and two workers. The server is server 0, and the client is worker 0 or server 1. */
#ifndef PSLITE_TESTS_TRANSPORT_PAIR_H
#define PSLITE_TESTS_TRANSPORT_PAIR_H

#include "transport/client/call.h"
#include "transport/client/client.h"
#include "transport/server/server.h"

#include <stdlib.h>

#define REQUIRE(condition) ((condition) ? (void)0 : abort())

#define PAIR_WINDOW (64 * KIB)
#define PAIR_PEER_TIMEOUT (4 * SECOND)

extern struct pair {
  struct transport *client, *server;
  struct transport *second_server; /* NULL before pair_add_server */
  struct memory *memory;
  uint64_t reported_epoch;
  /* What the two ends have asked the scheduler to pass on. The latest has no `reason`. */
  unsigned cut_count;
  struct cut latest_cut;
} pair;

/* Up to two settings that replace the pair's own. A test sets them before pair_start. */
extern const char *pair_settings[2];

/* Whether the client's cluster has replicas. A test sets it before pair_start. */
extern bool pair_has_replicas;

/* Starts both ends. They have made no link yet. */
void pair_start(bool van_lends, unsigned client_role);
void pair_end(void);

/* Starts a server of rank 2, which is new to the job, and tells the client of it. */
void pair_add_server(void);

void pair_serve(unsigned client_role, pslite_server_options options);
void pair_cancel(struct call *call);

/* Tells one end's cluster of a new holder of a rank. */
void pair_set_member(struct transport *end, unsigned role, int rank, uint32_t incarnation);

/* Makes one pass of one end's loop, which delivers at most one frame. Returns whether it worked. */
bool pair_pass(bool at_server);

/* Drives both ends until neither has work. */
void pair_settle(void);

/* Moves the clock, and does nothing else. */
void pair_skip(int64_t time);

/* Lets time pass, with the ticks that a node would give. The second leaves the server frozen. */
void pair_advance(int64_t time);
void pair_advance_client(int64_t time);

#endif
