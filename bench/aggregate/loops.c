/* bench-loops BYTES REPEATS: each loop that adds to BYTES of sums, and a bare one, in turn. Prints
 * the bytes that each reads and writes in a second. */
#include "reduce/loops.h"
#include "timing.h"

#include <string.h>

/* The clones' resolver would run before ThreadSanitizer is ready. */
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define WIDEST __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST __attribute__((noinline))
#endif

#define MAX_SUBJECTS (1 + 3 * TYPE_COUNT)

WIDEST static void bare_add(void *restrict sums, const void *restrict numbers, size_t count) {
  for (size_t i = 0; i < count; i++)
    ((float *)sums)[i] += ((const float *)numbers)[i];
}

struct subject {
  const char *set;
  struct type_loops type;
  double times[MAX_REPEATS];
};

int main(int argc, char **argv) {
  if (argc != 3)
    fail("usage: bench-loops BYTES REPEATS");
  size_t size = parse_count(argv[1], (size_t)1 << 40), repeats = parse_count(argv[2], MAX_REPEATS);
  static struct subject subjects[MAX_SUBJECTS] = {
      {.set = "bare", .type = {.name = "float32", .size = 4, .sum_size = 4, .add = bare_add}}};
  size_t count = 1;
  for (size_t i = 0; loops_available(i); i++)
    for (size_t type = 0; type < TYPE_COUNT; type++)
      subjects[count++] = (struct subject){.set = loops_available(i)->name,
                                           .type = loops_available(i)->types[type]};
  /* These bytes make ordinary numbers in every type. */
  void *sums = allocate(size), *numbers = memset(allocate(size), 0x3c, size);
  for (size_t repeat = 0; repeat < repeats; repeat++)
    for (struct subject *subject = subjects; subject < subjects + count; subject++) {
      memset(sums, 0x3c, size);
      double start = now();
      subject->type.add(sums, numbers, size / subject->type.sum_size);
      subject->times[repeat] = now() - start;
    }
  for (struct subject *subject = subjects; subject < subjects + count; subject++) {
    size_t bytes = 2 * size + size / subject->type.sum_size * subject->type.size;
    printf("%s\"%s %s\": %g", subject == subjects ? "{" : ", ", subject->set, subject->type.name,
           (double)bytes / median(subject->times, repeats));
  }
  puts("}");
  free(sums);
  free(numbers);
  return EXIT_SUCCESS;
}
