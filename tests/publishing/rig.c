#include "publishing/rig.h"

#include "embedding/server.h"

struct model *make_model(uint64_t seed, size_t largest) {
  struct model *model = test_memory(sizeof *model);
  model->count = MAX_TENSORS - random_below(&seed, MAX_TENSORS / 2);
  for (size_t i = 0; i < model->count; i++) {
    size_t size = i == 0   ? sizeof(uint64_t)
                  : i == 1 ? largest
                  : i == 2 ? 0
                           : random_below(&seed, 1 + (largest >> (2 + random_below(&seed, 10))));
    snprintf(model->names[i], sizeof model->names[i], "t%u", (unsigned char)i);
    model->shapes[i] = (int64_t)size;
    model->tensors[i] = (pslite_tensor){.name = model->names[i],
                                        .type = "uint8",
                                        .shape = &model->shapes[i],
                                        .dimension_count = 1,
                                        .address = test_memory(size + 1),
                                        .size = size};
    model->stored_size += round_up(size, 64);
  }
  return model;
}

struct job_member *connect_guest(struct job *job) {
  struct job_member *guest = job_begin_guest(job, NULL);
  assert_ok(member_join(guest));
  return guest;
}

void stamp_model(struct model *model, uint64_t stamp) {
  memcpy(model->tensors[0].address, &stamp, sizeof stamp);
  for (size_t i = 1; i < model->count; i++)
    pattern_fill(model->tensors[i].address, model->tensors[i].size, stamp * MAX_TENSORS + i);
}

uint64_t stamp_of(const pslite_tensor *tensors, size_t count) {
  uint64_t stamp = 0;
  memcpy(&stamp, tensors[0].address, sizeof stamp);
  for (size_t i = 1; i < count; i++)
    if (!pattern_matches(tensors[i].address, tensors[i].size, stamp * MAX_TENSORS + i))
      return 0;
  return stamp;
}

pslite_ticket *start_publish(pslite_node *node, const pslite_publish_options *options) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_publish(node, options, &ticket));
  return ticket;
}

pslite_ticket *start_fetch(pslite_node *node, const pslite_fetch_options *options) {
  pslite_ticket *ticket = NULL;
  assert_ok(pslite_fetch(node, options, &ticket));
  return ticket;
}

pslite_status publish(pslite_node *node, const pslite_publish_options *options) {
  pslite_ticket *ticket = NULL;
  pslite_status status = pslite_publish(node, options, &ticket);
  return status == PSLITE_OK ? settle(ticket) : status;
}

pslite_status fetch(pslite_node *node, const pslite_fetch_options *options) {
  pslite_ticket *ticket = NULL;
  pslite_status status = pslite_fetch(node, options, &ticket);
  return status == PSLITE_OK ? settle(ticket) : status;
}

uint64_t publish_stamp(pslite_node *node, struct model *model, uint64_t stamp) {
  stamp_model(model, stamp);
  return expect_ok(publish(node, PUBLISH(FROM(model)))) ? model->version : 0;
}

uint64_t fetch_stamp(pslite_node *node, struct model *model, uint64_t stamp) {
  stamp_model(model, stamp + 1);
  bool is_fetched = expect_ok(fetch(node, FETCH(INTO(model))));
  return is_fetched && expect(stamp_of(model->tensors, model->count) == stamp) ? model->version : 0;
}

uint64_t stored_size(struct job *job) {
  uint64_t size = 0;
  for (int rank = 0; rank < job->server_count; rank++) {
    if (!job->servers[rank]->node)
      continue;
    struct allowance *allowance = tables_allowance(job->servers[rank]->node);
    pthread_mutex_lock(&allowance->lock);
    size += allowance->used;
    pthread_mutex_unlock(&allowance->lock);
  }
  return size;
}
