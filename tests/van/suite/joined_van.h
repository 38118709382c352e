/* A van that is joined from several rails. The rails are the interfaces that DMLC_INTERFACE lists,
 * or else three loopback addresses. */
#ifndef PSLITE_TESTS_VAN_SUITE_JOINED_VAN_H
#define PSLITE_TESTS_VAN_SUITE_JOINED_VAN_H

#include "van/van.h"

/* `name` is "joined-VAN", whose links use all rails, or "plain-VAN", whose links each use one.
 * Returns NULL for any other name. */
const struct van_ops *joined_van(const char *name);

#endif
