/* A path's lifetime and state, and what its end means for its link. */
#include "van/rails/rails.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/timerfd.h>

/* A rail may accept connections and still lose data, as when a switch has a smaller MTU. So the
 * pause before the next attempt doubles whenever a path ends within its first EARLY_TICKS. */
#define EARLY_TICKS 100
#define MAX_BACKOFF 640

void rails_set_timer(struct rails_endpoint *endpoint, int64_t time) {
  struct itimerspec setting = {.it_value = clock_timespec(time == NEVER ? 0 : time)};
  endpoint->next_tick = time;
  if (endpoint->timer >= 0)
    (void)timerfd_settime(endpoint->timer, TFD_TIMER_ABSTIME, &setting, NULL);
}

struct rails_path *rails_path_create(struct rails_rail *rail, enum path_state state,
                                     const char *peer) {
  struct rails_endpoint *endpoint = rail->endpoint;
  struct rails_path *path = calloc(1, sizeof *path);
  if (!path)
    return NULL;
  path->handle.inner = endpoint->inner;
  path->rail = rail;
  text_escape(path->peer.text, sizeof path->peer.text, peer, strlen(peer));
  list_init(&path->entry);
  list_init(&path->to_pull);
  list_init(&path->pulled);
  list_init(&path->to_serve);
  rails_path_set_state(path, state);
  rail->path_count++;
  if (endpoint->next_tick == NEVER)
    rails_set_timer(endpoint, clock_now() + RAILS_TICK);
  return path;
}

void rails_path_set_state(struct rails_path *path, enum path_state state) {
  struct rails_endpoint *endpoint = path->rail->endpoint;
  endpoint->undecided_count -= path->state == PATH_UNDECIDED;
  endpoint->stopping_count -= path->state == PATH_STOPPING;
  path->state = state;
  endpoint->undecided_count += state == PATH_UNDECIDED;
  endpoint->stopping_count += state == PATH_STOPPING;
  list_remove(&path->entry);
  if (state == PATH_UNDECIDED)
    list_append(&endpoint->undecided, &path->entry);
  else if (state == PATH_ENDED || state == PATH_STOPPED)
    list_append(&endpoint->ended, &path->entry);
  else
    list_append(&endpoint->paths, &path->entry);
}

void rails_path_attach(struct rails_path *path, struct rails_link *link, unsigned slot,
                       uint32_t generation) {
  path->link = link;
  path->slot = slot;
  path->generation = generation;
  link->slots[slot].path = path;
}

void rails_path_join(struct rails_path *path, unsigned owes) {
  struct rails_link *link = path->link;
  rails_path_set_state(path, PATH_JOINED);
  path->owes = owes;
  path->age = 0;
  link->slots[path->slot].silence = 0;
  if (!link->handle.base.max_head) {
    link->handle.base.max_head = round_down(path->inner->max_head, 8) - sizeof(struct rails_head);
    link->handle.base.window = path->inner->window * link->endpoint->rail_count;
  }
  if (link->widened)
    (void)path->handle.inner->widen(path->inner, link->widened);
  rails_link_make_ready(link);
}

static void leave_slot(struct rails_path *path, const char *reason) {
  struct rails_link *link = path->link;
  struct rails_slot *slot = &link->slots[path->slot];
  slot->path = NULL;
  failure_clear(&slot->failure);
  failure_record(&slot->failure, PSLITE_LINK_BROKEN, reason);
  if (link->ended[path->slot] < path->generation)
    link->ended[path->slot] = path->generation;
  rails_link_make_ready(link);
  if (path->state != PATH_JOINED) {
    slot->pause = RAILS_PAUSE_TICKS;
    path->link = NULL;
    return;
  }
  slot->pause = path->age < EARLY_TICKS ? slot->backoff : 0;
  slot->backoff = (unsigned)min_size(2 * slot->pause + RAILS_PAUSE_TICKS, MAX_BACKOFF);
  link->unfenced++;
  if (link->out.path == path) {
    link->out.path = NULL;
    rails_prepend_all(&link->out.unsent, &link->out.sent);
  }
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
    if (rails_joined_path(link, i))
      link->slots[i].path->owes |= OWES_STATUS;
}

void rails_path_end(struct rails_path *path, const char *reason) {
  if (path->state >= PATH_ENDED)
    return;
  if (path->link)
    leave_slot(path, reason);
  rails_path_set_state(path, PATH_ENDED);
}

/* The path has stopped, so its pieces can be pulled over other paths. */
static void leave_link(struct rails_path *path) {
  struct rails_link *link = path->link;
  rails_prepend_all(&link->in.wanted, &path->to_pull);
  rails_prepend_all(&link->in.wanted, &path->pulled);
  LIST_EACH (entry, &path->to_serve)
    link->out.serving_count--;
  rails_free_all(&path->to_serve);
  free(path->arriving);
  link->unfenced--;
  rails_link_make_ready(link);
  path->link = NULL;
}

void rails_path_free(struct rails_path *path) {
  path->rail->path_count--;
  list_remove(&path->entry);
  free(path);
}

bool rails_path_close(struct rails_path *path) {
  bool is_closed = path->handle.inner->close(path->inner);
  if (is_closed)
    rails_path_free(path);
  else
    rails_path_set_state(path, PATH_LINGERING);
  return is_closed;
}

void rails_clear_ended(struct rails_endpoint *endpoint) {
  LIST_EACH (entry, &endpoint->ended) {
    struct rails_path *path = CONTAINER_OF(entry, struct rails_path, entry);
    if (path->state == PATH_ENDED && !endpoint->inner->stop(path->inner)) {
      rails_path_set_state(path, PATH_STOPPING);
      continue;
    }
    if (path->link)
      leave_link(path);
    (void)rails_path_close(path);
  }
}
