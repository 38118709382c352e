/* A table's declaration and the columns of its rows, as a snapshot has them. This is a part of the
 * stored format. Any thread may call. */
#ifndef PSLITE_EMBEDDING_DECLARATION_FIELDS_H
#define PSLITE_EMBEDDING_DECLARATION_FIELDS_H

#include "embedding/declaration.h"
#include "snapshot/format/fields.h"
#include "snapshot/format/records.h"

/* So many fields at the beginning say what the stored numbers mean. The others may differ between a
 * table and a snapshot that it loads. */
#define DECLARATION_BINDING_FIELDS 3

void declaration_to_fields(const struct declaration *declaration, struct fields *fields);

pslite_status declaration_from_fields(const char *name, const struct fields *fields,
                                      struct declaration *declaration, struct error *error);

/* The columns are the ids, the values, each array of the optimiser's state, and with expiry the low
 * 32 bits of the step at which a row was last used. */
struct record_layout declaration_layout(const struct declaration *declaration);

#endif
