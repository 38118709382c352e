#include "transport/peer/greeting.h"

#include "base/text.h"

#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static uint64_t process_seed;

static void choose_seed(void) {
  randombytes_buf(&process_seed, sizeof process_seed);
}

/* The process id is added because a forked child has its parent's seed. */
uint64_t this_process(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, choose_seed);
  return process_seed + (uint64_t)getpid();
}

static void prove(const struct link *link, const struct wire_greeting *greeting,
                  uint8_t proof[WIRE_PROOF_SIZE]) {
  crypto_generichash(proof, WIRE_PROOF_SIZE, (const uint8_t *)greeting,
                     offsetof(struct wire_greeting, proof), link_transport(link)->secret,
                     WIRE_SECRET_SIZE);
}

static void send_first_frame(struct link *link, const void *head, size_t size) {
  void *room = link->ops->reserve(link->van, size);
  if (!room) {
    link_break(link, CAUSE_FAILED, PSLITE_LINK_BROKEN, "a new link had no room for a greeting");
    return;
  }
  memcpy(room, head, size);
  link->ops->send(link->van, size, NULL);
  link->ops->flush(link->van);
}

void greeting_send(struct link *link, enum wire_type type, const struct wire_link_name *name,
                   uint32_t window, uint32_t window_bound) {
  struct wire_greeting greeting = {.head.type = (uint8_t)type,
                                   .version = WIRE_VERSION,
                                   .window = window,
                                   .window_bound = window_bound,
                                   .process = this_process(),
                                   .peer_timeout =
                                       link_transport(link)->config.settings->peer_timeout,
                                   .link = *name};
  prove(link, &greeting, greeting.proof);
  send_first_frame(link, &greeting, sizeof greeting);
}

const char *greeting_read(const struct link *link, const struct van_frame *frame,
                          enum wire_type type, struct wire_link_name *name,
                          struct link_terms *terms) {
  struct wire_greeting greeting = {0};
  memcpy(&greeting, frame->head, min_size(frame->head_size, sizeof greeting));
  if (greeting.head.type != type || frame->body_size)
    return "its first frame is no greeting";
  if (greeting.version != WIRE_VERSION)
    return "the two ends speak different versions of the data protocol; run one release of pslite "
           "on every node";
  uint8_t proof[WIRE_PROOF_SIZE];
  prove(link, &greeting, proof);
  if (sodium_memcmp(proof, greeting.proof, sizeof proof) != 0)
    return "the two ends belong to different jobs";
  uint32_t own_window = window_choose(link);
  /* The server decides. The client must not measure its path again, or the two could differ. */
  uint32_t own_bound = type == WIRE_WELCOME ? window_choose_bound(link) : window_offer_bound(link);
  if (greeting.window < WIRE_MIN_WINDOW ||
      greeting.window > (type == WIRE_WELCOME ? own_window : WIRE_MAX_WINDOW) ||
      (type == WIRE_WELCOME && greeting.window_bound > own_bound))
    return "its window is out of range";
  int64_t own_timeout = link_transport(link)->config.settings->peer_timeout;
  *name = greeting.link;
  size_t window = min_size(greeting.window, own_window);
  size_t bound = min_size(greeting.window_bound, own_bound);
  *terms = (struct link_terms){.window = (uint32_t)window,
                               .max_window = (uint32_t)max_size(window, bound),
                               .shorter_timeout = clock_earlier(greeting.peer_timeout, own_timeout),
                               .peer_process = greeting.process,
                               .is_in_process = greeting.process == this_process()};
  return NULL;
}

struct refusal {
  struct wire_head head;
  char reason[160];
};

void greeting_refuse(struct link *link, const char *reason) {
  struct refusal refusal = {.head.type = WIRE_REFUSAL};
  (void)snprintf(refusal.reason, sizeof refusal.reason, "%s", reason);
  send_first_frame(link, &refusal, sizeof refusal);
  link_break(link, CAUSE_OURS, PSLITE_REFUSED, "%s", reason);
}

bool greeting_take_refusal(struct link *link, const struct van_frame *frame) {
  struct refusal refusal = {0};
  memcpy(&refusal, frame->head, min_size(frame->head_size, sizeof refusal));
  if (refusal.head.type != WIRE_REFUSAL)
    return false;
  char reason[4 * sizeof refusal.reason];
  text_escape(reason, sizeof reason, refusal.reason,
              strnlen(refusal.reason, sizeof refusal.reason));
  link_break(link, CAUSE_REFUSED, PSLITE_LINK_BROKEN, "it refused the link: %s", reason);
  return true;
}
