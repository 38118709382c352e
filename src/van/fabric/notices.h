/* Sends and receives whole notices on a link's socket. No call blocks. */
#ifndef PSLITE_VAN_FABRIC_NOTICES_H
#define PSLITE_VAN_FABRIC_NOTICES_H

#include "van/fabric/fabric.h"

/* Does nothing, except for a hello, until the link has sent its hello. A notice that cannot be sent
 * fails the link. */
void fabric_notice_send(struct fabric_link *link, enum fabric_notice_kind kind);

/* Returns the next notice, or NULL. It is valid until the next call. If the socket has ended or
 * holds something else, this fails the link and closes the socket. */
const struct fabric_notice *fabric_notice_receive(struct fabric_link *link);

/* Whether the sender of a hello knows the job's secret. */
bool fabric_notice_is_proved(const struct fabric_link *link, const struct fabric_notice *hello);

#endif
