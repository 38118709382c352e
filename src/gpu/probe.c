#include "gpu/probe.h"

#include "base/text.h"
#include "gpu/direct.h"
#include "gpu/vendor.h"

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
    text_append(finding->text, sizeof finding->text, "%s. %s", error->text, fix);
}

/* Needs a scope. */
static pslite_status try_exports(const struct gpu_backend *backend, struct device_gpu_report *gpu,
                                 struct error *error) {
  char *address = NULL;
  pslite_status status = backend->allocate(TRIAL_SIZE, &address, error);
  if (status != PSLITE_OK)
    return status;
  struct device_handle handle;
  note(&gpu->ipc, backend->ipc_export(address, &handle, error), "a buffer can be exported",
       "GPU buffers are copied through host memory.", error);
  int fd = -1;
  uint64_t offset = 0;
  status = gpu_check_direct(backend, gpu->number, error);
  if (status == PSLITE_OK)
    status = gpu_export_dmabuf(backend, gpu->number, address, TRIAL_SIZE, &fd, &offset, error);
  note(&gpu->dmabuf, status, "a buffer can be exported", backend->terms->dmabuf_fix, error);
  if (status == PSLITE_OK)
    close(fd);
  backend->release(address);
  return PSLITE_OK;
}

static void probe_gpu(const struct gpu_backend *backend, int device,
                      struct device_gpu_report *gpu) {
  gpu->terms = backend->terms;
  gpu->number = device;
  backend->describe(device, gpu->name, sizeof gpu->name, gpu->bus);
  struct error error = {0};
  struct gpu_scope scope;
  pslite_status status = backend->enter(device, NULL, &scope, &error);
  if (status == PSLITE_OK) {
    status = try_exports(backend, gpu, &error);
    backend->leave(&scope);
  }
  if (status != PSLITE_OK) {
    note(&gpu->ipc, status, "", backend->terms->allocation_fix, &error);
    gpu->dmabuf = gpu->ipc;
  }
}

/* Returns the number of the driver's GPUs. */
static int probe_driver(const struct gpu_backend *backend, struct device_driver_report *report) {
  struct error error = {0};
  report->terms = backend->terms;
  note(&report->peermem,
       backend->has_peer_memory() ? PSLITE_OK
                                  : FAIL(&error, PSLITE_UNAVAILABLE, "the module is not loaded"),
       "the module is loaded", backend->terms->peermem_fix, &error);
  struct device_finding *driver = &report->driver;
  int count = 0;
  driver->works =
      backend->start_driver(driver->text, sizeof driver->text, &count, &error) == PSLITE_OK;
  if (driver->works)
    return count;
  driver->text[0] = '\0';
  text_append(driver->text, sizeof driver->text, "%s", error.text);
  return 0;
}

void device_probe(struct device_report *report) {
  memset(report, 0, sizeof *report);
  const struct gpu_backend *first = NULL;
  for (size_t i = 0; i < DEVICE_VENDOR_COUNT; i++) {
    const struct gpu_backend *backend = gpu_backends[DEVICE_VENDOR_COUNT - 1 - i];
    int count = probe_driver(backend, &report->drivers[i]);
    if (count && !first)
      first = backend;
    for (int device = 0; device < count && report->gpu_count < DEVICE_MOST_PROBED; device++)
      probe_gpu(backend, device, &report->gpus[report->gpu_count++]);
  }
  gpu_look_again();
  if (first)
    gpu_suggest(first);
}
