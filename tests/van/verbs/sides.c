#include "van/verbs/sides.h"

#include <string.h>

static const struct shape mixed[] = {{8, 0}, {120, 70001}, {VAN_MAX_HEAD, 9}, {1000, 0}};

void assert_mentions(const char *text, const char *part) {
  if (!strstr(text, part))
    fail_msg("\"%s\" is not in: %s", part, text);
}

void exchange(struct pair pair) {
  SEND(pair.near, mixed, 8);
  SEND(pair.far, mixed, 8);
  AWAIT(pair.near->failed || pair.far->failed ||
        (pair.far->received == pair.near->wanted && pair.near->received == pair.far->wanted));
  assert_string_equal(pair.near->reason, "");
  assert_string_equal(pair.far->reason, "");
}

void open_sides(void) {
  harness.server = side_open(NULL);
  harness.client = side_open(harness.server->endpoint->address);
}

int sides_set_up(void **state) {
  (void)state;
  harness.violation[0] = '\0';
  harness.setting = "PSLITE_WINDOW=64K";
  mock_options = (struct mock_options){0};
  return 0;
}

int sides_tear_down(void **state) {
  (void)state;
  side_close(&harness.client);
  side_close(&harness.server);
  assert_string_equal(harness.violation, "");
  assert_int_equal(mock_live_objects(), 0);
  return 0;
}

void fail_from_now(enum call call) {
  mock_options = (struct mock_options){.profile = mock_options.profile,
                                       .failing = call,
                                       .occurrence = mock_count(call) + 1,
                                       .lasting = true};
}
