#include "transport/tracing.h"

#include "base/trace.h"
#include "transport/call.h"
#include "transport/link.h"
#include "transport/served.h"

static struct trace_span span_of(const struct wire_message *request, const uint64_t *keys,
                                 int64_t began) {
  return (struct trace_span){.operation = request->head.flags & (WIRE_PUSH | WIRE_PULL),
                             .app = request->app,
                             .priority = request->priority,
                             .first_key = keys ? keys[0] : 0,
                             .key_count = request->key_count,
                             .pushed_bytes = request->value_size,
                             .began = began,
                             .ended = clock_now()};
}

void tracing_add_call(const struct call *call) {
  struct trace_span span = span_of(&call->request.wire, call->request.keys, call->traced_from);
  span.role = PSLITE_WORKER;
  span.peer = call->route->peer->rank;
  span.status = call->failure.status;
  span.pulled_bytes = call->answer_size;
  trace_record(call->route->lane->trace, &span);
}

void tracing_add_served(const struct served *served) {
  const struct incoming *incoming = &served->incoming;
  bool has_keys = incoming->arrived >= incoming->index_size;
  struct trace_span span =
      span_of(&incoming->wire, has_keys ? served->request.keys : NULL, served->traced_from);
  span.role = PSLITE_SERVER;
  span.peer = served->request.worker;
  span.status = served->failure.status;
  if (span.status == PSLITE_OK && atomic_load(&served->stage) != SERVED_ANSWERED)
    span.status = PSLITE_CANCELLED;
  span.pulled_bytes = span.status == PSLITE_OK ? served->reply.wire.value_size : 0;
  trace_record(served->lane->trace, &span);
}
