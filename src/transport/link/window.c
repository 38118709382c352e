#include "transport/link/window.h"

#include "base/text.h"
#include "transport/link/frame_writer.h"

/* A van with threads of its own needs twice the default window to keep them busy. A link gets that
 * if the node has few links. */
#define FEW_LINKS 16

/* A window is raised above the default only if the hold limit leaves each link this many of it. */
#define WINDOWS_TO_HOLD 4

/* At this round trip, the default window still carries 16 Gbit/s. */
#define LONG_ROUND_TRIP (2 * MILLISECOND)

#define MAX_GROWN_WINDOW (64 * MIB)

/* The limit grows to this many times what the path has carried in one round trip. */
#define GAIN 2

/* A pull costs at most this part of the client's window. However far the window has grown, a server
 * therefore builds only this many large answers for one link at once. */
#define PULLS_IN_A_WINDOW 16

static size_t count_links(const struct transport *transport) {
  return max_size(transport->expected_peers * transport->lane_count, 1);
}

static size_t affordable_window(const struct transport *transport) {
  return transport->config.settings->hold_limit / count_links(transport) / WINDOWS_TO_HOLD;
}

uint32_t window_choose(const struct link *link) {
  const struct transport *transport = link_transport(link);
  const struct settings *settings = transport->config.settings;
  size_t window = settings_window(settings);
  if (!settings->window && link->van->window > window)
    return (uint32_t)max_size(window, min_size(link->van->window, affordable_window(transport)));
  bool is_doubled = !settings->window && link->ops->has_threads &&
                    count_links(transport) <= FEW_LINKS &&
                    2 * window <= affordable_window(transport);
  return (uint32_t)window * (is_doubled ? 2 : 1);
}

uint32_t window_choose_bound(const struct link *link) {
  const struct transport *transport = link_transport(link);
  if (transport->config.settings->window || !link->ops->round_trip)
    return 0;
  return (uint32_t)min_size(affordable_window(transport), MAX_GROWN_WINDOW);
}

static int64_t round_trip_of(const struct link *link) {
  return link->ops->round_trip ? link->ops->round_trip(link->van) : 0;
}

uint32_t window_offer_bound(const struct link *link) {
  return round_trip_of(link) >= LONG_ROUND_TRIP ? window_choose_bound(link) : 0;
}

void window_open(struct link *link) {
  struct window_growth *growth = &link->growth;
  link->credit.limit = link->terms.window;
  link->credit.max_pull_cost = link->terms.window / PULLS_IN_A_WINDOW;
  growth->round_trip = round_trip_of(link);
  if (window_can_grow(link) || growth->round_trip >= LONG_ROUND_TRIP)
    growth->kernel_limit = link->ops->widen(link->van, link->terms.max_window);
  if (link->terms.max_window > link_transport(link)->largest_window)
    link_transport(link)->largest_window = link->terms.max_window;
}

static void report_kernel_limit(struct link *link) {
  struct transport *transport = link_transport(link);
  if (atomic_exchange(&transport->reported_socket_limit, true))
    return;
  log_write(transport->config.log, PSLITE_LOG_WARNING,
            "the path to %s has a round trip of %s, and the kernel's socket buffers let at most %s "
            "be in flight on it.\n  The job continues; large values travel more slowly than they "
            "could.\n  To lift the limit, on both hosts: sysctl net.ipv4.tcp_wmem='4096 16384 %u' "
            "net.ipv4.tcp_rmem='4096 131072 %u'",
            peer_name(transport, link->peer).text, duration_text(link->growth.round_trip).text,
            size_text(link->growth.kernel_limit).text, link->terms.max_window,
            link->terms.max_window);
}

/* A measurement lasts until credit returns for a frame that was sent after its start. It therefore
 * spans a whole round trip, and credit that returns in a burst cannot inflate it. */
void window_adapt(struct link *link) {
  struct window_growth *growth = &link->growth;
  struct credit *credit = &link->credit;
  uint32_t carried = credit->returned - growth->returned;
  if (growth->since && carried <= growth->in_flight)
    return;
  int64_t now = clock_now();
  if (growth->since) {
    double round_trips = (double)(now - growth->since) / (double)(growth->round_trip + 1);
    size_t wanted = (size_t)(GAIN * (double)carried / (round_trips > 1 ? round_trips : 1));
    growth->wanted = (uint32_t)min_size(max_size(growth->wanted, wanted), link->terms.max_window);
    if (growth->wanted > credit->limit)
      frames_schedule_notices(link);
    if (wanted > growth->kernel_limit && growth->kernel_limit < link->terms.max_window / 2)
      report_kernel_limit(link);
  }
  growth->since = now;
  growth->returned = credit->returned;
  growth->in_flight = credit->spent - credit->returned;
}

static bool is_server(const struct link *link) {
  return link->side->incoming_type == WIRE_REQUEST;
}

bool window_send_notice(struct link *link) {
  uint32_t window = link->growth.wanted;
  if (window <= link->credit.limit)
    return true;
  if (!frame_send_notice(link, WIRE_WINDOW, window))
    return false;
  link->credit.limit = window;
  if (!is_server(link))
    link->credit.max_pull_cost = window / PULLS_IN_A_WINDOW;
  return true;
}

void window_take_notice(struct link *link, uint32_t window) {
  if (window <= link->terms.window || window > link->terms.max_window)
    link_reject(link, "a window out of range");
  else if (is_server(link))
    link->credit.max_pull_cost = window / PULLS_IN_A_WINDOW;
}
