#include "van/verbs/receive_queue.h"

#include "van/verbs/events.h"

#include <errno.h>
#include <stdlib.h>

/* `pair` is NULL for the shared queue. Returns 0 or an errno value. */
static int post(struct rdma_endpoint *endpoint, struct ibv_qp *pair,
                const struct rdma_receive_slots *from, const unsigned *slots, unsigned count) {
  struct ibv_recv_wr requests[RECEIVE_CHAIN];
  struct ibv_sge pieces[RECEIVE_CHAIN];
  size_t size = endpoint->plan.slot_size;
  for (size_t i = 0; i < count; i++) {
    pieces[i] = (struct ibv_sge){.addr = (uintptr_t)(from->address + slots[i] * size),
                                 .length = (uint32_t)size,
                                 .lkey = from->key};
    requests[i] = (struct ibv_recv_wr){.wr_id = RECEIVE_ID | slots[i],
                                       .next = i + 1 < count ? &requests[i + 1] : NULL,
                                       .sg_list = &pieces[i],
                                       .num_sge = 1};
  }
  struct ibv_recv_wr *refused = NULL;
  int number = pair ? endpoint->verbs->post_recv(pair, requests, &refused)
                    : endpoint->verbs->post_srq_recv(endpoint->receive_queue, requests, &refused);
  /* Besides an errno value, providers return a negated one, or -1 with errno set. */
  return number == -1 ? errno : abs(number);
}

static struct rdma_receive_slots slots_at(const struct rdma_endpoint *endpoint, char *address) {
  return (struct rdma_receive_slots){.address = address, .key = endpoint->message_key};
}

int rdma_receive_queue_post_shared(struct rdma_endpoint *endpoint, const unsigned *slots,
                                   unsigned count) {
  struct rdma_receive_slots from = slots_at(endpoint, rdma_slot(endpoint, 0));
  return post(endpoint, NULL, &from, slots, count);
}

static pslite_status divide_slots(struct rdma_endpoint *endpoint, struct error *error) {
  unsigned each = endpoint->plan.link_slots;
  unsigned count = endpoint->plan.receive_slots / each;
  endpoint->free_blocks = (char **)calloc(count, sizeof *endpoint->free_blocks);
  if (!endpoint->free_blocks)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an RDMA endpoint");
  for (size_t i = 0; i < count; i++)
    endpoint->free_blocks[i] = rdma_slot(endpoint, i * each);
  endpoint->free_block_count = count;
  return PSLITE_OK;
}

pslite_status rdma_receive_queue_open(struct rdma_endpoint *endpoint, struct error *error) {
  if (!endpoint->receive_queue)
    return divide_slots(endpoint, error);
  for (unsigned slot = 0; slot < endpoint->plan.receive_slots; slot++) {
    int number = rdma_receive_queue_post_shared(endpoint, &slot, 1);
    if (number)
      return FAIL_ERRNO(error, number, "ibv_post_srq_recv failed on %s",
                        endpoint->van->device.name);
  }
  return PSLITE_OK;
}

static pslite_status make_own_slab(struct rdma_link *link, struct error *error) {
  const struct rdma_van *van = link->endpoint->van;
  const struct rdma_plan *plan = &link->endpoint->plan;
  size_t size = round_up(plan->link_slots * plan->slot_size, van->needs.page_size);
  struct region *slab = NULL;
  pslite_status status =
      memory_make_private_slab(van->memory, van->device.memory_domain, size, &slab, error);
  if (status != PSLITE_OK)
    return status;
  const struct ibv_mr *registration = region_registration(slab, van->device.memory_domain);
  link->slots = (struct rdma_receive_slots){
      .address = slab->address, .key = registration->lkey, .own_slab = slab};
  return PSLITE_OK;
}

pslite_status rdma_receive_queue_take_slots(struct rdma_link *link, struct error *error) {
  struct rdma_endpoint *endpoint = link->endpoint;
  if (endpoint->receive_queue)
    link->slots = slots_at(endpoint, rdma_slot(endpoint, 0));
  else if (endpoint->free_block_count)
    link->slots = slots_at(endpoint, endpoint->free_blocks[--endpoint->free_block_count]);
  else
    return make_own_slab(link, error);
  return PSLITE_OK;
}

void rdma_receive_queue_give_slots(struct rdma_link *link) {
  struct rdma_endpoint *endpoint = link->endpoint;
  if (link->slots.own_slab)
    region_drop(link->slots.own_slab);
  else if (link->slots.address && !endpoint->receive_queue)
    endpoint->free_blocks[endpoint->free_block_count++] = link->slots.address;
  link->slots = (struct rdma_receive_slots){0};
}

pslite_status rdma_receive_queue_fill(struct rdma_link *link, struct error *error) {
  for (unsigned slot = 0; slot < link->endpoint->plan.link_slots; slot++) {
    int number = post(link->endpoint, link->pair, &link->slots, &slot, 1);
    if (number)
      return FAIL_ERRNO(error, number, "ibv_post_recv failed");
  }
  return PSLITE_OK;
}

bool rdma_receive_queue_post_again(struct rdma_link *link, unsigned slot) {
  int number = post(link->endpoint, link->pair, &link->slots, &slot, 1);
  if (UNLIKELY(number)) {
    link->slots.refusal = number;
    rdma_events_signal(link->endpoint);
  }
  return !number;
}
