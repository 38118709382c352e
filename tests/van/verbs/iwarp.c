/* iWARP's connection manager, played over that of a RoCE device. On iWARP the kernel readies a
 * queue pair as it connects or accepts, the peer may READ and WRITE from then on, and a SEND that
 * finds no receive ends the connection. */
#include "van/verbs/mock.h"

#include "base/hash_table.h"

#include <errno.h>

#define REMOTE_ACCESS (IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hash_table pairs = {.value_size = sizeof(struct ibv_qp *)}; /* by id */
static struct hash_table accesses = {.value_size = sizeof(unsigned)};     /* by local key */
static _Thread_local struct rdma_cm_id *latest_id;

static int move(struct rdma_cm_id *id, struct ibv_qp *pair, enum ibv_qp_state state) {
  struct ibv_qp_attr attributes = {.qp_state = state};
  int mask = 0;
  if (real.cm.init_qp_attr(id, &attributes, &mask))
    return errno;
  attributes.qp_access_flags = REMOTE_ACCESS;
  attributes.rnr_retry = 0;
  return real.verbs.modify_qp(pair, &attributes, mask);
}

int iwarp_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attributes, int *mask) {
  latest_id = id;
  attributes->qp_access_flags = REMOTE_ACCESS;
  *mask = attributes->qp_state == IBV_QPS_RTS ? 0 : IBV_QP_STATE | IBV_QP_ACCESS_FLAGS;
  return 0;
}

int iwarp_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask) {
  if ((mask & IBV_QP_STATE) && attributes->qp_state == IBV_QPS_ERR)
    return real.verbs.modify_qp(pair, attributes, mask);
  if (pair->state != IBV_QPS_RESET)
    return 0;
  pthread_mutex_lock(&lock);
  hash_table_put(&pairs, (uintptr_t)latest_id, (const void *)&pair);
  pthread_mutex_unlock(&lock);
  return move(latest_id, pair, IBV_QPS_INIT);
}

int iwarp_ready_pair(struct rdma_cm_id *id) {
  pthread_mutex_lock(&lock);
  struct ibv_qp *pair = *(struct ibv_qp **)hash_table_find(&pairs, (uintptr_t)id);
  pthread_mutex_unlock(&lock);
  errno = move(id, pair, IBV_QPS_RTR);
  if (!errno)
    errno = move(id, pair, IBV_QPS_RTS);
  return errno ? -1 : 0;
}

void iwarp_translate(struct rdma_cm_event *event) {
  if (event->event == RDMA_CM_EVENT_REJECTED)
    event->status = -ECONNREFUSED;
  if (event->event != RDMA_CM_EVENT_CONNECT_RESPONSE)
    return;
  bool is_ready = iwarp_ready_pair(event->id) == 0 && real.cm.establish(event->id) == 0;
  event->event = is_ready ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_ERROR;
}

void iwarp_note_registration(const struct ibv_mr *registration, unsigned access) {
  pthread_mutex_lock(&lock);
  hash_table_put(&accesses, registration->lkey, &access);
  pthread_mutex_unlock(&lock);
}

bool iwarp_can_read_into(uint32_t key) {
  pthread_mutex_lock(&lock);
  const unsigned *access = hash_table_find(&accesses, key);
  bool can = access && (*access & IBV_ACCESS_REMOTE_WRITE);
  pthread_mutex_unlock(&lock);
  return can;
}
