/* The search for leaks must survive what cmake/sanitizer_options.c describes. */
#include <dlfcn.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#include <cmocka.h>

static int *(*find_variable)(void);
static sem_t has_looked;
static bool is_misread;

static void *stay_if_misread(void *context) {
  bool stays = is_misread = (uintptr_t)find_variable() % 4096 == 16;
  sem_post(&has_looked);
  if (stays)
    for (;;)
      pause();
  return context;
}

/* The program's exit status is the second half of the test. */
static void a_thread_local_block_near_a_page_start_outlives_the_program(void **state) {
  (void)state;
  *(void **)&find_variable = dlsym(dlopen(MODULE, RTLD_NOW), "find_variable");
  assert_non_null(find_variable);
  assert_int_equal(sem_init(&has_looked, 0, 0), 0);
  for (int tries = 0; tries < 10000 && !is_misread; tries++) {
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, stay_if_misread, NULL), 0);
    sem_wait(&has_looked);
    if (!is_misread)
      pthread_join(thread, NULL);
  }
  if (!is_misread)
    skip();
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_thread_local_block_near_a_page_start_outlives_the_program)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
