/* The control thread, and the wiring of its parts. On a server or a worker it connects the client
 * to a node_socket. On the scheduler's node it connects the scheduler to the scheduler_socket, and
 * to the node's own client through queues in memory. */
#include "control/control.h"

#include "base/thread.h"
#include "control/socket/node_socket.h"
#include "control/socket/scheduler_socket.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* One descriptor is for the connection to the scheduler, and a few are for looking up addresses. */
#define CONTROL_DESCRIPTORS 4

struct control {
  struct client client;
  struct security security;
  pthread_mutex_t stop_lock; /* guards `is_running` */
  bool is_running;
  pthread_t thread;

  /* Only the control thread touches the rest while it runs. */
  int64_t ticked_at;
  int64_t tick;
  int64_t awake_time;
  struct node_socket node_socket;
  struct scheduler *scheduler;
  struct scheduler_socket *scheduler_socket;
  struct connection local;
  struct list local_inbox;
  bool has_dropped_local_message; /* a message to the local client was dropped for lack of memory */
};

static void disconnect_local(struct connection *connection) {
  CONTAINER_OF(connection, struct control, local)->has_dropped_local_message = true;
}

static void send_local(struct connection *connection, struct packet *packet) {
  struct packet *copy = codec_share(packet);
  if (copy)
    list_append(&CONTAINER_OF(connection, struct control, local)->local_inbox, &copy->link);
  else
    disconnect_local(connection);
}

static void set_local_member(struct connection *connection, bool is_member) {
  (void)connection;
  (void)is_member;
}

static const struct connection_operations local_operations = {send_local, set_local_member,
                                                              disconnect_local};

/* Returns the time to call it again if nothing arrives. */
static int64_t run_scheduler(struct control *control) {
  struct client *client = &control->client;
  bool is_busy = false;
  scheduler_socket_read(control->scheduler_socket, control->awake_time);
  client_on_connected(client, scheduler_socket_port(control->scheduler_socket));
  struct list outbox;
  enum client_phase phase = client_take_outbox(client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox)); codec_free(packet))
    scheduler_receive(control->scheduler, &control->local, packet->bytes, packet->size);
  for (struct packet *packet; (packet = codec_pop(&control->local_inbox)); codec_free(packet))
    client_on_message(client, packet->bytes, packet->size);
  if (phase >= CLIENT_ENDED) {
    scheduler_closed(control->scheduler, &control->local);
    scheduler_leave(control->scheduler, "");
  } else if (control->has_dropped_local_message) {
    client_fail(client, PSLITE_NO_MEMORY, "the scheduler is out of memory");
    is_busy = true;
  }
  scheduler_socket_flush(control->scheduler_socket);
  return is_busy ? 0 : NEVER;
}

/* Awake time (see heartbeat.h) advances by at most two ticks at once, however long the thread did
 * not run. */
static void tick_if_due(struct control *control) {
  const struct control_config *config = &control->client.config;
  int64_t now = clock_now();
  int64_t elapsed = now - control->ticked_at;
  if (elapsed < control->tick)
    return;
  control->awake_time += clock_earlier(elapsed, 2 * control->tick);
  control->ticked_at = now;
  if (control->scheduler)
    scheduler_tick(control->scheduler, now, control->awake_time);
  client_on_tick(&control->client, now, control->awake_time);
  if (config->events->tick)
    config->events->tick(config->context);
}

static void sleep_until(struct control *control, int64_t deadline) {
  struct pollfd items[] = {
      {.fd = control->client.wake_descriptor, .events = POLLIN},
      control->scheduler_socket
          ? (struct pollfd){.fd = scheduler_socket_descriptor(control->scheduler_socket),
                            .events = POLLIN}
          : node_socket_poll_item(&control->node_socket)};
  control->tick = heartbeat_tick(control->scheduler ? scheduler_shortest_timeout(control->scheduler)
                                                    : client_shorter_timeout(&control->client));
  int64_t rest = clock_earlier(deadline, control->ticked_at + control->tick) - clock_now();
  (void)poll(items, COUNT_OF(items), rest > 0 ? (int)((rest + MILLISECOND - 1) / MILLISECOND) : 0);
  eventfd_t wakes;
  if (items[0].revents)
    eventfd_read(control->client.wake_descriptor, &wakes);
}

static bool is_done(struct control *control) {
  return client_is_done(&control->client) &&
         (!control->scheduler || scheduler_is_done(control->scheduler));
}

static void close_sockets(struct control *control) {
  scheduler_socket_close(control->scheduler_socket);
  control->scheduler_socket = NULL;
  node_socket_close(&control->node_socket);
}

static void *run(void *context) {
  struct control *control = context;
  for (;;) {
    tick_if_due(control);
    client_check_resignation(&control->client);
    int64_t deadline = control->scheduler_socket
                           ? run_scheduler(control)
                           : node_socket_run(&control->node_socket, control->awake_time);
    if (is_done(control))
      break;
    sleep_until(control, list_empty(&control->local_inbox) ? deadline : 0);
  }
  close_sockets(control);
  return NULL;
}

static pslite_status open_parts(struct control *control, const struct control_config *config,
                                struct error *error) {
  pslite_status status = client_init(&control->client, config, error);
  if (!status)
    status = net_reserve_descriptors(CONTROL_DESCRIPTORS, "the control plane", error);
  if (!status)
    status = security_init(&control->security, config->settings->token, error);
  if (status)
    return status;
  if (config->settings->roles != PSLITE_SCHEDULER)
    return PSLITE_OK;
  status = scheduler_create(config->settings, config->hosts, config->log, control->ticked_at,
                            &control->scheduler, error);
  return status ? status
                : scheduler_socket_open(config, &control->security, control->scheduler,
                                        &control->scheduler_socket, error);
}

pslite_status control_open(const struct control_config *config, struct control **result,
                           struct error *error) {
  struct control *control = calloc(1, sizeof *control);
  *result = control;
  if (!control)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the control plane");
  pthread_mutex_init(&control->stop_lock, NULL);
  control->ticked_at = clock_now();
  control->tick = heartbeat_tick(config->settings->peer_timeout);
  control->local = (struct connection){.operations = &local_operations, .is_local = true};
  list_init(&control->local_inbox);
  node_socket_init(&control->node_socket, &control->client, &control->security);
  pslite_status status = open_parts(control, config, error);
  if (!status)
    status = thread_start(&control->thread, "pslite-control", run, control, error);
  control->is_running = !status;
  if (status) {
    *result = NULL;
    control_close(control);
  }
  return status;
}

int control_port(const struct control *control) {
  return scheduler_socket_port(control->scheduler_socket);
}

struct client *control_client(struct control *control) {
  return &control->client;
}

static void stop(struct control *control, Ctl__Leave__Cause cause, const char *reason) {
  struct client *client = &control->client;
  pthread_mutex_lock(&control->stop_lock);
  if (control->is_running) {
    pthread_mutex_lock(&client->lock);
    client_stop(client, cause, reason);
    pthread_mutex_unlock(&client->lock);
    pthread_join(control->thread, NULL);
    control->is_running = false;
  }
  pthread_mutex_unlock(&control->stop_lock);
}

void control_stop(struct control *control, const char *reason) {
  stop(control, CTL__LEAVE__CAUSE__LEFT, reason ? reason : "");
}

void control_resign(struct control *control, const char *reason) {
  client_resign(&control->client, reason);
}

void control_depart(struct control *control) {
  stop(control, CTL__LEAVE__CAUSE__DEPARTED, "");
}

void control_close(struct control *control) {
  if (!control)
    return;
  control_stop(control, NULL);
  close_sockets(control);
  scheduler_destroy(control->scheduler);
  codec_free_all(&control->local_inbox);
  security_forget(&control->security);
  client_destroy(&control->client);
  pthread_mutex_destroy(&control->stop_lock);
  free(control);
}
