/* The commands that this node sends: pslite_send_command, its tickets and its replies. The
 * application's callbacks run on the callback thread, in the order in which the replies arrived. */
#ifndef PSLITE_NODE_COMMAND_SENDER_H
#define PSLITE_NODE_COMMAND_SENDER_H

#include "node/node.h"
#include "pslite/command.h"

pslite_status command_sender_create(pslite_node *node, struct command_sender **result,
                                    struct error *error);

/* Does what pslite_send_command does, but takes a reserved application too. */
pslite_status command_send(pslite_node *node, const pslite_command *command, pslite_ticket **ticket,
                           struct error *error);

/* Handles the control plane's `reply` event. Does not block. */
void command_sender_on_reply(struct command_sender *sender, const struct control_message *reply,
                             bool last);

/* Blocks until every command has completed. Returns the first failure of a command that had neither
 * a ticket nor a callback. */
pslite_status command_sender_finish(struct command_sender *sender, struct error *error);

/* Fails the commands that are still in flight, on the callback thread. Call it after control_stop.
 */
void command_sender_stop(struct command_sender *sender);

/* Frees everything, including tickets that the application has not released. Call it after the
 * callback thread has ended. NULL is allowed. */
void command_sender_destroy(struct command_sender *sender);

#endif
