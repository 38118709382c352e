/* From GPU to GPU on one host, over any van. The sender OFFERs a piece of its values. A receiver
 * whose own buffer is on a GPU copies it, and gives its VERDICT. Only the sender's FETCHED makes
 * the bytes count: that shows that they were unchanged while they were read. After any other
 * verdict the sender goes on with ordinary frames. A link has one offer open in each direction. */
#include "transport/device_link.h"

#include <string.h>

/* A peer that has declined this many offers in a row gets only one in this many. */
#define PATIENCE 8

#define RETRY_TIME (10 * SECOND)

/* A mapping keeps its owner's memory from being freed, so an unused one ends after this long. */
#define MAPPING_TIME (5 * SECOND)

_Static_assert(sizeof(struct device_handle) == WIRE_HANDLE_SIZE, "an offer holds a handle");

static enum gpu_direct setting_of(const struct link *link) {
  return link->lane->transport->config.settings->gpu_direct;
}

static bool may_use_ipc(struct link *link) {
  struct transport *transport = link->lane->transport;
  pthread_mutex_lock(&transport->peers_lock);
  bool is_near = link->route->peer->same_machine;
  pthread_mutex_unlock(&transport->peers_lock);
  return is_near && setting_of(link) != GPU_DIRECT_OFF;
}

/* Tells of a failure, which is in this thread's message. */
static void give_up(struct link *link) {
  if (setting_of(link) == GPU_DIRECT_REQUIRE) {
    error_set(&thread_error, "PSLITE_GPU_DIRECT is \"require\", but %s", pslite_last_error());
    link_break(link, CAUSE_OURS, PSLITE_UNAVAILABLE);
  } else {
    device_report_staging(link->lane->transport, STAGING_NO_IPC);
  }
}

static void pause_offers(struct link *link) {
  link->device->ipc.resume_at = clock_now() + RETRY_TIME;
  atomic_store(&link->route->peer->ipc_fails, true);
}

/* ---- The sender ---- */

static bool is_worth_offering(struct link *link, const struct outgoing *message) {
  struct device_link *state = may_use_ipc(link) ? device_link_of(link) : NULL;
  if (!state || (state->ipc.resume_at && clock_now() < state->ipc.resume_at))
    return false;
  if (message->device->buffer.kind != DEVICE_PLAIN && state->ipc.peer_needs_handles)
    return false;
  if (state->ipc.declines < PATIENCE || state->ipc.declines % PATIENCE == 0 ||
      setting_of(link) == GPU_DIRECT_REQUIRE)
    return true;
  state->ipc.declines++;
  return false;
}

bool device_ipc_is_due(struct link *link, struct outgoing *message, uint64_t offset) {
  if (message->ipc == IPC_NEVER)
    return false;
  if (cursor_at(&message->values, offset).size < DEVICE_LEAST_OFFER ||
      (message->ipc == IPC_POSSIBLE && !is_worth_offering(link, message)))
    message->ipc = IPC_NEVER;
  else if (message->ipc == IPC_POSSIBLE)
    message->ipc = IPC_TO_OFFER;
  return message->ipc != IPC_NEVER;
}

/* Memory that has no handle is offered all the same, to learn whether the peer would have used it.
 */
static enum progress offer(struct link *link, struct outgoing *message, struct piece piece) {
  const struct device_buffer *buffer = &message->device->buffer;
  struct wire_offer frame = {.head = {.type = WIRE_OFFER, .id = message->wire.head.id},
                             .offset = message->sent,
                             .size = piece.size,
                             .address = (uintptr_t)piece.address,
                             .allocation_id = buffer->id,
                             .allocation_base = (uintptr_t)buffer->base,
                             .allocation_size = buffer->size};
  if (buffer->kind == DEVICE_PLAIN && !link->is_in_process) {
    struct device_handle handle;
    if (device_export(buffer, &handle, &thread_error) != PSLITE_OK) {
      error_set(&thread_error,
                "CUDA IPC can't share a buffer: %s. It may be one that another process shares, or "
                "the platform may lack IPC",
                pslite_last_error());
      pause_offers(link);
      give_up(link);
      message->ipc = IPC_NEVER;
      return MOVED;
    }
    memcpy(frame.handle, &handle, sizeof handle);
    frame.head.flags = WIRE_HAS_HANDLE;
  }
  if (!send_control(link, &frame.head, sizeof frame))
    return VAN_IS_FULL;
  link->device->ipc.offered = message;
  link->device->ipc.had_handle = frame.head.flags || link->is_in_process;
  message->exposed++;
  return WAITS_FOR_PEER;
}

enum progress device_ipc_send(struct link *link, struct outgoing *message) {
  struct piece piece = body_source(message, message->sent, SIZE_MAX);
  if (message->ipc == IPC_TO_OFFER)
    return link->device->ipc.offered ? WAITS_FOR_PEER : offer(link, message, piece);
  struct wire_head head = {.type = WIRE_FETCHED, .id = message->wire.head.id};
  if (!send_control(link, &head, sizeof head))
    return VAN_IS_FULL;
  lane_count(&link->lane->counters.sent_bytes, (int64_t)piece.size);
  message->sent += piece.size;
  message->ipc = IPC_TO_OFFER;
  return MOVED;
}

static void hear_failure(struct link *link, const struct outgoing *message) {
  if (link->device->ipc.had_handle) {
    pause_offers(link);
    error_set(&thread_error, "%s could not map a GPU buffer through CUDA IPC. Its log says why",
              peer_name(link->lane->transport, link->route->peer).text);
  } else {
    link->device->ipc.peer_needs_handles = true;
    device_explain_unshared(&message->device->buffer);
  }
  give_up(link);
}

static void hear_verdict(struct link *link, unsigned verdict) {
  struct device_link *state = link->device;
  struct outgoing *message = state ? state->ipc.offered : NULL;
  if (!message) {
    link_violation(link, "a verdict on no offer");
    return;
  }
  state->ipc.offered = NULL;
  state->ipc.declines = verdict == WIRE_DECLINED ? state->ipc.declines + 1 : 0;
  message->exposed--;
  message->ipc = verdict == WIRE_COPIED ? IPC_TO_CONFIRM : IPC_NEVER;
  if (verdict == WIRE_COPIED)
    atomic_store(&link->route->peer->ipc_fails, false);
  else if (verdict != WIRE_DECLINED)
    hear_failure(link, message);
  link_touch(link);
}

/* ---- The receiver ---- */

static void sweep(struct timer *timer) {
  struct link *link = CONTAINER_OF(timer, struct device_link, ipc.sweep)->link;
  int64_t now = clock_now();
  if (device_unmap_idle(link->peer_process, now - MAPPING_TIME))
    lane_set_timer(link->lane, timer, now + SECOND);
}

/* The address counts only if it is still in memory of a GPU. */
static pslite_status fetch_nearby(struct device_queue *queue, char *to, uint64_t address,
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
  struct device_origin origin = {.process = link->peer_process,
                                 .id = offer->allocation_id,
                                 .base = offer->allocation_base,
                                 .size = offer->allocation_size};
  memcpy(&origin.handle, offer->handle, sizeof origin.handle);
  struct cursor values = message->values; /* ordinary frames may yet bring the same bytes */
  pslite_status status = PSLITE_OK;
  for (uint64_t done = 0; done < offer->size && status == PSLITE_OK;) {
    struct piece piece = cursor_at(&values, offer->offset - message->index_size + done);
    size_t size = min_size(piece.size, offer->size - done);
    status = link->is_in_process
                 ? fetch_nearby(queue, piece.address, offer->address + done, size, error)
                 : device_fetch(queue, message->device->buffer.device, piece.address, &origin,
                                offer->address - origin.base + done, size, error);
    done += size;
  }
  return status;
}

static enum wire_verdict judge(struct link *link, struct incoming *message,
                               const struct wire_offer *offer) {
  if (!message->device || message->destination != TO_PIECES || !may_use_ipc(link))
    return WIRE_DECLINED;
  struct device_queue *queue = device_link_queue(link, message->device->buffer.device, FLOW_IN);
  if (!queue || (!(offer->head.flags & WIRE_HAS_HANDLE) && !link->is_in_process)) {
    if (queue && setting_of(link) == GPU_DIRECT_REQUIRE) {
      error_set(&thread_error,
                "the peer's buffer is of a kind that CUDA IPC can't share. Use cudaMalloc there");
      give_up(link);
    }
    return WIRE_FAILED;
  }
  pslite_status status = fetch(link, queue, message, offer, &thread_error);
  struct timer *timer = &link->device->ipc.sweep;
  timer->fire = sweep;
  if (!timer->entry.origin && !link->is_in_process)
    lane_set_timer(link->lane, timer, clock_now() + MAPPING_TIME);
  if (status == PSLITE_OK) {
    message->fetched = offer->size;
    return WIRE_COPIED;
  }
  error_set(&thread_error,
            "a GPU buffer of %s can't be read through CUDA IPC: %s. Both processes must see both "
            "GPUs (CUDA_VISIBLE_DEVICES), the GPUs must have peer access (nvidia-smi topo -p2p r), "
            "and containers must share the host's namespaces: --ipc=host --pid=host",
            peer_name(link->lane->transport, link->route->peer).text, pslite_last_error());
  give_up(link);
  return WIRE_FAILED;
}

static bool fits(const struct wire_offer *offer, const struct incoming *message) {
  uint64_t start = offer->address - offer->allocation_base;
  return offer->offset == message->placed && offer->offset == message->arrived &&
         offer->offset >= message->index_size && offer->size &&
         offer->size <= message->total - message->placed && message->destination != TO_VIEW &&
         (!(offer->head.flags & WIRE_HAS_HANDLE) ||
          (start < offer->allocation_size && offer->size <= offer->allocation_size - start));
}

static void hear_offer(struct link *link, const struct van_frame *from,
                       const struct wire_head *head) {
  struct wire_offer offer = {0};
  memcpy(&offer, from->head, min_size(from->head_size, sizeof offer));
  struct incoming *message = receive_find(link, head);
  if (!message || !device_link_of(link))
    return;
  if (from->head_size != sizeof offer || link->device->ipc.owes_verdict || !fits(&offer, message)) {
    link_violation(link, "an impossible offer");
    return;
  }
  if (message->destination == TO_UNDECIDED)
    link_side(link)->choose(link, message, OFFER_NONE);
  if (link->state != LINK_UP)
    return;
  link->device->ipc.verdict = judge(link, message, &offer);
  link->device->ipc.owes_verdict = true;
  link->has_notices = true;
  send_flush(link);
}

bool device_ipc_send_verdict(struct link *link) {
  struct device_link *state = link->device;
  struct wire_head head = {.type = WIRE_VERDICT, .id = state->ipc.verdict};
  if (state->ipc.owes_verdict && !send_control(link, &head, sizeof head))
    return false;
  state->ipc.owes_verdict = false;
  return true;
}

static struct incoming *hear_fetched(struct link *link, const struct wire_head *head) {
  struct incoming *message = receive_is_next(link, head) ? receive_find(link, head) : NULL;
  if (!message)
    return NULL;
  if (!message->fetched || message->placed != message->arrived ||
      message->fetched > message->total - message->placed) {
    link_violation(link, "word of a copy that was not made");
    return NULL;
  }
  lane_count(&link->lane->counters.received_bytes, (int64_t)message->fetched);
  message->placed += message->fetched;
  message->arrived += message->fetched;
  message->fetched = 0;
  return message;
}

struct incoming *device_ipc_receive(struct link *link, const struct van_frame *from,
                                    const struct wire_head *head) {
  if (head->type == WIRE_FETCHED)
    return hear_fetched(link, head);
  if (head->type == WIRE_OFFER)
    hear_offer(link, from, head);
  else
    hear_verdict(link, head->id);
  return NULL;
}

void device_ipc_end(struct link *link) {
  struct device_link *state = link->device;
  if (state->ipc.offered)
    state->ipc.offered->exposed--;
  lane_clear_timer(link->lane, &state->ipc.sweep);
  device_unmap_idle(link->peer_process, NEVER);
}
