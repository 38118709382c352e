/* Passes commands to their receivers, and the replies back. The relay knows which nodes still owe a
 * reply. When a node is lost, the commands that it had not answered fail, and none of them reaches
 * its replacement. */
#include "control/scheduler/job.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* The most memory that one node's unanswered commands may use. */
#define MAX_RELAYED_BYTES GIB

/* A command that some of its receivers have not answered yet. */
struct relay {
  struct list link;
  uint64_t id; /* the number that the receivers see, and put into their replies */
  struct member_record *sender;
  Ctl__Command command; /* without its body */
  size_t cost;
  uint32_t owed;         /* how many replies are missing */
  uint32_t record_count; /* when the command was sent */
  uint8_t owing[];       /* a bit for each record, set while it owes a reply */
};

/* Writes who a message comes from. A joint node appears as a worker if `roles` includes that
 * role. */
static void write_origin(Ctl__Command *message, const struct member_record *record,
                         unsigned roles) {
  roles &= record->node.roles;
  message->role = roles & PSLITE_WORKER ? PSLITE_WORKER : roles;
  message->rank = node_info_rank(&record->node, message->role);
}

static ProtobufCBinaryData text_body(const char *text) {
  return (ProtobufCBinaryData){strlen(text), (uint8_t *)text};
}

/* Ends a command that reached no node. `message` goes with a failure. */
static void end_unsent(struct scheduler *scheduler, struct member_record *sender,
                       const Ctl__Command *command, pslite_status status, const char *message) {
  Ctl__Command reply = *command;
  reply.role = 0;
  reply.status = status;
  reply.body = text_body(message);
  reply.last = true;
  job_send(scheduler, sender, TO_NODE(REPLY, reply, &reply));
}

static void free_relay(struct scheduler *scheduler, struct relay *relay) {
  relay->sender->relayed_bytes -= relay->cost;
  hash_table_remove(&scheduler->relays_by_id, relay->id);
  list_remove(&relay->link);
  free(relay);
}

static bool owes(const struct relay *relay, const struct member_record *record) {
  return record->index < relay->record_count &&
         (relay->owing[record->index / CHAR_BIT] >> (record->index % CHAR_BIT) & 1);
}

static void toggle_owing(struct relay *relay, const struct member_record *record) {
  relay->owing[record->index / CHAR_BIT] ^= (uint8_t)(1U << (record->index % CHAR_BIT));
}

static void pass_reply(struct scheduler *scheduler, struct relay *relay,
                       const struct member_record *from, pslite_status status,
                       ProtobufCBinaryData body) {
  Ctl__Command reply = relay->command;
  write_origin(&reply, from, relay->command.role);
  reply.status = status;
  reply.body = body;
  reply.last = --relay->owed == 0;
  job_send(scheduler, relay->sender, TO_NODE(REPLY, reply, &reply));
}

static void pass_loss(struct scheduler *scheduler, struct relay *relay,
                      const struct member_record *lost) {
  pass_reply(scheduler, relay, lost, PSLITE_PEER_LOST, text_body(failure_message(&lost->loss)));
}

static pslite_status make_relay(struct scheduler *scheduler, struct member_record *sender,
                                const Ctl__Command *command, struct relay **result,
                                struct error *error) {
  size_t size = sizeof(struct relay) + scheduler->record_count / CHAR_BIT + 1;
  size_t cost = size + command->body.len;
  if (sender->relayed_bytes + cost > MAX_RELAYED_BYTES)
    return FAIL(error, PSLITE_LIMIT,
                "this node's unanswered commands would take more than %s.\n"
                "  Wait for some of them before sending more.",
                size_text(MAX_RELAYED_BYTES).text);
  struct relay *relay = calloc(1, size);
  if (!relay || !hash_table_put(&scheduler->relays_by_id, ++scheduler->last_relay_id, &relay)) {
    free(relay);
    return FAIL(error, PSLITE_NO_MEMORY, "the scheduler has no memory to pass it on");
  }
  relay->id = scheduler->last_relay_id;
  list_append(&scheduler->relays, &relay->link);
  relay->sender = sender;
  relay->record_count = scheduler->record_count;
  ctl__command__init(&relay->command);
  relay->command.id = command->id;
  relay->command.role = command->role;
  relay->command.app = command->app;
  relay->command.command = command->command;
  relay->cost = cost;
  sender->relayed_bytes += cost;
  *result = relay;
  return PSLITE_OK;
}

/* Returns NULL if the job has no such rank. */
static struct member_record *find_receiver(struct scheduler *scheduler, unsigned role, int rank) {
  if (role == PSLITE_SCHEDULER)
    return rank == 0 ? scheduler->records[0] : NULL;
  if (role != PSLITE_SERVER && role != PSLITE_WORKER)
    return NULL;
  const struct ranks *ranks = job_ranks(scheduler, role);
  return rank >= 0 && rank < ranks->count ? ranks->holders[rank] : NULL;
}

static void forward(struct scheduler *scheduler, struct relay *relay, ProtobufCBinaryData body,
                    uint32_t first, uint32_t end) {
  Ctl__Command command = relay->command;
  command.id = relay->id;
  command.body = body;
  write_origin(&command, relay->sender, EVERY_ROLE);
  struct packet *packet = codec_encode(TO_NODE(COMMAND, command, &command));
  for (uint32_t index = first; index < end; index++) {
    struct member_record *record = scheduler->records[index];
    if (!(record->node.roles & relay->command.role) ||
        (record->state == RECORD_VACANT && end - first > 1))
      continue;
    if (record->node.lost) {
      pass_loss(scheduler, relay, record);
    } else {
      toggle_owing(relay, record);
      job_send_packet(scheduler, record, packet);
    }
  }
  codec_free(packet);
}

bool relay_command(struct scheduler *scheduler, struct member_record *sender,
                   const Ctl__Command *command) {
  const struct member_record *only = find_receiver(scheduler, command->role, command->rank);
  if (!command->role || command->role >= ROLE_SETS || command->body.len > PSLITE_MAX_COMMAND_SIZE ||
      (!only && command->rank != PSLITE_EVERY_RANK))
    return false;
  uint32_t count = only ? 1 : scheduler->sets[command->role].size;
  struct relay *relay = NULL;
  struct error error = {0};
  pslite_status status = count ? make_relay(scheduler, sender, command, &relay, &error) : PSLITE_OK;
  if (!relay) {
    end_unsent(scheduler, sender, command, status, error.text);
    return true;
  }
  relay->owed = count;
  forward(scheduler, relay, command->body, only ? only->index : 0,
          only ? only->index + 1 : scheduler->record_count);
  if (!relay->owed)
    free_relay(scheduler, relay);
  return true;
}

bool relay_reply(struct scheduler *scheduler, struct member_record *replier,
                 const Ctl__Command *reply) {
  if (reply->body.len > PSLITE_MAX_COMMAND_SIZE)
    return false;
  struct relay **found = hash_table_find(&scheduler->relays_by_id, reply->id);
  struct relay *relay = found ? *found : NULL;
  if (!relay || !owes(relay, replier))
    return true; /* the command's sender has been lost */
  pslite_status status = codec_status(reply->status);
  struct error error = {0};
  if (status) {
    char reason[MAX_REASON_SIZE];
    text_escape_lines(reason, sizeof reason, reply->body.data, reply->body.len);
    error_set(&error, "%s answered: %s", node_info_name(&replier->node).text, reason);
  }
  toggle_owing(relay, replier);
  pass_reply(scheduler, relay, replier, status, status ? text_body(error.text) : reply->body);
  if (!relay->owed)
    free_relay(scheduler, relay);
  return true;
}

void relay_forget(struct scheduler *scheduler, struct member_record *lost) {
  LIST_EACH (entry, &scheduler->relays) {
    struct relay *relay = CONTAINER_OF(entry, struct relay, link);
    if (owes(relay, lost)) {
      toggle_owing(relay, lost);
      pass_loss(scheduler, relay, lost);
    }
    if (relay->sender == lost || !relay->owed)
      free_relay(scheduler, relay);
  }
}

void relay_clear(struct scheduler *scheduler) {
  LIST_EACH (entry, &scheduler->relays)
    free(CONTAINER_OF(entry, struct relay, link));
  hash_table_clear(&scheduler->relays_by_id);
}
