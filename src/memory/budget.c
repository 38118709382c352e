#include "memory/budget.h"

#include "memory/pages.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* A limit up to this size is cheap enough to be tried at once. */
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
  budget->enforcement = LIMIT_UNTRIED;
}

struct memlock budget_memlock(const struct budget *budget) {
  struct memlock memlock = budget_read_memlock();
  memlock.pinned = max_size(memlock.pinned, budget->registry->pinned_bytes);
  return memlock;
}

/* Pins one page more than the limit. A kernel that enforces the limit refuses before it touches any
 * page. */
static enum enforcement try_limit(const struct registrar *registrar, size_t limit) {
  size_t size = round_down(limit, pages_size()) + pages_size();
  char *address = NULL;
  if (size > registrar->max_size || pages_map_private(size, &address) != 0)
    return LIMIT_ENFORCED;
  void *registration = NULL;
  int number = registrar->pin(registrar->context, address, size, REGION_PRIVATE, &registration);
  if (!number)
    registrar->unpin(registrar->context, registration);
  munmap(address, size);
  return number ? LIMIT_ENFORCED : LIMIT_LIFTED;
}

size_t budget_set_aside(const struct budget *budget) {
  size_t total = 0;
  DOMAIN_EACH (domain, budget->registry)
    total += domain->set_aside;
  return total;
}

size_t budget_room(struct budget *budget, size_t charge) {
  if (budget->enforcement == LIMIT_LIFTED)
    return SIZE_MAX;
  struct memlock memlock = budget_memlock(budget);
  if (memlock.soft == SIZE_MAX)
    return SIZE_MAX;
  size_t room = round_down(saturating_subtract(memlock.soft, memlock.pinned), pages_size());
  bool nears_limit = charge && memlock.pinned + charge > memlock.soft / 2;
  const struct domain *domain = registry_next_domain(budget->registry, NULL);
  if (budget->enforcement == LIMIT_UNTRIED && domain &&
      (memlock.soft <= CHEAP_TRIAL || nears_limit))
    budget->enforcement = try_limit(&domain->registrar, memlock.soft);
  return budget->enforcement == LIMIT_LIFTED ? SIZE_MAX : room;
}

bool budget_allows(struct budget *budget, size_t charge) {
  size_t room = budget_room(budget, charge);
  return room == SIZE_MAX || charge <= saturating_subtract(room, budget_set_aside(budget));
}

/* A private slab is charged once, and every other slab once for each domain. */
size_t budget_for_slabs(struct budget *budget, size_t wanted) {
  const struct registry *registry = budget->registry;
  size_t domains = max_size(registry->domain_count, 1);
  size_t room = budget_room(budget, wanted * domains);
  if (room == SIZE_MAX)
    return room;
  size_t private_size = registry->private_bytes;
  size_t charged =
      private_size + saturating_subtract(registry->pinned_slab_bytes, private_size) * domains;
  size_t allowed = saturating_subtract(room + charged, budget_set_aside(budget)) / 4 * 3;
  size_t size =
      min_size(allowed, private_size) + saturating_subtract(allowed, private_size) / domains;
  return round_down(size, pages_size());
}

bool budget_has_regions(const struct domain *domain, size_t count) {
  size_t most = domain->registrar.max_count;
  size_t usable = most - min_size(most / 4, REGIONS_FOR_VAN);
  return count <= saturating_subtract(usable, domain->region_count);
}

const struct domain *budget_find_full_domain(const struct budget *budget, size_t count) {
  DOMAIN_EACH (domain, budget->registry)
    if (!budget_has_regions(domain, count))
      return domain;
  return NULL;
}
