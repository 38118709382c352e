/* Seals the server before it gives shards away: it stops serving, and waits until its followers
 * have every change. */
#include "shards/state.h"

#include <inttypes.h>

/* A seal that takes this long is refused, because a handler is keeping a request. */
#define BUSY_SEAL_TIME (1500 * MILLISECOND)

static void refuse_seal(struct keeper *keeper, const char *reason) {
  keeper->seal = SEAL_NONE;
  keeper_report(keeper, REPORT_REFUSED, keeper->plan->version, NO_SERVER, reason);
  pthread_cond_broadcast(&keeper->changed);
}

/* Under the lock, which it releases meanwhile. Only a handler that keeps a request unanswered is
 * refused. One that is merely slow is left to the scheduler's deadline. */
static void flush(struct keeper *keeper) {
  uint32_t app = 0;
  pthread_mutex_unlock(&keeper->lock);
  plan_set_gate(keeper, true);
  bool is_idle = gate_is_quiet(keeper->config.server, false, &app);
  bool is_quiet = is_idle && gate_is_quiet(keeper->config.server, true, &app);
  pthread_mutex_lock(&keeper->lock);
  struct error error;
  if (copy_check_handlers(keeper, &error) != PSLITE_OK) {
    refuse_seal(keeper, error.text);
  } else if (is_idle && !is_quiet && clock_now() - keeper->sealed_at > BUSY_SEAL_TIME) {
    error_set(&error,
              "the handler of application %" PRIu32
              " keeps requests unanswered, so its keys cannot move.\n  A handler whose shards move "
              "must answer each request without waiting for another",
              app);
    refuse_seal(keeper, error.text);
  } else if (is_quiet && !keeper->copy_backlog &&
             streams_have_reached(keeper, keeper->last_number)) {
    keeper->seal = SEAL_REPORTED;
    keeper_report(keeper, REPORT_SEALED, keeper->plan->version, NO_SERVER, "");
  }
}

bool seal_step(struct keeper *keeper) {
  pthread_mutex_lock(&keeper->lock);
  if (keeper->seal == SEAL_WANTED && !keeper->is_reserved) {
    keeper->seal = SEAL_FLUSHING;
    keeper->sealed_at = clock_now();
  }
  if (keeper->seal == SEAL_FLUSHING)
    flush(keeper);
  enum seal_state state = keeper->seal;
  pthread_mutex_unlock(&keeper->lock);
  if (state == SEAL_NONE && keeper->plan)
    plan_set_gate(keeper, false);
  return state != SEAL_FLUSHING;
}
