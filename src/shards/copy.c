/* Copies shards to a follower that a plan has added, one follower at a time.
 *
 * The shards are attached to the follower's stream, and their exports begin, at one moment when no
 * handler runs. From then on the stream carries both the exported records and every change. A
 * source puts a record before it first changes it, so the follower always has a key before that
 * key's changes come.
 *
 * A loose export gives no such promise, so it runs to its end while the gate is closed. The shards
 * are then copied in groups, which are small enough to keep each pause short. */
#include "shards/state.h"

#include <inttypes.h>

/* An export waits while this much of it is unanswered, because later changes queue behind it. */
#define MAX_BACKLOG (2 * MIB)
#define WANTED_PAUSE (20 * MILLISECOND)
#define SERVING_POLL_TIME (5 * MILLISECOND)

pslite_status copy_check_handlers(struct keeper *keeper, struct error *error) {
  const struct server_transport *server = server_of(keeper->config.server);
  for (unsigned i = 0; i < atomic_load(&server->service_count); i++)
    if (server->services[i]->sharding.kind == SERVICE_FIXED)
      return FAIL(error, PSLITE_REFUSED,
                  "the handler of application %" PRIu32
                  " lacks the shard operations export_shards, import_shards and drop_shards, so "
                  "its keys cannot move.\n  Give them to pslite_serve_shards (in Python, to "
                  "node.serve as `shards`)",
                  server->services[i]->options.app);
  return PSLITE_OK;
}

bool copy_awaits_serving(struct keeper *keeper) {
  struct transport *server = keeper->config.server;
  const struct source *source = atomic_load(&keeper->sources);
  while (source &&
         (source->kind == SOURCE_TABLE || services_find(server, PSLITE_WORKER, source->app)))
    source = source->next_kept;
  return source && !atomic_load(&server->is_finishing);
}

/* ---- The ledger's notes. These run under the lock. ---- */

struct note_writer {
  struct keeper *keeper;
  char *out; /* NULL while it measures */
  size_t size;
};

/* The group's shards are in the keeper's `scratch_bits`. */
static void write_note(void *context, const struct note *note) {
  struct note_writer *writer = context;
  uint32_t shard_count = writer->keeper->shard_count;
  uint64_t *group = writer->keeper->scratch_bits, *common = group + shard_count / 64;
  if (note->bits ? !bits_intersect(common, note->bits, group, shard_count)
                 : !bits_have(group, note->shard))
    return;
  struct note_head head = {note->client, note->sequence, note->lane,
                           note->bits ? SEVERAL_SHARDS : note->shard};
  size_t size = note->bits ? bits_size(shard_count) : 0;
  if (writer->out) {
    memcpy(writer->out + writer->size, &head, sizeof head);
    memcpy(writer->out + writer->size + sizeof head, common, size);
  }
  writer->size += sizeof head + size;
}

static void send_notes(struct keeper *keeper) {
  struct note_writer writer = {keeper, NULL, 0};
  ledger_visit(&keeper->ledger, write_note, &writer);
  struct entry *entry =
      writer.size ? entry_create(keeper, keeper->copy.stream, writer.size, true) : NULL;
  if (!entry)
    return;
  writer = (struct note_writer){keeper, entry->buffer.address, 0};
  ledger_visit(&keeper->ledger, write_note, &writer);
  entry_send(entry, 0, FOLLOW_NOTES, writer.size);
}

/* ---- The stages. Each is called with the lock held, and may release it meanwhile. ---- */

static bool is_wanted(const struct keeper *keeper, uint32_t shard, uint32_t rank, uint64_t since) {
  const struct follower *follower = plan_find_follower(keeper->plan, shard, rank);
  return bits_have(keeper->owned, shard) && follower && !follower->is_complete &&
         follower->since == since;
}

static bool is_still_wanted(const struct keeper *keeper) {
  const struct copy *copy = &keeper->copy;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    if ((copy->remaining[shard] || copy->group[shard]) &&
        !is_wanted(keeper, shard, copy->stream->rank, copy->since))
      return false;
  return true;
}

/* Returns a follower that lacks a shard, or NULL. `newest` gets the latest plan that has added a
 * follower which the scheduler does not know to be complete. */
static const struct follower *find_work(struct keeper *keeper, uint64_t *newest) {
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    for (size_t i = 0; i < MAX_FOLLOWERS && bits_have(keeper->owned, shard); i++) {
      const struct follower *follower = &keeper->plan->followers[shard][i];
      if (follower->server == NO_SERVER || follower->is_complete)
        continue;
      const struct stream *stream = stream_get(keeper, follower->server);
      if (!stream || !bits_have(stream->copied, shard))
        return follower;
      *newest = follower->since > *newest ? follower->since : *newest;
    }
  return NULL;
}

/* It is sent between copies, so that it follows the refusal of any copy that began before. */
static void report_recovery(struct keeper *keeper) {
  if (!keeper->has_recovered || !keeper->plan)
    return;
  keeper->has_recovered = false;
  keeper_report(keeper, REPORT_RECOVERED, keeper->plan->version, NO_SERVER, "");
}

/* A save or a load would delay the seal that follows the report, so the report waits for it. */
static int64_t choose(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  uint64_t newest = 0;
  const struct follower *follower = keeper->plan ? find_work(keeper, &newest) : NULL;
  if (keeper->failed_streams || keeper->has_scheduler_gone)
    return NEVER;
  if (!follower) {
    if (newest > keeper->copied_reported && !keeper->is_reserved) {
      keeper->copied_reported = newest;
      keeper_report(keeper, REPORT_COPIED, newest, NO_SERVER, "");
    }
    return NEVER;
  }
  if (copy_awaits_serving(keeper))
    return clock_now() + SERVING_POLL_TIME;
  if (!(copy->stream = stream_get(keeper, follower->server))) {
    keeper_lack_memory(keeper);
    return NEVER;
  }
  if (follower->since <= copy->stream->given_up_version)
    return NEVER; /* until a plan removes that follower */
  copy->since = follower->since;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    copy->group[shard] = false;
    copy->remaining[shard] = is_wanted(keeper, shard, follower->server, copy->since) &&
                             !bits_have(copy->stream->copied, shard);
  }
  copy->group_size = 1;
  copy->resumes_at = 0;
  copy->flush_number = keeper->last_number;
  copy->stage = COPY_FLUSHING;
  return 0;
}

static pslite_status prepare(struct keeper *keeper, struct error *error) {
  struct copy *copy = &keeper->copy;
  pslite_status status = copy_check_handlers(keeper, error);
  if (status != PSLITE_OK)
    return status;
  failure_clear(&keeper->copy_failure);
  stream_restart_if_unused(keeper, copy->stream);
  copy->generation = copy->stream->generation;
  copy->stage = COPY_PREPARING;
  size_t size = sizeof(uint64_t) + bits_size(keeper->shard_count);
  struct entry *entry = entry_create(keeper, copy->stream, size, true);
  if (entry) {
    uint64_t *message = memset(entry->buffer.address, 0, size);
    message[0] = copy->since;
    for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
      if (copy->remaining[shard])
        bits_add(message + 1, shard);
    entry_send(entry, 0, FOLLOW_CLEAR, size);
  }
  pthread_mutex_unlock(&keeper->lock);
  exports_send_declarations(keeper);
  pthread_mutex_lock(&keeper->lock);
  return PSLITE_OK;
}

static bool has_loose_export(struct keeper *keeper) {
  const struct source *source = atomic_load(&keeper->sources);
  while (source && !source->has_loose_export)
    source = source->next_kept;
  return source != NULL;
}

/* Returns false if no shard is left. */
static bool choose_group(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  uint32_t most = has_loose_export(keeper) ? copy->group_size : UINT32_MAX, count = 0;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    copy->group[shard] = copy->remaining[shard] && count < most;
    count += copy->group[shard];
  }
  return count > 0;
}

static int64_t pause_requests(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  if (!choose_group(keeper)) {
    copy->stage = COPY_NONE;
    return 0;
  }
  if (clock_now() < copy->resumes_at)
    return copy->resumes_at;
  if (!keeper_begin_work(keeper))
    return NEVER;
  copy->stage = COPY_PAUSING;
  copy->paused_at = clock_now();
  pthread_mutex_unlock(&keeper->lock);
  gate_close(keeper->config.server, CLOSED_FOR_COPY);
  pthread_mutex_lock(&keeper->lock);
  return 0;
}

static pslite_status attach(struct keeper *keeper, struct error *error) {
  struct copy *copy = &keeper->copy;
  uint64_t *group = memset(keeper->scratch_bits, 0, bits_size(keeper->shard_count));
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++) {
    if (!copy->group[shard])
      continue;
    copy->remaining[shard] = false;
    bits_add(group, shard);
    stream_attach(keeper, copy->stream, shard, copy->since);
  }
  gate_use_guard(keeper->config.server, true);
  send_notes(keeper);
  copy->stage = COPY_BEGINNING;
  return exports_list(keeper, error);
}

/* The requests get as much time as they have just lost. */
static void resume_requests(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  int64_t now = clock_now(), pause = now - copy->paused_at;
  if (pause < WANTED_PAUSE / 2 && copy->group_size < keeper->shard_count)
    copy->group_size *= 2;
  else if (pause > WANTED_PAUSE && copy->group_size > 1)
    copy->group_size /= 2;
  copy->resumes_at = now + pause;
  copy->stage = COPY_EXPORTING;
  pthread_mutex_unlock(&keeper->lock);
  gate_open(keeper->config.server, CLOSED_FOR_COPY);
  pthread_mutex_lock(&keeper->lock);
}

/* Ends what the stages from COPY_PAUSING to COPY_EXPORTING have begun. */
static void leave_sources(struct keeper *keeper) {
  enum copy_stage stage = keeper->copy.stage;
  if (stage < COPY_PAUSING || stage > COPY_EXPORTING)
    return;
  pthread_mutex_unlock(&keeper->lock);
  exports_end(&keeper->copy);
  if (stage != COPY_EXPORTING)
    gate_open(keeper->config.server, CLOSED_FOR_COPY);
  pthread_mutex_lock(&keeper->lock);
  keeper_end_work(keeper);
}

/* Whether a push could reach the follower before its key's record, which has taken another lane. */
static bool may_overtake_export(struct keeper *keeper) {
  const struct source *source = atomic_load(&keeper->sources);
  while (source && !(source->has_loose_export && source->part_count < keeper->lane_count))
    source = source->next_kept;
  return source && keeper->copy_backlog;
}

static pslite_status export_piece(struct keeper *keeper, int64_t *due_at, struct error *error) {
  struct copy *copy = &keeper->copy;
  bool is_paused = copy->stage == COPY_BEGINNING;
  pthread_mutex_unlock(&keeper->lock);
  pslite_status status = exports_advance(copy, is_paused, error);
  pthread_mutex_lock(&keeper->lock);
  if (status == PSLITE_OK && is_paused && may_overtake_export(keeper)) {
    *due_at = NEVER;
  } else if (status == PSLITE_OK && is_paused) {
    resume_requests(keeper);
  } else if (status == PSLITE_OK) {
    leave_sources(keeper);
    copy->stage = COPY_ENDING;
  }
  return status == PSLITE_PENDING ? PSLITE_OK : status;
}

static void end_group(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  for (uint32_t shard = 0; shard < keeper->shard_count; shard++)
    if (copy->group[shard])
      bits_add(copy->stream->copied, shard);
  copy->stage = COPY_PREPARING;
}

static bool is_gate_quiet(struct keeper *keeper) {
  uint32_t app = 0;
  pthread_mutex_unlock(&keeper->lock);
  bool is_quiet = gate_is_quiet(keeper->config.server, false, &app);
  pthread_mutex_lock(&keeper->lock);
  return is_quiet;
}

/* The only function that moves a copy forward. */
static pslite_status advance(struct keeper *keeper, int64_t *due_at, struct error *error) {
  struct copy *copy = &keeper->copy;
  switch (copy->stage) {
  case COPY_FLUSHING:
    if (!keeper->copy_backlog && streams_have_reached(keeper, copy->flush_number))
      return prepare(keeper, error);
    *due_at = clock_now() + KEEPER_POLL_TIME;
    return PSLITE_OK;
  case COPY_PREPARING:
    *due_at = keeper->copy_backlog ? NEVER : pause_requests(keeper);
    return PSLITE_OK;
  case COPY_PAUSING:
    if (is_gate_quiet(keeper) && is_still_wanted(keeper))
      return attach(keeper, error);
    *due_at = clock_now() + KEEPER_POLL_TIME;
    return PSLITE_OK;
  case COPY_BEGINNING:
  case COPY_EXPORTING:
    if (keeper->copy_backlog < MAX_BACKLOG)
      return export_piece(keeper, due_at, error);
    *due_at = NEVER;
    return PSLITE_OK;
  case COPY_ENDING:
    if (keeper->copy_backlog)
      *due_at = NEVER;
    else
      end_group(keeper);
    return PSLITE_OK;
  case COPY_NONE:
    report_recovery(keeper);
    *due_at = choose(keeper);
    return PSLITE_OK;
  }
  return PSLITE_OK;
}

/* The shards that are attached stay so until a plan removes the follower, but they are never
 * counted as copied. */
static void abandon(struct keeper *keeper) {
  failure_record(&keeper->copy_failure, PSLITE_CANCELLED, "the copy was given up");
  leave_sources(keeper);
  keeper->copy.stage = COPY_NONE;
}

/* A failure that comes from a link or from a lack of memory may not come again. */
static void give_up(struct keeper *keeper, pslite_status status, bool is_own, const char *reason) {
  struct copy *copy = &keeper->copy;
  bool is_final = is_own ? status != PSLITE_NO_MEMORY : status == PSLITE_REFUSED;
  copy->stream->given_up_version = copy->since;
  keeper->failure_count++;
  keeper_report(keeper, is_final ? REPORT_REFUSED : REPORT_FOLLOWER_FAILED, keeper->plan->version,
                is_final && is_own ? NO_SERVER : copy->stream->rank, reason);
  abandon(keeper);
  pthread_cond_broadcast(&keeper->changed);
}

void copy_abandon(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  abandon(keeper);
  pthread_mutex_unlock(&keeper->lock);
}

int64_t copy_work(struct keeper *keeper) {
  struct copy *copy = &keeper->copy;
  struct error error;
  int64_t due_at = 0;
  pthread_mutex_lock(&keeper->lock);
  bool has_sent = copy->stage > COPY_FLUSHING;
  if (copy->stage != COPY_NONE && !is_still_wanted(keeper)) {
    abandon(keeper);
  } else if (has_sent && failure_report(&keeper->copy_failure, &error) != PSLITE_OK) {
    give_up(keeper, keeper->copy_failure.status, false, error.text);
  } else if (has_sent && (copy->stream->failure.status != PSLITE_OK ||
                          copy->stream->generation != copy->generation)) {
    give_up(keeper, PSLITE_LINK_BROKEN, false, "the follower has missed a change during the copy");
  } else {
    pslite_status status = advance(keeper, &due_at, &error);
    if (status != PSLITE_OK)
      give_up(keeper, status, true, error.text);
  }
  pthread_mutex_unlock(&keeper->lock);
  return due_at;
}
