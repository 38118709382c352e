/* Who in the job is lost or replaced, as the scheduler or this node's own links have found. It
 * passes the news to the transports and the application, once. Any thread may call. */
#ifndef PSLITE_NODE_MEMBERS_H
#define PSLITE_NODE_MEMBERS_H

#include "base/error.h"
#include "node/node.h"
#include "transport/transport.h"

pslite_status members_create(pslite_node *node, struct members **created, struct error *error);
void members_destroy(struct members *members);

/* After control_join: introduces every peer to the transports. */
void members_introduce(struct members *members);

/* The scheduler's news; `loss` is NULL for a replacement. */
void members_hear(struct members *members, const struct member *member, const char *loss);
void members_hear_finish(struct members *members, const struct member *member);
void members_hear_cut(struct members *members, const struct cut *cut);

/* A transport's. */
void members_lose(pslite_node *node, unsigned role, int rank, uint32_t incarnation,
                  const char *message, const char *reason);
void members_doubt(pslite_node *node, int server, uint32_t incarnation, const struct doubt *doubt);
void members_see_finish(pslite_node *node, int worker);

/* Whether that holder of the rank, or a later one, is lost. */
bool members_is_lost(struct members *members, unsigned role, int rank, uint32_t incarnation);

/* PSLITE_PEER_LOST, with its message, if a node that has one of `roles` is lost and not replaced.
 */
pslite_status members_check(struct members *members, unsigned roles, struct error *error);

#endif
