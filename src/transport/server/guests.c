/* A notice takes these steps, in the order of the functions from the bottom up. It ends the guest's
 * links, waits for each lane's driver to leave its handler, and tells the handlers that run on the
 * lanes. It then queues behind the requests on the callback thread, and tells the other handlers.
 */
#include "transport/server/guests.h"

#include "transport/peer/accept.h"

#include <stdlib.h>

struct lane_visit {
  struct task task;
  struct guest_notice *notice;
};

struct guest_notice {
  struct list entry;
  struct server_transport *server;
  int rank;
  pslite_peer_state state;
  struct task task;
  atomic_uint awaited_lanes;
  struct lane_visit visits[];
};

void guests_init(struct transport *transport) {
  pthread_mutex_init(&server_of(transport)->notices_lock, NULL);
  list_init(&server_of(transport)->guest_notices);
}

void guests_clear(struct transport *transport) {
  LIST_EACH (entry, &server_of(transport)->guest_notices)
    free(CONTAINER_OF(entry, struct guest_notice, entry));
  pthread_mutex_destroy(&server_of(transport)->notices_lock);
}

static struct guest_notice *notice_of(struct task *task) {
  return CONTAINER_OF(task, struct guest_notice, task);
}

static void continue_on(struct executor *executor, struct guest_notice *notice,
                        void (*run)(struct task *task)) {
  notice->task.run = run;
  executor_post(executor, &notice->task);
}

static void free_notice(struct guest_notice *notice) {
  pthread_mutex_lock(&notice->server->notices_lock);
  list_remove(&notice->entry);
  pthread_mutex_unlock(&notice->server->notices_lock);
  free(notice);
}

/* `thread_flag` is PSLITE_CALLBACK_THREAD or 0. Returns whether handlers of the other kind want to
 * be told too. */
static bool tell_handlers(const struct guest_notice *notice, uint32_t thread_flag) {
  bool has_others = false;
  for (unsigned i = 0; i < atomic_load(&notice->server->service_count); i++) {
    const pslite_server_options *options = &notice->server->services[i]->options;
    if (!options->worker_changed || !(options->flags & PSLITE_SERVE_GUESTS))
      continue;
    if ((options->flags & PSLITE_CALLBACK_THREAD) == thread_flag)
      options->worker_changed(options->context, notice->rank, notice->state);
    else
      has_others = true;
  }
  return has_others;
}

static void tell_callback_handlers(struct task *task) {
  (void)tell_handlers(notice_of(task), PSLITE_CALLBACK_THREAD);
  free_notice(notice_of(task));
}

static void pass_callback_thread(struct task *task) {
  struct guest_notice *notice = notice_of(task);
  continue_on(notice->server->transport.config.peer_executor, notice, tell_callback_handlers);
}

static void tell_lane_handlers(struct task *task) {
  struct guest_notice *notice = notice_of(task);
  if (tell_handlers(notice, 0))
    continue_on(notice->server->transport.config.executor, notice, pass_callback_thread);
  else
    free_notice(notice);
}

static void pass_lane(struct task *task) {
  struct guest_notice *notice = CONTAINER_OF(task, struct lane_visit, task)->notice;
  if (atomic_fetch_sub(&notice->awaited_lanes, 1) == 1)
    continue_on(notice->server->transport.config.peer_executor, notice, tell_lane_handlers);
}

static void end_links(struct task *task) {
  struct guest_notice *notice = notice_of(task);
  struct transport *transport = &notice->server->transport;
  for (unsigned i = 0; i < transport->lane_count; i++) {
    struct lane *lane = transport->lanes[i];
    notice->visits[i] = (struct lane_visit){{.run = pass_lane}, notice};
    loop_lock(&lane->loop);
    accept_refresh(lane);
    loop_defer(&lane->loop, &notice->visits[i].task);
    loop_unlock(&lane->loop);
  }
}

bool guests_report_gone(struct transport *transport, int rank, pslite_peer_state state) {
  struct guest_notice *notice =
      calloc(1, sizeof *notice + transport->lane_count * sizeof(struct lane_visit));
  if (!notice)
    return false;
  notice->server = server_of(transport);
  notice->rank = rank;
  notice->state = state;
  atomic_init(&notice->awaited_lanes, transport->lane_count);
  pthread_mutex_lock(&notice->server->notices_lock);
  list_append(&notice->server->guest_notices, &notice->entry);
  pthread_mutex_unlock(&notice->server->notices_lock);
  continue_on(transport->config.peer_executor, notice, end_links);
  return true;
}
