/* Publishers and readers of one name race, on seeded models. */
#include "publishing/rig.h"

#define PUBLISHERS 2
#define RACERS 4
#define MAX_VERSIONS 512

struct race {
  atomic_int running_publishers;
  atomic_uint published_count, unknown_count;
  /* By version: the stamp that its publisher gave it, and the one that readers have seen. */
  _Atomic uint64_t published[MAX_VERSIONS], seen[MAX_VERSIONS];
};

struct racer {
  struct race *race;
  pslite_node *node;
  struct model *model;
  uint64_t random;
  int index;
};

/* One call in four is cancelled at a random moment. */
static pslite_status settle_or_cancel(struct racer *racer, pslite_ticket *ticket) {
  if (!random_below(&racer->random, 4) &&
      pslite_wait(ticket, 1e-5 * (double)random_below(&racer->random, 300)) == PSLITE_PENDING)
    expect_ok(pslite_cancel(ticket));
  return settle(ticket);
}

/* On a loaded machine, a cancel may reset a link that other calls are using. */
static bool is_given_up(pslite_status status) {
  return status == PSLITE_CANCELLED || status == PSLITE_TIMED_OUT || status == PSLITE_LINK_BROKEN;
}

static void run_publisher(struct racer *racer) {
  struct race *race = racer->race;
  struct model *model = racer->model;
  for (size_t i = 1; i <= rounds(30); i++) {
    uint64_t stamp = i * PUBLISHERS + (uint64_t)racer->index, previous = model->version;
    stamp_model(model, stamp);
    pslite_ticket *ticket = NULL;
    if (!expect_ok(pslite_publish(racer->node, PUBLISH(FROM(model)), &ticket)))
      break;
    pslite_status status = settle_or_cancel(racer, ticket);
    race->unknown_count += status == PSLITE_LINK_BROKEN;
    if (is_given_up(status) || !expect_ok(status))
      continue;
    race->published_count++;
    if (expect(model->version > previous && model->version < MAX_VERSIONS))
      expect(atomic_exchange(&race->published[model->version], stamp) == 0);
  }
  race->running_publishers--;
}

static void run_reader(struct racer *racer) {
  struct race *race = racer->race;
  struct model *model = racer->model;
  while (race->running_publishers) {
    uint64_t previous = model->version, newer_than = random_below(&racer->random, 2) * previous;
    pslite_tensor *tensors = model->tensors;
    size_t count = model->count;
    pslite_fetch_options options = *FETCH(INTO(model), .newer_than = newer_than);
    options.deadline = random_below(&racer->random, 8) ? 0.1 : 0.002;
    if (!random_below(&racer->random, 4)) {
      options.out_count = 0;
      options.allocated = &tensors;
      options.allocated_count = &count;
    }
    pslite_ticket *ticket = NULL;
    if (!expect_ok(pslite_fetch(racer->node, &options, &ticket)))
      break;
    pslite_status status = settle_or_cancel(racer, ticket);
    if (is_given_up(status) || !expect_ok(status))
      continue;
    uint64_t stamp = stamp_of(tensors, count), version = model->version;
    if (options.allocated)
      free(tensors);
    if (!expect(stamp && version > newer_than && version >= previous && version < MAX_VERSIONS))
      break;
    uint64_t earlier = atomic_exchange(&race->seen[version], stamp);
    expect(!earlier || earlier == stamp);
  }
}

static void *run_racer(void *context) {
  struct racer *racer = context;
  (racer->index < PUBLISHERS ? run_publisher : run_reader)(racer);
  return NULL;
}

/* If the job has only one worker, the other racers are guests. */
static void run_race(const struct job_plan *plan, size_t largest) {
  struct job *job = start_hosts(plan);
  struct race *race = test_memory(sizeof *race);
  struct racer racers[RACERS];
  race->running_publishers = PUBLISHERS;
  struct job_member *members[RACERS];
  for (int i = 0; i < RACERS; i++) {
    members[i] =
        i && job->worker_count == 1 ? connect_guest(job) : job->workers[i % job->worker_count];
    racers[i] = (struct racer){race, members[i]->node, make_model(test_seed(), largest),
                               test_seed() + (uint64_t)i, i};
  }
  run_threads(run_racer, racers, sizeof *racers, RACERS);

  struct model *model = racers[0].model;
  uint64_t last = publish_stamp(racers[0].node, model, 1);
  assert_in_range(last - 1, race->published_count, race->published_count + race->unknown_count);
  for (uint64_t version = 1; version < last; version++)
    assert_true(!race->seen[version] || race->seen[version] == race->published[version] ||
                (race->unknown_count && !race->published[version]));
  assert_int_equal(fetch_stamp(racers[RACERS - 1].node, model, 1), last);
  await(stored_size(job) == model->stored_size);
  for (int i = 0; i < RACERS; i++)
    if (members[i]->roles == PSLITE_GUEST)
      member_leave(members[i], "a test");
  job_finish(job);
}

static void no_fetch_mixes_versions_of_three_servers_with_two_threads(void) {
  run_race(PLAN(.servers = 3, .workers = 4, .settings = {"PSLITE_THREADS=2"}), 700 * KIB);
}

static void no_fetch_of_a_guest_mixes_versions_of_one_server(void) {
  run_race(PLAN(.servers = 1, .workers = 1), 200 * KIB);
}

static void no_fetch_mixes_versions_among_threads_of_joint_nodes(void) {
  run_race(PLAN(.joints = 2), 100 * KIB);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(no_fetch_mixes_versions_of_three_servers_with_two_threads),
      TEST(no_fetch_of_a_guest_mixes_versions_of_one_server),
      TEST(no_fetch_mixes_versions_among_threads_of_joint_nodes),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
