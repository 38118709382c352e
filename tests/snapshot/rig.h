/* Folders, jobs and numbered values for the tests of snapshots. */
#ifndef PSLITE_TESTS_SNAPSHOT_RIG_H
#define PSLITE_TESTS_SNAPSHOT_RIG_H

#include "collective/rig.h"
#include "snapshot/disk.h"

#define AT(...)                                                                                    \
  (&(pslite_snapshot_options){.struct_size = sizeof(pslite_snapshot_options), .path = __VA_ARGS__})

/* Returns a new, empty folder, which is removed when the program ends. */
const char *new_folder(void);

/* These two return test memory. The second finds the one name in `folder` that matches a glob. */
const char *path_in(const char *folder, const char *name);
const char *only_match(const char *folder, const char *pattern);

size_t count_matches(const char *folder, const char *pattern);
void write_file(const char *path, const char *text);

/* Starts a job whose servers all sum application 0. */
struct job *summing_job(const struct job_plan *plan, pslite_aggregate_options options);

/* Has a new node take rank 1, and waits until worker 0 knows. */
void replace_server_1(struct job *job);

pslite_worker *open_app(struct job *job, int rank, uint32_t app, pslite_placement placement);

/* All three are led by worker 0. The last two wait for the outcome. */
pslite_ticket *start_save(struct job *job, const pslite_snapshot_options *options);
pslite_status save(struct job *job, const pslite_snapshot_options *options);
pslite_status load(struct job *job, const pslite_snapshot_options *options);

/* These use `count` keys that are spread over all 64 bits. Number j of key i is `base` + i + j. */
pslite_transfer numbered(size_t count, size_t width, float base);
void push_numbered(pslite_worker *worker, size_t count, size_t width, float base);
void assert_numbered(pslite_worker *worker, size_t count, size_t width, float base);
uint64_t spread_key(size_t index);

/* Verifies a snapshot of SAVED_KEYS keys of SAVED_WIDTH numbers, and returns the one `base` with
 * which they were all pushed. */
enum { SAVED_KEYS = 64, SAVED_WIDTH = 4 };
int saved_base(const char *path);

/* Makes `call` block for the data files in `folder`, until release_disk. */
void hold_disk(const char *folder, const char *call);
bool disk_is_reached(void);
void release_disk(void);

#endif
