/* pslite moves key-value pushes and pulls between the workers and servers of a training job.
 *
 * These conventions hold for the whole interface:
 * - Every function that can fail returns a pslite_status. pslite_last_error() gives the message.
 * - Any thread may call any function, unless the function's comment says otherwise.
 * - Every struct that the caller fills starts with `struct_size`. Set that field to the size of the
 *   struct, and set the fields that you don't use to zero. Later releases add fields only at the
 *   end of a struct.
 * - Sizes and lengths are in bytes. Times are in seconds. */
#ifndef PSLITE_PSLITE_H
#define PSLITE_PSLITE_H

#include "pslite/aggregate.h"
#include "pslite/command.h"
#include "pslite/communicator.h"
#include "pslite/compose.h"
#include "pslite/examine.h"
#include "pslite/inspect.h"
#include "pslite/memory.h"
#include "pslite/node.h"
#include "pslite/publish.h"
#include "pslite/server.h"
#include "pslite/snapshot.h"
#include "pslite/status.h"
#include "pslite/table.h"
#include "pslite/ticket.h"
#include "pslite/version.h"
#include "pslite/worker.h"

#endif
