/* Joins a link's incoming frames into messages, and hands each whole message to the side. This file
 * takes the bodies that the van has in memory; landing.h takes those that the van puts in place. */
#ifndef PSLITE_TRANSPORT_MESSAGE_RECEIVE_H
#define PSLITE_TRANSPORT_MESSAGE_RECEIVE_H

#include "transport/link/frame_reader.h"

/* The `frame` of the van's sink. */
void receive_frame(void *owner, const struct van_frame *from, const void *body, bool in_place);

/* Copies and checks a frame's head, and takes its counts. Returns false if the link has broken. */
bool receive_head(struct link *link, const struct van_frame *from, struct frame *frame);

/* Takes the part of a message's payload that came in a frame's head. */
void receive_inline(struct link *link, struct incoming *message, const struct frame *frame);

/* Ends the delivery of a frame, and hands `message` on if it is now whole. It may be NULL. */
void receive_advance(struct link *link, struct incoming *message);

/* After the van has stopped: ends every incoming message. */
void receive_abandon(struct link *link);

#endif
