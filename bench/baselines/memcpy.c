/* One thread copies between the worker's buffers and a store of the same size. */
#include "bare.h"

#include <stdlib.h>
#include <string.h>

const char bare_name[] = "memcpy";
const bool bare_sums = false;

struct link {
  const struct work *work;
  char *store;
};

struct link *link_open(const struct work *work) {
  struct link *link = bare_allocate(sizeof *link);
  *link = (struct link){.work = work, .store = bare_allocate(work->stride * work->inflight)};
  return link;
}

void link_issue(struct link *link, struct request *request) {
  (void)link;
  (void)request;
}

void link_await(struct link *link, struct request *request) {
  char *value = link->store + request->header.key * link->work->stride;
  if (request->header.mode != MODE_PULL)
    memcpy(value, request->values, link->work->size);
  if (request->header.mode != MODE_PUSH)
    memcpy(request->out, value, link->work->size);
}

void link_close(struct link *link) {
  free(link->store);
  free(link);
}
