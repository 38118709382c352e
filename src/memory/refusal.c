#include "memory/refusal.h"

#include "base/file.h"
#include "memory/pages.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

/* The count of mappings is inexact: a registration can split two mappings, and other threads map
 * and unmap memory during the count. */
#define MAPPINGS_SLACK 16

static size_t count_mappings(void) {
  FILE *maps = fopen("/proc/self/maps", "re");
  if (!maps)
    return 0;
  size_t count = 0;
  for (int character; (character = fgetc(maps)) != EOF;)
    count += character == '\n';
  fclose(maps);
  return count;
}

static size_t read_max_mappings(void) {
  struct short_text line = file_first_line("/proc/sys/vm/max_map_count");
  return line.text[0] ? strtoull(line.text, NULL, 10) : SIZE_MAX;
}

struct refusal refusal_gather(const struct budget *budget, const struct domain *domain,
                              const char *call, size_t size, int number) {
  return (struct refusal){.call = call,
                          .size = size,
                          .number = number,
                          .memlock = budget_memlock(budget),
                          .lifted = budget->enforcement == LIMIT_LIFTED,
                          .mappings = count_mappings(),
                          .max_mappings = read_max_mappings(),
                          .regions = domain->region_count,
                          .max_regions = domain->registrar.max_count,
                          .max_region_size = domain->registrar.max_size,
                          .environment = launch_environment_detect("")};
}

static struct short_text limit_text(size_t limit) {
  return limit == SIZE_MAX ? (struct short_text){"unlimited"} : size_text(limit);
}

static void append_limit(const struct memlock *memlock, char *text, size_t capacity) {
  text_append(text, capacity, "RLIMIT_MEMLOCK is %s", limit_text(memlock->soft).text);
  if (memlock->soft == memlock->hard)
    text_append(text, capacity, " (soft and hard)");
  else
    text_append(text, capacity, " (soft) and %s (hard)", limit_text(memlock->hard).text);
  text_append(text, capacity, ", with %s pinned already (VmPin)", size_text(memlock->pinned).text);
}

static void append_domain_count(unsigned count, char *text, size_t capacity) {
  if (count > 1)
    text_append(text, capacity, "; the limit counts the same memory once for each of %u devices",
                count);
}

void refusal_describe_limit(const struct memlock *memlock, char *text, size_t capacity) {
  if (!capacity)
    return;
  text[0] = '\0';
  append_limit(memlock, text, capacity);
}

const char *memory_limit_fix(void) {
  return launch_environment_memlock_fix(launch_environment_detect(""));
}

/* The kernel refuses with EPERM if the limit is 0, and with ENOMEM if any other limit is passed. */
static bool limit_can_be_cause(const struct refusal *refusal) {
  const struct memlock *memlock = &refusal->memlock;
  if (refusal->lifted || memlock->soft == SIZE_MAX)
    return false;
  if (refusal->number == EPERM)
    return memlock->soft == 0;
  size_t room = round_down(saturating_subtract(memlock->soft, memlock->pinned), pages_size());
  return refusal->number == ENOMEM &&
         (!room || refusal->size > room || refusal->margin > room - refusal->size);
}

static const char *cause_by_errno(int number) {
  switch (number) {
  case EFAULT:
  case EACCES:
    return "the device can't reach this memory. Use ordinary mapped memory (not a file's, or "
           "another device's), or allocate it with pslite_alloc";
  case ENOMEM:
    return "the host or the device is short of memory. Check free memory, the cgroup's memory.max "
           "and dmesg";
  case EAGAIN:
    return "the kernel is short of some resource. Check the cgroup's rdma.max, vm.max_map_count "
           "and dmesg";
  case EBUSY:
    return "the memory is in use, as when a peer on this host was still reading the values of a "
           "cancelled request. Free that buffer, and allocate another";
  case EPERM:
    return "the call is not permitted. Check the seccomp profile and the access to /dev/infiniband";
  default:
    return "the device or its driver refused. Check dmesg and ibv_devinfo -v";
  }
}

static void append_region_cause(size_t regions, size_t most, char *text, size_t capacity) {
  text_append(text, capacity,
              "the device allows %zu regions (max_mr), and this node has %zu. Register fewer and "
              "larger ranges",
              most, regions);
}

static void append_other_cause(const struct refusal *refusal, char *text, size_t capacity) {
  bool shortage = refusal->number == ENOMEM || refusal->number == EAGAIN;
  bool unreachable = refusal->number == EFAULT || refusal->number == EACCES;
  if (!unreachable && refusal->size > refusal->max_region_size)
    text_append(text, capacity,
                "the device allows %s in one region (max_mr_size). Use smaller buffers",
                size_text(refusal->max_region_size).text);
  else if (!unreachable && refusal->regions >= refusal->max_regions)
    append_region_cause(refusal->regions, refusal->max_regions, text, capacity);
  else if (shortage && refusal->mappings + MAPPINGS_SLACK >= refusal->max_mappings)
    text_append(text, capacity,
                "the process has %zu mappings, and vm.max_map_count is %zu. To raise it: sysctl -w "
                "vm.max_map_count=%zu",
                refusal->mappings, refusal->max_mappings, refusal->max_mappings * 4);
  else
    text_append(text, capacity, "%s", cause_by_errno(refusal->number));
}

void refusal_explain(const struct refusal *refusal, char *text, size_t capacity) {
  if (!capacity)
    return;
  snprintf(text, capacity, "%s failed for %s: %s.\n  ", refusal->call,
           size_text(refusal->size).text, errno_text(refusal->number).text);
  append_limit(&refusal->memlock, text, capacity);
  if (limit_can_be_cause(refusal)) {
    append_domain_count(refusal->domain_count, text, capacity);
    text_append(text, capacity, ".\n  %s", launch_environment_memlock_fix(refusal->environment));
    return;
  }
  text_append(text, capacity, ".\n  The limit is not the cause: ");
  append_other_cause(refusal, text, capacity);
  text_append(text, capacity, ".");
}

void refusal_explain_pin(const struct budget *budget, const struct pin_result *result, char *text,
                         size_t capacity) {
  struct refusal refusal =
      refusal_gather(budget, result->domain, result->call, result->size, result->number);
  refusal.margin = result->undone;
  refusal.domain_count = budget->registry->domain_count + !result->domain->is_attached;
  refusal_explain(&refusal, text, capacity);
}

void refusal_explain_budget(const struct budget *budget, const char *call, size_t size,
                            size_t pool_share, char *text, size_t capacity) {
  struct memlock memlock = budget_memlock(budget);
  size_t set_aside = budget_set_aside(budget);
  snprintf(text, capacity, "%s has no room for %s: ", call, size_text(size).text);
  append_limit(&memlock, text, capacity);
  if (set_aside)
    text_append(text, capacity, " and %s kept for queues", size_text(set_aside).text);
  if (pool_share)
    text_append(text, capacity, "; the pool may take %s", size_text(pool_share).text);
  append_domain_count(budget->registry->domain_count, text, capacity);
  text_append(text, capacity, ".\n  %s", memory_limit_fix());
}

void refusal_explain_regions(const struct domain *domain, size_t regions, char *text,
                             size_t capacity) {
  snprintf(text, capacity, "%s has too few regions left: ", domain->registrar.call);
  append_region_cause(regions, domain->registrar.max_count, text, capacity);
  text_append(text, capacity, ".");
}
