#include "publishing/server_blocks.h"

#include "base/text.h"

/* The allowance's advice, which follows its first line, is for tables. */
static pslite_status explain_limit(struct block_store *store, struct error *error) {
  error->text[strcspn(error->text, "\n")] = '\0';
  return FAIL(error, PSLITE_LIMIT,
              "%s\n  Published versions hold %s of that server's memory. It needs room for the "
              "newest version, for the next one, and for older ones that are still being fetched. "
              "Add servers, or allow them more memory",
              error->text, size_text(atomic_load(&store->held_size)).text);
}

/* Pages that the pool has already are no longer free in the system, but cost it nothing more. */
static pslite_status take_memory(struct block_store *store, size_t size, struct buffer *buffer,
                                 struct error *error) {
  struct memory *memory = store->memory;
  bool is_reused = memory_reuse_storage(memory, size, buffer);
  if (allowance_take(store->allowance, size, is_reused, error) != PSLITE_OK) {
    memory_put_storage(memory, buffer);
    return explain_limit(store, error);
  }
  pslite_status status = is_reused ? PSLITE_OK : memory_get_storage(memory, size, buffer, error);
  if (status == PSLITE_OK)
    atomic_fetch_add(&store->held_size, size);
  else
    allowance_settle(store->allowance, 0, -(int64_t)size);
  return status;
}

pslite_status block_create(struct block_store *store, uint64_t key, uint64_t upload, uint64_t size,
                           struct block **created, struct error *error) {
  if (size > MAX_STRIPE_SIZE)
    return refuse_publishing_request(error);
  struct block *block = malloc(sizeof *block);
  if (!block)
    return FAIL(error, PSLITE_NO_MEMORY, "the server is out of memory");
  *block =
      (struct block){.store = store, .key = key, .size = size, .upload = upload, .references = 1};
  pslite_status status = take_memory(store, size, &block->buffer, error);
  if (status == PSLITE_OK)
    *created = block;
  else
    free(block);
  return status;
}

void block_drop(void *context) {
  struct block *block = context;
  if (atomic_fetch_sub(&block->references, 1) > 1)
    return;
  struct block_store *store = block->store;
  memory_put_storage(store->memory, &block->buffer);
  atomic_fetch_sub(&store->held_size, block->size);
  allowance_settle(store->allowance, 0, -(int64_t)block->size);
  free(block);
}
