/* Commands: joins the public calls of pslite/command.h to the control plane. */
#ifndef PSLITE_NODE_COMMANDS_H
#define PSLITE_NODE_COMMANDS_H

#include "base/error.h"
#include "control/control.h"

struct commands;

pslite_status commands_create(pslite_node *node, struct commands **result, struct error *error);

/* The control plane's events. They don't block. */
void commands_on_command(struct commands *commands, const struct control_message *command);
void commands_on_reply(struct commands *commands, const struct control_message *reply, bool last);

/* The node is finishing: commands with no handler fail from now on. Then blocks until this node's
 * own commands have completed, and returns the first failure of those that nobody watched. */
pslite_status commands_finish(struct commands *commands, struct error *error);

/* After control_stop: fails the commands still in flight, through the callback thread. */
void commands_stop(struct commands *commands);

/* After the callback thread has ended: frees all, unanswered commands and unreleased tickets too.
 * NULL is allowed. */
void commands_destroy(struct commands *commands);

#endif
