#include "transport/device_values.h"

#include "base/text.h"
#include "transport/peer.h"

#include <string.h>

static enum gpu_direct setting_of(const struct transport *transport) {
  return transport->config.settings->gpu_direct;
}

void device_report_staging(struct transport *transport, enum staging_cause cause) {
  static const char *const effects[] = {
      [STAGING_NO_RDMA] = "RDMA copies GPU buffers through host memory",
      [STAGING_KIND_NO_RDMA] = "RDMA copies such buffers through host memory",
      [STAGING_NO_IPC] = "such values go from GPU to GPU through host memory",
      [STAGING_NO_PIN] = "copies between the GPU and the host are slower"};
  unsigned bit = 1U << cause;
  if ((atomic_load(&transport->staging_told) & bit) ||
      (atomic_fetch_or(&transport->staging_told, bit) & bit))
    return;
  struct log *log = transport->config.log;
  char text[ERROR_CAPACITY] = "";
  text_append(text, sizeof text, "%s\n  The job continues; %s.", pslite_last_error(),
              effects[cause]);
  if (log_step_message(log, PSLITE_STEP_GPU_STAGING))
    log_write(log, PSLITE_LOG_WARNING, "%s", text);
  else
    log_step(log, PSLITE_STEP_GPU_STAGING, "%s", text);
}

void device_explain_unshared(const struct device_buffer *buffer) {
  error_set(&thread_error,
            "CUDA IPC can't share %s with another process. Use cudaMalloc (in PyTorch, the default "
            "allocator without expandable_segments)",
            device_kind_name(buffer->kind));
}

static pslite_status expose(struct transport *transport, const struct device_values *values,
                            struct region **region, struct error *error) {
  struct direct_trial trial = {device_trial, transport};
  return memory_expose(transport->config.memory, &values->buffer, values->span, &trial, region,
                       error);
}

pslite_status device_values_open(struct transport *transport, const void *address, size_t size,
                                 unsigned reach, struct device_values *values,
                                 struct error *error) {
  values->span = (struct span){(char *)address, size, NULL};
  pslite_status status = device_locate(address, size, &values->buffer, error);
  if (!device_values_are_used(values) || !(reach & REGION_PINNED) ||
      setting_of(transport) == GPU_DIRECT_OFF)
    return status;
  if (expose(transport, values, &values->span.region, error) != PSLITE_OK &&
      setting_of(transport) == GPU_DIRECT_AUTO) {
    enum device_kind kind = values->buffer.kind;
    bool by_kind = kind == DEVICE_MANAGED || kind == DEVICE_MAPPED;
    device_report_staging(transport, by_kind ? STAGING_KIND_NO_RDMA : STAGING_NO_RDMA);
  }
  return PSLITE_OK;
}

void device_values_close(struct device_values *values) {
  if (values->span.region)
    region_drop(values->span.region);
  values->span.region = NULL;
  values->buffer.kind = DEVICE_NONE;
}

/* PSLITE_PATH_STAGED comes with a message. */
static pslite_path choose_path(struct transport *transport, int rank,
                               const struct device_values *values, bool sent) {
  if (setting_of(transport) == GPU_DIRECT_OFF)
    return FAIL(&thread_error, PSLITE_PATH_STAGED, "PSLITE_GPU_DIRECT is off");
  struct peer *peer = &transport->peers[rank];
  pthread_mutex_lock(&transport->peers_lock);
  bool is_near = peer->same_machine;
  bool is_shared = !sent || peer->in_process || values->buffer.kind == DEVICE_PLAIN;
  const struct van_ops *van = peer->van ? van_named(peer->van) : NULL;
  pthread_mutex_unlock(&transport->peers_lock);
  if (is_near && is_shared && !atomic_load(&peer->ipc_fails))
    return PSLITE_PATH_IPC;
  if (van && (van->reach & REGION_PINNED)) {
    struct region *region = NULL;
    if (expose(transport, values, &region, &thread_error) != PSLITE_OK)
      return PSLITE_PATH_STAGED;
    pslite_path path = region->is_dmabuf ? PSLITE_PATH_DMABUF : PSLITE_PATH_PEERMEM;
    region_drop(region);
    return path;
  }
  if (!is_near)
    error_set(&thread_error,
              "the peer is on another host, and its link is on %s, not rdma. `pslite doctor` says "
              "what RDMA lacks",
              van ? van->name : "no van");
  else if (!is_shared)
    device_explain_unshared(&values->buffer);
  else
    error_set(&thread_error, "CUDA IPC with that peer has failed; its log or this node's says why");
  return PSLITE_PATH_STAGED;
}

void device_values_path(struct transport *transport, int rank, const struct device_values *values,
                        bool sent, pslite_path_info *info) {
  bool on_device = device_values_are_used(values);
  info->device = on_device ? values->buffer.device : -1;
  info->path = on_device ? choose_path(transport, rank, values, sent) : PSLITE_PATH_HOST;
  if (info->path == PSLITE_PATH_IPC && values->span.size < DEVICE_LEAST_OFFER)
    info->path = FAIL(&thread_error, PSLITE_PATH_STAGED,
                      "a buffer under 64 KiB costs less to stage than to share");
  info->reason[0] = '\0';
  if (info->path == PSLITE_PATH_STAGED)
    text_append(info->reason, sizeof info->reason, "%s", pslite_last_error());
}

pslite_status device_values_check(struct transport *transport, int rank,
                                  const struct device_values *values, bool sent,
                                  struct error *error) {
  if (setting_of(transport) != GPU_DIRECT_REQUIRE || !device_values_are_used(values) ||
      choose_path(transport, rank, values, sent) != PSLITE_PATH_STAGED)
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "PSLITE_GPU_DIRECT is \"require\", but there is no direct path between a buffer on "
              "GPU %d and %s: %s",
              values->buffer.device, peer_name(transport, &transport->peers[rank]).text,
              error->text);
}
