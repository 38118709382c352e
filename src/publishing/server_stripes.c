/* The stripes of names. A stripe has a block of memory for each upload or version that is still
 * needed. Pushed pieces arrive in the block, and pulled pieces are sent from it. Blocks lie in the
 * node's pool, which peers can read in place, and which reuses the pages of dropped blocks. */
#include "publishing/server.h"

#include "base/hash_table.h"
#include "base/text.h"
#include "memory/memory.h"

#include <stdlib.h>
#include <string.h>

struct block {
  struct stripes *stripes;
  struct buffer buffer;
  uint64_t size, upload;
  struct caller publisher;
  atomic_uint references; /* one while it is in its stripe, and one for each piece under way */
  /* The lock guards these. */
  struct list entry;
  bool is_sealed;
  uint64_t version; /* 0 until the stripe hears of it */
};

/* The versions that one fetch needs, or may need. */
struct pin {
  struct list entry;
  struct caller reader;
  uint64_t first, later_count;
};

struct stripe {
  uint64_t version, first_open; /* the highest in any news */
  struct list blocks, pins;
};

struct stripes {
  pslite_node *node;
  struct allowance *allowance;
  atomic_uint_fast64_t held_size; /* of all blocks */
  pthread_mutex_t lock;           /* guards the rest, and every stripe */
  struct hash_table by_key;       /* of struct stripe * */
};

static struct block *block_at(struct list *entry) {
  return CONTAINER_OF(entry, struct block, entry);
}

static struct pin *pin_at(struct list *entry) {
  return CONTAINER_OF(entry, struct pin, entry);
}

/* ---- Blocks ---- */

/* The allowance's advice, which follows its first line, is for tables. */
static pslite_status explain_limit(struct stripes *stripes, struct error *error) {
  error->text[strcspn(error->text, "\n")] = '\0';
  return FAIL(error, PSLITE_LIMIT,
              "%s\n  Published versions hold %s of that server's memory. It needs room for the "
              "newest version, for the next one, and for older ones that are still being fetched. "
              "Add servers, or allow them more memory",
              error->text, size_text(atomic_load(&stripes->held_size)).text);
}

/* Pages that the pool has already are no longer free in the system, but cost it nothing more. */
static pslite_status take_memory(struct stripes *stripes, size_t size, struct buffer *buffer,
                                 struct error *error) {
  struct memory *memory = stripes->node->memory;
  bool is_reused = memory_reuse_storage(memory, size, buffer);
  if (allowance_take(stripes->allowance, size, is_reused, error) != PSLITE_OK) {
    memory_put_storage(memory, buffer);
    return explain_limit(stripes, error);
  }
  pslite_status status = is_reused ? PSLITE_OK : memory_get_storage(memory, size, buffer, error);
  if (status == PSLITE_OK)
    atomic_fetch_add(&stripes->held_size, size);
  else
    allowance_settle(stripes->allowance, 0, -(int64_t)size);
  return status;
}

/* No lock is held, because new memory can take long to get. */
static pslite_status create_block(struct stripes *stripes, const struct order *order,
                                  struct caller publisher, struct block **created,
                                  struct error *error) {
  if (order->size > MAX_STRIPE_SIZE)
    return refuse_publishing_request(error);
  struct block *block = malloc(sizeof *block);
  if (!block)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  *block = (struct block){.stripes = stripes,
                          .size = order->size,
                          .upload = order->number,
                          .publisher = publisher,
                          .references = 1};
  pslite_status status = take_memory(stripes, block->size, &block->buffer, error);
  if (status == PSLITE_OK)
    *created = block;
  else
    free(block);
  return status;
}

static void drop_block(void *context) {
  struct block *block = context;
  if (atomic_fetch_sub(&block->references, 1) > 1)
    return;
  struct stripes *stripes = block->stripes;
  memory_put_storage(stripes->node->memory, &block->buffer);
  atomic_fetch_sub(&stripes->held_size, block->size);
  allowance_settle(stripes->allowance, 0, -(int64_t)block->size);
  free(block);
}

static void remove_block(struct block *block) {
  list_remove(&block->entry);
  drop_block(block);
}

static struct block *find_block(struct stripe *stripe, uint64_t upload) {
  LIST_EACH (entry, &stripe->blocks)
    if (block_at(entry)->upload == upload)
      return block_at(entry);
  return NULL;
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
static bool take_news(struct stripe *stripe, struct home_news news) {
  stripe->version = max_size(stripe->version, news.version);
  stripe->first_open = max_size(stripe->first_open, news.first_open);
  struct block *block = find_block(stripe, news.upload);
  if (block)
    block->version = news.version;
  return block != NULL;
}

/* Ends the pins and unsealed blocks of `caller`, or with `is_changed` those that have ended with a
 * change of its rank. */
static void end_calls(pslite_node *node, struct stripe *stripe, struct caller caller,
                      bool is_changed) {
  LIST_EACH (entry, &stripe->pins) {
    struct pin *pin = pin_at(entry);
    if (is_changed ? caller_ends_with(node, pin->reader, caller.worker)
                   : callers_are_equal(pin->reader, caller)) {
      list_remove(entry);
      free(pin);
    }
  }
  LIST_EACH (entry, &stripe->blocks) {
    struct block *block = block_at(entry);
    if (!block->is_sealed && (is_changed ? caller_ends_with(node, block->publisher, caller.worker)
                                         : callers_are_equal(block->publisher, caller)))
      remove_block(block);
  }
}

void stripes_recheck(struct stripes *stripes, int rank) {
  pthread_mutex_lock(&stripes->lock);
  size_t position = 0;
  for (struct stripe **stripe; (stripe = hash_table_next(&stripes->by_key, &position, NULL));) {
    end_calls(stripes->node, *stripe, (struct caller){.worker = rank}, true);
    remove_unneeded_blocks(*stripe);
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
  list_init(&stripe->blocks);
  list_init(&stripe->pins);
  return stripe;
}

static pslite_status refuse_lost_block(struct error *error) {
  return FAIL(error, PSLITE_VALUES_LOST,
              "it does not have its part of the version, because a server was lost and replaced "
              "during this call. Make the call again");
}

static pslite_status seal(struct stripe *stripe, const struct order *order, struct error *error) {
  struct block *block = find_block(stripe, order->number);
  if (block)
    block->is_sealed = true;
  return block || !order->size ? PSLITE_OK : refuse_lost_block(error);
}

/* The new pin replaces the reader's earlier one. */
static pslite_status pin(struct stripes *stripes, struct stripe *stripe, const struct order *order,
                         struct caller reader, struct error *error) {
  end_calls(stripes->node, stripe, reader, false);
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

static pslite_status open_block(struct stripes *stripes, struct stripe *stripe,
                                const struct order *order, struct caller publisher,
                                struct error *error) {
  struct block *block = NULL;
  pslite_status status = create_block(stripes, order, publisher, &block, error);
  if (status != PSLITE_OK)
    return status;
  pthread_mutex_lock(&stripes->lock);
  list_append(&stripe->blocks, &block->entry);
  if (caller_is_late(stripes->node, publisher))
    remove_block(block);
  pthread_mutex_unlock(&stripes->lock);
  return PSLITE_OK;
}

static pslite_status serve_order(struct stripes *stripes, const pslite_request *request,
                                 size_t index, struct stripe_reply *reply, struct error *error) {
  struct order order;
  memcpy(&order, (const char *)request->values + index * sizeof order, sizeof order);
  struct caller caller = caller_of(request, &order);
  pslite_status status = PSLITE_OK;
  pthread_mutex_lock(&stripes->lock);
  struct stripe *stripe = find_or_add_stripe(stripes, request->keys[index]);
  if (!stripe)
    status = FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  else if (request->command == STRIPE_SEAL)
    status = seal(stripe, &order, error);
  else if (request->command == STRIPE_PIN)
    status = pin(stripes, stripe, &order, caller, error);
  else if (request->command == STRIPE_CLOSE)
    end_calls(stripes->node, stripe, caller, false);
  if (stripe) {
    reply->has_upload = take_news(stripe, order.news);
    reply->version = stripe->version;
    remove_unneeded_blocks(stripe);
  }
  pthread_mutex_unlock(&stripes->lock);
  return stripe && request->command == STRIPE_OPEN && order.size
             ? open_block(stripes, stripe, &order, caller, error)
             : status;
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

/* Returns a new reference to the piece's block, or NULL. Only a sealed block may be read, and only
 * an unsealed one written. */
static struct block *hold_block(struct stripes *stripes, const pslite_request *request) {
  bool is_pull = request->operation == PSLITE_PULL;
  uint64_t size = is_pull ? request->pull_size : request->values_size;
  pthread_mutex_lock(&stripes->lock);
  struct stripe **stripe = hash_table_find(&stripes->by_key, request->keys[0]);
  struct block *block = stripe ? find_block(*stripe, request->tag) : NULL;
  bool fits = block && block->is_sealed == is_pull && size <= block->size &&
              offset_of(request) <= block->size - size;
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
    drop_block(request->user);
}

pslite_status stripes_serve_piece(struct stripes *stripes, pslite_request *request,
                                  struct error *error) {
  if (request->user) {
    drop_block(request->user);
    (void)pslite_reply(request, NULL);
    return PSLITE_OK;
  }
  struct block *block = request->operation == PSLITE_PULL ? hold_block(stripes, request) : NULL;
  if (!block)
    return refuse_lost_block(error);
  pslite_answer answer = {.struct_size = sizeof answer,
                          .values = block->buffer.address + offset_of(request),
                          .values_size = request->pull_size,
                          .released = drop_block,
                          .context = block};
  if (pslite_reply(request, &answer) != PSLITE_OK)
    drop_block(block);
  return PSLITE_OK;
}

/* ---- All stripes ---- */

struct stripes *stripes_create(pslite_node *node, struct allowance *allowance) {
  struct stripes *stripes = calloc(1, sizeof *stripes);
  if (!stripes)
    return NULL;
  stripes->node = node;
  stripes->allowance = allowance;
  stripes->by_key = HASH_TABLE_OF(struct stripe *);
  pthread_mutex_init(&stripes->lock, NULL);
  return stripes;
}

void stripes_destroy(struct stripes *stripes) {
  if (!stripes)
    return;
  size_t position = 0;
  for (struct stripe **stripe; (stripe = hash_table_next(&stripes->by_key, &position, NULL));) {
    LIST_EACH (entry, &(*stripe)->pins)
      free(pin_at(entry));
    LIST_EACH (entry, &(*stripe)->blocks)
      drop_block(block_at(entry));
    free(*stripe);
  }
  hash_table_clear(&stripes->by_key);
  pthread_mutex_destroy(&stripes->lock);
  free(stripes);
}
