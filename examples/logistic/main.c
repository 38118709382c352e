/* Sparse logistic regression. Each feature's index is a key. In every round the workers pull the
 * weights that their part of a batch names and push its gradient, and the servers apply AdaGrad.
 * Run it with: pslite run -s 2 -w 2 -- ./logistic FILE */
#include "libsvm.h"

#include <pslite/pslite.h>

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

struct options {
  const char *path;
  size_t epochs, batch;
  double rate;
};

/* A key's value. The optimiser's state lies beside the weight; a push has the gradient in the
 * weight's place. */
struct parameter {
  float weight, squares;
};

/* The keys that some examples name, each once and sorted. */
struct batch {
  uint64_t *keys;
  struct parameter *pulled, *pushed;
  size_t key_count;
};

/* Summed over the examples that were seen. */
struct score {
  double loss, hits;
};

struct trainer {
  struct options options;
  struct dataset dataset;
  pslite_worker *worker;
  pslite_group *group;
};

static void fail(const char *message) {
  fprintf(stderr, "logistic: %s\n", message);
  exit(EXIT_FAILURE);
}

static void check(pslite_status status) {
  if (status != PSLITE_OK)
    fail(pslite_last_error());
}

static void await(pslite_ticket *ticket) {
  check(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
}

static void *allocate(size_t count, size_t size) {
  void *array = calloc(count + 1, size);
  if (!array)
    fail("out of memory");
  return array;
}

/* ---- A server ---- */

static pslite_status adagrad(void *context, const pslite_round *round) {
  const struct options *options = context;
  for (size_t i = 0; i < round->key_count; i++) {
    struct parameter *parameter = round->values[i];
    float gradient = ((const struct parameter *)round->sums[i])->weight;
    parameter->squares += gradient * gradient;
    parameter->weight -= (float)options->rate * gradient / (1 + sqrtf(parameter->squares));
  }
  return PSLITE_OK;
}

/* ---- A worker ---- */

static int compare_keys(const void *a, const void *b) {
  return (*(const uint64_t *)a > *(const uint64_t *)b) -
         (*(const uint64_t *)a < *(const uint64_t *)b);
}

static struct batch make_batch(const struct example *examples, size_t count) {
  size_t all = 0, distinct = 0;
  for (size_t i = 0; i < count; i++)
    all += examples[i].feature_count;
  uint64_t *keys = allocate(all, sizeof *keys), *next = keys;
  for (size_t i = 0; i < count; i++)
    for (size_t j = 0; j < examples[i].feature_count; j++)
      *next++ = examples[i].features[j].index;
  qsort(keys, all, sizeof *keys, compare_keys);
  for (size_t i = 0; i < all; i++)
    if (!distinct || keys[i] != keys[distinct - 1])
      keys[distinct++] = keys[i];
  return (struct batch){keys, allocate(distinct, sizeof(struct parameter)),
                        allocate(distinct, sizeof(struct parameter)), distinct};
}

static size_t place_in(const struct batch *batch, uint64_t key) {
  const uint64_t *found = bsearch(&key, batch->keys, batch->key_count, sizeof key, compare_keys);
  return (size_t)(found - batch->keys);
}

static void add_example(struct batch *batch, const struct example *example, struct score *score) {
  const struct feature *first = example->features, *end = first + example->feature_count;
  double margin = 0;
  for (const struct feature *feature = first; feature < end; feature++)
    margin += (double)batch->pulled[place_in(batch, feature->index)].weight * feature->value;
  double error = 1 / (1 + exp(-margin)) - example->is_positive;
  for (const struct feature *feature = first; feature < end; feature++)
    batch->pushed[place_in(batch, feature->index)].weight += (float)(error * feature->value);
  double against = example->is_positive ? -margin : margin;
  score->loss += fmax(against, 0) + log1p(exp(-fabs(against)));
  score->hits += against < 0;
}

/* With no examples it still takes part in the round. */
static void run_batch(const struct trainer *trainer, const struct example *examples, size_t count,
                      bool learns, struct score *score) {
  struct batch batch = make_batch(examples, count);
  size_t size = batch.key_count * sizeof(struct parameter);
  pslite_transfer pull = {
      .struct_size = sizeof pull, .keys = batch.keys, .key_count = batch.key_count};
  pslite_transfer push = pull;
  pslite_ticket *ticket;
  pull.out = batch.pulled;
  pull.out_size = size;
  check(pslite_pull(trainer->worker, &pull, &ticket));
  await(ticket);
  for (size_t i = 0; i < count; i++)
    add_example(&batch, &examples[i], score);
  if (learns) {
    push.values = batch.pushed;
    push.values_size = size;
    check(pslite_push_round(trainer->group, &push, &ticket));
    await(ticket);
  }
  free(batch.keys);
  free(batch.pulled);
  free(batch.pushed);
}

/* A batch is a stretch of the file, so its gradient doesn't depend on the number of workers.
 * Returns the score of them all. */
static struct score run_epoch(const struct trainer *trainer, bool learns) {
  const struct dataset *dataset = &trainer->dataset;
  struct score score = {0};
  for (size_t start = 0, first = 0; start < dataset->total; start += trainer->options.batch) {
    size_t end = first;
    while (end < dataset->count && dataset->examples[end].number < start + trainer->options.batch)
      end++;
    run_batch(trainer, end > first ? &dataset->examples[first] : NULL, end - first, learns, &score);
    first = end;
  }
  pslite_collective sum = {.struct_size = sizeof sum,
                           .values = &score,
                           .out = &score,
                           .size = sizeof score,
                           .type = PSLITE_FLOAT64};
  pslite_ticket *ticket;
  check(pslite_all_reduce(trainer->group, &sum, &ticket));
  await(ticket);
  return score;
}

static void train(pslite_node *node, const struct options *options) {
  struct trainer trainer = {.options = *options};
  int rank = pslite_rank(node, PSLITE_WORKER), workers = pslite_count(node, PSLITE_WORKER);
  if (!dataset_read(&trainer.dataset, options->path, (size_t)rank, (size_t)workers)) {
    dataset_free(&trainer.dataset);
    check(pslite_leave(node, trainer.dataset.error)); /* the other nodes hear why */
    fail(trainer.dataset.error);
  }
  check(pslite_worker_open(node, NULL, &trainer.worker));
  check(pslite_group_open(node, NULL, &trainer.group));
  double total = (double)trainer.dataset.total;
  for (size_t epoch = 1; epoch <= options->epochs; epoch++) {
    struct score score = run_epoch(&trainer, true);
    if (rank == 0)
      printf("epoch %zu: loss %.6f\n", epoch, score.loss / total);
  }
  struct score score = run_epoch(&trainer, false);
  if (rank == 0)
    printf("%.0f examples: loss %.6f, accuracy %.4f\n", total, score.loss / total,
           score.hits / total);
  dataset_free(&trainer.dataset);
}

/* ---- Every node ---- */

static struct options parse_options(int argc, char **argv) {
  static const char usage[] = "usage: logistic [--epochs 10] [--batch 64] [--rate 0.5] FILE";
  static const struct option names[] = {{"epochs", required_argument, NULL, 'e'},
                                        {"batch", required_argument, NULL, 'b'},
                                        {"rate", required_argument, NULL, 'r'},
                                        {NULL, 0, NULL, 0}};
  struct options options = {.epochs = 10, .batch = 64, .rate = 0.5};
  for (int letter; (letter = getopt_long(argc, argv, "", names, NULL)) != -1;) {
    char *end = NULL;
    double number = letter == '?' ? 0 : strtod(optarg, &end);
    if (!end || *end || !(number > 0 && number < 1e12) ||
        (letter != 'r' && number != floor(number)))
      fail(usage);
    if (letter == 'r')
      options.rate = number;
    else
      *(letter == 'e' ? &options.epochs : &options.batch) = (size_t)number;
  }
  if (optind != argc - 1)
    fail(usage);
  options.path = argv[optind];
  return options;
}

int main(int argc, char **argv) {
  struct options options = parse_options(argc, argv);
  pslite_node *node;
  check(pslite_start(NULL, &node));
  pslite_aggregate_options server = {.struct_size = sizeof server,
                                     .flags = PSLITE_FIXED_ORDER,
                                     .update = adagrad,
                                     .context = &options};
  if (pslite_roles(node) & PSLITE_SERVER)
    check(pslite_aggregate(node, &server));
  if (pslite_roles(node) & PSLITE_WORKER)
    train(node, &options);
  check(pslite_finish(node));
  return EXIT_SUCCESS;
}
