/* Puts requests in the trace of PSLITE_TRACE. Only where the transport has one, and under the
 * lane's lock. */
#ifndef PSLITE_TRANSPORT_TRACING_H
#define PSLITE_TRANSPORT_TRACING_H

struct call;
struct served;

/* As the call ends. */
void tracing_add_call(const struct call *call);

/* As the server has done with the request. */
void tracing_add_served(const struct served *served);

#endif
