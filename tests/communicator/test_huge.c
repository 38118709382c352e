/* Offsets beyond 4 GiB. */
#include "communicator/team.h"

#include <sys/mman.h>
#include <unistd.h>

#define SEGMENT (32 * MIB)
#define HEAD_SIZE (128 * SEGMENT)
#define TAIL_SIZE (MIB + 8)

/* The first 4 GiB are many mappings of the same pages, so the buffer needs little memory. */
static char *map_buffer(uint64_t seed) {
  char *buffer = mmap(NULL, HEAD_SIZE + TAIL_SIZE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  int fd = memfd_create("segment", MFD_CLOEXEC);
  assert_true(buffer != MAP_FAILED && fd >= 0 && ftruncate(fd, SEGMENT) == 0);
  for (size_t offset = 0; offset < HEAD_SIZE; offset += SEGMENT)
    assert_true(mmap(buffer + offset, SEGMENT, PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_FIXED | MAP_POPULATE, fd, 0) != MAP_FAILED);
  close(fd);
  pattern_fill(buffer + HEAD_SIZE, TAIL_SIZE, seed);
  return buffer;
}

static void a_broadcast_has_more_than_4_gib(void) {
  const size_t size = HEAD_SIZE + TAIL_SIZE;
  struct job *job = job_start(PLAN(.joints = 2));
  struct team team = team_open(job, "01", 0);
  char *values = map_buffer(1), *out = map_buffer(2);
  pattern_fill(values, SEGMENT, 3);
  pslite_ticket *tickets[] = {start(&team, 0, OPERATION(PSLITE_BROADCAST, INPUT(values, size))),
                              start(&team, 1, OPERATION(PSLITE_BROADCAST, OUTPUT(out, size)))};
  assert_all_succeed(tickets, 2);
  assert_true(pattern_matches(out, SEGMENT, 3) && pattern_matches(out + HEAD_SIZE, TAIL_SIZE, 1));
  munmap(values, size);
  munmap(out, size);
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(a_broadcast_has_more_than_4_gib)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
