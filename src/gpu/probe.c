#include "gpu/probe.h"

#include "gpu/driver.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define TRIAL_SIZE (2 * MIB)

static void note(struct device_finding *finding, pslite_status status, const char *success,
                 const char *fix, const struct error *error) {
  finding->works = status == PSLITE_OK;
  if (finding->works)
    snprintf(finding->text, sizeof finding->text, "%s", success);
  else
    snprintf(finding->text, sizeof finding->text, "%s. %s", error->text, fix);
}

static void probe_exports(int device, struct device_gpu_report *gpu) {
  struct error error = {0};
  char *address = NULL;
  struct device_buffer buffer;
  pslite_status status = device_allocate(device, TRIAL_SIZE, &address, &error);
  if (status == PSLITE_OK)
    status = device_locate(address, TRIAL_SIZE, &buffer, &error);
  if (status == PSLITE_OK) {
    struct device_handle handle;
    note(&gpu->ipc, device_export(&buffer, &handle, &error), "a buffer can be exported",
         "GPU buffers are copied through host memory.", &error);
    int fd = -1;
    status = device_check_direct(device, &error);
    if (status == PSLITE_OK)
      status = device_export_dmabuf(device, address, TRIAL_SIZE, &fd, &error);
    note(&gpu->dmabuf, status, "a buffer can be exported", DEVICE_DMABUF_FIX, &error);
    if (status == PSLITE_OK)
      close(fd);
  } else {
    note(&gpu->ipc, status, "", "See nvidia-smi for the GPU's free memory and compute mode.",
         &error);
    gpu->dmabuf = gpu->ipc;
  }
  device_free(device, address);
}

static void probe_gpu(int device, struct device_gpu_report *gpu) {
  int handle = 0;
  if (driver.device_get(&handle, device) == 0) {
    driver.device_name(gpu->name, sizeof gpu->name, handle);
    driver.device_bus(gpu->bus, sizeof gpu->bus, handle);
  }
  probe_exports(device, gpu);
}

void device_probe(struct device_report *report) {
  struct error error = {0};
  memset(report, 0, sizeof *report);
  note(&report->peermem,
       device_has_peer_memory() ? PSLITE_OK
                                : FAIL(&error, PSLITE_UNAVAILABLE, "the module is not loaded"),
       "the module is loaded", DEVICE_PEERMEM_FIX, &error);
  if (driver_load(&error) != PSLITE_OK) {
    snprintf(report->driver.text, sizeof report->driver.text, "%s", error.text);
    return;
  }
  int version = 0, count = 0;
  driver.version(&version);
  pslite_status status = driver_check(driver.init(0), "cuInit", &error);
  if (status == PSLITE_OK)
    status = driver_check(driver.device_count(&count), "cuDeviceGetCount", &error);
  char name[32];
  snprintf(name, sizeof name, "CUDA %d.%d", version / 1000, version % 1000 / 10);
  note(&report->driver, status, name, "Check nvidia-smi and CUDA_VISIBLE_DEVICES.", &error);
  report->gpu_count = count < DEVICE_MOST_PROBED ? count : DEVICE_MOST_PROBED;
  for (int device = 0; device < report->gpu_count; device++)
    probe_gpu(device, &report->gpus[device]);
}
