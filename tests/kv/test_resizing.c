/* Random pushes and pulls from several threads, while servers join, drain and are lost. Each thread
 * owns its keys and issues a batch without waiting, so its plain sums also check each key's order
 * and that each push is applied once. PSLITE_TEST_SEED chooses the run. */
#include "pslite/aggregate.h"
#include "support/pattern.h"
#include "support/requests.h"
#include "support/resizing.h"

/* The first keys have long values, the next have short ones of several lengths, and the rest hold
 * one number, so that a request for all of those is sparse. */
enum { LONG_KEYS = 6, RAGGED_KEYS = 32, KEY_COUNT = 6000, LONG_LENGTH = 12000 };
enum { BATCH = 8, THREADS_PER_WORKER = 2, MOST_NUMBERS = LONG_KEYS * LONG_LENGTH };
enum pull_way { PULL_STATED, PULL_FOUND, PULL_LIBRARY, PULL_IN_PLACE, PULL_WAY_COUNT };

struct operation {
  pslite_ticket *ticket;
  size_t first, count; /* of the player's keys */
  unsigned loss_steps; /* when it was issued */
  size_t size;         /* of the answer; 0 for a push */
  uint64_t lengths[KEY_COUNT], found_lengths[KEY_COUNT];
  int32_t values[MOST_NUMBERS], out[MOST_NUMBERS];
  int32_t sums[KEY_COUNT]; /* that it must find */
};

struct player {
  pthread_t thread;
  pslite_worker *worker;
  uint64_t random;
  atomic_bool must_stop;
  atomic_size_t batches;
  uint64_t keys[KEY_COUNT];
  int32_t sums[KEY_COUNT]; /* a key's number j is its sum times j % 3 + 1 */
  struct operation batch[BATCH];
};

static atomic_uint loss_steps; /* is odd while a server is being lost */

static size_t numbers_of(size_t slot) {
  return slot < LONG_KEYS ? LONG_LENGTH : slot < LONG_KEYS + RAGGED_KEYS ? slot % 7 * 9 + 1 : 1;
}

static bool issue_operation(struct player *player, struct operation *operation, issuer call,
                            size_t first, size_t count) {
  size_t numbers = 0;
  for (size_t slot = first; slot < first + count; slot++) {
    int32_t added = call == pslite_pull ? 0 : (int32_t)random_below(&player->random, 9) + 1;
    player->sums[slot] += added;
    operation->lengths[slot - first] = numbers_of(slot) * sizeof(int32_t);
    operation->sums[slot] = player->sums[slot];
    for (int32_t j = 0; j < (int32_t)numbers_of(slot); j++)
      operation->values[numbers++] = added * (j % 3 + 1);
  }
  operation->first = first;
  operation->count = count;
  operation->loss_steps = loss_steps;
  size_t size = numbers * sizeof(int32_t);
  bool are_equal = first >= LONG_KEYS + RAGGED_KEYS || first + count <= LONG_KEYS;
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = player->keys + first,
                              .key_count = count,
                              .lengths = are_equal ? NULL : operation->lengths,
                              VALUES(call == pslite_pull ? NULL : operation->values, size)};
  enum pull_way way = random_below(&player->random, PULL_WAY_COUNT);
  if (way != PULL_LIBRARY) {
    transfer.out = way == PULL_IN_PLACE ? operation->values : operation->out;
    transfer.out_size = size;
    transfer.out_lengths = way == PULL_FOUND ? NULL : transfer.lengths;
    transfer.found_lengths = way == PULL_FOUND ? operation->found_lengths : NULL;
  }
  operation->size = call == pslite_push ? 0 : size;
  return expect_ok(call(player->worker, &transfer, &operation->ticket));
}

static bool issue_at_random(struct player *player, struct operation *operation) {
  static const issuer calls[] = {pslite_push, pslite_pull, pslite_push_pull};
  static const struct {
    size_t start, end, least;
  } ranges[] = {{0, LONG_KEYS, 1},
                {LONG_KEYS - 2, LONG_KEYS + RAGGED_KEYS, 1},
                {LONG_KEYS + RAGGED_KEYS, LONG_KEYS + RAGGED_KEYS + 3, 1},
                {LONG_KEYS + RAGGED_KEYS, KEY_COUNT, KEY_COUNT - 100}};
  size_t kind = random_below(&player->random, COUNT(ranges));
  size_t room = ranges[kind].end - ranges[kind].start;
  size_t count = ranges[kind].least + random_below(&player->random, room - ranges[kind].least + 1);
  size_t first = ranges[kind].start + random_below(&player->random, room - count + 1);
  return issue_operation(player, operation, calls[random_below(&player->random, COUNT(calls))],
                         first, count);
}

/* An answer that was lost with its server is made again, and may then include later pushes. */
static bool has_sums(const struct player *player, const struct operation *operation,
                     const int32_t *numbers) {
  bool may_be_repeated = operation->loss_steps % 2 || operation->loss_steps != loss_steps;
  for (size_t slot = operation->first; slot < operation->first + operation->count; slot++) {
    int32_t sum = *numbers, least = operation->sums[slot];
    if (sum < least || sum > (may_be_repeated ? player->sums[slot] : least))
      return false;
    for (int32_t j = 0; j < (int32_t)numbers_of(slot); j++)
      if (*numbers++ != sum * (j % 3 + 1))
        return false;
  }
  return true;
}

static bool conclude(const struct player *player, struct operation *operation) {
  const void *values = NULL;
  size_t size = 0;
  bool is_right = expect_ok(pslite_wait(operation->ticket, patience()));
  if (is_right && operation->size)
    is_right = expect_ok(pslite_get_pulled(operation->ticket, &values, &size, NULL)) &&
               expect(size == operation->size) && expect(has_sums(player, operation, values));
  pslite_release(operation->ticket);
  return is_right;
}

/* A new request replaces each that has ended, so some are in flight at every moment. */
static void *play(void *argument) {
  struct player *player = argument;
  size_t issued = 0, concluded = 0;
  bool is_right =
      issue_operation(player, player->batch, pslite_push, 0, LONG_KEYS) &&
      issue_operation(player, player->batch + 1, pslite_push, LONG_KEYS, KEY_COUNT - LONG_KEYS);
  for (issued = 2; is_right && (concluded < issued || !player->must_stop);) {
    if (issued - concluded < BATCH && !player->must_stop)
      is_right = issue_at_random(player, &player->batch[issued++ % BATCH]);
    else
      is_right = conclude(player, &player->batch[concluded++ % BATCH]);
    player->batches = concluded / BATCH;
  }
  player->batches = SIZE_MAX / 2;
  return NULL;
}

struct game {
  struct job *job;
  struct player *players;
  size_t count;
};

static void serve(pslite_node *node) {
  assert_ok(pslite_aggregate(
      node, &(pslite_aggregate_options){.struct_size = sizeof(pslite_aggregate_options),
                                        .type = PSLITE_INT32}));
}

static void await_progress(const struct game *game) {
  for (struct player *player = game->players; player < game->players + game->count; player++) {
    size_t goal = player->batches + 2;
    await(player->batches >= goal || player->batches == SIZE_MAX / 2);
  }
}

static struct game begin_game(const struct job_plan *plan, pslite_placement placement) {
  struct game game = {.job = job_start(plan)};
  for (int rank = 0; rank < game.job->server_count; rank++)
    serve(game.job->servers[rank]->node);
  game.count = (size_t)game.job->worker_count * THREADS_PER_WORKER;
  game.players = test_memory(game.count * sizeof *game.players);
  for (size_t i = 0; i < game.count; i++) {
    struct player *player = &game.players[i];
    player->random = test_seed() * 1000 + i;
    for (size_t slot = 0; slot < KEY_COUNT; slot++)
      player->keys[slot] = random_next(&player->random);
    pslite_worker_options options = {.struct_size = sizeof options, .placement = placement};
    assert_ok(pslite_worker_open(game.job->workers[i / THREADS_PER_WORKER]->node, &options,
                                 &player->worker));
    player->thread = start_thread(play, player);
  }
  await_progress(&game);
  return game;
}

static void add_server(const struct game *game) {
  serve(job_add_server(game->job)->node);
  job_await_shards(game->job);
  await_progress(game);
}

static void lose_server(const struct game *game, int rank) {
  loss_steps++;
  job_lose_server(game->job, rank);
  loss_steps++;
  await_progress(game);
}

static void end_game(const struct game *game) {
  await_progress(game);
  for (struct player *player = game->players; player < game->players + game->count; player++) {
    player->must_stop = true;
    pthread_join(player->thread, NULL);
  }
  job_finish(game->job);
}

/* The job starts with one server, so even a placement by range follows the hash. */
static void sums_survive_joins_and_drains(void) {
  struct game game = begin_game(PLAN(.servers = 1, .workers = 1), pslite_place_by_range);
  add_server(&game);
  add_server(&game);
  job_drain_server(game.job, 0);
  add_server(&game);
  end_game(&game);
}

static void sums_survive_with_more_threads_at_the_workers(void) {
  struct game game =
      begin_game(PLAN(.servers = 2, .workers = 1, .settings = {"PSLITE_THREADS=2", WITH_REPLICAS},
                      .worker_settings = {"PSLITE_THREADS=3"}),
                 NULL);
  add_server(&game);
  job_drain_server(game.job, 1);
  lose_server(&game, 0);
  end_game(&game);
}

static void sums_survive_the_loss_of_servers_with_replicas(void) {
  struct game game =
      begin_game(PLAN(.servers = 3, .workers = 1, .settings = {WITH_REPLICAS}), NULL);
  lose_server(&game, 1);
  add_server(&game);
  lose_server(&game, 0);
  end_game(&game);
}

static void a_placement_that_cannot_follow_shards_is_refused(void) {
  struct job *job = job_start(PLAN(.servers = 2, .workers = 1, .settings = {WITH_REPLICAS}));
  pslite_worker_options options = {.struct_size = sizeof options, .placement = place_by_remainder};
  pslite_worker *worker = NULL;
  assert_fails(pslite_worker_open(job->workers[0]->node, &options, &worker), PSLITE_INVALID,
               "hash");
  job_finish(job);
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(sums_survive_joins_and_drains),
      TEST(sums_survive_with_more_threads_at_the_workers),
      TEST(sums_survive_the_loss_of_servers_with_replicas),
      TEST(a_placement_that_cannot_follow_shards_is_refused),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
