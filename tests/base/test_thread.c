#include "base/fixture.h"

#include "base/executor.h"

#include <signal.h>
#include <stdlib.h>

static void *read_mask(void *mask) {
  pthread_sigmask(SIG_BLOCK, NULL, mask);
  return NULL;
}

static void library_threads_leave_signals_to_the_application(void **state) {
  (void)state;
  pthread_t thread;
  sigset_t before;
  sigset_t theirs;
  sigset_t after;
  read_mask(&before);
  assert_success(thread_start(&thread, "a-name-of-more-than-fifteen-letters", read_mask, &theirs,
                              &thread_error));
  pthread_join(thread, NULL);
  read_mask(&after);
  assert_true(sigismember(&theirs, SIGINT) && sigismember(&theirs, SIGTERM));
  assert_false(sigismember(&theirs, SIGSEGV));
  assert_int_equal(sigismember(&after, SIGINT), sigismember(&before, SIGINT));
}

static void a_sleep_lasts_until_its_deadline_unless_the_count_has_moved(void **state) {
  (void)state;
  struct wakeup wakeup = {0};
  unsigned count = wakeup_count(&wakeup);
  int64_t deadline = clock_now() + 20 * MILLISECOND;
  wakeup_sleep(&wakeup, count, deadline);
  assert_true(clock_now() >= deadline);
  wakeup_all(&wakeup);
  wakeup_sleep(&wakeup, count, NEVER);
}

enum { TURNS = 4000 };

struct rally {
  struct wakeup wakeup;
  atomic_int turn;
};

static void play(struct rally *rally, int first) {
  for (int turn = first; turn < TURNS; turn += 2) {
    for (unsigned count; count = wakeup_count(&rally->wakeup), atomic_load(&rally->turn) != turn;)
      wakeup_sleep(&rally->wakeup, count, NEVER);
    atomic_store(&rally->turn, turn + 1);
    wakeup_all(&rally->wakeup);
  }
}

static void *play_second(void *rally) {
  play(rally, 1);
  return NULL;
}

static void no_wakeup_is_lost(void **state) {
  (void)state;
  struct rally rally = {0};
  pthread_t thread;
  assert_success(thread_start(&thread, "second", play_second, &rally, &thread_error));
  play(&rally, 0);
  pthread_join(thread, NULL);
  assert_int_equal(atomic_load(&rally.turn), TURNS);
}

struct numbered_task {
  struct task task;
  struct executor *executor;
  int number;
  int *in_order;
};

static void count_and_free(struct task *task) {
  struct numbered_task *numbered = CONTAINER_OF(task, struct numbered_task, task);
  *numbered->in_order +=
      *numbered->in_order == numbered->number && executor_is_current(numbered->executor);
  free(numbered);
}

static void tasks_run_in_order_on_the_executors_thread(void **state) {
  (void)state;
  struct executor *executor = NULL;
  int in_order = 0;
  assert_success(executor_create("test", &executor, &thread_error));
  assert_false(executor_is_current(executor));
  for (int i = 0; i < 1000; i++) {
    struct numbered_task *numbered = malloc(sizeof *numbered);
    *numbered = (struct numbered_task){{.run = count_and_free}, executor, i, &in_order};
    executor_post(executor, &numbered->task);
  }
  executor_drain(executor);
  assert_int_equal(in_order, 1000);
  executor_destroy(executor);
}

static void post_again(struct task *task) {
  struct numbered_task *numbered = CONTAINER_OF(task, struct numbered_task, task);
  if (++numbered->number < 100)
    executor_post(numbered->executor, task);
}

static void destroying_runs_what_tasks_post_meanwhile(void **state) {
  (void)state;
  struct numbered_task numbered = {.task.run = post_again};
  assert_success(executor_create("test", &numbered.executor, &thread_error));
  executor_post(numbered.executor, &numbered.task);
  executor_destroy(numbered.executor);
  assert_int_equal(numbered.number, 100);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(library_threads_leave_signals_to_the_application),
      cmocka_unit_test(a_sleep_lasts_until_its_deadline_unless_the_count_has_moved),
      cmocka_unit_test(no_wakeup_is_lost),
      cmocka_unit_test(tasks_run_in_order_on_the_executors_thread),
      cmocka_unit_test(destroying_runs_what_tasks_post_meanwhile),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
