/* `pslite doctor --listen` and `--connect` check the transfers between two hosts. The two programs
 * form a job without servers, through which they exchange their results. Each step of the check
 * runs in a child process, so that a driver which crashes or hangs costs only that step. The first
 * step examines the host, and each further step tries one van, or one van on one rail. */
#ifndef PSLITE_TOOLS_DOCTOR_TWO_HOSTS_H
#define PSLITE_TOOLS_DOCTOR_TWO_HOSTS_H

#include "doctor/doctor.h"

#define STEP_EXAMINE "examine"

/* The last line of the first step begins with this. The names of further steps follow, each after a
 * space: the host's vans, and "VAN/RAIL" for each rail if DMLC_INTERFACE lists several. GPU_WORD
 * comes last if the host has a GPU. */
#define TO_TRY_LABEL "to try     "
#define GPU_WORD "(gpu)"
#define WORDS_CAPACITY 1024

struct two_hosts {
  const char *address; /* of the host that listens; NULL unless this mode was chosen */
  bool listens;
  long port;    /* of the two programs' own job; the job of a van has the next one */
  long timeout; /* in seconds */
  /* Only a child has these. */
  const char *step; /* STEP_EXAMINE, "VAN" or "VAN/RAIL" */
  bool has_gpu;
  bool has_rail; /* this host lists the step's rail, and must use no other */
};

/* ---- two_hosts.c, host.c and van_check.c: each returns the exit status ---- */

int check_two_hosts(const struct two_hosts *options);
int examine_for_two_hosts(void);
int check_van(const struct two_hosts *options);

/* ---- two_hosts_job.c ---- */

/* Joins the job of the two programs, or in a child the job of its van. The host that listens has
 * rank 0. */
pslite_status two_hosts_join(const struct two_hosts *options, pslite_node **node);

/* Whether the node of a child has warned that one of its rails is down. */
bool two_hosts_saw_rail_down(void);

/* Puts a token into the environment, unless the user has named one. The host that listens makes a
 * code and shows it, and the other reads it from stdin. Returns false after printing why. */
bool two_hosts_share_token(const struct two_hosts *options);

/* ---- step.c ---- */

#define STEP_TEXT_CAPACITY 65536

/* The hosts send this struct to each other as raw bytes. */
struct step_result {
  char has_passed;
  char text[STEP_TEXT_CAPACITY]; /* all that the child printed, and how it ended if that was odd */
};

/* Runs the step that `options` names in a child process. A child that prints nothing for twice the
 * timeout is killed. */
void step_run(const struct two_hosts *options, struct step_result *result);

#endif
