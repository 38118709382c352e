/* A world runs the library's threads as coroutines on one real thread, with a virtual clock and one
 * random generator. The seed decides which thread runs next, so a seed always takes the same
 * course. threads.c and network.c put the world in place of the operating system. */
#ifndef PSLITE_TESTS_SIMULATION_WORLD_H
#define PSLITE_TESTS_SIMULATION_WORLD_H

#include "base/clock.h"
#include "base/heap.h"
#include "base/list.h"
#include "base/util.h"

/* Declares the function that the linker's --wrap puts in place of `name`, and begins its body.
 * CMakeLists.txt finds the names by this macro. */
#define REPLACE(type, name, parameters)                                                            \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters
#define REAL(name) __real_##name

/* Ends the program with the seed and a message, unless the condition holds. */
#define CHECK(condition, ...) ((condition) ? (void)0 : world_fail(__VA_ARGS__))

/* Its owner zeroes it, fills in the first three fields, and keeps it until the world ends. */
struct process {
  char name[24];
  int id;
  unsigned host;
  bool is_frozen;
  /* Nothing that it does reaches another process. Its threads run on, to free its memory. */
  bool is_killed;
  struct thread *threads;
};

/* Runs outside any thread, and must not block. A zeroed one is not set. */
struct event {
  struct heap_entry entry;
  void (*fire)(struct event *event);
};

/* Runs `run` as a thread of `first`, until every thread has ended. Returns the hash of all that has
 * happened. It fails the test if that takes longer than `time_limit` of virtual time. */
uint64_t world_run(unsigned seed, int64_t time_limit, struct process *first, void *(*run)(void *));

int64_t world_now(void);
/* A number below `count`. */
uint64_t world_random(uint64_t count);
static inline bool world_one_in(uint64_t count) {
  return world_random(count) == 0;
}
/* A time up to `longest`, of which each order of magnitude is about equally likely. */
int64_t world_random_time(int64_t longest);

/* Adds to the hash. The second also prints a line, if PSLITE_TEST_VERBOSE is at least `level`. */
void world_hash(const void *bytes, size_t size);
void world_trace(int level, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void world_fail(const char *format, ...) PRINTF_LIKE(1, 2);

void world_set_event(struct event *event, int64_t time);
void world_clear_event(struct event *event);

/* Both return NULL outside a thread. */
struct thread *world_thread(void);
struct process *world_process(void);

/* Each thread must be joined, by a thread of any process. */
struct thread *world_start_thread(struct process *process, void *(*run)(void *), void *context);
void world_join(struct thread *thread);
/* Sleeps until `deadline`, or until world_wake names this process and `address`. */
void world_wait(const void *address, int64_t deadline);
void world_wake(struct process *process, const void *address);
void world_sleep(int64_t time);
/* Lets a little time pass, and sometimes lets other threads run. */
void world_preempt(void);
/* While a thread's changes add up to more than 0, it is not preempted. */
void world_forbid_preemption(int change);
void world_thaw(struct process *process);

#endif
