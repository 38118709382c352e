/* Puts exported records into a store. The caller holds the store's lock. */
#ifndef PSLITE_TABLE_STORE_IMPORT_H
#define PSLITE_TABLE_STORE_IMPORT_H

#include "table/store_export.h"

/* Imports those of the records that arrive on thread `thread` of `thread_count`. They have the
 * layout of store_record_layout. */
pslite_status store_import(struct store *store, const struct records *records, unsigned thread,
                           unsigned thread_count, struct error *error);

#endif
