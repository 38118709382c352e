/* What a summing server knows of the values that were lost with its predecessor. It can't tell
 * which keys those were, so any key that it doesn't hold may be one. */
#ifndef PSLITE_AGGREGATE_LOSS_H
#define PSLITE_AGGREGATE_LOSS_H

#include "base/error.h"
#include "pslite/node.h"

#include <stdatomic.h>
#include <stdbool.h>

struct loss {
  atomic_bool is_pending; /* this server is a replacement, and the loss has not been accepted */
  int rank;
};

void loss_init(struct loss *loss, pslite_node *node, bool is_accepted);

/* Fails a request that needs the value of `key`. */
pslite_status loss_refuse(const struct loss *loss, uint64_t key, struct error *error);

#endif
