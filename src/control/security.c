#include "control/security.h"

#include "control/channel.h"

#include <inttypes.h>
#include <netinet/in.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>
#include <zmq.h>

#define ZAP_ENDPOINT "inproc://zeromq.zap.01"
#define ZAP_DOMAIN "pslite"

enum { ZAP_FRAME_ID = 1, ZAP_FRAME_KEY = 6 };

/* ZMTP 3: a signature of ten bytes, two of version, and the mechanism's name. */
enum { GREETING_MAJOR = 10, GREETING_MECHANISM = 12, GREETING_NAME_SIZE = 20 };

static void derive(struct key_pair *pair, const char *purpose, const char *token) {
  uint8_t seed[crypto_box_SEEDBYTES];
  crypto_generichash(seed, sizeof seed, (const uint8_t *)token, strlen(token),
                     (const uint8_t *)purpose, strlen(purpose));
  crypto_box_seed_keypair(pair->public_key, pair->secret_key, seed);
  sodium_memzero(seed, sizeof seed);
}

pslite_status security_init(struct security *security, const char *token) {
  *security = (struct security){.has_token = *token != '\0'};
  if (sodium_init() < 0)
    return FAIL(PSLITE_SYSTEM, "could not initialise libsodium");
  if (!security->has_token)
    return PSLITE_OK;
  if (!zmq_has("curve"))
    return FAIL(PSLITE_BAD_SETTING, "a token is set, but this host's libzmq was built without "
                                    "CURVE.\n  Install one that has it, or unset PSLITE_TOKEN.");
  derive(&security->scheduler, "pslite control: scheduler", token);
  derive(&security->node, "pslite control: node", token);
  return PSLITE_OK;
}

void security_forget(struct security *security) {
  sodium_memzero(security, sizeof *security);
}

static bool set_key(void *socket, int option, const uint8_t *key) {
  return zmq_setsockopt(socket, option, key, CURVE_KEY_SIZE) == 0;
}

bool security_guard_node(const struct security *security, void *socket) {
  return !security->has_token ||
         (set_key(socket, ZMQ_CURVE_SERVERKEY, security->scheduler.public_key) &&
          set_key(socket, ZMQ_CURVE_PUBLICKEY, security->node.public_key) &&
          set_key(socket, ZMQ_CURVE_SECRETKEY, security->node.secret_key));
}

/* The domain is set without a token too: it makes ZeroMQ refuse ZMTP 1, which any bytes resemble.
 */
bool security_guard_scheduler(const struct security *security, void *context, void *socket,
                              void **gate) {
  *gate = zmq_socket(context, ZMQ_REP);
  if (!*gate || !control_socket_set(*gate, ZMQ_LINGER, 0) || zmq_bind(*gate, ZAP_ENDPOINT) ||
      zmq_setsockopt(socket, ZMQ_ZAP_DOMAIN, ZAP_DOMAIN, strlen(ZAP_DOMAIN)))
    return false;
  return !security->has_token ||
         (control_socket_set(socket, ZMQ_CURVE_SERVER, 1) &&
          set_key(socket, ZMQ_CURVE_SECRETKEY, security->scheduler.secret_key));
}

bool security_next_request(const struct security *security, void *gate,
                           struct gate_request *request) {
  *request = (struct gate_request){.allowed = !security->has_token};
  zmq_msg_t frame;
  zmq_msg_init(&frame);
  int count = 0;
  for (bool more = true; more && zmq_msg_recv(&frame, gate, ZMQ_DONTWAIT) >= 0; count++) {
    size_t size = zmq_msg_size(&frame);
    if (count == ZAP_FRAME_ID) {
      request->id_size = min_size(size, sizeof request->id);
      memcpy(request->id, zmq_msg_data(&frame), request->id_size);
    } else if (count == ZAP_FRAME_KEY && size == CURVE_KEY_SIZE) {
      request->allowed = !sodium_memcmp(zmq_msg_data(&frame), security->node.public_key, size);
    }
    more = zmq_msg_more(&frame);
  }
  zmq_msg_close(&frame);
  return count > 0;
}

void security_answer(void *gate, const struct gate_request *request, uint64_t serial) {
  const int more = ZMQ_SNDMORE | ZMQ_DONTWAIT;
  char user[24];
  (void)snprintf(user, sizeof user, "%" PRIu64, serial);
  zmq_send(gate, "1.0", 3, more);
  zmq_send(gate, request->id, request->id_size, more);
  zmq_send(gate, request->allowed ? "200" : "400", 3, more);
  zmq_send(gate, "", 0, more);
  zmq_send(gate, user, strlen(user), more);
  zmq_send(gate, "", 0, ZMQ_DONTWAIT);
}

/* Our half of the greeting stops before the mechanism, so the listener has no reason to hang up. */
static enum mechanism read_mechanism(int descriptor) {
  static const uint8_t ours[GREETING_MAJOR + 1] = {0xff, 0, 0, 0, 0, 0, 0, 0, 1, 0x7f, 3};
  uint8_t theirs[GREETING_MECHANISM + GREETING_NAME_SIZE];
  if (send(descriptor, ours, sizeof ours, MSG_NOSIGNAL) != sizeof ours ||
      recv(descriptor, theirs, sizeof theirs, MSG_WAITALL) != sizeof theirs || theirs[0] != ours[0])
    return MECHANISM_UNKNOWN;
  if (!memcmp(theirs + GREETING_MECHANISM, "CURVE", sizeof "CURVE"))
    return MECHANISM_CURVE;
  return memcmp(theirs + GREETING_MECHANISM, "NULL", sizeof "NULL") ? MECHANISM_UNKNOWN
                                                                    : MECHANISM_OPEN;
}

enum mechanism security_ask_mechanism(const char *host, int port) {
  struct sockaddr_storage address;
  socklen_t size;
  if (net_parse(net_join(host, port).text, &address, &size))
    return MECHANISM_UNKNOWN;
  int descriptor = socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0)
    return MECHANISM_UNKNOWN;
  const struct timeval patience = {.tv_sec = 1};
  enum mechanism mechanism = MECHANISM_UNKNOWN;
  if (!setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) &&
      !setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) &&
      !connect(descriptor, (struct sockaddr *)&address, size))
    mechanism = read_mechanism(descriptor);
  close(descriptor);
  return mechanism;
}
