#include "van/verbs/budget.h"

void rdma_budget_account(struct rdma_van *van, int endpoints, int links) {
  pthread_mutex_lock(&van->lock);
  van->endpoint_count += (size_t)endpoints;
  van->link_count += (size_t)links;
  if (van->budget.endpoint_share != SIZE_MAX) {
    const struct rdma_needs *needs = &van->needs;
    size_t links_due = needs->link_count - min_size(van->link_count, needs->link_count);
    size_t endpoints_due =
        needs->endpoint_count - min_size(van->endpoint_count, needs->endpoint_count);
    memory_set_aside(van->memory, van->device.memory_domain,
                     links_due * van->budget.link_charge +
                         endpoints_due * van->budget.endpoint_share);
  }
  pthread_mutex_unlock(&van->lock);
}

void rdma_budget_pin_existing(struct rdma_van *van) {
  if (!atomic_exchange(&van->has_pinned_existing, true))
    memory_pin_existing(van->memory);
}
