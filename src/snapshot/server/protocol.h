/* The commands by which a worker leads the servers through a save or a load. A step begins when
 * every server has answered the step before it.
 *
 * The steps go to the owners of one shard map (see owners.h). The first owner takes part in one
 * save or load at a time, and is always asked first. So all servers see them in the same order. A
 * server that has a later map, or is giving shards away, answers STATUS_MOVED, and the worker
 * starts again. A server gives up when the worker or the scheduler is gone. */
#ifndef PSLITE_SNAPSHOT_SERVER_PROTOCOL_H
#define PSLITE_SNAPSHOT_SERVER_PROTOCOL_H

#include "node/reserved_apps.h"
#include "snapshot/server/work.h"

enum step {
  STEP_OPEN_SAVE,  /* to the first owner, which locks the folder */
  STEP_BEGIN_SAVE, /* the servers fix their state */
  STEP_WRITE,      /* the answer has the server's part of each item */
  STEP_COMMIT,     /* to the first owner, with the whole items */
  STEP_OPEN_LOAD,  /* to the first owner, which answers with the checksum and the applications */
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
  uint64_t epoch, first_owner;
  struct subject subject;
};

/* An answer's body. Any JSON follows, or the message of a failure. */
struct answer_head {
  uint64_t status, done, total;
};

#endif
