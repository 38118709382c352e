/* pslite_broadcast: the root pushes each piece, and every other worker pulls it. */
#include "collective/worker_pieces.h"

#include <string.h>

/* After its first request, a leader has the piece if the root is on its host. It then pushes the
 * piece to the piece's server, and has no result to hand back. Otherwise it pulls the piece from
 * that server, and hands it back. */
static pslite_status send_bytes(struct subrequest *subrequest, pslite_transfer *transfer,
                                pslite_ticket **ticket, struct error *error) {
  const pslite_group *group = subrequest->operation->group;
  int root = collective_of(subrequest)->call.root;
  describe_piece(subrequest, transfer);
  unsigned operation = PSLITE_PULL;
  if (subrequest->state.command.stage == STAGE_RESULT) {
    operation = PSLITE_PUSH;
    transfer->values = transfer->out ? transfer->out : transfer->values;
    if (host_has_worker(&group->host, root))
      transfer->values_size = 0;
  } else if (is_forwarding(subrequest) && host_has_worker(&group->host, root)) {
    operation = PSLITE_PUSH;
    if (group->rank != root)
      transfer->values = transfer->out;
  } else if (group->rank == root) {
    bool needs_copy = transfer->out && transfer->out != transfer->values;
    operation = needs_copy ? PSLITE_PUSH | PSLITE_PULL : PSLITE_PUSH;
  }
  return send_piece(subrequest, operation, transfer, ticket, error);
}

/* Also clears the arguments that a broadcast ignores. */
static pslite_status check_broadcast(const pslite_group *group, pslite_collective *call,
                                     struct error *error) {
  bool is_root = call->root == group->rank;
  if (call->root < 0 || call->root >= group->worker_count)
    return FAIL(error, PSLITE_INVALID, "`root` is %d, but the workers are 0 to %d", call->root,
                group->worker_count - 1);
  if (call->size && !(is_root ? call->values : call->out))
    return FAIL(error, PSLITE_INVALID, "`%s` is NULL", is_root ? "values" : "out");
  call->values = is_root ? call->values : NULL;
  call->block_size = 0;
  return PSLITE_OK;
}

static struct piece_command command_of(const pslite_collective *call) {
  struct piece_command command = {.kind = KIND_BROADCAST, .root = call->root};
  for (uint32_t i = 0; call->type_name && i < COUNT_OF(broadcast_labels); i++)
    if (strcmp(call->type_name, broadcast_labels[i]) == 0)
      command.label = i;
  return command;
}

pslite_status pslite_broadcast(pslite_group *group, const pslite_collective *collective,
                               pslite_ticket **ticket) {
  static const struct operation_ops ops = {"a broadcast", send_bytes, advance_piece, NULL};
  struct error *error = &thread_error;
  pslite_collective call;
  pslite_status status = collective_read(group, collective, &call, ticket, error);
  if (status == PSLITE_OK)
    status = check_broadcast(group, &call, error);
  if (status == PSLITE_OK)
    status = collective_start(group, &ops, command_of(&call), &call, ticket, error);
  return status == PSLITE_OK ? status : FAIL(error, status, "%s: %s", __func__, error->text);
}
