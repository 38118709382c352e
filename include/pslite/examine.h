/* pslite_examine gives a program the facts that `pslite doctor` prints. They describe this host,
 * and what a job on this host will get. */
#ifndef PSLITE_EXAMINE_H
#define PSLITE_EXAMINE_H

#include "pslite/node.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A fact is either a heading or a value. The first three kinds are headings, and a heading's `text`
 * is a summary for people. Each value belongs to the latest heading before it. Later releases may
 * add kinds of value, so skip a kind that you don't know. */
typedef enum pslite_fact_kind {
  PSLITE_FACT_TOPIC = 0,
  PSLITE_FACT_LIST = 1, /* a topic that consists of items; it has a text only if it is empty */
  PSLITE_FACT_ITEM = 2, /* one item of a list; it has the same name as the list */
  PSLITE_FACT_TEXT = 3,
  PSLITE_FACT_NUMBER = 4,
  PSLITE_FACT_BOOLEAN = 5
} pslite_fact_kind;

/* One fact about the host. The library creates the struct. The names are the same as in the JSON
 * output of `pslite doctor`. */
typedef struct pslite_fact {
  pslite_fact_kind kind;
  const char *name;
  const char *text; /* NULL if the fact has no text; the text may have several lines */
  double number;    /* NaN if the number is unknown or unlimited; 0 or 1 for a boolean */
} pslite_fact;

/* Examines this host without joining a job. The function tries what pslite_start would do, and
 * makes a transfer over each van within this process. It fails, with the reason, only if the job
 * could not run on this host.
 *
 * `options` may be NULL. The function reads only its `settings` and `flags`. If the number of
 * servers or workers is not set, the function assumes 1.
 *
 * `visit` receives each fact on the calling thread. A fact is valid during the call, and never
 * contains a token.
 *
 * The function raises the process's soft limits as pslite_start does. It also initialises CUDA
 * and HIP, if the host has them. */
PSLITE_API pslite_status pslite_examine(const pslite_options *options,
                                        void (*visit)(void *context, const pslite_fact *fact),
                                        void *context);

#ifdef __cplusplus
}
#endif
#endif
