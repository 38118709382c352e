/* The orders. Each is a word and up to five numbers, and is answered by an event of that name. */
#include "node.h"

#include <sys/wait.h>

#define MOST_TICKETS 4096
#define LARGEST_PUSH ((size_t)4 << 20)

static pslite_node *node;
static pslite_worker *plain;
static pslite_ticket *tickets[MOST_TICKETS]; /* from `send`, until `wait` */
static size_t ticket_count;
static uint64_t key_of_sent;
static char zeros[LARGEST_PUSH];

static void peer_changed(void *context, unsigned role, int rank, pslite_peer_state state) {
  (void)context;
  report_begin(state == PSLITE_PEER_STATE_LOST ? "lost" : "replaced");
  report_number("role", role);
  report_number("rank", rank);
  report_end();
}

/* send SERVER SIZE COMMAND COUNT DEADLINE_MS: issues pushes, all to one server until `wait`. */
static void order_send(const long *numbers) {
  key_of_sent = (uint64_t)numbers[0];
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &key_of_sent,
                              .key_count = 1,
                              .values = zeros,
                              .values_size = (size_t)numbers[1],
                              .command = (int32_t)numbers[2],
                              .deadline = (double)numbers[4] / 1000};
  pslite_status status = PSLITE_OK;
  for (long i = 0; i < numbers[3] && status == PSLITE_OK && ticket_count < MOST_TICKETS; i++)
    if ((status = pslite_push(plain, &transfer, &tickets[ticket_count])) == PSLITE_OK)
      ticket_count++;
  answer("send", status);
}

/* wait: gives the first failure among the pushes sent, and counts their fates. */
static void order_wait(const long *numbers) {
  (void)numbers;
  int64_t fates[3] = {0};
  pslite_ticket *failed = NULL;
  for (size_t i = 0; i < ticket_count; i++) {
    pslite_fate fate = PSLITE_FATE_UNKNOWN;
    if (pslite_wait(tickets[i], PSLITE_FOREVER) != PSLITE_OK && !failed)
      failed = tickets[i];
    require_ok(pslite_get_fate(tickets[i], (int)key_of_sent, &fate));
    fates[fate]++;
  }
  pslite_status status = failed ? pslite_test(failed) : PSLITE_OK;
  report_begin("wait");
  report_status(status);
  report_number("not_handled", fates[PSLITE_FATE_NOT_HANDLED]);
  report_number("unknown", fates[PSLITE_FATE_UNKNOWN]);
  report_number("handled", fates[PSLITE_FATE_HANDLED]);
  report_end();
  while (ticket_count > 0)
    pslite_release(tickets[--ticket_count]);
}

static void order_handled(const long *numbers) {
  (void)numbers;
  report_begin("handled");
  report_number("count", serving_handled());
  report_end();
}

static void order_guests(const long *numbers) {
  (void)numbers;
  report_begin("guests");
  report_number("count", pslite_count(node, PSLITE_GUEST));
  report_end();
}

/* traffic LARGEST PAUSE_MS */
static void order_traffic(const long *numbers) {
  traffic_start(node, (size_t)numbers[0], (unsigned)numbers[1]);
  answer("traffic", PSLITE_OK);
}

/* progress SERVER */
static void order_progress(const long *numbers) {
  report_begin("progress");
  traffic_report((int)numbers[0]);
  report_end();
}

static void order_open(const long *numbers) {
  (void)numbers;
  answer("open", group_open(node));
}

/* begin KIND COUNT: starts a call on the group that `open` made. */
static void order_begin(const long *numbers) {
  answer("begin", group_begin((enum call_kind)numbers[0], (size_t)numbers[1]));
}

static void order_end(const long *numbers) {
  (void)numbers;
  answer("end", group_end());
}

/* communicator NAME TIMEOUT_MS */
static void order_communicator(const long *numbers) {
  answer("communicator", communicator_open(node, numbers[0], (double)numbers[1] / 1000));
}

/* repeat KIND */
static void order_repeat(const long *numbers) {
  answer("repeat", communicator_repeat((enum call_kind)numbers[0]));
}

static void order_meet(const long *numbers) {
  (void)numbers;
  answer("meet", communicator_perform(PSLITE_BARRIER, 0));
}

/* message RANK */
static void order_message(const long *numbers) {
  answer("message", communicator_perform(PSLITE_SEND, (int)numbers[0]));
}

/* barrier ROLES */
static void order_barrier(const long *numbers) {
  answer("barrier", pslite_barrier(node, (unsigned)numbers[0]));
}

/* command ROLES RANK */
static void order_command(const long *numbers) {
  pslite_command command = {.struct_size = sizeof command,
                            .roles = (unsigned)numbers[0],
                            .rank = (int)numbers[1],
                            .body = COMMAND_MARKER,
                            .body_size = sizeof COMMAND_MARKER};
  pslite_ticket *ticket = NULL;
  pslite_status status = pslite_send_command(node, &command, &ticket);
  answer("command", status == PSLITE_OK ? pslite_wait(ticket, PSLITE_FOREVER) : status);
  pslite_release(ticket);
}

/* peer ROLE RANK */
static void order_peer(const long *numbers) {
  pslite_peer_info info = {.struct_size = sizeof info};
  require_ok(pslite_get_peer(node, (unsigned)numbers[0], (int)numbers[1], &info));
  report_begin("peer");
  report_text("van", info.van ? info.van : "");
  report_text("host", info.address);
  report_number("lost", info.state == PSLITE_PEER_STATE_LOST);
  report_number("incarnation", info.incarnation);
  report_end();
}

/* Returns how many calls in a forked child failed to say that it is one. */
static int call_as_child(void) {
  pslite_transfer transfer = {.struct_size = sizeof transfer, .keys = &key_of_sent, .key_count = 1};
  pslite_stats stats = {.struct_size = sizeof stats};
  void *address = NULL;
  int wrong = pslite_barrier(node, pslite_roles(node) | PSLITE_SERVER) != PSLITE_FORKED;
  wrong += !strstr(pslite_last_error(), "fork");
  wrong += pslite_alloc(node, 4096, &address) != PSLITE_FORKED;
  wrong += pslite_get_stats(node, &stats) != PSLITE_FORKED;
  wrong += plain && pslite_push(plain, &transfer, NULL) != PSLITE_FORKED;
  wrong += plain && pslite_wait_all(plain, PSLITE_FOREVER) != PSLITE_FORKED;
  for (size_t i = 0; i < ticket_count; i++) {
    wrong += pslite_wait(tickets[i], PSLITE_FOREVER) != PSLITE_FORKED;
    wrong += pslite_cancel(tickets[i]) != PSLITE_FORKED;
    pslite_release(tickets[i]);
  }
  wrong += pslite_leave(node, NULL) != PSLITE_FORKED;
  return wrong + (pslite_finish(node) != PSLITE_FORKED);
}

/* fork SECONDS: a child that calls the library and exits, or else one that idles for that long. */
static void order_fork(const long *numbers) {
  int result = 0;
  pid_t child = fork();
  if (child == 0) {
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
      close(fd);
    _exit(numbers[0] ? (int)sleep((unsigned)numbers[0]) : call_as_child());
  }
  if (child < 0 || (numbers[0] == 0 && waitpid(child, &result, 0) != child))
    result = -1;
  report_begin("fork");
  report_number("result", result);
  report_number("child", child);
  report_end();
}

static void order_finish(const long *numbers) {
  (void)numbers;
  traffic_stop();
  answer("finish", pslite_finish(node));
  node = NULL;
}

static void order_depart(const long *numbers) {
  (void)numbers;
  traffic_stop();
  answer("depart", pslite_finish_within(node, 0));
  node = NULL;
}

static void order_leave(const long *numbers) {
  (void)numbers;
  traffic_stop();
  answer("leave", pslite_leave(node, "it was told to leave"));
  node = NULL;
}

static const struct order orders[] = {
    {"send", order_send},         {"wait", order_wait},
    {"handled", order_handled},   {"traffic", order_traffic},
    {"progress", order_progress}, {"barrier", order_barrier},
    {"command", order_command},   {"peer", order_peer},
    {"cut", order_cut},           {"open", order_open},
    {"begin", order_begin},       {"end", order_end},
    {"fork", order_fork},         {"finish", order_finish},
    {"leave", order_leave},       {"depart", order_depart},
    {"guests", order_guests},     {"communicator", order_communicator},
    {"repeat", order_repeat},     {"meet", order_meet},
    {"message", order_message},   {0}};

static void start(void) {
  pslite_options options = {.struct_size = sizeof options, .peer_changed = peer_changed};
  bool is_guest = !getenv("DMLC_ROLE") && getenv("FAULT_NODE_IS_GUEST");
  pslite_status status = (is_guest ? pslite_connect : pslite_start)(&options, &node);
  if (status != PSLITE_OK) {
    answer("start", status);
    return;
  }
  unsigned roles = pslite_roles(node);
  serving_start(node);
  if (roles & (PSLITE_WORKER | PSLITE_GUEST))
    plain = open_application(node, PLAIN_APP);
  int64_t incarnation = own_incarnation(node);
  report_begin("start");
  report_status(status);
  report_number("rank", pslite_rank(node, roles & PSLITE_WORKER ? PSLITE_WORKER : roles));
  report_number("incarnation", incarnation);
  report_end();
}

int main(void) {
  char line[256];
  start();
  while (node && fgets(line, sizeof line, stdin))
    obey(orders, line);
  if (node)
    order_leave(NULL);
  return 0;
}
