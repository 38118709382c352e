/* A program with a bug, which AddressSanitizer must report: it answers one request twice. */
#include "support/probe.h"

static void answer_twice(void) {
  struct probe *probe = probe_open(job_shared());
  pslite_ticket *ticket =
      issue(pslite_push, probe->worker, TRANSFER(KEY(0), .command = PROBE_HOLD));
  probe_answer(probe, 0);
  assert_ok(settle(ticket));
  assert_usable(probe);
  (void)pslite_reply(probe_sighting(probe, 0)->request, NULL);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {TEST(answer_twice)};
  return run_suite(argc, argv, tests, COUNT(tests));
}
