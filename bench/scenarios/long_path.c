/* Usage: long-path MILLISECONDS PROGRAM [ARGUMENT...]
 *
 * Runs PROGRAM as a scheduler and a server in one new network namespace, and as a worker in
 * another. Each namespace has a tun device, and this process relays the packets between the two
 * with a round trip of MILLISECONDS. The namespaces end with the processes. */
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SERVER_ADDRESS "192.0.2.1"
#define WORKER_ADDRESS "192.0.2.2"
#define MAX_PACKET (65536 + 64) /* with the header that describes its segments */
#define MILLISECOND 1000000
#define BURST 16

struct packet {
  struct packet *next;
  int64_t due;
  size_t size;
  char bytes[MAX_PACKET];
};

/* The packets that one device has sent and the other has yet to receive, the oldest first. */
struct direction {
  int from, to;
  struct packet *first, *last;
};

static struct packet *spare_packets;

static void check(bool has_worked, const char *what) {
  if (has_worked)
    return;
  perror(what);
  _Exit(EXIT_FAILURE);
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (int64_t)time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

/* Moves this process into a new namespace, and returns its device. With segmentation offload, the
 * path has the usual MTU, but the relay moves up to 64 KiB at a time. */
static int enter_host(const char *address) {
  check(unshare(CLONE_NEWNET) == 0, "long-path: cannot make a network namespace");
  int device = open("/dev/net/tun", O_RDWR | O_NONBLOCK | O_CLOEXEC);
  struct ifreq request = {.ifr_name = "path", .ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR};
  check(device >= 0 && ioctl(device, TUNSETIFF, &request) == 0 &&
            ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) == 0,
        "long-path: cannot make a tun device");
  setenv("DMLC_NODE_HOST", address, 1);
  // NOLINTNEXTLINE(cert-env33-c): the command is fixed
  int status = system("ip link set lo up && ip address add $DMLC_NODE_HOST/24 dev path && "
                      "ip link set path txqueuelen 20000 up");
  check(status == 0, "long-path: cannot configure the tun device");
  return device;
}

static void start_node(const char *role, char **command) {
  setenv("DMLC_ROLE", role, 1);
  pid_t child = fork();
  check(child >= 0 && (child || execvp(command[0], command) == 0), command[0]);
}

static void take_packets(struct direction *direction, int64_t delay) {
  for (int i = 0; i < BURST; i++) {
    if (!spare_packets)
      check((spare_packets = calloc(1, sizeof *spare_packets)) != NULL, "long-path");
    struct packet *packet = spare_packets;
    ssize_t size = read(direction->from, packet->bytes, sizeof packet->bytes);
    if (size <= 0)
      return;
    spare_packets = packet->next;
    packet->next = NULL;
    packet->size = (size_t)size;
    packet->due = now() + delay;
    *(direction->first ? &direction->last->next : &direction->first) = packet;
    direction->last = packet;
  }
}

/* Returns how long the relay may sleep. */
static int64_t deliver_packets(struct direction *direction) {
  for (int i = 0; i < BURST && direction->first && direction->first->due <= now(); i++) {
    struct packet *packet = direction->first;
    check(write(direction->to, packet->bytes, packet->size) >= 0, "long-path: cannot deliver");
    direction->first = packet->next;
    packet->next = spare_packets;
    spare_packets = packet;
  }
  int64_t left = direction->first ? direction->first->due - now() : MILLISECOND;
  return left < 0 ? 0 : left < MILLISECOND ? left : MILLISECOND;
}

static int relay(int server_device, int worker_device, int64_t delay) {
  static struct direction directions[2]; /* the last packets are never delivered */
  directions[0] = (struct direction){.from = server_device, .to = worker_device};
  directions[1] = (struct direction){.from = worker_device, .to = server_device};
  struct pollfd devices[] = {{server_device, POLLIN, 0}, {worker_device, POLLIN, 0}};
  bool has_failed = false;
  for (int status = 0; waitpid(-1, &status, WNOHANG) >= 0; has_failed |= status != 0) {
    int64_t first = deliver_packets(&directions[0]), second = deliver_packets(&directions[1]);
    ppoll(devices, 2, &(struct timespec){.tv_nsec = first < second ? first : second}, NULL);
    for (int i = 0; i < 2; i++)
      if (devices[i].revents)
        take_packets(&directions[i], delay);
  }
  return has_failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: long-path MILLISECONDS PROGRAM [ARGUMENT...]\n");
    return 2;
  }
  setenv("DMLC_NUM_SERVER", "1", 1);
  setenv("DMLC_NUM_WORKER", "1", 1);
  setenv("DMLC_PS_ROOT_URI", SERVER_ADDRESS, 1);
  setenv("DMLC_PS_ROOT_PORT", "9000", 1);
  int server_device = enter_host(SERVER_ADDRESS);
  start_node("scheduler", argv + 2);
  start_node("server", argv + 2);
  int worker_device = enter_host(WORKER_ADDRESS);
  start_node("worker", argv + 2);
  return relay(server_device, worker_device, (int64_t)(strtod(argv[1], NULL) * MILLISECOND / 2));
}
