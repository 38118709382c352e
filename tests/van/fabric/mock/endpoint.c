/* The mock's endpoints, and the transfers between them. */
#include "van/fabric/mock/internal.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define NAME_SIZE 32
#define MAX_PEERS 4096
#define MAX_PAYLOAD (96 * KIB)
#define PACKETS_AT_ONCE 50

enum kind { MESSAGE, READ_REQUEST, READ_DATA, READ_REFUSED, RECEIVE };

struct packet {
  uint64_t kind, from, serial, address, key, offset, size;
};

/* A posted operation, an answer to a peer's READ, or a message that no receive has taken yet. */
struct work {
  struct list entry;
  struct packet packet;
  uint64_t to;
  struct mock_region *region; /* that holds `bytes`, or NULL */
  char *bytes;
  void *context; /* NULL if the program did not post it */
  int error;
};

struct addresses {
  struct fid_av base;
  size_t count;
  struct peer {
    uint64_t id;
    bool has_handshake, is_in_backoff;
  } peers[MAX_PEERS];
};

struct completions {
  struct fid_cq base;
  struct endpoint *endpoint;
  struct list done, failed;
};

struct endpoint {
  struct fid_ep base;
  struct domain *domain;
  struct addresses *addresses;
  struct completions *completions;
  struct event_queue *events;
  uint64_t id, serial;
  int socket;
  unsigned seed;
  bool shares_memory;
  size_t charge, free_sends;
  struct list outgoing, reads, receives, unexpected;
  struct {
    struct packet packet;
    char bytes[MAX_PAYLOAD];
  } incoming;
};

static struct work *work_at(struct list *entry) {
  return CONTAINER_OF(entry, struct work, entry);
}

/* Puts the entry at either end. */
static void insert_anywhere(struct endpoint *endpoint, struct list *list, struct work *work) {
  list_append(rand_r(&endpoint->seed) % 2 ? list : list->next, &work->entry);
}

static void release(struct work *work) {
  list_remove(&work->entry);
  if (work->region)
    work->region->users--;
  work->region = NULL;
}

static void finish(struct endpoint *endpoint, struct work *work, int error) {
  release(work);
  work->error = error;
  if (work->context) {
    endpoint->free_sends += work->packet.kind != RECEIVE;
    insert_anywhere(endpoint, error ? &endpoint->completions->failed : &endpoint->completions->done,
                    work);
    return;
  }
  require(!error || endpoint->events, "an endpoint has an event queue");
  if (error)
    endpoint->events->errors++;
  free(work);
}

static struct work *make_work(struct packet packet, struct mock_region *region, const void *address,
                              uint64_t access) {
  const char *start = address;
  if (!region || (region->access & access) != access || start < region->address ||
      packet.size > region->size || (size_t)(start - region->address) > region->size - packet.size)
    return NULL;
  struct work *work = malloc(sizeof *work);
  *work = (struct work){
      .packet = packet, .region = region, .bytes = region->backing + (start - region->address)};
  list_init(&work->entry);
  region->users++;
  return work;
}

/* ---- Packets ---- */

static struct sockaddr_un address_of(uint64_t id) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pslite-efa-mock-%llx",
           (unsigned long long)id);
  return address;
}

/* Each packet has a socket of its own, so that those to a frozen peer hold up no others. */
static int send_packet(const struct work *work, size_t size) {
  struct sockaddr_un address = address_of(work->to);
  struct iovec parts[] = {{(void *)&work->packet, sizeof work->packet},
                          {work->bytes + work->packet.offset, size}};
  struct msghdr message = {
      .msg_name = &address, .msg_namelen = sizeof address, .msg_iov = parts, .msg_iovlen = 2};
  int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  int number = sender < 0 ? EAGAIN : sendmsg(sender, &message, MSG_DONTWAIT) < 0 ? errno : 0;
  close(sender);
  return number;
}

/* Returns false if the peer is not ready. */
static bool transmit(struct endpoint *endpoint, struct work *work) {
  struct packet *packet = &work->packet;
  bool has_bytes = packet->kind == MESSAGE || packet->kind == READ_DATA;
  int number = 0;
  do {
    size_t size = has_bytes ? min_size(packet->size - packet->offset, MAX_PAYLOAD) : 0;
    number = send_packet(work, size);
    packet->offset += number ? 0 : size;
  } while (!number && has_bytes && packet->offset < packet->size);
  if (number == EAGAIN)
    return false;
  if (number || packet->kind != READ_REQUEST) {
    finish(endpoint, work, number ? FI_EHOSTUNREACH : 0);
  } else {
    list_remove(&work->entry);
    list_append(&endpoint->reads, &work->entry);
  }
  return true;
}

static struct peer *find_peer(const struct endpoint *endpoint, uint64_t id) {
  for (size_t i = 0; i < endpoint->addresses->count; i++)
    if (endpoint->addresses->peers[i].id == id)
      return &endpoint->addresses->peers[i];
  return NULL;
}

static void transmit_all(struct endpoint *endpoint) {
  for (size_t i = 0; i < endpoint->addresses->count; i++) {
    endpoint->addresses->peers[i].is_in_backoff = false;
    endpoint->addresses->peers[i].has_handshake = true;
  }
  LIST_EACH (entry, &endpoint->outgoing) {
    struct peer *peer = find_peer(endpoint, work_at(entry)->to);
    if (!(peer && peer->is_in_backoff) && !transmit(endpoint, work_at(entry)) && peer)
      peer->is_in_backoff = true;
  }
}

static void answer_read(struct endpoint *endpoint, struct packet request) {
  struct packet answer = {.kind = READ_DATA, .serial = request.serial, .size = request.size};
  struct work *work = NULL;
  LIST_EACH (entry, &endpoint->domain->regions) {
    struct mock_region *region = CONTAINER_OF(entry, struct mock_region, entry);
    if (region->base.key == request.key)
      work = make_work(answer, region, (void *)(uintptr_t)request.address, FI_REMOTE_READ);
  }
  if (!work) {
    work = malloc(sizeof *work);
    *work = (struct work){.packet = {.kind = READ_REFUSED, .serial = request.serial},
                          .bytes = (char *)work};
  }
  work->to = request.from;
  insert_anywhere(endpoint, &endpoint->outgoing, work);
}

static void fill_read(struct endpoint *endpoint, size_t size) {
  const struct packet *packet = &endpoint->incoming.packet;
  LIST_EACH (entry, &endpoint->reads) {
    struct work *read = work_at(entry);
    if (read->packet.serial != packet->serial)
      continue;
    memcpy(read->bytes + packet->offset, endpoint->incoming.bytes, size);
    if (packet->kind == READ_REFUSED || packet->offset + size == packet->size)
      finish(endpoint, read, packet->kind == READ_REFUSED ? FI_EINVAL : 0);
  }
}

static void receive_all(struct endpoint *endpoint) {
  for (int i = 0; i < PACKETS_AT_ONCE; i++) {
    ssize_t got = recv(endpoint->socket, &endpoint->incoming, sizeof endpoint->incoming, 0);
    if (got < (ssize_t)sizeof(struct packet))
      break;
    size_t size = (size_t)got - sizeof(struct packet);
    if (endpoint->incoming.packet.kind == READ_REQUEST) {
      answer_read(endpoint, endpoint->incoming.packet);
    } else if (endpoint->incoming.packet.kind == MESSAGE) {
      struct work *message = malloc(sizeof *message + size);
      *message = (struct work){.packet.size = size, .bytes = (char *)(message + 1)};
      memcpy(message->bytes, endpoint->incoming.bytes, size);
      insert_anywhere(endpoint, &endpoint->unexpected, message);
    } else {
      fill_read(endpoint, size);
    }
  }
  while (!list_empty(&endpoint->unexpected) && !list_empty(&endpoint->receives)) {
    struct work *message = work_at(list_pop(&endpoint->unexpected));
    struct work *receive = work_at(endpoint->receives.next);
    bool fits = message->packet.size <= receive->packet.size;
    receive->packet.size = min_size(message->packet.size, receive->packet.size);
    memcpy(receive->bytes, message->bytes, receive->packet.size);
    finish(endpoint, receive, fits ? 0 : FI_ETRUNC);
    free(message);
  }
}

/* ---- Posting ---- */

static ssize_t post(struct fid_ep *base, struct packet packet, const void *bytes, void *descriptor,
                    fi_addr_t to, void *context) {
  static const uint64_t access[] = {
      [MESSAGE] = FI_SEND, [READ_REQUEST] = FI_READ, [RECEIVE] = FI_RECV};
  struct endpoint *endpoint = (struct endpoint *)base;
  bool is_receive = packet.kind == RECEIVE;
  require(is_receive || to < endpoint->addresses->count, "a peer is in the address vector");
  struct peer *peer = is_receive ? NULL : &endpoint->addresses->peers[to];
  if (peer && (!peer->has_handshake || peer->is_in_backoff || !endpoint->free_sends ||
               (packet.kind == READ_REQUEST && rand_r(&endpoint->seed) % 8 == 0)))
    return -FI_EAGAIN;
  packet.from = endpoint->id;
  packet.serial = ++endpoint->serial;
  pthread_mutex_lock(&mock_lock);
  struct work *work = make_work(packet, descriptor, bytes, access[packet.kind]);
  require(work, "a descriptor covers its buffer, and allows the operation");
  work->context = context;
  memset(context, 0xff, sizeof(struct fi_context2));
  list_append(peer ? &endpoint->outgoing : &endpoint->receives, &work->entry);
  if (peer) {
    work->to = peer->id;
    endpoint->free_sends--;
    peer->is_in_backoff = !transmit(endpoint, work);
  }
  pthread_mutex_unlock(&mock_lock);
  return 0;
}

static ssize_t post_receive(struct fid_ep *base, void *bytes, size_t size, void *descriptor,
                            fi_addr_t from, void *context) {
  struct packet packet = {.kind = RECEIVE, .size = size};
  return is_failing("fi_recv") ? -FI_EIO : post(base, packet, bytes, descriptor, from, context);
}

static ssize_t post_send(struct fid_ep *base, const void *bytes, size_t size, void *descriptor,
                         fi_addr_t to, void *context) {
  require(size <= MAX_PAYLOAD, "a message fits the mock's packet");
  struct packet packet = {.kind = MESSAGE, .size = size};
  return is_failing("fi_send") ? -FI_EIO : post(base, packet, bytes, descriptor, to, context);
}

static ssize_t post_read(struct fid_ep *base, void *bytes, size_t size, void *descriptor,
                         fi_addr_t from, uint64_t address, uint64_t key, void *context) {
  struct packet packet = {.kind = READ_REQUEST, .address = address, .key = key, .size = size};
  return is_failing("fi_read") ? -FI_EIO : post(base, packet, bytes, descriptor, from, context);
}

/* ---- Completions and addresses ---- */

static void discard(struct list *list) {
  LIST_EACH (entry, list) {
    release(work_at(entry));
    free(work_at(entry));
  }
}

static ssize_t read_completions(struct fid_cq *base, void *entries, size_t most) {
  struct completions *queue = (struct completions *)base;
  if (is_failing("fi_cq_read"))
    return -FI_EIO;
  pthread_mutex_lock(&mock_lock);
  receive_all(queue->endpoint);
  transmit_all(queue->endpoint);
  pthread_mutex_unlock(&mock_lock);
  if (!list_empty(&queue->failed))
    return -FI_EAVAIL;
  most = 1 + (size_t)rand_r(&queue->endpoint->seed) % most;
  size_t count = 0;
  for (struct list *entry; count < most && (entry = list_pop(&queue->done)); count++) {
    struct work *work = work_at(entry);
    ((struct fi_cq_msg_entry *)entries)[count] = (struct fi_cq_msg_entry){
        .op_context = work->context, .len = work->packet.kind == RECEIVE ? work->packet.size : 0};
    free(work);
  }
  return count ? (ssize_t)count : -FI_EAGAIN;
}

/* From version 1.20 of the interface, the entry has one more field. */
static ssize_t read_failure(struct fid_cq *base, struct fi_cq_err_entry *entry, uint64_t flags) {
  struct completions *queue = (struct completions *)base;
  struct work *work = work_at(list_pop(&queue->failed));
  size_t size = offsetof(struct fi_cq_err_entry, err_data_size) + sizeof entry->err_data_size;
  memset(entry, 0, size + (queue->endpoint->domain->api >= FI_VERSION(1, 20) ? 8 : 0));
  entry->op_context = work->context;
  entry->err = work->error;
  free(work);
  return 1;
}

static int close_completions(struct fid *fid) {
  struct completions *queue = (struct completions *)fid;
  require(!queue->endpoint, "an endpoint is closed before its completion queue");
  discard(&queue->done);
  discard(&queue->failed);
  free(queue);
  return 0;
}

int open_completions(struct fid_domain *domain, struct fi_cq_attr *attributes,
                     struct fid_cq **opened, void *context) {
  static struct fi_ops closing = {.size = sizeof closing, .close = close_completions};
  static struct fi_ops_cq ops = {
      .size = sizeof ops, .read = read_completions, .readerr = read_failure};
  require(attributes->format == FI_CQ_FORMAT_MSG, "the mock has only FI_CQ_FORMAT_MSG");
  if (attributes->wait_obj != FI_WAIT_NONE || is_failing("fi_cq_open"))
    return is_failing("fi_cq_open") ? -FI_EIO : -FI_ENOSYS;
  struct completions *queue = calloc(1, sizeof *queue);
  queue->base = (struct fid_cq){.fid = {.fclass = FI_CLASS_CQ, .ops = &closing}, .ops = &ops};
  list_init(&queue->done);
  list_init(&queue->failed);
  *opened = &queue->base;
  return 0;
}

static int insert_address(struct fid_av *base, const void *name, size_t count, fi_addr_t *index,
                          uint64_t flags, void *context) {
  struct addresses *addresses = (struct addresses *)base;
  uint64_t id;
  memcpy(&id, name, sizeof id);
  for (*index = 0; *index < addresses->count && addresses->peers[*index].id != id;)
    ++*index;
  if (*index == MAX_PEERS || is_failing("fi_av_insert"))
    return 0;
  if (*index == addresses->count)
    addresses->peers[addresses->count++] = (struct peer){.id = id};
  return 1;
}

static int close_addresses(struct fid *fid) {
  free(fid);
  return 0;
}

int open_addresses(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **opened,
                   void *context) {
  static struct fi_ops closing = {.size = sizeof closing, .close = close_addresses};
  static struct fi_ops_av ops = {.size = sizeof ops, .insert = insert_address};
  if (is_failing("fi_av_open"))
    return -FI_EIO;
  struct addresses *addresses = calloc(1, sizeof *addresses);
  addresses->base = (struct fid_av){.fid = {.fclass = FI_CLASS_AV, .ops = &closing}, .ops = &ops};
  *opened = &addresses->base;
  return 0;
}

/* ---- The endpoint ---- */

static int bind_endpoint(struct fid *fid, struct fid *bound, uint64_t flags) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  if (is_failing("fi_ep_bind"))
    return -FI_EIO;
  if (bound->fclass == FI_CLASS_AV) {
    endpoint->addresses = (struct addresses *)bound;
  } else if (bound->fclass == FI_CLASS_EQ) {
    endpoint->events = (struct event_queue *)bound;
  } else {
    endpoint->completions = (struct completions *)bound;
    endpoint->completions->endpoint = endpoint;
  }
  return 0;
}

static int enable(struct fid *fid, int command, void *argument) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  struct sockaddr_un address = address_of(endpoint->id);
  if (is_failing("fi_enable"))
    return -FI_EIO;
  if (endpoint->shares_memory)
    install_handlers();
  endpoint->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (endpoint->socket < 0 || bind(endpoint->socket, (struct sockaddr *)&address, sizeof address))
    return -errno;
  return 0;
}

/* Options 10 and 11 are FI_OPT_CUDA_API_PERMITTED and FI_OPT_SHARED_MEMORY_PERMITTED. */
static int set_option(struct fid *fid, int level, int name, const void *value, size_t size) {
  if (fi_version() < FI_VERSION(1, 19) || (name != 10 && name != 11))
    return -FI_ENOPROTOOPT;
  if (size != sizeof(bool) || (name == 10 && !efa_mock.has_cuda))
    return -FI_EINVAL;
  if (name == 11)
    ((struct endpoint *)fid)->shares_memory = *(const bool *)value;
  return name == 10 && efa_mock.lacks_gpudirect ? -FI_EOPNOTSUPP : 0;
}

static int get_name(struct fid *fid, void *name, size_t *size) {
  if (*size < NAME_SIZE || is_failing("fi_getname"))
    return -FI_EIO;
  *size = NAME_SIZE;
  memcpy(memset(name, 0, NAME_SIZE), &((struct endpoint *)fid)->id, sizeof(uint64_t));
  return 0;
}

/* What is in flight gets no completion. */
static int close_endpoint(struct fid *fid) {
  struct endpoint *endpoint = (struct endpoint *)fid;
  pthread_mutex_lock(&mock_lock);
  discard(&endpoint->outgoing);
  discard(&endpoint->reads);
  discard(&endpoint->receives);
  discard(&endpoint->unexpected);
  discharge(endpoint->charge);
  endpoint->domain->children--;
  pthread_mutex_unlock(&mock_lock);
  if (endpoint->completions)
    endpoint->completions->endpoint = NULL;
  if (endpoint->socket >= 0) {
    shutdown(endpoint->socket, SHUT_RDWR);
    close(endpoint->socket);
  }
  free(endpoint);
  return 0;
}

int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **opened,
                  void *context) {
  static struct fi_ops ops = {
      .size = sizeof ops, .close = close_endpoint, .bind = bind_endpoint, .control = enable};
  static struct fi_ops_ep options = {.size = sizeof options, .setopt = set_option};
  static struct fi_ops_cm names = {.size = sizeof names, .getname = get_name};
  static struct fi_ops_msg messages = {
      .size = sizeof messages, .recv = post_receive, .send = post_send};
  static struct fi_ops_rma reads = {.size = sizeof reads, .read = post_read};
  size_t size = (info->tx_attr->size + info->rx_attr->size) * PACKET_SIZE;
  pthread_mutex_lock(&mock_lock);
  int result = is_failing("fi_endpoint") ? -FI_EIO : charge(size);
  ((struct domain *)domain)->children += !result;
  pthread_mutex_unlock(&mock_lock);
  if (result)
    return result;
  struct endpoint *endpoint = calloc(1, sizeof *endpoint);
  endpoint->base = (struct fid_ep){
      .fid.ops = &ops, .ops = &options, .cm = &names, .msg = &messages, .rma = &reads};
  endpoint->domain = (struct domain *)domain;
  endpoint->socket = -1;
  endpoint->shares_memory = true;
  endpoint->charge = size;
  endpoint->free_sends = info->tx_attr->size;
  require(getrandom(&endpoint->id, sizeof endpoint->id, 0) > 0, "there are random numbers");
  endpoint->serial = endpoint->id;
  list_init(&endpoint->outgoing);
  list_init(&endpoint->reads);
  list_init(&endpoint->receives);
  list_init(&endpoint->unexpected);
  *opened = &endpoint->base;
  return 0;
}
