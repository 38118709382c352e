/* The fortified siglongjmp refuses to change stacks. */
#undef _FORTIFY_SOURCE

#include "simulation/world.h"

#include "transport/loop/loop.h"
#include "transport/peer/greeting.h"

#include <errno.h>
#include <link.h>
#include <sanitizer/asan_interface.h>
#include <setjmp.h>
#include <sodium.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

#define STACK_SIZE MIB
#define START_TIME (1000 * SECOND)
/* What a step between two calls of the system takes. A driver that polls needs the clock to move.
 */
#define STEP_TIME (2 * MICROSECOND)
#define LONGEST_SLICE MILLISECOND

struct thread {
  struct event wakeup;
  struct process *process;
  struct thread *next; /* in its process */
  void *(*run)(void *);
  void *context;
  enum { THREAD_NEW, THREAD_STARTED, THREAD_ENDED } state;
  bool awaits_thaw;
  const void *address; /* that it waits for, or NULL */
  struct process *joiner;
  int forbids_preemption;
  sigjmp_buf registers;
  char *stack;
  char locals[]; /* its thread-local variables, while another thread runs */
};

static struct {
  unsigned seed;
  uint64_t random, hash;
  int64_t now;
  int verbosity;
  unsigned preemption_odds;
  int64_t longest_pause; /* of a thread that is preempted or woken */
  struct heap events;
  size_t thread_count;
  struct thread *current;
  int64_t slice_end;
  sigjmp_buf registers; /* these three are of the real thread */
  const void *stack;
  size_t stack_size;
  char *locals, *first_locals; /* the thread-local variables, and a copy from before the run */
  size_t locals_size;
} world;

/* ---- Time, chance and the trace ---- */

int64_t world_now(void) {
  return world.now;
}

/* SplitMix64. */
uint64_t world_random(uint64_t count) {
  uint64_t mixed = world.random += UINT64_C(0x9e3779b97f4a7c15);
  mixed = (mixed ^ (mixed >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
  mixed = (mixed ^ (mixed >> 27)) * UINT64_C(0x94d049bb133111eb);
  return (mixed ^ (mixed >> 31)) % count;
}

int64_t world_random_time(int64_t longest) {
  uint64_t bound = (uint64_t)longest >> world_random(10);
  return (int64_t)world_random(bound + 1);
}

static void fill_randomly(void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++)
    ((uint8_t *)bytes)[i] = (uint8_t)world_random(256);
}

static uint32_t random_word(void) {
  return (uint32_t)world_random(UINT64_C(1) << 32);
}

void world_hash(const void *bytes, size_t size) {
  uint64_t words[] = {world.hash, (uint64_t)world.now};
  unsigned char key[crypto_shorthash_KEYBYTES];
  memcpy(key, words, sizeof key);
  crypto_shorthash((unsigned char *)&world.hash, bytes, size, key);
}

static void print_line(const char *text) {
  struct thread *thread = world.current;
  fprintf(stderr, "%10.6f %-12s %s\n", (double)(world.now - START_TIME) / SECOND,
          thread ? thread->process->name : "", text);
}

void world_trace(int level, const char *format, ...) {
  world_hash(format, strlen(format));
  if (level > world.verbosity)
    return;
  char text[4096];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  print_line(text);
}

static void print_seed(void) {
  if (world.thread_count)
    fprintf(stderr, "To replay: PSLITE_TEST_SEED=%u PSLITE_TEST_SEEDS=1 PSLITE_TEST_VERBOSE=1\n",
            world.seed);
}

/* The sanitizer calls this before it reports an error. */
void __asan_on_error(void) { // NOLINT(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
  print_seed();
}

void world_fail(const char *format, ...) {
  char text[4096];
  int size = snprintf(text, sizeof text, "seed %u FAILED: ", world.seed);
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(text + size, sizeof text - (size_t)size, format, arguments);
  va_end(arguments);
  print_line(text);
  print_seed();
  _exit(1);
}

void world_clear_event(struct event *event) {
  if (event->entry.origin)
    heap_remove(&world.events, &event->entry);
}

void world_set_event(struct event *event, int64_t time) {
  world_clear_event(event);
  heap_push(&world.events, &event->entry, time);
}

/* ---- Changing stacks ---- */

static void begin_switch(void **fake_stack, const void *stack, size_t size) {
  if (__sanitizer_start_switch_fiber)
    __sanitizer_start_switch_fiber(fake_stack, stack, size);
}

static void end_switch(void *fake_stack, const void **left_stack, size_t *left_size) {
  if (__sanitizer_finish_switch_fiber)
    __sanitizer_finish_switch_fiber(fake_stack, left_stack, left_size);
}

static void switch_to_world(struct thread *thread) {
  void *fake_stack = NULL;
  if (!sigsetjmp(thread->registers, 0)) {
    begin_switch(thread->state == THREAD_ENDED ? NULL : &fake_stack, world.stack, world.stack_size);
    siglongjmp(world.registers, 1);
  }
  end_switch(fake_stack, NULL, NULL);
}

/* A loop knows by thread_id which thread runs its callbacks, and that is the same for all here. */
static void suspend(struct thread *thread) {
  int number = errno;
  struct loop *loop = loop_driven && loop_is_in_callback(loop_driven) ? loop_driven : NULL;
  if (loop)
    loop->callback_thread = ~thread_id();
  switch_to_world(thread);
  if (loop)
    loop->callback_thread = thread_id();
  errno = number;
}

static void run_thread(void) {
  struct thread *thread = world.current;
  end_switch(NULL, &world.stack, &world.stack_size);
  thread->state = THREAD_STARTED;
  thread->run(thread->context);
  thread->state = THREAD_ENDED;
  world.thread_count--;
  if (thread->joiner)
    world_wake(thread->joiner, thread);
  switch_to_world(thread);
}

static void switch_to_thread(struct thread *thread) {
  static ucontext_t start;
  static void *fake_stack;
  if (thread->state == THREAD_NEW) {
    getcontext(&start);
    start.uc_stack = (stack_t){.ss_sp = thread->stack, .ss_size = STACK_SIZE};
    makecontext(&start, run_thread, 0);
  }
  if (!sigsetjmp(world.registers, 0)) {
    begin_switch(&fake_stack, thread->stack, STACK_SIZE);
    if (thread->state == THREAD_NEW)
      setcontext(&start);
    siglongjmp(thread->registers, 1);
  }
  end_switch(fake_stack, NULL, NULL);
}

static void resume(struct event *event) {
  struct thread *thread = CONTAINER_OF(event, struct thread, wakeup);
  thread->address = NULL;
  thread->awaits_thaw = thread->process->is_frozen;
  if (thread->awaits_thaw)
    return;
  world.current = thread;
  world.slice_end = world.now + LONGEST_SLICE;
  memcpy(world.locals, thread->locals, world.locals_size);
  switch_to_thread(thread);
  memcpy(thread->locals, world.locals, world.locals_size);
  world.current = NULL;
}

/* ---- Threads ---- */

struct thread *world_thread(void) {
  return world.current;
}

struct process *world_process(void) {
  return world.current ? world.current->process : NULL;
}

static void run_soon(struct thread *thread) {
  thread->address = NULL;
  world_set_event(&thread->wakeup, world.now + world_random_time(world.longest_pause));
}

struct thread *world_start_thread(struct process *process, void *(*run)(void *), void *context) {
  struct thread *thread = calloc(1, sizeof *thread + world.locals_size);
  char *stack = mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(thread && stack != MAP_FAILED && mprotect(stack, 64 * KIB, PROT_NONE) == 0,
        "no memory for a thread");
  thread->wakeup.fire = resume;
  thread->process = process;
  thread->next = process->threads;
  thread->run = run;
  thread->context = context;
  thread->stack = stack;
  memcpy(thread->locals, world.first_locals, world.locals_size);
  process->threads = thread;
  world.thread_count++;
  run_soon(thread);
  return thread;
}

static void free_thread(struct thread *thread) {
  struct thread **link = &thread->process->threads;
  while (*link != thread)
    link = &(*link)->next;
  *link = thread->next;
  munmap(thread->stack, STACK_SIZE);
  free(thread);
}

void world_join(struct thread *thread) {
  thread->joiner = world_process();
  while (thread->state != THREAD_ENDED)
    world_wait(thread, NEVER);
  free_thread(thread);
}

void world_wait(const void *address, int64_t deadline) {
  struct thread *thread = world.current;
  thread->address = address;
  if (deadline != NEVER)
    world_set_event(&thread->wakeup, deadline);
  suspend(thread);
}

void world_wake(struct process *process, const void *address) {
  for (struct thread *thread = process->threads; thread; thread = thread->next)
    if (thread->address == address)
      run_soon(thread);
}

void world_sleep(int64_t time) {
  world_wait(NULL, world.now + time);
}

void world_preempt(void) {
  world.now += STEP_TIME;
  if (!world.current->forbids_preemption &&
      (world.now > world.slice_end || world_one_in(world.preemption_odds)))
    world_sleep(world_random_time(world.longest_pause));
}

void world_forbid_preemption(int change) {
  world.current->forbids_preemption += change;
}

void world_thaw(struct process *process) {
  process->is_frozen = false;
  for (struct thread *thread = process->threads; thread; thread = thread->next)
    if (thread->awaits_thaw)
      run_soon(thread);
}

/* ---- A run ---- */

/* The first object is the program, into which the library is linked. */
static int find_locals(struct dl_phdr_info *object, size_t size, void *context) {
  (void)size, (void)context;
  world.locals = object->dlpi_tls_data;
  for (unsigned i = 0; i < object->dlpi_phnum; i++)
    if (object->dlpi_phdr[i].p_type == PT_TLS)
      world.locals_size = object->dlpi_phdr[i].p_memsz;
  return 1;
}

uint64_t world_run(unsigned seed, int64_t time_limit, struct process *first, void *(*run)(void *)) {
  static randombytes_implementation generator = {.random = random_word, .buf = fill_randomly};
  memset(&world, 0, sizeof world);
  randombytes_set_implementation(&generator);
  CHECK(sodium_init() >= 0, "libsodium cannot start");
  (void)this_process(); /* its first call draws a random number */
  dl_iterate_phdr(find_locals, NULL);
  world.first_locals = memcpy(malloc(world.locals_size), world.locals, world.locals_size);
  const char *verbosity = getenv("PSLITE_TEST_VERBOSE");
  world.verbosity = verbosity ? (int)strtol(verbosity, NULL, 10) : 0;
  world.random = world.seed = seed;
  world.now = START_TIME;
  world.preemption_odds = 4U << world_random(8);
  world.longest_pause = (20 * MICROSECOND) << world_random(7);

  struct thread *thread = world_start_thread(first, run, NULL);
  while (world.thread_count) {
    CHECK(world.events.first, "every thread waits for ever");
    struct event *event = CONTAINER_OF(world.events.first, struct event, entry);
    world.now = event->entry.key > world.now ? event->entry.key : world.now;
    CHECK(world.now - START_TIME < time_limit, "the run does not end");
    world_clear_event(event);
    event->fire(event);
  }
  free_thread(thread);
  memcpy(world.locals, world.first_locals, world.locals_size);
  free(world.first_locals);
  return world.hash;
}
