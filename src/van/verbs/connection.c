#include "van/verbs/connection.h"

#include "base/text.h"
#include "van/verbs/completions.h"
#include "van/verbs/ece.h"
#include "van/verbs/events.h"
#include "van/verbs/hello.h"
#include "van/verbs/link.h"
#include "van/verbs/pair.h"
#include "van/verbs/receive_queue.h"

#include <errno.h>
#include <string.h>

#define RESOLVE_MILLISECONDS 5000
#define LISTEN_BACKLOG 1024
#define SPARE_ACCEPTS 64 /* unconfirmed links allowed beyond those expected */
#define EVENTS_AT_ONCE 32
#define MOST_RETRIES 7 /* as rnr_retry, this value means no limit */
#define RNR_TIMER 6    /* a SEND that finds no slot waits 0.08 ms, not the default 655 ms */
#define NO_LISTENER 8  /* a reject's status on InfiniBand and RoCE */

/* A copy of a librdmacm event, which stays valid after the event is acknowledged. */
struct connection_event {
  enum rdma_cm_event_type type;
  int status;
  struct rdma_cm_id *id;
  uint8_t responder_resources;
  uint8_t initiator_depth;
  union {
    struct rdma_hello hello;
    struct rdma_refusal refusal;
  } data; /* padded with zeros */
};

static pslite_status make_id(struct rdma_endpoint *endpoint, struct rdma_link *link,
                             struct rdma_cm_id **made, struct error *error) {
  struct rdma_cm_id *id = NULL;
  if (endpoint->cm->create_id(endpoint->connection_channel, &id, link, RDMA_PS_TCP))
    return FAIL_ERRNO(error, errno, "rdma_create_id failed");
  *made = id;
  int traffic_class = endpoint->van->settings->rdma_traffic_class;
  uint8_t value = (uint8_t)traffic_class;
  if (traffic_class >= 0 &&
      endpoint->cm->set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &value, sizeof value))
    return FAIL_ERRNO(error, errno, "rdma_set_option refused PSLITE_RDMA_TRAFFIC_CLASS=%d",
                      traffic_class);
  return PSLITE_OK;
}

/* Returns 0 or an errno. */
static int bind_port(const struct rdma_endpoint *endpoint, struct rdma_cm_id *id,
                     union ip_address *address, int port) {
  if (address->any.sa_family == AF_INET)
    address->v4.sin_port = htons((uint16_t)port);
  else
    address->v6.sin6_port = htons((uint16_t)port);
  return endpoint->cm->bind_addr(id, &address->any) ? errno : 0;
}

static pslite_status listen_on(struct rdma_endpoint *endpoint, unsigned index, int port,
                               struct error *error) {
  union ip_address address = endpoint->van->device.interfaces[index].address;
  pslite_status status = make_id(endpoint, NULL, &endpoint->listeners[index], error);
  if (status != PSLITE_OK)
    return status;
  struct rdma_cm_id *id = endpoint->listeners[index];
  int number = bind_port(endpoint, id, &address, port);
  if (number == EADDRINUSE && endpoint->van->settings->port_may_move)
    number = bind_port(endpoint, id, &address, 0);
  if (number)
    return FAIL(error, PSLITE_SYSTEM, "can't listen for RDMA at %s: rdma_bind_addr: %s%s",
                net_format(&address.any).text, errno_text(number).text,
                number == EADDRINUSE ? ".\n  Choose another PSLITE_PORT, or leave it out." : "");
  if (endpoint->cm->listen(id, LISTEN_BACKLOG)) {
    number = errno;
    return FAIL_ERRNO(error, number, "can't listen for RDMA at %s: rdma_listen",
                      net_format(&address.any).text);
  }
  text_append(endpoint->base.address, sizeof endpoint->base.address, "%s%s", index ? "," : "",
              net_format(rdma_get_local_addr(id)).text);
  return PSLITE_OK;
}

pslite_status rdma_connection_listen(struct rdma_endpoint *endpoint, int port,
                                     struct error *error) {
  pslite_status status = PSLITE_OK;
  for (unsigned i = 0; status == PSLITE_OK && i < endpoint->van->device.interface_count; i++)
    status = listen_on(endpoint, i, port, error);
  return status;
}

pslite_status rdma_connection_start(struct van_endpoint *base, const struct van_address *address,
                                    void *owner, struct van_link **started, struct error *error) {
  struct rdma_endpoint *endpoint = rdma_endpoint_of(base);
  if (endpoint->failure.status != PSLITE_OK)
    return failure_report(&endpoint->failure, error);
  union ip_address from;
  union ip_address to;
  pslite_status status = rdma_interfaces_route(&endpoint->van->device, address, &from, &to, error);
  if (status != PSLITE_OK)
    return status;
  struct rdma_link *link = rdma_link_create(endpoint, &to.any, error);
  if (!link)
    return PSLITE_NO_MEMORY;
  link->owner = owner;
  status = make_id(endpoint, link, &link->id, error);
  if (status == PSLITE_OK &&
      endpoint->cm->resolve_addr(link->id, &from.any, &to.any, RESOLVE_MILLISECONDS))
    status = FAIL_ERRNO(error, errno, "rdma_resolve_addr failed for %s on %s", link->peer.text,
                        endpoint->van->device.name);
  if (status == PSLITE_OK)
    *started = &link->base;
  else
    rdma_discard_link(link);
  return status;
}

/* `reads` is how many READs may be outstanding in the direction that `state` sets; 0: as the
 * connection manager has agreed. */
static pslite_status move_pair(struct rdma_link *link, enum ibv_qp_state state, uint8_t reads,
                               struct error *error) {
  const struct rdma_van *van = link->endpoint->van;
  struct ibv_qp_attr attributes = {.qp_state = state};
  int mask = 0;
  if (link->endpoint->cm->init_qp_attr(link->id, &attributes, &mask))
    return FAIL_ERRNO(error, errno, "rdma_init_qp_attr failed");
  if (!van->device.iwarp) {
    /* See allow_reads in outbox.c. */
    attributes.qp_access_flags = 0;
    attributes.min_rnr_timer = RNR_TIMER;
    attributes.rnr_retry = MOST_RETRIES;
    if (van->settings->rdma_ack_timeout >= 0)
      attributes.timeout = (uint8_t)van->settings->rdma_ack_timeout;
    if (van->settings->rdma_traffic_class >= 0)
      attributes.ah_attr.grh.traffic_class = (uint8_t)van->settings->rdma_traffic_class;
  }
  if (reads)
    attributes.max_dest_rd_atomic = attributes.max_rd_atomic = reads;
  int number = link->endpoint->verbs->modify_qp(link->pair, &attributes, mask);
  return number ? FAIL_ERRNO(error, number, "ibv_modify_qp failed") : PSLITE_OK;
}

static pslite_status start_pair(struct rdma_link *link, uint8_t responses, uint8_t requests,
                                struct error *error) {
  pslite_status status = rdma_ece_adopt(link, error);
  if (status == PSLITE_OK)
    status = move_pair(link, IBV_QPS_INIT, 0, error);
  if (status == PSLITE_OK)
    status = move_pair(link, IBV_QPS_RTR, responses, error);
  if (status == PSLITE_OK)
    status = move_pair(link, IBV_QPS_RTS, requests, error);
  return status;
}

/* The last step before a connect or an accept. */
static pslite_status prepare_for_peer(struct rdma_link *link, struct error *error) {
  pslite_status status = rdma_receive_queue_fill(link, error);
  return status == PSLITE_OK ? rdma_ece_offer(link, error) : status;
}

static struct rdma_conn_param make_offer(struct rdma_link *link, struct rdma_hello *hello) {
  const struct rdma_device *device = &link->endpoint->van->device;
  *hello = rdma_hello_write(link);
  return (struct rdma_conn_param){
      .private_data = hello,
      .private_data_len = sizeof *hello,
      .responder_resources = (uint8_t)min_size((size_t)device->limits.max_qp_rd_atom, MAX_READS),
      .initiator_depth = (uint8_t)min_size((size_t)device->limits.max_qp_init_rd_atom, MAX_READS),
      .retry_count = MOST_RETRIES,
      .rnr_retry_count = MOST_RETRIES,
      .srq = device->shares_receives,
      .qp_num = link->pair->qp_num};
}

static pslite_status accept_link(struct rdma_link *link, const struct connection_event *event,
                                 struct error *error) {
  pslite_status status = rdma_pair_create(link, error);
  if (status != PSLITE_OK)
    return status;
  rdma_hello_take(link, &event->data.hello);
  struct rdma_hello hello;
  struct rdma_conn_param offer = make_offer(link, &hello);
  offer.responder_resources =
      (uint8_t)min_size(offer.responder_resources, event->responder_resources);
  offer.initiator_depth = (uint8_t)min_size(offer.initiator_depth, event->initiator_depth);
  status = start_pair(link, offer.responder_resources, offer.initiator_depth, error);
  if (status == PSLITE_OK)
    status = prepare_for_peer(link, error);
  if (status == PSLITE_OK && link->endpoint->cm->accept(link->id, &offer))
    status = FAIL_ERRNO(error, errno, "rdma_accept failed");
  return status;
}

static pslite_status check_request(struct rdma_endpoint *endpoint,
                                   const struct connection_event *event, struct error *error) {
  pslite_status status = rdma_hello_check_request(endpoint, event->id, &event->data.hello, error);
  if (status != PSLITE_OK)
    return status;
  if (event->responder_resources == 0 || event->initiator_depth == 0)
    return FAIL(error, PSLITE_PROTOCOL, "the connection allows no RDMA READ");
  if (endpoint->accepting_count >= endpoint->expected_links + SPARE_ACCEPTS)
    return FAIL(error, PSLITE_LIMIT, "%zu connections are half made already",
                endpoint->accepting_count);
  return failure_report(&endpoint->failure, error);
}

/* Refuses a connection, and sends the first line of `reason` to the peer. */
static void reject(const struct rdma_endpoint *endpoint, struct rdma_cm_id *id, const char *reason,
                   bool is_other_job) {
  struct rdma_refusal refusal = {.magic = htole32(WIRE_MAGIC),
                                 .is_other_job = htole32(is_other_job)};
  memcpy(refusal.reason, reason, min_size(strcspn(reason, "\n"), sizeof refusal.reason));
  endpoint->cm->reject(id, &refusal, sizeof refusal);
}

static void answer_request(struct rdma_endpoint *endpoint, const struct connection_event *event) {
  const struct sockaddr *peer = rdma_get_peer_addr(event->id);
  struct rdma_link *link = NULL;
  struct error error = {0};
  pslite_status status = check_request(endpoint, event, &error);
  if (status == PSLITE_OK)
    link = rdma_link_create(endpoint, peer, &error);
  if (link) {
    link->id = event->id;
    link->id->context = link;
    link->incoming = true;
    rdma_link_set_state(link, LINK_ACCEPTING);
    if (accept_link(link, event, &error) == PSLITE_OK)
      return;
  }
  /* A failure on this node deserves one warning. A bad request from a peer deserves none. */
  bool warn = link && !endpoint->warned_of_refusal;
  endpoint->warned_of_refusal |= warn;
  log_write(endpoint->van->log, warn ? PSLITE_LOG_WARNING : PSLITE_LOG_DEBUG,
            "refused an RDMA link from %s: %s", net_format(peer).text, error.text);
  reject(endpoint, event->id, error.text, status == PSLITE_REFUSED);
  if (link)
    rdma_discard_link(link);
  else
    endpoint->cm->destroy_id(event->id);
}

static pslite_status request_link(struct rdma_link *link, struct error *error) {
  const struct rdma_device *device = &link->endpoint->van->device;
  if (!link->id->verbs || strcmp(link->id->verbs->device->name, device->name) != 0)
    return FAIL(error, PSLITE_UNAVAILABLE,
                "the route leads through another device.\n  Choose that one "
                "with PSLITE_RDMA_DEVICE.");
  pslite_status status = rdma_pair_create(link, error);
  if (status == PSLITE_OK)
    status = move_pair(link, IBV_QPS_INIT, 0, error);
  if (status == PSLITE_OK)
    status = prepare_for_peer(link, error);
  if (status != PSLITE_OK)
    return status;
  struct rdma_hello hello;
  struct rdma_conn_param offer = make_offer(link, &hello);
  if (link->endpoint->cm->connect(link->id, &offer))
    return FAIL_ERRNO(error, errno, "rdma_connect failed");
  rdma_link_set_state(link, LINK_CONNECTING);
  return PSLITE_OK;
}

/* On iWARP the kernel has moved the queue pair, and the answer comes as ESTABLISHED. */
static pslite_status take_answer(struct rdma_link *link, const struct connection_event *event,
                                 struct error *error) {
  pslite_status status = rdma_hello_check_answer(link, &event->data.hello, error);
  if (status == PSLITE_OK && event->type == RDMA_CM_EVENT_CONNECT_RESPONSE) {
    status = start_pair(link, 0, 0, error);
    if (status == PSLITE_OK && link->endpoint->cm->establish(link->id))
      status = FAIL_ERRNO(error, errno, "rdma_establish failed");
  }
  if (status == PSLITE_OK) {
    rdma_hello_take(link, &event->data.hello);
    rdma_link_set_state(link, LINK_ESTABLISHED);
  }
  return status;
}

static pslite_status explain_reject(struct rdma_link *link, const struct connection_event *event,
                                    struct error *error) {
  const struct rdma_refusal *refusal = &event->data.refusal;
  if (le32toh(refusal->magic) == WIRE_MAGIC) {
    char reason[2 * sizeof refusal->reason];
    text_escape(reason, sizeof reason, refusal->reason,
                strnlen(refusal->reason, sizeof refusal->reason));
    link->absent = refusal->is_other_job != 0;
    return FAIL(error, PSLITE_REFUSED, "the peer refused: %s\n  Its own log may say more.", reason);
  }
  link->absent = event->status == NO_LISTENER || event->status == -ECONNREFUSED;
  if (link->absent)
    return FAIL(error, PSLITE_REFUSED, "nothing listens there");
  return FAIL(error, PSLITE_REFUSED, "the peer rejected the connection (status %d)", event->status);
}

static pslite_status explain_unreachable(const char *what, const struct connection_event *event,
                                         struct error *error) {
  return FAIL(error, PSLITE_UNAVAILABLE,
              "%s: %s.\n  Check with `rping` that the hosts reach each other over RDMA, or choose "
              "another port with PSLITE_RDMA_DEVICE and PSLITE_RDMA_PORT.",
              what, errno_text(event->status < 0 ? -event->status : EHOSTUNREACH).text);
}

/* Takes the next step of connecting after an event. A failure ends the link. */
static pslite_status advance(struct rdma_link *link, const struct connection_event *event,
                             struct error *error) {
  switch (event->type) {
  case RDMA_CM_EVENT_ADDR_RESOLVED:
    if (link->endpoint->cm->resolve_route(link->id, RESOLVE_MILLISECONDS))
      return FAIL_ERRNO(error, errno, "rdma_resolve_route failed");
    return PSLITE_OK;
  case RDMA_CM_EVENT_ROUTE_RESOLVED:
    return link->state == LINK_RESOLVING ? request_link(link, error) : PSLITE_OK;
  case RDMA_CM_EVENT_CONNECT_RESPONSE:
  case RDMA_CM_EVENT_ESTABLISHED:
    if (link->state == LINK_ACCEPTING)
      rdma_link_set_state(link, LINK_ESTABLISHED);
    return link->state == LINK_CONNECTING ? take_answer(link, event, error) : PSLITE_OK;
  case RDMA_CM_EVENT_REJECTED:
    return explain_reject(link, event, error);
  case RDMA_CM_EVENT_ADDR_ERROR:
    return explain_unreachable("the address did not resolve", event, error);
  case RDMA_CM_EVENT_ROUTE_ERROR:
    return explain_unreachable("no route was found", event, error);
  case RDMA_CM_EVENT_UNREACHABLE:
  case RDMA_CM_EVENT_CONNECT_ERROR:
    return explain_unreachable("the peer did not answer", event, error);
  case RDMA_CM_EVENT_DISCONNECTED:
    rdma_completions_drain(link->endpoint);
    return FAIL(error, PSLITE_LINK_BROKEN, "the peer disconnected, or its process died");
  case RDMA_CM_EVENT_DEVICE_REMOVAL:
    return FAIL(error, PSLITE_SYSTEM, "the device was removed");
  default:
    return PSLITE_OK;
  }
}

static void handle_link_event(struct rdma_link *link, const struct connection_event *event) {
  struct error error = {0};
  if (advance(link, event, &error) != PSLITE_OK)
    rdma_link_fail(link, "%s", error.text);
}

static void lose_listener(struct rdma_endpoint *endpoint, struct rdma_cm_id *id) {
  for (size_t i = 0; i < MAX_INTERFACES; i++)
    if (endpoint->listeners[i] == id)
      endpoint->listeners[i] = NULL;
  endpoint->cm->destroy_id(id);
  rdma_link_fail_all(endpoint, "the RDMA device %s was removed", endpoint->van->device.name);
}

/* Acknowledges the event at once, because destroying an id waits for that. */
static bool next_event(struct rdma_endpoint *endpoint, struct connection_event *copy) {
  struct rdma_cm_event *event = NULL;
  if (endpoint->cm->get_cm_event(endpoint->connection_channel, &event)) {
    int number = errno;
    if (number != EAGAIN && number != EINTR) {
      rdma_link_fail_all_after(endpoint, "rdma_get_cm_event", number);
      rdma_events_ignore(endpoint, endpoint->connection_channel->fd);
    }
    return false;
  }
  const struct rdma_conn_param *offer = &event->param.conn;
  memset(copy, 0, sizeof *copy);
  copy->type = event->event;
  copy->status = event->status;
  copy->id = event->id;
  copy->responder_resources = offer->responder_resources;
  copy->initiator_depth = offer->initiator_depth;
  if (offer->private_data)
    memcpy(&copy->data, offer->private_data, min_size(offer->private_data_len, sizeof copy->data));
  endpoint->cm->ack_cm_event(event);
  return true;
}

void rdma_connection_read_events(struct rdma_endpoint *endpoint) {
  struct connection_event event;
  for (int i = 0; i < EVENTS_AT_ONCE && next_event(endpoint, &event); i++) {
    struct rdma_link *link = event.id->context;
    if (event.type == RDMA_CM_EVENT_CONNECT_REQUEST)
      answer_request(endpoint, &event);
    else if (!link && event.type == RDMA_CM_EVENT_DEVICE_REMOVAL)
      lose_listener(endpoint, event.id);
    else if (link && link->fault.status == PSLITE_OK)
      handle_link_event(link, &event);
  }
}
