/* The HIP back end against ROCm's real runtime and compiler, which need no GPU for this. Its
 * argument is the path of libamdhip64.so. test_rocm.py runs it. The tests run in this order. */
#include "gpu/hip/compiler.h"
#include "gpu/hip/runtime.h"
#include "gpu/hip/sum.h"
#include "gpu/probe.h"

#include <dlfcn.h>
#include <elf.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

static struct error error;

TEST(a_runtime_that_is_only_loaded_is_left_alone) {
  assert_false(hip_adopt_started(true));
}

TEST(the_runtime_has_every_call) {
  if (hip_load(&error) != PSLITE_OK)
    fail_msg("%s", error.text);
}

TEST(without_a_gpu_the_probe_says_why_and_memory_is_the_hosts) {
  static struct device_report report;
  if (access("/dev/kfd", F_OK) == 0)
    skip();
  device_probe(&report);
  assert_false(report.drivers[1].driver.works);
  assert_non_null(strstr(report.drivers[1].driver.text, "hipErrorNoDevice"));
  struct device_buffer buffer;
  assert_int_equal(hip_backend.locate(&report, &buffer, &error), PSLITE_OK);
  assert_int_equal(buffer.kind, DEVICE_NONE);
}

/* These are the MI200, the MI300 and the Radeon RX 7900. */
TEST(every_kernel_compiles_and_the_compiler_installs_no_signal_handler) {
  static const char *const architectures[] = {"gfx90a:sramecc+:xnack-", "gfx942:sramecc+:xnack-",
                                              "gfx1100"};
  struct sigaction before[SIGSYS + 1], after;
  for (int number = 1; number <= SIGSYS; number++)
    sigaction(number, NULL, &before[number]);
  for (size_t i = 0; i < COUNT_OF(architectures); i++)
    for (pslite_type type = PSLITE_FLOAT32; type <= PSLITE_INT32; type++) {
      char *code = NULL;
      if (hip_compile_sum_kernel(architectures[i], type, &code, &error) != PSLITE_OK)
        fail_msg("%s", error.text);
      assert_memory_equal(code, ELFMAG, SELFMAG);
      assert_int_equal(((const Elf64_Ehdr *)(void *)code)->e_machine, EM_AMDGPU);
      free(code);
    }
  for (int number = 1; number <= SIGSYS; number++)
    assert_true(sigaction(number, NULL, &after) != 0 ||
                after.sa_handler == before[number].sa_handler);
}

TEST(a_failure_has_the_compilers_log) {
  char *code = NULL;
  const char *option = "--offload-arch=gfx90a";
  assert_int_equal(hip_compile("#error the test's own", &option, 1, &code, &error), PSLITE_SYSTEM);
  assert_non_null(strstr(error.text, "the test's own"));
}

int main(int argc, char **argv) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_runtime_that_is_only_loaded_is_left_alone),
      cmocka_unit_test(the_runtime_has_every_call),
      cmocka_unit_test(without_a_gpu_the_probe_says_why_and_memory_is_the_hosts),
      cmocka_unit_test(every_kernel_compiles_and_the_compiler_installs_no_signal_handler),
      cmocka_unit_test(a_failure_has_the_compilers_log)};
  if (argc != 2 || !dlopen(argv[1], RTLD_NOW)) {
    print_error("%s\n", argc == 2 ? dlerror() : "usage: test_gpu_hip_runtime LIBRARY");
    return 2;
  }
  return cmocka_run_group_tests(tests, NULL, NULL);
}
