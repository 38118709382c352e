#include "transport/gpu/ipc.h"

#include "transport/link/frame_reader.h"

#include <string.h>

/* A peer that has declined this many offers in a row gets only one offer in this many. */
#define DECLINE_LIMIT 8

#define PAUSE_AFTER_FAILURE (10 * SECOND)

_Static_assert(sizeof(struct device_handle) == WIRE_HANDLE_SIZE, "an offer holds a handle");

static bool is_required(const struct link *link) {
  return gpu_direct_setting(link_transport(link)) == GPU_DIRECT_REQUIRE;
}

static bool is_allowed(const struct link *link) {
  return gpu_direct_setting(link_transport(link)) != GPU_DIRECT_OFF &&
         peer_member(link_transport(link), link->peer).is_on_this_machine;
}

static void report_failure(struct link *link, const char *reason) {
  if (is_required(link))
    link_break(link, CAUSE_OURS, PSLITE_UNAVAILABLE, "PSLITE_GPU_DIRECT is \"require\", but %s",
               reason);
  else
    gpu_report_staging(link_transport(link), STAGING_NO_IPC, reason);
}

/* ---- The sender ---- */

static void pause_offers(struct link *link) {
  link->gpu->ipc.resume_at = clock_now() + PAUSE_AFTER_FAILURE;
  atomic_store(&link->peer->ipc_fails, true);
}

static bool is_worth_offering(struct link *link, const struct outgoing *message) {
  if (!is_allowed(link) || !gpu_link_of(link))
    return false;
  struct gpu_ipc *ipc = &link->gpu->ipc;
  if ((ipc->resume_at && clock_now() < ipc->resume_at) ||
      (message->gpu->buffer.kind != DEVICE_PLAIN && ipc->peer_needs_handles))
    return false;
  if (ipc->declines < DECLINE_LIMIT || ipc->declines % DECLINE_LIMIT == 0 || is_required(link))
    return true;
  ipc->declines++;
  return false;
}

bool gpu_ipc_is_due(struct link *link, struct outgoing *message, uint64_t offset) {
  if (message->ipc == IPC_NEVER)
    return false;
  if (cursor_at(&message->values, offset).size < GPU_LEAST_OFFER ||
      (message->ipc == IPC_POSSIBLE && !is_worth_offering(link, message)))
    message->ipc = IPC_NEVER;
  else if (message->ipc == IPC_POSSIBLE)
    message->ipc = IPC_TO_OFFER;
  return message->ipc != IPC_NEVER;
}

static bool add_handle(struct link *link, const struct device_buffer *buffer,
                       struct wire_offer *offer) {
  struct device_handle handle;
  struct error error;
  if (device_export(buffer, &handle, &error) != PSLITE_OK) {
    error_set(&error,
              "%s IPC can't share a buffer: %s. It may be one that another process shares, or "
              "the platform may lack IPC",
              device_terms()->platform, error.text);
    pause_offers(link);
    report_failure(link, error.text);
    return false;
  }
  memcpy(offer->handle, &handle, sizeof handle);
  offer->head.flags = WIRE_HAS_HANDLE;
  return true;
}

/* Memory that has no handle is offered too, to learn whether the peer would have used one. */
static enum send_result send_offer(struct link *link, struct outgoing *message,
                                   struct piece piece) {
  const struct device_buffer *buffer = &message->gpu->buffer;
  struct wire_offer offer = {.head = {.type = WIRE_OFFER, .id = message->wire.head.id},
                             .offset = message->sent,
                             .size = piece.size,
                             .address = (uintptr_t)piece.address,
                             .allocation_id = buffer->id,
                             .allocation_base = (uintptr_t)buffer->base,
                             .allocation_size = buffer->size};
  if (buffer->kind == DEVICE_PLAIN && !link->terms.is_in_process &&
      !add_handle(link, buffer, &offer)) {
    message->ipc = IPC_NEVER;
    return SEND_DONE;
  }
  if (!frame_send_control(link, &offer.head, sizeof offer))
    return SEND_VAN_IS_FULL;
  link->gpu->ipc.offered = message;
  link->gpu->ipc.offer_had_handle = offer.head.flags || link->terms.is_in_process;
  message->exposed++;
  return SEND_WAITS_FOR_PEER;
}

enum send_result gpu_ipc_send(struct link *link, struct outgoing *message) {
  struct piece piece = outgoing_payload(message, message->sent, SIZE_MAX);
  if (message->ipc == IPC_TO_OFFER)
    return link->gpu->ipc.offered ? SEND_WAITS_FOR_PEER : send_offer(link, message, piece);
  if (!frame_send_notice(link, WIRE_FETCHED, message->wire.head.id))
    return SEND_VAN_IS_FULL;
  lane_count(&link->lane->counters.sent_bytes, (int64_t)piece.size);
  message->sent += piece.size;
  message->ipc = IPC_TO_OFFER;
  return SEND_DONE;
}

static void take_failed_verdict(struct link *link, const struct outgoing *message) {
  struct error error;
  if (link->gpu->ipc.offer_had_handle) {
    pause_offers(link);
    error_set(&error, "%s could not map a GPU buffer through %s IPC. Its log says why",
              peer_name(link_transport(link), link->peer).text, device_terms()->platform);
  } else {
    link->gpu->ipc.peer_needs_handles = true;
    gpu_explain_unshared(message->gpu->buffer.kind, &error);
  }
  report_failure(link, error.text);
}

static void take_verdict(struct link *link, unsigned verdict) {
  struct outgoing *message = link->gpu ? link->gpu->ipc.offered : NULL;
  if (!message) {
    link_reject(link, "a verdict on no offer");
    return;
  }
  struct gpu_ipc *ipc = &link->gpu->ipc;
  ipc->offered = NULL;
  ipc->declines = verdict == WIRE_DECLINED ? ipc->declines + 1 : 0;
  message->exposed--;
  message->ipc = verdict == WIRE_COPIED ? IPC_TO_CONFIRM : IPC_NEVER;
  if (verdict == WIRE_COPIED)
    atomic_store(&link->peer->ipc_fails, false);
  else if (verdict != WIRE_DECLINED)
    take_failed_verdict(link, message);
  frames_schedule_flush(link);
}

/* ---- The receiver ---- */

/* The offered address is trusted only if it still lies in a GPU's memory. */
static pslite_status fetch_in_process(struct device_queue *queue, char *to, uint64_t address,
                                      size_t size, struct error *error) {
  struct device_buffer source;
  const char *from = (const char *)(uintptr_t)address;
  pslite_status status = device_locate(from, size, &source, error);
  if (status == PSLITE_OK && source.kind == DEVICE_NONE)
    return FAIL(error, PSLITE_INVALID, "it has been freed");
  uint64_t copy = 0;
  if (status == PSLITE_OK)
    status = device_queue_copy(queue, DEVICE_WITHIN, to, from, size, &copy, error);
  return status == PSLITE_OK ? device_queue_wait(queue, copy, error) : status;
}

static pslite_status fetch(struct link *link, struct device_queue *queue,
                           const struct incoming *message, const struct wire_offer *offer,
                           struct error *error) {
  struct device_origin origin = {.process = link->terms.peer_process,
                                 .id = offer->allocation_id,
                                 .base = offer->allocation_base,
                                 .size = offer->allocation_size};
  memcpy(&origin.handle, offer->handle, sizeof origin.handle);
  struct cursor values = message->values; /* a copy: ordinary frames may yet bring these bytes */
  pslite_status status = PSLITE_OK;
  for (uint64_t done = 0; done < offer->size && status == PSLITE_OK;) {
    struct piece piece = cursor_at(&values, offer->offset - message->index_size + done);
    size_t size = min_size(piece.size, offer->size - done);
    status = link->terms.is_in_process
                 ? fetch_in_process(queue, piece.address, offer->address + done, size, error)
                 : device_fetch(queue, message->gpu->buffer.device, piece.address, &origin,
                                offer->address - origin.base + done, size, error);
    done += size;
  }
  return status;
}

static enum wire_verdict try_to_fetch(struct link *link, struct incoming *message,
                                      const struct wire_offer *offer) {
  if (!message->gpu || message->destination != TO_PIECES || !is_allowed(link))
    return WIRE_DECLINED;
  struct device_queue *queue = gpu_link_queue(link, message->gpu->buffer.device, FLOW_IN);
  struct error error;
  if (!queue || (!(offer->head.flags & WIRE_HAS_HANDLE) && !link->terms.is_in_process)) {
    error_set(&error, "the peer's buffer is of a kind that %s IPC can't share. Use %s there",
              device_terms()->platform, device_terms()->allocator);
    if (queue && is_required(link))
      report_failure(link, error.text);
    return WIRE_FAILED;
  }
  pslite_status status = fetch(link, queue, message, offer, &error);
  if (status == PSLITE_OK) {
    message->fetched = offer->size;
    return WIRE_COPIED;
  }
  gpu_explain_unreadable("a GPU buffer of", peer_name(link_transport(link), link->peer).text,
                         &error);
  report_failure(link, error.text);
  return WIRE_FAILED;
}

static bool is_possible(const struct wire_offer *offer, const struct incoming *message) {
  uint64_t start = offer->address - offer->allocation_base;
  return offer->offset == message->placed && offer->offset == message->arrived &&
         offer->offset >= message->index_size && offer->size &&
         offer->size <= message->total - message->placed && message->destination != TO_VIEW &&
         (!(offer->head.flags & WIRE_HAS_HANDLE) ||
          (start < offer->allocation_size && offer->size <= offer->allocation_size - start));
}

static void take_offer(struct link *link, const struct van_frame *from,
                       const struct wire_head *head) {
  struct wire_offer offer = {0};
  memcpy(&offer, from->head, min_size(from->head_size, sizeof offer));
  struct incoming *message = frame_find_message(link, head);
  if (!message || !gpu_link_of(link))
    return;
  struct gpu_ipc *ipc = &link->gpu->ipc;
  if (from->head_size != sizeof offer || ipc->owes_verdict || !is_possible(&offer, message)) {
    link_reject(link, "an impossible offer");
    return;
  }
  if (message->destination == TO_UNDECIDED)
    link->side->choose(link, message, VIEW_NONE);
  if (link->state != LINK_UP)
    return;
  ipc->verdict = try_to_fetch(link, message, &offer);
  ipc->owes_verdict = true;
  frames_schedule_notices(link);
}

bool gpu_ipc_send_verdict(struct link *link) {
  struct gpu_ipc *ipc = &link->gpu->ipc;
  if (ipc->owes_verdict && !frame_send_notice(link, WIRE_VERDICT, ipc->verdict))
    return false;
  ipc->owes_verdict = false;
  return true;
}

static struct incoming *take_confirmation(struct link *link, const struct wire_head *head) {
  struct incoming *message = frame_is_next(link, head) ? frame_find_message(link, head) : NULL;
  if (!message)
    return NULL;
  if (!message->fetched || message->placed != message->arrived ||
      message->fetched > message->total - message->placed) {
    link_reject(link, "word of a copy that was not made");
    return NULL;
  }
  lane_count(&link->lane->counters.received_bytes, (int64_t)message->fetched);
  message->placed += message->fetched;
  message->arrived += message->fetched;
  message->fetched = 0;
  return message;
}

struct incoming *gpu_ipc_receive(struct link *link, const struct van_frame *from,
                                 const struct wire_head *head) {
  if (head->type == WIRE_FETCHED)
    return take_confirmation(link, head);
  if (head->type == WIRE_OFFER)
    take_offer(link, from, head);
  else
    take_verdict(link, head->id);
  return NULL;
}

void gpu_ipc_end(struct link *link) {
  struct gpu_ipc *ipc = &link->gpu->ipc;
  if (ipc->offered)
    ipc->offered->exposed--;
  device_unmap_process(link->terms.peer_process);
}
