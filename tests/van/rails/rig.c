#include "van/rails/rig.h"

#include "van/addresses.h"
#include "van/rails/join.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WINDOW_SIZE (4 * MIB)
#define KEEPALIVE UINT32_MAX
#define PATIENCE 200000 /* steps */

struct head {
  uint32_t number, received;
};

struct rig rig;
static int64_t now = SECOND;

int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time) {
  (void)clock;
  *time = clock_timespec(now);
  return 0;
}

static const char *content(unsigned number) {
  static char bytes[VAN_MAX_BODY + 256];
  for (uint32_t i = bytes[0] ? sizeof bytes : 0; i < sizeof bytes; i++)
    bytes[i] = (char)((i + 1) * 2654435761U >> 24);
  return bytes + number % 251;
}

static struct node *peer_of(const struct node *node) {
  return node == &rig.client ? &rig.server : &rig.client;
}

/* ---- Sending ---- */

static size_t size_of(const struct node *sender, unsigned number) {
  static const size_t mixture[] = {0, 300 * KIB + 1, 9, 0, 0, 20000, 140 * KIB, 70001, 0, 1, 5000};
  return sender->body_size ? sender->body_size : mixture[number % COUNT_OF(mixture)];
}

static bool send_head(struct node *node, uint32_t number, size_t body_size) {
  const struct van_ops *ops = node->van->ops;
  struct head *head = ops->reserve(node->link, number % 7 ? sizeof *head : node->link->max_head);
  if (!head)
    return false;
  *head = (struct head){number, node->told = node->received};
  struct span body = {NULL, body_size, NULL};
  if (body_size)
    body.address = node->bodies[number % RIG_WINDOW] =
        memcpy(malloc(body_size), content(number), body_size);
  node->in_flight += body_size;
  ops->send(node->link, number % 7 ? sizeof *head : node->link->max_head, body_size ? &body : NULL);
  ops->flush(node->link);
  return true;
}

bool rig_send_keepalive(struct node *node) {
  return send_head(node, KEEPALIVE, 0);
}

static void send_frames(struct node *node) {
  if (!node->is_connected || node->failure[0])
    return;
  while (node->sent < node->wanted && node->sent - node->released < RIG_WINDOW &&
         node->in_flight < WINDOW_SIZE && send_head(node, node->sent, size_of(node, node->sent)))
    node->sent++;
  if (node->told != node->received)
    (void)rig_send_keepalive(node);
}

static void release_bodies(struct node *node, unsigned count) {
  for (; node->released < count; node->released++) {
    node->in_flight -= size_of(node, node->released);
    free(node->bodies[node->released % RIG_WINDOW]);
    node->bodies[node->released % RIG_WINDOW] = NULL;
  }
}

/* ---- Receiving ---- */

static uint32_t read_head(struct node *node, const struct van_frame *frame) {
  const struct head *head = frame->head;
  assert_false(node->failure[0] || node->is_stopping);
  assert_int_equal(frame->head_size, head->number % 7 ? sizeof *head : node->link->max_head);
  if (head->number != KEEPALIVE)
    assert_int_equal(frame->body_size, size_of(peer_of(node), head->number));
  release_bodies(node, head->received);
  return head->number;
}

static void on_frame(void *owner, const struct van_frame *frame, const void *body, bool in_place) {
  struct node *node = owner;
  uint32_t number = read_head(node, frame);
  assert_false(in_place);
  if (number == KEEPALIVE)
    return;
  assert_int_equal(number, node->received++);
  assert_true(!frame->body_size || memcmp(body, content(number), frame->body_size) == 0);
}

static bool on_place(void *owner, const struct van_frame *frame, size_t offset, bool ahead,
                     struct van_landing *landing) {
  struct node *node = owner;
  uint32_t number = read_head(node, frame);
  assert_true(offset ? number == node->placing : number >= node->placing);
  assert_true(ahead || (number == node->received && offset == node->landed_size));
  assert_true(node->opened - node->closed < VAN_MAX_LANDINGS);
  if (ahead && !node->landing_size && flaky_random(4) == 0)
    return false;
  size_t limit = node->landing_size ? node->landing_size : (20 * KIB) << flaky_random(5);
  size_t size = min_size(frame->body_size - offset, limit);
  node->placing = number + (offset + size == frame->body_size);
  char *address = node->landings[node->opened++ % VAN_MAX_LANDINGS] = malloc(size);
  *landing = (struct van_landing){{address, size, NULL}, address};
  return true;
}

static void on_landed(void *owner, const struct van_landing *landing) {
  struct node *node = owner;
  const struct span *span = &landing->span;
  assert_ptr_equal(landing->cookie, node->landings[node->closed++ % VAN_MAX_LANDINGS]);
  assert_true(memcmp(span->address, content(node->received) + node->landed_size, span->size) == 0);
  node->landed_size = (node->landed_size + span->size) % size_of(peer_of(node), node->received);
  node->received += node->landed_size == 0;
  free(span->address);
}

static void *on_accepted(void *context, struct van_link *link, const char *from) {
  (void)from;
  struct node *node = context;
  assert_null(node->link);
  node->link = link;
  node->is_connected = true;
  return node;
}

static void on_connected(void *owner) {
  ((struct node *)owner)->is_connected = true;
}

static void on_failed(void *owner, const char *reason, bool absent) {
  (void)absent;
  struct node *node = owner;
  assert_false(node->failure[0]);
  snprintf(node->failure, sizeof node->failure, "%s", reason);
}

static void on_stopped(void *owner) {
  ((struct node *)owner)->is_stopping = false;
}

/* ---- Nodes ---- */

/* A real log calls its output on a thread of its own. Here a node's log is the node itself. */
PRINTF_LIKE(3, 4)
void __wrap_log_write(struct log *log, pslite_log_level level, const char *format, ...);
void __wrap_log_write(struct log *log, pslite_log_level level, const char *format, ...) {
  struct node *node = (struct node *)log;
  node->returns += strstr(format, "is in use again") != NULL;
  if (level != PSLITE_LOG_WARNING)
    return;
  va_list arguments;
  va_start(arguments, format);
  node->warnings++;
  vsnprintf(node->warning, sizeof node->warning, format, arguments);
  va_end(arguments);
}

static void open_node(struct node *node, unsigned count) {
  static const struct van_sink sink = {on_accepted, on_connected, on_failed,  on_frame,
                                       on_place,    on_landed,    on_stopped, NULL};
  static const struct settings settings;
  static struct van_rail found[VAN_MAX_RAILS];
  *node = (struct node){0};
  struct van_config config = {.settings = &settings, .log = (struct log *)node};
  struct opened_rails rails = {.count = count};
  struct error error;
  for (unsigned i = 0; i < count; i++) {
    found[i].port = i;
    snprintf(found[i].interface, sizeof found[i].interface, "rail%u", i);
    config.rail = rails.rails[i] = &found[i];
    assert_int_equal(flaky_van.open(&config, &rails.vans[i], &error), PSLITE_OK);
  }
  assert_int_equal(rails_join(&config, &rails, &node->van, &error), PSLITE_OK);
  struct van_endpoint_config own = {.sink = &sink, .context = node, .listens = node == &rig.server};
  assert_int_equal(node->van->ops->open_endpoint(node->van, &own, &node->endpoint, &error),
                   PSLITE_OK);
}

void rig_open(unsigned client_rails, unsigned server_rails) {
  rig.step_time = 5 * MILLISECOND;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
    flaky_rails[i].speed = flaky_rails[i].speed ? flaky_rails[i].speed : 100 * KIB;
  open_node(&rig.server, server_rails);
  open_node(&rig.client, client_rails);
  struct van_address address;
  struct error error;
  assert_true(van_address_parse(&flaky_van, rig.server.endpoint->address, NULL, &address));
  assert_int_equal(rig.client.van->ops->connect(rig.client.endpoint, &address, &rig.client,
                                                &rig.client.link, &error),
                   PSLITE_OK);
}

void rig_stop(struct node *node) {
  const struct van_ops *ops = node->van->ops;
  node->is_connected = false;
  for (node->is_stopping = !ops->stop(node->link); node->is_stopping;)
    (void)ops->poll(node->endpoint, true);
  release_bodies(node, node->sent);
  while (node->closed != node->opened)
    free(node->landings[node->closed++ % VAN_MAX_LANDINGS]);
  assert_true(ops->close(node->link));
  node->link = NULL;
}

int rig_close(void **state) {
  (void)state;
  struct node *nodes[] = {&rig.client, &rig.server};
  for (size_t i = 0; i < COUNT_OF(nodes) && nodes[i]->van; i++) {
    if (nodes[i]->link)
      rig_stop(nodes[i]);
    nodes[i]->van->ops->close_endpoint(nodes[i]->endpoint);
    nodes[i]->van->ops->close_van(nodes[i]->van);
    nodes[i]->van = NULL;
  }
  memset(flaky_rails, 0, sizeof flaky_rails);
  flaky_van.reach = 0;
  return 0;
}

void rig_step(void) {
  now += rig.step_time;
  struct node *nodes[] = {&rig.client, &rig.server};
  for (size_t i = 0; i < COUNT_OF(nodes); i++) {
    if (nodes[i]->is_in_handler)
      continue;
    (void)nodes[i]->van->ops->poll(nodes[i]->endpoint, true);
    send_frames(nodes[i]);
  }
}

void rig_run_for(int64_t time) {
  for (int64_t end = now + time; now < end;)
    rig_step();
}

int64_t rig_finish(void) {
  int64_t start = now;
  for (int steps = 0; rig.client.released < rig.client.wanted ||
                      rig.server.released < rig.server.wanted || !rig.server.is_connected;
       steps++) {
    assert_true(steps < PATIENCE);
    assert_string_equal(rig.client.failure, "");
    assert_string_equal(rig.server.failure, "");
    rig_step();
  }
  return now - start;
}
