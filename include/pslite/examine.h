/* What `pslite doctor` knows: this host, and what a job on it will get. */
#ifndef PSLITE_EXAMINE_H
#define PSLITE_EXAMINE_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The first three are headings, whose `text` sums up for people; the values that follow belong to
 * the latest heading. Later releases may add kinds of value: skip an unknown one. */
typedef enum pslite_fact_kind {
  PSLITE_FACT_TOPIC = 0,
  PSLITE_FACT_LIST = 1, /* a topic made of items; it has a text only if there are none */
  PSLITE_FACT_ITEM = 2, /* has the name of its list */
  PSLITE_FACT_TEXT = 3,
  PSLITE_FACT_NUMBER = 4,
  PSLITE_FACT_BOOLEAN = 5
} pslite_fact_kind;

/* The library makes it. The names are those in the JSON of `pslite doctor`. */
typedef struct pslite_fact {
  pslite_fact_kind kind;
  const char *name;
  const char *text; /* NULL where there is none; may have several lines */
  double number;    /* NaN where it is unknown or unlimited; 0 or 1 for a boolean */
} pslite_fact;

/* Examines this host by trying what pslite_start would, and by a transfer on each van within this
 * process. It joins no job. `options` may be NULL; of its fields only `settings` and `flags` count.
 * Counts that are not set are 1. `visit` gets each fact on the calling thread, valid during the
 * call, and never a token. Fails, with the reason, only if the job could not run here. It raises
 * soft limits as pslite_start does, and initialises CUDA where there is a driver. */
PSLITE_API pslite_status pslite_examine(const pslite_options *options,
                                        void (*visit)(void *context, const pslite_fact *fact),
                                        void *context);

#ifdef __cplusplus
}
#endif
#endif
