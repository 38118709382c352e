#include "embedding/allowance.h"

#include "base/clock.h"
#include "base/text.h"

#define MEASUREMENT_LIFETIME (100 * MILLISECOND)

/* After allocating this part of the free memory, a server measures again. That many servers can
 * therefore grow at once in one cgroup. */
#define MEASUREMENT_SHARE 32

void allowance_init(struct allowance *allowance, uint64_t limit, const char *proc) {
  *allowance = (struct allowance){.limit = limit ? limit : UINT64_MAX, .files.proc = proc};
  pthread_mutex_init(&allowance->lock, NULL);
}

void allowance_destroy(struct allowance *allowance) {
  pthread_mutex_destroy(&allowance->lock);
}

static uint64_t excess(uint64_t size, uint64_t over) {
  return size - min_size(size, over);
}

/* Returns what is free in the system beyond `kept` bytes. */
static uint64_t free_beyond(const struct allowance *allowance, uint64_t kept) {
  return excess(allowance->system.free, allowance->allocated + kept);
}

static void measure_if(struct allowance *allowance, bool is_needed) {
  int64_t now = clock_tick();
  if (!allowance->measured_at)
    memory_files_find(allowance->files.proc, &allowance->files);
  else if (!is_needed && now - allowance->measured_at < MEASUREMENT_LIFETIME)
    return;
  allowance->system = system_memory_measure(&allowance->files);
  allowance->measured_at = now;
  allowance->allocated = 0;
}

static pslite_status refuse_for_system(const struct allowance *allowance, uint64_t size,
                                       struct error *error) {
  const struct system_memory *system = &allowance->system;
  return FAIL(error, PSLITE_LIMIT,
              "%s more would pass the memory limit of %s%.*s, which is %s. %s of that is free, %s "
              "is promised to other calls, and tables leave %s for requests.\n  Delete rows, let "
              "them expire, add servers, or give the server more memory",
              size_text(size).text, system->cgroup_length ? "the cgroup " : "the host",
              (int)system->cgroup_length, allowance->files.cgroup, size_text(system->limit).text,
              size_text(system->free).text, size_text(allowance->promised).text,
              size_text(system->margin).text);
}

static pslite_status check_promise(struct allowance *allowance, uint64_t size, bool has_pages,
                                   struct error *error) {
  if (size > excess(allowance->limit, allowance->used + allowance->promised))
    return FAIL(error, PSLITE_LIMIT,
                "%s more would pass the memory limit PSLITE_TABLE_MEMORY, which is %s. "
                "Tables and published tensors hold %s, and %s is promised to other calls.\n  "
                "Delete rows, let them expire, add "
                "servers, or raise the limit",
                size_text(size).text, size_text(allowance->limit).text,
                size_text(allowance->used).text, size_text(allowance->promised).text);
  if (has_pages)
    return PSLITE_OK;
  measure_if(allowance,
             size > free_beyond(allowance, allowance->system.margin + allowance->promised) /
                        MEASUREMENT_SHARE);
  return size <= free_beyond(allowance, allowance->system.margin + allowance->promised)
             ? PSLITE_OK
             : refuse_for_system(allowance, size, error);
}

pslite_status allowance_promise(struct allowance *allowance, uint64_t size, struct error *error) {
  if (!size)
    return PSLITE_OK;
  pthread_mutex_lock(&allowance->lock);
  pslite_status status = check_promise(allowance, size, false, error);
  allowance->promised += status == PSLITE_OK ? size : 0;
  pthread_mutex_unlock(&allowance->lock);
  return status;
}

pslite_status allowance_take(struct allowance *allowance, uint64_t size, bool has_pages,
                             struct error *error) {
  pthread_mutex_lock(&allowance->lock);
  pslite_status status = check_promise(allowance, size, has_pages, error);
  if (status == PSLITE_OK) {
    allowance->used += size;
    allowance->allocated += has_pages ? 0 : size;
  }
  pthread_mutex_unlock(&allowance->lock);
  return status;
}

/* All promises together stay within a quarter of the room. */
uint64_t allowance_offer(struct allowance *allowance, uint64_t count, uint64_t size) {
  pthread_mutex_lock(&allowance->lock);
  measure_if(allowance, false);
  uint64_t room = min_size(excess(allowance->limit, allowance->used),
                           free_beyond(allowance, allowance->system.margin));
  count = min_size(count, excess(room / 4, allowance->promised) / size);
  allowance->promised += count * size;
  pthread_mutex_unlock(&allowance->lock);
  return count;
}

void allowance_settle(struct allowance *allowance, uint64_t promised, int64_t used) {
  if (!promised && !used)
    return;
  pthread_mutex_lock(&allowance->lock);
  allowance->promised -= promised;
  allowance->used += (uint64_t)used;
  pthread_mutex_unlock(&allowance->lock);
}

pslite_status allowance_allocate(struct allowance *allowance, uint64_t size, struct error *error) {
  pthread_mutex_lock(&allowance->lock);
  measure_if(allowance,
             allowance->allocated + size >
                 free_beyond(allowance, allowance->system.margin / 2) / MEASUREMENT_SHARE);
  pslite_status status = size <= free_beyond(allowance, allowance->system.margin / 2)
                             ? PSLITE_OK
                             : refuse_for_system(allowance, size, error);
  allowance->allocated += status == PSLITE_OK ? size : 0;
  pthread_mutex_unlock(&allowance->lock);
  return status;
}
