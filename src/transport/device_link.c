#include "transport/device_link.h"

#include <stdlib.h>

bool device_link_survives(struct link *link, pslite_status status) {
  if (LIKELY(status == PSLITE_OK))
    return true;
  error_set(&thread_error, "values on a GPU could not be moved: %s", pslite_last_error());
  link_break(link, CAUSE_OURS, status);
  return false;
}

struct device_link *device_link_of(struct link *link) {
  if (LIKELY(link->device))
    return link->device;
  struct lane *lane = link->lane;
  if (!lane->device && (lane->device = calloc(1, sizeof *lane->device)))
    list_init(&lane->device->chunks);
  if (lane->device && (link->device = calloc(1, sizeof *link->device)))
    link->device->link = link;
  else
    device_link_survives(link, FAIL(&thread_error, PSLITE_NO_MEMORY, "out of memory"));
  return link->device;
}

struct device_queue *device_link_queue(struct link *link, int device, enum device_flow flow) {
  if (!device_link_of(link))
    return NULL;
  struct device_queue **queue = &link->lane->device->queues[device][flow];
  if (UNLIKELY(!*queue))
    device_link_survives(link, device_queue_create(device, queue, &thread_error));
  return *queue;
}

void device_link_pin(struct link *link, struct region *slab, int device) {
  if (LIKELY(slab->device_pin != PIN_UNTRIED) ||
      region_pin_for_device(slab, device, &thread_error) == PSLITE_OK)
    return;
  error_set(&thread_error,
            "host memory can't be pinned for GPU %d: %s. Check the host's free memory", device,
            pslite_last_error());
  device_report_staging(link->lane->transport, STAGING_NO_PIN);
}

void device_link_end(struct link *link) {
  device_send_discard(link);
  device_receive_drain(link);
  device_ipc_end(link);
  free(link->device);
  link->device = NULL;
}

void device_lane_destroy(struct lane *lane) {
  struct device_lane *state = lane->device;
  LIST_EACH (entry, &state->chunks) {
    struct device_chunk *chunk = CONTAINER_OF(entry, struct device_chunk, entry);
    region_drop(chunk->region);
    free(chunk);
  }
  for (size_t van = 0; van < MAX_VANS; van++)
    if (state->stages[van])
      region_drop(state->stages[van]);
  for (size_t device = 0; device < MAX_DEVICES; device++)
    for (size_t flow = 0; flow < FLOW_COUNT; flow++)
      device_queue_destroy(state->queues[device][flow]);
  free(state);
}
