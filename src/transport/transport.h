/* One role's end of the data plane: a worker's links to the servers, or a server's to the workers.
 * A joint node has two. Any thread may call, and no call blocks unless it says so. Requests are in
 * call.h for a worker, and in served.h for a server. */
#ifndef PSLITE_TRANSPORT_TRANSPORT_H
#define PSLITE_TRANSPORT_TRANSPORT_H

#include "base/error.h"
#include "base/executor.h"
#include "van/vans.h"

struct transport;

/* A worker can't make a link again, and doesn't know whether its server is just too busy to accept.
 */
struct doubt {
  unsigned link_index;
  uint32_t attempt; /* that last made the link */
  const char *reason;
};

/* The pointers outlive the transport. */
struct transport_config {
  unsigned role; /* PSLITE_WORKER or PSLITE_SERVER */
  const struct settings *settings;
  const struct hosts *hosts;
  struct log *log;
  struct trace *trace; /* may be NULL */
  struct memory *memory;
  struct vans *vans;
  struct executor *executor;
  struct wakeup *wakeup; /* see transport_wait */
  pslite_node *node;     /* only handed back */
  /* A peer counts as lost. `reason` is for that peer, or NULL if the word came from there. May run
   * with a lane's lock held, and must not block. */
  void (*lost)(pslite_node *node, unsigned role, int rank, uint32_t incarnation,
               const char *message, const char *reason);
  /* For the server. Runs in the same way. */
  void (*doubted)(pslite_node *node, int server, uint32_t incarnation, const struct doubt *doubt);
  /* A worker has said that it sends nothing more. Runs in the same way, once. */
  void (*finished)(pslite_node *node, int rank);
};

/* What the job says of a peer. */
struct peer_news {
  int rank;
  uint32_t incarnation;
  const char *host;
  const char *machine;
  const char *addresses; /* a server's transport_addresses */
  const char *loss;      /* NULL while it lives */
  unsigned threads;
  bool finished; /* of a worker */
};

/* A server listens from here on, on every van that it can open. */
pslite_status transport_create(const struct transport_config *config, struct transport **created,
                               struct error *error);

/* How to reach this server. Valid as long as the transport. */
const char *transport_addresses(const struct transport *transport);

/* News that is older than what is known is ignored. */
void transport_meet(struct transport *transport, const struct peer_news *news);

/* A peer has given this node up, so this node gives up the peer. */
void transport_hear_cut(struct transport *transport, int rank, uint32_t incarnation,
                        const char *reason);

/* Of a server: gives the worker up, unless it makes the link while the lane listens for a while. */
void transport_hear_doubt(struct transport *transport, int rank, uint32_t incarnation,
                          const struct doubt *doubt);

/* From now on only the links can tell of a peer's death. */
void transport_lose_scheduler(struct transport *transport);

/* After every peer has been met: starts the lanes. A worker begins to make its links. */
pslite_status transport_start(struct transport *transport, int rank, uint32_t incarnation,
                              const uint8_t *secret, struct error *error);

/* Of a worker: PSLITE_PENDING while links are being made, then whether all could be. The wakeup is
 * raised when that changes. */
pslite_status transport_linked(struct transport *transport, struct error *error);

/* Called several times in each peer timeout, by a thread that runs no handler. */
void transport_tick(struct transport *transport);

/* Blocks until `done`, driving the transport meanwhile if it can; false if `deadline` comes first.
 * `done` may become true only in the completion of a call, which must then raise the wakeup. */
bool transport_wait(struct transport *transport, bool (*done)(void *context), void *context,
                    int64_t deadline);

/* Does what work there is now, unless another thread is at it. */
void transport_poll(struct transport *transport);

/* Makes sure that the library's own threads are driving. */
void transport_urge(struct transport *transport);

/* True inside a callback or handler that a lane is running, where waiting would stop the lane. */
bool transport_in_callback(void);

/* Tells the peers that nothing new will come: no more handlers from a server, and no more requests
 * from a worker, whose calls have all completed. */
void transport_finish(struct transport *transport);

/* Of a server: whether every worker has finished or is lost. */
bool transport_is_deserted(struct transport *transport);

bool transport_has_finished(struct transport *transport, int rank);

/* The van of the link to a peer, or NULL. */
const char *transport_van(struct transport *transport, int rank);

void transport_add_stats(struct transport *transport, pslite_stats *stats);

/* Ends every link and fails every call, now and from now on. Blocks until their completions have
 * run, and the handlers that were running on the lanes have returned. */
void transport_close(struct transport *transport);

/* After transport_close, once the executor is idle: ends the lanes' threads. */
void transport_stop(struct transport *transport);

/* After transport_stop, if it was started. NULL is allowed. */
void transport_destroy(struct transport *transport);

#endif
