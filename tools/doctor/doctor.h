/* `pslite doctor`: examines this host, or as a job's command, every pair of a worker and a server.
 */
#ifndef PSLITE_TOOLS_DOCTOR_DOCTOR_H
#define PSLITE_TOOLS_DOCTOR_DOCTOR_H

#include <pslite/examine.h>
#include <pslite/pslite.h>

#include <stdbool.h>

#define VAN_CAPACITY 16
#define NOTE_CAPACITY 2048

/* Why a pair stands out from those like it. */
enum oddity { ODD_NOT, ODD_LATENCY, ODD_BANDWIDTH, ODD_VAN, ODD_FAILED };

/* It travels between nodes as it is. */
struct pair {
  char van[VAN_CAPACITY]; /* "" if there is no link */
  double latency_us;      /* of a small push and its answer; 0 if the pair failed */
  double gbps;
};

struct host {
  char address[sizeof((pslite_peer_info){0}).address];
  char note[NOTE_CAPACITY]; /* its first failure, or else its gravest step down */
};

/* Pairs and their oddities are indexed by worker * server_count + server. */
struct matrix {
  int server_count, worker_count;
  struct pair *pairs;
  enum oddity *oddities;
  struct host *servers, *workers;
};

/* ---- host.c and job.c: each returns the exit status ---- */

int examine_host(const char *const *settings, bool as_json);
int examine_job(bool as_json);

/* ---- measure.c ---- */

struct gauge;

/* Has a server answer, and readies a worker. The gauge is freed with the node. */
pslite_status gauge_open(pslite_node *node, struct gauge **opened);

/* Checks and times the link to one server, for about `seconds`. False, with `error`, if it fails.
 */
bool gauge_measure(struct gauge *gauge, int server, double seconds, struct pair *pair,
                   char error[NOTE_CAPACITY]);

/* Reorders `values`. Of two middle ones it takes the greater. */
double median(double *values, size_t count);

/* ---- odd.c ---- */

/* Fills `oddities`. False when out of memory. */
bool matrix_judge(struct matrix *matrix);

/* Whether that node stands out from the others of its role, by most or all of its pairs. */
bool matrix_blames(const struct matrix *matrix, unsigned role, int rank);

/* ---- matrix.c ---- */

void matrix_print_text(const struct matrix *matrix);
void matrix_print_json(const struct matrix *matrix);

/* Writes text to stdout with `indent` spaces after each newline, and no other control character. */
void print_indented(const char *text, int indent);

#endif
