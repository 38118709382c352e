/* The names of roles, phases and states, which the table and the JSON share. */
#include "status/status.h"

const char *role_name(unsigned roles) {
  if (roles == (PSLITE_SERVER | PSLITE_WORKER))
    return "joint";
  if (roles == PSLITE_GUEST)
    return "guest";
  return roles == PSLITE_WORKER ? "worker" : roles == PSLITE_SERVER ? "server" : "scheduler";
}

const char *phase_name(pslite_phase phase) {
  static const char *const names[] = {"joining", "linking", "running", "finishing", "lost"};
  return (size_t)phase < sizeof names / sizeof names[0] ? names[phase] : "unknown";
}

const char *move_stage_name(pslite_move_stage stage) {
  return stage == PSLITE_MOVE_COPYING ? "copying" : "handing over";
}

/* A server or a scheduler spends the whole job in pslite_finish, so its state there is "serving".
 */
const char *node_state(const pslite_node_report *node) {
  if (node->server_state == PSLITE_SERVER_VACANT)
    return "vacant";
  if (node->silence > 0)
    return "silent";
  if (node->server_state != PSLITE_SERVER_SERVING && node->phase != PSLITE_PHASE_LOST)
    return node->server_state == PSLITE_SERVER_JOINING ? "joining" : "draining";
  if (node->barriers)
    return "barrier";
  if (node->phase == PSLITE_PHASE_JOINING)
    return "joined";
  if (node->phase == PSLITE_PHASE_FINISHING && !(node->roles & PSLITE_WORKER))
    return "serving";
  return phase_name(node->phase);
}
