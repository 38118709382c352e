#include "van/fabric/inbox.h"

#include "van/fabric/link.h"
#include "van/fabric/notices.h"

#include <stdlib.h>
#include <string.h>

#define UNIT 8 /* every size and offset in a stream is a multiple of this */
#define EARLY_WORDS (FABRIC_WINDOW / UNIT / 64)

#define FRAMES_PER_TURN 64
#define LANDINGS_PER_TURN 4

/* Sets whether the unit at `offset` has come early, and returns what was set before. */
static bool swap_early(struct fabric_inbox *inbox, uint64_t offset, bool is_early) {
  uint64_t *word = &inbox->early[offset / UNIT / 64 % EARLY_WORDS];
  uint64_t bit = UINT64_C(1) << offset / UNIT % 64;
  bool was_early = *word & bit;
  *word = is_early ? *word | bit : *word & ~bit;
  return was_early;
}

/* A provider over TCP loses messages without an error when it has to connect again. The peer's
 * keepalives then keep arriving beyond the gap. */
static void note_gap(struct fabric_link *link) {
  int64_t now = clock_now();
  if (!link->inbox.gap_since) {
    link->inbox.gap_since = now;
  } else if (now - link->inbox.gap_since >= FABRIC_PEER_WAIT) {
    link->inbox.gap_since = now;
    fabric_notice_send(link, NOTICE_RESEND);
  }
}

/* Records bytes that came while others are missing, or that fill such a gap. */
static void add_out_of_order(struct fabric_link *link, uint64_t offset, uint64_t end) {
  struct fabric_inbox *inbox = &link->inbox;
  if (!inbox->early && !(inbox->early = calloc(EARLY_WORDS, sizeof *inbox->early))) {
    fabric_link_fail(link, "there is no memory for its frames");
    return;
  }
  if (offset > inbox->received)
    note_gap(link);
  else
    inbox->gap_since = 0;
  for (; offset < end; offset += UNIT)
    swap_early(inbox, offset, true);
  while (swap_early(inbox, inbox->received, false))
    inbox->received += UNIT;
}

static void check_frames(struct fabric_link *link) {
  struct fabric_inbox *inbox = &link->inbox;
  while (inbox->checked < inbox->received) {
    struct van_frame frame = fabric_inbox_frame(inbox, inbox->checked);
    if (UNLIKELY(frame.head_size % UNIT || frame.head_size > VAN_MAX_HEAD ||
                 frame.body_size > VAN_MAX_BODY)) {
      fabric_link_fail(link, "the peer sent a malformed frame");
      return;
    }
    if (inbox->checked + fabric_frame_size(&frame) > inbox->received)
      return;
    inbox->checked += fabric_frame_size(&frame);
  }
}

void fabric_inbox_add(struct fabric_link *link, uint64_t offset, const char *bytes, size_t size) {
  struct fabric_inbox *inbox = &link->inbox;
  if (UNLIKELY((offset | size) % UNIT || offset > inbox->consumed + FABRIC_WINDOW - size)) {
    fabric_link_fail(link, "the peer sent %zu bytes that do not fit its stream", size);
    return;
  }
  uint64_t end = offset + size, from = max_size(offset, inbox->received);
  if (end <= from)
    return;
  if (inbox->consumed == inbox->furthest)
    inbox->buffer.start = inbox->consumed;
  if (end - inbox->buffer.start > inbox->buffer.capacity &&
      !fabric_link_make_room(link, &inbox->buffer, inbox->consumed, inbox->furthest, end))
    return;
  memcpy(fabric_buffer_at(&inbox->buffer, from), bytes + (from - offset), end - from);
  uint64_t received = inbox->received;
  if (LIKELY(from == inbox->furthest && from == received))
    inbox->received = end;
  else
    add_out_of_order(link, from, end);
  inbox->furthest = max_size(inbox->furthest, end);
  link->base.heard |= inbox->received != received;
  check_frames(link);
}

/* The frame's bytes stay where they are until the next message is added. */
static void consume(struct fabric_inbox *inbox, const struct van_frame *frame) {
  inbox->consumed += fabric_frame_size(frame);
  inbox->placing = max_size(inbox->placing, inbox->consumed);
}

bool fabric_inbox_deliver(struct fabric_link *link) {
  const struct van_sink *sink = link->endpoint->sink;
  struct fabric_inbox *inbox = &link->inbox;
  unsigned frames = 0, landings = 0;
  while (inbox->consumed < inbox->checked && frames < FRAMES_PER_TURN &&
         landings < LANDINGS_PER_TURN) {
    struct van_frame frame = fabric_inbox_frame(inbox, inbox->consumed);
    if (!frame.body_size) {
      frames++;
      consume(inbox, &frame);
      sink->frame(link->owner, &frame, NULL, false);
      continue;
    }
    const struct fabric_fetch *fetch = &inbox->fetches[inbox->closed % VAN_MAX_LANDINGS];
    if (inbox->closed == inbox->opened || fetch->state != FETCH_FILLED)
      break;
    landings++;
    inbox->closed++;
    if (fetch->ends_frame)
      consume(inbox, &frame);
    sink->landed(link->owner, &fetch->landing);
  }
  return frames || landings;
}
