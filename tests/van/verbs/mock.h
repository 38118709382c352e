/* Wraps the van's tables of verbs and rdmacm calls, over a real device: counts calls and live
 * objects, fails calls, and makes the device look smaller or costlier than it is. A program that
 * uses it links with --wrap=rdma_libraries_load. It holds for the whole process. */
#ifndef PSLITE_TESTS_VAN_VERBS_MOCK_H
#define PSLITE_TESTS_VAN_VERBS_MOCK_H

#include "van/verbs/library.h"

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

  /* Pins memory for each queue, as much as mlx5 does, so that the kernel charges it. */
  bool charges_queues;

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

/* ---- charges.c ---- */

/* Pins `size` bytes and a doorbell page for each context. NULL, with errno, if the kernel refuses.
 */
struct charge *charge_take(struct ibv_context *context, size_t size);

/* Keeps a charge until its queue is refunded; with `queue` NULL, drops it. Preserves errno. */
void charge_assign(struct charge *charge, const void *queue);
void charge_refund(const void *queue);

size_t charge_for_completions(int entries);
size_t charge_for_receives(const struct ibv_srq_attr *attributes);
size_t charge_for_pair(const struct ibv_qp_init_attr *attributes);

/* The tables as they were loaded. */
extern struct rdma_libraries real;

#endif
