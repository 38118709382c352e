/* Finding an EFA device in a made-up sysfs. */
#include "van/efa.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include <cmocka.h>

static void add_device(const char *root, const char *name, const char *driver) {
  char command[512];
  snprintf(command, sizeof command,
           "folder=%s/sys/class/infiniband/%s/device && mkdir -p $folder && "
           "ln -s ../../../bus/pci/drivers/%s $folder/driver",
           root, name, driver);
  assert_int_equal(system(command), 0); // NOLINT(cert-env33-c)
}

static void a_device_is_known_by_its_driver(void **state) {
  (void)state;
  char root[] = "/tmp/pslite-sysfs-XXXXXX", command[64];
  assert_non_null(mkdtemp(root));
  assert_false(efa_is_present(root));
  add_device(root, "efa_0", "mlx5_core");
  assert_false(efa_is_present(root));
  add_device(root, "rdmap0s6", "efa");
  assert_true(efa_is_present(root));
  assert_true(efa_is_device(root, "rdmap0s6"));
  snprintf(command, sizeof command, "rm -r %s", root);
  assert_int_equal(system(command), 0); // NOLINT(cert-env33-c)
}

int main(void) {
  const struct CMUnitTest tests[] = {cmocka_unit_test(a_device_is_known_by_its_driver)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
