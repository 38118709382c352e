/* Creates, checks and maps the memfds that the two ends of a link share. */
#ifndef PSLITE_VAN_SHM_MEMFD_H
#define PSLITE_VAN_SHM_MEMFD_H

#include "base/error.h"

/* Creates a sealed memfd whose pages are all allocated. The caller closes `*fd`. */
pslite_status shm_memfd_create(size_t size, int *fd, struct error *error);

/* Checks that a peer's descriptor is ordinary shared memory that will always have `size` bytes,
 * so that no access to it can raise SIGBUS. */
pslite_status shm_memfd_check(int fd, size_t size, struct error *error);

/* Maps a memfd so that forked children do not inherit it. Unless `address` is NULL, the mapping
 * replaces what is there. */
pslite_status shm_memfd_map(int fd, size_t size, int protection, void *address, void **mapped,
                            struct error *error);

#endif
