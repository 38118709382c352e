/* Who may connect. With a token, both ends derive the same two CURVE key pairs from it, one for the
 * scheduler and one for the nodes, so that each proves to the other that it holds the token. */
#ifndef PSLITE_CONTROL_SECURITY_H
#define PSLITE_CONTROL_SECURITY_H

#include "base/error.h"

#define CURVE_KEY_SIZE 32

struct key_pair {
  uint8_t public_key[CURVE_KEY_SIZE];
  uint8_t secret_key[CURVE_KEY_SIZE];
};

struct security {
  bool has_token;
  struct key_pair scheduler;
  struct key_pair node;
};

/* What a listener asks of those who connect. */
enum mechanism { MECHANISM_UNKNOWN, MECHANISM_OPEN, MECHANISM_CURVE };

/* `token` may be "". */
pslite_status security_init(struct security *security, const char *token);
void security_forget(struct security *security);

/* These two set errno when they fail. */
bool security_guard_node(const struct security *security, void *socket);

/* Makes every connection to `socket` wait for a verdict from `*gate`, the context's ZAP handler.
 * The caller closes the gate, after a failure too. */
bool security_guard_scheduler(const struct security *security, void *context, void *socket,
                              void **gate);

/* Takes a request from the gate, if there is one. Answer it before taking the next. */
struct gate_request {
  char id[32];
  size_t id_size;
  bool allowed;
};
bool security_next_request(const struct security *security, void *gate,
                           struct gate_request *request);

/* Each message of an allowed connection will have `serial` as its "User-Id" property. */
void security_answer(void *gate, const struct gate_request *request, uint64_t serial);

/* Reads a listener's greeting, since ZeroMQ doesn't reliably say why a handshake failed. Blocks for
 * a few seconds at most. */
enum mechanism security_ask_mechanism(const char *host, int port);

#endif
