/* The homes of names. A home numbers the uploads and versions of its name, keeps the newest
 * tensor list, and holds the fetches that wait for a version. */
#include "publishing/server.h"

#include "base/hash_table.h"
#include "base/text.h"
#include "kv/server.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An open upload, or a fetch that waits. */
struct home_call {
  struct list entry;
  struct caller caller;
  uint64_t number;         /* the upload, or the version that the fetch has already */
  pslite_request *request; /* of a fetch */
  struct home_reply reply; /* to that request, once it has left its home */
};

struct home {
  struct list entry;
  uint64_t key;
  char name[PUBLISHED_NAME_CAPACITY];
  /* These describe the newest version, if `version` is not 0. */
  uint64_t version, upload;
  struct caller publisher;
  struct home_request *commit; /* the value of its HOME_COMMIT, with the tensor list */
  size_t commit_size;
  struct list uploads, waits; /* oldest first */
};

struct homes {
  pslite_node *node;
  struct source *source;
  pthread_mutex_t lock;   /* guards the rest, and every home */
  uint64_t lost_versions; /* a home that was lost had no higher version than this */
  uint64_t last_upload;
  struct hash_table by_key; /* of struct home * */
  struct list all;
};

/* A request whose form has been checked, and what serving it leaves to do without the lock. */
struct visit {
  pslite_request *request;
  struct home_request head;
  struct caller caller;
  struct record_target followers;
  struct list ended_waits;
  pslite_answer answer; /* its `values` are NULL if the request waits */
  struct home_reply reply;
};

struct homes *homes_create(pslite_node *node, struct source *source) {
  struct homes *homes = calloc(1, sizeof *homes);
  if (!homes)
    return NULL;
  struct member self =
      cluster_member(node->cluster, PSLITE_SERVER, pslite_rank(node, PSLITE_SERVER));
  homes->node = node;
  homes->source = source;
  homes->lost_versions = self.lacks_values ? self.joined_in * NUMBERS_PER_EPOCH : 0;
  homes->by_key = HASH_TABLE_OF(struct home *);
  pthread_mutex_init(&homes->lock, NULL);
  list_init(&homes->all);
  return homes;
}

static struct home_call *call_at(struct list *entry) {
  return CONTAINER_OF(entry, struct home_call, entry);
}

static void free_call(struct home_call *call) {
  list_remove(&call->entry);
  free(call);
}

static void free_home(struct homes *homes, struct home *home) {
  list_move_all(&home->uploads, &home->waits);
  LIST_EACH (entry, &home->uploads)
    free(call_at(entry));
  hash_table_remove(&homes->by_key, home->key);
  list_remove(&home->entry);
  free(home->commit);
  free(home);
}

void homes_destroy(struct homes *homes) {
  if (!homes)
    return;
  LIST_EACH (entry, &homes->all)
    free_home(homes, CONTAINER_OF(entry, struct home, entry));
  hash_table_clear(&homes->by_key);
  pthread_mutex_destroy(&homes->lock);
  free(homes);
}

static pslite_status find_or_add_home(struct homes *homes, uint64_t key, const char *name,
                                      struct home **home, struct error *error) {
  struct home **found = hash_table_find(&homes->by_key, key);
  if (found && strcmp((*found)->name, name) != 0)
    return FAIL(error, PSLITE_REFUSED, "the name has the same hash as %s. Choose another name",
                text_quote((*found)->name).text);
  struct home *added = found ? NULL : calloc(1, sizeof *added);
  if (!found && (!added || !hash_table_put(&homes->by_key, key, (const void *)&added))) {
    free(added);
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  }
  if (added) {
    added->key = key;
    memcpy(added->name, name, sizeof added->name);
    list_init(&added->uploads);
    list_init(&added->waits);
    list_append(&homes->all, &added->entry);
  }
  *home = found ? *found : added;
  return PSLITE_OK;
}

static struct home_news news_of(const struct homes *homes, struct home *home) {
  // NOLINTBEGIN(clang-analyzer-unix.Malloc): it misses that free_call unlinks an upload
  return (struct home_news){home->version, home->upload,
                            list_empty(&home->uploads) ? homes->last_upload + 1
                                                       : call_at(home->uploads.next)->number};
  // NOLINTEND(clang-analyzer-unix.Malloc)
}

static struct home_call *find_call(struct list *calls, struct caller caller) {
  LIST_EACH (entry, calls)
    if (callers_are_equal(call_at(entry)->caller, caller))
      return call_at(entry);
  return NULL;
}

/* ---- Ending waits ---- */

static void end_wait(struct homes *homes, struct home *home, struct home_call *wait,
                     pslite_status ending, struct list *ended) {
  wait->reply = (struct home_reply){.news = news_of(homes, home), .ending = ending};
  list_remove(&wait->entry);
  list_append(ended, &wait->entry);
}

static void answer_ended_waits(struct list *ended) {
  LIST_EACH (entry, ended) {
    struct home_call *wait = call_at(entry);
    struct error ignored;
    pslite_answer answer = {
        .struct_size = sizeof answer, .values = &wait->reply, .values_size = sizeof wait->reply};
    if (wait->reply.ending == STATUS_MOVED)
      (void)request_reject(wait->request, STATUS_MOVED, "the name has moved", __func__, &ignored);
    else
      (void)pslite_reply(wait->request, &answer);
    free(wait);
  }
}

static bool is_waiting(struct home *home, int worker) {
  LIST_EACH (entry, &home->waits)
    if (call_at(entry)->caller.worker == worker)
      return true;
  return false;
}

static bool has_running_publisher(pslite_node *node, struct home *home) {
  struct caller last = home->publisher;
  if (!list_empty(&home->uploads) || !home->version)
    return !list_empty(&home->uploads);
  return caller_is_guest(node, last)
             ? cluster_has_guest(node->cluster, last.worker)
             : !caller_is_late(node, last) &&
                   !cluster_has_finished(node->cluster, last.worker, last.incarnation);
}

/* Returns PSLITE_OK if a version may still come, and otherwise the status of the waits. A worker
 * that waits would keep the job from ending, and so the servers' own end comes too late. */
static pslite_status check_publishers(pslite_node *node, struct home *home) {
  struct worker_summary workers = cluster_summarize_workers(node->cluster);
  bool is_loss_final = !node->settings.rejoin_timeout;
  bool has_final_loss = workers.lost >= 0 && is_loss_final;
  if ((workers.finished < 0 && !has_final_loss) || has_running_publisher(node, home))
    return PSLITE_OK;
  for (int rank = 0; rank < cluster_count(node->cluster, PSLITE_WORKER); rank++) {
    struct member worker = cluster_member(node->cluster, PSLITE_WORKER, rank);
    bool has_ended = worker.has_finished || (worker.state != MEMBER_ALIVE && is_loss_final);
    if (!has_ended && !is_waiting(home, rank))
      return PSLITE_OK;
  }
  return has_final_loss ? PSLITE_PEER_LOST : PSLITE_FINISHED;
}

/* The last step of every change to a home. It may free the home. */
static void settle(struct homes *homes, struct home *home, struct list *ended) {
  pslite_status ending = list_empty(&home->waits) ? PSLITE_OK : check_publishers(homes->node, home);
  while (ending != PSLITE_OK && !list_empty(&home->waits))
    end_wait(homes, home, call_at(home->waits.next), ending, ended);
  if (!home->version && list_empty(&home->uploads) && list_empty(&home->waits))
    free_home(homes, home);
}

void homes_recheck(struct homes *homes, int rank) {
  struct list ended;
  list_init(&ended);
  pthread_mutex_lock(&homes->lock);
  LIST_EACH (home_entry, &homes->all) {
    struct home *home = CONTAINER_OF(home_entry, struct home, entry);
    LIST_EACH (entry, &home->uploads)
      if (caller_ends_with(homes->node, call_at(entry)->caller, rank))
        free_call(call_at(entry));
    LIST_EACH (entry, &home->waits)
      if (caller_ends_with(homes->node, call_at(entry)->caller, rank))
        end_wait(homes, home, call_at(entry), PSLITE_PEER_LOST, &ended);
    settle(homes, home, &ended);
  }
  pthread_mutex_unlock(&homes->lock);
  answer_ended_waits(&ended);
}

/* The worker sends each wait again, to the home's new owner. */
static void end_calls(struct homes *homes, struct home *home, struct list *ended) {
  LIST_EACH (entry, &home->uploads)
    free(call_at(entry));
  list_init(&home->uploads);
  LIST_EACH (entry, &home->waits)
    end_wait(homes, home, call_at(entry), STATUS_MOVED, ended);
  list_init(&home->waits);
}

void homes_end_moved_calls(struct homes *homes, const struct shard_map *map) {
  struct list ended;
  list_init(&ended);
  pthread_mutex_lock(&homes->lock);
  LIST_EACH (entry, &homes->all) {
    struct home *home = CONTAINER_OF(entry, struct home, entry);
    if (!server_owns_key(homes->node, map, home->key)) {
      end_calls(homes, home, &ended);
      settle(homes, home, &ended);
    }
  }
  pthread_mutex_unlock(&homes->lock);
  answer_ended_waits(&ended);
}

/* ---- The newest version, and its copies on other servers ---- */

static struct published_record record_of(const struct home *home) {
  return (struct published_record){
      home->key,
      {RECORD_HOME, home->upload, home->version, (uint64_t)home->publisher.worker},
      home->commit,
      home->commit_size};
}

static pslite_status set_version(struct home *home, const struct published_record *record,
                                 struct error *error) {
  struct home_request *commit = realloc(home->commit, record->size);
  if (!commit)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  home->commit = memcpy(commit, record->bytes, record->size);
  home->commit_size = record->size;
  home->version = record->head.version;
  home->upload = record->head.upload;
  home->publisher = (struct caller){(int)record->head.number, (uint32_t)commit->order.incarnation,
                                    commit->order.call};
  return PSLITE_OK;
}

void homes_export(struct homes *homes, const struct shard_set *shards,
                  const struct record_target *target, struct fields *state) {
  pthread_mutex_lock(&homes->lock);
  if (homes->lost_versions)
    fields_add(state, "lost_versions", "%" PRIu64, homes->lost_versions);
  LIST_EACH (entry, &homes->all) {
    struct home *home = CONTAINER_OF(entry, struct home, entry);
    if (home->version && shard_set_has_key(shards, home->key))
      published_record_send(target, record_of(home));
  }
  pthread_mutex_unlock(&homes->lock);
}

pslite_status homes_follow(struct homes *homes, const struct published_record *record,
                           struct error *error) {
  struct home_request head;
  if (record->size < sizeof head)
    return refuse_publishing_request(error);
  memcpy(&head, record->bytes, sizeof head);
  head.name[sizeof head.name - 1] = '\0';
  struct home *home = NULL;
  pthread_mutex_lock(&homes->lock);
  pslite_status status = find_or_add_home(homes, record->key, head.name, &home, error);
  if (status == PSLITE_OK)
    status = set_version(home, record, error);
  pthread_mutex_unlock(&homes->lock);
  return status;
}

void homes_follow_state(struct homes *homes, const struct fields *state) {
  pthread_mutex_lock(&homes->lock);
  homes->lost_versions = max_size(homes->lost_versions, fields_get_number(state, "lost_versions"));
  pthread_mutex_unlock(&homes->lock);
}

void homes_drop(struct homes *homes, const struct shard_set *shards) {
  struct list ended;
  list_init(&ended);
  pthread_mutex_lock(&homes->lock);
  LIST_EACH (entry, &homes->all) {
    struct home *home = CONTAINER_OF(entry, struct home, entry);
    if (shard_set_has_key(shards, home->key)) {
      end_calls(homes, home, &ended);
      free_home(homes, home);
    }
  }
  pthread_mutex_unlock(&homes->lock);
  answer_ended_waits(&ended);
}

/* ---- Requests ---- */

/* A home gets a new owner only with a new map or a new server, so its uploads go on rising. */
static uint64_t number_upload(struct homes *homes) {
  struct cluster *cluster = homes->node->cluster;
  uint64_t epoch = cluster_shard_map(cluster)->epoch + cluster_epoch(cluster);
  return homes->last_upload = max_size(homes->last_upload, epoch * NUMBERS_PER_EPOCH) + 1;
}

static pslite_status add_call(struct homes *homes, struct list *calls, const struct visit *visit,
                              uint64_t number, struct error *error) {
  if (caller_is_late(homes->node, visit->caller))
    return FAIL(error, PSLITE_PEER_LOST, "the job has given this node up");
  struct home_call *call = malloc(sizeof *call);
  if (!call)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  *call = (struct home_call){.caller = visit->caller, .number = number, .request = visit->request};
  list_append(calls, &call->entry);
  return PSLITE_OK;
}

static pslite_status commit(struct homes *homes, struct home *home, struct visit *visit,
                            struct error *error) {
  struct home_call *upload = find_call(&home->uploads, visit->caller);
  uint64_t number = visit->head.order.number;
  if (home->version && home->upload == number)
    return PSLITE_OK; /* the request has come again */
  if (!upload || upload->number != number)
    return FAIL(error, PSLITE_VALUES_LOST,
                "it replaces a server that was lost during this call. Publish again");
  uint64_t version = (home->version ? home->version : homes->lost_versions) + 1;
  struct published_record record = {home->key,
                                    {RECORD_HOME, number, version, (uint64_t)visit->caller.worker},
                                    visit->request->values,
                                    visit->request->values_size};
  pslite_status status = set_version(home, &record, error);
  if (status != PSLITE_OK)
    return status;
  published_record_send(&visit->followers, record);
  free_call(upload);
  LIST_EACH (entry, &home->waits)
    if (call_at(entry)->number < home->version)
      end_wait(homes, home, call_at(entry), PSLITE_OK, &visit->ended_waits);
  return PSLITE_OK;
}

static void close_call(struct homes *homes, struct home *home, struct visit *visit) {
  struct home_call *upload = find_call(&home->uploads, visit->caller);
  struct home_call *wait = find_call(&home->waits, visit->caller);
  if (upload)
    free_call(upload);
  if (wait)
    end_wait(homes, home, wait, PSLITE_CANCELLED, &visit->ended_waits);
}

static pslite_status add_tensor_list(const struct home *home, struct visit *visit,
                                     struct error *error) {
  void *buffer = NULL;
  size_t list_size = home->commit_size - sizeof *home->commit,
         size = sizeof visit->reply + list_size;
  pslite_status status = pslite_reply_buffer(visit->request, size, &buffer);
  if (status != PSLITE_OK)
    return FAIL(error, status, "%s", pslite_last_error());
  memcpy((char *)buffer + sizeof visit->reply, home->commit + 1, list_size);
  visit->answer.values = memcpy(buffer, &visit->reply, sizeof visit->reply);
  visit->answer.values_size = size;
  return PSLITE_OK;
}

static pslite_status serve_locked(struct homes *homes, struct home *home, struct visit *visit,
                                  struct error *error) {
  int32_t command = visit->request->command;
  bool is_newer = home->version > visit->head.order.number;
  if (command == HOME_OPEN || command == HOME_WAIT || command == HOME_CLOSE)
    close_call(homes, home, visit);
  if (command == HOME_WAIT && !is_newer)
    return add_call(homes, &home->waits, visit, visit->head.order.number, error);
  pslite_status status = PSLITE_OK;
  if (command == HOME_OPEN) {
    visit->reply.upload = number_upload(homes);
    status = add_call(homes, &home->uploads, visit, visit->reply.upload, error);
  } else if (command == HOME_COMMIT) {
    status = commit(homes, home, visit, error);
  }
  visit->reply.news = news_of(homes, home);
  visit->answer = (pslite_answer){.struct_size = sizeof visit->answer,
                                  .values = &visit->reply,
                                  .values_size = sizeof visit->reply};
  return command == HOME_FIND && is_newer ? add_tensor_list(home, visit, error) : status;
}

pslite_status homes_serve(struct homes *homes, pslite_request *request, struct error *error) {
  struct visit visit = {.request = request};
  if (request->key_count != 1 || request->values_size < sizeof visit.head)
    return refuse_publishing_request(error);
  memcpy(&visit.head, request->values, sizeof visit.head);
  visit.head.name[sizeof visit.head.name - 1] = '\0';
  visit.caller = caller_of(request, &visit.head.order);
  list_init(&visit.ended_waits);
  struct home *home = NULL;
  if (request->command == HOME_COMMIT)
    visit.followers = published_begin_change(homes->node->keeper, homes->source);
  pthread_mutex_lock(&homes->lock);
  pslite_status status = find_or_add_home(homes, request->keys[0], visit.head.name, &home, error);
  if (status == PSLITE_OK) {
    status = serve_locked(homes, home, &visit, error);
    settle(homes, home, &visit.ended_waits);
  }
  pthread_mutex_unlock(&homes->lock);
  if (request->command == HOME_COMMIT)
    keeper_end_change(homes->source);
  if (status == PSLITE_OK && visit.answer.values)
    (void)pslite_reply(request, &visit.answer);
  answer_ended_waits(&visit.ended_waits);
  return status;
}
