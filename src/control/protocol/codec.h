/* Control messages as bytes, and the protocol's limits. */
#ifndef PSLITE_CONTROL_PROTOCOL_CODEC_H
#define PSLITE_CONTROL_PROTOCOL_CODEC_H

#include "base/clock.h"
#include "base/error.h"
#include "base/list.h"
#include "control/protocol/control.pb-c.h"
#include "pslite/command.h"

#define CONTROL_MAGIC UINT32_C(0x6c737031)
#define CONTROL_VERSION 3
#define MAX_SIZE_TO_SCHEDULER (PSLITE_MAX_COMMAND_SIZE + 4 * KIB)
#define MAX_SIZE_TO_NODE (256 * MIB) /* the roster is the largest */
#define MAX_REASON_SIZE 1536 /* of a node's own words; leaves room for the words round them */
#define ROLE_SETS 8          /* one more than all the role bits together */

#define EVERY_ROLE (ROLE_SETS - 1)

/* The whole of a ToScheduler or a ToNode, given the address of its content. */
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

/* A pslite_stats as an array: after its size, it holds nothing but 64-bit counters. */
#define CODEC_COUNTERS(stats) ((char *)(stats) + offsetof(pslite_stats, pinned_bytes))
#define CODEC_COUNTER_COUNT                                                                        \
  ((sizeof(pslite_stats) - offsetof(pslite_stats, pinned_bytes)) / sizeof(uint64_t))

/* An encoded message. Packets made by codec_share have the same bytes, not a copy. */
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

/* The first packet of a queue, or NULL. */
struct packet *codec_pop(struct list *queue);
void codec_free_all(struct list *queue);

/* Holds a decoded message, in an amount of memory that is bounded by its encoded size. */
struct decoding {
  struct decoding_block *blocks;
  size_t budget;
  bool lacked_memory; /* the bytes may have been a sound message */
};

/* NULL for bytes that are no such message. Call codec_release either way. */
const Ctl__ToScheduler *codec_read_to_scheduler(struct decoding *decoding, const void *bytes,
                                                size_t size);
const Ctl__ToNode *codec_read_to_node(struct decoding *decoding, const void *bytes, size_t size);
const Ctl__Report *codec_read_report(struct decoding *decoding, const void *bytes, size_t size);
void codec_release(struct decoding *decoding);

/* A status from a peer. One that can't end a call becomes PSLITE_PROTOCOL. */
pslite_status codec_status(uint32_t number);

#endif
