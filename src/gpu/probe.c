#include "gpu/probe.h"

#include "base/text.h"
#include "gpu/backend.h"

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
    uint64_t offset = 0;
    status = device_check_direct(device, &error);
    if (status == PSLITE_OK)
      status = device_export_dmabuf(device, address, TRIAL_SIZE, &fd, &offset, &error);
    note(&gpu->dmabuf, status, "a buffer can be exported", device_terms()->dmabuf_fix, &error);
    if (status == PSLITE_OK)
      close(fd);
  } else {
    note(&gpu->ipc, status, "", device_terms()->allocation_fix, &error);
    gpu->dmabuf = gpu->ipc;
  }
  device_free(device, address);
}

void device_probe(struct device_report *report) {
  memset(report, 0, sizeof *report);
  struct error error = {0};
  note(&report->peermem,
       gpu_backend()->has_peer_memory()
           ? PSLITE_OK
           : FAIL(&error, PSLITE_UNAVAILABLE, "the module is not loaded"),
       "the module is loaded", device_terms()->peermem_fix, &error);
  struct device_finding *driver = &report->driver;
  int count = 0;
  driver->works =
      gpu_backend()->start_driver(driver->text, sizeof driver->text, &count, &error) == PSLITE_OK;
  atomic_store(&device_absent_at, 0); /* so that device_in_use looks again at once */
  if (!driver->works) {
    driver->text[0] = '\0';
    text_append(driver->text, sizeof driver->text, "%s", error.text);
    return;
  }
  report->gpu_count = count < DEVICE_MOST_PROBED ? count : DEVICE_MOST_PROBED;
  for (int device = 0; device < report->gpu_count; device++) {
    struct device_gpu_report *gpu = &report->gpus[device];
    gpu_backend()->describe(device, gpu->name, sizeof gpu->name, gpu->bus);
    probe_exports(device, gpu);
  }
}
