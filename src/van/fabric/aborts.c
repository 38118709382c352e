#include "van/fabric/aborts.h"

#include "van/efa.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* These are rdma-core's declarations, so that the van builds without its headers. */
#define FORK_UNNEEDED 2 /* IBV_FORK_UNNEEDED */
#define CAN_READ 1      /* EFADV_DEVICE_ATTR_CAPS_RDMA_READ */
struct efa_attributes { /* struct efadv_device_attr */
  uint64_t mask;
  uint32_t queue_limits[4];
  uint32_t capabilities;
  uint32_t max_rdma_size;
};

struct verbs {
  void **(*get_device_list)(int *count);
  void (*free_device_list)(void **list);
  void *(*open_device)(void *device);
  int (*close_device)(void *context);
  int (*query_efa)(void *context, struct efa_attributes *attributes, uint32_t size);
};

/* Finds a function of rdma-core, which a libfabric with the EFA provider has loaded. */
static bool find(const struct fabric_library *library, const char *name, void *function) {
  void *address = dlsym(library->handle, name);
  memcpy(function, (const void *)&address, sizeof address);
  return address != NULL;
}

static const char *variable(const char *name) {
  return getenv(name); // NOLINT(concurrency-mt-unsafe): libfabric reads the same variables
}

static bool is_one_of(const char *name, const char *const words[4]) {
  const char *value = variable(name);
  for (size_t i = 0; value && i < 4; i++)
    if (text_same_word(value, words[i], SIZE_MAX))
      return true;
  return false;
}

static bool is_on(const char *name) {
  return is_one_of(name, (const char *const[]){"1", "true", "yes", "on"});
}

static bool is_off(const char *name) {
  return is_one_of(name, (const char *const[]){"0", "false", "no", "off"});
}

bool fabric_kernel_copies_on_fork(const struct fabric_library *library) {
  int (*fork_status)(void) = NULL;
  return find(library, "ibv_is_fork_initialized", (void *)&fork_status) &&
         fork_status() == FORK_UNNEEDED;
}

static bool asks_for_fork_support(void) {
  return is_on("FI_EFA_FORK_SAFE") || variable("RDMAV_FORK_SAFE") || variable("IBV_FORK_SAFE");
}

/* Calling ibv_fork_init here would not do. The provider gives up its huge pages, which that call
 * cannot protect, only when it finds one of the variables. */
bool fabric_efa_allows_fork(const struct fabric_library *library) {
  return fabric_kernel_copies_on_fork(library) || asks_for_fork_support();
}

bool fabric_rxm_may_crash(const struct fi_info *info) {
  const char *provider = info->fabric_attr->prov_name, *sharing = "FI_OFI_RXM_USE_SRX";
  return strstr(provider, ";ofi_rxm") &&
         (variable(sharing) ? !is_on(sharing) : !strstr(provider, "tcp"));
}

static bool can_read(const struct verbs *verbs, void *device) {
  struct efa_attributes attributes = {0};
  void *context = verbs->open_device(device);
  if (!context)
    return true; /* the provider cannot open it either */
  int number = verbs->query_efa(context, &attributes, sizeof attributes);
  verbs->close_device(context);
  return number || (attributes.capabilities & CAN_READ);
}

static bool has_efa_without_read(const struct fabric_library *library) {
  struct verbs verbs;
  if (!find(library, "ibv_get_device_list", (void *)&verbs.get_device_list) ||
      !find(library, "ibv_free_device_list", (void *)&verbs.free_device_list) ||
      !find(library, "ibv_open_device", (void *)&verbs.open_device) ||
      !find(library, "ibv_close_device", (void *)&verbs.close_device) ||
      !find(library, "efadv_query_device", (void *)&verbs.query_efa))
    return efa_is_present("");
  void **list = verbs.get_device_list(NULL);
  bool found = false;
  for (void **device = list; device && *device && !found; device++)
    found = !can_read(&verbs, *device);
  if (list)
    verbs.free_device_list(list);
  return found;
}

static pslite_status refuse(const char *name, const char *cause, struct error *error) {
  return FAIL(error, PSLITE_BAD_SETTING,
              "libfabric would abort this process, because %s is %s%s.\n  Unset that variable.",
              name, text_quote(variable(name)).text, cause);
}

pslite_status fabric_check_environment(const struct fabric_library *library, struct error *error) {
  static const char *const withdrawn[] = {"FI_EFA_MTU_SIZE", "FI_EFA_TX_IOV_LIMIT",
                                          "FI_EFA_RX_IOV_LIMIT", "FI_EFA_SHM_MAX_MEDIUM_SIZE"};
  for (size_t i = 0; i < COUNT_OF(withdrawn); i++)
    if (variable(withdrawn[i]))
      return refuse(withdrawn[i], ", and libfabric has withdrawn that variable", error);
  const char *credits = variable("FI_EFA_TX_MIN_CREDITS");
  if (credits && (int)strtol(credits, NULL, 0) <= 0)
    return refuse("FI_EFA_TX_MIN_CREDITS", ", and not a positive number", error);
  const char *devices = variable("FI_EFA_IFACE");
  if (devices && !devices[0])
    return refuse("FI_EFA_IFACE", ", and names no device", error);
  if (is_on("FI_EFA_USE_HUGE_PAGE") && asks_for_fork_support() &&
      !fabric_kernel_copies_on_fork(library))
    return refuse("FI_EFA_USE_HUGE_PAGE", ", and huge pages rule out its support for fork", error);
  const char *reading = "FI_EFA_USE_DEVICE_RDMA";
  if (!variable(reading) || is_off(reading))
    return PSLITE_OK;
  if (!is_on(reading))
    return refuse(reading, ", and neither 0 nor 1", error);
  return has_efa_without_read(library)
             ? refuse(reading, ", and this host's EFA device has no RDMA READ", error)
             : PSLITE_OK;
}
