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

#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>

extern const struct van_ops rdma_van;

static size_t find_window(const struct rdma_van *van) {
  size_t window = settings_window(van->settings);
  return van->settings->window
             ? window
             : rdma_plan_window(van->device.interfaces[0].bits_per_second, window);
}

static struct rdma_needs find_needs(const struct rdma_van *van, const struct van_config *config) {
  const struct ibv_device_attr *limits = &van->device.limits;
  return (struct rdma_needs){
      .room = memory_pin_room(config->memory),
      .pool_size = config->settings->pool_size,
      .window = find_window(van),
      .endpoint_count = max_size(config->endpoint_count, 1),
      .link_count = config->link_count,
      .rail_count = max_size(config->rail_count, 1),
      .page_size = (size_t)sysconf(_SC_PAGESIZE),
      .shares_receives = van->device.shares_receives,
      .costs = van->device.provider.costs,
      .max_region = limits->max_mr_size,
      .max_work = (size_t)limits->max_qp_wr,
      .max_receives =
          (size_t)(van->device.shares_receives ? limits->max_srq_wr : limits->max_qp_wr),
      .max_completions = (size_t)limits->max_cqe};
}

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "could not initialise libsodium");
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
  /* A random start spreads the processes of a host over the device's interrupts too. */
  atomic_init(&van->next_vector, randombytes_random());
  pthread_mutex_init(&van->lock, NULL);
  rdma_budget_account(van, 0, 0);
  log_write(van->log, PSLITE_LOG_INFO, "RDMA uses %s port %u%s", van->device.name,
            van->device.interfaces[0].port,
            van->device.shares_receives ? "" : ", with a receive queue for each link");
  if (van->device.hides_from_children)
    log_write(van->log, PSLITE_LOG_INFO,
              "forked children will lack the memory that RDMA has pinned. Linux 5.12 lifts that.");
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
