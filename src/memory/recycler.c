#include "memory/recycler.h"

#include "base/text.h"
#include "memory/pages.h"

#include <stdlib.h>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(address, size) ((void)(address), (void)(size))
#endif

/* This record lies at the start of each buffer that is not in use. */
struct spare_buffer {
  struct free_entry entry;
  size_t capacity;
  unsigned tick; /* the recycler's tick when the buffer came back */
};

struct size_class {
  size_t number;
  size_t capacity;
};

/* The first classes hold one to four cache lines. After those, each doubling of the size has four
 * classes, so that at most a fifth of a buffer is wasted. */
static struct size_class class_of(size_t size) {
  size_t last_line = (max_size(size, 1) - 1) / CACHE_LINE;
  size_t shift = last_line < 4 ? 0 : (size_t)(61 - __builtin_clzll(last_line));
  size_t steps = last_line >> shift;
  return (struct size_class){4 * shift + steps, ((steps + 1) << shift) * CACHE_LINE};
}

static char *allocate(size_t capacity) {
  if (capacity < HUGE_PAGE)
    return aligned_alloc(capacity % pages_size() ? CACHE_LINE : pages_size(), capacity);
  char *address = NULL;
  return pages_map_private(capacity, &address) == 0 ? address : NULL;
}

static struct spare_buffer *spare_at(struct free_entry *entry) {
  return CONTAINER_OF(entry, struct spare_buffer, entry);
}

static void free_spare(struct spare_buffer *spare) {
  ASAN_UNPOISON_MEMORY_REGION(spare, spare->capacity);
  if (spare->capacity < HUGE_PAGE)
    free(spare);
  else
    munmap(spare, spare->capacity);
}

/* Moves a class's buffers that came back at least `age` trims ago to `old`. The others keep their
 * order. */
static void take_older(struct recycler *recycler, struct free_list *list, unsigned age,
                       struct free_list *old) {
  /* The last buffer is the oldest one. */
  if (!list->count || recycler->tick - spare_at(list->last)->tick < age)
    return;
  struct free_list kept = {0};
  for (struct free_entry *entry; (entry = free_list_take(list));) {
    bool is_old = recycler->tick - spare_at(entry)->tick >= age;
    recycler->spare -= is_old ? spare_at(entry)->capacity : 0;
    free_list_put_last(is_old ? old : &kept, entry);
  }
  *list = kept;
}

static void free_older(struct recycler *recycler, unsigned age) {
  struct free_list old = {0};
  pthread_mutex_lock(&recycler->lock);
  for (size_t i = 0; i < RECYCLER_CLASSES && recycler->spare; i++)
    take_older(recycler, &recycler->classes[i], age, &old);
  pthread_mutex_unlock(&recycler->lock);
  for (struct free_entry *entry; (entry = free_list_take(&old));)
    free_spare(spare_at(entry));
}

void recycler_init(struct recycler *recycler, size_t limit) {
  /* The lock is held for a few instructions, so a short spin saves the system call. */
  *recycler = (struct recycler){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                .limit = limit && limit < PAGES_MAX_SIZE ? limit : PAGES_MAX_SIZE};
}

void recycler_destroy(struct recycler *recycler) {
  free_older(recycler, 0);
  pthread_mutex_destroy(&recycler->lock);
}

/* Allocates a new buffer. `crowded` means that the spare buffers must be freed first, to keep all
 * buffers within the limit. */
static pslite_status get_fresh(struct recycler *recycler, size_t capacity, bool crowded,
                               struct buffer *buffer, struct error *error) {
  char *address = crowded ? NULL : allocate(capacity);
  if (!address) {
    free_older(recycler, 0);
    address = allocate(capacity);
  }
  if (!address) {
    recycler_disown(recycler, &(struct buffer){.capacity = capacity});
    return FAIL(error, PSLITE_NO_MEMORY, "out of memory for a buffer of %s, with %s held already",
                size_text(capacity).text, size_text(recycler_held(recycler)).text);
  }
  *buffer = (struct buffer){.address = address, .capacity = capacity};
  return PSLITE_OK;
}

pslite_status recycler_get(struct recycler *recycler, size_t size, struct buffer *buffer,
                           struct error *error) {
  *buffer = (struct buffer){0};
  pthread_mutex_lock(&recycler->lock);
  size_t held = recycler->held;
  if (UNLIKELY(size > recycler->limit || held > recycler->limit - size)) {
    pthread_mutex_unlock(&recycler->lock);
    return FAIL(error, PSLITE_LIMIT,
                "a buffer of %s, with %s held already, would pass PSLITE_HOLD_LIMIT (%s); raise "
                "it, or hold fewer values at once",
                size_text(size).text, size_text(held).text, size_text(recycler->limit).text);
  }
  struct size_class size_class = class_of(size);
  struct free_entry *entry = free_list_take(&recycler->classes[size_class.number]);
  recycler->held += size_class.capacity;
  if (LIKELY(entry))
    recycler->spare -= size_class.capacity;
  bool crowded = recycler->held + recycler->spare > recycler->limit;
  pthread_mutex_unlock(&recycler->lock);
  if (UNLIKELY(!entry))
    return get_fresh(recycler, size_class.capacity, crowded, buffer, error);
  struct spare_buffer *spare = spare_at(entry);
  ASAN_UNPOISON_MEMORY_REGION(spare, size_class.capacity);
  *buffer = (struct buffer){.address = (char *)spare, .capacity = size_class.capacity};
  return PSLITE_OK;
}

void recycler_disown(struct recycler *recycler, const struct buffer *buffer) {
  pthread_mutex_lock(&recycler->lock);
  recycler->held -= buffer->capacity;
  pthread_mutex_unlock(&recycler->lock);
}

void recycler_put(struct recycler *recycler, const struct buffer *buffer, bool held) {
  struct spare_buffer *spare = (void *)buffer->address;
  struct free_list *list = &recycler->classes[class_of(buffer->capacity).number];
  ASAN_POISON_MEMORY_REGION(spare + 1, buffer->capacity - sizeof *spare);
  spare->capacity = buffer->capacity;
  pthread_mutex_lock(&recycler->lock);
  spare->tick = recycler->tick;
  free_list_put(list, &spare->entry);
  recycler->spare += buffer->capacity;
  recycler->held -= held ? buffer->capacity : 0;
  pthread_mutex_unlock(&recycler->lock);
}

void recycler_trim(struct recycler *recycler) {
  pthread_mutex_lock(&recycler->lock);
  recycler->tick++;
  pthread_mutex_unlock(&recycler->lock);
  free_older(recycler, IDLE_TRIMS);
}

size_t recycler_held(struct recycler *recycler) {
  pthread_mutex_lock(&recycler->lock);
  size_t held = recycler->held;
  pthread_mutex_unlock(&recycler->lock);
  return held;
}
