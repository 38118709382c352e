/* A joined link's lifetime, state and failure. */
#include "van/rails/rails.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct rails_link *rails_link_create(struct rails_endpoint *endpoint) {
  struct rails_link *link = calloc(1, sizeof *link);
  if (!link)
    return NULL;
  link->handle.inner = endpoint->inner;
  link->endpoint = endpoint;
  struct list *lists[] = {&link->in_ready,    &link->in_blocked, &link->in_waiting,
                          &link->out.sent,    &link->out.unsent, &link->in.placed,
                          &link->in.unplaced, &link->in.wanted};
  for (size_t i = 0; i < COUNT_OF(lists); i++)
    list_init(lists[i]);
  list_append(&endpoint->links, &link->in_links);
  return link;
}

void rails_free_all(struct list *list) {
  LIST_EACH (entry, list)
    free(entry);
  list_init(list);
}

void rails_link_free(struct rails_link *link) {
  list_remove(&link->in_links);
  list_remove(&link->in_ready);
  rails_free_all(&link->out.sent);
  rails_free_all(&link->out.unsent);
  rails_free_all(&link->in.placed);
  rails_free_all(&link->in.unplaced);
  rails_free_all(&link->in.wanted);
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
    failure_clear(&link->slots[i].failure);
  failure_clear(&link->failure);
  free(link->out.reserved);
  free(link->address);
  free(link);
}

bool rails_link_advance(struct rails_link *link, enum joined_state state) {
  if (state <= link->state)
    return false;
  link->state = state;
  list_remove(&link->in_blocked);
  list_remove(&link->in_waiting);
  if (state <= JOINED_FAILING)
    rails_link_make_ready(link);
  return true;
}

void rails_link_fail(struct rails_link *link, const char *format, ...) {
  if (!rails_link_advance(link, JOINED_FAILING))
    return;
  char reason[ERROR_CAPACITY];
  va_list arguments;
  va_start(arguments, format);
  (void)vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  failure_record(&link->failure, PSLITE_LINK_BROKEN, reason);
}

void rails_link_reject(struct rails_link *link, const char *what) {
  rails_link_fail(link,
                  "the peer sent %s over its rails. Check that every node runs the same release of "
                  "pslite",
                  what);
}

void *rails_link_allocate(struct rails_link *link, size_t size) {
  void *address = malloc(size);
  if (UNLIKELY(!address))
    rails_link_fail(link, "there is no memory for a frame on a link with several rails");
  return address;
}
