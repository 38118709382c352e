#include "van/ranking.h"

#include "base/text.h"
#include "van/affinity.h"
#include "van/sockets.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What rails are compared by, the weightiest first. */
enum key { KEY_NAMED, KEY_REACH, KEY_SPEED, KEY_DISTANCE, KEY_BRIDGES, KEY_SUBNET, KEY_COUNT };

/* Each is followed by the name of the best rail. */
static const char *const drawbacks[KEY_COUNT + 1] = {
    [KEY_NAMED] = "DMLC_INTERFACE or the node's address prefers",
    [KEY_REACH] = "it has a worse route to the first server than",
    [KEY_SPEED] = "it is slower than",
    [KEY_DISTANCE] = "it is farther from the node's GPU or memory than",
    [KEY_BRIDGES] = "it is farther from the node's GPU than",
    [KEY_SUBNET] = "the subnet favours",
    [KEY_COUNT] = "it is left to the host's other ranks, and is as good as"};

struct candidate {
  struct van_rail rail;
  enum affinity affinity;  /* to the first peer, or on a node that listens, to its own address */
  int64_t keys[KEY_COUNT]; /* higher is better */
  size_t position;
};

void ranking_pass_over(const struct van_config *config, const struct van_rail *rail,
                       const char *format, ...) {
  if (!config->observer)
    return;
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  config->observer->hear(config->observer->context, rail, reason);
}

/* Two named interfaces, such as VLANs, are two rails even if they share a port. */
bool ranking_is_same_rail(const struct settings *settings, const struct van_rail *a,
                          const struct van_rail *b) {
  bool goes_by_interface = settings->interfaces.count > 1 || !a->device[0];
  return a->port == b->port && strcmp(a->device, b->device) == 0 &&
         (!goes_by_interface || strcmp(a->interface, b->interface) == 0);
}

static struct candidate describe(const struct van_config *config, const struct van_rail *rail) {
  const struct settings *settings = config->settings;
  struct van_address own = {0};
  text_append(own.text, sizeof own.text, "%s", net_join(config->hosts->advertised, 1).text);
  (void)sockets_parse_address(&own);
  enum affinity affinity = affinity_to_peer(rail, config->first_peer ? config->first_peer : &own);
  struct candidate candidate = {.rail = *rail, .affinity = affinity};
  int64_t *keys = candidate.keys;
  keys[KEY_SPEED] = (int64_t)rail->bits_per_second;
  if (config->first_peer) {
    keys[KEY_REACH] = affinity < AFFINITY_ROUTE ? affinity : AFFINITY_ROUTE;
    keys[KEY_SUBNET] = affinity >= AFFINITY_SUBNET;
  } else {
    bool is_named =
        settings->interfaces.count || settings->node_host[0] || settings->listen_host[0];
    candidate.rail.is_advertised = affinity == AFFINITY_SAME_ADDRESS;
    keys[KEY_NAMED] = is_named && candidate.rail.is_advertised;
    /* The joint nodes of a host all advertise one address, yet must spread over its rails. */
    if (!(settings->roles & PSLITE_WORKER) && affinity >= AFFINITY_SUBNET)
      keys[KEY_SUBNET] = affinity;
  }
  if (settings->interfaces.count > 1)
    keys[KEY_NAMED] = -settings_interface_index(&settings->interfaces, rail->interface);
  return candidate;
}

/* Returns how many candidates it has written. */
static size_t gather(const struct van_config *config, const struct van_rail *found,
                     size_t found_count, struct candidate *candidates) {
  const struct settings *settings = config->settings;
  size_t count = 0;
  for (const struct van_rail *rail = found; rail < found + found_count; rail++) {
    if (settings->interfaces.count > 1 &&
        settings_interface_index(&settings->interfaces, rail->interface) < 0) {
      ranking_pass_over(config, rail, "DMLC_INTERFACE does not name it");
      continue;
    }
    struct candidate candidate = describe(config, rail);
    size_t place = 0;
    while (place < count && !ranking_is_same_rail(settings, &candidates[place].rail, rail))
      place++;
    if (place == count || candidate.affinity > candidates[place].affinity)
      candidates[place] = candidate;
    count += place == count;
  }
  return count;
}

/* Returns KEY_COUNT if the two are equally good. */
static enum key first_difference(const struct candidate *a, const struct candidate *b) {
  enum key key = KEY_NAMED;
  while (key < KEY_COUNT && a->keys[key] == b->keys[key])
    key++;
  return key;
}

static int compare(const void *first, const void *second) {
  const struct candidate *a = first, *b = second;
  enum key key = first_difference(a, b);
  if (key < KEY_COUNT)
    return a->keys[key] > b->keys[key] ? -1 : 1;
  if (a->position != b->position)
    return a->position < b->position ? -1 : 1;
  int order = strverscmp(a->rail.device, b->rail.device);
  return order ? order : strverscmp(a->rail.interface, b->rail.interface);
}

/* A port on the GPU's own switch counts as twice as fast, because only there does GPUDirect spare
 * the copies through host memory. */
#define SWITCH_GAIN 2

/* Whether the topology can change which of the sorted candidates is the best. */
static bool is_close_contest(const struct candidate *candidates, size_t count) {
  return count > 1 && first_difference(&candidates[0], &candidates[1]) >= KEY_SPEED &&
         SWITCH_GAIN * candidates[1].keys[KEY_SPEED] >= candidates[0].keys[KEY_SPEED];
}

struct nearness ranking_locate(struct topology *topology, const struct van_rail *rail) {
  struct nearness nearness = topology_locate(topology, rail->device);
  return nearness.distance == DISTANCE_UNKNOWN ? topology_locate(topology, rail->interface)
                                               : nearness;
}

static void add_nearness(struct topology *topology, struct candidate *candidate) {
  struct nearness nearness = ranking_locate(topology, &candidate->rail);
  candidate->keys[KEY_SPEED] *= nearness.distance == DISTANCE_SWITCH ? SWITCH_GAIN : 1;
  candidate->keys[KEY_DISTANCE] = -(int64_t)nearness.distance;
  candidate->keys[KEY_BRIDGES] = -(int64_t)nearness.bridges;
  candidate->position = nearness.position;
}

/* Counts the candidates whose first difference from the best is `key` or a later one. */
static size_t count_alike(const struct candidate *candidates, size_t count, enum key key) {
  size_t alike = 1;
  for (size_t i = 1; i < count; i++)
    alike += first_difference(&candidates[0], &candidates[i]) >= key;
  return alike;
}

/* Chooses one of `tied` equally good rails, so that the host's other ranks choose the others. The
 * host has `groups` such sets of rails, for example one on each socket. A launcher may deal its
 * ranks to the sockets in blocks or in turn. In turn, a set gets only every so many ranks, so the
 * choice moves on by one whenever it would begin to repeat. */
static size_t take_turn(const struct van_config *config, size_t tied, size_t groups) {
  const struct settings *settings = config->settings;
  int gpu = topology_gpu_index(memory_topology(config->memory));
  if (gpu >= 0)
    return (size_t)gpu % tied;
  size_t rank = (size_t)(settings->local_rank >= 0 ? settings->local_rank
                         : settings->rank >= 0     ? settings->rank
                                                   : getpid());
  size_t period = tied;
  while (groups > 1 && period % groups != 0)
    period += tied;
  return (rank + rank / period) % tied;
}

/* Sorts the candidates. The best are the first `*tied`, and the result is the one to begin with. */
static size_t sort(const struct van_config *config, struct candidate *candidates, size_t count,
                   size_t *tied) {
  *tied = 1;
  qsort(candidates, count, sizeof *candidates, compare);
  if (!is_close_contest(candidates, count))
    return 0;
  for (size_t i = 0; i < count; i++)
    add_nearness(memory_topology(config->memory), &candidates[i]);
  qsort(candidates, count, sizeof *candidates, compare);
  *tied = count_alike(candidates, count, KEY_COUNT);
  return take_turn(config, *tied, count_alike(candidates, count, KEY_DISTANCE) / *tied);
}

static void explain(const struct van_config *config, const struct candidate *candidate,
                    const struct candidate *best) {
  enum key key = first_difference(candidate, best);
  bool is_only_farther =
      key == KEY_SPEED && candidate->rail.bits_per_second >= best->rail.bits_per_second;
  ranking_pass_over(config, &candidate->rail, "%s %s",
                    drawbacks[is_only_farther ? KEY_BRIDGES : key],
                    best->rail.interface[0] ? best->rail.interface : best->rail.device);
}

pslite_status ranking_choose(const struct van_config *config, const struct van_rail *found,
                             size_t found_count, struct van_rail rails[VAN_MAX_RAILS],
                             unsigned *count, struct error *error) {
  struct candidate *candidates = calloc(found_count + 1, sizeof *candidates);
  if (!candidates)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to rank the network adapters");
  size_t total = gather(config, found, found_count, candidates), tied = 0;
  size_t first = sort(config, candidates, total, &tied);
  *count = (unsigned)min_size(total, VAN_MAX_RAILS);
  for (size_t i = 0; i < total; i++) {
    const struct candidate *next = &candidates[i < tied ? (first + i) % tied : i];
    if (i < *count)
      rails[i] = next->rail;
    if (i > 0)
      explain(config, next, &candidates[first]);
  }
  free(candidates);
  return PSLITE_OK;
}
