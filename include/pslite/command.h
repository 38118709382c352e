/* A command is a small message that any node can send to one node, or to all nodes of a role.
 * Commands travel through the scheduler, and arrive in the order in which they were sent. They are
 * not ordered with pushes and pulls. */
#ifndef PSLITE_COMMAND_H
#define PSLITE_COMMAND_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PSLITE_MAX_COMMAND_SIZE ((size_t)16 << 20)
#define PSLITE_EVERY_RANK (-1)

/* A command or a reply, as its receiver sees it. The library creates the struct.
 *
 * A command from a joint node shows that node's worker role and rank. A reply from a joint node
 * shows the role that the command addressed, or the worker role if the command addressed both. */
typedef struct pslite_message {
  unsigned role; /* the role of the node that sent the message */
  int rank;
  uint32_t app;
  int32_t command;
  const void *body; /* followed by a zero byte, which body_size doesn't count */
  size_t body_size;
} pslite_message;

/* A command to send. */
typedef struct pslite_command {
  size_t struct_size;
  /* The role to send to. With PSLITE_EVERY_RANK as the rank, this may combine several roles. A node
   * that has two of the roles gets the command once. */
  unsigned roles;
  int rank;
  uint32_t app;
  int32_t command;
  const void *body; /* the library copies the body */
  size_t body_size;
  /* Both functions are optional, and run on the node's callback thread. `replied` is called for
   * each reply, which is valid during the call. `callback` is called after the last reply. */
  void (*replied)(void *context, const pslite_message *reply);
  pslite_callback callback;
  void *context;
} pslite_command;

/* Sends a command. The command completes when every addressed node has replied or is lost. Its
 * status is the first failure, if there was one. `ticket` may be NULL. If it is not, the caller
 * must release the ticket. */
PSLITE_API pslite_status pslite_send_command(pslite_node *node, const pslite_command *command,
                                             pslite_ticket **ticket);

/* Sets the handler of one application's commands. Call this once for each application. Commands
 * that arrive earlier wait for the handler. They fail if the node calls pslite_finish without
 * having set it.
 *
 * The handler runs on the node's callback thread, and may block. Answer each command exactly once,
 * either inside the handler or later from any thread. A command is valid until it is answered. */
PSLITE_API pslite_status pslite_serve_commands(pslite_node *node, uint32_t app,
                                               void (*handle)(void *context,
                                                              pslite_message *command),
                                               void *context);

/* Answers a command. The sender receives `body` as the reply. */
PSLITE_API pslite_status pslite_reply_command(pslite_message *command, const void *body,
                                              size_t body_size);

/* Answers a command with an error. On the sender, the command fails with PSLITE_REJECTED and
 * `message`. */
PSLITE_API pslite_status pslite_reject_command(pslite_message *command, const char *message);

#ifdef __cplusplus
}
#endif
#endif
