#include "table/mapped_array.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HUGE_PAGE (2 * MIB)

bool mapped_array_reserve(struct mapped_array *array, size_t size) {
  if (LIKELY(size <= array->capacity && array->address))
    return true;
  size_t wanted = max_size(max_size(size, 1), array->capacity + array->capacity / 2);
  size_t capacity = round_up(wanted, wanted < HUGE_PAGE ? 64 * KIB : HUGE_PAGE);
  void *address = mmap(NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED)
    return false;
  /* The new address comes from mmap because ThreadSanitizer does not see mremap. It would report a
   * race between the previous user of the address and this array. */
  if (array->address && mremap(array->address, array->capacity, capacity,
                               MREMAP_MAYMOVE | MREMAP_FIXED, address) == MAP_FAILED) {
    munmap(address, capacity);
    return false;
  }
  if (capacity >= HUGE_PAGE)
    (void)madvise(address, capacity, MADV_HUGEPAGE);
  *array = (struct mapped_array){address, capacity};
  return true;
}

void mapped_array_trim(struct mapped_array *array, size_t start, size_t end) {
  size_t page_size = (size_t)sysconf(_SC_PAGESIZE), first_page = round_up(start, page_size);
  char *bytes = array->address;
  end = min_size(end, array->capacity);
  if (first_page < end && madvise(bytes + first_page, end - first_page, MADV_DONTNEED) == 0)
    end = first_page;
  if (start < end)
    memset(bytes + start, 0, end - start);
}

void mapped_array_free(struct mapped_array *array) {
  if (array->address)
    munmap(array->address, array->capacity);
  *array = (struct mapped_array){0};
}
