/* A request at the server, from its first frame until its handler has returned and the link no
 * longer uses its reply. This module keeps the struct's lifetime. arrival.h brings it to the
 * handler, and answer.h sends its reply. */
#ifndef PSLITE_TRANSPORT_SERVER_SERVED_H
#define PSLITE_TRANSPORT_SERVER_SERVED_H

#include "pslite/server.h"
#include "transport/gpu/stream_wait.h"
#include "transport/gpu/values.h"
#include "transport/peer/accept.h"

enum served_stage {
  SERVED_ARRIVING,
  SERVED_OPEN, /* the application may answer */
  SERVED_ANSWERED
};

/* Where a request's values are. */
enum values_location {
  VALUES_NONE,
  VALUES_BORROWED, /* in the van's memory or the client's, until the handler returns */
  VALUES_PLACED,   /* in the buffer that the application's `place` returned */
  VALUES_BUFFERED  /* in `values` */
};

/* answer.c owns this. It belongs to the thread that answers, and then to the lane. */
struct served_answer {
  struct outgoing reply;
  struct piece piece;    /* the reply's values */
  struct buffer values;  /* the reply buffer, or a copy of the answer's values */
  struct buffer lengths; /* a copy of the answer's lengths */
  void (*released)(void *context);
  void *released_context;
  struct task task;
  size_t backlog; /* what the reply adds to its link's */
};

/* What has happened to a request on its way through the gate (see gate.h). The lane's lock guards
 * it. */
struct served_gating {
  uint8_t handlings; /* how many calls of its handler are queued or running */
  bool is_whole;     /* `place` and `chunk` do not see its values until they have all arrived */
  bool has_arrived;
  bool is_guarded;
  bool has_backlog; /* it counts in its link's, until the guard has let go of its answer */
  bool is_pull_due; /* the pull of `hold.pulls_next` waits for the handler's return */
};

/* The guard owns this, from its first sight of a request until the answer is sent. */
struct served_hold {
  atomic_uint events; /* of another server's request, 1 once it has been rejected */
  bool pulls_next;    /* its push has been applied, and it goes to the handler again, as a pull */
  void *reader;
  uint64_t position;
  struct served *next;
};

struct served {
  pslite_request request;
  pslite_node *node;
  _Atomic(enum served_stage) stage;
  atomic_bool in_handler;

  /* These are fixed from the request's first frame on. */
  struct lane *lane;
  struct link *link; /* holds a reference */
  const pslite_server_options *service;

  /* These belong to the handler's thread, and then to the thread that answers. */
  enum values_location values_are;
  bool keeps_values;
  bool uses_gpu; /* one of the last three fields is in use */
  struct buffer values;
  struct buffer kept;     /* holds values that the handler only borrows, until the request ends */
  struct buffer scratch;  /* the application's */
  struct failure failure; /* to answer with */
  struct served_answer answer;

  /* The lane's lock guards these. */
  unsigned references; /* one until the handler has returned, and one for the answer */
  bool was_seen;       /* by `place` or `chunk` */
  bool owes_place; /* its values came in one head, and `place` is called just before the handler */
  struct served_gating gating;
  struct incoming incoming;
  struct piece value_piece;
  uint64_t small_index[4];
  struct buffer index; /* if it does not fit `small_index` */
  struct task handling;
  struct free_entry unused;
  struct list entry; /* in the lane's `all_served` */
  struct list parked_entry;
  struct served_hold hold;
  int64_t traced_from;

  struct gpu_values placed_values, answer_values;
  struct stream_wait stream_wait;
};

/* gate.c owns this, except that arrival.c keeps the parked requests. */
struct lane_gate {
  bool is_in_use;
  atomic_bool uses_guard; /* any thread may read it */
  unsigned closed_for;
  uint64_t epoch, oldest_epoch;
  struct list parked; /* in the order of their arrival */
  uint64_t passes;    /* over that list */
  bool is_pass_due;
  struct task pass;
};

struct server_lane {
  struct accepting_lane base;
  struct free_list unused_served;
  struct list all_served;
  uint64_t max_unanswered; /* on one link */
  struct lane_gate gate;
};

struct server_link {
  struct accepted_link base;
  uint64_t unanswered; /* requests whose replies have not left */
  uint32_t client_incarnation;
  size_t parked_count;
  uint64_t blocked_in; /* the latest pass that has left one of those parked */
  unsigned announced_services;
  bool has_announced_guard;
  bool has_sent_last;
};

static inline struct server_lane *server_lane_of(const struct lane *lane) {
  return CONTAINER_OF(lane, struct server_lane, base.lane);
}

static inline struct server_link *server_link_of(const struct link *link) {
  return CONTAINER_OF(link, struct server_link, base.base.link);
}

/* The second frees the requests that the application never answered. */
void served_init_lane(struct lane *lane);
void served_clear_lane(struct lane *lane);

/* These two need the lane's lock. The first returns a request with one reference, or NULL when out
 * of memory. */
struct served *served_create(struct link *link);
void served_drop(struct served *served);

/* Finds out whether a buffer of the application's lies on a GPU, and checks its path. No lock may
 * be held. */
pslite_status served_open_gpu_values(struct served *served, const void *address, size_t size,
                                     struct gpu_values *values, struct error *error);

static inline void served_put_buffer(const struct served *served, struct buffer *buffer) {
  if (buffer->address)
    memory_put_buffer(lane_memory(served->lane), buffer);
}

/* This function of AddressSanitizer reports a read of freed memory. It is NULL unless the program
 * runs under the sanitizer, whether or not the library was built for it. */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern void __asan_load8(void *address) __attribute__((weak, visibility("default")));

/* A sanitized program's requests are freed rather than recycled, so that a late use is reported. */
static inline bool served_is_sanitized(void) {
  return __asan_load8 != NULL;
}

/* The first step of a public call on a request, which the caller may have answered already. */
static inline void served_check_alive(struct served *served) {
  if (UNLIKELY(served_is_sanitized()))
    __asan_load8(served);
}

#endif
