/* Who may connect. The two ends of a connection exchange fresh X25519 keys, and mix the job's token
 * into the keys that they derive. Only a holder of the token can then seal a frame that the other
 * end can open, and the token never travels. A job that is open to anyone does the same with no
 * token. */
#ifndef PSLITE_CONTROL_SOCKET_SECURITY_H
#define PSLITE_CONTROL_SOCKET_SECURITY_H

#include "base/error.h"

#define SECURITY_KEY_SIZE 32
#define SECURITY_TAG_SIZE 16

struct security {
  bool has_token;
  uint8_t key[SECURITY_KEY_SIZE];
};

/* `token` may be "". */
pslite_status security_init(struct security *security, const char *token, struct error *error);
void security_forget(struct security *security);

/* Writes a digest of the token in hexadecimal digits, which fill `capacity` with their terminator.
 */
pslite_status security_fingerprint(const char *token, char *text, size_t capacity,
                                   struct error *error);

/* One direction of a connection. Frames must be opened in the order in which they were sealed. */
struct cipher {
  uint8_t key[SECURITY_KEY_SIZE];
  uint64_t count;
};

/* One end of a connection. */
struct secrets {
  uint8_t public_key[SECURITY_KEY_SIZE], secret_key[SECURITY_KEY_SIZE];
  struct cipher in, out;
};

void secrets_init(struct secrets *secrets);

/* Makes the ciphers. `greetings` are both ends', in the same order at both. False for a key that no
 * honest peer would send. */
bool secrets_agree(struct secrets *secrets, const struct security *security, bool is_scheduler,
                   const uint8_t *their_key, const void *greetings, size_t size);

/* `header` stays readable, and can't be changed. `sealed` gets `size` bytes and then the tag. */
void cipher_seal(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 const void *bytes, size_t size);

/* In place. `size` is that of the bytes before the tag. */
bool cipher_open(struct cipher *cipher, uint8_t *sealed, const void *header, size_t header_size,
                 size_t size);

#endif
