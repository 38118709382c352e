/* The control thread. On a server or a worker it joins the client to a spoke. On the scheduler's
 * node it joins both the hub and, through memory, the node's own client to the scheduler. */
#include "control/control.h"

#include "base/thread.h"
#include "control/hub.h"
#include "control/spoke.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The connection to the scheduler, and a few for looking up addresses. */
#define CONTROL_DESCRIPTORS 4

struct control {
  struct client client;
  struct security security;
  pthread_mutex_t stop_lock; /* of is_running */
  bool is_running;
  pthread_t thread;

  /* The rest is the thread's, while it runs. */
  int64_t ticked_at;
  int64_t tick;
  int64_t awake;
  struct spoke spoke;
  struct scheduler *scheduler;
  struct hub *hub;
  struct caller local;
  struct list local_inbox;
  bool is_local_cut; /* a message to the node's own client was lost for want of memory */
};

struct client *control_client(struct control *control) {
  return &control->client;
}

static void hang_up_local(struct caller *caller) {
  CONTAINER_OF(caller, struct control, local)->is_local_cut = true;
}

static void send_local(struct caller *caller, struct packet *packet) {
  struct packet *twin = codec_share(packet);
  if (twin)
    list_append(&CONTAINER_OF(caller, struct control, local)->local_inbox, &twin->link);
  else
    hang_up_local(caller);
}

static void set_local_member(struct caller *caller, bool is_member) {
  (void)caller;
  (void)is_member;
}

static const struct caller_operations local_operations = {send_local, set_local_member,
                                                          hang_up_local};

/* Returns when to call again, if nothing arrives. */
static int64_t run_scheduler(struct control *control) {
  struct client *client = &control->client;
  bool is_busy = false;
  hub_read(control->hub, control->awake);
  client_on_connected(client, hub_port(control->hub));
  struct list outbox;
  enum client_phase phase = client_take_outbox(client, &outbox);
  for (struct packet *packet; (packet = codec_pop(&outbox)); codec_free(packet))
    scheduler_receive(control->scheduler, &control->local, packet->bytes, packet->size);
  for (struct packet *packet; (packet = codec_pop(&control->local_inbox)); codec_free(packet))
    client_on_message(client, packet->bytes, packet->size);
  if (phase == CLIENT_ENDED) {
    scheduler_closed(control->scheduler, &control->local);
    scheduler_leave(control->scheduler, "");
  } else if (control->is_local_cut) {
    client_fail(client, FAIL(&thread_error, PSLITE_NO_MEMORY, "the scheduler is out of memory"));
    is_busy = true;
  }
  hub_flush(control->hub);
  return is_busy ? 0 : NEVER;
}

/* The waking clock gains at most two ticks at a time, however long the thread was away. */
static void keep_time(struct control *control) {
  const struct control_config *config = &control->client.config;
  int64_t now = clock_now();
  int64_t elapsed = now - control->ticked_at;
  if (elapsed < control->tick)
    return;
  control->awake += clock_earlier(elapsed, 2 * control->tick);
  control->ticked_at = now;
  if (control->scheduler)
    scheduler_tick(control->scheduler, now, control->awake);
  client_on_tick(&control->client, now, control->awake);
  config->events->tick(config->context);
}

static void sleep_until(struct control *control, int64_t deadline) {
  struct pollfd items[] = {
      {.fd = control->client.wake_descriptor, .events = POLLIN},
      control->hub ? (struct pollfd){.fd = hub_descriptor(control->hub), .events = POLLIN}
                   : spoke_poll_item(&control->spoke)};
  control->tick = pulse_tick(control->scheduler ? scheduler_shortest_timeout(control->scheduler)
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
  hub_close(control->hub);
  control->hub = NULL;
  spoke_close(&control->spoke);
}

static void *run(void *context) {
  struct control *control = context;
  for (;;) {
    keep_time(control);
    client_heed_resignation(&control->client);
    int64_t deadline =
        control->hub ? run_scheduler(control) : spoke_run(&control->spoke, control->awake);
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
  status = scheduler_create(config, control->ticked_at, &control->scheduler, error);
  return status ? status
                : hub_open(config, &control->security, control->scheduler, &control->hub, error);
}

pslite_status control_open(const struct control_config *config, struct control **result,
                           struct error *error) {
  struct control *control = calloc(1, sizeof *control);
  *result = control;
  if (!control)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for the control plane");
  pthread_mutex_init(&control->stop_lock, NULL);
  control->ticked_at = clock_now();
  control->tick = pulse_tick(config->settings->peer_timeout);
  control->local = (struct caller){.operations = &local_operations, .is_local = true};
  list_init(&control->local_inbox);
  spoke_init(&control->spoke, &control->client, &control->security);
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
  return hub_port(control->hub);
}

void client_stop(struct client *client, Ctl__Leave__Cause cause, const char *reason) {
  if (client->is_stopped)
    return;
  client->is_stopped = true;
  client_leave(client, cause, reason);
  pthread_cond_broadcast(&client->changed);
  client_wake(client);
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
  atomic_store(&control->client.resignation, reason);
  client_wake(&control->client);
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
