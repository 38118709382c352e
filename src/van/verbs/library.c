/* Loading the RDMA libraries, and naming their versions. */
#include "van/verbs/library.h"

#include "base/text.h"
#include "van/verbs/describe.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#define VERBS_FILE "libibverbs.so.1"
#define CM_FILE "librdmacm.so.1"

struct symbol {
  const char *name;
  size_t offset; /* in its table */
};

#define VERBS_SYMBOL(name) {"ibv_" #name, offsetof(struct verbs_calls, name)},
#define CM_SYMBOL(name) {"rdma_" #name, offsetof(struct cm_calls, name)},
static const struct symbol verbs_symbols[] = {VERBS_EXPORTED_CALLS(VERBS_SYMBOL)};
static const struct symbol cm_symbols[] = {CM_CALLS(CM_SYMBOL)};

/* Both libraries keep devices and providers in globals that they never free, so they must stay. */
static void *open_library(const char *file) {
  return dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
}

static bool resolve(void *handle, const struct symbol *symbol, void *table) {
  void *address = dlsym(handle, symbol->name);
  memcpy((char *)table + symbol->offset, (const void *)&address, sizeof address);
  return address != NULL;
}

static pslite_status load(const char *file, const struct symbol *symbols, size_t count,
                          void **handle, void *table, struct error *error) {
  *handle = open_library(file);
  if (!*handle)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "RDMA needs %s, which can't be loaded: %s.\n  Install rdma-core (on Debian and "
                "Ubuntu: libibverbs1, librdmacm1 and ibverbs-providers).",
                file, dlerror()); // NOLINT(concurrency-mt-unsafe): per thread in glibc and musl
  for (size_t i = 0; i < count; i++)
    if (!resolve(*handle, &symbols[i], table))
      return FAIL(error, PSLITE_SYSTEM, "%s has no %s.\n  Install rdma-core 23 or later.", file,
                  symbols[i].name);
  return PSLITE_OK;
}

/* The header's ibv_create_qp_ex refers to a symbol of the library, which is not linked. */
static struct ibv_qp *create_qp_ex(struct ibv_context *context,
                                   struct ibv_qp_init_attr_ex *attributes) {
  const struct verbs_context *provider = verbs_get_ctx_op(context, create_qp_ex);
  errno = EOPNOTSUPP;
  return provider ? provider->create_qp_ex(context, attributes) : NULL;
}

pslite_status rdma_libraries_load(struct rdma_libraries *libraries, struct error *error) {
  static const struct symbol optional_verbs[] = {VERBS_SYMBOL(is_fork_initialized) VERBS_SYMBOL(
      reg_dmabuf_mr) VERBS_SYMBOL(reg_mr_iova2) VERBS_SYMBOL(query_ece) VERBS_SYMBOL(set_ece)};
  static const struct symbol optional_cm[] = {CM_SYMBOL(set_local_ece) CM_SYMBOL(get_remote_ece)};
  pslite_status status = load(VERBS_FILE, verbs_symbols, COUNT_OF(verbs_symbols),
                              &libraries->verbs_handle, &libraries->verbs, error);
  if (status == PSLITE_OK)
    status = load(CM_FILE, cm_symbols, COUNT_OF(cm_symbols), &libraries->cm_handle, &libraries->cm,
                  error);
  if (status != PSLITE_OK)
    return status;
  for (size_t i = 0; i < COUNT_OF(optional_verbs); i++)
    resolve(libraries->verbs_handle, &optional_verbs[i], &libraries->verbs);
  for (size_t i = 0; i < COUNT_OF(optional_cm); i++)
    resolve(libraries->cm_handle, &optional_cm[i], &libraries->cm);
#define SET_INLINE(name) libraries->verbs.name = ibv_##name;
  VERBS_DATA_CALLS(SET_INLINE)
  libraries->verbs.create_qp_ex = create_qp_ex;
  return PSLITE_OK;
}

void rdma_libraries_unload(struct rdma_libraries *libraries) {
  if (libraries->cm_handle)
    dlclose(libraries->cm_handle);
  if (libraries->verbs_handle)
    dlclose(libraries->verbs_handle);
}

/* Neither library has a call for its version, but the real name of its file ends with it. */
static void describe(char *text, size_t capacity, const char *name, const char *file) {
  void *handle = open_library(file);
  if (!handle) {
    text_append(text, capacity, "%s not found\n", name);
    return;
  }
  struct link_map *map = NULL;
  char path[PATH_MAX];
  const char *suffix = NULL;
  if (dlinfo(handle, RTLD_DI_LINKMAP, (void *)&map) == 0 && realpath(map->l_name, path))
    suffix = strstr(strrchr(path, '/'), ".so.");
  text_append(text, capacity, "%s %s\n", name, suffix ? suffix + strlen(".so.") : "1");
  dlclose(handle);
}

void rdma_describe_libraries(char *text, size_t capacity) {
  describe(text, capacity, "libibverbs", VERBS_FILE);
  describe(text, capacity, "librdmacm", CM_FILE);
}
