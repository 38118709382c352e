/* Vans that keep their frames in a queue in memory, where a test can read and change them. They
 * replace the table of vans. "stream" delivers bodies as tcp does, "lending" as shm does, and
 * "pinning" as rdma does. One of those is the main van, which the functions here concern. "spare"
 * is like "stream", and may follow the main van in PSLITE_VAN. They join one client to one server,
 * have no descriptor, and one thread must drive both ends. The main van takes a second server too,
 * whose frames these functions do not show. */
#ifndef PSLITE_TESTS_TRANSPORT_MEMORY_VAN_H
#define PSLITE_TESTS_TRANSPORT_MEMORY_VAN_H

#include "van/van.h"

/* Its head and its body are allocations of their exact sizes, so the sanitizer sees an overrun. */
struct queued_frame {
  struct queued_frame *next;
  char *head, *body;
  size_t head_size, body_size;
};

/* A test may change these at any time. */
extern struct memory_van_faults {
  bool is_full;           /* no frame can be sent */
  bool refuses_links;     /* `connect` fails on the main van */
  bool refuses_endpoints; /* so does a client's `open_endpoint` */
  bool is_silent[2];      /* the main van and the spare one deliver nothing until this is cleared */
  unsigned connects;      /* counts the calls of `connect` on the main van */
  /* The client's and the server's end, when told to stop, do so only after this is cleared. */
  bool stops_late[2];
  void (*before_pin)(void); /* if not NULL, runs in each registration of the pinning van */
} memory_van;

/* What the vans report as the round trip of a new link. They do not delay frames. */
extern int64_t memory_van_round_trip;

/* The `window` of a new link. */
extern size_t memory_van_window;

/* Returns the oldest frame on its way to the server or to the client, or NULL. */
struct queued_frame *memory_van_peek(bool to_server);

/* Puts a frame before that one. Its body is zeros. */
void memory_van_inject(bool to_server, const void *head, size_t head_size, size_t body_size);

/* Loses that frame. */
void memory_van_drop(bool to_server);

/* Loses all frames, and makes every link fail at both ends. */
void memory_van_cut(void);
void memory_van_cut_spare(void);

#endif
