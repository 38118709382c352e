/* Gets memory from the kernel. A function that returns int returns 0 or an errno. Any thread may
 * call. */
#ifndef PSLITE_MEMORY_PAGES_H
#define PSLITE_MEMORY_PAGES_H

#include "base/util.h"

#define HUGE_PAGE (2 * MIB)
/* This is more than any address space, yet can be rounded up or multiplied by MAX_DOMAINS without
 * overflow. */
#define PAGES_MAX_SIZE (SIZE_MAX >> 6)

size_t pages_size(void);

/* Returns the size of the whole pages that a range touches. The kernel charges that much to pin
 * it. */
size_t pages_spanned(const void *address, size_t size);

bool pages_are_mapped(const void *address, size_t size);

/* Returns the size of the host's memory and swap together. */
size_t pages_on_host(void);

/* Maps private memory. A mapping of at least HUGE_PAGE bytes is aligned for huge pages, and asks
 * the kernel for them. */
int pages_map_private(size_t size, char **address);

/* Makes a memfd of a fixed size, with no pages yet. If RLIMIT_FSIZE is too low, this returns EFBIG
 * and does not raise SIGXFSZ. */
int pages_create_file(size_t size, int *fd);
int pages_map_file(int fd, size_t size, char **address);
int pages_commit_file(int fd, size_t offset, size_t size);

/* Frees the pages of a mapped file, in every process that maps it. Does nothing for private memory.
 * Never call it for pinned memory, because the device would keep using the old pages. */
void pages_release(char *address, size_t size);

/* Asks the kernel to put the range's future pages on a NUMA node. Does nothing if `node` is -1 or
 * the kernel refuses. */
void pages_prefer_node(char *address, size_t size, int node);

#endif
