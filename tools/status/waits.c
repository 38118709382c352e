/* Works out from a job's report what the job is waiting for, and which nodes are the cause. */
#include "status/status.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A wait that is shorter than this is normal, and makes no node a straggler. */
#define LONG_WAIT_SECONDS 1.0
#define EVERY_ROLE (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)

struct search {
  const pslite_job_report *job;
  struct analysis *analysis;
  bool is_out_of_memory;
};

/* Appends to the list. The list grows whenever its count is zero or a power of two, so it needs no
 * field for its capacity. */
static void append(struct search *search, struct awaited_list *nodes, struct awaited awaited) {
  if ((nodes->count & (nodes->count - 1)) == 0) {
    struct awaited *list = realloc(nodes->entries, (2 * nodes->count + 1) * sizeof *list);
    search->is_out_of_memory |= !list;
    if (!list)
      return;
    nodes->entries = list;
  }
  nodes->entries[nodes->count++] = awaited;
}

/* Adds a node to those that `wait` is for. A joint node is listed as a worker if `roles` includes
 * the workers, and otherwise as a server. */
static void add_awaited(struct search *search, struct wait *wait, const pslite_node_report *node,
                        unsigned roles) {
  struct awaited awaited = {PSLITE_SCHEDULER, 0, node};
  if (node->roles & roles & PSLITE_WORKER)
    awaited = (struct awaited){PSLITE_WORKER, node->worker_rank, node};
  else if (node->roles & PSLITE_SERVER)
    awaited = (struct awaited){PSLITE_SERVER, node->server_rank, node};
  append(search, &wait->awaited, awaited);
}

/* Starts to fill the next free wait. It is part of the analysis only after wait_count is raised. */
static struct wait *begin_wait(struct search *search, const char *kind, const char *subject) {
  struct wait *wait = &search->analysis->waits[search->analysis->wait_count];
  *wait = (struct wait){.kind = kind};
  snprintf(wait->subject, sizeof wait->subject, "%s", subject);
  return wait;
}

static bool keep_if_any(struct search *search, const struct wait *wait) {
  search->analysis->wait_count += wait->awaited.count > 0;
  return wait->awaited.count > 0;
}

/* Adds the nodes of a role that have not joined. Their ranks are known only if every node of that
 * role that has joined has a rank. */
static void add_missing(struct search *search, struct wait *wait, unsigned role, int count) {
  bool *is_taken = calloc((size_t)count + 1, sizeof *is_taken);
  search->is_out_of_memory |= !is_taken;
  if (!is_taken)
    return;
  int missing = count;
  bool has_ranks = true;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    int rank = role == PSLITE_SERVER ? node->server_rank : node->worker_rank;
    missing -= (node->roles & role) != 0;
    has_ranks &= rank >= 0 || !(node->roles & role);
    is_taken[rank >= 0 ? rank : count] = true;
  }
  for (int rank = 0; rank < count && missing > 0; rank++) {
    if (!is_taken[rank]) {
      append(search, &wait->awaited, (struct awaited){role, has_ranks ? rank : -1, NULL});
      missing--;
    }
  }
  free(is_taken);
}

static void find_start(struct search *search) {
  const pslite_job_report *job = search->job;
  struct wait *wait = begin_wait(search, "start", "The start");
  wait->seconds = job->age;
  if (job->phase == PSLITE_PHASE_JOINING) {
    wait->note = "Not joined yet: see whether the process runs, and what it prints.";
    add_missing(search, wait, PSLITE_WORKER, job->worker_count);
    add_missing(search, wait, PSLITE_SERVER, job->server_count);
  } else {
    wait->note = "Its links are not made yet: check that it can reach the servers' data ports.";
    for (size_t i = 0; i < job->node_count; i++) {
      const pslite_node_report *node = job->nodes[i];
      if (node->phase == PSLITE_PHASE_LINKING)
        add_awaited(search, wait, node, EVERY_ROLE);
    }
  }
  keep_if_any(search, wait);
}

static void find_silence(struct search *search) {
  struct wait *wait = begin_wait(search, "silence", "The scheduler");
  wait->note = "No answer: the process is stopped or starved, or its host is cut off.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (node->silence > 0)
      add_awaited(search, wait, node, EVERY_ROLE);
    wait->seconds = fmax(wait->seconds, node->silence);
  }
  keep_if_any(search, wait);
}

static void find_barrier(struct search *search, unsigned roles) {
  static const char *const subjects[] = {"",
                                         "The scheduler's barrier",
                                         "The servers' barrier",
                                         "The barrier of the scheduler and the servers",
                                         "The workers' barrier",
                                         "The barrier of the scheduler and the workers",
                                         "The barrier of the servers and the workers",
                                         "The barrier of all nodes"};
  struct wait *wait = begin_wait(search, "barrier", subjects[roles]);
  bool is_in_use = false;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (node->barriers & (1U << roles)) {
      is_in_use = true;
      wait->seconds = fmax(wait->seconds, node->waited);
    }
  }
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    bool is_exempt = (node->roles == PSLITE_SCHEDULER && node->phase == PSLITE_PHASE_FINISHING) ||
                     node->server_state == PSLITE_SERVER_VACANT;
    if (is_in_use && (node->roles & roles) && !(node->barriers & (1U << roles)) && !is_exempt)
      add_awaited(search, wait, node, roles);
  }
  keep_if_any(search, wait);
}

/* Servers call pslite_finish at the start of a job, so the job waits for its finish only after a
 * worker has called it. */
static void find_finish(struct search *search) {
  struct wait *wait = begin_wait(search, "finish", "The finish");
  bool has_begun = false;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if ((node->roles & PSLITE_WORKER) && node->phase == PSLITE_PHASE_FINISHING) {
      has_begun = true;
      wait->seconds = fmax(wait->seconds, node->waited);
    }
  }
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (has_begun && node->phase == PSLITE_PHASE_RUNNING)
      add_awaited(search, wait, node, EVERY_ROLE);
  }
  keep_if_any(search, wait);
}

static bool is_stalled(const pslite_node_report *node) {
  return node->stats && node->stats->requests_in_flight && node->worker_idle >= LONG_WAIT_SECONDS;
}

static bool find_handlers(struct search *search) {
  struct wait *wait = begin_wait(search, "handler", "A request");
  wait->note = "The server's handler has not returned.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (node->stats && node->stats->requests_in_handler && node->server_idle >= LONG_WAIT_SECONDS) {
      add_awaited(search, wait, node, PSLITE_SERVER);
      wait->seconds = fmax(wait->seconds, node->server_idle);
    }
  }
  return keep_if_any(search, wait);
}

static uint64_t requests_sent(const pslite_node_report *node) {
  return node->stats->requests - node->stats->served_requests;
}

/* Adds the workers that are behind, when servers hold back replies as in a synchronous round. Those
 * are the workers with no request in flight. If every worker has one in flight, they are the
 * workers that have sent the fewest. */
static void add_workers_behind(struct search *search, struct wait *wait) {
  uint64_t least = UINT64_MAX;
  uint64_t most = 0;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (!(node->roles & PSLITE_WORKER) || node->phase == PSLITE_PHASE_LOST)
      continue;
    if (!node->stats || !node->stats->requests_in_flight) {
      add_awaited(search, wait, node, PSLITE_WORKER);
      continue;
    }
    least = requests_sent(node) < least ? requests_sent(node) : least;
    most = requests_sent(node) > most ? requests_sent(node) : most;
  }
  if (wait->awaited.count || least >= most)
    return;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if ((node->roles & PSLITE_WORKER) && node->stats && requests_sent(node) == least)
      add_awaited(search, wait, node, PSLITE_WORKER);
  }
}

static void find_requests(struct search *search) {
  double stalled_for = 0;
  bool replies_are_held = false;
  bool a_server_is_silent = false;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    stalled_for = fmax(stalled_for, is_stalled(node) ? node->worker_idle : 0);
    replies_are_held |= node->stats && node->stats->requests_open;
    a_server_is_silent |= (node->roles & PSLITE_SERVER) && node->silence > 0;
  }
  if (find_handlers(search) || a_server_is_silent || stalled_for == 0)
    return;
  struct wait *wait = begin_wait(search, "round", "A round");
  wait->seconds = stalled_for;
  wait->note = "The servers hold the other workers' requests unanswered.";
  if (replies_are_held)
    add_workers_behind(search, wait);
  if (keep_if_any(search, wait))
    return;
  wait = begin_wait(search, "reply", "A request");
  wait->seconds = stalled_for;
  wait->note = replies_are_held ? "The server's handler has returned without answering."
                                : "No server has it: pslite_serve has not been called for its "
                                  "application, or a link is cut.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if ((node->roles & PSLITE_SERVER) && node->stats &&
        (replies_are_held ? node->stats->requests_open > 0 : node->stats->served_requests == 0))
      add_awaited(search, wait, node, PSLITE_SERVER);
  }
  search->analysis->wait_count++;
}

static bool is_listed(const struct awaited_list *nodes, const pslite_node_report *node) {
  for (size_t i = 0; node && i < nodes->count; i++)
    if (nodes->entries[i].node == node)
      return true;
  return false;
}

/* Lists the nodes that cause a long wait. A node that is late for a barrier or for the finish is
 * left out if it is itself waiting for another node. */
static void find_stragglers(struct search *search) {
  struct analysis *analysis = search->analysis;
  for (size_t i = 0; i < analysis->wait_count; i++) {
    const struct wait *wait = &analysis->waits[i];
    bool is_barrier_or_finish = !strcmp(wait->kind, "barrier") || !strcmp(wait->kind, "finish");
    for (size_t j = 0; j < wait->awaited.count && wait->seconds >= LONG_WAIT_SECONDS; j++) {
      const struct awaited *awaited = &wait->awaited.entries[j];
      bool waits_itself =
          is_barrier_or_finish && (awaited->node->barriers || is_stalled(awaited->node));
      if (!waits_itself && !is_listed(&analysis->stragglers, awaited->node))
        append(search, &analysis->stragglers, *awaited);
    }
  }
}

bool analyze_waits(struct analysis *analysis, const pslite_job_report *job) {
  struct search search = {.job = job, .analysis = analysis};
  find_silence(&search);
  if (job->phase < PSLITE_PHASE_RUNNING)
    find_start(&search);
  if (job->phase == PSLITE_PHASE_RUNNING) {
    find_requests(&search);
    for (unsigned roles = 1; roles <= EVERY_ROLE; roles++)
      find_barrier(&search, roles);
    find_finish(&search);
  }
  find_stragglers(&search);
  return !search.is_out_of_memory;
}

void analysis_free(struct analysis *analysis) {
  for (size_t i = 0; i < analysis->wait_count; i++)
    free(analysis->waits[i].awaited.entries);
  free(analysis->stragglers.entries);
}
