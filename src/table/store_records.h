/* Describes some keys of a store as one set of records, in the layout of store_record_layout. A
 * follower then gets all of them or none. The caller holds the store's lock. */
#ifndef PSLITE_TABLE_STORE_RECORDS_H
#define PSLITE_TABLE_STORE_RECORDS_H

#include "table/store_export.h"

/* Makes room in `memory`, which is reused from call to call, for the records of `keys`. */
pslite_status store_reserve_records(const struct store *store, const struct selection *keys,
                                    struct mapped_array *memory, struct error *error);

/* Leaves out keys that are absent or tentative. The result is valid until the store changes. */
struct records store_gather_records(const struct store *store, const struct selection *keys,
                                    const struct mapped_array *memory);

#endif
