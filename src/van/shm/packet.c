#include "van/shm/packet.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Room for one descriptor. Because of padding, the kernel may still deliver two. */
union one_descriptor {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
};

int shm_packet_send(int socket, struct shm_packet packet, int fd) {
  packet.protocol = SHM_PROTOCOL;
  struct iovec part = {&packet, sizeof packet};
  struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
  union one_descriptor control;
  if (fd >= 0) {
    memset(&control, 0, sizeof control);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    control.header.cmsg_len = CMSG_LEN(sizeof fd);
    memcpy(control.bytes + CMSG_LEN(0), &fd, sizeof fd);
    message.msg_control = &control;
    message.msg_controllen = sizeof control;
  }
  return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? errno : 0;
}

bool shm_packet_peer_gone(int number) {
  return number == EPIPE || number == ECONNRESET || number == ENOTCONN;
}

/* ETOOMANYREFS means that the user's processes together have more descriptors in transit than
 * RLIMIT_NOFILE allows. That happens while a large job starts. */
bool shm_packet_may_retry(int number) {
  return number == EAGAIN || number == EINTR || number == ETOOMANYREFS || number == ENOBUFS ||
         number == ENOMEM;
}

/* Keeps the first descriptor that came, closes the others, and returns how many there were. */
static size_t take_descriptors(struct msghdr *message, int *fd) {
  struct cmsghdr *header = CMSG_FIRSTHDR(message);
  if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
    return 0;
  size_t count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
  for (size_t i = 0; i < count; i++) {
    int received;
    memcpy(&received, CMSG_DATA(header) + i * sizeof received, sizeof received);
    if (i == 0)
      *fd = received;
    else
      close(received);
  }
  return count;
}

static enum shm_receipt classify(const struct msghdr *message, const struct shm_packet *packet,
                                 size_t size, size_t descriptors) {
  if (size == 0)
    return SHM_HUNG_UP;
  if (size != sizeof *packet || message->msg_flags & MSG_TRUNC || packet->protocol != SHM_PROTOCOL)
    return SHM_GARBLED;
  size_t expected = packet->kind == SHM_PACKET_HELLO || packet->kind == SHM_PACKET_REGION;
  if (expected && !descriptors && message->msg_flags & MSG_CTRUNC) {
    errno = EMFILE;
    return SHM_RECEIVE_FAILED;
  }
  return descriptors == expected ? SHM_RECEIVED : SHM_GARBLED;
}

enum shm_receipt shm_packet_receive(int socket, struct shm_packet *packet, int *fd) {
  struct iovec part = {packet, sizeof *packet};
  union one_descriptor control;
  struct msghdr message = {
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
  *fd = -1;
  ssize_t size;
  /* A peer that left packets unread causes one ECONNRESET, ahead of the packets that it sent. */
  do
    size = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  while (size < 0 && (errno == EINTR || errno == ECONNRESET));
  if (size < 0 && errno == EAGAIN)
    return SHM_NOTHING_YET;
  if (size < 0)
    return SHM_RECEIVE_FAILED;
  enum shm_receipt receipt =
      classify(&message, packet, (size_t)size, take_descriptors(&message, fd));
  if (receipt != SHM_RECEIVED && *fd >= 0) {
    close(*fd);
    *fd = -1;
  }
  return receipt;
}

pslite_status shm_packet_explain(int number, struct error *error) {
  return FAIL_ERRNO(error, number, "%s",
                    number == EMFILE ? "cannot receive the descriptor of shared memory"
                                     : "cannot read a unix socket");
}
