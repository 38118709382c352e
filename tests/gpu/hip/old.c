/* A mock of HIP 5.7, as far as recognising its memory goes. It has one allocation. */
#include "gpu/hip/shim.h"

#include <sys/mman.h>

static char *base;
static size_t base_size;

int hsa_system_get_info(int attribute, void *value) {
  *(uint16_t *)value = attribute == ROCM_HSA_VERSION;
  return 0;
}

int hipMalloc(char **address, size_t size) {
  *address = base = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  base_size = size;
  return base == MAP_FAILED ? OUT_OF_MEMORY : 0;
}

/* The type of a GPU's memory is the number that HIP 6 gives to pinned host memory. */
int hipPointerGetAttributes(struct rocm_pointer *pointer, const void *address) {
  if ((uintptr_t)address - (uintptr_t)base >= base_size)
    return INVALID_VALUE;
  *pointer = (struct rocm_pointer){.type = 1};
  return 0;
}
