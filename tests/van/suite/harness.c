/* Opens the sides of a test, sends on their links, and drives them. */
#include "van/suite/harness.h"

#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPECTED_LINKS 32
#define POLL_INTERVAL MILLISECOND /* for an endpoint without a descriptor */
#define QUIET_TIME (20 * MILLISECOND)

struct harness harness;

void harness_violation(const char *format, ...) {
  if (harness.violation[0])
    return;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(harness.violation, sizeof harness.violation, format, arguments);
  va_end(arguments);
}

static void require(pslite_status status) {
  if (status != PSLITE_OK)
    fail_msg("%s", harness.error.text);
}

size_t count_descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  size_t count = 0;
  while (folder && readdir(folder))
    count++;
  if (folder)
    closedir(folder);
  return count;
}

/* ---- Sides ---- */

static void record_warning(void *context, pslite_log_level level, const char *message) {
  struct side *side = context;
  (void)level;
  side->warnings++;
  snprintf(side->warning, sizeof side->warning, "%s", message);
}

struct span side_allocate(struct side *side, size_t size) {
  void *address;
  require(memory_alloc(side->memory, size, &address, &harness.error));
  struct span span = {address, size, NULL};
  if (harness.ops->reach) {
    span.region = memory_find(side->memory, address, harness.ops->reach);
    assert_non_null(span.region);
  }
  return span;
}

static void configure(struct side *side) {
  side->log = log_create(record_warning, side);
  const char *given[] = {"DMLC_ROLE=server",
                         "DMLC_NUM_SERVER=1",
                         "DMLC_NUM_WORKER=1",
                         "DMLC_PS_ROOT_URI=127.0.0.1",
                         "DMLC_PS_ROOT_PORT=1",
                         harness.setting,
                         NULL};
  require(settings_read(&side->settings, given, (const char *const *)environ, side->log,
                        &harness.error));
  log_set_level(side->log, PSLITE_LOG_WARNING);
  snprintf(side->hosts.scheduler, HOST_CAPACITY, "%s", harness.host);
  snprintf(side->hosts.advertised, HOST_CAPACITY, "%s", harness.host);
  snprintf(side->hosts.listening, HOST_CAPACITY, "%s", harness.host);
}

struct van_address harness_address(const char *text) {
  struct van_address address;
  assert_true(van_address_parse(harness.ops, text, NULL, &address));
  return address;
}

struct side *side_open(const char *first_peer) {
  struct van_address peer = first_peer ? harness_address(first_peer) : (struct van_address){0};
  struct side *side = calloc(1, sizeof *side);
  list_init(&side->ends);
  side->landing_limit = LANDING_SLOTS;
  configure(side);
  require(memory_create(&side->settings, side->log, &side->memory, &harness.error));
  struct van_config config = {.settings = &side->settings,
                              .hosts = &side->hosts,
                              .log = side->log,
                              .memory = side->memory,
                              .endpoint_count = 1,
                              .link_count = EXPECTED_LINKS,
                              .first_peer = first_peer ? &peer : NULL};
  unsigned rail_count = 0;
  if (harness.ops->find_rails && (harness.ops->reach & REGION_PINNED))
    require(harness.ops->find_rails(&config, side->rails, &rail_count, &harness.error));
  config.rail = rail_count ? side->rails : NULL;
  require(harness.ops->open(&config, &side->van, &harness.error));
  struct van_endpoint_config endpoint = {.sink = &recording_sink,
                                         .context = side,
                                         .listens = !first_peer,
                                         .link_count = EXPECTED_LINKS,
                                         .secret = side->secret};
  require(harness.ops->open_endpoint(side->van, &endpoint, &side->endpoint, &harness.error));
  return side;
}

/* Made on first use, so that a test of a small pool can do without. */
static void provide_pattern(struct side *side) {
  if (side->pattern.address)
    return;
  side->pattern = side_allocate(side, PATTERN_SIZE);
  memcpy(side->pattern.address, frame_body(0), PATTERN_SIZE);
}

void side_close(struct side **closing) {
  struct side *side = *closing;
  if (!side)
    return;
  *closing = NULL;
  LIST_EACH (entry, &side->ends) {
    struct end *end = CONTAINER_OF(entry, struct end, entry);
    if (end->link)
      end_close(end);
  }
  harness.ops->close_endpoint(side->endpoint);
  if (side->pattern.region)
    region_drop(side->pattern.region);
  if (side->slots.region)
    region_drop(side->slots.region);
  harness.ops->close_van(side->van);
  memory_destroy(side->memory);
  log_destroy(side->log);
  for (struct list *entry; (entry = list_pop(&side->ends));)
    free(CONTAINER_OF(entry, struct end, entry));
  free(side);
}

int harness_setup(void **state) {
  (void)state;
  harness.violation[0] = '\0';
  harness.error.text[0] = '\0';
  harness.setting = NULL;
  harness.descriptors = count_descriptors();
  harness.server = side_open(NULL);
  harness.client = side_open(harness.server->endpoint->address);
  return 0;
}

int harness_teardown(void **state) {
  (void)state;
  side_close(&harness.client);
  side_close(&harness.server);
  assert_string_equal(harness.violation, "");
  assert_int_equal(count_descriptors(), harness.descriptors);
  return 0;
}

/* ---- Links ---- */

struct end *end_create(struct side *side) {
  static const struct shape plain = {.head_size = 64};
  struct end *end = malloc(sizeof *end);
  *end = (struct end){.side = side, .shapes = &plain, .shape_count = 1};
  list_init(&end->landings);
  list_append(&side->ends, &end->entry);
  return end;
}

struct end *side_connect(struct side *side, const char *address) {
  struct end *end = end_create(side);
  side->asleep = false;
  struct van_address parsed = harness_address(address);
  require(harness.ops->connect(side->endpoint, &parsed, end, &end->link, &harness.error));
  return end;
}

struct pair harness_link(void) {
  unsigned accepted = harness.server->accepted;
  struct end *near = side_connect(harness.client, harness.server->endpoint->address);
  near->wanted = 1;
  AWAIT(near->failed || (harness.server->accepted > accepted && harness.server->newest->received));
  assert_string_equal(near->reason, "");
  return (struct pair){near, harness.server->newest};
}

static struct span find_body(struct end *end, size_t size) {
  struct span body = {NULL, size, end->source};
  if (end->source) {
    body.address = memcpy(end->source->address, frame_body(end->sent), size);
  } else {
    body.address = end->side->pattern.address + (frame_body(end->sent) - frame_body(0));
    body.region = end->side->pattern.region;
  }
  if (harness.ops->can_send_from && !harness.ops->can_send_from(end->link, body.region))
    harness_violation("can_send_from refused the body of frame %u", end->sent);
  return body;
}

static bool send_next(struct end *end) {
  struct shape shape = end->shapes[end->sent % end->shape_count];
  shape.head_size = min_size(shape.head_size, round_down(end->link->max_head, 8));
  struct span body = {0};
  if (shape.body_size)
    body = find_body(end, shape.body_size);
  void *head = harness.ops->reserve(end->link, shape.head_size);
  if (!head) {
    end->refusals++;
    return false;
  }
  if ((uintptr_t)head % 8)
    harness_violation("reserve gave an unaligned head");
  frame_fill_head(head, end->sent++, shape);
  harness.ops->send(end->link, shape.head_size, shape.body_size ? &body : NULL);
  return true;
}

void end_pump(struct end *end) {
  if (!end->connected || end->failed || end->stopped || end->sent == end->wanted)
    return;
  while (end->sent < end->wanted && send_next(end))
    continue;
  harness.ops->flush(end->link);
}

void end_send(struct end *end, const struct shape *shapes, size_t shape_count, unsigned count) {
  for (size_t i = 0; i < shape_count; i++)
    if (shapes[i].body_size && !end->source)
      provide_pattern(end->side);
  end->shapes = shapes;
  end->shape_count = shape_count;
  end->wanted += count;
  end_pump(end);
}

bool side_arm(struct side *side) {
  return side->endpoint->fd < 0 || harness.ops->arm(side->endpoint);
}

void end_stop(struct end *end) {
  end->stopping = !harness.ops->stop(end->link);
  end->stopped = true;
  end->side->asleep = false;
  for (int64_t deadline = clock_now() + TEST_PATIENCE; end->stopping;) {
    if (clock_now() > deadline)
      fail_msg("a link never finishes stopping");
    struct pollfd wait = {.fd = end->side->endpoint->fd, .events = POLLIN};
    struct timespec timeout = clock_timespec(wait.fd < 0 ? POLL_INTERVAL : TEST_PATIENCE);
    if (!side_poll(end->side, true) && side_arm(end->side))
      ppoll(&wait, 1, &timeout, NULL);
  }
  end_forget_landings(end);
}

bool end_close(struct end *end) {
  if (!end->stopped)
    end_stop(end);
  end->closed = harness.ops->close(end->link);
  end->link = NULL;
  end->side->asleep = false;
  return end->closed;
}

/* ---- Driving ---- */

bool side_poll(struct side *side, bool thorough) {
  side->asleep = false;
  side->polling = true;
  bool worked = harness.ops->poll(side->endpoint, thorough);
  side->polling = false;
  if (worked) {
    LIST_EACH (entry, &side->ends) {
      end_pump(CONTAINER_OF(entry, struct end, entry));
    }
  }
  if (harness.violation[0])
    fail_msg("the van broke its contract: %s", harness.violation);
  return worked;
}

bool harness_step(int64_t deadline) {
  struct side *sides[] = {harness.server, harness.client};
  struct pollfd waits[COUNT_OF(sides)];
  bool awake = false;
  int64_t left = deadline - clock_now();
  int64_t pause = left < 0 ? 0 : left;
  for (size_t i = 0; i < COUNT_OF(sides); i++) {
    waits[i] =
        (struct pollfd){sides[i] && sides[i]->asleep ? sides[i]->endpoint->fd : -1, POLLIN, 0};
    awake |= sides[i] && !sides[i]->asleep;
    if (sides[i] && sides[i]->endpoint->fd < 0)
      pause = clock_earlier(pause, POLL_INTERVAL);
  }
  struct timespec timeout = clock_timespec(awake ? 0 : pause);
  ppoll(waits, COUNT_OF(waits), &timeout, NULL);
  for (size_t i = 0; i < COUNT_OF(sides); i++) {
    struct side *side = sides[i];
    if (!side || (side->asleep && !waits[i].revents && side->endpoint->fd >= 0))
      continue;
    if (!side_poll(side, true))
      side->asleep = side_arm(side);
    awake |= waits[i].revents || !side->asleep;
  }
  harness.disturbed |= awake;
  return left > 0;
}

void harness_settle(void) {
  int64_t deadline = clock_now() + TEST_PATIENCE;
  do {
    if (clock_now() > deadline)
      fail_msg("an idle endpoint never comes to rest");
    harness.disturbed = false;
    int64_t quiet_until = clock_now() + QUIET_TIME;
    while (harness_step(quiet_until) && !harness.disturbed)
      continue;
  } while (harness.disturbed);
}
