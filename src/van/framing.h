/* How the vans over TCP lay a frame out: a prefix, the head, and the body padded to 8 bytes. */
#ifndef PSLITE_VAN_FRAMING_H
#define PSLITE_VAN_FRAMING_H

#include "van/van.h"

#include <endian.h>
#include <string.h>

/* The prefix is one little-endian word: a mark (16 bits), the head's size (16), the body's (32). */
#define FRAMING_PREFIX ((size_t)8)
#define FRAMING_ALIGNMENT ((size_t)8)
#define FRAMING_MARK 0xB1F5 /* neither byte is ASCII, or starts TLS or ZMTP */

static inline void framing_write(void *prefix, size_t head_size, size_t body_size) {
  uint64_t word = htole64(FRAMING_MARK | (uint64_t)head_size << 16 | (uint64_t)body_size << 32);
  memcpy(prefix, &word, sizeof word);
}

/* Whether a frame can begin with this byte. */
static inline bool framing_may_begin(char first) {
  return (unsigned char)first == (FRAMING_MARK & 0xFF);
}

/* Reads a prefix into `frame`, whose head follows it. Returns false if the bytes are not a
 * prefix, or if its sizes exceed the limits. */
static inline bool framing_read(const char *prefix, struct van_frame *frame) {
  uint64_t word;
  memcpy(&word, prefix, sizeof word);
  word = le64toh(word);
  frame->head = prefix + FRAMING_PREFIX;
  frame->head_size = (word >> 16) & 0xFFFF;
  frame->body_size = word >> 32;
  return (word & 0xFFFF) == FRAMING_MARK && frame->head_size <= VAN_MAX_HEAD &&
         frame->head_size % FRAMING_ALIGNMENT == 0 && frame->body_size <= VAN_MAX_BODY;
}

#endif
