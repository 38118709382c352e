/* The first frame in each direction. It proves that its sender has the job's secret, without
 * showing the secret to whoever may be at the other end. */
#include "transport/link.h"

#include <sodium.h>
#include <string.h>
#include <unistd.h>

static uint64_t process_seed;

static void choose_seed(void) {
  randombytes_buf(&process_seed, sizeof process_seed);
}

/* A forked child has its parent's seed. */
static uint64_t greeting_process(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, choose_seed);
  return process_seed + (uint64_t)getpid();
}

static void prove(const struct transport *transport, const struct wire_greeting *greeting,
                  uint8_t proof[WIRE_PROOF_SIZE]) {
  crypto_generichash(proof, WIRE_PROOF_SIZE, (const uint8_t *)greeting,
                     offsetof(struct wire_greeting, proof), transport->secret,
                     sizeof transport->secret);
}

bool greeting_send_frame(struct link *link, const void *head, size_t size) {
  const struct van_ops *ops = link->port->ops;
  void *room = ops->reserve(link->van, size);
  if (!room) {
    error_set(&thread_error, "a new link had no room for a greeting");
    link_break(link, CAUSE_FAILED, PSLITE_LINK_BROKEN);
    return false;
  }
  memcpy(room, head, size);
  ops->send(link->van, size, NULL);
  ops->flush(link->van);
  return true;
}

bool greeting_send(struct link *link, enum wire_type type, struct wire_greeting *greeting) {
  greeting->head = (struct wire_head){.type = (uint8_t)type};
  greeting->version = WIRE_VERSION;
  greeting->process = greeting_process();
  greeting->peer_timeout = link->lane->transport->config.settings->peer_timeout;
  prove(link->lane->transport, greeting, greeting->proof);
  return greeting_send_frame(link, greeting, sizeof *greeting);
}

const char *greeting_read(struct link *link, const struct van_frame *frame, enum wire_type type,
                          struct wire_greeting *greeting) {
  memset(greeting, 0, sizeof *greeting);
  memcpy(greeting, frame->head, min_size(frame->head_size, sizeof *greeting));
  if (greeting->head.type != type || frame->body_size)
    return "its first frame is no greeting";
  if (greeting->version != WIRE_VERSION)
    return "the two ends speak different versions of the data protocol; run one release of pslite "
           "on every node";
  uint8_t proof[WIRE_PROOF_SIZE];
  prove(link->lane->transport, greeting, proof);
  if (sodium_memcmp(proof, greeting->proof, sizeof proof) != 0)
    return "the two ends belong to different jobs";
  if (greeting->window < WIRE_MIN_WINDOW || greeting->window > WIRE_MAX_WINDOW)
    return "its window is out of range";
  link->shorter_timeout =
      clock_earlier(greeting->peer_timeout, link->lane->transport->config.settings->peer_timeout);
  link->peer_process = greeting->process;
  link->is_in_process = greeting->process == greeting_process();
  return NULL;
}
