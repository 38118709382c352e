#include "memory/ranges.h"

#include "base/text.h"
#include "memory/pages.h"
#include "memory/refusal.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>

struct range {
  const char *address;
  size_t size;
  size_t count; /* how many calls have registered the range */
  /* Pinned regions that together cover its pinnable part exactly. A range has none if it could not
   * be pinned, or if it lies in a slab. */
  struct region **pieces;
  size_t piece_count;
};

static int compare_ranges(const void *left, const void *right) {
  const struct range *a = left;
  const struct range *b = right;
  if (a->address != b->address)
    return (uintptr_t)a->address < (uintptr_t)b->address ? -1 : 1;
  return (a->size > b->size) - (a->size < b->size);
}

static struct range *find_range(struct ranges *ranges, const void *address, size_t size) {
  struct range key = {.address = address, .size = size};
  struct range **found = tfind(&key, &ranges->tree, compare_ranges);
  return found ? *found : NULL;
}

static struct range *make_range(struct ranges *ranges, const void *address, size_t size) {
  struct range *range = malloc(sizeof *range);
  if (!range)
    return NULL;
  *range = (struct range){.address = address, .size = size};
  if (tsearch(range, &ranges->tree, compare_ranges))
    return range;
  free(range);
  return NULL;
}

static void drop_pieces(struct ranges *ranges, struct range *range) {
  while (range->piece_count) {
    struct region *piece = range->pieces[--range->piece_count];
    index_remove(ranges->index, piece);
    region_drop(piece);
  }
  free((void *)range->pieces);
  range->pieces = NULL;
}

static void free_range(struct ranges *ranges, struct range *range) {
  tdelete(range, &ranges->tree, compare_ranges);
  drop_pieces(ranges, range);
  free(range);
}

static pslite_status out_of_memory(size_t size, struct error *error) {
  return FAIL(error, PSLITE_NO_MEMORY, "out of memory while registering %s", size_text(size).text);
}

/* Adds the range's next piece. A refusal is PSLITE_UNAVAILABLE, and is explained in `why`. */
static pslite_status pin_piece(struct ranges *ranges, struct range *range, const char *address,
                               size_t size, char *why, struct error *error) {
  struct registry *registry = ranges->budget->registry;
  struct region *piece = region_create(registry, address, size);
  if (!piece)
    return out_of_memory(range->size, error);
  range->pieces[range->piece_count++] = piece;
  piece->traits = REGION_WRITABLE;
  struct pin_result result = registry_pin(registry, piece, -1);
  if (result.number == EFAULT || result.number == EACCES) {
    piece->traits = 0; /* the memory may be read-only, which is enough for sending */
    result = registry_pin(registry, piece, -1);
  }
  if (!result.number)
    return index_add(ranges->index, piece, error);
  refusal_explain_pin(ranges->budget, &result, why, REFUSAL_CAPACITY);
  return PSLITE_UNAVAILABLE;
}

/* The part of the range that the devices may pin. It may be empty. */
static struct span pinnable_part(const struct registry *registry, const struct range *range) {
  struct span part = {.address = (char *)range->address, .size = range->size};
  DOMAIN_EACH (domain, registry)
    if (domain->registrar.takes_whole_pages) {
      size_t before = min_size(-(uintptr_t)part.address % pages_size(), part.size);
      part.address += before;
      part.size = round_down(part.size - before, pages_size());
    }
  return part;
}

/* Splits the range into pieces that every device accepts. The pieces meet at page boundaries, so
 * that the kernel charges no page twice. */
static pslite_status pin_pieces(struct ranges *ranges, struct range *range, char *why,
                                struct error *error) {
  struct budget *budget = ranges->budget;
  size_t page = pages_size();
  struct span part = pinnable_part(budget->registry, range);
  if (!part.size)
    return PSLITE_OK;
  size_t spanned = pages_spanned(part.address, part.size);
  const struct registrar *registrar = registry_smallest_registrar(budget->registry);
  size_t most = max_size(round_down(registrar->max_size, page), page);
  size_t count = (spanned - 1) / most + 1;
  if (!budget_allows(budget, spanned * budget->registry->domain_count)) {
    refusal_explain_budget(budget, registrar->call, spanned, 0, why, REFUSAL_CAPACITY);
    return PSLITE_UNAVAILABLE;
  }
  const struct domain *full = budget_find_full_domain(budget, count);
  if (full) {
    refusal_explain_regions(full, full->region_count, why, REFUSAL_CAPACITY);
    return PSLITE_UNAVAILABLE;
  }
  range->pieces = (struct region **)calloc(count, sizeof(struct region *));
  pslite_status status = range->pieces ? PSLITE_OK : out_of_memory(range->size, error);
  for (size_t done = 0; done < part.size && status == PSLITE_OK;) {
    const char *address = part.address + done;
    size_t size = min_size(part.size - done, most - (uintptr_t)address % page);
    status = pin_piece(ranges, range, address, size, why, error);
    done += size;
  }
  return status;
}

/* A range in a slab is pinned with its slab or not at all. A registration of its own would not
 * notice when the slab's pages are detached, and the device would then move the old pages. */
static bool is_in_slab(struct ranges *ranges, const struct range *range, unsigned traits) {
  struct region *region = index_find(ranges->index, range->address, traits);
  if (!region)
    return false;
  bool inside = region->owns_mapping &&
                range->size <= (size_t)(region->address + region->size - range->address);
  region_drop(region);
  return inside;
}

static pslite_status pin_range(struct ranges *ranges, struct range *range, struct error *error) {
  if (!ranges->budget->registry->domain_count ||
      (range->piece_count && region_has(range->pieces[0], REGION_PINNED)) ||
      is_in_slab(ranges, range, REGION_PINNED) || is_in_slab(ranges, range, REGION_SHARED))
    return PSLITE_OK;
  if (!pages_are_mapped(range->address, range->size))
    return FAIL(error, PSLITE_INVALID, "can't register %s at %p: not all of it is mapped",
                size_text(range->size).text, (const void *)range->address);
  drop_pieces(ranges, range); /* the domains that held these pieces were detached */
  char why[REFUSAL_CAPACITY];
  pslite_status status = pin_pieces(ranges, range, why, error);
  if (status != PSLITE_OK)
    drop_pieces(ranges, range);
  if (status != PSLITE_UNAVAILABLE)
    return status;
  log_step(ranges->log, PSLITE_STEP_STAGING,
           "a registered range of %s is not pinned. The job continues; RDMA copies it through the "
           "pool.\n  %s",
           size_text(range->size).text, why);
  return PSLITE_OK;
}

pslite_status ranges_add(struct ranges *ranges, const void *address, size_t size,
                         struct error *error) {
  if (!size)
    return PSLITE_OK;
  if (!address || size > PAGES_MAX_SIZE || (uintptr_t)address > UINTPTR_MAX - size)
    return FAIL(error, PSLITE_INVALID, "can't register %zu bytes at %p: that is no range of memory",
                size, address);
  struct range *range = find_range(ranges, address, size);
  if (!range)
    range = make_range(ranges, address, size);
  if (!range)
    return out_of_memory(size, error);
  pslite_status status = pin_range(ranges, range, error);
  if (status == PSLITE_OK)
    range->count++;
  else if (!range->count)
    free_range(ranges, range);
  return status;
}

pslite_status ranges_remove(struct ranges *ranges, const void *address, size_t size,
                            struct error *error) {
  if (!size)
    return PSLITE_OK;
  struct range *range = find_range(ranges, address, size);
  if (!range)
    return FAIL(error, PSLITE_INVALID,
                "can't deregister %zu bytes at %p: no range is registered with that address and "
                "size",
                size, address);
  if (--range->count == 0)
    free_range(ranges, range);
  return PSLITE_OK;
}

static void pin_visited(const void *entry, VISIT visit, void *ranges) {
  if (visit != postorder && visit != leaf)
    return;
  struct error ignored = {0};
  (void)pin_range(ranges, *(struct range *const *)entry, &ignored);
}

void ranges_pin_all(struct ranges *ranges) {
  twalk_r(ranges->tree, pin_visited, ranges);
}

void ranges_destroy(struct ranges *ranges) {
  while (ranges->tree)
    free_range(ranges, *(struct range **)ranges->tree);
}
