/* Memory from the kernel. A function that returns int gives 0 or an errno, and sets no message. */
#ifndef PSLITE_MEMORY_PAGES_H
#define PSLITE_MEMORY_PAGES_H

#include "base/util.h"

#define HUGE_PAGE (2 * MIB)
/* More than any address space, and small enough to be rounded and doubled without overflow. */
#define PAGES_MAX_SIZE (SIZE_MAX >> 6)

size_t pages_size(void);

/* The size of the whole pages that a range touches, which is what pinning it is charged. */
size_t pages_spanned(const void *address, size_t size);

bool pages_are_mapped(const void *address, size_t size);

/* The host's memory and swap together. */
size_t pages_on_host(void);

/* Private memory. From HUGE_PAGE bytes up it is aligned for huge pages, and asks for them. */
int pages_map_private(size_t size, char **address);

/* A memfd whose size is sealed, with no pages yet. Never raises SIGXFSZ: that case is EFBIG. */
int pages_create_file(size_t size, int *fd);
int pages_map_file(int fd, size_t size, char **address);
int pages_commit_file(int fd, size_t offset, size_t size);

/* Frees the pages of a file's mapping, in every process that maps it; does nothing for another.
 * Never for pinned memory: the device would keep the old pages. */
void pages_release(char *address, size_t size);

/* Asks that pages given from now on lie on a NUMA node. Does nothing for -1, or where it can't. */
void pages_prefer_node(char *address, size_t size, int node);

#endif
