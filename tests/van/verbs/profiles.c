#include "van/verbs/profiles.h"

#define PAGE (4 * KIB)

static size_t power_of_two(size_t least) {
  size_t power = 1;
  while (power < least)
    power *= 2;
  return power;
}

/* ---- providers/mlx5: verbs.c and srq.c ---- */

static size_t mlx5_completions(size_t entries) {
  return power_of_two(entries + 1) * 64;
}

/* mlx5_alloc_srq_buf adds a wait queue. */
static size_t mlx5_srq(size_t entries) {
  return power_of_two(2 * entries + 1) * 32;
}

/* _sq_overhead leaves room for the largest operation, which by default binds a memory window. */
static size_t mlx5_pair(const struct ibv_qp_init_attr *attributes, bool names_operations) {
  const struct ibv_qp_cap *cap = &attributes->cap;
  size_t data = max_size(16 * (size_t)cap->max_send_sge,
                         cap->max_inline_data ? round_up(4 + cap->max_inline_data, 16) : 0);
  size_t entry = round_up((names_operations ? 32 : 192) + data, 64);
  size_t receives = cap->max_recv_wr ? max_size(power_of_two(cap->max_recv_wr) * 16, 64) : 0;
  return power_of_two(cap->max_send_wr * entry) + receives;
}

const struct profile mlx5_profile = {.name = "mlx5",
                                     .vendor = 0x02c9,
                                     .max_inline = 316,
                                     .max_reads = 16,
                                     .has_srq = true,
                                     .has_ece = true,
                                     .takes_operations = true,
                                     .resizes_completions = true,
                                     .has_doorbell_page = true,
                                     .completions_size = mlx5_completions,
                                     .srq_size = mlx5_srq,
                                     .pair_size = mlx5_pair};

/* ---- providers/bnxt_re/verbs.c ---- */

static size_t bnxt_re_completions(size_t entries) {
  return power_of_two(entries + 1) * 32;
}

static size_t bnxt_re_ring(size_t entries) {
  return power_of_two(entries + 1) * 128;
}

/* bnxt_re_alloc_queues adds BNXT_RE_FULL_FLAG_DELTA sends, and a record of 16 bytes for each. */
static size_t bnxt_re_pair(const struct ibv_qp_init_attr *attributes, bool names_operations) {
  (void)names_operations;
  size_t sends = power_of_two(attributes->cap.max_send_wr + 1 + 128);
  return round_up(sends * (128 + 16), PAGE) +
         (attributes->srq ? 0 : bnxt_re_ring(attributes->cap.max_recv_wr));
}

const struct profile bnxt_re_profile = {.name = "bnxt_re",
                                        .vendor = 0x14e4,
                                        .max_inline = 96,
                                        .has_srq = true,
                                        .ignores_access_flags = true,
                                        .crashes_on_failed_srq = true,
                                        .refuses_receives_in_error = true,
                                        .completions_size = bnxt_re_completions,
                                        .srq_size = bnxt_re_ring,
                                        .pair_size = bnxt_re_pair};

/* ---- providers/irdma: uverbs.c and uk.c ---- */

#define IRDMA_QUANTUM 32
#define IRDMA_SHADOW_AREA 64

static size_t irdma_completions(size_t entries) {
  return round_up(2 * (entries + 1) * 32, PAGE) + IRDMA_SHADOW_AREA;
}

/* The send queue has IRDMA_SQ_RSVD more quanta, and the receive queue has one more. */
static size_t irdma_pair(const struct ibv_qp_init_attr *attributes, bool names_operations) {
  (void)names_operations;
  const struct ibv_qp_cap *cap = &attributes->cap;
  size_t quanta = cap->max_inline_data > 39 ? 4 : 2;
  return round_up(power_of_two(cap->max_send_wr * quanta + 258) * IRDMA_QUANTUM, PAGE) +
         round_up(power_of_two(cap->max_recv_wr + 1) * IRDMA_QUANTUM, PAGE) + IRDMA_SHADOW_AREA;
}

const struct profile irdma_profile = {.name = "irdma",
                                      .vendor = 0x8086,
                                      .max_inline = 101,
                                      .resizes_completions = true,
                                      .ignores_access_flags = true,
                                      .completions_size = irdma_completions,
                                      .pair_size = irdma_pair};

/* ---- providers/cxgb4, whose queues are the kernel's and are not charged ---- */

const struct profile iwarp_profile = {.name = "iWARP",
                                      .vendor = 0x1425,
                                      .max_inline = 280,
                                      .is_iwarp = true,
                                      .has_srq = true,
                                      .refuses_receives_in_error = true};
