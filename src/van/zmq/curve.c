#include "van/zmq/curve.h"

#include "van/zmq/source.h"

#include <sodium.h>
#include <string.h>

_Static_assert(ZEROMQ_KEY_SIZE == crypto_box_SEEDBYTES, "a seed is as large as a key");

static bool derive_pair(struct zeromq_key_pair *pair, const char *token, const char *purpose) {
  unsigned char seed[crypto_box_SEEDBYTES];
  bool derived = crypto_generichash(seed, sizeof seed, (const unsigned char *)token, strlen(token),
                                    (const unsigned char *)purpose, strlen(purpose)) == 0 &&
                 crypto_box_seed_keypair(pair->public_key, pair->secret_key, seed) == 0;
  sodium_memzero(seed, sizeof seed);
  return derived;
}

pslite_status zeromq_derive_keys(struct zeromq *van, const char *token, struct error *error) {
  if (!token[0])
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_ENCRYPT needs a token to derive its keys from.\n  Set "
                "PSLITE_TOKEN or PSLITE_TOKEN_FILE alike on every node.");
  if (!zmq_has("curve"))
    return FAIL(error, PSLITE_BAD_SETTING,
                "PSLITE_ENCRYPT is set, but this libzmq was built without "
                "CURVE.\n  Install one that was built with libsodium.");
  if (sodium_init() < 0 || !derive_pair(&van->listener_keys, token, "pslite zmq van listener 1") ||
      !derive_pair(&van->connector_keys, token, "pslite zmq van connector 1"))
    return FAIL(error, PSLITE_SYSTEM,
                "libsodium could not derive the zmq van's keys from the token");
  return PSLITE_OK;
}

static bool set_key(void *socket, int option, const unsigned char *key) {
  return zmq_setsockopt(socket, option, key, ZEROMQ_KEY_SIZE) == 0;
}

bool zeromq_secure_listener(const struct zeromq *van, void *socket) {
  return !van->encrypts || (zeromq_set(socket, ZMQ_CURVE_SERVER, 1) &&
                            set_key(socket, ZMQ_CURVE_SECRETKEY, van->listener_keys.secret_key));
}

bool zeromq_secure_connector(const struct zeromq *van, void *socket) {
  return !van->encrypts || (set_key(socket, ZMQ_CURVE_SERVERKEY, van->listener_keys.public_key) &&
                            set_key(socket, ZMQ_CURVE_PUBLICKEY, van->connector_keys.public_key) &&
                            set_key(socket, ZMQ_CURVE_SECRETKEY, van->connector_keys.secret_key));
}

bool zeromq_admits(const struct zeromq *van, zmq_msg_t *key) {
  if (!van->encrypts)
    return true;
  return key && zmq_msg_size(key) == ZEROMQ_KEY_SIZE &&
         sodium_memcmp(zmq_msg_data(key), van->connector_keys.public_key, ZEROMQ_KEY_SIZE) == 0;
}
