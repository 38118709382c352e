/* The operations of the joined van. Each one passes a plain link on to its rail's van. */
#include "van/rails/join.h"

#include "van/rails/rails.h"

#include <stdlib.h>

static struct rails_link *link_of(struct rails_handle *handle) {
  return CONTAINER_OF(handle, struct rails_link, handle);
}

static void *reserve(struct van_link *base, size_t head_size) {
  struct rails_handle *handle = rails_handle_of(base);
  return handle->plain ? handle->inner->reserve(handle->plain, head_size)
                       : rails_reserve(link_of(handle), head_size);
}

static void send_frame(struct van_link *base, size_t head_size, const struct span *body) {
  struct rails_handle *handle = rails_handle_of(base);
  if (handle->plain)
    handle->inner->send(handle->plain, head_size, body);
  else
    rails_send(link_of(handle), head_size, body);
}

static void flush(struct van_link *base) {
  struct rails_handle *handle = rails_handle_of(base);
  if (handle->plain)
    handle->inner->flush(handle->plain);
  else
    rails_transmit(link_of(handle));
}

/* Lists the links of the rails' vans that carry a link now, and returns their number. */
static unsigned list_carriers(struct rails_handle *handle, struct van_link **carriers) {
  unsigned count = 0;
  if (handle->plain)
    carriers[count++] = handle->plain;
  for (unsigned i = 0; !handle->plain && i < VAN_MAX_RAILS; i++)
    if (rails_joined_path(link_of(handle), i))
      carriers[count++] = link_of(handle)->slots[i].path->inner;
  return count;
}

static bool can_send_from(struct van_link *base, struct region *region) {
  struct rails_handle *handle = rails_handle_of(base);
  struct van_link *carriers[VAN_MAX_RAILS];
  for (unsigned i = list_carriers(handle, carriers); i-- > 0;)
    if (!handle->inner->can_send_from(carriers[i], region))
      return false;
  return true;
}

static int64_t round_trip(struct van_link *base) {
  struct rails_handle *handle = rails_handle_of(base);
  struct van_link *carriers[VAN_MAX_RAILS];
  return list_carriers(handle, carriers) ? handle->inner->round_trip(carriers[0]) : 0;
}

static size_t widen(struct van_link *base, size_t size) {
  struct rails_handle *handle = rails_handle_of(base);
  struct van_link *carriers[VAN_MAX_RAILS];
  size_t allowed = size;
  for (unsigned i = list_carriers(handle, carriers); i-- > 0;)
    allowed = min_size(allowed, handle->inner->widen(carriers[i], size));
  if (!handle->plain)
    link_of(handle)->widened = size;
  return allowed;
}

static bool stop(struct van_link *base) {
  struct rails_handle *handle = rails_handle_of(base);
  if (handle->plain)
    return handle->inner->stop(handle->plain);
  struct rails_link *link = link_of(handle);
  rails_link_advance(link, JOINED_STOPPING);
  rails_withdraw_reports(link);
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
    if (link->slots[i].path)
      rails_path_end(link->slots[i].path, "");
  rails_clear_ended(link->endpoint);
  return !link->unfenced && rails_link_advance(link, JOINED_STOPPED);
}

static bool close_link(struct van_link *base) {
  struct rails_handle *handle = rails_handle_of(base);
  if (handle->plain) {
    struct rails_path *path = CONTAINER_OF(handle, struct rails_path, handle);
    path->rail->endpoint->has_released = true;
    return rails_path_close(path);
  }
  link_of(handle)->endpoint->has_released = true;
  rails_link_free(link_of(handle));
  return true;
}

static void close_van(struct van *base) {
  struct rails_van *van = CONTAINER_OF(base, struct rails_van, base);
  for (unsigned i = van->count; i-- > 0;)
    van->inner->close_van(van->adapters[i].van);
  free(van);
}

static struct van_ops join_ops(const struct van_ops *inner, unsigned count) {
  return (struct van_ops){.name = inner->name,
                          .reach = inner->reach,
                          .has_ports = inner->has_ports,
                          .accepts_in_poll = inner->accepts_in_poll,
                          .has_threads = inner->has_threads,
                          .descriptors = inner->descriptors * count,
                          .parse_address = inner->parse_address,
                          .open_endpoint = rails_open_endpoint,
                          .close_endpoint = rails_close_endpoint,
                          .close_van = close_van,
                          .connect = rails_connect,
                          .reserve = reserve,
                          .send = send_frame,
                          .flush = flush,
                          .can_send_from = inner->can_send_from ? can_send_from : NULL,
                          .round_trip = inner->round_trip ? round_trip : NULL,
                          .widen = inner->widen ? widen : NULL,
                          .poll = rails_poll,
                          .arm = rails_arm,
                          .stop = stop,
                          .close = close_link};
}

pslite_status rails_join(const struct van_config *config, const struct opened_rails *rails,
                         struct van **joined, struct error *error) {
  const struct van_ops *inner = rails->vans[0]->ops;
  struct rails_van *van = calloc(1, sizeof *van);
  if (!van) {
    for (unsigned i = rails->count; i-- > 0;)
      inner->close_van(rails->vans[i]);
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to join the rails of the %s van", inner->name);
  }
  van->base.ops = &van->ops;
  van->ops = join_ops(inner, rails->count);
  van->inner = inner;
  van->log = config->log;
  van->window = settings_window(config->settings);
  van->count = rails->count;
  for (unsigned i = 0; i < rails->count; i++) {
    van->adapters[i].van = rails->vans[i];
    van->adapters[i].rail = rails->rails[i];
  }
  *joined = &van->base;
  return PSLITE_OK;
}
