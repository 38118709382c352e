#include "doctor/gpu.h"

#include "node/node.h"
#include "transport/gpu/values.h"

#include <stdio.h>
#include <string.h>

#define TRIAL_SIZE (2 * MIB)

static void report_gpu(struct report *report, int number, const struct device_gpu_report *gpu) {
  report_heading(report, PSLITE_FACT_ITEM, "gpus", "%d: %s at %s; IPC %s, dma-buf %s", number,
                 gpu->name, gpu->bus, gpu->ipc.works ? "works" : "fails",
                 gpu->dmabuf.works ? "works" : "fails");
  report_text(report, "name", gpu->name);
  report_text(report, "bus", gpu->bus);
  report_boolean(report, "ipc", gpu->ipc.works);
  report_text(report, "ipc_detail", gpu->ipc.text);
  report_boolean(report, "dmabuf", gpu->dmabuf.works);
  report_text(report, "dmabuf_detail", gpu->dmabuf.text);
}

/* Most hosts that have no driver need none, so the heading leaves out the advice to install one. */
static int first_sentence(const char *text) {
  const char *end = strstr(text, ". If ");
  return (int)(end ? (size_t)(end - text) : strlen(text));
}

void gpus_probe(struct report *report, struct gpus *gpus) {
  const struct device_report *probe = &gpus->probe;
  device_probe(&gpus->probe);
  if (probe->driver.works)
    report_heading(report, PSLITE_FACT_TOPIC, "gpu_driver", "%s; %s is %sloaded",
                   probe->driver.text, device_terms()->peermem, probe->peermem.works ? "" : "not ");
  else
    report_heading(report, PSLITE_FACT_TOPIC, "gpu_driver", "%.*s",
                   first_sentence(probe->driver.text), probe->driver.text);
  report_boolean(report, "works", probe->driver.works);
  report_text(report, "detail", probe->driver.text);
  report_boolean(report, "peermem", probe->peermem.works);
  report_list(report, "gpus", (size_t)probe->gpu_count, probe->driver.works ? "none" : NULL);
  for (int number = 0; number < probe->gpu_count; number++)
    report_gpu(report, number, &probe->gpus[number]);
}

void gpus_try_rdma(struct gpus *gpus, pslite_node *node) {
  if (gpus->probe.gpu_count == 0)
    return;
  char *address = NULL;
  struct error error = {0};
  struct gpu_values values = {0};
  if (device_allocate(0, TRIAL_SIZE, &address, &error) == PSLITE_OK &&
      gpu_values_open(node->worker, address, TRIAL_SIZE, 0, &values, &error) == PSLITE_OK)
    gpu_values_register(node->worker, &values, &values.span.region, &error);
  const struct region *region = values.span.region;
  gpus->rdma_path = !region             ? PSLITE_PATH_STAGED
                    : region->is_dmabuf ? PSLITE_PATH_DMABUF
                                        : PSLITE_PATH_PEERMEM;
  snprintf(gpus->rdma_reason, sizeof gpus->rdma_reason, "%s", region ? "" : error.text);
  gpu_values_close(&values);
  device_free(0, address);
}

static pslite_path path_on(struct report *report, const struct gpus *gpus,
                           const struct van_ops *van) {
  if (!(van->reach & REGION_PINNED) || gpus->rdma_path == PSLITE_PATH_HOST)
    return PSLITE_PATH_STAGED;
  if (gpus->rdma_path == PSLITE_PATH_STAGED)
    report_finding(report, GPUS_STAGING_FORMAT, gpus->rdma_reason);
  return gpus->rdma_path;
}

static bool all_have_ipc(struct report *report, const struct device_report *probe) {
  for (int number = 0; number < probe->gpu_count; number++) {
    if (probe->gpus[number].ipc.works)
      continue;
    report_finding(report, "GPU %d has no %s IPC: %s", number, device_terms()->platform,
                   probe->gpus[number].ipc.text);
    return false;
  }
  return true;
}

pslite_status gpus_forecast(struct report *report, const struct gpus *gpus,
                            const struct settings *settings, const struct van_ops *near,
                            const struct van_ops *far, struct gpu_paths *paths,
                            struct error *error) {
  *paths = (struct gpu_paths){PSLITE_PATH_HOST, PSLITE_PATH_HOST};
  if (gpus->probe.gpu_count == 0 || !near)
    return PSLITE_OK;
  if (settings->gpu_direct == GPU_DIRECT_OFF) {
    *paths = (struct gpu_paths){PSLITE_PATH_STAGED, far ? PSLITE_PATH_STAGED : PSLITE_PATH_HOST};
    return PSLITE_OK;
  }
  paths->near = all_have_ipc(report, &gpus->probe) ? PSLITE_PATH_IPC : path_on(report, gpus, near);
  paths->far = far ? path_on(report, gpus, far) : PSLITE_PATH_HOST;
  if (settings->gpu_direct != GPU_DIRECT_REQUIRE)
    return PSLITE_OK;
  if (paths->far == PSLITE_PATH_STAGED)
    report_finding(report,
                   "PSLITE_GPU_DIRECT is \"require\", so requests with GPU buffers to other "
                   "hosts will fail.\n  To copy them through host memory, set it to auto.");
  if (paths->near != PSLITE_PATH_STAGED)
    return PSLITE_OK;
  return FAIL(error, PSLITE_UNAVAILABLE,
              "PSLITE_GPU_DIRECT is \"require\", but GPU buffers have no direct path here.\n  Mend "
              "what the findings name, or set it to auto.");
}
