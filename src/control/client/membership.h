/* Checks what the scheduler says about the job's members, writes it into the cluster, and logs it.
 * For the control thread, which holds the client's lock. The lock is released while logging. A
 * function that finds a message malformed returns PSLITE_PROTOCOL. */
#ifndef PSLITE_CONTROL_CLIENT_MEMBERSHIP_H
#define PSLITE_CONTROL_CLIENT_MEMBERSHIP_H

#include "control/client/client.h"

/* Whether `role` is exactly one role, and the job has that rank in it. */
bool membership_has_rank(const struct client *client, unsigned role, int rank);

/* Reads the list of all members, and finds this node's own ranks in it. */
pslite_status membership_on_roster(struct client *client, const Ctl__Roster *roster,
                                   struct error *error);
pslite_status membership_on_loss(struct client *client, const Ctl__Loss *loss, struct error *error);
pslite_status membership_on_replacement(struct client *client, const Ctl__Member *member,
                                        struct error *error);
pslite_status membership_on_finishers(struct client *client, const Ctl__Finishers *finishers,
                                      struct error *error);
pslite_status membership_on_guest(struct client *client, const Ctl__Guest *guest,
                                  struct error *error);

/* Returns the scheduler's reports so far as a ToNode with a Roster, or NULL when out of memory. */
struct packet *membership_encode_view(struct client *client);

/* Takes the news that this node has missed from the roster of a restarted scheduler. */
pslite_status membership_catch_up(struct client *client, const Ctl__Roster *roster,
                                  struct error *error);

/* Counts the guests as lost that have not returned to a restarted scheduler. */
void membership_keep_guests(struct client *client, const Ctl__Resumption *resumption);

/* For a guest: marks all members as gone. `failure` is NULL if the job has finished without one. */
void membership_on_job_end(struct client *client, const char *failure);

/* For a server that has been drained: marks all members as departed. */
void membership_on_drained(struct client *client);

/* Marks all members of `roles` as lost, because this node's part in the job has ended. */
void membership_lose_all(struct client *client, unsigned roles, bool includes_self,
                         const char *message);

#endif
