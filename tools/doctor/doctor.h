/* `pslite doctor` has three modes. Alone, it examines this host. As the command of a job, it
 * measures the link of every pair of a worker and a server, and prints the results as a matrix.
 * two_hosts.h describes the third. */
#ifndef PSLITE_TOOLS_DOCTOR_DOCTOR_H
#define PSLITE_TOOLS_DOCTOR_DOCTOR_H

#include <pslite/examine.h>
#include <pslite/pslite.h>

#include <stdbool.h>

#define VAN_CAPACITY 16
#define NOTE_CAPACITY 2048

/* How a pair is worse than comparable pairs, if it is. */
enum outlier { OUTLIER_NONE, OUTLIER_LATENCY, OUTLIER_BANDWIDTH, OUTLIER_VAN, OUTLIER_FAILED };

/* The measurements of one pair. Nodes send this struct to each other as raw bytes. */
struct pair {
  char van[VAN_CAPACITY]; /* "" if there is no link */
  double latency_us;      /* round trip of a small push; 0 if the pair failed */
  double gbps;
};

/* A server or a worker in the matrix. */
struct matrix_node {
  char address[sizeof((pslite_peer_info){0}).address];
  char note[NOTE_CAPACITY]; /* the node's first failure, or else its worst step down */
};

/* The results of a whole job. The index into `pairs` and `outliers` is worker * server_count +
 * server. */
struct matrix {
  int server_count, worker_count;
  struct pair *pairs;
  enum outlier *outliers;
  struct matrix_node *servers, *workers;
};

/* ---- host.c and job.c: each returns the exit status ---- */

int examine_host(const char *const *settings, bool as_json);
int examine_job(bool as_json);

/* ---- link_tester.c ---- */

struct link_tester;

/* Prepares the node for measurements: a server starts to answer them, and a worker can then make
 * them. The tester is freed with the node. */
pslite_status link_tester_open(pslite_node *node, struct link_tester **opened);

/* Checks and times this worker's link to one server, which blocks for about `seconds`. On failure
 * it returns false and writes the reason to `error`. */
bool link_tester_measure(struct link_tester *tester, int server, double seconds, struct pair *pair,
                         char error[NOTE_CAPACITY]);

/* ---- median.c ---- */

/* Returns the median, and sorts `values`. If `count` is even, it returns the greater of the two
 * middle values. */
double median(double *values, size_t count);

/* ---- outliers.c ---- */

/* Fills `matrix->outliers`. Returns false when out of memory. */
bool matrix_find_outliers(struct matrix *matrix);

/* Returns whether so many of a node's pairs are outliers that the node is the likely cause. */
bool matrix_node_is_outlier(const struct matrix *matrix, unsigned role, int rank);

/* ---- print_matrix.c ---- */

void matrix_print_text(const struct matrix *matrix);
void matrix_print_json(const struct matrix *matrix);

/* Prints text to stdout, with `indent` spaces after each newline. Any other control character is
 * printed as '?'. */
void print_indented(const char *text, int indent);

#endif
