/* Tells the servers that this worker has given up an operation, so that nobody waits for it. */
#include "aggregate/group.h"

#include <stdlib.h>
#include <string.h>

/* The failure may have been a link's, which takes the first notice with it. */
#define ATTEMPTS 3

struct notice {
  pslite_worker *worker;
  uint64_t key;
  int32_t command;
  int attempts;
  char reason[];
};

static void send_notice(struct notice *notice);

static void notice_ended(void *context, pslite_ticket *ticket, pslite_status status) {
  (void)ticket;
  struct notice *notice = context;
  if (status == PSLITE_LINK_BROKEN && notice->attempts < ATTEMPTS)
    send_notice(notice);
  else
    free(notice);
}

static void send_notice(struct notice *notice) {
  notice->attempts++;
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
