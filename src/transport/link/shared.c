#include "transport/link/shared.h"

#include <stdlib.h>

struct peer *transport_peer(struct transport *transport, unsigned role, int rank) {
  int server_count = transport->config.settings->server_count;
  if (role == PSLITE_WORKER)
    return &transport->peers[server_count + rank];
  if (role == PSLITE_SERVER && rank < server_count)
    return &transport->peers[rank];
  uint64_t key = (uint64_t)role << 32 | (uint32_t)rank;
  pthread_mutex_lock(&transport->late_peers_lock);
  struct peer **found = hash_table_find(&transport->late_peers, key);
  struct peer *peer = found ? *found : calloc(1, sizeof *peer);
  if (peer && !found) {
    peer->role = role;
    peer->rank = rank;
    if (!hash_table_put(&transport->late_peers, key, &peer)) {
      free(peer);
      peer = NULL;
    }
  }
  pthread_mutex_unlock(&transport->late_peers_lock);
  return peer;
}
