/* Encodes and decodes the messages of control.proto, and defines the limits of the protocol. The
 * functions keep no state, so any thread may call them. */
#ifndef PSLITE_CONTROL_PROTOCOL_CODEC_H
#define PSLITE_CONTROL_PROTOCOL_CODEC_H

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "control/protocol/control.pb-c.h"
#include "pslite/command.h"

#define CONTROL_MAGIC UINT32_C(0x6c737031)
#define CONTROL_VERSION 5
#define CONTROL_MAX_ADDRESSES (64 * KIB) /* the longest text of one server's addresses */
#define MAX_SIZE_TO_SCHEDULER (PSLITE_MAX_COMMAND_SIZE + 4 * KIB)
#define MAX_SIZE_TO_NODE (256 * MIB) /* the roster is the largest */
/* The longest reason that a node may give. It leaves room for the text that is put around it. */
#define MAX_REASON_SIZE 1536
#define ROLE_SETS 8 /* the number of combinations of the role bits */

/* These wrap `content` in a ToScheduler or a ToNode, which lives until the end of the block. */
#define TO_SCHEDULER(KIND, field, content)                                                         \
  (&(Ctl__ToScheduler){.base = PROTOBUF_C_MESSAGE_INIT(&ctl__to_scheduler__descriptor),            \
                       .kind_case = CTL__TO_SCHEDULER__KIND_##KIND,                                \
                       .field = (content)}                                                         \
        .base)
#define TO_NODE(KIND, field, content)                                                              \
  (&(Ctl__ToNode){.base = PROTOBUF_C_MESSAGE_INIT(&ctl__to_node__descriptor),                      \
                  .kind_case = CTL__TO_NODE__KIND_##KIND,                                          \
                  .field = (content)}                                                              \
        .base)

/* These treat a pslite_stats as an array. After its size field it holds only 64-bit counters. */
#define CODEC_COUNTERS(stats) ((char *)(stats) + offsetof(pslite_stats, pinned_bytes))
#define CODEC_COUNTER_COUNT                                                                        \
  ((sizeof(pslite_stats) - offsetof(pslite_stats, pinned_bytes)) / sizeof(uint64_t))

/* An encoded message. codec_share makes a second packet that refers to the same bytes. */
struct packet {
  uint8_t *bytes;
  size_t size;
  struct list link;
};

/* These return NULL when out of memory. */
struct packet *codec_copy(const void *bytes, size_t size);
struct packet *codec_encode(const ProtobufCMessage *message);
struct packet *codec_share(struct packet *packet);

/* NULL is allowed. The packet must be in no queue. */
void codec_free(struct packet *packet);

/* Removes and returns the first packet of a queue, or returns NULL. */
struct packet *codec_pop(struct list *queue);
void codec_free_all(struct list *queue);

/* Owns the memory of a decoded message. The message's encoded size limits how much that may be. */
struct decoding {
  struct decoding_block *blocks;
  size_t budget;
  bool lacked_memory; /* decoding failed for lack of memory, so the message may be valid */
};

/* These return NULL if the bytes are not such a message. Call codec_release in either case. */
const Ctl__ToScheduler *codec_read_to_scheduler(struct decoding *decoding, const void *bytes,
                                                size_t size);
const Ctl__ToNode *codec_read_to_node(struct decoding *decoding, const void *bytes, size_t size);
const Ctl__Report *codec_read_report(struct decoding *decoding, const void *bytes, size_t size);
void codec_release(struct decoding *decoding);

/* Converts a status from a peer. One that no call may return becomes PSLITE_PROTOCOL. */
pslite_status codec_status(uint32_t number);

#endif
