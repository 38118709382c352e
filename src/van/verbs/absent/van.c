/* Stands in for the RDMA van in a build without rdma-core's headers, and says so. */
#include "van/van.h"

#include "base/text.h"
#include "van/verbs/describe.h"

static pslite_status refuse(const struct van_config *config, struct van **opened,
                            struct error *error) {
  (void)config;
  (void)opened;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "this pslite was built without RDMA. Install rdma-core's headers (libibverbs-dev and "
              "librdmacm-dev), and build it again with -DPSLITE_RDMA=ON");
}

const struct van_ops rdma_van = {.name = "rdma", .reach = REGION_PINNED, .open = refuse};

void rdma_describe_libraries(char *text, size_t capacity) {
  text_append(text, capacity, "libibverbs left out of this build\n");
  text_append(text, capacity, "librdmacm left out of this build\n");
}

void rdma_survey_device(const struct van_config *config, size_t most, struct rdma_survey *survey) {
  (void)config;
  (void)most;
  (void)survey;
}
