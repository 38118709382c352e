/* The commands that this node receives: pslite_serve_commands and the calls that answer. Handlers
 * run on the callback thread, in the order in which the commands arrived. */
#ifndef PSLITE_NODE_COMMAND_RECEIVER_H
#define PSLITE_NODE_COMMAND_RECEIVER_H

#include "node/node.h"
#include "pslite/command.h"

pslite_status command_receiver_create(pslite_node *node, struct command_receiver **result,
                                      struct error *error);

/* Does what pslite_serve_commands does, but takes a reserved application too. */
pslite_status command_receiver_serve(struct command_receiver *receiver, uint32_t app,
                                     void (*handle)(void *context, pslite_message *command),
                                     void *context, struct error *error);

/* Handles the control plane's `command` event. Does not block. */
void command_receiver_on_command(struct command_receiver *receiver,
                                 const struct control_message *command);

/* From now on, a command without a handler fails instead of waiting for one. Does not block. */
void command_receiver_finish(struct command_receiver *receiver);

/* Frees everything, including unanswered commands. Call it after the callback thread has ended.
 * NULL is allowed. */
void command_receiver_destroy(struct command_receiver *receiver);

#endif
