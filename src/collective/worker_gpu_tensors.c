#include "collective/worker_gpu_tensors.h"

#include "transport/gpu/values.h"
#include "transport/peer/greeting.h"

#include <stdio.h>

/* A worker whose call has failed may free its tensors. A mapping keeps them readable for another
 * process. A worker of the same process instead reads them only while they are in this list. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t reader_left = PTHREAD_COND_INITIALIZER;
static struct list readable = {&readable, &readable};
static atomic_uint_fast64_t last_serial;

static pslite_status describe(const struct gpu_tensors *tensors, const struct device_buffer *buffer,
                              const char *address, struct gpu_location *location,
                              struct error *error) {
  if (buffer->kind != DEVICE_PLAIN) {
    gpu_explain_unshared(buffer->kind, error);
    return PSLITE_UNAVAILABLE;
  }
  if ((uintptr_t)address % tensors->number_size)
    return FAIL(error, PSLITE_UNAVAILABLE, "the tensor at %p is not aligned to its numbers",
                (const void *)address);
  if (!device_can_sum_in(buffer))
    return FAIL(error, PSLITE_UNAVAILABLE, "the tensor is not in its GPU's primary context");
  *location = (struct gpu_location){{.process = this_process(),
                                     .id = buffer->id,
                                     .base = (uintptr_t)buffer->base,
                                     .size = buffer->size},
                                    (uint64_t)(address - buffer->base)};
  return device_export(buffer, &location->origin.handle, error);
}

pslite_status gpu_tensors_open(struct gpu_tensors *tensors, const pslite_group *group,
                               const pslite_collective *call, size_t part_unit,
                               struct gpu_description *description, struct error *error) {
  tensors->call = call;
  tensors->number_size = group->loops->types[call->type].size;
  tensors->part_unit = part_unit;
  tensors->ranks = group->host.workers;
  tensors->worker_count = group->host.local_count;
  for (int i = 0; i < tensors->worker_count; i++)
    if (tensors->ranks[i] == group->rank)
      tensors->index = i;
  struct device_buffer *values = &tensors->values, out;
  pslite_status status = device_locate(call->values, call->size, values, error);
  if (status == PSLITE_OK)
    status = device_locate(call->out, call->size, &out, error);
  if (status != PSLITE_OK || (values->kind == DEVICE_NONE && out.kind == DEVICE_NONE))
    return status;
  if (values->kind == DEVICE_NONE || out.kind == DEVICE_NONE || values->device != out.device)
    return FAIL(error, PSLITE_UNAVAILABLE, "`values` and `out` are not on the same GPU");
  description->serial = atomic_fetch_add(&last_serial, 1) + 1;
  status = describe(tensors, values, call->values, &description->values, error);
  return status == PSLITE_OK ? describe(tensors, &out, call->out, &description->out, error)
                             : status;
}

static pslite_status check_unmapped(const struct gpu_tensors *tensors, const char *address,
                                    uint64_t id, struct error *error) {
  struct device_buffer buffer;
  pslite_status status = device_locate(address, tensors->call->size, &buffer, error);
  if (status != PSLITE_OK || buffer.kind == DEVICE_NONE || buffer.id != id)
    return FAIL(error, PSLITE_REJECTED, "another worker gave up, and has freed its tensor");
  if (buffer.device != tensors->values.device)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "two workers of this process use different GPUs. Give each a process of its own");
  return PSLITE_OK;
}

static pslite_status open_view(const struct gpu_tensors *tensors, int rank,
                               const struct gpu_location *location, struct gpu_view *view,
                               struct error *error) {
  const struct device_origin *origin = &location->origin;
  if (location->offset > origin->size || tensors->call->size > origin->size - location->offset ||
      location->offset % tensors->number_size)
    return FAIL(error, PSLITE_PROTOCOL, "worker %d has described an impossible tensor", rank);
  char *base = (char *)(uintptr_t)origin->base;
  pslite_status status =
      origin->process == this_process()
          ? PSLITE_OK
          : device_get_mapping(tensors->values.device, origin, &view->mapping, &base, error);
  if (status != PSLITE_OK) {
    char owner[16];
    snprintf(owner, sizeof owner, "%d", rank);
    gpu_explain_unreadable("the tensor of worker", owner, error);
    return status;
  }
  view->address = base + location->offset;
  return view->mapping ? PSLITE_OK : check_unmapped(tensors, view->address, origin->id, error);
}

pslite_status gpu_tensors_prepare(struct gpu_tensors *tensors,
                                  const struct gpu_description *descriptions, struct error *error) {
  for (int index = 0; index < tensors->worker_count; index++)
    if (descriptions[tensors->ranks[index]].values.origin.process == this_process())
      tensors->workers[index].serial = descriptions[tensors->ranks[index]].serial;
  tensors->is_prepared = true;
  pthread_mutex_lock(&lock);
  list_append(&readable, &tensors->entry);
  pthread_mutex_unlock(&lock);
  pslite_status status = PSLITE_OK;
  for (int index = 0; index < tensors->worker_count && status == PSLITE_OK; index++) {
    status = open_view(tensors, tensors->ranks[index], &descriptions[tensors->ranks[index]].values,
                       &tensors->workers[index].values, error);
    if (status == PSLITE_OK)
      status = open_view(tensors, tensors->ranks[index], &descriptions[tensors->ranks[index]].out,
                         &tensors->workers[index].out, error);
  }
  return status == PSLITE_OK
             ? device_prepare_sum(tensors->values.device, tensors->call->type, error)
             : status;
}

/* The tensors of this process's workers, which stay readable until end_reading. */
struct reading {
  int count;
  struct gpu_tensors *owners[DEVICE_MAX_ADDENDS];
};

static struct gpu_tensors *find_readable(uint64_t serial) {
  LIST_EACH (entry, &readable) {
    struct gpu_tensors *tensors = CONTAINER_OF(entry, struct gpu_tensors, entry);
    if (tensors->workers[tensors->index].serial == serial)
      return tensors;
  }
  return NULL;
}

/* Call end_reading after a failure too. */
static pslite_status begin_reading(const struct gpu_tensors *tensors, struct reading *reading,
                                   struct error *error) {
  pslite_status status = PSLITE_OK;
  reading->count = 0;
  pthread_mutex_lock(&lock);
  for (int index = 0; index < tensors->worker_count && status == PSLITE_OK; index++) {
    if (index == tensors->index || !tensors->workers[index].serial)
      continue;
    struct gpu_tensors *owner = find_readable(tensors->workers[index].serial);
    if (owner) {
      owner->reader_count++;
      reading->owners[reading->count++] = owner;
    } else {
      status = FAIL(error, PSLITE_REJECTED, "worker %d gave up", tensors->ranks[index]);
    }
  }
  pthread_mutex_unlock(&lock);
  return status;
}

static void end_reading(const struct reading *reading) {
  pthread_mutex_lock(&lock);
  for (int i = 0; i < reading->count; i++)
    reading->owners[i]->reader_count--;
  pthread_cond_broadcast(&reader_left);
  pthread_mutex_unlock(&lock);
}

static size_t start_of_part(const struct gpu_tensors *tensors, int index) {
  size_t size = tensors->call->size, units = (size - 1) / tensors->part_unit + 1;
  return min_size(units * (size_t)index / (size_t)tensors->worker_count * tensors->part_unit, size);
}

static struct extent part_of(const struct gpu_tensors *tensors, int index) {
  size_t offset = start_of_part(tensors, index);
  return (struct extent){offset, start_of_part(tensors, index + 1) - offset};
}

struct extent gpu_tensors_own_part(const struct gpu_tensors *tensors) {
  return part_of(tensors, tensors->index);
}

/* Fills in the addends of `sum`, and runs it. */
static pslite_status sum_own_part(const struct gpu_tensors *tensors, struct device_sum *sum,
                                  struct error *error) {
  struct extent part = gpu_tensors_own_part(tensors);
  sum->count = part.size / tensors->number_size;
  sum->addend_count = (uint32_t)tensors->worker_count;
  for (int index = 0; index < tensors->worker_count; index++)
    sum->addends[index] = tensors->workers[index].values.address + part.offset;
  struct reading reading;
  pslite_status status = begin_reading(tensors, &reading, error);
  if (status == PSLITE_OK)
    status = device_sum(tensors->values.device, tensors->call->type, sum, error);
  end_reading(&reading);
  return status;
}

pslite_status gpu_tensors_sum(const struct gpu_tensors *tensors, struct error *error) {
  const pslite_collective *call = tensors->call;
  struct device_sum sum = {.out = (char *)call->out + gpu_tensors_own_part(tensors).offset,
                           .divisor =
                               call->rule == PSLITE_AVERAGE ? (uint32_t)tensors->worker_count : 1};
  return sum_own_part(tensors, &sum, error);
}

pslite_status gpu_tensors_sum_partially(const struct gpu_tensors *tensors, uint32_t divisor,
                                        char *partial, char *flag, bool *has_overflowed,
                                        struct error *error) {
  struct device_sum sum = {.out = partial, .divisor = divisor, .overflow_flag = flag};
  int device = tensors->values.device;
  uint32_t word = 0;
  pslite_status status = PSLITE_OK;
  if (divisor > 1)
    status = device_copy(device, DEVICE_FROM_HOST, flag, &word, sizeof word, error);
  if (status == PSLITE_OK)
    status = sum_own_part(tensors, &sum, error);
  if (status == PSLITE_OK && divisor > 1)
    status = device_copy(device, DEVICE_TO_HOST, &word, flag, sizeof word, error);
  *has_overflowed = word;
  return status;
}

pslite_status gpu_tensors_gather(const struct gpu_tensors *tensors, struct error *error) {
  struct device_range ranges[DEVICE_MAX_ADDENDS];
  size_t count = (size_t)tensors->worker_count - 1;
  /* Each worker begins with the next one, so that they do not all read from the same GPU. */
  for (size_t i = 0; i < count; i++) {
    int index = (tensors->index + 1 + (int)i) % tensors->worker_count;
    const struct gpu_view *view = &tensors->workers[index].out;
    struct extent part = part_of(tensors, index);
    ranges[i] = (struct device_range){(char *)tensors->call->out + part.offset,
                                      view->address + part.offset, part.size};
  }
  struct reading reading;
  pslite_status status = begin_reading(tensors, &reading, error);
  if (status == PSLITE_OK)
    status = device_copy_ranges(tensors->values.device, ranges, count, error);
  end_reading(&reading);
  return status;
}

void gpu_tensors_close(struct gpu_tensors *tensors) {
  if (!tensors->is_prepared)
    return;
  pthread_mutex_lock(&lock);
  list_remove(&tensors->entry);
  while (tensors->reader_count)
    pthread_cond_wait(&reader_left, &lock);
  pthread_mutex_unlock(&lock);
  for (int index = 0; index < tensors->worker_count; index++) {
    if (tensors->workers[index].values.mapping)
      device_put_mapping(tensors->workers[index].values.mapping);
    if (tensors->workers[index].out.mapping)
      device_put_mapping(tensors->workers[index].out.mapping);
  }
}
