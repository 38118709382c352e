#include "snapshot/handler.h"

static float *value_of(struct values *values, unsigned thread, uint64_t key) {
  size_t index = 0;
  while (spread_key(index) != key)
    index++;
  return values->numbers[values->uses_one_part ? 0 : thread][index];
}

void handle(void *context, pslite_request *request) {
  float answer[KEY_COUNT][WIDTH];
  for (size_t i = 0; i < request->key_count; i++) {
    float *value = value_of(context, request->thread, request->keys[i]);
    if (request->values)
      memcpy(value, (const char *)request->values + i * sizeof *answer, sizeof *answer);
    memcpy(answer[i], value, sizeof *answer);
  }
  expect_ok(
      pslite_reply(request, request->values ? NULL : ANSWER(VALUES(answer, request->pull_size))));
}

pslite_status export_shards(void *context, pslite_shard_call *call) {
  struct values *values = context;
  values->abandoned += call->is_abandoned;
  if (values->never_ends || call->is_abandoned)
    return PSLITE_PENDING;
  if (values->fails && call->cursor > 10)
    return pslite_shard_fail(call, "the cat is on the keyboard");
  do {
    uint64_t key = spread_key(call->cursor++);
    pslite_shard_piece piece = {sizeof piece,          &key, 1, value_of(values, call->thread, key),
                                WIDTH * sizeof(float), NULL};
    piece.values_size -= values->ignores_a_refusal && call->cursor == 5;
    if (piece.values_size % sizeof(float))
      expect(pslite_shard_put(call, &piece) == PSLITE_INVALID);
    else if (*(const float *)piece.values != 0)
      expect_ok(pslite_shard_put(call, &piece));
  } while (call->cursor % (KEY_COUNT / 2));
  return call->cursor < KEY_COUNT ? PSLITE_PENDING : PSLITE_OK;
}

static pslite_status import_shards(void *context, pslite_shard_call *call,
                                   const pslite_shard_piece *piece) {
  if (((struct values *)context)->fails)
    return pslite_shard_fail(call, "the cat is on the keyboard");
  for (size_t i = 0; i < piece->key_count; i++) {
    float *value = value_of(context, call->thread, piece->keys[i]);
    ((struct values *)context)->overwritten += *value != 0;
    if (expect(piece->lengths[i] == WIDTH * sizeof(float)))
      memcpy(value, (const float *)piece->values + i * WIDTH, piece->lengths[i]);
  }
  return PSLITE_OK;
}

static pslite_status drop_shards(void *context, pslite_shard_call *call) {
  for (size_t i = 0; i < KEY_COUNT; i++)
    if (pslite_shard_has_key(call, spread_key(i)))
      memset(value_of(context, call->thread, spread_key(i)), 0, WIDTH * sizeof(float));
  return PSLITE_OK;
}

struct values *serve_shards(struct job_member *server, uint32_t flags, const char *declaration) {
  struct values *values = job_memory(server->job, sizeof *values);
  values->uses_one_part = flags & PSLITE_CALLBACK_THREAD;
  pslite_shard_options shards = {sizeof shards, 0,      flags,     export_shards, import_shards,
                                 drop_shards,   values, "float32", declaration};
  assert_ok(pslite_serve_shards(server->node, &shards));
  return values;
}

void serve_values(struct job_member *server, struct values *values) {
  pslite_server_options options = {.struct_size = sizeof options,
                                   .flags = values->uses_one_part ? PSLITE_CALLBACK_THREAD : 0,
                                   .handle = handle,
                                   .context = values};
  assert_ok(pslite_serve(server->node, &options));
}

struct values *serve(struct job *job, int rank, uint32_t flags, const char *declaration,
                     const char *folder) {
  struct values *values = serve_shards(job->servers[rank], flags, declaration);
  if (folder)
    assert_ok(pslite_load_own_shards(job->servers[rank]->node, AT(folder)));
  serve_values(job->servers[rank], values);
  return values;
}
