/* The pool with no device: sharing, growing, shrinking, and running out. */
#include "memory/pages.h"
#include "memory/rig.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/mempolicy.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static void an_allocation_can_be_mapped_from_its_sealed_file(void **state) {
  struct rig *rig = *state;
  assert_int_equal(count_slab_mappings(), 0);
  rig_alloc(rig, 1);
  char *address = rig_alloc(rig, 100);
  assert_int_equal((uintptr_t)address % pages_size(), 0);
  memcpy(address, "gradient", 9);

  struct region *slab = memory_find(rig->memory, address + 50, REGION_SHARED | REGION_WRITABLE);
  assert_non_null(slab);
  assert_int_equal(lseek(slab->fd, 0, SEEK_END), slab->size);
  assert_int_equal(ftruncate(slab->fd, 0), -1);
  assert_true(fcntl(slab->fd, F_GETFD) & FD_CLOEXEC);
  assert_true(committed_size(slab->fd) <= 2 * MIB);
  char *view = mmap(NULL, slab->size, PROT_READ, MAP_SHARED, slab->fd, 0);
  assert_string_equal(view + (address - slab->address), "gradient");
  munmap(view, slab->size);
  assert_null(memory_find(rig->memory, slab->address + slab->size, 0));
  assert_null(memory_find(rig->memory, address, REGION_PINNED));
  region_drop(slab);
  assert_int_equal(rig->warnings, 0);
}

static void thousands_of_allocations_share_a_few_slabs(void **state) {
  enum { COUNT = 20000 };
  struct rig *rig = *state;
  size_t descriptors = count_descriptors();
  size_t **blocks = (size_t **)calloc(COUNT, sizeof *blocks);
  for (size_t i = 0; i < COUNT; i++) {
    blocks[i] = (void *)rig_alloc(rig, 8 + i % 5000);
    *blocks[i] = i;
  }
  assert_in_range(count_slab_mappings(), 2, 6);
  assert_in_range(count_descriptors() - descriptors, 2, 6);
  for (size_t i = 0; i < COUNT; i++) {
    size_t scattered = i * 7919 % COUNT;
    assert_int_equal(*blocks[scattered], scattered);
    assert_int_equal(memory_free(rig->memory, blocks[scattered], &thread_error), PSLITE_OK);
  }
  free((void *)blocks);
}

static void freeing_what_is_not_allocated_is_invalid(void **state) {
  struct rig *rig = *state;
  assert_int_equal(memory_free(rig->memory, NULL, &thread_error), PSLITE_OK);
  assert_int_equal(memory_free(rig->memory, rig, &thread_error), PSLITE_INVALID);
  char *address = rig_alloc(rig, MIB);
  char *empty = rig_alloc(rig, 0);
  struct buffer buffer;
  assert_true(memory_try_pool_buffer(rig->memory, 1, REGION_SHARED, &buffer));
  assert_int_equal(memory_free(rig->memory, buffer.address, &thread_error), PSLITE_INVALID);
  assert_int_equal(memory_free(rig->memory, address + pages_size(), &thread_error), PSLITE_INVALID);
  assert_int_equal(memory_free(rig->memory, empty, &thread_error), PSLITE_OK);
  assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_OK);
  assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_INVALID);
  assert_mentions(pslite_last_error(), "freed already");
  assert_int_equal(memory_alloc(rig->memory, 1, NULL, &thread_error), PSLITE_INVALID);
}

static void running_out_of_memory_is_an_error(void **state) {
  struct rig *rig = *state;
  void *address = rig;
  assert_int_equal(memory_alloc(rig->memory, SIZE_MAX, &address, &thread_error), PSLITE_NO_MEMORY);
  assert_null(address);
  assert_int_equal(memory_alloc(rig->memory, 2 * pages_on_host(), &address, &thread_error),
                   PSLITE_NO_MEMORY);
  faults.fallocate_error = ENOSPC;
  assert_int_equal(memory_alloc(rig->memory, MIB, &address, &thread_error), PSLITE_NO_MEMORY);
  rig_attach(rig, UNLIMITED);
  assert_int_equal(memory_alloc(rig->memory, MIB, &address, &thread_error), PSLITE_NO_MEMORY);
  assert_mentions(pslite_last_error(), "can't allocate 1 MiB");
  assert_int_equal(count_slab_mappings(), 0);
  faults.fallocate_error = 0;
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, REGION_SHARED | REGION_PINNED));
}

static void without_memfd_allocations_are_private(void **state) {
  struct rig *rig = *state;
  faults.memfd_error = ENOSYS;
  char *address = rig_alloc(rig, MIB);
  memset(address, 1, MIB);
  assert_false(rig_reaches(rig, address, MIB, REGION_SHARED));
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "memfd_create");
  struct buffer buffer;
  assert_false(memory_try_pool_buffer(rig->memory, 1, REGION_SHARED, &buffer));
  struct region *slab = NULL;
  assert_int_equal(memory_make_slab(rig->memory, MIB, REGION_SHARED, &slab, &thread_error),
                   PSLITE_SYSTEM);
  rig_attach(rig, UNLIMITED);
  assert_true(rig_reaches(rig, rig_alloc(rig, MIB), MIB, REGION_PINNED));
}

static void a_file_size_limit_raises_no_signal(void **state) {
  struct rig *rig = *state;
  struct rlimit before;
  assert_int_equal(getrlimit(RLIMIT_FSIZE, &before), 0);
  assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MIB, before.rlim_max}), 0);
  void *address = NULL;
  pslite_status status = memory_alloc(rig->memory, 2 * MIB, &address, &thread_error);
  assert_int_equal(setrlimit(RLIMIT_FSIZE, &before), 0);
  assert_int_equal(status, PSLITE_OK);
  assert_mentions(rig_step(rig, PSLITE_STEP_STAGING), "RLIMIT_FSIZE");
}

/* Allocates, and returns the slab's file as a peer would hold it. */
static int lend_to_peer(struct rig *rig, size_t size, char **address, uint64_t *id) {
  *address = rig_alloc(rig, size);
  struct region *slab = memory_find(rig->memory, *address, REGION_SHARED);
  int fd = dup(slab->fd);
  *id = slab->id;
  region_drop(slab);
  assert_true(committed_size(fd) >= size);
  return fd;
}

static void big_empty_slabs_give_their_pages_back(void **state) {
  struct rig *rig = *state;
  for (int pinned = 0; pinned < 2; pinned++) {
    char *address = NULL;
    uint64_t id = 0;
    int fd = lend_to_peer(rig, 80 * MIB, &address, &id);
    assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_OK);
    assert_int_equal(committed_size(fd), 0);
    assert_false(memory_has_region(rig->memory, id));
    close(fd);

    fd = lend_to_peer(rig, 16 * MIB, &address, &id);
    rig_idle(rig);
    assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_OK);
    memory_trim(rig->memory);
    assert_true(memory_has_region(rig->memory, id));
    rig_idle(rig);
    assert_int_equal(committed_size(fd), 0);
    assert_int_equal(rig_stats(rig).pinned_bytes, 0);
    assert_null(memory_find(rig->memory, address, 0));
    close(fd);
    if (!pinned)
      rig_attach(rig, UNLIMITED);
  }
}

static void a_peer_keeps_its_bytes_when_the_node_ends(void **state) {
  struct rig *rig = *state;
  char *address = NULL;
  uint64_t id = 0;
  int fd = lend_to_peer(rig, MIB, &address, &id);
  address[0] = 7;
  rig_restart(rig);
  char seen = 0;
  assert_int_equal(pread(fd, &seen, 1, 0), 1);
  assert_int_equal(seen, 7);
  close(fd);
}

static void a_quarantined_slab_is_neither_reused_nor_released(void **state) {
  struct rig *rig = *state;
  char *address = rig_alloc(rig, 80 * MIB);
  address[0] = 7;
  struct region *slab = memory_find(rig->memory, address, 0);
  region_quarantine(slab);
  assert_int_equal(memory_free(rig->memory, address, &thread_error), PSLITE_OK);
  rig_idle(rig);
  char *other = rig_alloc(rig, MIB);
  other[0] = 8;
  assert_int_equal(address[0], 7);
  region_end_quarantine(slab);
  region_drop(slab);
  assert_ptr_equal(rig_alloc(rig, MIB), address);
}

static void the_pool_size_caps_the_library_but_not_the_caller(void **state) {
  struct rig *rig = *state;
  rig->settings.pool_size = MIB;
  rig_restart(rig);
  struct region *transit = NULL;
  assert_int_equal(memory_make_slab(rig->memory, MIB / 2, REGION_SHARED, &transit, &thread_error),
                   PSLITE_OK);
  assert_null(memory_find(rig->memory, transit->address, 0));
  assert_true(rig_reaches(rig, rig_alloc(rig, 4 * MIB), 4 * MIB, REGION_SHARED));
  struct buffer first;
  struct buffer second;
  assert_false(memory_try_pool_buffer(rig->memory, SIZE_MAX, REGION_SHARED, &first));
  assert_false(memory_try_pool_buffer(rig->memory, 1, REGION_PINNED, &first));
  assert_true(memory_try_pool_buffer(rig->memory, MIB / 2, REGION_SHARED, &first));
  assert_false(memory_try_pool_buffer(rig->memory, 1, REGION_SHARED, &second));
  assert_int_equal(rig_stats(rig).held_bytes, MIB / 2);
  region_drop(transit);
  assert_true(memory_try_pool_buffer(rig->memory, MIB / 2, REGION_SHARED, &second));

  char *given = first.address;
  assert_int_equal(memory_give_buffer(rig->memory, &first, &thread_error), PSLITE_OK);
  assert_null(first.address);
  memory_put_buffer(rig->memory, &second);
  assert_int_equal(rig_stats(rig).held_bytes, 0);
  assert_int_equal(memory_free(rig->memory, given, &thread_error), PSLITE_OK);
  assert_true(memory_try_pool_buffer(rig->memory, MIB, REGION_SHARED, &first));
  assert_ptr_equal(first.address, given);
}

static void slabs_prefer_the_numa_node_of_the_device(void **state) {
  struct rig *rig = *state;
  rig_attach(rig, UNLIMITED);
  int policy = MPOL_DEFAULT;
  if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, rig_alloc(rig, 1), MPOL_F_ADDR) != 0)
    skip(); /* a kernel without NUMA, or a container that hides it */
  assert_int_equal(policy, MPOL_PREFERRED);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      RIG_TEST(an_allocation_can_be_mapped_from_its_sealed_file),
      RIG_TEST(thousands_of_allocations_share_a_few_slabs),
      RIG_TEST(freeing_what_is_not_allocated_is_invalid),
      RIG_TEST(running_out_of_memory_is_an_error),
      RIG_TEST(without_memfd_allocations_are_private),
      RIG_TEST(a_file_size_limit_raises_no_signal),
      RIG_TEST(big_empty_slabs_give_their_pages_back),
      RIG_TEST(a_peer_keeps_its_bytes_when_the_node_ends),
      RIG_TEST(a_quarantined_slab_is_neither_reused_nor_released),
      RIG_TEST(the_pool_size_caps_the_library_but_not_the_caller),
      RIG_TEST(slabs_prefer_the_numa_node_of_the_device),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
