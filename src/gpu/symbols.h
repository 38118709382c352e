/* Fills a table of function pointers from a library that is loaded at run time. */
#ifndef PSLITE_GPU_SYMBOLS_H
#define PSLITE_GPU_SYMBOLS_H

#include <dlfcn.h>
#include <string.h>

struct symbol {
  const char *name;
  size_t offset; /* of its pointer in the table */
};

/* Sets the pointer of each symbol, or makes it NULL. Returns the name of the first symbol that the
 * library lacks, or NULL. */
static inline const char *symbols_resolve(void *library, const struct symbol *symbols, size_t count,
                                          void *table) {
  const char *lacks = NULL;
  for (const struct symbol *symbol = symbols; symbol < symbols + count; symbol++) {
    void *address = dlsym(library, symbol->name);
    memcpy((char *)table + symbol->offset, (const void *)&address, sizeof address);
    if (!address && !lacks)
      lacks = symbol->name;
  }
  return lacks;
}

#endif
