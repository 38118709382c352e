#include "transport/link/keepalive.h"

#include "base/text.h"
#include "net/local.h"
#include "transport/link/frame_writer.h"

/* What was sent since the last tick may be as old as that tick, as after a pause of the process. */
static void send_if_idle(struct link *link, int64_t last_tick, int64_t now) {
  struct keepalive *keepalive = &link->keepalive;
  if (keepalive->has_sent) {
    keepalive->sent_at = last_tick;
    keepalive->has_sent = false;
  }
  if (now - keepalive->sent_at >= link->terms.shorter_timeout / 8) {
    credit_settle(link, (struct frame_debt){.wants_ack = true});
    frames_schedule_flush(link);
  }
}

static void break_if_silent(struct link *link, int64_t listened, int64_t timeout) {
  struct keepalive *keepalive = &link->keepalive;
  bool has_received = keepalive->has_received || link->van->heard;
  keepalive->silence = has_received ? 0 : keepalive->silence + listened;
  keepalive->has_received = link->van->heard = false;
  /* The silence may have begun just after a tick, so the limit is a little below the timeout. */
  if (keepalive->silence >= timeout - clock_earlier(timeout / 4, SECOND))
    link_break(link, CAUSE_SILENT, PSLITE_PEER_LOST,
               "it has sent nothing over %s for %s (PSLITE_PEER_TIMEOUT): it is frozen, or the "
               "network between the two nodes is cut.%s",
               link->ops->name, duration_text(timeout).text,
               net_advise_on_mtu(peer_member(link_transport(link), link->peer).host).text);
  else if (keepalive_is_overdue(link) && link->side->overdue)
    link->side->overdue(link);
}

/* Silence counts only while this end was listening. It was not listening while its driver was in a
 * callback, or while its process was frozen. */
void keepalive_tick(struct lane *lane) {
  int64_t timeout = lane->transport->config.settings->peer_timeout;
  int64_t now = clock_now(), last_tick = lane->tick.time;
  bool was_listening = lane->loop.passes != lane->tick.passes || atomic_load(&lane->loop.is_asleep);
  int64_t listened = was_listening ? clock_earlier(now - last_tick, timeout / 4) : 0;
  lane->tick.passes = lane->loop.passes;
  lane->tick.time = now;
  LIST_EACH (entry, &lane->links) {
    struct link *link = CONTAINER_OF(entry, struct link, entry);
    if (link->state == LINK_UP) {
      send_if_idle(link, last_tick, now);
      break_if_silent(link, listened, timeout);
    }
  }
}
