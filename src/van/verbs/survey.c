/* How much a device really lets this process register. */
#include "van/verbs/describe.h"

#include "van/verbs/device.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define BUFFER_SIZE (8 * MIB)
#define MAX_REGIONS 256

/* The kernel charges each registration of the same pages anew, so one small buffer serves. */
static size_t register_all(const struct rdma_device *device, void *buffer, size_t most) {
  const struct verbs_calls *verbs = &device->libraries.verbs;
  struct ibv_mr *regions[MAX_REGIONS];
  size_t count = 0, total = 0, page = (size_t)sysconf(_SC_PAGESIZE);
  for (size_t size = BUFFER_SIZE; size >= page && total < most && count < MAX_REGIONS;) {
    regions[count] = (verbs->reg_mr)(device->domain, buffer, size, IBV_ACCESS_LOCAL_WRITE);
    if (regions[count]) {
      count++;
      total += size;
    } else {
      size /= 2;
    }
  }
  while (count > 0)
    verbs->dereg_mr(regions[--count]);
  return total;
}

/* Returns whether the rail's device opened. */
static bool survey_rail(const struct van_config *config, void *buffer, size_t most,
                        struct rdma_survey *survey) {
  struct rdma_device device = {0};
  struct error ignored = {0};
  bool opens = rdma_device_open(&device, config, &ignored) == PSLITE_OK;
  if (opens) {
    snprintf(survey->device, sizeof survey->device, "%s", device.name);
    survey->registered = register_all(&device, buffer, most);
    memory_detach(config->memory, device.memory_domain);
  }
  rdma_device_close(&device);
  return opens;
}

void rdma_survey_device(const struct van_config *config, size_t most, struct rdma_survey *survey) {
  void *buffer =
      mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (buffer == MAP_FAILED)
    return;
  struct van_rail rails[VAN_MAX_RAILS];
  unsigned count = 0;
  struct error ignored = {0};
  struct van_config on_rail = *config;
  bool is_done = rdma_find_rails(config, rails, &count, &ignored) != PSLITE_OK;
  for (on_rail.rail = rails; !is_done && on_rail.rail < rails + count; on_rail.rail++)
    is_done = survey_rail(&on_rail, buffer, most, survey);
  munmap(buffer, BUFFER_SIZE);
}
