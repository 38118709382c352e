#include "communicator/agreement.h"

#include "communicator/describe.h"
#include "communicator/group_sum.h"
#include "communicator/pieces.h"
#include "communicator/reduction.h"

#include <stdlib.h>
#include <string.h>

static struct announcement announcement_for(const struct exchange *exchange, int rank) {
  struct announcement call = exchange->call;
  call.number = exchange->number;
  call.sends = exchange->partners[rank].sent.size;
  call.expects = exchange->partners[rank].received.size;
  return call;
}

static size_t inline_size(const struct exchange *exchange, struct range range) {
  return is_inline(exchange, range.size) ? range.size : 0;
}

/* ---- When all calls agree ---- */

static struct range payload_from(const struct exchange *exchange, int rank) {
  const struct partner *partner = &exchange->partners[rank];
  return partner->announcement
             ? (struct range){partner->announcement->payload, partner->received.size, false}
             : partner->sent;
}

static pslite_status reduce_payloads(const struct exchange *exchange, struct range out,
                                     struct error *error) {
  size_t count = (size_t)members_of(exchange)->count;
  struct reduced_range *operands = calloc(count, sizeof *operands);
  if (!operands)
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  for (size_t rank = 0; rank < count; rank++)
    operands[rank].range = payload_from(exchange, (int)rank);
  pslite_status status =
      reduction_run(exchange, operands, count, out.size, (struct reduced_range){out, false}, error);
  free(operands);
  return status;
}

static bool combines(const struct exchange *exchange) {
  return kind_reduces(exchange->call.kind) && members_of(exchange)->count > 1;
}

/* Writes the outputs whose values came with the announcements. Runs without the lock. */
static pslite_status deliver_payloads(const struct exchange *exchange, struct error *error) {
  struct range out = exchange->partners[0].received;
  if (combines(exchange))
    return inline_size(exchange, out) ? reduce_payloads(exchange, out, error) : PSLITE_OK;
  pslite_status status = PSLITE_OK;
  for (int rank = 0; rank < members_of(exchange)->count && status == PSLITE_OK; rank++) {
    out = exchange->partners[rank].received;
    if (inline_size(exchange, out))
      status = exchange_copy(exchange, out, payload_from(exchange, rank), error);
  }
  return status;
}

/* The helper thread copies a large block from this member to itself, while the others travel. */
static void start_own_copy(struct exchange *exchange) {
  const struct partner *own = &exchange->partners[members_of(exchange)->own_rank];
  if (combines(exchange) || is_inline(exchange, own->sent.size) ||
      own->sent.address == own->received.address)
    return;
  exchange->users++;
  list_append(&exchange->mailbox->copying, &exchange->copy_entry);
  wakeup_all(&exchange->mailbox->wakeup);
}

static void move_values(struct exchange *exchange) {
  exchange->stage = EXCHANGE_AGREED;
  if (exchange->group) {
    group_sum_start(exchange);
    return;
  }
  if (!pieces_plan(exchange, exchange->piece_shift))
    return;
  start_own_copy(exchange);
  pieces_start(exchange);
  struct error error;
  exchange_unlock(exchange);
  pslite_status status = deliver_payloads(exchange, &error);
  exchange_lock(exchange);
  exchange_fail_here(exchange, status, error.text);
}

/* If the balances don't add up to 0, two other members disagree on a size. They will send an abort
 * that says so. */
static void count_announcement(struct exchange *exchange, const struct announcement *call) {
  const struct member_table *members = members_of(exchange);
  exchange->balance += call->balance;
  group_sum_hear(exchange, call);
  if (call->piece_shift < exchange->piece_shift)
    exchange->piece_shift = call->piece_shift;
  if (--exchange->unheard || exchange_has_failed(exchange))
    return;
  if (!exchange->balance) {
    move_values(exchange);
    return;
  }
  for (int rank = 0; rank < members->count; rank++)
    exchange_await(exchange, rank, rank != members->own_rank);
  exchange_check_members(exchange);
}

/* ---- Hearing ---- */

static pslite_status check_announcement(const struct exchange *exchange,
                                        const struct notice *notice, int rank,
                                        struct error *error) {
  const struct announcement *theirs = &notice->call;
  struct announcement ours = announcement_for(exchange, rank < 0 ? 0 : rank);
  pslite_status status = compare_announcements(&ours, theirs, error);
  if (status == PSLITE_OK &&
      (rank < 0 || rank == ours.rank || exchange->partners[rank].announcement ||
       theirs->piece_shift < MIN_PIECE_SHIFT ||
       notice->payload_size != inline_size(exchange, exchange->partners[rank].received)))
    return FAIL(error, PSLITE_PROTOCOL, "worker %d sent a malformed announcement", notice->worker);
  return status;
}

/* The caller is a user. */
static void take_notice(struct exchange *exchange, struct notice *notice) {
  int rank = members_of(exchange)->rank_of_worker[notice->worker];
  struct error error;
  pslite_status status =
      notice->type == REQUEST_ABORT
          ? FAIL(&error, (pslite_status)notice->call.status, "%s", notice->payload)
          : check_announcement(exchange, notice, rank, &error);
  if (status != PSLITE_OK) {
    exchange_fail(exchange, status, error.text);
    free(notice);
    return;
  }
  exchange->partners[rank].announcement = notice;
  exchange_await(exchange, rank, -1);
  count_announcement(exchange, &notice->call);
}

static struct exchange *find_in(struct list *exchanges, uint64_t number) {
  LIST_EACH (entry, exchanges) {
    struct exchange *exchange = exchange_in_queue(entry);
    if (exchange->number >= number)
      return exchange->number == number ? exchange : NULL;
  }
  return NULL;
}

void agreement_hear(pslite_communicator *communicator, struct notice *notice) {
  struct exchange_queue *queue = &communicator->collectives;
  uint64_t number = notice->call.number;
  struct exchange *exchange = find_in(&queue->started, number);
  if (!exchange)
    exchange = find_in(&queue->waiting, number);
  if (exchange && (exchange->stage >= EXCHANGE_STARTED || notice->type == REQUEST_ABORT)) {
    exchange->users++;
    take_notice(exchange, notice);
    exchange_release(exchange);
  } else if (exchange || number >= queue->next_number) {
    list_append(&communicator->early_notices, &notice->entry);
  } else {
    free(notice);
  }
}

/* ---- Announcing ---- */

static uint64_t hash_size(int from, int to, size_t size) {
  return hash_next(hash_next((uint64_t)from << 32, (uint64_t)to), size);
}

static uint64_t balance_of(const struct exchange *exchange) {
  int own_rank = members_of(exchange)->own_rank;
  uint64_t balance = 0;
  for (int rank = 0; rank < members_of(exchange)->count; rank++)
    balance += hash_size(own_rank, rank, exchange->partners[rank].sent.size) -
               hash_size(rank, own_rank, exchange->partners[rank].received.size);
  return balance;
}

static size_t announcement_size(const struct exchange *exchange, int rank) {
  return sizeof exchange->call + inline_size(exchange, exchange->partners[rank].sent);
}

/* The other members, starting after this one. */
static int nth_other(const struct exchange *exchange, int index) {
  return (members_of(exchange)->own_rank + index) % members_of(exchange)->count;
}

/* Writes the announcements for the other members one after another. An input that several of them
 * get is read only once, because it may be on a GPU. Runs without the lock. */
static pslite_status write_announcements(struct exchange *exchange, uint64_t balance,
                                         struct error *error) {
  size_t total = 1;
  for (int i = 1; i < members_of(exchange)->count; i++)
    total += announcement_size(exchange, nth_other(exchange, i));
  char *next = exchange->announcements = malloc(total);
  pslite_status status = next ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "out of memory");
  struct range latest_input = {0}, latest_copy = {0};
  for (int i = 1; i < members_of(exchange)->count && status == PSLITE_OK; i++) {
    int rank = nth_other(exchange, i);
    struct announcement call = announcement_for(exchange, rank);
    call.balance = balance;
    struct range input = exchange->partners[rank].sent;
    input.size = inline_size(exchange, input);
    struct range copy = {mempcpy(next, &call, sizeof call), input.size, false};
    bool is_repeated = input.address == latest_input.address && input.size == latest_input.size;
    status = exchange_copy(exchange, copy, is_repeated ? latest_copy : input, error);
    latest_input = input;
    latest_copy = copy;
    next = copy.address + copy.size;
  }
  return status;
}

/* This member's own announcement counts last, because the outputs may overwrite the inputs. */
static void announce(struct exchange *exchange) {
  struct announcement own = exchange->call;
  struct error error;
  exchange_unlock(exchange);
  own.balance = balance_of(exchange);
  pslite_status status = write_announcements(exchange, own.balance, &error);
  exchange_lock(exchange);
  exchange_fail_here(exchange, status, error.text);
  char *next = exchange->announcements;
  for (int i = 1; i < members_of(exchange)->count && !exchange_has_failed(exchange); i++) {
    int rank = nth_other(exchange, i);
    struct range values = {next, announcement_size(exchange, rank), false};
    exchange_push(exchange,
                  &(struct push){.rank = rank, .command = REQUEST_ANNOUNCE, .values = values});
    next += values.size;
  }
  count_announcement(exchange, &own);
}

static void start(struct exchange *exchange) {
  pslite_communicator *communicator = exchange->communicator;
  const struct member_table *members = &communicator->members;
  list_remove(&exchange->queue_entry);
  list_append(&communicator->collectives.started, &exchange->queue_entry);
  exchange->stage = EXCHANGE_STARTED;
  exchange->users++;
  exchange->unheard = members->count;
  for (int rank = 0; rank < members->count; rank++)
    exchange_await(exchange, rank, rank != members->own_rank);
  LIST_EACH (entry, &communicator->early_notices) {
    if (notice_at(entry)->call.number == exchange->number) {
      list_remove(entry);
      take_notice(exchange, notice_at(entry));
    }
  }
  exchange_check_members(exchange);
  if (!exchange_has_failed(exchange))
    announce(exchange);
  exchange_release(exchange);
}

void agreement_start_waiting(pslite_communicator *communicator) {
  struct exchange_queue *queue = &communicator->collectives;
  while (!list_empty(&queue->waiting)) {
    struct exchange *next = exchange_in_queue(queue->waiting.next);
    if (next->stage != EXCHANGE_QUEUED || exchange_has_failed(next) ||
        (!list_empty(&queue->started) &&
         next->number - exchange_in_queue(queue->started.next)->number >= MAX_ANNOUNCED))
      return;
    start(next);
  }
}
