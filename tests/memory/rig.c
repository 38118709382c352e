#include "memory/rig.h"

#include "memory/pages.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

struct registration {
  const struct device *device;
  void *address;
  size_t size;
};

static size_t descriptors_before;

static int refusal_of(const struct device *device, const char *address, size_t size,
                      unsigned traits) {
  if (device->refusal)
    return device->refusal;
  if (device->calls == device->failing_call)
    return EIO;
  if (!device->limit)
    return EPERM;
  if (size > device->max_size)
    return EINVAL;
  if (device->count == device->max_count ||
      device->rig->charged + pages_spanned(address, size) > device->limit)
    return ENOMEM;
  bool read_only = (uintptr_t)device->read_only - (uintptr_t)address < size;
  if (!pages_are_mapped(address, size) || (read_only && (traits & REGION_WRITABLE)))
    return EFAULT;
  return 0;
}

static int pin(void *context, void *address, size_t size, unsigned traits, void **registration) {
  struct device *device = context;
  pthread_mutex_lock(&device->rig->lock);
  device->calls++;
  device->misuses += !size;
  int number = refusal_of(device, address, size, traits);
  if (!number) {
    struct registration *made = malloc(sizeof *made);
    *made = (struct registration){device, address, size};
    *registration = made;
    if (device->hides_from_children)
      madvise(address, size, MADV_DONTFORK);
    device->charged += pages_spanned(address, size);
    device->rig->charged += pages_spanned(address, size);
    device->count++;
  }
  pthread_mutex_unlock(&device->rig->lock);
  return number;
}

static int pin_dmabuf(void *context, int fd, uint64_t offset, void *address, size_t size,
                      void **registration) {
  ((struct device *)context)->dmabuf_offset = offset;
  return fcntl(fd, F_GETFD) < 0 ? EBADF
                                : pin(context, address, size, REGION_WRITABLE, registration);
}

static void unpin(void *context, void *opaque) {
  struct device *device = context;
  struct registration *registration = opaque;
  pthread_mutex_lock(&device->rig->lock);
  device->misuses += !pages_are_mapped(registration->address, registration->size);
  device->charged -= pages_spanned(registration->address, registration->size);
  device->rig->charged -= pages_spanned(registration->address, registration->size);
  device->misuses += registration->device != device;
  device->count--;
  pthread_mutex_unlock(&device->rig->lock);
  free(registration);
}

static void count_warning(void *context, pslite_log_level level, const char *message) {
  struct rig *rig = context;
  rig->warnings += level == PSLITE_LOG_WARNING;
  print_message("%s\n", message);
}

int rig_set_up(void **state) {
  faults = (struct faults){.memlock = UNLIMITED};
  descriptors_before = count_descriptors();
  struct rig *rig = calloc(1, sizeof *rig);
  rig->settings.hold_limit = 64 * GIB;
  pthread_mutex_init(&rig->lock, NULL);
  struct device *devices[] = {&rig->device, &rig->second, &rig->third};
  for (size_t i = 0; i < COUNT_OF(devices); i++) {
    *devices[i] = (struct device){.rig = rig, .max_size = UNLIMITED, .max_count = UNLIMITED};
    snprintf(devices[i]->call, sizeof devices[i]->call, "ibv_reg_mr on test%zu", i);
  }
  rig->log = log_create(count_warning, rig);
  rig_restart(rig);
  *state = rig;
  return 0;
}

int rig_tear_down(void **state) {
  struct rig *rig = *state;
  rig_detach(rig);
  memory_destroy(rig->memory);
  log_destroy(rig->log);
  size_t misuses = rig->device.misuses + rig->second.misuses + rig->third.misuses;
  free(rig);
  assert_int_equal(misuses, 0);
  assert_int_equal(count_descriptors(), descriptors_before);
  assert_int_equal(count_slab_mappings(), 0);
  return 0;
}

void rig_restart(struct rig *rig) {
  rig_detach(rig);
  memory_destroy(rig->memory);
  assert_int_equal(memory_create(&rig->settings, rig->log, &rig->memory, &thread_error), PSLITE_OK);
}

pslite_status rig_attach_device(struct device *device, struct error *error) {
  device->limit = device->rig->device.limit;
  struct registrar registrar = {.context = device,
                                .call = device->call,
                                .max_size = device->max_size,
                                .max_count = device->max_count,
                                .numa_node = 0,
                                .pin = pin,
                                .unpin = unpin,
                                .pin_dmabuf = device->lacks_dmabuf ? NULL : pin_dmabuf,
                                .dmabuf_call = "ibv_reg_dmabuf_mr"};
  pslite_status status = memory_attach(device->rig->memory, &registrar, &device->domain, error);
  device->attached = status == PSLITE_OK;
  return status;
}

void rig_attach(struct rig *rig, size_t limit) {
  faults.memlock = limit;
  rig->device.limit = limit;
  struct error error = {0};
  assert_int_equal(rig_attach_device(&rig->device, &error), PSLITE_OK);
}

void rig_detach_device(struct device *device) {
  if (device->attached)
    memory_detach(device->rig->memory, device->domain);
  device->attached = false;
  assert_int_equal(device->count, 0);
}

void rig_detach(struct rig *rig) {
  rig_detach_device(&rig->device);
  rig_detach_device(&rig->second);
  rig_detach_device(&rig->third);
}

bool rig_is_registered(const struct device *device, const struct region *region) {
  const struct registration *registration = region_registration(region, device->domain);
  return registration && registration->device == device &&
         registration->address == region->address && registration->size == region->size;
}

char *rig_alloc(struct rig *rig, size_t size) {
  void *address = NULL;
  if (memory_alloc(rig->memory, size, &address, &thread_error) != PSLITE_OK)
    fail_msg("%s", pslite_last_error());
  return address;
}

pslite_stats rig_stats(struct rig *rig) {
  pslite_stats stats = {0};
  memory_get_stats(rig->memory, &stats);
  assert_int_equal(stats.pinned_bytes, rig->charged);
  assert_int_equal(stats.pinned_regions, rig->device.count + rig->second.count + rig->third.count);
  return stats;
}

void rig_idle(struct rig *rig) {
  for (int i = 0; i < IDLE_TRIMS; i++)
    memory_trim(rig->memory);
}

bool rig_reaches(struct rig *rig, const void *address, size_t size, unsigned traits) {
  struct region *region = memory_find(rig->memory, address, traits);
  if (!region)
    return false;
  const char *start = address;
  bool whole = start >= region->address && start + size <= region->address + region->size;
  region_drop(region);
  return whole;
}

const char *rig_step(struct rig *rig, pslite_step step) {
  const char *message = log_step_message(rig->log, step);
  return message ? message : "";
}

size_t count_slab_mappings(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  assert_non_null(maps);
  size_t count = 0;
  char line[4096];
  while (fgets(line, sizeof line, maps))
    count += strstr(line, "memfd:pslite") != NULL;
  fclose(maps);
  return count;
}

size_t count_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  if (!folder)
    return 0;
  size_t count = 0;
  while (readdir(folder))
    count++;
  closedir(folder);
  return count;
}

size_t committed_size(int fd) {
  struct stat status;
  assert_int_equal(fstat(fd, &status), 0);
  return (size_t)status.st_blocks * 512;
}

uint64_t next_random(uint64_t *state) {
  *state = *state * UINT64_C(6364136223846793005) + 1;
  return *state >> 33;
}

void assert_mentions(const char *text, const char *part) {
  if (!strstr(text, part))
    fail_msg("\"%s\" is missing from: %s", part, text);
}

void assert_omits(const char *text, const char *part) {
  if (strstr(text, part))
    fail_msg("\"%s\" should not be in: %s", part, text);
}
