/* An array that is smaller than a page comes from malloc. Any other has a mapping of its own. The
 * mapping ends with the array, so the kernel cannot give a huge page that would be partly
 * unused. */
#include "embedding/exact_array.h"

#include "base/text.h"
#include "memory/pages.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* since Linux 5.14 */
#endif

static bool is_mapped(size_t size) {
  return size >= pages_size();
}

static int grow_allocation(struct exact_array *array, size_t size) {
  char *address = realloc(array->address, size);
  if (!address)
    return ENOMEM;
  memset(address + array->size, 0, size - array->size);
  array->address = address;
  return 0;
}

/* The new address comes from mmap, because ThreadSanitizer does not see mremap, and because that
 * aligns it for huge pages. */
static int grow_mapping(struct exact_array *array, size_t size) {
  char *address = NULL;
  int number = pages_map_private(size, &address);
  if (number)
    return number;
  if (!is_mapped(array->size)) {
    if (array->size)
      memcpy(address, array->address, array->size);
    free(array->address);
  } else if (mremap(array->address, array->size, size, MREMAP_MAYMOVE | MREMAP_FIXED, address) ==
             MAP_FAILED) {
    /* The kernel may have unmapped the new range, and another thread may have been given it. So
     * the range must not be unmapped here. It has no pages. */
    return errno;
  } else if (size >= HUGE_PAGE) {
    (void)madvise(address, size, MADV_HUGEPAGE);
  }
  array->address = address;
  size_t first = round_up(array->size, pages_size());
  if (madvise(address + first, size - first, MADV_POPULATE_WRITE) != 0)
    for (size_t offset = first; offset < size; offset += pages_size())
      ((volatile char *)address)[offset] = 0;
  return 0;
}

pslite_status exact_array_grow(struct exact_array *array, size_t size, struct allowance *allowance,
                               struct error *error) {
  if (size <= array->size)
    return PSLITE_OK;
  size = is_mapped(size) ? round_up(size, pages_size()) : size;
  pslite_status status =
      allowance ? allowance_allocate(allowance, size - array->size, error) : PSLITE_OK;
  if (status != PSLITE_OK)
    return status;
  int number = is_mapped(size) ? grow_mapping(array, size) : grow_allocation(array, size);
  if (number)
    return FAIL(error, PSLITE_NO_MEMORY,
                "cannot grow an array to %s: %s. Check ulimit -v, and the sysctl vm.max_map_count",
                size_text(size).text, errno_text(number).text);
  array->size = size;
  return PSLITE_OK;
}

void exact_array_shrink(struct exact_array *array, size_t size) {
  size = round_up(size, pages_size());
  if (size >= array->size)
    return;
  if (!is_mapped(array->size))
    free(array->address);
  else if (munmap((char *)array->address + size, array->size - size) != 0)
    return;
  *array = (struct exact_array){size ? array->address : NULL, size};
}
