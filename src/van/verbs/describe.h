/* What this host's RDMA is and can do, for those that don't include the verbs' headers. */
#ifndef PSLITE_VAN_VERBS_DESCRIBE_H
#define PSLITE_VAN_VERBS_DESCRIBE_H

#include "van/van.h"

/* Appends to the string in `text` a line each for libibverbs and librdmacm, with the version found
 * or "not found". Truncates at `capacity`. Opens no device. */
void rdma_describe_libraries(char *text, size_t capacity);

struct rdma_survey {
  char device[64];   /* that a node would take */
  size_t registered; /* at once, before a refusal or `most` */
};

/* Opens the device as the van does, registers until it is refused or has `most` bytes, and undoes
 * it all. Leaves a zeroed `survey` as it is if the van would not open. */
void rdma_survey_device(const struct van_config *config, size_t most, struct rdma_survey *survey);

#endif
