#include "node.h"

/* One key, with one request in flight, and what the worker knows of its counter. */
struct account {
  uint64_t key, sequence;
  char *buffer; /* from the heap or the library, by turns */
  size_t size;
  pslite_ticket *ticket;
  uint64_t server_incarnation, count; /* in the latest answer */
  uint64_t handled, unknown;          /* fates of the failures since then */
};

struct stream {
  pthread_t thread;
  int server;
  uint64_t random;
  struct account accounts[KEYS_PER_LINK];
  _Atomic int64_t answered, lost, broken;
};

static struct {
  pslite_node *node;
  pslite_worker *worker;
  uint32_t incarnation;
  size_t largest;
  unsigned pause_ms;
  atomic_bool stopping;
  int stream_count;
  struct stream streams[MOST_SERVERS];
} traffic;

static int place(void *context, uint64_t key, int server_count) {
  (void)context;
  return (int)(key % (uint64_t)server_count);
}

pslite_worker *open_application(pslite_node *node, uint32_t app) {
  pslite_worker_options options = {.struct_size = sizeof options, .app = app, .placement = place};
  pslite_worker *worker = NULL;
  require_ok(pslite_worker_open(node, &options, &worker));
  return worker;
}

static void count_failure(struct stream *stream, pslite_status status) {
  if (status == PSLITE_PEER_LOST)
    stream->lost++;
  else if (status == PSLITE_LINK_BROKEN)
    stream->broken++;
  else
    report_violation("a request failed with %s: %s", pslite_status_name(status),
                     pslite_last_error());
}

static void issue(struct stream *stream, struct account *account) {
  struct stamp stamp = {DATA_MARKER, traffic.incarnation, ++account->sequence, 0};
  size_t most = traffic.largest >> random_below(&stream->random, 12);
  size_t length = random_below(&stream->random, most + 1);
  memcpy(account->buffer, &stamp, sizeof stamp);
  pattern_fill(account->buffer + sizeof stamp, length, stamp.sequence);
  account->size = sizeof stamp + length;
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &account->key,
                              .key_count = 1,
                              .values = account->buffer,
                              .values_size = account->size,
                              .out = account->buffer,
                              .out_size = account->size};
  account->ticket = NULL;
  pslite_status status = pslite_push_pull(traffic.worker, &transfer, &account->ticket);
  if (status != PSLITE_OK)
    count_failure(stream, status);
}

static void check_answer(struct account *account) {
  struct stamp stamp;
  memcpy(&stamp, account->buffer, sizeof stamp);
  if (stamp.sequence != account->sequence ||
      !pattern_matches(account->buffer + sizeof stamp, account->size - sizeof stamp,
                       ~stamp.sequence))
    report_violation("the answer of %zu bytes for key %" PRIu64 " has wrong bytes", account->size,
                     account->key);
  uint64_t least = account->count + account->handled + 1, most = least + account->unknown;
  if (stamp.incarnation != account->server_incarnation) {
    least = 1;
    most -= account->count;
  }
  if (stamp.count < least || stamp.count > most)
    report_violation("the sum for key %" PRIu64 " is %" PRIu64 ", and by the fates of its requests "
                     "it is from %" PRIu64 " to %" PRIu64,
                     account->key, stamp.count, least, most);
  account->server_incarnation = stamp.incarnation;
  account->count = stamp.count;
  account->handled = account->unknown = 0;
}

static void settle(struct stream *stream, struct account *account) {
  pslite_status status = pslite_wait(account->ticket, PSLITE_FOREVER);
  if (status == PSLITE_OK) {
    check_answer(account);
    stream->answered++;
  } else {
    pslite_fate fate = PSLITE_FATE_UNKNOWN;
    count_failure(stream, status);
    require_ok(pslite_get_fate(account->ticket, stream->server, &fate));
    account->handled += fate == PSLITE_FATE_HANDLED;
    account->unknown += fate == PSLITE_FATE_UNKNOWN;
  }
  pslite_release(account->ticket);
}

static void *flow(void *argument) {
  struct stream *stream = argument;
  while (!traffic.stopping) {
    for (size_t i = 0; i < KEYS_PER_LINK; i++)
      issue(stream, &stream->accounts[i]);
    for (size_t i = 0; i < KEYS_PER_LINK; i++)
      if (stream->accounts[i].ticket)
        settle(stream, &stream->accounts[i]);
    usleep(1000 * traffic.pause_ms);
  }
  return NULL;
}

static void start_stream(struct stream *stream, int server) {
  stream->server = server;
  stream->random = (uint64_t)server;
  for (size_t i = 0; i < KEYS_PER_LINK; i++) {
    size_t size = sizeof(struct stamp) + traffic.largest;
    void *buffer = NULL;
    if (i % 2)
      require_ok(pslite_alloc(traffic.node, size, &buffer));
    else
      buffer = malloc(size);
    stream->accounts[i].buffer = buffer;
    stream->accounts[i].key = i * (uint64_t)traffic.stream_count + (uint64_t)server;
  }
  if (pthread_create(&stream->thread, NULL, flow, stream) != 0)
    abort();
}

void traffic_start(pslite_node *node, size_t largest, unsigned pause_ms) {
  traffic.node = node;
  traffic.worker = open_application(node, TRAFFIC_APP);
  traffic.incarnation = own_incarnation(node);
  traffic.largest = largest;
  traffic.pause_ms = pause_ms;
  traffic.stream_count = pslite_count(node, PSLITE_SERVER);
  for (int server = 0; server < traffic.stream_count; server++)
    start_stream(&traffic.streams[server], server);
}

void traffic_report(int server) {
  report_number("answered", traffic.streams[server].answered);
  report_number("lost", traffic.streams[server].lost);
  report_number("broken", traffic.streams[server].broken);
}

void traffic_stop(void) {
  traffic.stopping = true;
  for (int server = 0; server < traffic.stream_count; server++) {
    pthread_join(traffic.streams[server].thread, NULL);
    for (size_t i = 0; i < KEYS_PER_LINK; i += 2)
      free(traffic.streams[server].accounts[i].buffer);
  }
  traffic.stream_count = 0;
}
