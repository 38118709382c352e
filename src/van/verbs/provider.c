#include "van/verbs/provider.h"

static const struct rdma_provider providers[] = {
    /* mlx5 */
    {.vendor = 0x02c9, .needs_operations = true, .costs = {.send_entry = 256}},
    /* bnxt_re. Before rdma-core 64, ibv_poll_cq crashes once a queue pair with a shared receive
     * queue has failed. No call tells whether an older release has the fix. From rdma-core 51 on,
     * if the kernel refuses ibv_resize_cq, the provider unmaps the completion queue that is still
     * in use. */
    {.vendor = 0x14e4,
     .has_unsafe_srq = true,
     .has_unsafe_resize = true,
     .costs = {.send_entry = 144, .spare_sends = 129}},
    /* irdma */
    {.vendor = 0x8086, .costs = {.send_entry = 128, .spare_sends = 65, .extra_pages = 1}}};

struct rdma_provider rdma_provider_find(uint32_t vendor) {
  for (size_t i = 0; i < COUNT_OF(providers); i++)
    if (providers[i].vendor == vendor)
      return providers[i];
  return (struct rdma_provider){.vendor = vendor, .costs = providers[0].costs};
}
