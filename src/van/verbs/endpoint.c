#include "van/verbs/endpoint.h"

#include "base/text.h"
#include "van/verbs/budget.h"
#include "van/verbs/connection.h"
#include "van/verbs/pair.h"
#include "van/verbs/receive_queue.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

static pslite_status make_queues(struct rdma_endpoint *endpoint, struct error *error) {
  struct rdma_van *van = endpoint->van;
  const struct rdma_plan *plan = &endpoint->plan;
  size_t charge = rdma_plan_endpoint_charge(&van->needs, plan);
  int vectors = van->device.context->num_comp_vectors;
  unsigned vector = vectors > 1 ? atomic_fetch_add(&van->next_vector, 1) % (unsigned)vectors : 0;
  endpoint->completion_queue =
      endpoint->verbs->create_cq(van->device.context, (int)plan->completions, endpoint,
                                 endpoint->completion_channel, (int)vector);
  if (!endpoint->completion_queue)
    return rdma_device_refused(&van->device, van->memory, "ibv_create_cq", charge, errno, error);
  if (plan->link_slots)
    return PSLITE_OK;
  struct ibv_srq_init_attr attributes = {.srq_context = endpoint,
                                         .attr = {.max_wr = plan->receive_slots, .max_sge = 1}};
  endpoint->receive_queue = endpoint->verbs->create_srq(van->device.domain, &attributes);
  if (!endpoint->receive_queue)
    return rdma_device_refused(&van->device, van->memory, "ibv_create_srq", charge, errno, error);
  endpoint->promised_completions = plan->receive_slots;
  return PSLITE_OK;
}

static pslite_status make_slabs(struct rdma_endpoint *endpoint, struct error *error) {
  struct memory *memory = endpoint->van->memory;
  unsigned traits = REGION_PINNED | REGION_WRITABLE;
  pslite_status status =
      memory_make_private_slab(memory, endpoint->van->device.memory_domain,
                               endpoint->plan.message_size, &endpoint->messages, error);
  if (status == PSLITE_OK && !endpoint->needs_no_transit)
    status = memory_make_slab(memory, endpoint->plan.transit_size, traits, &endpoint->base.transit,
                              error);
  /* A refusal is worth a warning, unlike the absence of RDMA. */
  return status == PSLITE_UNAVAILABLE ? PSLITE_SYSTEM : status;
}

/* The queues are destroyed first, so that the device no longer uses the slots. */
static void release_pinned(struct rdma_endpoint *endpoint) {
  if (endpoint->receive_queue)
    endpoint->verbs->destroy_srq(endpoint->receive_queue);
  if (endpoint->completion_queue)
    endpoint->verbs->destroy_cq(endpoint->completion_queue);
  if (endpoint->messages)
    region_drop(endpoint->messages);
  if (endpoint->base.transit)
    region_drop(endpoint->base.transit);
  endpoint->receive_queue = NULL;
  endpoint->completion_queue = NULL;
  endpoint->messages = NULL;
  endpoint->base.transit = NULL;
}

/* `refusal` is the message of the first call that refused, or empty if the limit alone decided. */
static void report_steps(const struct rdma_endpoint *endpoint, const char *refusal) {
  const struct rdma_van *van = endpoint->van;
  const struct rdma_plan *plan = &endpoint->plan;
  struct rdma_needs unlimited = van->needs;
  unlimited.room = SIZE_MAX;
  struct rdma_budget budget = rdma_plan_budget(&unlimited);
  struct rdma_plan full =
      rdma_plan_endpoint(&unlimited, &budget, endpoint->expected_links, SIZE_MAX);
  char limit[512] = "";
  char fix[512] = "";
  if (!refusal[0]) {
    memory_describe_limit(limit, sizeof limit);
    text_append(limit, sizeof limit, ".");
    text_append(fix, sizeof fix, "\n  %s", memory_limit_fix());
  }
  if (rdma_plan_slabs(plan) < rdma_plan_slabs(&full))
    log_step(van->log, PSLITE_STEP_SMALLER_POOL,
             "the RDMA pool is %s, not %s%s: %s%s\n  The job continues; large values that are not "
             "registered are copied through it in smaller pieces.%s",
             size_text(rdma_plan_slabs(plan)).text, size_text(rdma_plan_slabs(&full)).text,
             van->needs.endpoint_count > 1 ? ", for each thread of each role" : "", limit, refusal,
             fix);
  if (plan->depth < full.depth ||
      plan->receive_slots < min_size(full.receive_slots, AMPLE_RECEIVE_SLOTS))
    log_step(van->log, PSLITE_STEP_SHALLOWER_QUEUES,
             "the RDMA queues hold %u receives and %u sends for each peer, not %u and %u: %s%s\n"
             "  The job continues, with fewer messages in flight.%s",
             plan->receive_slots, plan->depth, full.receive_slots, full.depth, limit, refusal, fix);
}

static pslite_status check_pool_size(const struct rdma_van *van, const struct rdma_plan *plan,
                                     struct error *error) {
  size_t needed = rdma_plan_slabs(plan) * van->needs.endpoint_count * van->needs.rail_count;
  if (!van->needs.pool_size || needed <= van->needs.pool_size)
    return PSLITE_OK;
  return FAIL(error, PSLITE_BAD_SETTING,
              "PSLITE_POOL_SIZE is %s, but RDMA needs at least %s for this node's roles, "
              "threads and rails.\n  Raise it, or lower PSLITE_THREADS.",
              size_text(van->needs.pool_size).text, size_text(needed).text);
}

/* The budget is only an estimate. After each refusal the plan is halved, until it is the
 * smallest possible. */
static pslite_status make_pinned(struct rdma_endpoint *endpoint, struct error *error) {
  struct rdma_van *van = endpoint->van;
  struct rdma_budget budget = van->budget;
  char refusal[ERROR_CAPACITY] = "";
  endpoint->plan = rdma_plan_endpoint(&van->needs, &budget, endpoint->expected_links, SIZE_MAX);
  pslite_status status = check_pool_size(van, &endpoint->plan, error);
  if (status != PSLITE_OK)
    return status;
  for (;;) {
    status = make_queues(endpoint, error);
    if (status == PSLITE_OK)
      status = make_slabs(endpoint, error);
    else if (budget.depth > MIN_DEPTH)
      budget.depth /= 2;
    if (status == PSLITE_OK)
      break;
    release_pinned(endpoint);
    if (!refusal[0])
      snprintf(refusal, sizeof refusal, "%s", error->text);
    struct rdma_plan refused = endpoint->plan;
    endpoint->plan = rdma_plan_endpoint(&van->needs, &budget, endpoint->expected_links,
                                        rdma_plan_slabs(&refused) / 2);
    if (rdma_plan_slabs(&endpoint->plan) == rdma_plan_slabs(&refused) &&
        endpoint->plan.depth == refused.depth)
      return status;
  }
  report_steps(endpoint, refusal);
  return PSLITE_OK;
}

static pslite_status fill_slots(struct rdma_endpoint *endpoint, struct error *error) {
  const struct rdma_plan *plan = &endpoint->plan;
  const struct ibv_mr *registration =
      region_registration(endpoint->messages, endpoint->van->device.memory_domain);
  endpoint->message_key = registration->lkey;
  endpoint->free_slots = calloc(plan->send_slots, sizeof *endpoint->free_slots);
  if (!endpoint->free_slots)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an RDMA endpoint");
  for (unsigned i = 0; i < plan->send_slots; i++)
    endpoint->free_slots[endpoint->free_count++] = (int)(plan->receive_slots + i);
  return rdma_receive_queue_open(endpoint, error);
}

static pslite_status open_sources(struct rdma_endpoint *endpoint, struct error *error) {
  const struct rdma_device *device = &endpoint->van->device;
  endpoint->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (endpoint->wakeup_fd >= 0)
    endpoint->base.fd = epoll_create1(EPOLL_CLOEXEC);
  if (endpoint->base.fd < 0)
    return FAIL_ERRNO(error, errno, "can't open the descriptors of an RDMA endpoint");
  endpoint->completion_channel = endpoint->verbs->create_comp_channel(device->context);
  if (!endpoint->completion_channel)
    return FAIL_ERRNO(error, errno, "ibv_create_comp_channel failed on %s", device->name);
  pslite_status status = rdma_make_nonblocking(endpoint->completion_channel->fd, error);
  if (status == PSLITE_OK)
    status = rdma_device_open_channel(device, &endpoint->connection_channel, error);
  if (status != PSLITE_OK)
    return status;
  int sources[] = {endpoint->wakeup_fd, endpoint->completion_channel->fd,
                   endpoint->connection_channel->fd, device->context->async_fd};
  for (size_t i = 0; i < COUNT_OF(sources); i++) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = sources[i]};
    if (epoll_ctl(endpoint->base.fd, EPOLL_CTL_ADD, sources[i], &event))
      return FAIL_ERRNO(error, errno, "can't watch the events of an RDMA endpoint");
  }
  return PSLITE_OK;
}

pslite_status rdma_endpoint_open(struct van *van, const struct van_endpoint_config *config,
                                 struct van_endpoint **opened, struct error *error) {
  struct rdma_endpoint *endpoint = calloc(1, sizeof *endpoint);
  if (!endpoint)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an RDMA endpoint");
  endpoint->base.ops = van->ops;
  endpoint->base.fd = -1;
  endpoint->van = CONTAINER_OF(van, struct rdma_van, base);
  endpoint->verbs = &endpoint->van->device.libraries.verbs;
  endpoint->cm = &endpoint->van->device.libraries.cm;
  endpoint->sink = config->sink;
  endpoint->context = config->context;
  endpoint->needs_no_transit = config->needs_no_transit;
  endpoint->expected_links = config->link_count;
  endpoint->secret = config->secret ? config->secret : endpoint->own_secret;
  randombytes_buf(endpoint->own_secret, sizeof endpoint->own_secret);
  endpoint->used_nonces = HASH_TABLE_OF(bool);
  atomic_init(&endpoint->fatal_event, NO_EVENT);
  endpoint->links_by_pair = HASH_TABLE_OF(struct rdma_link *);
  list_init(&endpoint->links);
  list_init(&endpoint->ready);
  list_init(&endpoint->waiting);
  rdma_budget_pin_existing(endpoint->van);
  rdma_budget_account(endpoint->van, 1, 0);

  pslite_status status = open_sources(endpoint, error);
  if (status == PSLITE_OK)
    status = make_pinned(endpoint, error);
  if (status == PSLITE_OK)
    status = fill_slots(endpoint, error);
  if (status == PSLITE_OK && config->listens)
    status = rdma_connection_listen(endpoint, config->port, error);
  if (status == PSLITE_OK)
    *opened = &endpoint->base;
  else
    rdma_endpoint_close(&endpoint->base);
  return status;
}

void rdma_endpoint_close(struct van_endpoint *base) {
  struct rdma_endpoint *endpoint = rdma_endpoint_of(base);
  for (size_t i = 0; i < MAX_INTERFACES; i++)
    if (endpoint->listeners[i])
      endpoint->cm->destroy_id(endpoint->listeners[i]);
  LIST_EACH (entry, &endpoint->links)
    rdma_discard_link(CONTAINER_OF(entry, struct rdma_link, in_links));
  release_pinned(endpoint);
  if (endpoint->connection_channel)
    rdma_device_close_channel(&endpoint->van->device, endpoint->connection_channel);
  if (endpoint->completion_channel)
    endpoint->verbs->destroy_comp_channel(endpoint->completion_channel);
  if (base->fd >= 0)
    close(base->fd);
  if (endpoint->wakeup_fd >= 0)
    close(endpoint->wakeup_fd);
  rdma_budget_account(endpoint->van, -1, 0);
  failure_clear(&endpoint->failure);
  hash_table_clear(&endpoint->links_by_pair);
  hash_table_clear(&endpoint->used_nonces);
  free(endpoint->free_slots);
  free((void *)endpoint->free_blocks);
  free(endpoint->set_aside);
  free(endpoint);
}
