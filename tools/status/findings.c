/* Works out from a report whom the job is waiting for, and how evenly its servers are loaded. */
#include "status/status.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* In seconds. A shorter wait is the job's ordinary pace. */
#define A_WHILE 1.0
#define EVERY_ROLE (PSLITE_SCHEDULER | PSLITE_SERVER | PSLITE_WORKER)

struct search {
  const pslite_job_report *job;
  struct findings *findings;
  bool lacks_memory;
};

/* The list's capacity is the power of two at or above its count. */
static void add(struct search *search, struct parties *parties, struct party party) {
  if ((parties->count & (parties->count - 1)) == 0) {
    struct party *list = realloc(parties->list, (2 * parties->count + 1) * sizeof *list);
    search->lacks_memory |= !list;
    if (!list)
      return;
    parties->list = list;
  }
  parties->list[parties->count++] = party;
}

/* A joint node is named as its worker, if that is one of `roles`. */
static void await_node(struct search *search, struct wait *wait, const pslite_node_report *node,
                       unsigned roles) {
  struct party party = {PSLITE_SCHEDULER, 0, node};
  if (node->roles & roles & PSLITE_WORKER)
    party = (struct party){PSLITE_WORKER, node->worker_rank, node};
  else if (node->roles & PSLITE_SERVER)
    party = (struct party){PSLITE_SERVER, node->server_rank, node};
  add(search, &wait->awaited, party);
}

/* The wait counts only once it is kept. */
static struct wait *draft(struct search *search, const char *kind, const char *subject) {
  struct wait *wait = &search->findings->waits[search->findings->wait_count];
  *wait = (struct wait){.kind = kind};
  snprintf(wait->subject, sizeof wait->subject, "%s", subject);
  return wait;
}

static bool keep_if_any(struct search *search, const struct wait *wait) {
  search->findings->wait_count += wait->awaited.count > 0;
  return wait->awaited.count > 0;
}

/* Their ranks are known if those who have come chose theirs, or none has come. */
static void await_missing(struct search *search, struct wait *wait, unsigned role, int count) {
  bool *is_taken = calloc((size_t)count + 1, sizeof *is_taken);
  search->lacks_memory |= !is_taken;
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
      add(search, &wait->awaited, (struct party){role, has_ranks ? rank : -1, NULL});
      missing--;
    }
  }
  free(is_taken);
}

static void find_start(struct search *search) {
  const pslite_job_report *job = search->job;
  struct wait *wait = draft(search, "start", "The start");
  wait->seconds = job->age;
  if (job->phase == PSLITE_PHASE_JOINING) {
    wait->note = "Not joined yet: see whether the process runs, and what it prints.";
    await_missing(search, wait, PSLITE_WORKER, job->worker_count);
    await_missing(search, wait, PSLITE_SERVER, job->server_count);
  } else {
    wait->note = "Its links are not made yet: check that it can reach the servers' data ports.";
    for (size_t i = 0; i < job->node_count; i++) {
      const pslite_node_report *node = job->nodes[i];
      if (node->phase == PSLITE_PHASE_LINKING)
        await_node(search, wait, node, EVERY_ROLE);
    }
  }
  keep_if_any(search, wait);
}

static void find_silence(struct search *search) {
  struct wait *wait = draft(search, "silence", "The scheduler");
  wait->note = "No answer: the process is stopped or starved, or its host is cut off.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (node->silence > 0)
      await_node(search, wait, node, EVERY_ROLE);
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
  struct wait *wait = draft(search, "barrier", subjects[roles]);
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
    bool is_excused = node->roles == PSLITE_SCHEDULER && node->phase == PSLITE_PHASE_FINISHING;
    if (is_in_use && (node->roles & roles) && !(node->barriers & (1U << roles)) && !is_excused)
      await_node(search, wait, node, roles);
  }
  keep_if_any(search, wait);
}

/* Servers call pslite_finish early, so it is a wait only once a worker has. */
static void find_finish(struct search *search) {
  struct wait *wait = draft(search, "finish", "The finish");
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
      await_node(search, wait, node, EVERY_ROLE);
  }
  keep_if_any(search, wait);
}

static bool is_stalled(const pslite_node_report *node) {
  return node->stats && node->stats->requests_in_flight && node->worker_idle >= A_WHILE;
}

static bool find_handlers(struct search *search) {
  struct wait *wait = draft(search, "handler", "A request");
  wait->note = "The server's handler has not returned.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (node->stats && node->stats->requests_in_handler && node->server_idle >= A_WHILE) {
      await_node(search, wait, node, PSLITE_SERVER);
      wait->seconds = fmax(wait->seconds, node->server_idle);
    }
  }
  return keep_if_any(search, wait);
}

static uint64_t requests_sent(const pslite_node_report *node) {
  return node->stats->requests - node->stats->served_requests;
}

/* Servers hold replies, as in a synchronous round. The workers that are behind have nothing in
 * flight; or, where all have something, they have sent the least. */
static void await_laggards(struct search *search, struct wait *wait) {
  uint64_t least = UINT64_MAX;
  uint64_t most = 0;
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if (!(node->roles & PSLITE_WORKER) || node->phase == PSLITE_PHASE_LOST)
      continue;
    if (!node->stats || !node->stats->requests_in_flight) {
      await_node(search, wait, node, PSLITE_WORKER);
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
      await_node(search, wait, node, PSLITE_WORKER);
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
  struct wait *wait = draft(search, "round", "A round");
  wait->seconds = stalled_for;
  wait->note = "The servers hold the other workers' requests unanswered.";
  if (replies_are_held)
    await_laggards(search, wait);
  if (keep_if_any(search, wait))
    return;
  wait = draft(search, "reply", "A request");
  wait->seconds = stalled_for;
  wait->note = replies_are_held ? "The server's handler has returned without answering."
                                : "No server has it: pslite_serve has not been called for its "
                                  "application, or a link is cut.";
  for (size_t i = 0; i < search->job->node_count; i++) {
    const pslite_node_report *node = search->job->nodes[i];
    if ((node->roles & PSLITE_SERVER) && node->stats &&
        (replies_are_held ? node->stats->requests_open > 0 : node->stats->served_requests == 0))
      await_node(search, wait, node, PSLITE_SERVER);
  }
  search->findings->wait_count++;
}

static bool is_listed(const struct parties *parties, const pslite_node_report *node) {
  for (size_t i = 0; node && i < parties->count; i++)
    if (parties->list[i].node == node)
      return true;
  return false;
}

/* A node that is late for a barrier because it waits for another is not the cause. */
static void find_stragglers(struct search *search) {
  struct findings *findings = search->findings;
  for (size_t i = 0; i < findings->wait_count; i++) {
    const struct wait *wait = &findings->waits[i];
    bool is_meeting = !strcmp(wait->kind, "barrier") || !strcmp(wait->kind, "finish");
    for (size_t j = 0; j < wait->awaited.count && wait->seconds >= A_WHILE; j++) {
      const struct party *party = &wait->awaited.list[j];
      bool waits_itself = is_meeting && (party->node->barriers || is_stalled(party->node));
      if (!waits_itself && !is_listed(&findings->stragglers, party->node))
        add(search, &findings->stragglers, *party);
    }
  }
}

static void weigh_servers(struct findings *findings, const pslite_job_report *job) {
  int servers = 0;
  uint64_t bytes = 0;
  const pslite_node_report *busiest = NULL;
  for (size_t i = 0; i < job->node_count; i++) {
    const pslite_node_report *node = job->nodes[i];
    if (!(node->roles & PSLITE_SERVER) || !node->stats)
      continue;
    servers++;
    bytes += node->stats->served_bytes;
    if (node->stats->served_requests &&
        (!busiest || node->stats->served_bytes > busiest->stats->served_bytes))
      busiest = node;
  }
  if (!busiest || !bytes || servers < job->server_count)
    return;
  findings->served_bytes = bytes;
  findings->busiest = busiest;
  findings->imbalance = (double)busiest->stats->served_bytes * (double)servers / (double)bytes;
}

bool findings_draw(struct findings *findings, const pslite_job_report *job) {
  *findings = (struct findings){0};
  struct search search = {.job = job, .findings = findings};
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
  weigh_servers(findings, job);
  return !search.lacks_memory;
}

void findings_clear(struct findings *findings) {
  for (size_t i = 0; i < findings->wait_count; i++)
    free(findings->waits[i].awaited.list);
  free(findings->stragglers.list);
}
