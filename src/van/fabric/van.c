/* The fabric van of one node: opening and closing it and its endpoints, and its table of
 * operations. fabric.h lists the van's files. */
#include "van/fabric/fabric.h"

#include "van/fabric/connection.h"
#include "van/fabric/fence.h"
#include "van/fabric/outbox.h"
#include "van/fabric/progress.h"
#include "van/fabric/slabs.h"
#include "van/sockets.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

extern const struct van_ops fabric_van;

static void free_endpoint(struct fabric_endpoint *endpoint) {
  /* This frees the port even while a forked child holds the socket. */
  if (endpoint->listener >= 0)
    (void)shutdown(endpoint->listener, SHUT_RDWR);
  int descriptors[] = {endpoint->listener, endpoint->timer, endpoint->events};
  for (size_t i = 0; i < COUNT_OF(descriptors); i++)
    if (descriptors[i] >= 0)
      close(descriptors[i]);
  hash_table_clear(&endpoint->links_by_token);
  free(endpoint);
}

static void close_endpoint(struct van_endpoint *base) {
  fabric_slabs_release(fabric_endpoint_of(base));
  free_endpoint(fabric_endpoint_of(base));
}

/* An event names its descriptor by the address of the field that holds it. */
static pslite_status watch(const struct fabric_endpoint *endpoint, int *descriptor,
                           struct error *error) {
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = descriptor};
  if (endpoint->events < 0 || *descriptor < 0 ||
      epoll_ctl(endpoint->events, EPOLL_CTL_ADD, *descriptor, &event) != 0)
    return FAIL_ERRNO(error, errno, "the fabric van cannot open the descriptors of an endpoint");
  return PSLITE_OK;
}

static pslite_status open_descriptors(struct fabric_endpoint *endpoint,
                                      const struct van_endpoint_config *config,
                                      struct error *error) {
  endpoint->events = epoll_create1(EPOLL_CLOEXEC);
  endpoint->timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
  pslite_status status = watch(endpoint, &endpoint->timer, error);
  if (status != PSLITE_OK || !config->listens)
    return status;
  status = sockets_listen(&endpoint->base, &endpoint->van->config, config->port,
                          &endpoint->listener, error);
  return status == PSLITE_OK ? watch(endpoint, &endpoint->listener, error) : status;
}

static pslite_status open_endpoint(struct van *base, const struct van_endpoint_config *config,
                                   struct van_endpoint **opened, struct error *error) {
  struct fabric_van *van = CONTAINER_OF(base, struct fabric_van, base);
  struct fabric_endpoint *endpoint = malloc(sizeof *endpoint);
  if (!endpoint)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for an endpoint of the fabric van");
  *endpoint =
      (struct fabric_endpoint){.base.ops = &fabric_van,
                               .van = van,
                               .domain = &van->domain,
                               .sink = config->sink,
                               .context = config->context,
                               .secret = config->secret ? config->secret : endpoint->own_secret,
                               .links_by_token = HASH_TABLE_OF(struct fabric_link *),
                               .listener = -1};
  randombytes_buf(endpoint->own_secret, sizeof endpoint->own_secret);
  list_init(&endpoint->links);
  list_init(&endpoint->active);
  pslite_status status = open_descriptors(endpoint, config, error);
  if (status != PSLITE_OK) {
    free_endpoint(endpoint);
    return status;
  }
  status = fabric_slabs_make(endpoint, config->link_count, error);
  if (status != PSLITE_OK) {
    close_endpoint(&endpoint->base);
    return status;
  }
  endpoint->base.fd = endpoint->queues.wait_fd >= 0 ? endpoint->events : -1;
  *opened = &endpoint->base;
  return PSLITE_OK;
}

static void close_van(struct van *base) {
  struct fabric_van *van = CONTAINER_OF(base, struct fabric_van, base);
  fabric_domain_close(&van->domain);
  free(van);
}

/* Before version 2.3, closing an EFA endpoint repeats its refused sends until they succeed. Only a
 * user who has named the van takes that risk. */
static pslite_status check_that_closing_ends(const struct fabric_van *van, struct error *error) {
  uint32_t version = van->domain.provider.library.version;
  if (version >= FI_VERSION(2, 3) || !fabric_provider_is(van->domain.provider.info, "efa"))
    return PSLITE_OK;
  error_set(error,
            "with libfabric %u.%u on EFA, a frozen peer can block this node until that peer "
            "continues or dies.\n  Install libfabric 2.3 or later",
            FI_MAJOR(version), FI_MINOR(version));
  if (!van->config.settings->vans.count)
    return FAIL(error, PSLITE_SYSTEM, "%s, or accept that risk with PSLITE_VAN=shm,fabric,tcp",
                error->text);
  log_write(van->config.log, PSLITE_LOG_WARNING, "%s.", error->text);
  return PSLITE_OK;
}

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  struct fabric_van *van = calloc(1, sizeof *van);
  if (!van)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the fabric van");
  van->base.ops = &fabric_van;
  van->config = *config;
  pslite_status status = fabric_domain_open(&van->domain, config, error);
  if (status == PSLITE_OK)
    status = check_that_closing_ends(van, error);
  if (status != PSLITE_OK) {
    close_van(&van->base);
    return status;
  }
  fabric_slabs_share_budget(van);
  memory_pin_existing(config->memory);
  uint32_t version = van->domain.provider.library.version;
  log_write(config->log, PSLITE_LOG_INFO, "the fabric van uses %s, with libfabric %u.%u",
            van->domain.name, FI_MAJOR(version), FI_MINOR(version));
  *opened = &van->base;
  return PSLITE_OK;
}

const struct van_ops fabric_van = {.name = "fabric",
                                   .reach = REGION_PINNED,
                                   .has_ports = true,
                                   .accepts_in_poll = true,
                                   .descriptors = 2,
                                   .parse_address = sockets_parse_address,
                                   .open = open_van,
                                   .open_endpoint = open_endpoint,
                                   .close_endpoint = close_endpoint,
                                   .close_van = close_van,
                                   .connect = fabric_connection_start,
                                   .reserve = fabric_outbox_reserve,
                                   .send = fabric_outbox_send,
                                   .flush = fabric_outbox_flush,
                                   .poll = fabric_progress_poll,
                                   .arm = fabric_progress_arm,
                                   .stop = fabric_fence_stop,
                                   .close = fabric_fence_close};
