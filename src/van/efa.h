/* Finds AWS EFA devices in sysfs, without any library. Any thread may call. `root` is put before
 * every path, and is "" outside tests. */
#ifndef PSLITE_VAN_EFA_H
#define PSLITE_VAN_EFA_H

#include "base/util.h"

/* `device` is a name under /sys/class/infiniband. */
bool efa_is_device(const char *root, const char *device);

bool efa_is_present(const char *root);

#endif
