#include "van/fabric/slabs.h"

#include "van/fabric/operations.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SLOT_SIZE (8 * KIB) /* a message of this size is one packet on EFA */
#define FEWEST_FULL_SLOTS 48
#define SMALLEST_TRANSIT (8 * KIB)
#define SMALL_BUDGET (256 * KIB)
#define READS 512

struct plan {
  size_t messages, transit; /* the sizes of the two slabs */
};

static size_t total_of(struct plan plan) {
  return plan.messages + plan.transit;
}

/* The van takes half, and leaves half for the caller's buffers, unless that is very little. */
static size_t share_of(const struct fabric_van *van, size_t size) {
  if (size == SIZE_MAX)
    return size;
  return max_size(size / 2, min_size(size, SMALL_BUDGET)) / max_size(van->config.endpoint_count, 1);
}

/* Keeps the shares of the endpoints that are not open from the caller's buffers. */
static void count_endpoints(struct fabric_van *van, int change) {
  unsigned open = atomic_fetch_add(&van->endpoint_count, (unsigned)change) + (unsigned)change;
  size_t due = van->config.endpoint_count - min_size(open, van->config.endpoint_count);
  if (van->pinned_share != SIZE_MAX)
    memory_set_aside(van->config.memory, van->domain.memory_domain, due * van->pinned_share);
}

void fabric_slabs_share_budget(struct fabric_van *van) {
  size_t pool_size = van->config.settings->pool_size;
  van->pinned_share = share_of(van, memory_pin_room(van->config.memory));
  van->pool_share = share_of(van, pool_size ? pool_size : SIZE_MAX);
  count_endpoints(van, 0);
}

/* The plan is within `most`, unless it is the smallest possible. */
static struct plan make_plan(const struct fabric_van *van, size_t links, size_t most) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  size_t both_ways = 2 * settings_window(van->config.settings);
  size_t slots = min_size(max_size(8 * links, 384), 1536);
  size_t messages = max_size(round_down(min_size(slots * SLOT_SIZE, most / 3), page), page);
  size_t transit = max_size(both_ways, min_size(both_ways * links, 64 * MIB));
  transit = round_down(min_size(transit, most - min_size(most, messages)), page);
  return (struct plan){messages, max_size(transit, round_up(SMALLEST_TRANSIT, page))};
}

static pslite_status make_operations(struct fabric_endpoint *endpoint, struct error *error) {
  size_t size = endpoint->messages->size;
  endpoint->slot_size = SLOT_SIZE;
  while (endpoint->slot_size > FABRIC_MIN_SLOT && size / endpoint->slot_size < FEWEST_FULL_SLOTS)
    endpoint->slot_size /= 2;
  size_t slots = size / endpoint->slot_size, sends = slots / 2;
  size_t receives = min_size(slots - sends, endpoint->domain->max_receives);
  endpoint->operations = calloc(sends + receives + READS, sizeof *endpoint->operations);
  if (!endpoint->operations)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an endpoint of the fabric van");
  endpoint->operation_count = sends + receives + READS;
  endpoint->kinds[OPERATION_SEND].total = (unsigned)sends;
  for (size_t i = 0; i < endpoint->operation_count; i++) {
    struct fabric_operation *operation = &endpoint->operations[i];
    operation->kind = i < sends ? OPERATION_SEND : OPERATION_RECEIVE;
    if (i < sends + receives)
      operation->slot = endpoint->messages->address + i * endpoint->slot_size;
    else
      operation->kind = OPERATION_READ;
  }
  /* A packet is about as large as a full slot. An emulated READ takes many of them. */
  endpoint->packets = max_size(2 * size / SLOT_SIZE, 16);
  return PSLITE_OK;
}

/* The queues are closed first, so that the provider no longer uses the slots. */
static void release(struct fabric_endpoint *endpoint) {
  fabric_queues_close(&endpoint->queues);
  free(endpoint->operations);
  endpoint->operations = NULL;
  struct region **slabs[] = {&endpoint->messages, &endpoint->base.transit};
  for (size_t i = 0; i < COUNT_OF(slabs); i++) {
    if (*slabs[i])
      region_drop(*slabs[i]);
    *slabs[i] = NULL;
  }
}

/* Sets `*is_final` if a smaller plan would not help. */
static pslite_status try_plan(struct fabric_endpoint *endpoint, struct plan plan, bool *is_final,
                              struct error *error) {
  struct memory *memory = endpoint->van->config.memory;
  pslite_status status = memory_make_private_slab(memory, endpoint->domain->memory_domain,
                                                  plan.messages, &endpoint->messages, error);
  if (status == PSLITE_OK)
    status = memory_make_slab(memory, plan.transit, REGION_PINNED | REGION_WRITABLE,
                              &endpoint->base.transit, error);
  if (status == PSLITE_OK)
    status = make_operations(endpoint, error);
  *is_final = status == PSLITE_OK && fabric_provider_has_rxm(endpoint->domain->provider.info);
  if (status == PSLITE_OK)
    status = fabric_operations_restart(endpoint, error);
  if (status != PSLITE_OK)
    release(endpoint);
  /* A refusal is worth a warning, unlike the absence of the van. */
  return status == PSLITE_UNAVAILABLE ? PSLITE_SYSTEM : status;
}

/* `refusal` is the message of the first call that refused, or empty if the limit alone decided. */
static void report_step(const struct fabric_van *van, struct plan plan, struct plan full,
                        const char *refusal) {
  char limit[512];
  memory_describe_limit(limit, sizeof limit);
  log_step(van->config.log, PSLITE_STEP_SMALLER_POOL,
           "the fabric van's pool is %s, not %s%s: %s%s\n  The job continues, with fewer messages "
           "in flight; large values that are not registered are copied in smaller pieces.%s%s",
           size_text(total_of(plan)).text, size_text(total_of(full)).text,
           van->config.endpoint_count > 1 ? ", for each thread of each role" : "",
           refusal[0] ? refusal : limit, refusal[0] ? "" : ".", refusal[0] ? "" : "\n  ",
           refusal[0] ? "" : memory_limit_fix());
}

/* The budget is only an estimate, and leaves out what the provider pins for itself. After each
 * refusal the plan is halved, until it is the smallest possible. */
pslite_status fabric_slabs_make(struct fabric_endpoint *endpoint, size_t link_count,
                                struct error *error) {
  struct fabric_van *van = endpoint->van;
  count_endpoints(van, 1);
  struct plan full = make_plan(van, link_count, van->pool_share);
  struct plan plan = make_plan(van, link_count, min_size(van->pool_share, van->pinned_share));
  if (total_of(full) > van->pool_share)
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_POOL_SIZE is %s, but the fabric van needs at least %s for this node's "
                "roles and threads.\n  Raise it, or lower PSLITE_THREADS.",
                size_text(van->config.settings->pool_size).text,
                size_text(total_of(full) * van->config.endpoint_count).text);
  char refusal[ERROR_CAPACITY] = "";
  bool is_final = false;
  for (pslite_status status; (status = try_plan(endpoint, plan, &is_final, error)) != PSLITE_OK;) {
    if (!refusal[0])
      snprintf(refusal, sizeof refusal, "%s", error->text);
    size_t refused = total_of(plan);
    plan = make_plan(van, link_count, refused / 2);
    if (is_final || total_of(plan) >= refused)
      return status;
  }
  if (total_of(plan) < total_of(full))
    report_step(van, plan, full, refusal);
  return PSLITE_OK;
}

void fabric_slabs_release(struct fabric_endpoint *endpoint) {
  release(endpoint);
  count_endpoints(endpoint->van, -1);
}
