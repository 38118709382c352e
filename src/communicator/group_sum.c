#include "communicator/group_sum.h"

#include "collective/server.h"
#include "collective/worker_all_reduce.h"
#include "collective/worker_gpu.h"
#include "communicator/exchange.h"
#include "node/reserved_apps.h"
#include "node/ticket.h"
#include "pslite/memory.h"

/* Returns NULL if there is no group for the communicator's workers. */
static pslite_group *find_group(struct mailbox *mailbox, uint64_t epoch) {
  struct error error;
  pslite_worker_options worker = {.struct_size = sizeof worker, .app = COMMUNICATOR_SUM_APP};
  if (!cluster_has_all_workers(mailbox->node->cluster, epoch))
    return NULL;
  if (!mailbox->has_tried_to_sum)
    mailbox->is_summing =
        summing_server_serve_only_groups(mailbox->node, COMMUNICATOR_SUM_APP, &error) == PSLITE_OK;
  mailbox->has_tried_to_sum = true;
  if (mailbox->is_summing && (!mailbox->group || mailbox->group->epoch != epoch))
    (void)group_create(mailbox->node, &worker, true, &mailbox->group, &error);
  return mailbox->group;
}

void group_sum_offer(struct exchange *exchange) {
  struct mailbox *mailbox = exchange->mailbox;
  const struct member_table *members = members_of(exchange);
  const struct partner *own = &exchange->partners[members->own_rank];
  if (exchange->call.kind != PSLITE_ALL_REDUCE || !exchange->has_kernel || !own->sent.is_on_gpu ||
      !own->received.is_on_gpu || members->count == 1 || members->count != members->worker_count ||
      members->count != mailbox->node->settings.server_count)
    return;
  pslite_group *group = find_group(mailbox, members->epoch);
  if (!group || !gpu_reduction_is_possible(group, &(pslite_collective){.size = own->sent.size}))
    return;
  exchange->group = group;
  exchange->call.group_call = group->rank == 0 ? ++mailbox->group_call_count : 1;
}

static void sum_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  struct exchange *exchange = context;
  struct mailbox *mailbox = exchange->mailbox;
  mailbox_lock(mailbox);
  if (status != PSLITE_OK)
    exchange_fail(exchange, status, failure_message(&ticket->failure));
  exchange_release(exchange);
  mailbox_unlock(mailbox);
}

void group_sum_start(struct exchange *exchange) {
  const struct partner *own = &exchange->partners[members_of(exchange)->own_rank];
  pslite_collective call = {.values = own->sent.address,
                            .out = own->received.address,
                            .size = own->sent.size,
                            .type = exchange->combiner.float_type,
                            .rule = exchange->combiner.divisor > 1 ? PSLITE_AVERAGE : PSLITE_ADD,
                            .callback = sum_ended,
                            .context = exchange,
                            .stream = PSLITE_NO_STREAM};
  pslite_ticket *ticket = NULL;
  struct error error;
  exchange->users++;
  exchange_unlock(exchange);
  pslite_status status =
      all_reduce_with_number(exchange->group, &call, exchange->group_call, &ticket, &error);
  exchange_lock(exchange);
  exchange->group_ticket = ticket;
  if (status != PSLITE_OK) {
    exchange_fail_here(exchange, status, error.text);
    exchange_release(exchange);
  } else if (exchange_has_failed(exchange)) {
    (void)pslite_cancel(ticket);
  }
}
