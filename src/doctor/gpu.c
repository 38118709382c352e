#include "doctor/gpu.h"

#include "doctor/files.h"
#include "node/node.h"
#include "transport/gpu/values.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#define TRIAL_SIZE (2 * MIB)

#define PCI_DISPLAY_CLASS 0x03
#define PCI_ACCELERATOR_CLASS 0x12

static void report_gpu(struct report *report, const struct device_gpu_report *gpu) {
  report_heading(report, PSLITE_FACT_ITEM, "gpus", "%d: %s at %s; IPC %s, dma-buf %s", gpu->number,
                 gpu->name, gpu->bus, gpu->ipc.works ? "works" : "fails",
                 gpu->dmabuf.works ? "works" : "fails");
  report_text(report, "platform", gpu->terms->platform);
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

/* The heading names the drivers that work, or says of each why it does not. The facts are those of
 * the first driver that works. */
static void report_drivers(struct report *report, const struct device_report *probe) {
  const struct device_driver_report *first = NULL;
  char working[256] = "", failing[ERROR_CAPACITY] = "";
  for (const struct device_driver_report *each = probe->drivers;
       each < probe->drivers + DEVICE_VENDOR_COUNT; each++) {
    const char *text = each->driver.text;
    if (!each->driver.works) {
      text_append(failing, sizeof failing, "%s%.*s", failing[0] ? "\n" : "", first_sentence(text),
                  text);
      continue;
    }
    text_append(working, sizeof working, "%s%s; %s is %sloaded", first ? "\n" : "", text,
                each->terms->peermem, each->peermem.works ? "" : "not ");
    first = first ? first : each;
  }
  report_heading(report, PSLITE_FACT_TOPIC, "gpu_driver", "%s", first ? working : failing);
  report_boolean(report, "works", first != NULL);
  report_text(report, "platform", first ? first->terms->platform : "");
  report_text(report, "detail", (first ? first : probe->drivers)->driver.text);
  report_boolean(report, "peermem", (first ? first : probe->drivers)->peermem.works);
  report_list(report, "gpus", (size_t)probe->gpu_count, first ? "none" : NULL);
  for (int i = 0; i < probe->gpu_count; i++)
    report_gpu(report, &probe->gpus[i]);
}

/* If the PCI device in that folder of sysfs is a GPU that the probe did not find, returns the
 * driver that should have listed it. */
static const struct device_driver_report *driver_that_missed(const struct device_report *probe,
                                                             const char *device) {
  size_t class = files_number(files_line("%s/class", device)) >> 16;
  if (class != PCI_DISPLAY_CLASS && class != PCI_ACCELERATOR_CLASS)
    return NULL;
  for (int i = 0; i < probe->gpu_count; i++)
    if (strcasecmp(probe->gpus[i].bus, files_name(device)) == 0)
      return NULL;
  size_t vendor = files_number(files_line("%s/vendor", device));
  for (size_t i = 0; i < DEVICE_VENDOR_COUNT; i++)
    if (probe->drivers[i].terms->pci_vendor == vendor)
      return &probe->drivers[i];
  return NULL;
}

static void report_unused_gpu(struct report *report, const struct device_report *probe,
                              const struct device_driver_report *driver, const char *bus) {
  struct error reason;
  if (!driver->driver.works)
    error_set(&reason, "%s", driver->driver.text);
  else if (probe->gpu_count == DEVICE_MOST_PROBED)
    error_set(&reason, "the doctor examines only the first %d GPUs", DEVICE_MOST_PROBED);
  else
    error_set(&reason,
              "%s does not list it. Check %s, the devices that a container or Slurm grants, and "
              "that this release supports the GPU",
              driver->driver.text, driver->terms->visible_devices);
  report_heading(report, PSLITE_FACT_ITEM, "unused_gpus", "%s GPU at %s: %s", driver->terms->vendor,
                 bus, reason.text);
  report_text(report, "vendor", driver->terms->vendor);
  report_text(report, "bus", bus);
  report_text(report, "reason", reason.text);
}

void gpus_report_unused(struct report *report, const char *root,
                        const struct device_report *probe) {
  glob_t devices = files_matching("%s/sys/bus/pci/devices/*", root);
  size_t count = 0;
  for (size_t i = 0; i < devices.gl_pathc; i++)
    count += driver_that_missed(probe, devices.gl_pathv[i]) != NULL;
  report_list(report, "unused_gpus", count, NULL);
  for (size_t i = 0; i < devices.gl_pathc; i++) {
    const struct device_driver_report *driver = driver_that_missed(probe, devices.gl_pathv[i]);
    if (driver)
      report_unused_gpu(report, probe, driver, files_name(devices.gl_pathv[i]));
  }
  globfree(&devices);
}

void gpus_probe(struct report *report, struct gpus *gpus) {
  device_probe(&gpus->probe);
  report_drivers(report, &gpus->probe);
  gpus_report_unused(report, "", &gpus->probe);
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
  for (const struct device_gpu_report *gpu = probe->gpus; gpu < probe->gpus + probe->gpu_count;
       gpu++) {
    if (gpu->ipc.works)
      continue;
    report_finding(report, "GPU %d has no %s IPC: %s", gpu->number, gpu->terms->platform,
                   gpu->ipc.text);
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
