#include "control/roster.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static bool is_well_formed(const Ctl__Member *message) {
  return text_is_word(message->host, HOST_CAPACITY) &&
         text_is_word(message->machine, sizeof(struct machine_id)) &&
         strlen(message->addresses) <= CONTROL_MAX_ADDRESSES;
}

static size_t text_size(const Ctl__Member *message) {
  size_t size = *message->host ? strlen(message->host) + strlen(message->machine) + 2 : 0;
  return *message->addresses ? size + strlen(message->addresses) + 1 : size;
}

static const char *keep(char **cursor, const char *text) {
  char *copy = *cursor;
  *cursor = stpcpy(copy, text) + 1;
  return copy;
}

/* `member` comes with the host and machine that apply if the message has none. */
static void read_member(struct member *member, const Ctl__Member *message, char **cursor) {
  member->server_rank = message->server_rank < 0 ? -1 : message->server_rank;
  member->worker_rank = message->worker_rank < 0 ? -1 : message->worker_rank;
  member->roles =
      (member->server_rank < 0 ? 0 : PSLITE_SERVER) | (member->worker_rank < 0 ? 0 : PSLITE_WORKER);
  if (!member->roles)
    member->roles = PSLITE_SCHEDULER;
  member->incarnation = message->incarnation;
  member->lost = message->lost;
  member->finished = message->finished;
  member->departed = message->departed;
  member->follows_scheduler = message->follows_scheduler;
  member->threads = (unsigned)min_size(message->threads, MAX_THREADS);
  if (*message->host) {
    member->host = keep(cursor, message->host);
    member->machine = keep(cursor, message->machine);
  }
  member->addresses = *message->addresses ? keep(cursor, message->addresses) : "";
}

static void follow_scheduler(const struct roster *roster, struct member *member) {
  if (member->follows_scheduler && *roster->reached_at)
    member->host = roster->reached_at;
}

static bool take_rank(uint32_t *holders, int count, int rank, uint32_t index, int *taken) {
  if (rank < 0)
    return true;
  if (rank >= count || holders[rank])
    return false;
  holders[rank] = index;
  ++*taken;
  return true;
}

static bool index_ranks(struct roster *roster) {
  uint32_t *workers = roster->by_rank + roster->server_count;
  int taken = 0;
  for (uint32_t index = 0; index < roster->count; index++) {
    const struct member *member = &roster->entries[index].member;
    if ((member->roles == PSLITE_SCHEDULER) != (index == 0) ||
        !take_rank(roster->by_rank, roster->server_count, member->server_rank, index, &taken) ||
        !take_rank(workers, roster->worker_count, member->worker_rank, index, &taken))
      return false;
  }
  return taken == roster->server_count + roster->worker_count;
}

static pslite_status refuse_malformed(struct error *error) {
  return FAIL(error, PSLITE_PROTOCOL, "the scheduler sent a malformed list of the job's nodes");
}

pslite_status roster_read(struct roster *roster, const Ctl__Roster *message,
                          const struct settings *settings, struct error *error) {
  size_t most = (size_t)settings->server_count + (size_t)settings->worker_count + 1;
  if (!message->n_members || message->n_members > most || !*message->members[0]->host)
    return refuse_malformed(error);
  size_t size = 1;
  for (size_t index = 0; index < message->n_members; index++) {
    if (!is_well_formed(message->members[index]))
      return refuse_malformed(error);
    size += text_size(message->members[index]);
  }
  roster->entries = calloc(message->n_members, sizeof *roster->entries);
  roster->by_rank = calloc(most, sizeof *roster->by_rank);
  roster->text = malloc(size);
  if (!roster->entries || !roster->by_rank || !roster->text)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory for a list of %zu nodes", message->n_members);
  roster->count = (uint32_t)message->n_members;
  roster->server_count = settings->server_count;
  roster->worker_count = settings->worker_count;

  char *cursor = roster->text;
  struct member member = {0};
  for (uint32_t index = 0; index < roster->count; index++) {
    read_member(&member, message->members[index], &cursor);
    roster->entries[index].member = member;
    follow_scheduler(roster, &roster->entries[index].member);
  }
  return index_ranks(roster) ? PSLITE_OK : refuse_malformed(error);
}

pslite_status roster_replace(struct roster *roster, uint32_t index, const Ctl__Member *message,
                             struct error *error) {
  if (!index || index >= roster->count || !message || !*message->host || !is_well_formed(message))
    return refuse_malformed(error);
  struct roster_entry *entry = &roster->entries[index];
  if (message->server_rank != entry->member.server_rank ||
      message->worker_rank != entry->member.worker_rank ||
      message->incarnation <= entry->member.incarnation)
    return refuse_malformed(error);
  char *text = malloc(text_size(message) + 1);
  if (!text)
    return FAIL(error, PSLITE_NO_MEMORY, "no memory to record a replacement node");
  free(entry->own_text);
  entry->own_text = text;
  read_member(&entry->member, message, &text);
  follow_scheduler(roster, &entry->member);
  return PSLITE_OK;
}

void roster_clear(struct roster *roster) {
  for (uint32_t index = 0; index < roster->count; index++)
    free(roster->entries[index].own_text);
  free(roster->entries);
  free(roster->by_rank);
  free(roster->text);
  *roster = (struct roster){0};
}

const struct member *roster_find(const struct roster *roster, unsigned role, int rank) {
  if (!roster->count || rank < 0)
    return NULL;
  if (role == PSLITE_SCHEDULER && rank == 0)
    return &roster->entries[0].member;
  if (role == PSLITE_SERVER && rank < roster->server_count)
    return &roster->entries[roster->by_rank[rank]].member;
  if (role == PSLITE_WORKER && rank < roster->worker_count)
    return &roster->entries[roster->by_rank[roster->server_count + rank]].member;
  return NULL;
}

int roster_rank(const struct member *member, unsigned role) {
  if (!(member->roles & role))
    return -1;
  if (role == PSLITE_SCHEDULER)
    return 0;
  return role == PSLITE_SERVER ? member->server_rank : member->worker_rank;
}

struct member_name roster_name(const struct member *member) {
  struct member_name name = {""};
  if (member->roles == PSLITE_SCHEDULER)
    text_append(name.text, sizeof name.text, "the scheduler");
  for (unsigned role = PSLITE_SERVER; role <= PSLITE_WORKER; role <<= 1) {
    if (!(member->roles & role))
      continue;
    const char *joint = *name.text ? " and " : "";
    int rank = roster_rank(member, role);
    if (rank < 0)
      text_append(name.text, sizeof name.text, "%s%s", *joint ? joint : "a ", role_name(role));
    else
      text_append(name.text, sizeof name.text, "%s%s %d", joint, role_name(role), rank);
  }
  text_append(name.text, sizeof name.text, " at %s", member->host);
  return name;
}

/* An entry is "HOST", "HOST:PORT", "[HOST]" or "[HOST]:PORT". */
static bool entry_is(const char *entry, size_t length, const char *host) {
  const char *end = entry + length;
  const char *colon = memchr(entry, ':', length);
  const char *bracket = memchr(entry, ']', length);
  if (*entry == '[' && bracket) {
    entry++;
    end = bracket;
  } else if (colon && colon == memrchr(entry, ':', length)) {
    end = colon;
  }
  length = (size_t)(end - entry);
  return length && strlen(host) == length && !strncasecmp(entry, host, length);
}

int roster_host_position(const char *list, const char *host, const char *host_name) {
  static const char separators[] = ", \t";
  for (int position = 0;; position++) {
    list += strspn(list, separators);
    size_t length = strcspn(list, separators);
    if (!length)
      return -1;
    if (entry_is(list, length, host) || entry_is(list, length, host_name))
      return position;
    list += length;
  }
}
