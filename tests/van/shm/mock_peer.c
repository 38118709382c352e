#include "van/shm/mock_peer.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

socklen_t socket_name(const char *address, struct sockaddr_un *name) {
  *name = (struct sockaddr_un){.sun_family = AF_UNIX};
  return (socklen_t)(stpcpy(name->sun_path + 1, address) - (char *)name);
}

int mock_peer_dial(void) {
  struct sockaddr_un name;
  socklen_t size = socket_name(harness.server->endpoint->address, &name);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  assert_true(fd >= 0 && connect(fd, (struct sockaddr *)&name, size) == 0);
  return fd;
}

int mock_peer_memfd(size_t size, bool sealed) {
  int fd = memfd_create("mock-peer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  assert_int_equal(ftruncate(fd, (off_t)size), 0);
  if (sealed)
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
  return fd;
}

void mock_peer_send_packet(int socket, struct shm_packet packet, int fd) {
  assert_int_equal(shm_packet_send(socket, packet, fd), 0);
  if (fd >= 0)
    close(fd);
}

bool mock_peer_was_dropped(int socket) {
  struct pollfd wait = {.fd = socket, .events = POLLRDHUP};
  return poll(&wait, 1, 0) == 1;
}

struct mock_peer mock_peer_link(void) {
  struct mock_peer peer = {.socket = mock_peer_dial()};
  int fd = mock_peer_memfd(sizeof *peer.shared, true);
  peer.shared = mmap(NULL, sizeof *peer.shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  assert_ptr_not_equal(peer.shared, MAP_FAILED);
  unsigned accepted = harness.server->accepted;
  mock_peer_send_packet(peer.socket, (struct shm_packet){.kind = SHM_PACKET_HELLO, .slot = 4}, fd);
  AWAIT(harness.server->accepted > accepted);
  peer.end = harness.server->newest;
  return peer;
}

void mock_peer_close(struct mock_peer *peer) {
  close(peer->socket);
  munmap(peer->shared, sizeof *peer->shared);
}

void mock_peer_publish(struct mock_peer *peer, unsigned kind, size_t head_size) {
  atomic_store(shm_header_at(&peer->shared->rings[SHM_CONNECTOR], peer->position),
               shm_header(peer->position, kind, head_size));
  if (atomic_exchange(&peer->shared->signals[SHM_ACCEPTOR].asleep, 0))
    mock_peer_send_packet(peer->socket, (struct shm_packet){.kind = SHM_PACKET_DOORBELL}, -1);
}

void mock_peer_send(struct mock_peer *peer, size_t head_size, const struct shm_body *body) {
  char *head =
      peer->shared->rings[SHM_CONNECTOR].bytes + peer->position % SHM_RING_SIZE + SHM_HEADER_SIZE;
  frame_fill_head(head, peer->sent++, (struct shape){head_size, body ? body->size : 0});
  if (body)
    memcpy(head + head_size, body, sizeof *body);
  mock_peer_publish(peer, body ? SHM_FRAME_BODY : SHM_FRAME_PLAIN, head_size);
  peer->position += shm_frame_size(head_size, body != NULL);
}
