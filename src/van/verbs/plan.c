/* Dividing the pin budget among slabs and queues. */
#include "van/verbs/plan.h"

#include "van/verbs/wire.h"

#define WORK_ENTRY_SIZE 256
#define RECEIVE_ENTRY_SIZE 32
#define COMPLETION_ENTRY_SIZE 64

#define MIN_TRANSIT (8 * KIB)
#define MAX_SLOT_SIZE (8 * KIB)
#define SMALL_BUDGET (256 * KIB)

static size_t clamp_size(size_t size, size_t least, size_t most) {
  return max_size(least, min_size(size, most));
}

static size_t power_at_least(size_t size) {
  size_t power = 1;
  while (power < size)
    power *= 2;
  return power;
}

static size_t less(size_t size, size_t amount) {
  return size > amount ? size - amount : 0;
}

size_t rdma_plan_link_charge(unsigned depth, size_t page_size) {
  return round_up(power_at_least(depth) * WORK_ENTRY_SIZE, page_size);
}

size_t rdma_plan_endpoint_charge(const struct rdma_plan *plan, size_t page_size) {
  return round_up(power_at_least(plan->receive_slots + 1) * RECEIVE_ENTRY_SIZE, page_size) +
         round_up(power_at_least(plan->completions + 1) * COMPLETION_ENTRY_SIZE, page_size);
}

/* The van takes half, and leaves half for the caller's buffers, unless that is very little. */
static size_t our_part(size_t size) {
  return clamp_size(size / 2, min_size(size, SMALL_BUDGET), size);
}

struct rdma_budget rdma_plan_budget(const struct rdma_needs *needs) {
  struct rdma_budget budget = {
      .depth = FULL_DEPTH, .endpoint_share = SIZE_MAX, .slab_cap = SIZE_MAX};
  size_t links = max_size(needs->link_count, 1);
  size_t room = our_part(needs->room) / needs->rail_count;
  while (budget.depth > MIN_DEPTH &&
         (budget.depth > needs->max_work ||
          (links * budget.depth * (WORK_ENTRY_SIZE + COMPLETION_ENTRY_SIZE) > room / 3 &&
           (size_t)budget.depth * WORK_ENTRY_SIZE > needs->page_size)))
    budget.depth /= 2;
  budget.link_charge = rdma_plan_link_charge(budget.depth, needs->page_size);
  /* One page is for doorbells. */
  if (needs->room != SIZE_MAX)
    budget.endpoint_share =
        less(room, links * budget.link_charge + needs->page_size) / needs->endpoint_count;
  if (needs->pool_size)
    budget.slab_cap = our_part(needs->pool_size) / needs->rail_count / needs->endpoint_count;
  return budget;
}

static size_t wanted_transit(const struct rdma_needs *needs, size_t links) {
  size_t both_ways = 2 * needs->window;
  return clamp_size(both_ways * links, both_ways, 64 * MIB);
}

static size_t wanted_messages(size_t links) {
  return clamp_size(8 * links, 384, 4096) * MAX_SLOT_SIZE;
}

static void size_slots(const struct rdma_needs *needs, struct rdma_plan *plan) {
  size_t power_at_most = power_at_least(plan->message_size / 96 + 1) / 2;
  plan->slot_size = clamp_size(power_at_most, MIN_SLOT_SIZE, MAX_SLOT_SIZE);
  size_t slots = plan->message_size / plan->slot_size;
  plan->send_slots = (unsigned)((slots + 2) / 3);
  plan->receive_slots = (unsigned)min_size(
      slots - plan->send_slots, min_size(needs->max_receives, needs->max_completions / 2));
}

/* The completion queue holds every receive and every link's work at once, since a failure completes
 * them all, and one more link's, so that a replacement seldom has to grow it. */
static void size_queues(const struct rdma_needs *needs, size_t links, struct rdma_plan *plan) {
  while (plan->depth > MIN_DEPTH &&
         plan->receive_slots + (links + 1) * plan->depth > needs->max_completions)
    plan->depth /= 2;
  size_t entries = plan->receive_slots + (links + 1) * plan->depth;
  plan->completions = min_size(power_at_least(entries + 1) - 1, needs->max_completions);
}

static struct rdma_plan plan_for(const struct rdma_needs *needs, unsigned depth, size_t links,
                                 size_t slabs) {
  size_t page = needs->page_size;
  size_t messages = min_size(min_size(slabs / 3, wanted_messages(links)), needs->max_region);
  struct rdma_plan plan = {.message_size = max_size(round_down(messages, page), page),
                           .depth = depth};
  size_t transit = min_size(min_size(less(slabs, plan.message_size), wanted_transit(needs, links)),
                            needs->max_region);
  plan.transit_size = max_size(round_down(transit, page), round_up(MIN_TRANSIT, page));
  size_slots(needs, &plan);
  size_queues(needs, links, &plan);
  return plan;
}

struct rdma_plan rdma_plan_endpoint(const struct rdma_needs *needs,
                                    const struct rdma_budget *budget, size_t link_count,
                                    size_t ceiling) {
  size_t links = max_size(link_count, 1);
  size_t slabs =
      max_size(wanted_transit(needs, links) + wanted_messages(links), 3 * wanted_messages(links));
  slabs = min_size(min_size(slabs, ceiling), min_size(budget->slab_cap, budget->endpoint_share));
  for (;;) {
    struct rdma_plan plan = plan_for(needs, budget->depth, links, slabs);
    size_t charge = rdma_plan_endpoint_charge(&plan, needs->page_size);
    if (slabs == 0 || rdma_plan_slab_charge(needs, &plan) + charge <= budget->endpoint_share)
      return plan;
    slabs = less(slabs, max_size(slabs / 32, needs->page_size));
  }
}
