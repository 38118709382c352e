#include "transport/memory_van.h"

#include <stdlib.h>
#include <string.h>

#define MAX_HEAD 1024
#define TRANSIT_SIZE (128 * KIB)
#define PLACED_BODY 2048 /* the stream van has smaller bodies in memory already */

struct end {
  struct van_link base;
  struct endpoint *endpoint;
  struct list entry;
  struct end *other;
  void *owner;
  enum { END_NEW, END_OPEN, END_STOPPING, END_STOPPED } state;
  struct queued_frame *incoming, *delivered;
  _Alignas(8) char reserved[MAX_HEAD];
};

struct endpoint {
  struct van_endpoint base;
  struct van_endpoint_config config;
  struct list ends; /* the oldest first */
};

struct van_state {
  struct van base;
  struct memory *memory;
  unsigned domain; /* of the pinning van */
};

/* A registration for sending keeps the bytes that it was made with, as a device keeps the pages. */
struct registration {
  const char *address;
  bool is_writable;
  char bytes[];
};

struct memory_van_faults memory_van;

static const struct van_ops stream_van, lending_van, pinning_van, spare_van;

/* Those of the main van and of the spare one; of each, the client's and the server's. */
static struct endpoint *endpoints[2][2];
static struct endpoint *second_listener;

static bool is_spare(const struct endpoint *endpoint) {
  return endpoint->base.ops == &spare_van;
}

static struct end *end_of(struct van_link *link) {
  return CONTAINER_OF(link, struct end, base);
}

static struct queued_frame *make_frame(const void *head, size_t head_size, size_t body_size) {
  struct queued_frame *frame = malloc(sizeof *frame);
  *frame = (struct queued_frame){.head = memcpy(malloc(head_size), head, head_size),
                                 .body = body_size ? calloc(1, body_size) : NULL,
                                 .head_size = head_size,
                                 .body_size = body_size};
  return frame;
}

static void free_frames(struct queued_frame *frame) {
  for (struct queued_frame *next; frame; frame = next) {
    next = frame->next;
    free(frame->head);
    free(frame->body);
    free(frame);
  }
}

static struct queued_frame *retire_frame(struct end *end) {
  struct queued_frame *frame = end->incoming;
  end->incoming = frame->next;
  frame->next = end->delivered;
  end->delivered = frame;
  return frame;
}

/* The newest end on the main van. */
static struct end *receiver(bool is_server) {
  struct endpoint *endpoint = endpoints[false][is_server];
  if (!endpoint || list_empty(&endpoint->ends))
    return NULL;
  struct end *end = CONTAINER_OF(endpoint->ends.previous, struct end, entry);
  return end->state == END_STOPPING ? NULL : end;
}

struct queued_frame *memory_van_peek(bool to_server) {
  return receiver(to_server) ? receiver(to_server)->incoming : NULL;
}

void memory_van_inject(bool to_server, const void *head, size_t head_size, size_t body_size) {
  struct end *end = receiver(to_server);
  if (end) {
    struct queued_frame *frame = make_frame(head, head_size, body_size);
    frame->next = end->incoming;
    end->incoming = frame;
  }
}

void memory_van_drop(bool to_server) {
  if (memory_van_peek(to_server))
    retire_frame(receiver(to_server));
}

static void cut(bool on_spare) {
  for (int is_server = 0; is_server < 2; is_server++) {
    if (!endpoints[on_spare][is_server])
      continue;
    LIST_EACH (entry, &endpoints[on_spare][is_server]->ends) {
      struct end *end = CONTAINER_OF(entry, struct end, entry);
      while (end->incoming)
        retire_frame(end);
      if (end->other)
        end->other->other = NULL;
      end->other = NULL;
    }
  }
}

void memory_van_cut(void) {
  cut(false);
}

void memory_van_cut_spare(void) {
  cut(true);
}

static struct end *make_end(struct endpoint *endpoint) {
  struct end *end = calloc(1, sizeof *end);
  end->base.max_head = MAX_HEAD;
  end->base.window = memory_van_window;
  end->endpoint = endpoint;
  list_append(&endpoint->ends, &end->entry);
  return end;
}

static pslite_status connect_link(struct van_endpoint *base, const struct van_address *address,
                                  void *owner, struct van_link **link, struct error *error) {
  struct endpoint *endpoint = CONTAINER_OF(base, struct endpoint, base);
  memory_van.connects += !is_spare(endpoint);
  if (memory_van.refuses_links && !is_spare(endpoint))
    return FAIL(error, PSLITE_UNAVAILABLE, "the test refuses links");
  struct end *ours = make_end(endpoint);
  ours->owner = owner;
  ours->other = make_end(strcmp(address->text, "there") == 0 ? second_listener
                                                             : endpoints[is_spare(endpoint)][1]);
  ours->other->other = ours;
  *link = &ours->base;
  return PSLITE_OK;
}

static void *reserve(struct van_link *link, size_t head_size) {
  (void)head_size;
  return memory_van.is_full ? NULL : end_of(link)->reserved;
}

static const struct registration *registration_of(const struct end *end, const struct span *span) {
  return end->endpoint->base.ops == &pinning_van ? region_registration(span->region, 0) : NULL;
}

static const char *source_of(const struct end *end, const struct span *body) {
  const struct registration *registration = registration_of(end, body);
  return registration && !registration->is_writable
             ? registration->bytes + (body->address - registration->address)
             : body->address;
}

static void send_frame(struct van_link *link, size_t head_size, const struct span *body) {
  struct end *end = end_of(link);
  if (!end->other)
    return;
  struct queued_frame **last = &end->other->incoming;
  while (*last)
    last = &(*last)->next;
  *last = make_frame(end->reserved, head_size, body ? body->size : 0);
  if (body)
    memcpy((*last)->body, source_of(end, body), body->size);
}

static void flush(struct van_link *link) {
  (void)link;
}

static bool stop(struct van_link *link) {
  struct end *end = end_of(link);
  end->state = memory_van.stops_late[end->endpoint->config.listens] ? END_STOPPING : END_STOPPED;
  return end->state == END_STOPPED;
}

static bool close_link(struct van_link *link) {
  struct end *end = end_of(link);
  if (end->other)
    end->other->other = NULL;
  list_remove(&end->entry);
  free_frames(end->incoming);
  free_frames(end->delivered);
  free(end);
  return true;
}

static void deliver(struct end *end) {
  const struct van_sink *sink = end->endpoint->config.sink;
  bool lends = end->endpoint->base.ops->lends_bodies;
  const struct queued_frame *queued = retire_frame(end);
  struct van_frame frame = {queued->head, queued->head_size, queued->body_size};
  if (lends || frame.body_size < PLACED_BODY) {
    sink->frame(end->owner, &frame, queued->body, lends && queued->body);
    return;
  }
  struct van_landing landing;
  for (size_t offset = 0; offset < frame.body_size; offset += landing.span.size) {
    if (!sink->place(end->owner, &frame, offset, false, &landing) || !landing.span.size ||
        landing.span.size > frame.body_size - offset)
      abort();
    const struct registration *registration = registration_of(end, &landing.span);
    if (registration && !registration->is_writable)
      abort();
    memcpy(landing.span.address, queued->body + offset, landing.span.size);
    sink->landed(end->owner, &landing);
  }
}

static void open_end(struct end *end) {
  const struct van_endpoint_config *config = &end->endpoint->config;
  end->state = END_OPEN;
  if (!config->listens) {
    config->sink->connected(end->owner);
    return;
  }
  end->owner = config->sink->accepted(config->context, &end->base, "the memory van");
  if (!end->owner)
    close_link(&end->base);
}

static bool take_step(struct end *end) {
  const struct endpoint *endpoint = end->endpoint;
  if (end->state == END_STOPPING && !memory_van.stops_late[endpoint->config.listens]) {
    end->state = END_STOPPED;
    endpoint->config.sink->stopped(end->owner);
    return true;
  }
  if (end->state >= END_STOPPING || memory_van.is_silent[is_spare(endpoint)])
    return false;
  if (end->state == END_NEW) {
    open_end(end);
  } else if (end->incoming) {
    deliver(end);
  } else if (!end->other) {
    end->state = END_STOPPED;
    end->endpoint->config.sink->failed(end->owner, "the peer closed it", false);
  } else {
    return false;
  }
  return true;
}

/* A poll takes one step, so that a test can act between any two frames. */
static bool poll_endpoint(struct van_endpoint *base, bool thorough) {
  (void)thorough;
  LIST_EACH (entry, &CONTAINER_OF(base, struct endpoint, base)->ends)
    if (take_step(CONTAINER_OF(entry, struct end, entry)))
      return true;
  return false;
}

static pslite_status open_endpoint(struct van *van, const struct van_endpoint_config *config,
                                   struct van_endpoint **opened, struct error *error) {
  if (memory_van.refuses_endpoints && van->ops != &spare_van && !config->listens)
    return FAIL(error, PSLITE_SYSTEM, "the test refuses endpoints");
  struct endpoint *endpoint = malloc(sizeof *endpoint);
  *endpoint =
      (struct endpoint){.base = {.ops = van->ops, .fd = -1, .address = "here"}, .config = *config};
  list_init(&endpoint->ends);
  if (config->listens && endpoints[is_spare(endpoint)][1]) {
    strcpy(endpoint->base.address, "there");
    second_listener = endpoint;
  } else {
    endpoints[is_spare(endpoint)][config->listens] = endpoint;
  }
  *opened = &endpoint->base;
  return van->ops->reach
             ? memory_make_slab(CONTAINER_OF(van, struct van_state, base)->memory, TRANSIT_SIZE,
                                van->ops->reach | REGION_WRITABLE, &endpoint->base.transit, error)
             : PSLITE_OK;
}

static void close_endpoint(struct van_endpoint *base) {
  struct endpoint *endpoint = CONTAINER_OF(base, struct endpoint, base);
  LIST_EACH (entry, &endpoint->ends)
    close_link(&CONTAINER_OF(entry, struct end, entry)->base);
  if (base->transit)
    region_drop(base->transit);
  if (endpoint == second_listener)
    second_listener = NULL;
  else
    endpoints[is_spare(endpoint)][endpoint->config.listens] = NULL;
  free(endpoint);
}

static pslite_status open_van(const struct van_config *config, struct van **van,
                              struct error *error) {
  (void)error;
  struct van_state *state = malloc(sizeof *state);
  *state = (struct van_state){{van_named(config->settings->vans.names[0])}, config->memory, 0};
  *van = &state->base;
  return PSLITE_OK;
}

static pslite_status open_spare_van(const struct van_config *config, struct van **van,
                                    struct error *error) {
  pslite_status status = open_van(config, van, error);
  (*van)->ops = &spare_van;
  return status;
}

static int pin(void *context, void *address, size_t size, unsigned traits, void **made) {
  (void)context;
  if (memory_van.before_pin)
    memory_van.before_pin();
  bool is_writable = traits & (REGION_WRITABLE | REGION_PRIVATE);
  struct registration *registration = malloc(sizeof *registration + (is_writable ? 0 : size));
  *registration = (struct registration){address, is_writable};
  if (!is_writable)
    memcpy(registration->bytes, address, size);
  *made = registration;
  return 0;
}

static void unpin(void *context, void *registration) {
  (void)context;
  free(registration);
}

static pslite_status open_pinning_van(const struct van_config *config, struct van **van,
                                      struct error *error) {
  struct registrar registrar = {.call = "pin", .numa_node = -1, .pin = pin, .unpin = unpin};
  open_van(config, van, error);
  return memory_attach(config->memory, &registrar,
                       &CONTAINER_OF(*van, struct van_state, base)->domain, error);
}

static void close_van(struct van *van) {
  struct van_state *state = CONTAINER_OF(van, struct van_state, base);
  if (van->ops == &pinning_van)
    memory_detach(state->memory, state->domain);
  free(state);
}

int64_t memory_van_round_trip;
size_t memory_van_window;

static int64_t round_trip(struct van_link *link) {
  (void)link;
  return memory_van_round_trip;
}

static size_t widen(struct van_link *link, size_t size) {
  (void)link;
  return size;
}

#define OPERATIONS                                                                                 \
  .open_endpoint = open_endpoint, .close_endpoint = close_endpoint, .close_van = close_van,        \
  .connect = connect_link, .reserve = reserve, .send = send_frame, .flush = flush,                 \
  .round_trip = round_trip, .widen = widen, .poll = poll_endpoint, .stop = stop,                   \
  .close = close_link

static const struct van_ops stream_van = {.name = "stream", .open = open_van, OPERATIONS};
static const struct van_ops spare_van = {.name = "spare", .open = open_spare_van, OPERATIONS};
static const struct van_ops lending_van = {
    .name = "lending", .reach = REGION_SHARED, .lends_bodies = true, .open = open_van, OPERATIONS};
static const struct van_ops pinning_van = {
    .name = "pinning", .reach = REGION_PINNED, .open = open_pinning_van, OPERATIONS};

const struct van_ops *const van_table[] = {&stream_van, &lending_van, &pinning_van, &spare_van,
                                           NULL};

const struct van_ops *van_named(const char *name) {
  const struct van_ops *const *van = van_table;
  while (*van && strcmp(name, (*van)->name) != 0)
    van++;
  return *van;
}
