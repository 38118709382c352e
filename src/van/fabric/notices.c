#include "van/fabric/notices.h"

#include "van/fabric/link.h"

#include <errno.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>

static void prove(const struct fabric_link *link, const struct fabric_notice *notice,
                  uint8_t *proof) {
  crypto_generichash(proof, sizeof notice->proof, (const uint8_t *)notice,
                     offsetof(struct fabric_notice, proof), link->endpoint->secret,
                     VAN_SECRET_SIZE);
}

bool fabric_notice_is_proved(const struct fabric_link *link, const struct fabric_notice *hello) {
  uint8_t proof[sizeof hello->proof];
  prove(link, hello, proof);
  return sodium_memcmp(proof, hello->proof, sizeof proof) == 0;
}

static void describe_this_end(const struct fabric_link *link, struct fabric_notice *notice) {
  const struct fabric_endpoint *endpoint = link->endpoint;
  notice->token = htole64(link->token);
  notice->slot_size = htole32((uint32_t)endpoint->slot_size);
  notice->name_size = htole32((uint32_t)endpoint->queues.name_size);
  memcpy(notice->name, endpoint->queues.name, endpoint->queues.name_size);
  snprintf(notice->provider, sizeof notice->provider, "%s",
           endpoint->domain->provider.info->fabric_attr->prov_name);
  prove(link, notice, notice->proof);
}

/* A listener learns its peer's slot size from a proved hello, and says nothing before that. */
static bool has_sent_hello(const struct fabric_link *link) {
  return link->is_incoming ? link->peer.slot_size != 0 : link->state != FABRIC_DIALING;
}

void fabric_notice_send(struct fabric_link *link, enum fabric_notice_kind kind) {
  if (link->socket < 0 || (kind != NOTICE_HELLO && !has_sent_hello(link)))
    return;
  struct fabric_notice notice = {.magic = htole32(FABRIC_MAGIC),
                                 .kind = htole32(kind),
                                 .offset = htole64(link->outbox.posted)};
  if (kind == NOTICE_HELLO || kind == NOTICE_RENEWED)
    describe_this_end(link, &notice);
  ssize_t size = send(link->socket, &notice, sizeof notice, MSG_NOSIGNAL | MSG_DONTWAIT);
  if (size == sizeof notice || (size < 0 && errno == EAGAIN && kind == NOTICE_ALIVE))
    return;
  fabric_link_fail(link, "its TCP connection failed: %s",
                   errno_text(size < 0 ? errno : ENOBUFS).text);
  /* The socket stays open for what the peer has sent. */
  (void)shutdown(link->socket, SHUT_WR);
}

static const char *explain_end(const struct fabric_link *link) {
  return link->state == FABRIC_GREETING && !link->is_incoming
             ? "the other end closed it; it may belong to another job"
             : "the peer closed it, or its process died";
}

const struct fabric_notice *fabric_notice_receive(struct fabric_link *link) {
  if (link->socket < 0)
    return NULL;
  ssize_t size = recv(link->socket, (char *)&link->notice + link->notice_size,
                      sizeof link->notice - link->notice_size, MSG_DONTWAIT);
  if (size < 0 && (errno == EAGAIN || errno == EINTR))
    return NULL;
  link->notice_size += size > 0 ? (size_t)size : 0;
  if (size < 0) {
    fabric_link_fail(link, "its TCP connection failed: %s", errno_text(errno).text);
  } else if (size == 0) {
    fabric_link_fail(link, "%s", explain_end(link));
  } else if (link->notice_size >= sizeof link->notice.magic &&
             le32toh(link->notice.magic) != FABRIC_MAGIC) {
    fabric_link_fail(link, "the other end is no fabric van of this release of pslite");
  } else {
    link->notice_size %= sizeof link->notice;
    return link->notice_size ? NULL : &link->notice;
  }
  fabric_link_close_socket(link);
  return NULL;
}
