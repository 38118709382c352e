/* What a client and a server do differently. The lower layers of the transport call upwards only
 * through this table. */
#ifndef PSLITE_TRANSPORT_LINK_SIDE_H
#define PSLITE_TRANSPORT_LINK_SIDE_H

#include "base/error.h"
#include "transport/link/message.h"
#include "van/van.h"

struct frame;
struct lane;
struct link;
struct transport;

/* Where all the values of an incoming message already are, so that they could be read in place. */
enum view { VIEW_NONE, VIEW_IN_HEAD, VIEW_IN_BODY };

struct side {
  enum wire_type incoming_type;
  const char *thread_name;
  size_t lane_size; /* of the side's struct that begins with a struct lane */
  size_t link_size; /* of the side's struct that begins with a struct message_link */

  /* ---- These run without a lane's lock. ---- */

  /* Optional. Prepares the side's part of a new lane. */
  void (*init_lane)(struct lane *lane);
  /* Optional. Runs before the lanes' threads start. */
  pslite_status (*start)(struct transport *transport, struct error *error);
  /* Frees what the side keeps in a lane, whose links have all ended. */
  void (*clear_lane)(struct lane *lane);
  /* Frees what the side keeps in the transport, whose lanes are gone. */
  void (*clear)(struct transport *transport);

  /* ---- The rest run under the lane's lock, and break the link if they fail. Those for incoming
   * messages run on the driver, and may release the lock to call the application. ---- */

  /* Brings the lane's routes in line with the cluster and with the transport's own state. */
  void (*refresh)(struct lane *lane);

  /* The van has made a link. `from` describes the peer of an accepted link, and is otherwise NULL.
   */
  void (*connected)(struct link *link, const char *from);
  /* The link's first frame has arrived. */
  void (*greeted)(struct link *link, const struct van_frame *frame);
  /* Optional. Runs at each tick while the link is overdue (see keepalive.h). */
  void (*overdue)(struct link *link);
  /* The link has stopped, and holds no message any more. */
  void (*ended)(struct link *link);

  /* Sends the MOVE, OPEN and LAST frames that are due. Returns false if the van is full. */
  bool (*send_notices)(struct link *link);
  /* A frame has arrived that is no part of a message: a DONE (the whole reply to a push), an OPEN,
   * a LAST, a MOVE, or one of unknown type. */
  void (*notice)(struct link *link, const struct frame *frame);

  /* Returns a new incoming message whose `index` is set, or NULL. */
  struct incoming *(*begin)(struct link *link, const struct wire_message *wire);
  /* Optional. Returns false if `choose` must wait for the link's earlier messages. */
  bool (*may_choose_early)(struct link *link, struct incoming *message);
  /* Sets the destination of a message whose index has arrived. It is called again, with VIEW_NONE,
   * if a message with TO_VIEW turns out not to lie in one place. */
  void (*choose)(struct link *link, struct incoming *message, enum view view);
  void (*chunk)(struct link *link, struct incoming *message, uint64_t offset, const void *bytes,
                size_t size);
  /* One of these two ends each incoming message. */
  void (*arrived)(struct link *link, struct incoming *message);
  void (*abandoned)(struct link *link, struct incoming *message);

  /* Optional. The link no longer uses an outgoing message, which is sent or never will be. */
  void (*sent)(struct link *link, struct outgoing *message);
  /* An outgoing message cannot be sent, because the GPU stream that it waited for has failed. */
  void (*stream_failed)(struct link *link, struct outgoing *message, pslite_status status,
                        const char *reason);
};

#endif
