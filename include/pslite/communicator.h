/* A communicator is a set of joint nodes that exchange tensors directly with each other. It has the
 * collectives that PyTorch and MPI have, and messages between two members. */
#ifndef PSLITE_COMMUNICATOR_H
#define PSLITE_COMMUNICATOR_H

#include "pslite/aggregate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The application of the communicators' requests. It is one of the reserved numbers, which a
 * program can neither serve nor open. */
#define PSLITE_COMMUNICATOR_APP UINT32_C(0xffffc011)

/* One member's handle on a communicator. A member's rank in the communicator is its position in the
 * list of members. */
typedef struct pslite_communicator pslite_communicator;

typedef struct pslite_communicator_options {
  size_t struct_size;
  /* The same on every member. A node can use a name only once, even if it closes the
   * communicator. The library copies the name. NULL means "". */
  const char *name;
  /* The workers' ranks of the members, in the same order on every member. NULL means all workers.
   * The library copies the array. */
  const int *members;
  size_t member_count;
  /* An operation fails with PSLITE_TIMED_OUT after this many seconds, unless it has a deadline of
   * its own. 0 means no limit. */
  double timeout;
  uint32_t flags; /* 0 or PSLITE_CALLBACK_THREAD */
} pslite_communicator_options;

/* Opens a communicator. Only its members call this, and the function doesn't wait for the others.
 * `options` may be NULL. */
PSLITE_API pslite_status pslite_communicator_open(pslite_node *node,
                                                  const pslite_communicator_options *options,
                                                  pslite_communicator **communicator);

/* Cancels the operations that are in flight, and gives up the handle. The function doesn't wait,
 * so the buffers of those operations belong to the library until their tickets are complete.
 * `communicator` may be NULL. Ending the node gives up the handle too, but pslite_finish first
 * waits for the operations. So close a communicator that has a receive which nobody will match. */
PSLITE_API void pslite_communicator_close(pslite_communicator *communicator);

/* What an operation does, and how many buffers it takes. "Each" means one buffer for each member,
 * in the order of their ranks. Those buffers may differ in size. */
typedef enum pslite_operation_kind {
  PSLITE_BARRIER = 1,    /* no buffers */
  PSLITE_ALL_REDUCE,     /* one input and one output */
  PSLITE_REDUCE,         /* one input; one output on the root */
  PSLITE_BROADCAST,      /* one input on the root; one output on the others */
  PSLITE_ALL_GATHER,     /* one input; an output for each */
  PSLITE_REDUCE_SCATTER, /* an input for each; one output */
  PSLITE_GATHER,         /* one input; on the root, an output for each */
  PSLITE_SCATTER,        /* on the root, an input for each; one output */
  PSLITE_ALL_TO_ALL,     /* an input and an output for each */
  PSLITE_SEND,           /* one input */
  PSLITE_RECEIVE         /* one output */
} pslite_operation_kind;

/* 16-bit floats are combined as float32, and rounded once. Integers wrap around, and their average
 * is rounded towards zero. The min or the max of a NaN is NaN. For "bool", the sum and the max mean
 * "or", the product and the min mean "and", and there is no average. Complex numbers have only the
 * sum and the average. */
typedef enum pslite_reduction {
  PSLITE_REDUCTION_SUM = 0,
  PSLITE_REDUCTION_AVERAGE,
  PSLITE_REDUCTION_MIN,
  PSLITE_REDUCTION_MAX,
  PSLITE_REDUCTION_PRODUCT,
  /* The last three work on the bits of integers. */
  PSLITE_REDUCTION_AND,
  PSLITE_REDUCTION_OR,
  PSLITE_REDUCTION_XOR
} pslite_reduction;

/* A range of host memory or of GPU memory. */
typedef struct pslite_span {
  void *address;
  size_t size; /* in bytes */
} pslite_span;

enum { PSLITE_ANY_MEMBER = -1 };

/* Describes one operation. The library copies the struct and its two arrays. The buffers belong to
 * the library until the operation completes. The input that a member sends to itself may be the
 * same range as the output that it receives from itself. No other input may overlap an output, and
 * the outputs must not overlap each other. */
typedef struct pslite_operation {
  size_t struct_size;
  pslite_operation_kind kind;
  pslite_reduction reduction; /* for an all-reduce, a reduce or a reduce-scatter */
  /* The type of the values: "bfloat16", or a name from NumPy such as "int64". A reduction needs it.
   * Any operation fails if its members name different types, or if only some name one. */
  const char *type;
  const pslite_span *inputs;
  size_t input_count;
  const pslite_span *outputs;
  size_t output_count;
  /* The rank of the root, or of the other end of a message. A receive may name
   * PSLITE_ANY_MEMBER. */
  int32_t peer;
  int32_t tag; /* a receive takes the earliest message with its tag, which must have its size */
  /* Optional, for a receive. The library writes the sender's rank here. */
  int32_t *sender;
  double deadline; /* in seconds; 0 means the communicator's timeout */
  pslite_callback callback;
  void *context;
  void *stream; /* a CUDA or HIP stream, as in pslite_transfer */
} pslite_operation;

/* Starts an operation, and returns without waiting. If the function fails, nothing was sent and no
 * callback runs. `ticket` may be NULL only if there is a callback. If it is not NULL, the caller
 * must release the ticket.
 *
 * Every member must start the same collectives in the same order. A collective succeeds only when
 * all members have started it, and a send only when its receive has the message. Any number of
 * operations may be in flight, and they may complete in any order. So one of them must not write a
 * buffer that another uses.
 *
 * A collective that fails on one member fails on every member that still waits for it, or starts it
 * later. Calls that don't fit together fail with PSLITE_REJECTED. After a failure, part of the
 * outputs may have been written. The communicator stays usable, except for operations that need a
 * lost member. */
PSLITE_API pslite_status pslite_communicate(pslite_communicator *communicator,
                                            const pslite_operation *operation,
                                            pslite_ticket **ticket);

#ifdef __cplusplus
}
#endif
#endif
