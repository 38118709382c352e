/* Which adapter is nearest a GPU, in a made-up sysfs. */
#include "van/verbs/nearness.h"

#include <ftw.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#define GPU "0000:05:00.0"

static char root[] = "/tmp/pslite-sysfs-XXXXXX";

static void make_parents(char *path) {
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    mkdir(path, 0700);
    *slash = '/';
  }
}

static void add_device(const char *link_name, const char *folder, int node) {
  char link[PATH_MAX], path[PATH_MAX];
  snprintf(link, sizeof link, "%s/%s", root, link_name);
  snprintf(path, sizeof path, "%s/devices/%s/numa_node", root, folder);
  make_parents(link);
  make_parents(path);
  FILE *file = fopen(path, "we");
  assert_non_null(file);
  fprintf(file, "%d\n", node);
  fclose(file);
  *strrchr(path, '/') = '\0';
  assert_int_equal(symlink(path, link), 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
  (void)status;
  (void)type;
  (void)walk;
  return remove(path);
}

static void a_shared_switch_beats_a_shared_root_and_a_shared_node(void **state) {
  (void)state;
  assert_non_null(mkdtemp(root));
  add_device("bus/pci/devices/" GPU, "pci0000:00/00:01.0/01:00.0/02:01.0/" GPU, 0);
  add_device("class/infiniband/switch/device", "pci0000:00/00:01.0/01:00.0/02:02.0/06:00.0", 0);
  add_device("class/infiniband/root/device", "pci0000:00/00:02.0/07:00.0", 0);
  add_device("class/infiniband/node/device", "pci0000:40/40:01.0/41:00.0", 0);
  add_device("class/infiniband/far/device", "pci0000:80/80:01.0/81:00.0", 1);
  const char *order[] = {"switch", "root", "node", "far", "unknown"};
  for (size_t i = 0; i < 4; i++)
    assert_true(rdma_nearness(root, order[i], GPU) > rdma_nearness(root, order[i + 1], GPU));
  assert_int_equal(rdma_nearness(root, "switch", ""), 0);
  assert_int_equal(nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_shared_switch_beats_a_shared_root_and_a_shared_node)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
