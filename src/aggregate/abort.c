/* Tells the servers that this worker has given up an operation, so that nobody waits for it. */
#include "aggregate/group.h"

#include <stdlib.h>
#include <string.h>

struct notice {
  pslite_worker *worker;
  uint64_t key;
  int32_t command;
  char reason[];
};

static void send_notice(struct notice *notice);

/* A link that breaks takes the notice with it. It is then made again, or its server is lost. A
 * server with too many of this worker's requests has room again once the others catch up. */
static void notice_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct notice *notice = context;
  if (status == PSLITE_LINK_BROKEN || status == PSLITE_LIMIT)
    send_notice(notice);
  else
    free(notice);
}

static void send_notice(struct notice *notice) {
  pslite_transfer transfer = {.struct_size = sizeof transfer,
                              .keys = &notice->key,
                              .key_count = 1,
                              .values = notice->reason,
                              .values_size = strlen(notice->reason),
                              .command = notice->command,
                              .callback = notice_ended,
                              .context = notice};
  if (pslite_push(notice->worker, &transfer, NULL) != PSLITE_OK)
    free(notice);
}

void operation_abort(const struct operation *operation) {
  const char *reason = operation->failure.message ? operation->failure.message : "";
  size_t size = strlen(reason) + 1;
  for (int server = 0; server < operation->group->server_count; server++) {
    struct notice *notice = malloc(sizeof *notice + size);
    if (!notice)
      continue;
    *notice = (struct notice){.worker = operation->group->by_piece,
                              .key = operation->abort_key + (uint64_t)server,
                              .command = operation->abort_command};
    memcpy(notice->reason, reason, size);
    send_notice(notice);
  }
}
