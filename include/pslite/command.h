/* Small commands from any node to a node or a role. They travel through the scheduler, in the order
 * sent, and are not ordered with pushes and pulls. */
#ifndef PSLITE_COMMAND_H
#define PSLITE_COMMAND_H

#include "pslite/node.h"
#include "pslite/ticket.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PSLITE_MAX_COMMAND_SIZE ((size_t)16 << 20)
#define PSLITE_EVERY_RANK (-1)

/* A command or a reply as it is received. The library makes it. A joint sender appears as its
 * worker, and a joint replier in the role that was addressed (as its worker, if both were). */
typedef struct pslite_message {
  unsigned role; /* of the node that it comes from */
  int rank;
  uint32_t app;
  int32_t command;
  const void *body; /* followed by a zero byte, which body_size doesn't count */
  size_t body_size;
} pslite_message;

typedef struct pslite_command {
  size_t struct_size;
  unsigned roles; /* one role, or several with PSLITE_EVERY_RANK; a node gets the command once */
  int rank;
  uint32_t app;
  int32_t command;
  const void *body; /* copied */
  size_t body_size;
  /* Both are optional and run on the node's callback thread: the first for each reply, which is
   * valid during the call, and the second after the last. */
  void (*replied)(void *context, const pslite_message *reply);
  pslite_callback callback;
  void *context;
} pslite_command;

/* Sends a command. It completes when every addressee has replied or been lost, with the first
 * failure if there was one. `ticket` may be NULL; otherwise release the ticket. */
PSLITE_API pslite_status pslite_send_command(pslite_node *node, const pslite_command *command,
                                             pslite_ticket **ticket);

/* Sets the handler of one application's commands, once. Until then they wait; they fail if the node
 * calls pslite_finish first. It runs on the node's callback thread, and may block. Answer each
 * command exactly once, there or later from any thread; it is valid until then. */
PSLITE_API pslite_status pslite_serve_commands(pslite_node *node, uint32_t app,
                                               void (*handle)(void *context,
                                                              pslite_message *command),
                                               void *context);

PSLITE_API pslite_status pslite_reply_command(pslite_message *command, const void *body,
                                              size_t body_size);

/* The sender's command fails with PSLITE_REJECTED and `message`. */
PSLITE_API pslite_status pslite_reject_command(pslite_message *command, const char *message);

#ifdef __cplusplus
}
#endif
#endif
