#include "van/rails/flaky_van.h"

#include "base/list.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_HEAD 1024
#define MAX_QUEUED 12
#define MAX_PLACED 3

struct frame {
  size_t head_size;
  struct span body;
  uint64_t head[MAX_HEAD / 8];
};

enum state { CONNECTING, OPEN, FAILED, STOPPING, STOPPED };

struct end {
  struct van_link base;
  struct list entry;
  struct endpoint *endpoint;
  struct end *peer; /* NULL once that has stopped */
  void *owner;
  enum state state;
  bool is_reset, was_full;

  struct frame frames[MAX_QUEUED]; /* outgoing; the peer takes them from here */
  unsigned taken, flushed, queued;

  struct van_landing landings[MAX_PLACED]; /* for the peer's next frames */
  unsigned placed;
  size_t progress; /* of the peer's next frame */
};

struct endpoint {
  struct van_endpoint base;
  struct van_endpoint_config config;
  struct flaky_rail *rail;
};

struct flaky {
  struct van base;
  unsigned rail;
};

struct flaky_rail flaky_rails[VAN_MAX_RAILS];
static struct list ends = {&ends, &ends};
static uint64_t random_state;

void flaky_seed(uint64_t seed) {
  random_state = seed;
}

size_t flaky_random(size_t bound) {
  random_state = random_state * UINT64_C(6364136223846793005) + 1;
  return (random_state >> 33) % bound;
}

static struct end *end_of(struct van_link *base) {
  return CONTAINER_OF(base, struct end, base);
}

static struct end *end_at(struct list *entry) {
  return CONTAINER_OF(entry, struct end, entry);
}

static struct end *create_end(struct van_endpoint *endpoint, enum state state) {
  struct end *end = calloc(1, sizeof *end);
  end->base.max_head = MAX_HEAD;
  end->endpoint = CONTAINER_OF(endpoint, struct endpoint, base);
  end->state = state;
  list_append(&ends, &end->entry);
  return end;
}

void flaky_reset(unsigned rail, bool at_listener) {
  LIST_EACH (entry, &ends) {
    const struct endpoint *endpoint = end_at(entry)->endpoint;
    end_at(entry)->is_reset |=
        endpoint->rail == &flaky_rails[rail] && endpoint->config.listens == at_listener;
  }
}

unsigned flaky_count_open(unsigned rail) {
  unsigned count = 0;
  LIST_EACH (entry, &ends) {
    const struct end *end = end_at(entry);
    count += end->endpoint->rail == &flaky_rails[rail] && !end->endpoint->config.listens &&
             end->state == OPEN && end->peer && end->peer->state == OPEN;
  }
  return count;
}

static pslite_status open_van(const struct van_config *config, struct van **opened,
                              struct error *error) {
  (void)error;
  struct flaky *van = malloc(sizeof *van);
  *van = (struct flaky){{&flaky_van}, config->rail->port};
  *opened = &van->base;
  return PSLITE_OK;
}

static void close_van(struct van *van) {
  free(van);
}

static pslite_status open_endpoint(struct van *van, const struct van_endpoint_config *config,
                                   struct van_endpoint **opened, struct error *error) {
  (void)error;
  unsigned rail = CONTAINER_OF(van, struct flaky, base)->rail;
  struct endpoint *endpoint = malloc(sizeof *endpoint);
  *endpoint = (struct endpoint){{.ops = &flaky_van, .fd = -1}, *config, &flaky_rails[rail]};
  snprintf(endpoint->base.address, sizeof endpoint->base.address, "%u", rail);
  *opened = &endpoint->base;
  if (config->listens)
    endpoint->rail->listener = *opened;
  return PSLITE_OK;
}

static void close_endpoint(struct van_endpoint *endpoint) {
  free(endpoint);
}

static pslite_status connect_link(struct van_endpoint *endpoint, const struct van_address *address,
                                  void *owner, struct van_link **link, struct error *error) {
  (void)address;
  (void)error;
  struct end *end = create_end(endpoint, CONNECTING);
  end->owner = owner;
  *link = &end->base;
  return PSLITE_OK;
}

static void *reserve(struct van_link *link, size_t head_size) {
  struct end *end = end_of(link);
  if (head_size > MAX_HEAD || end->state >= STOPPING)
    abort();
  end->was_full = end->queued - end->taken == MAX_QUEUED;
  return end->was_full ? NULL : end->frames[end->queued % MAX_QUEUED].head;
}

static void send_frame(struct van_link *link, size_t head_size, const struct span *body) {
  struct frame *frame = &end_of(link)->frames[end_of(link)->queued++ % MAX_QUEUED];
  frame->head_size = head_size;
  frame->body = body ? *body : (struct span){0};
}

static void flush(struct van_link *link) {
  end_of(link)->flushed = end_of(link)->queued;
}

static void finish_stopping(struct end *end) {
  end->state = STOPPED;
  if (end->peer)
    end->peer->peer = NULL;
  end->peer = NULL;
}

static bool stop(struct van_link *link) {
  end_of(link)->state = STOPPING;
  if (flaky_random(2))
    finish_stopping(end_of(link));
  return end_of(link)->state == STOPPED;
}

static bool close_link(struct van_link *link) {
  if (end_of(link)->state != STOPPED)
    abort();
  list_remove(&end_of(link)->entry);
  free(end_of(link));
  return true;
}

/* A body that has been freed is found by AddressSanitizer, and a landing that has been given to
 * another path by its wrong byte. */
static void touch_memory(struct end *end) {
  for (unsigned i = end->taken; i != end->queued; i++)
    if (end->frames[i % MAX_QUEUED].body.size)
      (void)*(volatile char *)end->frames[i % MAX_QUEUED].body.address;
  for (unsigned i = 0; i < end->placed; i++)
    ++*end->landings[i].span.address;
}

static struct van_frame describe(const struct frame *frame) {
  return (struct van_frame){frame->head, frame->head_size, frame->body.size};
}

static void place_bodies(struct end *end) {
  const struct end *peer = end->peer;
  while (end->placed < MAX_PLACED && peer->taken + end->placed != peer->flushed) {
    struct van_frame frame = describe(&peer->frames[(peer->taken + end->placed) % MAX_QUEUED]);
    if (!frame.body_size || (!flaky_van.reach && frame.body_size < 4 * KIB) ||
        !end->endpoint->config.sink->place(end->owner, &frame, 0, end->placed > 0,
                                           &end->landings[end->placed]))
      return;
    if (end->landings[end->placed++].span.size != frame.body_size)
      abort();
  }
}

static bool receive(struct end *end) {
  const struct van_sink *sink = end->endpoint->config.sink;
  struct flaky_rail *rail = end->endpoint->rail;
  struct end *peer = end->peer;
  bool worked = false;
  for (size_t budget = rail->speed; budget > 0 && peer->taken != peer->flushed; worked = true) {
    place_bodies(end);
    struct frame frame = peer->frames[peer->taken % MAX_QUEUED];
    size_t step = min_size(budget, frame.head_size + frame.body.size - end->progress);
    budget -= step;
    end->progress += step;
    bool waits = !end->placed && frame.body.size && (flaky_van.reach || frame.body.size >= 4 * KIB);
    if (waits || end->progress < frame.head_size + frame.body.size)
      break;
    rail->carried += end->progress;
    end->progress = 0;
    peer->taken++;
    if (!end->placed) {
      struct van_frame whole = describe(&frame);
      sink->frame(end->owner, &whole, frame.body.address, false);
      continue;
    }
    struct van_landing landing = end->landings[0];
    memmove(end->landings, end->landings + 1, --end->placed * sizeof landing);
    memcpy(landing.span.address, frame.body.address, frame.body.size);
    sink->landed(end->owner, &landing);
  }
  return worked;
}

static void establish(struct end *end) {
  struct flaky_rail *rail = end->endpoint->rail;
  end->state = OPEN;
  end->peer = create_end(rail->listener, CONNECTING);
  end->peer->peer = end;
  rail->connections++;
  end->endpoint->config.sink->connected(end->owner);
}

static void accept_end(struct end *end) {
  const struct van_endpoint_config *config = &end->endpoint->config;
  end->state = OPEN;
  end->owner = config->sink->accepted(config->context, &end->base, "a flaky peer");
  if (!end->owner) {
    finish_stopping(end);
    close_link(&end->base);
  }
}

static bool poll_end(struct end *end) {
  const struct van_sink *sink = end->endpoint->config.sink;
  bool is_cut = end->endpoint->rail->is_cut;
  if (end->state != STOPPED)
    touch_memory(end);
  if (end->state == STOPPING && flaky_random(8) == 0) {
    finish_stopping(end);
    sink->stopped(end->owner);
  } else if (end->state == CONNECTING && end->endpoint->config.listens) {
    accept_end(end);
  } else if (end->state == CONNECTING && !is_cut) {
    establish(end);
  } else if (end->state == OPEN && (end->is_reset || (!end->peer && !is_cut))) {
    end->state = FAILED;
    sink->failed(end->owner, "the flaky connection has ended", false);
  } else {
    bool has_room = end->was_full && end->queued - end->taken < MAX_QUEUED;
    end->was_full &= !has_room;
    return (end->state == OPEN && !is_cut && receive(end)) || has_room;
  }
  return true;
}

static bool poll_endpoint(struct van_endpoint *endpoint, bool thorough) {
  (void)thorough;
  bool worked = false;
  LIST_EACH (entry, &ends)
    if (&end_at(entry)->endpoint->base == endpoint)
      worked |= poll_end(end_at(entry));
  return worked;
}

struct van_ops flaky_van = {.name = "flaky",
                            .open = open_van,
                            .open_endpoint = open_endpoint,
                            .close_endpoint = close_endpoint,
                            .close_van = close_van,
                            .connect = connect_link,
                            .reserve = reserve,
                            .send = send_frame,
                            .flush = flush,
                            .poll = poll_endpoint,
                            .stop = stop,
                            .close = close_link};
