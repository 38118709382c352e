/* The RDMA van of one node: opening and closing it, and its table of operations. rdma.h lists
 * the van's files. */
#include "van/verbs/rdma.h"

#include "van/sockets.h"
#include "van/verbs/budget.h"
#include "van/verbs/connection.h"
#include "van/verbs/endpoint.h"
#include "van/verbs/outbox.h"
#include "van/verbs/pair.h"
#include "van/verbs/progress.h"

#include <stdlib.h>
#include <unistd.h>

extern const struct van_ops rdma_van;

static struct rdma_needs find_needs(const struct rdma_van *van, const struct van_config *config) {
  const struct ibv_device_attr *limits = &van->device.limits;
  return (struct rdma_needs){.room = memory_pin_room(config->memory),
                             .pool_size = config->settings->pool_size,
                             .window = settings_window(config->settings),
                             .endpoint_count = max_size(config->endpoint_count, 1),
                             .link_count = config->link_count,
                             .rail_count = max_size(config->rail_count, 1),
                             .page_size = (size_t)sysconf(_SC_PAGESIZE),
                             .max_region = limits->max_mr_size,
                             .max_work = (size_t)limits->max_qp_wr,
                             .max_receives = (size_t)limits->max_srq_wr,
                             .max_completions = (size_t)limits->max_cqe};
}

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  struct rdma_van *van = calloc(1, sizeof *van);
  if (!van)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the RDMA van");
  pslite_status status = rdma_device_open(&van->device, config, error);
  if (status != PSLITE_OK) {
    rdma_device_close(&van->device);
    free(van);
    return status;
  }
  van->base.ops = &rdma_van;
  van->settings = config->settings;
  van->log = config->log;
  van->memory = config->memory;
  van->needs = find_needs(van, config);
  van->budget = rdma_plan_budget(&van->needs);
  pthread_mutex_init(&van->lock, NULL);
  rdma_budget_account(van, 0, 0);
  log_write(van->log, PSLITE_LOG_INFO, "RDMA uses %s port %u", van->device.name,
            van->device.interfaces[0].port);
  *opened = &van->base;
  return PSLITE_OK;
}

static void close_van(struct van *base) {
  struct rdma_van *van = CONTAINER_OF(base, struct rdma_van, base);
  memory_detach(van->memory, van->device.memory_domain);
  rdma_device_close(&van->device);
  pthread_mutex_destroy(&van->lock);
  free(van);
}

const struct van_ops rdma_van = {.name = "rdma",
                                 .reach = REGION_PINNED,
                                 .accepts_in_poll = true,
                                 .parse_address = sockets_parse_address,
                                 .find_rails = rdma_find_rails,
                                 .open = open_van,
                                 .open_endpoint = rdma_endpoint_open,
                                 .close_endpoint = rdma_endpoint_close,
                                 .close_van = close_van,
                                 .connect = rdma_connection_start,
                                 .reserve = rdma_outbox_reserve,
                                 .send = rdma_outbox_send,
                                 .flush = rdma_outbox_flush,
                                 .poll = rdma_progress_poll,
                                 .arm = rdma_progress_arm,
                                 .stop = rdma_stop_link,
                                 .close = rdma_close_link};
