/* The wrapped calls. */
#include "van/verbs/mock.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/personality.h>

#define PROFILE_HAS(trait) (mock_options.profile && mock_options.profile->trait)
#define PROFILE_LACKS(trait) (mock_options.profile && !mock_options.profile->trait)

struct mock_options mock_options;
struct rdma_libraries real;

static atomic_uint counts[CALL_COUNT];
static atomic_int live_objects;
static atomic_uint access_granted;
static struct ibv_qp_attr pair_attributes[IBV_QPS_UNKNOWN];
static struct rdma_hello latest_request, latest_answer;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for `real` and the three above */
static atomic_uint vectors_used;

const char *mock_call_name(enum call call) {
#define VERBS_NAME(name) "ibv_" #name,
#define CM_NAME(name) "rdma_" #name,
  static const char *const names[] = {
      "nothing", VERBS_EXPORTED_CALLS(VERBS_NAME) VERBS_INLINE_CALLS(VERBS_NAME) CM_CALLS(CM_NAME)};
  return names[call];
}

unsigned mock_count(enum call call) {
  return counts[call];
}

int mock_live_objects(void) {
  return live_objects;
}

unsigned mock_access_granted(void) {
  return access_granted;
}

struct ibv_qp_attr mock_pair_attributes(enum ibv_qp_state state) {
  return pair_attributes[state];
}

struct rdma_hello mock_latest_request(void) {
  return latest_request;
}

struct rdma_hello mock_latest_answer(void) {
  return latest_answer;
}

unsigned mock_take_vectors(void) {
  return atomic_exchange(&vectors_used, 0);
}

/* Counts a call, and sets errno if it is to fail. */
static bool fails(enum call call) {
  unsigned number = ++counts[call];
  bool due = number == mock_options.occurrence ||
             (number > mock_options.occurrence && mock_options.lasting);
  if (call != mock_options.failing || !due)
    return false;
  errno = ENOMEM;
  return true;
}

static void *made(void *object) {
  live_objects += object != NULL;
  return object;
}

static int taken(int result) {
  live_objects += result == 0;
  return result;
}

static int freed(enum call call, int result, int failure) {
  live_objects -= result == 0;
  return fails(call) ? failure : result;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and parameter lists
#define WRAP(name, type, failure, parameters, call)                                                \
  static type wrap_##name parameters {                                                             \
    return fails(CALL_##name) ? failure : call;                                                    \
  }
#define WRAP_FREE(name, table_call, type, failure)                                                 \
  static int wrap_##name(type *object) {                                                           \
    charge_refund(object);                                                                         \
    return freed(CALL_##name, real.table_call(object), failure);                                   \
  }
#define WRAP_VOID_FREE(name, table_call, type)                                                     \
  static void wrap_##name(type *object) {                                                          \
    live_objects--;                                                                                \
    real.table_call(object);                                                                       \
  }
// NOLINTEND(bugprone-macro-parentheses)

WRAP(ibv_fork_init, int, ENOMEM, (void), real.verbs.fork_init())
WRAP(ibv_alloc_pd, struct ibv_pd *, NULL, (struct ibv_context * context),
     made(real.verbs.alloc_pd(context)))
WRAP(ibv_create_comp_channel, struct ibv_comp_channel *, NULL, (struct ibv_context * context),
     made(real.verbs.create_comp_channel(context)))
WRAP(ibv_get_async_event, int, -1, (struct ibv_context * context, struct ibv_async_event *event),
     taken(real.verbs.get_async_event(context, event)))
WRAP(ibv_get_cq_event, int, -1,
     (struct ibv_comp_channel * channel, struct ibv_cq **queue, void **context),
     taken(real.verbs.get_cq_event(channel, queue, context)))
WRAP(ibv_post_srq_recv, int, ENOMEM,
     (struct ibv_srq * queue, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused),
     real.verbs.post_srq_recv(queue, chain, refused))
WRAP(ibv_post_recv, int, ENOMEM,
     (struct ibv_qp * pair, struct ibv_recv_wr *chain, struct ibv_recv_wr **refused),
     PROFILE_HAS(refuses_receives_in_error) && pairs_has_failed(pair)
         ? EINVAL
         : real.verbs.post_recv(pair, chain, refused))
WRAP(ibv_req_notify_cq, int, ENOMEM, (struct ibv_cq * queue, int solicited),
     real.verbs.req_notify_cq(queue, solicited))

WRAP(rdma_create_event_channel, struct rdma_event_channel *, NULL, (void),
     made(real.cm.create_event_channel()))
WRAP(rdma_create_id, int, -1,
     (struct rdma_event_channel * channel, struct rdma_cm_id **id, void *context,
      enum rdma_port_space space),
     taken(real.cm.create_id(channel, id, context, space)))
WRAP(rdma_set_option, int, -1,
     (struct rdma_cm_id * id, int level, int name, void *value, size_t size),
     real.cm.set_option(id, level, name, value, size))
WRAP(rdma_bind_addr, int, -1, (struct rdma_cm_id * id, struct sockaddr *address),
     mock_options.has_no_addresses ? (errno = ENODEV, -1) : real.cm.bind_addr(id, address))
WRAP(rdma_listen, int, -1, (struct rdma_cm_id * id, int backlog), real.cm.listen(id, backlog))
WRAP(rdma_resolve_addr, int, -1,
     (struct rdma_cm_id * id, struct sockaddr *from, struct sockaddr *to, int timeout),
     real.cm.resolve_addr(id, from, to, timeout))
WRAP(rdma_resolve_route, int, -1, (struct rdma_cm_id * id, int timeout),
     real.cm.resolve_route(id, timeout))
WRAP(rdma_init_qp_attr, int, -1,
     (struct rdma_cm_id * id, struct ibv_qp_attr *attributes, int *mask),
     (PROFILE_HAS(is_iwarp) ? iwarp_init_qp_attr : real.cm.init_qp_attr)(id, attributes, mask))
WRAP(rdma_establish, int, -1, (struct rdma_cm_id * id),
     PROFILE_HAS(is_iwarp) ? (errno = EINVAL, -1) : real.cm.establish(id))
WRAP(rdma_reject, int, -1, (struct rdma_cm_id * id, const void *data, uint8_t size),
     real.cm.reject(id, data, size))
WRAP(rdma_disconnect, int, -1, (struct rdma_cm_id * id), real.cm.disconnect(id))

WRAP_FREE(ibv_close_device, verbs.close_device, struct ibv_context, -1)
WRAP_FREE(ibv_dealloc_pd, verbs.dealloc_pd, struct ibv_pd, ENOMEM)
WRAP_FREE(ibv_dereg_mr, verbs.dereg_mr, struct ibv_mr, ENOMEM)
WRAP_FREE(ibv_destroy_comp_channel, verbs.destroy_comp_channel, struct ibv_comp_channel, ENOMEM)
WRAP_FREE(ibv_destroy_cq, verbs.destroy_cq, struct ibv_cq, ENOMEM)
WRAP_FREE(ibv_destroy_srq, verbs.destroy_srq, struct ibv_srq, ENOMEM)
WRAP_FREE(rdma_destroy_id, cm.destroy_id, struct rdma_cm_id, -1)
WRAP_FREE(rdma_ack_cm_event, cm.ack_cm_event, struct rdma_cm_event, -1)
WRAP_VOID_FREE(ibv_free_device_list, verbs.free_device_list, struct ibv_device *)
WRAP_VOID_FREE(ibv_ack_async_event, verbs.ack_async_event, struct ibv_async_event)
WRAP_VOID_FREE(rdma_destroy_event_channel, cm.destroy_event_channel, struct rdma_event_channel)

static void wrap_ibv_ack_cq_events(struct ibv_cq *queue, unsigned count) {
  live_objects -= (int)count;
  real.verbs.ack_cq_events(queue, count);
}

static const char *wrap_ibv_wc_status_str(enum ibv_wc_status status) {
  return real.verbs.wc_status_str(status);
}

static const char *wrap_ibv_event_type_str(enum ibv_event_type type) {
  return real.verbs.event_type_str(type);
}

/* libibverbs keeps its devices, so one that has posed as iWARP must be changed back. */
static struct ibv_device **set_transport(struct ibv_device **list) {
  static atomic_bool has_posed;
  has_posed |= PROFILE_HAS(is_iwarp);
  for (struct ibv_device **entry = list; has_posed && entry && *entry; entry++)
    (*entry)->transport_type = PROFILE_HAS(is_iwarp) ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  return list;
}

static struct ibv_context *wrap_ibv_open_device(struct ibv_device *device) {
  struct ibv_context *context = fails(CALL_ibv_open_device) ? NULL : real.verbs.open_device(device);
  if (context && mock_options.vector_count)
    context->num_comp_vectors = mock_options.vector_count;
  return made(context);
}

static int wrap_ibv_is_fork_initialized(void) {
  return counts[CALL_ibv_fork_init] > 0;
}

static struct ibv_device **wrap_ibv_get_device_list(int *count) {
  if (fails(CALL_ibv_get_device_list))
    return NULL;
  errno = ENOSYS;
  return mock_options.has_no_devices
             ? NULL
             : made((void *)set_transport(real.verbs.get_device_list(count)));
}

static int wrap_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
  if (fails(CALL_ibv_query_device))
    return ENOMEM;
  int error = real.verbs.query_device(context, limits);
  if (mock_options.profile)
    limits->vendor_id = mock_options.profile->vendor;
  if (PROFILE_LACKS(has_srq))
    limits->max_srq = limits->max_srq_wr = 0;
  if (PROFILE_HAS(max_reads))
    limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = mock_options.profile->max_reads;
  if (mock_options.max_region)
    limits->max_mr_size = mock_options.max_region;
  if (mock_options.max_completions)
    limits->max_cqe = mock_options.max_completions;
  return error;
}

static int wrap_ibv_query_port(struct ibv_context *context, uint8_t port,
                               struct _compat_ibv_port_attr *answer) {
  if (fails(CALL_ibv_query_port))
    return ENOMEM;
  int error = (real.verbs.query_port)(context, port, answer);
  struct ibv_port_attr *attributes = (void *)answer;
  if (mock_options.has_port_down)
    attributes->state = IBV_PORT_DOWN;
  if (mock_options.max_message)
    attributes->max_msg_sz = mock_options.max_message;
  return error;
}

/* It counts and fails as ibv_reg_mr, whose name the van's messages use for both. */
static struct ibv_mr *wrap_ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t size,
                                            uint64_t remote_address, unsigned access) {
  if (fails(CALL_ibv_reg_mr))
    return NULL;
  access_granted |= access;
  errno = EINVAL;
  if (size == 0 || (mock_options.max_region && size > mock_options.max_region))
    return NULL;
  struct ibv_mr *registration =
      access & ACCESS_RELAXED_ORDERING
          ? real.verbs.reg_mr_iova2(domain, address, size, remote_address, access)
          : (real.verbs.reg_mr)(domain, address, size, (int)access);
  if (registration && PROFILE_HAS(is_iwarp))
    iwarp_note_registration(registration, access);
  return made(registration);
}

/* Older releases pass optional flags to a kernel that may refuse them. */
static struct ibv_mr *wrap_ibv_reg_mr(struct ibv_pd *domain, void *address, size_t size,
                                      int access) {
  errno = EINVAL;
  return access & ACCESS_RELAXED_ORDERING
             ? NULL
             : wrap_ibv_reg_mr_iova2(domain, address, size, (uintptr_t)address, (unsigned)access);
}

#define SIZE_OF(queue, ...) (PROFILE_HAS(queue) ? mock_options.profile->queue(__VA_ARGS__) : 0)

static bool pay(struct ibv_context *context, size_t size, struct charge **charge) {
  *charge = size ? charge_take(context, size) : NULL;
  return *charge || !size;
}

static void *made_queue(struct charge *charge, void *queue) {
  charge_assign(charge, queue);
  return made(queue);
}

static struct ibv_cq *wrap_ibv_create_cq(struct ibv_context *context, int entries, void *owner,
                                         struct ibv_comp_channel *channel, int vector) {
  struct charge *charge = NULL;
  errno = EINVAL;
  if (vector < 0 || vector >= context->num_comp_vectors || fails(CALL_ibv_create_cq) ||
      !pay(context, SIZE_OF(completions_size, (size_t)entries), &charge))
    return NULL;
  if (channel && mock_options.vector_count)
    vectors_used |= 1U << vector;
  return made_queue(charge, real.verbs.create_cq(context, entries, owner, channel,
                                                 mock_options.vector_count ? 0 : vector));
}

static int wrap_ibv_resize_cq(struct ibv_cq *queue, int entries) {
  struct charge *charge = NULL;
  if (PROFILE_LACKS(resizes_completions))
    return EOPNOTSUPP;
  if (fails(CALL_ibv_resize_cq) ||
      !pay(queue->context, SIZE_OF(completions_size, (size_t)entries), &charge)) {
    if (PROFILE_HAS(crashes_on_failed_resize))
      abort(); /* bnxt_re_resize_cq unmaps the ring that the next ibv_poll_cq reads */
    return ENOMEM;
  }
  charge_refund(queue);
  charge_assign(charge, queue);
  return real.verbs.resize_cq(queue, entries);
}

static int wrap_ibv_poll_cq(struct ibv_cq *queue, int count, struct ibv_wc *completions) {
  if (PROFILE_HAS(crashes_on_failed_srq))
    pairs_flush_as_bnxt_re(queue);
  return fails(CALL_ibv_poll_cq) ? -1 : real.verbs.poll_cq(queue, count, completions);
}

static struct ibv_srq *wrap_ibv_create_srq(struct ibv_pd *domain,
                                           struct ibv_srq_init_attr *attributes) {
  struct charge *charge = NULL;
  errno = EOPNOTSUPP;
  if (PROFILE_LACKS(has_srq) || fails(CALL_ibv_create_srq) ||
      !pay(domain->context, SIZE_OF(srq_size, attributes->attr.max_wr), &charge))
    return NULL;
  return made_queue(charge, real.verbs.create_srq(domain, attributes));
}

static struct ibv_qp *create_pair(enum call call, struct ibv_pd *domain,
                                  struct ibv_qp_init_attr *attributes, bool names_operations) {
  uint32_t max_inline = mock_options.profile ? mock_options.profile->max_inline : UINT32_MAX;
  if (PROFILE_HAS(cuts_inline) && attributes->cap.max_inline_data > max_inline)
    attributes->cap.max_inline_data = max_inline;
  errno = mock_options.has_no_connections ? EOPNOTSUPP : EINVAL;
  struct charge *charge = NULL;
  if (mock_options.has_no_connections ||
      attributes->cap.max_inline_data > (mock_options.has_no_inline ? 0 : max_inline) ||
      fails(call) ||
      !pay(domain->context, SIZE_OF(pair_size, attributes, names_operations), &charge))
    return NULL;
  struct ibv_qp *pair = made_queue(charge, real.verbs.create_qp(domain, attributes));
  if (pair)
    pairs_add(pair);
  return pair;
}

static struct ibv_qp *wrap_ibv_create_qp(struct ibv_pd *domain,
                                         struct ibv_qp_init_attr *attributes) {
  return create_pair(CALL_ibv_create_qp, domain, attributes, false);
}

/* The extended attributes begin with the plain ones. */
static struct ibv_qp *wrap_ibv_create_qp_ex(struct ibv_context *context,
                                            struct ibv_qp_init_attr_ex *extended) {
  errno = EOPNOTSUPP;
  if (PROFILE_LACKS(takes_operations) || extended->pd->context != context)
    return NULL;
  struct ibv_qp_init_attr attributes;
  memcpy(&attributes, extended, sizeof attributes);
  return create_pair(CALL_ibv_create_qp_ex, extended->pd, &attributes,
                     (extended->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) &&
                         extended->send_ops_flags ==
                             (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_READ));
}

static int wrap_ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask) {
  if (fails(CALL_ibv_modify_qp))
    return ENOMEM;
  if (mask & IBV_QP_STATE) {
    pthread_mutex_lock(&lock);
    pair_attributes[attributes->qp_state] = *attributes;
    pthread_mutex_unlock(&lock);
    pairs_note_state(pair, attributes->qp_state);
  }
  struct ibv_qp_attr changed = *attributes;
  if (PROFILE_HAS(ignores_access_flags))
    changed.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  return (PROFILE_HAS(is_iwarp) ? iwarp_modify_qp : real.verbs.modify_qp)(pair, &changed, mask);
}

static int wrap_ibv_query_ece(struct ibv_qp *pair, struct vendor_options *options) {
  if (!mock_options.profile)
    return real.verbs.query_ece(pair, options);
  return PROFILE_HAS(has_ece) ? pairs_query_ece(pair, options) : EOPNOTSUPP;
}

static int wrap_ibv_set_ece(struct ibv_qp *pair, struct vendor_options *options) {
  if (!mock_options.profile)
    return real.verbs.set_ece(pair, options);
  return PROFILE_HAS(has_ece) ? pairs_set_ece(pair, options) : EOPNOTSUPP;
}

static int wrap_ibv_destroy_qp(struct ibv_qp *pair) {
  if (fails(CALL_ibv_destroy_qp) && counts[CALL_ibv_destroy_qp] == mock_options.occurrence)
    return ENOMEM;
  charge_refund(pair);
  pairs_remove(pair);
  live_objects--;
  return real.verbs.destroy_qp(pair);
}

static int wrap_ibv_post_send(struct ibv_qp *pair, struct ibv_send_wr *chain,
                              struct ibv_send_wr **refused) {
  if (fails(CALL_ibv_post_send))
    return ENOMEM;
  for (const struct ibv_send_wr *request = chain; request; request = request->next)
    if ((mock_options.max_message && request->sg_list->length > mock_options.max_message) ||
        (mock_options.has_no_inline && (request->send_flags & IBV_SEND_INLINE)) ||
        (PROFILE_HAS(is_iwarp) && request->opcode == IBV_WR_RDMA_READ &&
         !iwarp_can_read_into(request->sg_list->lkey)))
      return EINVAL;
  return real.verbs.post_send(pair, chain, refused);
}

static void keep_hello(struct rdma_hello *kept, const struct rdma_conn_param *offer) {
  pthread_mutex_lock(&lock);
  memcpy(kept, offer->private_data, sizeof *kept);
  pthread_mutex_unlock(&lock);
}

static int wrap_rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *offer) {
  if (fails(CALL_rdma_accept) || (PROFILE_HAS(is_iwarp) && iwarp_ready_pair(id) != 0))
    return -1;
  keep_hello(&latest_answer, offer);
  struct rdma_conn_param changed = *offer;
  if (mock_options.answer)
    changed.private_data = mock_options.answer;
  return real.cm.accept(id, &changed);
}

static int wrap_rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *offer) {
  if (fails(CALL_rdma_connect))
    return -1;
  keep_hello(&latest_request, offer);
  struct rdma_conn_param changed = *offer;
  if (mock_options.greeting) {
    changed.private_data = mock_options.greeting;
    changed.private_data_len = mock_options.greeting_size;
  }
  return real.cm.connect(id, &changed);
}

/* A request comes with a new id. */
static int wrap_rdma_get_cm_event(struct rdma_event_channel *channel,
                                  struct rdma_cm_event **event) {
  if (fails(CALL_rdma_get_cm_event) || taken(real.cm.get_cm_event(channel, event)) != 0)
    return -1;
  live_objects += (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST;
  if (PROFILE_HAS(is_iwarp))
    iwarp_translate(*event);
  return 0;
}

// NOLINTBEGIN(*-reserved-identifier,cert-dcl*,readability-identifier-naming): the linker's names
__typeof__(rdma_libraries_load) __real_rdma_libraries_load, __wrap_rdma_libraries_load;

/* Going through the van's own lists, it can't compile if a call is left unwrapped. */
pslite_status __wrap_rdma_libraries_load(struct rdma_libraries *libraries, struct error *error) {
  pslite_status status = __real_rdma_libraries_load(libraries, error);
  if (status != PSLITE_OK)
    return status;
  pthread_mutex_lock(&lock);
  if (!real.cm_handle)
    real = *libraries;
  pthread_mutex_unlock(&lock);
#define REPLACE_VERBS(name) libraries->verbs.name = wrap_ibv_##name;
#define REPLACE_CM(name) libraries->cm.name = wrap_rdma_##name;
  VERBS_EXPORTED_CALLS(REPLACE_VERBS)
  VERBS_INLINE_CALLS(REPLACE_VERBS)
  CM_CALLS(REPLACE_CM)
  if (real.verbs.reg_mr_iova2)
    REPLACE_VERBS(reg_mr_iova2)
  if (real.verbs.query_ece) {
    REPLACE_VERBS(query_ece)
    REPLACE_VERBS(set_ece)
  }
  if (mock_options.has_old_kernel) {
    REPLACE_VERBS(is_fork_initialized)
    personality(UNAME26);
  }
  return PSLITE_OK;
}
// NOLINTEND(*-reserved-identifier,cert-dcl*,readability-identifier-naming)
