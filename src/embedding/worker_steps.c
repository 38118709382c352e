/* The steps of each kind of operation. protocol.h describes the requests that they send. */
#include "base/text.h"
#include "embedding/worker.h"

#include <stdlib.h>
#include <string.h>

/* How long a worker that gives up a round waits to hear why from the servers. */
#define ABORT_TIMEOUT (2 * SECOND)

static void send_to_all(struct table_operation *operation, struct exchange exchange) {
  table_piece_take_none(operation);
  table_exchange(operation, exchange);
}

static uint64_t sum_counts(const struct table_operation *operation) {
  uint64_t sum = 0;
  for (int server = 0; server < operation->part_count; server++)
    sum += operation->parts[server].reply ? operation->parts[server].reply->count : 0;
  return sum;
}

static pslite_status add_counts(struct table_operation *operation, struct error *error) {
  (void)error;
  operation->found_count += sum_counts(operation);
  return PSLITE_OK;
}

/* Between two steps, no other thread changes the failure. */
static bool has_failed(const struct table_operation *operation) {
  return operation->failure.status != PSLITE_OK;
}

/* ---- Declaring ---- */

static void end_declaration(struct table_operation *operation) {
  pslite_node *node = operation->table->node;
  pslite_status status = operation->failure.status;
  bool lacks_host = (status == PSLITE_FINISHED || status == PSLITE_TIMED_OUT) &&
                    !atomic_load(&node->takes_no_requests);
  for (int server = 0; lacks_host && server < operation->part_count; server++) {
    const struct operation_part *part = &operation->parts[server];
    if (!part->is_sent || part->reply || part->has_moved)
      continue;
    struct error error;
    error_set(&error, "%s hosts no tables: it has ",
              cluster_member_name(node->cluster, PSLITE_SERVER, server).text);
    if (status == PSLITE_FINISHED)
      text_append(error.text, sizeof error.text, "called pslite_finish");
    else
      text_append(error.text, sizeof error.text, "not answered for %s (PSLITE_PEER_TIMEOUT)",
                  duration_text(node_hosting_timeout(node)).text);
    failure_clear(&operation->failure);
    failure_format(&operation->failure, PSLITE_UNAVAILABLE, "%s.\n  " TABLE_HOSTING_FIX,
                   error.text);
    break;
  }
  table_operation_complete(operation);
}

static void declare_everywhere(struct table_operation *operation) {
  if (table_operation_must_stop(operation)) {
    end_declaration(operation);
    return;
  }
  for (int server = 0; server < operation->part_count; server++)
    if (operation->parts[server].reply)
      atomic_store(&operation->table->first_epoch, operation->parts[server].reply->number);
  send_to_all(operation,
              (struct exchange){TABLE_DECLARE, .is_last = true, .next = end_declaration});
}

/* The server that has been in the job longest decides between two declarations that race, and knows
 * best when the table was first declared. The request is for its first shard. */
static void declare_at_oldest_server(struct table_operation *operation) {
  const struct shard_map *map = operation->map;
  if (!table_operation_try(operation, table_exchange_track_shards)) {
    table_operation_continue(operation, table_operation_complete);
    return;
  }
  uint32_t chosen = 0;
  uint64_t joined_in = UINT64_MAX;
  for (uint32_t shard = 0; shard < map->shard_count && joined_in; shard++) {
    if (shard && map->servers[shard] == map->servers[shard - 1])
      continue;
    struct member member =
        cluster_member(operation->table->node->cluster, PSLITE_SERVER, (int)map->servers[shard]);
    if (member.joined_in < joined_in) {
      chosen = shard;
      joined_in = member.joined_in;
    }
  }
  for (uint32_t shard = 0; shard < map->shard_count; shard++)
    operation->is_done[shard] = shard != chosen;
  send_to_all(operation, (struct exchange){TABLE_DECLARE, .next = declare_everywhere});
}

/* ---- Listing ---- */

static pslite_status collect_ids(struct table_operation *operation, struct error *error) {
  uint64_t *ids = reallocarray(operation->found_ids,
                               operation->found_count + sum_counts(operation) + 1, sizeof *ids);
  if (!ids)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the ids");
  operation->found_ids = ids;
  for (int server = 0; server < operation->part_count; server++) {
    const struct operation_part *part = &operation->parts[server];
    if (!part->reply)
      continue;
    size_t size = part->reply_size - sizeof *part->reply;
    if (size / sizeof *ids != part->reply->count)
      return FAIL(error, PSLITE_PROTOCOL, "the answer of server %d is malformed", server);
    memcpy(ids + operation->found_count, part->reply + 1, part->reply->count * sizeof *ids);
    operation->found_count += part->reply->count;
    operation->is_done[part_runs(part)->first] = true;
  }
  return PSLITE_OK;
}

static void list_next_shards(struct table_operation *operation) {
  if (!table_operation_must_stop(operation) &&
      table_operation_try(operation, table_exchange_track_shards) &&
      memchr(operation->is_done, false, operation->map->shard_count))
    send_to_all(operation,
                (struct exchange){TABLE_LIST, .collect = collect_ids, .next = list_next_shards});
  else
    table_operation_continue(operation, table_operation_complete);
}

/* ---- Rounds ---- */

/* From now on, the operation waits for its answers until `deadline`, even if it is cancelled. */
static void insist(struct table_operation *operation, int64_t deadline) {
  pthread_mutex_lock(&operation->table->lock);
  operation->ignores_cancel = true;
  pthread_mutex_unlock(&operation->table->lock);
  operation->deadline = deadline;
}

/* The servers know which workers the round was waiting for. It may also have been applied just
 * before this worker gave up. */
static void end_abort(struct table_operation *operation) {
  struct failure answer = operation->failure;
  uint64_t applied_count = operation->found_count;
  pslite_status status = operation->round_failure.status;
  operation->failure = (struct failure){0};
  operation->found_count = 0;
  operation->has_changed_rows = applied_count > 0;
  bool explains = answer.status == PSLITE_REJECTED &&
                  (status == PSLITE_TIMED_OUT || status == PSLITE_CANCELLED);
  if (applied_count < operation->map->shard_count)
    failure_format(&operation->failure, status, "%s%s%s",
                   failure_message(&operation->round_failure), explains ? "\n  " : "",
                   explains ? failure_message(&answer) : "");
  failure_clear(&answer);
  table_operation_complete(operation);
}

/* An operation that had no memory to begin can't tell the servers. */
static void abort_round(struct table_operation *operation) {
  if (!operation->map) {
    table_operation_continue(operation, table_operation_complete);
    return;
  }
  operation->round_failure = operation->failure;
  operation->failure = (struct failure){0};
  insist(operation, clock_now() + ABORT_TIMEOUT);
  send_to_all(operation, (struct exchange){TABLE_ABORT, .collect = add_counts, .next = end_abort});
}

static void end_round(struct table_operation *operation) {
  (has_failed(operation) ? abort_round : table_operation_complete)(operation);
}

static void share_next_piece(struct table_operation *operation);

static void repeat_round(struct table_operation *operation) {
  operation->end_id = 0;
  share_next_piece(operation);
}

static void commit_round(struct table_operation *operation) {
  if (has_failed(operation)) {
    abort_round(operation);
    return;
  }
  insist(operation, clock_after(TABLE_ROUND_TIMEOUT));
  send_to_all(operation,
              (struct exchange){TABLE_COMMIT, .next = end_round, .start_again = repeat_round});
}

static void share_next_piece(struct table_operation *operation) {
  bool has_ids = operation->end_id < operation->id_count;
  if (table_operation_must_stop(operation) ||
      (has_ids && !table_operation_try(operation, table_piece_take_next))) {
    abort_round(operation);
  } else if (has_ids) {
    table_exchange(operation, (struct exchange){TABLE_SHARE, .next = share_next_piece,
                                                .start_again = repeat_round});
  } else {
    bool is_alone = operation->map->owner_count == 1;
    uint32_t flags = operation->call.flags & PSLITE_AVERAGE_GRADIENTS ? TABLE_AVERAGES : 0;
    send_to_all(operation, (struct exchange){TABLE_READY, flags | (is_alone ? TABLE_COMMITS : 0),
                                             .next = is_alone ? end_round : commit_round,
                                             .start_again = repeat_round});
  }
}

static void begin_round(struct table_operation *operation) {
  pslite_table *table = operation->table;
  uint64_t epoch = cluster_loss_epoch(table->node->cluster);
  bool counts_on =
      epoch == table->round_epoch && operation->restart_count == table->round_restart_count;
  table->round_count = counts_on ? table->round_count + 1 : 1;
  table->round_restart_count = operation->restart_count;
  table->round_epoch = epoch;
  operation->round_id = epoch << ROUND_COUNT_BITS | table->round_count;
  share_next_piece(operation);
}

/* ---- Pulls, pushes, fills and deletions ---- */

static void free_key(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  (void)status;
  free(context);
}

/* If this fails, the worker's next request there ends the reservation. */
static void release_reservation(pslite_table *table, int server) {
  uint64_t *key = malloc(sizeof *key);
  if (!key)
    return;
  *key = table_key(table, server);
  pslite_transfer release = {.struct_size = sizeof release,
                             .keys = key,
                             .key_count = 1,
                             .values = &table->bare_request,
                             .values_size = sizeof table->bare_request,
                             .command = TABLE_RELEASE,
                             .callback = free_key,
                             .context = key};
  if (pslite_push(table->worker, &release, NULL) != PSLITE_OK)
    free(key);
}

/* Ends an operation that has failed. It does not wait for the servers to release its reservation,
 * because one that does not answer may be the reason for the failure. */
static void give_up(struct table_operation *operation) {
  for (int server = 0;
       operation->is_reserved && operation->has_turn && server < operation->part_count; server++)
    if (operation->map->ranks[server].shard_count)
      release_reservation(operation->table, server);
  table_operation_continue(operation, table_operation_complete);
}

static pslite_status note_changes(struct table_operation *operation, struct error *error) {
  for (int server = 0; server < operation->part_count; server++) {
    const struct table_reply *reply = operation->parts[server].reply;
    operation->has_changed_rows |= reply != NULL;
    operation->uses_expected_count |= reply && reply->number;
  }
  return add_counts(operation, error);
}

static void begin_piece(struct table_operation *operation);

static void finish_piece(struct table_operation *operation) {
  if (UNLIKELY(operation->uses_expected_count))
    operation->found_count = max_size(operation->found_count, operation->expected_count);
  operation->uses_expected_count = false;
  if (!has_failed(operation) && operation->end_id == operation->id_count)
    table_operation_complete(operation);
  else if (!table_operation_must_stop(operation) &&
           table_operation_try(operation, table_piece_take_next))
    begin_piece(operation);
  else
    give_up(operation);
}

static void send_piece(struct table_operation *operation) {
  bool pulls = operation->command == TABLE_PULL || operation->command == TABLE_PEEK;
  bool is_last = operation->end_id == operation->id_count;
  uint32_t flags = (operation->first_id ? TABLE_CONTINUES : 0) | (is_last ? TABLE_IS_LAST : 0) |
                   (operation->is_reserved ? TABLE_IS_RESERVED : 0);
  table_exchange(operation, (struct exchange){operation->command, flags, is_last,
                                              pulls ? table_piece_unpack : note_changes,
                                              .next = finish_piece});
}

static pslite_status add_expected_counts(struct table_operation *operation, struct error *error) {
  (void)error;
  operation->expected_count += sum_counts(operation);
  return PSLITE_OK;
}

static void delete_counted_piece(struct table_operation *operation) {
  (table_operation_must_stop(operation) ? give_up : send_piece)(operation);
}

/* A replica that has had a deletion from a server that then died can't say how many rows existed.
 * So with replicas they are counted beforehand. */
static void begin_piece(struct table_operation *operation) {
  operation->expected_count = operation->found_count;
  if (operation->command == TABLE_DELETE && operation->table->has_replicas &&
      operation->call.found_count)
    table_exchange(operation, (struct exchange){TABLE_FIND, .collect = add_expected_counts,
                                                .next = delete_counted_piece});
  else
    send_piece(operation);
}

static void reserve_piece(struct table_operation *operation);

/* An operation of one piece keeps that piece. */
static void finish_reservation(struct table_operation *operation) {
  bool is_done = operation->end_id == operation->id_count,
       keeps_piece = is_done && !operation->first_id;
  if (is_done && !keeps_piece)
    operation->end_id = 0;
  if (table_operation_must_stop(operation) ||
      (!keeps_piece && !table_operation_try(operation, table_piece_take_next)))
    give_up(operation);
  else if (is_done)
    send_piece(operation);
  else
    reserve_piece(operation);
}

static void reserve_piece(struct table_operation *operation) {
  operation->is_reserved = true;
  uint32_t flags = (operation->first_id ? TABLE_CONTINUES : 0) |
                   (operation->command == TABLE_FILL ? TABLE_REPLACES : 0);
  table_exchange(operation, (struct exchange){TABLE_RESERVE, flags, .next = finish_reservation});
}

/* Spends credit for every id, if the operation is one piece and there is enough at every server.
 * Otherwise it gives up all credit, so that a reservation can have that room. A new server honours
 * none of the credit that the previous one gave. */
static bool spend_credit(struct table_operation *operation) {
  pslite_table *table = operation->table;
  uint64_t epoch = cluster_epoch(table->node->cluster);
  bool suffices = operation->end_id == operation->id_count && epoch == table->credit_epoch;
  table->credit_epoch = epoch;
  pthread_mutex_lock(&table->lock);
  struct table_credit *credits = table->credits;
  for (int server = 0; server < operation->part_count; server++)
    suffices &=
        credits[server].spent + operation->parts[server].id_count <= credits[server].granted;
  for (int server = 0; server < operation->part_count; server++)
    credits[server].spent = suffices ? credits[server].spent + operation->parts[server].id_count
                                     : credits[server].granted;
  pthread_mutex_unlock(&table->lock);
  return suffices;
}

/* The pieces of a push are one step of the optimiser, so an id may be in only one of them. */
static void begin_rows(struct table_operation *operation) {
  bool must_sum =
      operation->command == TABLE_PUSH && operation->id_count > table_piece_limit(operation->table);
  if ((must_sum && !table_operation_try(operation, table_piece_sum_all)) ||
      !table_operation_try(operation, table_piece_take_next) ||
      !table_operation_try(operation, table_piece_place)) {
    give_up(operation);
    return;
  }
  bool creates_rows = operation->command != TABLE_PEEK && operation->command != TABLE_DELETE;
  bool is_one_request =
      operation->map->owner_count == 1 && operation->end_id == operation->id_count;
  if (!creates_rows || is_one_request || spend_credit(operation))
    begin_piece(operation);
  else
    reserve_piece(operation);
}

void table_steps_begin(struct table_operation *operation) {
  if (operation->command == TABLE_SHARE) {
    begin_round(operation);
  } else if (table_operation_must_stop(operation)) {
    give_up(operation);
  } else if (operation->command == TABLE_DECLARE) {
    declare_at_oldest_server(operation);
  } else if (operation->command == TABLE_LIST) {
    list_next_shards(operation);
  } else if (operation->command == TABLE_COUNT || operation->command == TABLE_ACCEPT_LOSS) {
    send_to_all(operation,
                (struct exchange){operation->command, .is_last = true, .collect = add_counts,
                                  .next = table_operation_complete});
  } else {
    begin_rows(operation);
  }
}
