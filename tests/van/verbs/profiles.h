/* How the providers of real devices differ from Soft-RoCE. Each profile follows the provider's
 * source in rdma-core, and its driver in Linux. Nothing here needs a device. */
#ifndef PSLITE_TESTS_VAN_VERBS_PROFILES_H
#define PSLITE_TESTS_VAN_VERBS_PROFILES_H

#include "base/util.h"

#include <infiniband/verbs.h>

struct profile {
  const char *name;
  uint32_t vendor;
  uint32_t max_inline;
  int max_reads; /* max_qp_rd_atom and max_qp_init_rd_atom; 0: as the real device */
  bool is_iwarp;
  bool has_srq;
  bool has_ece;
  bool takes_operations; /* ibv_create_qp_ex accepts send_ops_flags */
  bool resizes_completions;
  bool crashes_on_failed_resize;
  bool cuts_inline;           /* ibv_create_qp grants `max_inline` to a caller that asks for more */
  bool ignores_access_flags;  /* a queue pair always allows remote READ and WRITE */
  bool crashes_on_failed_srq; /* ibv_poll_cq, once a queue pair with an SRQ has failed */
  bool refuses_receives_in_error;
  bool has_doorbell_page; /* one for each context */

  /* The bytes that each kind of queue pins, before the kernel rounds them up to pages. NULL: none.
   * `names_operations` means that the queue pair is limited to SENDs and READs. */
  size_t (*completions_size)(size_t entries);
  size_t (*srq_size)(size_t entries);
  size_t (*pair_size)(const struct ibv_qp_init_attr *attributes, bool names_operations);
};

extern const struct profile mlx5_profile;    /* ConnectX-5 and later */
extern const struct profile bnxt_re_profile; /* P5 chips, with rdma-core 44 and Linux 6.1 */
extern const struct profile irdma_profile;   /* E810 in RoCE mode */
extern const struct profile iwarp_profile;   /* cxgb4 on a T6 */

#endif
