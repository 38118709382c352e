#include "control/socket/security.h"

#include <sodium.h>
#include <string.h>

_Static_assert(SECURITY_KEY_SIZE == crypto_kx_PUBLICKEYBYTES &&
                   SECURITY_TAG_SIZE == crypto_aead_chacha20poly1305_ABYTES,
               "the sizes are libsodium's");

static pslite_status derive(uint8_t *key, size_t size, const char *purpose, const char *token,
                            struct error *error) {
  if (sodium_init() < 0)
    return FAIL(error, PSLITE_SYSTEM, "could not initialise libsodium");
  crypto_generichash(key, size, (const uint8_t *)token, strlen(token), (const uint8_t *)purpose,
                     strlen(purpose));
  return PSLITE_OK;
}

pslite_status security_init(struct security *security, const char *token, struct error *error) {
  security->has_token = *token != '\0';
  return derive(security->key, sizeof security->key, "pslite: the control plane", token, error);
}

void security_forget(struct security *security) {
  sodium_memzero(security, sizeof *security);
}

pslite_status security_fingerprint(const char *token, char *text, size_t capacity,
                                   struct error *error) {
  uint8_t digest[SECURITY_KEY_SIZE];
  pslite_status status =
      derive(digest, sizeof digest, "pslite: a token's fingerprint", token, error);
  if (status == PSLITE_OK)
    sodium_bin2hex(text, capacity, digest, min_size(sizeof digest, (capacity - 1) / 2));
  return status;
}

void secrets_init(struct secrets *secrets) {
  *secrets = (struct secrets){0};
  crypto_kx_keypair(secrets->public_key, secrets->secret_key);
}

static void bind_to_token(struct cipher *cipher, const struct security *security,
                          const void *greetings, size_t size) {
  crypto_generichash_state state;
  crypto_generichash_init(&state, security->key, sizeof security->key, sizeof cipher->key);
  crypto_generichash_update(&state, cipher->key, sizeof cipher->key);
  crypto_generichash_update(&state, greetings, size);
  crypto_generichash_final(&state, cipher->key, sizeof cipher->key);
  sodium_memzero(&state, sizeof state);
}

bool secrets_agree(struct secrets *secrets, const struct security *security, bool is_scheduler,
                   const uint8_t *their_key, const void *greetings, size_t size) {
  int result = (is_scheduler ? crypto_kx_server_session_keys : crypto_kx_client_session_keys)(
      secrets->in.key, secrets->out.key, secrets->public_key, secrets->secret_key, their_key);
  sodium_memzero(secrets->secret_key, sizeof secrets->secret_key);
  bind_to_token(&secrets->in, security, greetings, size);
  bind_to_token(&secrets->out, security, greetings, size);
  return result == 0;
}

void cipher_seal(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 const void *bytes, size_t size) {
  uint64_t nonce = cipher->count++;
  crypto_aead_chacha20poly1305_encrypt(sealed, NULL, bytes, size, header, header_size, NULL,
                                       (const uint8_t *)&nonce, cipher->key);
}

bool cipher_open(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 size_t size) {
  uint64_t nonce = cipher->count++;
  return crypto_aead_chacha20poly1305_decrypt(sealed, NULL, NULL, sealed, size + SECURITY_TAG_SIZE,
                                              header, header_size, (const uint8_t *)&nonce,
                                              cipher->key) == 0;
}
