/* What this host's libfabric offers, for those that don't include its headers. */
#ifndef PSLITE_VAN_FABRIC_DESCRIBE_H
#define PSLITE_VAN_FABRIC_DESCRIBE_H

#include "van/efa.h"
#include "van/van.h"

/* Whether a node with these settings would load libfabric. */
static inline bool fabric_is_wanted(const struct settings *settings) {
  return settings->vans.count ? settings_van_index(&settings->vans, "fabric") >= 0
                              : efa_is_present("");
}

#define FABRIC_MAX_OFFERS 64

struct fabric_survey {
  char version[16]; /* of libfabric */
  unsigned count;
  struct fabric_offer {
    char provider[32];
    char domain[64];       /* the device or interface; empty if the whole provider is unfit */
    const char *objection; /* why the van passes over it; NULL for the one that it takes */
  } offers[FABRIC_MAX_OFFERS];
};

/* Loads libfabric and chooses a provider as the van does, but opens nothing. `survey` must be
 * zeroed. It is filled in as far as possible even when the call fails. */
pslite_status fabric_survey(const struct van_config *config, struct fabric_survey *survey,
                            struct error *error);

#endif
