/* The paths that the values of one exchange take, as far as they touch this member.
 *
 * The values are divided into blocks, and each block has one member as its owner. A block that many
 * members need spreads from its owner to its deputy on each other host (see members.h), and from
 * the deputies to the other members of their hosts. So it enters each host once. The operands of a
 * reduction take the same paths in the other direction, and each deputy combines those of its host.
 * An all-reduce does both. A broadcast has one large block, which passes from host to host and from
 * member to member, so that no member sends many copies. */
#ifndef PSLITE_COMMUNICATOR_PLAN_H
#define PSLITE_COMMUNICATOR_PLAN_H

#include "communicator/state.h"

/* A block that this member sends to another. */
struct outflow {
  struct outflow *next;
  enum request_type type;
  int block, target;
  struct range source;
  const struct inflow *inflow; /* fills `source`; NULL if that is an input */
  size_t sent, in_flight;      /* in pieces */
};

/* An operand that waits for the others of its piece. Its request is answered after them. */
struct held_operand {
  pslite_request *request;
  char *gpu_buffer; /* from the mailbox's arena, or NULL if the request keeps the values */
  size_t gpu_size;
};

struct piece_progress {
  bool is_ready;
  int operand_count;
  struct held_operand *operands; /* indexed by plan_operand_index, or NULL */
};

/* A block that this member receives, or reduces from the operands of several members. */
struct inflow {
  int block;
  size_t size;
  int source;       /* of a block that is not reduced */
  int source_count; /* of a block that is */
  struct range own; /* this member's operand */
  /* A reduction's result goes either to `out`, or straight on to the member `target`. */
  struct range out;
  int target;
  struct outflow *outflows; /* those that send `out` on; they are adjacent in the plan's list */
  size_t ready;             /* how many pieces from the start of `out` are complete */
  size_t piece_count;
  struct piece_progress pieces[];
};

struct plan {
  size_t piece_size;
  size_t window; /* how many pieces one outflow may have in flight */
  struct outflow *outflows;
  size_t outflow_count;
  int block_count;
  bool lacks_memory;
  /* Indexed by block: first the blocks that are copied, and then those that are reduced. */
  struct inflow *inflows[];
};

static inline struct inflow **plan_inflow(struct plan *plan, enum request_type type, int block) {
  return &plan->inflows[block + (type == REQUEST_OPERAND ? plan->block_count : 0)];
}

/* Returns the `piece_shift` that this member asks for. No lock is needed. */
int plan_choose_piece_shift(const struct exchange *exchange);

/* Makes the exchange's plan, unless it has one, and adds the pieces to what the exchange awaits.
 * Returns false if there is no memory. */
bool plan_make(struct exchange *exchange, int piece_shift);

/* No operand may be held. `plan` may be NULL. */
void plan_free(struct plan *plan);

/* Operands are combined in a fixed order: those of this host's members by rank, and then those of
 * the other hosts. These give the number of places in that order, and the place of one member. */
size_t plan_operand_capacity(const struct member_table *members);
size_t plan_operand_index(const struct member_table *members, int rank);

/* Whether the operand that a member sends to this one is a partial result. */
bool plan_is_partial(const struct member_table *members, int source);

#endif
