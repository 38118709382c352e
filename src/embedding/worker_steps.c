/* The steps of each kind of operation. protocol.h describes the requests that they send. */
#include "base/text.h"
#include "embedding/worker.h"

#include <stdlib.h>
#include <string.h>

/* How long a worker that gives up a round waits to hear why from the servers. */
#define ABORT_TIMEOUT (2 * SECOND)

/* Records a failure of `call` in the operation, and yields whether there was none. */
static bool succeeds(struct table_operation *operation,
                     pslite_status (*call)(struct table_operation *, struct error *)) {
  struct error error;
  pslite_status status = call(operation, &error);
  table_operation_fail(operation, status, error.text);
  return status == PSLITE_OK;
}

static void send_to_all(struct table_operation *operation, enum table_command command,
                        uint32_t flags, uint64_t number) {
  if (succeeds(operation, table_piece_plan_empty))
    for (int server = 0; server < operation->table->server_count; server++)
      table_operation_send(operation, server, command, flags, number);
}

static void send_to_holders(struct table_operation *operation, enum table_command command,
                            uint32_t flags) {
  for (int server = 0; server < operation->table->server_count; server++)
    if (operation->parts[server].id_count || command == TABLE_PUSH)
      table_operation_send(operation, server, command, flags, operation->round_id);
}

/* Adds up the counts of the replies. Returns how many replies there are. */
static int add_counts(struct table_operation *operation) {
  int reply_count = 0;
  for (int server = 0; server < operation->table->server_count; server++) {
    const struct table_reply *reply = operation->parts[server].reply;
    operation->found_count += reply ? reply->count : 0;
    reply_count += reply != NULL;
  }
  return reply_count;
}

/* Between two steps, no other thread changes the failure. */
static bool has_failed(const struct table_operation *operation) {
  return operation->failure.status != PSLITE_OK;
}

/* Ends a step that has sent the operation's last requests. */
static void end_turn_and_continue(struct table_operation *operation, operation_step next) {
  table_operation_pass_turn(operation);
  table_operation_continue(operation, next);
}

/* ---- Declaring ---- */

static void end_declaration(struct table_operation *operation) {
  pslite_node *node = operation->table->node;
  pslite_status status = operation->failure.status;
  bool lacks_host = (status == PSLITE_FINISHED || status == PSLITE_TIMED_OUT) &&
                    !atomic_load(&node->takes_no_requests);
  for (int server = 0; lacks_host && server < operation->table->server_count; server++) {
    if (!operation->parts[server].ticket || operation->parts[server].reply)
      continue;
    struct error error;
    error_set(&error, "%s hosts no tables: it has ",
              cluster_member_name(node->cluster, PSLITE_SERVER, server).text);
    if (status == PSLITE_FINISHED)
      text_append(error.text, sizeof error.text, "called pslite_finish");
    else
      text_append(error.text, sizeof error.text, "not answered for %s (PSLITE_PEER_TIMEOUT)",
                  duration_text(node->settings.peer_timeout).text);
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
  for (int server = 0; server < operation->table->server_count; server++)
    if (operation->parts[server].reply)
      atomic_store(&operation->table->first_epoch, operation->parts[server].reply->number);
  send_to_all(operation, TABLE_DECLARE, 0, 0);
  end_turn_and_continue(operation, end_declaration);
}

/* The server that has been in the job longest decides between two declarations that race, and knows
 * best when the table was first declared. */
static void declare_at_oldest_server(struct table_operation *operation) {
  int oldest = 0;
  uint64_t joined_in = UINT64_MAX;
  for (int server = 0; server < operation->table->server_count && joined_in; server++) {
    struct member member = cluster_member(operation->table->node->cluster, PSLITE_SERVER, server);
    if (member.joined_in < joined_in) {
      oldest = server;
      joined_in = member.joined_in;
    }
  }
  if (succeeds(operation, table_piece_plan_empty))
    table_operation_send(operation, oldest, TABLE_DECLARE, 0, 0);
  table_operation_continue(operation, declare_everywhere);
}

/* ---- Counting and listing ---- */

static void end_count(struct table_operation *operation) {
  add_counts(operation);
  table_operation_complete(operation);
}

static pslite_status collect_ids(struct table_operation *operation, struct error *error) {
  size_t count = operation->found_count;
  add_counts(operation);
  uint64_t *ids = reallocarray(operation->found_ids, operation->found_count + 1, sizeof *ids);
  if (!ids)
    return FAIL(error, PSLITE_NO_MEMORY, "there is no memory for the ids");
  operation->found_ids = ids;
  for (int server = 0; server < operation->table->server_count; server++) {
    struct operation_part *part = &operation->parts[server];
    if (!part->reply)
      continue;
    size_t size = part->reply_size - sizeof *part->reply;
    if (size / sizeof *ids != part->reply->count || part->reply->number <= part->next_shard)
      return FAIL(error, PSLITE_PROTOCOL, "the answer of server %d is malformed", server);
    memcpy(ids + count, part->reply + 1, part->reply->count * sizeof *ids);
    count += part->reply->count;
    part->next_shard = part->reply->number;
  }
  return PSLITE_OK;
}

static void list_next_shards(struct table_operation *operation) {
  bool has_sent = false;
  if (!table_operation_must_stop(operation) && succeeds(operation, collect_ids) &&
      succeeds(operation, table_piece_plan_empty))
    for (int server = 0; server < operation->table->server_count; server++)
      if (operation->parts[server].next_shard < operation->table->shard_map->shard_count) {
        table_operation_send(operation, server, TABLE_LIST, 0, operation->parts[server].next_shard);
        has_sent = true;
      }
  table_operation_continue(operation, has_sent ? list_next_shards : table_operation_complete);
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
  int applied_count = add_counts(operation);
  pslite_status status = operation->round_failure.status;
  operation->failure = (struct failure){0};
  operation->found_count = 0;
  operation->has_changed_rows = applied_count > 0;
  bool explains = answer.status == PSLITE_REJECTED &&
                  (status == PSLITE_TIMED_OUT || status == PSLITE_CANCELLED);
  if (applied_count < operation->table->server_count)
    failure_format(&operation->failure, status, "%s%s%s",
                   failure_message(&operation->round_failure), explains ? "\n  " : "",
                   explains ? failure_message(&answer) : "");
  failure_clear(&answer);
  table_operation_complete(operation);
}

static void abort_round(struct table_operation *operation) {
  operation->round_failure = operation->failure;
  operation->failure = (struct failure){0};
  insist(operation, clock_now() + ABORT_TIMEOUT);
  send_to_all(operation, TABLE_ABORT, 0, operation->round_id);
  table_operation_continue(operation, end_abort);
}

static void end_round(struct table_operation *operation) {
  (has_failed(operation) ? abort_round : table_operation_complete)(operation);
}

static void commit_round(struct table_operation *operation) {
  if (has_failed(operation)) {
    abort_round(operation);
    return;
  }
  insist(operation, clock_after(TABLE_ROUND_TIMEOUT));
  send_to_all(operation, TABLE_COMMIT, 0, operation->round_id);
  table_operation_continue(operation, end_round);
}

static void share_next_piece(struct table_operation *operation) {
  bool is_alone = operation->table->server_count == 1;
  if (table_operation_must_stop(operation)) {
    abort_round(operation);
  } else if (operation->end_id < operation->id_count) {
    if (succeeds(operation, table_piece_plan_next) && succeeds(operation, table_piece_pack))
      send_to_holders(operation, TABLE_SHARE, 0);
    table_operation_continue(operation, share_next_piece);
  } else {
    uint32_t flags = operation->call.flags & PSLITE_AVERAGE_GRADIENTS ? TABLE_AVERAGES : 0;
    send_to_all(operation, TABLE_READY, flags | (is_alone ? TABLE_COMMITS : 0),
                operation->round_id);
    table_operation_continue(operation, is_alone ? end_round : commit_round);
  }
}

static void begin_round(struct table_operation *operation) {
  pslite_table *table = operation->table;
  uint64_t epoch = cluster_epoch(table->node->cluster);
  bool counts_on =
      epoch == table->round_epoch && operation->restart_count == table->round_restart_count;
  table->round_count = counts_on ? table->round_count + 1 : 1;
  table->round_restart_count = operation->restart_count;
  table->round_epoch = epoch;
  operation->round_id = epoch << ROUND_COUNT_BITS | table->round_count;
  share_next_piece(operation);
}

/* ---- Pulls, pushes, fills and deletions ---- */

static void ignore_answer(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)context;
  (void)ticket;
  (void)status;
}

/* Ends an operation that has failed. It does not wait for the servers to release its reservation,
 * because one that does not answer may be the reason for the failure. */
static void give_up(struct table_operation *operation) {
  pslite_table *table = operation->table;
  pslite_transfer release = {.struct_size = sizeof release,
                             .key_count = 1,
                             .values = &table->bare_request,
                             .values_size = sizeof table->bare_request,
                             .command = TABLE_RELEASE,
                             .callback = ignore_answer};
  for (int server = 0;
       operation->is_reserved && operation->has_turn && server < table->server_count; server++) {
    release.keys = &table->credits[server].key;
    (void)pslite_push(table->worker, &release, NULL);
  }
  table_operation_continue(operation, table_operation_complete);
}

static void send_piece(struct table_operation *operation);

static void finish_piece(struct table_operation *operation) {
  bool pulls = operation->command == TABLE_PULL || operation->command == TABLE_PEEK;
  operation->has_changed_rows |= add_counts(operation) > 0 && !pulls;
  bool goes_on = !has_failed(operation) && (!pulls || succeeds(operation, table_piece_unpack));
  if (goes_on && operation->end_id == operation->id_count)
    table_operation_complete(operation);
  else if (goes_on && !table_operation_must_stop(operation) &&
           succeeds(operation, table_piece_plan_next))
    send_piece(operation);
  else
    give_up(operation);
}

/* Every server gets a push, with ids or without, so that all count the same steps. */
static void send_piece(struct table_operation *operation) {
  if (table_command_has_rows(operation->command) && !succeeds(operation, table_piece_pack)) {
    give_up(operation);
    return;
  }
  bool is_last = operation->end_id == operation->id_count;
  send_to_holders(operation, operation->command,
                  (operation->first_id ? TABLE_CONTINUES : 0) | (is_last ? TABLE_IS_LAST : 0) |
                      (operation->is_reserved ? TABLE_IS_RESERVED : 0));
  if (is_last)
    table_operation_pass_turn(operation);
  table_operation_continue(operation, finish_piece);
}

static void reserve_piece(struct table_operation *operation);

/* An operation of one piece keeps its plan. */
static void finish_reservation(struct table_operation *operation) {
  bool is_done = operation->end_id == operation->id_count,
       keeps_plan = is_done && !operation->first_id;
  if (is_done && !keeps_plan)
    operation->end_id = 0;
  if (table_operation_must_stop(operation) ||
      (!keeps_plan && !succeeds(operation, table_piece_plan_next)))
    give_up(operation);
  else if (is_done)
    send_piece(operation);
  else
    reserve_piece(operation);
}

static void reserve_piece(struct table_operation *operation) {
  operation->is_reserved = true;
  send_to_holders(operation, TABLE_RESERVE,
                  (operation->first_id ? TABLE_CONTINUES : 0) |
                      (operation->command == TABLE_FILL ? TABLE_REPLACES : 0));
  table_operation_continue(operation, finish_reservation);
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
  for (int server = 0; server < table->server_count; server++)
    suffices &=
        credits[server].spent + operation->parts[server].id_count <= credits[server].granted;
  for (int server = 0; server < table->server_count; server++)
    credits[server].spent = suffices ? credits[server].spent + operation->parts[server].id_count
                                     : credits[server].granted;
  pthread_mutex_unlock(&table->lock);
  return suffices;
}

/* The pieces of a push are one step of the optimiser, so an id may be in only one of them. */
static void begin_rows(struct table_operation *operation) {
  bool must_sum =
      operation->command == TABLE_PUSH && operation->id_count > table_piece_limit(operation->table);
  if ((must_sum && !succeeds(operation, table_piece_sum_all)) ||
      !succeeds(operation, table_piece_plan_next)) {
    give_up(operation);
    return;
  }
  bool creates_rows = operation->command != TABLE_PEEK && operation->command != TABLE_DELETE;
  bool is_one_request =
      operation->table->server_count == 1 && operation->end_id == operation->id_count;
  if (!creates_rows || is_one_request || spend_credit(operation))
    send_piece(operation);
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
    send_to_all(operation, operation->command, 0, 0);
    end_turn_and_continue(operation, end_count);
  } else {
    begin_rows(operation);
  }
}
