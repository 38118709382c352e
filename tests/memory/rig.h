/* A node's memory under test. Its devices are mock registrars that charge pages as the kernel does,
 * and a test can set its RLIMIT_MEMLOCK without privilege. */
#ifndef PSLITE_TESTS_MEMORY_RIG_H
#define PSLITE_TESTS_MEMORY_RIG_H

#include "memory/memory.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define UNLIMITED SIZE_MAX

struct device {
  struct rig *rig;
  char call[32];
  bool attached;
  unsigned domain;
  size_t limit; /* what the kernel grants to all devices together, whatever RLIMIT_MEMLOCK says */
  size_t max_size;
  size_t max_count;
  int refusal;         /* if not 0, the errno of every call */
  size_t failing_call; /* if not 0, the call with this number fails with EIO */
  bool lacks_dmabuf;
  bool hides_from_children; /* marks pages MADV_DONTFORK, as libibverbs does after ibv_fork_init */
  const char *read_only;    /* a page that can't be pinned for writing */
  uint64_t dmabuf_offset;   /* in the latest registration of a dma-buf */
  size_t charged;
  size_t count;
  size_t calls;
  size_t misuses; /* empty ranges, and registrations ended late or by another device */
};

struct rig {
  struct settings settings;
  struct log *log;
  struct memory *memory;
  pthread_mutex_t lock; /* of the devices and of `charged` */
  size_t charged;
  struct device device, second, third;
  atomic_uint warnings;
};

/* The wrapped system and allocator calls. */
struct faults {
  bool real_memlock;
  size_t memlock;
  const char *process_status; /* in place of /proc/self/status */
  int memfd_error;
  int fallocate_error;
  unsigned interruptions; /* of the next calls of fallocate */
  atomic_size_t calls;    /* that a steady state must not make */
};
extern struct faults faults;

/* Every test ends by checking that nothing stays pinned, open or mapped. */
int rig_set_up(void **state);
int rig_tear_down(void **state);
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

/* Makes the memory anew, after a change of settings. */
void rig_restart(struct rig *rig);

/* Sets RLIMIT_MEMLOCK and the device's limit to `limit`, and attaches the device. */
void rig_attach(struct rig *rig, size_t limit);

/* Attaches a further device, under the first one's limit. */
pslite_status rig_attach_device(struct device *device, struct error *error);
void rig_detach_device(struct device *device);

/* Detaches every device. */
void rig_detach(struct rig *rig);

/* Whether the region's registration in the device's domain is that device's, and covers it. */
bool rig_is_registered(const struct device *device, const struct region *region);

char *rig_alloc(struct rig *rig, size_t size);
pslite_stats rig_stats(struct rig *rig);
void rig_idle(struct rig *rig);

/* Whether one region with `traits` holds the whole range. */
bool rig_reaches(struct rig *rig, const void *address, size_t size, unsigned traits);

/* The message of a step, or "". */
const char *rig_step(struct rig *rig, pslite_step step);

/* The mappings of memfds, and the open descriptors, in this process. */
size_t count_slab_mappings(void);
size_t count_descriptors(void);

/* What the file has pages for. */
size_t committed_size(int fd);

uint64_t next_random(uint64_t *state);

void assert_mentions(const char *text, const char *part);
void assert_omits(const char *text, const char *part);

#endif
