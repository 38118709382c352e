#include "van/fabric/provider.h"

#include "net/local.h"
#include "van/fabric/aborts.h"
#include "van/fabric/describe.h"
#include "van/ranking.h"

#include <rdma/fi_errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_EFA_DEVICES 32

/* FI_REMOTE_COMM is left out, because it would rule out the loopback interface. */
#define CAPABILITIES (FI_MSG | FI_SEND | FI_RECV | FI_RMA | FI_READ | FI_REMOTE_READ)

bool fabric_provider_is(const struct fi_info *info, const char *name) {
  const char *own = info->fabric_attr->prov_name;
  return strcspn(own, ";") == strlen(name) && strncmp(own, name, strlen(name)) == 0;
}

static int call_getinfo(const struct fabric_library *library, const struct fi_info *hints,
                        struct fi_info **offers) {
  struct signal_handlers handlers;
  fabric_save_handlers(&handlers);
  *offers = NULL;
  int result = library->getinfo(library->api, NULL, NULL, 0, hints, offers);
  fabric_restore_handlers(library, &handlers);
  return result;
}

/* The van asks for no order of messages, because it restores the order itself. */
static int list_offers(const struct fabric_library *library, uint64_t more_capabilities,
                       struct fi_info **offers) {
  struct fi_tx_attr sending = {0};
  struct fi_rx_attr receiving = {0};
  struct fi_fabric_attr fabric = {0};
  struct fi_ep_attr endpoint = {.type = FI_EP_RDM};
  struct fi_domain_attr domain = {.threading = FI_THREAD_SAFE,
                                  .data_progress = FI_PROGRESS_MANUAL,
                                  .resource_mgmt = FI_RM_ENABLED,
                                  .mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED |
                                             FI_MR_PROV_KEY | FI_MR_HMEM};
  struct fi_info hints = {.caps = CAPABILITIES | more_capabilities,
                          .mode = FI_CONTEXT | FI_CONTEXT2,
                          .tx_attr = &sending,
                          .rx_attr = &receiving,
                          .ep_attr = &endpoint,
                          .domain_attr = &domain,
                          .fabric_attr = &fabric};
  return call_getinfo(library, &hints, offers);
}

static const char *provider_variable(void) {
  return getenv("FI_PROVIDER"); // NOLINT(concurrency-mt-unsafe): libfabric reads it too
}

/* Returns why the van cannot take an offer, or NULL. */
static const char *find_objection(const struct fabric_library *library,
                                  const struct fi_info *info) {
  if (info->ep_attr->max_msg_size < VAN_MAX_BODY)
    return "its transfers are limited to less than 1 MiB";
  if (info->addr_format == FI_ADDR_STR)
    return "it works only within a host, or has addresses that the van cannot exchange";
  /* It frees a half-received READ twice, as tcp does in that version. The remedy of tcp_sockets.h
   * does not fit, because all endpoints of this provider keep their sockets in one set. */
  if (library->version < FI_VERSION(1, 18) && fabric_provider_is(info, "net"))
    return "before libfabric 1.18, a frozen peer can make it corrupt memory; set FI_PROVIDER=tcp";
  if (fabric_rxm_may_crash(info))
    return "it can crash the process when a connection closes, unless FI_OFI_RXM_USE_SRX=1 is set";
  /* This layer is listed for the same devices, and is far slower. */
  if (strstr(info->fabric_attr->prov_name, ";ofi_rxd"))
    return "the layer ofi_rxd emulates reliable transfers in software";
  if (!fabric_provider_is(info, "efa"))
    return !provider_variable() && efa_is_present("")
               ? "this host has an EFA device, and FI_PROVIDER does not ask for another provider"
               : NULL;
  if (strcmp(info->fabric_attr->name, "efa-direct") == 0)
    return "the fabric efa-direct cannot emulate RDMA READ, or wait for a busy receiver";
  if (!fabric_efa_allows_fork(library))
    return "libfabric would abort this process at its next fork. Set FI_EFA_FORK_SAFE=1, or use "
           "Linux 5.13 and rdma-core 35 or later";
  return NULL;
}

/* Writes the address at which the peers reach this node. */
static void find_own_host(const struct hosts *hosts, char host[HOST_CAPACITY]) {
  bool is_unknown = hosts->follows_scheduler && net_is_loopback(hosts->advertised);
  if (!is_unknown || !net_main_address(host))
    snprintf(host, HOST_CAPACITY, "%s",
             net_is_local(hosts->advertised) ? hosts->advertised : hosts->listening);
}

/* Ranks an offer by its IP address, if it has one. Higher is better. */
static int rank_address(const struct fi_info *info, const char *own) {
  char host[HOST_CAPACITY];
  bool has_ip =
      info->src_addr && (info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
                         info->addr_format == FI_SOCKADDR_IN6);
  if (!has_ip || net_split(info->src_addr, host) < 0)
    return 0;
  if (strcmp(host, own) == 0)
    return 4;
  if (net_is_loopback(host) || net_is_link_local(host))
    return 1;
  return net_family(host) == net_family(own) ? 3 : 2;
}

static bool same_provider(const struct fi_info *a, const struct fi_info *b) {
  return strcmp(a->fabric_attr->prov_name, b->fabric_attr->prov_name) == 0;
}

static bool same_device(const struct fi_info *a, const struct fi_info *b) {
  return same_provider(a, b) && strcmp(a->domain_attr->name, b->domain_attr->name) == 0;
}

/* libfabric lists its fastest provider first. */
static struct fi_info *find_best(const struct fabric_provider *provider,
                                 const struct van_config *config) {
  char own[HOST_CAPACITY];
  find_own_host(config->hosts, own);
  struct fi_info *best = NULL;
  for (struct fi_info *info = provider->offers; info; info = info->next)
    if (!find_objection(&provider->library, info) &&
        (!best || (same_provider(info, best) && rank_address(info, own) > rank_address(best, own))))
      best = info;
  return best;
}

/* EFA names a domain after its device, with the suffix "-rdm". */
static void name_efa_device(const struct fi_info *info, char device[64]) {
  const char *name = info->domain_attr->name, *suffix = strrchr(name, '-');
  snprintf(device, 64, "%.*s", suffix ? (int)(suffix - name) : 63, name);
}

/* Takes the EFA device that is nearest to the node, and spreads a host's ranks over equally near
 * ones. Every device reaches every peer's, so the van needs no rails of its own. */
static pslite_status choose_efa_device(struct fabric_provider *provider,
                                       const struct van_config *config, struct error *error) {
  struct van_rail found[MAX_EFA_DEVICES] = {0}, ranked[VAN_MAX_RAILS];
  struct fi_info *offers[MAX_EFA_DEVICES];
  size_t count = 0;
  for (struct fi_info *info = provider->info; info && count < MAX_EFA_DEVICES; info = info->next) {
    if (same_provider(info, provider->info) && !find_objection(&provider->library, info)) {
      name_efa_device(info, found[count].device);
      offers[count++] = info;
    }
  }
  /* DMLC_INTERFACE names network interfaces, and an EFA device has none. */
  struct settings settings = *config->settings;
  struct van_config unnamed = *config;
  settings.interfaces.count = 0;
  explicit_bzero(settings.token, sizeof settings.token);
  unnamed.settings = &settings;
  unnamed.observer = NULL;
  unsigned ranked_count = 0;
  pslite_status status = ranking_choose(&unnamed, found, count, ranked, &ranked_count, error);
  for (size_t i = 0; i < count && ranked_count; i++)
    if (strcmp(found[i].device, ranked[0].device) == 0)
      provider->info = offers[i];
  name_efa_device(provider->info, provider->device);
  return status;
}

/* Takes the same device's offer with FI_HMEM, if it has one. The other providers would reach GPU
 * memory by calling the GPU's driver, and the transport's own staging does that better. */
static void add_gpu_memory(struct fabric_provider *provider) {
  const struct fi_info *chosen = provider->info;
  struct fi_info *offers = NULL;
  if (!fabric_provider_has_rdma_device(chosen) ||
      list_offers(&provider->library, FI_HMEM, &offers) != 0)
    return;
  for (struct fi_info *info = offers; info; info = info->next) {
    if (same_device(info, chosen) && !find_objection(&provider->library, info) &&
        info->src_addrlen == chosen->src_addrlen &&
        (!info->src_addr || memcmp(info->src_addr, chosen->src_addr, info->src_addrlen) == 0)) {
      provider->library.freeinfo(provider->offers);
      provider->offers = offers;
      provider->info = info;
      return;
    }
  }
  provider->library.freeinfo(offers);
}

static pslite_status explain_no_choice(const struct fabric_provider *provider,
                                       struct error *error) {
  const struct fi_info *shown = provider->offers;
  for (const struct fi_info *info = shown; info; info = info->next)
    if (fabric_provider_is(info, "efa") && strcmp(info->fabric_attr->name, "efa") == 0)
      shown = info;
  if (!provider_variable() && efa_is_present("") && !(shown && fabric_provider_is(shown, "efa")))
    return FAIL(error, PSLITE_SYSTEM,
                "this host has an EFA device, but libfabric does not offer it.\n  Check `fi_info "
                "-p efa`, and pass /dev/infiniband into a container. FI_LOG_LEVEL=warn shows the "
                "cause.");
  if (shown)
    return FAIL(error, PSLITE_SYSTEM, "the fabric van can't use the provider %s: %s.",
                shown->fabric_attr->prov_name, find_objection(&provider->library, shown));
  return FAIL(error, PSLITE_SYSTEM,
              "libfabric has no provider with reliable datagrams and RDMA READ%s%s.\n"
              "  `fi_info -t FI_EP_RDM -c FI_RMA` lists the providers of this host.",
              provider_variable() ? " for FI_PROVIDER=" : "",
              provider_variable() ? text_quote(provider_variable()).text : "");
}

static pslite_status choose(struct fabric_provider *provider, const struct van_config *config,
                            struct error *error) {
  if (!fabric_is_wanted(config->settings))
    return FAIL(
        error, PSLITE_UNAVAILABLE,
        "this host has no EFA device. To use another provider of libfabric, set PSLITE_VAN=fabric");
  pslite_status status = fabric_library_load(&provider->library, error);
  if (status == PSLITE_OK)
    status = fabric_check_environment(&provider->library, error);
  if (status != PSLITE_OK)
    return status;
  int result = list_offers(&provider->library, 0, &provider->offers);
  if (result && result != -FI_ENODATA)
    return FAIL(error, PSLITE_SYSTEM, "fi_getinfo failed: %s",
                fabric_error_text(&provider->library, result).text);
  provider->info = find_best(provider, config);
  if (!provider->info)
    return explain_no_choice(provider, error);
  if (fabric_provider_is(provider->info, "efa"))
    return choose_efa_device(provider, config, error);
  snprintf(provider->device, sizeof provider->device, "%s", provider->info->domain_attr->name);
  return PSLITE_OK;
}

pslite_status fabric_provider_choose(struct fabric_provider *provider,
                                     const struct van_config *config, struct error *error) {
  pslite_status status = choose(provider, config, error);
  if (status == PSLITE_OK)
    add_gpu_memory(provider);
  return status;
}

void fabric_provider_release(struct fabric_provider *provider) {
  if (provider->offers)
    provider->library.freeinfo(provider->offers);
}

/* ---- The survey ---- */

/* Each device is listed once, and an unfit provider only if no layer above it is listed. */
static void note(struct fabric_survey *survey, const struct fi_info *info, const char *domain,
                 const char *objection) {
  struct fabric_offer offer = {.objection = objection};
  snprintf(offer.provider, sizeof offer.provider, "%s", info->fabric_attr->prov_name);
  snprintf(offer.domain, sizeof offer.domain, "%s", domain);
  size_t compared = domain[0] ? sizeof offer.provider : strlen(offer.provider);
  for (unsigned i = 0; i < survey->count; i++)
    if (strncmp(survey->offers[i].provider, offer.provider, compared) == 0 &&
        (!domain[0] || strcmp(survey->offers[i].domain, offer.domain) == 0))
      return;
  if (survey->count < FABRIC_MAX_OFFERS)
    survey->offers[survey->count++] = offer;
}

static const char *explain_passing(const struct fabric_provider *provider,
                                   const struct fi_info *info) {
  const char *objection = find_objection(&provider->library, info);
  if (objection)
    return objection;
  if (!provider->info || !same_provider(info, provider->info))
    return "libfabric lists it later; FI_PROVIDER selects it";
  return fabric_provider_is(info, "efa")
             ? "it is farther from the node's GPU or memory, or is left to the host's other ranks"
             : "its address suits this node less";
}

pslite_status fabric_survey(const struct van_config *config, struct fabric_survey *survey,
                            struct error *error) {
  struct fabric_provider provider = {0};
  const struct fabric_library *library = &provider.library;
  pslite_status status = choose(&provider, config, error);
  if (library->version)
    snprintf(survey->version, sizeof survey->version, "%u.%u", FI_MAJOR(library->version),
             FI_MINOR(library->version));
  if (provider.info)
    note(survey, provider.info, provider.info->domain_attr->name, NULL);
  for (const struct fi_info *info = provider.offers; info; info = info->next)
    if (strcmp(info->fabric_attr->name, "efa-direct") != 0)
      note(survey, info, info->domain_attr->name, explain_passing(&provider, info));
  struct fi_info *all = NULL;
  if (provider.offers && call_getinfo(library, NULL, &all) == 0) {
    for (const struct fi_info *info = all; info; info = info->next)
      note(survey, info, "", "it has no reliable datagrams with RDMA READ");
    library->freeinfo(all);
  }
  fabric_provider_release(&provider);
  return status;
}
