#include "gpu/hip/runtime.h"

#include "gpu/symbols.h"

#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#define MAX_COPIES 4

struct hip_runtime hip;

/* The copies of the runtime that the process has loaded, in order. Their handles are never closed.
 * A wheel brings its own copy, with a name such as libamdhip64.so or libamdhip64-1a2b3c4d.so.6. */
static struct copy {
  _Atomic(void *) library;
  _Atomic(int (*)(int, void *)) hsa_info; /* set before `library` */
} copies[MAX_COPIES];

#define SYMBOL(result, field, symbol, parameters) {#symbol, offsetof(struct hip_runtime, field)},
static const struct symbol symbols[] = {ROCM_HIP_CALLS(SYMBOL) ROCM_HSA_CALLS(SYMBOL)};

static struct hip_runtime resolve(void *library) {
  struct hip_runtime table = {.library = library};
  table.lacks = symbols_resolve(library, symbols, COUNT_OF(symbols), &table);
  return table;
}

struct search {
  size_t skips;
  char path[PATH_MAX];
};

static int take_path(struct dl_phdr_info *info, size_t size, void *context) {
  (void)size;
  struct search *search = context;
  if (!info->dlpi_name || !strstr(basename(info->dlpi_name), HIP_FILE_STEM) || search->skips--)
    return 0;
  snprintf(search->path, sizeof search->path, "%s", info->dlpi_name);
  return 1;
}

static void find_copies(void) {
  struct search search;
  for (size_t index = 0, count = 0; count < MAX_COPIES; index++) {
    search.skips = index;
    if (!dl_iterate_phdr(take_path, &search))
      return;
    void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    struct hip_runtime table = library ? resolve(library) : (struct hip_runtime){0};
    if (!table.pointer)
      continue;
    atomic_store(&copies[count].hsa_info, table.hsa_info);
    atomic_store(&copies[count++].library, library);
  }
}

/* The symbols are resolved before the lock is taken, because the dynamic linker has its own. */
static void adopt(void *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  struct hip_runtime table = resolve(library);
  pthread_mutex_lock(&lock);
  if (!hip.library)
    hip = table;
  pthread_mutex_unlock(&lock);
}

/* Importing PyTorch loads HIP without starting it. Starting it would fix the set of visible GPUs,
 * and would keep forked children from using them. HIP starts HSA first, and asking HSA starts
 * nothing. */
static bool is_started(struct copy *copy) {
  int (*hsa_info)(int, void *) = atomic_load(&copy->hsa_info);
  uint16_t version = 0;
  return !hsa_info || hsa_info(ROCM_HSA_VERSION, &version) != ROCM_HSA_NOT_STARTED;
}

bool hip_adopt_started(bool has_new_libraries) {
  if (has_new_libraries)
    find_copies();
  for (struct copy *copy = copies; copy < copies + MAX_COPIES && copy->library; copy++)
    if (is_started(copy)) {
      adopt(copy->library);
      return true;
    }
  return false;
}

pslite_status hip_load(struct error *error) {
  static const char *const files[] = {HIP_FILE_STEM ".so.7", HIP_FILE_STEM ".so.6",
                                      HIP_FILE_STEM ".so", "/opt/rocm/lib/" HIP_FILE_STEM ".so",
                                      HIP_FILE_STEM ".so.5"};
  hip_adopt_started(true);
  for (size_t i = 0; i < COUNT_OF(files) && !copies[0].library; i++)
    if (dlopen(files[i], RTLD_NOW | RTLD_LOCAL))
      find_copies();
  if (!copies[0].library)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "there is no HIP runtime (" HIP_FILE_STEM ".so). If this host has an AMD GPU, "
                "install ROCm 6.0 or later, or add the folder torch/lib of PyTorch for ROCm to "
                "LD_LIBRARY_PATH");
  adopt(copies[0].library);
  return hip.lacks ? FAIL(error, PSLITE_UNAVAILABLE, HIP_TOO_OLD, hip.lacks) : PSLITE_OK;
}

bool hip_succeeded(int result) {
  if (UNLIKELY(result != 0) && hip.take_last_error)
    hip.take_last_error();
  return result == 0;
}

pslite_status hip_check(int result, const char *call, struct error *error) {
  return hip_succeeded(result) ? PSLITE_OK
                               : FAIL(error, PSLITE_SYSTEM, "%s failed: %s (%s, %d)", call,
                                      hip.error_text(result), hip.error_name(result), result);
}
