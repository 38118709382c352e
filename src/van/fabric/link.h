/* Creates and frees links, records their failures, and gets them a turn in the next poll. */
#ifndef PSLITE_VAN_FABRIC_LINK_H
#define PSLITE_VAN_FABRIC_LINK_H

#include "van/fabric/fabric.h"

/* Takes over `socket`. After a failure it has closed the socket, returns NULL, and sets errno. */
struct fabric_link *fabric_link_create(struct fabric_endpoint *endpoint, int socket,
                                       const struct sockaddr *peer, enum fabric_link_state state);

/* The link must have no operation in flight. */
void fabric_link_free(struct fabric_link *link);

void fabric_link_close_socket(struct fabric_link *link);

/* Gives the link a turn in each poll until it has nothing left to do, and wakes the lane. */
void fabric_link_activate(struct fabric_link *link);

/* Records the link's first fault, which `poll` reports. */
COLD void fabric_link_fail(struct fabric_link *link, const char *format, ...) PRINTF_LIKE(2, 3);

/* Records that an operation has failed with `result`. */
COLD void fabric_link_note_failure(struct fabric_link *link, const char *call, int result);

/* Tells the provider the peer's name. Fails the link if the provider refuses it. */
void fabric_link_resolve_peer(struct fabric_link *link);

/* Makes the endpoint's descriptor readable after `delay` at the latest. */
void fabric_wake_within(struct fabric_endpoint *endpoint, int64_t delay);

/* Makes room for the stream up to `end`, and keeps its bytes from `from` to `to`. Fails the link
 * and returns false if there is no memory. */
bool fabric_link_make_room(struct fabric_link *link, struct fabric_buffer *buffer, uint64_t from,
                           uint64_t to, uint64_t end);

#endif
