/* The bytes of test frames, and a sink that checks them and the order of its own calls. */
#include "van/suite/harness.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(condition)                                                                          \
  ((condition) ? (void)0 : harness_violation("%s: expected %s", __func__, #condition))

struct landing {
  struct list entry;
  unsigned number;
  size_t offset;
  size_t body_size;
  struct span span;
  int slot; /* or -1, for heap memory */
};

static const char *pattern(void) {
  static char bytes[PATTERN_SIZE];
  static bool filled;
  for (uint64_t i = 0, state = 1; !filled && i < sizeof bytes; i++) {
    state = state * UINT64_C(6364136223846793005) + 1;
    bytes[i] = (char)(state >> 56);
  }
  filled = true;
  return bytes;
}

/* Frame 0's starts the pattern; the others have every alignment. */
const char *frame_body(unsigned number) {
  return pattern() + number * 37 % (PATTERN_SIZE - VAN_MAX_BODY);
}

static uint64_t tag(unsigned number, struct shape shape) {
  return number | (uint64_t)shape.head_size << 24 | (uint64_t)shape.body_size << 40;
}

void frame_fill_head(void *head, unsigned number, struct shape shape) {
  uint64_t word = tag(number, shape);
  memcpy(head, &word, sizeof word);
  memcpy((char *)head + sizeof word, frame_body(number + 1), shape.head_size - sizeof word);
}

/* Returns the frame's number. */
static unsigned check_head(const struct van_frame *frame) {
  uint64_t word;
  if (frame->head_size < sizeof word || frame->head_size > VAN_MAX_HEAD) {
    harness_violation("a head of %zu bytes", frame->head_size);
    return 0;
  }
  memcpy(&word, frame->head, sizeof word);
  unsigned number = word & 0xffffff;
  EXPECT((uintptr_t)frame->head % 8 == 0);
  EXPECT(word == tag(number, (struct shape){frame->head_size, frame->body_size}));
  EXPECT(memcmp((const char *)frame->head + sizeof word, frame_body(number + 1),
                frame->head_size - sizeof word) == 0);
  return number;
}

static struct end *live_end(void *owner) {
  struct end *end = owner;
  EXPECT(end->side->polling);
  EXPECT(!end->failed && !end->stopped);
  return end;
}

static void count_frame(struct end *end) {
  end->received++;
  if (end->answer_on) {
    end->answer_on->wanted++;
    end_pump(end->answer_on);
  }
}

static void *on_accepted(void *context, struct van_link *link, const char *from) {
  struct side *side = context;
  EXPECT(side->polling);
  EXPECT(from && from[0]);
  EXPECT(link->max_head >= VAN_MIN_HEAD && link->max_head <= VAN_MAX_HEAD);
  side->accepted++;
  if (side->refuses_links)
    return NULL;
  struct end *end = side->newest = end_create(side);
  end->link = link;
  end->connected = true;
  return end;
}

static void on_connected(void *owner) {
  struct end *end = live_end(owner);
  EXPECT(!end->connected);
  EXPECT(end->link->max_head >= VAN_MIN_HEAD && end->link->max_head <= VAN_MAX_HEAD);
  end->connected = true;
}

static void on_failed(void *owner, const char *reason, bool absent) {
  struct end *end = live_end(owner);
  EXPECT(reason[0]);
  EXPECT(!absent || !end->connected);
  end->failed = true;
  end->absent = absent;
  snprintf(end->reason, sizeof end->reason, "%s", reason);
}

static void on_frame(void *owner, const struct van_frame *frame, const void *body, bool in_place) {
  struct end *end = live_end(owner);
  unsigned number = check_head(frame);
  EXPECT(end->connected);
  EXPECT(number == end->received && end->landed_offset == 0);
  bool equal = !frame->body_size || memcmp(body, frame_body(number), frame->body_size) == 0;
  if (frame->body_size && harness.ops->intact && !harness.ops->intact(end->link))
    end->torn++;
  else
    EXPECT(equal);
  if (in_place && frame->body_size)
    end->lent = body;
  else if (frame->body_size)
    EXPECT((uintptr_t)body % 8 == 0 || ((uintptr_t)body - (number * 37)) % 8 == 0);
  count_frame(end);
}

static bool find_space(struct side *side, struct landing *landing) {
  landing->slot = -1;
  if (!harness.ops->reach) {
    landing->span.address = malloc(landing->span.size);
    return true;
  }
  if (!side->slots.address)
    side->slots = side_allocate(side, LANDING_SLOTS * VAN_MAX_BODY);
  for (unsigned slot = 0; slot < side->landing_limit; slot++)
    if (!(side->slots_taken & 1U << slot)) {
      side->slots_taken |= 1U << slot;
      landing->slot = (int)slot;
      landing->span.address = side->slots.address + slot * VAN_MAX_BODY;
      landing->span.region = side->slots.region;
      return true;
    }
  return false;
}

static bool on_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                     struct van_landing *placed) {
  struct end *end = live_end(owner);
  unsigned number = check_head(frame);
  EXPECT(!harness.ops->lends_bodies);
  EXPECT(offset < frame->body_size && offset == end->placed_offset);
  EXPECT(offset ? number == end->placing : number >= end->placing && number >= end->received);
  EXPECT(ahead || (number == end->received && offset == end->landed_offset));
  EXPECT(end->landing_count < VAN_MAX_LANDINGS);
  size_t size = frame->body_size - offset;
  struct landing landing = {.number = number, .offset = offset, .body_size = frame->body_size};
  landing.span.size = end->part_size ? min_size(size, end->part_size) : size;
  if ((ahead && end->refuses_ahead) || !find_space(end->side, &landing))
    return false;
  memset(landing.span.address, 0, landing.span.size);
  struct landing *kept = malloc(sizeof *kept);
  *kept = landing;
  list_append(&end->landings, &kept->entry);
  end->landing_count++;
  bool whole = landing.span.size == size;
  end->placing = number + whole;
  end->placed_offset = whole ? 0 : offset + landing.span.size;
  *placed = (struct van_landing){landing.span, kept};
  return true;
}

static void release_landing(struct end *end, struct landing *landing) {
  if (landing->slot < 0)
    free(landing->span.address);
  else
    end->side->slots_taken &= ~(1U << landing->slot);
  end->landing_count--;
  free(landing);
}

void end_forget_landings(struct end *end) {
  for (struct list *entry; (entry = list_pop(&end->landings));)
    release_landing(end, CONTAINER_OF(entry, struct landing, entry));
}

static void on_landed(void *owner, const struct van_landing *landed) {
  struct end *end = live_end(owner);
  struct list *oldest = list_pop(&end->landings);
  if (!oldest) {
    harness_violation("a landing that was never placed");
    return;
  }
  struct landing *landing = CONTAINER_OF(oldest, struct landing, entry);
  struct span span = landing->span;
  EXPECT(landed->cookie == landing);
  EXPECT(landed->span.address == span.address && landed->span.size == span.size);
  EXPECT(landing->number == end->received && landing->offset == end->landed_offset);
  EXPECT(memcmp(span.address, frame_body(landing->number) + landing->offset, span.size) == 0);
  end->landed_offset = (landing->offset + span.size) % landing->body_size;
  release_landing(end, landing);
  if (end->landed_offset == 0)
    count_frame(end);
}

static void on_stopped(void *owner) {
  struct end *end = owner;
  EXPECT(end->side->polling);
  EXPECT(end->stopping);
  end->stopping = false;
}

static void on_closed(void *owner) {
  struct end *end = owner;
  EXPECT(end->side->polling);
  EXPECT(!end->link && !end->closed);
  end->closed = true;
}

const struct van_sink recording_sink = {.accepted = on_accepted,
                                        .connected = on_connected,
                                        .failed = on_failed,
                                        .frame = on_frame,
                                        .place = on_place,
                                        .landed = on_landed,
                                        .stopped = on_stopped,
                                        .closed = on_closed};
