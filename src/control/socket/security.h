/* Authenticates and encrypts control connections. The two ends exchange fresh X25519 keys, and mix
 * the job's token into the keys that they derive. Only a holder of the token can then encrypt a
 * frame that the other end can decrypt, and the token itself is never sent. A job that is open to
 * anyone does the same with an empty token. */
#ifndef PSLITE_CONTROL_SOCKET_SECURITY_H
#define PSLITE_CONTROL_SOCKET_SECURITY_H

#include "base/error.h"

#define SECURITY_KEY_SIZE 32
#define SECURITY_TAG_SIZE 16

struct security {
  bool has_token;
  uint8_t key[SECURITY_KEY_SIZE];
};

/* Derives the key from `token`, which may be "". */
pslite_status security_init(struct security *security, const char *token, struct error *error);
void security_forget(struct security *security);

/* Writes a digest of the token in hexadecimal digits, which fill `capacity` with their terminator.
 */
pslite_status security_fingerprint(const char *token, char *text, size_t capacity,
                                   struct error *error);

/* One direction of a connection. Frames must be decrypted in the order in which they were
 * encrypted. */
struct cipher {
  uint8_t key[SECURITY_KEY_SIZE];
  uint64_t count;
};

/* The keys of one end of a connection. */
struct secrets {
  uint8_t public_key[SECURITY_KEY_SIZE], secret_key[SECURITY_KEY_SIZE];
  struct cipher in, out;
};

void secrets_init(struct secrets *secrets);

/* Derives the two ciphers. `greetings` holds both ends' greetings, in the same order at both ends.
 * Returns false if `their_key` is not a valid public key. */
bool secrets_agree(struct secrets *secrets, const struct security *security, bool is_scheduler,
                   const uint8_t *their_key, const void *greetings, size_t size);

/* Encrypts `size` bytes into `sealed`, and appends the tag. The header is authenticated but not
 * encrypted. */
void cipher_seal(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 const void *bytes, size_t size);

/* Decrypts in place, and returns false if the tag is wrong. `size` does not include the tag. */
bool cipher_open(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 size_t size);

#endif
