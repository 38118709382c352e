/* The calls that a node's own threads make on the client. Each implements the function of the same
 * purpose in control/control.h, which gives its contract. They take the client's lock. */
#ifndef PSLITE_CONTROL_CLIENT_CALLS_H
#define PSLITE_CONTROL_CLIENT_CALLS_H

#include "control/client/client.h"

pslite_status client_join(struct client *client, const char *addresses, const char *failure,
                          const struct control_job **job, struct error *error);
pslite_status client_ready(struct client *client, const char *failure, struct error *error);
pslite_status client_start_failure(struct client *client, struct error *error);
pslite_status client_barrier(struct client *client, unsigned roles, struct error *error);
pslite_status client_declare(struct client *client, uint32_t app, const char *placement,
                             struct error *error);
pslite_status client_send_command(struct client *client, const struct control_message *command,
                                  struct error *error);
pslite_status client_reply(struct client *client, const struct control_message *reply,
                           struct error *error);
pslite_status client_finish(struct client *client, int64_t deadline, struct error *error);
void client_report_cut(struct client *client, const struct cut *cut);

#endif
