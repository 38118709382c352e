/* A request at the server, from its first frame until its reply has been taken. */
#ifndef PSLITE_TRANSPORT_SERVED_H
#define PSLITE_TRANSPORT_SERVED_H

#include "base/error.h"
#include "pslite/server.h"
#include "transport/device_values.h"
#include "transport/gate.h"
#include "transport/lane.h"
#include "transport/message.h"
#include "transport/transport.h"

enum served_stage {
  SERVED_ARRIVING,
  SERVED_OPEN, /* the application may answer */
  SERVED_ANSWERED
};

/* Its memory is recycled, except under AddressSanitizer, which must see it freed. */
struct served {
  pslite_request request;
  pslite_node *node;
  _Atomic(enum served_stage) stage;
  atomic_bool in_handler;

  /* Fixed from the handler's call on. */
  struct lane *lane;
  struct link *link; /* holds a reference */
  const pslite_server_options *service;

  /* The handler's thread's, and then that of whoever answers. */
  enum { VALUES_NONE, VALUES_BORROWED, VALUES_PLACED, VALUES_BUFFERED } values_are;
  bool kept;
  struct buffer values;
  struct buffer answer; /* the reply buffer, or the copy of the answer */
  struct buffer answer_lengths;
  struct buffer scratch;  /* the application's */
  struct failure failure; /* to answer with */
  void (*released)(void *context);
  void *released_context;
  struct piece answer_piece;
  struct outgoing reply;
  struct task answering;
  bool uses_device; /* one of the last three fields */

  /* Under the lane's lock. */
  unsigned references; /* the arrival and the handler; the answer */
  bool seen;           /* by `place` or `chunk` */
  size_t backlog;      /* of the link, for the reply */
  struct incoming incoming;
  struct piece value_piece;
  uint64_t small_index[4];
  struct buffer index;
  struct task handling;
  struct list spare, made;
  int64_t traced_from;

  struct device_values placed, answered;
  struct gate gate;
};

/* NULL unless the program runs under AddressSanitizer, whether or not the library was built for it.
 * It reports a read of freed memory. */
// NOLINTNEXTLINE(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
extern void __asan_load8(void *address) __attribute__((weak, visibility("default")));

static inline bool served_is_sanitized(void) {
  return __asan_load8 != NULL;
}

/* The first step of a public call on a request, which the caller may have answered already. */
static inline void served_check_alive(struct served *served) {
  if (UNLIKELY(served_is_sanitized()))
    __asan_load8(served);
}

/* Sets an application's handler. `options` has been checked. */
pslite_status transport_serve(struct transport *transport, const pslite_server_options *options,
                              const struct wire_type_name *type, struct error *error);

/* The handler of an application, or NULL. */
const pslite_server_options *transport_service(struct transport *transport, uint32_t app);

/* Calls each application's `worker_changed`, on this thread. */
void transport_tell_handlers(struct transport *transport, int worker, pslite_peer_state state);

/* ---- answer.c: the arguments have been checked, and `stage` is SERVED_ANSWERED ---- */

/* After PSLITE_INVALID the request is open again; after another failure the worker has been sent
 * that error. */
pslite_status served_reply(struct served *served, const pslite_answer *answer, struct error *error);

/* Sends `status` with this thread's message. */
void served_fail(struct served *served, pslite_status status);

/* ---- answer.c: before the answer ---- */

pslite_status served_reply_buffer(struct served *served, size_t size, void **buffer,
                                  struct error *error);

/* Inside the handler: moves the values into `served->values`, unless they are there. */
pslite_status served_own_values(struct served *served, struct error *error);

/* ---- Between answer.c and served.c, under the lane's lock ---- */

void served_drop(struct served *served);
void served_sent(struct link *link, struct outgoing *message);
void served_refused(struct link *link, struct outgoing *message, pslite_status status);

/* Answers a request that no handler will see, with `served->failure`. */
void served_refuse(struct served *served);

/* ---- served_device.c ---- */

/* Without the lock: notes what `place` returned, if it lies on a GPU, or sets `failure`. */
void served_open_placed(struct served *served, void *address);

/* Adds to the described reply what its values need, if they lie on a GPU or wait for `stream`. */
pslite_status served_open_answer(struct served *served, void *stream, struct error *error);

/* Copies values that may lie on a GPU. */
pslite_status served_copy(const struct device_values *values, void *to, const void *from,
                          size_t size, struct error *error);

void served_close_device(struct served *served);

#endif
