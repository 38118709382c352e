#include "collective/worker_gpu.h"

#include "collective/worker_gpu_tensors.h"
#include "reduce/sum.h"
#include "transport/gpu/values.h"

/* Workers that share a GPU take turns on it. The servers sum a tensor with less than this much for
 * each worker of a host before those turns are over. */
#define LEAST_PART_SIZE (2 * MIB)

/* Between hosts, the exchanges take longer than the GPUs save on a smaller tensor. */
#define LEAST_SIZE_ON_HOSTS (16 * MIB)

/* The exchanges need some of a call's piece numbers. */
#define MOST_SIZE (MAX_PIECE_SIZE << (PIECE_BITS - 1))

#define MOST_WORKERS 256
_Static_assert(MOST_WORKERS * sizeof(struct gpu_description) <= MAX_BLOCK_SIZE,
               "the first exchange must load its server no more than the smallest piece does");

/* A multiple of the size of a number, and of a GPU's cache line. */
#define LEAST_PART_UNIT 256

#define PAUSE_AFTER_REFUSAL (10 * SECOND)

/* The exchanges, by their piece number. Each says what the sender has done. Up to EXCHANGE_PARTIAL,
 * no tensor has been written, so the servers can still take over. */
enum exchange {
  /* Its stream has finished the tensor, which its values describe. A worker that will not sum on
   * its GPU sends zeros, and sends its pieces without waiting. This exchange goes through the
   * stages of a piece, so that it meets the first piece of a call that differs. */
  EXCHANGE_DESCRIBED,
  EXCHANGE_PREPARED, /* it has tried to map the tensors */
  /* It has tried to make its partial sum. A job with one host skips this. Every worker needs the
   * pieces that each worker of its host sends next, so none can succeed with a partial sum of a
   * tensor that was given back too early. */
  EXCHANGE_PARTIAL,
  EXCHANGE_SUMMED, /* the result of its part is in its `out` */
  EXCHANGE_GATHERED,
  /* It still held its tensors when all workers had read them. A worker that is cancelled gives its
   * tensors back at once, so without this exchange another might succeed with bytes that changed.
   */
  EXCHANGE_CONFIRMED,
  EXCHANGE_COUNT
};

/* The index of the subrequest that carries the first piece of this worker's part. */
#define FIRST_PART_INDEX (EXCHANGE_PARTIAL + 1)

/* The values of the exchanges after the first. */
struct objections {
  uint32_t withdrawals; /* counts the workers that leave only this call to the servers */
  uint32_t refusals[MOST_WORKERS / 32]; /* has the bit of each rank that its driver has refused */
};

struct gpu_reduction {
  struct collective collective; /* `first_index` is SIZE_MAX unless the servers sum the tensor */
  const struct operation_ops *piece_ops;
  size_t piece_count;
  bool uses_gpu;          /* this worker has offered to */
  enum exchange exchange; /* the latest to be sent */
  struct gpu_tensors tensors;
  char *partial;                /* this worker's partial sum in the group's arena, or NULL */
  size_t part_piece_count;      /* 0 until those pieces may be sent */
  atomic_size_t answered_count; /* of those pieces */
  struct objections objections;
  struct gpu_description descriptions[]; /* the values of the first exchange, indexed by rank */
};

static struct gpu_reduction *reduction_of(struct operation *operation) {
  return CONTAINER_OF(operation, struct gpu_reduction, collective.operation);
}

static bool is_plain_piece(struct subrequest *subrequest) {
  return subrequest->index >= reduction_of(subrequest->operation)->collective.first_index;
}

static bool is_piece_of_part(struct subrequest *subrequest) {
  return subrequest->index >= FIRST_PART_INDEX &&
         subrequest->index - FIRST_PART_INDEX <
             reduction_of(subrequest->operation)->part_piece_count;
}

static bool has_several_hosts(const pslite_group *group) {
  return group->host.most_local_count < group->worker_count;
}

static uint32_t divisor_of(const struct collective *collective) {
  return collective->command.averages ? (uint32_t)collective->operation.group->worker_count : 1;
}

static size_t widening_of(const struct collective *collective) {
  return addend_widening(ADDEND_PARTIAL_SUM,
                         sum_choose_loops(collective->operation.group->loops, collective->call.type,
                                          divisor_of(collective)));
}

/* The partial sum is followed by the kernel's flag. */
static size_t room_for_partial(const struct gpu_reduction *reduction) {
  return gpu_tensors_own_part(&reduction->tensors).size * widening_of(&reduction->collective) +
         sizeof(uint32_t);
}

static void report_refusal(const pslite_group *group, const char *reason) {
  struct error warning;
  error_set(&warning, "an all-reduce can't be summed on the GPU: %s.", reason);
  gpu_report_staging(group->node->worker, STAGING_NO_SUM, warning.text);
}

/* ---- Sending ---- */

static void address(struct subrequest *subrequest, size_t number, pslite_transfer *transfer) {
  uint64_t id = subrequest->operation->id;
  subrequest->state.key = piece_key(id, number);
  transfer->keys = &subrequest->state.key;
  transfer->key_count = 1;
  transfer->tag = with_epoch(epoch_of(id), collective_of(subrequest)->call.size);
  transfer->stream = PSLITE_NO_STREAM;
}

/* Each stage's answer replaces the values, and is what the next stage sends. */
static pslite_status send_descriptions(struct subrequest *subrequest, pslite_transfer *transfer,
                                       pslite_ticket **ticket, struct error *error) {
  struct gpu_reduction *reduction = reduction_of(subrequest->operation);
  struct piece_command *command = &subrequest->state.command;
  if (!subrequest->is_continuation)
    begin_piece(subrequest);
  command->is_exchange = true;
  address(subrequest, EXCHANGE_DESCRIBED, transfer);
  transfer->values = transfer->out = reduction->descriptions;
  transfer->values_size = transfer->out_size =
      (size_t)subrequest->operation->group->worker_count * sizeof(struct gpu_description);
  if (!reduction->uses_gpu)
    subrequest->awaits_stream = false;
  else if (!subrequest->is_continuation || !subrequest->state.has_waited)
    return send_piece_after_stream(subrequest, &reduction->tensors.values, transfer, ticket, error);
  return send_piece(subrequest,
                    command->stage == STAGE_RESULT ? PSLITE_PUSH : PSLITE_PUSH | PSLITE_PULL,
                    transfer, ticket, error);
}

static pslite_status send_objections(struct subrequest *subrequest, pslite_transfer *transfer,
                                     pslite_ticket **ticket, struct error *error) {
  struct gpu_reduction *reduction = reduction_of(subrequest->operation);
  struct piece_command *command = &subrequest->state.command;
  *command = reduction->collective.command;
  command->is_exchange = true;
  command->offers_partial_sums =
      reduction->exchange == EXCHANGE_PREPARED && has_several_hosts(subrequest->operation->group);
  address(subrequest, reduction->exchange, transfer);
  transfer->values = transfer->out = &reduction->objections;
  transfer->values_size = transfer->out_size = sizeof reduction->objections;
  subrequest->awaits_stream = false;
  return send_piece(subrequest, PSLITE_PUSH | PSLITE_PULL, transfer, ticket, error);
}

/* A worker that is alone on its host has no partial sum, and sends its `values`. */
static pslite_status send_piece_of_part(struct subrequest *subrequest, pslite_transfer *transfer,
                                        pslite_ticket **ticket, struct error *error) {
  struct gpu_reduction *reduction = reduction_of(subrequest->operation);
  const struct collective *collective = &reduction->collective;
  struct extent part = gpu_tensors_own_part(&reduction->tensors);
  size_t offset = (subrequest->index - FIRST_PART_INDEX) * collective->piece_size;
  size_t widening = reduction->partial ? widening_of(collective) : 1;
  const char *values = reduction->partial ? reduction->partial : collective->call.values;
  subrequest->state.command = collective->command;
  subrequest->state.command.other_workers = reduction->tensors.worker_count - 1;
  address(subrequest, EXCHANGE_COUNT + (part.offset + offset) / collective->piece_size, transfer);
  transfer->out = (char *)collective->call.out + part.offset + offset;
  transfer->out_size = min_size(collective->piece_size, part.size - offset);
  transfer->values = values + offset * widening;
  transfer->values_size = transfer->out_size * widening;
  return send_piece(subrequest, PSLITE_PUSH | PSLITE_PULL, transfer, ticket, error);
}

static pslite_status send_subrequest(struct subrequest *subrequest, pslite_transfer *transfer,
                                     pslite_ticket **ticket, struct error *error) {
  if (subrequest->index == 0)
    return send_descriptions(subrequest, transfer, ticket, error);
  if (is_plain_piece(subrequest))
    return reduction_of(subrequest->operation)
        ->piece_ops->send(subrequest, transfer, ticket, error);
  return is_piece_of_part(subrequest) ? send_piece_of_part(subrequest, transfer, ticket, error)
                                      : send_objections(subrequest, transfer, ticket, error);
}

/* ---- The work after each exchange ---- */

static bool do_all_use_gpus(const struct gpu_reduction *reduction) {
  for (int rank = 0; rank < reduction->collective.operation.group->worker_count; rank++)
    if (!reduction->descriptions[rank].values.origin.size)
      return false;
  return true;
}

static void note_refusal(struct gpu_reduction *reduction, const struct error *error) {
  const pslite_group *group = reduction->collective.operation.group;
  report_refusal(group, error->text);
  reduction->objections.refusals[group->rank / 32] = UINT32_C(1) << group->rank % 32;
}

/* Returns whether any worker has objected. */
static bool take_objections(struct gpu_reduction *reduction) {
  pslite_group *group = reduction->collective.operation.group;
  for (int rank = 0; rank < group->worker_count; rank++)
    if (reduction->objections.refusals[rank / 32] >> rank % 32 & 1) {
      struct error error;
      error_set(&error, "worker %d was refused. Its log says why", rank);
      report_refusal(group, error.text);
      atomic_store(&group->gpu_resumes_at, clock_now() + PAUSE_AFTER_REFUSAL);
      return true;
    }
  return reduction->objections.withdrawals;
}

static pslite_status make_partial_sum(struct gpu_reduction *reduction, struct error *error) {
  if (reduction->tensors.worker_count == 1)
    return PSLITE_OK;
  size_t room = room_for_partial(reduction);
  pslite_status status =
      gpu_arena_take(&reduction->collective.operation.group->gpu_arena,
                     reduction->tensors.values.device, room, &reduction->partial, error);
  if (status != PSLITE_OK) {
    note_refusal(reduction, error);
    return PSLITE_OK;
  }
  bool has_overflowed = false;
  if (reduction->partial)
    status = gpu_tensors_sum_partially(
        &reduction->tensors, divisor_of(&reduction->collective), reduction->partial,
        reduction->partial + room - sizeof(uint32_t), &has_overflowed, error);
  reduction->objections.withdrawals = !reduction->partial || has_overflowed;
  return status;
}

static void return_partial_sum(struct gpu_reduction *reduction) {
  if (reduction->partial)
    gpu_arena_return(&reduction->collective.operation.group->gpu_arena, reduction->partial,
                     room_for_partial(reduction));
  reduction->partial = NULL;
}

static pslite_status hand_over_to_servers(struct gpu_reduction *reduction) {
  return_partial_sum(reduction);
  reduction->collective.first_index = (size_t)reduction->exchange + 1;
  operation_extend(&reduction->collective.operation, reduction->piece_count);
  return PSLITE_OK;
}

/* Sends the next exchange, unless the work before it has failed with `status`. */
static pslite_status go_on_to(struct gpu_reduction *reduction, enum exchange next,
                              pslite_status status) {
  reduction->exchange = next;
  if (status == PSLITE_OK)
    operation_extend(&reduction->collective.operation, 1);
  return status;
}

static pslite_status advance(struct gpu_reduction *reduction, struct error *error) {
  struct collective *collective = &reduction->collective;
  struct gpu_tensors *tensors = &reduction->tensors;
  if (!do_all_use_gpus(reduction) || take_objections(reduction))
    return hand_over_to_servers(reduction);
  switch (reduction->exchange) {
  case EXCHANGE_DESCRIBED:
    if (gpu_tensors_prepare(tensors, reduction->descriptions, error) != PSLITE_OK)
      note_refusal(reduction, error);
    return go_on_to(reduction, EXCHANGE_PREPARED, PSLITE_OK);
  case EXCHANGE_PREPARED:
    return has_several_hosts(collective->operation.group)
               ? go_on_to(reduction, EXCHANGE_PARTIAL, make_partial_sum(reduction, error))
               : go_on_to(reduction, EXCHANGE_SUMMED, gpu_tensors_sum(tensors, error));
  case EXCHANGE_PARTIAL:
    reduction->part_piece_count =
        (gpu_tensors_own_part(tensors).size - 1) / collective->piece_size + 1;
    operation_extend(&collective->operation, reduction->part_piece_count);
    return PSLITE_OK;
  case EXCHANGE_SUMMED:
    return go_on_to(reduction, EXCHANGE_GATHERED, gpu_tensors_gather(tensors, error));
  case EXCHANGE_GATHERED:
    return go_on_to(reduction, EXCHANGE_CONFIRMED, PSLITE_OK);
  default:
    return PSLITE_OK;
  }
}

static pslite_status take_answer(struct subrequest *subrequest, pslite_ticket *ticket,
                                 pslite_status status, struct error *error) {
  struct gpu_reduction *reduction = reduction_of(subrequest->operation);
  if (is_plain_piece(subrequest))
    return reduction->piece_ops->answered(subrequest, ticket, status, error);
  if (is_piece_of_part(subrequest)) {
    if (status != PSLITE_OK ||
        atomic_fetch_add(&reduction->answered_count, 1) + 1 < reduction->part_piece_count)
      return status;
    return_partial_sum(reduction);
    return go_on_to(reduction, EXCHANGE_SUMMED, PSLITE_OK);
  }
  if (status == DECLINED_ALWAYS && subrequest->state.command.offers_partial_sums) {
    atomic_store(&subrequest->operation->group->gpu_resumes_at, NEVER);
    return hand_over_to_servers(reduction);
  }
  status = advance_piece(subrequest, ticket, status, error);
  return status == PSLITE_OK && !subrequest->continues && reduction->uses_gpu
             ? advance(reduction, error)
             : status;
}

static void end_reduction(struct operation *operation) {
  return_partial_sum(reduction_of(operation));
  gpu_tensors_close(&reduction_of(operation)->tensors);
}

/* ---- Starting ---- */

bool gpu_reduction_is_possible(const pslite_group *group, const pslite_collective *call) {
  int most = group->host.most_local_count;
  return call->size >= LEAST_PART_SIZE * (size_t)most && call->size <= MOST_SIZE &&
         most <= DEVICE_MAX_ADDENDS && group->worker_count <= MOST_WORKERS &&
         (!has_several_hosts(group) || (most > 1 && call->size >= LEAST_SIZE_ON_HOSTS));
}

/* Returns whether this worker can sum on its GPU, as far as it can tell by itself. */
static bool describe_tensors(struct gpu_reduction *reduction) {
  const pslite_group *group = reduction->collective.operation.group;
  if (!device_in_use() || gpu_direct_setting(group->node->worker) == GPU_DIRECT_OFF ||
      clock_now() < atomic_load(&group->gpu_resumes_at))
    return false;
  struct gpu_description description;
  struct error error;
  size_t part_unit = has_several_hosts(group) ? reduction->collective.piece_size : LEAST_PART_UNIT;
  pslite_status status = gpu_tensors_open(&reduction->tensors, group, &reduction->collective.call,
                                          part_unit, &description, &error);
  if (status != PSLITE_OK)
    report_refusal(group, error.text);
  if (status != PSLITE_OK || reduction->tensors.values.kind == DEVICE_NONE)
    return false;
  if (has_several_hosts(group) && group->host.local_count > 1 &&
      room_for_partial(reduction) > GPU_ARENA_SIZE)
    return false;
  reduction->descriptions[group->rank] = description;
  return true;
}

pslite_status gpu_reduction_start(pslite_group *group, const struct operation_ops *piece_ops,
                                  struct piece_command command, const pslite_collective *call,
                                  uint64_t number, pslite_ticket **ticket, struct error *error) {
  static const struct operation_ops ops = {"an all-reduce", send_subrequest, take_answer,
                                           end_reduction};
  size_t size =
      sizeof(struct gpu_reduction) + (size_t)group->worker_count * sizeof(struct gpu_description);
  struct collective *collective = NULL;
  pslite_status status = collective_create(group, command, call, size, &collective, error);
  if (status != PSLITE_OK)
    return status;
  struct gpu_reduction *reduction = reduction_of(&collective->operation);
  collective->number = number;
  reduction->piece_ops = piece_ops;
  reduction->piece_count = collective->operation.subrequest_count;
  reduction->uses_gpu = describe_tensors(reduction);
  collective->first_index = reduction->uses_gpu ? SIZE_MAX : 1;
  collective->operation.subrequest_count = reduction->uses_gpu ? 1 : 1 + reduction->piece_count;
  return collective_issue(collective, &ops, ticket, error);
}
