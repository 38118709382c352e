/* Sets of tensors in which a stale or misplaced byte shows, and short ways to publish and fetch. */
#ifndef PSLITE_TESTS_PUBLISHING_RIG_H
#define PSLITE_TESTS_PUBLISHING_RIG_H

#include "embedding/rig.h"

#define PUBLISH(...)                                                                               \
  (&(pslite_publish_options){.struct_size = sizeof(pslite_publish_options), __VA_ARGS__})
#define FETCH(...)                                                                                 \
  (&(pslite_fetch_options){.struct_size = sizeof(pslite_fetch_options), __VA_ARGS__})

#define MAX_TENSORS 40

/* The first tensor holds a stamp, and the others hold patterns that depend on the stamp. */
struct model {
  pslite_tensor tensors[MAX_TENSORS];
  size_t count;
  uint64_t stored_size; /* what one version takes on all servers together */
  uint64_t version;     /* from the latest call that has succeeded */
  int64_t shapes[MAX_TENSORS];
  char names[MAX_TENSORS][8];
};

/* Fields of a PUBLISH and of a FETCH. */
#define FROM(model)                                                                                \
  .name = "policy", .tensors = (model)->tensors, .tensor_count = (model)->count,                   \
  .version = &(model)->version
#define INTO(model)                                                                                \
  .name = "policy", .out = (model)->tensors, .out_count = (model)->count,                          \
  .version = &(model)->version

/* Test memory. The seed chooses the sizes, which range from 0 to `largest` bytes. */
struct model *make_model(uint64_t seed, size_t largest);

/* The test must end the guest. */
struct job_member *connect_guest(struct job *job);

/* Any thread may call the following functions, except those that start a call. */

void stamp_model(struct model *model, uint64_t stamp);

/* Returns the stamp, or 0 if any byte belongs to another stamp. */
uint64_t stamp_of(const pslite_tensor *tensors, size_t count);

/* The first two assert that the function returns PSLITE_OK. The others wait for the call. */
pslite_ticket *start_publish(pslite_node *node, const pslite_publish_options *options);
pslite_ticket *start_fetch(pslite_node *node, const pslite_fetch_options *options);
pslite_status publish(pslite_node *node, const pslite_publish_options *options);
pslite_status fetch(pslite_node *node, const pslite_fetch_options *options);

/* Both return the version. The second expects the version to have that stamp. */
uint64_t publish_stamp(pslite_node *node, struct model *model, uint64_t stamp);
uint64_t fetch_stamp(pslite_node *node, struct model *model, uint64_t stamp);

/* What counts against the memory limits of the job's running servers. */
uint64_t stored_size(struct job *job);

#endif
