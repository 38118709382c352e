/* Finds out whether a job goes on without a server that has died. */
#include "run/run.h"

#include <pslite/inspect.h>

#include <string.h>
#include <time.h>

#define ANSWER_SECONDS 5
#define PATIENCE_SECONDS 5 /* for the scheduler to notice the death */
#define PAUSE_NANOSECONDS 50000000

static void note_replicas(void *has_replicas, const pslite_setting *setting) {
  if (strcmp(setting->name, "PSLITE_REPLICAS") == 0)
    *(bool *)has_replicas = strcmp(setting->value, "1") != 0;
}

static void drop_message(void *context, pslite_log_level level, const char *message) {
  (void)context, (void)level, (void)message;
}

/* Returns false if the scheduler has not noticed the death yet. */
static bool read_outcome(const pslite_job_report *job, int rank, enum loss_outcome *outcome) {
  *outcome = LOSS_FAILS_JOB;
  for (size_t i = 0; i < job->node_count && job->phase >= PSLITE_PHASE_RUNNING; i++) {
    const pslite_node_report *node = job->nodes[i];
    if (node->server_rank != rank)
      continue;
    if (node->server_state == PSLITE_SERVER_VACANT || (node->incarnation && !job->lost_shards))
      *outcome = LOSS_COVERED;
    return *outcome == LOSS_COVERED || node->phase == PSLITE_PHASE_LOST;
  }
  return true;
}

enum loss_outcome loss_find_outcome(int rank) {
  const char *settings[] = {"DMLC_ROLE=scheduler", NULL};
  pslite_options options = {
      .struct_size = sizeof options, .settings = settings, .log = drop_message};
  bool has_replicas = false;
  (void)pslite_inspect_settings(&options, note_replicas, &has_replicas);
  enum loss_outcome outcome = LOSS_FAILS_JOB;
  for (time_t end = time(NULL) + PATIENCE_SECONDS; has_replicas && time(NULL) <= end;) {
    pslite_job_report *job = NULL;
    pslite_status status = pslite_inspect_job(&options, ANSWER_SECONDS, &job);
    if (status != PSLITE_OK)
      return status == PSLITE_PEER_LOST ? LOSS_TOO_LATE : LOSS_FAILS_JOB;
    bool is_known = read_outcome(job, rank, &outcome);
    pslite_free_report(job);
    if (is_known)
      break;
    nanosleep(&(struct timespec){0, PAUSE_NANOSECONDS}, NULL);
  }
  return outcome;
}
