#include "memory/budget.h"

#include "memory/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define CHEAP_TRIAL (256 * MIB)
#define REGIONS_FOR_VAN 16

static size_t read_vm_pin(void) {
  static const char label[] = "VmPin:";
  FILE *status = fopen("/proc/self/status", "re");
  if (!status)
    return 0;
  size_t pinned = 0;
  char line[256];
  while (fgets(line, sizeof line, status))
    if (strncmp(line, label, strlen(label)) == 0)
      pinned = strtoull(line + strlen(label), NULL, 10) * KIB;
  fclose(status);
  return pinned;
}

static size_t limit_size(rlim_t limit) {
  return limit > PAGES_MAX_SIZE ? SIZE_MAX : (size_t)limit;
}

struct memlock budget_read_memlock(void) {
  struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return (struct memlock){limit_size(limit.rlim_cur), limit_size(limit.rlim_max), read_vm_pin()};
}

void budget_start(struct budget *budget) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != limit.rlim_max) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_MEMLOCK, &limit);
  }
  budget->binding = LIMIT_UNTRIED;
  budget->set_aside = 0;
}

struct memlock budget_memlock(const struct budget *budget) {
  struct memlock memlock = budget_read_memlock();
  memlock.pinned = max_size(memlock.pinned, budget->registry->pinned_bytes);
  return memlock;
}

/* Pins one page more than the limit. Where that binds, the kernel refuses before touching any. */
static enum binding try_limit(const struct registrar *registrar, size_t limit) {
  size_t size = round_down(limit, pages_size()) + pages_size();
  char *address = NULL;
  if (size > registrar->max_size || pages_map_private(size, &address) != 0)
    return LIMIT_BINDS;
  void *registration = NULL;
  int number = registrar->pin(registrar->context, address, size, REGION_PRIVATE, &registration);
  if (!number)
    registrar->unpin(registrar->context, registration);
  munmap(address, size);
  return number ? LIMIT_BINDS : LIMIT_LIFTED;
}

size_t budget_room(struct budget *budget, size_t wanted) {
  if (budget->binding == LIMIT_LIFTED)
    return SIZE_MAX;
  struct memlock memlock = budget_memlock(budget);
  if (memlock.soft == SIZE_MAX)
    return SIZE_MAX;
  size_t room = round_down(saturating_subtract(memlock.soft, memlock.pinned), pages_size());
  bool in_the_way = wanted && memlock.pinned + wanted > memlock.soft / 2;
  if (budget->binding == LIMIT_UNTRIED && budget->registry->attached &&
      (memlock.soft <= CHEAP_TRIAL || in_the_way))
    budget->binding = try_limit(&budget->registry->registrar, memlock.soft);
  return budget->binding == LIMIT_LIFTED ? SIZE_MAX : room;
}

size_t budget_available(struct budget *budget, size_t wanted) {
  size_t room = budget_room(budget, wanted);
  return room == SIZE_MAX ? room : saturating_subtract(room, budget->set_aside);
}

size_t budget_for_slabs(struct budget *budget, size_t wanted) {
  size_t room = budget_room(budget, wanted);
  if (room == SIZE_MAX)
    return room;
  size_t whole = saturating_subtract(room + budget->registry->pinned_slab_bytes, budget->set_aside);
  return round_down(whole / 4 * 3, pages_size());
}

bool budget_has_regions(const struct budget *budget, size_t count) {
  size_t most = budget->registry->registrar.max_count;
  size_t usable = most - min_size(most / 4, REGIONS_FOR_VAN);
  return count <= saturating_subtract(usable, budget->registry->pinned_regions);
}
