#include "van/shm/impostor.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

socklen_t socket_name(const char *address, struct sockaddr_un *name) {
  *name = (struct sockaddr_un){.sun_family = AF_UNIX};
  return (socklen_t)(stpcpy(name->sun_path + 1, address) - (char *)name);
}

int impostor_dial(void) {
  struct sockaddr_un name;
  socklen_t size = socket_name(harness.server->endpoint->address, &name);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  assert_true(fd >= 0 && connect(fd, (struct sockaddr *)&name, size) == 0);
  return fd;
}

int impostor_memfd(size_t size, bool sealed) {
  int fd = memfd_create("impostor", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  assert_int_equal(ftruncate(fd, (off_t)size), 0);
  if (sealed)
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
  return fd;
}

void impostor_say(int socket, struct shm_packet packet, int fd) {
  assert_int_equal(shm_packet_send(socket, packet, fd), 0);
  if (fd >= 0)
    close(fd);
}

bool impostor_was_dropped(int socket) {
  struct pollfd wait = {.fd = socket, .events = POLLRDHUP};
  return poll(&wait, 1, 0) == 1;
}

struct impostor impostor_link(void) {
  struct impostor impostor = {.socket = impostor_dial()};
  int fd = impostor_memfd(sizeof *impostor.shared, true);
  impostor.shared = mmap(NULL, sizeof *impostor.shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  assert_ptr_not_equal(impostor.shared, MAP_FAILED);
  unsigned accepted = harness.server->accepted;
  impostor_say(impostor.socket, (struct shm_packet){.kind = SHM_PACKET_HELLO, .slot = 4}, fd);
  AWAIT(harness.server->accepted > accepted);
  impostor.end = harness.server->newest;
  return impostor;
}

void impostor_close(struct impostor *impostor) {
  close(impostor->socket);
  munmap(impostor->shared, sizeof *impostor->shared);
}

void impostor_publish(struct impostor *impostor, unsigned kind, size_t head_size) {
  atomic_store(shm_header_at(&impostor->shared->rings[SHM_CONNECTOR], impostor->position),
               shm_header(impostor->position, kind, head_size));
  if (atomic_exchange(&impostor->shared->signals[SHM_ACCEPTOR].asleep, 0))
    impostor_say(impostor->socket, (struct shm_packet){.kind = SHM_PACKET_DOORBELL}, -1);
}

void impostor_send(struct impostor *impostor, size_t head_size, const struct shm_body *body) {
  char *head = impostor->shared->rings[SHM_CONNECTOR].bytes + impostor->position % SHM_RING_SIZE +
               SHM_HEADER_SIZE;
  frame_fill_head(head, impostor->sent++, (struct shape){head_size, body ? body->size : 0});
  if (body)
    memcpy(head + head_size, body, sizeof *body);
  impostor_publish(impostor, body ? SHM_FRAME_BODY : SHM_FRAME_PLAIN, head_size);
  impostor->position += shm_frame_size(head_size, body != NULL);
}
