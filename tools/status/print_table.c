/* Prints a job's status as text: a row for each node, and then what needs attention. */
#include "status/status.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_NAMED_NODES 8
#define CELL_CAPACITY 80
/* Below this ratio of the busiest server's bytes to the mean, the load counts as even. */
#define EVEN_LOAD_LIMIT 1.2

enum column {
  NODE,
  HOST,
  PID,
  VERSION,
  STATE,
  VANS,
  REQUESTS,
  SENT,
  RECEIVED,
  IN_FLIGHT,
  OPEN,
  POOL,
  LOAD,
  SHARDS,
  COLUMNS
};

static const char *const headings[COLUMNS] = {"NODE", "HOST",  "PID",   "VERSION", "STATE",
                                              "VANS", "REQ/S", "OUT/S", "IN/S",    "FLIGHT",
                                              "OPEN", "POOL",  "LOAD",  "SHARDS"};

struct cell {
  char text[CELL_CAPACITY];
};

#define FILL(cell, ...) snprintf((cell).text, CELL_CAPACITY, __VA_ARGS__)

static struct cell scaled(double number, double step, const char *const units[5]) {
  size_t unit = 0;
  for (; number >= 999.5 && unit < 4; unit++)
    number /= step;
  struct cell cell;
  FILL(cell, "%.*f%s", unit && number < 9.95, number, units[unit]);
  return cell;
}

static struct cell count_text(double count) {
  return scaled(count, 1000, (const char *const[]){"", "k", "M", "G", "T"});
}

static struct cell size_text(double size) {
  return scaled(size, 1024, (const char *const[]){"B", "KiB", "MiB", "GiB", "TiB"});
}

static struct cell time_text(double seconds) {
  struct cell cell;
  if (seconds < 120)
    FILL(cell, "%.*f s", seconds < 9.95, seconds);
  else if (seconds < 7200)
    FILL(cell, "%.0f min", seconds / 60);
  else
    FILL(cell, "%.1f h", seconds / 3600);
  return cell;
}

static struct cell name_of(const pslite_node_report *node) {
  struct cell cell;
  int rank = node->roles & (PSLITE_WORKER | PSLITE_GUEST) ? node->worker_rank : node->server_rank;
  if (rank < 0)
    FILL(cell, "%s", role_name(node->roles));
  else if (node->server_rank >= 0 && node->server_rank != rank)
    FILL(cell, "worker %d, server %d", rank, node->server_rank);
  else
    FILL(cell, "%s %d", role_name(node->roles), rank);
  return cell;
}

static const char *host_of(const pslite_node_report *node) {
  return *node->host_name ? node->host_name : node->address;
}

static void fill_row(struct cell row[COLUMNS], const pslite_node_report *node,
                     const struct analysis *analysis) {
  for (size_t column = 0; column < COLUMNS; column++)
    FILL(row[column], "-");
  row[NODE] = name_of(node);
  FILL(row[HOST], "%s", host_of(node));
  FILL(row[PID], "%d", node->process_id);
  FILL(row[VERSION], "%s", node->version);
  FILL(row[STATE], "%s", node_state(node));
  if (node->followed_shards)
    FILL(row[SHARDS], "%" PRIu32 "+%" PRIu32, node->owned_shards, node->followed_shards);
  else if (node->roles & PSLITE_SERVER)
    FILL(row[SHARDS], "%" PRIu32, node->owned_shards);
  const pslite_stats *stats = node->stats;
  if (!stats)
    return;
  for (size_t i = 0; i < node->van_count; i++) {
    size_t used = i ? strlen(row[VANS].text) : 0;
    snprintf(row[VANS].text + used, CELL_CAPACITY - used, "%s%s:%" PRIu32, i ? "," : "",
             node->vans[i], node->van_peers[i]);
  }
  row[REQUESTS] = count_text(RATE(node, requests));
  row[SENT] = size_text(RATE(node, sent_bytes));
  row[RECEIVED] = size_text(RATE(node, received_bytes));
  FILL(row[POOL], "%s/%s", size_text((double)stats->pool_bytes).text,
       size_text((double)stats->pool_size).text);
  if (node->roles & PSLITE_WORKER)
    FILL(row[IN_FLIGHT], "%" PRIu64, stats->requests_in_flight);
  if (node->roles & PSLITE_SERVER)
    FILL(row[OPEN], "%" PRIu64, stats->requests_open);
  if ((node->roles & PSLITE_SERVER) && analysis->served_bytes)
    FILL(row[LOAD], "%.0f%%", 100 * (double)stats->served_bytes / (double)analysis->served_bytes);
}

static void print_row(const struct cell row[COLUMNS], const int widths[COLUMNS]) {
  for (size_t column = 0; column < COLUMNS; column++) {
    bool is_number = column == PID || column > VANS;
    printf("%*s%s", is_number ? widths[column] : -widths[column], row[column].text,
           column + 1 < COLUMNS ? "  " : "\n");
  }
}

/* The guests follow the job's own nodes. */
static const pslite_node_report *node_in_row(const pslite_job_report *job, size_t row) {
  return row < job->node_count ? job->nodes[row] : job->guests[row - job->node_count];
}

static void print_nodes(const pslite_job_report *job, const struct analysis *analysis) {
  struct cell row[COLUMNS];
  int widths[COLUMNS] = {0};
  for (size_t i = 0; i < job->node_count + job->guest_count; i++) {
    fill_row(row, node_in_row(job, i), analysis);
    for (size_t column = 0; column < COLUMNS; column++)
      if ((int)strlen(row[column].text) > widths[column])
        widths[column] = (int)strlen(row[column].text);
  }
  for (size_t column = 0; column < COLUMNS; column++) {
    int width = FILL(row[column], "%s", headings[column]);
    widths[column] = width > widths[column] ? width : widths[column];
  }
  print_row(row, widths);
  for (size_t i = 0; i < job->node_count + job->guest_count; i++) {
    fill_row(row, node_in_row(job, i), analysis);
    print_row(row, widths);
  }
}

static const char *step_of(const pslite_node_report *node, size_t step) {
  return step < node->step_count ? node->steps[step] : NULL;
}

/* Prints one kind of step down. Nodes usually take a step for the same reason, so only the first
 * node's message is shown. */
static void print_step(const pslite_job_report *job, size_t step) {
  const pslite_node_report *first = NULL;
  size_t others = 0;
  for (size_t i = 0; i < job->node_count; i++) {
    if (!step_of(job->nodes[i], step))
      continue;
    others += first != NULL;
    first = first ? first : job->nodes[i];
  }
  if (!first)
    return;
  printf("\nStep down on %s", name_of(first).text);
  if (others)
    printf(" and %zu more", others);
  printf(": %s\n", step_of(first, step));
}

static void print_shards(const pslite_job_report *job) {
  if (!job->shard_count)
    return;
  printf("\nEpoch %" PRIu64 ": %" PRIu32 " shards, %s.\n", job->map_epoch, job->shard_count,
         job->replicas > 1 ? "2 replicas of each" : "no replicas");
  size_t servers = 0;
  for (size_t i = 0; i < job->node_count; i++)
    servers += job->nodes[i]->server_rank >= 0 && job->nodes[i]->phase != PSLITE_PHASE_LOST &&
               job->nodes[i]->server_state != PSLITE_SERVER_VACANT;
  if (job->unreplicated_shards)
    printf("  Shards with only one complete copy: %" PRIu32 ".%s\n", job->unreplicated_shards,
           servers > 1 ? "" : " A second copy needs another server: pslite serve --join");
  for (size_t i = 0; i < job->node_count; i++)
    if (job->nodes[i]->copy_failure)
      printf("  %s\n", job->nodes[i]->copy_failure);
  if (job->lost_shards)
    printf("  Lost shards: %" PRIu32 ". They wait for a replacement of their server.\n",
           job->lost_shards);
  for (size_t i = 0; i < job->move_count; i++) {
    const pslite_move_report *move = job->moves[i];
    printf("  %s %" PRIu32 " shard%s from server %d to server %d: %s.\n",
           move->makes_replicas ? "Replicating" : "Moving", move->shard_count,
           move->shard_count == 1 ? "" : "s", move->from, move->to, move_stage_name(move->stage));
  }
}

static void print_notes(const pslite_job_report *job, const struct analysis *analysis) {
  if (analysis->busiest && job->server_count > 1)
    printf("\nThe servers' load is %s: server %d has moved %.2f times the mean.\n",
           analysis->imbalance < EVEN_LOAD_LIMIT ? "even" : "uneven",
           analysis->busiest->server_rank, analysis->imbalance);
  size_t steps = 0;
  for (size_t i = 0; i < job->node_count; i++)
    steps = job->nodes[i]->step_count > steps ? job->nodes[i]->step_count : steps;
  for (size_t step = 0; step < steps; step++)
    print_step(job, step);
  for (size_t i = 0; i < job->node_count; i++)
    if (job->nodes[i]->loss)
      printf("\n%s\n", job->nodes[i]->loss);
}

/* Prints the node at `index`. Nodes of one role that have neither joined nor a rank are printed
 * together, as a count. Returns how many entries of the list it printed. */
static size_t print_awaited(const struct awaited_list *nodes, size_t index) {
  const struct awaited *awaited = &nodes->entries[index];
  size_t count = 1;
  if (awaited->rank < 0 && !awaited->node) {
    while (index + count < nodes->count && awaited[count].role == awaited->role &&
           !awaited[count].node)
      count++;
    printf("%zu more %s%s", count, role_name(awaited->role), count > 1 ? "s" : "");
  } else if (awaited->rank < 0 || awaited->role == PSLITE_SCHEDULER) {
    printf("%s %s", awaited->rank < 0 ? "a" : "the", role_name(awaited->role));
  } else {
    printf("%s %d", role_name(awaited->role), awaited->rank);
  }
  return count;
}

static void print_awaited_list(const struct awaited_list *nodes, bool with_hosts) {
  size_t index = 0;
  for (size_t named = 0; index < nodes->count && named < MAX_NAMED_NODES; named++) {
    const pslite_node_report *node = nodes->entries[index].node;
    fputs(named ? ", " : "", stdout);
    index += print_awaited(nodes, index);
    if (node && with_hosts)
      printf(" (process %d on %s)", node->process_id, host_of(node));
  }
  if (index < nodes->count)
    printf(" and %zu others", nodes->count - index);
}

static void print_waits(const struct analysis *analysis) {
  for (size_t i = 0; i < analysis->wait_count; i++) {
    const struct wait *wait = &analysis->waits[i];
    printf("%s%s has waited %s%s", i ? "" : "\n", wait->subject, time_text(wait->seconds).text,
           wait->awaited.count ? " for " : "");
    print_awaited_list(&wait->awaited, false);
    puts(".");
    if (wait->note)
      printf("  %s\n", wait->note);
  }
  if (analysis->stragglers.count) {
    printf("Straggler%s: ", analysis->stragglers.count > 1 ? "s" : "");
    print_awaited_list(&analysis->stragglers, true);
    putchar('\n');
  }
}

void print_table(const pslite_job_report *job, const struct analysis *analysis) {
  printf("Job %s%sat %s: %s, %d server%s and %d worker%s, up %s\n\n", job->job_id,
         *job->job_id ? " " : "", job->scheduler, phase_name(job->phase), job->server_count,
         job->server_count == 1 ? "" : "s", job->worker_count, job->worker_count == 1 ? "" : "s",
         time_text(job->age).text);
  print_nodes(job, analysis);
  print_shards(job);
  print_notes(job, analysis);
  print_waits(analysis);
}
