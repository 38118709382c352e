/* Dividing the pin budget among slabs and queues. */
#include "van/verbs/plan.h"

#include "van/verbs/wire.h"

#define SHARED_RECEIVE_ENTRY_SIZE 32
#define COMPLETION_ENTRY_SIZE 64

/* With this many slots, a link's receive queue takes LINK_RING_SIZE bytes on mlx5, and one page on
 * bnxt_re and irdma. */
#define MAX_LINK_SLOTS 31
#define LINK_RING_SIZE 512

#define SHALLOW_DEPTH 16
#define USUAL_READS 16
#define USUAL_SPEED UINT64_C(100000000000)
#define MAX_WINDOW (32 * MIB)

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

size_t rdma_plan_window(uint64_t bits_per_second, size_t usual) {
  return clamp_size((size_t)(bits_per_second / USUAL_SPEED) * usual, usual, MAX_WINDOW);
}

size_t rdma_plan_link_charge(const struct rdma_needs *needs, unsigned depth) {
  const struct rdma_queue_costs *costs = &needs->costs;
  size_t rings = power_at_least(depth + costs->spare_sends) * costs->send_entry +
                 (needs->shares_receives ? 0 : LINK_RING_SIZE);
  return round_up(rings, needs->page_size) + costs->extra_pages * needs->page_size;
}

/* The sizes are those of mlx5, which doubles a shared receive queue. */
size_t rdma_plan_endpoint_charge(const struct rdma_needs *needs, const struct rdma_plan *plan) {
  size_t page = needs->page_size;
  size_t receives = plan->link_slots ? 0 : power_at_least(2 * (size_t)plan->receive_slots + 1);
  return round_up(receives * SHARED_RECEIVE_ENTRY_SIZE, page) +
         round_up(power_at_least(plan->completions + 1) * COMPLETION_ENTRY_SIZE, page) +
         needs->costs.extra_pages * page;
}

/* The van takes half, and leaves half for the caller's buffers, unless that is very little. */
static size_t our_part(size_t size) {
  return clamp_size(size / 2, min_size(size, SMALL_BUDGET), size);
}

/* The links' queues should leave two thirds of the room. But a shallow queue is halved only if that
 * frees a page. */
static bool is_too_deep(const struct rdma_needs *needs, unsigned depth, size_t links, size_t room) {
  size_t charge = rdma_plan_link_charge(needs, depth);
  return depth > needs->max_work ||
         (links * (charge + (size_t)depth * COMPLETION_ENTRY_SIZE) > room / 3 &&
          (depth > SHALLOW_DEPTH || rdma_plan_link_charge(needs, depth / 2) < charge));
}

struct rdma_budget rdma_plan_budget(const struct rdma_needs *needs) {
  struct rdma_budget budget = {
      .depth = FULL_DEPTH, .endpoint_share = SIZE_MAX, .slab_cap = SIZE_MAX};
  size_t links = max_size(needs->link_count, 1);
  size_t room = our_part(needs->room) / needs->rail_count;
  while (budget.depth > MIN_DEPTH && is_too_deep(needs, budget.depth, links, room))
    budget.depth /= 2;
  budget.link_charge = rdma_plan_link_charge(needs, budget.depth);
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

/* Two thirds of the slots are for receiving. */
static size_t wanted_messages(size_t links) {
  return clamp_size(24 * links, 384, 8192) * MAX_SLOT_SIZE;
}

/* Slots get smaller before they get few. Returns how many are left for receiving. */
static size_t cut_slots(struct rdma_plan *plan, size_t size, size_t wanted_count) {
  size_t power_at_most = power_at_least(size / wanted_count + 1) / 2;
  plan->slot_size = clamp_size(power_at_most, MIN_SLOT_SIZE, MAX_SLOT_SIZE);
  size_t slots = size / plan->slot_size;
  plan->send_slots = (unsigned)((slots + 2) / 3);
  return slots - plan->send_slots;
}

static void size_shared_slots(const struct rdma_needs *needs, size_t size, struct rdma_plan *plan) {
  plan->message_size = size;
  plan->receive_slots = (unsigned)min_size(
      cut_slots(plan, size, 96), min_size(needs->max_receives, needs->max_completions / 2));
}

static void size_link_slots(const struct rdma_needs *needs, size_t size, size_t links,
                            struct rdma_plan *plan) {
  size_t page = needs->page_size;
  size_t least = round_up((3 * links + 2) * MIN_SLOT_SIZE, page);
  size = max_size(size, min_size(least, round_down(needs->max_region, page)));
  size_t slots = cut_slots(plan, size, max_size(96, 12 * links));
  size_t each = min_size(min_size(slots, needs->max_completions / 2) / links, needs->max_receives);
  plan->link_slots = (unsigned)clamp_size(each, MIN_LINK_SLOTS, MAX_LINK_SLOTS);
  plan->receive_slots = (unsigned)min_size(links, slots / plan->link_slots) * plan->link_slots;
  plan->message_size = round_up((plan->receive_slots + plan->send_slots) * plan->slot_size, page);
}

/* The completion queue holds every receive and every link's work at once, since a failure completes
 * them all, and one more link's, so that a replacement seldom has to grow it. */
static size_t count_completions(const struct rdma_plan *plan, size_t links) {
  return (plan->link_slots ? 0 : plan->receive_slots) +
         (links + 1) * (plan->depth + plan->link_slots);
}

static void size_queues(const struct rdma_needs *needs, size_t links, struct rdma_plan *plan) {
  while (plan->depth > MIN_DEPTH && count_completions(plan, links) > needs->max_completions)
    plan->depth /= 2;
  plan->completions =
      min_size(power_at_least(count_completions(plan, links) + 1) - 1, needs->max_completions);
  plan->reads = (unsigned)clamp_size(2 * needs->window / MIB, USUAL_READS, MAX_READS);
}

static struct rdma_plan plan_for(const struct rdma_needs *needs, unsigned depth, size_t links,
                                 size_t slabs) {
  size_t page = needs->page_size;
  size_t messages = min_size(min_size(slabs / 3, wanted_messages(links)), needs->max_region);
  messages = max_size(round_down(messages, page), page);
  struct rdma_plan plan = {.depth = depth};
  if (needs->shares_receives)
    size_shared_slots(needs, messages, &plan);
  else
    size_link_slots(needs, messages, links, &plan);
  size_t transit = min_size(min_size(less(slabs, plan.message_size), wanted_transit(needs, links)),
                            needs->max_region);
  plan.transit_size = max_size(round_down(transit, page), round_up(MIN_TRANSIT, page));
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
    size_t charge = rdma_plan_endpoint_charge(needs, &plan);
    if (slabs == 0 || rdma_plan_slabs(&plan) + charge <= budget->endpoint_share)
      return plan;
    slabs = less(slabs, max_size(slabs / 32, needs->page_size));
  }
}
