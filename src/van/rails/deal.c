/* Divides landings among a link's paths. Each unit goes to the path that is expected to finish it
 * first, by the path's measured rate and its backlog. A slow rail therefore gets a piece only when
 * that delays nothing. */
#include "van/rails/rails.h"

#include <math.h>
#include <stdlib.h>

#define UNIT (64 * KIB)

/* What remains of a path's sums after each piece. */
#define DECAY (15.0 / 16)

/* A piece counts with at most this time, or with the sum of the earlier ones if that is longer. A
 * longer time usually means that one of the two ends was in a callback. */
#define LONG_PIECE_TIME (20 * MILLISECOND)

/* A path that seems too slow to be used is measured again after it has been left out for a second,
 * and for this many times as long as a unit takes on it. */
#define UNITS_BEFORE_RETRY 100

/* New heads wait behind the pieces that have been pulled. So a link pulls only half of its window
 * at once, and has the other half to pull while those heads are on their way. */
#define LEAST_BACKLOG_LIMIT (2 * MIB)

struct forecast {
  double byte_time; /* 0 if the slot has no path */
  double finish;    /* of the backlog, from now */
  size_t room;      /* a path may have no more under way than it has lately delivered */
  size_t share;
  bool is_measured;
};

static void forget_if_left_out(const struct rails_link *link, struct rails_pace *pace) {
  double idle = (double)(link->in.landed_at - pace->since);
  if (!pace->backlog && idle > SECOND &&
      idle * pace->bytes > UNITS_BEFORE_RETRY * UNIT * pace->time)
    *pace = (struct rails_pace){0};
}

/* Returns the link's backlog. A path that has not been measured counts as equal to the fastest. A
 * path that is overdue is expected to need as long again. */
static size_t make_forecasts(struct rails_link *link, int64_t now, struct forecast *forecasts) {
  double shortest = 0;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    struct rails_path *path = rails_joined_path(link, i);
    forecasts[i] = (struct forecast){0};
    if (path)
      forget_if_left_out(link, &path->pace);
    if (!path || path->pace.bytes == 0)
      continue;
    forecasts[i].is_measured = true;
    forecasts[i].byte_time = path->pace.time / path->pace.bytes;
    if (shortest == 0 || forecasts[i].byte_time < shortest) {
      shortest = forecasts[i].byte_time;
      link->in.fastest = i;
    }
  }
  size_t backlog = 0;
  for (unsigned i = 0; i < VAN_MAX_RAILS; i++) {
    if (!rails_joined_path(link, i))
      continue;
    const struct rails_pace *pace = &link->slots[i].path->pace;
    struct forecast *forecast = &forecasts[i];
    if (!forecast->is_measured)
      forecast->byte_time = shortest > 0 ? shortest : 1;
    if (pace->backlog)
      forecast->finish =
          fabs((double)pace->backlog * forecast->byte_time - (double)(now - pace->since));
    size_t limit = (size_t)pace->bytes + UNIT;
    forecast->room = limit - min_size(limit, pace->backlog);
    backlog += pace->backlog;
  }
  return backlog;
}

static double finish_with(const struct forecast *forecast, size_t size) {
  return forecast->finish + (double)(forecast->share + size) * forecast->byte_time;
}

/* Returns how much of `size` it has shared out. The rest waits until the best path has room. */
static size_t divide(struct forecast *forecasts, size_t size) {
  size_t left = size;
  while (left > 0) {
    size_t unit = left < UNIT + UNIT / 2 ? left : UNIT;
    struct forecast *best = NULL;
    for (struct forecast *next = forecasts; next < forecasts + VAN_MAX_RAILS; next++)
      if ((next->is_measured || next->share < next->room) &&
          (!best || finish_with(next, unit) < finish_with(best, unit)))
        best = next;
    if (!best || best->share >= best->room)
      break;
    best->share += unit;
    left -= unit;
  }
  return size - left;
}

/* Gives a path the first `size` bytes of the first wanted piece. */
static void assign(struct rails_path *path, size_t size, int64_t now) {
  struct rails_link *link = path->link;
  struct rails_piece *whole = CONTAINER_OF(link->in.wanted.next, struct rails_piece, entry);
  struct rails_piece *piece = whole;
  if (size == whole->span.size) {
    list_remove(&whole->entry);
  } else {
    piece = rails_link_allocate(link, sizeof *piece);
    if (!piece)
      return;
    *piece = *whole;
    piece->span.size = size;
    whole->span.address += size;
    whole->span.size -= size;
    whole->offset += (uint32_t)size;
  }
  piece->is_placed = false;
  list_append(&path->to_pull, &piece->entry);
  if (!path->pace.backlog)
    path->pace.since = now;
  path->pace.backlog += size;
}

void rails_deal(struct rails_link *link) {
  size_t window =
      max_size(link->endpoint->van->window, max_size(link->handle.base.window, link->widened));
  size_t limit = max_size(window / 2, LEAST_BACKLOG_LIMIT);
  while (!list_empty(&link->in.wanted) && link->state == JOINED_OPEN && !link->unfenced) {
    size_t size = CONTAINER_OF(link->in.wanted.next, struct rails_piece, entry)->span.size;
    int64_t now = clock_now();
    struct forecast forecasts[VAN_MAX_RAILS];
    if (make_forecasts(link, now, forecasts) + size > limit)
      return;
    size_t dealt = divide(forecasts, size);
    for (unsigned i = 0; i < VAN_MAX_RAILS; i++)
      if (forecasts[i].share)
        assign(link->slots[i].path, forecasts[i].share, now);
    if (dealt < size)
      return;
  }
}

void rails_note_landed(struct rails_path *path, struct rails_piece *piece) {
  struct rails_pace *pace = &path->pace;
  int64_t now = clock_now();
  double time = (double)(now - pace->since + 1);
  if (pace->bytes > 0 && time > LONG_PIECE_TIME && time > pace->time)
    time = pace->time > LONG_PIECE_TIME ? pace->time : LONG_PIECE_TIME;
  pace->time = pace->time * DECAY + time;
  pace->bytes = pace->bytes * DECAY + (double)piece->span.size;
  pace->backlog -= piece->span.size;
  pace->since = path->link->in.landed_at = now;
  piece->landing->missing -= piece->span.size;
  list_remove(&piece->entry);
  free(piece);
}
