#include "control/socket/session.h"

#include <string.h>

/* Small messages share a system call, up to this size. */
#define BATCH_SIZE (8 * KIB)
/* After receiving this much, an end sends a receipt early, so that the other end can free
 * memory. */
#define MAX_UNCONFIRMED_BYTES MIB

void session_init(struct session *session) {
  *session = (struct session){0};
  list_init(&session->unconfirmed);
  list_init(&session->unsent);
}

void session_clear(struct session *session) {
  codec_free_all(&session->unconfirmed);
  codec_free_all(&session->unsent);
  session_init(session);
}

void session_queue(struct session *session, struct packet *packet) {
  list_append(&session->unsent, &packet->link);
}

void session_flush(struct session *session, struct channel *channel) {
  while (channel_flush(channel) && !channel->error && !list_empty(&session->unsent))
    for (struct packet *packet;
         channel->output_size < BATCH_SIZE && (packet = codec_pop(&session->unsent));) {
      channel_write(channel, FRAME_MESSAGE, packet->bytes, packet->size);
      list_append(&session->unconfirmed, &packet->link);
    }
}

void session_send_receipt(struct session *session, struct channel *channel, enum frame_kind kind) {
  channel_write(channel, kind, &session->ours, sizeof session->ours);
  session->unconfirmed_bytes = 0;
}

void session_count(struct session *session, struct channel *channel, size_t size) {
  session->ours.received++;
  session->unconfirmed_bytes += sizeof(struct packet) + size;
  if (session->unconfirmed_bytes > MAX_UNCONFIRMED_BYTES)
    session_send_receipt(session, channel, FRAME_RECEIPT);
}

bool session_read_receipt(const struct channel_frame *frame, struct receipt *receipt) {
  if (frame->size != sizeof *receipt)
    return false;
  memcpy(receipt, frame->bytes, sizeof *receipt);
  return true;
}

bool session_confirm(struct session *session, const struct receipt *theirs) {
  for (; session->confirmed < theirs->received && !list_empty(&session->unconfirmed);
       session->confirmed++)
    codec_free(codec_pop(&session->unconfirmed));
  return session->confirmed == theirs->received;
}

bool session_rewind(struct session *session, const struct receipt *theirs) {
  if (!session_confirm(session, theirs))
    return false;
  for (struct packet *packet; (packet = codec_pop(&session->unsent));)
    list_append(&session->unconfirmed, &packet->link);
  list_move_all(&session->unsent, &session->unconfirmed);
  return true;
}
