/* What the tests of RDMA links share, on top of the harness and the mock. */
#ifndef PSLITE_TESTS_VAN_VERBS_SIDES_H
#define PSLITE_TESTS_VAN_VERBS_SIDES_H

#include "van/suite/harness.h"
#include "van/verbs/mock.h"
#include "van/verbs/rdma.h"

extern const struct van_ops rdma_van;

static const struct shape small[] = {{64, 0}};
static const struct shape wide[] = {{VAN_MAX_HEAD, 0}};

#define SEND(end, shapes, count) end_send((end), (shapes), COUNT_OF(shapes), (count))

void assert_mentions(const char *text, const char *part);

/* Sends frames of several shapes both ways, and checks that the link survives. */
void exchange(struct pair pair);

void open_sides(void);

/* Fails the call from its next use on. */
void fail_from_now(enum call call);

/* For cmocka. Closing checks that no object of the device is left. */
int sides_set_up(void **state);
int sides_tear_down(void **state);
#define LINK_TEST(test) cmocka_unit_test_setup_teardown(test, sides_set_up, sides_tear_down)

#endif
