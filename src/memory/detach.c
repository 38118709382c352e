/* Takes pages back from a peer that is still reading them. A private mapping of the slab's file
 * replaces the shared one in a single step, and the kernel copies each page at its next write. */
#include "memory/pages.h"
#include "memory/region.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

struct page_run {
  size_t first, end;
};

static struct page_run pages_of(const struct region *region, const char *address, size_t size) {
  size_t offset = (size_t)(address - region->address), page = pages_size();
  return (struct page_run){offset / page, (offset + size + page - 1) / page};
}

static uint64_t bit_of(size_t page) {
  return UINT64_C(1) << page % 64;
}

static int map_again(const struct region *region, struct page_run run, int sharing) {
  size_t offset = run.first * pages_size();
  void *mapped = mmap(region->address + offset, (run.end - run.first) * pages_size(),
                      PROT_READ | PROT_WRITE, sharing | MAP_FIXED, region->fd, (off_t)offset);
  return mapped == MAP_FAILED ? errno : 0;
}

/* Marks a page as detached. Returns false if it was marked already. */
static bool mark(struct region *region, size_t page) {
  if (atomic_fetch_or(&region->detached[page / 64], bit_of(page)) & bit_of(page))
    return false;
  region->detached_count++;
  return true;
}

/* A page that is already private must not be mapped again, because that would lose what was written
 * to it. If two threads detach one page, the lock makes the second wait until the first has mapped
 * it. */
int region_detach(struct region *region, char *address, size_t size) {
  struct page_run all = pages_of(region, address, size);
  int number = 0;
  pthread_mutex_lock(&region->detach_lock);
  for (struct page_run run = {all.first, all.first}; run.end < all.end; run.first = ++run.end) {
    while (run.end < all.end && mark(region, run.end))
      run.end++;
    if (run.end > run.first && !number)
      number = map_again(region, run, MAP_PRIVATE | MAP_NORESERVE);
  }
  pthread_mutex_unlock(&region->detach_lock);
  return number;
}

/* Pages that cannot be mapped again stay detached, which only makes them slower to send. */
void region_reattach(struct region *region, char *address, size_t size) {
  struct page_run run = pages_of(region, address, size);
  if (region_reach(region, address, size) == size || map_again(region, run, MAP_SHARED) != 0)
    return;
  for (size_t page = run.first; page < run.end; page++)
    if (atomic_fetch_and(&region->detached[page / 64], ~bit_of(page)) & bit_of(page))
      region->detached_count--;
}

size_t region_attached_size(const struct region *region, const char *address, size_t size) {
  struct page_run run = pages_of(region, address, size);
  for (size_t page = run.first; page < run.end; page++) {
    uint64_t later = atomic_load(&region->detached[page / 64]) >> page % 64;
    if (later & 1)
      return page == run.first ? 0 : (size_t)(region->address + page * pages_size() - address);
    if (!later)
      page |= 63;
  }
  return size;
}

int region_collect(const struct region *region, char *address, size_t size) {
  for (size_t done = region_reach(region, address, size); done < size;) {
    ssize_t count =
        pread(region->fd, address + done, size - done, address + done - region->address);
    if (count <= 0 && errno != EINTR)
      return errno;
    done += count > 0 ? (size_t)count : 0;
  }
  return 0;
}
