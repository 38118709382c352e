/* The shm van: links between one user's processes on one host. Heads travel through a pair of rings
 * in a memfd, and bodies are read in place from the sender's own memfds. A unix socket carries the
 * descriptors, the doorbells and the hang-up. See wire.h for the formats and link.h for the parts.
 */
#include "van/shm/link.h"

#include <errno.h>
#include <stdlib.h>

struct shm_van {
  struct van base;
  struct van_config config;
};

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  struct shm_van *van = malloc(sizeof *van);
  if (!van)
    return FAIL_ERRNO(error, ENOMEM, "cannot open the shm van");
  *van = (struct shm_van){.base.ops = &shm_van, .config = *config};
  van->config.first_peer = NULL;
  *opened = &van->base;
  return PSLITE_OK;
}

static pslite_status open_endpoint(struct van *van, const struct van_endpoint_config *config,
                                   struct van_endpoint **endpoint, struct error *error) {
  return shm_endpoint_open(&CONTAINER_OF(van, struct shm_van, base)->config, config, endpoint,
                           error);
}

static void close_van(struct van *van) {
  free(CONTAINER_OF(van, struct shm_van, base));
}

const struct van_ops shm_van = {
    .name = "shm",
    .reach = REGION_SHARED,
    .same_host_only = true,
    .accepts_in_poll = true,
    .lends = true,
    .descriptors = 2, /* the socket, and a memfd for as long as it takes to pass or map it */
    .parse_address = shm_parse_address,
    .open = open_van,
    .open_endpoint = open_endpoint,
    .close_endpoint = shm_endpoint_close,
    .close_van = close_van,
    .connect = shm_connect,
    .reserve = shm_ring_reserve,
    .send = shm_ring_send,
    .flush = shm_ring_flush,
    .can_send_from = shm_slots_offer,
    .intact = shm_link_intact,
    .peer_is_reading = shm_link_peer_is_reading,
    .pin_body = shm_views_pin,
    .poll = shm_endpoint_poll,
    .arm = shm_endpoint_arm,
    .stop = shm_link_stop,
    .close = shm_link_close,
};
