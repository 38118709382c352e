#include "van/verbs/hello.h"

#include <sodium.h>

/* Guests make links without end, so an endpoint forgets its nonces when it has this many more than
 * the job's own links need. The transport's greeting still refuses a link that repeats one. */
#define MAX_SPARE_NONCES 16384

enum direction { REQUEST, ANSWER };

static void hash_host(crypto_generichash_state *state, const union ip_address *address) {
  if (address->any.sa_family == AF_INET)
    crypto_generichash_update(state, (const uint8_t *)&address->v4.sin_addr,
                              sizeof(struct in_addr));
  else
    crypto_generichash_update(state, (const uint8_t *)&address->v6.sin6_addr,
                              sizeof(struct in6_addr));
}

/* Sets `hello->proof`. The connecting end's port is left out, because iWARP may map it. */
static void prove(const struct rdma_endpoint *endpoint, struct rdma_cm_id *id, bool listens,
                  enum direction direction, struct rdma_hello *hello) {
  static const uint8_t labels[][16] = {[REQUEST] = "rdma connect", [ANSWER] = "rdma accept"};
  const union ip_address *local = (const void *)rdma_get_local_addr(id);
  const union ip_address *peer = (const void *)rdma_get_peer_addr(id);
  const union ip_address *listener = listens ? local : peer;
  in_port_t port =
      listener->any.sa_family == AF_INET ? listener->v4.sin_port : listener->v6.sin6_port;
  crypto_generichash_state state;
  crypto_generichash_init(&state, endpoint->secret, VAN_SECRET_SIZE, sizeof hello->proof);
  crypto_generichash_update(&state, labels[direction], sizeof labels[direction]);
  crypto_generichash_update(&state, (const uint8_t *)hello, offsetof(struct rdma_hello, proof));
  hash_host(&state, listens ? peer : local);
  hash_host(&state, listener);
  crypto_generichash_update(&state, (const uint8_t *)&port, sizeof port);
  crypto_generichash_final(&state, hello->proof, sizeof hello->proof);
  sodium_memzero(&state, sizeof state);
}

struct rdma_hello rdma_hello_write(struct rdma_link *link) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  if (!link->incoming)
    randombytes_buf(&link->nonce, sizeof link->nonce);
  struct rdma_hello hello = {.magic = htole32(WIRE_MAGIC),
                             .version = htole16(WIRE_VERSION),
                             .size = htole16(sizeof hello),
                             .slot_size = htole32((uint32_t)endpoint->plan.slot_size),
                             .max_message = htole32(endpoint->van->device.max_message),
                             .nonce = link->nonce,
                             .link_slots = htole32(endpoint->plan.link_slots)};
  prove(endpoint, link->id, link->incoming, link->incoming ? ANSWER : REQUEST, &hello);
  return hello;
}

static pslite_status check(const struct rdma_endpoint *endpoint, struct rdma_cm_id *id,
                           enum direction direction, const struct rdma_hello *hello,
                           struct error *error) {
  if (le32toh(hello->magic) != WIRE_MAGIC)
    return FAIL(error, PSLITE_PROTOCOL, "the other end is not pslite");
  if (le16toh(hello->version) != WIRE_VERSION)
    return FAIL(error, PSLITE_PROTOCOL,
                "one end speaks version %u of the RDMA protocol and the other %u; run one release "
                "of pslite on every node",
                le16toh(hello->version), WIRE_VERSION);
  uint32_t link_slots = le32toh(hello->link_slots);
  if (le16toh(hello->size) < sizeof *hello || le32toh(hello->slot_size) < MIN_SLOT_SIZE ||
      le32toh(hello->max_message) < MIN_SLOT_SIZE || (link_slots && link_slots < MIN_LINK_SLOTS) ||
      link_slots > UINT16_MAX)
    return FAIL(error, PSLITE_PROTOCOL, "the greeting is malformed");
  struct rdma_hello expected = *hello;
  prove(endpoint, id, direction == REQUEST, direction, &expected);
  bool is_proved = sodium_memcmp(expected.proof, hello->proof, sizeof hello->proof) == 0;
  sodium_memzero(&expected, sizeof expected);
  return is_proved ? PSLITE_OK
                   : FAIL(error, PSLITE_REFUSED,
                          "the proof of the job's secret is wrong: the ends belong to different "
                          "jobs, or the network translates their addresses");
}

pslite_status rdma_hello_check_request(struct rdma_endpoint *endpoint, struct rdma_cm_id *id,
                                       const struct rdma_hello *hello, struct error *error) {
  pslite_status status = check(endpoint, id, REQUEST, hello, error);
  if (status != PSLITE_OK)
    return status;
  if (hash_table_find(&endpoint->used_nonces, hello->nonce))
    return FAIL(error, PSLITE_PROTOCOL, "the request repeats an earlier one");
  if (endpoint->used_nonces.count >= endpoint->expected_links + MAX_SPARE_NONCES)
    hash_table_clear(&endpoint->used_nonces);
  if (!hash_table_put(&endpoint->used_nonces, hello->nonce, &(bool){true}))
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for another RDMA link");
  return PSLITE_OK;
}

pslite_status rdma_hello_check_answer(const struct rdma_link *link, const struct rdma_hello *hello,
                                      struct error *error) {
  pslite_status status = check(link->endpoint, link->id, ANSWER, hello, error);
  if (status == PSLITE_OK && hello->nonce != link->nonce)
    return FAIL(error, PSLITE_PROTOCOL, "the answer belongs to another request");
  return status;
}

void rdma_hello_take(struct rdma_link *link, const struct rdma_hello *hello) {
  const struct rdma_endpoint *endpoint = link->endpoint;
  link->nonce = hello->nonce;
  link->max_read = min_size(endpoint->van->device.max_message, le32toh(hello->max_message));
  size_t slot_size = min_size(endpoint->plan.slot_size, le32toh(hello->slot_size));
  link->message_size = round_down(min_size(slot_size, link->max_read), 8);
  link->base.max_head = min_size(link->message_size - FRAME_OVERHEAD, VAN_MAX_HEAD);
  link->base.window = endpoint->van->needs.window;
  link->readable = endpoint->van->device.iwarp;
  /* A full shared queue would hold credit messages up, so both ends need queues of their own. */
  if (endpoint->plan.link_slots && hello->link_slots) {
    link->outbox.peer_slots = le32toh(hello->link_slots);
    link->outbox.credits = link->outbox.peer_slots - 1;
  }
}
