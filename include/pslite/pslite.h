/* pslite moves key-value pushes and pulls between the workers and servers of a training job.
 *
 * Conventions of the whole interface:
 * - Every call that can fail returns a pslite_status; pslite_last_error() has the message.
 * - Any thread may make any call, unless its comment says otherwise.
 * - A struct that the caller fills starts with `struct_size`: set it to the struct's sizeof and
 *   zero the fields that you don't use. Later releases add fields at the end only.
 * - Sizes and lengths count bytes. Times are seconds. */
#ifndef PSLITE_PSLITE_H
#define PSLITE_PSLITE_H

#include "pslite/aggregate.h"
#include "pslite/command.h"
#include "pslite/compose.h"
#include "pslite/examine.h"
#include "pslite/inspect.h"
#include "pslite/memory.h"
#include "pslite/node.h"
#include "pslite/server.h"
#include "pslite/status.h"
#include "pslite/ticket.h"
#include "pslite/version.h"
#include "pslite/worker.h"

#endif
