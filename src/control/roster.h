/* A node's copy of the job's members. The owner locks it. Zero is an empty roster. */
#ifndef PSLITE_CONTROL_ROSTER_H
#define PSLITE_CONTROL_ROSTER_H

#include "base/error.h"
#include "control/codec.h"
#include "control/control.h"

struct roster_entry {
  struct member member;
  char *own_text; /* of a replacement; a first holder's strings are in the roster's text */
};

struct roster {
  struct roster_entry *entries; /* the scheduler is first */
  uint32_t count;
  uint32_t *by_rank; /* indexes of the servers, then of the workers */
  int server_count;
  int worker_count;
  char *text;
  /* Set before reading: the host of the members that follow the scheduler, or "" for their own. */
  char reached_at[HOST_CAPACITY];
};

/* Checks that every rank has one holder. Clear the roster after a failure too. */
pslite_status roster_read(struct roster *roster, const Ctl__Roster *message,
                          const struct settings *settings, struct error *error);
pslite_status roster_replace(struct roster *roster, uint32_t index, const Ctl__Member *message,
                             struct error *error);
void roster_clear(struct roster *roster);

/* NULL if the job has no such rank. */
const struct member *roster_find(const struct roster *roster, unsigned role, int rank);

/* The scheduler's rank is 0. -1 if the member lacks the role. */
int roster_rank(const struct member *member, unsigned role);

/* The place of a host, by either of its names, in a list such as BYTEPS_ORDERED_HOSTS, or -1. */
int roster_host_position(const char *list, const char *host, const char *host_name);

#endif
