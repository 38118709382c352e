#include "simulation/counters.h"

#include "cluster/cluster.h"
#include "node/node.h"
#include "simulation/model.h"

#include <stdlib.h>
#include <string.h>

#define MAX_KEYS 6 /* of one request */
#define MAX_IN_FLIGHT 8
#define HURRIED_REQUESTS 12

struct worker {
  struct node *node;
  pslite_worker *handle;
  pslite_table *table;
  struct list requests; /* in flight, the oldest first */
  unsigned in_flight, hurried;
  bool has_ended;
};

struct request {
  struct list entry;
  struct worker *worker;
  unsigned operation;
  int64_t issued_at;
  size_t key_count;
  uint64_t keys[MAX_KEYS];
  /* For each key and worker, the least count that the answer may have. */
  int32_t least[MAX_KEYS][MAX_WORKERS];
  int32_t *values, *out; /* they hold floats for a table */
};

static struct {
  struct worker workers[MAX_WORKERS];
  struct key {
    /* For each worker: its pushes so far, and how many of them are known to have been applied. */
    int32_t issued[MAX_WORKERS], applied[MAX_WORKERS];
    bool has_failed;
  } keys[KEY_COUNT];
} counters;

void counters_begin(void) {
  memset(&counters, 0, sizeof counters);
}

static void raise_to(int32_t *number, int32_t least) {
  *number = *number > least ? *number : least;
}

/* ---- Checking ---- */

static bool has_lost_owner(struct worker *worker, uint64_t key) {
  struct cluster *cluster = worker->node->node->cluster;
  uint32_t owner = shard_map_server(cluster_shard_map(cluster), key);
  return cluster_member(cluster, PSLITE_SERVER, (int)owner).state == MEMBER_LOST;
}

static void check_failure(struct request *request, pslite_status status) {
  world_trace(1, "a request has failed: %s", pslite_last_error());
  CHECK(job.may_lose_shards, "a request failed with %s, although no shard can have been lost: %s",
        pslite_status_name(status), pslite_last_error());
  for (size_t i = 0; i < request->key_count; i++)
    counters.keys[request->keys[i] & 0xff].has_failed = true;
}

static int32_t read_count(const int32_t *number) {
  float real;
  memcpy(&real, number, sizeof real);
  return job.store == STORE_TABLE ? (int32_t)real : *number;
}

/* A read that is sent again after a server's death may see its worker's later pushes. */
static void check_value(struct request *request, size_t position) {
  unsigned index = request->keys[position] & 0xff;
  struct key *key = &counters.keys[index];
  const int32_t *value = request->out + position * job.width;
  /* An earlier push may have failed, although its callback has not run yet. */
  bool is_in_doubt = job.may_lose_shards && request->worker->requests.next != &request->entry;
  for (int rank = 0; rank < job.worker_count; rank++) {
    int32_t count = read_count(&value[rank]), least = request->least[position][rank];
    CHECK(count <= key->issued[rank],
          "key %u has %d of %d pushes of worker %d: one was applied twice", index, count,
          key->issued[rank], rank);
    if (key->has_failed || (is_in_doubt && rank == request->worker->node->rank))
      continue;
    CHECK(count >= least, "key %u has %d of %d pushes of worker %d: one was lost", index, count,
          least, rank);
    CHECK(rank != request->worker->node->rank || job.replicas > 1 || count == least,
          "a read of key %u has seen push %d of its worker, which came after it", index, count);
    raise_to(&key->applied[rank], count);
  }
  CHECK(job.store != STORE_MODEL || key->has_failed || !value[MAX_WORKERS],
        "a push to key %u was applied twice, or out of order", index);
}

static void end_request(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct request *request = context;
  struct worker *worker = request->worker;
  int rank = worker->node->rank;
  world_trace(2, "ends the request from %.6f", (double)request->issued_at / SECOND - 1000);
  if (status != PSLITE_OK)
    check_failure(request, status);
  for (size_t i = 0; status == PSLITE_OK && i < request->key_count; i++) {
    if (request->operation & PSLITE_PULL)
      check_value(request, i);
    raise_to(&counters.keys[request->keys[i] & 0xff].applied[rank], request->least[i][rank]);
  }
  totals.requests++;
  worker->in_flight--;
  world_wake(&worker->node->process, worker);
  list_remove(&request->entry);
  free(request->values);
  free(request->out);
  free(request);
}

/* ---- Issuing ---- */

static struct request *make_request(struct worker *worker, unsigned operation) {
  struct request *request = malloc(sizeof *request);
  *request = (struct request){.worker = worker, .operation = operation, .issued_at = world_now()};
  list_append(&worker->requests, &request->entry);
  worker->in_flight++;
  return request;
}

static void add_key(struct request *request, unsigned index) {
  struct key *key = &counters.keys[index];
  int rank = request->worker->node->rank;
  key->issued[rank] += (request->operation & PSLITE_PUSH) != 0;
  memcpy(request->least[request->key_count], key->applied, sizeof key->applied);
  request->least[request->key_count][rank] = key->issued[rank];
  request->keys[request->key_count++] = key_at(index);
  world_trace(2, "issues operation %u on key %u, at push %d", request->operation, index,
              key->issued[rank]);
}

static pslite_status issue_on_table(struct request *request, size_t size, pslite_ticket **ticket) {
  bool pushes = request->operation & PSLITE_PUSH;
  pslite_table_call call = {.struct_size = sizeof call,
                            .ids = request->keys,
                            .id_count = request->key_count,
                            .values = pushes ? request->values : NULL,
                            .values_size = pushes ? size : 0,
                            .out = pushes ? NULL : request->out,
                            .out_size = pushes ? 0 : size,
                            .callback = end_request,
                            .context = request};
  return (pushes ? pslite_table_push : pslite_table_pull)(request->worker->table, &call, ticket);
}

static pslite_status issue_on_worker(struct request *request, size_t size, pslite_ticket **ticket) {
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = request->keys,
                              .key_count = request->key_count,
                              .values = request->values,
                              .values_size = size,
                              .out = request->out,
                              .out_size = size,
                              .callback = end_request,
                              .context = request};
  return (request->operation == PSLITE_PUSH ? pslite_push
          : request->operation == PSLITE_PULL
              ? pslite_pull
              : pslite_push_pull)(request->worker->handle, &transfer, ticket);
}

/* A table subtracts the gradient. */
static void issue(struct request *request, pslite_ticket **ticket) {
  int rank = request->worker->node->rank;
  size_t size = request->key_count * job.width * sizeof(int32_t);
  request->values = calloc(1, size);
  request->out = calloc(1, size);
  for (size_t i = 0; i < request->key_count; i++) {
    int32_t *value = request->values + i * job.width;
    value[rank] = 1;
    if (job.store == STORE_TABLE)
      memcpy(&value[rank], &(float){-1}, sizeof(float));
    else
      value[MAX_WORKERS] = request->least[i][rank];
  }
  pslite_status status =
      (request->worker->table ? issue_on_table : issue_on_worker)(request, size, ticket);
  if (status != PSLITE_OK)
    end_request(request, NULL, status);
}

/* A caller that waits drives the transport itself. */
static void issue_at_random(struct worker *worker) {
  unsigned operation = world_one_in(4) ? PSLITE_PULL : PSLITE_PUSH;
  if (!worker->table && world_one_in(5))
    operation = PSLITE_PUSH | PSLITE_PULL;
  struct request *request = make_request(worker, operation);
  unsigned index = (unsigned)world_random(world_one_in(2) ? 4 : KEY_COUNT);
  for (size_t count = 1 + world_random(MAX_KEYS); count && index < KEY_COUNT; count--) {
    add_key(request, index);
    index += 1 + (unsigned)world_random(6);
  }
  pslite_ticket *ticket = NULL;
  issue(request, world_one_in(6) ? &ticket : NULL);
  if (ticket)
    (void)pslite_wait(ticket, (double)world_random_time(20 * MILLISECOND) / SECOND);
  pslite_release(ticket);
}

static void await_requests(struct worker *worker, unsigned most) {
  for (; worker->in_flight; world_wait(worker, world_now() + SECOND)) {
    struct request *oldest = CONTAINER_OF(worker->requests.next, struct request, entry);
    CHECK(world_now() - oldest->issued_at < PATIENCE, "the request from %.6f hangs",
          (double)oldest->issued_at / SECOND - 1000);
    if (worker->in_flight <= most)
      return;
  }
}

/* A key fails if and only if its owner is lost, and the failure then says what was lost. */
static void read_last_value(struct worker *worker, unsigned index) {
  struct request *request = make_request(worker, PSLITE_PULL);
  add_key(request, index);
  pslite_ticket *ticket = NULL;
  issue(request, &ticket);
  pslite_status status = ticket ? pslite_wait(ticket, (double)PATIENCE / SECOND) : PSLITE_PEER_LOST;
  bool is_lost = has_lost_owner(worker, key_at(index));
  /* A table fails all its calls once a server is lost. */
  if (!worker->table || is_lost)
    CHECK(status == (is_lost ? PSLITE_PEER_LOST : PSLITE_OK), "the last read of key %u gave %s: %s",
          index, pslite_status_name(status), pslite_last_error());
  CHECK(!is_lost || job.replicas == 1 || cluster_has_left(worker->node->node->cluster) ||
            strstr(pslite_last_error(), "shard"),
        "this does not say what was lost: %s", pslite_last_error());
  totals.lost_keys += is_lost;
  pslite_release(ticket);
}

static void open_store(struct worker *worker) {
  pslite_node *node = worker->node->node;
  pslite_table_options table = {
      .struct_size = sizeof table, .name = "counters", .dim = job.width, .lr = 1};
  pslite_status status = job.store == STORE_TABLE
                             ? pslite_table_open(node, &table, &worker->table, NULL)
                             : pslite_worker_open(node, NULL, &worker->handle);
  CHECK(status == PSLITE_OK || job.may_lose_shards, "%s", pslite_last_error());
  worker->has_ended = status != PSLITE_OK;
}

void counters_run(struct node *node) {
  struct worker *worker = &counters.workers[node->rank];
  *worker = (struct worker){.node = node, .hurried = HURRIED_REQUESTS};
  list_init(&worker->requests);
  open_store(worker);
  if (worker->has_ended)
    return;
  while (!job.is_stopping) {
    issue_at_random(worker);
    await_requests(worker, MAX_IN_FLIGHT - 1);
    int64_t pause = world_random_time(worker->hurried ? 8 * MILLISECOND : 2 * SECOND);
    worker->hurried -= worker->hurried > 0;
    world_wait(&worker->hurried, world_now() + pause);
  }
  await_requests(worker, 0);
  for (unsigned index = 0; index < KEY_COUNT; index++)
    read_last_value(worker, index);
  await_requests(worker, 0);
  worker->has_ended = true;
}

void counters_hurry(void) {
  for (struct worker *worker = counters.workers; worker < counters.workers + MAX_WORKERS; worker++)
    if (worker->node) {
      worker->hurried = HURRIED_REQUESTS;
      world_wake(&worker->node->process, &worker->hurried);
    }
}

void counters_await_end(void) {
  counters_hurry();
  for (int rank = 0; rank < job.worker_count; rank++)
    while (!counters.workers[rank].has_ended)
      world_sleep(10 * MILLISECOND);
}

/* The pause lets the servers drop what they no longer need. */
void counters_compare_copies(void) {
  world_sleep(3 * SECOND / 2);
  for (unsigned index = 0; index < KEY_COUNT; index++) {
    const int32_t *issued = counters.keys[index].issued;
    int servers = 0, copies = 0;
    EACH_NODE(node) {
      if (!node->model || !node_is_alive(node))
        continue;
      const int32_t *value = model_find(node->model, index);
      servers++;
      copies += value != NULL;
      CHECK(!value || (!memcmp(value, issued, MAX_WORKERS * sizeof *value) && !value[MAX_WORKERS]),
            "the copy of key %u on %s is wrong", index, node->process.name);
    }
    bool is_used = issued[0] || issued[1] || issued[2];
    CHECK(!is_used || copies == (servers > 1 ? job.replicas : 1), "key %u has %d copies", index,
          copies);
  }
}
