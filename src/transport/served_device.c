/* What a served request needs when its buffers lie on a GPU, or wait for a stream. */
#include "transport/link.h"
#include "transport/served.h"

#include <string.h>

static pslite_status open_values(struct served *served, const void *address, size_t size, bool sent,
                                 struct device_values *values, struct error *error) {
  struct transport *transport = served->lane->transport;
  served->uses_device = true;
  pslite_status status =
      device_values_open(transport, address, size, served->link->port->ops->reach, values, error);
  return status == PSLITE_OK
             ? device_values_check(transport, served->request.worker, values, sent, error)
             : status;
}

void served_open_placed(struct served *served, void *address) {
  pslite_status status = open_values(served, address, served->request.values_size, false,
                                     &served->placed, &thread_error);
  if (status == PSLITE_OK)
    return;
  error_set(&thread_error, "the buffer that `place` gave can't be used: %s", pslite_last_error());
  failure_record(&served->failure, status, pslite_last_error());
}

pslite_status served_open_answer(struct served *served, void *stream, struct error *error) {
  struct outgoing *reply = &served->reply;
  const struct piece *piece = &served->answer_piece;
  pslite_status status =
      open_values(served, piece->address, piece->size, true, &served->answered, error);
  if (status == PSLITE_OK)
    status = gate_add(&served->gate, &served->answered.buffer, stream, error);
  if (status != PSLITE_OK) {
    device_values_close(&served->answered);
    return FAIL(error, status, "pslite_reply: %s", error->text);
  }
  if (gate_is_needed(&served->gate))
    reply->gate = &served->gate;
  if (device_values_are_used(&served->answered)) {
    reply->device = &served->answered;
    reply->ipc = served->incoming.wire.head.flags & WIRE_FOR_DEVICE ? IPC_POSSIBLE : IPC_NEVER;
  }
  return PSLITE_OK;
}

pslite_status served_copy(const struct device_values *values, void *to, const void *from,
                          size_t size, struct error *error) {
  if (device_values_are_used(values))
    return device_copy(values->buffer.device, DEVICE_TO_HOST, to, from, size, error);
  memcpy(to, from, size);
  return PSLITE_OK;
}

void served_close_device(struct served *served) {
  device_values_close(&served->placed);
  device_values_close(&served->answered);
  gate_clear(&served->gate);
  served->uses_device = false;
}
