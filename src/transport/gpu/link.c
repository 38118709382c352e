#include "transport/gpu/link.h"

#include <stdlib.h>

bool gpu_link_check(struct link *link, pslite_status status, const struct error *error) {
  if (UNLIKELY(status != PSLITE_OK))
    link_break(link, CAUSE_OURS, status, "values on a GPU could not be moved: %s", error->text);
  return status == PSLITE_OK;
}

struct gpu_link *gpu_link_of(struct link *link) {
  if (LIKELY(link->gpu))
    return link->gpu;
  struct lane *lane = link->lane;
  if (!lane->gpu)
    lane->gpu = calloc(1, sizeof *lane->gpu);
  if (lane->gpu && (link->gpu = calloc(1, sizeof *link->gpu)))
    link->gpu->link = link;
  else
    gpu_link_check(link, PSLITE_NO_MEMORY, &(struct error){"out of memory"});
  return link->gpu;
}

struct device_queue *gpu_link_queue(struct link *link, int device, enum gpu_flow flow) {
  if (!gpu_link_of(link))
    return NULL;
  struct error error;
  struct device_queue **queue = &link->lane->gpu->queues[device][flow];
  if (UNLIKELY(!*queue))
    gpu_link_check(link, device_queue_create(device, queue, &error), &error);
  return *queue;
}

bool gpu_link_await(struct link *link, struct device_queue *queue, uint64_t copy) {
  struct error error;
  return gpu_link_check(link, device_queue_wait(queue, copy, &error), &error);
}

void gpu_link_pin(struct link *link, struct region *slab, int device) {
  struct error error;
  if (LIKELY(slab->device_pin != PIN_UNTRIED) ||
      region_pin_for_device(slab, device, &error) == PSLITE_OK)
    return;
  error_set(&error, "host memory can't be pinned for GPU %d: %s. Check the host's free memory",
            device, error.text);
  gpu_report_staging(link_transport(link), STAGING_NO_PIN, error.text);
}

void gpu_lane_destroy(struct gpu_lane *lane) {
  if (!lane)
    return;
  for (struct free_entry *entry; (entry = free_list_take(&lane->chunks));) {
    struct gpu_chunk *chunk = CONTAINER_OF(entry, struct gpu_chunk, entry);
    region_drop(chunk->region);
    free(chunk);
  }
  for (size_t van = 0; van < MAX_VANS; van++)
    if (lane->staging[van])
      region_drop(lane->staging[van]);
  for (size_t device = 0; device < MAX_DEVICES; device++)
    for (size_t flow = 0; flow < FLOW_COUNT; flow++)
      device_queue_destroy(lane->queues[device][flow]);
  free(lane);
}
