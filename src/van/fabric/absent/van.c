/* Stands in for the fabric van in a build without libfabric's headers, and says so. */
#include "van/fabric/describe.h"

#include "van/sockets.h"

pslite_status fabric_survey(const struct van_config *config, struct fabric_survey *survey,
                            struct error *error) {
  (void)survey;
  /* On a host with an EFA device, the missing van deserves a warning. */
  return FAIL(error,
              fabric_is_wanted(config->settings) && efa_is_present("") ? PSLITE_SYSTEM
                                                                       : PSLITE_UNAVAILABLE,
              "this pslite was built without libfabric. Install its headers (libfabric-dev), and "
              "build pslite again with -DPSLITE_FABRIC=ON");
}

static pslite_status refuse(const struct van_config *config, struct van **opened,
                            struct error *error) {
  (void)opened;
  return fabric_survey(config, NULL, error);
}

const struct van_ops fabric_van = {.name = "fabric",
                                   .reach = REGION_PINNED,
                                   .has_ports = true,
                                   .parse_address = sockets_parse_address,
                                   .open = refuse};
