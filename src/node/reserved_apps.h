/* The application numbers that the library uses for itself. The public calls refuse them, so the
 * library's own handlers and workers start through the functions beneath those calls.
 * docs/concepts.md lists them for users. */
#ifndef PSLITE_NODE_RESERVED_APPS_H
#define PSLITE_NODE_RESERVED_APPS_H

#include "base/error.h"

/* Of pushes and pulls, as is PSLITE_COMMUNICATOR_APP. A summing server's groups use its number with
 * the top bit set, so each of these is reserved with and without that bit. */
#define TABLE_APP UINT32_C(0xffff7ab1)
#define PUBLISHING_APP UINT32_C(0xffff9b11)
#define COMMUNICATOR_SUM_APP UINT32_C(0x7fffc010)

#define SNAPSHOT_APP UINT32_C(0xffffff53) /* of commands */

/* Each fails if the number is reserved. The message starts with `call`. */
pslite_status reserved_apps_check_requests(uint32_t app, const char *call, struct error *error);
pslite_status reserved_apps_check_commands(uint32_t app, const char *call, struct error *error);

#endif
