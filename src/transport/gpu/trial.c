#include "transport/gpu/trial.h"

#include "base/text.h"
#include "van/addresses.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define CONNECT_TIME (10 * SECOND)
#define TRANSFER_TIME (2 * SECOND)

#define BLOCKED_FIX                                                                                \
  "PCIe ACS or the IOMMU is likely to block traffic between the GPU and the adapter: turn ACS "    \
  "off, or boot with iommu=pt. PSLITE_GPU_DIRECT=off skips this trial"

struct trial {
  struct van_endpoint *endpoint;
  struct van_link *sender, *receiver;
  struct span from, to;
  bool is_connected, has_landed;
  unsigned stopping_links;
  struct failure failure;
};

static void *on_accepted(void *context, struct van_link *link, const char *from) {
  (void)from;
  struct trial *trial = context;
  if (trial->receiver)
    return NULL;
  trial->receiver = link;
  return trial;
}

static void on_connected(void *owner) {
  ((struct trial *)owner)->is_connected = true;
}

static void on_failed(void *owner, const char *reason, bool absent) {
  (void)absent;
  failure_record(&((struct trial *)owner)->failure, PSLITE_UNAVAILABLE, reason);
}

static void on_frame(void *owner, const struct van_frame *frame, const void *body, bool in_place) {
  (void)frame;
  (void)body;
  (void)in_place;
  on_failed(owner, "another frame came first", false);
}

static bool on_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                     struct van_landing *landing) {
  struct trial *trial = owner;
  *landing = (struct van_landing){trial->to, NULL};
  return frame->body_size == trial->to.size && !offset && !ahead;
}

static void on_landed(void *owner, const struct van_landing *landing) {
  (void)landing;
  ((struct trial *)owner)->has_landed = true;
}

static void on_stopped(void *owner) {
  ((struct trial *)owner)->stopping_links--;
}

static void on_closed(void *owner) {
  (void)owner;
}

static const struct van_sink sink = {.accepted = on_accepted,
                                     .connected = on_connected,
                                     .failed = on_failed,
                                     .frame = on_frame,
                                     .place = on_place,
                                     .landed = on_landed,
                                     .stopped = on_stopped,
                                     .closed = on_closed};

static void sleep_briefly(struct van_endpoint *endpoint) {
  if (endpoint->fd < 0 || endpoint->ops->arm(endpoint))
    poll(&(struct pollfd){.fd = endpoint->fd, .events = POLLIN}, 1, endpoint->fd < 0 ? 1 : 10);
}

static pslite_status await(struct trial *trial, const bool *done, int64_t time,
                           struct error *error) {
  struct van_endpoint *endpoint = trial->endpoint;
  for (int64_t deadline = clock_now() + time; !*done && trial->failure.status == PSLITE_OK;) {
    bool is_late = clock_now() >= deadline;
    if (endpoint->ops->poll(endpoint, true) && !is_late)
      continue;
    if (is_late && !*done)
      return FAIL(error, PSLITE_TIMED_OUT, "it did not end within %s", duration_text(time).text);
    if (!*done)
      sleep_briefly(endpoint);
  }
  return failure_report(&trial->failure, error);
}

static pslite_status send_body(struct trial *trial, struct error *error) {
  const struct van_ops *ops = trial->endpoint->ops;
  void *head = ops->reserve(trial->sender, sizeof(uint64_t));
  if (!head)
    return FAIL(error, PSLITE_UNAVAILABLE, "a new link had no room for it");
  memset(head, 0, sizeof(uint64_t));
  ops->send(trial->sender, sizeof(uint64_t), &trial->from);
  ops->flush(trial->sender);
  return await(trial, &trial->has_landed, TRANSFER_TIME, error);
}

/* Takes the first van that registers memory and opens. */
static pslite_status open_endpoint(struct vans *vans, struct trial *trial,
                                   struct van_endpoint **endpoint, struct error *error) {
  struct van_endpoint_config config = {
      .sink = &sink, .context = trial, .listens = true, .link_count = 2};
  pslite_status status = FAIL(error, PSLITE_UNAVAILABLE, "no van registers memory");
  for (unsigned van = 0; van < vans_count(vans); van++) {
    struct error cause;
    if (!(vans_ops(vans, van)->reach & REGION_PINNED))
      continue;
    pslite_status result = vans_open_endpoint(vans, van, NULL, &config, endpoint, &cause);
    if (result == PSLITE_OK)
      return result;
    if (status == PSLITE_UNAVAILABLE)
      status = FAIL(error, result, "%s", cause.text);
  }
  return status;
}

static pslite_status open_link(struct vans *vans, struct trial *trial, struct error *error) {
  struct van_endpoint *endpoint = NULL;
  pslite_status status = open_endpoint(vans, trial, &endpoint, error);
  if (status != PSLITE_OK)
    return status;
  trial->endpoint = endpoint;
  struct van_address address;
  if (!van_address_parse(endpoint->ops, endpoint->address, NULL, &address))
    return FAIL(error, PSLITE_UNAVAILABLE, "it cannot read its own address, %s", endpoint->address);
  struct van_link *sender = NULL;
  status = endpoint->ops->connect(endpoint, &address, trial, &sender, error);
  if (status != PSLITE_OK)
    return status;
  trial->sender = sender;
  return await(trial, &trial->is_connected, CONNECT_TIME, error);
}

static void close_link(struct trial *trial) {
  const struct van_ops *ops = trial->endpoint->ops;
  struct van_link *links[] = {trial->receiver, trial->sender};
  for (size_t i = 0; i < COUNT_OF(links); i++)
    trial->stopping_links += links[i] && !ops->stop(links[i]);
  while (trial->stopping_links)
    if (!ops->poll(trial->endpoint, true))
      sleep_briefly(trial->endpoint);
  for (size_t i = 0; i < COUNT_OF(links); i++)
    if (links[i])
      ops->close(links[i]);
  ops->close_endpoint(trial->endpoint);
}

static pslite_status carry(struct vans *vans, struct span scratch, struct error *error) {
  size_t half = scratch.size / 2;
  struct trial trial = {.from = {scratch.address, half, scratch.region},
                        .to = {scratch.address + half, half, scratch.region}};
  pslite_status status = open_link(vans, &trial, error);
  if (status != PSLITE_OK)
    error_set(error, "the adapter could not link to itself for a trial: %s", error->text);
  else if ((status = send_body(&trial, error)) != PSLITE_OK)
    error_set(error, "a trial transfer failed: %s. " BLOCKED_FIX, error->text);
  if (trial.endpoint)
    close_link(&trial);
  failure_clear(&trial.failure);
  return status;
}

pslite_status gpu_trial_run(void *vans, int device, struct span scratch, struct error *error) {
  size_t half = scratch.size / 2;
  unsigned char *bytes = calloc(1, scratch.size);
  if (!bytes)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a trial transfer");
  for (size_t i = 0; i < half; i++)
    bytes[i] = (unsigned char)(1 + i % 251);
  pslite_status status =
      device_copy(device, DEVICE_FROM_HOST, scratch.address, bytes, scratch.size, error);
  if (status == PSLITE_OK)
    status = carry(vans, scratch, error);
  if (status == PSLITE_OK)
    status = device_flush_direct(device, error);
  if (status == PSLITE_OK)
    status = device_copy(device, DEVICE_TO_HOST, bytes + half, scratch.address + half, half, error);
  if (status == PSLITE_OK && memcmp(bytes, bytes + half, half) != 0)
    status =
        FAIL(error, PSLITE_UNAVAILABLE, "a trial transfer delivered wrong bytes. " BLOCKED_FIX);
  free(bytes);
  return status;
}
