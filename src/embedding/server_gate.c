/* Keeps requests away from a table while an export begins or a load runs. The requests are held,
 * and not made to block, so the server's threads go on serving everything else. */
#include "embedding/server.h"

void table_gate_init(struct table_gate *gate,
                     void (*serve)(struct table_gate *, pslite_request *)) {
  *gate = (struct table_gate){.serve = serve, .held_end = &gate->held};
  pthread_mutex_init(&gate->lock, NULL);
  pthread_cond_init(&gate->changed, NULL);
}

void table_gate_destroy(struct table_gate *gate) {
  pthread_cond_destroy(&gate->changed);
  pthread_mutex_destroy(&gate->lock);
}

/* A request blocks only while the held ones are served, which bounds that time. */
bool table_gate_enter(struct table_gate *gate, pslite_request *request, bool was_held) {
  pthread_mutex_lock(&gate->lock);
  while (UNLIKELY(gate->state == GATE_OPENING))
    pthread_cond_wait(&gate->changed, &gate->lock);
  bool is_open = gate->state == GATE_OPEN;
  gate->inside_count += is_open;
  pslite_status status = is_open || was_held ? PSLITE_OK : pslite_keep_values(request);
  if (!is_open && status == PSLITE_OK) {
    request->user = NULL;
    *gate->held_end = request;
    gate->held_end = &request->user;
  }
  pthread_mutex_unlock(&gate->lock);
  if (status != PSLITE_OK)
    table_reject(request, status, pslite_last_error());
  return is_open;
}

void table_gate_leave(struct table_gate *gate) {
  pthread_mutex_lock(&gate->lock);
  if (--gate->inside_count == 0 && gate->state == GATE_CLOSED)
    pthread_cond_broadcast(&gate->changed);
  pthread_mutex_unlock(&gate->lock);
}

void table_gate_close(struct table_gate *gate) {
  pthread_mutex_lock(&gate->lock);
  gate->state = GATE_CLOSED;
  while (gate->inside_count)
    pthread_cond_wait(&gate->changed, &gate->lock);
  pthread_mutex_unlock(&gate->lock);
}

void table_gate_open(struct table_gate *gate) {
  pthread_mutex_lock(&gate->lock);
  gate->state = GATE_OPENING;
  pslite_request *request = gate->held;
  gate->held = NULL;
  gate->held_end = &gate->held;
  pthread_mutex_unlock(&gate->lock);
  for (pslite_request *next; request; request = next) {
    next = request->user;
    gate->serve(gate, request);
  }
  pthread_mutex_lock(&gate->lock);
  gate->state = GATE_OPEN;
  pthread_cond_broadcast(&gate->changed);
  pthread_mutex_unlock(&gate->lock);
}
