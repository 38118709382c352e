/* The shm van links the processes of one user on one host. Heads travel through a pair of rings
 * in a memfd, and the receiver reads bodies in place from the sender's own memfds. A unix socket
 * carries the descriptors, the wake-ups and the hang-up. shm.h lists the van's files. */
#include "van/shm/shm.h"

#include "van/shm/close.h"
#include "van/shm/dial.h"
#include "van/shm/endpoint.h"
#include "van/shm/handshake.h"
#include "van/shm/lending.h"
#include "van/shm/link.h"
#include "van/shm/send.h"
#include "van/shm/views.h"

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
  return shm_endpoint_open(van->ops, &CONTAINER_OF(van, struct shm_van, base)->config, config,
                           endpoint, error);
}

static void close_van(struct van *van) {
  free(CONTAINER_OF(van, struct shm_van, base));
}

const struct van_ops shm_van = {
    .name = "shm",
    .reach = REGION_SHARED,
    .same_host_only = true,
    .accepts_in_poll = true,
    .lends_bodies = true,
    .descriptors = 2, /* the socket, and a memfd for as long as it takes to pass or map it */
    .parse_address = shm_parse_address,
    .open = open_van,
    .open_endpoint = open_endpoint,
    .close_endpoint = shm_endpoint_close,
    .close_van = close_van,
    .connect = shm_dial_start,
    .reserve = shm_send_reserve,
    .send = shm_send_frame,
    .flush = shm_send_flush,
    .can_send_from = shm_lending_offer,
    .intact = shm_link_intact,
    .peer_is_reading = shm_link_peer_is_reading,
    .pin_body = shm_views_pin,
    .poll = shm_endpoint_poll,
    .arm = shm_endpoint_arm,
    .stop = shm_link_stop,
    .close = shm_close_link,
};
