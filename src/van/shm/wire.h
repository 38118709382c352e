/* What the two ends of a shm link share: the layout of its memfd, and the packets on its socket.
 * Both ends run under one kernel, so numbers are in the host's byte order. */
#ifndef PSLITE_VAN_SHM_WIRE_H
#define PSLITE_VAN_SHM_WIRE_H

#include "base/util.h"

#include <stdatomic.h>

#define SHM_PROTOCOL UINT32_C(0x70736d02) /* "psm" and a version */
#define SHM_ADDRESS_PREFIX "pslite-"      /* of a socket's abstract name; hex digits follow */
#define SHM_ADDRESS_DIGITS 32

#define SHM_RING_SIZE (32 * KIB)
#define SHM_MAX_HEAD 4352
#define SHM_MAX_SLOTS 256
#define SHM_TRANSIT_SLOT 0
#define SHM_MAX_REGION ((size_t)1 << 44)

/* ---- The rings ----
 *
 * A position counts the bytes that have gone through a ring. A frame starts on a cache line, and is
 * a header, the head, and a shm_body if it has one. It never wraps: a skip fills the ring's end.
 *
 * The consumer polls the header at its position until that bears the position's stamp. Before the
 * producer publishes frames it makes sure that whatever lies just after them doesn't bear the stamp
 * due there, so neither an old header nor an old head's bytes can pass for a frame. */

enum shm_frame_kind { SHM_FRAME_PLAIN = 1, SHM_FRAME_BODY, SHM_FRAME_SKIP };

/* A header is one word: the stamp in bits 0-31, the head's size in 32-47, the kind in 48-63. */
#define SHM_HEADER_SIZE sizeof(uint64_t)

static inline uint32_t shm_stamp(uint64_t position) {
  return (uint32_t)(position / CACHE_LINE + 1);
}

static inline uint64_t shm_header(uint64_t position, unsigned kind, size_t head_size) {
  return shm_stamp(position) | (uint64_t)head_size << 32 | (uint64_t)kind << 48;
}

static inline size_t shm_header_head_size(uint64_t header) {
  return (uint16_t)(header >> 32);
}

static inline unsigned shm_header_kind(uint64_t header) {
  return (unsigned)(header >> 48);
}

/* Where a body lies in the sender's memory. */
struct shm_body {
  uint64_t offset;
  uint32_t size;
  uint16_t slot;
  uint16_t generation; /* of the slot; if it is new, the receiver reads a packet first */
};

static inline size_t shm_frame_size(size_t head_size, bool has_body) {
  return round_up(SHM_HEADER_SIZE + head_size + (has_body ? sizeof(struct shm_body) : 0),
                  CACHE_LINE);
}

union shm_ring {
  _Atomic uint64_t words[SHM_RING_SIZE / sizeof(uint64_t)];
  char bytes[SHM_RING_SIZE];
};

static inline _Atomic uint64_t *shm_header_at(union shm_ring *ring, uint64_t position) {
  return &ring->words[position % SHM_RING_SIZE / sizeof(uint64_t)];
}

/* What one end tells the other. Fields that change at different times are two lines apart, since
 * processors fetch lines in pairs. */
struct shm_signals {
  _Alignas(2 * CACHE_LINE) atomic_uint asleep;    /* the peer clears it, and rings the doorbell */
  _Alignas(2 * CACHE_LINE) atomic_uint stopped;   /* the bodies that it lent may be changing */
  _Alignas(2 * CACHE_LINE) atomic_uint reading;   /* its sink has one of the peer's bodies now */
  _Alignas(2 * CACHE_LINE) atomic_uint blocked;   /* it waits for room in the ring that it writes */
  _Alignas(2 * CACHE_LINE) _Atomic uint64_t read; /* its position in the other ring; lags */
};

enum shm_side { SHM_CONNECTOR, SHM_ACCEPTOR };

struct shm_shared {
  struct shm_signals signals[2];             /* by side */
  _Alignas(4 * KIB) union shm_ring rings[2]; /* by the side that writes */
};

/* ---- The socket, of type SOCK_SEQPACKET ----
 *
 * An end that shuts down its sending half, or dies, reads its peer's memory no more. */

enum shm_packet_kind {
  SHM_PACKET_HELLO = 1, /* carries the rings' memfd; `slot` is the slot count */
  SHM_PACKET_WELCOME,   /* the answer to a hello; `slot` is the slot count */
  SHM_PACKET_DOORBELL,  /* look at the ring and the signals */
  SHM_PACKET_REGION,    /* with a memfd of `size` bytes, which `slot` stands for from now on */
  SHM_PACKET_RETIRE     /* `slot` stands for nothing from now on */
};

struct shm_packet {
  uint32_t protocol;
  uint32_t kind;
  uint32_t slot;
  uint32_t generation;
  uint64_t size;
  uint64_t position; /* frames before this position use the slot's old region */
};

#endif
