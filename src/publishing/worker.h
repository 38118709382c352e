/* The worker's side of publishing. worker.c checks a public call, and makes an operation of it. An
 * operation is a series of steps. Each step sends requests, and names the step that runs when all
 * have been answered. worker_publish.c and worker_fetch.c have the steps, worker_requests.c sends
 * the requests, and worker_operation.c runs the series. */
#ifndef PSLITE_PUBLISHING_WORKER_H
#define PSLITE_PUBLISHING_WORKER_H

#include "base/hash_table.h"
#include "gpu/device.h"
#include "node/node.h"
#include "node/ticket.h"
#include "pslite/worker.h"
#include "publishing/layout.h"
#include "publishing/protocol.h"

#define PUBLISHING_HOSTING_FIX                                                                     \
  "Every server must run `pslite serve`, or call pslite_aggregate (node.aggregate in Python)"

/* What a node keeps for all its publishes and fetches. The node owns it. Any thread may use it. */
struct publishing_client {
  struct node_part part;
  pslite_node *node;
  pslite_worker *worker;
  size_t stripe_count;
  atomic_uint_fast64_t call_count;
  atomic_size_t in_flight;     /* how many operations have steps left */
  atomic_bool has_found_hosts; /* every server has answered once */
  atomic_bool is_finishing;

  pthread_mutex_t lock;    /* guards the rest */
  struct hash_table names; /* of struct published_name *, by the home key */
  struct list operations;
  bool refuses_waits;
  struct executor *stream_waiter; /* NULL until an operation must wait for a GPU stream */
};

/* The publishes of one name take turns. The client's lock guards the first two fields. */
struct published_name {
  bool is_turn_taken;
  struct list waiting_publishes;
  uint64_t home_key, stripe_keys[];
};

/* Sends some of a stripe's pieces, one after another. */
struct piece_sender {
  struct publishing_operation *operation;
  size_t piece, end;  /* the piece in flight, and the end of the stripe's pieces */
  char *joined_bytes; /* NULL until it sends a piece that has parts */
  /* The client's lock guards these two. */
  pslite_ticket *ticket;
  size_t ticket_piece;
};

/* The work on one of the program's streams that an operation waits for. */
struct awaited_stream {
  void *stream;
  struct device_buffer buffer; /* decides which GPU a default stream belongs to */
  struct device_event event;
};

typedef void (*publishing_step)(struct publishing_operation *operation);

/* One publish or fetch. It belongs to the thread that runs its step, except for the fields that the
 * client's lock guards. It outlives the completion of its ticket, to tell the servers of its end.
 */
struct publishing_operation {
  pslite_ticket ticket;
  struct publishing_client *client;
  struct published_name *name;
  bool is_publish, has_turn;
  pslite_fetch_options call; /* a publish fills in the fields that it has too */
  int64_t deadline;
  uint64_t began_in; /* the cluster's epoch */
  unsigned restart_count;
  struct tensor_list given; /* the caller's tensors */
  struct awaited_stream *streams;
  size_t stream_count;
  void *piece_stream; /* the `stream` of the pieces' transfers */

  publishing_step first_step, next_step;
  atomic_uint unanswered; /* the step's requests in flight, and 1 while the step runs */
  struct task task;

  struct home_request *home_request; /* a publish's tensor list follows it */
  struct order *orders;              /* for each stripe */
  struct stripe_reply *stripe_replies;
  bool must_close_home, must_close_stripes;
  bool has_hosting_timeout; /* the latest order's deadline is not the caller's */
  struct home_news news;
  uint64_t upload, data_size;
  struct tensor_piece *pieces, *parts;
  size_t piece_count;

  /* These are for a fetch. */
  struct tensor_list published;
  uint64_t later_pin_count; /* see worker_fetch.c */
  uint64_t lost_version;
  pslite_tensor *allocated;

  /* The client's lock guards the rest. */
  struct failure failure;
  bool is_cancelled, ignores_cancel, awaits_version;
  pslite_ticket *order_ticket;  /* of the latest request that is not a piece, or NULL */
  struct piece_sender *senders; /* a zeroed one ends the array */
  size_t sender_count;
  struct list entry, turn_entry; /* in `operations` and in `waiting_publishes` */
};

/* ---- worker_operation.c ---- */

/* Runs `first` when the operation has its turn and its streams have done their work. */
void publishing_submit(struct publishing_operation *operation, publishing_step first,
                       pslite_ticket **ticket);

/* Frees an operation that has not been submitted, or whose node has ended. */
void publishing_free(struct publishing_operation *operation);

/* Ends a step. The caller must not touch the operation afterwards. */
void publishing_continue(struct publishing_operation *operation, publishing_step next);

/* Ends the steps of one attempt. It runs the first step again if the attempt has failed only
 * because shards have moved, and otherwise publishing_complete. */
void publishing_end_attempt(struct publishing_operation *operation);

/* The caller's last step. It completes the ticket, and ends what the servers hold for the call. */
void publishing_complete(struct publishing_operation *operation);

/* ---- worker_requests.c. The functions record a failure in the operation. ---- */

void publishing_fail(struct publishing_operation *operation, pslite_status status,
                     const char *message);

/* Whether the operation has failed, been cancelled or passed its deadline. */
bool publishing_must_stop(struct publishing_operation *operation);

/* Runs the step that publishing_continue has named, once nothing is unanswered. */
void publishing_run_next_step(struct publishing_operation *operation);

/* A step sends to the home, to all stripes, or all its pieces, and nothing else. */
void publishing_send_to_home(struct publishing_operation *operation,
                             enum publishing_command command, uint64_t number);
void publishing_send_to_stripes(struct publishing_operation *operation,
                                enum publishing_command command, uint64_t number);
void publishing_send_pieces(struct publishing_operation *operation, const struct tensor_list *list);

/* Returns the home's reply to the previous step, and takes its news. Returns NULL if that request
 * has failed. `rest_size` gets the size of what follows the reply, and may be NULL. */
const struct home_reply *publishing_read_home_reply(struct publishing_operation *operation,
                                                    size_t *rest_size);

/* Cancels the requests in flight. The caller holds the client's lock. */
void publishing_cancel_requests(struct publishing_operation *operation);

/* Releases the tickets of the requests, which have all been answered. */
void publishing_release_requests(struct publishing_operation *operation);

/* ---- worker_publish.c and worker_fetch.c: the first steps ---- */

void publish_begin(struct publishing_operation *operation);
void fetch_begin(struct publishing_operation *operation);

/* Fails the client's present and future waits for a version. */
void fetch_refuse_waits(struct publishing_client *client);

#endif
