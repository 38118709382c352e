#include "communicator/pieces.h"

#include "communicator/reduction.h"
#include "transport/transport.h"

#include <stdlib.h>
#include <string.h>

/* ---- Sending ---- */

static void send_ready_pieces(struct exchange *exchange, struct outflow *outflow);

static void piece_sent(struct push *push) {
  push->outflow->in_flight--;
  send_ready_pieces(push->exchange, push->outflow);
}

/* Returns false if the outflow can't send now. */
static bool send_next_piece(struct exchange *exchange, struct outflow *outflow) {
  const struct plan *plan = exchange->plan;
  size_t piece = outflow->sent, offset = piece * plan->piece_size;
  if (exchange_has_failed(exchange) || outflow->in_flight == plan->window ||
      offset >= outflow->source.size || (outflow->inflow && piece == outflow->inflow->ready))
    return false;
  outflow->sent++;
  outflow->in_flight++;
  exchange_push(exchange,
                &(struct push){.rank = outflow->target,
                               .block = outflow->block,
                               .piece = piece,
                               .command = piece_command(outflow->type, exchange->piece_shift,
                                                        exchange->number),
                               .values = range_part(outflow->source, offset, plan->piece_size),
                               .done = piece_sent,
                               .outflow = outflow});
  return true;
}

static void send_ready_pieces(struct exchange *exchange, struct outflow *outflow) {
  while (send_next_piece(exchange, outflow)) {
  }
}

bool pieces_plan(struct exchange *exchange, int piece_shift) {
  if (exchange->plan || exchange_has_failed(exchange))
    return !exchange_has_failed(exchange);
  if (plan_make(exchange, piece_shift))
    exchange_check_members(exchange);
  else
    exchange_fail_here(exchange, PSLITE_NO_MEMORY, "out of memory");
  return !exchange_has_failed(exchange);
}

/* The outflows take turns, so that every receiver soon has its first piece. */
void pieces_start(struct exchange *exchange) {
  for (bool has_sent = true; has_sent;) {
    has_sent = false;
    for (struct outflow *outflow = exchange->plan->outflows; outflow; outflow = outflow->next)
      has_sent |= send_next_piece(exchange, outflow);
  }
}

/* A piece of the inflow's output is complete. */
static void pass_on(struct exchange *exchange, struct inflow *inflow, size_t piece) {
  inflow->pieces[piece].is_ready = true;
  while (inflow->ready < inflow->piece_count && inflow->pieces[inflow->ready].is_ready)
    inflow->ready++;
  for (struct outflow *outflow = inflow->outflows; outflow && outflow->inflow == inflow;
       outflow = outflow->next)
    send_ready_pieces(exchange, outflow);
}

/* ---- Finding out where a piece belongs ---- */

/* A piece that is arriving, and a user of its exchange. */
struct arriving_piece {
  struct exchange *exchange;
  struct inflow *inflow;
  int source;
  size_t index;
  size_t size; /* of the values for which it stands */
  struct held_operand operand;
};

static bool belongs_to(const pslite_request *request, const struct exchange *exchange, int source) {
  if (!piece_has_number(request, exchange->number) || exchange_has_failed(exchange))
    return false;
  return request_type_of(request) != REQUEST_MESSAGE ||
         (exchange->call.kind == PSLITE_RECEIVE && exchange->stage == EXCHANGE_AGREED &&
          exchange->peer == source);
}

static struct exchange *find_exchange(struct mailbox *mailbox, const pslite_request *request,
                                      int *source) {
  pslite_communicator **found = hash_table_find(&mailbox->communicators, request->tag);
  if (!found || (*found)->state != COMMUNICATOR_OPEN)
    return NULL;
  *source = (*found)->members.rank_of_worker[request->worker];
  struct exchange_queue *queue =
      request_type_of(request) == REQUEST_MESSAGE ? &(*found)->messages : &(*found)->collectives;
  LIST_EACH (entry, &queue->started) {
    if (*source >= 0 && belongs_to(request, exchange_in_queue(entry), *source))
      return exchange_in_queue(entry);
  }
  return NULL;
}

static bool is_expected(const pslite_request *request, struct arriving_piece *piece) {
  const struct exchange *exchange = piece->exchange;
  struct plan *plan = exchange->plan;
  int block = block_of_key(request->keys[0]);
  struct inflow *inflow = piece->inflow =
      block < plan->block_count ? *plan_inflow(plan, request_type_of(request), block) : NULL;
  piece->index = piece_of_key(request->keys[0]);
  if (!inflow || piece->index >= inflow->piece_count || inflow->pieces[piece->index].is_ready ||
      !exchange->partners[piece->source].awaited ||
      piece_shift_of(request) != exchange->piece_shift)
    return false;
  piece->size = min_size(plan->piece_size, inflow->size - piece->index * plan->piece_size);
  if (request_type_of(request) != REQUEST_OPERAND)
    return piece->source == inflow->source && request->values_size == piece->size;
  bool is_partial = plan_is_partial(members_of(exchange), piece->source);
  return request->values_size == operand_size(&exchange->combiner, is_partial, piece->size);
}

/* Returns false if the piece's exchange has failed. A member sends pieces only when it has seen
 * that all calls agree. So a piece lets this member make its plan before it has seen that itself.
 */
static bool identify(struct mailbox *mailbox, const pslite_request *request,
                     struct arriving_piece *piece) {
  *piece = (struct arriving_piece){0};
  struct exchange *exchange = piece->exchange = find_exchange(mailbox, request, &piece->source);
  if (!exchange)
    return false;
  exchange->users++;
  if (pieces_plan(exchange, piece_shift_of(request)) && is_expected(request, piece))
    return true;
  exchange_fail_here(exchange, PSLITE_PROTOCOL, "it got a piece that it did not expect");
  exchange_release(exchange);
  return false;
}

/* Whether the GPU will be able to sum the inflow's operands. */
static bool sums_on_gpu(const struct exchange *exchange, const struct inflow *inflow) {
  const struct member_table *members = members_of(exchange);
  bool may_get_partials = inflow->block == members->own_rank && members->host_count > 1 &&
                          members->host_count < members->count;
  return exchange->has_kernel && inflow->own.is_on_gpu &&
         inflow->source_count < DEVICE_MAX_ADDENDS &&
         !(may_get_partials && exchange->combiner.widening > 1);
}

/* Whether to copy the piece from the sender's shared memory in the handler. That pays for a block
 * that won't stay in the cache, unless the piece is about to be read again. */
static bool is_copied_in_handler(const pslite_request *request,
                                 const struct arriving_piece *piece) {
  const struct inflow *inflow = piece->inflow;
  if (inflow->size < UNCACHED_SIZE || inflow->outflows || inflow->out.is_on_gpu)
    return false;
  const char *van =
      transport_van(piece->exchange->mailbox->node->server, PSLITE_WORKER, request->worker);
  return van && strcmp(van, "shm") == 0;
}

static char *place_in_output(const struct arriving_piece *piece) {
  return piece->inflow->out.address + piece->index * piece->exchange->plan->piece_size;
}

/* Returns NULL to leave the choice to the transport, which may then show the values in place. */
static char *choose_place(const pslite_request *request, struct arriving_piece *piece) {
  struct exchange *exchange = piece->exchange;
  if (request_type_of(request) != REQUEST_OPERAND)
    return is_copied_in_handler(request, piece) ? NULL : place_in_output(piece);
  if (!sums_on_gpu(exchange, piece->inflow))
    return NULL;
  exchange_unlock(exchange);
  piece->operand.gpu_size = request->values_size;
  piece->operand.gpu_buffer = reduction_take_gpu_buffer(exchange, request->values_size);
  exchange_lock(exchange);
  return exchange_has_failed(exchange) ? NULL : piece->operand.gpu_buffer;
}

void *pieces_place(struct mailbox *mailbox, pslite_request *request) {
  struct arriving_piece piece;
  char *address = NULL;
  mailbox_lock(mailbox);
  if (identify(mailbox, request, &piece)) {
    address = choose_place(request, &piece);
    struct arriving_piece *placed = request->user = address ? malloc(sizeof piece) : NULL;
    if (placed) {
      *placed = piece;
      piece.exchange->partners[piece.source].placed++;
    } else {
      if (address)
        exchange_fail_here(piece.exchange, PSLITE_NO_MEMORY, "out of memory");
      operand_release(mailbox, piece.operand);
      exchange_release(piece.exchange);
    }
  }
  mailbox_unlock(mailbox);
  return request->user ? address : NULL;
}

static struct arriving_piece take_placed(pslite_request *request) {
  struct arriving_piece piece = *(struct arriving_piece *)request->user;
  free(request->user);
  piece.exchange->partners[piece.source].placed--;
  return piece;
}

/* The sender's push has failed too, and the sender reports why. */
void pieces_abandon(struct mailbox *mailbox, pslite_request *request) {
  if (!request->user)
    return;
  mailbox_lock(mailbox);
  struct arriving_piece piece = take_placed(request);
  operand_release(mailbox, piece.operand);
  exchange_release(piece.exchange);
  mailbox_unlock(mailbox);
}

/* ---- Reducing ---- */

/* Lists the operands in their fixed order, and returns how many there are. */
static size_t list_operands(const struct arriving_piece *piece, const struct held_operand *held,
                            struct reduced_range *operands) {
  const struct member_table *members = members_of(piece->exchange);
  size_t count = 0, own_index = plan_operand_index(members, members->own_rank);
  for (size_t i = 0; i < plan_operand_capacity(members); i++) {
    const pslite_request *request = held[i].request;
    if (i == own_index)
      operands[count++] = (struct reduced_range){
          range_part(piece->inflow->own, piece->index * piece->exchange->plan->piece_size,
                     piece->size),
          false};
    else if (request)
      operands[count++] = (struct reduced_range){
          {(char *)request->values, request->values_size, held[i].gpu_buffer != NULL},
          request->values_size != piece->size};
  }
  return count;
}

/* Finds room for a result that goes straight on to another member. `holder` then owns that room. */
static pslite_status find_room(const struct arriving_piece *piece, struct reduced_range *result,
                               struct held_operand *holder, struct error *error) {
  const struct exchange *exchange = piece->exchange;
  result->is_partial = piece->inflow->block != members_of(exchange)->own_rank;
  size_t size = holder->gpu_size =
      operand_size(&exchange->combiner, result->is_partial, piece->size);
  if (sums_on_gpu(exchange, piece->inflow))
    holder->gpu_buffer = reduction_take_gpu_buffer(exchange, size);
  void *address = holder->gpu_buffer;
  pslite_status status =
      address ? PSLITE_OK
              : public_result(pslite_reply_buffer(holder->request, size, &address), error);
  result->range = (struct range){address, size, holder->gpu_buffer != NULL};
  return status;
}

/* Runs without the lock. Releases the operands, except for the request that `push` holds. */
static pslite_status reduce_piece(const struct arriving_piece *piece, struct held_operand *held,
                                  struct push *push, struct error *error) {
  const struct exchange *exchange = piece->exchange;
  size_t capacity = plan_operand_capacity(members_of(exchange));
  struct reduced_range *operands = malloc(capacity * sizeof *operands), result = {0};
  pslite_status status = operands ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  if (piece->inflow->out.size)
    result.range =
        range_part(piece->inflow->out, piece->index * exchange->plan->piece_size, piece->size);
  else if (status == PSLITE_OK)
    status = find_room(piece, &result, &push->held, error);
  if (status == PSLITE_OK)
    status = reduction_run(exchange, operands, list_operands(piece, held, operands), piece->size,
                           result, error);
  push->values = result.range;
  push->command = piece_command(result.is_partial ? REQUEST_OPERAND : REQUEST_COPY,
                                exchange->piece_shift, exchange->number);
  for (size_t i = 0; i < capacity; i++) {
    if (held[i].request == push->held.request)
      held[i].request = NULL;
    operand_release(exchange->mailbox, held[i]);
  }
  free(operands);
  free(held);
  return status;
}

/* A result that goes straight on holds the last operand's request until it has arrived. That slows
 * the senders down to the pace of the result's receiver. */
static void complete_piece(const struct arriving_piece *piece) {
  struct exchange *exchange = piece->exchange;
  struct inflow *inflow = piece->inflow;
  struct held_operand *held = inflow->pieces[piece->index].operands;
  inflow->pieces[piece->index].operands = NULL;
  struct push push = {.rank = inflow->target,
                      .block = inflow->block,
                      .piece = piece->index,
                      .held.request = inflow->out.size ? NULL : piece->operand.request};
  struct error error;
  exchange_unlock(exchange);
  pslite_status status = reduce_piece(piece, held, &push, &error);
  exchange_lock(exchange);
  exchange_fail_here(exchange, status, error.text);
  if (inflow->out.size)
    pass_on(exchange, inflow, piece->index);
  else
    exchange_push(exchange, &push);
}

/* The last operand of a piece is read where it lies. The others must outlast the handler. */
static void take_operand(struct arriving_piece *piece) {
  struct exchange *exchange = piece->exchange;
  const struct member_table *members = members_of(exchange);
  struct piece_progress *progress = &piece->inflow->pieces[piece->index];
  if (progress->operand_count + 1 < piece->inflow->source_count && !piece->operand.gpu_buffer) {
    exchange_unlock(exchange);
    pslite_status status = pslite_keep_values(piece->operand.request);
    exchange_lock(exchange);
    exchange_fail_here(exchange, status, pslite_last_error());
  }
  if (!exchange_has_failed(exchange) && !progress->operands &&
      !(progress->operands = calloc(plan_operand_capacity(members), sizeof *progress->operands)))
    exchange_fail_here(exchange, PSLITE_NO_MEMORY, "out of memory");
  if (exchange_has_failed(exchange) || !progress->operands) {
    operand_release(exchange->mailbox, piece->operand);
    return;
  }
  progress->operands[plan_operand_index(members, piece->source)] = piece->operand;
  if (++progress->operand_count == piece->inflow->source_count)
    complete_piece(piece);
}

/* The sender of a piece for a failed collective learns the cause from an abort. */
static void answer(pslite_request *request, bool has_failed) {
  if (has_failed && request_type_of(request) == REQUEST_MESSAGE)
    (void)pslite_reject(request, "the receive has failed, timed out or been cancelled");
  else
    (void)pslite_reply(request, NULL);
}

void pieces_handle(struct mailbox *mailbox, pslite_request *request) {
  bool is_operand = request_type_of(request) == REQUEST_OPERAND;
  bool was_placed = request->user != NULL;
  struct arriving_piece piece;
  mailbox_lock(mailbox);
  if (was_placed) {
    piece = take_placed(request);
  } else if (!identify(mailbox, request, &piece)) {
    mailbox_unlock(mailbox);
    answer(request, true);
    return;
  }
  struct exchange *exchange = piece.exchange;
  exchange_await(exchange, piece.source, -1);
  if (is_operand) {
    piece.operand.request = request;
    take_operand(&piece);
  } else {
    bool has_failed = exchange_has_failed(exchange);
    exchange_unlock(exchange);
    if (!was_placed)
      copy_uncached(place_in_output(&piece), request->values, piece.size);
    answer(request, has_failed);
    exchange_lock(exchange);
    pass_on(exchange, piece.inflow, piece.index);
  }
  exchange_release(exchange);
  mailbox_unlock(mailbox);
}
