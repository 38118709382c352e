#include "node/reserved_apps.h"

#include "pslite/communicator.h"
#include "shards/protocol.h"

#include <inttypes.h>

static pslite_status refuse(uint32_t app, const char *feature, const char *call,
                            struct error *error) {
  return FAIL(error, PSLITE_INVALID,
              "%s: application %" PRIu32 " (%#" PRIx32 ") is reserved for %s. Use another number",
              call, app, app, feature);
}

static bool equal_without_top_bit(uint32_t a, uint32_t b) {
  return ((a ^ b) & INT32_MAX) == 0;
}

pslite_status reserved_apps_check_requests(uint32_t app, const char *call, struct error *error) {
  if (equal_without_top_bit(app, TABLE_APP))
    return refuse(app, "embedding tables", call, error);
  if (equal_without_top_bit(app, PUBLISHING_APP))
    return refuse(app, "publishing", call, error);
  if (equal_without_top_bit(app, PSLITE_COMMUNICATOR_APP) ||
      equal_without_top_bit(app, COMMUNICATOR_SUM_APP))
    return refuse(app, "communicators", call, error);
  if (equal_without_top_bit(app, FOLLOWER_APP))
    return refuse(app, "replicas and moving shards", call, error);
  return PSLITE_OK;
}

pslite_status reserved_apps_check_commands(uint32_t app, const char *call, struct error *error) {
  return app == SNAPSHOT_APP ? refuse(app, "the commands of snapshots", call, error) : PSLITE_OK;
}
