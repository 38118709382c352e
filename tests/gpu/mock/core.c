/* The mock's calls, failures, GPUs and contexts. CUDA_MOCK_FAIL names a call that always fails.
 */
#include "gpu/mock/mock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct context contexts[GPU_COUNT] = {{0}, {1}};
int live_objects;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool initialised;
static _Thread_local struct context *stack[8];
static _Thread_local unsigned depth;

static struct record {
  char call[48];
  unsigned count;
  int failure;
} records[96];

static struct record *record_of(const char *call) {
  struct record *record = records;
  while (record->call[0] && strcmp(record->call, call) != 0)
    record++;
  if (!record->call[0]) {
    snprintf(record->call, sizeof record->call, "%s", call);
    const char *failing = getenv("CUDA_MOCK_FAIL");
    record->failure = failing && strcmp(failing, call) == 0 ? NOT_SUPPORTED : 0;
  }
  return record;
}

struct context *current(void) {
  return depth ? stack[depth - 1] : NULL;
}

int enter(const char *call, bool needs_context) {
  pthread_mutex_lock(&lock);
  struct record *record = record_of(call);
  record->count++;
  if (record->failure)
    return record->failure;
  if (!initialised && strcmp(call, "cuInit") != 0)
    return DRIVER_NOT_INITIALIZED;
  return needs_context && !current() ? INVALID_CONTEXT : 0;
}

int leave(int result) {
  pthread_mutex_unlock(&lock);
  return result;
}

void pause_unlocked(void) {
  pthread_mutex_unlock(&lock);
  usleep(200);
  pthread_mutex_lock(&lock);
}

void cuda_mock_fail(const char *call, int result) {
  pthread_mutex_lock(&lock);
  record_of(call)->failure = result;
  pthread_mutex_unlock(&lock);
}

unsigned cuda_mock_count(const char *call) {
  pthread_mutex_lock(&lock);
  unsigned count = record_of(call)->count;
  pthread_mutex_unlock(&lock);
  return count;
}

int cuda_mock_live(void) {
  pthread_mutex_lock(&lock);
  return leave(live_objects);
}

void *cuda_mock_backing(const void *address) {
  pthread_mutex_lock(&lock);
  void *backing = backing_of((uintptr_t)address, 1);
  pthread_mutex_unlock(&lock);
  return backing;
}

/* A real driver takes far longer. */
int cuInit(unsigned flags) {
  usleep(30000);
  CALL(false, (initialised = true, (int)flags));
}

int cuDriverGetVersion(int *version) {
  *version = 12080;
  return 0;
}

int cuGetErrorName(int result, const char **name) {
  *name = result == NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_OF_THE_MOCK";
  return 0;
}

int cuGetErrorString(int result, const char **text) {
  *text = result == NOT_SUPPORTED ? "operation not supported" : "the mock refuses";
  return 0;
}

int cuDeviceGetCount(int *count) {
  CALL(false, (*count = GPU_COUNT, 0));
}

int cuDeviceGet(int *handle, int device) {
  CALL(false, device < 0 || device >= GPU_COUNT ? INVALID_VALUE : (*handle = device, 0));
}

int cuDeviceGetName(char *name, int capacity, int device) {
  CALL(false, snprintf(name, (size_t)capacity, "Mock %d", device) < 0);
}

int cuDeviceGetPCIBusId(char *bus, int capacity, int device) {
  CALL(false, snprintf(bus, (size_t)capacity, "0000:%dB:00.0", device) < 0);
}

/* These GPUs need a flush after an adapter's writes. */
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  (void)device;
  CALL(false, (*value = attribute == DRIVER_HAS_DMABUF || attribute == DRIVER_FLUSH_OPTIONS, 0));
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
  CALL(true, target == DRIVER_FLUSH_CURRENT_CONTEXT && scope == DRIVER_FLUSH_TO_OWNER
                 ? 0
                 : INVALID_VALUE);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  CALL(false, (*context = &contexts[device], 0));
}

int cuCtxPushCurrent_v2(void *context) {
  CALL(false, !context || depth == COUNT_OF(stack) ? INVALID_VALUE : (stack[depth++] = context, 0));
}

int cuCtxPopCurrent_v2(void **context) {
  CALL(true, (*context = stack[--depth], 0));
}

int cuCtxGetCurrent(void **context) {
  CALL(false, (*context = current(), 0));
}

int cuCtxGetDevice(int *device) {
  CALL(true, (*device = current()->device, 0));
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
  static _Thread_local int held;
  int earlier = held;
  held = *mode;
  *mode = earlier;
  return 0;
}
