/* Sends one piece to its servers. If some of them no longer have its shards, another attempt sends
 * those shards' part by the new map. */
#include "embedding/worker.h"

#include <string.h>

pslite_status table_exchange_track_shards(struct table_operation *operation, struct error *error) {
  size_t size = operation->map->shard_count * sizeof(bool);
  pslite_status status = operation->done.address ? PSLITE_OK
                                                 : memory_get_buffer(operation->table->node->memory,
                                                                     size, &operation->done, error);
  if (status == PSLITE_OK && !operation->is_done)
    operation->is_done = memset(operation->done.address, 0, size);
  operation->is_placed = false;
  return status;
}

/* A list marks its shards by itself, one for each reply. */
static pslite_status mark_done_shards(struct table_operation *operation, struct error *error) {
  const struct shard_map *map = operation->map;
  pslite_status status = table_exchange_track_shards(operation, error);
  if (status == PSLITE_OK && operation->command != TABLE_LIST)
    for (uint32_t shard = 0; shard < map->shard_count; shard++)
      operation->is_done[shard] |= !operation->parts[map->servers[shard]].has_moved;
  return status;
}

static void end_exchange(struct table_operation *operation) {
  if (operation->sequence.number)
    sequence_close(operation->table->node->worker, &operation->sequence);
  operation->sequence.number = 0;
  if (operation->command != TABLE_LIST)
    operation->is_done = NULL;
  operation->is_repeating &= operation->command == TABLE_SHARE;
  operation->exchange.next(operation);
}

static void attempt(struct table_operation *operation);

static void attempt_again(struct table_operation *operation) {
  operation->is_repeating = true;
  if (table_operation_must_stop(operation))
    end_exchange(operation);
  else
    (operation->exchange.start_again ? operation->exchange.start_again : attempt)(operation);
}

/* Between two steps, no other thread changes the failure. */
static void end_attempt(struct table_operation *operation) {
  bool has_moved = false;
  for (int server = 0; server < operation->part_count; server++)
    has_moved |= operation->parts[server].has_moved;
  if (operation->exchange.collect)
    table_operation_try(operation, operation->exchange.collect);
  if (UNLIKELY(has_moved) && operation->failure.status == PSLITE_OK &&
      (operation->exchange.start_again || table_operation_try(operation, mark_done_shards)))
    table_operation_change_map(operation, attempt_again);
  else
    end_exchange(operation);
}

/* Every shard gets a push, with ids or without, so that all count the same steps. */
static void attempt(struct table_operation *operation) {
  enum table_command command = operation->exchange.command;
  bool is_for_all = command == TABLE_PUSH || command > TABLE_RELEASE;
  bool is_ready =
      (operation->is_placed || table_operation_try(operation, table_piece_place)) &&
      (!table_command_has_rows(command) || table_operation_try(operation, table_piece_pack));
  for (int server = 0; server < operation->part_count; server++) {
    struct operation_part *part = &operation->parts[server];
    part->reply = NULL;
    part->has_moved = false;
    part->is_sent = is_ready && (is_for_all ? part->run_count : part->id_count);
    if (part->is_sent)
      table_operation_send(operation, server);
  }
  if (is_ready && operation->exchange.is_last && !operation->is_repeating)
    table_operation_pass_turn(operation);
  table_operation_continue(operation, end_attempt);
}

void table_exchange(struct table_operation *operation, struct exchange exchange) {
  enum table_command command = exchange.command;
  operation->exchange = exchange;
  if (command == TABLE_PUSH || command == TABLE_FILL || command == TABLE_DELETE)
    operation->settled = sequence_open(operation->table->node->worker, &operation->sequence);
  attempt(operation);
}
