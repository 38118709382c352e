/* Two processes poll one libfabric endpoint each, on the provider that FI_PROVIDER names, and never
 * sleep. A request and its answer are one tagged message each, sent and received in place. The
 * server keeps only two receives posted, so that it sums a push while that is in cache. */
#include "bare.h"

#include <errno.h>
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECEIVES 2

const char bare_name[] = "fabric";
const bool bare_sums = true;

struct receive {
  bool is_done;
  uint64_t tag;
};

struct link {
  size_t size;
  struct fi_info *info;
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_av *addresses;
  struct fid_cq *completions;
  struct fid_ep *endpoint;
  fi_addr_t peer;
  struct receive *receives;
};

static void check(ssize_t result, const char *call) {
  errno = (int)-result;
  bare_require(result == 0, call);
}

static void open_endpoint(struct link *link) {
  struct fi_info *hints = fi_allocinfo();
  hints->caps = FI_TAGGED;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  uint32_t version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
  /* A provider that has no loopback address gets to choose. */
  if (fi_getinfo(version, "127.0.0.1", NULL, FI_SOURCE, hints, &link->info) != 0)
    check(fi_getinfo(version, NULL, NULL, 0, hints, &link->info), "fi_getinfo");
  fi_freeinfo(hints);
  struct fi_cq_attr queue = {.format = FI_CQ_FORMAT_TAGGED};
  check(fi_fabric(link->info->fabric_attr, &link->fabric, NULL), "fi_fabric");
  check(fi_domain(link->fabric, link->info, &link->domain, NULL), "fi_domain");
  check(fi_av_open(link->domain, &(struct fi_av_attr){0}, &link->addresses, NULL), "fi_av_open");
  check(fi_cq_open(link->domain, &queue, &link->completions, NULL), "fi_cq_open");
  check(fi_endpoint(link->domain, link->info, &link->endpoint, NULL), "fi_endpoint");
  check(fi_ep_bind(link->endpoint, &link->addresses->fid, 0), "fi_ep_bind");
  check(fi_ep_bind(link->endpoint, &link->completions->fid, FI_TRANSMIT | FI_RECV), "fi_ep_bind");
  check(fi_enable(link->endpoint), "fi_enable");
}

/* The two ends swap their addresses over `connection`. */
static struct link *link_make(const struct work *work, int connection, size_t receives) {
  struct link *link = bare_allocate(sizeof *link);
  link->size = work->size;
  link->receives = bare_allocate(receives * sizeof *link->receives);
  open_endpoint(link);
  char name[FI_NAME_MAX] = "";
  check(fi_getname(&link->endpoint->fid, name, &(size_t){sizeof name}), "fi_getname");
  bare_require(write(connection, name, sizeof name) == sizeof name &&
                   recv(connection, name, sizeof name, MSG_WAITALL) == sizeof name &&
                   fi_av_insert(link->addresses, name, 1, &link->peer, 0, NULL) == 1,
               "swapping addresses");
  close(connection);
  return link;
}

static void poll_completions(struct link *link) {
  struct fi_cq_tagged_entry entries[16];
  ssize_t count = fi_cq_read(link->completions, entries, 16);
  check(count > 0 || count == -FI_EAGAIN ? 0 : count, "fi_cq_read");
  for (ssize_t i = 0; i < count; i++)
    if (entries[i].op_context)
      *(struct receive *)entries[i].op_context = (struct receive){true, entries[i].tag};
}

static void send_message(struct link *link, const void *bytes, bool has_value, uint64_t tag) {
  ssize_t result;
  while ((result = fi_tsend(link->endpoint, bytes, has_value ? link->size : 0, NULL, link->peer,
                            tag, NULL)) == -FI_EAGAIN)
    poll_completions(link);
  check(result, "fi_tsend");
}

static void post_receive(struct link *link, size_t index, void *bytes) {
  link->receives[index].is_done = false;
  check(fi_trecv(link->endpoint, bytes, link->size, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX,
                 &link->receives[index]),
        "fi_trecv");
}

static uint64_t await_receive(struct link *link, size_t index) {
  while (!link->receives[index].is_done)
    poll_completions(link);
  return link->receives[index].tag;
}

static void serve(const struct work *work, int listener, char *store) {
  struct link *link = link_make(work, accept(listener, NULL, NULL), RECEIVES);
  char *buffers = bare_allocate(RECEIVES * work->stride);
  for (size_t i = 0; i < RECEIVES; i++)
    post_receive(link, i, buffers + i * work->stride);
  for (size_t i = 0;; i = (i + 1) % RECEIVES) {
    uint64_t tag = await_receive(link, i), mode = tag >> 32, key = tag & UINT32_MAX;
    bare_require(key < work->inflight, "reading a key");
    float *value = (float *)(store + key * work->stride);
    if (mode != MODE_PULL)
      floats_add(value, (const float *)(buffers + i * work->stride), work->size);
    post_receive(link, i, buffers + i * work->stride);
    send_message(link, value, mode != MODE_PUSH, 0);
  }
}

struct link *link_open(const struct work *work) {
  int port;
  bare_start_server(serve, work, bare_listen(&port));
  int connection = socket(AF_INET, SOCK_STREAM, 0);
  struct sockaddr_in address = {.sin_family = AF_INET,
                                .sin_port = htons((uint16_t)port),
                                .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
  bare_require(connect(connection, (struct sockaddr *)&address, sizeof address) == 0, "connecting");
  return link_make(work, connection, work->inflight);
}

void link_issue(struct link *link, struct request *request) {
  struct header header = request->header;
  post_receive(link, header.key, request->out);
  send_message(link, request->values, header.mode != MODE_PULL,
               (uint64_t)header.mode << 32 | header.key);
}

void link_await(struct link *link, struct request *request) {
  (void)await_receive(link, request->header.key);
}

void link_close(struct link *link) {
  bare_stop_server();
  fi_close(&link->endpoint->fid);
  fi_close(&link->completions->fid);
  fi_close(&link->addresses->fid);
  fi_close(&link->domain->fid);
  fi_close(&link->fabric->fid);
  fi_freeinfo(link->info);
  free(link->receives);
  free(link);
}
