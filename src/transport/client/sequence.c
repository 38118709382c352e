#include "transport/client/sequence.h"

#include "transport/client/state.h"

uint64_t sequence_open(struct transport *transport, struct sequence *sequence) {
  struct client_transport *client = client_of(transport);
  spinlock_take(&client->sequences_lock);
  sequence->number = ++client->latest_sequence;
  list_append(&client->open_sequences, &sequence->entry);
  uint64_t settled = CONTAINER_OF(client->open_sequences.next, struct sequence, entry)->number;
  spinlock_give(&client->sequences_lock);
  return settled;
}

void sequence_close(struct transport *transport, struct sequence *sequence) {
  struct client_transport *client = client_of(transport);
  spinlock_take(&client->sequences_lock);
  list_remove(&sequence->entry);
  spinlock_give(&client->sequences_lock);
}
