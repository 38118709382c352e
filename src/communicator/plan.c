#include "communicator/plan.h"

#include "transport/link/shared.h"

#include <stdlib.h>

/* A piece in host memory stays in the cache while it is passed on. One on a GPU is larger, because
 * each copy between GPUs has a high fixed cost. */
#define HOST_PIECE_SIZE (512 * KIB)
#define GPU_PIECE_SIZE (8 * MIB)

#define MIN_WINDOW 2
#define MAX_WINDOW 128

/* With the default window of a link, the outflows of a member share this many pieces in flight. */
#define USUAL_PIECES 16

int plan_choose_piece_shift(const struct exchange *exchange) {
  bool uses_gpu = exchange->gpu.kind != DEVICE_NONE;
  size_t size = uses_gpu ? GPU_PIECE_SIZE : HOST_PIECE_SIZE;
  if (kind_reduces(exchange->call.kind)) {
    /* Operands wait for each other in the receiver's memory. */
    size_t in_flight = MIN_WINDOW * (size_t)members_of(exchange)->count;
    size_t room = exchange->mailbox->node->settings.hold_limit / MAX_ANNOUNCED / 4;
    size = min_size(size, room / max_size(in_flight, USUAL_PIECES));
    size = min_size(size, (uses_gpu ? GPU_ARENA_SIZE / 2 : 16 * MIB) / in_flight);
  }
  return 63 - __builtin_clzl(max_size(size, (size_t)1 << MIN_PIECE_SHIFT));
}

static int own_host(const struct member_table *members) {
  return members->by_rank[members->own_rank].host;
}

size_t plan_operand_capacity(const struct member_table *members) {
  return (size_t)members_on_host(members, own_host(members)) + (size_t)members->host_count;
}

size_t plan_operand_index(const struct member_table *members, int rank) {
  const struct communicator_member *member = &members->by_rank[rank];
  int host = own_host(members);
  return (size_t)(member->host == host ? member->position
                                       : members_on_host(members, host) + member->host);
}

bool plan_is_partial(const struct member_table *members, int source) {
  int host = members->by_rank[source].host;
  return host != own_host(members) && members_on_host(members, host) > 1;
}

/* ---- Adding flows. After a lack of memory, the functions accept NULL for an inflow. ---- */

static void add_outflow(struct exchange *exchange, enum request_type type, int block,
                        struct range source, struct inflow *inflow, int target) {
  struct plan *plan = exchange->plan;
  struct outflow *outflow = malloc(sizeof *outflow);
  plan->lacks_memory |= !outflow;
  if (!outflow)
    return;
  *outflow = (struct outflow){plan->outflows, type, block, target, source, inflow, 0, 0};
  plan->outflows = outflow;
  plan->outflow_count++;
  if (inflow)
    inflow->outflows = outflow;
}

static struct inflow *add_inflow(struct exchange *exchange, enum request_type type, int block,
                                 size_t size) {
  struct plan *plan = exchange->plan;
  size_t piece_count = (size - 1) / plan->piece_size + 1;
  struct inflow *inflow = calloc(1, sizeof *inflow + piece_count * sizeof *inflow->pieces);
  plan->lacks_memory |= !inflow;
  if (inflow)
    *inflow = (struct inflow){.block = block, .size = size, .piece_count = piece_count};
  return *plan_inflow(plan, type, block) = inflow;
}

static void add_source(struct exchange *exchange, struct inflow *inflow, int source) {
  if (!inflow || source == members_of(exchange)->own_rank)
    return;
  inflow->source_count++;
  exchange_await(exchange, source, (ptrdiff_t)inflow->piece_count);
}

static struct inflow *receive_block(struct exchange *exchange, int block, struct range out,
                                    int source) {
  struct inflow *inflow = add_inflow(exchange, REQUEST_COPY, block, out.size);
  if (inflow) {
    inflow->out = out;
    inflow->source = source;
    exchange_await(exchange, source, (ptrdiff_t)inflow->piece_count);
  }
  return inflow;
}

/* ---- The paths of one block ---- */

/* On the owner, `range` is an input, or the output that `filling` fills. Elsewhere it is an output.
 */
static void spread_block(struct exchange *exchange, int owner, struct range range,
                         struct inflow *filling) {
  const struct member_table *members = members_of(exchange);
  int rank = members->own_rank, host = own_host(members), deputy = deputy_of(members, owner, host);
  if (rank != owner)
    filling = receive_block(exchange, owner, range, rank == deputy ? owner : deputy);
  for (int i = 1; rank == deputy && i < members_on_host(members, host); i++)
    add_outflow(exchange, REQUEST_COPY, owner, range, filling,
                member_at(members, host, members->by_rank[rank].position + i));
  for (int i = 1; rank == owner && i < members->host_count; i++)
    add_outflow(exchange, REQUEST_COPY, owner, range, filling,
                deputy_of(members, owner, (host + i) % members->host_count));
}

/* The owner puts the result in `out` if it is `receiver`, and otherwise sends it there. Returns the
 * inflow if this member is the owner. */
static struct inflow *reduce_block(struct exchange *exchange, int owner, struct range own,
                                   struct range out, int receiver) {
  const struct member_table *members = members_of(exchange);
  int rank = members->own_rank, host = own_host(members), deputy = deputy_of(members, owner, host);
  if (rank != deputy || (rank != owner && members_on_host(members, host) == 1)) {
    add_outflow(exchange, REQUEST_OPERAND, owner, own, NULL, rank == deputy ? owner : deputy);
    return NULL;
  }
  struct inflow *inflow = add_inflow(exchange, REQUEST_OPERAND, owner, own.size);
  if (!inflow)
    return NULL;
  inflow->own = own;
  inflow->target = rank == owner ? receiver : owner;
  if (inflow->target == rank)
    inflow->out = out;
  for (int i = 0; i < members_on_host(members, host); i++)
    add_source(exchange, inflow, member_at(members, host, i));
  for (int other = 0; rank == owner && other < members->host_count; other++)
    add_source(exchange, inflow, deputy_of(members, owner, other));
  return rank == owner ? inflow : NULL;
}

/* The hosts form a chain if the block has enough pieces to keep all of them busy. Otherwise they
 * form a binary tree, which is shorter. The members of a host always form a chain. */
static void broadcast_block(struct exchange *exchange, int root, struct range range) {
  const struct member_table *members = members_of(exchange);
  int hosts = members->host_count, host = own_host(members), count = members_on_host(members, host);
  int arity = range.size / exchange->plan->piece_size >= 2 * (size_t)hosts ? 1 : 2;
  int root_host = members->by_rank[root].host, place = (host + hosts - root_host) % hosts;
  int rank = members->own_rank, position = members->by_rank[rank].position;
  int deputy = deputy_of(members, root, host);
  int parent_host = (root_host + (place ? place - 1 : 0) / arity) % hosts;
  int source = rank == deputy ? deputy_of(members, root, parent_host)
                              : member_at(members, host, position + count - 1);
  struct inflow *inflow = rank == root ? NULL : receive_block(exchange, root, range, source);
  if (member_at(members, host, position + 1) != deputy)
    add_outflow(exchange, REQUEST_COPY, root, range, inflow,
                member_at(members, host, position + 1));
  for (int next = arity * place + 1; rank == deputy && next <= arity * (place + 1) && next < hosts;
       next++)
    add_outflow(exchange, REQUEST_COPY, root, range, inflow,
                deputy_of(members, root, (root_host + next) % hosts));
}

/* ---- The blocks of each kind of operation ---- */

/* Returns one member's share of a tensor that is divided evenly. */
static struct range slice_of(struct range whole, int rank, int count) {
  size_t size = round_up((whole.size - 1) / (size_t)count + 1, CACHE_LINE);
  return range_part(whole, min_size((size_t)rank * size, whole.size), size);
}

static void plan_all_reduce(struct exchange *exchange, int owner) {
  const struct partner *partner = &exchange->partners[owner];
  int count = members_of(exchange)->count;
  struct range own = slice_of(partner->sent, owner, count);
  struct range out = slice_of(partner->received, owner, count);
  if (own.size)
    spread_block(exchange, owner, out, reduce_block(exchange, owner, own, out, owner));
}

/* The members share the work, unless the root has only one operand to add to its own. */
static void plan_reduce(struct exchange *exchange, int owner) {
  const struct member_table *members = members_of(exchange);
  int root = exchange->call.root;
  struct range own = exchange->partners[root].sent, out = exchange->partners[root].received;
  if (members->count > 2) {
    own = slice_of(own, owner, members->count);
    out = out.size ? slice_of(out, owner, members->count) : out;
  } else if (owner != root) {
    return;
  }
  if (own.size)
    reduce_block(exchange, owner, own, out, root);
  if (out.size && owner != root)
    receive_block(exchange, owner, out, owner);
}

static bool is_large(const struct exchange *exchange, struct range range) {
  return !is_inline(exchange, range.size);
}

/* The bytes between this member and one other take the direct way. */
static void plan_pair(struct exchange *exchange, enum request_type type, int rank) {
  const struct partner *partner = &exchange->partners[rank];
  if (is_large(exchange, partner->sent))
    add_outflow(exchange, type, members_of(exchange)->own_rank, partner->sent, NULL, rank);
  if (is_large(exchange, partner->received))
    receive_block(exchange, rank, partner->received, rank);
}

static void plan_block(struct exchange *exchange, int owner) {
  const struct partner *partner = &exchange->partners[owner];
  bool is_own = owner == members_of(exchange)->own_rank;
  int other = owner == 0 ? 1 : 0;
  struct range spread = is_own ? exchange->partners[other].sent : partner->received;
  switch (exchange->call.kind) {
  case PSLITE_ALL_REDUCE:
    if (is_large(exchange, partner->sent))
      plan_all_reduce(exchange, owner);
    break;
  case PSLITE_REDUCE:
    if (is_large(exchange, exchange->partners[exchange->call.root].sent))
      plan_reduce(exchange, owner);
    break;
  case PSLITE_REDUCE_SCATTER:
    if (is_large(exchange, partner->sent))
      reduce_block(exchange, owner, partner->sent, partner->received, owner);
    break;
  case PSLITE_ALL_GATHER:
    if (is_large(exchange, spread))
      spread_block(exchange, owner, spread, NULL);
    break;
  case PSLITE_BROADCAST:
    if (owner == exchange->call.root && is_large(exchange, spread))
      broadcast_block(exchange, owner, spread);
    break;
  default:
    if (!is_own)
      plan_pair(exchange, REQUEST_COPY, owner);
  }
}

/* A member has about two windows of a link in flight. That is enough to fill the link, and little
 * enough for waiting operands to stay in the cache. */
static size_t choose_window(const struct exchange *exchange) {
  const struct plan *plan = exchange->plan;
  size_t pieces = 2 * (size_t)exchange->mailbox->node->worker->largest_window /
                  max_size(plan->piece_size, HOST_PIECE_SIZE);
  size_t sharers = max_size(kind_reduces(exchange->call.kind) ? (size_t)plan->block_count : 0, 1);
  return min_size(max_size(pieces / max_size(plan->outflow_count, sharers), MIN_WINDOW),
                  MAX_WINDOW);
}

bool plan_make(struct exchange *exchange, int piece_shift) {
  if (exchange->plan)
    return true;
  const struct member_table *members = members_of(exchange);
  struct plan *plan = exchange->plan =
      calloc(1, sizeof *plan + 2 * (size_t)members->count * sizeof(struct inflow *));
  if (!plan)
    return false;
  exchange->piece_shift = piece_shift;
  plan->piece_size = (size_t)1 << piece_shift;
  plan->block_count = members->count;
  /* Each member starts with another block, so that they don't all send to the same member first. */
  if (kind_is_message(exchange->call.kind))
    plan_pair(exchange, REQUEST_MESSAGE, exchange->peer);
  else if (members->count > 1)
    for (int i = 0; i < members->count; i++)
      plan_block(exchange, (members->own_rank + i) % members->count);
  plan->window = choose_window(exchange);
  return !plan->lacks_memory;
}

void plan_free(struct plan *plan) {
  if (!plan)
    return;
  for (struct outflow *outflow = plan->outflows, *next; outflow; outflow = next) {
    next = outflow->next;
    free(outflow);
  }
  for (int i = 0; i < 2 * plan->block_count; i++)
    free(plan->inflows[i]);
  free(plan);
}
