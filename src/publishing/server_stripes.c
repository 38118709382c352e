/* The stripes of names. A stripe has a block of memory for each upload or version that is still
 * needed. Pushed pieces arrive in the block, and pulled pieces are sent from it. */
#include "base/hash_table.h"
#include "publishing/server_blocks.h"

/* The versions that one fetch needs, or may need. */
struct pin {
  struct list entry;
  struct caller reader;
  uint64_t first, later_count;
};

struct stripe {
  struct list entry;
  uint64_t key;
  uint64_t version, first_open; /* the highest in any news */
  struct list blocks, pins;
};

struct stripes {
  pslite_node *node;
  struct source *source;
  struct block_store store;
  /* Only an export uses these: its blocks that have bytes left, and how many of the first it has
   * put. */
  struct list exported;
  uint64_t exported_size;
  pthread_mutex_t lock;     /* guards the rest, and every stripe */
  struct hash_table by_key; /* of struct stripe * */
  struct list all;
};

static struct stripe *stripe_at(struct list *entry) {
  return CONTAINER_OF(entry, struct stripe, entry);
}

static struct block *block_at(struct list *entry) {
  return CONTAINER_OF(entry, struct block, entry);
}

static struct pin *pin_at(struct list *entry) {
  return CONTAINER_OF(entry, struct pin, entry);
}

static void remove_block(struct block *block) {
  list_remove(&block->entry);
  block_drop(block);
}

static struct block *find_block(struct stripe *stripe, uint64_t upload) {
  LIST_EACH (entry, &stripe->blocks)
    if (block_at(entry)->upload == upload)
      return block_at(entry);
  return NULL;
}

static void send_record(const struct record_target *target, uint64_t key, struct record_head head) {
  published_record_send(target, (struct published_record){.key = key, .head = head});
}

static struct record_target begin_change(struct stripes *stripes) {
  struct record_target followers = published_begin_change(stripes->node->keeper, stripes->source);
  pthread_mutex_lock(&stripes->lock);
  return followers;
}

static void end_change(struct stripes *stripes) {
  pthread_mutex_unlock(&stripes->lock);
  keeper_end_change(stripes->source);
}

/* ---- What a stripe keeps ---- */

/* A sealed block whose number the stripe has not heard may be any version that a pin keeps ahead.
 */
static bool is_pinned(struct stripe *stripe, const struct block *block) {
  LIST_EACH (entry, &stripe->pins) {
    const struct pin *pin = pin_at(entry);
    if (block->version ? block->version - pin->first <= pin->later_count : pin->later_count > 0)
      return true;
  }
  return false;
}

static bool is_needed(struct stripe *stripe, const struct block *block) {
  bool is_current =
      block->version ? block->version == stripe->version : block->upload >= stripe->first_open;
  return is_current || (block->is_sealed && is_pinned(stripe, block));
}

static void remove_unneeded_blocks(struct stripe *stripe) {
  LIST_EACH (entry, &stripe->blocks)
    if (!is_needed(stripe, block_at(entry)))
      remove_block(block_at(entry));
}

/* News may come late and out of order. Returns whether the stripe has the version of the news. */
static bool take_news(struct stripe *stripe, struct home_news news,
                      const struct record_target *followers) {
  struct block *block = find_block(stripe, news.upload);
  if (news.version > stripe->version || news.first_open > stripe->first_open ||
      (block && !block->version))
    send_record(followers, stripe->key,
                (struct record_head){RECORD_NEWS, news.upload, news.version, news.first_open});
  stripe->version = max_size(stripe->version, news.version);
  stripe->first_open = max_size(stripe->first_open, news.first_open);
  if (block)
    block->version = news.version;
  remove_unneeded_blocks(stripe);
  return block != NULL;
}

static void free_pin(struct pin *pin) {
  list_remove(&pin->entry);
  free(pin);
}

/* Ends the pins and unsealed blocks of `caller`, or with `is_changed` those that have ended with a
 * change of its rank. */
static void end_calls(pslite_node *node, struct stripe *stripe, struct caller caller,
                      bool is_changed, const struct record_target *followers) {
  LIST_EACH (entry, &stripe->pins) {
    struct pin *pin = pin_at(entry);
    if (is_changed ? caller_ends_with(node, pin->reader, caller.worker)
                   : callers_are_equal(pin->reader, caller))
      free_pin(pin);
  }
  LIST_EACH (entry, &stripe->blocks) {
    struct block *block = block_at(entry);
    if (!block->is_sealed && (is_changed ? caller_ends_with(node, block->publisher, caller.worker)
                                         : callers_are_equal(block->publisher, caller))) {
      send_record(followers, stripe->key, (struct record_head){RECORD_REMOVE, block->upload, 0, 0});
      remove_block(block);
    }
  }
}

void stripes_recheck(struct stripes *stripes, int rank) {
  struct record_target followers = begin_change(stripes);
  LIST_EACH (entry, &stripes->all) {
    end_calls(stripes->node, stripe_at(entry), (struct caller){.worker = rank}, true, &followers);
    remove_unneeded_blocks(stripe_at(entry));
  }
  end_change(stripes);
}

void stripes_end_moved_calls(struct stripes *stripes, const struct shard_map *map) {
  pthread_mutex_lock(&stripes->lock);
  LIST_EACH (stripe_entry, &stripes->all) {
    struct stripe *stripe = stripe_at(stripe_entry);
    if (server_owns_key(stripes->node, map, stripe->key))
      continue;
    LIST_EACH (entry, &stripe->pins)
      free_pin(pin_at(entry));
    LIST_EACH (entry, &stripe->blocks)
      block_at(entry)->publisher = NO_PUBLISHER;
    remove_unneeded_blocks(stripe);
  }
  pthread_mutex_unlock(&stripes->lock);
}

/* ---- Orders ---- */

static struct stripe *find_or_add_stripe(struct stripes *stripes, uint64_t key) {
  struct stripe **found = hash_table_find(&stripes->by_key, key);
  if (found)
    return *found;
  struct stripe *stripe = calloc(1, sizeof *stripe);
  if (!stripe || !hash_table_put(&stripes->by_key, key, (const void *)&stripe)) {
    free(stripe);
    return NULL;
  }
  stripe->key = key;
  list_append(&stripes->all, &stripe->entry);
  list_init(&stripe->blocks);
  list_init(&stripe->pins);
  return stripe;
}

static pslite_status refuse_lost_block(struct error *error) {
  return FAIL(error, PSLITE_VALUES_LOST,
              "it does not have its part of the version, because a server was lost and replaced "
              "during this call. Make the call again");
}

static pslite_status seal(struct stripe *stripe, const struct order *order,
                          const struct record_target *followers, struct error *error) {
  struct block *block = find_block(stripe, order->number);
  if (!block)
    return order->size ? refuse_lost_block(error) : PSLITE_OK;
  block->is_sealed = true;
  send_record(followers, stripe->key, (struct record_head){RECORD_SEAL, block->upload, 0, 0});
  return PSLITE_OK;
}

static pslite_status pin(struct stripes *stripes, struct stripe *stripe, const struct order *order,
                         struct caller reader, struct error *error) {
  if (caller_is_late(stripes->node, reader))
    return FAIL(error, PSLITE_PEER_LOST, "the job has given this node up");
  struct pin *added = malloc(sizeof *added);
  if (!added)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  *added =
      (struct pin){.reader = reader, .first = order->news.version, .later_count = order->number};
  list_append(&stripe->pins, &added->entry);
  return PSLITE_OK;
}

/* Takes the block over. The caller holds the lock. */
static pslite_status add_block(struct stripes *stripes, struct block *block,
                               struct caller publisher, struct error *error) {
  struct stripe *stripe = find_or_add_stripe(stripes, block->key);
  if (!stripe) {
    block_drop(block);
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  }
  block->publisher = publisher;
  list_append(&stripe->blocks, &block->entry);
  return PSLITE_OK;
}

static pslite_status open_block(struct stripes *stripes, uint64_t key, const struct order *order,
                                struct caller publisher, struct error *error) {
  struct block *block = NULL;
  pslite_status status =
      block_create(&stripes->store, key, order->number, order->size, &block, error);
  if (status != PSLITE_OK)
    return status;
  struct record_target followers = begin_change(stripes);
  if (caller_is_late(stripes->node, publisher))
    block_drop(block);
  else if ((status = add_block(stripes, block, publisher, error)) == PSLITE_OK)
    send_record(&followers, key, (struct record_head){RECORD_OPEN, order->number, 0, order->size});
  end_change(stripes);
  return status;
}

static pslite_status serve_order(struct stripes *stripes, const pslite_request *request,
                                 size_t index, struct stripe_reply *reply, struct error *error) {
  struct order order;
  memcpy(&order, (const char *)request->values + index * sizeof order, sizeof order);
  struct caller caller = caller_of(request, &order);
  pslite_status status = PSLITE_OK;
  struct record_target followers = begin_change(stripes);
  struct stripe *stripe = find_or_add_stripe(stripes, request->keys[index]);
  if (!stripe) {
    end_change(stripes);
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  }
  if (request->command == STRIPE_PIN || request->command == STRIPE_CLOSE)
    end_calls(stripes->node, stripe, caller, false, &followers);
  if (request->command == STRIPE_PIN)
    status = pin(stripes, stripe, &order, caller, error);
  else if (request->command == STRIPE_SEAL)
    status = seal(stripe, &order, &followers, error);
  reply->has_upload = take_news(stripe, order.news, &followers);
  reply->version = stripe->version;
  bool opens = request->command == STRIPE_OPEN && order.size && !find_block(stripe, order.number);
  end_change(stripes);
  return opens ? open_block(stripes, request->keys[index], &order, caller, error) : status;
}

pslite_status stripes_serve_orders(struct stripes *stripes, pslite_request *request,
                                   struct error *error) {
  if (request->values_size != request->key_count * sizeof(struct order))
    return refuse_publishing_request(error);
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values_size = request->key_count * sizeof(struct stripe_reply)};
  struct stripe_reply *replies = malloc(answer.values_size);
  pslite_status status =
      replies ? PSLITE_OK : FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  for (size_t i = 0; i < request->key_count && status == PSLITE_OK; i++)
    status = serve_order(stripes, request, i, &replies[i], error);
  answer.values = replies;
  if (status == PSLITE_OK)
    (void)pslite_reply(request, &answer);
  free(replies);
  return status;
}

/* ---- Pieces ---- */

static uint64_t offset_of(const pslite_request *request) {
  return (uint64_t)request->command * PIECE_ALIGNMENT;
}

/* The caller holds the lock. Returns NULL unless the key has a block with that range. */
static struct block *find_range(struct stripes *stripes, uint64_t key, uint64_t upload,
                                uint64_t offset, uint64_t size) {
  struct stripe **stripe = hash_table_find(&stripes->by_key, key);
  struct block *block = stripe ? find_block(*stripe, upload) : NULL;
  return block && size <= block->size && offset <= block->size - size ? block : NULL;
}

/* Returns a new reference to the piece's block, or NULL. Only a sealed block may be read, and only
 * an unsealed one written. */
static struct block *hold_block(struct stripes *stripes, const pslite_request *request) {
  bool is_pull = request->operation == PSLITE_PULL;
  uint64_t size = is_pull ? request->pull_size : request->values_size;
  pthread_mutex_lock(&stripes->lock);
  struct block *block =
      find_range(stripes, request->keys[0], request->tag, offset_of(request), size);
  bool fits = block && block->is_sealed == is_pull;
  if (fits)
    atomic_fetch_add(&block->references, 1);
  pthread_mutex_unlock(&stripes->lock);
  return fits ? block : NULL;
}

void *stripes_place_piece(struct stripes *stripes, pslite_request *request) {
  struct block *block = request->user =
      request->operation == PSLITE_PUSH ? hold_block(stripes, request) : NULL;
  return block ? block->buffer.address + offset_of(request) : NULL;
}

void stripes_abandon_piece(pslite_request *request) {
  if (request->user)
    block_drop(request->user);
}

static void send_bytes(const struct record_target *target, const struct block *block,
                       uint64_t offset, size_t size) {
  published_record_send(target, (struct published_record){block->key,
                                                          {RECORD_BYTES, block->upload, 0, offset},
                                                          block->buffer.address + offset,
                                                          size});
}

/* A piece that had to wait for a move has not been placed. */
static pslite_status serve_push(struct stripes *stripes, pslite_request *request,
                                struct error *error) {
  struct block *block = request->user ? request->user : hold_block(stripes, request);
  if (!block)
    return refuse_lost_block(error);
  if (!request->user && request->values_size)
    memcpy(block->buffer.address + offset_of(request), request->values, request->values_size);
  struct record_target followers = published_begin_change(stripes->node->keeper, stripes->source);
  send_bytes(&followers, block, offset_of(request), request->values_size);
  keeper_end_change(stripes->source);
  block_drop(block);
  (void)pslite_reply(request, NULL);
  return PSLITE_OK;
}

pslite_status stripes_serve_piece(struct stripes *stripes, pslite_request *request,
                                  struct error *error) {
  if (request->operation == PSLITE_PUSH)
    return serve_push(stripes, request, error);
  struct block *block = request->operation == PSLITE_PULL ? hold_block(stripes, request) : NULL;
  if (!block)
    return refuse_lost_block(error);
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values = block->buffer.address + offset_of(request),
                          .values_size = request->pull_size,
                          .released = block_drop,
                          .context = block};
  if (pslite_reply(request, &answer) != PSLITE_OK)
    block_drop(block);
  return PSLITE_OK;
}

/* ---- Copies on other servers ---- */

static void export_stripe(struct stripes *stripes, struct stripe *stripe,
                          const struct record_target *target) {
  LIST_EACH (entry, &stripe->blocks) {
    struct block *block = block_at(entry);
    if (!block->is_sealed) {
      remove_block(block);
      continue;
    }
    send_record(target, stripe->key,
                (struct record_head){RECORD_OPEN, block->upload, 0, block->size});
    send_record(target, stripe->key,
                (struct record_head){RECORD_SEAL, block->upload, block->version, 0});
    atomic_fetch_add(&block->references, 1);
    list_append(&stripes->exported, &block->export_entry);
  }
  send_record(target, stripe->key,
              (struct record_head){RECORD_NEWS, 0, stripe->version, stripe->first_open});
}

void stripes_begin_export(struct stripes *stripes, const struct shard_set *shards,
                          const struct record_target *target) {
  stripes->exported_size = 0;
  pthread_mutex_lock(&stripes->lock);
  LIST_EACH (entry, &stripes->all)
    if (shard_set_has_key(shards, stripe_at(entry)->key))
      export_stripe(stripes, stripe_at(entry), target);
  pthread_mutex_unlock(&stripes->lock);
}

bool stripes_export_piece(struct stripes *stripes, const struct record_target *target) {
  if (list_empty(&stripes->exported))
    return false;
  struct block *block = CONTAINER_OF(stripes->exported.next, struct block, export_entry);
  size_t size = min_size(block->size - stripes->exported_size, PIECE_SIZE);
  send_bytes(target, block, stripes->exported_size, size);
  stripes->exported_size += size;
  if (stripes->exported_size == block->size) {
    stripes->exported_size = 0;
    list_remove(&block->export_entry);
    block_drop(block);
  }
  return true;
}

void stripes_end_export(struct stripes *stripes) {
  for (struct list *entry; (entry = list_pop(&stripes->exported));)
    block_drop(CONTAINER_OF(entry, struct block, export_entry));
}

/* The caller holds the lock. */
static void follow_in_block(struct block *block, const struct published_record *record) {
  if (record->head.kind == RECORD_BYTES) {
    memcpy(block->buffer.address + record->head.number, record->bytes, record->size);
  } else if (record->head.kind == RECORD_SEAL) {
    block->is_sealed = true;
    block->version = max_size(block->version, record->head.version);
  } else if (record->head.kind == RECORD_REMOVE) {
    remove_block(block);
  }
}

pslite_status stripes_follow(struct stripes *stripes, const struct published_record *record,
                             struct error *error) {
  struct record_head head = record->head;
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&stripes->lock);
  struct stripe *stripe = find_or_add_stripe(stripes, record->key);
  struct block *block = find_range(stripes, record->key, head.upload,
                                   head.kind == RECORD_BYTES ? head.number : 0, record->size);
  if (!stripe)
    status = FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  else if (head.kind == RECORD_NEWS)
    (void)take_news(stripe, (struct home_news){head.version, head.upload, head.number},
                    &(struct record_target){0});
  else if (block)
    follow_in_block(block, record);
  pthread_mutex_unlock(&stripes->lock);
  if (status != PSLITE_OK || head.kind != RECORD_OPEN || block ||
      (status = block_create(&stripes->store, record->key, head.upload, head.number, &block,
                             error)) != PSLITE_OK)
    return status;
  pthread_mutex_lock(&stripes->lock);
  status = add_block(stripes, block, NO_PUBLISHER, error);
  pthread_mutex_unlock(&stripes->lock);
  return status;
}

void stripes_drop(struct stripes *stripes, const struct shard_set *shards) {
  pthread_mutex_lock(&stripes->lock);
  LIST_EACH (stripe_entry, &stripes->all) {
    struct stripe *stripe = stripe_at(stripe_entry);
    if (!shard_set_has_key(shards, stripe->key))
      continue;
    LIST_EACH (entry, &stripe->pins)
      free(pin_at(entry));
    LIST_EACH (entry, &stripe->blocks)
      block_drop(block_at(entry));
    hash_table_remove(&stripes->by_key, stripe->key);
    list_remove(&stripe->entry);
    free(stripe);
  }
  pthread_mutex_unlock(&stripes->lock);
}

/* ---- All stripes ---- */

struct stripes *stripes_create(pslite_node *node, struct source *source,
                               struct allowance *allowance) {
  struct stripes *stripes = calloc(1, sizeof *stripes);
  if (!stripes)
    return NULL;
  stripes->node = node;
  stripes->source = source;
  stripes->store.memory = node->memory;
  stripes->store.allowance = allowance;
  stripes->by_key = HASH_TABLE_OF(struct stripe *);
  list_init(&stripes->exported);
  list_init(&stripes->all);
  pthread_mutex_init(&stripes->lock, NULL);
  return stripes;
}

void stripes_destroy(struct stripes *stripes) {
  if (!stripes)
    return;
  stripes_drop(stripes, &(struct shard_set){0});
  hash_table_clear(&stripes->by_key);
  pthread_mutex_destroy(&stripes->lock);
  free(stripes);
}
