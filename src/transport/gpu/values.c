#include "transport/gpu/values.h"

#include "base/text.h"
#include "transport/gpu/trial.h"

void gpu_report_staging(struct transport *transport, enum staging_cause cause, const char *reason) {
  static const char *const effects[] = {
      [STAGING_NO_RDMA] = "RDMA copies GPU buffers through host memory",
      [STAGING_KIND_NO_RDMA] = "RDMA copies such buffers through host memory",
      [STAGING_NO_IPC] = "such values go from GPU to GPU through host memory",
      [STAGING_NO_PIN] = "copies between the GPU and the host are slower",
      [STAGING_NO_SUM] = "the servers sum such tensors on their CPUs"};
  unsigned bit = 1U << cause;
  if ((atomic_load(&transport->reported_staging) & bit) ||
      (atomic_fetch_or(&transport->reported_staging, bit) & bit))
    return;
  struct log *log = transport->config.log;
  struct error warning;
  error_set(&warning, "%s\n  The job continues; %s.", reason, effects[cause]);
  if (log_step_message(log, PSLITE_STEP_GPU_STAGING))
    log_write(log, PSLITE_LOG_WARNING, "%s", warning.text);
  else
    log_step(log, PSLITE_STEP_GPU_STAGING, "%s", warning.text);
}

void gpu_explain_unshared(enum device_kind kind, struct error *error) {
  error_set(error,
            "%s IPC can't share %s with another process. Use %s (in PyTorch, the default allocator "
            "without expandable_segments)",
            device_terms()->platform, device_kind_name(kind), device_terms()->allocator);
}

void gpu_explain_unreadable(const char *subject, const char *owner, struct error *error) {
  const struct device_terms *terms = device_terms();
  error_set(error,
            "%s %s can't be read through %s IPC: %s. Both processes must see both GPUs (%s), the "
            "GPUs must have peer access (%s), and containers must share the host's namespaces: "
            "--ipc=host --pid=host",
            subject, owner, terms->platform, error->text, terms->visible_devices,
            terms->peer_access_check);
}

pslite_status gpu_values_register(struct transport *transport, const struct gpu_values *values,
                                  struct region **region, struct error *error) {
  struct direct_trial trial = {gpu_trial_run, transport->config.vans};
  return memory_expose(transport->config.memory, &values->buffer, values->span, &trial, region,
                       error);
}

pslite_status gpu_values_open(struct transport *transport, const void *address, size_t size,
                              unsigned reach, struct gpu_values *values, struct error *error) {
  values->span = (struct span){(char *)address, size, NULL};
  pslite_status status = device_locate(address, size, &values->buffer, error);
  if (!gpu_values_are_used(values) || !(reach & REGION_PINNED) ||
      gpu_direct_setting(transport) == GPU_DIRECT_OFF)
    return status;
  struct error refusal;
  if (gpu_values_register(transport, values, &values->span.region, &refusal) != PSLITE_OK &&
      gpu_direct_setting(transport) == GPU_DIRECT_AUTO) {
    bool is_kind = values->buffer.kind == DEVICE_MANAGED || values->buffer.kind == DEVICE_MAPPED;
    gpu_report_staging(transport, is_kind ? STAGING_KIND_NO_RDMA : STAGING_NO_RDMA, refusal.text);
  }
  return PSLITE_OK;
}

void gpu_values_close(struct gpu_values *values) {
  if (values->span.region)
    region_drop(values->span.region);
  values->span.region = NULL;
  values->buffer.kind = DEVICE_NONE;
}

/* Sets `reason` when it returns PSLITE_PATH_STAGED. */
static pslite_path choose_path(struct transport *transport, struct peer *peer,
                               const struct gpu_values *values, bool are_sent,
                               struct error *reason) {
  if (gpu_direct_setting(transport) == GPU_DIRECT_OFF)
    return FAIL(reason, PSLITE_PATH_STAGED, "PSLITE_GPU_DIRECT is off");
  bool is_near = peer_member(transport, peer).is_on_this_machine;
  bool can_share =
      !are_sent || values->buffer.kind == DEVICE_PLAIN || peer_latest_link(peer).is_in_process;
  if (is_near && can_share && !atomic_load(&peer->ipc_fails))
    return PSLITE_PATH_IPC;
  const struct van_ops *van = peer_van(transport, peer);
  if (van && (van->reach & REGION_PINNED)) {
    struct region *region = NULL;
    if (gpu_values_register(transport, values, &region, reason) != PSLITE_OK)
      return PSLITE_PATH_STAGED;
    pslite_path path = region->is_dmabuf ? PSLITE_PATH_DMABUF : PSLITE_PATH_PEERMEM;
    region_drop(region);
    return path;
  }
  if (!is_near)
    error_set(reason,
              "the peer is on another host, and its link is on %s, not rdma. `pslite doctor` says "
              "what RDMA lacks",
              van ? van->name : "no van");
  else if (!can_share)
    gpu_explain_unshared(values->buffer.kind, reason);
  else
    error_set(reason, "%s IPC with that peer has failed; its log or this node's says why",
              device_terms()->platform);
  return PSLITE_PATH_STAGED;
}

void gpu_values_describe_path(struct transport *transport, struct peer *peer,
                              const struct gpu_values *values, pslite_path_info *info) {
  struct error reason;
  bool on_gpu = gpu_values_are_used(values);
  info->device = on_gpu ? values->buffer.device : -1;
  info->path = on_gpu ? choose_path(transport, peer, values, true, &reason) : PSLITE_PATH_HOST;
  if (info->path == PSLITE_PATH_IPC && values->span.size < GPU_LEAST_OFFER)
    info->path = FAIL(&reason, PSLITE_PATH_STAGED,
                      "a buffer under 64 KiB costs less to stage than to share");
  info->reason[0] = '\0';
  if (info->path == PSLITE_PATH_STAGED)
    text_append(info->reason, sizeof info->reason, "%s", reason.text);
}

pslite_status gpu_values_check_path(struct transport *transport, struct peer *peer,
                                    const struct gpu_values *values, bool are_sent,
                                    struct error *error) {
  struct error reason;
  if (gpu_direct_setting(transport) != GPU_DIRECT_REQUIRE || !gpu_values_are_used(values) ||
      choose_path(transport, peer, values, are_sent, &reason) != PSLITE_PATH_STAGED)
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "PSLITE_GPU_DIRECT is \"require\", but there is no direct path between a buffer on "
              "GPU %d and %s: %s",
              values->buffer.device, peer_name(transport, peer).text, reason.text);
}
