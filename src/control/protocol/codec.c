#include "control/protocol/codec.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_SIZE (2 * KIB)
#define BASE_BUDGET (64 * KIB)
/* A roster grows by up to this factor when it is decoded: a few bytes for a member become a struct,
 * a pointer and a temporary record inside protobuf-c. */
#define ROSTER_EXPANSION 64
#define MAX_EXPANSION (64 * MIB)

struct decoding_block {
  struct decoding_block *next;
  size_t unused;
  max_align_t bytes[];
};

struct shared_bytes {
  atomic_size_t references;
  uint8_t bytes[];
};

static struct shared_bytes *shared_bytes_of(const struct packet *packet) {
  return CONTAINER_OF(packet->bytes, struct shared_bytes, bytes);
}

static struct packet *make_packet(size_t size) {
  struct packet *packet = malloc(sizeof *packet);
  struct shared_bytes *shared = packet ? malloc(sizeof *shared + size) : NULL;
  if (!shared) {
    free(packet);
    return NULL;
  }
  atomic_init(&shared->references, 1);
  *packet = (struct packet){.bytes = shared->bytes, .size = size};
  return packet;
}

struct packet *codec_copy(const void *bytes, size_t size) {
  struct packet *packet = make_packet(size);
  if (packet && size)
    memcpy(packet->bytes, bytes, size);
  return packet;
}

struct packet *codec_encode(const ProtobufCMessage *message) {
  struct packet *packet = make_packet(protobuf_c_message_get_packed_size(message));
  if (packet)
    protobuf_c_message_pack(message, packet->bytes);
  return packet;
}

struct packet *codec_share(struct packet *packet) {
  struct packet *copy = malloc(sizeof *copy);
  if (copy) {
    *copy = (struct packet){.bytes = packet->bytes, .size = packet->size};
    shared_bytes_of(packet)->references++;
  }
  return copy;
}

void codec_free(struct packet *packet) {
  if (packet && --shared_bytes_of(packet)->references == 0)
    free(shared_bytes_of(packet));
  free(packet);
}

struct packet *codec_pop(struct list *queue) {
  struct list *first = list_pop(queue);
  return first ? CONTAINER_OF(first, struct packet, link) : NULL;
}

void codec_free_all(struct list *queue) {
  for (struct packet *packet; (packet = codec_pop(queue));)
    codec_free(packet);
}

static void *allocate(void *context, size_t size) {
  struct decoding *decoding = context;
  if (size > decoding->budget)
    return NULL;
  size = round_up(size, sizeof(max_align_t));
  struct decoding_block *block = decoding->blocks;
  if (!block || block->unused < size) {
    size_t capacity = max_size(size, BLOCK_SIZE);
    if (capacity > decoding->budget)
      return NULL;
    block = malloc(sizeof *block + capacity);
    decoding->lacked_memory |= !block;
    if (!block)
      return NULL;
    block->next = decoding->blocks;
    block->unused = capacity;
    decoding->blocks = block;
    decoding->budget -= capacity;
  }
  block->unused -= size;
  return (char *)block->bytes + block->unused;
}

static void keep_until_release(void *context, void *pointer) {
  (void)context;
  (void)pointer;
}

static const void *decode(struct decoding *decoding, const ProtobufCMessageDescriptor *type,
                          const void *bytes, size_t size) {
  ProtobufCAllocator allocator = {allocate, keep_until_release, decoding};
  return size ? protobuf_c_message_unpack(type, &allocator, size, bytes) : NULL;
}

const Ctl__ToScheduler *codec_read_to_scheduler(struct decoding *decoding, const void *bytes,
                                                size_t size) {
  *decoding = (struct decoding){.budget = size + BASE_BUDGET};
  return size <= MAX_SIZE_TO_SCHEDULER
             ? decode(decoding, &ctl__to_scheduler__descriptor, bytes, size)
             : NULL;
}

const Ctl__ToNode *codec_read_to_node(struct decoding *decoding, const void *bytes, size_t size) {
  size_t expansion = min_size(size * ROSTER_EXPANSION, MAX_EXPANSION);
  *decoding = (struct decoding){.budget = 2 * size + expansion + BASE_BUDGET};
  return size <= MAX_SIZE_TO_NODE ? decode(decoding, &ctl__to_node__descriptor, bytes, size) : NULL;
}

const Ctl__Report *codec_read_report(struct decoding *decoding, const void *bytes, size_t size) {
  *decoding = (struct decoding){.budget = size + BASE_BUDGET};
  return decode(decoding, &ctl__report__descriptor, bytes, size);
}

void codec_release(struct decoding *decoding) {
  while (decoding->blocks) {
    struct decoding_block *block = decoding->blocks;
    decoding->blocks = block->next;
    free(block);
  }
}

pslite_status codec_status(uint32_t number) {
  return number == PSLITE_PENDING || number > PSLITE_VALUES_LOST ? PSLITE_PROTOCOL
                                                                 : (pslite_status)number;
}
