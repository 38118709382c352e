/* A van that uses the parts of van.h that no real van does: its endpoints have no descriptor, and
 * its links stop only in a later poll. The tcp van moves its frames. */
#ifndef PSLITE_TESTS_VAN_SUITE_MOCK_VAN_H
#define PSLITE_TESTS_VAN_SUITE_MOCK_VAN_H

#include "van/van.h"

/* Its name is "mock". It works only with the harness's sides. */
const struct van_ops *mock_van(void);

#endif
