/* The versions of the RDMA libraries on this host. */
#ifndef PSLITE_VAN_RDMA_DESCRIBE_H
#define PSLITE_VAN_RDMA_DESCRIBE_H

#include <stddef.h>

/* Appends to the string in `text` a line each for libibverbs and librdmacm, with the version found
 * or "not found". Truncates at `capacity`. Opens no device. */
void rdma_describe_libraries(char *text, size_t capacity);

#endif
