/* What two fabric vans say to each other. Every field is little-endian.
 *
 * Each direction of a link is a stream of frames. A frame is a `fabric_record`, then its head, then
 * a `fabric_source` if it has a body. The receiver fetches the body with READs. The stream is cut
 * into messages at any multiple of 8 bytes. Messages may arrive in any order, and more than once.
 *
 * Each link also has a TCP connection, which carries only notices. */
#ifndef PSLITE_VAN_FABRIC_WIRE_H
#define PSLITE_VAN_FABRIC_WIRE_H

#include "base/util.h"

#include <endian.h>

#define FABRIC_MAGIC UINT32_C(0x31465350) /* "PSF1", where 1 is the version */
#define FABRIC_NAME_CAPACITY 64
#define FABRIC_MIN_SLOT 512

/* The most bytes of a stream that its receiver has not yet reported as consumed. */
#define FABRIC_WINDOW (256 * KIB)

/* Begins a message. The bytes of the stream follow, if there are any. */
struct fabric_header {
  uint64_t token;    /* from the receiver's hello; it names the link */
  uint64_t offset;   /* of the bytes in the sender's stream */
  uint64_t consumed; /* of the receiver's stream; all bodies before it have been read */
};

struct fabric_record {
  uint32_t head_size; /* a multiple of 8 */
  uint32_t body_size;
};

struct fabric_source {
  uint64_t address; /* as the provider wants it: virtual, or an offset in the region */
  uint64_t key;
};

enum fabric_notice_kind {
  NOTICE_HELLO = 1, /* the first in each direction; it has every field but `offset` */
  NOTICE_ALIVE,     /* the sender has frames to send, but cannot poll now */
  NOTICE_RESEND,    /* a message seems lost, so send again all that is not consumed */
  NOTICE_RENEWING,  /* the sender is about to close its queues, so post nothing more */
  NOTICE_PAUSED,    /* answers RENEWING, once the sender has no READ in flight */
  NOTICE_RENEWED,   /* the sender's queues now have `name`, and it lost what was in flight */
  NOTICE_RENEW_TOO, /* the sender lost READs, and reads no more until the receiver has renewed */
  NOTICE_END,       /* the sender has stopped the link, and had posted its stream up to `offset` */
  NOTICE_DONE       /* the sender's READs have all succeeded, and it will never post another */
};

struct fabric_notice {
  uint32_t magic;
  uint32_t kind;
  uint64_t offset;
  uint64_t token;
  uint32_t slot_size; /* the largest message that the sender receives */
  uint32_t name_size;
  uint8_t name[FABRIC_NAME_CAPACITY]; /* the address of the sender's queues */
  char provider[32];
  uint8_t proof[32]; /* a hash of the fields above, keyed with the job's secret */
};

#endif
