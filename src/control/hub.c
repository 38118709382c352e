/* A ROUTER socket doesn't say when a peer goes, but its monitor does, by descriptor; and a message
 * names the descriptor that it came on. Descriptors are reused while older messages are still
 * queued, so the gate also gives each connection a rising serial that its messages carry. */
#include "control/hub.h"

#include "base/interrupt.h"
#include "control/channel.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define MESSAGES_PER_RUN 256
#define FEWEST_SPARE_CONNECTIONS 8
#define HUB_DESCRIPTORS 16
#define MAX_ROUTING_ID 255
/* How long the last messages of a closed connection may wait behind those of others. */
#define CLOSING_PATIENCE (500 * MILLISECOND)
/* The port may be held by the job before this one, as it ends, or by some brief connection. */
#define BUSY_PORT_PATIENCE (5 * SECOND)
#define BUSY_PORT_PAUSE (50 * MILLISECOND)

enum connection_state { CONNECTION_STRANGER, CONNECTION_MEMBER, CONNECTION_CUT, CONNECTION_CLOSED };

struct connection {
  struct caller caller;
  struct hub *hub;
  enum connection_state state;
  int64_t since;
  struct list link; /* in the hub's list for its state, oldest first */
  int descriptor;
  uint64_t least_serial;
  size_t id_size;
  uint8_t id[MAX_ROUTING_ID];
};

struct hub {
  struct scheduler *scheduler;
  const struct security *security;
  struct channel channel;
  void *gate;
  int listener; /* ZeroMQ's descriptor, or -1 */
  int64_t awake;
  uint64_t next_serial;

  struct connection **by_descriptor; /* those that are not closed */
  size_t descriptor_capacity;
  struct list in_state[CONNECTION_CLOSED + 1];
  size_t open_count; /* strangers and members */
  size_t open_limit;

  /* Held in reserve, since hanging up needs a descriptor most when none is left. */
  int grip;
  int placeholder;
};

static struct connection *oldest(struct hub *hub, enum connection_state state) {
  struct list *list = &hub->in_state[state];
  return list_empty(list) ? NULL : CONTAINER_OF(list->next, struct connection, link);
}

static void set_state(struct connection *connection, enum connection_state state) {
  struct hub *hub = connection->hub;
  if (connection->state < CONNECTION_CUT && state >= CONNECTION_CUT)
    hub->open_count--;
  connection->state = state;
  connection->since = hub->awake;
  list_remove(&connection->link);
  list_append(&hub->in_state[state], &connection->link);
}

static void on_disconnected(struct hub *hub, int descriptor) {
  if ((size_t)descriptor >= hub->descriptor_capacity || !hub->by_descriptor[descriptor])
    return;
  set_state(hub->by_descriptor[descriptor], CONNECTION_CLOSED);
  hub->by_descriptor[descriptor] = NULL;
}

static bool make_room(struct hub *hub, size_t descriptor) {
  if (descriptor < hub->descriptor_capacity)
    return true;
  size_t capacity = 2 * descriptor + 1;
  struct connection **table = realloc(hub->by_descriptor, capacity * sizeof(struct connection *));
  if (!table)
    return false;
  while (hub->descriptor_capacity < capacity)
    table[hub->descriptor_capacity++] = NULL;
  hub->by_descriptor = table;
  return true;
}

static void send_packet(struct caller *caller, struct packet *packet);
static void set_member(struct caller *caller, bool is_member);
static void hang_up(struct caller *caller);
static const struct caller_operations operations = {send_packet, set_member, hang_up};

/* Without memory for it, the connection's messages are dropped. */
static void on_accepted(struct hub *hub, int descriptor) {
  on_disconnected(hub, descriptor);
  struct connection *connection =
      make_room(hub, (size_t)descriptor) ? calloc(1, sizeof *connection) : NULL;
  if (!connection)
    return;
  connection->caller.operations = &operations;
  connection->hub = hub;
  connection->descriptor = descriptor;
  connection->least_serial = hub->next_serial;
  list_init(&connection->link);
  set_state(connection, CONNECTION_STRANGER);
  hub->by_descriptor[descriptor] = connection;
  hub->open_count++;
}

static void read_events(struct hub *hub) {
  for (struct channel_event event; control_channel_next_event(&hub->channel, &event);) {
    if (event.kind == ZMQ_EVENT_ACCEPTED && event.value >= 0)
      on_accepted(hub, event.value);
    else if (event.kind == ZMQ_EVENT_DISCONNECTED)
      on_disconnected(hub, event.value);
    else if (event.kind == ZMQ_EVENT_LISTENING)
      hub->listener = event.value;
  }
}

/* ZeroMQ has no call for this, and its thread may close the descriptor at any time. But it reports
 * that first: if there is no report after we took our copy, the copy is of the right socket. */
static void hang_up(struct caller *caller) {
  struct connection *connection = CONTAINER_OF(caller, struct connection, caller);
  struct hub *hub = connection->hub;
  if (connection->state >= CONNECTION_CUT)
    return;
  bool is_held = dup3(connection->descriptor, hub->grip, O_CLOEXEC) >= 0;
  read_events(hub);
  if (connection->state != CONNECTION_CLOSED) {
    if (is_held)
      shutdown(hub->grip, SHUT_RDWR);
    set_state(connection, CONNECTION_CUT);
  }
  dup3(hub->placeholder, hub->grip, O_CLOEXEC);
}

static void set_member(struct caller *caller, bool is_member) {
  struct connection *connection = CONTAINER_OF(caller, struct connection, caller);
  if (connection->state < CONNECTION_CUT)
    set_state(connection, is_member ? CONNECTION_MEMBER : CONNECTION_STRANGER);
}

/* A send fails only on a connection that is closing, which the monitor reports. */
static void send_packet(struct caller *caller, struct packet *packet) {
  struct connection *connection = CONTAINER_OF(caller, struct connection, caller);
  void *socket = connection->hub->channel.socket;
  if (connection->state >= CONNECTION_CUT ||
      zmq_send(socket, connection->id, connection->id_size, ZMQ_SNDMORE | ZMQ_DONTWAIT) < 0)
    return;
  zmq_msg_t frame;
  zmq_msg_init(&frame);
  zmq_msg_copy(&frame, &packet->frame);
  if (zmq_msg_send(&frame, socket, ZMQ_DONTWAIT) < 0)
    zmq_msg_close(&frame);
}

static struct connection *find_origin(struct hub *hub, const zmq_msg_t *frame) {
  const char *user = zmq_msg_gets(frame, "User-Id");
  int descriptor = zmq_msg_get(frame, ZMQ_SRCFD);
  if (!user || (size_t)descriptor >= hub->descriptor_capacity)
    return NULL;
  uint64_t serial = strtoull(user, NULL, 10);
  struct connection *connection = hub->by_descriptor[descriptor];
  if (connection && connection->least_serial <= serial)
    return connection;
  struct list *closed = &hub->in_state[CONNECTION_CLOSED];
  for (struct list *entry = closed->previous; entry != closed; entry = entry->previous) {
    connection = CONTAINER_OF(entry, struct connection, link);
    if (connection->descriptor == descriptor && connection->least_serial <= serial)
      return connection;
  }
  return NULL;
}

static void deliver(struct hub *hub, zmq_msg_t *id, zmq_msg_t *frame) {
  struct connection *connection = find_origin(hub, frame);
  if (!connection || connection->state == CONNECTION_CUT)
    return;
  if (zmq_msg_more(frame) || zmq_msg_size(id) > sizeof connection->id) {
    hang_up(&connection->caller);
    return;
  }
  connection->id_size = zmq_msg_size(id);
  memcpy(connection->id, zmq_msg_data(id), connection->id_size);
  scheduler_receive(hub->scheduler, &connection->caller, zmq_msg_data(frame), zmq_msg_size(frame));
}

/* Returns false if there was none. */
static bool read_message(struct hub *hub) {
  void *socket = hub->channel.socket;
  zmq_msg_t id;
  zmq_msg_t frame;
  zmq_msg_init(&id);
  zmq_msg_init(&frame);
  bool found = zmq_msg_recv(&id, socket, ZMQ_DONTWAIT) >= 0;
  if (found && zmq_msg_recv(&frame, socket, ZMQ_DONTWAIT) >= 0) {
    control_socket_skip_frames(socket);
    deliver(hub, &id, &frame);
  }
  zmq_msg_close(&frame);
  zmq_msg_close(&id);
  return found;
}

/* The events come first, so that the connection is known before it gets a serial. */
static void answer_gate(struct hub *hub) {
  struct gate_request request;
  for (int count = 0;
       count < MESSAGES_PER_RUN && security_next_request(hub->security, hub->gate, &request);
       count++) {
    read_events(hub);
    security_answer(hub->gate, &request, hub->next_serial++);
  }
}

static void shed_strangers(struct hub *hub) {
  for (struct connection *stranger; (stranger = oldest(hub, CONNECTION_STRANGER));) {
    if (hub->open_count <= hub->open_limit &&
        hub->awake - stranger->since < GREETING_SECONDS * SECOND)
      return;
    hang_up(&stranger->caller);
  }
}

/* Reports the closed connections up to `last`, whose messages have all been read, and those that
 * have waited long enough. */
static void report_closed(struct hub *hub, const struct list *last) {
  struct list *closed = &hub->in_state[CONNECTION_CLOSED];
  bool is_read = last != closed;
  LIST_EACH (entry, closed) {
    struct connection *connection = CONTAINER_OF(entry, struct connection, link);
    if (!is_read && hub->awake - connection->since < CLOSING_PATIENCE)
      return;
    is_read = is_read && entry != last;
    list_remove(entry);
    scheduler_closed(hub->scheduler, &connection->caller);
    free(connection);
  }
}

bool hub_run(struct hub *hub, int64_t awake) {
  struct list *closed = &hub->in_state[CONNECTION_CLOSED];
  hub->awake = awake;
  answer_gate(hub);
  read_events(hub);
  const struct list *last_closed = closed->previous;
  int count = 0;
  while (count < MESSAGES_PER_RUN && read_message(hub))
    count++;
  report_closed(hub, count < MESSAGES_PER_RUN ? last_closed : closed);
  shed_strangers(hub);
  return count == MESSAGES_PER_RUN || !list_empty(closed);
}

int hub_poll_items(const struct hub *hub, zmq_pollitem_t items[HUB_POLL_ITEMS]) {
  items[0] = (zmq_pollitem_t){.socket = hub->channel.socket, .events = ZMQ_POLLIN};
  items[1] = (zmq_pollitem_t){.socket = hub->channel.monitor, .events = ZMQ_POLLIN};
  items[2] = (zmq_pollitem_t){.socket = hub->gate, .events = ZMQ_POLLIN};
  return HUB_POLL_ITEMS;
}

static pslite_status reserve_descriptors(struct hub *hub, const struct settings *settings) {
  static const char purpose[] = "the scheduler's connection to each node";
  size_t nodes = (size_t)settings->server_count + (size_t)settings->worker_count;
  hub->open_limit = nodes + HUB_SPARE_CONNECTIONS;
  pslite_status status = net_reserve_descriptors(hub->open_limit + HUB_DESCRIPTORS, purpose);
  if (status) {
    hub->open_limit = nodes + FEWEST_SPARE_CONNECTIONS;
    status = net_reserve_descriptors(hub->open_limit + HUB_DESCRIPTORS, purpose);
  }
  if (!status && ((hub->placeholder = eventfd(0, EFD_CLOEXEC)) < 0 ||
                  (hub->grip = fcntl(hub->placeholder, F_DUPFD_CLOEXEC, 0)) < 0))
    status = FAIL_ERRNO(errno, "could not open a descriptor for the scheduler");
  return status;
}

static pslite_status explain_bind(int number, const char *host, int port) {
  error_set_errno(number, "the scheduler could not listen on %s", net_join(host, port).text);
  const char *advice = "";
  if (number == EADDRINUSE)
    advice = "\n  The port is busy, perhaps with the scheduler of another job. Stop that, or set "
             "another DMLC_PS_ROOT_PORT on every node.";
  else if (number == EADDRNOTAVAIL || number == ENODEV)
    advice = "\n  That is not an address of this host. Check DMLC_PS_ROOT_URI, or set "
             "PSLITE_LISTEN_HOST.";
  else if (number == EACCES)
    advice = "\n  Choose a DMLC_PS_ROOT_PORT of 1024 or more.";
  return FAIL(PSLITE_SYSTEM, "%s%s", pslite_last_error(), advice);
}

static pslite_status bind_port(void *socket, const struct control_config *config) {
  const char *host = config->hosts->listening;
  int port = config->settings->scheduler_port;
  int64_t deadline = clock_earlier(clock_now() + BUSY_PORT_PATIENCE, config->start_deadline);
  for (bool is_first = true; zmq_bind(socket, control_channel_endpoint(host, port).text);
       is_first = false) {
    int number = errno;
    int64_t next = clock_now() + BUSY_PORT_PAUSE;
    if (number != EADDRINUSE || next > deadline || !interruptible_sleep(next))
      return explain_bind(number, host, port);
    if (is_first)
      log_write(config->log, PSLITE_LOG_WARNING, "%s is busy; waiting a few seconds for it",
                net_join(host, port).text);
  }
  return PSLITE_OK;
}

static pslite_status start_listening(struct hub *hub, void *context,
                                     const struct control_config *config) {
  const char *host = config->hosts->listening;
  int events = ZMQ_EVENT_LISTENING | ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_DISCONNECTED;
  pslite_status status =
      control_channel_open(&hub->channel, context, ZMQ_ROUTER, events, host, MAX_SIZE_TO_SCHEDULER);
  if (status)
    return status;
  void *socket = hub->channel.socket;
  if (!control_socket_set(socket, ZMQ_ROUTER_MANDATORY, 1) ||
      !control_socket_set(socket, ZMQ_BACKLOG, (int)hub->open_limit) ||
      !security_guard_scheduler(hub->security, context, socket, &hub->gate))
    return FAIL_ERRNO(errno, "could not set up the scheduler's socket");
  return bind_port(socket, config);
}

pslite_status hub_open(const struct control_config *config, void *context,
                       const struct security *security, struct scheduler *scheduler,
                       struct hub **result) {
  struct hub *hub = malloc(sizeof *hub);
  if (!hub)
    return FAIL(PSLITE_NO_MEMORY, "no memory for the scheduler's socket");
  *hub = (struct hub){
      .scheduler = scheduler, .security = security, .listener = -1, .grip = -1, .placeholder = -1};
  for (size_t state = 0; state < COUNT_OF(hub->in_state); state++)
    list_init(&hub->in_state[state]);
  pslite_status status = reserve_descriptors(hub, config->settings);
  if (!status)
    status = start_listening(hub, context, config);
  if (status)
    hub_close(hub);
  else
    *result = hub;
  return status;
}

int hub_copy_listener(const struct hub *hub) {
  return hub->listener >= 0 ? fcntl(hub->listener, F_DUPFD_CLOEXEC, 0) : -1;
}

void hub_close(struct hub *hub) {
  if (!hub)
    return;
  control_channel_close(&hub->channel, 0);
  if (hub->gate)
    zmq_close(hub->gate);
  for (size_t state = 0; state < COUNT_OF(hub->in_state); state++)
    LIST_EACH (entry, &hub->in_state[state])
      free(CONTAINER_OF(entry, struct connection, link));
  if (hub->grip >= 0)
    close(hub->grip);
  if (hub->placeholder >= 0)
    close(hub->placeholder);
  free(hub->by_descriptor);
  free(hub);
}
