/* Wraps the van's tables of verbs and rdmacm calls, over a real device: counts calls and live
 * objects, fails calls, and makes the device look smaller or costlier than it is. A program that
 * uses it links with --wrap=rdma_libraries_load. It holds for the whole process. */
#ifndef PSLITE_TESTS_VAN_VERBS_MOCK_H
#define PSLITE_TESTS_VAN_VERBS_MOCK_H

#include "van/verbs/library.h"
#include "van/verbs/profiles.h"
#include "van/verbs/wire.h"

#define MOCK_VERBS_NUMBER(name) CALL_ibv_##name,
#define MOCK_CM_NUMBER(name) CALL_rdma_##name,
enum call {
  NO_CALL,
  VERBS_EXPORTED_CALLS(MOCK_VERBS_NUMBER) VERBS_INLINE_CALLS(MOCK_VERBS_NUMBER)
      CM_CALLS(MOCK_CM_NUMBER) CALL_COUNT
};

/* Zero changes nothing. */
struct mock_options {
  /* Fails the `occurrence`th such call, from 1; with `lasting`, all later ones too. A call that
   * frees something does so all the same, except ibv_destroy_qp, which the van tries again. */
  enum call failing;
  unsigned occurrence;
  bool lasting;

  /* Makes the device act as that provider's. What the provider pins for its queues is really
   * pinned, so that the kernel charges it. */
  const struct profile *profile;
  uint32_t ece_options; /* that the queue pairs made from now on support */
  int vector_count;     /* of the completion vectors */

  bool has_old_kernel; /* which does not copy pinned pages on fork; set it before any van opens */
  bool has_no_devices;
  bool has_port_down;
  bool has_no_addresses;
  bool has_no_connections; /* of type RC */
  bool has_no_inline;
  size_t max_region;
  uint32_t max_message;
  int max_completions;

  /* Replaces the private data of rdma_connect, with `greeting_size` bytes. */
  const void *greeting;
  uint8_t greeting_size;
  const struct rdma_hello *answer; /* replaces that of rdma_accept */
};

/* Set it while no other thread is in the van. */
extern struct mock_options mock_options;

const char *mock_call_name(enum call call);

/* How often a call that can fail was made; 0 for the others. */
unsigned mock_count(enum call call);

/* Objects made and not freed, and events taken and not acknowledged. */
int mock_live_objects(void);

/* The access flags of all registrations so far, joined. */
unsigned mock_access_granted(void);

/* The attributes of the latest ibv_modify_qp that led to `state`. */
struct ibv_qp_attr mock_pair_attributes(enum ibv_qp_state state);

/* The private data that the van gave to the latest rdma_connect, and to the latest rdma_accept. */
struct rdma_hello mock_latest_request(void);
struct rdma_hello mock_latest_answer(void);

/* A bit for each completion vector that a queue with a channel has used since the last call. */
unsigned mock_take_vectors(void);

/* ---- pairs.c ---- */

void pairs_add(struct ibv_qp *pair);
void pairs_remove(const struct ibv_qp *pair);
void pairs_note_state(const struct ibv_qp *pair, enum ibv_qp_state entered);
bool pairs_has_failed(const struct ibv_qp *pair);

/* Aborts where bnxt_re's ibv_poll_cq would crash. */
void pairs_flush_as_bnxt_re(const struct ibv_cq *queue);

/* mlx5's ibv_query_ece and ibv_set_ece. */
int pairs_query_ece(struct ibv_qp *pair, struct vendor_options *options);
int pairs_set_ece(struct ibv_qp *pair, const struct vendor_options *options);

/* ---- iwarp.c ---- */

int iwarp_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attributes, int *mask);
int iwarp_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *attributes, int mask);

/* Does the kernel's part of an accept. Returns 0, or -1 with errno. */
int iwarp_ready_pair(struct rdma_cm_id *id);

/* Turns an event into the one that iWARP would give. */
void iwarp_translate(struct rdma_cm_event *event);

/* The answer to a READ arrives as a remote write, which the local region must allow. */
void iwarp_note_registration(const struct ibv_mr *registration, unsigned access);
bool iwarp_can_read_into(uint32_t key);

/* ---- charges.c ---- */

/* Pins `size` bytes, and the profile's doorbell page. NULL, with errno, if the kernel refuses. */
struct charge *charge_take(struct ibv_context *context, size_t size);

/* Keeps a charge until its queue is refunded; with `queue` NULL, drops it. Preserves errno. */
void charge_assign(struct charge *charge, const void *queue);
void charge_refund(const void *queue);

/* The tables as they were loaded. */
extern struct rdma_libraries real;

#endif
