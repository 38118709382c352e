/* Asks the sink where the bodies of a link's frames go, and posts the READs that put them there. */
#ifndef PSLITE_VAN_FABRIC_FETCH_H
#define PSLITE_VAN_FABRIC_FETCH_H

#include "van/fabric/fabric.h"

/* Returns whether it did anything. Sets `*is_waiting` if it must be called again although nothing
 * more arrives for this link. */
bool fabric_fetch_bodies(struct fabric_link *link, bool *is_waiting);

/* Posts the first READ that could not be posted before, and returns whether it did. */
bool fabric_fetch_retry(struct fabric_link *link);

#endif
