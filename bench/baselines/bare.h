/* The work of pslite-throughput with nothing but a bare transport under it. driver.c has main() and
 * the timed loop; each baseline defines what is declared first here. Requests complete in the order
 * issued. Any failure ends the program. */
#ifndef BENCH_BARE_H
#define BENCH_BARE_H

#include "throughput/floats.h"
#include "throughput/work.h"

/* Goes before each request and each reply. */
struct header {
  uint32_t mode;
  uint32_t key;
};

struct request {
  struct header header;
  float *values;
  float *out;
};

struct link;

extern const char bare_name[];
extern const bool bare_sums; /* false: a push overwrites the store */

struct link *link_open(const struct work *work);
void link_issue(struct link *link, struct request *request);
/* `request` is the oldest one in flight. */
void link_await(struct link *link, struct request *request);
void link_close(struct link *link);

/* Unless `holds`, prints `what` with errno's text and exits. */
void bare_require(bool holds, const char *what);

/* Zeroed and resident. */
void *bare_allocate(size_t size);

/* Listens on a free loopback port. */
int bare_listen(int *port);

/* Runs `serve` in a child process, which owns the listener and dies with this one. */
void bare_start_server(void (*serve)(const struct work *work, int listener, char *store),
                       const struct work *work, int listener);
void bare_stop_server(void);

#endif
