#include "scenario.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

static double resident_bytes(void) {
  char line[256] = "";
  FILE *file = fopen("/proc/self/statm", "re");
  if (!file)
    return 0;
  const char *second = fgets(line, sizeof line, file) ? strchr(line, ' ') : NULL;
  fclose(file);
  return second ? strtod(second, NULL) * (double)sysconf(_SC_PAGESIZE) : 0;
}

static double descriptors(void) {
  DIR *folder = opendir("/proc/self/fd");
  if (!folder)
    return 0;
  double count = -3; /* ".", ".." and the folder's own */
  while (readdir(folder))
    count++;
  closedir(folder);
  return count;
}

struct usage usage_of_process(void) {
  struct timespec time;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
  struct rusage resources;
  getrusage(RUSAGE_SELF, &resources);
  return (struct usage){.cpu_seconds = (double)time.tv_sec + (double)time.tv_nsec / 1e9,
                        .resident_bytes = resident_bytes(),
                        .peak_resident_bytes = 1024 * (double)resources.ru_maxrss,
                        .descriptors = descriptors()};
}

static void add_usage(void *context, const pslite_message *reply) {
  struct usage *total = context, one;
  memcpy(&one, reply->body, sizeof one);
  total->cpu_seconds += one.cpu_seconds;
  total->resident_bytes += one.resident_bytes;
  total->peak_resident_bytes += one.peak_resident_bytes;
  total->descriptors += one.descriptors;
  total->handled_bytes += one.handled_bytes;
}

struct usage usage_of_servers(struct job *job) {
  struct usage total = {0};
  pslite_command command = {.struct_size = sizeof command,
                            .roles = PSLITE_SERVER,
                            .rank = PSLITE_EVERY_RANK,
                            .replied = add_usage,
                            .context = &total};
  pslite_ticket *ticket;
  require(pslite_send_command(job->node, &command, &ticket));
  require(pslite_wait(ticket, PSLITE_FOREVER));
  pslite_release(ticket);
  double servers = pslite_count(job->node, PSLITE_SERVER);
  total.cpu_seconds /= servers;
  total.resident_bytes /= servers;
  total.peak_resident_bytes /= servers;
  total.descriptors /= servers;
  return total;
}
