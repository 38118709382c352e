/* An application that is a map: a push replaces each key's value, and a pull returns it, empty for
 * a key never pushed. It can be served in every way that the interface has. */
#ifndef PSLITE_TESTS_STORE_H
#define PSLITE_TESTS_STORE_H

#include "support/job.h"
#include "support/requests.h"

enum store_kind {
  STORE_WHOLE,           /* answers in the handler */
  STORE_PLACED,          /* names a buffer for the values */
  STORE_CHUNKED,         /* takes them piece by piece */
  STORE_MIXED,           /* places some pushes, and takes the others piece by piece */
  STORE_DEFERRED,        /* copies them itself, and answers from another thread */
  STORE_KEPT,            /* the same with pslite_keep_values */
  STORE_TAKEN,           /* the same with pslite_take_values */
  STORE_CALLBACK_THREAD, /* answers in the handler, on the callback thread */
  STORE_KIND_COUNT
};

/* A request's command says how to send its answer. */
enum store_reply {
  STORE_COPY,
  STORE_LEND_HEAP,
  STORE_LEND_ALLOCATED,
  STORE_REPLY_BUFFER,
  STORE_REPLY_COUNT
};

/* Serves a new application on every server until the job ends, and returns its number. */
uint32_t store_serve(struct job *job, enum store_kind kind);

/* The same, opened on worker 0 with placement by remainder. */
pslite_worker *store_open(struct job *job, enum store_kind kind);

#endif
