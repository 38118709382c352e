/* A status tells how a call or a request ended. Every failure also has a message for people. */
#ifndef PSLITE_STATUS_H
#define PSLITE_STATUS_H

#define PSLITE_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* X(name, number, text). Later releases may add statuses, so treat a status that you don't know as
 * a failure. */
#define PSLITE_STATUS_LIST(X)                                                                      \
  X(OK, 0, "success")                                                                              \
  X(PENDING, 1, "not complete yet")                                                                \
  X(INVALID, 2, "an argument is wrong, or the call is not allowed here")                           \
  X(BAD_SETTING, 3, "a setting is missing or wrong")                                               \
  X(NO_MEMORY, 4, "out of memory")                                                                 \
  X(SYSTEM, 5, "a system call failed")                                                             \
  X(UNAVAILABLE, 6, "no allowed van works")                                                        \
  X(TIMED_OUT, 7, "a deadline passed")                                                             \
  X(CANCELLED, 8, "cancelled")                                                                     \
  X(PEER_LOST, 9, "a node was lost")                                                               \
  X(LINK_BROKEN, 10, "a link between two living nodes broke")                                      \
  X(REFUSED, 11, "the job refused this node")                                                      \
  X(REJECTED, 12, "the handler answered with an error")                                            \
  X(WRONG_SIZE, 13, "the answer does not fit the buffer")                                          \
  X(LIMIT, 14, "a limit was exceeded")                                                             \
  X(PROTOCOL, 15, "a peer broke the protocol")                                                     \
  X(DEADLOCK, 16, "the call could only wait forever")                                              \
  X(FORKED, 17, "the node belongs to the parent process")                                          \
  X(FINISHED, 18, "the node has finished")                                                         \
  X(VALUES_LOST, 19, "the values were lost with a server that has been replaced")                  \
  X(BAD_SNAPSHOT, 20, "the snapshot is missing, damaged, or of a newer format")

typedef enum pslite_status {
#define PSLITE_STATUS_VALUE(name, number, text) PSLITE_##name = (number),
  PSLITE_STATUS_LIST(PSLITE_STATUS_VALUE)
#undef PSLITE_STATUS_VALUE
      PSLITE_STATUS_RESERVED = 0x7fffffff
} pslite_status;

/* Returns the name of a status without its prefix, such as "PEER_LOST" for PSLITE_PEER_LOST. The
 * result is never NULL. */
PSLITE_API const char *pslite_status_name(pslite_status status);

/* Returns the message of the calling thread's latest failure. The message says what was tried, with
 * which peer, why it failed and how to fix it. The result is never NULL, and is valid until this
 * thread's next call into the library. */
PSLITE_API const char *pslite_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
