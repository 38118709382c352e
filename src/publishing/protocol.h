/* The requests with which workers publish and fetch. The files worker*.c run on a worker, and the
 * files server*.c on a server. All requests are in the application PUBLISHING_APP, and the shard
 * map places their keys. A server keeps its state by key, and passes it on only to the followers of
 * the key's shard (see server_records.h). Every request may be sent twice.
 *
 * Each name has one home key and a fixed number of stripe keys; see layout.h. The home key holds
 * the newest version's number and tensor list, and so decides which version that is. Each stripe
 * key holds one range of the bytes of each version that is still needed.
 *
 * An upload is a version that has no number yet. A publish sends HOME_OPEN, STRIPE_OPEN, its
 * pieces, STRIPE_SEAL, HOME_COMMIT and STRIPE_CLOSE. Each step waits for the previous one, so a
 * version is whole and unchangeable before any reader can learn of it. A fetch sends HOME_FIND,
 * STRIPE_PIN, its pieces and STRIPE_CLOSE. Each piece names its upload, so no fetch can mix two.
 *
 * The stripes learn what the home has decided only from the `struct home_news` that workers pass
 * on. If a publisher dies around its commit, the stripes keep its sealed upload until the next
 * publish or fetch brings that news. All else that a worker or a guest holds ends with that node.
 */
#ifndef PSLITE_PUBLISHING_PROTOCOL_H
#define PSLITE_PUBLISHING_PROTOCOL_H

#include "base/util.h"
#include "node/reserved_apps.h"

#define PUBLISHED_NAME_CAPACITY 256

/* A server can't know the numbers that earlier owners of its shards gave out and did not pass on.
 * It numbers from this many times an epoch that is later than theirs. */
#define NUMBERS_PER_EPOCH UINT64_C(1000000000000)

/* A piece is a push or a pull of one stripe key. Its tag is the upload, and its command is its
 * offset in the stripe, in units of this size. */
#define PIECE_ALIGNMENT 64
#define MAX_STRIPE_SIZE ((uint64_t)INT32_MAX * PIECE_ALIGNMENT)

/* Every other request is a push-pull with one of these commands. */
enum publishing_command {
  /* The value is a `struct home_request`, and the answer a `struct home_reply`. */
  HOME_OPEN = -1,   /* begins an upload, in place of the caller's earlier one */
  HOME_COMMIT = -2, /* makes the upload `number` the newest version; the tensor list follows */
  HOME_FIND = -3,   /* the tensor list follows the reply, if the version is above `number` */
  HOME_WAIT = -4,   /* is answered when the version is above `number`, or never will be */
  HOME_CLOSE = -5,  /* ends the caller's upload or wait */
  /* Each key's value is a `struct order`, and its answer a `struct stripe_reply`. */
  STRIPE_OPEN = -6, /* allocates `size` bytes for the upload `number` */
  STRIPE_SEAL = -7, /* makes that upload read-only, so that it may be committed */
  STRIPE_PIN = -8,  /* keeps the version of the news, and the `number` versions after it */
  STRIPE_CLOSE = -9 /* ends the caller's pin, or drops its upload unless that is sealed */
};

/* The state of a home at one moment. */
struct home_news {
  uint64_t version, upload; /* of the newest version; both are 0 if there is none */
  uint64_t first_open;      /* no upload below this one can be committed any more */
};

struct order {
  uint64_t call;        /* tells the calls of one node apart */
  uint64_t incarnation; /* of the worker */
  uint64_t number, size;
  struct home_news news; /* the latest that the worker has */
};

struct home_request {
  struct order order;
  char name[PUBLISHED_NAME_CAPACITY];
};

struct home_reply {
  struct home_news news;
  uint64_t upload; /* for HOME_OPEN */
  uint64_t ending; /* for HOME_WAIT: the status with which the wait fails, or 0 */
};

struct stripe_reply {
  uint64_t version;    /* the newest of which the stripe has heard */
  uint64_t has_upload; /* whether the stripe holds the upload of the order's news */
};

#endif
