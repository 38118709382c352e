/* What the two files of the mock share. One lock guards all of it. */
#ifndef PSLITE_TESTS_VAN_FABRIC_MOCK_INTERNAL_H
#define PSLITE_TESTS_VAN_FABRIC_MOCK_INTERNAL_H

#include "base/list.h"
#include "van/fabric/mock/mock.h"

#include <pthread.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define EXPORT __attribute__((visibility("default")))
#define PACKET_SIZE 9216 /* what the provider pins for each entry of its two queues */

EXPORT extern struct efa_mock efa_mock;
extern pthread_mutex_t mock_lock;

struct domain {
  struct fid_domain base;
  uint32_t api;
  uint64_t capabilities;
  struct list regions;
  unsigned children;
};

struct mock_region {
  struct fid_mr base;
  struct domain *domain;
  struct list entry;
  char *address, *backing;
  size_t size, charge;
  uint64_t access;
  unsigned users;
};

struct event_queue {
  struct fid_eq base;
  unsigned errors;
};

/* Aborts unless `holds`. */
void require(bool holds, const char *rule);

bool is_failing(const char *call);

/* Returns 0, or the result for a refusal. Call it under the lock. */
int charge(size_t size);
void discharge(size_t size);

/* As the shm provider does when it opens an endpoint. */
void install_handlers(void);

int open_addresses(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **opened,
                   void *context);
int open_completions(struct fid_domain *domain, struct fi_cq_attr *attributes,
                     struct fid_cq **opened, void *context);
int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **opened,
                  void *context);

#endif
