/* A link's flow control. Each frame has a cost, and an end may have at most a window of cost in
 * flight. Every head tells the peer the cost that this end has finished with, and the number of
 * bodies that it has read. A body's buffer goes back to its owner when the second number covers
 * it, or with the reply if it was sent with WIRE_LASTS_UNTIL_REPLY. A timeout proves nothing. Every
 * function here needs the lane's lock. */
#ifndef PSLITE_TRANSPORT_LINK_CREDIT_H
#define PSLITE_TRANSPORT_LINK_CREDIT_H

#include "transport/link/window.h"

/* A pull also pays for a part of its answer. That bounds the answers that a server must build for a
 * client which is slow to read them. */
static inline uint32_t credit_cost(const struct link *link, size_t head_size, size_t body_size,
                                   uint64_t pull_size) {
  return link->terms.frame_cost + (uint32_t)(head_size + body_size) +
         (uint32_t)min_size(pull_size, link->credit.max_pull_cost);
}

/* ---- As a sender ---- */

static inline bool credit_is_left(const struct link *link) {
  return link->credit.spent - link->credit.returned < link->credit.limit;
}

static inline void credit_spend(struct link *link, uint32_t cost) {
  link->credit.spent += cost;
}

/* Takes the count from a head of the peer's, and returns false if it is impossible. A van may place
 * bodies ahead of earlier frames, so an older count is no error. */
static inline bool credit_take_back(struct link *link, uint32_t returned) {
  if ((int32_t)(link->credit.spent - returned) < 0)
    return false;
  if ((int32_t)(returned - link->credit.returned) > 0)
    link->credit.returned = returned;
  return true;
}

/* A request with a priority has used the link. From now on the link keeps less in the van, where an
 * urgent frame cannot pass it. That costs a little bandwidth. On a long path it would cost much
 * more, so the limit stays. */
static inline void credit_heed_priorities(struct link *link) {
  link->credit.has_priorities = true;
  if (!window_can_grow(link))
    link->credit.limit = (uint32_t)min_size(link->terms.window,
                                            settings_window(link_transport(link)->config.settings));
}

/* Has the next flush ask the peer for its counts. */
static inline void credit_ask_for_ack(struct link *link) {
  link->credit.wants_ack = true;
}

/* ---- As a receiver ---- */

/* Counts a frame of the peer's. Returns false, and breaks the link, if the peer had no credit for
 * it. A sender with any credit left may send one whole frame, which is up to half a window. */
static inline bool credit_charge(struct link *link, uint32_t cost) {
  uint32_t window = link->terms.max_window;
  link->credit.received += cost;
  return link->credit.received - link->credit.granted <= window + window / 2 ||
         link_reject(link, "more than its credit allows");
}

/* Credit is withheld from a peer for whom this end holds too many bytes. */
static inline bool credit_is_withheld(const struct link *link) {
  return link->credit.backlog > 2 * (size_t)link->terms.max_window;
}

static inline void credit_add_backlog(struct link *link, size_t size) {
  link->credit.backlog += size;
}

static inline void credit_remove_backlog(struct link *link, size_t size) {
  link->credit.backlog -= size;
}

/* Whether there is so much credit to return that it is worth a frame of its own. */
static inline bool credit_is_due(const struct link *link) {
  return link->credit.consumed - link->credit.granted >= link->terms.window / 4 &&
         !credit_is_withheld(link);
}

/* This end has finished with a frame. The next head tells the peer. */
static inline void credit_settle(struct link *link, struct frame_debt debt) {
  link->credit.consumed += debt.cost;
  link->credit.bodies_read += debt.has_body;
  link->credit.owes_ack |= debt.wants_ack;
}

static inline void credit_begin_delivery(struct link *link, struct frame_debt debt,
                                         bool is_in_place) {
  link->credit.delivery.debt = debt;
  link->credit.delivery.is_in_place = is_in_place;
}

/* Settles the frame that is being delivered. It is harmless to call this again. */
static inline void credit_end_delivery(struct link *link) {
  credit_settle(link, link->credit.delivery.debt);
  link->credit.delivery.debt = (struct frame_debt){0};
  link->credit.delivery.is_in_place = false;
  link->credit.delivery.reader = NULL;
}

/* Leaves it to the caller to settle the frame that is being delivered. */
static inline struct frame_debt credit_take_over_delivery(struct link *link) {
  struct frame_debt debt = link->credit.delivery.debt;
  link->credit.delivery.debt = (struct frame_debt){0};
  return debt;
}

/* Writes the counts into an outgoing head, so that any frame serves as an acknowledgement. */
static inline void credit_stamp(struct link *link, struct wire_head *head) {
  if (!credit_is_withheld(link))
    link->credit.granted = link->credit.consumed;
  head->credit = link->credit.granted;
  head->bodies_read = link->credit.bodies_read;
  link->credit.owes_ack = false;
}

#endif
