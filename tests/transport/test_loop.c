/* The event loop by itself, with the real clock and no link. */
#include "base/fixture.h"
#include "transport/loop/driver.h"

static struct loop loop;
static char order[16];

struct step {
  struct task task;
  struct timer timer;
  char name;
};

static void note(char name) {
  order[strlen(order)] = name;
}

static void run_step(struct task *task) {
  note(CONTAINER_OF(task, struct step, task)->name);
}

static void fire_step(struct timer *timer) {
  note(CONTAINER_OF(timer, struct step, timer)->name);
}

static void read_news(struct loop *unused) {
  (void)unused;
  note('n');
}

static struct step step_named(char name) {
  return (struct step){.task.run = run_step, .timer.fire = fire_step, .name = name};
}

static int set_up(void **state) {
  (void)state;
  static const struct loop_ops ops = {.read_news = read_news};
  struct error error;
  memset(&loop, 0, sizeof loop);
  memset(order, 0, sizeof order);
  return loop_init(&loop, &ops, &error) == PSLITE_OK ? 0 : -1;
}

static int tear_down(void **state) {
  (void)state;
  loop_destroy(&loop);
  return 0;
}

static void tasks_posted_under_a_held_lock_run_in_order_at_its_release(void **state) {
  (void)state;
  struct step steps[] = {step_named('a'), step_named('b'), step_named('c')};
  loop_lock(&loop);
  for (size_t i = 0; i < COUNT_OF(steps); i++)
    loop_post(&loop, &steps[i].task);
  assert_string_equal(order, "");
  loop_unlock(&loop);
  assert_string_equal(order, "abc");
}

static void a_pass_runs_news_then_due_timers_then_deferred_tasks_then_callbacks(void **state) {
  (void)state;
  struct step callback = step_named('c'), deferred = step_named('d');
  struct step timers[] = {step_named('2'), step_named('1'), step_named('x'), step_named('y')};
  const int64_t times[] = {2, 1, 1, NEVER};
  loop_lock(&loop);
  loop_queue_callback(&loop, &callback.task);
  loop_defer(&loop, &deferred.task);
  for (size_t i = 0; i < COUNT_OF(timers); i++)
    loop_set_timer(&loop, &timers[i].timer, times[i]);
  loop_clear_timer(&loop, &timers[2].timer);
  loop_announce_news(&loop);
  assert_true(loop_pass(&loop));
  assert_false(loop_pass(&loop));
  loop_unlock(&loop);
  assert_string_equal(order, "n12dc");
}

static unsigned polls;

static bool count_poll(struct van_endpoint *endpoint, bool thorough) {
  (void)endpoint, (void)thorough;
  polls++;
  return false;
}

static bool has_been_polled_often(void *context) {
  (void)context;
  return polls >= 1000;
}

/* An idle driver soon sleeps, and nothing here would wake it. */
static void an_endpoint_without_a_descriptor_is_polled_while_the_loop_is_idle(void **state) {
  (void)state;
  static const struct van_ops ops = {.poll = count_poll};
  struct van_endpoint van = {.ops = &ops, .fd = -1};
  struct loop_endpoint endpoint = {.van = &van};
  struct wakeup wakeup = {0};
  struct driver driver = {.loop = &loop, .wakeup = &wakeup, .cpu = -1};
  loop_add_endpoint(&loop, &endpoint);
  driver_wait(&driver,
              &(struct wait_condition){has_been_polled_often, NULL, clock_now() + 60 * SECOND});
  assert_true(has_been_polled_often(NULL));
}

static void do_nothing(struct task *task) {
  (void)task;
}

static void run_as_callback(void (*run)(struct task *task)) {
  struct task callback = {.run = run};
  loop_queue_callback(&loop, &callback);
  loop_pass(&loop);
}

static void sleep_for_two_ticks(struct task *task) {
  (void)task;
  nanosleep(&(struct timespec){.tv_nsec = 25 * MILLISECOND}, NULL);
}

static void a_slow_callback_after_many_short_ones_is_noticed_at_once(void **state) {
  (void)state;
  loop_lock(&loop);
  for (int round = 0; round < 4; round++) {
    for (int i = 0; i < 1000 + round; i++)
      run_as_callback(do_nothing);
    run_as_callback(sleep_for_two_ticks);
    assert_true(loop.has_slow_callbacks);
  }
  loop_unlock(&loop);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(tasks_posted_under_a_held_lock_run_in_order_at_its_release),
      TEST(a_pass_runs_news_then_due_timers_then_deferred_tasks_then_callbacks),
      TEST(a_slow_callback_after_many_short_ones_is_noticed_at_once),
      TEST(an_endpoint_without_a_descriptor_is_polled_while_the_loop_is_idle)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
