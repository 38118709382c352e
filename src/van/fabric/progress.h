/* The `poll` and `arm` of van.h. */
#ifndef PSLITE_VAN_FABRIC_PROGRESS_H
#define PSLITE_VAN_FABRIC_PROGRESS_H

#include "van/fabric/fabric.h"

bool fabric_progress_poll(struct van_endpoint *base, bool thorough);
bool fabric_progress_arm(struct van_endpoint *base);

#endif
