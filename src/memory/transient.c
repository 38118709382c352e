#include "memory/transient.h"

#include "base/clock.h"
#include "base/forking.h"
#include "base/text.h"
#include "memory/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Pinning and unpinning together must handle this many bytes in a nanosecond. That is 400 Gb/s, and
 * more than one core copies. */
#define LEAST_SPEED 50

/* The pause after a slow pin is this many times as long as the pin, up to LONG_PAUSE. */
#define PAUSE_FACTOR 100
#define LONG_PAUSE (2 * SECOND)

/* Transient regions take at most this part of the free budget, so that they do not keep the pool or
 * a registered range from being pinned. Reading the budget takes too long to do for each of them.
 */
#define BUDGET_DIVISOR 8
#define ALLOWANCE_TIME (100 * MILLISECOND)

/* ---- Forking ---- */

/* Returns true if it cannot tell. */
static bool mapping_begins_at(const char *address) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps)
    return true;
  char *line = NULL;
  size_t capacity = 0;
  uintptr_t start = 0;
  while (start < (uintptr_t)address && getline(&line, &capacity, maps) > 0)
    start = strtoull(line, NULL, 16);
  free(line);
  fclose(maps);
  return start <= (uintptr_t)address;
}

/* Once any part of the process has called ibv_fork_init, libibverbs may mark each registered page
 * MADV_DONTFORK, even where it reports that as unneeded. A child would then lack a buffer that the
 * program never registered. The mark shows, because it splits the page's mapping. */
static bool children_keep_pinned_pages(struct registry *registry) {
  size_t page = pages_size();
  char *pages = NULL;
  if (pages_map_private(2 * page, &pages) != 0)
    return false;
  struct region *region = region_create(registry, pages + page, page);
  bool are_kept =
      region && !registry_pin(registry, region, -1).number && !mapping_begins_at(pages + page);
  if (region)
    region_drop(region);
  munmap(pages, 2 * page);
  return are_kept;
}

static bool is_fork_safe(struct transients *transients) {
  struct registry *registry = transients->budget->registry;
  if (transients->generation == registry->generation)
    return transients->is_fork_safe;
  transients->generation = registry->generation;
  transients->is_fork_safe = forking_copies_pinned_pages() && children_keep_pinned_pages(registry);
  if (!transients->is_fork_safe)
    log_write(transients->log, PSLITE_LOG_INFO,
              "unregistered buffers are always copied, because pinning them might harm a forked "
              "child. Use pslite_alloc or pslite_register to avoid the copy");
  return transients->is_fork_safe;
}

/* ---- Pinning ---- */

bool transients_are_wanted(const struct transients *transients) {
  return transients->mode != TRANSIENT_PINS_OFF && clock_now() >= transients->paused_until;
}

static bool fits(struct transients *transients, const char *address, size_t size) {
  struct budget *budget = transients->budget;
  struct registry *registry = budget->registry;
  int64_t now = clock_now();
  if (now >= transients->allowance_end) {
    transients->allowance_end = now + ALLOWANCE_TIME;
    transients->allowance =
        saturating_subtract(budget_room(budget, 0), budget_set_aside(budget)) / BUDGET_DIVISOR;
  }
  size_t total = registry->transient_bytes + pages_spanned(address, size);
  return total * registry->domain_count <= transients->allowance &&
         size <= registry_smallest_registrar(registry)->max_size &&
         !budget_find_full_domain(budget, 1);
}

/* A region is unpinned long after it was pinned, so that time is charged to the next pin. */
static void pause_if_slow(struct transients *transients, size_t size, int64_t began) {
  int64_t now = clock_now();
  int64_t cost = now - began + transients->budget->registry->transient_unpin_time;
  if (transients->mode == TRANSIENT_PINS_AUTO && cost > (int64_t)(size / LEAST_SPEED))
    transients->paused_until = now + clock_earlier(PAUSE_FACTOR * cost, LONG_PAUSE);
}

struct region *transients_pin(struct transients *transients, char *address, size_t size,
                              unsigned traits) {
  struct registry *registry = transients->budget->registry;
  if (!registry->domain_count || !fits(transients, address, size) || !is_fork_safe(transients))
    return NULL;
  struct region *region = region_create(registry, address, size);
  if (!region)
    return NULL;
  region->traits = traits & REGION_WRITABLE;
  region->is_transient = true;
  registry->transient_bytes += pages_spanned(address, size);
  int64_t began = clock_now();
  struct pin_result result = registry_pin(registry, region, -1);
  if (!result.number) {
    pause_if_slow(transients, size, began);
    return region;
  }
  region_drop(region);
  transients->paused_until = clock_now() + LONG_PAUSE;
  log_write(transients->log, PSLITE_LOG_DEBUG, "copying %s, because %s failed: %s",
            size_text(size).text, result.call, errno_text(result.number).text);
  return NULL;
}
