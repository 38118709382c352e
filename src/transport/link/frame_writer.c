#include "transport/link/frame_writer.h"

#include <string.h>

bool frame_send_control(struct link *link, struct wire_head *head, size_t size) {
  void *room = link->ops->reserve(link->van, size);
  if (!room)
    return false;
  frame_stamp(link, head, head->type == WIRE_ABORT || head->type == WIRE_FETCHED);
  memcpy(room, head, size);
  frame_send(link, size, NULL);
  return true;
}

bool frame_send_notice(struct link *link, enum wire_type type, uint32_t id) {
  struct wire_head head = {.type = (uint8_t)type, .id = id};
  return frame_send_control(link, &head, sizeof head);
}

bool frame_send_due_ack(struct link *link) {
  struct credit *credit = &link->credit;
  if (!credit->owes_ack && !credit->wants_ack && !credit_is_due(link))
    return true;
  struct wire_head head = {.type = WIRE_ACK, .flags = credit->wants_ack ? WIRE_WANTS_ACK : 0};
  if (!frame_send_control(link, &head, sizeof head))
    return false;
  credit->wants_ack = false;
  return true;
}
