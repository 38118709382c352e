#include "control/socket/listener.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "net/local.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

/* How long to wait for a busy port. The previous job may hold it while it ends, or a short-lived
 * connection may. */
#define BUSY_PORT_TIMEOUT (5 * SECOND)
#define BUSY_PORT_PAUSE (50 * MILLISECOND)
#define ASKING_TIME SECOND

static pslite_status explain_failure(int number, const char *host, int port, struct error *error) {
  error_set_errno(error, number, "the scheduler could not listen on %s", net_join(host, port).text);
  const char *advice = "";
  if (number == EADDRINUSE)
    advice = "\n  The port is busy, perhaps with the scheduler of another job. Stop that, or set "
             "another DMLC_PS_ROOT_PORT on every node.";
  else if (number == EADDRNOTAVAIL || number == ENODEV)
    advice = "\n  That is not an address of this host. Check DMLC_PS_ROOT_URI, or set "
             "PSLITE_LISTEN_HOST.";
  else if (number == EACCES)
    advice = "\n  Choose a DMLC_PS_ROOT_PORT of 1024 or more.";
  return FAIL(error, PSLITE_SYSTEM, "%s%s", error->text, advice);
}

static enum channel_event await_event(struct channel *channel, int64_t deadline) {
  for (;;) {
    struct channel_frame none;
    enum channel_event event = channel_read(channel, &none);
    if (event != CHANNEL_IDLE || clock_now() >= deadline)
      return event;
    (void)channel_flush(channel);
    channel_await(channel, deadline);
  }
}

/* Whether a scheduler of this same launch has the port. The nodes would join that scheduler, so
 * this one must not start on another port. */
static bool is_held_by_same_launch(const struct control_config *config,
                                   const struct security *security, int port) {
  struct channel channel = {0};
  if (channel_connect(&channel, security, config->hosts->scheduler, port) != 0)
    return false;
  enum channel_event event = await_event(&channel, clock_now() + ASKING_TIME);
  bool is_same =
      event == CHANNEL_GREETED && channel.theirs.launch_id == config->settings->launch_id;
  channel_close(&channel);
  return is_same;
}

/* Tells the scheduler that holds the port that a new job is starting. If that scheduler's job has
 * not started, and neither a job id nor the token separates the two jobs, it would admit this job's
 * nodes. It ends its job instead. */
static void announce_to_holder(const struct control_config *config, const struct security *security,
                               int port) {
  const struct settings *settings = config->settings;
  struct channel channel = {0};
  if (settings_name_job(settings) ||
      channel_connect(&channel, security, config->hosts->scheduler, port) != 0)
    return;
  Ctl__Successor message = CTL__SUCCESSOR__INIT;
  message.job_id = (char *)settings->job_id;
  struct packet *packet = codec_encode(TO_SCHEDULER(SUCCESSOR, successor, &message));
  int64_t deadline = clock_now() + ASKING_TIME;
  bool is_greeted = packet && await_event(&channel, deadline) == CHANNEL_GREETED;
  uint64_t theirs = channel.theirs.launch_id;
  bool is_another_launch = theirs && settings->launch_id && theirs != settings->launch_id;
  if (is_greeted && !is_another_launch && await_event(&channel, deadline) == CHANNEL_OPENED) {
    channel_write(&channel, FRAME_BEGIN, &(struct receipt){0}, sizeof(struct receipt));
    channel_write(&channel, FRAME_MESSAGE, packet->bytes, packet->size);
    (void)await_event(&channel, deadline);
  }
  codec_free(packet);
  channel_close(&channel);
}

static pslite_status open_main_socket(const struct control_config *config,
                                      const struct security *security, int *descriptor, int *port,
                                      struct error *error) {
  const struct settings *settings = config->settings;
  const char *host = config->hosts->listening;
  int64_t deadline = clock_earlier(clock_now() + BUSY_PORT_TIMEOUT, config->start_deadline);
  unsigned choice = 0;
  *port = settings->scheduler_port;
  for (bool has_warned = false; (*descriptor = net_listen(host, port)) < 0;) {
    int number = errno;
    if (number == EADDRINUSE && settings->scheduler_port_may_move && !has_warned &&
        choice + 1 < SCHEDULER_PORT_CHOICES && !is_held_by_same_launch(config, security, *port)) {
      *port = settings_scheduler_port(settings, ++choice);
      continue;
    }
    if (number == EADDRINUSE && !has_warned)
      announce_to_holder(config, security, *port);
    int64_t next = clock_now() + BUSY_PORT_PAUSE;
    if (number != EADDRINUSE || next > deadline || !interruptible_sleep(next))
      return explain_failure(number, host, *port, error);
    if (!has_warned)
      log_write(config->log, PSLITE_LOG_WARNING, "%s is busy; waiting a few seconds for it",
                net_join(host, *port).text);
    has_warned = true;
  }
  if (choice)
    log_write(
        config->log, PSLITE_LOG_WARNING,
        "another job or program has port %d, so this job's scheduler is on port %d. Its nodes "
        "find it there. To see the job: pslite status %s",
        settings->scheduler_port, *port, net_join(config->hosts->scheduler, *port).text);
  return PSLITE_OK;
}

static void add_socket(struct listener *listener, int descriptor) {
  channel_limit_segments(descriptor);
  listener->descriptors[listener->count++] = descriptor;
}

/* Returns whether the scheduler then listens on `host`. */
static bool listen_on_rail(const struct control_config *config, struct listener *listener,
                           const char *host) {
  if (net_is_wildcard(config->hosts->listening))
    return true;
  if (config->settings->listen_host[0])
    return false;
  int descriptor = net_listen(host, &listener->port);
  int number = errno;
  if (descriptor >= 0)
    add_socket(listener, descriptor);
  else
    log_write(config->log, PSLITE_LOG_WARNING,
              "the scheduler could not also listen on %s: %s.\n  The job continues, but the nodes "
              "cannot reach the scheduler over that rail when another fails.",
              net_join(host, listener->port).text, errno_text(number).text);
  return descriptor >= 0;
}

static void add_rails(const struct control_config *config, struct listener *listener) {
  const struct interface_list *rails = &config->settings->interfaces;
  const struct hosts *hosts = config->hosts;
  if (rails->count < 2 || net_is_loopback(hosts->listening))
    return;
  for (unsigned i = 0, used = 0; i < rails->count; i++) {
    char host[HOST_CAPACITY] = "";
    if (!net_interface_fault(rails->names[i], net_family(hosts->scheduler), host) &&
        !net_is_link_local(host) && !net_is_loopback(host) && strcmp(host, hosts->scheduler) != 0 &&
        listen_on_rail(config, listener, host))
      memcpy(listener->others.hosts[used++], host, sizeof host);
  }
}

pslite_status listener_open(const struct control_config *config, const struct security *security,
                            struct listener *listener, struct error *error) {
  int descriptor = -1;
  pslite_status status = open_main_socket(config, security, &descriptor, &listener->port, error);
  if (status != PSLITE_OK)
    return status;
  add_socket(listener, descriptor);
  add_rails(config, listener);
  return PSLITE_OK;
}

void listener_close(struct listener *listener) {
  for (unsigned i = 0; i < listener->count; i++) {
    /* A child that has just been forked may still hold the socket. */
    (void)shutdown(listener->descriptors[i], SHUT_RDWR);
    close(listener->descriptors[i]);
  }
}
