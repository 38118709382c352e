/* Takes the place of the transport, on any van. It sends frames whose bytes are computed from
 * their number, and checks every call of the sink against van.h.
 *
 * One thread drives all sides, and does no more than the contract requires. A side that has
 * armed is polled again only when its descriptor is readable, or after a short interval if it
 * has none. A full link is tried again only after a poll that did work. So a lost wake-up makes
 * a test time out. */
#ifndef PSLITE_TESTS_VAN_SUITE_HARNESS_H
#define PSLITE_TESTS_VAN_SUITE_HARNESS_H

#include "base/clock.h"
#include "base/list.h"
#include "van/addresses.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TEST_PATIENCE (60 * SECOND)
#define PATTERN_SIZE (VAN_MAX_BODY + 4 * KIB)
#define LANDING_SLOTS 4

struct shape {
  size_t head_size; /* at least 8; cut down to the link's max_head */
  size_t body_size;
};

/* One end of a link. */
struct end {
  struct side *side;
  struct list entry;
  struct van_link *link; /* NULL once closed */
  bool connected, failed, absent, stopped, closed;
  bool stopping; /* `stop` returned false, and `stopped` has not followed yet */
  char reason[ERROR_CAPACITY];

  /* Frames `sent` to `wanted` are yet to go, in these shapes, taken in turn. */
  const struct shape *shapes;
  size_t shape_count;
  unsigned sent, wanted;
  unsigned refusals;     /* by `reserve` */
  struct end *answer_on; /* each frame received is answered there, from inside the callback */
  struct region *source; /* if set, bodies are copied to its start and sent from there */

  unsigned received;
  size_t part_size;     /* of a landing, at most; 0: the whole rest */
  bool refuses_ahead;   /* `place` says "not now" to a van that runs ahead */
  unsigned torn;        /* frames for which `intact` was false */
  const char *lent;     /* the latest body that came in place */
  size_t landed_offset; /* in frame `received` */
  unsigned placing;
  size_t placed_offset; /* in frame `placing` */
  struct list landings;
  unsigned landing_count;
};

/* A node with one endpoint. */
struct side {
  struct settings settings;
  struct hosts hosts;
  struct log *log;
  unsigned warnings;
  char warning[ERROR_CAPACITY]; /* the latest */
  struct memory *memory;
  uint8_t secret[VAN_SECRET_SIZE]; /* zeros, unless a test changes it */
  struct van_rail rails[VAN_MAX_RAILS];
  struct van *van;
  struct van_endpoint *endpoint;
  bool asleep;
  bool polling;

  struct span pattern;    /* what bodies are sent from */
  struct span slots;      /* where they land, for a van with a reach */
  unsigned slots_taken;   /* a bit for each */
  unsigned landing_limit; /* of those slots */

  struct list ends;
  struct end *newest; /* the latest that was accepted */
  unsigned accepted;
  bool refuses_links;
};

struct harness {
  const struct van_ops *ops;
  const char *host;
  const char *setting; /* one more "NAME=value" for the sides opened next, or NULL */
  struct side *server; /* listens */
  struct side *client;
  bool disturbed;      /* a step has polled some side */
  char violation[512]; /* the first */
  struct error error;  /* for the calls that a test makes */
  size_t descriptors;  /* open before the test */
};

extern struct harness harness;

/* For cmocka: open and close both sides. Closing checks that no descriptor is left. */
int harness_setup(void **state);
int harness_teardown(void **state);
#define TEST(name) static void name(void **state __attribute__((unused)))
#define HARNESS_TEST(test) cmocka_unit_test_setup_teardown(test, harness_setup, harness_teardown)

/* Parses the address of a listener, which must be valid. */
struct van_address harness_address(const char *text);

/* Listens if `first_peer` is NULL. */
struct side *side_open(const char *first_peer);
void side_close(struct side **closing);
struct end *side_connect(struct side *side, const char *address);

/* Polls once, and sends what is waiting if that did work. */
bool side_poll(struct side *side, bool thorough);

/* Arms the endpoint if it has a descriptor, and returns whether the side may sleep. */
bool side_arm(struct side *side);

/* Memory that the van can reach. The side frees it; the span holds a reference to its region. */
struct span side_allocate(struct side *side, size_t size);

/* Links the client to the server, with one frame delivered. */
struct pair {
  struct end *near; /* the client's */
  struct end *far;
};
struct pair harness_link(void);

/* Sends `count` more frames, as far as there is room now and the rest later. The shapes are
 * borrowed. */
void end_send(struct end *end, const struct shape *shapes, size_t shape_count, unsigned count);

/* Stops the link, and polls its side until the van has finished stopping it. */
void end_stop(struct end *end);

/* Stops it if need be, and returns what `close` did. */
bool end_close(struct end *end);

/* The bytes of frame `number`. */
void frame_fill_head(void *head, unsigned number, struct shape shape);
const char *frame_body(unsigned number);

/* Polls the sides that are awake, or else sleeps until one wakes. False after `deadline`. */
bool harness_step(int64_t deadline);

#define AWAIT(condition)                                                                           \
  for (int64_t deadline_ = clock_now() + TEST_PATIENCE; !(condition);)                             \
    if (!harness_step(deadline_) && !(condition))                                                  \
  fail_msg("timed out waiting for %s", #condition)

/* Runs until every side has slept undisturbed for a moment: fails if one spins. */
void harness_settle(void);

size_t count_descriptors(void);

/* ---- Between the harness's own files ---- */

extern const struct van_sink recording_sink;
struct end *end_create(struct side *side);
void end_pump(struct end *end);
void end_forget_landings(struct end *end);
void harness_violation(const char *format, ...) PRINTF_LIKE(1, 2);

#endif
