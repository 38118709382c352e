/* What the two ends of a joined link say to each other. Each struct is the head of one frame of a
 * rail's van, and is little-endian. */
#ifndef PSLITE_VAN_RAILS_WIRE_H
#define PSLITE_VAN_RAILS_WIRE_H

#include "van/van.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "heads are read as they lie in memory");

/* It ends in the protocol's version. No head of the transport begins with its first byte. */
#define RAILS_MAGIC UINT64_C(0x0100736c696172f7)
#define RAILS_ID_SIZE 16

/* The connecting end sends this first on each path. A connection that begins with anything else is
 * a plain link. */
struct rails_join {
  uint64_t magic;
  uint8_t id[RAILS_ID_SIZE]; /* random, so that only the link's two ends know it */
  uint32_t generation;       /* counts the paths of the slot, from 1 */
  uint16_t slot;
  uint16_t opens; /* 1 on the path that begins the link, and 0 on all later ones */
};

enum rails_type {
  /* A rails_head, and then the transport's head. The frame's body is either attached, or has the
   * size in the rails_head and waits to be pulled. */
  RAILS_FRAME,
  /* The others are a rails_notice. */
  RAILS_PULL,     /* asks for a piece of a body, over the same path */
  RAILS_PIECE,    /* has that piece as its body */
  RAILS_STATUS,   /* carries only the counters */
  RAILS_QUESTION, /* asks for a STATUS over the same path */
  RAILS_GONE      /* answers a rails_join whose link has ended */
};

struct rails_head {
  uint16_t type;
  uint16_t fastest;   /* the slot on which the sender has been receiving fastest */
  uint32_t delivered; /* how many frames the sender has given to its transport; wraps around */
  uint32_t number;    /* of the frame; wraps around */
  uint32_t size;      /* of the body that is to be pulled, or of the piece */
};

struct rails_notice {
  struct rails_head head;
  uint64_t offset; /* of the piece in its body */
  uint32_t
      ended[VAN_MAX_RAILS]; /* for each slot, the latest generation that the sender has ended */
};

#endif
