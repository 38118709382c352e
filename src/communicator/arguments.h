/* Checks the description of an operation, and turns it into an exchange. */
#ifndef PSLITE_COMMUNICATOR_ARGUMENTS_H
#define PSLITE_COMMUNICATOR_ARGUMENTS_H

#include "communicator/state.h"

/* Fills in `operation`, `call`, `combiner`, `gpu` and the partners' ranges of a new exchange. No
 * lock is needed. */
pslite_status arguments_read(struct exchange *exchange, const pslite_operation *operation,
                             struct error *error);

#endif
