/* Memory, threads and descriptors run out at each point of a job's life in turn. The calls that get
 * them are wrapped. Each job is two joint nodes, the first with the scheduler, in a process of its
 * own. */
#include "pslite/aggregate.h"
#include "support/requests.h"

#include <arpa/inet.h>
#include <errno.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define NUMBERS ((size_t)400000)
#define AT_ONCE 24

enum { NOTHING_REFUSED = 40, WORKED, FAILED, WRONG };

static atomic_long calls, first_refused, last_refused;

static bool refuses(int number) {
  long call = ++calls;
  if (call < first_refused || call > last_refused)
    return false;
  errno = number;
  return true;
}

/* NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, cert-dcl*, readability-*)
 */
#define WRAP(type, name, parameters, arguments, number, failure)                                   \
  type __real_##name parameters;                                                                   \
  type __wrap_##name parameters;                                                                   \
  type __wrap_##name parameters {                                                                  \
    return refuses(number) ? failure : __real_##name arguments;                                    \
  }

WRAP(void *, malloc, (size_t a), (a), ENOMEM, NULL)
WRAP(void *, calloc, (size_t a, size_t b), (a, b), ENOMEM, NULL)
WRAP(void *, realloc, (void *a, size_t b), (a, b), ENOMEM, NULL)
WRAP(void *, aligned_alloc, (size_t a, size_t b), (a, b), ENOMEM, NULL)
WRAP(char *, strdup, (const char *a), (a), ENOMEM, NULL)
WRAP(void *, mmap, (void *a, size_t b, int c, int d, int e, off_t f), (a, b, c, d, e, f), ENOMEM,
     MAP_FAILED)
WRAP(int, pthread_create, (pthread_t * a, const pthread_attr_t *b, void *(*c)(void *), void *d),
     (a, b, c, d), EAGAIN, EAGAIN)
WRAP(int, socket, (int a, int b, int c), (a, b, c), EMFILE, -1)
WRAP(int, eventfd, (unsigned a, int b), (a, b), EMFILE, -1)
WRAP(int, epoll_create1, (int a), (a), EMFILE, -1)
WRAP(int, memfd_create, (const char *a, unsigned b), (a, b), EMFILE, -1)
/* NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, cert-dcl*, readability-*) */

struct rank {
  int number, port, result;
  pslite_node *node;
  float tensor[NUMBERS];
};

static void ignore(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

/* Whatever has failed, both ranks come to the barrier, so that one that waits for ever hangs the
 * job. A call that is refused has told the other rank nothing, so its caller must leave. */
static pslite_status conclude(struct rank *rank, pslite_status issued, pslite_ticket **ticket) {
  if (issued != PSLITE_OK)
    return issued;
  pslite_status status = pslite_wait(*ticket, PSLITE_FOREVER);
  pslite_release(*ticket);
  pslite_status met = pslite_barrier(rank->node, PSLITE_WORKER);
  return status != PSLITE_OK ? status : met;
}

static int work(struct rank *rank) {
  pslite_node *node = rank->node;
  pslite_worker *worker = NULL;
  pslite_group *group = NULL;
  pslite_ticket *ticket = NULL;
  void *memory = NULL;
  float *tensor = rank->tensor;
  const size_t size = sizeof rank->tensor;
  tensor[0] = tensor[NUMBERS - 1] = 1;
  const pslite_transfer *all = TRANSFER(KEYS(0, 4), VALUES(tensor, size), OUT(tensor, size));
  pslite_collective sum = {
      .struct_size = sizeof sum, .values = tensor, .out = tensor, .size = size};
  if (pslite_aggregate(node, NULL) || pslite_worker_open(node, NULL, &worker) ||
      pslite_group_open(node, NULL, &group) || pslite_alloc(node, size, &memory) ||
      conclude(rank, pslite_push(worker, TRANSFER(KEY(9), VALUES(memory, size)), &ticket),
               &ticket) ||
      conclude(rank, pslite_all_reduce(group, &sum, &ticket), &ticket) ||
      conclude(rank, pslite_push_round(group, all, &ticket), &ticket) ||
      conclude(rank, pslite_pull(worker, all, &ticket), &ticket))
    return FAILED;
  return tensor[0] == 4 && tensor[NUMBERS - 1] == 4 ? WORKED : WRONG;
}

static void *run_rank(void *context) {
  struct rank *rank = context;
  char texts[3][64];
  snprintf(texts[0], sizeof texts[0], "DMLC_PS_ROOT_PORT=%d", rank->port);
  snprintf(texts[1], sizeof texts[1], "PSLITE_VAN=%s", test_van());
  snprintf(texts[2], sizeof texts[2], "PSLITE_RANK=%d", rank->number);
  const char *settings[] = {"DMLC_ROLE=joint",
                            "DMLC_NUM_SERVER=2",
                            "DMLC_NUM_WORKER=2",
                            "DMLC_PS_ROOT_URI=127.0.0.1",
                            "PSLITE_EMBED_SCHEDULER=1",
                            "PSLITE_START_TIMEOUT=2",
                            "PSLITE_PEER_TIMEOUT=2",
                            texts[0],
                            texts[1],
                            texts[2],
                            NULL};
  pslite_options options = {.struct_size = sizeof options,
                            .flags = PSLITE_IGNORE_ENVIRONMENT,
                            .settings = settings,
                            .log = ignore};
  rank->result = FAILED;
  if (pslite_start(&options, &rank->node) != PSLITE_OK)
    return NULL;
  rank->result = work(rank);
  if (rank->result != WORKED)
    expect_ok(pslite_leave(rank->node, NULL));
  else if (pslite_finish(rank->node) != PSLITE_OK)
    rank->result = FAILED;
  return NULL;
}

/* The port stays held, as the job's scheduler allows, until the process ends. */
static int hold_port(void) {
  struct sockaddr_in address = {.sin_family = AF_INET};
  socklen_t size = sizeof address;
  int holder = __real_socket(AF_INET, SOCK_STREAM, 0), on = 1;
  if (setsockopt(holder, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
      bind(holder, (struct sockaddr *)&address, size) ||
      getsockname(holder, (struct sockaddr *)&address, &size))
    exit(WRONG);
  return ntohs(address.sin_port);
}

static pid_t start_process(long first, long count) {
  fflush(NULL);
  pid_t child = fork();
  if (child != 0)
    return child;
  alarm((unsigned)patience());
  int port = hold_port();
  calls = 0;
  first_refused = first;
  last_refused = first + count - 1;
  static struct rank ranks[2];
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) {
    ranks[i].number = i;
    ranks[i].port = port;
    if (__real_pthread_create(&threads[i], NULL, run_rank, &ranks[i]))
      exit(WRONG);
  }
  for (int i = 0; i < 2; i++)
    pthread_join(threads[i], NULL);
  int result = ranks[0].result > ranks[1].result ? ranks[0].result : ranks[1].result;
  last_refused = 0;
  exit(calls < first && result == WORKED ? NOTHING_REFUSED
                                         : result); /* by way of the check for leaks */
}

/* Refuses `count` calls in a row, from each call onwards. */
static void sweep(long count) {
  allow_seconds(20 * patience());
  int failures = 0, faults = 0, running = 0;
  bool is_past_the_end = false;
  for (long first = 1; !is_past_the_end || running;) {
    for (; !is_past_the_end && running < AT_ONCE; running++)
      assert_true(start_process(first++, count) > 0);
    int status = 0;
    assert_true(wait(&status) > 0);
    running--;
    int result = WIFEXITED(status) ? WEXITSTATUS(status) : WRONG;
    is_past_the_end |= result == NOTHING_REFUSED;
    failures += result == FAILED;
    if (result < NOTHING_REFUSED || result > FAILED) {
      fprintf(stderr, "a job before number %ld ended with wait status %#x\n", first, status);
      faults++;
    }
  }
  assert_int_equal(faults, 0);
  assert_true(failures > 10);
}

static void one_refusal_gives_the_right_result_or_an_error(void) {
  sweep(1);
}

static void refusals_without_end_give_the_right_result_or_an_error(void) {
  sweep(INT32_MAX);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(one_refusal_gives_the_right_result_or_an_error),
      TEST(refusals_without_end_give_the_right_result_or_an_error),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
