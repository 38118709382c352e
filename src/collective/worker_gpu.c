#include "collective/worker_gpu.h"

#include "collective/worker_gpu_tensors.h"
#include "transport/gpu/values.h"

/* Workers that share a GPU take turns on it. The servers sum a tensor with less than this much for
 * each worker before those turns are over. */
#define LEAST_PART_SIZE (2 * MIB)

/* The exchanges need some of a call's piece numbers. */
#define MOST_SIZE (MAX_PIECE_SIZE << (PIECE_BITS - 1))

#define PAUSE_AFTER_REFUSAL (10 * SECOND)

/* The exchanges, by the index of their subrequest. Each says what the sender has done. */
enum exchange {
  /* Its stream has finished the tensor, which its values describe. A worker that will not sum on
   * its GPU sends zeros, and sends its pieces without waiting. */
  EXCHANGE_DESCRIBED,
  /* It has tried to map the tensors. Its values have the bit of its rank if that was refused.
   * Nothing has been written yet, so the servers can still take over. */
  EXCHANGE_PREPARED,
  EXCHANGE_SUMMED,
  EXCHANGE_GATHERED,
  /* It still held its tensors when all workers had read them. A worker that is cancelled gives its
   * tensors back at once, so without this exchange another might succeed with bytes that changed.
   */
  EXCHANGE_CONFIRMED
};

struct gpu_reduction {
  struct collective collective; /* `first_index` is SIZE_MAX unless the servers sum the tensor */
  const struct operation_ops *piece_ops;
  size_t piece_count;
  bool uses_gpu; /* this worker has offered to */
  struct gpu_tensors tensors;
  uint32_t refusals;                     /* the values of the later exchanges */
  struct gpu_description descriptions[]; /* the values of the first one, indexed by rank */
};

_Static_assert(DEVICE_MAX_ADDENDS <= 32, "`refusals` has a bit for each worker");

static struct gpu_reduction *reduction_of(struct operation *operation) {
  return CONTAINER_OF(operation, struct gpu_reduction, collective.operation);
}

static bool is_exchange(struct subrequest *subrequest) {
  return subrequest->index < reduction_of(subrequest->operation)->collective.first_index;
}

static void report_refusal(const pslite_group *group, const char *reason) {
  struct error warning;
  error_set(&warning, "an all-reduce can't be summed on the GPU: %s.", reason);
  gpu_report_staging(group->node->worker, STAGING_NO_SUM, warning.text);
}

/* ---- Sending ---- */

static pslite_status send_exchange(struct subrequest *subrequest, pslite_transfer *transfer,
                                   pslite_ticket **ticket, struct error *error) {
  struct operation *operation = subrequest->operation;
  struct gpu_reduction *reduction = reduction_of(operation);
  struct subrequest_state *state = &subrequest->state;
  bool is_first = subrequest->index == EXCHANGE_DESCRIBED;
  state->key = piece_key(operation->id, subrequest->index);
  state->command = reduction->collective.command;
  state->command.is_exchange = true;
  transfer->keys = &state->key;
  transfer->key_count = 1;
  transfer->tag = with_epoch(epoch_of(operation->id), reduction->collective.call.size);
  transfer->values = transfer->out =
      is_first ? (void *)reduction->descriptions : &reduction->refusals;
  transfer->values_size = transfer->out_size =
      is_first ? (size_t)operation->group->worker_count * sizeof(struct gpu_description)
               : sizeof reduction->refusals;
  if (is_first && reduction->uses_gpu)
    return send_piece_after_stream(subrequest, &reduction->tensors.values, transfer, ticket, error);
  subrequest->awaits_stream = false;
  return send_piece(subrequest, PSLITE_PUSH | PSLITE_PULL, transfer, ticket, error);
}

static pslite_status send_subrequest(struct subrequest *subrequest, pslite_transfer *transfer,
                                     pslite_ticket **ticket, struct error *error) {
  return is_exchange(subrequest) ? send_exchange(subrequest, transfer, ticket, error)
                                 : reduction_of(subrequest->operation)
                                       ->piece_ops->send(subrequest, transfer, ticket, error);
}

/* ---- The work after each exchange ---- */

static bool do_all_use_gpus(const struct gpu_reduction *reduction) {
  for (int rank = 0; rank < reduction->tensors.worker_count; rank++)
    if (!reduction->descriptions[rank].values.origin.size)
      return false;
  return true;
}

static void prepare(struct gpu_reduction *reduction) {
  const pslite_group *group = reduction->collective.operation.group;
  struct error error;
  if (gpu_tensors_prepare(&reduction->tensors, reduction->descriptions, &error) == PSLITE_OK)
    return;
  report_refusal(group, error.text);
  reduction->refusals = UINT32_C(1) << group->rank;
}

static void take_refusals(struct gpu_reduction *reduction) {
  pslite_group *group = reduction->collective.operation.group;
  struct error error;
  error_set(&error, "worker %d was refused. Its log says why", __builtin_ctz(reduction->refusals));
  report_refusal(group, error.text);
  atomic_store(&group->gpu_resumes_at, clock_now() + PAUSE_AFTER_REFUSAL);
}

static pslite_status hand_over_to_servers(struct gpu_reduction *reduction, enum exchange last) {
  reduction->collective.first_index = (size_t)last + 1;
  operation_extend(&reduction->collective.operation, reduction->piece_count);
  return PSLITE_OK;
}

static pslite_status advance(struct gpu_reduction *reduction, enum exchange ended,
                             struct error *error) {
  pslite_status status = PSLITE_OK;
  switch (ended) {
  case EXCHANGE_DESCRIBED:
    if (!do_all_use_gpus(reduction))
      return hand_over_to_servers(reduction, ended);
    prepare(reduction);
    break;
  case EXCHANGE_PREPARED:
    if (reduction->refusals) {
      take_refusals(reduction);
      return hand_over_to_servers(reduction, ended);
    }
    status = gpu_tensors_sum(&reduction->tensors, error);
    break;
  case EXCHANGE_SUMMED:
    status = gpu_tensors_gather(&reduction->tensors, error);
    break;
  case EXCHANGE_GATHERED:
    break;
  case EXCHANGE_CONFIRMED:
    return PSLITE_OK;
  }
  if (status == PSLITE_OK)
    operation_extend(&reduction->collective.operation, 1);
  return status;
}

static pslite_status take_answer(struct subrequest *subrequest, pslite_ticket *ticket,
                                 pslite_status status, struct error *error) {
  struct gpu_reduction *reduction = reduction_of(subrequest->operation);
  if (!is_exchange(subrequest))
    return reduction->piece_ops->answered(subrequest, ticket, status, error);
  return status == PSLITE_OK && reduction->uses_gpu
             ? advance(reduction, (enum exchange)subrequest->index, error)
             : status;
}

static void end_reduction(struct operation *operation) {
  gpu_tensors_close(&reduction_of(operation)->tensors);
}

/* ---- Starting ---- */

/* Where pieces are first summed on the host, an exchange might never meet the first piece of a
 * call that differs, and so the difference would not be found. */
bool gpu_reduction_is_possible(const pslite_group *group, const pslite_collective *call) {
  return call->size >= LEAST_PART_SIZE * (size_t)group->worker_count && call->size <= MOST_SIZE &&
         group->host.has_all_workers && group->worker_count <= DEVICE_MAX_ADDENDS &&
         !(group->host.worker_count && group->host.remote_count);
}

/* Returns whether this worker can sum on its GPU, as far as it can tell by itself. */
static bool describe_tensors(struct gpu_reduction *reduction) {
  const pslite_group *group = reduction->collective.operation.group;
  if (!device_in_use() || gpu_direct_setting(group->node->worker) == GPU_DIRECT_OFF ||
      clock_now() < atomic_load(&group->gpu_resumes_at))
    return false;
  struct gpu_description description;
  struct error error;
  pslite_status status = gpu_tensors_open(&reduction->tensors, group, &reduction->collective.call,
                                          &description, &error);
  if (status != PSLITE_OK)
    report_refusal(group, error.text);
  if (status != PSLITE_OK || reduction->tensors.values.kind == DEVICE_NONE)
    return false;
  reduction->descriptions[group->rank] = description;
  return true;
}

pslite_status gpu_reduction_start(pslite_group *group, const struct operation_ops *piece_ops,
                                  struct piece_command command, const pslite_collective *call,
                                  pslite_ticket **ticket, struct error *error) {
  static const struct operation_ops ops = {"an all-reduce", send_subrequest, take_answer,
                                           end_reduction};
  size_t size =
      sizeof(struct gpu_reduction) + (size_t)group->worker_count * sizeof(struct gpu_description);
  struct collective *collective = NULL;
  pslite_status status = collective_create(group, command, call, size, &collective, error);
  if (status != PSLITE_OK)
    return status;
  struct gpu_reduction *reduction = reduction_of(&collective->operation);
  reduction->piece_ops = piece_ops;
  reduction->piece_count = collective->operation.subrequest_count;
  reduction->uses_gpu = describe_tensors(reduction);
  collective->first_index = reduction->uses_gpu ? SIZE_MAX : 1;
  collective->operation.subrequest_count = reduction->uses_gpu ? 1 : 1 + reduction->piece_count;
  return collective_issue(collective, &ops, ticket, error);
}
