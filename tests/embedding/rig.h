/* Opens embedding tables on the nodes of a test job, and makes calls on them. */
#ifndef PSLITE_TESTS_EMBEDDING_RIG_H
#define PSLITE_TESTS_EMBEDDING_RIG_H

#include "support/job.h"
#include "support/requests.h"
#include "support/resizing.h"

#define TABLE(...)                                                                                 \
  (&(pslite_table_options){.struct_size = sizeof(pslite_table_options), __VA_ARGS__})
#define CALL(...) (&(pslite_table_call){.struct_size = sizeof(pslite_table_call), __VA_ARGS__})
#define IDS(array, count) .ids = (array), .id_count = (count)

/* Fields of a TABLE whose rows start as 0, and fall by each gradient. */
#define COUNTING(table_name, width) .name = (table_name), .dim = (width), .lr = 1

#define REJOINING .settings = {"PSLITE_REJOIN_TIMEOUT=60"}

typedef pslite_status (*table_function)(pslite_table *, const pslite_table_call *,
                                        pslite_ticket **);

/* Starts a job whose servers host tables. */
struct job *start_hosts(const struct job_plan *plan);

/* Has one more server join and host tables, without waiting for its shards. Returns its rank. */
int add_host(struct job *job);

/* Has a new process take the member's rank, and waits until every running worker knows. */
void replace_member(struct job_member *member, const char *rank_setting);

/* These assert that the function returns PSLITE_OK. */
pslite_table *open_table(struct job *job, int rank, const pslite_table_options *options);
pslite_ticket *start_call(table_function function, pslite_table *table,
                          const pslite_table_call *call);

/* Makes a call, and waits for it. For any thread. */
pslite_status make_call(table_function function, pslite_table *table,
                        const pslite_table_call *call);

/* Test memory with the ids from `first` on, and with numbers that are all `number`. */
uint64_t *id_range(uint64_t first, size_t count);
float *same_numbers(float number, size_t count);

/* These are for a table of width 1, and the ids from `first` on. The first sends ones. */
pslite_ticket *start_ones(table_function function, pslite_table *table, uint64_t first,
                          size_t count);
void assert_rows_are(pslite_table *table, uint64_t first, size_t count, float expected);

uint64_t count_rows(pslite_table *table);

/* The first returns the path of a new, empty folder, in test memory. */
const char *make_folder(void);
void remove_folder(const char *path);

#endif
