/* Random requests from several threads to every kind of handler, against a plain map. Each thread
 * owns its keys and issues a batch without waiting, so the map also checks each key's order.
 * PSLITE_TEST_SEED chooses the run. */
#include "support/store.h"

#include <inttypes.h>

enum { KEY_POOL = 12, MOST_KEYS = 48, BATCH = 6, THREADS_PER_WORKER = 2 };

enum pull_way { PULL_EVEN, PULL_STATED, PULL_FOUND, PULL_LIBRARY, PULL_IN_PLACE, PULL_WAY_COUNT };
enum memory_kind { HEAP, ALLOCATED, REGISTERED, MEMORY_KIND_COUNT };

/* A value is the pattern with this seed. */
struct value {
  uint64_t seed;
  size_t size;
};

struct buffer {
  enum memory_kind kind;
  void *base;
  char *bytes;
  size_t size;
};

struct operation {
  pslite_transfer transfer;
  pslite_ticket *ticket;
  bool pushes, pulls;
  enum pull_way way;
  enum store_kind store;
  size_t slots[MOST_KEYS]; /* indices into the player's keys */
  uint64_t keys[MOST_KEYS], lengths[MOST_KEYS], out_lengths[MOST_KEYS];
  struct value expected[MOST_KEYS];
  struct buffer in, out;
};

struct player {
  int number;
  uint64_t random;
  size_t batches;
  pslite_node *node;
  pslite_worker *workers[STORE_KIND_COUNT];
  uint64_t keys[KEY_POOL];
  struct value map[STORE_KIND_COUNT][KEY_POOL];
  struct operation batch[BATCH];
};

static size_t below(struct player *player, size_t bound) {
  return random_below(&player->random, bound);
}

static struct buffer make_buffer(struct player *player, size_t size) {
  struct buffer buffer = {.kind = below(player, MEMORY_KIND_COUNT), .size = size};
  size_t skew = below(player, 3) ? 0 : below(player, 70);
  if (buffer.kind == ALLOCATED)
    expect_ok(pslite_alloc(player->node, size + skew + 1, &buffer.base));
  else
    buffer.base = must_allocate(size + skew);
  buffer.bytes = (char *)buffer.base + skew;
  if (buffer.kind == REGISTERED)
    expect_ok(pslite_register(player->node, buffer.bytes, size));
  return buffer;
}

static void free_buffer(struct player *player, const struct buffer *buffer) {
  if (buffer->kind == REGISTERED)
    expect_ok(pslite_deregister(player->node, buffer->bytes, buffer->size));
  if (buffer->kind == ALLOCATED)
    expect_ok(pslite_free(player->node, buffer->base));
  else
    free(buffer->base);
}

/* Within a few bytes of a power of two from 64 B to `most`, or now and then tiny. */
static size_t choose_size(struct player *player, size_t most) {
  if (below(player, 8) == 0)
    return below(player, 3) ? below(player, 20) : 0;
  size_t size = (size_t)64 << below(player, 17);
  while (size > most)
    size = (size_t)64 << below(player, 17);
  return size + below(player, 9) - 4;
}

static void choose_keys(struct player *player, struct operation *operation) {
  static const size_t counts[] = {1, 1, 1, 2, 3, 5, 11, MOST_KEYS};
  size_t count = counts[below(player, COUNT(counts))], size = 0;
  for (size_t i = 0; i < count; i++) {
    size_t slot = below(player, KEY_POOL);
    size += player->map[operation->store][slot].size;
    if (!operation->pushes && i > 0 && size > 5 * MIB)
      break;
    operation->slots[i] = slot;
    operation->keys[i] = player->keys[slot];
    operation->transfer.key_count++;
  }
  operation->transfer.keys = operation->keys;
}

static void prepare_push(struct player *player, struct operation *operation) {
  pslite_transfer *transfer = &operation->transfer;
  size_t most = 4 * MIB / transfer->key_count, even = choose_size(player, most);
  if (below(player, 2))
    transfer->lengths = operation->lengths;
  for (size_t i = 0; i < transfer->key_count; i++) {
    operation->lengths[i] = transfer->lengths ? choose_size(player, most) : even;
    transfer->values_size += operation->lengths[i];
  }
  operation->in = make_buffer(player, transfer->values_size);
  transfer->values = operation->in.bytes;
  for (size_t i = 0, offset = 0; i < transfer->key_count; offset += operation->lengths[i++]) {
    struct value value = {random_next(&player->random), operation->lengths[i]};
    pattern_fill(operation->in.bytes + offset, value.size, value.seed);
    player->map[operation->store][operation->slots[i]] = value;
  }
}

static void prepare_pull(struct player *player, struct operation *operation) {
  pslite_transfer *transfer = &operation->transfer;
  size_t size = 0;
  bool even = true;
  operation->way = below(player, PULL_WAY_COUNT);
  for (size_t i = 0; i < transfer->key_count; i++) {
    operation->expected[i] = player->map[operation->store][operation->slots[i]];
    operation->out_lengths[i] = operation->way == PULL_FOUND ? 1 : operation->expected[i].size;
    even = even && operation->expected[i].size == operation->expected[0].size;
    size += operation->expected[i].size;
  }
  if (operation->way == PULL_LIBRARY)
    return;
  if (operation->way == PULL_FOUND) {
    transfer->found_lengths = operation->out_lengths;
    size += below(player, 2) * below(player, 5000);
  } else if (operation->way == PULL_STATED || !even) {
    transfer->out_lengths = operation->out_lengths;
  }
  transfer->out_size = size;
  if (operation->way == PULL_IN_PLACE && operation->pushes && size <= operation->in.size) {
    transfer->out = operation->in.bytes;
    return;
  }
  operation->out = make_buffer(player, size);
  transfer->out = memset(operation->out.bytes, 0xee, size);
}

static bool issue_operation(struct player *player, struct operation *operation,
                            enum store_kind store, int32_t priority) {
  static const issuer calls[] = {pslite_push, pslite_pull, pslite_push_pull};
  size_t call = below(player, COUNT(calls));
  *operation = (struct operation){.transfer = {.struct_size = sizeof(pslite_transfer),
                                               .command = (int32_t)below(player, STORE_REPLY_COUNT),
                                               .priority = priority},
                                  .pushes = calls[call] != pslite_pull,
                                  .pulls = calls[call] != pslite_push,
                                  .store = store};
  choose_keys(player, operation);
  if (operation->pushes)
    prepare_push(player, operation);
  if (operation->pulls)
    prepare_pull(player, operation);
  return expect_ok(calls[call](player->workers[store], &operation->transfer, &operation->ticket));
}

static bool check_answer(const struct operation *operation) {
  const pslite_transfer *transfer = &operation->transfer;
  const void *values = NULL;
  const uint64_t *lengths = NULL;
  size_t size = 0, offset = 0;
  if (!expect_ok(pslite_get_pulled(operation->ticket, &values, &size, &lengths)))
    return false;
  if (operation->way != PULL_LIBRARY) {
    expect(values == transfer->out);
    lengths = operation->out_lengths;
  }
  for (size_t i = 0; i < transfer->key_count; offset += lengths[i++]) {
    struct value value = operation->expected[i];
    if (!expect(lengths[i] == value.size) ||
        !expect(!value.size ||
                pattern_matches((const char *)values + offset, value.size, value.seed)))
      return false;
  }
  return expect(offset == size);
}

static bool conclude_operation(struct player *player, struct operation *operation) {
  const pslite_transfer *transfer = &operation->transfer;
  if (!expect_ok(pslite_wait(operation->ticket, patience())) ||
      (operation->pulls && !check_answer(operation))) {
    fprintf(stderr,
            "seed %" PRIu64 ", player %d: store %d, reply %d, way %d, %zu keys, "
            "%zu bytes from memory %d, %zu bytes to memory %d\n",
            test_seed(), player->number, operation->store, transfer->command, operation->way,
            transfer->key_count, transfer->values_size, operation->in.kind, transfer->out_size,
            operation->out.kind);
    return false;
  }
  pslite_release(operation->ticket);
  free_buffer(player, &operation->in);
  free_buffer(player, &operation->out);
  return true;
}

static void *play(void *argument) {
  struct player *player = argument;
  for (size_t n = 0; n < player->batches; n++) {
    enum store_kind store = (n + 2 * (size_t)player->number) % STORE_KIND_COUNT;
    int32_t priority = (int32_t)below(player, 3);
    for (size_t i = 0; i < BATCH; i++)
      if (!issue_operation(player, &player->batch[i], store, priority))
        return NULL;
    for (size_t i = 0, first = below(player, BATCH); i < BATCH; i++)
      if (!conclude_operation(player, &player->batch[(first + i) % BATCH]))
        return NULL;
  }
  return NULL;
}

static void seat(struct player *player, int number, pslite_node *node, uint32_t first_app) {
  player->number = number;
  player->node = node;
  player->random = test_seed() * 1000 + (uint64_t)number;
  for (size_t i = 0; i < KEY_POOL; i++)
    player->keys[i] = random_next(&player->random);
  for (uint32_t store = 0; store < STORE_KIND_COUNT; store++) {
    pslite_worker_options options = {.struct_size = sizeof options,
                                     .app = first_app + store,
                                     .placement = store % 3 ? NULL : pslite_place_by_range};
    assert_ok(pslite_worker_open(node, &options, &player->workers[store]));
  }
}

static void run_model(const struct job_plan *plan, size_t batches) {
  struct job *job = job_start(plan);
  uint32_t first_app = job->last_app + 1;
  for (enum store_kind store = 0; store < STORE_KIND_COUNT; store++)
    store_serve(job, store);
  int count = job->worker_count * THREADS_PER_WORKER;
  struct player *players = test_memory((size_t)count * sizeof *players);
  for (int i = 0; i < count; i++) {
    seat(&players[i], i, job->workers[i / THREADS_PER_WORKER]->node, first_app);
    players[i].batches = rounds(batches);
  }
  run_threads(play, players, sizeof *players, (size_t)count);
  job_finish(job);
}

static void several_servers_agree_with_a_map(void) {
  run_model(PLAN(.servers = 3, .workers = 2), 40);
}

static void one_server_agrees_with_a_map(void) {
  run_model(PLAN(.servers = 1, .workers = 1), 40);
}

static void joint_nodes_with_two_threads_agree_with_a_map(void) {
  run_model(PLAN(.joints = 2, .settings = {"PSLITE_THREADS=2"}), 16);
}

static void a_64k_pool_and_window_agree_with_a_map(void) {
  run_model(
      PLAN(.servers = 2, .workers = 2, .settings = {"PSLITE_POOL_SIZE=64K", "PSLITE_WINDOW=64K"}),
      10);
}

/* One key, so that the size on the wire is the size chosen, from each side of every threshold. */
static void every_size_round_a_power_of_two_survives(void) {
  const size_t distances[] = {0, 1, 8, 24, 40, 56, 64, 72, 96};
  struct job *job = job_shared();
  pslite_worker *workers[] = {store_open(job, STORE_WHOLE), store_open(job, STORE_MIXED)};
  char *in = patterned(4 * MIB + 200, 1), *out = test_memory(4 * MIB + 200);
  size_t turn = 0;
  for (size_t power = 64; power <= 4 * MIB; power *= 2)
    for (size_t i = 0; i < (power <= 64 * KIB ? COUNT(distances) : 2) && distances[i] < power; i++)
      for (size_t size = power - distances[i]; size <= power + distances[i];
           size += 2 * distances[i] + (i == 0), turn++) {
        memset(out, 0, size + 1);
        assert_ok(perform(pslite_push_pull, workers[turn % 2],
                          TRANSFER(KEY(0), VALUES(in + turn % 7 * 8, size), OUT(out, size),
                                   .command = (int32_t)(turn / 2 % STORE_REPLY_COUNT))));
        assert_true(pattern_matches_at(out, turn % 7 * 8, size, 1) && out[size] == 0);
      }
}

int main(int argc, char **argv) {
  static const struct test tests[] = {
      TEST(several_servers_agree_with_a_map),
      TEST(one_server_agrees_with_a_map),
      TEST(joint_nodes_with_two_threads_agree_with_a_map),
      TEST(a_64k_pool_and_window_agree_with_a_map),
      TEST(every_size_round_a_power_of_two_survives),
  };
  return run_suite(argc, argv, tests, COUNT(tests));
}
