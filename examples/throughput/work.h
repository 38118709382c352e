/* What to measure, as given on the command line. */
#ifndef THROUGHPUT_WORK_H
#define THROUGHPUT_WORK_H

#include <stdbool.h>
#include <stddef.h>

#define CACHE_LINE 64

enum mode { MODE_PUSH, MODE_PULL, MODE_PUSHPULL };
enum buffers { BUFFERS_HEAP, BUFFERS_LIBRARY, BUFFERS_REGISTERED };
enum memory { MEMORY_HOST, MEMORY_CUDA };
enum handler { HANDLER_SUM, HANDLER_DISCARD, HANDLER_WHOLE, HANDLER_TAKE };

extern const char *const work_mode_names[];
extern const char *const work_buffers_names[];
extern const char *const work_memory_names[];
extern const char *const work_handler_names[];

struct work {
  enum mode mode;
  enum buffers buffers;
  enum memory memory, server_memory;
  enum handler handler;
  size_t size;   /* of a value: whole floats */
  size_t stride; /* from one value to the next in memory: whole cache lines */
  size_t inflight;
  double seconds;
  double warm_up; /* seconds before those */
  bool json;
};

/* Exits after --help, which prints `about` and the options, and after a mistake. */
void work_parse(int argc, char **argv, const char *about, struct work *work);

/* The payload's rate; a push-pull moves its value both ways. */
double work_gbps(const struct work *work, double requests_per_second);

#endif
