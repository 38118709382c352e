/* The commands by which a worker leads the servers through a save or a load. A step begins when
 * every server has answered the step before it.
 *
 * Server 0 takes part in one save or load at a time, and is always asked first. So all servers see
 * them in the same order. A server gives up when the worker or the scheduler is gone. */
#ifndef PSLITE_SNAPSHOT_SERVER_PROTOCOL_H
#define PSLITE_SNAPSHOT_SERVER_PROTOCOL_H

#include "node/reserved_apps.h"
#include "snapshot/server/work.h"

enum step {
  STEP_OPEN_SAVE,  /* to server 0, which locks the folder */
  STEP_BEGIN_SAVE, /* the servers fix their state */
  STEP_WRITE,      /* the answer has the server's part of each item */
  STEP_COMMIT,     /* to server 0, with the whole items */
  STEP_OPEN_LOAD,  /* to server 0; the answer has the manifest's checksum and its applications */
  STEP_VERIFY,     /* with that checksum, and each application's placement */
  STEP_PREPARE,
  STEP_REPLACE,
  /* These two may come at any time. The answer to the second means that the server has tidied up.
   */
  STEP_PROGRESS,
  STEP_END
};

/* A command's body. The path follows with its zero byte, and then any JSON. */
struct step_head {
  uint64_t id;
  uint64_t incarnation; /* of the worker */
  struct subject subject;
};

/* An answer's body. Any JSON follows, or the message of a failure. */
struct answer_head {
  uint64_t status, done, total;
};

#endif
