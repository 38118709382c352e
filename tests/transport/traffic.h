/* Requests and handlers for the tests on a pair, and the set-up that those tests share. */
#ifndef PSLITE_TESTS_TRANSPORT_TRAFFIC_H
#define PSLITE_TESTS_TRANSPORT_TRAFFIC_H

#include "transport/memory_van.h"
#include "transport/pair.h"
#include "transport/server/answer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

enum {
  WHOLE_APP,    /* answers at once */
  CHUNK_APP,    /* the same, but takes values in chunks */
  DEFERRED_APP, /* leaves the answer to the test */
  UNSERVED_APP,
  APP_COUNT /* the handlers treat an application that is this much higher alike */
};

struct request_spec {
  uint64_t key;
  uint32_t key_count; /* 2 adds the next key; 0 counts as 1 */
  size_t push_size, pull_size;
  uint32_t app;
  int32_t command, priority;
  struct wire_extension extension;
  int64_t timeout; /* 0 for none */
  char *source;    /* if not NULL, the pushed values are written here and sent from here */
};

struct issued {
  struct call call;
  uint64_t keys[2];
  struct piece values, source, out;
  unsigned endings;
};

/* What the server's handlers have seen. They check every pushed byte. */
extern struct handled {
  size_t count, abandoned;
  uint64_t keys[256];              /* of the first requests, in order */
  struct wire_extension extension; /* of the latest request */
  int client_rank;
  struct served *deferred;
} handled;

/* Issues a request. The teardown frees it, and checks that it has ended once. */
struct issued *issue(struct request_spec spec);

/* Checks that the request has ended in this way. `words` must be part of a failure's message. */
void assert_succeeded(const struct issued *issued);
void assert_failed(const struct issued *issued, pslite_status status, pslite_fate fate,
                   const char *words);

void answer_deferred(void);

/* Starts a pair with the three handlers. */
void start_traffic(bool van_lends, unsigned client_role);

/* These do the same, and bring its link up. */
int start_on_stream_van(void **state);
int start_on_lending_van(void **state);
int start_with_server_as_client(void **state);
int end_traffic(void **state);

#define ON_STREAM_VAN(test) cmocka_unit_test_setup_teardown(test, start_on_stream_van, end_traffic)
#define ON_BOTH_VANS(test)                                                                         \
  ON_STREAM_VAN(test), {                                                                           \
#test " (lending)", test, start_on_lending_van, end_traffic, NULL                              \
  }

#endif
