#include "node/control_events.h"

#include "node/command_receiver.h"
#include "node/command_sender.h"
#include "transport/transport.h"

static void on_cut(void *context, const struct cut *cut) {
  pslite_node *node = context;
  transport_hear_cut(cut->role == PSLITE_SERVER ? node->worker : node->server, cut);
}

static void on_command(void *context, const struct control_message *command) {
  command_receiver_on_command(((pslite_node *)context)->command_receiver, command);
}

static void on_reply(void *context, const struct control_message *reply, bool last) {
  command_sender_on_reply(((pslite_node *)context)->command_sender, reply, last);
}

static void on_tick(void *context) {
  pslite_node *node = context;
  node_each_transport(node, transport_tick);
  int64_t now = clock_now();
  meter_tick(node, now);
  if (now - node->trimmed_at >= SECOND) {
    node->trimmed_at = now;
    memory_trim(node->memory);
  }
}

static void on_report(void *context, struct control_report *report) {
  meter_report(context, report);
}

const struct control_events node_control_events = {
    .cut = on_cut, .command = on_command, .reply = on_reply, .tick = on_tick, .report = on_report};
